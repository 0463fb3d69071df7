"""The digests of a step's state, and the check that replicas hold the same."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed.digests import as_hex
from olmo_resume.distributed.transfer import Fetch, signed
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError
from olmo_resume.launch.watchdog import name_ranks


class Digests:
    """Those of the weights and the optimizer, on their way to the host.

    `local` is this rank's part of each, whichever of the `replicas` it belongs to.
    """

    def __init__(
        self, local: Tensor, optimizer_state: dict[str, Any], world: World, replicas: int
    ) -> None:
        self.local, self._optimizer_state = local, optimizer_state
        self._hosts, self._width = world.hosts, world.size // replicas
        table = local.new_zeros(world.size, len(local))
        table[world.rank] = local
        dist.all_reduce(table)
        self._table = Fetch(table)

    def get(self) -> dict[str, str]:
        """Every rank raises alike if replicas differ, before their state can be saved."""
        parts = [tuple(row) for row in self._table.get().tolist()]
        if ranks := outvoted(parts, self._width):
            raise OlmoResumeError(
                f"Replicas hold different weights or optimizer state: see "
                f"{name_ranks(ranks, self._hosts)}. An update or the memory went wrong there, and "
                "nothing of it was saved. Start the job again, without that host if it recurs."
            )
        weights, moments = (signed(sum(each)) for each in zip(*parts[: self._width], strict=True))
        return {"weights": as_hex(weights), "optimizer": as_hex(moments, self._optimizer_state)}


def outvoted(parts: Sequence[object], width: int) -> list[int]:
    """The ranks whose part is not that of most holders of the same shard. A tie names them all."""
    ranks = []
    for first in range(width if width < len(parts) else 0):
        votes, holders = Counter(parts[first::width]), range(first, len(parts), width)
        ranks += [rank for rank in holders if 2 * votes[parts[rank]] <= len(holders)]
    return sorted(ranks)
