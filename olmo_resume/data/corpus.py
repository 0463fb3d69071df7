"""The token files of a config, cut into numbered instances."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from olmo_resume.config import DataConfig
from olmo_resume.data.arrays import ArrayFile, check_ids, open_array
from olmo_resume.data.index import IndexedFile
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.record import FOLDER, Listing, find_listings, is_named_as_chats
from olmo_resume.data.side_files import SideFiles, find_foreign
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.storage.threads import in_threads

CONCURRENT_READS = 32
_DEFAULT_DTYPE = DataConfig().memmap_dtype


@dataclass(frozen=True)
class Entry:
    """One token file, as the config lists it."""

    path: str
    mask_path: str | None
    label: str | None


@dataclass(frozen=True)
class Part:
    """One token file, measured."""

    tokens: ArrayFile
    mask: ArrayFile | None
    label: str | None
    side_files: SideFiles | None = None

    @classmethod
    def indexed(cls, entry: Entry, file: IndexedFile, *, trusts_samples: bool = False) -> "Part":
        """The part that an index describes. It touches no file."""

        def opened(location: str, described: IndexedFile) -> ArrayFile:
            return replace(ArrayFile.from_index(location, described), trusts_samples=trusts_samples)

        side = SideFiles(**file["side_files"]) if "side_files" in file else None
        mask_path = entry.mask_path or (side.mask_at(entry.path) if side else None)
        return cls(
            tokens=opened(side.tokens_at(entry.path) if side else entry.path, file),
            mask=opened(mask_path, file["mask"]) if mask_path else None,
            label=entry.label,
            side_files=side,
        )

    @property
    def arrays(self) -> tuple[ArrayFile, ...]:
        return (self.tokens, self.mask) if self.mask else (self.tokens,)

    @property
    def is_chats(self) -> bool:
        return self.side_files is not None and self.side_files.chats

    def read(self, start: int, count: int, vocab_size: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Token ids, and their label mask."""
        ids = self.tokens.read(start, count)
        check_ids(self.tokens, ids, start, vocab_size)
        if self.mask is None:
            return ids, None
        mask = self.mask.read(start, count)
        check_mask(self.mask, mask)
        return ids, mask != 0


def list_entries(data: DataConfig) -> list[Entry]:
    """The files in OLMo's order: as listed, or by sorted label. A source's name is a label too."""
    entries = _as_listed(data)
    # A pattern such as FOLDER/* names both of Megatron's files, which are one.
    binaries = {entry.path[:-4] for entry in entries if entry.path.endswith(".bin")}
    return [e for e in entries if not (e.path.endswith(".idx") and e.path[:-4] in binaries)]


def _as_listed(data: DataConfig) -> list[Entry]:
    if sources := data.listed_sources:
        return [
            Entry(path, mask, name)
            for name, source in sources.items()
            for path, mask in itertools.zip_longest(source.paths, source.label_mask_paths or ())
        ]
    if bool(data.paths) == bool(data.datasets):
        raise ConfigError("Name the token files in exactly one of data.paths and data.datasets.")
    labelled: list[tuple[str, str | None]] = [(path, None) for path in data.paths or ()]
    for label, paths in sorted((data.datasets or {}).items()):
        labelled += [(path, label) for path in paths]
    masks: Sequence[str | None] = data.label_mask_paths or [None] * len(labelled)
    if len(masks) != len(labelled):
        raise ConfigError(
            f"data.label_mask_paths names {len(masks)} files for {len(labelled)} token files. "
            "Give one for each, in the same order."
        )
    return [Entry(path, mask, label) for (path, label), mask in zip(labelled, masks, strict=True)]


