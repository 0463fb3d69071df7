"""Compiled runs in bf16 and fp8, at real sizes, killed and resumed. A CPU runs them as toys.

A case makes only three starts, two of them at once, since compiling takes most of its time.
"""

import signal
from functools import partial

import numpy as np
import pytest

from olmo_resume.kernels import selection
from olmo_resume.model.experts.mixture import GROUPED_KERNEL
from tests.gpu.cases import CASES
from tests.gpu.support import SLOW_ON_CPU, needs_fp8, placement
from tests.runs import SETTINGS, Lab, assert_same_run, merged
from tests.trainer import faults

TUNED = {
    **{"precision": "amp_bf16", "fused_loss": True, "compile": {}, "fsdp": {"precision": "mixed"}},
    **{"global_train_batch_size": 6, "max_duration": 5, "save_interval": 100},
    **{"no_pre_train_checkpoint": True, "hang_timeout": 900},
    "checkpoint": {"on_mismatch": "stop"},
    "model": {"n_layers": 1, "flash_attention": True},
}


def as_a_toy(settings):
    windows = settings["model"].get("sliding_windows")
    model = {"d_model": 32, "n_heads": 2, "mlp_hidden_size": 64, "max_sequence_length": 32}
    model |= {"embedding_size": 128, "sliding_windows": windows and [min(w, 8) for w in windows]}
    return merged(settings, {"model": model, "compile": None})


def lengthen_some_documents(path):
    """So that documents longer than any window lie beside those of about a hundred tokens."""
    tokens = np.fromfile(path, np.uint16)
    is_end = tokens == SETTINGS["model"]["eos_token_id"]
    tokens[is_end & (np.arange(len(tokens)) % 8192 < 6000)] = 0
    tokens.tofile(path)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", SLOW_ON_CPU)
def test_a_killed_run_goes_on_exactly_on_fewer_ranks(tmp_path, device, case):
    settings = merged(TUNED, CASES[case])
    if "float8" in settings:
        needs_fp8(device)
    lab = Lab(tmp_path, (4096, 4096), **settings if device == "cuda" else as_a_toy(settings))
    lengthen_some_documents(lab.paths[0])
    straight = lab.start("straight", **placement(device))
    try:
        killed = {"work": partial(faults.killed_after, 3), "exit_code": -signal.SIGKILL}
        flags = "--save_interval=2", f"--expert_parallel={2 if case == 'experts' else 1}"
        lab.train("moved", *flags, **killed, **placement(device, 2), timeout=600)
        lab.resume("moved", **placement(device), timeout=600)
        assert straight.wait(600) == [0], straight.log.read_text()
    finally:
        straight.wait(0)
    assert [event["step"] for event in lab.events("moved", "resume")] == [2]
    assert_same_run(lab / "straight", lab / "moved")
    if device == "cuda":  # A kernel that failed its check would have been left out.
        environment = lab.events("moved", "start")[-1]["environment"]
        # Older GPUs have no grouped product. `test_experts.py` says whether this one should.
        kernels = [name for name in environment["kernels"] if name != GROUPED_KERNEL]
        assert kernels == list(selection.ROUNDING)
        assert environment["attention"] not in ("sdpa-efficient", "sdpa-math")
