"""Muon, with the arithmetic of `torch.optim.Muon`.

Its momentum is elementwise, so it stays sharded as Adam's moments are. Only the orthogonalization
needs a whole matrix, which travels to its owner and back in the bf16 that it is computed in.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from olmo_resume.config import OptimizerConfig
from olmo_resume.distributed.owners import Owners, Task
from olmo_resume.distributed.shards import Shard

_SMALLEST_NORM = 1e-7
_SMALLEST_SIDE_WIDENED = 128


def orthogonalize(matrix: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """Bring a bf16 matrix's singular values near 1, by Newton-Schulz steps. It is spent."""
    linear, cubic, quintic = coefficients
    tall = len(matrix) > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide.div_(wide.norm().clamp(min=_SMALLEST_NORM))
    # Most CPUs multiply far faster in fp32. Each product is rounded to bf16 all the same.
    if wide.is_cpu and len(wide) >= _SMALLEST_SIDE_WIDENED:
        wide = wide.float()

    def rounded(product: Tensor) -> Tensor:
        return product.bfloat16().to(product.dtype)

    for _ in range(steps):
        gram = rounded(wide @ wide.T)
        polynomial = rounded(torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        wide = rounded(torch.addmm(wide, polynomial, wide, beta=linear))
    return (wide.T if tall else wide).bfloat16()


def rate_factor(adjust_lr_fn: str | None, rows: int, columns: int) -> float:
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


class Muon:
    """`splits` has the heights of the matrices in each fused weight. A weight of three or more
    dimensions is a stack of matrices, as experts are."""

    def __init__(
        self,
        config: OptimizerConfig,
        shapes: Mapping[str, tuple[int, ...]],
        splits: Mapping[str, Sequence[int]],
        owners: Owners,
    ) -> None:
        self._config, self._owners = config, owners
        self._blocks = {
            name: [range(*ends) for ends in pairwise([0, *accumulate(splits[name] or shape[:1])])]
            for name, shape in shapes.items()
            if len(shape) == 2
        }
        self._owner_of = owners.assign(
            {
                (name, rows): _operations(len(rows), shapes[name][1])
                for name, blocks in self._blocks.items()
                for rows in blocks
            }
        )

    def directions(
        self, gradients: Mapping[str, Shard], momenta: Mapping[str, Shard]
    ) -> dict[str, Shard]:
        """Collective. Advance the momenta, and return this rank's rows of each update."""
        config, found = self._config, {}
        for name, gradient in gradients.items():
            momentum = momenta[name].local.lerp_(gradient.local, 1 - config.momentum)
            ahead = gradient.local.lerp_(momentum, config.momentum) if config.nesterov else momentum
            found[name] = gradient.holding(ahead.bfloat16())
        tasks = [
            Task(name, rows, [shard], self._owner_of[name, rows])
            for name, shard in found.items()
            for rows in self._blocks.get(name, ())
        ]
        self._owners.run(tasks, lambda _, matrix: self._orthogonalize(matrix))
        for name, shard in found.items():
            if name not in self._blocks:  # Each rank's rows of a stack are whole matrices.
                for matrix in shard.local.flatten(0, -3):
                    matrix.copy_(self._orthogonalize(matrix.clone()))
        return found

    def apply(self, name: str, weight: Shard, direction: Shard, rate: float, decay: float) -> None:
        height, columns = weight.shape[-2:]
        weight.local.mul_(1 - rate * decay)
        for rows in self._blocks.get(name) or [range(weight.shape[0])]:
            held = slice(*(max(row - weight.first_row, 0) for row in (rows.start, rows.stop)))
            size = len(rows) if name in self._blocks else height
            scale = rate * rate_factor(self._config.adjust_lr_fn, size, columns)
            # Products and sums are kept apart, so that no kernel can fuse them in its body alone.
            weight.local[held].sub_(direction.local[held].float().mul_(scale))

    def _orthogonalize(self, matrix: Tensor) -> Tensor:
        return orthogonalize(matrix, self._config.ns_coefficients, self._config.ns_steps)


def _operations(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return short * short * (2 * long + short)
