"""Documents as token ids, on their way to the disk, and the count of what was left out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash


class OmittedError(Exception):
    """A record that is well formed, and cannot be trained on. It is counted by its reason."""

    def __init__(self, reason: str, example: str = "") -> None:
        self.reason, self.example = reason, example


class Count(NamedTuple):
    records: int
    first: str  # Where the first of them is.


Counts = dict[str, Count]  # By reason.


def count_in(counts: Counts, reason: str, more: Count) -> None:
    earlier = counts.get(reason, Count(0, more.first))
    counts[reason] = Count(earlier.records + more.records, earlier.first)


class Encoded(NamedTuple):
    """One whole document."""

    ids: np.ndarray
    mask: np.ndarray | None
    held_out: bool


class Stretch(NamedTuple):
    """Consecutive tokens of one split."""

    ids: np.ndarray
    ends: np.ndarray  # Of the documents that end here, counted from its start.
    mask: np.ndarray | None = None
    keep_whole: bool = False  # Whether a part must end where a document does.

    @classmethod
    def of(cls, documents: Sequence[Encoded], dtype: str) -> "Stretch":
        ids = np.concatenate([np.empty(0, dtype), *(each.ids.astype(dtype) for each in documents)])
        ends = np.cumsum([len(each.ids) for each in documents], dtype=np.int64)
        masks = [each.mask for each in documents if each.mask is not None]
        return cls(ids, ends, np.concatenate(masks) if masks else None, keep_whole=True)

    def split_at(self, at: int) -> tuple["Stretch", "Stretch"]:
        documents = np.searchsorted(self.ends, at, "right")
        masks = (None, None) if self.mask is None else (self.mask[:at], self.mask[at:])
        return (
            Stretch(self.ids[:at], self.ends[:documents], masks[0], self.keep_whole),
            Stretch(self.ids[at:], self.ends[documents:] - at, masks[1], self.keep_whole),
        )


class Batch:
    """What a group of records gave."""

    def __init__(self) -> None:
        self.documents: list[Encoded] = []
        self.omitted: Counts = {}
        self.notes: Counts = {}  # Of records that were kept.

    def omit(self, error: OmittedError, where: str) -> None:
        example = f" ({error.example[:200]})" if error.example else ""
        count_in(self.omitted, error.reason, Count(1, where + example))

    def note(self, remark: str, where: str) -> None:
        count_in(self.notes, remark, Count(1, where))


def is_held_out(content: bytes, share: float) -> bool:
    """Changing this changes which documents are."""
    return xxhash.xxh3_64_intdigest(content) < int(share * 2**64)
