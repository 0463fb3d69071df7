"""Files in the format of `torch.save`: a zip of one pickle and the bytes of each storage.

`torch.load` cannot read part of a remote file, ignores the zip's checksums and builds the real
classes; `torch.save` needs every tensor in memory at once. Hence this reader and writer.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from olmo_resume.compat.pickles import STORAGE_DTYPES, StandIn, unpickle
from olmo_resume.compat.stored import Span, Stored, damaged, reading
from olmo_resume.storage.files import is_url
from olmo_resume.storage.threads import in_threads

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ALIGNMENT_BYTES = 64
_TAIL_BYTES = 1 << 15


class _Stream(io.RawIOBase):
    """A span as a file. Its tail is kept: the zip's directory is there, or all of a small zip."""

    def __init__(self, span: Span) -> None:
        self.span, self.position = span, 0
        self.tail_start = max(span.size - _TAIL_BYTES, 0)
        self.tail = span.read(self.tail_start, span.size - self.tail_start)

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max((0, self.position, self.span.size)[whence] + offset, 0)
        return self.position

    def read(self, size: int = -1) -> bytes:
        start = min(self.position, self.span.size)
        self.position = self.span.size if size < 0 else min(start + size, self.span.size)
        return self.at(start, self.position - start)

    def at(self, start: int, size: int) -> bytes:
        if start >= self.tail_start:
            return self.tail[start - self.tail_start :][:size]
        return self.span.read(start, size)


class TorchFile:
    """`content` is the saved object, in which `tensor` turns stand-ins into readable tensors."""

    def __init__(self, span: Span) -> None:
        self.location = span.location
        self._records: dict[str, Span] = {}
        with reading(self.location):
            self._stream = _Stream(span)
            with zipfile.ZipFile(self._stream) as archive:
                self._entries = {e.filename.partition("/")[2]: e for e in archive.infolist()}
            if "byteorder" in self._entries and self._record("byteorder").read() != b"little":
                raise damaged(self.location, "it was not saved on a little-endian machine")
            record = self._record("data.pkl")
            self.checksummed = record.crc32 is not None
            self.content = unpickle(record.read(), self.location, checksummed=self.checksummed)

    @classmethod
    def open(cls, location: str) -> "TorchFile":
        file = cls(Span.of_file(location))
        if is_url(location):  # Each record's place costs a round trip.
            with reading(location):
                in_threads(file._record, file._entries)
        return file

    def _record(self, name: str) -> Span:
        if name not in self._records:
            entry = self._entries[name]
            header = self._stream.at(entry.header_offset, _LOCAL_HEADER.size)
            magic, *lengths = _LOCAL_HEADER.unpack(header)
            if magic != b"PK\3\4" or entry.compress_type != zipfile.ZIP_STORED:
                raise damaged(self.location, f"its record {name} is not as torch wrote it")
            start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
            # torch writes a checksum of zero when it is told to compute none.
            self._records[name] = self._stream.span.part(start, entry.file_size, entry.CRC or None)
        return self._records[name]

    def tensor(self, value: StandIn) -> Stored:
        with reading(self.location):
            if value.kind.startswith("_rebuild_parameter"):
                value = value.args[0]
            # A tensor with attributes, such as FSDP sets, wraps the plain call.
            arguments = value.args[2] if value.kind == "_rebuild_from_type_v2" else value.args
            (_, storage, key, _, _), offset, shape, strides = arguments[:4]
            dtype = getattr(torch, STORAGE_DTYPES[storage.kind])
            steps = zip(shape, strides, _row_major(shape), strict=True)
            in_order = all(size == 1 or found == usual for size, found, usual in steps)
            span = self._record(f"data/{key}")
            return Stored(span, dtype, tuple(shape), offset, None if in_order else tuple(strides))

    def number(self, value: Any) -> float:
        """The value of a Python number, or of a tensor with one element."""
        return self.tensor(value).read().item() if isinstance(value, StandIn) else value


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class LazyTensor:
    """A tensor to be written, whose bytes are fetched only when their turn comes."""

    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[memoryview]]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize


@dataclass(frozen=True)
class _StorageOf:
    tensor: LazyTensor


def write_torch_file(path: Path, content: Any) -> None:
    """Write what `torch.load` reads as `content`, with a tensor in place of each `LazyTensor`."""
    storages = {dtype: getattr(torch, name) for name, dtype in STORAGE_DTYPES.items()}
    queue: list[LazyTensor] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, LazyTensor):
                return NotImplemented
            layout: tuple = (0, value.shape, _row_major(value.shape), False, OrderedDict())
            return torch._utils._rebuild_tensor_v2, (_StorageOf(value), *layout)

        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, _StorageOf):
                return None
            queue.append(tensor := value.tensor)
            key = str(len(queue) - 1)
            return "storage", storages[tensor.dtype], key, "cpu", math.prod(tensor.shape)

    pickled = io.BytesIO()
    Pickler(pickled, protocol=2).dump(content)
    with path.open("xb") as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, chunks: Iterable[bytes | memoryview]) -> None:
            entry = zipfile.ZipInfo(f"archive/{name}")
            # Pad as torch does, so that `torch.load(mmap=True)` gets aligned tensors.
            # The padding field's own header takes 4 bytes, and the zip64 field 20.
            used = file.tell() + _LOCAL_HEADER.size + len(entry.filename) + 4 + 20
            padding = -used % _ALIGNMENT_BYTES
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as record:
                for chunk in chunks:
                    record.write(chunk)

        add("data.pkl", [pickled.getvalue()])
        add("byteorder", [b"little"])
        for key, tensor in enumerate(queue):
            add(f"data/{key}", tensor.chunks())
        add("version", [b"3\n"])
