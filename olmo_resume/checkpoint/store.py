"""A run's checkpoints, as the trainer sees them. Methods are collective unless they say not."""

import logging
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import xxhash

from olmo_resume.checkpoint import blobs, layout, upgrade
from olmo_resume.checkpoint import folder as folders
from olmo_resume.checkpoint.background.saver import Saver
from olmo_resume.checkpoint.background.uploads import Remote
from olmo_resume.checkpoint.branches import MAIN, Branch, Tree
from olmo_resume.checkpoint.catalog import UNSHARDED, Catalog, Checkpoint, Listing
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.memory.client import Holders
from olmo_resume.checkpoint.memory.source import (
    IN_MEMORY,
    HeldSnapshot,
    SnapshotSource,
    find_snapshot,
)
from olmo_resume.checkpoint.memory.writer import SnapshotWriter
from olmo_resume.checkpoint.nodes import Disks, find_disks
from olmo_resume.checkpoint.reader import NativeSource
from olmo_resume.checkpoint.restore import Restored, restore_first_good
from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.config import TrainConfig
from olmo_resume.distributed.shards import Shard, share_out
from olmo_resume.distributed.world import World
from olmo_resume.errors import DamagedCheckpointError, OlmoResumeError, StorageError
from olmo_resume.storage.files import is_url
from olmo_resume.storage.retry import RefusedError

log = logging.getLogger(__name__)
T = TypeVar("T")

_SECONDS_TO_SEND_A_BRANCH = 10.0


class Notice(NamedTuple):
    event: str
    step: int
    fields: dict[str, Any]


