"""Which source gives each place of a mixture, so that all keep to their weights."""

import bisect
import heapq
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

ENDLESS = 2**62


class _Split(NamedTuple):
    """Of the first n places, `first` gets n * share, rounded. A number stands for that source."""

    share: Fraction
    first: "_Split | int"
    second: "_Split | int"

    def to_first(self, places: Sequence[int]) -> list[int]:
        above, below = 2 * self.share.numerator, 2 * self.share.denominator
        return [(place * above + below // 2) // below for place in places]


def _tree(weights: Mapping[int, Fraction]) -> _Split | int:
    """Huffman's tree. Each split errs by at most a half, of which a source bears its own part.

    Up this tree the weights grow at least as Fibonacci's numbers do, so a source is never further
    from its share than half the sum of their reciprocals: 1.68 instances.
    """
    heap: list[tuple[Fraction, int, _Split | int]] = sorted((w, n, n) for n, w in weights.items())
    while len(heap) > 1:
        (light, number, first), (heavy, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        split = _Split(light / (light + heavy), first, second)
        heapq.heappush(heap, (light + heavy, number, split))
    return heap[0][2]


def _counts(tree: _Split | int, places: int, before: Sequence[int]) -> list[int]:
    counts, waiting = list(before), [(tree, places)]
    while waiting:
        node, places = waiting.pop()
        if isinstance(node, int):
            counts[node] += places
        else:
            (first,) = node.to_first([places])
            waiting += [(node.first, first), (node.second, places - first)]
    return counts


class _Period(NamedTuple):
    """The places from `start` until another source runs out."""

    start: int
    before: list[int]
    tree: _Split | int


class Shares:
    """A source that has given its `limit` drops out, and the others share its weight."""

    def __init__(self, weights: Sequence[Fraction], limits: Sequence[int]) -> None:
        self._periods: list[_Period] = []
        self.ends = {n: 0 for n, limit in enumerate(limits) if not limit}  # Where each drops out.
        self._none = counts = [0] * len(weights)
        start = 0
        active = {n: weight for n, weight in enumerate(weights) if weight and limits[n]}
        while active and start < ENDLESS:
            self._periods.append(period := _Period(start, counts, _tree(active)))

            def beyond(places: int, period: _Period = period) -> list[int]:
                found = _counts(period.tree, places, period.before)
                return [n for n in active if found[n] > limits[n]]

            if all(limits[n] >= ENDLESS for n in active):
                start = ENDLESS
                break
            length = bisect.bisect(range(ENDLESS), False, key=lambda n: bool(beyond(n))) - 1
            start, counts = start + length, _counts(period.tree, length, counts)
            for number in beyond(length + 1):
                self.ends[number] = start
                del active[number]
        self.places = min(start, ENDLESS)

    def counts(self, place: int) -> list[int]:
        """How many of the places before this one each source gives."""
        if not self._periods:
            return self._none
        period = self._periods[self._period_of(place)]
        return _counts(period.tree, min(place, self.places) - period.start, period.before)

    def sources(self, start: int, stop: int) -> np.ndarray:
        """The source of each of these places."""
        found = np.empty(stop - start, np.int64)
        for number in range(self._period_of(start), self._period_of(stop - 1) + 1):
            period, *later = self._periods[number : number + 2]
            first, last = max(start, period.start), min(stop, later[0].start if later else math.inf)
            waiting = [(period.tree, first - period.start, np.arange(first, last) - start)]
            while waiting:
                node, at, places = waiting.pop()
                if isinstance(node, int):
                    found[places] = node
                    continue
                counts = node.to_first(range(at, at + len(places) + 1))
                to_first = np.diff(counts) > 0
                waiting.append((node.first, counts[0], places[to_first]))
                waiting.append((node.second, at - counts[0], places[~to_first]))
        return found

    def _period_of(self, place: int) -> int:
        return bisect.bisect(self._periods, place, key=lambda period: period.start) - 1
