"""Digests of sharded tensors, computed on the device and independent of the sharding.

A digest is the sum, modulo 2**64, of each element's bits times an odd weight that is keyed by
the tensor's name, the row and the column. An odd weight cannot cancel a change to one element,
and two swapped elements go unseen with a chance below one in 2**32. It guards against accidents,
not forgery.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from olmo_resume.distributed.randomness import key_of
from olmo_resume.distributed.shards import Shard, elements_per_pass

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _odd_weights(key: int, start: int, count: int, device: torch.device) -> Tensor:
    """SplitMix64 of each position."""
    mixed = np.arange(start + 1, start + count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15 + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * factor
    return torch.from_numpy((mixed ^ (mixed >> 31) | 1).view(np.int64)).to(device)


class Digester:
    """Digests a fixed set of shards, as they are at each call."""

    def __init__(self, shards: Mapping[str, Shard], device: torch.device) -> None:
        self._device, self._pieces = device, []
        columns: dict[int, Tensor] = {}
        rows = [torch.empty(0, dtype=torch.int64, device=device)]
        for name, shard in shards.items():
            if not shard.primary or not shard.local.numel():
                continue
            width = math.prod(shard.shape[1:])
            bits = shard.local.to(device).view(-1, width)  # Adam keeps its count on the host.
            bits = bits.view(_INTEGER_OF_SIZE[bits.element_size()])
            if width not in columns:
                columns[width] = _odd_weights(key_of("column"), 0, width, device)
            rows.append(_odd_weights(key_of(name), shard.first_row, len(bits), device))
            pieces = bits.split(max(elements_per_pass(device) // width, 1))
            self._pieces += [(piece, columns[width]) for piece in pieces]
        self._row_weights = torch.cat(rows)

    def local(self) -> Tensor:
        """This rank's part, as an int64. The parts of all ranks add up to the digest."""
        rows = [piece.to(torch.int64, copy=True).mul_(w).sum(1) for piece, w in self._pieces]
        return (torch.cat(rows) * self._row_weights).sum() if rows else self._row_weights.sum()


def as_hex(*parts: object) -> str:
    return f"{key_of(*parts):016x}"
