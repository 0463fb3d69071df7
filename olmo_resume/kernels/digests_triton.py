"""One launch for all tensors. The weights are worked out in registers, not read."""

import triton
import triton.language as tl
from torch import Tensor

from olmo_resume.kernels import digests
from olmo_resume.kernels.tiles import address, floats_at, launch_on_tiles, locate

_COLUMN_KEY = tl.constexpr(digests.COLUMN_KEY % (1 << 64))


@triton.jit
def _odd_weights(key: tl.tensor, places: tl.tensor) -> tl.tensor:
    mixed = (places + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return ((mixed ^ (mixed >> 31)) | 1).to(tl.int64)


@triton.jit
def weighted_bits(
    values: tl.tensor, inside: tl.tensor, key: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Each element's term of the digest. `rows` count from the start of the whole tensor."""
    bits = tl.where(inside, values.to(tl.int32, bitcast=True), 0).to(tl.int64)
    return bits * _odd_weights(_COLUMN_KEY, columns) * _odd_weights(key.to(tl.uint64), rows)


@triton.jit
def _digest(owners: tl.tensor, table: tl.tensor, total: tl.tensor, LINE: tl.constexpr) -> None:
    _, line, rows, columns, at, inside = locate(owners, table, LINE)
    values = tl.load(floats_at(line) + at, mask=inside)
    terms = weighted_bits(values, inside, tl.load(line + 1), tl.load(line + 2) + rows, columns)
    tl.atomic_add(total, tl.sum(terms), sem="relaxed")


def digest(total: Tensor, tensors: list[Tensor], keys: list[int], first_rows: list[int]) -> None:
    tiled, lines = [], []
    for tensor, key, first_row in zip(tensors, keys, first_rows, strict=True):
        if tensor.element_size() == 4 and tensor.device == total.device:
            tiled.append(tensor)
            lines.append([address(tensor), key, first_row])
        else:  # A count or a buffer of a user's own.
            digests.digest.plain(total, [tensor], [key], [first_row])
    launch_on_tiles(_digest, tiled, lines, total)
