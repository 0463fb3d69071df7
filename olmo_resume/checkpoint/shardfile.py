"""One rank's file: a safetensors file whose last tensor holds a checksum of each earlier block.

The manifest holds the checksum of that table, so any range is checked by reading little more
than the range. Imports no torch.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from olmo_resume.checkpoint import blobs
from olmo_resume.checkpoint.manifest import Manifest, SavedRows, checksum
from olmo_resume.errors import DamagedCheckpointError
from olmo_resume.storage.files import is_url
from olmo_resume.storage.safetensors import TensorRange, read_header
from olmo_resume.storage.threads import in_threads

BLOCK_BYTES = 128 << 10  # Up to 64 KiB xxhash keeps the GIL, and so would hold up training.
RANK_STATE, CHECKSUMS = "__rank_state__", "__checksums__"
_DISK_WINDOW_BYTES, _URL_WINDOW_BYTES = 4 << 20, 16 << 20
_WINDOWS_IN_FLIGHT = 4

ReadInto = Callable[[int, memoryview], None]  # Fills the buffer from that offset on.


def block_checksums(content: memoryview, block_bytes: int) -> bytes:
    starts = range(0, len(content), block_bytes)
    return b"".join([xxhash.xxh3_64_digest(content[at : at + block_bytes]) for at in starts])


class Extent(NamedTuple):
    """A range of a file, and what takes each checked part of it, given the offset within it."""

    start: int
    stop: int
    take: Callable[[int, memoryview], object]


class Window(NamedTuple):
    """Whole blocks that are read and checked at once, and the extents that lie in them."""

    start: int
    stop: int
    extents: list[Extent]


class ShardFile:
    """Reads one shard, and hands over no byte that it has not checked."""

    def __init__(self, location: str, manifest: Manifest, rank: int) -> None:
        self.location, self._manifest = location, manifest
        self._entry, self._block = manifest.files[rank], manifest.block_bytes
        self._body_bytes = self._entry.size - 8 * -(-self._entry.size // (self._block + 8))

    def _size(self) -> int:
        return blobs.size(self.location)

    @contextmanager
    def _opened(self) -> Iterator[ReadInto]:
        with blobs.opened(self.location) as descriptor:
            yield partial(blobs.read_into, self.location, kept=descriptor)

    def _read_unchecked(self, start: int, length: int) -> bytes:
        content = bytearray(length)
        if length:
            with self._opened() as read_into:
                read_into(start, memoryview(content))
        return bytes(content)

    def check_size(self) -> None:
        found = self._size()
        if found != self._entry.size:
            problem = f"holds {found:,} bytes, but {self._entry.size:,} were saved"
            raise self._damaged(problem, found)
        if self._body_bytes < 8:
            raise blobs.damaged(self.location, "is too short to be a shard")

    def _damaged(self, problem: str, size: int) -> DamagedCheckpointError:
        """Say where the file came from, if its header names another save."""
        head = self._manifest.head
        try:
            text = self._read_unchecked(0, min(size, 2048))[8:].decode("latin-1")
            found = json.JSONDecoder().raw_decode(text.removeprefix('{"__metadata__":'))[0]
            if found["save_id"] != head.save_id:
                run = "this run" if found["run_id"] == (head.run_id or "") else "another run"
                problem = f"is from another save (step {int(found['step'])} of {run})"
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            pass
        return blobs.damaged(self.location, problem)

    @cached_property
    def _table(self) -> bytes:
        self.check_size()
        table = self._read_unchecked(self._body_bytes, self._entry.size - self._body_bytes)
        if checksum(table) != self._entry.checksum:
            raise self._damaged("does not have the checksum in the manifest", self._entry.size)
        return table

    def _windows(self, extents: Iterable[Extent]) -> Iterator[Window]:
        """Cover the extents with windows, merging neighbours so that no block is read twice."""
        block = self._block
        limit = _URL_WINDOW_BYTES if is_url(self.location) else _DISK_WINDOW_BYTES
        limit = max(limit // block, 1) * block
        start = stop = 0
        inside: list[Extent] = []
        for extent in sorted(extents, key=lambda extent: extent.start):
            at = extent.start
            while at < extent.stop:
                if not inside or at // block * block > stop or at >= start + limit:
                    if inside:
                        yield Window(start, stop, inside)
                    start = at // block * block
                    stop = 0
                    inside = []
                at = min(extent.stop, start + limit)
                stop = max(stop, min(-(-at // block) * block, self._body_bytes))
                inside.append(extent)
        if inside:
            yield Window(start, stop, inside)

    def read(self, extents: Iterable[Extent]) -> None:
        table, block, scratch = self._table, self._block, threading.local()

        def read_window(window: Window) -> None:
            length = window.stop - window.start
            if len(getattr(scratch, "buffer", b"")) < length:
                scratch.buffer = memoryview(bytearray(length))
            content = scratch.buffer[:length]
            read_into(window.start, content)
            found, first = block_checksums(content, block), window.start // block * 8
            saved = table[first : first + len(found)]
            if found != saved:
                wrong = next(at for at in range(len(found)) if found[at] != saved[at]) // 8
                at = window.start + wrong * block
                end = min(at + block, self._body_bytes)
                raise blobs.damaged(self.location, f"fails its checksum in bytes {at:,} to {end:,}")
            for extent in window.extents:
                start = max(extent.start, window.start)
                stop = min(extent.stop, window.stop)
                part = content[start - window.start : stop - window.start]
                extent.take(start - extent.start, part)

        # On a disk the kernel reads ahead for us: threads would only contend for the GIL.
        threads = _WINDOWS_IN_FLIGHT if is_url(self.location) else 1
        with self._opened() as read_into:
            in_threads(read_window, list(self._windows(extents)), threads)

    def read_bytes(self, start: int, stop: int) -> bytes:
        parts: dict[int, bytes] = {}
        self.read([Extent(start, stop, lambda at, part: parts.__setitem__(at, bytes(part)))])
        return b"".join(parts[at] for at in sorted(parts))

    def check(self) -> None:
        """Read every byte."""
        self.read([Extent(0, self._body_bytes, lambda at, part: None)])

    @cached_property
    def _tensors(self) -> dict[str, TensorRange]:
        first = self.read_bytes(0, min(self._block, self._body_bytes))  # Mostly the whole header.

        def read(start: int, stop: int) -> bytes:
            return (first + self.read_bytes(len(first), min(stop, self._body_bytes)))[start:stop]

        try:
            return read_header(read, self._entry.size)
        except ValueError as error:
            raise blobs.damaged(self.location, str(error)) from None

    def _find(self, name: str, dtype: str, shape: tuple[int, ...] | None) -> TensorRange:
        found = self._tensors.get(name)
        fits = found and found.dtype == dtype and shape in (None, found.shape)
        if found and fits and found.stop <= self._body_bytes:
            return found
        raise blobs.damaged(self.location, f"does not hold {name!r} as the manifest describes it")

    def offset_of(self, name: str, piece: SavedRows) -> int:
        spec = self._manifest.specs[name]
        return self._find(name, spec.dtype, spec.shape and (piece.rows, *spec.shape[1:])).start

    def rank_state(self) -> bytes:
        found = self._find(RANK_STATE, "uint8", None)
        return self.read_bytes(found.start, found.stop)

    def copy_to(self, path: Path) -> None:
        """Make a durable copy, checking every byte on the way."""
        lock = threading.Lock()

        def put(at: int, part: bytes | memoryview) -> None:
            with lock:
                file.seek(at)
                file.write(part)

        with path.open("wb") as file:
            self.read([Extent(0, self._body_bytes, put)])
            put(self._body_bytes, self._table)
            file.flush()
            os.fsync(file.fileno())
