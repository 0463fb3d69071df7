"""A moving average of the weights. It uses only what any callback may."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from olmo_resume.trainer.callbacks.base import Callback, Step


class EMA(Callback):
    """Copies the weights at step `start`. Then, every `every` steps, it keeps `decay` of itself
    and takes the rest from the weights. The evaluators score it as `eval/LABEL/...`."""

    changes_training = False

    def __init__(
        self, decay: float = 0.999, every: int = 1, start: int = 1, label: str = "ema"
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, not {decay}")
        if type(every) is not int or type(start) is not int or every < 1 or start < 0:
            raise ValueError("every must be a whole number above 0, and start a step's number")
        if not re.fullmatch(r"[\w.-]+", str(label)):
            raise ValueError("label may hold only letters, digits, dots and dashes")
        self.decay = decay
        self.every = every
        self.start = start
        self.label = str(label)
        self.average: dict[str, Any] = {}  # DTensors, sharded as the parameters are.

    def on_model(self, model: nn.Module) -> None:
        self._weights: dict[str, Any] = dict(model.named_parameters())

    def on_start(self, number: int) -> None:
        """The average of a parameter that a fork has added starts from its values."""
        if self.average:
            self.average = {
                name: self.average[name] if name in self.average else each.detach().clone()
                for name, each in self._weights.items()
            }

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        if step.number < self.start or (step.number - self.start) % self.every:
            return
        if not self.average:
            self.average = {name: each.detach().clone() for name, each in self._weights.items()}
            return
        averages = [self.average[name].to_local() for name in self._weights]
        weights = [each.to_local() for each in self._weights.values()]
        torch._foreach_lerp_(averages, weights, 1 - self.decay)

    def weights_to_evaluate(self) -> dict[str, Mapping[str, Tensor]]:
        return {self.label: self.average} if self.average else {}

    def state_dict(self) -> dict[str, Any]:
        return {"ema": self.label, "average": self.average}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.average = state["average"]
