"""Finds the checkpoints in a run folder, on a disk or at a URL. Writes nothing; no torch."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from olmo_resume.checkpoint import blobs
from olmo_resume.checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    MAX_HEAD_BYTES,
    SHARD_NAME,
    Head,
    checksum,
    read_content,
    read_head,
)
from olmo_resume.errors import CheckpointError, StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.threads import in_threads

LATEST, CUTS, ABANDONED, DAMAGED = "latest", "cuts", "abandoned", "damaged"
SAVING, REMOVING, FETCHING = ".saving-", ".removing-", ".fetching-"
# The suffix is used while one save replaces another, and where classic OLMo has the plain name.
STEP_NAME = re.compile(r"step(0|[1-9][0-9]{0,17})(\.[0-9a-f]{8})?")
EVERY_RUN = "all"
_CUT_NAME = re.compile(r"([0-9]{1,19})_after_(-1|[0-9]{1,18})_of_([0-9a-f]{16}|all)_(\w[\w.+-]*)")


@dataclass(frozen=True)
class Entry:
    """A checkpoint's folder. It has no head if its manifest is damaged or of a later version."""

    step: int
    location: str
    head: Head | None
    unreadable: bool = False  # It has no head because the disk failed, which is not damage.

    @property
    def order(self) -> tuple[int, int]:
        return self.step, self.head.saved_ns if self.head else 0


class Cut(NamedTuple):
    """At this time a run went back to `step`: its later checkpoints until then are abandoned.

    A cut is all in the name of an empty file, so it appears whole, and the cuts known to
    several disks are merged by listing them.
    """

    time_ns: int
    step: int
    run: str  # A `run_tag`, or EVERY_RUN.
    name: str

    @property
    def file_name(self) -> str:
        return f"{self.time_ns}_after_{self.step}_of_{self.run}_{self.name}"


def run_tag(run_id: str | None) -> str:
    """Any run id, in a form that fits in a file's name."""
    return checksum((run_id or "").encode(errors="replace"))


def read_cuts(folder: str) -> set[Cut]:
    matches = map(_CUT_NAME.fullmatch, blobs.names_in(blobs.join(folder, CUTS)))
    return {Cut(int(match[1]), int(match[2]), match[3], match[4]) for match in matches if match}


def abandoning_cut(entry: Entry, cuts: Iterable[Cut]) -> Cut | None:
    if entry.head is None:
        return None
    saved_ns = entry.head.saved_ns
    runs = (run_tag(entry.head.run_id), EVERY_RUN)
    later = (cut for cut in cuts if cut.run in runs and cut.time_ns > saved_ns)
    return min((cut for cut in later if cut.step < entry.step), default=None)


def is_checkpoint(location: str) -> bool:
    """Whether the folder is one of ours, even if damaged. An upload counts once it is whole."""
    if is_url(location):
        return remote.exists(blobs.join(location, MANIFEST))
    manifest = os.path.join(location, MANIFEST)
    if STEP_NAME.fullmatch(os.path.basename(location)) and os.path.lexists(manifest):
        return True
    if any(map(SHARD_NAME.fullmatch, blobs.names_in(location))):
        return True
    # Other programs write files of this name too.
    plain = os.path.isfile(manifest) and not os.path.islink(manifest)
    return plain and f'"{FORMAT}"'.encode() in read_content(location, MAX_HEAD_BYTES)


def scan(folder: str, *, uploaded: bool = False) -> list[Entry]:
    """Our checkpoints in the folder, oldest first, with any that a cut has abandoned."""

    def look(match: re.Match[str]) -> Entry | None:
        location = blobs.join(folder, match[0])
        ours = (
            remote.exists(blobs.join(location, MANIFEST)) if uploaded else is_checkpoint(location)
        )
        try:
            return Entry(int(match[1]), location, read_head(location)) if ours else None
        except StorageError:
            if uploaded or is_url(folder):
                raise
            # A bad sector under an old checkpoint matters only to whoever needs that one.
            return Entry(int(match[1]), location, None, unreadable=True)

    matches = [match for match in map(STEP_NAME.fullmatch, blobs.names_in(folder)) if match]
    entries = in_threads(look, matches, 10 if is_url(folder) else 1)
    return sorted(filter(None, entries), key=lambda entry: entry.order)


