"""Finds the buffers that a checkpoint cannot bring back: it holds only rank 0's saved ones."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from olmo_resume.distributed.digests import Digester
from olmo_resume.distributed.sharding import ShardedModel
from olmo_resume.distributed.shards import shard_of
from olmo_resume.engine import fingerprints
from olmo_resume.engine.promise import Promise

_ADVICE = (
    "Each rank runs other microbatches, so a pass may keep nothing for the next. Count with "
    "add_count and change the buffer after the step, from the step's counts; put batch norm in "
    "eval(); or register a mere cache with persistent=False."
)
_STEPS_WATCHED = 4  # Of each job. A look at the caches waits for the device.


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Whatever a pass does to the buffers that are saved, they end as they began."""
    kept = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
    try:
        yield
    finally:
        with torch.no_grad():
            for module, name, buffer, values in kept:
                module._buffers[name] = buffer.copy_(values)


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
        # A regular model changes none, and one finding is enough for a run that accepts it.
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


class CacheWatch:
    """For a model that cannot be tried before it is trained. A non-persistent buffer may be filled,
    and may grow. One that gets other values in two steps running is no cache."""

    def __init__(self, model: ShardedModel, promise: Promise) -> None:
        self._model = model
        self._promise = promise
        self._steps = 0
        self._changed_last = set[str]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Collective, around a step's passes."""
        self._steps += 1
        if self._steps > _STEPS_WATCHED:
            yield
            return
        before = self._contents()
        yield
        after = self._contents()
        changed = {key[0] for key in before.keys() & after.keys() if before[key] != after[key]}
        again, self._changed_last = changed & self._changed_last, changed
        if self._model.world.any(bool(again)):
            name = _first_on_any_rank(self._model, again)
            self._promise.report(
                f"every step changes the non-persistent buffer model.{name}",
                "A pass may keep nothing for the next. Count with add_count, and keep state in a "
                "part that you pass to restore.",
            )

    def _contents(self) -> dict[tuple[str, torch.Size], fingerprints.Fingerprints]:
        unsaved = self._model.unsaved_buffers
        return {
            (name, buffer.shape): fingerprints.of_attributes("model", {name: buffer})
            for name, buffer in self._model.module.named_buffers()
            if name in unsaved
        }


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
