"""Puts a test's jobs on a device, and skips what that device cannot run."""

from importlib.util import find_spec

import pytest
import torch

from olmo_resume.distributed.world import SHARE_GPUS
from olmo_resume.engine.float8 import has_fp8
from tests.conftest import unavailable
from tests.model.build import DEVICES

SLOW_ON_CPU = [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]]


def placement(device, ranks=1):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    shared = {SHARE_GPUS: "1"} if ranks > torch.cuda.device_count() else {}
    return {"ranks": ranks, "environment": hidden if device == "cpu" else shared}


def needs_fp8(device):
    if not find_spec("torchao"):
        unavailable("needs the package torchao")
    if device == "cuda" and not has_fp8(torch.device(device)):
        pytest.skip("needs a GPU with fp8")
