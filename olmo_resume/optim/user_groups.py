"""The parameter groups of an optimizer that the user has built, as a checkpoint holds them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from olmo_resume.optim.regrouping import places_by_members


class SavedGroups:
    """The optimizer's class, its groups' members, and the values that a scheduler might change."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        self._optimizer = optimizer
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}

    def _members(self) -> list[list[str]]:
        return [
            [self._names[id(each)] for each in group["params"] if id(each) in self._names]
            for group in self._optimizer.param_groups
        ]

    def saved_order(self, saved: Mapping[str, Any]) -> list[int]:
        """The place of each group in that `state_dict`."""
        return places_by_members(self._members(), saved["members"], "parameter group")

    def state_dict(self) -> dict[str, Any]:
        groups = []
        for group in self._optimizer.param_groups:
            values = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in group.items()}
            groups.append({k: v for k, v in values.items() if k != "params" and _is_plain(v)})
        kind = type(self._optimizer).__name__
        return {"kind": kind, "groups": groups, "members": self._members()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        order = self.saved_order(state)
        for group, place in zip(self._optimizer.param_groups, order, strict=True):
            for key, value in state["groups"][place].items():
                if key == "param_names":  # They go with `params`, whose order may have changed.
                    continue
                if isinstance(now := group.get(key), Tensor):
                    now.copy_(now.new_tensor(value))
                else:
                    is_tuple = isinstance(value, list) and not isinstance(now, list)
                    group[key] = tuple(value) if is_tuple else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)
