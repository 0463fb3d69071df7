"""All that differs between the versions of torch that the trainer runs on, or is private to it."""

import importlib
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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


def all_gather(*arguments: Any, **options: Any) -> Any:
    """Into one tensor. It has a new name from 2.13."""
    gather = getattr(torch.distributed, "all_gather_single", None)
    return (gather or torch.distributed.all_gather_into_tensor)(*arguments, **options)


def reduce_scatter(*arguments: Any, **options: Any) -> Any:
    """From one tensor. It has a new name from 2.13."""
    scatter = getattr(torch.distributed, "reduce_scatter_single", None)
    return (scatter or torch.distributed.reduce_scatter_tensor)(*arguments, **options)


def allow_fake_collectives() -> None:
    """Older versions know what a collective does to fake tensors only once this is imported."""
    importlib.import_module("torch.distributed._tools.fake_collectives")


def forget_meshes() -> None:
    """DTensor's caches would give a later job an earlier one's mesh, whose groups are gone."""
    debug = importlib.import_module("torch.distributed.tensor.debug")
    debug._clear_python_sharding_prop_cache()
    debug._clear_fast_path_sharding_prop_cache()


def in_backward() -> bool:
    """A forward pass that runs now is a recomputation."""
    return torch._C._current_graph_task_id() != -1


def backward_is_ending() -> bool:
    return torch._C._current_autograd_node() is None


def before_reducing(unit: Any, is_ready: Callable[[list[tuple[Tensor, Tensor]]], bool]) -> None:
    """Show `is_ready` each parameter's shard and whole. If it says no, FSDP2 asks again later."""
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    reduce = group.post_backward

    def ask_then_reduce(*unused: Any) -> None:
        gathered = [each for each in group.fsdp_params if hasattr(each, "_unsharded_param")]
        if is_ready([(each.sharded_param, each._unsharded_param) for each in gathered]):
            reduce(*unused)

    group.post_backward = ask_then_reduce


def notice_unfrozen_parameters(unit: Any) -> None:
    """FSDP2 settles the dtypes of a unit's gradients once, and on none if all is frozen then."""
    if (group := unit._get_fsdp_state()._fsdp_param_group) is not None:
        group._init_mp_dtypes()
