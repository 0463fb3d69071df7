"""Rank 0's view of remote_save_folder, and the changes that it makes there.

A remote checkpoint exists while its manifest does: that is uploaded last and deleted first.
"""

import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from operator import attrgetter
from pathlib import Path

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.branches import EVERY_RUN, Branch, Tree, run_tag
from olmo_resume.checkpoint.catalog import UNSHARDED, Entry
from olmo_resume.checkpoint.folder import expendable, make_folder
from olmo_resume.checkpoint.manifest import MANIFEST, SHARD_NAME, Head, read_manifest, shard_name
from olmo_resume.errors import DamagedCheckpointError, StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

COPYING = ".copy-"  # Starts the name of a local file that is on its way to the remote.


def _files(location: str) -> list[str]:
    """A checkpoint's files, ending with the one that says that it is whole."""
    names = [name for name in blobs.names_in(location) if not name.startswith(".")]
    if location.endswith(UNSHARDED):
        return sorted(names, key=lambda name: name == layout.UNSHARDED_LAST)
    return [*filter(SHARD_NAME.fullmatch, names), MANIFEST]


def _delete(location: str) -> None:
    for name in reversed(_files(location)):
        remote.delete(blobs.join(location, name))


def _is_whole(location: str) -> bool:
    """Shards are confirmed before their manifest is sent, but a kill may come before that is
    confirmed in turn."""
    try:
        sizes = [file.size for file in read_manifest(location).files]
        shards = [blobs.join(location, shard_name(rank)) for rank in range(len(sizes))]
        return in_threads(blobs.size, shards) == sizes
    except DamagedCheckpointError:
        return False


class DeclinedError(StorageError):
    """This save cannot go there, however often that is tried. Others may."""


