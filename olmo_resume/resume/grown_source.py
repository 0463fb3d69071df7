"""Reads a checkpoint as if it had been saved with the larger vocabulary."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed.digests import Digester
from olmo_resume.distributed.packing import SPECS
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.model.init import rows_near
from olmo_resume.resume.growth import Grown, Growth, Holds

_ROWS_AT_ONCE = 1024
_LEVELS = 1 << 24  # From zero to a column's largest value. No sum of them overflows an int64.


class GrownSource(Source):
    """New weights start near the old ones' mean, and a built-in optimizer's new moments at zero.

    Other state starts at its own old rows' mean, since it may be a copy of the weights, as an EMA
    is. Only `load` can read it, which is collective.
    """

    def __init__(self, source: Source, growth: Growth, *, world: World, seed: int) -> None:
        self._source = source
        self._growth = growth
        self._world = world
        self._seed = seed
        self._new_rows: dict[str, Shard] = {}  # This rank's, as they are loaded.
        self.location, self.format = source.location, source.format
        self.specs = dict(source.specs) | {
            name: replace(source.specs[name], shape=each.shape)
            for name, each in growth.tensors.items()
        }
        parts = _with_new_shapes(source.description.parts, growth.tensors)
        self.description = replace(source.description, parts=parts)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        raise NotImplementedError("New rows are made from all ranks' old ones. Use load.")

    def rank_state(self, rank: int) -> bytes | None:
        return self._source.rank_state(rank)

    def load(self, targets: Mapping[str, Shard]) -> None:
        grown = {name: each for name, each in self._growth.tensors.items() if name in targets}
        old = {name: _before(targets[name], each.old_rows) for name, each in grown.items()}
        with self._world.raise_on_all_ranks():
            self._source.load({**targets, **old})
        for name, each in grown.items():
            new = self._new_rows[name] = _from(targets[name], each.old_rows)
            tokens = _before(old[name], self._growth.old_tokens or each.old_rows).local
            if each.holds is Holds.MOMENTS:
                new.local.zero_()
            elif each.holds is Holds.WEIGHTS:
                new.local.copy_(self._near_the_mean(name, tokens, new))
            else:
                new.local.copy_(_mean_row(tokens, self._world))

    def _near_the_mean(self, name: str, tokens: Tensor, new: Shard) -> Tensor:
        mean = _mean_row(tokens, self._world)
        spread = _mean_row(tokens, self._world, of=lambda rows: (rows - mean).abs())
        numbers = range(new.first_row, new.first_row + len(new.local))
        return rows_near(mean.cpu(), spread.cpu(), key=f"{self._seed}/{name}", numbers=numbers)

    def digests_of_new_rows(self) -> Tensor:
        """What they add to this rank's parts of the weights' and the optimizer's digests."""

        def digest(*kinds: Holds) -> Tensor:
            shards = {
                name: replace(shard, primary=True)  # Each replica digests its own copy.
                for name, shard in self._new_rows.items()
                if self._growth.tensors[name].holds in kinds
            }
            return Digester(shards, self._world.device).local()

        return torch.stack([digest(Holds.WEIGHTS), digest(Holds.MOMENTS, Holds.CUSTOM_STATE)])


def _before(shard: Shard, row: int) -> Shard:
    """This rank's share of the tensor that ends there."""
    local = shard.local[: max(row - shard.first_row, 0)]
    shape = (row, *shard.shape[1:])
    return replace(shard, local=local, shape=shape, first_row=min(shard.first_row, row))


def _from(shard: Shard, row: int) -> Shard:
    local = shard.local[max(row - shard.first_row, 0) :]
    return replace(shard, local=local, first_row=max(shard.first_row, row))


def _mean_row(
    local: Tensor, world: World, of: Callable[[Tensor], Tensor] = lambda rows: rows
) -> Tensor:
    """Over all ranks' rows, in float64. Collective.

    It adds integers, so no bit depends on how the rows are shared out, or on how many replicas
    hold them.
    """
    chunks = local.split(_ROWS_AT_ONCE) if len(local) else ()
    peak = torch.zeros(local.shape[1:], dtype=torch.float64, device=world.device)
    for chunk in chunks:
        peak = peak.maximum(of(chunk.to(peak)).abs().amax(0))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    level = peak.where(peak > 0, 1.0) / _LEVELS
    total = torch.zeros_like(peak, dtype=torch.int64)
    for chunk in chunks:
        total += (of(chunk.to(peak)) / level).round().long().sum(0)
    dist.all_reduce(total)
    count = sum(world.gather(len(local)))
    return (2 * total + count) // (2 * count) * level


def _with_new_shapes(value: Any, grown: Mapping[str, Grown]) -> Any:
    """Each part's outline describes its tensors, and room is made for them by that."""
    if not isinstance(value, dict):
        return value
    if SPECS not in value:
        return {key: _with_new_shapes(each, grown) for key, each in value.items()}
    specs = dict(value[SPECS])
    for name in specs.keys() & grown.keys():
        kept = {key: each for key, each in specs[name].items() if key != "strides"}
        specs[name] = kept | {"shape": list(grown[name].shape)}
    return value | {SPECS: specs}
