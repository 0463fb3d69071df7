"""Deals spans of tokens out to instances.

Runs rely on these very packs. Every sort is stable and all arithmetic is in integers, so no NumPy
release or processor changes them.
"""

import bisect
from collections import deque
from dataclasses import dataclass

import numpy as np

from olmo_resume.data.packing.spans import Spans, enumerated
from olmo_resume.storage import activity


@dataclass(frozen=True)
class Packs:
    """Instance i holds `spans[offsets[i] : offsets[i + 1]]`."""

    spans: Spans
    offsets: np.ndarray

    @classmethod
    def of(cls, spans: Spans, instances: np.ndarray) -> "Packs":
        """`instances` says where each span goes, and does not fall. Empty ones get no number."""
        firsts = np.flatnonzero(np.diff(instances, prepend=-1))
        return cls(spans, np.append(firsts, len(spans)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def spans_of(self, instances: np.ndarray) -> Spans:
        owners, ranks = enumerated(np.diff(self.offsets)[instances])
        return self.spans[self.offsets[instances][owners] + ranks]

    def within(self, ordered: Spans) -> "Packs":
        """Each instance, less all that lies outside these spans."""
        parts, owners = self.spans.within(ordered)
        return Packs.of(parts, enumerated(np.diff(self.offsets))[0][owners])


def in_order(spans: Spans, length: int) -> Packs:
    """Lay the spans end to end, cut wherever an instance is full, and drop the tail."""
    line = Spans(np.cumsum(spans.lengths) - spans.lengths, spans.lengths)
    count = spans.tokens // length
    parts, owners = line.within(Spans(np.arange(count) * length, np.full(count, length)))
    starts = parts.starts + (spans.starts - line.starts)[owners]
    return Packs.of(Spans(starts, parts.lengths), parts.starts // length)


def best_fit(spans: Spans, length: int) -> Packs:
    """From the longest span down, put each into the fullest instance that has room for it.

    Equal spans keep their order, and of equal instances the one that has waited longest is taken.
    """
    if not len(spans):
        return Packs(spans, np.zeros(1, np.int64))
    shortfalls = (length - spans.lengths).astype(np.min_scalar_type(length))  # For a radix sort.
    longest_first = np.argsort(shortfalls, kind="stable")
    counts = np.bincount(shortfalls)
    room = _Room(length)
    for shortfall in np.flatnonzero(counts).tolist():
        room.place(size=length - shortfall, count=int(counts[shortfall]))
        activity.note()
    instances = room.destinations()
    by_instance = np.argsort(instances, kind="stable")
    return Packs.of(spans[longest_first[by_instance]], instances[by_instance])


class _Room:
    """The instances so far, by how many tokens each can still take.

    Spans of one size fill instances of one room alike. So instances go through here as ranges of
    numbers, and the work follows the number of different sizes rather than that of the spans.
    """

    def __init__(self, length: int) -> None:
        self._length, self._opened = length, 0
        self._waiting: dict[int, deque[range]] = {}  # By room.
        self._rooms: list[int] = []  # The keys of that, sorted.
        self._fills: list[tuple[int, int, int]] = []  # A first instance, how many, and spans each.

    def place(self, size: int, count: int) -> None:
        """Place so many spans of this size."""
        while count:
            at = bisect.bisect_left(self._rooms, size)
            room = self._rooms[at] if at < len(self._rooms) else self._length
            # The best fit for one span stays the best for the next, for as long as that fits.
            each = min(room // size, count)
            instances = self._take(room, most=count // each)
            self._fills.append((instances.start, len(instances), each))
            self._put(room - each * size, instances)
            count -= each * len(instances)

    def destinations(self) -> np.ndarray:
        """The instance of each span, in the order in which they were placed."""
        firsts, counts, each = np.array(self._fills).T
        fills, ranks = enumerated(counts)
        return np.repeat(firsts[fills] + ranks, each[fills])

    def _take(self, room: int, most: int) -> range:
        if room == self._length:
            self._opened += most
            return range(self._opened - most, self._opened)
        queue = self._waiting[room]
        instances = queue.popleft()
        if len(instances) > most:
            queue.appendleft(instances[most:])
        elif not queue:
            del self._waiting[room], self._rooms[bisect.bisect_left(self._rooms, room)]
        return instances[:most]

    def _put(self, room: int, instances: range) -> None:
        if room not in self._waiting:
            self._waiting[room] = deque()
            bisect.insort(self._rooms, room)
        self._waiting[room].append(instances)
