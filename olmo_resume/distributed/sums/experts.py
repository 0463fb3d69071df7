"""Adds the experts' gradients, which a rank computes for each microbatch of its set.

Each is one term of the ordered sum, in its microbatch's place, and goes to the ranks whose shards
have those experts. Where a set's microbatches are whole groups, only the groups' sums go.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from olmo_resume.distributed import collectives, marks
from olmo_resume.distributed.collectives import Background, Finish
from olmo_resume.distributed.experts import ExpertRanks
from olmo_resume.distributed.shards import shard_of
from olmo_resume.distributed.sums.ordered import Exchange, OrderedSum
from olmo_resume.distributed.sums.replicas import ReplicatedSum
from olmo_resume.errors import UserError
from olmo_resume.kernels.sums import add_rows


class ExpertSums:
    """Those of all of a model's stacks of experts.

    With no `exchange` the order of the sums is left to the layout, as the stock collectives leave
    it. `holders` are the ranks that have this rank's shards, one in each replica.
    """

    def __init__(
        self, ranks: ExpertRanks, exchange: Exchange | None, holders: dist.ProcessGroup | None
    ) -> None:
        self._ranks = ranks
        self._exchange = exchange
        self._holders = holders
        self._ordered: dict[Any, OrderedSum] = {}
        self._totals: dict[Any, Tensor] = {}  # Of the stacks that have had terms in this step.
        self._in_this_round = set[Any]()
        self._in_flight: list[Background] = []

    def add(self, gradients: Mapping[Any, Tensor]) -> None:
        """Collective. By stack: the served experts' gradients, for one microbatch after another."""
        if not self._in_this_round.isdisjoint(gradients):
            raise UserError(
                "expert_parallel needs each layer of experts to be called once in a pass, and the "
                "model calls one again. Set expert_parallel to 1."
            )
        self._wait()  # So that only one layer's terms are kept for a transfer.
        self._in_this_round.update(gradients)
        for stack, each in gradients.items():
            marks.note(each.view(self._ranks.size, -1, each.shape[-1]))
            start = partial(self._start, stack, each.view(self._ranks.size, -1))
            self._in_flight.append(Background(each.device, start))

    def begin_step(self) -> None:
        self._totals = {}

    def end_round(self) -> None:
        self._wait()
        self._in_this_round.clear()

    def end_step(self) -> None:
        """Give each stack that has had terms its `.grad`."""
        if self._exchange is not None:
            self._exchange.finish()
        for stack, total in self._totals.items():
            if self._exchange is None and self._holders is not None and len(total):
                dist.all_reduce(total, group=self._holders)
            weight = stack.weight
            weight.grad = DTensor.from_local(
                total.view(shard_of(weight).local.shape),
                weight.device_mesh,
                weight.placements,
                shape=weight.shape,
                stride=weight.stride(),
            )
        self._totals = {}

    def _wait(self) -> None:
        arrived, self._in_flight = self._in_flight, []
        for each in arrived:
            each.wait()

    def _start(self, stack: Any, terms: Tensor) -> Finish:
        shard = shard_of(stack.weight).local.view(-1)
        if self._exchange is None:
            rows, add = self._unordered(stack, shard, terms)
        else:
            rows, add = self._in_order(self._exchange, stack, shard, terms)
        received, arrive = self._send_to_holders(rows, stack.weight.shape, len(shard))

        def finish() -> None:
            arrive()
            if self._exchange is not None:
                self._exchange.advance()
            if len(shard):
                add(received)

        return finish

    def _unordered(
        self, stack: Any, shard: Tensor, terms: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """What to send, and what to do with the rows that arrive."""
        began = stack in self._totals
        if not began:
            self._totals[stack] = torch.empty_like(shard)
        if not self._ranks.serves_own_shard:
            terms = terms.sum(0, keepdim=True, dtype=torch.float32)
        return terms, lambda rows: add_rows(self._totals[stack], rows, began, None)

    def _in_order(
        self, exchange: Exchange, stack: Any, shard: Tensor, terms: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        if stack not in self._ordered:
            holders = self._holders
            self._ordered[stack] = (
                OrderedSum(exchange) if holders is None else ReplicatedSum(exchange, holders)
            )
        ordered = self._ordered[stack]
        now = exchange.now
        size = exchange.group_size
        total = self._totals[stack] = ordered.total_like(shard)
        if self._ranks.serves_own_shard or size == 1 or len(terms) % size:
            return terms, partial(ordered.add_terms, total, now)
        sums = terms.new_empty(len(terms) // size, terms.shape[1], dtype=torch.float32)
        first = exchange.rank - exchange.rank % len(terms)
        left = max(now.end - now.first, 0)
        for number, members in enumerate(terms.split(size)):
            leader = first + number * size
            if len(members := members[: max(left - leader, 0)]):
                add_rows(sums[number], members, False, exchange.checksums_of(leader, len(members)))
        groups = -(-left // size)
        return sums, lambda rows: ordered.add_groups(total, now, rows[:groups])

    def _send_to_holders(
        self, rows: Tensor, shape: torch.Size, shard_size: int
    ) -> tuple[Tensor, Finish]:
        """What will arrive: this rank's shard of each row of each set, in the sets' order."""
        ranks = self._ranks
        if ranks.serves_own_shard:
            return rows, lambda: None
        sets, columns = ranks.replica.size() // ranks.size, shape[1]
        received = rows.new_empty(sets, len(rows), shard_size // columns, columns)
        served = rows.unflatten(1, (-1, columns))
        holds, serves = ranks.overlaps(shape[0])
        sends = [(each.peer, served[:, each.served]) for each in serves]
        receives = [(each.peer, received[each.peer // ranks.size, :, each.held]) for each in holds]
        arrive = collectives.send_and_receive(sends, receives, ranks.replica)
        return received.view(sets * len(rows), shard_size), arrive
