"""Recorded torch operators, and how to compute a tensor's values by running them again."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Gives the rows of a tensor from `start` to `stop`.
Rows = Callable[[int, int], Tensor]

_aten = torch.ops.aten
_UNINITIALIZED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_counter = itertools.count()


@dataclass(eq=False)
class Memory:
    """Stands for the storage of a deferred tensor."""

    nbytes: int
    last_writer: "Operation" = field(init=False)  # Set as soon as that has been recorded.


@dataclass(frozen=True)
class View:
    """Stands for a deferred tensor."""

    memory: Memory
    dtype: torch.dtype
    offset: Any
    shape: Sequence[int]
    strides: Sequence[int]

    def tensor_in(self, contents: dict[Memory, Tensor]) -> Tensor:
        elements = contents[self.memory].view(self.dtype)
        return elements.as_strided(self.shape, self.strides, self.offset)


@dataclass(eq=False)
class Operation:
    """One call, with a `View` in place of each deferred tensor."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    depends_on: "list[Operation]"
    results: list[View]  # Empty if it works in place.
    random_state: Tensor | None = None
    rows: Rows | None = None  # A cheaper way to part of its result.
    order: int = field(default_factory=_counter.__next__)

    def views(self) -> list[View]:
        leaves = tree_leaves((self.args, self.kwargs, self.results))
        return [each for each in leaves if isinstance(each, View)]

    def run_on(self, contents: dict[Memory, Tensor]) -> None:
        """Read the inputs from `contents`, and put the results there."""
        args, kwargs = tree_map_only(
            View, lambda view: view.tensor_in(contents), (self.args, self.kwargs)
        )
        if self.random_state is not None:
            torch.set_rng_state(self.random_state)
        outputs = tree_leaves(run_now(self.function, args, kwargs))
        for view, values in zip(self.results, outputs, strict=False):
            contents[view.memory] = torch.empty(view.memory.nbytes, dtype=torch.uint8)
            view.tensor_in(contents).copy_(values)


def run_now(function: Any, args: Any, kwargs: Any) -> Any:
    """Memory that nothing fills would differ from rank to rank, so it is made easy to find."""
    result = function(*args, **kwargs)
    if getattr(function, "overloadpacket", None) in _UNINITIALIZED and not result.is_meta:
        result.fill_(torch.nan if result.is_floating_point() else 0)
    return result


def values_of(view: View) -> Tensor:
    """The tensor's values, in new memory."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return view.tensor_in(_run_up_to(view.memory.last_writer, keep=view.memory))


def random_state_after(operation: Operation) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        _run_up_to(operation, keep=None)
        return torch.get_rng_state()


def _run_up_to(last: Operation, *, keep: Memory | None) -> dict[Memory, Tensor]:
    """Run `last` and all that it depends on. Other memory than `keep` is freed after its use."""
    operations = _with_dependencies(last)
    last_user = {view.memory: each for each in operations for view in each.views()}
    contents: dict[Memory, Tensor] = {}
    for operation in operations:
        operation.run_on(contents)
        for memory in list(contents):
            if last_user[memory] is operation and memory is not keep:
                del contents[memory]
    return contents


def _with_dependencies(last: Operation) -> list[Operation]:
    """In the order in which they were recorded."""
    found, waiting = {last}, [last]
    while waiting:
        new = set(waiting.pop().depends_on) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda operation: operation.order)
