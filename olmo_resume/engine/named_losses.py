"""Brings the named losses of a step's microbatches together, whatever ranks ran them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from olmo_resume.distributed.world import World
from olmo_resume.engine.measurement import exact_sum


class LossTable:
    """A row for each name, with a column for each instance, as the cross-entropy has.

    A name may come from only some microbatches, so unless the `names` are known, the ranks agree on
    the rows: on the host, with no wait for the device.
    """

    def __init__(self, world: World, names: Sequence[str] | None) -> None:
        self._world = world
        self._names = sorted(names or ())
        self._are_known = names is not None
        self._found: list[tuple[slice, dict[str, Tensor]]] = []

    def begin_step(self) -> None:
        self._found = []

    def note(self, instances: slice, values: dict[str, Tensor]) -> None:
        self._found.append((instances, values))

    def rows(self, size: int) -> Tensor:
        """Collective. This rank's values, and zeros for the others' to be added to."""
        own = {name for _, values in self._found for name in values}
        if not self._are_known and self._world.any(not own.issubset(self._names)):
            self._names = sorted(set(self._names).union(*self._world.gather(own)))
        rows = torch.zeros(len(self._names), size, device=self._world.device)
        for instances, values in self._found:
            for name, value in values.items():
                rows[self._names.index(name), instances] = value
        return rows

    def counts(self) -> list[int]:
        """For each row, how many of this rank's microbatches gave it."""
        return [sum(name in values for _, values in self._found) for name in self._names]

    def means(self, rows: np.ndarray, counts: Sequence[int]) -> dict[str, float]:
        """From all ranks' rows and counts."""
        return {
            name: exact_sum(row) / len(row)
            for name, row, count in zip(self._names, rows, counts, strict=True)
            if count
        }