def open_part(
    entry: Entry, dtype: str, sequence_length: int, listing: Listing | None = None
) -> Part:
    """`dtype` is for a file of which nothing says the type."""
    side, mask_path = None, entry.mask_path
    if listing:
        # Any other type was chosen, and is refused if the record disagrees.
        is_recorded = dtype == _DEFAULT_DTYPE and listing.name in listing.record.parts
        dtype = listing.record.dtype if is_recorded else dtype
    elif foreign := find_foreign(entry.path):
        side, dtype = foreign
    tokens = open_array(side.tokens_at(entry.path) if side else entry.path, dtype, "memmap_dtype")
    if listing and (prepared := listing.of(tokens)):
        side = SideFiles.of_prepared(prepared)
        if side and prepared.mask and not mask_path:
            mask_path = prepared.locate(prepared.mask)
    if not (mask_path := mask_path or (side.mask_at(entry.path) if side else None)):
        if is_named_as_chats(entry.path):
            raise DataError(
                f"{tokens.name} holds chats, but no record of it can be read in {FOLDER}/ beside "
                "it, so the users' turns would be trained on too. Copy that hidden folder along, "
                "as `cp -r DIR/. ELSEWHERE` does, or run `olmo-resume prepare` again."
            )
        return Part(tokens, None, entry.label, side)
    mask = open_array(mask_path, "uint8", "label_mask_paths")
    if mask.count != tokens.count and not entry.mask_path:
        raise DataError(
            f"The label mask {mask.name} has {mask.count:,} entries for the {tokens.count:,} "
            f"tokens of {tokens.name}. Copy it again, or remove it to train on every token."
        )
    if mask.count // sequence_length != tokens.count // sequence_length:
        raise DataError(
            f"The label mask {mask.name} has {mask.count:,} entries, but {tokens.name} has "
            f"{tokens.count:,} {tokens.dtype} tokens. A mask holds one byte a token: check the "
            "order of label_mask_paths, and memmap_dtype."
        )
    return Part(tokens, mask, entry.label, side)


def check_mask(array: ArrayFile, values: np.ndarray) -> None:
    if values.max() > 1 or values.min() < 0:
        raise DataError(
            f"The label mask {array.name} holds values other than 0 and 1. "
            "Check that label_mask_paths names masks, and not token files."
        )


class SpanTable(Protocol):
    """Which documents each of a file's instances holds."""

    def spans(self, instance: int) -> Spans:
        """In the order in which they stand in the instance."""


class Place(NamedTuple):
    """Where an instance's tokens lie."""

    part: Part
    stretches: list[tuple[int, int]]  # The start and the length of each read.
    documents: Spans | None = None  # If they are known, other than by the EOS.


@dataclass(frozen=True)
class Corpus:
    """Instances are numbered through the files in order, and each file gives its `size`.

    Those of a file with no table are its first tokens, cut wherever an instance is full. The
    instances of `rests` come after all others, by file as those do.
    """

    parts: list[Part]
    sizes: Sequence[int]
    sequence_length: int
    tables: Mapping[int, SpanTable] = field(default_factory=dict)  # By the place of the file.
    rests: Mapping[int, SpanTable] = field(default_factory=dict)

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate(self.sizes, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def part_of(self, index: int) -> Part:
        return self.parts[self._file_of(index)]

    def find(self, index: int) -> Place:
        file = self._file_of(index)
        part, number = self.parts[file], index % len(self) - self._starts[file]
        table = self.tables.get(file) if index < len(self) else self.rests[file]
        return place_of(part, number, self.sequence_length, table)

    def sources(self, indices: Iterable[int]) -> dict[str, int]:
        """How many of the instances each file gave, largest first."""
        return dict(Counter(self.part_of(index).tokens.name for index in indices).most_common())

    def _file_of(self, index: int) -> int:
        file = bisect.bisect_right(self._starts, index % len(self)) - 1
        if not 0 <= index < len(self) * (2 if file in self.rests else 1):
            raise DataError(
                f"There is no instance {index}: the data holds {len(self):,}. "
                "Check that these are the files that the run was trained on."
            )
        return file


def place_of(part: Part, number: int, length: int, table: SpanTable | None) -> Place:
    """Of the file's instance with this number."""
    if table is None:
        return Place(part, [(number * length, length)])
    reads = (documents := table.spans(number)).joined()
    stretches = zip(reads.starts.tolist(), reads.lengths.tolist(), strict=True)
    return Place(part, list(stretches), documents)


def open_parts(
    entries: Sequence[Entry], dtype: str, sequence_length: int, opened: Mapping[Entry, Part] = {}
) -> list[Part]:
    """Measure the files concurrently, but for those that some node has `opened` and this sees."""
    listings = dict(zip(entries, find_listings([entry.path for entry in entries]), strict=True))

    def measure(entry: Entry) -> Part:
        if (part := opened.get(entry)) and all(array.is_here() for array in part.arrays):
            return part
        return open_part(entry, dtype, sequence_length, listings[entry])

    return in_threads(measure, entries, CONCURRENT_READS)