class Archive:
    def __init__(self, url: str) -> None:
        self.url = url
        if not is_url(url):
            make_folder(Path(url, layout.LOGS))
        self._listing = layout.list_run(url, uploaded=True)
        self._swept = False
        self._confirmed: set[Head] = set()

    def lacking(self, heads: Sequence[Head]) -> list[Head]:
        """Those of the saves whose state is not there already."""
        entries, tree = self._listing.entries, Tree(self._listing.branches)
        kind = attrgetter("run_id", "step", "unsharded")
        places: dict[tuple, list[int]] = defaultdict(list)
        for place, entry in enumerate(entries):
            if entry.head:
                places[kind(entry.head)].append(place)

        def stands_in(place: int, head: Head) -> bool:
            twin = entries[place].head
            if twin is None or not tree.lies_on(twin, tree.branch_of(head)):
                return False
            is_as_good = (not twin.ephemeral, twin.saved_ns) >= (not head.ephemeral, head.saved_ns)
            return is_as_good and self._confirm(place, twin)

        return [h for h in heads if not any(stands_in(place, h) for place in places[kind(h)])]

    def declined(self, heads: Sequence[Head]) -> dict[Head, DeclinedError]:
        """Those of the saves that the run's history there has left behind."""
        ours = Tree(self._listing.branches, heads)
        there = self._listing.tree()
        error = DeclinedError(
            f"In {redact(self.url)}, another job has taken the run onto another branch. The "
            "next start follows that one, unless --load_path names a checkpoint of this one."
        )
        return {
            head: error for head in heads if not (ours.is_wanted(head) or there.is_current(head))
        }

    def _confirm(self, place: int, head: Head) -> bool:
        """Whether that save is whole here. If it is not, it counts as damaged from now on."""
        entry = self._listing.entries[place]
        if head in self._confirmed or head.unsharded or _is_whole(entry.location):
            self._confirmed.add(head)
            return True
        self._listing.entries[place] = Entry(entry.step, entry.location, None, aside=entry.aside)
        return False

    def require_owner(self, runs: Collection[str]) -> None:
        owners = {run_tag(entry.head.run_id) for entry in self._listing.current if entry.head}
        if EVERY_RUN not in runs and not owners.issubset(runs):
            raise StorageError(
                f"{redact(self.url)} holds another run's checkpoints. "
                "Give this run a remote_save_folder of its own."
            )

    def add_branches(self, branches: Collection[Branch], heads: Collection[Head]) -> bool:
        """Say whether any was new. The folder must be these saves' run's, or the branches'."""
        if not (new := set(branches) - self._listing.branches):
            return False
        self.require_owner({each.run for each in new} | {run_tag(head.run_id) for head in heads})
        with tempfile.NamedTemporaryFile() as empty:
            for branch in sorted(new, key=lambda branch: branch.time_ns):
                remote.upload(empty.name, blobs.join(self.url, layout.BRANCHES, branch.file_name))
                self._listing.branches.add(branch)
        return True

    def make_room(self, head: Head, scratch: Path) -> str:
        """Say where a save goes. Whatever checkpoint is there is first moved, never overwritten."""
        location = blobs.join(self.url, f"step{head.step}{UNSHARDED * head.unsharded}")
        for old in [entry for entry in self._listing.entries if entry.location == location]:
            try:
                self._move(old, head, scratch)
            except DamagedCheckpointError as error:  # Which is no fault of the save to be sent.
                raise StorageError(str(error)) from None
        names = (name for name in blobs.names_in(location) if not name.startswith("."))
        if not head.unsharded and not all(map(SHARD_NAME.fullmatch, names)):  # Classic OLMo's.
            return blobs.join(self.url, layout.suffixed_name(head.step, head.save_id))
        return location

    def _move(self, old: Entry, successor: Head, scratch: Path) -> None:
        tree = self._listing.tree()
        if not old.head:
            parent: tuple[str, ...] = (layout.DAMAGED,)
            log.warning("%s is damaged, and moves to %s/.", redact(old.location), layout.DAMAGED)
        else:
            ours = old.head.run_id == successor.run_id
            branch = tree.branch_of(successor) if ours else tree.tip(old.head.run_id)
            left_by = tree.left_by(old.head, branch)
            parent = (layout.ABANDONED, left_by.name) if left_by else ()
        self._listing.entries.remove(old)
        if parent or not old.unsharded:  # On the same branch, it stands until the new one is whole.
            name = layout.suffixed_name(old.step, (old.head or successor).save_id)
            name = os.path.basename(old.location) if old.unsharded else name
            target = blobs.join(self.url, *parent, name)
            for file in _files(old.location):
                with tempfile.NamedTemporaryFile(dir=scratch, prefix=COPYING) as copy:
                    blobs.download(blobs.join(old.location, file), Path(copy.name))
                    remote.upload(copy.name, blobs.join(target, file))
            if old.head:
                self._listing.entries.append(Entry(old.step, target, old.head, aside=bool(parent)))
        _delete(old.location)

    def publish(self, head: Head, last_file: Path, location: str) -> None:
        name = layout.UNSHARDED_LAST if head.unsharded else MANIFEST
        remote.upload(last_file, blobs.join(location, name))
        self._listing.entries.append(Entry(head.step, location, head))
        self._confirmed.add(head)

    def add_unsharded(self, head: Head, folder: Path) -> str:
        """Upload an unsharded save, unless another run or classic OLMo has its name."""
        location = blobs.join(self.url, folder.name)
        if remote.exists(blobs.join(location, layout.UNSHARDED_LAST), listable=True):
            there = layout.read_unsharded_head(location)
            if there is None or there.run_id != head.run_id:
                raise DeclinedError(
                    f"{redact(location)} is another run's, and is kept. Move it away, or give "
                    "this run a remote_save_folder of its own, and start again to upload."
                )
        self.make_room(head, folder.parent)
        _delete(location)
        *files, last = _files(str(folder))
        for name in files:
            remote.upload(folder / name, blobs.join(location, name))
        self.publish(head, folder / last, location)
        return location

    def prune(self, sent: Head, waiting: Collection[int], protect_from: int | None) -> None:
        """Remove what this save makes needless, and the shards of uploads that were killed.

        A later save that is here already justifies nothing: a resume may have found it damaged.
        """
        current = self._listing.current
        arrived = any(entry.head == sent for entry in current)
        for entry in expendable(current, sent, -1, protect_from) if arrived else ():
            _delete(entry.location)
            self._listing.entries.remove(entry)
        if not self._swept:
            whole = {os.path.basename(entry.location) for entry in self._listing.entries}
            for match in map(layout.STEP_NAME.fullmatch, blobs.names_in(self.url)):
                if match and match[0] not in whole and int(match[1]) not in waiting:
                    location = blobs.join(self.url, match[0])
                    has_manifest = remote.exists(blobs.join(location, MANIFEST), listable=True)
                    if not has_manifest and _files(location) != [MANIFEST]:
                        log.info("Removing the shards in %s: it has no manifest.", redact(location))
                        _delete(location)
            self._swept = True
