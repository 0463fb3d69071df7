"""The trainer follows runs of the real OLMo, from their start and from their middle."""

import pytest

from tests.compat.support import FORMATS, SHARDED, GoldenLab, train_in_classic
from tests.runs import assert_same_run

MIDDLES = {"olmo2": 15, "olmo1": 15, "gqa_alibi": 12, "learned_pos": 12, "llama_lion": 15}


def test_every_golden_run_is_covered(shared):
    assert {path.name for path in (shared / "olmo/golden/runs").iterdir()} == set(MIDDLES)


@pytest.mark.parametrize("run", MIDDLES)
def test_from_step_0_on_one_rank_and_two(golden_run, tmp_path, run):
    lab = GoldenLab(tmp_path, golden_run(run, 0))
    for ranks in (1, 2):
        lab.train(f"on{ranks}", "--load_path=step0-unsharded", ranks=ranks)
        lab.assert_follows(f"on{ranks}", 1)
        assert not lab.events(f"on{ranks}", "change")
    assert_same_run(lab / "on1", lab / "on2")


@pytest.mark.parametrize("run", MIDDLES)
def test_from_the_middle_on_one_rank_and_two(golden_run, tmp_path, run):
    step = MIDDLES[run]
    lab = GoldenLab(tmp_path, golden_run(run, step))
    for ranks in (1, 2):
        output = lab.train(f"on{ranks}", f"--load_path=step{step}-unsharded", ranks=ranks)
        assert "first moment was lost" not in output
        lab.assert_follows(f"on{ranks}", step + 1)


@pytest.mark.slow
@pytest.mark.parametrize("run", MIDDLES)
def test_from_a_middle_checkpoint_that_olmo_has_just_written(shared, tmp_path, monkeypatch, run):
    lab, step = GoldenLab(tmp_path, shared / "olmo/golden/runs" / run), MIDDLES[run]
    monkeypatch.setenv(
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1"
    )  # Or OLMo cannot read its own files.
    train_in_classic("step0-unsharded", "ddp", lab / "theirs", step, cwd=lab.run)
    for ranks in (1, 2):
        lab.train(f"on{ranks}", f"--load_path={lab / 'theirs'}", ranks=ranks)
        lab.assert_follows(f"on{ranks}", step + 1)


@pytest.mark.parametrize(("format", "ranks"), list(zip(SHARDED, [2, 1, 3, 1], strict=True)))
def test_each_sharded_format_as_load_path(golden, tmp_path, format, ranks):
    lab = GoldenLab(tmp_path, golden / "runs" / "olmo2")
    output = lab.train("run", f"--load_path={golden / FORMATS[format]}", ranks=ranks)
    lab.assert_follows("run", 16)
    assert "be found" in output  # What could not be checked.


def test_safetensors_as_load_path(golden, tmp_path):
    lab = GoldenLab(tmp_path, golden / "runs" / "olmo2")
    lab.train("run", f"--load_path={golden / FORMATS['safetensors']}", ranks=1)
    lab.assert_follows("run", 16)
