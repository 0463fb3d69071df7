"""A GPU's streams and allocator, as clocks: it tells which operations may run at the same time.

Each stream counts its operations, and knows how many of every other stream's have ended before
its next. Two operations are ordered if the later one's stream knows that the earlier has ended.
"""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from olmo_resume.model import pieces


class Stream:
    def __init__(self, device, **_):
        self.device, self.ended = device, Counter()
        self.freed = {}  # Each stream's last use of memory that has gone back to this one's pool.

    def wait_event(self, event):
        self.ended |= event.ended

    def wait_stream(self, stream):
        self.ended |= stream.ended

    def record_event(self):
        return Event(self.device).record(self)

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, device, **_):
        self.device, self.ended = device, Counter()

    def record(self, stream=None):
        self.ended = (stream or self.device.stream).ended.copy()
        return self

    def query(self):
        return False  # The device is as far behind the host as it can be.

    def synchronize(self):
        self.device.known_to_host |= self.ended


class Operation(NamedTuple):
    stream: Stream
    number: int
    name: str

    def is_in(self, ended):
        return ended[self.stream] >= self.number


class Access(NamedTuple):
    stream: Stream
    span: range
    writes: bool

    def conflicts_with(self, other):
        overlap = self.span.start < other.span.stop and other.span.start < self.span.stop
        return overlap and (self.writes or other.writes)


@dataclass
class Allocation:
    """As in torch's allocator, it may be any memory that was freed to its stream's pool."""

    pool: Stream
    former_uses: list[Operation]
    uses: dict[Access, Operation] = field(default_factory=dict)
    recorded: set[Stream] = field(default_factory=set)  # The allocator waits for these itself.


class Device(TorchDispatchMode):
    """`faults` lists what could go wrong, and `launches` the collectives in their order."""

    def __init__(self, nodes, rank):
        super().__init__()
        self.nodes, self.node = nodes, nodes[rank]
        self.stream, self.known_to_host = Stream(self), Counter()
        self.faults, self.launches, self.streams_used = {}, [], set()
        self._allocations, self._last_collectives, self._last_download = {}, {}, None
        self._emptied = weakref.WeakSet()

    @contextmanager
    def installed(self):
        resize = torch.UntypedStorage.resize_

        def resizing(storage, size):  # FSDP frees and reallocates gathered weights this way.
            self._free(id(storage))
            (self._emptied.discard if size else self._emptied.add)(storage)
            return resize(storage, size)

        def record_stream(tensor, stream):
            self._allocation(tensor).recorded.add(stream)

        with (
            patch.multiple(
                torch.cuda,
                Stream=partial(Stream, self),
                Event=partial(Event, self),
                stream=self._using,
                current_stream=lambda *_: self.stream,
            ),
            patch.object(torch.Tensor, "record_stream", record_stream),
            patch.object(torch.UntypedStorage, "resize_", resizing),
        ):
            yield

    @contextmanager
    def _using(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def host_reads(self):
        """Call it where the host reads what was last copied to it."""
        if not self._last_download.is_in(self.known_to_host):
            self._report("early read", f"the host does not wait for {self._last_download.name}")

    def _report(self, kind, example):
        self.faults.setdefault(kind, example)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(not issubclass(kind, FakeTensor) for kind in types):
            return NotImplemented  # A DTensor comes back as its shard.
        if operator is torch.ops.olmo_resume.trade.default:  # Its fake form would send nothing.
            with self:
                return pieces._trade._init_fn(*args)
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if operator.namespace in ("prim", "profiler"):
            return result
        given = dict(zip((a.name for a in operator._schema.arguments), args, strict=False))
        given |= kwargs or {}
        inputs = {id(tensor.untyped_storage()) for tensor in _on_device(given)}
        made = [x for x in _on_device(result) if id(x.untyped_storage()) not in inputs]
        for tensor in made:
            self._allocation(tensor)
        if operator.is_view or "empty" in name or name == "_unsafe_view" or not (inputs or made):
            return result

        now = self._launch(name)
        is_collective = operator.namespace == "c10d"
        for place, argument in enumerate(operator._schema.arguments):
            writes = bool(argument.alias_info and argument.alias_info.is_write)
            writes |= is_collective and place == 0 and name != "send"
            for tensor in _on_device(given.get(argument.name)):
                self._access(tensor, now, writes)
        for tensor in made:
            self._access(tensor, now, writes=True)
        if is_collective:
            self._check_collective(name, given, now)
        elif given.get("non_blocking") and not _on_device(result):
            self._last_download = now
        return result

    def _launch(self, name):
        stream = self.stream
        self.streams_used.add(stream)
        stream.ended |= self.known_to_host
        stream.ended[stream] += 1
        return Operation(stream, stream.ended[stream], f"{name} at {_caller()}")

    def _allocation(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._allocations:
            self._allocations[id(storage)] = Allocation(self.stream, [*self.stream.freed.values()])
            weakref.finalize(storage, self._free, id(storage))
        return self._allocations[id(storage)]

    def _free(self, key):
        if (allocation := self._allocations.pop(key, None)) is None:
            return
        freed = allocation.pool.freed
        for use in allocation.uses.values():
            if use.stream not in allocation.recorded:
                freed[use.stream] = max(use, freed.get(use.stream, use), key=lambda op: op.number)

    def _access(self, tensor, now, writes):
        if tensor.untyped_storage() in self._emptied:
            self._report("freed memory", f"{now.name} uses weights that are not gathered")
        allocation, ended = self._allocation(tensor), now.stream.ended
        for former in allocation.former_uses if writes else ():
            if not former.is_in(ended):
                self._report("reuse", f"{now.name} may overwrite what {former.name} still uses")
        access = Access(now.stream, _bytes_spanned(tensor), writes)
        for other, earlier in allocation.uses.items():
            if access.conflicts_with(other) and not earlier.is_in(ended):
                self._report("race", f"{now.name} may run beside {earlier.name}")
        allocation.uses[access] = now

    def _check_collective(self, name, given, now):
        group = dist.ProcessGroup.unbox(given["process_group"])
        ranks = dist.get_process_group_ranks(group)
        for other, earlier in self._last_collectives.items():
            if other != group.group_name and not earlier.is_in(now.stream.ended):
                self._report("two communicators", f"{now.name} may run beside {earlier.name}")
        self._last_collectives[group.group_name] = now

        size = sum(tensor.nbytes for tensor in _on_device(given))
        if name in ("send", "recv_"):
            parts = [(ranks[given.get("dst", given.get("src"))], size)]
        else:
            # Communicators of one shape run their collectives side by side, on other ranks.
            self.launches.append([name, [rank - ranks[0] for rank in ranks], size])
            splits = given.get("input_split_sizes", []), given.get("output_split_sizes", [])
            parts = [part for sizes in splits for part in zip(ranks, sizes, strict=False)]
        for rank, length in parts:
            if not length and self.nodes[rank] != self.node:
                self._report("empty part", f"{now.name} has one for rank {rank}, on another node")


def _on_device(values):
    return [x for x in tree_leaves(values) if torch.is_tensor(x) and x.is_cuda and x.numel()]


def _bytes_spanned(tensor):
    first = tensor.storage_offset()
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _caller():
    """The innermost line of the trainer or of FSDP."""
    frame = sys._getframe()
    while frame := frame.f_back:
        file = frame.f_code.co_filename
        if "_fully_shard" in file or ("olmo_resume/" in file and "/kernels/" not in file):
            return f"{Path(file).name}:{frame.f_lineno}"
    return "the test"
