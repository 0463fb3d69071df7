"""One pass: it reads a gradient, its weight and both moments, and digests what it writes."""

import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from olmo_resume.kernels.digests_triton import weighted_bits
from olmo_resume.kernels.kernel import to_device
from olmo_resume.kernels.tiles import address, floats_at, launch_on_tiles, locate


@triton.jit
def _adamw(
    owners: tl.tensor,
    table: tl.tensor,
    digests: tl.tensor,
    numbers: tl.tensor,
    SELECTIVE: tl.constexpr,
    LINE: tl.constexpr,
) -> None:
    owner, line, rows, columns, at, inside = locate(owners, table, LINE)
    kept, step_size, spread_correction = (
        tl.load(numbers),
        tl.load(numbers + 1),
        tl.load(numbers + 2),
    )
    mean_gain, beta2, square_gain = tl.load(numbers + 3), tl.load(numbers + 4), tl.load(numbers + 5)
    eps, factor = tl.load(numbers + 6), tl.load(numbers + 7 + owner)

    gradient = tl.load(floats_at(line) + at, mask=inside, other=0.0) * factor
    weights, means, squares = floats_at(line + 1), floats_at(line + 2), floats_at(line + 3)
    old_weight = tl.load(weights + at, mask=inside, other=0.0)
    old_mean = tl.load(means + at, mask=inside, other=0.0)
    old_square = tl.load(squares + at, mask=inside, other=1.0)

    mean = old_mean + mean_gain * (gradient - old_mean)
    square = old_square * beta2 + square_gain * gradient * gradient
    spread = tl.sqrt_rn(square) * spread_correction + eps
    weight = old_weight * kept - step_size * tl.div_rn(mean, spread)
    if SELECTIVE:
        weight = tl.where(gradient == 0, old_weight, weight)
        mean = tl.where(gradient == 0, old_mean, mean)
        square = tl.where(gradient == 0, old_square, square)
    tl.store(weights + at, weight, mask=inside)
    tl.store(means + at, mean, mask=inside)
    tl.store(squares + at, square, mask=inside)

    rows += tl.load(line + 7)
    of_weights = weighted_bits(weight, inside, tl.load(line + 4), rows, columns)
    tl.atomic_add(digests, tl.sum(of_weights), sem="relaxed")
    of_moments = weighted_bits(mean, inside, tl.load(line + 5), rows, columns)
    of_moments += weighted_bits(square, inside, tl.load(line + 6), rows, columns)
    tl.atomic_add(digests + 1, tl.sum(of_moments), sem="relaxed")


def adamw_update(
    digests: Tensor,
    gradients: list[Tensor],
    state: list[Tensor],
    keys: list[int],
    first_rows: list[int],
    factors: list[float],
    settings: list[float],
    updates: int,
    selective: bool,
) -> None:
    (rate, decay, beta1, beta2, eps), count = settings, len(gradients)
    corrections = [rate / (1 - beta1 ** (updates + 1)), 1 / math.sqrt(1 - beta2 ** (updates + 1))]
    numbers = [1 - rate * decay, *corrections, 1 - beta1, beta2, 1 - beta2, eps, *factors]
    lines = [
        [*map(address, [gradient, *state[index::count]]), *keys[index::count], first_rows[index]]
        for index, gradient in enumerate(gradients)
    ]
    on_device = to_device(np.array(numbers, np.float32), digests.device)
    launch_on_tiles(_adamw, gradients, lines, digests, on_device, SELECTIVE=selective, num_warps=8)
