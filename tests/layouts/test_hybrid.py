"""Hybrid sharding has the bits of FULL_SHARD, and its replicas check each other."""

import os
import signal
from functools import partial

import pytest

from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.engine.state_digests import outvoted
from olmo_resume.runs.timeline import Timeline
from olmo_resume.train import main
from tests.layouts.watching import notes, watched
from tests.runs import Lab, assert_same_run
from tests.trainer import faults

HYBRID = "--fsdp.sharding_strategy=HYBRID_SHARD"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    sizes = {"global_train_batch_size": 13, "reduce_group_size": 2, "max_duration": 9}
    saves = {"save_interval": 2, "checkpoint": {"on_mismatch": "stop"}}
    lab = Lab(tmp_path_factory.mktemp("hybrid"), **sizes, **saves)
    lab.train("straight", ranks=2)
    return lab


def test_a_run_moves_between_layouts_through_kills_and_equals_full_sharding(lab, tmp_path):
    def job(ranks, killed_after, *flags):
        work, code = partial(watched, tmp_path, killed_after), -signal.SIGKILL * bool(killed_after)
        lab.resume("moved", *flags, ranks=ranks, ranks_per_node=2, work=work, exit_code=code)
        return notes(tmp_path, ranks)

    first = job(4, 3, HYBRID)
    assert [rank["rows"] for rank in first] == [51, 50, 51, 50]
    assert set(first[3]["sent"]) == {"2 3", "1 3"}  # Its node, and the holder of the same shard.
    assert [rank["logs"] for rank in first] == [True, False, False, False]
    sizes = [file.stat().st_size for file in (lab / "moved/step2").glob("*.safetensors")]
    assert len(sizes) == 4 and max(sizes) < 1.2 * min(sizes)
    assert job(1, 5)[0]["rows"] == 101
    assert set(job(6, None, HYBRID)[3]["sent"]) == {"2 3", "1 3 5"}
    assert_same_run(lab / "straight", lab / "moved")
    assert all(launch.exact for launch in Timeline(lab / "moved").launches[1:])
    assert not lab.events("moved", "change")


def test_a_chosen_microbatch_size_that_leaves_a_replica_idle_is_told(lab):
    flags = HYBRID, "--device_train_microbatch_size=auto", "--stop_at=1"
    assert "idle for 50%" in lab.train("auto", *flags, ranks=2, ranks_per_node=1)


def one_update_goes_wrong(argv):
    from olmo_resume.optim import optimizer

    def nudge(gradients, *_):
        calls.append(None)
        if len(calls) == 4 and os.environ["RANK"] == "1":
            next(iter(gradients.values())).local.view(-1)[0] += 1

    calls, step = [], optimizer.Optimizer.step
    optimizer.Optimizer.step = lambda self, *given: nudge(*given) or step(self, *given)
    return main(argv)


def one_replica_starts_apart(argv):
    from olmo_resume.engine.transformer import TransformerEngine

    def nudge(engine):
        next(iter(engine.model.parameters.values())).local[0] += engine.world.rank == 1

    faults.after(TransformerEngine, "initialize", nudge)
    return main(argv)


def test_a_replica_that_differs_is_named_and_reloaded(lab, tmp_path):
    output = lab.train(tmp_path, HYBRID, ranks=3, ranks_per_node=1, work=one_update_goes_wrong)
    assert "see rank 1 on " in output
    assert_same_run(lab / "straight", tmp_path)


@pytest.mark.slow
def test_a_replica_that_starts_apart_is_named_and_never_saved(lab, tmp_path):
    options = {"ranks": 3, "ranks_per_node": 1, "work": one_replica_starts_apart}
    output = lab.train(tmp_path, HYBRID, **options, exit_code=1)
    assert "see rank 1 on " in output and not local_steps(tmp_path)


def test_two_replicas_that_differ_are_both_named():
    assert outvoted("abab", 2) == outvoted("abcd", 4) == []
    assert outvoted("abac", 2) == [1, 3]
    assert outvoted("abacab", 2) == [3]


def on_own_disks(disks, folder, argv):
    return watched(folder, None, [*argv, f"--save_folder={disks[int(os.environ['GROUP_RANK'])]}"])


@pytest.mark.slow
def test_only_a_new_nodes_first_rank_is_given_the_logs(lab, tmp_path):
    disks, flags = (tmp_path / "old", tmp_path / "new"), (HYBRID, "--checkpoint.node_local=true")
    lab.train(disks[0], *flags, "--stop_at=4", ranks=1)
    work = partial(on_own_disks, disks, tmp_path)
    lab.resume(disks[0], *flags, ranks=4, ranks_per_node=2, work=work)
    assert [rank["logs"] for rank in notes(tmp_path, 4)] == [True, False, True, False]
    assert lab.indices(disks[1]) == lab.indices("straight")
