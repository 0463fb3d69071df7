"""Any torch optimizer's state, as shards and plain JSON."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from olmo_resume.distributed.shards import Shard, shard_of


class StockOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module, rank: int) -> None:
        self._optimizer, self._rank = optimizer, rank
        self._parameters = dict(model.named_parameters())
        self.parts: dict[str, Any] = {}

    @property
    def moments(self) -> dict[str, Shard]:
        """The state's tensors, as `KEY/PARAMETER`."""
        return {
            f"{key}/{name}": shard_of(value, self._rank)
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
        groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        return {"kind": type(optimizer).__name__, "state": outline, "groups": groups}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved settings, and make empty tensors to load into. No step is taken."""
        optimizer = self._optimizer
        for group, settings in zip(optimizer.param_groups, state["groups"], strict=True):
            group.update({k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()})
        optimizer.state.clear()
        for name, parameter in self._parameters.items():
            for key, entry in state["state"][name].items():
                optimizer.state[parameter][key] = _empty(entry, parameter)

    def _entries(self) -> dict[str, dict[str, Any]]:
        return {name: self._optimizer.state.get(p, {}) for name, p in self._parameters.items()}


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
