"""Digests of sharded tensors, computed on the device and independent of the sharding.

A digest is the sum, modulo 2**64, of each element's bits times an odd weight that is keyed by
the tensor's name, the row and the column. An odd weight cannot cancel a change to one element,
and two swapped elements go unseen with a chance below one in 2**32. It guards against accidents,
not forgery.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from olmo_resume.distributed.randomness import key_of
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.transfer import signed
from olmo_resume.kernels.digests import digest


def digest_key(name: str) -> int:
    return signed(key_of(name))


class Digester:
    """Digests a fixed set of shards, as they are at each call."""

    def __init__(self, shards: Mapping[str, Shard], device: torch.device) -> None:
        counted = {name: shard for name, shard in shards.items() if shard.primary}
        self._device, self._keys = device, [digest_key(name) for name in counted]
        self._tensors = [shard.local for shard in counted.values()]
        self._first_rows = [shard.first_row for shard in counted.values()]

    def local(self) -> Tensor:
        """This rank's part, as an int64. The parts of all ranks add up to the digest."""
        total = torch.zeros((), dtype=torch.int64, device=self._device)
        digest(total, self._tensors, self._keys, self._first_rows)
        return total


def as_hex(*parts: object) -> str:
    return f"{key_of(*parts):016x}"
