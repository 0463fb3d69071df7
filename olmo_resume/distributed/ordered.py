"""Adds the gradients of a step's microbatches in one order, whatever ranks computed them.

FSDP2's reduce-scatter is replaced by an all-to-all and an fp32 sum on each shard's owner:
microbatches left to right within groups, then the groups left to right. Where every node holds
whole groups, they are added inside the node first, which gives the same bits and sends between
nodes what a ring would.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed.world import World


def nodes_hold_whole_groups(nodes: Sequence[int], group_size: int) -> bool:
    """Whether the node-local stage is possible, and has anything to save."""
    groups = [nodes[first : first + group_size] for first in range(0, len(nodes), group_size)]
    whole = all(len(group) == group_size and len(set(group)) == 1 for group in groups)
    return whole and group_size > 1 and len(set(nodes)) > 1


class Exchange:
    """What the sums of all of a model's units share: the round, and one transfer in flight."""

    def __init__(self, world: World, group_size: int) -> None:
        self.rank, self.ranks, self.group_size = world.rank, world.size, group_size
        self.first = 0  # The microbatch that rank 0 holds in this round.
        self.microbatches = 1
        self.checksums: list[Tensor] | None = None  # Of what this rank sent, if wanted.
        self._in_flight: tuple[Any, Callable[[], None]] | None = None
        self.within_group: Any = None
        self.across_groups: Any = None
        if nodes_hold_whole_groups(world.nodes, group_size):
            table = [list(range(r, r + group_size)) for r in range(0, self.ranks, group_size)]
            lanes = [list(lane) for lane in zip(*table, strict=True)]
            self.within_group = dist.new_subgroups_by_enumeration(table, world.timeout)[0]
            self.across_groups = dist.new_subgroups_by_enumeration(lanes, world.timeout)[0]
        if world.device.type == "cuda" and self.ranks > 1:
            self._connect(world.device)

    def _connect(self, device: torch.device) -> None:
        """NCCL connects peers on first use: better now than beside a backward pass's gathers."""
        for group in dict.fromkeys([self.within_group, self.across_groups]):
            peers = dist.get_world_size(group)
            rows = torch.zeros(peers, min(1 << 20, (1 << 26) // peers), device=device)
            dist.all_to_all_single(torch.empty_like(rows), rows, group=group)
        torch.cuda.synchronize(device)

    def note(self, gradient: Tensor) -> None:
        if self.checksums is not None:
            self.checksums.append(gradient.view(torch.int32).sum(dtype=torch.int32))

    def transfer(self, rows: Tensor, group: Any, then: Callable[[Tensor], None]) -> None:
        """Send row i to the group's rank i, and hand on what arrives, behind the backward pass."""
        self.finish()
        received = torch.empty_like(rows)
        work = dist.all_to_all_single(received, rows, group=group, async_op=True)
        self._in_flight = (work, lambda: then(received))
        if rows.is_cuda:
            self.finish()  # This only orders FSDP's side stream: the backward pass runs on.

    def finish(self) -> None:
        if self._in_flight is not None:
            (work, then), self._in_flight = self._in_flight, None
            work.wait()
            then()


class OrderedSum:
    """Stands in for the reduce-scatter of one FSDP2 unit."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._total: Tensor | None = None
        self._group: Tensor | None = None  # A group's sum, while the group spans rounds.

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        exchange, first = self._exchange, self._exchange.first
        exchange.note(input_tensor)
        total = self._expose_total(output_tensor)
        rows = input_tensor.view(exchange.ranks, -1)
        if exchange.within_group is None:
            exchange.transfer(rows, group, lambda got: self._add_microbatches(total, got, first))
        else:
            exchange.transfer(
                self._add_within_group(rows, first),
                exchange.across_groups,
                lambda got: self._add_groups(total, got, first),
            )

    def on_one_rank(self, gradient: Tensor) -> None:
        """FSDP2 skips the collective on one rank, but still calls its all-reduce hook."""
        if gradient.is_cuda:
            gradient.record_stream(torch.cuda.current_stream())  # Its memory is let go below.
        rows = gradient.detach()[None]
        self._exchange.note(rows)
        self._add_microbatches(self._expose_total(gradient), rows, self._exchange.first)

    def _expose_total(self, output: Tensor) -> Tensor:
        """Point FSDP2's output, which it cuts into `.grad` views, at the running total."""
        if self._total is None:
            self._total = torch.empty_like(output)
        output.set_(self._total)  # type: ignore[call-overload]
        return self._total

    def _add_microbatches(self, total: Tensor, rows: Tensor, first: int) -> None:
        size, count = self._exchange.group_size, self._exchange.microbatches
        # Rows past the count come from ranks that had no microbatch left.
        for index, row in zip(range(first, count), rows, strict=False):
            if index < size:
                total.add_(row) if index else total.copy_(row)
                continue
            self._group = row.clone() if self._group is None else self._group.add_(row)
            if index % size == size - 1 or index == count - 1:
                total.add_(self._group)
                self._group = None

    def _add_within_group(self, rows: Tensor, first: int) -> Tensor:
        """Return this group's sum for each owner that has this rank's place in its own group."""
        exchange, size = self._exchange, self._exchange.group_size
        outgoing = rows.view(exchange.ranks // size, size, -1).transpose(0, 1).contiguous()
        received = torch.empty_like(outgoing)
        dist.all_to_all_single(received, outgoing, group=exchange.within_group)
        del outgoing
        present = exchange.microbatches - first - exchange.rank // size * size
        sums = received[0].clone()
        for row in received[1 : max(present, 1)]:
            sums.add_(row)
        return sums

    def _add_groups(self, total: Tensor, rows: Tensor, first: int) -> None:
        starts = range(first, self._exchange.microbatches, self._exchange.group_size)
        for index, row in zip(starts, rows, strict=False):
            total.add_(row) if index else total.copy_(row)
