"""The trainer follows runs of the real OLMo, from their start and from their middle."""

import functools

import pytest

from olmo_resume.compat.detect import open_foreign
from tests.compat.support import FORMATS, SHARDED, GoldenLab, edit, writable_copy
from tests.runs import assert_same_run

MIDDLES = {"olmo2": 15, "olmo1": 15, "gqa_alibi": 12, "learned_pos": 12, "llama_lion": 15}


@pytest.fixture(scope="module")
def trained(golden, tmp_path_factory):
    """Give a lab whose run `whole` went from step 0 to the end."""

    @functools.cache
    def train(run, ranks):
        lab = GoldenLab(tmp_path_factory.mktemp(run), golden / "runs" / run)
        lab.train("whole", "--load_path=step0-unsharded", ranks=ranks)
        return lab

    return train


def test_every_golden_run_is_covered(golden):
    assert {path.name for path in (golden / "runs").iterdir()} == set(MIDDLES)


@pytest.mark.parametrize("run", MIDDLES)
def test_from_step_0_on_one_rank_and_two(trained, run):
    for ranks in (1, 2):
        trained(run, ranks).assert_follows("whole", 1)
        assert not trained(run, ranks).events("whole", "change")
    assert_same_run(trained(run, 1) / "whole", trained(run, 2) / "whole")


@pytest.mark.parametrize("run", MIDDLES)
def test_from_the_middle_on_one_rank_and_two(trained, run):
    lab, step = trained(run, 1), MIDDLES[run]
    middle = lab.run / f"step{step}-unsharded"
    if any("first moment was lost" in note for note in open_foreign(middle).notes):
        # The golden AdamW files hold exp_avg_sq twice and exp_avg not at all, so only the step
        # before the first update can follow. For the others, our run from step 0 lends exp_avg.
        output = lab.train("as_stored", f"--load_path={middle}", "--stop_after=1", ranks=1)
        assert "first moment was lost" in output
        lab.assert_follows("as_stored", step + 1, step + 1)
        ours = open_foreign(lab / "whole" / middle.name)

        def lend(optimizer):
            for name, state in optimizer["state"].items():
                state["exp_avg"] = ours.read(f"exp_avg/{name}")

        middle = writable_copy(middle, lab / middle.name)
        edit(middle / "optim.pt", lend)
    for ranks in (1, 2):
        lab.train(f"on{ranks}", f"--load_path={middle}", ranks=ranks)
        lab.assert_follows(f"on{ranks}", step + 1)


@pytest.mark.parametrize(("format", "ranks"), list(zip(SHARDED, [2, 1, 3, 1], strict=True)))
def test_each_sharded_format_as_load_path(golden, tmp_path, format, ranks):
    lab = GoldenLab(tmp_path, golden / "runs" / "olmo2")
    output = lab.train("run", f"--load_path={golden / FORMATS[format]}", ranks=ranks)
    lab.assert_follows("run", 16)
    assert "be found" in output  # What could not be checked.


def test_safetensors_as_load_path(golden, tmp_path):
    lab = GoldenLab(tmp_path, golden / "runs" / "olmo2")
    lab.train("run", f"--load_path={golden / FORMATS['safetensors']}", "--stop_at=16", ranks=1)
    lab.assert_follows("run", 16, 16)
