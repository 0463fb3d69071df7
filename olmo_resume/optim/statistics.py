"""OLMo's per-parameter metrics. They are for dashboards, and steer nothing."""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.transfer import Fetch
from olmo_resume.optim.optimizer import Optimizer


def _summary(shard: Shard) -> Tensor:
    """Largest and negated smallest magnitude, then sum, sum of squares and sum of magnitudes."""
    values = shard.local
    if not values.numel() or not shard.primary:
        return torch.cat([values.new_full((2,), -math.inf), values.new_zeros(3)])
    magnitudes = values.abs()
    low, high = magnitudes.aminmax()
    return torch.stack([high, -low, values.sum(), values.norm().square(), magnitudes.sum()])


class ParameterStatistics:
    """Made before the update, and read later, so that no step waits for it."""

    def __init__(
        self,
        optimizer: Optimizer,
        gradients: Mapping[str, Shard],
        factors: Mapping[str, float],
        learning_rate: float,
        loss_scale: float,
    ) -> None:
        self._lion = optimizer.config.name == "lionw" and not optimizer.config.custom
        self._units = {"grad": 1 / loss_scale, "step": learning_rate}
        self._sizes, summaries = {}, []
        for key, shard in self._tensors(optimizer, gradients, factors):
            self._sizes[key] = shard.numel
            summaries.append(_summary(shard))
        extremes, sums = (part.contiguous() for part in torch.stack(summaries).split([2, 3], 1))
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        dist.all_reduce(sums)
        self._table = Fetch(torch.cat([extremes, sums], 1))

    def _tensors(
        self, optimizer: Optimizer, gradients: Mapping[str, Shard], factors: Mapping[str, float]
    ) -> Iterator[tuple[str, Shard]]:
        for name, gradient in gradients.items():
            yield f"grad/{name}", gradient
            yield f"param/{name}", optimizer.parameters[name]
            if optimizer.config.record_update_metrics:
                direction = optimizer.direction(name, gradient.local * factors[name])
                if direction is not None:
                    yield f"step/{name}", gradient.holding(direction)
        if not self._lion:
            yield from optimizer.moments.items()

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        squares = 0.0
        magnitudes = 0.0
        elements = 0
        for (key, size), row in zip(self._sizes.items(), self._table.get().tolist(), strict=True):
            high, negated_low, total, square, magnitude = row
            family = key.partition("/")[0]
            values = {"max": high, "norm": math.sqrt(square)}
            if family != "step":
                values |= {"min": -negated_low, "avg": total / size}
            elif self._lion:
                squares, magnitudes = squares + square, magnitudes + magnitude
                elements += size
                continue
            unit = self._units.get(family, 1.0)
            metrics |= {f"optim/{key}.{kind}": value * unit for kind, value in values.items()}
        if squares:
            metrics["optim/update_cos_sim"] = magnitudes / math.sqrt(squares * elements)
        return metrics
