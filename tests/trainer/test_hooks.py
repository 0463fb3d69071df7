"""Callbacks that hold tensors or change training, and the two that are built in."""

import json
import math
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from olmo_resume import Callback, LogSpacedSaves
from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.export.writing import export
from olmo_resume.commands.main import main
from olmo_resume.errors import CheckpointError
from olmo_resume.launch.local import LocalJob
from tests.runs import LENGTH, Lab, assert_same_run, saved_bytes, write_tokens
from tests.trainer import faults

GAIN, TABLE = "transformer.ln_f.weight", "transformer.wte.weight"
SCORE, EMA_SCORE = "eval/held/CrossEntropyLoss", "eval/ema/held/CrossEntropyLoss"
DECAY, STEPS = 0.75, 9


class Meddling(Callback):
    """Uses every hook, and keeps a sharded tensor, a whole one and plain values."""

    def __init__(self, notes):
        self.notes, self.best = notes, (math.inf, 0)

    def on_model(self, model):
        self.weights = dict(model.named_parameters())
        self.moved = torch.zeros_like(self.weights[TABLE], dtype=torch.bfloat16)
        self.counts = torch.zeros(101, dtype=torch.int64)

    def before_step(self, number):
        self.weights[TABLE].requires_grad_(number > 2)

    def edit_batch(self, batch):
        if batch.step == 1:
            batch.labels[:, 1:] = -100

    def before_update(self, update):
        self.weights[GAIN].grad = None
        if update.number == 3:
            update.learning_rate *= 0.5
        if update.number == 5:
            update.skip()
        if update.number > 2:
            self.moved += self.weights[TABLE].grad.abs().bfloat16()

    @torch.no_grad()
    def after_step(self, step):
        self.weights[GAIN].mul_(0.5 if step.number == 4 else 1.0)
        self.counts += step.input_ids().flatten().bincount(minlength=101)
        step.log("train/drawn", torch.rand(()) + np.random.rand())

    def after_evaluation(self, evaluated):
        self.best = min(self.best, (evaluated.scores[EMA_SCORE], evaluated.number))
        evaluated.log("eval/best_step", self.best[1])

    def after_save(self, number, path):
        if os.environ["RANK"] == "0":
            with open(self.notes, "a") as file:
                print(number, open_checkpoint(path).description.progress.step, file=file)

    def state_dict(self):
        return {"moved": self.moved, "counts": self.counts, "best": self.best}

    def load_state_dict(self, state):
        self.moved, self.counts, self.best = state["moved"], state["counts"], state["best"]


def spiking(argv, killed_after=None):
    faults.poison(7, math.nan)
    return faults.killed_after(killed_after, argv)


def stopped_while_the_ema_is_in_the_model(argv):
    from olmo_resume.trainer.evaluation import callback

    def stop(_, weights):
        if weights:
            signal.raise_signal(signal.SIGTERM)

    callback._SECONDS_IT_MAY_DELAY_A_STOP = 0
    faults.after(callback, "swapped_in", stop)
    return spiking(argv)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")
    lab = Lab(
        folder,
        callbacks=[
            {"name": f"{__name__}.Meddling", "args": {"notes": str(folder / "saves")}},
            {"name": "olmo_resume.EMA", "args": {"decay": DECAY}},
            {"name": "olmo_resume.LogSpacedSaves"},
        ],
        evaluators=[{"label": "held", "data": {"paths": [write_tokens(folder / "held.npy", 16)]}}],
        eval_interval=4,
        device_eval_batch_size=2,
        stages=[{"at": 6, "set": {"activation_checkpointing": "whole_layer"}}],
        spikes={"action": "rollback", "rollback_steps": 1},
        checkpoint={"on_mismatch": "stop"},
        max_duration=STEPS,
    )
    lab.resume("straight", "--save_interval=1", work=spiking, ranks=1)
    lab.saves = (folder / "saves").read_text().splitlines()
    return lab


def weights_at(lab, step):
    source = open_checkpoint(lab / f"straight/step{step}")
    return {name[6:]: source.read(name) for name in source.specs if name.startswith("model/")}


def test_a_kill_a_rollback_other_ranks_and_a_save_during_the_emas_evaluation_change_nothing(lab):
    moved = partial(lab.resume, "moved", "--save_num_checkpoints_to_keep=1")
    moved(work=partial(spiking, killed_after=3), exit_code=-signal.SIGKILL, ranks=1)
    assert "evaluation of step 4 is cut short" in moved(
        work=stopped_while_the_ema_is_in_the_model, ranks=3
    )
    assert "Rolling back" in moved(work=spiking, ranks=2)
    assert_same_run(lab / "straight", lab / "moved")
    assert list(local_steps(lab / "moved")) == [1, 2, 4, 8, 9]


