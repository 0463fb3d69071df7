"""Adds up what a step's microbatches gave to `add_count`, whatever ranks ran them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from olmo_resume.distributed.transfer import send
from olmo_resume.distributed.world import World
from olmo_resume.errors import UserError
from olmo_resume.model.counts import CountKey


class Counts(dict[str, Tensor]):
    """A step's, as int64 on the host. A name to which nothing was added reads as zero."""

    def __missing__(self, name: str) -> Tensor:
        return torch.zeros((), dtype=torch.int64)


class CountTable:
    """The counts that all ranks know of travel in the step's one all-reduce. A new one, which
    only some ranks may have met, costs that step an exchange on the host."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._shapes: dict[str, tuple[int, ...]] = {}

    def _unknown(self, own: Mapping[CountKey, Tensor]) -> list[CountKey]:
        return [key for key in own if key not in self._shapes.items()]

    def flatten(self, own: Mapping[CountKey, Tensor]) -> Tensor:
        """This rank's sums, after flags that say whether it has new counts and each known one."""
        device, known = self._world.device, self._shapes.items()
        flags = send([bool(self._unknown(own)), *(key in own for key in known)], device)
        values = [
            own[name, shape].flatten()
            if (name, shape) in own
            else flags.new_zeros(math.prod(shape))
            for name, shape in known
        ]
        return torch.cat([flags, *values])

    def totals(self, summed: Tensor, own: Mapping[CountKey, Tensor]) -> Counts:
        """Collective. `summed` is the sum of every rank's `flatten`."""
        sizes = [math.prod(shape) for shape in self._shapes.values()]
        has_new, added, *values = summed.split([1, len(sizes), *sizes])
        found = {
            (name, shape): each.reshape(shape).clone()
            for (name, shape), ranks, each in zip(
                self._shapes.items(), added.tolist(), values, strict=True
            )
            if ranks
        }
        if any(has_new.tolist()):
            for new in self._world.gather({key: own[key].cpu() for key in self._unknown(own)}):
                found |= {key: found.get(key, 0) + each for key, each in new.items()}
        counts = Counts()
        for name, shape in sorted(found):
            if name in counts:
                raise UserError(
                    f"add_count got the shapes {list(counts[name].shape)} and {list(shape)} for "
                    f"{name} in one step. Give it one shape, as bincount(minlength=...) does."
                )
            counts[name], self._shapes[name] = found[name, shape], shape
        return counts
