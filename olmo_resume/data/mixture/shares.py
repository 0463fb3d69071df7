"""Which source gives each place of a mixture, so that all keep to their weights."""

import bisect
import heapq
import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

ENDLESS = 2**62


class _Split(NamedTuple):
    """Of the first n places, `first` gets n * part / whole, rounded. A number is that source."""

    part: int
    whole: int
    first: "_Split | int"
    second: "_Split | int"

    def to_first(self, places: int) -> int:
        return (2 * places * self.part + self.whole) // (2 * self.whole)

    def most_places(self, *, to_first: int, to_second: int) -> int:
        """How many places it can split before a side gets more than that."""
        return min(
            (self.whole * (2 * to_first + 1) - 1) // (2 * self.part),
            self.whole * (2 * to_second + 1) // (2 * (self.whole - self.part)),
        )


def _tree(weights: Mapping[int, int]) -> _Split | int:
    """Huffman's tree. Each split errs by at most a half, of which a source bears its own part.

    Up this tree the weights grow at least as Fibonacci's numbers do, so a source is never further
    from its share than half the sum of their reciprocals: 1.68 instances.
    """
    heap: list[tuple[int, int, _Split | int]] = sorted((w, n, n) for n, w in weights.items())
    while len(heap) > 1:
        (light, number, first) = heapq.heappop(heap)
        (heavy, _, second) = heapq.heappop(heap)
        split = _Split(part=light, whole=light + heavy, first=first, second=second)
        heapq.heappush(heap, (light + heavy, number, split))
    return heap[0][2]


def _counts(tree: _Split | int, places: int, before: Sequence[int]) -> list[int]:
    counts, waiting = list(before), [(tree, places)]
    while waiting:
        node, places = waiting.pop()
        if isinstance(node, int):
            counts[node] += places
        else:
            first = node.to_first(places)
            waiting += [(node.first, first), (node.second, places - first)]
    return counts


def _most_places(tree: _Split | int, left: Sequence[int]) -> int:
    """How many places the tree can split before a source gives more than it has left."""
    nodes = [tree]  # Parents come before their children.
    for node in nodes:
        if not isinstance(node, int):
            nodes += [node.first, node.second]
    found: deque[int] = deque()
    for node in reversed(nodes):
        if isinstance(node, int):
            found.append(left[node])
        else:
            second = found.popleft()
            first = found.popleft()
            found.append(node.most_places(to_first=first, to_second=second))
    return found[0]


class _Period(NamedTuple):
    """The places from `start` until another source runs out."""

    start: int
    before: np.ndarray  # What each source has given by then.


class Shares:
    """A source that has given its `limit` drops out, and the others share its weight.

    Each that does gives the others a new tree, so that is worked out only as far as it is asked.
    """

    def __init__(self, weights: Sequence[Fraction], limits: Sequence[int]) -> None:
        scale = math.lcm(*(weight.denominator for weight in weights))
        self._weights = {n: int(weight * scale) for n, weight in enumerate(weights) if weight}
        self._limits = limits
        self._ends = {n: 0 for n, limit in enumerate(limits) if not limit}  # Where each drops out.
        self._last_periods = [ENDLESS if limit else -1 for limit in limits]
        self._periods: list[_Period] = []
        self._next = _Period(0, np.zeros(len(weights), np.int64))  # It is not worked out yet.
        self._lock = threading.RLock()
        self._tree_at = lru_cache(4)(self._build_tree)

    def within(self, stop: int) -> int:
        """How many of the places before `stop` the sources can fill."""
        with self._lock:
            while self._next.start < min(stop, ENDLESS) and self._add_period():
                pass
            return min(stop, self._next.start)

    def ends_before(self, stop: int) -> dict[int, int]:
        """The place at which each source drops out, of those that do before `stop`."""
        with self._lock:
            self.within(stop)
            return {source: end for source, end in self._ends.items() if end < stop}

    def counts(self, place: int) -> list[int]:
        """How many of the places before this one each source gives."""
        with self._lock:
            place = min(place, self.within(max(place, 0) + 1))
            if not self._periods:
                return self._next.before.tolist()
            number = self._period_of(place)
            period = self._periods[number]
            return _counts(self._tree_at(number), place - period.start, period.before.tolist())

    def sources(self, start: int, stop: int) -> np.ndarray:
        """The source of each of these places."""
        found = np.empty(stop - start, np.int64)
        with self._lock:
            self.within(stop)
            for number in range(self._period_of(start), self._period_of(stop - 1) + 1):
                period, *later = self._periods[number : number + 2]
                first = max(start, period.start)
                last = min(stop, later[0].start if later else stop)
                _deal(
                    self._tree_at(number), first - period.start, found[first - start : last - start]
                )
        return found

    def _period_of(self, place: int) -> int:
        return bisect.bisect(self._periods, place, key=lambda period: period.start) - 1

    def _build_tree(self, period: int) -> _Split | int:
        return _tree({n: w for n, w in self._weights.items() if self._last_periods[n] >= period})

    def _add_period(self) -> bool:
        """False if every source has run out."""
        period, number = self._next, len(self._periods)
        if not (active := [n for n in self._weights if n not in self._ends]):
            return False
        self._periods.append(period)
        tree = self._tree_at(number)
        before = period.before.tolist()
        left = [limit - count for limit, count in zip(self._limits, before, strict=True)]
        length = min(_most_places(tree, left), ENDLESS - period.start)
        self._next = _Period(period.start + length, np.array(_counts(tree, length, before)))
        one_more = _counts(tree, length + 1, before)
        for source in active:
            if one_more[source] > self._limits[source]:
                self._ends[source], self._last_periods[source] = self._next.start, number
        return True


def _deal(tree: _Split | int, start: int, sources: np.ndarray) -> None:
    """Fill in the source of each of the tree's places from `start` on."""
    waiting = [(tree, start, np.arange(len(sources)))]
    while waiting:
        node, at, places = waiting.pop()
        if isinstance(node, int):
            sources[places] = node
        elif len(places):
            counts = [node.to_first(place) for place in range(at, at + len(places) + 1)]
            to_first = np.diff(counts) > 0
            waiting.append((node.first, counts[0], places[to_first]))
            waiting.append((node.second, at - counts[0], places[~to_first]))
