"""A file that says which tokens each instance holds, where another trainer has decided that.

It has a header, and for packs then a row for each instance, and the documents that the rows point
to. Each row has a checksum, so an instance is read and checked alone.
"""

import struct
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from olmo_resume.config import DataConfig
from olmo_resume.data.index import DataIndex, TableSummary
from olmo_resume.errors import DataError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact, replacing

DOCUMENT = np.dtype([("file", "<u4"), ("length", "<u4"), ("start", "<u8")])
_ROW = np.dtype([("first", "<u8"), ("documents", "<u8"), ("checksum", "<u8")])
_MAGIC = b"olmo-resume instance table 1\n"
_START = struct.Struct(f"<{len(_MAGIC)}sQQ")  # And the header's size and checksum.
_LEAVE = "To train on other data, set data.instance_table to null."


class Packing(msgspec.Struct, frozen=True, kw_only=True):
    """Where attention takes the documents of a pack to end."""

    bos_id: int | None  # If there is one, an EOS ends a document only before it.
    ends_as_listed: list[bool]  # For each file: not at an EOS, but where the table has them end.


class Header(msgspec.Struct, frozen=True, kw_only=True):
    origin: str  # The other trainer's fingerprint of this data.
    sequence_length: int
    tokens: list[int]  # Of each file.
    # Of each file. Without packing they are its first. Files that were packed together count
    # theirs under the first of them.
    instances: list[int]
    packing: Packing | None = None
    documents_hash: str = ""


@dataclass(frozen=True)
class Table:
    """One that is still to be written."""

    header: Header
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # Each pack's documents.
    documents: np.ndarray = field(default_factory=lambda: np.empty(0, DOCUMENT))

    def path_beside(self, config: Path) -> Path:
        """Its content decides the name, so it never replaces another run's."""
        return config.with_name(f"{config.stem}-{xxhash.xxh3_64_hexdigest(self._text())}.instances")

    def write(self, path: Path) -> None:
        text = self._text()
        rows = np.empty(len(self.counts), _ROW)
        checksum = xxhash.xxh3_64_intdigest(text)
        firsts = self.counts.cumsum() - self.counts
        rows["first"], rows["documents"] = firsts, self.counts
        rows["checksum"] = [
            _checksum(self.documents[first : first + count].tobytes(), checksum, number)
            for number, (first, count) in enumerate(zip(firsts, self.counts, strict=True))
        ]
        with replacing(path) as file:
            file.writelines([_START.pack(_MAGIC, len(text), checksum), text])
            file.writelines([rows.data, self.documents.data])

    def _text(self) -> bytes:
        hasher = xxhash.xxh3_64(self.counts.astype("<u8").data)
        hasher.update(self.documents.data)
        header = msgspec.structs.replace(self.header, documents_hash=hasher.hexdigest())
        return msgspec.json.encode(header)


class TableFile:
    """Any thread may read."""

    def __init__(self, location: str, expected: TableSummary | None = None) -> None:
        self._location, self.name = location, redact(location)
        self._size_bytes = self._measure()
        magic, size, self._checksum = _START.unpack(self._read(0, _START.size))
        text = self._read(_START.size, size) if magic == _MAGIC else b""
        if not text or xxhash.xxh3_64_intdigest(text) != self._checksum:
            raise self._damaged()
        self.header = msgspec.json.decode(text, type=Header)
        self._rows_at, instances = _START.size + size, sum(self.header.instances)
        self._documents_at = self._rows_at + instances * _ROW.itemsize
        if expected and expected["checksum"] != self.summary["checksum"]:
            raise DataError(f"{self.name} is not the table that the run has read. Put that back.")
        if self.header.packing:
            self.documents(instances - 1)  # A copy that was cut short is refused at once.

    @property
    def summary(self) -> TableSummary:
        return TableSummary(
            path=self.name,
            checksum=f"{self._checksum:016x}",
            origin=self.header.origin,
            packs=self.header.packing is not None,
        )

    def check_fit(self, index: DataIndex) -> None:
        if misfit := _misfit(self.header, index):
            raise DataError(
                f"The data.instance_table {self.name} was made for {misfit}. Put that back, or run "
                f"`olmo-resume import` again for the data as it is now. {_LEAVE}"
            )

    def documents(self, instance: int) -> np.ndarray:
        """Those of one pack, in order, each as a `DOCUMENT`."""
        row = self._read(self._rows_at + instance * _ROW.itemsize, _ROW.itemsize)
        first, count, checksum = np.frombuffer(row, _ROW)[0].tolist()
        size = DOCUMENT.itemsize
        content = self._read(self._documents_at + first * size, count * size)
        if _checksum(content, self._checksum, instance) != checksum:
            raise self._damaged()
        return np.frombuffer(content, DOCUMENT)

    def document_ends(self, documents: np.ndarray, ids: np.ndarray, eos_id: int) -> np.ndarray:
        """Which of a padded pack's tokens end a document, as OLMo-core tells that to attention."""
        packing, ends = self.header.packing, ids == eos_id
        assert packing is not None
        if packing.bos_id is not None:
            ends[:-1] &= ids[1:] == packing.bos_id
        if packing.ends_as_listed[documents["file"][0]]:
            lasts = documents["length"].cumsum(dtype=np.int64) - 1
            ends[: lasts[-1]] = False
            ends[lasts if packing.bos_id is None else lasts[:-1]] = True
        return ends

    def _measure(self) -> int:
        try:
            return remote.size(self._location)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DataError(
                f"data.instance_table names {self.name}, and there is no such file. `olmo-resume "
                f"import` wrote it beside the config: copy it to where every node sees it. {_LEAVE}"
            ) from None

    def _read(self, start: int, size: int) -> bytes:
        if start + size > self._size_bytes:
            raise self._damaged()
        try:
            return remote.read_range(self._location, start, size)
        except OSError as error:
            raise DataError(f"Cannot read {self.name}: {error.strerror}. Put it back.") from None

    def _damaged(self) -> DataError:
        return DataError(
            f"{self.name}, which data.instance_table names, is damaged or is no such table. Copy "
            "it again, or have `olmo-resume import` write it anew."
        )


def _checksum(documents: bytes, table: int, instance: int) -> int:
    return xxhash.xxh3_64_intdigest(documents, seed=table ^ instance)


def with_table(index: DataIndex, data: DataConfig) -> DataIndex:
    """The index of these files, with the instances of any `data.instance_table`."""
    if data.instance_table is None:
        return index
    table = TableFile(data.instance_table)
    table.check_fit(index)
    sizes, summary = table.header.instances, table.summary
    return replace(
        index,
        fingerprint=xxhash.xxh3_64_hexdigest((index.fingerprint + summary["checksum"]).encode()),
        instances=sum(sizes),
        files=[file | {"instances": size} for file, size in zip(index.files, sizes, strict=True)],
        table=summary,
    )


def _misfit(header: Header, index: DataIndex) -> str | None:
    if header.sequence_length != index.sequence_length:
        return f"a sequence length of {header.sequence_length:,}, not {index.sequence_length:,}"
    if any(size % index.chunk_size for size in header.instances):
        return f"another data.chunk_size than {index.chunk_size:,}"
    if len(header.tokens) != len(index.files):
        return f"{len(header.tokens):,} files, and data.paths has {len(index.files):,}"
    for tokens, file in zip(header.tokens, index.files, strict=True):
        if tokens != file["count"]:
            return f"a file of {tokens:,} tokens where {file['path']} has {file['count']:,}"
    return None
