"""Finds out what this machine can run, and refuses one that can run nothing."""

import os
import subprocess
import sys
from importlib.util import find_spec

from benchmarks.gpu_check.parts import Machine

# Each module that the check needs, and the name of its package.
_NEEDED = {name: name for name in ("torch", "triton", "numpy", "omegaconf", "msgspec")}
_NEEDED |= {name: name for name in ("xxhash", "rich", "jinja2", "tokenizers", "pytest")}
_NEEDED |= {"yaml": "pyyaml"}
_SECONDS_TO_IMPORT = 60
_NO_TRANSFORMERS = "the comparison with the experts of transformers, which is not installed."


class CannotRun(Exception):
    """The check cannot start. The message says what to do."""


def inspect_machine(gpu: bool) -> Machine:
    """It also leaves the first GPU, or none, as the only one that the parts will see."""
    if missing := [package for module, package in _NEEDED.items() if not find_spec(module)]:
        missing += [] if find_spec("torchao") else ["torchao"]
        raise CannotRun(
            f"Run `pip install {' '.join(missing)}`, or name a folder of those wheels in WHEELS."
        )
    # ROCm heeds either name, and torch puts the second first.
    names = [n for n in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if n in os.environ]
    for name in names or ["CUDA_VISIBLE_DEVICES"]:
        os.environ[name] = os.environ.get(name, "0").partition(",")[0] if gpu else ""

    import torch

    from olmo_resume.distributed.determinism import describe_environment
    from olmo_resume.engine.float8 import has_fp8

    if gpu and not torch.cuda.is_available():
        raise CannotRun(
            f"{sys.executable} sees no GPU. Install torch for CUDA or ROCm, or set PYTHON. "
            "DEVICE=cpu tries the script without one."
        )
    device = torch.device("cuda" if gpu else "cpu")
    facts = describe_environment(device) | {"cores": len(os.sched_getaffinity(0))}
    without_fp8 = None
    if gpu and not has_fp8(device):
        without_fp8 = "fp8, which this GPU lacks."
    elif not find_spec("torchao"):
        without_fp8 = "fp8, which needs torchao. Install it, or add its wheel to WHEELS."
    return Machine(
        description=", ".join(f"{name} {value}" for name, value in facts.items() if value),
        gpu=gpu,
        without_fp8=without_fp8,
        without_core=_without_core(),
        without_transformers=None if find_spec("transformers") else _NO_TRANSFORMERS,
    )


def _without_core() -> str | None:
    """Its wheel may have come without the many packages that it needs."""
    if not find_spec("olmo_core"):
        return "the comparison with ai2-olmo-core, which is not installed."
    command = [sys.executable, "-c", "import benchmarks.peers.core"]
    try:
        subprocess.run(command, check=True, capture_output=True, timeout=_SECONDS_TO_IMPORT)
    except subprocess.SubprocessError as error:
        cause = "".join((error.stderr or b"").decode(errors="replace").splitlines()[-1:])
        return f"the comparison with ai2-olmo-core, which does not import ({cause or error})."
    return None
