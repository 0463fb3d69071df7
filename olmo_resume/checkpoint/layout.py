"""Finds the checkpoints in a run folder, on a disk or at a URL. Writes nothing; no torch."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from olmo_resume.checkpoint import blobs, upgrade
from olmo_resume.checkpoint.branches import Branch, parse_branch
from olmo_resume.checkpoint.catalog import UNSHARDED, Entry, Listing
from olmo_resume.checkpoint.manifest import (
    FORMAT,
    MALFORMED,
    MANIFEST,
    MAX_HEAD_BYTES,
    SHARD_NAME,
    Head,
    head_from,
    read_content,
    read_head,
)
from olmo_resume.config.printed import shell_path
from olmo_resume.errors import CheckpointError, DamagedCheckpointError, StorageError
from olmo_resume.storage import disks, remote
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.retry import RefusedError
from olmo_resume.storage.threads import in_threads

LATEST, BRANCHES, ABANDONED, DAMAGED = "latest", "cuts", "abandoned", "damaged"
LOGS = "logs"  # In the remote folder, where it is the first thing that is made.
SAVING, REMOVING, FETCHING = ".saving-", ".removing-", ".fetching-"
# The suffix is used while one save replaces another, and where classic OLMo has the plain name.
STEP_NAME = re.compile(r"step(0|[1-9][0-9]{0,17})(\.[0-9a-f]{8})?")
_UNSHARDED_NAME = re.compile(rf"step([0-9]{{1,18}}){UNSHARDED}")
SIDECAR = "olmo_resume.json"  # In our unsharded saves. Classic OLMo's own have none.
UNSHARDED_LAST = "config.yaml"  # OLMo takes an upload for whole once it has this file.
_SIGNS_OF_OTHERS = (UNSHARDED_LAST, "config.json", "model.pt", "model.safetensors", ".metadata")


def read_branches(folder: str) -> set[Branch]:
    return set(filter(None, map(parse_branch, blobs.names_in(blobs.join(folder, BRANCHES)))))


def require_mounted(remote_folder: str, *, used: bool) -> None:
    """A path with nothing of a run's, such as a bare mount point, is new only if its parent is
    there and the run has never used it."""
    if is_url(remote_folder):
        return
    disks.require_reachable(remote_folder)
    if any(n in (LOGS, BRANCHES) or n.startswith("step") for n in blobs.names_in(remote_folder)):
        return
    if used or not os.path.isdir(os.path.dirname(os.path.abspath(remote_folder))):
        state = "empty" if os.path.isdir(remote_folder) else "missing"
        sign = "this run has used it" if used else "so is its parent"
        raise StorageError(
            f"remote_save_folder {remote_folder} is {state}, and {sign}. Mount its disk, or run "
            f"`mkdir -p {shell_path(os.path.join(remote_folder, LOGS))}` if it is meant to be "
            "empty."
        )


def read_unsharded_head(location: str) -> Head | None:
    """The head of an unsharded save of ours, from the start of its sidecar."""
    sidecar = blobs.join(location, SIDECAR)
    try:
        if not remote.exists(sidecar, listable=True):
            return None
        text = blobs.read(sidecar, 0, min(blobs.size(sidecar), MAX_HEAD_BYTES)).decode("ascii")
        if found := re.search(r'"head": (\{[^}]*\})', text):
            return head_from(json.loads(found[1]))
        return upgrade.unsharded_head(sidecar, text)
    except (DamagedCheckpointError, IndexError, *MALFORMED):
        return None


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
    """Our checkpoints in the folder, of either format and any branch, oldest first."""

    def look(name: str) -> Entry | None:
        location = blobs.join(folder, name)
        if not (match := STEP_NAME.fullmatch(name) or _UNSHARDED_NAME.fullmatch(name)):
            return None
        if name.endswith(UNSHARDED):
            needed = (SIDECAR, UNSHARDED_LAST) if uploaded else (SIDECAR,)
            ours = all(remote.exists(blobs.join(location, f), listable=True) for f in needed)
        elif uploaded:
            ours = remote.exists(blobs.join(location, MANIFEST), listable=True)
        else:
            ours = is_checkpoint(location)
        read = read_unsharded_head if name.endswith(UNSHARDED) else read_head
        try:
            entry = Entry(int(match[1]), location, read(location)) if ours else None
        except StorageError:
            if uploaded or is_url(folder):
                raise
            # A bad sector under an old checkpoint matters only to whoever needs that one.
            return Entry(int(match[1]), location, None, unreadable=True)
        if uploaded and entry and entry.unsharded:
            return entry if entry.head and upgrade.is_placed(entry.head) else None
        return entry

    entries = in_threads(look, blobs.names_in(folder), 10 if is_url(folder) else 1)
    return sorted(filter(None, entries), key=lambda entry: entry.order)


def _scan_abandoned(folder: str, branches: Iterable[Branch], uploaded: bool) -> Iterable[Entry]:
    times = {branch.name: branch.time_ns for branch in branches}
    for name in times.keys() & blobs.names_in(blobs.join(folder, ABANDONED)) if times else ():
        for entry in scan(blobs.join(folder, ABANDONED, name), uploaded=uploaded):
            if head := entry.head:
                yield replace(entry, head=upgrade.head_set_aside(head, times[name]), aside=True)


def emptied_steps(folder: Path) -> list[str]:
    """The names of the checkpoints that have lost every file, as to a purge of old ones."""
    names = filter(STEP_NAME.fullmatch, sorted(blobs.names_in(str(folder))))
    return [name for name in names if not blobs.names_in(str(folder / name))]


def unpublished(folder: str, head: Head) -> str:
    """Where a save's files lie until it is committed."""
    return os.path.join(folder, SAVING + suffixed_name(head.step, head.save_id))


