"""Writes the running state in classic OLMo's unsharded format."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.reader import dtype_name
from olmo_resume.checkpoint.source import Description, Source, TensorSpec
from olmo_resume.compat.olmo.writer import write_unsharded
from olmo_resume.distributed.randomness import capture_rank
from olmo_resume.engine.transformer import TransformerEngine

log = logging.getLogger(__name__)


class LiveState(Source):
    """The running state, for rank 0 to read one tensor at a time while the others serve it."""

    def __init__(
        self, engine: TransformerEngine, description: Description, beat: Callable[[str], None]
    ) -> None:
        self._world, self._beat = engine.world, beat
        self.description, self._tensors = engine.contents(description)
        self._rank_states = self._world.gather(capture_rank(self._world.device))
        self.location, self.format = engine.config.save_folder, "live"
        self.specs = {n: TensorSpec(s.shape, dtype_name(s.local)) for n, s in self._tensors.items()}

    def rank_state(self, rank: int) -> bytes | None:
        return self._rank_states[rank] if rank < len(self._rank_states) else None

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._collect(*self._world.broadcast((name, start, stop))).cpu()

    def write(self, path: Path, head: Head) -> bool:
        """Collective. True on rank 0, if it has made the folder."""
        if self._world.rank:
            while (request := self._world.broadcast(None)) is not None:
                self._collect(*request)
            return False
        try:
            if path.exists():  # It is on this branch, so it is this state.
                return False
            write_unsharded(self, path, head)
            log.info("Saved %s.", path)
            return True
        finally:
            self._world.broadcast(None)

    def _collect(self, name: str, start: int, stop: int) -> Tensor:
        self._beat("unsharded save")
        shard = self._tensors[name]
        local = torch.atleast_1d(shard.local)
        rows = local.new_zeros((stop - start, *shard.shape[1:]), device=self._world.device)
        first = max(start, shard.first_row)
        last = min(stop, shard.first_row + len(local))
        if shard.primary and first < last:
            held = local[first - shard.first_row : last - shard.first_row]
            rows[first - start : last - start] = held
        # As integers: adding 0.0 would turn -0.0 to 0.0.
        dist.reduce(rows.view(-1).view(torch.uint8 if rows.itemsize < 4 else torch.int32), 0)
        return rows
