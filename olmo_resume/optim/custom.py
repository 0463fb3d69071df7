"""The optimizer that `optimizer.custom` names."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from olmo_resume.config import OptimizerConfig
from olmo_resume.config.imports import call, import_name, last_frame
from olmo_resume.errors import ConfigError
from olmo_resume.optim.groups import Group
from olmo_resume.optim.trial import Findings, refuse_closure, try_optimizer

_SETTING = "optimizer.custom"


class CustomFactory:
    """Calls `name(groups, lr=..., **args)`. `group_of` gives a parameter's group as it is now."""

    def __init__(self, config: OptimizerConfig, group_of: Callable[[str], Group]) -> None:
        assert config.custom is not None
        self._config, self._entry, self._group_of = config, config.custom, group_of
        self.label = f"{_SETTING}: {config.custom.name}"
        self.has_modes = False  # As a schedule-free one has. It is known after `check`.
        found = import_name(config.custom.name, f"{_SETTING}.name")
        refuse_closure(found if inspect.isclass(found) else None, self.label)

    def settings(self, name: str, rate: float) -> dict[str, Any]:
        """What the trainer puts into the parameter's group before each step."""
        group = self._group_of(name)
        return {"lr": rate * group.lr_factor, "weight_decay": group.weight_decay}

    def __call__(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        peak, groups = self._config.learning_rate, dict[int, dict[str, Any]]()
        for name, parameter in parameters.items():
            group = self._group_of(name)
            empty = {"params": [], "param_names": [], **self.settings(name, peak), **group.args}
            members = groups.setdefault(id(group), empty)
            members["params"].append(parameter)
            members["param_names"].append(name)
        made = call(self._entry, _SETTING, list(groups.values()), lr=peak)
        if not isinstance(made, torch.optim.Optimizer):
            raise ConfigError(
                f"{self.label} gave a {type(made).__name__}, not a torch.optim.Optimizer. "
                "Derive it from that."
            )
        refuse_closure(type(made), self.label)
        if train := getattr(made, "train", None):  # A schedule-free one steps only after this.
            train()
            self.has_modes = True
        return made

    def check(self, shapes: Mapping[str, tuple[int, ...]], device: torch.device) -> Findings:
        """Refuse an optimizer that cannot be used."""
        settings = partial(self.settings, rate=self._config.learning_rate)
        try:
            return try_optimizer(
                self, shapes, lambda name: id(self._group_of(name)), settings, device, self.label
            )
        except (TypeError, ValueError) as error:  # How torch's refuse a value or a shape.
            raise ConfigError(
                f"{self.label} failed in a trial step, with {type(error).__name__}: {error} "
                f"(at {last_frame(error)}). Check {_SETTING}.args. To keep some parameters from "
                "it, give them `optimizer: adamw` under optimizer.groups."
            ) from None
