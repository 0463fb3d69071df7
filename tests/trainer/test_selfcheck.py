"""Faults are planted one at a time, and the resume must name each."""

import os
import re
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from olmo_resume.commands.replay.rerun import replay
from olmo_resume.config import load_config
from olmo_resume.resume.code import digests_of, edits
from olmo_resume.runs.timeline import Timeline
from tests.runs import Lab, exact_rows
from tests.trainer import faults
from tests.trainer.kills import kill

CAUSES = [
    (faults.adam_count_reset, "optimizer"),
    (faults.randomness_not_keyed, "randomness"),
    (faults.position_off_by_a_batch, "data"),
    (faults.schedule_off_by_a_step, "learning rate"),
    (faults.weight_bit_flipped, "weights"),
    (faults.hidden_module_state, "hidden state"),
    (faults.dropout_left_off, "hidden state"),
]


@pytest.mark.parametrize(("fault", "cause"), CAUSES, ids=[fault.__name__ for fault, _ in CAUSES])
def test_a_resume_after_a_clean_stop_names_the_fault(lab, fault, cause):
    name = fault.__name__
    lab.train(name, "--stop_at=3", work=fault)
    output = lab.resume(name, work=fault, exit_code=3)
    assert output.count(f"First difference, at step 3: {cause};") == 2
    assert [(e["result"], e["cause"]) for e in lab.events(name, "check")] == [("mismatch", cause)]
    assert lab.rows(name)[-1]["step"] == 3
    assert "exact" not in output and lab.events(name, "resume")[0]["exact"] is False


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(faults.schedule_off_by_a_step, "learning rate"), (faults.hidden_module_state, "forward")],
)
def test_a_resume_after_a_kill_compares_the_steps_that_it_runs_again(lab, fault, cause):
    name = f"killed-{fault.__name__}"
    kill(lab, name, 8, ranks=1)
    for _ in range(2):  # The row that failed is in the log, and must not become the standard.
        output = lab.resume(name, "--stop_at=9", work=fault, ranks=1, exit_code=3)
        assert f"First difference, at step 6: {cause};" in output and "exact" not in output
    assert [launch.exact for launch in Timeline(lab / name).launches[1:]] == [False, False]
    if cause == "forward":
        lab.resume(name, advice_in(output), "--stop_at=9", work=fault, ranks=1)
        assert lab.events(name, "change")[0]["changes"][0]["kind"] == "accepted"
    else:
        output = lab.resume(name, "--stop_at=9", ranks=1)
        assert output.index("step 6 ran again") < output.index("This is an exact continuation")
        assert lab.events(name, "resume")[-1]["exact"] is None
        assert Timeline(lab / name).launches[-1].exact
        assert exact_rows(lab / name) == exact_rows(lab / "reference")[:9]


def advice_in(output):
    return re.search(r"--checkpoint.on_mismatch=\w+", output)[0]


def test_a_stored_config_accepts_no_mismatch_but_its_user_may(tmp_path):
    stored = Path(__file__).parents[1] / "release/made/sharded/config.yaml"
    (typed := tmp_path / "typed.yaml").write_text("checkpoint: {on_mismatch: warn}")
    assert "on_mismatch: warn" in stored.read_text()
    configs = load_config(stored), load_config(stored, ["--checkpoint.on_mismatch=warn"])
    found = [config.checkpoint.on_mismatch for config in (*configs, load_config(typed))]
    assert found == ["stop", "warn", "warn"]


FORK = """
import olmo_resume
from tuning import SCALE

class Late(olmo_resume.Callback):
    def before_update(self, update):
        if update.number >= 6:
            update.learning_rate *= SCALE
"""


def within(folder, work, argv):
    os.chdir(folder)
    sys.dont_write_bytecode = True  # An edit within a second may look like none to Python.
    return work(argv)


def test_an_edit_that_no_probe_sees_stops_a_resume_until_it_is_accepted(tmp_path):
    lab = Lab(tmp_path, callbacks=[{"name": "fork.Late"}], max_duration=9, save_interval=100)
    options = {"ranks": 1, "work": partial(within, tmp_path, faults.main)}
    (lab / "fork.py").write_text(FORK)
    (lab / "tuning.py").write_text("SCALE = 0.5")
    lab.train("run", "--stop_at=3", **options)
    (lab / "tuning.py").write_text("SCALE = 0.25")
    output = lab.resume("run", exit_code=3, **options)
    assert "SCALE, in the code of the callback Late" in output and "exact" not in output

    killed = partial(within, tmp_path, partial(faults.killed_after, 7))
    lab.resume("run", advice_in(output), ranks=1, work=killed, exit_code=-signal.SIGKILL)
    assert "on_mismatch: stop" in (lab / "run/config.yaml").read_text()
    assert "now a branch" in lab.resume("run", "--stop_at=8", **options)  # The requeue.
    assert len(list((lab / "run/cuts").iterdir())) == 1
    assert lab.events("run", "change")[-1]["changes"][0]["key"] == "code"
    (lab / "tuning.py").write_text("# Chosen by a sweep.\nSCALE = .25\nUNUSED = 3")
    assert "This is an exact continuation" in lab.resume("run", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        assert replay(lab / "run", 7, import_code=True)["identical"]


SOURCE = """
from math import sin as curve
WIDTH = 3
table = {}
table["a"] = 1

def register(function): ...

@register
def variant(): return 1

def helper():
    "Text."
    from subject_more import later
    return curve(WIDTH) + later()

class Model:
    def forward(self): return helper()

class Other:
    size = 1

if __name__ == "__main__":
    print(1)
"""


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("WIDTH = 3", "WIDTH = 4", "WIDTH"),
        ("sin as", "cos as", "curve"),
        ('"a"] = 1', '"a"] = 0', "the top-level statements"),
        ("return 1", "return 2", "variant"),
        ("return 7", "return 0", "later"),
        ("return helper()", "return -helper()", "Model"),
        ("WIDTH = 3", "WIDTH = (\r\n  3  # Three.\n)", None),
        ("Text.", "Other text.", None),
        ("size = 1", "size = 2", None),
        ("print(1)", "print(2)", None),
    ],
)
def test_only_an_edit_to_code_that_can_run_counts(tmp_path, monkeypatch, old, new, edited):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "subject", module := type(sys)("subject"))
    module.__file__ = str(tmp_path / "subject.py")

    def read(old, new):
        (tmp_path / "subject.py").write_text(SOURCE.replace(old, new))
        (tmp_path / "subject_more.py").write_text("def later(): return 7".replace(old, new))
        return {"it": digests_of({"name": "subject.Model", "args": None})}

    assert edits(read(old, old), read(old, new)) == [f"{edited}, in the code of it"] * bool(edited)
