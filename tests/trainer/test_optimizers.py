"""Whole runs under Muon and users' optimizers."""

import math
import shutil
import signal
from functools import partial

import pytest
import torch

from examples.new_optimizer import NoisyRowNorm
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.main import main
from olmo_resume.distributed.randomness import all_keyed
from tests.forks import plain
from tests.runs import Lab, assert_same_run, merged
from tests.trainer import faults

GROUP = {"params": "*.ln_f.weight", "optimizer": "adamw", "learning_rate": 1e-3}
OPTIMIZERS = {
    "muon": {"name": "muon", "adjust_lr_fn": "match_rms_adamw"},
    "adafactor": {"custom": {"name": "torch.optim.Adafactor"}, "groups": [GROUP]},
    "random": {"custom": {"name": "examples.new_optimizer.NoisyRowNorm"}},
}


def spiking(argv, killed_after=None):
    faults.poison(7, math.nan)
    return faults.killed_after(killed_after, argv)


@pytest.mark.parametrize(
    "name", ["adafactor", *(pytest.param(n, marks=pytest.mark.slow) for n in ("muon", "random"))]
)
def test_a_run_killed_rolled_back_and_moved_equals_the_one_that_never_stopped(tmp_path, name):
    lab = Lab(
        tmp_path,
        optimizer=OPTIMIZERS[name],
        stages=[{"at": 5, "set": {"optimizer.weight_decay": 0.3, "precision": "amp_bf16"}}],
        spikes={"action": "rollback", "rollback_steps": 3},
        checkpoint={"on_mismatch": "stop"},
        save_interval=2,
        save_interval_unsharded=4,
        max_duration=10,
    )
    lab.resume("straight", work=spiking, ranks=1)
    killed = partial(spiking, killed_after=3)
    lab.resume("moved", work=killed, exit_code=-signal.SIGKILL, ranks=1)
    assert "Rolling back" in lab.resume("moved", "--stop_at=8", work=spiking, ranks=3)
    shutil.rmtree(lab / "moved/step8")
    output = lab.resume("moved", work=spiking, ranks=2)
    assert "step8-unsharded" in output and "the weights and optimizer are as they were" in output
    assert_same_run(lab / "straight", lab / "moved")
    assert main(["inspect", str(lab / "moved"), "--check"]) == 0
    specs = open_checkpoint(lab / "moved").specs
    kept = {"muon": "momentum_buffer", "adafactor": "row_var", "random": "mean"}[name]
    dtype = "bfloat16" if name == "random" else "float32"
    assert specs[f"{kept}/transformer.blocks.0.att_proj.weight"].dtype == dtype


def plain_muon(model):
    """Each block of a fused weight is a parameter of its own."""
    fused = {"att_proj": [32, 16, 16], "ff_proj": [35, 35]}
    matrices = {
        weight: fused.get(name.split(".")[-2], len(weight))
        for name, weight in model.named_parameters()
        if ".blocks." in name and weight.ndim == 2
    }
    blocks = [block for weight, rows in matrices.items() for block in weight.data.split(rows)]
    muon = torch.optim.Muon(blocks, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")

    def hand_out(*_):
        parts = [part for weight, rows in matrices.items() for part in weight.grad.split(rows)]
        for block, part in zip(blocks, parts, strict=True):
            block.grad = part

    muon.register_step_pre_hook(hand_out)
    rest = [weight for weight in model.parameters() if weight not in matrices]
    return [muon, torch.optim.AdamW(rest, betas=(0.9, 0.95), eps=1e-5, weight_decay=0.1)]


def plain_random(model):
    """Each parameter draws what the trainer's would."""

    class Keyed(NoisyRowNorm):
        def _update(self, weight, state, group):
            key = "optimizer", 6198, state.get("steps", 0), names[weight]
            with all_keyed(weight.device, *key):
                super()._update(weight, state, group)

    names = {weight: name for name, weight in model.named_parameters()}
    return [Keyed(model.parameters(), lr=0, weight_decay=0.1)]


# What is computed in bf16 turns a last bit of the gradient into a hundredth of an update.
@pytest.mark.parametrize(
    ("name", "optimizers", "tolerance"),
    [
        ("muon", plain_muon, 6e-2),
        ("adafactor", lambda m: [torch.optim.Adafactor(m.parameters(), weight_decay=0.1)], 2e-3),
        ("random", plain_random, 1e-2),
    ],
)
def test_one_rank_equals_a_plain_torch_loop(tmp_path, name, optimizers, tolerance):
    model = {"custom": {"name": "olmo_resume.build_transformer"}, "n_kv_heads": 1}
    own = {"model": model, "optimizer": OPTIMIZERS[name] | {"groups": []}}
    lab = Lab(tmp_path, **merged(plain.SETTINGS, own))
    lab.train("run", ranks=1)
    plain.assert_equals_a_plain_loop(lab, "run", optimizers, tolerance=tolerance)


def test_an_optimizer_that_couples_parameters_is_refused_before_any_training(tmp_path):
    lab = Lab(tmp_path, optimizer={"custom": {"name": "tests.optim.forks.Adapting"}})
    assert "Adapting couples parameters" in lab.train("run", exit_code=2)
    assert not list((lab / "run").glob("step*"))
