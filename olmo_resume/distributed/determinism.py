"""The process-wide settings that repeatable kernels need, and the environment they run in."""

import ctypes
import os
import platform
from importlib import metadata
from typing import Any

import numpy as np
import torch
import torch._inductor.config as inductor

from olmo_resume import __version__

_REPEATABLE = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "PYTORCH_TUNABLEOP_ENABLED": "0",  # ROCm would choose matrix kernels by timing them.
    "ROCBLAS_DEFAULT_ATOMICS_MODE": "0",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_kernels(deterministic: bool) -> None:
    """Call this before the device is first used: cuBLAS reads its setting once."""
    if deterministic:
        os.environ.update(_REPEATABLE)
        # The compiler, too, would make these choices by timing.
        inductor.max_autotune = inductor.coordinate_descent_tuning = inductor.shape_padding = False
        torch.set_float32_matmul_precision("highest")  # Some images switch TF32 on.
    # With warn_only, the fused attention backward would stay non-deterministic.
    torch.use_deterministic_algorithms(deterministic, warn_only=False)
    # No kernel here reads memory that it has not written, and filling it costs a pass.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations, as a GPU allocator does, and not fault them in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _processor() -> str:
    return f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()} CPU"


def _driver() -> str | None:
    for path in ("/sys/module/nvidia/version", "/sys/module/amdgpu/version"):
        if os.path.exists(path):
            with open(path) as file:
                return file.read().strip()
    return None


def describe_environment(device: torch.device) -> dict[str, Any]:
    """The hardware and versions of this rank."""
    environment = {
        "device": _processor(),
        "torch": str(torch.__version__),
        "olmo_resume": __version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
    if device.type == "cpu":
        return environment | {"instructions": torch.backends.cpu.get_cpu_capability()}
    flash = next(iter(metadata.distributions(name="flash_attn")), None)
    return environment | {
        "device": torch.cuda.get_device_name(device),
        "runtime": f"ROCm {torch.version.hip}"
        if torch.version.hip
        else f"CUDA {torch.version.cuda}",
        "driver": _driver(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        "flash_attn": flash and flash.version,
    }
