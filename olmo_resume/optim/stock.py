"""The state of a torch optimizer that steps on the shards themselves, as shards and JSON."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.optim.regrouping import places_by_members


class StockOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, rank: int, prefix: str = ""
    ) -> None:
        self._optimizer, self._rank, self._prefix = optimizer, rank, prefix
        self._parameters = dict(model.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}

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
        return settings_of(optimizer, self._names) | {"state": outline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved settings, and make empty tensors to load into. No step is taken."""
        optimizer = self._optimizer
        load_settings(optimizer, self._names, state)
        optimizer.state.clear()
        for name, parameter in self._parameters.items():
            for key, entry in state["state"][name].items():
                optimizer.state[parameter][key] = _empty(entry, parameter)

    def _entries(self) -> dict[str, dict[str, Any]]:
        return {name: self._optimizer.state.get(p, {}) for name, p in self._parameters.items()}


def settings_of(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """Its kind, its groups' members, and their values that a scheduler might change.

    `names` has the name of each parameter, by its id.
    """

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, bool | int | float | str | None)

    groups = []
    for group in optimizer.param_groups:
        values = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in group.items()}
        groups.append({k: v for k, v in values.items() if k != "params" and is_plain(v)})
    members = [
        [names[id(parameter)] for parameter in group["params"] if id(parameter) in names]
        for group in optimizer.param_groups
    ]
    return {"kind": type(optimizer).__name__, "groups": groups, "members": members}


def group_order(now: Mapping[str, Any], saved: Mapping[str, Any]) -> list[int]:
    """The saved place of each group, from two results of `settings_of`."""
    return places_by_members(now["members"], saved["members"], "parameter group")


def load_settings(
    optimizer: torch.optim.Optimizer, names: Mapping[int, str], state: Mapping[str, Any]
) -> None:
    order = group_order(settings_of(optimizer, names), state)
    for group, place in zip(optimizer.param_groups, order, strict=True):
        for key, value in state["groups"][place].items():
            if key == "param_names":  # They go with `params`, whose order may have changed.
                continue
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
