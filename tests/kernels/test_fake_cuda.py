"""A whole step takes every GPU branch, on fake tensors, and moves no more than it must."""

import json
import subprocess
import sys

import pytest

from olmo_resume.config import load_config
from olmo_resume.model.sizes import parameter_count
from tests.conftest import ROOT

CONFIG = ROOT / "configs/olmo2-7b-tuned.yaml"
TWO_STAGES = "--fsdp.sharding_strategy=FULL_SHARD", "--reduce_group_size=8"


def counted(ranks, *overrides, config=CONFIG):
    command = [sys.executable, "-m", "benchmarks.counts", config, f"--ranks={ranks}", "--json"]
    done = subprocess.run(
        [*command, *overrides], cwd=ROOT, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), parameter_count(load_config(config, overrides).model)


def test_a_step_on_64_ranks_makes_each_pass_once():
    found, parameters = counted(64, "--model.n_layers=2", *TWO_STAGES)
    assert (found["attention"], found["communicators"]) == ("flash-attn-split", 3)
    sums, update = found["parts"]["ordered sums"], found["parts"]["norm, update and digests"]
    # Gradients are reordered and read as bf16. Each node's fp32 sums are written, read and added.
    assert sums["bytes"] == pytest.approx(parameters * (6 + 4 / 8 + 4 / 8 + 4 / 64), rel=0.01)
    assert sums["launches"] == 3 * 5  # A copy and two sums, for two blocks, both ends and the root.
    # The gradient is read three times, and the weight and moments read and written once.
    assert update["bytes"] == pytest.approx(parameters / 64 * 4 * 9, rel=0.01)
    assert update["launches"] < 40


@pytest.mark.slow
@pytest.mark.parametrize(("degree", "waits"), [(8, 2), (1, 0)])
def test_experts_wait_once_a_layer_at_most_and_launch_nothing_for_each_expert(degree, waits):
    overrides = "--model.n_layers=2", f"--expert_parallel={degree}"
    found, _ = counted(8, *overrides, config=ROOT / "configs/olmoe-1b-7b.yaml")
    assert found["waits"] == waits
    assert found["parts"]["matrix products"]["launches"] < 2 * 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ["--fused_loss=false", "--precision=amp_fp16"]),
        (3, ["--optimizer.name=lionw", "--model.weight_tying=true"]),
        (16, ["--determinism=off", "--activation_checkpointing=whole_layer"]),
    ],
)
def test_other_settings_take_their_gpu_branches(ranks, overrides):
    found, _ = counted(ranks, "--model.n_layers=1", *overrides)
    assert ("ordered sums" in found["parts"]) == ("--determinism=off" not in overrides)
