"""The process-wide settings that repeatable kernels need, and the environment they run in."""

import ctypes
import logging
import os
import platform
from importlib import metadata
from typing import Any

import numpy as np
import torch
import torch._functorch.config

from olmo_resume import __version__
from olmo_resume.distributed.torch_versions import check_version, processor_name

log = logging.getLogger(__name__)

# Raise this with any change to the bits of a step. A new version of the package that changes
# none is still an exact continuation.
BITS_VERSION = 1

REPEATABLE = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "PYTORCH_TUNABLEOP_ENABLED": "0",  # ROCm would choose matrix kernels by timing them.
    "ROCBLAS_DEFAULT_ATOMICS_MODE": "0",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_kernels(deterministic: bool) -> None:
    """Call this before the device is first used: cuBLAS reads its setting once."""
    if line := check_version():
        log.warning("%s", line)
    if deterministic:
        os.environ.update(REPEATABLE)
        if torch.version.hip:  # The other library's deterministic backward pass is far dearer.
            torch.backends.cuda.preferred_rocm_fa_library("aotriton")
        torch.set_float32_matmul_precision("highest")  # Some images switch TF32 on.
    # With warn_only, the fused attention backward would stay non-deterministic.
    torch.use_deterministic_algorithms(deterministic, warn_only=False)
    # No kernel here reads memory that it has not written, and filling it costs a pass.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic
    # Compiled recomputation would give each random operator on a GPU a generator of its own,
    # seeded once in a process. Its masks would follow from what that process had run before.
    torch._functorch.config.graphsafe_rng_functionalization = False


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations, as a GPU allocator does, and not fault them in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _installed(*packages: str) -> str | None:
    versions = [found.version for name in packages for found in metadata.distributions(name=name)]
    return " and ".join(dict.fromkeys(versions)) or None


def _driver() -> str | None:
    for path in ("/sys/module/nvidia/version", "/sys/module/amdgpu/version"):
        if os.path.exists(path):
            with open(path) as file:
                return file.read().strip()
    return None


def describe_environment(device: torch.device) -> dict[str, Any]:
    """The hardware and versions of this rank."""
    environment = {
        "device": f"{processor_name()} CPU",
        "torch": str(torch.__version__),
        "olmo_resume": __version__,
        "bits": BITS_VERSION,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "torchao": _installed("torchao"),
    }
    if device.type == "cpu":
        return environment | {"instructions": torch.backends.cpu.get_cpu_capability()}
    return environment | {
        "device": torch.cuda.get_device_name(device),
        "runtime": f"ROCm {torch.version.hip}"
        if torch.version.hip
        else f"CUDA {torch.version.cuda}",
        "driver": _driver(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        "flash_attn": _installed("flash_attn", "flash_attn_3"),
        "triton": _installed("triton", "triton_rocm", "pytorch_triton", "pytorch_triton_rocm"),
    }
