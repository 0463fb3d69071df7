"""The watchdog, on real ranks with real faults, and the naming of torchrun's attempts."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from olmo_resume.launch.local import LocalJob


def _stuck_in_a_read():
    threading.Event().wait()


def _steps_with_a_fault(fault, culprit, timeout_seconds):
    import torch
    import torch.distributed as dist

    from olmo_resume.distributed.world import join_world
    from olmo_resume.launch.watchdog import Watchdog

    with join_world(120) as world:
        report = Path(f"{world.rank}.report")
        with Watchdog(world, timeout_seconds, report.write_text) as watchdog:
            try:
                for step in range(8):
                    watchdog.beat(f"step {step}")
                    if fault == "slow":
                        time.sleep(timeout_seconds / 5)
                    elif step == 3 and fault == "raise" and world.rank == culprit:
                        raise MemoryError("no room")
                    elif step == 3 and fault == "hang" and world.rank == culprit:
                        _stuck_in_a_read()
                    elif step == 3 and fault.startswith("SIG") and world.rank == culprit:
                        os.kill(os.getpid(), signal.Signals[fault])
                    elif step == 3 and fault == "hang":
                        world.store.get("never set")  # Holds the shared client for good.
                    dist.all_reduce(torch.ones(1))
            except (RuntimeError, MemoryError) as error:
                report.write_text(watchdog.explain(error))
                sys.exit(1)


def reports_after(folder, fault, culprit, timeout_seconds=2):
    job = LocalJob(
        3, _steps_with_a_fault, fault, culprit, timeout_seconds, log=folder / "log", folder=folder
    )
    others = [rank for rank in range(3) if rank != culprit]
    for rank in others:
        job.processes[rank].join(100)
    codes = job.wait(0 if fault == "SIGSTOP" else 20)
    assert [codes[rank] for rank in others] == [1, 1], (folder / "log").read_text()
    return [(folder / f"{rank}.report").read_text() for rank in others]


def test_a_hung_rank_is_named_with_its_stack(tmp_path):
    reports = reports_after(tmp_path, "hang", 2)
    assert all("waiting for rank 2 on " in report for report in reports)
    assert "_stuck_in_a_read" in reports[0] and "Stack of ranks 0-1" in reports[0]


@pytest.mark.parametrize(
    ("fault", "timeout_seconds"),
    [pytest.param("SIGSTOP", 2, marks=pytest.mark.slow), ("SIGKILL", 1000)],
)
def test_a_silent_rank_is_named(tmp_path, fault, timeout_seconds):
    reports = reports_after(tmp_path, fault, 1, timeout_seconds)
    assert all("No answer from rank 1 on " in report for report in reports)
    assert "all_reduce" in reports[0]


@pytest.mark.slow
def test_a_frozen_store_does_not_hold_up_the_others(tmp_path):
    for report in reports_after(tmp_path, "SIGSTOP", 0):
        assert "store, which rank 0 on " in report and "all_reduce" in report


def test_one_ranks_error_ends_the_others_long_before_the_timeout(tmp_path):
    reports = reports_after(tmp_path, "raise", 1, timeout_seconds=1000)
    assert all(text.startswith("Rank 1 on ") and "no room" in text for text in reports)


def test_beats_keep_a_slow_job_alive(tmp_path):
    job = LocalJob(1, _steps_with_a_fault, "slow", 0, 2, log=tmp_path / "log", folder=tmp_path)
    assert job.wait(100) == [0], (tmp_path / "log").read_text()


def test_the_verdict_on_thousands_of_ranks_is_short():
    from olmo_resume.launch.watchdog import Answer, verdict

    hosts = [f"gpu{rank // 8}" for rank in range(4096)]
    answers = [Answer(rank, 7, "step", "  in item\n") for rank in range(4096)]
    assert "No rank stands out" in verdict("", answers, hosts)
    assert "No answer from ranks 4088-4095 on gpu511:" in verdict("", answers[:-8], hosts)
    answers[77] = Answer(77, 6, "data", "  in read\n")
    report = verdict("", answers, hosts)
    assert "waiting for rank 77 on gpu9, in phase 'data'" in report and len(report) < 600


def test_ranks_agree_on_a_new_attempt_whatever_dead_ones_left_behind():
    import torch.distributed as dist

    from olmo_resume.distributed.world import _name_attempt

    store, names = dist.HashStore(), ["none yet"]
    for size in (4, 2, 4):
        for leftover in ("a dead rank's question", names[-1]):
            store.queue_push("joining", leftover)
        with ThreadPoolExecutor(size) as pool:
            (name,) = set(pool.map(_name_attempt, [store] * size, range(size), [size] * size))
        assert name not in names
        names.append(name)


def _one_rank_works_for_long(work):
    import torch
    import torch.distributed as dist

    from olmo_resume.distributed.world import join_world
    from olmo_resume.launch.watchdog import Watchdog
    from olmo_resume.storage.threads import in_threads

    def slow_backend(graph, _):
        for pause in range(30):
            time.sleep(0.1) if pause % 2 else threading.Event().wait(0.17)
        return graph

    with join_world(60, watched=True) as world, Watchdog(world, 3, print):
        if world.rank == 1 and work == "files":
            in_threads(time.sleep, [0.2] * 40, threads=2)
        elif world.rank == 1:
            torch.compile(torch.sin, backend=slow_backend)(torch.ones(1))
        dist.all_reduce(torch.ones(1))


@pytest.mark.slow
def test_long_work_on_one_rank_keeps_those_that_wait_alive(tmp_path):
    jobs = {
        work: LocalJob(2, _one_rank_works_for_long, work, log=tmp_path / work)
        for work in ("files", "compiler")
    }
    for work, job in jobs.items():
        assert job.wait(100) == [0, 0], (tmp_path / work).read_text()
