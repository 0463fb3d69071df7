"""Which rank computes each term of a step's ordered sum, and in which round.

A term is a microbatch, or one piece of it under context parallelism. No choice here changes a bit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Round(NamedTuple):
    """One forward and backward pass of the ranks that add their gradients together."""

    first: int  # The term of the first of those ranks. The others follow in order.
    end: int  # Ranks whose term would be this or later are idle.
    wave: int  # Replicas take a span of terms each, and then exchange their groups' sums.
    ends_wave: bool
    ends_step: bool


@dataclass(frozen=True)
class Assignment:
    """With one replica, the ranks take the terms in turn. Several each take whole groups."""

    ranks: int
    replicas: int = 1
    group_size: int = 1
    pieces: int = 1  # Consecutive terms that must run at once, in one replica.

    @property
    def width(self) -> int:
        """The ranks of a replica."""
        return self.ranks // self.replicas

    @property
    def span(self) -> int:
        """The terms that a replica takes in one wave."""
        if self.replicas == 1:
            return self.width
        whole = math.lcm(self.group_size, self.pieces)
        return whole * max(self.width // whole, 1)

    def share(self, terms: int, wave: int, replica: int) -> range:
        first = (wave * self.replicas + replica) * self.span
        return range(first, min(first + self.span, terms))

    def rounds(self, terms: int, rank: int) -> Iterator[Round]:
        """Every rank has as many as the first, whose replica's share is never the smaller."""
        waves = -(-terms // (self.replicas * self.span))
        for wave in range(waves):
            share = self.share(terms, wave, rank // self.width)
            offsets = range(0, len(self.share(terms, wave, 0)), self.width)
            for offset in offsets:
                ends = offset == offsets[-1]
                yield Round(
                    share.start + offset, share.stop, wave, ends, ends and wave == waves - 1
                )

    def term(self, now: Round, rank: int) -> int | None:
        term = now.first + rank % self.width
        return term if term < now.end else None

    def microbatches(self, count: int, rank: int) -> list[int]:
        """Those of a step's `count` that this rank works on."""
        terms = (self.term(now, rank) for now in self.rounds(count * self.pieces, rank))
        return [term // self.pieces for term in terms if term is not None]

    def busy(self, count: int) -> float:
        """The share of the ranks' passes that a step of `count` microbatches has work for."""
        terms = count * self.pieces
        return terms / (self.ranks * sum(1 for _ in self.rounds(terms, 0)))
