"""One rank's rows of a tensor: the form in which state is updated, digested and saved."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """Rows `first_row` onwards of a tensor. A tensor with no dimensions is one row."""

    local: Tensor  # Contiguous, and possibly of no rows. Writing to it changes the state.
    shape: tuple[int, ...]  # Of the whole tensor.
    first_row: int = 0
    primary: bool = True  # Where several ranks hold these rows, one counts and saves them.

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
    mesh, first_row, primary = tensor.device_mesh, 0, True
    for axis, placement in enumerate(tensor.placements):
        index = mesh.get_local_rank(axis)
        if placement.is_replicate():
            primary = primary and index == 0
        elif placement.is_shard(0) and axis == mesh.ndim - 1:
            first_row = min(index * -(-tensor.shape[0] // mesh.size(axis)), tensor.shape[0])
        else:
            raise ValueError(f"Only tensors sharded by rows are supported, not {tensor.placements}")
    with torch.no_grad():
        return Shard(tensor.to_local().detach(), tuple(tensor.shape), first_row, primary)
