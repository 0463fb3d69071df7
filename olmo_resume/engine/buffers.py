"""Holds a model's saved buffers to one value on all ranks, since only rank 0's are saved."""

from collections.abc import Iterable

import torch
from torch import Tensor

from olmo_resume.distributed.digests import Digester
from olmo_resume.distributed.sharding import ShardedModel
from olmo_resume.distributed.shards import shard_of
from olmo_resume.engine.promise import Promise

_ADVICE = (
    "Each rank runs other microbatches, so a pass may keep nothing for the next. Count with "
    "add_count and change the buffer after the step, from the step's counts; put batch norm in "
    "eval(); or register a mere cache with persistent=False."
)


def _digests(model: ShardedModel) -> dict[str, Tensor]:
    return {
        name: Digester({name: shard_of(buffer.contiguous())}, model.world.device).local()
        for name, buffer in model.buffers.items()
    }


def _first_on_any_rank(model: ShardedModel, names: Iterable[str]) -> str:
    return min(name for each in model.world.gather(list(names)) for name in each)


class BufferWatch:
    """Made before a step's passes, to find a buffer that they change."""

    def __init__(self, model: ShardedModel, promise: Promise) -> None:
        self._model, self._promise = model, promise
        # The built-in model has none, and one finding is enough for a run that accepts it.
        self._watches = model.passes is not None and not promise.broken_by
        self._before = _digests(model) if self._watches else {}
        self._changed: dict[str, Tensor] = {}

    def changes(self) -> Tensor:
        """After the passes: how many this rank's have changed, with no wait for the device."""
        before, after = self._before, _digests(self._model) if self._watches else {}
        zero = torch.zeros(1, dtype=torch.int64, device=self._model.world.device)
        self._changed = {
            name: before.get(name, zero) != after.get(name, zero) for name in before | after
        }
        return sum(self._changed.values(), zero)

    def report(self) -> None:
        """Collective. Call it if some rank has found a change."""
        name = _first_on_any_rank(self._model, (n for n, yes in self._changed.items() if yes))
        self._promise.report(f"a pass changes the buffer model.{name}", _ADVICE)


def compare_buffers(model: ShardedModel, promise: Promise) -> None:
    """Collective. Code outside the passes may have given a rank its own values."""
    world = model.world
    if world.size == 1 or not world.any(bool(model.buffers)):
        return
    own = {name: int(digest) for name, digest in _digests(model).items()}
    first = world.broadcast(own)
    if world.any(own != first):
        name = _first_on_any_rank(model, (n for n in own | first if own.get(n) != first.get(n)))
        promise.report(
            f"the buffer model.{name} differs between ranks, and only rank 0's is saved",
            "Compute it from values that all ranks share.",
        )
