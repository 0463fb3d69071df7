"""The ranks of a job, and how they agree on things outside a training step."""

import atexit
import os
import resource
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from olmo_resume.distributed.once import Once
from olmo_resume.errors import OlmoResumeError, StorageError, UserError, too_few_files
from olmo_resume.storage import hub

T = TypeVar("T")

_SECONDS_FOR_THREADS_TO_SETTLE = 0.25
_FEWEST_FILES = 32  # Open at once, beside a socket to each rank.
_PATIENCE = timedelta(days=7)
SHARE_GPUS = "OLMO_RESUME_SHARE_GPUS"  # Set to 1, it lets ranks outnumber GPUs, over gloo.


@dataclass(frozen=True)
class World:
    """This rank's place in the job. Its methods are collectives on the host, never the device."""

    rank: int
    size: int
    device: torch.device
    nodes: tuple[int, ...]  # Each rank's node, numbered from 0 in order of first appearance.
    hosts: tuple[str, ...]  # Each rank's host name.
    control: dist.ProcessGroup
    store: dist.Store  # Private to this attempt of the job, and usable from any thread.
    timeout: timedelta = _PATIENCE  # Of collectives.
    _groups: dict[tuple[int, int], Any] = field(default_factory=dict, compare=False)

    @property
    def node(self) -> int:
        return self.nodes[self.rank]

    @property
    def leads_node(self) -> bool:
        return self.nodes.index(self.node) == self.rank

    def mesh(self, replicas: int = 1, *, own_replica: bool = False) -> DeviceMesh:
        """The ranks as FSDP2 takes them. With one replica, it makes no new communicator."""
        width, names = self.size // replicas, ("replicate", "shard")
        if replicas == 1 or own_replica:
            group = self.subgroup(width)
            return DeviceMesh.from_group(group, self.device.type, mesh_dim_names=("shard",))
        groups = [self.subgroup(replicas, stride=width), self.subgroup(width)]
        ranks = torch.arange(self.size).view(replicas, width)
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)

    def subgroup(self, size: int, stride: int = 1) -> dist.ProcessGroup:
        """This rank's communicator, of those that hold `size` ranks which lie `stride` apart."""
        everyone: Any = dist.group.WORLD
        if size == self.size:
            return everyone
        if (size, stride) not in self._groups:
            firsts = (rank for rank in range(self.size) if rank // stride % size == 0)
            members = [list(range(first, first + size * stride, stride)) for first in firsts]
            if everyone.bound_device_id:  # NCCL makes them all at once, not one after another.
                own = dist.split_group(split_ranks=members, timeout=self.timeout)
            else:
                own = dist.new_subgroups_by_enumeration(members, self.timeout)[0]
            self._groups[size, stride] = own
        return self._groups[size, stride]

    def gather(self, value: T) -> list[T]:
        """Give every rank the values of all ranks."""
        return _gather(value, self.control)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on some rank. It costs far less than `gather`."""
        flags = torch.tensor([int(flag)])
        dist.all_reduce(flags, group=self.control)
        return bool(flags)

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        dist.broadcast_object_list(box, source, group=self.control)
        return box[0]

    @contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """Raise on every rank the first expected error that any rank met in the block.

        A rank that fails skips the rest of the block, so no collective may follow, inside it,
        anything that can fail on one rank alone.
        """
        error: OlmoResumeError | None = None
        try:
            yield
        except OlmoResumeError as met:
            error = met
        except OSError as met:
            error = StorageError(f"{met}. Check the path, its permissions and the free space.")
        self.raise_first(error)

    def raise_first(self, error: OlmoResumeError | None) -> None:
        if self.any(error is not None):
            raise next(found for found in self.gather(error) if found is not None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run the work on rank 0, and give every rank its result or its error."""
        result = None
        with self.raise_on_all_ranks():
            if self.rank == 0:
                result = work()
        return cast(T, self.broadcast(result))


def _gather(value: T, group: dist.ProcessGroup) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def local_device() -> torch.device:
    """The GPU that the launcher gave this rank, from either vendor, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.cuda.device_count()
    if index >= count and not _shares_gpus():
        raise UserError(
            f"Local rank {index} has no GPU: {socket.gethostname()} shows {count}. "
            f"Pass --nproc-per-node={count}, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return torch.device("cuda", index % count)


def _shares_gpus() -> bool:
    return os.environ.get(SHARE_GPUS) == "1"


def _allow_many_sockets() -> None:
    """gloo connects every rank to every other, and the usual limit is 1,024 open files."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= hard < _FEWEST_FILES + int(os.environ.get("WORLD_SIZE", 1)):
        raise too_few_files()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    attempt = _name_attempt(dist.PrefixStore("olmo-resume", store), rank, size)
    return dist.PrefixStore(f"olmo-resume/{attempt}", store), rank, size


def _name_attempt(store: dist.Store, rank: int, size: int) -> str:
    """Agree on a name that no earlier attempt of this job had.

    torchrun's store outlives a restart, and holds the addresses of the ranks that died. Its
    restart count will not do, as each node keeps its own. So every rank asks rank 0 under a new
    random key, and confirms; what dead ranks left in the queue is answered to no effect.
    """
    mine = uuid.uuid4().hex
    if rank:
        store.queue_push("joining", mine)
        attempt = store.get(f"answer/{mine}").decode()
        store.queue_push("joining", attempt)
        return attempt
    confirmed = 1
    while confirmed < size:
        if (message := store.queue_pop("joining").decode()) == mine:
            confirmed += 1
        else:
            store.set(f"answer/{message}", mine)
    return mine


@contextmanager
def join_world(timeout_seconds: float = 1800.0, *, watched: bool = False) -> Iterator[World]:
    """Join the ranks that torchrun started; under plain `python`, be the only one.

    In a job that is `watched` for hangs, collectives wait for as long as a slow rank needs.
    """
    timeout = timedelta(seconds=timeout_seconds)
    device = local_device()
    _allow_many_sockets()
    store, rank, size = _rendezvous(timeout)
    timeout = max(timeout, _PATIENCE) if watched else timeout
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.init()  # Or a device mesh would choose a GPU of its own.
    if torch.version.hip and os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT", "0") != "0":
        os.environ.setdefault("RCCL_ENABLE_CONTEXT_TRACKING", "1")  # RCCL may crash without it.
    nccl = device.type == "cuda" and not _shares_gpus()  # It refuses two ranks on one GPU.
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        store=dist.PrefixStore("groups", store),
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=device if nccl else None,
    )
    # gloo's threads free a collective's tensors just after it ends. One that asks for the
    # interpreter lock while Python is shutting down aborts the process.
    atexit.register(time.sleep, _SECONDS_FOR_THREADS_TO_SETTLE)
    world = describe_world(device, dist.PrefixStore("trainer", store), timeout)
    with hub.one_commit_each(Once(world.store, world.node)):
        yield world
    # Not after an error: tearing down waits for ranks that may never come.
    dist.destroy_process_group()


def describe_world(device: torch.device, store: dist.Store, timeout: timedelta) -> World:
    """Describe a process group that is already running."""
    control = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
    places = _gather((os.environ.get("GROUP_RANK", "0"), socket.gethostname()), control)
    numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
    nodes = tuple(numbers[place] for place in places)
    hosts = tuple(host for _, host in places)
    return World(dist.get_rank(), len(places), device, nodes, hosts, control, store, timeout)
