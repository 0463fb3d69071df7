"""Loads a checkpoint whose shards lie on several nodes' private disks."""

import os
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.manifest import Manifest, shard_name
from olmo_resume.checkpoint.nodes import Exchange, Incoming, Outgoing
from olmo_resume.checkpoint.reader import NativeSource, Read
from olmo_resume.checkpoint.shardfile import ShardFile
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.errors import DamagedCheckpointError, StorageError


class Copy(NamedTuple):
    """One copy of the file that rank `shard` saved."""

    shard: int
    node: int
    path: str


class PooledSource(NativeSource):
    """Each node fetches the shards that it needs and lacks. Opening and `load` are collective.

    `folders` are this node's that may hold shards; `scratch` takes fetched ones for a while.
    """

    def __init__(
        self, location: str, manifest: Manifest, world: World, folders: Sequence[str], scratch: Path
    ) -> None:
        super().__init__(location, manifest)
        self._world = world
        self._scratch = scratch / f"{layout.FETCHING}{world.broadcast(uuid.uuid4().hex[:8])}"
        self._ranks_of: dict[int, list[int]] = {}
        for rank, node in enumerate(world.nodes):
            self._ranks_of.setdefault(node, []).append(rank)
        self.problems: list[str] = []  # Damaged copies; the load goes on if there are others.
        self._unreadable: set[int] = set()  # Shards with a copy that a disk failed to read.
        self._copies: list[list[Copy]] = [[] for _ in manifest.files]
        with world.raise_on_all_ranks():
            held = list(self._held_here(folders)) if world.leads_node else []
        found = world.gather((held, self.problems, self._unreadable))
        self.problems = [problem for _, problems, _ in found for problem in problems]
        for copies, _, unreadable in found:
            self._unreadable |= unreadable
            for copy in copies:
                self._copies[copy.shard].append(copy)
        self._require(range(manifest.head.ranks))

    def _held_here(self, folders: Sequence[str]) -> Iterable[Copy]:
        shards = {shard_name(rank): rank for rank in range(self.manifest.head.ranks)}
        for folder in folders:
            for name in sorted(shards.keys() & blobs.names_in(folder)):
                copy = Copy(shards[name], self._world.node, os.path.join(folder, name))
                try:
                    ShardFile(copy.path, self.manifest, copy.shard).check_size()
                    yield copy
                except (DamagedCheckpointError, StorageError) as error:
                    self.problems.append(self._blame(copy, error))

    def _blame(self, copy: Copy, error: Exception) -> str:
        if isinstance(error, StorageError):
            self._unreadable.add(copy.shard)
        return self._on_node(copy.node, str(error))

    def _on_node(self, node: int, problem: str) -> str:
        return f"On node {node} ({self._world.hosts[self._ranks_of[node][0]]}), {problem}"

    def _require(self, shards: Iterable[int]) -> None:
        if lost := [shard_name(shard) for shard in sorted(shards) if not self._copies[shard]]:
            shown = ", ".join(lost[:8]) + (f" and {len(lost) - 8} more" if len(lost) > 8 else "")
            problem = f"No node of this job has a good copy of {shown} of {self.location}."
            advice = "Bring back the node that saved it, or use `olmo-resume gather`."
            # A read that failed may yet succeed, so it is no reason to fall back a step.
            may_return = set(lost) <= set(map(shard_name, self._unreadable))
            kind = StorageError if may_return else DamagedCheckpointError
            raise kind(" ".join([*self.problems[:4], problem, advice]))

    def _choose(self, shard: int, node: int) -> Copy:
        copies = self._copies[shard]
        return next((copy for copy in copies if copy.node == node), copies[node % len(copies)])

    def _read_to_send(self, copy: Copy, bad: dict[Copy, str], start: int, part: memoryview) -> None:
        """A part that cannot be read is sent as it is, and fails its checksum on arrival."""
        try:
            blobs.read_into(copy.path, start, part)
        except (DamagedCheckpointError, StorageError) as error:
            bad[copy] = self._blame(copy, error)

    def _fetch(
        self, wanted: list[list[int]], attempt: int, bad: dict[Copy, str]
    ) -> dict[int, Copy]:
        """Bring each node the shards that its ranks want, and open this rank's."""
        world = self._world
        out = []
        into = []
        scratch = self._scratch / f"{world.node}.{attempt}"
        receivers = {(s, world.nodes[r]): r for r, shards in enumerate(wanted) for s in shards}
        for (shard, node), receiver in sorted(receivers.items()):
            copy = self._choose(shard, node)
            if copy.node != node:
                ranks = self._ranks_of[copy.node]
                sender, size = ranks[shard % len(ranks)], self.manifest.files[shard].size
                if world.rank == sender:
                    out.append(Outgoing(receiver, size, partial(self._read_to_send, copy, bad)))
                if world.rank == receiver:
                    into.append(Incoming(sender, scratch / shard_name(shard)))
        with world.raise_on_all_ranks():
            if into:
                scratch.mkdir(parents=True, exist_ok=True)
        with world.raise_on_all_ranks():
            Exchange(world.control).run(out, into, durable=False)
        chosen = {shard: self._choose(shard, world.node) for shard in wanted[world.rank]}
        for shard, copy in chosen.items():
            path = copy.path if copy.node == world.node else str(scratch / shard_name(shard))
            self._files[shard] = ShardFile(path, self.manifest, shard)
        return chosen

    def _read_copies(
        self, chosen: dict[int, Copy], reads: dict[int, list[Read]]
    ) -> dict[Copy, str]:
        """Read what can be read, and say what is wrong with the rest."""
        bad = {}
        for shard, copy in chosen.items():
            try:
                self._fill(shard, reads[shard])
                if shard == self._world.rank:
                    self._rank_states[shard] = self._file(shard).rank_state()
                del reads[shard]
            except (DamagedCheckpointError, StorageError) as error:
                bad[copy] = self._blame(copy, error).replace(self._file(shard).location, copy.path)
        return bad

    def load(self, targets: Mapping[str, Shard]) -> None:
        world, attempt = self._world, 0
        with world.raise_on_all_ranks():
            reads = self._plan(targets)
        if world.rank < self.manifest.head.ranks and world.rank not in self._rank_states:
            reads.setdefault(world.rank, [])
        try:
            while any(wanted := world.gather(sorted(reads))):
                attempt += 1
                self._require({shard for shards in wanted for shard in shards})
                unsent: dict[Copy, str] = {}
                chosen = self._fetch(wanted, attempt, unsent)
                with world.raise_on_all_ranks():
                    bad = self._read_copies(chosen, reads)
                reports = world.gather((bad, unsent, self._unreadable))
                for theirs, their_unsent, unreadable in reports:
                    bad |= theirs
                    unsent |= their_unsent
                    self._unreadable |= unreadable
                for copy, problem in sorted((bad | unsent).items()):  # A sender knows the cause.
                    self._copies[copy.shard].remove(copy)
                    self.problems.append(problem)
        finally:
            self._files.clear()
            if world.leads_node:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _file(self, rank: int) -> ShardFile:
        if rank not in self._files:
            here = [copy for copy in self._copies[rank] if copy.node == self._world.node]
            if not here:
                raise StorageError(
                    f"{shard_name(rank)} of {self.location} is on another node. "
                    "Join the pieces with `olmo-resume gather` to read them from one process."
                )
            self._files[rank] = ShardFile(here[0].path, self.manifest, rank)
        return self._files[rank]
