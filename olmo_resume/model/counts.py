"""The integers that a forward pass counts, such as its tokens or each expert's load."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from olmo_resume.distributed.torch_versions import in_backward
from olmo_resume.errors import UserError

CountKey = tuple[str, tuple[int, ...]]  # A name and a shape.


@dataclass
class Tally:
    """What one rank's microbatches of a step have added."""

    device: torch.device
    sums: dict[CountKey, Tensor] = field(default_factory=dict)
    paused: bool = False

    def add(self, name: str, values: Tensor) -> None:
        if not self.paused:
            key = name, tuple(values.shape)
            widened = values.to(self.device, torch.int64, non_blocking=True)
            self.sums[key] = self.sums.get(key, 0) + widened


_tallies: list[Tally] = []


@contextmanager
def counting(tally: Tally) -> Iterator[None]:
    """Around the forward pass of a microbatch of the batch, and no other."""
    _tallies.append(tally)
    try:
        yield
    finally:
        _tallies.pop()


@contextmanager
def counting_inside(model: nn.Module, tally: Tally) -> Iterator[None]:
    """For each piece of a microbatch but the first. The model's own hooks are shown the whole
    microbatch with every piece, so what they add is left to the first."""

    def pause(*_: object) -> None:
        tally.paused = True

    def go_on(*_: object) -> None:
        tally.paused = False

    with ExitStack() as stack:
        stack.enter_context(counting(tally))
        stack.enter_context(model.register_forward_pre_hook(go_on))
        stack.enter_context(model.register_forward_hook(pause, prepend=True))
        stack.callback(go_on)
        pause()
        yield


def add_count(name: str, tensor: Tensor | int) -> None:
    """In a forward pass, add integers to the step's count of that name.

    `step.counts[name]` is their sum over the global batch, in int64. An idle rank's blanks, a
    recomputation, an evaluation and any other pass outside a training step add nothing.
    """
    if not isinstance(name, str) or not name:
        raise UserError(f"add_count got {name!r} as a name. Call it as add_count('name', tensor).")
    values = torch.as_tensor(tensor).detach()
    if torch.compiler.is_compiling():
        _add_from_a_graph(name, values, _KEEPS_THE_CALL)
    else:
        _add(name, values)


def _add(name: str, values: Tensor) -> None:
    if values.is_floating_point() or values.is_complex():
        raise UserError(
            f"add_count got {values.dtype} for {name}, and only integers add up alike in any "
            "order. Give it a tensor's .long(), or log a mean with add_loss(..., weight=0)."
        )
    if _tallies and not in_backward():
        _tallies[-1].add(name, values)


# The compiler drops an operator that gives nothing, unless it is declared to change a tensor.
_KEEPS_THE_CALL = torch.zeros((), dtype=torch.int64, device="cpu")


@torch.library.custom_op(
    "olmo_resume::add_count", mutates_args=["unused"], tags=[torch.Tag.cudagraph_unsafe]
)
def _add_from_a_graph(name: str, values: Tensor, unused: Tensor) -> None:
    """It looks for the tally each time that the graph runs, so one graph serves every pass."""
    _add(name, values)
