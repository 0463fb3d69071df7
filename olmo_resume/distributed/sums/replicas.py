"""The ordered sum under hybrid sharding, where only the sums of whole groups cross replicas.

A replica adds each of its groups as `ordered.py` does. The ranks that hold the same shard then
cut it into one slice each. Each adds the groups' sums for its slice, left to right, and after the
step's last wave they gather the slices. With one wave, that sends what an all-reduce would.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed.sums.ordered import Exchange, OrderedSum, Route
from olmo_resume.distributed.sums.rounds import Round
from olmo_resume.distributed.torch_versions import all_gather
from olmo_resume.kernels.sums import add_rows


class ReplicaExchange:
    """The ranks that hold this rank's shard, and a stream that lets a slow network fall behind."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.replica, self.replicas = group, group.rank(), group.size()
        self.device = torch.get_device_module(device)
        self.stream = self.device.Stream(priority=-1)
        if device.type == "cuda":  # As in `Exchange._connect`.
            rows = torch.zeros(self.replicas, (1 << 26) // self.replicas, device=device)
            dist.all_to_all_single(torch.empty_like(rows), rows, group=group)
            all_gather(rows.view(-1), rows[self.replica], group)
            torch.cuda.synchronize(device)

    def finish(self) -> None:
        self.device.current_stream().wait_stream(self.stream)


class ReplicatedSum(OrderedSum):
    def __init__(self, exchange: Exchange, across: ReplicaExchange) -> None:
        super().__init__(exchange)
        self._across = across
        self._traded = None  # An event, after which the groups' sums may be overwritten.

    def _allocate_total(self, like: Tensor) -> Tensor:
        """A row for each group of a wave. The total, which comes last, takes the first row."""
        exchange, replicas = self._exchange, self._across.replicas
        groups, width = exchange.assignment.span // exchange.group_size, -(-len(like) // replicas)
        self._sums = like.new_zeros(groups, replicas * width, dtype=torch.float32)
        self._slice = self._sums.new_empty(width)
        return self._sums[0, : len(like)]

    def _add_microbatches(self, total: Tensor, now: Round, rows: Tensor) -> None:
        self._wait_for_trade()
        for group, members, began, checksums in self._exchange.by_group(now, rows):
            add_rows(self._sums[group % len(self._sums), : len(total)], members, began, checksums)
        if now.ends_wave:
            self._trade(now)

    def _add_groups(self, total: Tensor, now: Round, sums: Tensor) -> None:
        self._wait_for_trade()
        self._sums[: len(sums), : len(total)] = sums
        self._trade(now)

    def _wait_for_trade(self) -> None:
        if self._traded is not None:
            self._across.device.current_stream().wait_event(self._traded)

    def _trade(self, now: Round) -> None:
        exchange, across = self._exchange, self._across
        shares = map(
            partial(exchange.assignment.share, exchange.terms, now.wave), range(across.replicas)
        )
        groups = [-(-len(share) // exchange.group_size) for share in shares]
        mine = groups[across.replica]
        across.stream.wait_stream(across.device.current_stream())
        with across.device.stream(across.stream):
            rows = self._sums[:mine].unflatten(1, (across.replicas, -1)).transpose(0, 1)
            route = Route(groups, [mine] * across.replicas, across.group)
            exchange.transfer(rows.flatten(0, 1).contiguous(), route, partial(self._add_wave, now))
            self._traded = across.stream.record_event()

    def _add_wave(self, now: Round, sums: Tensor) -> None:
        add_rows(self._slice, sums, now.wave > 0, None)
        if now.ends_step:
            gather = partial(all_gather, self._sums[0], self._slice)
            self._exchange.follow(gather(self._across.group, async_op=not sums.is_cuda))