class CheckpointStore:
    """Constructing it writes and removes nothing."""

    def __init__(self, config: TrainConfig, world: World, holders: Holders | None = None) -> None:
        self._config, self._world = config, world
        self.holders = holders  # Of the snapshots, under `launch`.
        self.snapshot_problem: str | None = None  # Why the newest snapshot was of no use.
        self._held: HeldSnapshot | None = None
        self.last_saved_ns = 0  # Of the newest checkpoint that has been listed.
        # Raises if save_folder is no longer the one that this job locked.
        self.check_folder: Callable[[], None] = lambda: None
        # Gets the step of each save as soon as it is durable, in whichever thread wrote it.
        self.after_commit: Callable[[int], None] = lambda _step: None
        self.folder, url = Path(blobs.plain(config.save_folder)), config.remote_save_folder
        self.remote = Remote(blobs.plain(url)) if url else None
        self.branch = MAIN  # The one that saves are on,
        self.tree = Tree([])  # among these.
        self.audited: int | None = None  # For the heads of saves.
        self._pooled = config.checkpoint.node_local
        self._token = world.broadcast(uuid.uuid4().hex)
        self._clock_ns = self._saves = 0
        self._notices: deque[Notice] = deque()
        self._uploaded: Listing | StorageError | None = None  # The remote's, or why it has none.
        self._saver: Saver | None = None
        self._run_id: str | None = None
        self._following = self._resumed_here = False

    @property
    def error(self) -> OlmoResumeError | None:
        """The failure of a background save. Local."""
        return self._saver.error if self._saver else None

    def poll(self) -> list[Notice]:
        """What has finished since the last call. Local, and never waits."""
        return [self._notices.popleft() for _ in range(len(self._notices))]

    def _notify(self, event: str, step: int, **fields: Any) -> None:
        if event == "save":
            self.after_commit(step)
        self._notices.append(Notice(event, step, fields))

    def now_ns(self) -> int:
        """A time after every save and branch seen so far, whatever the clocks say. Local."""
        self._clock_ns = max(time.time_ns(), self._clock_ns + 1)
        return self._clock_ns

    def shared_now_ns(self) -> int:
        """Rank 0's `now_ns`. A branch is known by its time, so all ranks must give it the same."""
        return self._world.broadcast(self.now_ns())

    def _list(self, pooled: bool, look: Callable[[], Listing]) -> list[Listing | None]:
        """List a folder once for each disk, so that all ranks go by the same view."""
        world = self._world
        with world.raise_on_all_ranks():
            listing = look() if world.rank == 0 or (pooled and world.leads_node) else None
        return world.gather(listing) if pooled else [world.broadcast(listing)]

    def _list_remote(self, remote: Remote) -> Listing | StorageError:
        def look() -> Listing:
            layout.require_mounted(remote.url, used=remote.used)
            return layout.list_run(remote.url, uploaded=True)

        try:
            return self._world.on_rank_zero(look)
        except StorageError as error:
            self._warn("Cannot list the checkpoints in remote_save_folder. %s", error)
            return error

    def _warn(self, message: str, *arguments: object) -> None:
        if self._world.rank == 0:
            log.warning(message, *arguments)

    def catalog(self, *, remote_too: bool = True) -> Catalog:
        """Every checkpoint in save_folder, on each disk, and in remote_save_folder."""
        listings = self._list(self._pooled, lambda: layout.list_run(str(self.folder)))
        if self.remote and remote_too and self._uploaded is None:
            self._uploaded = self._list_remote(self.remote)
        if isinstance(self._uploaded, RefusedError) and not any(x and x.entries for x in listings):
            raise self._uploaded  # Only a run under way goes on without its credentials.
        if isinstance(self._uploaded, StorageError):
            catalog = Catalog(listings, pooled=self._pooled, outage=str(self._uploaded))
        else:
            catalog = Catalog(listings, self._uploaded, pooled=self._pooled)
        times = [c.head.saved_ns for c in catalog.checkpoints if c.head]
        self.last_saved_ns = max(times, default=0)
        self._clock_ns = max([self._clock_ns, *times, *(b.time_ns for b in catalog.tree.branches)])
        return catalog

    def offer_snapshot(self, catalog: Catalog) -> None:
        """Add the newest whole snapshot that earlier attempts of this job have left."""
        if (holders := self.holders) is None or not holders.attempt:
            return
        search = self._world.on_rank_zero(lambda: find_snapshot(holders, self._world.size))
        self._held, self.snapshot_problem = search
        if self._held:
            self._clock_ns = max(self._clock_ns, self._held.manifest.head.saved_ns)
            catalog.add_snapshot(self._held.manifest.head, IN_MEMORY)

    def _open_snapshot(self) -> Source:
        assert self._held and self.holders, "Only `offer_snapshot` lists one."
        world = self._world
        return SnapshotSource(self._held, self.holders, rank=world.rank, node=world.node)

    def catalog_at(self, location: str, *, whole_run: bool = False) -> Catalog:
        """What a checkpoint, a `latest` link or a run folder offers, or the run around it."""
        location = blobs.plain(location)
        pooled = self._pooled and not is_url(location)

        def look() -> Listing:
            if whole_run:
                return layout.find_run(location)
            return layout.find(location, trust_link=not pooled)

        return Catalog(self._list(pooled, look), pooled=pooled)

    def _own_sharded(self, catalog: Catalog) -> list[Checkpoint]:
        own = catalog.leading_to(self._run_id, self.branch) if self._following else catalog.current
        return [checkpoint for checkpoint in own if not checkpoint.unsharded]

    def steps(self) -> list[int]:
        """The steps of this run's sharded checkpoints, local and remote, damaged ones included."""
        return sorted({checkpoint.step for checkpoint in self._own_sharded(self.catalog())})

    def run_id(self) -> str | None:
        return self.catalog().run_id

    def restore_newest(
        self, load: Callable[[Source], T], *, at_most: int | None = None
    ) -> T | None:
        """Load the newest good sharded checkpoint. None means that there is none, good or bad."""
        self.wait()
        catalog = self.catalog()
        found = [c for c in self._own_sharded(catalog) if at_most is None or c.step <= at_most]
        return self.restore_first(found, load, own=True, outage=catalog.outage)

    def restore(self, location: str, load: Callable[[Source], T]) -> T:
        """Load a checkpoint or `latest` link, or the newest good checkpoint of a run folder."""
        self.wait()
        catalog = self.catalog_at(location)
        found = [checkpoint for checkpoint in catalog.current if not checkpoint.unsharded]
        if not found:
            raise layout.nothing_at(location)
        return cast(T, self.restore_first(found[: 1 if catalog.named else None], load, own=False))

    def restore_first(
        self,
        checkpoints: Sequence[Checkpoint],
        load: Callable[[Source], T],
        *,
        own: bool,
        outage: str | None = None,
        open_unsharded: Callable[[str], Source] | None = None,
    ) -> T | None:
        """Load the first that is good. If they are this run's `own`, set damaged ones aside.

        During an `outage` of the remote folder, finding no good one is that outage's fault.
        """
        unreachable = StorageError(
            f"{self.folder} has no usable checkpoint, and remote_save_folder may have one but "
            f"cannot be reached. {outage}"
        )
        if not checkpoints:
            if outage:
                raise unreachable
            return None
        try:
            restored = restore_first_good(
                self._world, checkpoints, load, self.folder, open_unsharded, self._open_snapshot
            )
        except DamagedCheckpointError as error:
            raise (unreachable if outage else error) from None
        step, head = restored.checkpoint.step, restored.checkpoint.head
        for problem in restored.repaired:
            self._warn("Another node's copy stands in for a damaged file. %s", problem)
            self._notify("damage", step, detail=problem, action="used a replica")
        moved = self._repair(restored) if own else {}
        for failed, problem in restored.failed:
            if failed.in_memory:
                self.snapshot_problem = problem.rstrip(".")
                continue
            place = moved.get(failed.location)
            action = f"moved to {place}" if place else "left in place"
            self._warn("Fell back to step %d. Step %d is %s.", step, failed.step, action)
            self._notify("damage", failed.step, detail=problem, action=action, fell_back_to=step)
        if own and head and not self._following:
            self._resumed_here, self._run_id = True, head.run_id
        return restored.value

    def _repair(self, restored: Restored[Any]) -> dict[str, str]:
        """Set damaged checkpoints aside, and finish a commit that only some nodes made.

        Only once a good one has loaded: a folder of damaged checkpoints must never look new.
        """
        moved, source = {}, restored.source
        manifest = source.manifest if isinstance(source, NativeSource) else None
        has_draft = manifest and os.path.isdir(layout.unpublished(str(self.folder), manifest.head))
        if not restored.failed and not (self._pooled and self._world.any(bool(has_draft))):
            return {}
        in_use = restored.checkpoint.places
        places = [
            p for c, _ in restored.failed if not (c.uploaded or c.in_memory) for p in c.places
        ]
        keeps_disk = self._world.rank in self.disks.keepers
        with self._world.raise_on_all_ranks():
            if keeps_disk and self.folder.is_dir():
                for place in dict.fromkeys(places):
                    if place.rank == self._world.rank and place not in in_use:
                        path = Path(place.entry.location)
                        moved[str(path)] = str(folders.move(path, self.folder / layout.DAMAGED))
                if self._pooled and manifest and has_draft:
                    folders.publish(self.folder, manifest.head, manifest.encode())
                folders.point_latest(self.folder)
        return moved

    def follow(self, run_id: str | None, branch: str, new: Sequence[Branch] = ()) -> None:
        """Make `branch` the one that the folders hold and that saves go on.

        `new` are the records that begin it. Every disk gets them and all others, so that a node
        that was away catches up. Whatever an earlier job left unsent is queued for upload.
        """
        self.wait()
        branches = {*self.catalog(remote_too=False).tree.branches, *new}
        self._clock_ns = max([self._clock_ns, *(each.time_ns for each in new)])
        self._run_id, self.branch, self.tree, self._following = run_id, branch, Tree(branches), True
        keeps_disk = self._world.rank in self.disks.keepers
        with self._world.raise_on_all_ranks():
            self.check_folder()
            if keeps_disk:
                folders.arrange(self.folder, branches, run_id, branch, new[-1] if new else None)
        saver, heads = self._start_saver(), []
        if self.remote:
            own = self.catalog(remote_too=False).leading_to(run_id, branch)
            heads = [c.head for c in own if c.head and not c.uploaded]
        saver.follow(branches, list(filter(upgrade.is_placed, heads)))
        if saver.uploader and new and not isinstance(self._uploaded, StorageError):
            saver.uploader.wait(_SECONDS_TO_SEND_A_BRANCH, branches_only=True)

    def _follow_tip(self, run_id: str | None) -> None:
        """For a caller that never branches."""
        if not self._following:
            self.follow(run_id, self.catalog(remote_too=False).tree.tip(run_id))

    @cached_property
    def disks(self) -> Disks:
        if self._pooled and len(set(self._world.nodes)) > 1:
            return find_disks(self._world, self.folder, self._token)
        return Disks([list(range(self._world.size))])

    def _start_saver(self) -> Saver:
        self._saver = self._saver or Saver(
            config=self._config,
            world=self._world,
            folder=self.folder,
            remote=self.remote,
            disks=self.disks,
            token=self._token,
            notify=self._notify,
            check_folder=self.check_folder,
        )
        return self._saver

    def _next_head(self, description: Description, *, ephemeral: bool) -> Head:
        if description.progress is None:
            raise ValueError("A checkpoint needs its progress")
        if isinstance(self._uploaded, Listing):
            self._uploaded = None  # Uploads will change it.
        self._saves += 1
        return Head(
            save_id=xxhash.xxh3_128_hexdigest(f"{self._token}/{self._saves}".encode()),
            run_id=description.run_id,
            step=description.progress.step,
            saved_ns=self.now_ns(),
            ephemeral=ephemeral,
            node_local=len(self.disks.ranks) > 1,
            ranks=self._world.size,
            total_bytes=0,
            branch=self.branch,
            audited=self.audited and min(self.audited, description.progress.step),
        )

    def save(
        self,
        description: Description,
        tensors: Mapping[str, Shard],
        rank_state: bytes,
        *,
        ephemeral: bool,
        protect_from: int | None = None,
        kept: bool = False,
    ) -> None:
        """Copy the state, and write it behind training unless checkpoint.async is off.

        Retention spares the newest checkpoint at or before `protect_from`, and all later ones.
        """
        self._follow_tip(description.run_id)
        head = replace(self._next_head(description, ephemeral=ephemeral), kept=kept)
        tensors = share_out(tensors, self._world.rank, self._world.size)
        # So that a recovery finds no later state on the disk than in memory.
        after = self.snapshots.thread if self.holders else None
        self._start_saver().save(head, description, tensors, rank_state, protect_from, after)
        if not self._config.checkpoint.background:
            self.wait()

    @cached_property
    def snapshots(self) -> SnapshotWriter:
        assert self.holders, "Only the agents of `launch` hold snapshots."
        timeout_seconds = self._config.hang_timeout
        return SnapshotWriter(self._world, self.holders, self._token, timeout_seconds, self._notify)

    def snapshot(
        self,
        description: Description,
        tensors: Mapping[str, Shard],
        rank_state: bytes,
        *,
        ephemeral: bool,
        kept: bool,
    ) -> None:
        """Copy the state to the memory of this node, and behind training to another's."""
        head = replace(
            self._next_head(description, ephemeral=ephemeral), node_local=False, kept=kept
        )
        last_save = self._saver.succeeded if self._saver else None
        self.snapshots.take(head, description, tensors, rank_state, last_save)

    def save_unsharded(self, description: Description, write: Callable[[Path, Head], bool]) -> Path:
        """Have every rank call `write`, which says on rank 0 whether it made the folder."""
        head = replace(self._next_head(description, ephemeral=False), ranks=0, node_local=False)
        path, saver = self.folder / f"step{head.step}{UNSHARDED}", self._start_saver()
        with self._world.raise_on_all_ranks():
            if write(path, head):
                self.after_commit(head.step)
                saver.add_unsharded(head)
        return path

    def wait(self) -> None:
        """Wait for the last commit, and raise its failure, once, on every rank."""
        if self._saver:
            self._saver.wait()

    def linger(self, seconds: float) -> OlmoResumeError | None:
        """Give a save in progress this long to end, and return its failure.

        Local, for when the other ranks may be gone.
        """
        return self._saver.linger(seconds) if self._saver else None

    def close(self, seconds: float | None = None) -> None:
        """Wait for the last commit, and for uploads up to checkpoint.upload_timeout.

        With `seconds`, uploads get no longer than that. Whatever is unsent is an error.
        """
        try:
            self.wait()
            if self.remote and self._resumed_here:
                self._follow_tip(self._run_id)
            if self.remote and self._saver:
                self._saver.finish_uploads(seconds)
        finally:
            if self._saver:
                self._saver.stop()
