"""Runs a model's own initialization with no process holding the whole model.

While the model is built, each large tensor gets addresses that are never touched, and so take no
memory. The operators that would have filled it are recorded. Later they are run again, for one
parameter at a time. Code that reads a large tensor's values has them worked out at once, so the
model's author sees nothing but plain torch.
"""

import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from olmo_resume.distributed.randomness import key_of

# Gives the rows of a tensor from `start` to `stop`.
Rows = Callable[[int, int], Tensor]

_LARGE_BYTES = 1 << 18
_aten = torch.ops.aten
_UNFILLED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
# Methods that read a tensor's memory with no operator.
_READERS = {"numpy", "tolist", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__"}
_numbers = itertools.count()


@dataclass(eq=False)
class _Memory:
    """Stands for the storage of a deferred tensor."""

    nbytes: int
    writer: "_Operation | None" = None  # The last to write to it.


@dataclass(frozen=True)
class _View:
    memory: _Memory
    dtype: torch.dtype
    offset: Any
    shape: Sequence[int]
    strides: Sequence[int]


@dataclass(eq=False)
class _Operation:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    needs: "list[_Operation]"
    results: list[_View]  # Empty if it works in place.
    random_state: Tensor | None = None
    rows: Rows | None = None  # A cheaper way to part of its result.
    number: int = field(default_factory=_numbers.__next__)


class Recording(TorchDispatchMode):
    """Inside `with recording.running()`, large tensors are deferred."""

    current: "Recording | None" = None

    def __init__(self) -> None:
        super().__init__()
        self._deferred: WeakKeyDictionary[torch.UntypedStorage, _Memory] = WeakKeyDictionary()
        self._seed = torch.initial_seed()

    @contextmanager
    def running(self) -> Iterator[None]:
        Recording.current = self
        try:
            with _Readers(self), self:
                yield
        finally:
            Recording.current = None

    def rows_of(self, tensor: Tensor) -> Rows:
        """What will give this tensor's values, once it is itself gone."""
        if not self._is_deferred(tensor):
            values = torch.atleast_1d(tensor.detach())
            return lambda start, stop: values[start:stop]
        view = self._view(tensor)
        writer: Any = view.memory.writer
        if writer.rows and writer.results == [view]:
            return writer.rows
        return lambda start, stop: torch.atleast_1d(_replay([writer], view))[start:stop]

    def fill(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors their values, and defer them no longer."""
        for tensor in filter(self._is_deferred, tensors):
            self._fill(tensor.untyped_storage())

    def fill_the_rest(self, parameters: Iterable[Tensor]) -> None:
        """Fill whatever else is still alive, such as a table in a closure."""
        gc.collect()
        spared = {id(parameter.untyped_storage()) for parameter in parameters}
        for storage in list(self._deferred):
            if id(storage) not in spared:
                self._fill(storage)

    def made_of(self, rows: Rows, shape: Sequence[int]) -> Tensor:
        with _disable_current_modes():
            tensor = torch.empty(shape, dtype=torch.float32)
            if tensor.nbytes < _LARGE_BYTES:
                return rows(0, shape[0])
            self._record(rows, (0, shape[0]), {}, [], [tensor]).rows = rows
            return tensor

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            if operator.overloadpacket is _aten.resize_:
                self.fill(args[:1])
            return operator(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        written = _written(operator, args, kwargs)
        # A recording keeps a copy of each input that has values, so they must be small.
        if all(self._is_deferred(each) or _is_small(each) for each in tensors):
            in_place = len(written) == len(operator._schema.returns) == 1 and "out" not in kwargs
            if in_place and self._is_deferred(written[0]):
                self._record(operator, args, kwargs, written, [])
                return written[0]
            if not written and (result := _large_result(operator, args, kwargs)) is not None:
                self._record(operator, args, kwargs, [], tree_leaves(result))
                return result
        self.fill(written)
        args, kwargs = tree_map_only(Tensor, self._with_values, (args, kwargs))
        return _run(operator, args, kwargs)

    def _record(
        self, function: Any, args: Any, kwargs: Any, written: list[Tensor], made: list[Tensor]
    ) -> _Operation:
        def kept(tensor: Tensor) -> _View | Tensor:
            if not self._is_deferred(tensor):
                return tensor.clone()
            needs.append(self._deferred[tensor.untyped_storage()].writer)
            return self._view(tensor)

        needs: list[Any] = []
        args, kwargs = tree_map_only(Tensor, kept, (args, kwargs))
        for tensor in made:
            self._deferred[tensor.untyped_storage()] = _Memory(tensor.untyped_storage().nbytes())
        operation = _Operation(function, args, kwargs, needs, list(map(self._view, made)))
        if torch.Tag.nondeterministic_seeded in getattr(function, "tags", ()):
            self._take_random_numbers(operation)
        for tensor in (*written, *made):
            self._deferred[tensor.untyped_storage()].writer = operation
        return operation

    def _take_random_numbers(self, operation: _Operation) -> None:
        generator = operation.kwargs.get("generator") or torch.default_generator
        operation.random_state = generator.get_state()
        if "generator" in operation.kwargs:
            operation.kwargs["generator"] = None
        if generator.initial_seed() == self._seed:
            self._seed = key_of(self._seed)
            generator.manual_seed(self._seed)
        else:  # The author chose this seed, so later draws must be those of plain torch.
            with torch.random.fork_rng(devices=[]):
                _run_all([operation])
                state = torch.get_rng_state()
            generator.set_state(state)

    def _is_deferred(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._deferred

    def _view(self, tensor: Tensor) -> _View:
        memory = self._deferred[tensor.untyped_storage()]
        return _View(memory, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _with_values(self, tensor: Tensor) -> Tensor:
        if not self._is_deferred(tensor):
            return tensor
        view = self._view(tensor)
        return _replay([view.memory.writer], view)

    def _fill(self, storage: torch.UntypedStorage) -> None:
        memory = self._deferred.pop(storage)
        with _disable_current_modes():
            every_byte = _View(memory, torch.uint8, 0, (memory.nbytes,), (1,))
            storage.copy_(_replay([memory.writer], every_byte).untyped_storage())


class _Readers(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _READERS:
            self._recording.fill(args[:1])
        return function(*args, **kwargs or {})


def made_of(rows: Rows, shape: Sequence[int]) -> Tensor:
    """The fp32 tensor with these rows. While a model is being recorded, it is deferred."""
    return Recording.current.made_of(rows, shape) if Recording.current else rows(0, shape[0])


def _is_small(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes < _LARGE_BYTES


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    declared = operator._schema.arguments
    given = {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs
    found = [given.get(each.name) for each in declared if each.is_write]
    return [each for each in tree_leaves(found) if isinstance(each, Tensor)]


def _large_result(operator: Any, args: Any, kwargs: Any) -> Any:
    """Untouched tensors like those that the operator would return. None if it is to run now."""

    def like(tensor: Tensor, device: str = "meta") -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    if torch.device(kwargs.get("device") or "cpu").type != "cpu":
        return None
    args, kwargs = tree_map_only(Tensor, like, (args, kwargs))
    if any(each.name == "device" for each in operator._schema.arguments):
        kwargs["device"] = torch.device("meta")
    try:
        result = operator(*args, **kwargs)
    except (RuntimeError, NotImplementedError):  # Its result depends on values.
        return None
    leaves = tree_leaves(result)
    if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in leaves):
        return None
    large = any(each.nbytes >= _LARGE_BYTES for each in leaves)
    return tree_map_only(Tensor, lambda each: like(each, "cpu"), result) if large else None


def _run(function: Any, args: Any, kwargs: Any) -> Any:
    """Memory that nothing fills would differ from rank to rank, so it is made easy to find."""
    result = function(*args, **kwargs)
    if getattr(function, "overloadpacket", None) in _UNFILLED and not result.is_meta:
        result.fill_(torch.nan if result.is_floating_point() else 0)
    return result


def _replay(last: list[Any], view: _View) -> Tensor:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return _tensor(view, _run_all(last, view.memory))


def _run_all(last: list[_Operation], wanted: _Memory | None = None) -> dict[_Memory, Tensor]:
    """Run these operations and all that they need, in their order, on new memory."""
    needed, waiting = set(last), list(last)
    while waiting:
        waiting += (new := set(waiting.pop().needs) - needed)
        needed |= new
    operations = sorted(needed, key=lambda each: each.number)
    last_use = {view.memory: each for each in operations for view in _views(each)}
    held: dict[_Memory, Tensor] = {}
    for each in operations:
        inputs = tree_map_only(_View, lambda view: _tensor(view, held), (each.args, each.kwargs))
        if each.random_state is not None:
            torch.set_rng_state(each.random_state)
        found = tree_leaves(_run(each.function, *inputs))
        for view, values in zip(each.results, found, strict=False):
            held[view.memory] = torch.empty(view.memory.nbytes, dtype=torch.uint8)
            _tensor(view, held).copy_(values)
        del inputs, found
        for memory in [m for m in held if last_use[m] is each and m is not wanted]:
            del held[memory]
    return held


def _views(operation: _Operation) -> list[_View]:
    leaves = tree_leaves((operation.args, operation.kwargs, operation.results))
    return [each for each in leaves if isinstance(each, _View)]


def _tensor(view: _View, held: dict[_Memory, Tensor]) -> Tensor:
    return held[view.memory].view(view.dtype).as_strided(view.shape, view.strides, view.offset)
