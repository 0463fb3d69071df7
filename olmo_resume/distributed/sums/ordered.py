"""Adds the gradients of a step's microbatches in one order, whatever ranks computed them.

FSDP2's reduce-scatter is replaced by an all-to-all and an fp32 sum on each shard's owner:
microbatches left to right within groups, then the groups left to right. Gradients travel in the
dtype in which they were computed, and are widened as they are first added.

Where every node holds whole groups, they are added inside the node first, which gives the same
bits and sends between nodes what a ring would. Each member of a group adds for the owners that
have its place in their own groups, and sends the sums to them.

Each stage is an all-to-all of equal parts, on a communicator of just its peers. NCCL gives every
peer of a communicator as few channels as the slowest has, so one that reached other nodes would
leave most of a node's links idle. `collectives.py` keeps the communicators from deadlock.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed import collectives, waits
from olmo_resume.distributed.sums.rounds import Assignment, Round
from olmo_resume.distributed.torch_versions import outdated
from olmo_resume.distributed.world import World
from olmo_resume.kernels.sums import add_rows


def nodes_hold_whole_groups(nodes: Sequence[int], group_size: int) -> bool:
    """Whether the node-local stage is possible, and has anything to save."""
    groups = [nodes[first : first + group_size] for first in range(0, len(nodes), group_size)]
    whole = all(len(group) == group_size and len(set(group)) == 1 for group in groups)
    return whole and group_size > 1 and len(set(nodes)) > 1


class Exchange:
    """What the sums of all of a model's units share: the round, and the transfers in flight."""

    def __init__(self, world: World, replica: dist.ProcessGroup, assignment: Assignment) -> None:
        self.replica = replica
        self.rank = replica.rank()
        self.ranks = replica.size()
        self.assignment, self.group_size = assignment, assignment.group_size
        self.terms, self.now = 1, next(assignment.rounds(1, world.rank))
        self.checksums: Tensor | None = None  # Of what each rank sent here, if wanted.
        self._in_flight: list[tuple[Any, Callable[[], None]]] = []
        self.within_group: dist.ProcessGroup | None = None
        self.to_owners = replica
        size, firsts = self.group_size, range(0, world.size, self.ranks)
        if all(nodes_hold_whole_groups(world.nodes[i : i + self.ranks], size) for i in firsts):
            self.within_group = world.subgroup(size)
            self.to_owners = world.subgroup(self.ranks // size, stride=size)
            collectives.connect(self.within_group, world.device)
        collectives.connect(self.to_owners, world.device)

    def transfer(
        self,
        rows: Tensor,
        peers: dist.ProcessGroup,
        then: Callable[[Tensor], None],
        into: Tensor | None = None,
    ) -> None:
        """Deal the rows out evenly, and hand on those that arrive, while the backward pass runs."""
        received = torch.empty_like(rows) if into is None else into
        # On a GPU this is FSDP's side stream, so queueing all of the work holds nothing up.
        work = collectives.all_to_all(received, rows, peers, background=True)
        self.follow(work, partial(then, received))

    def follow(self, work: Any, then: Callable[[], None] = lambda: None) -> None:
        if work is None:
            then()
        else:
            self._in_flight.append((work, then))

    def advance(self) -> None:
        """Wait for the transfers in flight. Each may start its second stage."""
        arrived, self._in_flight = self._in_flight, []
        for work, then in arrived:
            with waits.timed(on_device=False):
                work.wait()
            then()

    def finish(self) -> None:
        while self._in_flight:
            self.advance()

    def checksums_of(self, sender: int, count: int) -> Tensor | None:
        return None if self.checksums is None else self.checksums[sender : sender + count]

    def by_group(self, now: Round, rows: Tensor) -> Iterator[tuple[int, Tensor, bool, Any]]:
        """Each group of a round: its number, rows, whether it began earlier, and checksums.

        Row i is microbatch `now.first + i`. Those past the round's end come from idle ranks.
        """
        size = self.group_size
        start = now.first
        end = min(now.first + len(rows), now.end)
        while start < end:
            members = rows[start - now.first : min(start - start % size + size, end) - now.first]
            checksums = self.checksums_of(start - now.first, len(members))
            yield start // size, members, start % size > 0, checksums
            start += len(members)


class OrderedSum:
    """Stands in for the reduce-scatter of one FSDP2 unit."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._total: Tensor | None = None
        self._group: Tensor | None = None  # A group's sum, while the group spans rounds.
        self._input: Tensor | None = None

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP2 asks for an input and then an output. On one rank it copies the one to the other,
        which costs nothing if they are the same memory."""
        if self._input is not None:
            output, self._input = self._input.detach(), None
            return output
        buffer = torch.empty(*size, dtype=dtype, device=device)
        self._input = buffer if self._exchange.ranks == 1 else None
        return buffer

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        exchange, now = self._exchange, self._exchange.now
        if exchange.ranks == 1:
            raise outdated("its FSDP would count each gradient twice on one rank")
        total = self._expose_total(output_tensor)
        rows = input_tensor.view(exchange.ranks, -1)
        exchange.advance()
        if exchange.within_group is None:
            exchange.transfer(rows, exchange.to_owners, partial(self.add_terms, total, now))
        else:  # FSDP2 has no more use for its input, so what arrives takes that memory.
            by_place = rows.unflatten(0, (-1, exchange.group_size)).transpose(0, 1).contiguous()
            add = partial(self._add_group, total, now)
            exchange.transfer(by_place.view_as(rows), exchange.within_group, add, into=rows)

    def on_one_rank(self, gradient: Tensor) -> None:
        """FSDP2 skips the collective on one rank, but still calls its all-reduce hook."""
        if gradient.is_cuda:
            gradient.record_stream(torch.cuda.current_stream())  # It was allocated on another.
        rows = gradient.detach()[None]
        self._exchange.advance()
        self.add_terms(self._expose_total(gradient), self._exchange.now, rows)

    def _expose_total(self, output: Tensor) -> Tensor:
        """Point FSDP2's output, which it cuts into `.grad` views, at the running fp32 total."""
        output.data = total = self.total_like(output)
        return total

    def total_like(self, shard: Tensor) -> Tensor:
        if self._total is None or len(self._total) != len(shard):  # Frozen parts are not sent.
            self._total = self._allocate_total(shard)
        return self._total

    def _allocate_total(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, dtype=torch.float32)

    def add_terms(self, total: Tensor, now: Round, rows: Tensor) -> None:
        """Add a round's terms: this rank's shard of one from each rank."""
        size = self._exchange.group_size
        for group, members, began, checksums in self._exchange.by_group(now, rows):
            if group == 0:
                add_rows(total, members, began, checksums)
                continue
            sums = torch.empty_like(total) if self._group is None else self._group
            add_rows(sums, members, began, checksums)
            goes_on = now.first + len(rows) < min((group + 1) * size, self._exchange.terms)
            self._group = sums if goes_on else None
            if not goes_on:
                add_rows(total, sums[None], True, None)

    def _add_group(self, total: Tensor, now: Round, rows: Tensor) -> None:
        """Add this group's microbatches for one owner in each group, and send each its sum."""
        exchange, size = self._exchange, self._exchange.group_size
        leader, left = exchange.rank // size * size, max(now.end - now.first, 0)
        members = rows.view(size, -1)[: max(left - leader, 0)]
        sums = rows.new_empty(len(rows) // size, len(total), dtype=torch.float32)
        if len(members):
            add_rows(sums.view(-1), members, False, exchange.checksums_of(leader, len(members)))
        groups = -(-left // size)
        exchange.transfer(
            sums, exchange.to_owners, lambda got: self.add_groups(total, now, got[:groups])
        )

    def add_groups(self, total: Tensor, now: Round, sums: Tensor) -> None:
        """Add a round that is made of whole groups, from their sums."""
        add_rows(total, sums, now.first > 0, None)
