"""Whole runs under Muon and users' optimizers."""

import math
import shutil
import signal
from functools import partial

import pytest

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.cli.main import main
from tests.runs import Lab, assert_same_run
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


def test_an_optimizer_that_couples_parameters_is_refused_before_any_training(tmp_path):
    lab = Lab(tmp_path, optimizer={"custom": {"name": "tests.optim.forks.Adapting"}})
    assert "Adapting couples parameters" in lab.train("run", exit_code=2)
    assert not list((lab / "run").glob("step*"))
