"""Choosing the next token, by the rules of `transformers` and with its random numbers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from olmo_resume.errors import CheckpointError

_LOWEST_TEMPERATURE = 1e-12  # Any lower counts as 0, since the logits might overflow.


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int = 0

    @property
    def is_random(self) -> bool:
        given = self.temperature, self.top_k, self.top_p, self.min_p
        is_cold = self.temperature is not None and self.temperature < _LOWEST_TEMPERATURE
        return not is_cold and any(each is not None for each in given)

    def for_transformers(self) -> dict[str, Any]:
        """The arguments of a `GenerationConfig`, where one left out would mean a top-k of 50."""
        always = {"max_new_tokens": self.max_tokens, "repetition_penalty": self.repetition_penalty}
        if not self.is_random:
            return always | {"do_sample": False}
        return always | {
            "do_sample": True,
            "temperature": self.temperature or 1.0,
            "top_k": self.top_k or 0,
            "top_p": self.top_p or 1.0,
            "min_p": self.min_p,
        }

    def choose(self, logits: Tensor, so_far: Tensor) -> Tensor:
        """The next id, as a tensor of one, from a vector of logits."""
        logits = logits.to(torch.float32, copy=True)
        if penalty := self.repetition_penalty:
            seen = logits[so_far]
            logits[so_far] = torch.where(seen < 0, seen * penalty, seen / penalty)
        if not self.is_random:
            return logits.argmax(keepdim=True, dim=0)
        logits /= self.temperature or 1.0
        if self.top_k:
            logits[logits < logits.topk(min(self.top_k, len(logits))).values[-1]] = -math.inf
        if self.top_p:
            rising, order = logits.sort()
            is_tail = rising.softmax(0).cumsum(0) <= 1 - self.top_p
            logits[order[:-1][is_tail[:-1]]] = -math.inf
        if self.min_p:
            chances = logits.softmax(0)
            logits[chances < self.min_p * chances.max()] = -math.inf
        return torch.multinomial(logits.softmax(0), 1)


def require_finite(logits: Tensor) -> None:
    """A diverged model would otherwise give id 0 for ever, or crash the sampler."""
    if not logits.max().isfinite():
        raise CheckpointError(
            "The model's logits are not finite. Name an earlier checkpoint, or if you passed "
            "--dtype float16, leave that out."
        )
