"""Runs saves and uploads behind training."""

import atexit
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch.distributed as dist

from olmo_resume.checkpoint import folder as folders
from olmo_resume.checkpoint.background.channel import Channel
from olmo_resume.checkpoint.background.commit import Committer, frozen
from olmo_resume.checkpoint.background.uploads import Remote, Uploader
from olmo_resume.checkpoint.branches import Branch
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.nodes import Disks
from olmo_resume.checkpoint.snapshot import Snapshot
from olmo_resume.checkpoint.source import Description
from olmo_resume.config import TrainConfig
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError, StorageError, UserError
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)


class Saver:
    """Constructing it is collective. After that, a save uses none of the job's process groups."""

    def __init__(
        self,
        config: TrainConfig,
        world: World,
        folder: Path,
        remote: Remote | None,
        disks: Disks,
        token: str,
        notify: Callable[..., None],
        check_folder: Callable[[], None],
    ) -> None:
        self._config = config
        self._world = world
        self._folder = folder
        self._remote = remote
        self._token, self._notify = token, notify
        self._cancelled = threading.Event()
        self._snapshot: Snapshot | None = None
        self._writer: threading.Thread | None = None
        self._uploader: Uploader | None = None
        self._last_commit: tuple[Head, int | None] | None = None
        self._last_unsharded: Head | None = None
        self._made: set[str] = set()  # The ids of this job's saves.
        self.error: OlmoResumeError | None = None
        self.succeeded: Future[bool] | None = None  # Whether the latest save did.

        timeout = config.hang_timeout
        replicas = config.checkpoint.replicas if config.checkpoint.node_local else 1
        if replicas > len(disks.ranks) and world.rank == 0:
            log.warning(
                "checkpoint.replicas is %d, but this job has only %d disk(s) to keep copies on.",
                replicas,
                len(disks.ranks),
            )
        routes, group = disks.replica_routes(replicas), None
        if routes:
            group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        keeps_disk = world.rank in disks.keepers
        self._committer = Committer(
            folder=folder,
            rank=world.rank,
            host=world.hosts[world.rank],
            everyone=self._channel("everyone", range(world.size), timeout),
            keepers=self._channel("keepers", disks.keepers, timeout) if keeps_disk else None,
            routes=[route for route in routes if world.rank in route],
            replica_group=cast(dist.ProcessGroup | None, group),
            keep=config.save_num_checkpoints_to_keep,
            check_folder=check_folder,
        )
        if remote and world.leads_node:
            leaders = [world.nodes.index(node) for node in sorted(set(world.nodes))]
            nodes = self._channel("uploads", leaders, math.inf)  # `finish_uploads` bounds the wait.
            self._uploader = Uploader(remote, folder, nodes, self._cancelled, notify, check_folder)
        atexit.register(self.stop)

    def _channel(self, name: str, members: Sequence[int], timeout_seconds: float) -> Channel:
        store = dist.PrefixStore(f"checkpoints/{self._token}/{name}", self._world.store)
        return Channel(store, members, self._world.rank, timeout_seconds, self._cancelled)

    @property
    def uploader(self) -> Uploader | None:
        """The one that decides, which is rank 0's."""
        return self._uploader if self._world.rank == 0 else None

    def follow(self, branches: Collection[Branch], heads: Collection[Head]) -> None:
        """Go on along the branch that has these saves, some of which may not be uploaded yet."""
        self._last_commit = self._last_unsharded = None  # If abandoned, they justify no pruning.
        if self.uploader:
            self.uploader.follow(branches, heads, 0 if self._config.spikes.goes_back else None)

    def add_unsharded(self, head: Head) -> None:
        """Take charge of a save that rank 0 has written: link it, upload it, and prune others."""
        self._made.add(head.save_id)
        if self.uploader:
            self.uploader.add([head])
        self._last_unsharded = head
        folders.point_latest(self._folder)
        self._prune_unsharded()

    def _unsent(self) -> list[str]:
        return [head.save_id for head in self.uploader.unsent()] if self.uploader else []

    def _prune_unsharded(self) -> None:
        if self._last_unsharded and not self._config.dry_run:
            keep = self._config.save_num_unsharded_checkpoints_to_keep
            folders.prune(self._folder, self._last_unsharded, keep, None, self._unsent())

    def save(
        self,
        head: Head,
        description: Description,
        tensors: Mapping[str, Shard],
        rank_state: bytes,
        protect_from: int | None,
        after: threading.Thread | None = None,
    ) -> None:
        """Copy the state and return. The save before this one must end first: it has the buffer.

        Nothing is written until the thread `after` has ended.
        """
        started = time.monotonic()
        if self._writer:
            self._writer.join()
        if self.error:
            self.wait()
        if self._snapshot is None or not self._snapshot.fits(tensors, len(rank_state)):
            self._snapshot = None  # Frees the old buffer first.
            self._snapshot = Snapshot(tensors, len(rank_state))
        self._snapshot.capture(tensors, rank_state)
        if self._world.rank == 0:
            description = frozen(description)
        job = (self._snapshot, head, description, protect_from, started, time.monotonic() - started)
        self.succeeded = Future()

        def write() -> None:
            if after:
                after.join()
            self._write(*job)

        self._writer = threading.Thread(target=write, name="save", daemon=True)
        self._writer.start()

    def _write(
        self,
        snapshot: Snapshot,
        head: Head,
        description: Description,
        protect_from: int | None,
        started: float,
        stall_seconds: float,
    ) -> None:
        succeeded = self.succeeded
        assert succeeded is not None
        try:
            head, path = self._committer.commit(snapshot, head, description)
        except Exception as error:
            expected = isinstance(error, OlmoResumeError)
            message = str(error) if expected else f"Step {head.step} was not saved: {error!r}."
            self.error = self._lost_folder() or StorageError(message)
            succeeded.set_result(False)
            return
        succeeded.set_result(True)
        self._notify(
            "save",
            head.step,
            checkpoint=path,
            save_id=head.save_id,
            ephemeral=head.ephemeral,
            bytes=head.total_bytes,
            seconds=time.monotonic() - started,
            stall_seconds=stall_seconds,
        )
        self._made.add(head.save_id)
        if self.uploader:
            self.uploader.add([head], protect_from=protect_from)
        self._last_commit = head, protect_from
        self._tidy()

    def _lost_folder(self) -> UserError | None:
        """Unlike other failures, this one must not be requeued: the folder is another run's."""
        try:
            with suppress(OSError, StorageError):
                self._committer.check_folder()
        except UserError as error:
            return error
        return None

    def _tidy(self) -> None:
        if self._last_commit:
            try:
                self._committer.tidy(*self._last_commit, self._unsent())
            except OlmoResumeError as error:
                log.warning("Old checkpoints stay until the next save. %s", error)

    def linger(self, seconds: float) -> OlmoResumeError | None:
        if self._writer:
            self._writer.join(seconds)
            if self._writer.is_alive():
                return StorageError(
                    f"The last save to {self._folder} did not end within {seconds:g} s. "
                    "Earlier checkpoints are whole."
                )
        return self.error

    def wait(self) -> None:
        if self._writer:
            self._writer.join()
            error = self.error
            self._writer = None
            self.error = None
            self._world.raise_first(error)

    def finish_uploads(self, seconds: float | None) -> None:
        world, uploader = self._world, self.uploader
        timeout = self._config.checkpoint.upload_timeout
        if seconds is not None:
            timeout = min(timeout, max(seconds, 0))
        deadline = time.monotonic() + timeout
        done = False
        late = False
        if uploader and not uploader.wait(0):
            log.info("Waiting up to %g s for uploads to end.", timeout)
            uploader.wake()
        while not done and not late:  # In slices, so that no collective times out meanwhile.
            if uploader:
                done = uploader.wait(min(max(deadline - time.monotonic(), 0), 1.0))
            done, late = world.broadcast((done, time.monotonic() >= deadline))
        with world.raise_on_all_ranks():
            self._tidy()
            self._prune_unsharded()
            if self._remote and uploader and not done:
                steps = ", ".join(map(str, sorted({head.step for head in uploader.unsent()})))
                what = f"Step {steps}" if steps else "The record of the new branch"
                limit = " (checkpoint.upload_timeout)" if seconds is None else ""
                raise StorageError(
                    f"{what} did not reach {redact(self._remote.url)} within {timeout:g} s"
                    f"{limit}. {uploader.last_error or 'It is slow or down.'} "
                    f"The checkpoints are safe in {self._folder}: the next start uploads them."
                )
            if uploader and (failures := uploader.failures(self._made)):
                more = f" {len(failures) - 1} more failed to upload." if failures[1:] else ""
                raise StorageError(failures[0] + more)

    def stop(self) -> None:
        """Also run at exit, where a thread that is still inside torch would abort the process."""
        atexit.unregister(self.stop)
        self._cancelled.set()
        if self._uploader:
            self._uploader.wake()
            self._uploader.thread.join(1.0)
        if self._writer:
            self._writer.join(1.0)
        self._snapshot = None