def test_each_hook_acts(lab):
    rows, weights = lab.rows("straight"), [weights_at(lab, step) for step in range(STEPS + 1)]
    assert rows[0]["train/CrossEntropyLoss"] == pytest.approx(math.log(101) / LENGTH, rel=0.1)
    assert [each[TABLE].equal(weights[0][TABLE]) for each in weights[2:4]] == [True, False]
    assert weights[-1][GAIN].equal(weights[0][GAIN] / 2)
    rates = [row["optim/learning_rate_group0"] for row in rows]
    assert rates[2] == pytest.approx((rates[1] + rates[3]) / 4)
    assert [row["step"] for row in rows if row["optim/skipped"]] == [5]
    assert all(weights[5][name].equal(weights[4][name]) for name in weights[4])
    assert len({row["train/drawn"] for row in rows}) == STEPS and rows[-1]["eval/best_step"] == 9
    assert set(lab.saves) == {f"{step} {step}" for step in range(STEPS + 1)}
    tokens = np.concatenate([np.fromfile(path, np.uint16) for path in lab.paths])
    seen = tokens.reshape(-1, LENGTH)[np.concatenate([*lab.indices("straight").values()])]
    counts = open_checkpoint(lab / "straight").read(f"callback {__name__}.Meddling/counts")
    assert counts.tolist() == np.bincount(seen.flatten(), minlength=101).tolist()


def test_the_ema_is_torchs_and_is_exported_and_scored(lab):
    expected = weights_at(lab, 1)
    for step in range(2, STEPS + 1):
        pairs = [*expected.values()], [*weights_at(lab, step).values()]
        torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)(*pairs, None)
    assert main(["export", "--ema", str(lab / "straight"), str(lab / "ema")]) == 0
    torch.testing.assert_close(load_file(lab / "ema/model.safetensors"), expected, rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="holds no EMA"):
        export(str(lab / "straight/step0"), lab / "none", "safetensors", ema="")

    arguments = ["eval", str(lab / "straight"), "--ema", "--json"]
    assert LocalJob(1, main, arguments, log=lab / "scores").wait(200) == [0]
    output, row = (lab / "scores").read_text(), lab.rows("straight")[-1]
    scores = json.loads(output[output.index("{") :])
    assert scores[SCORE] == row[EMA_SCORE] != row[SCORE]


@pytest.mark.slow
def test_a_run_in_a_new_folder_brings_along_the_state_to_roll_back_to(lab):
    flags = "--optimizer.custom={name: torch.optim.Adafactor}", "--spikes.rollback_steps=3"
    lab.train("old", *flags, "--stop_at=6", work=spiking, ranks=1)
    output = lab.train("new", *flags, f"--load_path={lab / 'old/step6'}", work=spiking)
    assert "step4 is copied here too" in output and "Rolling back to step 4" in output
    assert saved_bytes(lab / "new/step4") == saved_bytes(lab / "old/step4")


class Starting(Callback):
    """It makes its state once the weights have values, which is after the first save."""

    first = None

    def on_model(self, model):
        self.gain = model.get_parameter(GAIN)

    def on_start(self, number):
        self.first = self.gain.detach().clone() if self.first is None else self.first

    def after_step(self, step):
        step.log("train/moved", (self.gain - self.first).full_tensor().norm().item())

    def state_dict(self):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]


@pytest.mark.slow
def test_a_rollback_starts_a_callback_as_a_resume_would(tmp_path):
    callbacks, spikes = [{"name": f"{__name__}.Starting"}], {"action": "rollback"}
    lab = Lab(tmp_path, callbacks=callbacks, spikes=spikes, max_duration=8)
    assert "Rolling back to step 0" in lab.train("run", work=spiking, ranks=1)


class Looking(Callback):
    def before_update(self, update):
        update.log("optim/seen", update.grad_norm)


@pytest.mark.slow
def test_a_hook_that_only_looks_changes_no_bit_but_adding_it_begins_a_branch(tmp_path):
    lab = Lab(tmp_path, precision="amp_fp16", max_duration=4, max_grad_norm=0.1)
    lab.train("plain", "--save_interval=2", ranks=1)
    flags = f"--callbacks=[{{name: {__name__}.Looking}}]", f"--load_path={lab / 'plain/step2'}"
    lab.train("looked", *flags, ranks=1)
    assert lab.events("looked", "resume")[0]["reasons"] == ["callbacks changed"]
    assert lab.rows("looked")[-1]["state/digest"] == lab.rows("plain")[-1]["state/digest"]


class Failing(Callback):
    def after_step(self, step):
        if os.environ["RANK"] == "1":
            step.log("train/ratio", step.loss / (step.number - 2))


def test_an_error_on_one_rank_ends_all_with_its_traceback(tmp_path):
    lab = Lab(tmp_path, callbacks=[{"name": f"{__name__}.Failing"}])
    job = lab.start("run")
    assert job.wait(200) == [1, 1]
    output = job.log.read_text()
    assert "Traceback (most recent call last):" in output and f'File "{__file__}"' in output
    assert "step.loss / (step.number - 2)" in output
    assert "ZeroDivisionError" in lab.status("run")["reason"]


class KeepingAShard(Callback):
    def on_model(self, model):
        self.shard = model.get_parameter(TABLE).to_local()

    def state_dict(self):
        return {"shard": self.shard}


@pytest.mark.slow
def test_state_that_differs_between_ranks_is_refused_at_the_first_save(tmp_path):
    lab = Lab(tmp_path, callbacks=[{"name": f"{__name__}.KeepingAShard"}])
    assert "not its to_local()" in lab.train("run", exit_code=2)


@pytest.mark.parametrize("factor", [2, 10, 1.5, 3, 10**0.25])
def test_log_spaced_saves_fall_on_each_power(factor):
    due = [step for step in range(1, 3000) if LogSpacedSaves(factor, until=2500).is_due(step)]
    assert due == sorted({n for power in range(40) if (n := round(factor**power)) <= 2500})
