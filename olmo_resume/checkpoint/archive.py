"""Rank 0's view of remote_save_folder, and the changes that it makes there.

A remote checkpoint exists while its manifest does: that is uploaded last and deleted first.
"""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.folder import expendable
from olmo_resume.checkpoint.layout import Cut, Entry
from olmo_resume.checkpoint.manifest import MANIFEST, SHARD_NAME, Head
from olmo_resume.errors import StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

COPYING = ".copy-"  # Starts the name of a local file that is on its way to the remote.


def _shards(location: str) -> list[str]:
    return [name for name in blobs.names_in(location) if SHARD_NAME.fullmatch(name)]


def _delete(location: str) -> None:
    for name in (MANIFEST, *_shards(location)):
        remote.delete(blobs.join(location, name))


class Archive:
    def __init__(self, url: str) -> None:
        self.url = url
        self._listing = layout.list_run(url, uploaded=True)
        self._swept = False

    def holds(self, head: Head) -> bool:
        return any(entry.head == head for entry in self._listing.entries)

    def _require_owner(self, runs: Collection[str]) -> None:
        owners = {layout.run_tag(e.head.run_id) for e in self._listing.current if e.head}
        if layout.EVERY_RUN not in runs and not owners.issubset(runs):
            raise StorageError(
                f"{redact(self.url)} holds another run's checkpoints. "
                "Give this run a remote_save_folder of its own."
            )

    def add_cuts(self, cuts: Collection[Cut], heads: Collection[Head]) -> None:
        """The folder must belong to the run of these saves, or to one that the new cuts name."""
        if not (new := set(cuts) - self._listing.cuts):
            return
        self._require_owner({c.run for c in new} | {layout.run_tag(h.run_id) for h in heads})
        with tempfile.NamedTemporaryFile() as empty:
            for cut in new:
                remote.upload(empty.name, blobs.join(self.url, layout.CUTS, cut.file_name))
                self._listing.cuts.add(cut)

    def make_room(self, head: Head, scratch: Path) -> str:
        """Say where a save goes. Whatever checkpoint is there is first moved, never overwritten."""
        self._require_owner({layout.run_tag(head.run_id)})
        location = blobs.join(self.url, f"step{head.step}")
        for old in [entry for entry in self._listing.entries if entry.location == location]:
            self._move(old, head, scratch)
        names = (name for name in blobs.names_in(location) if not name.startswith("."))
        if not all(map(SHARD_NAME.fullmatch, names)):  # Classic OLMo's.
            return blobs.join(self.url, layout.suffixed_name(head.step, head.save_id))
        return location

    def _move(self, old: Entry, successor: Head, scratch: Path) -> None:
        name = layout.suffixed_name(old.step, (old.head or successor).save_id)
        cut = layout.abandoning_cut(old, self._listing.cuts)
        parent = (layout.ABANDONED, cut.name) if cut else () if old.head else (layout.DAMAGED,)
        target = blobs.join(self.url, *parent, name)
        for file in (*_shards(old.location), MANIFEST):
            _copy(blobs.join(old.location, file), blobs.join(target, file), scratch)
        _delete(old.location)
        self._listing.entries.remove(old)
        if not parent:  # It stands for its step until the new save is whole.
            self._listing.entries.append(Entry(old.step, target, old.head))

    def publish(self, head: Head, manifest: Path, location: str) -> None:
        remote.upload(manifest, blobs.join(location, MANIFEST))
        self._listing.entries.append(Entry(head.step, location, head))

    def prune(self, waiting: Collection[int], protect_from: int | None) -> None:
        """Remove ephemeral and replaced checkpoints, and the shards of uploads that were killed."""
        current = sorted(self._listing.current, key=lambda entry: entry.order)
        heads = [entry.head for entry in current if entry.head]
        for entry in expendable(current, heads[-1], -1, protect_from) if heads else ():
            _delete(entry.location)
            self._listing.entries.remove(entry)
        if not self._swept:
            whole = {os.path.basename(entry.location) for entry in self._listing.entries}
            for match in map(layout.STEP_NAME.fullmatch, blobs.names_in(self.url)):
                if match and match[0] not in whole and int(match[1]) not in waiting:
                    location = blobs.join(self.url, match[0])
                    if not remote.exists(blobs.join(location, MANIFEST)):
                        _delete(location)
            self._swept = True


def _copy(source: str, target: str, scratch: Path) -> None:
    chunk_bytes, size = 32 << 20, remote.size(source)
    with tempfile.NamedTemporaryFile(dir=scratch, prefix=COPYING) as file:
        for start in range(0, size, chunk_bytes):
            file.write(remote.read_range(source, start, min(chunk_bytes, size - start)))
        file.flush()
        remote.upload(file.name, target)
