"""For nodes with private disks: which ranks share a disk, and moving files between disks."""

import os
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from olmo_resume.checkpoint.folder import make_folder
from olmo_resume.checkpoint.layout import REMOVING
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError, StorageError
from olmo_resume.storage import activity
from olmo_resume.storage.files import sync_folder

_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Disks:
    """The ranks on each disk. The first of each is its keeper, and alone changes the folder."""

    ranks: list[list[int]]

    @property
    def keepers(self) -> list[int]:
        return [ranks[0] for ranks in self.ranks]

    def replica_routes(self, replicas: int) -> list[tuple[int, int]]:
        """Each (rank, rank on a following disk that keeps a copy of its shard)."""
        routes = []
        for distance in range(1, min(replicas, len(self.ranks))):
            for disk, ranks in enumerate(self.ranks):
                others = self.ranks[(disk + distance) % len(self.ranks)]
                routes += [(rank, others[at % len(others)]) for at, rank in enumerate(ranks)]
        return routes


def find_disks(world: World, folder: Path, token: str) -> Disks:
    """Nodes that turn out to see the same folder must act as one, or they would undo each other."""
    prefix = f"{REMOVING}{token}-node"
    marker = folder / f"{prefix}{world.node}"
    with world.raise_on_all_ranks():
        if world.leads_node:
            make_folder(folder)
            marker.touch()
    with world.raise_on_all_ranks():
        seen = [name.removeprefix(prefix) for name in os.listdir(folder) if name.startswith(prefix)]
    disks: dict[int, list[int]] = {}
    for rank, disk in enumerate(world.gather(min(map(int, seen), default=world.node))):
        disks.setdefault(disk, []).append(rank)
    with world.raise_on_all_ranks():
        if world.leads_node:
            marker.unlink()
    return Disks(list(disks.values()))


class Outgoing(NamedTuple):
    rank: int
    size: int
    read_into: Callable[[int, memoryview], None]


class Incoming(NamedTuple):
    rank: int
    path: Path


class Exchange:
    """Moves files between ranks in chunks, and keeps both ends in step whatever a disk does.

    All ranks must list their transfers in one global order. The earliest unfinished transfer
    then has both ends ready, so there is no deadlock. Text is worth sending `compressed`.
    """

    def __init__(self, group: dist.ProcessGroup, *, compressed: bool = False) -> None:
        self._group, self._compressed = group, compressed
        self._errors: list[Exception] = []

    def _send_chunk(self, part: memoryview, rank: int) -> None:
        if self._compressed:
            part = memoryview(bytearray(zlib.compress(part, level=1)))
            self._group.send([torch.tensor([len(part)])], rank, 0).wait()
        self._group.send([torch.frombuffer(part, dtype=torch.uint8)], rank, 0).wait()

    def _receive_chunk(self, part: memoryview, rank: int) -> None:
        if self._compressed:
            packed = torch.empty(self._receive_number(rank), dtype=torch.uint8)
            self._group.recv([packed], rank, 0).wait()
            part[:] = zlib.decompress(packed.numpy().data)
        else:
            self._group.recv([torch.frombuffer(part, dtype=torch.uint8)], rank, 0).wait()

    def _receive_number(self, rank: int) -> int:
        number = torch.tensor([0])
        self._group.recv([number], rank, 0).wait()
        return int(number)

    def _send(self, files: Sequence[Outgoing]) -> None:
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        try:
            for rank, size, read_into in files:
                self._group.send([torch.tensor([size])], rank, 0).wait()
                for start in range(0, size, _CHUNK_BYTES):
                    part = chunk[: min(_CHUNK_BYTES, size - start)]
                    self._attempt(read_into, start, part)
                    self._send_chunk(part, rank)
        except RuntimeError as error:
            self._errors.append(error)

    def _receive(self, rank: int, path: Path, durable: bool) -> None:
        def append(part: memoryview, last: bool) -> None:
            with path.open("ab") as file:
                file.write(part)
                if last and durable:
                    file.flush()
                    os.fsync(file.fileno())
                    sync_folder(path.parent)

        size = self._receive_number(rank)
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        for start in range(0, size, _CHUNK_BYTES):
            part = chunk[: min(_CHUNK_BYTES, size - start)]
            self._receive_chunk(part, rank)
            self._attempt(append, part, start + len(part) == size)

    def _attempt(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
            activity.note()
        except (OSError, OlmoResumeError) as error:
            self._errors.append(error)

    def run(self, out: Sequence[Outgoing], into: Sequence[Incoming], *, durable: bool) -> None:
        sender = threading.Thread(target=self._send, args=(out,), daemon=True)
        sender.start()
        try:
            for rank, path in into:
                self._receive(rank, path, durable)
        except RuntimeError as error:
            self._errors.append(error)
        sender.join()
        for found in self._errors:
            if isinstance(found, RuntimeError):
                raise StorageError(
                    f"A shard could not be passed between nodes: {str(found).splitlines()[0]}. "
                    "Start the job again to resume."
                )
            raise found
