"""Cuts attention into calls that keep a GPU's processors busy in the backward pass.

To be deterministic, the backward pass of flash-attn 2, which is also torch's, gives every pair of
a document and a query head the same number of blocks: just enough for all pairs together to cover
the processors. So one long document among many short ones gets one block a head, and the rest of
the GPU waits for it. In a call of its own it gets them all. The calls follow from the lengths and
the processor count, never from a timing.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

TILE = 128  # Positions. Times are in units of one processor's work on one tile of scores.
_CLEARING = 0.75  # Each block also clears, and later adds, its own copy of the queries' gradient.
_LAUNCH = 5.0
# The backward pass clears a tile of fp32 queries for each document of a call, however short it is:
# 2 MB at the 7B width. Padding with the EOS token makes thousands.
_MOST_DOCUMENTS = 256


@dataclass(frozen=True)
class Call:
    documents: np.ndarray  # Their numbers, ascending.
    key_heads: slice


@dataclass(frozen=True)
class _Load:
    """What one head of some documents takes."""

    documents: int
    tiles: int
    work: int
    most_work: int  # Of one document.
    longest_column: int  # The most tiles of queries that see one tile of keys.

    def time(self, heads: int, processors: int) -> float:
        pairs = self.documents * heads
        blocks = blocks_per_pair(pairs, processors)
        column = self.longest_column
        slowest = max(self.most_work / blocks + column * (1 - 1 / blocks) / 2, column)
        later_waves = math.ceil(pairs * blocks / processors) - 1
        passes = slowest + later_waves * self.work / (self.documents * blocks)
        return passes + _CLEARING * blocks * heads * self.tiles / processors + _LAUNCH


def blocks_per_pair(pairs: int, processors: int) -> int:
    return -(-processors // pairs)


def balanced_calls(
    lengths: np.ndarray, window: int | None, *, key_heads: int, group: int, processors: int
) -> list[Call]:
    """Documents of like length share a call. `group` query heads share each key head."""
    tiles = -(-lengths.astype(np.int64) // TILE)
    columns = np.minimum(tiles, -(-window // TILE) + 1) if window else tiles
    work = columns * tiles - columns * (columns - 1) // 2
    size_class = np.log2(work).astype(int)
    classes = np.unique(size_class)

    # best[n] is the least time, and its calls, for the n smallest classes.
    best: list[tuple[float, list[Call]]] = [(0.0, [])]
    for last in classes:
        choices = []
        for first, (earlier_time, earlier_calls) in zip(classes, best, strict=False):
            chosen = np.flatnonzero((first <= size_class) & (size_class <= last))
            load = _Load(
                documents=len(chosen),
                tiles=int(tiles[chosen].sum()),
                work=int(work[chosen].sum()),
                most_work=int(work[chosen].max()),
                longest_column=int(columns[chosen].max()),
            )
            time, edges = _cut_heads(load, key_heads, group, processors)
            calls = [
                Call(some, slice(*ends))
                for some in np.array_split(chosen, math.ceil(len(chosen) / _MOST_DOCUMENTS))
                for ends in itertools.pairwise(edges)
            ]
            choices.append((earlier_time + time, earlier_calls + calls))
        best.append(min(choices, key=lambda choice: choice[0]))
    return sorted(best[-1][1], key=lambda call: call.documents[0])


def _cut_heads(load: _Load, heads: int, group: int, processors: int) -> tuple[float, list[int]]:
    """The least time in one call or two, and the edges of their key heads."""
    whole = load.time(heads * group, processors)
    best = whole, [0, heads]
    if load.documents * heads * group > 4 * processors:  # The last wave matters little.
        return best
    for first in range(heads - 1, (heads - 1) // 2, -1):
        time = sum(load.time(part * group, processors) for part in (first, heads - first))
        if time < min(best[0], 0.85 * whole):  # A cut costs copies too.
            best = time, [0, first, heads]
    return best


def heads_in_first_call(heads: int, pairs_per_head: int, processors: int) -> int:
    """Where to cut the key heads of whole sequences in two calls; all of them, if one is as good.

    Blocks run in waves: 64 pairs on 108 processors make 128 blocks, and the second wave is nearly
    idle. 54 pairs and then 10 take two thirds of that time.
    """
    best, least = heads, 0.85 * _time_of_equal_pairs(heads * pairs_per_head, processors)
    for first in range(heads - 1, 0, -1):
        time = _time_of_equal_pairs(first * pairs_per_head, processors)
        time += _time_of_equal_pairs((heads - first) * pairs_per_head, processors)
        if time < least:
            best, least = first, time
    return best


def _time_of_equal_pairs(pairs: int, processors: int) -> float:
    """In units of what one processor takes for one pair."""
    blocks = blocks_per_pair(pairs, processors)
    # The last term is an allowance for each call's own cost.
    return -(-pairs * blocks // processors) / blocks + 0.02
