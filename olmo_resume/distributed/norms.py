"""Gradient norms as integer sums, which come out the same however a tensor is sharded.

Each tensor's squares are scaled so that its largest is just small enough for the whole sum to
fit an int64, then rounded and added. A tensor of 400M elements keeps 32 bits of that square.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.transfer import send
from olmo_resume.kernels.norms import fixed_point_squares, largest_exponents

_NOT_FINITE = 0xFF  # The exponent field of an fp32 infinity or NaN.
_LARGEST_SHIFT = 127


def square_sums(shards: Sequence[Shard]) -> tuple[Tensor, Tensor]:
    """This rank's fixed-point sum of squares for each fp32 tensor, and the exponents agreed on.

    Add the sums over all ranks, then pass both to `norms_from`. Nothing waits for the device.
    """
    device = shards[0].local.device
    held = [s.local if s.primary else s.local.new_empty(0) for s in shards]
    exponents = torch.empty(len(held), dtype=torch.int32, device=device)
    largest_exponents(exponents, held)
    dist.all_reduce(exponents, dist.ReduceOp.MAX)
    shifts = (send([_headroom(s) for s in shards], device) - exponents).clamp_(max=_LARGEST_SHIFT)
    scales = ((shifts.clamp_(min=-126) + 127).int() << 23).view(torch.float32)
    sums = torch.empty(len(held), dtype=torch.int64, device=device)
    fixed_point_squares(sums, held, scales)
    return sums, exponents.long()


def norms_from(
    shards: Sequence[Shard], sums: Sequence[int], exponents: Sequence[int]
) -> list[float]:
    """Each tensor's L2 norm, or NaN where it holds a value that is not finite."""
    return [
        math.nan
        if exponent == _NOT_FINITE
        else math.ldexp(math.sqrt(total), -min(_headroom(shard) - exponent, _LARGEST_SHIFT))
        for shard, total, exponent in zip(shards, sums, exponents, strict=True)
    ]


def total_norm(norms: Sequence[float]) -> float:
    return math.sqrt(math.fsum(norm * norm for norm in norms))


def clip_factor(norm: float, limit: float) -> float:
    """What to multiply a gradient of this norm by, to hold it to the limit."""
    return min(1.0, limit / (norm + 1e-6))


def _headroom(shard: Shard) -> int:
    """A value with exponent field e is below 2**(e - 126): shifted by this less e, it fits."""
    return (62 - shard.numel.bit_length()) // 2 + 126
