"""A function with a plain and a fused form, and which of the two this process calls."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Generic, ParamSpec

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

P = ParamSpec("P")


class Mismatch(Exception):
    """A fused kernel and its plain twin disagree."""


class Kernel(Generic[P]):
    """Both forms take the same arguments, and leave their results in those named in `writes`.

    The fused form is a torch operator, so profiles name it and fake tensors pass through it.
    """

    def __init__(self, plain: Callable[P, None], writes: Sequence[str]) -> None:
        self.name = plain.__name__
        self.plain = plain
        self.is_fused = False

        def fused(*arguments: Any) -> None:
            getattr(import_module(f"{plain.__module__}_triton"), self.name)(*arguments)

        schema = torch.library.infer_schema(plain, mutates_args=writes)
        self.fused = torch.library.custom_op(
            f"olmo_resume::{self.name}", fused, mutates_args=writes, schema=schema
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        (self.fused if self.is_fused else self.plain)(*args, **kwargs)

    def compare(self, arguments: Callable[[], Sequence[Any]], tolerance: float = 0.0) -> None:
        """Run both forms, each on its own copy of the arguments. No tolerance means equal bits."""
        ours = arguments()
        twins = arguments()
        self.fused(*ours)
        self.plain(*twins)  # type: ignore[arg-type, call-arg]
        expect_close(ours, twins, tolerance)


def kernel(*writes: str) -> Callable[[Callable[P, None]], Kernel[P]]:
    """Give a plain function the fused form of the same name, from the `_triton` module."""
    return lambda plain: Kernel(plain, writes)


def expect_close(found: Any, expected: Any, tolerance: float = 0.0) -> None:
    """Compare the tensors in two structures. The tolerance is a share of each one's largest."""
    for ours, twins in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(ours, Tensor) or not ours.numel():
            continue
        if not tolerance:
            if not torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (ours, twins))):
                raise Mismatch("it gives other bits")
            continue
        error = (ours.double() - twins.double()).abs().max()
        size = twins.abs().max()
        if not error <= tolerance * size:
            raise Mismatch(f"it is off by {float(error):.3g} in values up to {float(size):.3g}")


def noise(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    """Values for a check, at an address that is aligned to no more than an element."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return torch.cat([values.new_zeros(1), values.flatten()]).to(device)[1:].view(shape)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def elements_per_pass(device: torch.device) -> int:
    """How much a plain twin works on at once: a CPU wants its cache, a GPU few launches."""
    return 1 << 17 if device.type == "cpu" else 1 << 25
