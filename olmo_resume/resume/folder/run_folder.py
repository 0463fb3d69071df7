"""The save folder as one job holds it: its lock, and its checkpoints and logs on one branch."""

import errno
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.branches import Branch, run_tag
from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError, StorageError, UserError, from_os_error
from olmo_resume.resume.folder import logs
from olmo_resume.runs import history
from olmo_resume.runs.recorder import Recorder
from olmo_resume.storage import activity, disks, links
from olmo_resume.storage.files import Lock, locking, write_atomically

log = logging.getLogger(__name__)
T = TypeVar("T")

_SECONDS_TO_WAIT_FOR_LOCK, _SECONDS_BETWEEN_LOOKS = 60.0, 2.0
# The folders whose files are only ever added, replaced or removed.
_NEVER_CHANGED = (".", layout.LATEST, layout.BRANCHES, layout.ABANDONED, layout.DAMAGED)


@contextmanager
def locked(folder: Path, *, held_before: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the folder until the block ends or the process dies, however it dies.

    Yields a check to make before writing, which raises if the path no longer leads to it.
    `held_before`: by an earlier attempt of this job, whose rank may be frozen with the lock.
    """
    disks.require_reachable(folder)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not stack.enter_context(_lock(folder, held_before)):
                # A trainer that is still running finds its lock replaced, and stops.
                with suppress(OSError):  # `check_features` names a disk that cannot do this.
                    links.renew_lock(folder)
                    stack.enter_context(locking(folder / links.LOCK))
            held = stack.enter_context((folder / links.LOCK).open("rb"))
        except OSError as error:
            raise _unwritable(folder, error) from None
        disks.check_features(folder / f"{layout.REMOVING}{uuid.uuid4().hex[:8]}")
        if empty := layout.emptied_steps(folder):
            log.warning(
                "Passing over %s in %s: there is no file in there. Has the disk been purged?",
                ", ".join(empty),
                folder,
            )
        yield lambda: _check_held(folder, held.fileno())


def separate_from_copies(folder: Path) -> None:
    """Call this before the lock is taken, and before any user's code opens a file there."""

    def is_ours(name: str) -> bool:
        return name.startswith(_NEVER_CHANGED) or re.match(r"step\d", name) is not None

    disks.require_reachable(folder)
    try:
        if folder.is_dir():
            links.separate(folder, is_ours)
    except OSError as error:
        raise _unwritable(folder, error) from None


def _unwritable(folder: Path, error: OSError) -> OlmoResumeError:
    message = f"Cannot write to save_folder {folder}: {error.strerror}."
    return from_os_error(error, f"{message} Check that disk, or pass another --save_folder.")


@contextmanager
def _lock(folder: Path, held_before: bool) -> Iterator[bool]:
    """Yields whether the lock keeps out every node's trainers.

    A live trainer shows itself by its rows. A dead node's lock goes when the server says.
    """
    path = folder / links.LOCK
    began = time.monotonic()
    row = None
    while True:
        with locking(path, _SECONDS_BETWEEN_LOOKS) as lock:
            is_sure = lock is Lock.HELD and not disks.has_local_locks(folder)
            watched = time.monotonic() - began >= _SECONDS_TO_WAIT_FOR_LOCK / 2
            is_free = lock is not Lock.BUSY and (is_sure or watched or not _says_running(folder))
            if is_free or held_before:
                yield is_sure
                return
        if lock is not Lock.BUSY:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        activity.note()  # This wait has its own limit.
        before, row = row, history.last_row(folder) or {}
        if before is None:
            log.info("Waiting up to %g s for the lock %s.", _SECONDS_TO_WAIT_FOR_LOCK, path)
        elif before.get("step") != row.get("step"):
            raise UserError(
                f"Another trainer is running in {folder}. Stop it first (creating the file "
                f"{folder / 'STOP'} asks it to), or pass another --save_folder."
            )
        if time.monotonic() - began >= _SECONDS_TO_WAIT_FOR_LOCK:
            raise StorageError(
                f"The lock {path} is still held after {_SECONDS_TO_WAIT_FOR_LOCK:g} s, and no step "
                "was logged. If its node has died, the file server will release it: start again. "
                "If another trainer is running there, stop that first."
            )


def _says_running(folder: Path) -> bool:
    return (history.read_status(folder) or {}).get("state") == "running"


def _check_held(folder: Path, descriptor: int) -> None:
    try:
        if os.path.samestat(os.fstat(descriptor), os.stat(folder / links.LOCK)):
            return
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            raise
    disks.require_reachable(folder)  # Its disk may be away for a while.
    raise UserError(
        f"save_folder {folder} was deleted, moved or replaced while this job ran, or another "
        "trainer has started there. So the job stops and writes nothing there. If it was moved, "
        "resume with its new place as --save_folder."
    )


@dataclass
class RunFolder:
    """The save folder, on every disk that holds it. Its methods are collective."""

    config: TrainConfig
    world: World
    store: CheckpointStore
    recorder: Recorder
    pending: Callable[[], None] | None = None  # Takes the folder over, once a step is trained.

    @property
    def path(self) -> Path:
        return Path(self.config.save_folder)

    def on_each_disk(self, work: Callable[[Path], T]) -> list[T]:
        with self.world.raise_on_all_ranks():
            results = [work(self.path)] if self.recorder.keeps_folder else []
        return [result for theirs in self.world.gather(results) for result in theirs]

    def statuses(self) -> list[dict[str, Any]]:
        return self.on_each_disk(lambda path: history.read_status(path) or {})

    def open(self, run_id: str, **status_fields: str) -> None:
        with self.world.raise_on_all_ranks():
            self.store.check_folder()
        self.recorder.open(run_id, **status_fields)
        if self.recorder.log:
            self.recorder.log.check_folder = self.store.check_folder
            links.sign_lock(self.path)

    def take_over_if_pending(self) -> None:
        take_over, self.pending = self.pending, None
        if take_over:
            take_over()

    def write(self, name: str, content: str) -> None:
        self.on_each_disk(lambda path: self._write(path / name, content))

    def _write(self, path: Path, content: str) -> None:
        self.store.check_folder()
        write_atomically(path, content)

    def switch(self, run_id: str, branch: str, new: Sequence[Branch], step: int, name: str) -> bool:
        """Put the checkpoints on that branch, and then the logs, which end at `step`.

        What leaves goes to `abandoned/NAME/`. Return whether anything did.
        """
        self.on_each_disk(logs.pin_label)
        self.store.follow(run_id, branch, new)
        label = logs.Label(run_tag(run_id), branch)
        with self.world.raise_on_all_ranks():
            if self.recorder.log:
                logs.rewind(self.recorder.log, label, self.store.tree, step, name)
        return any(self.on_each_disk(lambda path: (path / history.ABANDONED / name).exists()))

    def fetch_rows(self, run_id: str, step: int, *, from_remote: bool) -> None:
        """Fill in each disk's log up to `step`, and say so if some rows are not to be had."""
        remote, tree = self.store.remote, self.store.tree
        url = remote.url if remote and from_remote else None
        with self.world.raise_on_all_ranks():
            if self.recorder.log:  # Its files may be replaced. The next write opens them anew.
                self.recorder.log.close()
        label = logs.Label(run_tag(run_id), self.store.branch)
        logs.fetch(self.world, self.path if self.recorder.log else None, url, label, tree, step)
        if lost := self.world.on_rank_zero(lambda: _lost_steps(self.path, step)):
            self.recorder.warn(
                "The rows of %s are missing: no disk of this job and no upload has them. "
                "Training is not affected, and a later start fetches them if it can.",
                history.in_words(lost),
            )


def _lost_steps(folder: Path, step: int) -> list[history.Span]:
    """A run that began in another folder has its earlier rows there."""
    began = min((event["step"] for event in history.read_events(folder)[:1]), default=0)
    return history.without([(began + 1, step)], history.logged_steps(folder))
