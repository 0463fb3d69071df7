"""Keeps the ranks' collectives alike, for a module whose passes differ between microbatches.

Its hooks run on the host alone. The built-in model needs none of them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from olmo_resume.distributed import torch_versions
from olmo_resume.distributed.calls import END, CallOrder


def _no_views(output: Any) -> Any:
    """FSDP2 hangs its gather on a unit's outputs, and `+=` on a view would lose it."""
    if type(output) is tuple:
        return tuple(map(_no_views, output))
    is_view = isinstance(output, Tensor) and output.requires_grad and output._base is not None
    return output.clone() if is_view else output


class Passes:
    """Watches `units`, which are sharded already, and of which the last is the whole module."""

    def __init__(self, units: Sequence[Any], calls: CallOrder) -> None:
        self.calls, self._units = calls, units
        self.used: set[int] = set()  # Ids of the parameters that this rank has given a gradient.
        self._in_round = False
        self._running: list[Any] = []
        self._owed: Counter[nn.Module] = Counter()  # Backward passes still to come, by unit.
        names = {module: name for name, module in units[-1].named_modules()}
        for unit in units:
            name = names.get(unit) or type(unit).__name__
            unit.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            unit.register_forward_hook(self._leave)
            if unit is not units[-1]:
                unit.register_forward_hook(lambda _, __, output: _no_views(output), prepend=True)
            torch_versions.before_reducing(unit, partial(self._is_ready, unit))

    @contextmanager
    def round(self, *, first_of_step: bool, idle: bool) -> Iterator[None]:
        """Around one forward and backward pass. What an idle rank uses does not count."""
        if first_of_step:
            self.used = set()
        self.calls.begin_round(first_of_step=first_of_step)
        self._owed.clear()
        used = set(self.used)
        self._in_round = True
        self._running = []
        try:
            yield
        finally:
            self._in_round = False
        if idle:
            self.used = used

    def gather_for(self, loss: Tensor) -> None:
        """FSDP2 gathers a unit again for its outputs' gradients, and a loss may leave it unseen."""
        units = list(self._running)

        def gather(_: Tensor) -> None:
            for unit in units:
                unit.unshard()

        if loss.requires_grad:
            loss.register_hook(gather)

    @torch.compiler.disable
    def _enter(self, name: str, unit: nn.Module, _: Any) -> None:
        if self._in_round and not torch_versions.in_backward():
            self.calls.note(name)
            self._running.append(unit)
            self._owed[unit] += torch.is_grad_enabled()

    @torch.compiler.disable
    def _leave(self, unit: nn.Module, *_: Any) -> None:
        if torch_versions.in_backward():
            return
        if self._in_round:
            self._running.pop()
            if unit is self._units[-1]:
                self.calls.note(END)
        elif unit is self._units[-1]:
            for each in self._units:  # Or `parameters()` would give copies, which never train.
                each.reshard()

    def _is_ready(self, unit: nn.Module, parameters: list[tuple[Tensor, Tensor]]) -> bool:
        """A unit is reduced once a microbatch, and every rank sends all that it can train."""
        self._owed[unit] -= 1
        if self._owed[unit] > 0 and not torch_versions.backward_is_ending():
            return False
        for sharded, whole in parameters:
            if whole.grad is not None:
                self.used.add(id(sharded))
            elif sharded.requires_grad:
                whole.grad = torch.zeros_like(whole)
        return True
