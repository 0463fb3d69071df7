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
from olmo_resume.config.roles import Role
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import ConfigError
from olmo_resume.optim.groups import Group
from olmo_resume.optim.rules import RuleState, UpdateInputs, WholeTensorRule

_SMALLEST_NORM = 1e-7
_SMALLEST_SIDE_WIDENED = 128


def orthogonalize(matrix: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """Bring a bf16 matrix's singular values near 1, by Newton-Schulz steps. It is overwritten."""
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


class Muon(WholeTensorRule):
    """Orthogonalizes each matrix in a weight by itself, as `Role.split` lists them.

    A weight of three or more dimensions is a stack, as of experts. A rank's rows of a stack are
    whole matrices, so they do not travel.
    """

    moment_names = ("momentum_buffer",)

    def __init__(
        self,
        config: OptimizerConfig,
        groups: Mapping[str, Group],
        *,
        shapes: Mapping[str, tuple[int, ...]],
        roles: Mapping[str, Role],
        owners: Owners,
        state: RuleState | None = None,
    ) -> None:
        self._config, self._groups = config, groups
        self._matrices = {
            name: _matrices_in(name, shape, group=groups[name], role=roles[name])
            for name, shape in shapes.items()
        }
        costs = {
            (name, rows): _operations(len(rows), shape[1])
            for name, shape in shapes.items()
            if len(shape) == 2
            for rows in self._matrices[name]
        }
        super().__init__(groups, costs=costs, owners=owners, state=state)

    def step(self, update: UpdateInputs) -> None:
        gradients = self.clipped_gradients(update)
        directions = {name: self._advance_momentum(name, each) for name, each in gradients.items()}
        travelling = {name: [each] for name, each in directions.items() if len(each.shape) == 2}
        self.run_at_owners(travelling, lambda _, matrix: self._orthogonalize(matrix))
        for name, direction in directions.items():
            if name not in travelling:
                self._orthogonalize_stack(name, direction.local)
            self._apply(name, update.weights[name], direction, update.learning_rates[name])

    def _advance_momentum(self, name: str, gradient: Shard) -> Shard:
        """Return what is to be orthogonalized."""
        config, momentum = self._config, self.moments[f"momentum_buffer/{name}"].local
        momentum.lerp_(gradient.local, 1 - config.momentum)
        ahead = gradient.local.lerp_(momentum, config.momentum) if config.nesterov else momentum
        return gradient.holding(ahead.bfloat16())

    def _orthogonalize(self, matrix: Tensor) -> Tensor:
        return orthogonalize(matrix, self._config.ns_coefficients, self._config.ns_steps)

    def _orthogonalize_stack(self, name: str, stack: Tensor) -> None:
        for layer in stack.flatten(0, -3):
            for rows in self._matrices[name]:
                matrix = layer[rows.start : rows.stop]
                matrix.copy_(self._orthogonalize(matrix.clone()))

    def _apply(self, name: str, weight: Shard, direction: Shard, rate: float) -> None:
        weight.local.mul_(1 - rate * self._groups[name].weight_decay)
        first_row = weight.first_row if len(weight.shape) == 2 else 0
        for rows in self._matrices[name]:
            held = slice(max(rows.start - first_row, 0), max(rows.stop - first_row, 0))
            if not held.stop or held.start >= weight.local.shape[-2]:  # Other ranks hold it all.
                continue
            scale = rate * rate_factor(self._config.adjust_lr_fn, len(rows), weight.shape[-1])
            # Products and sums are kept apart, so that no kernel can fuse them in its body alone.
            weight.local[..., held, :].sub_(direction.local[..., held, :].float().mul_(scale))


def _matrices_in(name: str, shape: tuple[int, ...], *, group: Group, role: Role) -> list[range]:
    """The rows of each. In a stack, those within each of its layers."""
    if len(shape) < 2:
        raise ConfigError(
            f"optimizer.groups gives {name} to Muon, which needs a matrix, and its shape is "
            f"{list(shape)}. Narrow the pattern."
        )
    heights = role.split or (shape[-2],)
    if shares := group.split:
        if len(shape) > 2 or any(shape[0] * share % sum(shares) for share in shares):
            raise ConfigError(
                f"optimizer.groups cannot split the rows of {name}, of shape {list(shape)}, as "
                f"{list(shares)}. Give shares that divide them, or narrow the pattern."
            )
        heights = tuple(shape[0] * share // sum(shares) for share in shares)
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(heights)])]


def _operations(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return short * short * (2 * long + short)
