"""What a step's passes found, and the integers that the ranks add up for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from olmo_resume.data.batch import Batch, BatchTotals
from olmo_resume.engine.counts import Counts


@dataclass(frozen=True)
class Measurement:
    """What a step's forward and backward passes found. All ranks hold the same, but for `marks`."""

    loss: float
    z_loss: float
    instance_losses: np.ndarray  # Each instance's mean, in the order of the global batch.
    norms: dict[str, float]
    total_norm: float
    totals: BatchTotals
    data_digest: str
    flagged: bool  # Some rank has a request or an error to share.
    peak_bytes: int
    marks: tuple[Sequence[Tensor], ...]
    named_losses: dict[str, float] = field(default_factory=dict)  # What was given to `add_loss`.
    counts: Counts = field(default_factory=Counts)  # What was given to `add_count`.
    target_shares: np.ndarray | None = None  # Of each packed instance's positions, the targets.
    metrics: dict[str, Any] = field(default_factory=dict)  # The model's own entries in the row.

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, self.z_loss, self.total_norm)))

    def loss_of(self, instances: np.ndarray | slice = slice(None)) -> float:
        """Their mean: over the targets if they are packed, and otherwise over the positions."""
        losses, shares = self.instance_losses[instances], self.target_shares
        weight = len(losses) if shares is None else exact_sum(shares[instances])
        return exact_sum(losses) / weight if weight else 0.0


class BatchCounts(NamedTuple):
    """One rank's part of a batch, or the sum over all ranks. They travel as one flat list."""

    flags: int  # Ranks with a request or an error to share.
    digest: int
    totals: BatchTotals
    targets: list[int]  # Of each instance of the global batch, if they are packs.
    named_losses: list[int]  # How many microbatches gave each.

    @classmethod
    def of(
        cls,
        microbatches: Mapping[int, Batch],
        *,
        width: int,
        packs: int,
        flag: bool,
        named_losses: list[int],
    ) -> Self:
        """`packs` is the size of the global batch if it is packed, and otherwise 0."""
        batches = microbatches.values()
        each_kind = zip(BatchTotals(), *(batch.totals for batch in batches), strict=True)
        targets = [0] * packs
        if packs:
            for number, batch in microbatches.items():
                own = batch.targets_by_instance()
                targets[number * width : number * width + len(own)] = own
        return cls(
            flags=flag,
            digest=sum(batch.digest for batch in batches),
            totals=BatchTotals(*map(sum, each_kind)),
            targets=targets,
            named_losses=named_losses,
        )

    def flat(self) -> list[int]:
        return [self.flags, self.digest, *self.totals, *self.targets, *self.named_losses]

    @classmethod
    def from_flat(cls, values: list[int], *, packs: int) -> Self:
        flags, digest, *rest = values
        kinds = len(BatchTotals._fields)
        return cls(
            flags=flags,
            digest=digest,
            totals=BatchTotals(*rest[:kinds]),
            targets=rest[kinds : kinds + packs],
            named_losses=rest[kinds + packs :],
        )


def exact_sum(values: np.ndarray) -> float:
    """Rounded once, so that it has no order."""
    return math.fsum(values) if np.isfinite(values).all() else math.nan
