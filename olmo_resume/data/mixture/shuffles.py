"""Shuffles that are computed from a key, at any position, and never stored.

Runs rely on these very numbers. They use only integer and correctly rounded arithmetic, so no
NumPy release or processor changes them.
"""

from typing import NamedTuple

import numpy as np
import xxhash

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 12
_LEAF = 4096  # A stretch of at most this many places is shuffled whole.


def key_of(*values: object) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, values)).encode())


def keyed(keys: np.ndarray | int, numbers: np.ndarray) -> np.ndarray:
    """64 random bits for each number: SplitMix64's output at that place of the key's stream."""
    bits = numbers.astype(np.uint64) * _GOLDEN + np.asarray(keys, np.uint64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def permuted(places: np.ndarray, sizes: np.ndarray | int, keys: np.ndarray | int) -> np.ndarray:
    """What stands at each place of a shuffle of range(size). Each may have its own size and key.

    A Feistel network permutes the smallest square that holds the range, and is applied again to
    whatever lands outside the range.
    """
    found = places.astype(np.uint64)
    sizes, keys = (np.broadcast_to(np.asarray(x, np.uint64), found.shape) for x in (sizes, keys))
    # On an odd side, the network could give only even permutations.
    sides = np.maximum(2 * np.ceil(np.sqrt(sizes) / 2), 4).astype(np.uint64)
    outside = np.arange(len(found))
    while len(outside):
        found[outside] = _feistel(found[outside], sides[outside], keys[outside])
        outside = outside[found[outside] >= sizes[outside]]
    return found.astype(np.int64)


def _feistel(values: np.ndarray, sides: np.ndarray, keys: np.ndarray) -> np.ndarray:
    (left, right) = np.divmod(values, sides)
    half = np.uint64(32)
    for number in range(_ROUNDS):
        left += (keyed(keys, right + np.uint64(number << 32)) >> half) * sides >> half
        left, right = right, np.minimum(left, left - sides)  # Unsigned, so this is the remainder.
    return left * sides + right


class Stretch(NamedTuple):
    """Some consecutive places of a shuffle of several files' instances."""

    start: int
    before: np.ndarray  # How many instances each file gave before `start`.
    files: np.ndarray  # Which file gives each place,
    ranks: np.ndarray  # and how many it gave before that place.

    def given_by(self, place: int) -> np.ndarray:
        within = np.bincount(self.files[: place - self.start], minlength=len(self.before))
        return self.before + within


def stretch_at(place: int, counts: np.ndarray, key: int) -> Stretch:
    """The stretch around `place`, in a uniform interleaving of files that give `counts`.

    Each instance tosses a coin for the first or the second half, and again within its half. Only
    the number of heads in each file matters, so finding a place takes logarithmic time.
    """
    start = 0
    before = np.zeros_like(counts)
    numbers = np.arange(len(counts))
    while counts.sum() > _LEAF:
        first = _heads(counts, keyed(key, numbers))
        if second := place >= start + (size := int(first.sum())):
            start = start + size
            before = before + first
            first = counts - first
        counts, key = first, key_of(key, int(second))
    in_order = np.repeat(numbers, counts)
    files = in_order[np.argsort(keyed(key, np.arange(len(in_order))))]  # No two keys are equal.
    ranks = np.empty_like(files)
    offsets = before - (np.cumsum(counts) - counts)
    ranks[np.argsort(files, kind="stable")] = np.arange(len(files)) + offsets[in_order]
    return Stretch(start, before, files, ranks)


def _heads(tosses: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Binomial(tosses, 1/2). Beyond 64 tosses, 64 of them are scaled to the right variance."""
    used = bits >> (64 - np.clip(tosses, 1, 64)).astype(np.uint64)
    heads = np.unpackbits(used.view(np.uint8)).reshape(-1, 64).sum(axis=1, dtype=np.int64)
    dither = (keyed(0, bits) >> np.uint64(11)).astype(np.float64) / 2**53 - 0.5
    scaled = tosses / 2 + (heads - 32 + dither) * np.sqrt((tosses - 1 / 3).clip(0) / (64 + 1 / 3))
    return np.where(tosses > 64, np.rint(scaled).astype(np.int64), heads).clip(0, tosses)