def unpublished(folder: str, head: Head) -> str:
    """Where a save's files lie until it is committed."""
    return os.path.join(folder, SAVING + suffixed_name(head.step, head.save_id))


def suffixed_name(step: int, save_id: str) -> str:
    return f"step{step}.{save_id[:8]}"


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    cuts: set[Cut] = field(default_factory=set)
    named: bool = False  # The user chose one checkpoint, so no other may stand in for it.

    @property
    def current(self) -> list[Entry]:
        """The checkpoints on the run's current history, oldest first."""
        return [entry for entry in self.entries if not abandoning_cut(entry, self.cuts)]


def list_run(folder: str, *, uploaded: bool = False) -> Listing:
    listing = Listing(scan(folder, uploaded=uploaded), read_cuts(folder))
    latest = blobs.join(folder, LATEST)
    if not listing.entries and not is_url(folder) and not os.path.islink(latest):
        listing.entries = _alone(latest).entries if is_checkpoint(latest) else []
    return listing


def _alone(location: str) -> Listing:
    head = read_head(location)
    return Listing([Entry(head.step if head else 0, location, head)], named=True)


def _follow_latest(link: str, folder: str, trust_link: bool) -> Listing:
    """The link is a convenience: if it is lost or stale, it means the newest checkpoint."""
    listing = list_run(folder, uploaded=is_url(folder))
    if os.path.islink(link) and os.path.isdir(link) and trust_link:
        target = os.path.normpath(os.path.join(folder, os.readlink(link)))
        found = _alone(target) if is_checkpoint(target) else Listing()
        if not any(abandoning_cut(entry, listing.cuts) for entry in found.entries):
            return found
    elif os.path.isdir(link) and not is_checkpoint(link):
        return Listing()  # Classic OLMo's.
    listing.named = True
    return listing


def find(location: str, *, trust_link: bool = True) -> Listing:
    """What a checkpoint, a `latest` link or a run folder offers; empty if it is none of ours."""
    location = blobs.plain(location)
    if location.lower().startswith(("http://", "https://")):  # These cannot be listed.
        places = (location, blobs.join(location, LATEST))
        return next((_alone(place) for place in places if is_checkpoint(place)), Listing())
    folder, name = os.path.split(location)
    if name == LATEST:
        return _follow_latest(location, folder or ".", trust_link)
    if is_checkpoint(location):
        return _alone(location)
    return list_run(location, uploaded=is_url(location))


def find_run(location: str) -> Listing:
    """What the run folder offers that this is, or that holds this checkpoint of any format."""
    location = blobs.plain(location)
    if (listing := find(location)).entries and not listing.named:
        return listing
    return find(os.path.dirname(location if is_url(location) else os.path.realpath(location)))


def nothing_at(location: str) -> CheckpointError:
    exists = is_url(location) or os.path.exists(location)
    return CheckpointError(
        f"{redact(str(location))} {'holds no checkpoint' if exists else 'does not exist'}. "
        f"Name a stepN folder that has a {MANIFEST}, a `{LATEST}` link, or a run folder."
    )


def is_native(location: str | os.PathLike[str]) -> bool:
    """Whether this is our checkpoint, even a damaged one, or a run folder that holds any."""
    return bool(find(str(location)).current)


def local_steps(folder: str | os.PathLike[str]) -> dict[int, Path]:
    """The checkpoints of the run's current history, by rising step."""
    return {entry.step: Path(entry.location) for entry in list_run(blobs.plain(folder)).current}
