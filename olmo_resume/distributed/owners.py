"""Work on whole tensors that are held by rows: one rank gets each, and sends the rows back.

Bytes are only moved, and the work is given newly allocated tensors, so which rank is the owner
changes no bit.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from olmo_resume.distributed.shards import Shard

K = TypeVar("K")

_BYTES_PER_ROUND = 256 << 20  # What one owner receives at once, unless a single task is larger.


class Task(NamedTuple):
    """The same rows of some tensors of one shape and dtype. The result replaces the first's."""

    name: str
    rows: range
    shards: Sequence[Shard]
    owner: int

    @property
    def width(self) -> int:
        return math.prod(self.shards[0].shape[1:])


@dataclass(frozen=True)
class Owners:
    """The ranks that hold one copy of the model between them. By default, this process alone."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None
    primary: bool = True  # Of several copies, one is counted and saved.

    @classmethod
    def of(cls, mesh: DeviceMesh) -> Self:
        last, size = mesh.ndim - 1, mesh.size(mesh.ndim - 1)
        return cls(mesh.get_local_rank(last), size, mesh.get_group(last), dist.get_rank() < size)

    def assign(self, costs: Mapping[K, int]) -> dict[K, int]:
        """The dearest first, each to the rank that has least so far."""
        loads, owners = [(0, rank) for rank in range(self.size)], {}
        for key in sorted(costs, key=lambda key: -costs[key]):
            load, owners[key] = loads[0]
            heapq.heapreplace(loads, (load + costs[key], owners[key]))
        return owners

    def run(self, tasks: Sequence[Task], work: Callable[..., Tensor]) -> None:
        """Collective. Each task's owner calls `work(task, *whole_tensors)`."""
        rounds: dict[int, list[Task]] = defaultdict(list)
        numbers, filled = [0] * self.size, [0] * self.size
        for task in sorted(tasks, key=lambda task: (task.owner, -len(task.rows) * task.width)):
            size = len(task.shards) * len(task.rows) * task.width * task.shards[0].local.itemsize
            if filled[task.owner] and filled[task.owner] + size > _BYTES_PER_ROUND:
                numbers[task.owner], filled[task.owner] = numbers[task.owner] + 1, 0
            filled[task.owner] += size
            rounds[numbers[task.owner]].append(task)
        for _, together in sorted(rounds.items()):
            self._run_round(together, work)

    def _run_round(self, tasks: Sequence[Task], work: Callable[..., Tensor]) -> None:
        like, ranks = tasks[0].shards[0].local, range(self.size)
        own = [task for task in tasks if task.owner == self.rank]
        counts = [[len(self._rows(task, rank)) * task.width for task in own] for rank in ranks]
        held: list[list[Tensor]] = [[] for _ in ranks]  # This rank's rows, by their owner.
        targets: list[list[Tensor]] = [[] for _ in ranks]
        for task in tasks:
            rows = self._rows(task, self.rank)
            first = rows.start - task.shards[0].first_row
            pieces = [shard.local[first : first + len(rows)].view(-1) for shard in task.shards]
            held[task.owner] += pieces
            targets[task.owner].append(pieces[0])

        sizes = [
            [n for task, n in zip(own, row, strict=True) for _ in task.shards] for row in counts
        ]
        arrived = zip(*self._exchange(held, sizes, like), strict=True)
        results: list[list[Tensor]] = [[] for _ in ranks]
        for number, task in enumerate(own):
            shape = len(task.rows), *task.shards[0].shape[1:]
            result = work(task, *(torch.cat(next(arrived)).view(shape) for _ in task.shards))
            parts = result.reshape(-1).split([row[number] for row in counts])
            for rank, part in enumerate(parts):
                results[rank].append(part)
        del arrived

        sizes = [[len(piece) for piece in pieces] for pieces in targets]
        for pieces, found in zip(targets, self._exchange(results, sizes, like), strict=True):
            if pieces:
                torch._foreach_copy_(pieces, list(found))

    def _rows(self, task: Task, rank: int) -> range:
        """Those of the task's that FSDP gives this rank."""
        each = -(-task.shards[0].shape[0] // self.size)
        return range(max(task.rows.start, rank * each), min(task.rows.stop, (rank + 1) * each))

    def _exchange(
        self, pieces: list[list[Tensor]], sizes: list[list[int]], like: Tensor
    ) -> list[Sequence[Tensor]]:
        """Send each rank its pieces, and return those of these sizes that each sent here."""
        if self.size == 1:
            return list(pieces)
        kept, pieces = pieces[self.rank], list(pieces)
        pieces[self.rank] = []
        sends = [sum(map(len, each)) for each in pieces]
        receives = [0 if rank == self.rank else sum(each) for rank, each in enumerate(sizes)]
        sent = torch.cat([like.new_empty(0), *(piece for each in pieces for piece in each)])
        received = self._send_and_receive(sent, sends, receives)
        return [
            kept if rank == self.rank else part.split(sizes[rank]) if sizes[rank] else ()
            for rank, part in enumerate(received.split(receives))
        ]

    def _send_and_receive(self, sent: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        """An all-to-all among the pairs that have something to send.

        Ranks can far outnumber tasks, and torch's own would send each of them an empty message.
        """
        device = sent.device
        if dist.get_backend(self.group) == "gloo":  # As on a shared GPU. It sends only from hosts.
            sent = sent.cpu()
        received = sent.new_empty(sum(receives))
        parts = {dist.irecv: received.split(receives), dist.isend: sent.split(sends)}
        transfers = [
            dist.P2POp(transfer, part, group=self.group, group_peer=rank)
            for transfer, by_rank in parts.items()
            for rank, part in enumerate(by_rank)
            if len(part)
        ]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        return received.to(device)
