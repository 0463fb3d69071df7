"""What lies beside a token file: where its documents end, its mask, and the type of its ids.

`prepare`, Megatron and datatrove each leave such files.
"""

import os
import struct
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from olmo_resume.data.arrays import ArrayFile, reading
from olmo_resume.data.record import RecordedPart, recorded_parts, side_file_of
from olmo_resume.errors import DataError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # And a version, a type, and two counts.
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_DATATROVE_DTYPES = {2: "uint16", 4: "uint32"}
_HASHED_BYTES = 4 << 20  # A local index up to this size is known by its content, not its date.


@dataclass(frozen=True)
class SideFiles:
    """It holds no location, since an index stores it and a URL may be secret."""

    format: Literal["prepare", "megatron", "datatrove"]
    version: str  # Changes whenever the documents' ends may have.
    mask: str | None = None  # Its name.
    chats: bool = False
    ends_at_eos: bool = False  # Whether they say no more than the EOS does.

    @classmethod
    def of_prepared(cls, part: RecordedPart) -> "SideFiles | None":
        if part.content is None or part.ends is None:
            return None
        return cls(
            format="prepare",
            version=part.ends.hash,
            mask=part.mask.name if part.mask else None,
            chats=part.record.kind == "chats",
            ends_at_eos=part.content.ends_at_eos,
        )

    def tokens_at(self, path: str) -> str:
        """Where the tokens lie that a config names by this path."""
        return _megatron_file(path, ".bin") if self.format == "megatron" else path

    def mask_at(self, path: str) -> str | None:
        if self.mask is None:
            return None
        return side_file_of(path, self.mask) if self.format == "prepare" else _add(path, ".loss")

    def read_ends(self, tokens: ArrayFile) -> np.ndarray:
        """The position after each document's last token."""
        if self.format == "prepare":
            for part in recorded_parts([tokens]):
                if (ends := part.read_ends()) is not None:
                    return ends
            raise DataError(
                f"The record of {tokens.name} has gone since the job started. Put it back."
            )
        if self.format == "megatron":
            location = _megatron_file(tokens.location, ".idx")
            ends = _megatron_ends(location, _read_all(location))
        else:
            content = _read_all(location := _add(tokens.location, ".index"))
            ends = np.frombuffer(content, "<i8", len(content) // 8)
        if ends[-1:].tolist() != [tokens.count] or (np.diff(ends, prepend=0) < 0).any():
            raise _damaged(location)
        return ends


class Foreign(NamedTuple):
    """The files of another stack."""

    side_files: SideFiles
    dtype: str


def find_foreign(path: str) -> Foreign | None:
    """`path` may be datatrove's .ds, or Megatron's .bin, .idx or what the two begin with."""
    name = _split_query(path)[0]
    if name.endswith(".ds") and remote.exists(index := _add(path, ".index")):
        return _datatrove(path, index)
    if name.endswith((".bin", ".idx")) and remote.exists(_megatron_file(path, ".idx")):
        return _megatron(path)
    # Asking after every file would double a start's requests.
    may_be_prefix = not name.endswith((".npy", ".bin", ".idx", ".ds"))
    if may_be_prefix and not _is_file(path) and remote.exists(_add(path, ".idx")):
        return _megatron(path)
    return None


def _datatrove(path: str, index: str) -> Foreign:
    size, tokens = _size(index), 0
    if size and size % 8 == 0:
        tokens = int.from_bytes(_read(index, size - 8, 8), "little")
    width, extra = divmod(_size(path), tokens or 1)
    if not tokens or extra or width not in _DATATROVE_DTYPES:
        raise _out_of_step(path, index, tokens)
    mask = _add(path, ".loss")
    side_files = SideFiles(
        format="datatrove",
        version=_version(index),
        mask=os.path.basename(redact(mask)) if remote.exists(mask) else None,
    )
    return Foreign(side_files, _DATATROVE_DTYPES[width])


def _megatron(path: str) -> Foreign | None:
    index = _megatron_file(path, ".idx")
    tokens = _megatron_file(path, ".bin")
    size = _size(index)
    head = _read(index, 0, min(size, _MEGATRON_HEADER.size))
    if not _MEGATRON_MAGIC.startswith(head[: len(_MEGATRON_MAGIC)]):
        return None  # Other programs name their files so too.
    header = _megatron_header(index, head, size)
    last_length = _read(index, header.offsets_at - 4, 4)
    last_offset = _read(index, header.documents_at - 8, 8)
    width = np.dtype(header.dtype).itemsize
    count = int.from_bytes(last_offset, "little") // width + int.from_bytes(last_length, "little")
    if _size(tokens) != count * width:
        raise _out_of_step(tokens, index, count)
    return Foreign(SideFiles(format="megatron", version=_version(index)), header.dtype)


class _MegatronHeader(NamedTuple):
    """After it come each sequence's length, each one's offset, and each document's first."""

    dtype: str
    sequences: int
    documents: int  # And one more, for the end.

    @property
    def offsets_at(self) -> int:
        return _MEGATRON_HEADER.size + 4 * self.sequences

    @property
    def documents_at(self) -> int:
        return self.offsets_at + 8 * self.sequences


def _megatron_header(location: str, head: bytes, size: int) -> _MegatronHeader:
    if len(head) < _MEGATRON_HEADER.size:
        raise _damaged(location)
    _, version, code, sequences, documents = _MEGATRON_HEADER.unpack_from(head)
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise DataError(
            f"{redact(location)} is a Megatron index of version {version} and type {code}. Only "
            "version 1 with integer ids is read. Copy it again, or make it anew."
        )
    header = _MegatronHeader(_MEGATRON_DTYPES[code], sequences, documents)
    # A multimodal index has a further byte for each sequence.
    if not sequences or size - header.documents_at - 8 * documents not in (0, sequences):
        raise _damaged(location)
    return header


def _megatron_ends(location: str, content: bytes) -> np.ndarray:
    """A document may be several sequences, as when its sentences were split."""
    header = _megatron_header(location, content, len(content))
    lengths = np.frombuffer(content, "<i4", header.sequences, _MEGATRON_HEADER.size)
    offsets = np.frombuffer(content, "<i8", header.sequences, header.offsets_at)
    firsts = np.frombuffer(content, "<i8", header.documents, header.documents_at)
    starts = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    is_dense = np.array_equal(offsets, starts[:-1] * np.dtype(header.dtype).itemsize)
    if not is_dense or ((firsts < 0) | (firsts > header.sequences)).any():
        raise _damaged(location)
    return np.append(starts[firsts], starts[-1])


def _megatron_file(path: str, ending: str) -> str:
    name, query = _split_query(path)
    return (name[:-4] if name.endswith((".bin", ".idx")) else name) + ending + query


def _add(path: str, ending: str) -> str:
    name, query = _split_query(path)
    return name + ending + query


def _split_query(path: str) -> tuple[str, str]:
    name, mark, query = path.partition("?") if path.lower().startswith("http") else (path, "", "")
    return name, mark + query


def _is_file(path: str) -> bool:
    local = remote.local_path(path)
    return os.path.isfile(local) if local else remote.exists(path)


def _version(location: str) -> str:
    with reading(location):
        if (path := remote.local_path(location)) is None:
            return str(remote.version(location))
        if (status := os.stat(path)).st_size <= _HASHED_BYTES:
            return xxhash.xxh3_64_hexdigest(_read_all(location))
        return str((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def _size(location: str) -> int:
    with reading(location):
        return remote.size(location)


def _read(location: str, start: int, size: int) -> bytes:
    with reading(location):
        return remote.read_range(location, start, size)


def _read_all(location: str) -> bytes:
    size, step = _size(location), 16 << 20  # Each request has a time limit.
    return b"".join(_read(location, at, min(step, size - at)) for at in range(0, size, step))


def _damaged(location: str) -> DataError:
    return DataError(f"The index {redact(location)} is truncated or damaged. Copy it again.")


def _out_of_step(tokens: str, index: str, count: int) -> DataError:
    return DataError(
        f"{redact(tokens)} holds {_size(tokens):,} bytes, which are not the {count:,} tokens that "
        f"{redact(index)} lists. One of them is truncated or replaced: copy both again."
    )
