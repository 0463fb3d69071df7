"""All that differs between the versions of torch that the trainer runs on."""

import importlib
import platform
import re
from pathlib import Path
from typing import Any

import torch

from olmo_resume.errors import UserError

OLDEST, NEWEST = (2, 10), (2, 13)


def check_version(version: str = str(torch.__version__)) -> str | None:
    """Refuse a torch that is too old, and return a line for the log about one that is untested.

    Only the first two numbers count, since vendors' images have versions such as 2.10.0a0+git.
    """
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < OLDEST:
        raise outdated("its FSDP gives wrong gradients here", version)
    return f"torch {version} is newer than any that was tested." if release > NEWEST else None


def outdated(cause: str, version: str = str(torch.__version__)) -> UserError:
    """A vendor's pre-release can have an old torch's faults under a new number."""
    return UserError(
        f"torch {version} is too old: {cause}. Install a release from {OLDEST[0]}.{OLDEST[1]} to "
        f"{NEWEST[0]}.{NEWEST[1]}, or use a newer image."
    )


def processor_name() -> str:
    if hasattr(torch.cpu, "get_capabilities"):  # From 2.11.
        return torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def allow_fake_collectives() -> None:
    """Older versions know what a collective does to fake tensors only once this is imported."""
    importlib.import_module("torch.distributed._tools.fake_collectives")


def send_zeros_for_unused_parameters(unit: Any) -> None:
    """Every rank must send the same layout, even where a microbatch leaves a parameter unused."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # From 2.13.
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    send = group.post_backward

    def fill_then_send(*unused: Any) -> None:
        for parameter in group.fsdp_params:
            whole = getattr(parameter, "_unsharded_param", None)
            if whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
        send(*unused)

    group.post_backward = fill_then_send
