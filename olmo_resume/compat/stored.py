"""Tensors that lie in a file, local or remote, and are read only as far as they are needed."""

import functools
import math
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from olmo_resume.errors import DamagedCheckpointError, OlmoResumeError, StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

CHUNK_BYTES = 16 << 20

T = TypeVar("T")


def damaged(location: str, fault: str) -> DamagedCheckpointError:
    # Faults quote names from the file, which may hold anything.
    fault = "".join(c if c.isprintable() else "?" for c in fault[:600])
    return DamagedCheckpointError(
        redact(f"Cannot use {location}: {fault}. Copy it again, or pass another checkpoint.")
    )


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Blame this file for whatever goes wrong while its content is taken apart."""
    try:
        yield
    except OlmoResumeError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise damaged(location, "the file is missing") from None
    except OSError as error:
        raise StorageError(redact(f"Cannot read {location}: {error}")) from error
    except Exception as error:  # Damaged structure can fail in any way at all.
        fault = f"it is cut short or damaged ({type(error).__name__}: {error})"
        raise damaged(location, fault) from error


def once_per_file(read: Callable[[str], T]) -> Callable[[str], T]:
    """Like `functools.cache`, but threads that want the same file wait for one to read it."""
    cached, locks = functools.cache(read), dict[str, threading.Lock]()

    def locked(location: str) -> T:
        with locks.setdefault(location, threading.Lock()):
            return cached(location)

    return locked


def inside(folder: str, name: str) -> str:
    """Locate a file that a checkpoint's own index names, which must not lead out of it."""
    if not name or name.startswith("/") or ".." in name.split("/"):
        raise damaged(folder, f"its index names {name!r}, which is outside the checkpoint")
    return remote.join(folder, name)


@dataclass(eq=False)
class Span:
    """A run of bytes in a file, with its checksum where the format has one."""

    location: str
    start: int
    size: int
    crc32: int | None = None
    verified: bool = False

    @classmethod
    def of_file(cls, location: str) -> "Span":
        with reading(location):
            return cls(location, 0, remote.size(location))

    def part(self, offset: int, size: int, crc32: int | None = None) -> "Span":
        if not 0 <= offset <= offset + size <= self.size:
            needed = self.start + offset + size
            raise damaged(self.location, f"it is cut short: {needed:,} bytes are needed")
        return Span(self.location, self.start + offset, size, crc32)

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        """Read some bytes. Reading all of them checks the checksum at no further cost."""
        start = self.part(offset, size).start
        whole, crc32 = size == self.size and self.crc32 is not None, 0
        for done in range(0, size, CHUNK_BYTES):
            with reading(self.location):
                length = min(CHUNK_BYTES, size - done)
                chunk = remote.read_range(self.location, start + done, length)
            if whole:
                crc32 = zlib.crc32(chunk, crc32)
            yield chunk
        if whole and crc32 != self.crc32:
            fault = f"the {size:,} bytes at offset {start:,} do not match their checksum"
            raise damaged(self.location, fault)
        self.verified |= whole

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        return b"".join(self.chunks(offset, self.size if size is None else size))

    def verify(self) -> None:
        if self.crc32 is not None and not self.verified:
            for _ in self.chunks(0, self.size):
                pass


@dataclass(frozen=True)
class Stored:
    """A tensor in a span of bytes. `offset` and `strides` count elements."""

    span: Span
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0
    strides: tuple[int, ...] | None = None  # None if the elements are in row-major order.

    def __post_init__(self) -> None:
        numbers = (*self.shape, self.offset, *(self.strides or ()))
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise damaged(self.span.location, f"a tensor in it has the shape {self.shape}")
        if self.numel:
            self.span.part(self.offset * self.dtype.itemsize, self._extent * self.dtype.itemsize)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def _extent(self) -> int:
        if self.strides is None:
            return self.numel
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def read_into(self, out: Tensor, first: int) -> None:
        """Fill a flat tensor with the elements from `first` on, in row-major order."""
        if self.strides is not None:
            block = Stored(self.span, self.dtype, (self._extent,), self.offset).read()
            flat = block.as_strided(self.shape, self.strides).reshape(-1)
            out.copy_(flat[first : first + len(out)])
            return
        target, done = out.view(torch.uint8).numpy().data, 0
        for chunk in self.span.chunks((self.offset + first) * self.dtype.itemsize, out.nbytes):
            target[done : done + len(chunk)] = chunk
            done += len(chunk)

    def read(self) -> Tensor:
        out = torch.empty(self.numel, dtype=self.dtype, device="cpu")
        if self.numel:
            self.read_into(out, 0)
        self.span.verify()
        return out.reshape(self.shape)
