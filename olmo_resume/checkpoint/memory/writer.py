"""Takes snapshots: one copy into the agent's memory, and the rest behind training.

Each rank has a shard, with a copy on the next node. Under hybrid sharding those hold little more
than the ranks' generators. What the replicas have in common is in further shards, one for each
rank of a replica, which every replica writes to its own node. Nothing of those is sent.

A snapshot counts once rank 0 has heard that every copy is whole, and has sent the manifest to the
nodes. Only then do they give up the one before it.
"""

import logging
import mmap
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.distributed as dist

from olmo_resume.checkpoint.background.channel import Channel
from olmo_resume.checkpoint.background.commit import build_manifest, frozen, report_of
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.memory.client import Holders
from olmo_resume.checkpoint.memory.server import MEMORY_IS_SHORT
from olmo_resume.checkpoint.snapshot import Snapshot, metadata_of
from olmo_resume.checkpoint.source import Description
from olmo_resume.distributed.shards import Shard, share_out
from olmo_resume.distributed.world import World
from olmo_resume.errors import StorageError

log = logging.getLogger(__name__)

_SECONDS_TO_MISS_A_NODE = 3.0


def shards_to_write(
    tensors: Mapping[str, Shard], rank: int, nodes: Sequence[int]
) -> dict[int, dict[str, Shard]]:
    """The shards that this rank writes, by number. Each holds what is primary in it."""
    ranks = len(nodes)
    replicas = max(shard.replicas for shard in tensors.values())
    width = ranks // replicas
    if any(len(set(nodes[first::width])) == 1 for first in range(width)):
        return {rank: share_out(tensors, rank, ranks)}  # No other node has the same rows.
    common = {name for name, shard in tensors.items() if shard.replicas == replicas}
    rest = {name: shard for name, shard in tensors.items() if name not in common}
    own = share_out(rest, rank, ranks)
    shards = {
        rank: {name: own.get(name) or replace(s, primary=False) for name, s in tensors.items()}
    }
    if nodes[rank] not in nodes[rank % width : rank : width]:  # One copy on a node is enough.
        shared = {name: replace(s, primary=name in common) for name, s in tensors.items()}
        shards[ranks + rank % width] = shared
    return shards


def _if_it_lasts(error: Exception) -> str:
    """A node that does not answer has most likely died, and then these ranks end meanwhile."""
    if MEMORY_IS_SHORT not in str(error):
        time.sleep(_SECONDS_TO_MISS_A_NODE)
    return str(error)


@dataclass
class Cost:
    """What the last snapshot took on this rank, in seconds."""

    setup: float = 0.0  # Of the wait, for memory that later snapshots reuse.
    background: float = 0.0  # Of processor time.


