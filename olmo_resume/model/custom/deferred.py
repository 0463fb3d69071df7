"""Runs a model's own initialization with no process holding the whole model.

While the model is built, each large tensor gets addresses that are never touched, and so take no
memory. The operators that would have filled it are recorded. Later they are run again, for one
parameter at a time. Code that reads a large tensor's values has them worked out at once, so the
model's author sees nothing but plain torch.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from olmo_resume.distributed.randomness import key_of
from olmo_resume.model.custom.operations import (
    Memory,
    Operation,
    Rows,
    View,
    random_state_after,
    run_now,
    values_of,
)

_LARGE_BYTES = 1 << 18
# Methods that read a tensor's memory with no operator.
_READERS = {"numpy", "tolist", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__"}


class Recording(TorchDispatchMode):
    """Inside `with recording.running()`, large tensors are deferred."""

    current: "Recording | None" = None

    def __init__(self) -> None:
        super().__init__()
        self._deferred: WeakKeyDictionary[torch.UntypedStorage, Memory] = WeakKeyDictionary()
        self._seed = torch.initial_seed()

    @contextmanager
    def running(self) -> Iterator[None]:
        Recording.current = self
        try:
            with _FillBeforeReading(self), self:
                yield
        finally:
            Recording.current = None

    def rows_of(self, tensor: Tensor) -> Rows:
        """What will give this tensor's values, once it is itself gone."""
        if not self._is_deferred(tensor):
            values = torch.atleast_1d(tensor.detach())
            return lambda start, stop: values[start:stop]
        view = self._view(tensor)
        writer = view.memory.last_writer
        if writer.rows and writer.results == [view]:
            return writer.rows
        return lambda start, stop: torch.atleast_1d(values_of(view))[start:stop]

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
            operation = self._record(rows, args=(0, shape[0]), kwargs={}, results=[tensor])
            operation.rows = rows
            return tensor

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            if operator.overloadpacket is torch.ops.aten.resize_:
                self.fill(args[:1])
            return operator(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        written = _written(operator, args, kwargs)
        # A recording keeps a copy of each input that has values, so they must be small.
        if all(self._is_deferred(each) or _is_small(each) for each in tensors):
            in_place = len(written) == len(operator._schema.returns) == 1 and "out" not in kwargs
            if in_place and self._is_deferred(written[0]):
                self._record(operator, args, kwargs, written=written)
                return written[0]
            if not written and (result := _large_result(operator, args, kwargs)) is not None:
                self._record(operator, args, kwargs, results=tree_leaves(result))
                return result
        self.fill(written)
        args, kwargs = tree_map_only(Tensor, self._with_values, (args, kwargs))
        return run_now(operator, args, kwargs)

    def _record(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        *,
        written: Sequence[Tensor] = (),
        results: Sequence[Tensor] = (),
    ) -> Operation:
        """Note a call that changes the `written` tensors in place, or makes the `results`."""
        args, kwargs = tree_map_only(Tensor, self._view_or_copy, (args, kwargs))
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, View)]
        for tensor in results:
            self._deferred[tensor.untyped_storage()] = Memory(tensor.untyped_storage().nbytes())
        operation = Operation(
            function=function,
            args=args,
            kwargs=kwargs,
            depends_on=[view.memory.last_writer for view in inputs],
            results=[self._view(tensor) for tensor in results],
        )
        if torch.Tag.nondeterministic_seeded in getattr(function, "tags", ()):
            self._take_random_numbers(operation)
        for tensor in (*written, *results):
            self._deferred[tensor.untyped_storage()].last_writer = operation
        return operation

    def _take_random_numbers(self, operation: Operation) -> None:
        """Keep the generator's state for the operation, and move the generator past its draws."""
        generator = operation.kwargs.get("generator") or torch.default_generator
        operation.random_state = generator.get_state()
        if "generator" in operation.kwargs:
            operation.kwargs["generator"] = None
        if generator.initial_seed() == self._seed:  # The run's: a new seed saves making them.
            self._seed = key_of(self._seed)
            generator.manual_seed(self._seed)
        else:  # The author chose this seed, so later draws must be those of plain torch.
            generator.set_state(random_state_after(operation))

    def _is_deferred(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._deferred

    def _view(self, tensor: Tensor) -> View:
        return View(
            memory=self._deferred[tensor.untyped_storage()],
            dtype=tensor.dtype,
            offset=tensor.storage_offset(),
            shape=tensor.shape,
            strides=tensor.stride(),
        )

    def _view_or_copy(self, tensor: Tensor) -> View | Tensor:
        return self._view(tensor) if self._is_deferred(tensor) else tensor.clone()

    def _with_values(self, tensor: Tensor) -> Tensor:
        return values_of(self._view(tensor)) if self._is_deferred(tensor) else tensor

    def _fill(self, storage: torch.UntypedStorage) -> None:
        memory = self._deferred.pop(storage)
        every_byte = View(memory, dtype=torch.uint8, offset=0, shape=[memory.nbytes], strides=[1])
        with _disable_current_modes():
            storage.copy_(values_of(every_byte).untyped_storage())


class _FillBeforeReading(TorchFunctionMode):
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
