"""The optimizer that `optimizer.custom` names."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from olmo_resume.config import OptimizerConfig
from olmo_resume.config.imports import call, import_name
from olmo_resume.errors import ConfigError
from olmo_resume.optim.groups import Group
from olmo_resume.optim.per_parameter import OptimizerFactory, refuse_closure

_SETTING = "optimizer.custom"


class CustomFactory(OptimizerFactory):
    """Calls `name(groups, lr=..., **args)`."""

    def __init__(
        self,
        config: OptimizerConfig,
        groups: Mapping[str, Group],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        assert config.custom is not None
        self._entry = config.custom
        self._peak = config.learning_rate
        self._groups = groups
        self.label, self.shapes = f"{_SETTING}: {config.custom.name}", shapes
        found = import_name(config.custom.name, f"{_SETTING}.name")
        refuse_closure(found if inspect.isclass(found) else None, self.label)

    def group_of(self, name: str) -> int:
        return id(self._groups[name])

    def settings(self, name: str) -> dict[str, Any]:
        group = self._groups[name]
        return {"lr": self._peak * group.lr_factor, "weight_decay": group.weight_decay}

    def build(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        groups: dict[int, dict[str, Any]] = {}
        for name, parameter in parameters.items():
            empty: dict[str, Any] = {"params": [], "param_names": []} | self.settings(name)
            group = groups.setdefault(self.group_of(name), empty | self._groups[name].args)
            group["params"].append(parameter)
            group["param_names"].append(name)
        made = call(self._entry, _SETTING, list(groups.values()), lr=self._peak)
        if not isinstance(made, torch.optim.Optimizer):
            raise ConfigError(
                f"{self.label} gave a {type(made).__name__}, not a torch.optim.Optimizer. "
                "Derive it from that."
            )
        refuse_closure(type(made), self.label)
        if train := getattr(made, "train", None):  # One that has modes steps only in this one.
            train()
        return made
