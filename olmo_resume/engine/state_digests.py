"""The digests of a step's state, and the checks that memory and replicas still hold it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed.digests import as_hex
from olmo_resume.distributed.names import name_ranks
from olmo_resume.distributed.transfer import Fetch, signed
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError


class HardwareFault(OlmoResumeError):
    """Something that sound hardware cannot do. All ranks raise it alike."""

    def __init__(self, detail: str, ranks: Sequence[int] = (), step: int | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.ranks = list(ranks)
        self.step = step

    def __str__(self) -> str:
        return (
            f"A hardware fault: {self.detail}. Nothing of it was saved. Start the job again, "
            "without that host if it recurs."
        )


class Digests:
    """Those of the weights and the optimizer, on their way to the host.

    `local` is this rank's part of each, whichever of the `replicas` it belongs to.
    `spoiled` is not zero if this rank's state had changed by itself on the way here.
    """

    def __init__(
        self,
        local: Tensor,
        spoiled: Tensor,
        optimizer_state: dict[str, Any],
        world: World,
        replicas: int,
    ) -> None:
        self.local, self._optimizer_state = local, optimizer_state
        self._hosts, self._width = world.hosts, world.size // replicas
        table = local.new_zeros(world.size, len(local) + 1)
        table[world.rank] = torch.cat([local, spoiled.view(1)])
        dist.all_reduce(table)
        self._table = Fetch(table)

    def get(self) -> dict[str, str]:
        """Raise `HardwareFault` for a state that is wrong, before it can be logged or saved."""
        table = self._table.get().tolist()
        if ranks := [rank for rank, row in enumerate(table) if row[-1]]:
            where = name_ranks(ranks, self._hosts)
            raise HardwareFault(f"the state changed in the memory of {where}", ranks)
        parts = [tuple(row[:-1]) for row in table]
        if ranks := outvoted(parts, self._width):
            where = name_ranks(ranks, self._hosts)
            raise HardwareFault(f"replicas hold different states: see {where}", ranks)
        weights, moments = (signed(sum(each)) for each in zip(*parts[: self._width], strict=True))
        return {"weights": as_hex(weights), "optimizer": as_hex(moments, self._optimizer_state)}


def outvoted(parts: Sequence[object], width: int) -> list[int]:
    """The ranks whose part is not that of most holders of the same shard. A tie names them all."""
    ranks = []
    for first in range(width if width < len(parts) else 0):
        votes = Counter(parts[first::width])
        holders = range(first, len(parts), width)
        ranks += [rank for rank in holders if 2 * votes[parts[rank]] <= len(holders)]
    return sorted(ranks)
