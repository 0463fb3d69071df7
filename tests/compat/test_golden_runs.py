"""The trainer follows runs of the real OLMo, from their start and from their middle."""

import shutil

import pytest

from tests.compat.support import FORMATS, SHARDED, GoldenLab, edit
from tests.golden import HERE, IN_SHARED
from tests.runs import assert_same_run


def assert_follows_on_one_rank_and_two(folder, run, step):
    folder.mkdir()
    lab = GoldenLab(folder, run)
    for ranks in (1, 2):
        output = lab.train(f"on{ranks}", f"--load_path=step{step}-unsharded", ranks=ranks)
        assert "first moment was lost" not in output
        assert not lab.events(f"on{ranks}", "change")
        lab.assert_follows(f"on{ranks}", step + 1)
    assert_same_run(lab / "on1", lab / "on2")


@pytest.mark.parametrize(("run", "step"), HERE)
def test_from_a_checkpoint_on_one_rank_and_two(golden, tmp_path, run, step):
    assert_follows_on_one_rank_and_two(tmp_path / run, golden / "runs" / run, step)


@pytest.mark.slow
def test_from_the_checkpoints_that_are_too_large_to_commit(shared, tmp_path):
    runs = shared / "olmo/golden/runs"
    assert len(list(runs.glob("*/step*-unsharded"))) == len(HERE + IN_SHARED)
    for run, step in IN_SHARED:
        assert_follows_on_one_rank_and_two(tmp_path / f"{run}-{step}", runs / run, step)


@pytest.mark.parametrize(("format", "ranks"), list(zip(SHARDED, [2, 1, 3, 1], strict=True)))
def test_each_sharded_format_as_load_path(golden, tmp_path, format, ranks):
    lab = GoldenLab(tmp_path, golden / "runs" / "olmo2")
    output = lab.train("run", f"--load_path={golden / FORMATS[format]}", ranks=ranks)
    lab.assert_follows("run", 16)
    assert "be detected" in output  # What could not be checked.


def test_safetensors_as_load_path(golden, tmp_path):
    lab = GoldenLab(tmp_path, golden / "runs" / "olmo2")
    lab.train("run", f"--load_path={golden / FORMATS['safetensors']}", ranks=1)
    lab.assert_follows("run", 16)


def test_a_lost_first_moment_is_not_trained_on(golden, tmp_path):
    def lose(optimizer):
        for state in optimizer["state"].values():
            state["exp_avg"] = state["exp_avg_sq"]

    lost = shutil.copytree(golden / FORMATS["unsharded"], tmp_path / "lost")
    edit(lost / "optim.pt", lose)
    lab, load = GoldenLab(tmp_path, golden / "runs/olmo2"), f"--load_path={lost}"
    said = lab.train("run", load, ranks=1, exit_code=2)
    assert "first moment was lost" in said and "--reset_optimizer_state" in said
    lab.train("run", load, "--reset_optimizer_state", "--stop_at=16", ranks=1)