class SnapshotWriter:
    """Every rank makes the same calls. None of them uses the job's process groups."""

    def __init__(
        self,
        world: World,
        holders: Holders,
        token: str,
        timeout_seconds: float,
        notify: Callable[..., None],
    ) -> None:
        self._world = world
        self._holders = holders
        self._notify = notify
        store = dist.PrefixStore(f"checkpoints/{token}/snapshots", world.store)
        members = range(world.size)
        self._everyone = Channel(store, members, world.rank, timeout_seconds, threading.Event())
        self._here = holders.active[world.node]
        self._next = holders.active[(world.node + 1) % len(holders.active)]
        self._images: dict[tuple[int, int], Snapshot] = {}  # By shard and turn.
        self._turn, self._any_committed = 0, False
        self.thread: threading.Thread | None = None  # That finishes the last one.
        self.failed = False  # Whether the last one did. The same on all ranks, after `wait`.
        self.cost = Cost()

    @property
    def busy(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    def take(
        self,
        head: Head,
        description: Description,
        tensors: Mapping[str, Shard],
        rank_state: bytes,
        last_save: Future[bool] | None,
    ) -> None:
        """Copy the state and return.

        The snapshot does not count until the last save is on the disk: a recovery would pass over
        that save's step, and its checkpoint would never be written.
        """
        self.wait()
        self.cost, world = Cost(), self._world
        images: dict[int, Snapshot] = {}
        problem = None
        try:
            for shard, held in shards_to_write(tensors, world.rank, world.nodes).items():
                state = rank_state if shard == world.rank else b""
                images[shard] = self._image(shard, held, len(state))
                images[shard].capture(held, state)
        except StorageError as error:
            problem = str(error)
        about = frozen(description) if world.rank == 0 else description
        work = partial(self._finish, head, about, images, problem, last_save)
        self.thread = threading.Thread(target=work, name="snapshot", daemon=True)
        self.thread.start()

    def wait(self) -> None:
        if self.thread:
            self.thread.join()

    def _image(self, shard: int, tensors: Mapping[str, Shard], state_bytes: int) -> Snapshot:
        key = shard, self._turn
        if key not in self._images or not self._images[key].fits(tensors, state_bytes):
            began = time.monotonic()
            self._images.pop(key, None)
            self._images[key] = Snapshot(tensors, state_bytes, partial(self._borrow, shard))
            self.cost.setup += time.monotonic() - began
        return self._images[key]

    def _borrow(self, shard: int, size: int) -> mmap.mmap:
        with self._holders.connect(self._here) as agent:
            path = agent.ask("reserve", shard=shard, turn=self._turn, capacity=size)["path"]
            with open(path, "r+b") as file:
                return mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def _finish(
        self,
        head: Head,
        about: Description,
        images: dict[int, Snapshot],
        problem: str | None,
        last_save: Future[bool] | None,
    ) -> None:
        reports = {}
        try:
            for shard, image in images.items() if problem is None else ():
                reports[shard] = self._hand_over(head, shard, image)
        except StorageError as error:
            problem = _if_it_lasts(error)
        if last_save and not last_save.result():
            problem = problem or "a save to disk has failed"
        try:
            gathered = self._everyone.gather([problem, list(reports.items())])
            if self._everyone.is_root:
                problem = self._commit(head, about, images, gathered)
            problem = self._everyone.broadcast(problem, patient=True)
        except StorageError:  # A rank has gone. The agents, or else the watchdog, end the rest.
            threading.Event().wait()
        self.cost.background = time.thread_time()
        if problem:
            self._give_up(head.step, problem)
        else:
            self._turn = 1 - self._turn
        self.failed = problem is not None

    def _hand_over(self, head: Head, shard: int, image: Snapshot) -> dict[str, Any]:
        file = image.seal(metadata_of(head))
        slot = {"shard": shard, "turn": self._turn, "save_id": head.save_id}
        with self._holders.connect(self._here) as agent:
            agent.ask("label", **slot)
        if shard == self._world.rank and self._next != self._here:
            with self._holders.connect(self._next) as agent:
                agent.send("put", image.image, capacity=image.capacity, **slot)
        return report_of(file, image.specs, image.spans)

    def _commit(
        self, head: Head, about: Description, images: dict[int, Snapshot], gathered: list[Any]
    ) -> str | None:
        """Return what stood in the way, if anything."""
        reports: dict[int, dict[str, Any]] = {}
        for problem, theirs in gathered:
            if problem:
                return problem
            for shard, report in theirs:
                if list(reports.setdefault(shard, report)["file"]) != list(report["file"]):
                    return "the replicas hold different states"
        try:
            in_order = [reports[shard] for shard in range(len(reports))]
            head = replace(head, ranks=len(reports))
            manifest = build_manifest(head, about, images[0].specs, in_order).encode()
            self._holders.commit(head.save_id, manifest, self._holders.active)
        except (StorageError, ValueError) as error:
            return _if_it_lasts(error)
        if not self._any_committed:
            self._holders.clear(self._holders.idle)
        self._any_committed = True
        return None

    def _give_up(self, step: int, problem: str) -> None:
        self._images.clear()
        if self._everyone.is_root and MEMORY_IS_SHORT in problem:
            self._holders.clear(self._holders.all)
        if self._everyone.is_root and not self.failed:
            log.warning(
                "No snapshots are kept from step %d on: %s. After a failure the job goes on from "
                "the disk, so consider saving more often. Each save tries a snapshot again.",
                step,
                problem,
            )
            self._notify("snapshots_off", step, reason=problem)
