"""The token files of a config, cut into numbered instances."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from olmo_resume.config import DataConfig
from olmo_resume.data.arrays import ArrayFile, check_ids, open_array
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.storage.threads import in_threads

CONCURRENT_READS = 32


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

    @property
    def arrays(self) -> tuple[ArrayFile, ...]:
        return (self.tokens, self.mask) if self.mask else (self.tokens,)


def list_entries(data: DataConfig) -> list[Entry]:
    """The files in OLMo's order: as listed, or by sorted label. A source's name is a label too."""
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


def open_part(entry: Entry, dtype: str, sequence_length: int) -> Part:
    tokens = open_array(entry.path, dtype, "memmap_dtype")
    if entry.mask_path is None:
        return Part(tokens, None, entry.label)
    mask = open_array(entry.mask_path, "uint8", "label_mask_paths")
    if mask.count // sequence_length != tokens.count // sequence_length:
        raise DataError(
            f"The label mask {mask.name} has {mask.count:,} entries, but {tokens.name} has "
            f"{tokens.count:,} {tokens.dtype} tokens. A mask holds one byte a token: check the "
            "order of label_mask_paths, and memmap_dtype."
        )
    return Part(tokens, mask, entry.label)


def check_mask(array: ArrayFile, values: np.ndarray) -> None:
    if values.max() > 1 or values.min() < 0:
        raise DataError(
            f"The label mask {array.name} holds values other than 0 and 1. "
            "Check that label_mask_paths names masks, and not token files."
        )


class Corpus:
    """Instances are numbered through the files in order. Each file's tail is dropped:
    all that does not fill a chunk of `chunk_size` instances."""

    def __init__(
        self, parts: Sequence[Part], sequence_length: int, vocab_size: int, chunk_size: int = 1
    ) -> None:
        self.parts, self.sequence_length, self.vocab_size = parts, sequence_length, vocab_size
        counts = (p.tokens.count // (sequence_length * chunk_size) * chunk_size for p in parts)
        self._starts = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def find(self, index: int) -> tuple[Part, int]:
        """The instance's file, and its first token's position there."""
        if not 0 <= index < len(self):
            raise DataError(
                f"There is no instance {index}: the data holds {len(self):,}. "
                "Check that these are the files that the run was trained on."
            )
        number = bisect.bisect_right(self._starts, index) - 1
        return self.parts[number], (int(index) - self._starts[number]) * self.sequence_length

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The instance's token ids, and its label mask."""
        part, start = self.find(index)
        ids = part.tokens.read(start, self.sequence_length)
        check_ids(part.tokens, ids, start, self.vocab_size)
        if part.mask is None:
            return ids, None
        mask = part.mask.read(start, self.sequence_length)
        check_mask(part.mask, mask)
        return ids, mask != 0

    def sources(self, indices: Iterable[int]) -> dict[str, int]:
        """How many of the instances each file gave, largest first."""
        return dict(Counter(self.find(index)[0].tokens.name for index in indices).most_common())


def open_parts(
    entries: Sequence[Entry], dtype: str, sequence_length: int, opened: Mapping[Entry, Part] = {}
) -> list[Part]:
    """Measure the files concurrently, but for those that some node has `opened` and this sees."""

    def measure(entry: Entry) -> Part:
        if (part := opened.get(entry)) and all(array.is_here() for array in part.arrays):
            return part
        return open_part(entry, dtype, sequence_length)

    return in_threads(measure, entries, CONCURRENT_READS)