def suffixed_name(step: int, save_id: str) -> str:
    return f"step{step}.{save_id[:8]}"


def list_run(folder: str, *, uploaded: bool = False) -> Listing:
    listing = Listing(scan(folder, uploaded=uploaded), read_branches(folder))
    latest = blobs.join(folder, LATEST)
    if not listing.entries and not is_url(folder) and not os.path.islink(latest):
        listing.entries = _alone(latest).entries if is_checkpoint(latest) else []
    listing.entries += _scan_abandoned(folder, listing.branches, uploaded)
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
        if all(listing.tree().is_current(entry.head) for entry in found.entries):
            return found
    elif os.path.isdir(link) and not is_checkpoint(link):
        return Listing()  # Classic OLMo's.
    return Listing([e for e in listing.entries if not e.unsharded], listing.branches, named=True)


def find(location: str, *, trust_link: bool = True) -> Listing:
    """What a checkpoint, a `latest` link or a run folder offers; empty if it is none of ours."""
    location = blobs.plain(location)
    if location.lower().startswith(("http://", "https://")):  # These cannot be listed.
        places = (location, blobs.join(location, LATEST))
        return next((_alone(place) for place in places if is_checkpoint(place)), Listing())
    if not is_url(location):
        disks.require_reachable(location)
    folder, name = os.path.split(location)
    if name == LATEST:
        return _follow_latest(location, folder or ".", trust_link)
    if is_checkpoint(location):
        return _alone(location)
    try:
        return list_run(location, uploaded=is_url(location))
    except RefusedError:  # A public bucket, which may hold another trainer's checkpoint here.
        if any(remote.exists(blobs.join(location, name)) for name in _SIGNS_OF_OTHERS):
            return Listing()
        raise


def find_run(location: str) -> Listing:
    """What the run folder offers that this is, or that holds this checkpoint of any format."""
    location = blobs.plain(location)
    if (listing := find(location)).entries and not listing.named:
        return listing
    try:
        return find(os.path.dirname(location if is_url(location) else os.path.realpath(location)))
    except RefusedError:  # The checkpoint is public, and the folder around it is not.
        return listing


def nothing_at(location: str) -> CheckpointError:
    exists = is_url(location) or os.path.exists(location)
    return CheckpointError(
        f"{redact(str(location))} {'holds no checkpoint' if exists else 'does not exist'}. "
        f"Name a stepN folder that has a {MANIFEST}, a `{LATEST}` link, or a run folder."
    )


def local_steps(folder: str | os.PathLike[str]) -> dict[int, Path]:
    """The sharded checkpoints of the run's current branch, by rising step."""
    return {entry.step: Path(entry.location) for entry in list_run(blobs.plain(folder)).current}
