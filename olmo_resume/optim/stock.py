"""Splits a torch optimizer's state into shards and plain JSON, and joins it again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from olmo_resume.distributed.shards import Shard, shard_of


def split_state(
    optimizer: torch.optim.Optimizer, model: nn.Module, rank: int
) -> tuple[dict[str, Shard], dict[str, Any]]:
    """The tensors, as `KEY/PARAMETER`, and what `make_room` needs to hold them again."""
    shards, outline = {}, {}
    for name, parameter in model.named_parameters():
        entries: dict[str, Any] = {}
        for key, value in optimizer.state.get(parameter, {}).items():
            if not isinstance(value, Tensor):
                entries[key] = {"value": value}
                continue
            shards[f"{key}/{name}"] = shard_of(value, rank)
            entries[key] = {
                "shape": None if isinstance(value, DTensor) else list(value.shape),
                "dtype": str(value.dtype).removeprefix("torch."),
                "on_host": value.device.type == "cpu",
            }
        outline[name] = entries
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    return shards, {"kind": type(optimizer).__name__, "state": outline, "groups": groups}


def make_room(optimizer: torch.optim.Optimizer, model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give the optimizer the saved settings, and empty tensors to load into. It takes no step."""
    for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update({k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()})
    optimizer.state.clear()
    for name, parameter in model.named_parameters():
        for key, entry in saved["state"][name].items():
            optimizer.state[parameter][key] = _empty(entry, parameter)


def _empty(entry: Mapping[str, Any], parameter: Tensor) -> Any:
    if "value" in entry:
        return entry["value"]
    dtype = getattr(torch, entry["dtype"])
    if entry["shape"] is None:
        return torch.zeros_like(parameter, dtype=dtype)
    device = "cpu" if entry["on_host"] else parameter.device
    return torch.zeros(entry["shape"], dtype=dtype, device=device)
