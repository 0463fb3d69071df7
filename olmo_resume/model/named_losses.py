"""The named losses that a model adds to its cross-entropy."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from olmo_resume.errors import UserError

_TAKEN = ("CrossEntropyLoss", "Perplexity", "ZLoss")


@dataclass
class NamedLosses:
    """Those of one forward pass, each summed in the order of its calls."""

    on_add: Callable[[Tensor], None]
    only: Collection[str] | None = None  # The names that count, if not all do.
    values: dict[str, Tensor] = field(default_factory=dict)  # Detached, and with no weight.
    weighted: Tensor | float = 0.0

    def add(self, name: str, value: Tensor, weight: float) -> None:
        if self.only is not None and name not in self.only:
            return
        if not isinstance(name, str) or not name or name in _TAKEN:
            raise UserError(f"The model cannot name a loss {name!r}. Choose another name.")
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is not"
            raise UserError(
                f"The model's loss {name} must be a tensor of one number, and {found}. "
                "Give the mean over the microbatch."
            )
        if weight and not torch.is_grad_enabled():
            raise UserError(
                f"The model's loss {name} would have no gradient. Add it outside torch.no_grad(), "
                "and checkpoint with use_reentrant=False; or pass weight=0 to only log it."
            )
        self.values[name] = self.values.get(name, 0.0) + value.detach().float().reshape(())
        if weight:
            self.on_add(value)
            self.weighted = self.weighted + weight * value.float().reshape(())


_collecting: list[NamedLosses] = []


@contextmanager
def collecting(
    on_add: Callable[[Tensor], None], only: Collection[str] | None = None
) -> Iterator[NamedLosses]:
    """Around the forward pass alone, so that a recomputation adds nothing."""
    _collecting.append(NamedLosses(on_add, only))
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


@torch.compiler.disable
def add_loss(name: str, value: Tensor, weight: float = 1.0) -> None:
    """In a `model.custom`'s forward pass, train on `weight * value` too.

    `value` is a mean over the microbatch. Its mean over the global batch is logged as
    `train/NAME`. Outside a training step, the call does nothing.
    """
    if _collecting:
        _collecting[-1].add(name, value, float(weight))
