"""Finds the newest whole snapshot, and reads it from whichever nodes hold its shards."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from olmo_resume.checkpoint.manifest import Manifest, decode, shard_name
from olmo_resume.checkpoint.memory.client import Holder, Holders
from olmo_resume.checkpoint.reader import NativeSource, Read
from olmo_resume.checkpoint.shardfile import ReadInto, ShardFile
from olmo_resume.errors import DamagedCheckpointError, StorageError
from olmo_resume.storage import activity
from olmo_resume.storage.threads import in_threads

IN_MEMORY = "the snapshot in memory"


class Inventory(NamedTuple):
    """What one node holds."""

    manifest: bytes
    shards: dict[str, list[int]]  # By save id. Those of a snapshot that does not count yet, too.


@dataclass(frozen=True)
class HeldSnapshot:
    content: bytes  # Of its manifest.
    manifest: Manifest
    copies: list[list[Holder]]  # For each shard.

    def lost_shards(self, ranks: int) -> list[int]:
        """Those that a job of so many ranks needs, and that no node has.

        One with no tensors has only its rank's generators, which mean nothing to another count.
        """
        needed = {
            shard
            for runs in self.manifest.runs.values()
            for run in runs
            for shard in range(run.first_rank, run.first_rank + run.ranks)
        }
        if self.manifest.description.environment.get("ranks") == ranks:
            needed.update(range(ranks))
        return sorted(shard for shard in needed if not self.copies[shard])


def held_snapshots(inventories: Mapping[Holder, Inventory]) -> list[HeldSnapshot]:
    """Each snapshot that counts on some node, newest first."""
    found = []
    for content in {inventory.manifest for inventory in inventories.values()} - {b""}:
        with suppress(DamagedCheckpointError):
            manifest = decode(content, IN_MEMORY)
            copies: list[list[Holder]] = [[] for _ in manifest.files]
            for holder, inventory in inventories.items():
                for shard in inventory.shards.get(manifest.head.save_id, ()):
                    copies[shard].append(holder)
            found.append(HeldSnapshot(content, manifest, copies))
    return sorted(found, key=lambda snapshot: snapshot.manifest.head.saved_ns, reverse=True)


def take_inventory(holders: Holders) -> dict[Holder, Inventory]:
    def ask(holder: Holder) -> Inventory:
        with suppress(StorageError), holders.connect(holder) as connection:
            return Inventory(connection.manifest(), connection.ask("list")["shards"])
        return Inventory(b"", {})

    return dict(zip(holders.all, in_threads(ask, holders.all), strict=True))


class Search(NamedTuple):
    whole: HeldSnapshot | None
    problem: str | None = None  # Why a newer one cannot be used.


def find_snapshot(holders: Holders, ranks: int) -> Search:
    """The newest whole snapshot. The nodes then free all else, to make room for new ones."""
    problem = None
    for snapshot in held_snapshots(take_inventory(holders)):
        head = snapshot.manifest.head
        if not (lost := snapshot.lost_shards(ranks)):
            with suppress(StorageError):  # A node that is lost meanwhile ends this attempt.
                holders.commit(head.save_id, snapshot.content, holders.active)
            return Search(snapshot, problem)
        problem = problem or (
            f"the snapshot of step {head.step} has lost every copy of {len(lost)} of its "
            f"{head.ranks} shards"
        )
    holders.clear(holders.all)
    return Search(None, problem)


class _HeldFile(ShardFile):
    def __init__(
        self, manifest: Manifest, shard: int, holders: Holders, holder: Holder, *, local: bool
    ) -> None:
        super().__init__(f"{shard_name(shard)} in the memory of {holder.name}", manifest, shard)
        self._holders = holders
        self._holder = holder
        self._local = local
        self._save_id, self._shard = manifest.head.save_id, shard

    def _size(self) -> int:
        return self._entry.size  # Its buffer is longer. The checksums cover every byte.

    @contextmanager
    def _opened(self) -> Iterator[ReadInto]:
        with self._holders.connect(self._holder) as connection:
            if self._local:
                path = connection.ask("locate", save_id=self._save_id, shard=self._shard)["path"]
                with open(path, "rb") as file:
                    yield partial(_read_at, file.fileno())
            else:
                yield partial(connection.read_into, self._save_id, self._shard)
        activity.note()


def _read_at(descriptor: int, start: int, buffer: memoryview) -> None:
    os.preadv(descriptor, [buffer], start)  # A short read fails its checksum.


class SnapshotSource(NativeSource):
    """Each rank reads just its own rows: from its node if they are there, or else from another."""

    def __init__(self, snapshot: HeldSnapshot, holders: Holders, *, rank: int, node: int) -> None:
        self._holders, self._here = holders, holders.active[node]
        self._copies = [_nearest_first(each, self._here, rank) for each in snapshot.copies]
        super().__init__(IN_MEMORY, snapshot.manifest)

    def _file(self, rank: int) -> ShardFile:
        if rank not in self._files:
            holder = self._copies[rank][0]
            local = holder == self._here
            self._files[rank] = _HeldFile(self.manifest, rank, self._holders, holder, local=local)
        return self._files[rank]

    @contextmanager
    def _or_drop_the_copy(self, shard: int) -> Iterator[None]:
        try:
            yield
        except (DamagedCheckpointError, StorageError) as error:
            if len(self._copies[shard]) == 1:  # As damage, so that the disk is tried next.
                raise DamagedCheckpointError(
                    f"No node has a good copy of {shard_name(shard)} in memory: {error}"
                ) from None
            del self._copies[shard][0], self._files[shard]

    def _fill(self, rank: int, reads: list[Read]) -> None:
        while True:
            with self._or_drop_the_copy(rank):
                return super()._fill(rank, reads)

    def rank_state(self, rank: int) -> bytes | None:
        while rank < len(self._copies) and self._copies[rank]:
            with self._or_drop_the_copy(rank):
                return super().rank_state(rank) or None
        return None


def _nearest_first(copies: Sequence[Holder], here: Holder, rank: int) -> list[Holder]:
    """Ranks begin with different nodes, so that a new replica does not read all from one."""
    first = rank % max(len(copies), 1)
    return sorted([*copies[first:], *copies[:first]], key=lambda holder: holder != here)
