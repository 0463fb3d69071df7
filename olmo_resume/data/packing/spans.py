"""Stretches of a file's tokens, as arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spans:
    """None is empty, and no two overlap."""

    starts: np.ndarray  # int64
    lengths: np.ndarray

    @classmethod
    def between(cls, starts: np.ndarray, stops: np.ndarray) -> "Spans":
        return cls(starts, stops - starts)[stops > starts]

    @classmethod
    def ending_at(cls, ends: np.ndarray) -> "Spans":
        """Each begins where the one before it ends."""
        return cls.between(np.concatenate([[0], ends[:-1]]), ends)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: np.ndarray | slice) -> "Spans":
        return Spans(self.starts[which], self.lengths[which])

    def __add__(self, other: "Spans") -> "Spans":
        starts = np.concatenate([self.starts, other.starts])
        return Spans(starts, np.concatenate([self.lengths, other.lengths]))

    @property
    def stops(self) -> np.ndarray:
        return self.starts + self.lengths

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def split(self, length: int) -> "Spans":
        """With each longer one in pieces of this length, and what is then left."""
        if not (self.lengths > length).any():
            return self
        owners, ranks = enumerated(-(-self.lengths // length))
        left = self.lengths[owners] - ranks * length
        return Spans(self.starts[owners] + ranks * length, np.minimum(left, length))

    def joined(self) -> "Spans":
        """With each that begins where the one before it ends made a part of that one."""
        firsts = np.flatnonzero(self.starts != np.concatenate([[-1], self.stops[:-1]]))
        return Spans(self.starts[firsts], np.add.reduceat(self.lengths, firsts))

    def gaps(self, tokens: int) -> "Spans":
        """All else of a file of so many tokens, in order."""
        stops = np.concatenate([np.sort(self.starts), [tokens]])
        return Spans.between(np.concatenate([[0], np.sort(self.stops)]), stops)

    def within(self, ordered: "Spans") -> tuple["Spans", np.ndarray]:
        """The parts of these that lie in those, and which of these each is a part of."""
        stops, their_stops = self.stops, ordered.stops
        firsts = np.searchsorted(their_stops, self.starts, side="right")
        owners, ranks = enumerated(np.searchsorted(ordered.starts, stops) - firsts)
        theirs = firsts[owners] + ranks
        starts = np.maximum(self.starts[owners], ordered.starts[theirs])
        return Spans(starts, np.minimum(stops[owners], their_stops[theirs]) - starts), owners


def enumerated(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, laid end to end: each item's group, and its place in that."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]
