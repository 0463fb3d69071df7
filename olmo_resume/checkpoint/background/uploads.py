"""Copies committed checkpoints to remote_save_folder, behind training and through any outage.

One rank of each node runs a thread. Rank 0's decides what goes next and writes the manifest;
all of them upload shards. Rank 0's also sends unsharded saves, branch records and the logs.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint import folder as folders
from olmo_resume.checkpoint.background.archive import COPYING, Archive, DeclinedError
from olmo_resume.checkpoint.background.channel import Channel
from olmo_resume.checkpoint.branches import Branch, run_tag
from olmo_resume.checkpoint.manifest import (
    MANIFEST,
    Head,
    decode,
    read_content,
    read_manifest,
    shard_name,
)
from olmo_resume.checkpoint.shardfile import ShardFile
from olmo_resume.errors import DamagedCheckpointError, OlmoResumeError, StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0
_UPLOAD_THREADS = 8


def _set_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (top := mask.bit_length() - 1)
        mask ^= 1 << top


def _not_uploaded(head: Head, error: OlmoResumeError) -> str:
    if isinstance(error, DeclinedError):
        return f"Step {head.step} is not uploaded. {error}"
    return (
        f"Step {head.step} is damaged, and is not uploaded. {error} Remove it from save_folder: "
        "the next start goes on from the newest good checkpoint."
    )


@dataclass
class Remote:
    """remote_save_folder, and what else goes there."""

    url: str
    used: bool = False  # By this run, so that a missing path is an outage and not a new folder.
    send_logs: Callable[[int], None] = lambda _step: None  # Called before a save becomes visible.


class Uploader:
    def __init__(
        self,
        target: Remote,
        folder: Path,
        nodes: Channel,
        cancelled: threading.Event,
        notify: Callable[..., None],
        check_folder: Callable[[], None],
    ) -> None:
        self._target = target
        self._folder = folder
        self._nodes = nodes
        self._cancelled = cancelled
        self._notify = notify
        self._check_folder = check_folder
        self._changed = threading.Condition()
        self._waiting: list[Head] = []
        self._protect_from: dict[Head, int | None] = {}  # Of each that waits, for retention.
        self._active: Head | None = None
        self._branches: set[Branch] = set()
        self._branches_sent = True
        self._archive: Archive | None = None
        self._sent: set[tuple[str, str, int]] = set()  # So that a retry sends only what is left.
        self._given_up: dict[Head, OlmoResumeError] = {}
        self._newest_step = 0
        self.last_error: str | None = None
        self.thread = threading.Thread(
            target=self._lead if nodes.is_root else self._serve, name="uploads", daemon=True
        )
        self.thread.start()

    def follow(
        self, branches: Collection[Branch], heads: Collection[Head], protect_from: int | None
    ) -> None:
        """Send these records, and from now on only the saves of the branch that has these."""
        with self._changed:
            self._branches_sent &= self._branches.issuperset(branches)
            self._branches.update(branches)
            self._waiting = []
            self._given_up = {}
            self._newest_step = 0
            self.add(heads, protect_from)

    def add(self, heads: Collection[Head], protect_from: int | None = None) -> None:
        """Queue saves. Those that they replace leave the queue."""
        with self._changed:
            queued = sorted([*self._waiting, *heads], key=lambda head: head.saved_ns)
            by_step = {(head.step, not head.unsharded): head for head in queued}
            for head in heads:  # A new save of that step makes up for one that failed.
                self._given_up = {
                    old: error
                    for old, error in self._given_up.items()
                    if (old.step, old.unsharded) != (head.step, head.unsharded)
                }
            newest = max((head.step for head in queued if not head.unsharded), default=0)
            self._waiting = [
                h for _, h in sorted(by_step.items()) if h.step == newest or not h.ephemeral
            ]
            self._newest_step = max([self._newest_step, *(head.step for head in heads)])
            self._protect_from = {h: self._protect_from.get(h, protect_from) for h in self._waiting}
            self._changed.notify_all()

    def unsent(self) -> list[Head]:
        """The saves that must stay on the local disk."""
        with self._changed:
            return list({*self._waiting, *([self._active] if self._active else [])})

    def failures(self, made_here: Collection[str]) -> list[str]:
        """Why saves will never arrive. `made_here` are the ids of this job's own.

        An earlier job's checkpoint that is damaged, and that a later one has overtaken, does not
        count: nothing could mend it, and every later job would fail for it.
        """
        with self._changed:
            return [
                _not_uploaded(head, error)
                for head, error in self._given_up.items()
                if head.step == self._newest_step
                or (
                    not head.ephemeral
                    and (isinstance(error, DeclinedError) or head.save_id in made_here)
                )
            ]

    def _give_up(self, head: Head, error: OlmoResumeError) -> None:
        with self._changed:
            if head not in self._waiting:  # It was set aside on purpose.
                return
            self._given_up[head] = error
        log.warning("%s", _not_uploaded(head, error))
        if isinstance(error, DamagedCheckpointError):
            self._notify("damage", head.step, detail=str(error), action="not uploaded")

    def _unwanted(self, archive: Archive, heads: list[Head]) -> set[Head]:
        """The saves that are there already, or that cannot go there."""
        lacking = archive.lacking(heads)
        declined = archive.declined(lacking)
        for head, error in declined.items():
            self._give_up(head, error)
        return set(heads).difference(lacking).union(declined)

    def wait(self, timeout_seconds: float, *, branches_only: bool = False) -> bool:
        def done() -> bool:
            return self._branches_sent and (branches_only or not (self._waiting or self._active))

        with self._changed:
            return self._changed.wait_for(done, timeout_seconds)

    def wake(self) -> None:
        """Try again now, or notice that the work is cancelled."""
        with self._changed:
            self._changed.notify_all()

    def _lead(self) -> None:
        pause_seconds = FIRST_PAUSE_SECONDS
        for leftover in self._folder.glob(f"{COPYING}*"):
            folders.delete(leftover)
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._waiting or not self._branches_sent or self._cancelled.is_set()
                )
            if self._cancelled.is_set():
                return
            try:
                self._advance()
                self.last_error, pause_seconds = None, FIRST_PAUSE_SECONDS
            except Exception as error:  # Whatever it is, training goes on, and `close` reports it.
                if self._cancelled.is_set():
                    return
                message, self._archive = redact(str(error)), None
                if self.last_error is None:
                    log.warning("Uploads are delayed, and will be tried again. %s", message)
                self.last_error = message
                with self._changed:
                    self._changed.wait(pause_seconds)
                pause_seconds = min(2 * pause_seconds, LONGEST_PAUSE_SECONDS)

    def _advance(self) -> None:
        """Send the branches, and then the newest save: that is the one that a resume wants."""
        self._check_folder()
        layout.require_mounted(self._target.url, used=self._target.used)
        archive = self._archive = self._archive or Archive(self._target.url)
        self._target.used = True
        with self._changed:
            branches = set(self._branches)
            heads = list(self._waiting)
        if archive.add_branches(branches, heads):
            self._target.send_logs(0)  # A rollback's decision goes with its branch.
        unwanted = self._unwanted(archive, heads)
        with self._changed:
            self._branches_sent = branches == self._branches
            self._waiting = [head for head in self._waiting if head not in unwanted]
            ready = self._waiting and self._branches_sent
            head = self._active = self._waiting[-1] if ready else None
            self._changed.notify_all()
            if head is None:
                return
            protect_from = self._protect_from[head]
        try:
            started = time.monotonic()
            archive.require_owner({run_tag(head.run_id)})
            self._target.send_logs(head.step)
            try:
                send = self._upload_unsharded if head.unsharded else self._upload
                location = redact(send(archive, head))
            except (DamagedCheckpointError, DeclinedError) as error:
                self._give_up(head, error)
            else:
                seconds = time.monotonic() - started
                self._notify("upload", head.step, location=location, seconds=seconds)
            with self._changed:
                self._waiting = [other for other in self._waiting if other != head]
            try:
                archive.prune(head, {other.step for other in self._waiting}, protect_from)
            except (OlmoResumeError, OSError) as error:
                log.warning("An outdated upload could not be removed. %s", redact(str(error)))
                self._archive = None
        finally:
            with self._changed:
                self._active = None
                self._changed.notify_all()

    def _upload_unsharded(self, archive: Archive, head: Head) -> str:
        if (folder := self._find(head)) is None:
            raise DamagedCheckpointError(f"It is no longer in {self._folder}.")
        return archive.add_unsharded(head, Path(folder))

    def _find(self, head: Head) -> str | None:
        entries = layout.list_run(str(self._folder)).entries
        folder = next((entry.location for entry in entries if entry.head == head), None)
        if not folder and any(entry.unreadable and entry.step == head.step for entry in entries):
            raise StorageError(f"The manifest of step {head.step} cannot be read.")
        return folder

    def _upload(self, archive: Archive, head: Head) -> str:
        held = self._ask({"head": asdict(head)})
        nodes_with: dict[str, list[int]] = {}
        for node, mask in enumerate(held):
            nodes_with.setdefault(mask, []).append(node)
        holders: list[list[int]] = [[] for _ in range(head.ranks)]
        for mask, nodes in nodes_with.items():
            for shard in _set_bits(int(mask, 16)):
                holders[shard] += nodes
        if not all(holders):
            raise DamagedCheckpointError("Some of its files are on no node of this job.")
        manifest = self._ask({"head": asdict(head), "manifest_of": holders[0][0]})[holders[0][0]]
        decode(content := (manifest or "").encode(), f"The manifest of step {head.step}")
        location = archive.make_room(head, self._folder)
        left = set(range(head.ranks))
        while left:
            shares: list[list[int]] = [[] for _ in held]
            for shard in left:
                shares[holders[shard][shard % len(holders[shard])]].append(shard)
            answers = self._ask({"head": asdict(head), "to": location, "shares": shares})
            left = set()
            for node, problems in enumerate(answers):
                for shard, problem in problems:
                    holders[shard].remove(node)
                    left.add(shard)
                    if not holders[shard]:
                        raise DamagedCheckpointError(problem)
        draft = self._folder / f"{COPYING}{MANIFEST}"
        try:
            draft.write_bytes(content)
            archive.publish(head, draft, location)
        finally:
            draft.unlink(missing_ok=True)
        return location

    def _ask(self, order: dict[str, Any]) -> list[Any]:
        answers = self._nodes.gather(self._answer(self._nodes.broadcast(order)))
        for answer in answers:
            if "error" in answer:
                raise StorageError(answer["error"])
        return [answer["result"] for answer in answers]

    def _serve(self) -> None:
        try:
            while True:
                self._nodes.gather(self._answer(self._nodes.broadcast(patient=True)))
        except StorageError:
            return  # The job is over.

    def _answer(self, order: dict[str, Any]) -> dict[str, Any]:
        try:
            head = Head(**order["head"])
            folder = self._find(head)
            if "manifest_of" in order:
                asked = order["manifest_of"] == self._nodes.position
                return {"result": read_content(folder).decode() if folder and asked else None}
            if "to" not in order:
                return {"result": self._holdings(folder, head)}
            share = order["shares"][self._nodes.position]
            return {"result": self._send(folder, head, share, order["to"]) if share else []}
        except Exception as error:
            return {"error": redact(str(error))}

    def _holdings(self, folder: str | None, head: Head) -> str:
        """A bit for each shard that this node can send, in hex: lists would swamp the store."""
        try:
            names = set(blobs.names_in(folder)) if folder and read_manifest(folder) else set()
        except DamagedCheckpointError:
            names = set()
        return hex(sum(1 << rank for rank in range(head.ranks) if shard_name(rank) in names))

    def _send(self, folder: str | None, head: Head, shards: list[int], to: str) -> list[Any]:
        """Upload the shards, and return the (shard, problem) of each that is damaged."""
        if folder is None:
            raise StorageError(f"Step {head.step} was moved while it was being uploaded.")
        layout.require_mounted(self._target.url, used=True)  # Rank 0 has made the folder.
        manifest = read_manifest(folder)
        self._sent = {sent for sent in self._sent if sent[0] == head.save_id}

        def send(shard: int) -> tuple[int, str] | None:
            target = blobs.join(to, shard_name(shard))
            # It is gone again if its folder was moved aside after a manifest arrived damaged.
            there = (head.save_id, to, shard) in self._sent and remote.exists(target)
            if not there and not self._cancelled.is_set():
                file = ShardFile(blobs.join(folder, shard_name(shard)), manifest, shard)
                try:
                    file.check()
                except DamagedCheckpointError as error:
                    return shard, str(error)
                remote.upload(file.location, target)
                self._sent.add((head.save_id, to, shard))
            if self._cancelled.is_set():
                raise StorageError("The job ended.")
            return None

        return [problem for problem in in_threads(send, shards, _UPLOAD_THREADS) if problem]
