"""One file of token ids or mask bytes: raw, as OLMo writes them, or with a header.

Files are read by range and not mapped: a mapped file that shrinks kills the process with SIGBUS,
and thousands of mappings would hold thousands of descriptors.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import xxhash

from olmo_resume.data.headers import HEAD_BYTES, read_header, refuse_other_formats
from olmo_resume.errors import DataError, StorageError, from_os_error
from olmo_resume.storage import remote
from olmo_resume.storage.disks import require_reachable
from olmo_resume.storage.files import redact
from olmo_resume.storage.retry import (
    OtherVersionError,
    TransientError,
    wait_if_requeued,
    with_retries,
)

log = logging.getLogger(__name__)

# Checkpoints hold hashes of these windows: changing them would make all data look changed.
WINDOWS, WINDOW_VALUES = 4, 8192
_CHUNK_VALUES = 1 << 21  # Few, since after each a thread must wait for the interpreter's lock.
_MIRROR_TRIES = 32


@dataclass
class _Allowance:
    left_bytes: int

    def allows(self, size_bytes: int) -> bool:
        if size_bytes > self.left_bytes:
            return False
        self.left_bytes -= size_bytes
        return True


# Each rank hashes a file that is touched during a job. Beyond this, a new job is quicker: its
# nodes share that work out, and train meanwhile.
_rehashing = _Allowance(16 << 30)


@dataclass(frozen=True)
class ArrayFile:
    """Where a flat array lies. Reading it is an error once the file is not the one measured."""

    location: str
    dtype: str
    count: int
    offset_bytes: int = 0
    stamp: dict[str, Any] = field(default_factory=dict, compare=False)  # Tells of a replacement.
    whole: str | None = field(default=None, compare=False)  # The hash of all values, if known.
    sample: str | None = field(default=None, compare=False)  # That of its windows, if known.
    # Whether a web server's file may take a new ETag for good, if its samples stay.
    trusts_samples: bool = field(default=False, compare=False)
    # Further versions, under which a web server's mirrors have given the same content.
    _mirrored: set[str] = field(default_factory=set, compare=False, init=False, repr=False)
    # The file as OLMo reads it, if that takes the header for tokens.
    unparsed: "ArrayFile | None" = field(default=None, compare=False)

    @classmethod
    def from_index(cls, location: str, entry: Mapping[str, Any]) -> "ArrayFile":
        """The file that an index's entry, which holds its `layout`, describes."""
        place = location, entry["dtype"], entry["count"], entry["offset_bytes"]
        return cls(*place, dict(entry.get("stamp") or {}), entry.get("whole"), entry.get("sample"))

    @property
    def layout(self) -> dict[str, Any]:
        keys = "dtype", "count", "offset_bytes", "stamp"
        return {key: getattr(self, key) for key in keys}

    @cached_property
    def name(self) -> str:
        return redact(self.location)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def size_bytes(self) -> int:
        return self.offset_bytes + self.count * self.itemsize

    def is_served_as(self, version: str) -> bool:
        """Whether some mirror of a web server still gives the file this ETag."""
        for _ in range(_MIRROR_TRIES if self.location.lower().startswith("http") else 0):
            with suppress(OtherVersionError):
                return bool(remote.read_range(self.location, 0, 1, version))
        return False

    def is_here(self) -> bool:
        """Whether this machine sees the very file that another measured. It opens nothing."""
        size = self.size_bytes
        try:
            if path := remote.local_path(self.location):
                status = os.stat(path)
                return status.st_size == size and _times(status).items() <= self.stamp.items()
            version = self.stamp["version"]
            return version is not None and remote.version(self.location) == (size, version)
        except OSError:
            return False

    def read(self, start: int, count: int) -> np.ndarray:
        return self._patiently(lambda: self._read(start, count))

    def read_windows(self, starts: Iterable[int], count: int) -> np.ndarray:
        """Many small stretches of a local file, with one open and no reading ahead."""

        def read() -> np.ndarray:
            with open(remote.local_path(self.location) or self.location, "rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                parts = [os.pread(file.fileno(), size, offset) for offset, size in spans]
            return np.frombuffer(b"".join(parts), self.dtype)

        spans = [self._span(start, count) for start in starts]
        return self._patiently(read)

    def _patiently(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        def attempt() -> np.ndarray:
            try:
                return self._checked(read)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                raise TransientError("it has gone since the job started") from None
            except OSError as error:  # Such as a stale handle.
                raise TransientError(error.strerror) from None

        try:
            return attempt()
        except TransientError:  # As while a disk is mounted again.
            return with_retries("read", self.location, attempt)

    def _read(self, start: int, count: int) -> np.ndarray:
        span = self._span(start, count)
        for _ in range(_MIRROR_TRIES):
            versions = filter(None, [self.stamp.get("version"), *self._mirrored])
            try:
                return np.frombuffer(remote.read_range(self.location, *span, *versions), self.dtype)
            except OtherVersionError as other:
                if not self._is_mirror(other.version, other.size):
                    raise
                if not self._may_go_by_samples():
                    raise StorageError(
                        f"{self.name} was replaced since the job started: it has a new ETag, and "
                        "only its samples are known to be the same. Put the file back and resume, "
                        "or vouch for it with --data.on_change=continue."
                    ) from None
                self._mirrored.add(other.version)
                _tell_of_mirrors(urlsplit(self.name).netloc)
        raise TransientError("each answer has another ETag")

    def _may_go_by_samples(self) -> bool:
        """Mirrors give several ETags side by side. A file that was replaced has only the new."""
        if self.trusts_samples or self.sample is None or self.count <= WINDOWS * WINDOW_VALUES:
            return True
        return self.is_served_as(self.stamp["version"])

    def _span(self, start: int, count: int) -> tuple[int, int]:
        return self.offset_bytes + start * self.itemsize, count * self.itemsize

    def _is_mirror(self, version: str, size: int | None) -> bool:
        """A web server's ETags may differ by mirror, so the content decides, as at a resume."""

        def read(start: int, length: int) -> bytes:
            for _ in range(_MIRROR_TRIES):
                with suppress(OtherVersionError):
                    return remote.read_range(self.location, start, length, version)
            raise TransientError("each answer has another ETag")

        expected = self.size_bytes
        if not self.location.lower().startswith("http") or size not in (expected, None):
            return False
        if _hash(read(0, min(expected, HEAD_BYTES))) != self.stamp["head"]:
            return False
        if self.sample is None:  # It is only now being taken.
            return True
        windows = b"".join(read(*self._span(*window)) for window in sample_windows(self.count))
        return hash_values(np.frombuffer(windows, self.dtype)) == self.sample

    def _checked(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        try:
            return read()
        finally:  # Afterwards, so that a change during the read is seen too.
            if path := remote.local_path(self.location):
                self._check_unchanged(os.stat(path))

    def _check_unchanged(self, status: os.stat_result) -> None:
        expected, then = self.size_bytes, self.stamp
        if status.st_size != expected:
            raise StorageError(
                f"{self.name} holds {status.st_size:,} bytes, but held {expected:,} when the job "
                "started: it was truncated or replaced. Put the file back, and resume."
            )
        now = _times(status)
        if "modified_ns" not in then or now.items() <= then.items():
            return
        # `touch` and `chmod` move these times too, and are no reason to end a job.
        if self.whole and _rehashing.allows(expected):
            same = self.hash_whole() == self.whole
        else:
            same = all(now[key] == then[key] for key in ("modified_ns", "inode"))
            same = same and _hash(_head(self.location, expected)) == then["head"]
        if not same:
            raise StorageError(
                f"{self.name} was replaced or modified since the job started, and none of the new "
                "content was trained on. Put the file back, and resume. If only its date is new, "
                "just resume."
            )
        then.update(now)

    def hash_whole(self, on_chunk: Callable[[np.ndarray], None] = lambda _: None) -> str:
        """A hash of the values, which a copy with a header or a wider type shares."""
        hasher = xxhash.xxh3_64()
        for start in range(0, self.count, _CHUNK_VALUES):
            values = self._read(start, min(_CHUNK_VALUES, self.count - start))
            hasher.update(values.astype("<u4", copy=False).data)
            on_chunk(values)
        return hasher.hexdigest()


def sample_windows(count: int) -> list[tuple[int, int]]:
    """The start and length of each stretch that stands for a file of this many values."""
    if count <= WINDOWS * WINDOW_VALUES:
        return [(0, count)]
    last = count - WINDOW_VALUES
    # Starts are multiples of 8, so that ids declared too narrow keep their alignment.
    *starts, last = (last * number // (WINDOWS - 1) // 8 * 8 for number in range(WINDOWS))
    return [*((start, WINDOW_VALUES) for start in starts), (last, count - last)]


def hash_values(values: np.ndarray) -> str:
    """Of the values, so that a copy with a header or a wider type is the same data."""
    return xxhash.xxh3_64_hexdigest(values.astype("<u4").data)


@cache
def _tell_of_mirrors(host: str) -> None:
    log.warning(
        f"{host} gives several ETags or dates for one token file. Its size and sampled content "
        "agree, so these are taken for mirrors."
    )


def _times(status: os.stat_result) -> dict[str, Any]:
    """A copy can keep the time of modification, but not that of the last change."""
    times = {"modified_ns": status.st_mtime_ns, "changed_ns": status.st_ctime_ns}
    return times | {"inode": str(status.st_ino)}


def _head(location: str, size: int) -> bytes:
    return remote.read_range(location, 0, min(size, HEAD_BYTES))


def _hash(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Around a first look at a file that the config names."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        if path := remote.local_path(location):
            require_reachable(path)
        raise DataError(
            f"The data file {redact(location)} does not exist. Check the path (relative ones "
            "start at the working directory), or make token files with `olmo-resume prepare`. "
            "If it cannot be had, take it out of its list."
        ) from None
    except IsADirectoryError:
        raise DataError(
            f"{location} is a folder. List its token files, or write ${{path.glob:FOLDER/*.npy}}."
        ) from None
    except PermissionError:
        raise DataError(f"{location} cannot be read. Check its permissions.") from None
    except OSError as error:
        message = f"Cannot read {location}: {error.strerror}. Check the path and its disk."
        raise from_os_error(error, message, DataError) from None


def open_array(location: str, raw_dtype: str, setting: str) -> ArrayFile:
    """Measure the file. `raw_dtype`, which `setting` chose, applies if it has no header."""
    name = redact(location)
    path = remote.local_path(location)

    def measure() -> tuple[dict[str, Any], int, bytes]:
        if path:
            stamp = _times(os.stat(path))
            size = remote.size(location)
        else:
            size, version = remote.version(location)
            stamp = {"version": version}
        return stamp, size, _head(location, size)

    with reading(location):
        stamp, size, head = wait_if_requeued(location, measure)
    stamp["head"] = _hash(head)
    count, extra = divmod(size, np.dtype(raw_dtype).itemsize)
    array = ArrayFile(location, raw_dtype, count, 0, stamp)
    if header := read_header(name, head, size):
        unparsed = None if extra or header.format == "NumPy" else array
        place = header.dtype, header.count, header.size_bytes
        array = ArrayFile(location, *place, stamp, unparsed=unparsed)
    else:
        refuse_other_formats(name, head, size, raw_dtype)
        if extra:
            raise DataError(
                f"{name} holds {size:,} bytes, which is no whole number of {raw_dtype} values. "
                f"Either it is truncated, and must be copied again, or {setting} is wrong"
                + (" and should be uint16." if size % 2 == 0 else ".")
            )
    if array.count == 0:
        raise DataError(f"The data file {name} is empty. Copy it again, or leave it out.")
    return array


def check_ids(array: ArrayFile, ids: np.ndarray, start: int, vocab_size: int) -> None:
    """Refuse ids, read from token `start` on, that the model has no embedding for."""
    if ids.max() < vocab_size and (ids.dtype.kind == "u" or ids.min() >= 0):
        return
    outside = (ids >= vocab_size) | (ids < 0)
    at = int(outside.argmax())
    advice = "Check that the file was made with this model's tokenizer"
    if not array.offset_bytes:
        likely = _narrower_dtype(ids, vocab_size) if outside.mean() > 0.5 else None
        advice = (
            f"It was read as {array.dtype} but looks like {likely}: set memmap_dtype to {likely}"
            if likely
            else f"{advice}, and that memmap_dtype ({array.dtype}) is right"
        )
    raise DataError(
        f"{array.name} holds the token id {ids[at]} at position {start + at:,}, but "
        f"model.vocab_size is {vocab_size}. {advice}."
    )


def check_width(array: ArrayFile, ids: np.ndarray, vocab_size: int) -> None:
    """Refuse wide ids that were declared narrow: their halves all lie within the vocabulary."""
    likely = None
    while not array.offset_bytes and ids.itemsize < 8 and _looks_split(ids, vocab_size):
        ids = ids[: len(ids) // 2 * 2].view(f"uint{16 * ids.itemsize}")
        likely = ids.dtype
    if likely:
        raise DataError(
            f"{array.name} was read as {array.dtype} but looks like {likely}: every second "
            f"value is the empty upper half of a token id. Set memmap_dtype to {likely}."
        )


def _looks_split(ids: np.ndarray, vocab_size: int) -> bool:
    largest_upper = min((vocab_size - 1) >> (8 * ids.itemsize), 3)
    return len(ids) >= 64 and ids[1::2].max() <= largest_upper and len(np.unique(ids[::2])) > 8


def _narrower_dtype(ids: np.ndarray, vocab_size: int) -> str | None:
    for dtype in ("uint32", "uint16", "uint8"):
        fits = np.dtype(dtype).itemsize < ids.itemsize and ids.view(dtype).max() < vocab_size
        if fits and (dtype != "uint8" or vocab_size <= 512):
            return dtype
    return None
