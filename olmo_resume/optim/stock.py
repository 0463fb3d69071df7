"""The state of a torch optimizer that steps on the shards themselves, as shards and JSON."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from olmo_resume.distributed.shards import Shard, shard_of


class StockOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, rank: int, prefix: str = ""
    ) -> None:
        self._optimizer, self._rank, self._prefix = optimizer, rank, prefix
        self._parameters = dict(model.named_parameters())

    @property
    def moments(self) -> dict[str, Shard]:
        """The state's tensors, as `KEY/PARAMETER`."""
        return {
            f"{self._prefix}{key}/{name}": shard_of(value, self._rank)
            for name, entries in self._entries().items()
            for key, value in entries.items()
            if isinstance(value, Tensor)
        }

    def state_dict(self) -> dict[str, Any]:
        optimizer = self._optimizer
        outline = {
            name: {key: _outline(value) for key, value in entries.items()}
            for name, entries in self._entries().items()
        }
        return settings_of(optimizer) | {"state": outline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved settings, and make empty tensors to load into. No step is taken."""
        optimizer = self._optimizer
        load_settings(optimizer, state)
        optimizer.state.clear()
        for name, parameter in self._parameters.items():
            for key, entry in state["state"][name].items():
                optimizer.state[parameter][key] = _empty(entry, parameter)

    def _entries(self) -> dict[str, dict[str, Any]]:
        return {name: self._optimizer.state.get(p, {}) for name, p in self._parameters.items()}


def settings_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its kind, and the values in its groups that a scheduler might change."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, bool | int | float | str | None)

    groups = []
    for group in optimizer.param_groups:
        values = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in group.items()}
        groups.append({k: v for k, v in values.items() if k != "params" and is_plain(v)})
    return {"kind": type(optimizer).__name__, "groups": groups}


def load_settings(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    for group, settings in zip(optimizer.param_groups, state["groups"], strict=True):
        for key, value in settings.items():
            if isinstance(now := group.get(key), Tensor):
                now.copy_(now.new_tensor(value))
            else:
                is_tuple = isinstance(value, list) and not isinstance(now, list)
                group[key] = tuple(value) if is_tuple else value


def _outline(value: Any) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        return {"value": value}
    return {
        "shape": None if isinstance(value, DTensor) else list(value.shape),
        "dtype": str(value.dtype).removeprefix("torch."),
        "on_host": value.device.type == "cpu",
    }


def _empty(entry: Mapping[str, Any], parameter: Tensor) -> Any:
    if "value" in entry:
        return entry["value"]
    dtype = getattr(torch, entry["dtype"])
    if entry["shape"] is None:
        return torch.zeros_like(parameter, dtype=dtype)
    device = "cpu" if entry["on_host"] else parameter.device
    return torch.zeros(entry["shape"], dtype=dtype, device=device)
