"""A fork that starts from the weights of the model that it alters."""

import math
from functools import partial

import pytest

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.main import main as cli
from olmo_resume.model.custom.origins import match
from tests.forks.jobs import HERE, bigram, each_in_turn, flags, run_all
from tests.runs import Lab, assert_same_run, saved_bytes
from tests.trainer import faults

ADAPTED = {"name": f"{HERE}.adapted"}
SUMS = "tests.forks.callbacks.SumsByName"
LOAD, FRESH = "--load_path=base/step2", "--reset_optimizer_state"


def with_a_bad_batch(jobs, argv):
    faults.poison(4, math.nan)
    return each_in_turn(jobs, argv)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("starting"), max_duration=5)
    tuned = partial(flags, "tuned", ADAPTED, LOAD, FRESH, "--reset_trainer_state")
    averaged = f"--callbacks=[{{name: olmo_resume.EMA, args: {{decay: 0.5}}}}, {{name: {SUMS}}}]"
    jobs = [
        flags("base", None, averaged, "--stop_at=2"),
        flags("refused", ADAPTED, LOAD),
        flags("other", bigram(None), LOAD, FRESH),
        tuned("--stop_at=2"),
        flags("averaged", ADAPTED, averaged, LOAD, FRESH, "--stop_at=3"),
    ]
    lab.output = run_all(lab, jobs, ranks=2)
    jobs = [tuned(), tuned("--save_folder=straight"), flags("new", ADAPTED, "--stop_at=1")]
    assert run_all(lab, jobs).count("ended with 0") == len(jobs)
    return lab


def test_old_weights_are_loaded_under_their_wrappers_and_new_ones_keep_their_values(lab):
    base, new, first = (saved_bytes(lab / at) for at in ("base", "new/step0", "tuned/step0"))
    weights = {name: each for name, each in first.items() if name.startswith("model/")}
    assert weights == {name: base.get(name.replace(".base.", "."), new[name]) for name in weights}
    assert "6 tensor(s) are not in" in lab.output and "blocks.*.attn_out.up" in lab.output
    assert "does not match" not in lab.output
    assert_same_run(lab / "straight", lab / "tuned")


def test_it_needs_a_fresh_optimizer_and_a_place_for_every_saved_weight(lab):
    assert lab.output.count("ended with 2") == lab.output.count("holds another model") == 4
    assert lab.output.count("shares with that one, pass --reset_optimizer_state") == 2


def test_a_new_block_in_front_does_not_take_the_weights_of_the_one_that_it_displaced():
    names, origins = ["0.w", "1.w"], {"1.w": "0.w"}
    assert match(names, origins, ["0.w"], saved_as_built=True) == {"1.w": "0.w"}
    assert match([*names, "gate"], origins, names, saved_as_built=False) == {n: n for n in names}


def test_an_ema_goes_on_under_new_names_and_starts_new_parameters_from_their_values(lab):
    base, new, after = (open_checkpoint(lab / at) for at in ("base", "new/step0", "averaged"))
    average, sums = "callback olmo_resume.EMA/average/", f"callback {SUMS}/sums/"
    names = [name.removeprefix("model/") for name in new.specs if name.startswith("model/")]
    for name in (name for name in names if not name.endswith("scale")):
        old, weight = name.replace(".base.", "."), after.read(f"model/{name}")
        is_new = average + old not in base.specs
        before = new.read(f"model/{name}") if is_new else base.read(average + old)
        assert after.read(average + name).equal(before.lerp(weight, 0.5)), name
        assert after.read(sums + name).equal(weight + (0 if is_new else base.read(sums + old)))


@pytest.mark.slow
def test_rollback_and_replay_add_the_same_parameters_again(lab):
    spikes = "--spikes={action: rollback, rollback_steps: 3}"
    jobs = [
        flags("grown", None, spikes, "--stop_at=2"),
        flags("grown", ADAPTED, spikes, FRESH),
        flags("apart", ADAPTED, spikes, FRESH, "--load_path=grown/step2"),
    ]
    lab.resume("unused", work=partial(with_a_bad_batch, jobs), ranks=1, folder=lab.folder)
    assert lab.events("grown", "rollback")[0]["to_step"] == 2
    assert saved_bytes(lab / "grown") == saved_bytes(lab / "apart")
    assert cli(["replay", str(lab / "grown"), "--step=3", "--import-code"]) == 0
