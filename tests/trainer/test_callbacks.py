"""A user's callbacks and sinks: each one class, named in the config."""

import math
import os
import shutil
import signal
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from olmo_resume import Callback, Sink, UserError
from olmo_resume.checkpoint.source import Description
from olmo_resume.commands.replay.rerun import replay
from olmo_resume.config.imports import instantiate
from olmo_resume.config.sections import CustomConfig
from olmo_resume.engine.promise import Promise
from olmo_resume.engine.stateful import load_parts, save_parts
from olmo_resume.errors import CheckpointError, ConfigError
from olmo_resume.trainer.callbacks.base import HookContext
from olmo_resume.trainer.callbacks.saved import CallbackState
from tests.conftest import ROOT
from tests.runs import Lab
from tests.trainer import faults
from tests.trainer.holding import Holding

LOSS, SMOOTHED = "train/CrossEntropyLoss", "train/SmoothedLoss"
METRIC = "--callbacks=[{name: examples.my_fork.SmoothedLoss, args: {decay: 0.75}}]"
BAD_BATCH = 9


def assert_smoothed(rows):
    average = rows[0][LOSS]
    for row in rows:
        average = 0.75 * average + 0.25 * row[LOSS]
        assert row[SMOOTHED] == average, row["step"]


def spiking(argv, killed_after=None):
    faults.poison(BAD_BATCH, math.nan)
    return faults.killed_after(killed_after, argv)


def test_a_metric_and_a_sink_survive_a_kill_other_ranks_and_a_rollback(tmp_path):
    sink = {"name": "examples.my_fork.CsvSink", "args": {"path": "${save_folder}/losses.csv"}}
    spikes = {"action": "rollback", "rollback_steps": 3}
    lab = Lab(tmp_path, sinks=[sink], spikes=spikes, max_duration=12)
    lab.resume("run", METRIC, work=partial(spiking, killed_after=7), exit_code=-signal.SIGKILL)
    assert "Rolling back to step 6" in lab.resume("run", METRIC, work=spiking, ranks=1)
    rows = lab.rows("run")
    assert [row["data/batch"] for row in rows] == [n for n in range(1, 14) if n != BAD_BATCH]
    assert_smoothed(rows)
    written = (lab / "run/losses.csv").read_text()
    assert written == "".join(f"{row['step']},{row[LOSS]}\n" for row in rows)

    # A tool that is given only the run folder imports none of the code that it names.
    config = lab / "run/config.yaml"
    config.write_text(config.read_text().replace("examples.my_fork", "not_installed"))
    assert replay(lab / "run", 12, ranks=1)["identical"]


def test_a_callback_added_since_a_checkpoint_starts_afresh_even_by_a_rollback(tmp_path):
    lab = Lab(tmp_path, spikes={"action": "rollback", "rollback_steps": 3}, max_duration=10)
    lab.train("run", "--stop_at=5", ranks=1)
    assert "exact continuation" in lab.resume("run", METRIC, work=spiking, ranks=1)
    assert lab.events("run", "rollback")
    assert_smoothed(lab.rows("run")[5:])


def test_a_checkpoint_of_the_first_release_takes_a_callback(tmp_path):
    lab = Lab(tmp_path)
    shutil.copytree(ROOT / "tests/checkpoint/format1", tmp_path, dirs_exist_ok=True, symlinks=True)
    lab.resume("run", METRIC, "--stop_at=6", ranks=1, folder=tmp_path)
    assert [SMOOTHED in row for row in lab.rows("run")] == [False] * 3 + [True] * 3
    assert_smoothed(lab.rows("run")[3:])


class AskingOnOneRank(Callback):
    def after_step(self, step):
        if os.environ["RANK"] == "1" and step.number == 2:
            step.request_save()
        if os.environ["RANK"] == "1" and step.number == 4:
            step.request_stop("that is enough")


class BrokenSink(Sink):
    def row(self, row):
        raise OSError("The dashboard is down.")


def test_requests_act_at_their_step_and_a_broken_sink_stops_nothing(tmp_path):
    names = [{"name": f"{__name__}.{kind.__name__}"} for kind in (AskingOnOneRank, BrokenSink)]
    lab = Lab(tmp_path, callbacks=names[:1], sinks=names[1:])
    job = lab.start("run")
    assert job.wait(200) == [0, 0], job.log.read_text()
    assert job.log.read_text().count("Training goes on without the sink BrokenSink") == 1
    assert [event["step"] for event in lab.events("run", "save")] == [0, 2, 4]
    assert (lab.status("run")["state"], lab.status("run")["reason"]) == (
        "stopped",
        "that is enough",
    )


def test_a_sink_that_cannot_be_made_ends_every_rank_before_anything_is_written(tmp_path):
    lab = Lab(tmp_path, sinks=[{"name": "examples.my_fork.CsvSink"}])
    assert lab.train("run", exit_code=2).count("sinks.0.args: cannot make") == 2
    assert not (lab / "run").exists()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("Watcher", None, r"callbacks\.0\.name needs a module"),
        ("no_such_fork.Watcher", None, "cannot import Watcher from no_such_fork"),
        ("examples.my_fork.Watcher", None, "cannot import Watcher from examples.my_fork"),
        ("examples.my_fork.CsvSink", None, "not a subclass of olmo_resume.Callback"),
        ("math.pi", None, "not a subclass"),
        ("examples.my_fork.SmoothedLoss", {"dekay": 1}, r"0\.args.*dekay.*takes \(decay=0.99\)"),
    ],
)
def test_a_bad_name_or_argument_is_named(name, args, message):
    with pytest.raises(ConfigError, match=message):
        instantiate(CustomConfig(name, args), Callback, "callbacks.0")


def alone(callback):
    part = CallbackState(callback, "mine")
    part.attach(
        SimpleNamespace(rank=0, size=1, device=torch.device("cpu"), raise_on_all_ranks=nullcontext),
        None,
        Promise(),
    )
    return part


def test_an_older_state_is_migrated_and_no_other_version_is_guessed_at():
    class Second(Holding):
        version = 2

    class Migrating(Second):
        def migrate(self, state, version):
            return {"from": version, "total": state["sum"]}

    def reloaded(old, new):
        parts = save_parts({"mine": alone(old({"sum": 3}))})
        source = SimpleNamespace(location="step5", description=Description(None, parts=parts))
        for room in load_parts({"mine": alone(callback := new({}))}, source):
            room.finish()
        return callback.state

    assert reloaded(Holding, Migrating) == {"from": 1, "total": 3}
    assert reloaded(Migrating, Migrating) == {"sum": 3}
    for old, new in ((Holding, Second), (Second, Holding)):
        with pytest.raises(CheckpointError, match=f"step5 holds version {old.version} of the mine"):
            reloaded(old, new)


@pytest.mark.parametrize("name", ["step", "state/digest"])
def test_a_callback_cannot_overwrite_what_the_trainer_logs(name):
    with pytest.raises(UserError, match=name):
        HookContext(number=1, row={"step": 1}).log(name, 0)
