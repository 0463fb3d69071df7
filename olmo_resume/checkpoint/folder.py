"""Every change to a run folder's checkpoints. A kill at any point leaves a folder that resumes.

A checkpoint appears, and goes, by one rename: a `stepN` with a file missing is always damage.
"""

import logging
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.branches import Branch
from olmo_resume.checkpoint.catalog import UNSHARDED, Entry
from olmo_resume.checkpoint.manifest import MANIFEST, Head, read_head
from olmo_resume.storage.files import sync_folder, write_atomically

log = logging.getLogger(__name__)


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _token() -> str:
    return uuid.uuid4().hex[:8]


def make_folder(folder: Path) -> None:
    """Create the folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # What stays is tried again at the next save.
    else:
        path.unlink(missing_ok=True)


def discard(checkpoint: Path) -> None:
    doomed = checkpoint.rename(checkpoint.with_name(layout.REMOVING + _token()))
    sync_folder(doomed.parent)
    delete(doomed)


def move(checkpoint: Path, into: Path) -> Path:
    """Move a checkpoint into another folder, on top of nothing."""
    make_folder(into)
    target = into / checkpoint.name
    if os.path.lexists(target):
        target = into / f"{checkpoint.stem}.{_token()}"
    checkpoint.rename(target)
    sync_folder(into)
    sync_folder(checkpoint.parent)
    return target


def clear_leftovers(folder: Path, *, keep: Path) -> None:
    """Remove what killed saves, removals and resumes left behind."""
    for name in os.listdir(folder):
        if name.startswith((layout.SAVING, layout.REMOVING, layout.FETCHING)) and name != keep.name:
            if name.startswith(layout.SAVING):
                log.info("Removing %s, a save that was never finished.", folder / name)
            delete(folder / name)


def publish(folder: Path, head: Head, manifest: bytes) -> Path:
    """Commit a save whose shards are durable. An earlier save of that step stays until pruned."""
    draft, target = Path(layout.unpublished(str(folder), head)), folder / f"step{head.step}"
    write_atomically(draft / MANIFEST, manifest)
    if layout.is_checkpoint(str(target)):
        target.rename(folder / layout.suffixed_name(head.step, _token()))
    elif os.path.lexists(target):
        target = folder / layout.suffixed_name(head.step, head.save_id)
    draft.rename(target)
    sync_folder(folder)
    return target


def point_latest(folder: Path) -> None:
    """Aim the links at the newest checkpoints. Nothing relies on them: some disks have none."""
    link = folder / layout.LATEST
    try:
        if link.is_dir() and not link.is_symlink() and (head := read_head(str(link))):
            # The run was copied with links followed.
            if any(entry.head == head for entry in layout.scan(str(folder))):
                discard(link)
            else:
                link.rename(folder / layout.suffixed_name(head.step, head.save_id))
        listing = layout.list_run(str(folder))
        for name in (layout.LATEST, layout.LATEST + UNSHARDED):
            link = folder / name
            current = listing.on_history(unsharded=name != layout.LATEST)
            if current and (link.is_symlink() or not link.exists()):
                draft = folder / (layout.REMOVING + _token())
                draft.symlink_to(Path(current[-1].location).relative_to(folder))
                draft.replace(link)
            elif link.is_symlink() and not link.exists():
                link.unlink()
    except OSError as error:
        _warn_once(f"Could not update {link}: {error.strerror}. Resuming does not need it.")


def arrange(
    folder: Path, branches: Collection[Branch], run_id: str | None, branch: str, new: Branch | None
) -> None:
    """Record the branches. Only then move what is not on `branch` to `abandoned/`, and what is
    on it back from there. `new` is the branch's record, if it begins now."""
    if not branches:
        return
    if unknown := set(branches) - layout.read_branches(str(folder)):
        make_folder(folder / layout.BRANCHES)
        for each in sorted(unknown, key=lambda each: each.time_ns):
            (folder / layout.BRANCHES / each.file_name).touch()
        sync_folder(folder / layout.BRANCHES)
    listing = layout.list_run(str(folder))
    tree = listing.tree()
    for entry in sorted(listing.entries, key=lambda entry: (entry.aside, -entry.step)):
        path = Path(entry.location)
        if head := entry.head:
            left_by = tree.left_by(head, branch if head.run_id == run_id else tree.tip(head.run_id))
        else:  # Only its step can be judged.
            left_by = new if new and entry.step > new.step else None
        if left_by and not entry.aside:
            move(path, folder / layout.ABANDONED / left_by.name)
        elif entry.aside and not left_by and not os.path.lexists(folder / path.name):
            move(path, folder)
    point_latest(folder)


def expendable(
    entries: Sequence[Entry], newest: Head, keep: int, protect_from: int | None
) -> Iterable[Entry]:
    """What retention lets go once `newest` is durable. `entries` come oldest first."""
    ours = [
        (entry, entry.head)
        for entry in entries
        if entry.head and not entry.aside and entry.step <= newest.step
        if (entry.head.run_id, entry.unsharded) == (newest.run_id, newest.unsharded)
    ]
    by_step = {entry.step: head for entry, head in ours} | {newest.step: newest}
    lasting = sorted(step for step, head in by_step.items() if not (head.ephemeral or head.kept))
    kept = {newest.step, *(lasting[-keep:] if keep > 0 else lasting)}
    kept.update(step for step, head in by_step.items() if head.kept)
    if newest.audited is not None and not newest.unsharded:  # For a repair to return to.
        kept.add(max((step for step in by_step if step <= newest.audited), default=newest.step))
    if protect_from is not None:
        floor = max((step for step in by_step if step <= protect_from), default=0)
        kept.update(step for step in by_step if step >= floor)
    return [
        entry
        for entry, head in ours
        if entry.step not in kept or head.save_id != by_step[entry.step].save_id
    ]


def prune(
    folder: Path, newest: Head, keep: int, protect_from: int | None, pinned: Collection[str]
) -> None:
    """Apply retention, sparing the saves whose ids are pinned. A failure here loses nothing."""
    try:
        for entry in expendable(layout.scan(str(folder)), newest, keep, protect_from):
            if entry.head and entry.head.save_id not in pinned:
                discard(Path(entry.location))
    except OSError as error:
        log.warning("Could not remove an old checkpoint from %s: %s", folder, error)
