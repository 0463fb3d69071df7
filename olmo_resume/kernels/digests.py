"""The sum, modulo 2**64, of each element's bits times an odd weight for its row and its column."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from olmo_resume.kernels.kernel import elements_per_pass, kernel, noise

COLUMN_KEY = 8414611525910609577  # `key_of("column")`, as an int64.
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@kernel("total")
def digest(total: Tensor, tensors: list[Tensor], keys: list[int], first_rows: list[int]) -> None:
    """Add the tensors' digests to an int64. Each is the rows from `first_row` on of a whole."""
    device = total.device
    sums = []
    row_weights = []
    for tensor, key, first_row in zip(tensors, keys, first_rows, strict=True):
        if not tensor.numel():
            continue
        width = math.prod(tensor.shape[1:])
        bits = tensor.to(device).view(-1, width)  # Adam keeps its count on the host.
        bits = bits.view(_INTEGER_OF_SIZE[bits.element_size()])
        sums.append(_weighted_rows(bits, _odd_weights(COLUMN_KEY, 0, width, device)))
        row_weights.append(_odd_weights(key, first_row, len(bits), device))
    if sums:
        total.add_((torch.cat(sums) * torch.cat(row_weights)).sum())


def _weighted_rows(bits: Tensor, weights: Tensor) -> Tensor:
    if bits.is_cpu:  # NumPy widens, multiplies and adds in one pass: twice as fast.
        return torch.from_numpy(np.einsum("rc,c->r", bits.numpy(), weights.numpy()))
    pieces = bits.split(max(elements_per_pass(bits.device) // len(weights), 1))
    return torch.cat([piece.to(torch.int64, copy=True).mul_(weights).sum(1) for piece in pieces])


@functools.cache
def _odd_weights(key: int, start: int, count: int, device: torch.device) -> Tensor:
    """SplitMix64 of each position."""
    places = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    mixed = places * 0x9E3779B97F4A7C15 + key % (1 << 64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * factor
    return torch.from_numpy((mixed ^ (mixed >> 31) | 1).view(np.int64)).to(device)


def check(device: torch.device) -> None:
    tensors = [noise(device, *shape) for shape in ((9, 300), (0, 4), (13,), (2, 3, 5), ())]
    tensors.append(noise(device, 3, 2).bfloat16())
    keys, first_rows = [-5, 1, 1 << 62, -(1 << 63), 7, 8], [0, 9, 1 << 33, 4, 0, 1]
    digest.compare(
        lambda: (torch.ones((), dtype=torch.int64, device=device), tensors, keys, first_rows)
    )
