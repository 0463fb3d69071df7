"""Expert parallelism: each of a set of ranks serves some of the experts, and tokens travel to them.

It decides only who computes. The weights rest in the shards that FSDP2 would give them, so the
optimizer, the digests and checkpoints never see it. Where a set is a whole replica, a rank's shard
is just the experts that it serves, and neither weights nor gradients travel within the replica.
Otherwise it fetches those experts from their shards, and `sums/experts.py` returns the gradients.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from olmo_resume.distributed import collectives, marks
from olmo_resume.distributed.collectives import Background
from olmo_resume.distributed.shards import shard_of
from olmo_resume.distributed.torch_versions import in_backward


def counts_on_host(counts: Tensor, total: int) -> list[int]:
    """This waits for the device. In `plan`'s rehearsal, with no values, the load is even."""
    if not isinstance(counts, FakeTensor):
        return counts.tolist()
    return [(total + number) // len(counts) for number in range(len(counts))]


@dataclass(frozen=True)
class Route:
    """The way of one layer's rows to their experts and back. Each trip returns a tensor that is
    filled once its `Background` has been waited for."""

    group: dist.ProcessGroup
    rows: int  # This rank's own. An idle rank sends none of them, and gets zeros for them.
    sent: list[int]  # To each rank.
    served: Tensor  # [rank, expert]: the rows that each rank has for this one's experts.
    served_on_host: list[list[int]]

    @property
    def received(self) -> list[int]:
        return [sum(counts) for counts in self.served_on_host]

    def to_experts(self, rows: Tensor) -> tuple[Tensor, Background]:
        arriving = rows.new_empty(sum(self.received), rows.shape[1])
        return arriving, self._trade(arriving, rows[: sum(self.sent)], self.received, self.sent)

    def to_tokens(self, rows: Tensor) -> tuple[Tensor, Background]:
        allocate = rows.new_empty if any(self.sent) else rows.new_zeros
        arriving = allocate(self.rows, rows.shape[1])
        return arriving, self._trade(arriving[: sum(self.sent)], rows, self.sent, self.received)

    def _trade(
        self, into: Tensor, rows: Tensor, from_each: list[int], to_each: list[int]
    ) -> Background:
        marks.note_rows(rows)
        start = partial(
            collectives.uneven_all_to_all,
            into,
            rows,
            self.group,
            from_each=from_each,
            to_each=to_each,
        )
        return Background(rows.device, start)


@dataclass(frozen=True)
class Overlap:
    """Rows of a stack of experts that one rank holds and another serves."""

    peer: int  # The other of the two, by its rank in the replica.
    held: slice  # Within the holder's shard.
    served: slice  # Within the server's experts.


@cache
def _overlaps(
    rows: int, width: int, degree: int, shift: int, rank: int
) -> tuple[list[Overlap], list[Overlap]]:
    """Those in which this rank is the holder, and those in which it is the server."""
    held_by_each, served_by_each = -(-rows // width), rows // degree

    def between(holder: int, server: int, peer: int) -> Iterator[Overlap]:
        held, served = holder * held_by_each, (server + shift) % degree * served_by_each
        start = max(held, served)
        stop = min(held + held_by_each, served + served_by_each)
        if start < stop:
            yield Overlap(
                peer, slice(start - held, stop - held), slice(start - served, stop - served)
            )

    holds = [each for peer in range(width) for each in between(rank, peer, peer)]
    return holds, [each for peer in range(width) for each in between(peer, rank, peer)]


class ExpertRanks:
    """A set of consecutive ranks, within `replica`, that serve all the experts between them."""

    def __init__(self, group: dist.ProcessGroup, replica: dist.ProcessGroup) -> None:
        self.group = group
        self.replica = replica
        self.size = group.size()
        # Each rank serves the experts of the one so many places on. It changes no bit, so between
        # steps it can be set, alike on all ranks, to have other hardware do an expert's work.
        self.shift = 0
        self._is_idle = False

    @property
    def serves_own_shard(self) -> bool:
        return self.size == self.replica.size() and self.shift % self.size == 0

    def overlaps(self, rows: int) -> tuple[list[Overlap], list[Overlap]]:
        """In a stack of so many rows: where this rank is the holder, and where the server."""
        return _overlaps(rows, self.replica.size(), self.size, self.shift, self.replica.rank())

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Around the passes of a blank. Its tokens, all alike, would swamp a few experts."""
        self._is_idle = True
        try:
            yield
        finally:
            self._is_idle = False

    def renumber(self, choices: Tensor, experts: int) -> Tensor:
        """So that sorting by these numbers puts the rows in the order of their ranks."""
        return (choices - self.shift * (experts // self.size)) % experts if self.shift else choices

    def route(self, counts: Tensor, rows: int) -> Route:
        """Collective, and a layer's one wait for the device. `counts` has each expert's rows."""
        own = torch.zeros_like(counts) if self._is_idle else counts
        served = torch.empty_like(own)
        collectives.all_to_all(served, own, self.group)
        both = counts_on_host(torch.cat([own, served]), total=2 * rows)
        each = len(own) // self.size
        by_rank = [both[first : first + each] for first in range(0, len(both), each)]
        return Route(
            group=self.group,
            rows=rows,
            sent=[sum(counts) for counts in by_rank[: self.size]],
            served=served.view(self.size, each),
            served_on_host=by_rank[self.size :],
        )


class SpreadLayer:
    """One layer's stacks of experts: modules whose `weight` has the same rows for each expert."""

    def __init__(
        self,
        stacks: Sequence[Any],
        ranks: ExpertRanks,
        *,
        add_gradients: Callable[[Mapping[nn.Module, Tensor]], None],
        reshard_after_forward: bool,
    ) -> None:
        self.ranks, self.add_gradients = ranks, add_gradients
        self._stacks, self._reshard_after_forward = stacks, reshard_after_forward
        self._fetching: tuple[dict[nn.Module, Tensor], Background] | None = None
        self._before: SpreadLayer | None = None
        self._after: SpreadLayer | None = None

    @staticmethod
    def run_in_order(layers: Sequence["SpreadLayer"]) -> None:
        """Have each begin to fetch the next one's weights as soon as it is done."""
        for first, second in pairwise(layers):
            first._after, second._before = second, first

    def served_rows(self, dtype: torch.dtype) -> dict[nn.Module, Tensor]:
        """Collective. Each stack's rows of the experts that this rank serves."""
        rows, arrival = self._fetch(dtype)
        arrival.wait()
        return rows

    def after_forward(self, dtype: torch.dtype, *, needs_backward: bool) -> None:
        if in_backward():  # It was recomputed, and the backward pass comes next.
            return
        if self._reshard_after_forward or not needs_backward:
            self.reshard()
        if self._after:
            self._after._fetch(dtype)

    def after_backward(self, dtype: torch.dtype) -> None:
        self.reshard()
        if self._before:
            self._before._fetch(dtype)

    def reshard(self) -> None:
        if self._fetching:
            self._fetching[1].wait()
        self._fetching = None

    def _fetch(self, dtype: torch.dtype) -> tuple[dict[nn.Module, Tensor], Background]:
        if self._fetching is None:
            served = {}
            sends = []
            receives = []
            for stack in self._stacks:
                rows, columns = stack.weight.shape
                served[stack] = held = shard_of(stack.weight).local.to(dtype)
                if not self.ranks.serves_own_shard:
                    served[stack] = held.new_empty(rows // self.ranks.size, columns)
                    holds, serves = self.ranks.overlaps(rows)
                    sends += [(each.peer, held[each.held]) for each in holds]
                    receives += [(each.peer, served[stack][each.served]) for each in serves]
            start = partial(collectives.send_and_receive, sends, receives, self.ranks.replica)
            self._fetching = served, Background(held.device, start)
        return self._fetching
