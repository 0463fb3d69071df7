"""The ordered sum under hybrid sharding, where only the sums of whole groups cross replicas.

A replica adds each of its groups as `ordered.py` does. The ranks that hold the same shard then
cut it into one slice each. Each adds the groups' sums for its slice, left to right, and after the
step's last wave they gather the slices. With one wave, that sends what an all-reduce would.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed import collectives
from olmo_resume.distributed.sums.ordered import Exchange, OrderedSum
from olmo_resume.distributed.sums.rounds import Round
from olmo_resume.kernels.sums import add_rows


class ReplicatedSum(OrderedSum):
    """`holders` are the ranks that hold this rank's shard, one in each replica."""

    def __init__(self, exchange: Exchange, holders: dist.ProcessGroup) -> None:
        super().__init__(exchange)
        self._holders = holders

    def _allocate_total(self, like: Tensor) -> Tensor:
        """A row for each group of a wave. The total, which comes last, takes the first row."""
        exchange, replicas = self._exchange, self._holders.size()
        groups, width = exchange.assignment.span // exchange.group_size, -(-len(like) // replicas)
        self._sums = like.new_zeros(groups, replicas * width, dtype=torch.float32)
        self._slice = self._sums.new_empty(width)
        return self._sums[0, : len(like)]

    def add_terms(self, total: Tensor, now: Round, rows: Tensor) -> None:
        for group, members, began, checksums in self._exchange.by_group(now, rows):
            add_rows(self._sums[group % len(self._sums), : len(total)], members, began, checksums)
        if now.ends_wave:
            self._trade(now)

    def add_groups(self, total: Tensor, now: Round, sums: Tensor) -> None:
        self._sums[: len(sums), : len(total)] = sums
        self._trade(now)

    def _trade(self, now: Round) -> None:
        """All replicas send as many rows as the first, so that no part is empty.

        Only a wave's last replicas can be short of groups. Their spare rows arrive last, and
        are dropped. The first replica's link, which the step waits for, sends no more for it.
        """
        exchange, replicas = self._exchange, self._holders.size()
        shares = [exchange.assignment.share(exchange.terms, now.wave, n) for n in range(replicas)]
        groups = [-(-len(share) // exchange.group_size) for share in shares]
        by_slice = self._sums[: groups[0]].unflatten(1, (replicas, -1)).transpose(0, 1)
        rows = by_slice.flatten(0, 1).contiguous()
        exchange.transfer(rows, self._holders, lambda got: self._add_wave(now, got[: sum(groups)]))

    def _add_wave(self, now: Round, sums: Tensor) -> None:
        add_rows(self._slice, sums, now.wave > 0, None)
        if now.ends_step:
            self._exchange.follow(
                collectives.all_gather(self._sums[0], self._slice, self._holders, background=True)
            )
