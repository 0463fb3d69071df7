"""Stop requests: alone, and in the real trainer."""

import itertools
import os
import pkgutil
import re
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest

from olmo_resume.errors import UserError
from olmo_resume.launch.local import free_port
from olmo_resume.launch.stopping import SIGNALS, StopWatcher
from tests.deadlines import until
from tests.runs import Lab, assert_same_run, exact_rows, main, write_tokens


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Makes watchers on a clock that the test sets, and gives pytest its handlers back."""
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)

    def make(time_limit=None, rank=0):
        make.now = 1000.0
        watcher = StopWatcher(lambda: make.now)
        watcher.configure(SimpleNamespace(time_limit=time_limit), tmp_path, rank)
        return watcher

    yield make
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("name", "state"), [("SIGTERM", "preempted"), ("SIGUSR1", "preempted"), ("SIGINT", "stopped")]
)
def test_the_first_signal_counts_and_later_ones_do_nothing(watch, name, state):
    watcher = watch()
    assert watcher.request() is None
    for number in (signal.Signals[name], signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.raise_signal(number)
    request = watcher.request()
    assert (request.save_only, request.state, request.reason) == (False, state, f"received {name}")


def test_a_hangup_stays_ignored_under_nohup(watch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    watcher = watch()
    signal.raise_signal(signal.SIGHUP)
    assert watcher.request() is None


def test_time_limit(watch):
    watcher = watch(time_limit=60)
    watch.now += 59
    assert watcher.request() is None
    watch.now += 1
    assert watcher.request().state == "preempted"


@pytest.mark.parametrize(
    ("left", "margin", "stop_after"), [(3600, "", 3290), (400, "", 290), (3600, "1000", 2590)]
)
def test_slurms_end_time_leaves_the_margin_and_one_step(
    watch, monkeypatch, left, margin, stop_after
):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(1000 + left))
    monkeypatch.setenv("OLMO_RESUME_END_MARGIN_SECONDS", margin)
    watcher = watch()
    while watcher.request() is None and watch.now < 9000:
        watch.now += 10
        watcher.note_step()
    assert watch.now - 1000 == stop_after
    assert watcher.request() is not None  # The ranks ask again at once, to agree on it.


def test_the_checks_of_an_evaluation_do_not_pass_for_short_steps(watch, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1350")
    monkeypatch.setenv("OLMO_RESUME_END_MARGIN_SECONDS", "100")
    watcher = watch()
    watcher.request()
    watch.now += 100
    watcher.note_step()
    while watcher.request() is None and watch.now < 9000:
        watch.now += 1
    assert watch.now == 1150  # One more step would end at the margin.


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_end_time_is_named(watch, monkeypatch, text):
    monkeypatch.setenv("SLURM_JOB_END_TIME", text)
    with pytest.raises(UserError, match="SLURM_JOB_END_TIME"):
        watch()


def test_files_act_once_and_only_rank_zero_touches_them(watch, tmp_path):
    other, watcher = watch(rank=1), watch()
    for name, save_only in [("SAVE", True), ("STOP", False)]:
        (tmp_path / name).touch()
        request = watcher.request()
        assert request.save_only == save_only and other.request() is None
        other.acknowledge(request)
        assert (tmp_path / name).exists()
        watcher.acknowledge(request)
        assert watcher.request() is None and not (tmp_path / name).exists()


def test_a_stop_file_outranks_a_signal_and_survives_anothers_request(watch, tmp_path):
    watcher = watch()
    signal.raise_signal(signal.SIGTERM)
    preemption = watcher.request()
    (tmp_path / "STOP").touch()
    watcher.acknowledge(preemption)
    assert watcher.request().state == "stopped"


def test_a_file_that_cannot_be_removed_still_acts_once(watch, tmp_path):
    watcher = watch()
    (tmp_path / "SAVE").mkdir()
    watcher.acknowledge(watcher.request())
    assert watcher.request() is None


def _meddle(places, argv):
    """Train, but on rank 1 do each action as its method is called for the given time."""

    def wrap(owner, name, call, action):
        original, calls = getattr(owner, name), itertools.count(1)

        def wrapped(*arguments, **options):
            if next(calls) == call:
                action()
            return original(*arguments, **options)

        setattr(owner, name, wrapped)

    for target, call, action in places if os.environ["RANK"] == "1" else []:
        owner, _, name = target.rpartition(".")
        wrap(pkgutil.resolve_name(f"olmo_resume.{owner}"), name, call, action)
    return main(argv)


def meddling(*places):
    return partial(_meddle, places)


def sending(name):
    return partial(signal.raise_signal, signal.Signals[name])


START_UP = "trainer.main.Job"
STEP = "engine.transformer.TransformerEngine.measure"
EVALUATION = "trainer.evaluation.callback.evaluate"
SAVE = "checkpoint.store.CheckpointStore.save"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopping")
    held_out = {"paths": [write_tokens(folder / "held-out.npy", 8, seed=9)]}
    evaluators = [{"label": "held-out", "data": held_out}]
    lab = Lab(
        folder, max_duration=16, eval_interval=7, evaluators=evaluators, device_eval_batch_size=2
    )
    lab.train("straight")
    return lab


def ending(lab, name):
    status = lab.status(name)
    assert (lab / name / f"step{status['step']}" / "manifest.json").exists()
    return status["state"], status["step"]


def test_signals_to_one_rank_at_any_moment_lose_no_step(lab):
    # The first start gets a second signal, in the save that its first one asked for.
    for places, expected in [
        ([(STEP, 3, sending("SIGTERM")), (SAVE, 2, sending("SIGTERM"))], ("preempted", 3)),
        ([(START_UP, 1, sending("SIGUSR1"))], ("preempted", 3)),
        ([(EVALUATION, 1, sending("SIGINT"))], ("stopped", 7)),
        ([(SAVE, 1, sending("SIGTERM"))], ("preempted", 11)),
    ]:
        lab.resume("signalled", work=meddling(*places))
        assert ending(lab, "signalled") == expected
    lab.resume("signalled")
    assert_same_run(lab / "straight", lab / "signalled")
    assert not (lab / "signalled/abandoned").exists()


def _impatient(nth, name, argv):
    from olmo_resume.trainer.evaluation import callback

    callback._SECONDS_IT_MAY_DELAY_A_STOP = 0.0
    return _meddle([(EVALUATION, nth, sending(name))], argv)


def test_jobs_shorter_than_an_evaluation_make_progress_and_lose_no_score(lab):
    # Each job has time for one round of an evaluation's four batches.
    work, score = partial(_impatient, 1, "SIGTERM"), "eval/held-out/CrossEntropyLoss"
    for ranks, step, scored in [(2, 7, False), (2, 7, True), (3, 14, False), (2, 14, True)]:
        assert ("cut short" in lab.resume("cut", work=work, ranks=ranks)) != scored
        assert ending(lab, "cut") == ("preempted", step)
        assert (score in lab.rows("cut")[-1]) == scored
    lab.resume("cut", work=work)
    assert ending(lab, "cut") == ("preempted", 16)  # The last step, but not yet its scores.
    lab.resume("cut", ranks=1)
    assert ending(lab, "cut") == ("finished", 16)
    assert_same_run(lab / "straight", lab / "cut")


def test_eval_on_load_does_not_take_all_of_every_job(lab):
    flags = f"--load_path={lab / 'straight/step5'}", "--eval_on_load", "--stop_at=7"
    for step in (5, 7):
        lab.resume("on-load", *flags, work=partial(_impatient, 1, "SIGTERM"))
        assert ending(lab, "on-load") == ("preempted", step)


def test_a_run_at_its_stop_at_has_not_ended_while_it_owes_an_evaluation(lab):
    lab.resume("owing", "--stop_at=7", work=partial(_impatient, 1, "SIGINT"))
    lab.resume("owing", "--stop_at=7", ranks=1)
    assert exact_rows(lab / "owing") == exact_rows(lab / "straight")[:7]
    assert "nothing to do" in lab.resume("owing", "--stop_at=7", ranks=1)


def test_the_save_and_stop_files_and_the_time_limit(lab):
    folder = lab / "files"
    touching = [(STEP, 2, (folder / "SAVE").touch), (SAVE, 3, (folder / "STOP").touch)]
    lab.train("files", work=meddling(*touching))
    # Rank 0 sees a file in the step in which rank 1 makes it, or in the next.
    assert ending(lab, "files") == ("stopped", 6)
    assert [event["step"] for event in lab.events("files", "save")] in ([0, 2, 5, 6], [0, 3, 5, 6])
    assert not (folder / "SAVE").exists() and not (folder / "STOP").exists()
    lab.resume("files", "--time_limit=0")
    assert ending(lab, "files") == ("preempted", 6)


def test_a_finished_run_started_again_changes_nothing(lab):
    def contents():
        paths = (lab / "straight").rglob("*")
        return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}

    before = contents()
    assert "nothing to do" in lab.resume("straight")
    assert contents() == before


def _differ(what, argv):
    if os.environ["RANK"] == "1" and what == "version":
        import numpy

        numpy.__version__ = "0.9"
    elif os.environ["RANK"] == "1":
        argv = [*argv, what]
    return main(argv)


@pytest.mark.parametrize("what", ["config", "broken config", "data", "version"])
def test_nodes_that_differ_are_caught_at_start(lab, what):
    other = write_tokens(lab / "other.npy", 48, seed=5)
    change, named = {
        "config": ("--optimizer.learning_rate=1", "has optimizer.learning_rate = 1.0"),
        "broken config": ("--optimizer.learning_rate=fast", "optimizer.learning_rate"),
        "data": (f"--data.paths.0={other}", "sees other data"),
        "version": ("version", "has numpy 0.9"),
    }[what]
    output = lab.train(what, work=partial(_differ, change), ranks_per_node=1, exit_code=2)
    assert named in output and not (lab / what / "metrics.jsonl").exists()


def _unreadable():
    raise UserError("This node cannot read its disk.")


def _failing_alone(place, call, argv):
    from olmo_resume.launch import watchdog

    watchdog._SECONDS_TO_MEET_AN_ERROR = 1.0
    return _meddle([(place, call, _unreadable)], argv)


@pytest.mark.parametrize(("place", "call"), [("trainer.start.from_new_weights", 1), (STEP, 7)])
def test_an_error_on_one_node_alone_ends_all_ranks_with_it(lab, tmp_path, place, call):
    work = partial(_failing_alone, place, call)
    output = lab.train(tmp_path, work=work, ranks_per_node=1, exit_code=2, timeout=100)
    assert len(re.findall("Rank 1 on .+: This node cannot read its disk.", output)) == 2
    assert "Stack of" not in output


@pytest.mark.slow
def test_the_trainer_names_a_hung_rank_and_records_the_failure(lab):
    hang = meddling((STEP, 3, partial(time.sleep, 1000)))
    output = lab.train("hung", "--hang_timeout=15", work=hang, exit_code=1)
    status = lab.status("hung")
    assert status["state"] == "failed" and "waiting for rank 1 on " in status["reason"]
    assert "Stack of rank 1" in output and "in wrapped" in output


@pytest.mark.slow
def test_after_ctrl_c_under_torchrun_the_last_line_says_how_to_go_on(tmp_path):
    lab = Lab(tmp_path, max_duration=100_000)
    command = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    command += ["-m", "olmo_resume.train", lab.config, f"--save_folder={lab / 'run'}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as torchrun:
        try:
            until(lambda: torchrun.poll() is not None or lab.rows("run"), seconds=300)
        finally:
            torchrun.send_signal(signal.SIGINT)
        last_line = torchrun.communicate(timeout=120)[0].splitlines()[-1]
    assert last_line.startswith(f"Step {ending(lab, 'run')[1]} is saved in {lab / 'run'}. ")
    assert last_line.endswith("the same command with --try_load_latest_save.")
