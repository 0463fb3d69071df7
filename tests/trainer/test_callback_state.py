"""A callback's state reaches the callback that it belongs to, however the list is edited."""

import json
import re
import shutil

import pytest

from olmo_resume import Callback
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.compat.ema import averages_in
from olmo_resume.errors import ConfigError
from olmo_resume.trainer.callbacks.matching import Identity, match, part_names
from tests.conftest import ROOT
from tests.forks.callbacks import Walk
from tests.forks.jobs import run_all
from tests.runs import Lab, assert_same_run, saved_bytes

FAST, SLOW = (
    {"name": "olmo_resume.EMA", "args": {"decay": decay, "label": label}}
    for decay, label in ((0.5, "fast"), (0.9, "slow"))
)
WALK, CAUTIOUS = (
    {"name": "tests.forks.callbacks.Walk"},
    {"name": "examples.new_callback.CautiousSteps"},
)
MOVED = {"name": f"{__name__}.Walk"}, {"name": "moved.CautiousSteps"}
FIRST, SECOND = "callback olmo_resume.EMA/", "callback olmo_resume.EMA #2/"
STROLL = {"name": f"{__name__}.Stroll"}


class Stroll(Walk):
    """The class under a new name."""


class Shrinking(Callback):
    """Changes weights from step 4 on, and does not say so."""

    def __init__(self, factor=0.5):
        self.factor = factor

    def on_model(self, model):
        self.weight = model.transformer.wte.weight

    def after_step(self, step):
        self.weight.data.mul_(self.factor if step.number > 3 else 1.0)


def job(name, last, *callbacks, more=()):
    listed = f"--callbacks={json.dumps(callbacks)}"
    return [f"--save_folder={name}", f"--stop_at={last}", listed, *more]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab, all_four = Lab(tmp_path_factory.mktemp("state")), (FAST, SLOW, WALK, CAUTIOUS)
    from_away, from_two = ["--load_path=away/step3"], ["--load_path=straight/step2"]
    shutil.copy(ROOT / "examples/new_callback.py", lab / "moved.py")
    first = [
        job("straight", 2, *all_four),
        job("edited", 2, *all_four),
        job("away", 3, SLOW, CAUTIOUS, more=from_two),
    ]
    lab.left_out = run_all(lab, first, ranks=2)
    later = [
        job("straight", 4, *all_four),
        job("edited", 4, MOVED[0], SLOW, FAST, MOVED[1]),
        job("back", 4, SLOW, FAST, WALK, CAUTIOUS, more=from_away),
        job("dropped", 4, CAUTIOUS, more=[*from_away, "--checkpoint.left_out_callbacks=drop"]),
    ]
    renamed = job("renamed", 4, FAST, SLOW, STROLL, CAUTIOUS, more=from_two)
    advice = "--callbacks.2.state_from="
    later += [renamed, [*renamed, advice + WALK["name"]]]
    later += [[*renamed, advice + "nothing", "--save_folder=afresh"]]
    lab.output = run_all(lab, later)
    assert re.findall(r"ended with (\d)", lab.output) == list("0000200"), lab.output
    return lab


def state_of(lab, location, prefix):
    return {n: each for n, each in saved_bytes(lab / location).items() if n.startswith(prefix)}


def test_new_module_names_and_another_order_change_no_bit(lab):
    assert_same_run(lab / "straight", lab / "edited")
    assert lab.events("edited", "resume")[0]["exact"]
    assert f"{__name__}.Walk() goes on with the state that {WALK['name']}()" in lab.output


def test_the_state_of_a_callback_that_is_left_out_waits_for_it(lab):
    assert "Its state stays in later checkpoints" in lab.left_out
    assert state_of(lab, "away", FIRST) == state_of(lab, "straight/step2", FIRST) != {}
    assert list(averages_in(open_checkpoint(lab / "away"))) == ["slow"]  # The other is stale.

    assert "is back with its state of step 2" in lab.output
    assert state_of(lab, "back", SECOND) == state_of(lab, "straight", SECOND) != {}
    before, after = open_checkpoint(lab / "straight/step2"), open_checkpoint(lab / "back")
    name = "transformer.wte.weight"
    expected = before.read(f"{FIRST}average/{name}").lerp(after.read(f"model/{name}"), 0.5)
    assert after.read(f"{FIRST}average/{name}").equal(expected)
    assert after.description.parts[f"callback {WALK['name']}"]["steps"] == 3


def test_it_is_dropped_on_request(lab):
    assert "is dropped" in lab.output and not state_of(lab, "dropped", "callback olmo_resume")


def test_a_class_that_may_have_been_renamed_is_asked_about(lab):
    assert f"pass --callbacks.2.state_from={WALK['name']}." in lab.output
    assert saved_bytes(lab / "renamed") == saved_bytes(lab / "straight")
    parts = open_checkpoint(lab / "afresh").description.parts
    assert [parts[f"callback {each['name']}"]["steps"] for each in (WALK, STROLL)] == [2, 2]
    assert state_of(lab, "afresh", "callback tests.f") == state_of(lab, "away", "callback tests.f")


def test_no_resume_is_called_exact_where_a_callback_that_has_the_model_comes_or_goes(tmp_path):
    lab, first = Lab(tmp_path), {"name": f"{__name__}.Shrinking"}
    lists = [[], [first], [first], [first | {"args": {"factor": 0.9}}], [], [FAST]]
    output = run_all(lab, [job("run", last, *each) for last, each in enumerate(lists, 1)])
    assert output.count("ended with 0") == 6
    assert [event["exact"] for event in lab.events("run", "resume")] == [
        None,
        True,
        None,
        None,
        True,
    ]
    assert output.count("exact continuation") == 2 and "does not set changes_training" in output


def one(name="a.Mean", keys=("sum",), state_from=None, **args):
    return Identity(name, args, frozenset(keys), state_from)


def matched(configured, saved):
    names = part_names(saved, {}, held=())
    found = match(configured, dict(zip(names, saved, strict=True)))
    return [names.index(found[n]) if n in found else None for n in range(len(configured))]


TWO = [one(of="loss", decay=0.9), one(of="norm", decay=0.9)]


@pytest.mark.parametrize(
    ("configured", "saved", "expected"),
    [
        ([one(decay=0.5)], [one(decay=0.9)], [0]),
        ([one("b.Mean", decay=0.5)], [one(decay=0.9)], [0]),
        ([one("b.Mean", keys=["other"])], [one()], [None]),
        ([one(), one()], [one(), one()], [0, 1]),
        ([one(of="new"), *TWO[::-1]], TWO, [None, 1, 0]),
        ([one(of="norm", decay=0.5), one(of="loss", decay=0.1)], TWO, [1, 0]),
        ([one(of="norm", decay=0.5)], TWO, [1]),
        ([one(of="new", state_from="a.Mean#2")], TWO, [1]),
        ([one(of="new", state_from="nothing")], TWO, [None]),
        (
            [one(keys=(), at=1), one(keys=(), at=2)],
            [one(keys=(), at=3), one(keys=(), at=4)],
            [0, 1],
        ),
    ],
)
def test_each_is_known_by_its_class_and_the_args_that_tell_it_from_its_siblings(
    configured, saved, expected
):
    assert matched(configured, saved) == expected


@pytest.mark.parametrize(
    "configured", [[one(of="new", decay=0.9)], [TWO[1], one(of="new", decay=0.9)]]
)
def test_state_is_not_guessed_for_a_sibling_that_may_be_new(configured):
    with pytest.raises(ConfigError, match=r"state_from=a\.Mean\. .*state_from=nothing"):
        matched(configured, TWO)
