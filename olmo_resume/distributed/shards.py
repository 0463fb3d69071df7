"""One rank's rows of a tensor: the form in which state is updated, digested and saved."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """Rows `first_row` onwards of a tensor. A tensor with no dimensions is one row."""

    local: Tensor  # Contiguous, and possibly of no rows. Writing to it changes the state.
    shape: tuple[int, ...]  # Of the whole tensor.
    first_row: int = 0
    primary: bool = True  # Where several ranks hold these rows, one counts and saves them.
    replicas: int = 1  # Copies of the sharded tensor. Each lies on a run of consecutive ranks.

    @property
    def numel(self) -> int:
        """Elements in the whole tensor."""
        return math.prod(self.shape)

    def holding(self, local: Tensor) -> "Shard":
        """The same rows of another tensor of this shape."""
        return replace(self, local=local)


def shard_of(tensor: Tensor, rank: int = 0) -> Shard:
    """Describe a DTensor that is sharded by rows, or a plain tensor that every rank holds."""
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, DTensor):
        return Shard(tensor.detach(), tuple(tensor.shape), primary=rank == 0)
    mesh = tensor.device_mesh
    first_row = 0
    width = 1
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard(0) and axis == mesh.ndim - 1:
            index = mesh.get_local_rank(axis)
            width = mesh.size(axis)
            first_row = min(index * -(-tensor.shape[0] // width), tensor.shape[0])
        elif not placement.is_replicate():
            raise ValueError(f"Only tensors sharded by rows are supported, not {tensor.placements}")
    primary = dist.get_rank() < width
    replicas = dist.get_world_size() // width
    with torch.no_grad():
        return Shard(tensor.to_local().detach(), tuple(tensor.shape), first_row, primary, replicas)


def equal_share(shape: tuple[int, ...], dtype: torch.dtype, rank: int, ranks: int) -> Shard:
    """Room on the host for this rank's rows of a tensor that is only to be saved again."""
    rows = shape[0] if shape else 1
    each = -(-rows // ranks)
    first, stop = (min(number * each, rows) for number in (rank, rank + 1))
    local = torch.empty(stop - first, *shape[1:], dtype=dtype)
    return Shard(local, shape, first) if shape else Shard(local.squeeze(0), (), primary=rank == 0)


def share_out(tensors: Mapping[str, Shard], rank: int, ranks: int) -> dict[str, Shard]:
    """Make each tensor primary in the replica that has the least to save so far."""
    shared = {name: shard for name, shard in tensors.items() if shard.replicas > 1}
    replicas = min((shard.replicas for shard in shared.values()), default=1)
    loads = [(0, replica) for replica in range(replicas)]
    for name, shard in sorted(shared.items(), key=lambda item: (-item[1].numel, item[0])):
        load, replica = loads[0]
        heapq.heapreplace(loads, (load + shard.numel, replica))
        width = ranks // shard.replicas
        shared[name] = replace(shard, primary=rank // width == replica)
    return {**tensors, **shared}
