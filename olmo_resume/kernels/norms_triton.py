"""One launch for each pass. Atomic maxima and sums of integers are the same in any order."""

import triton
import triton.language as tl
from torch import Tensor

from olmo_resume.kernels.tiles import address, floats_at, launch_on_tiles, locate


@triton.jit
def _exponents(owners: tl.tensor, table: tl.tensor, out: tl.tensor, LINE: tl.constexpr) -> None:
    owner, line, _, _, at, inside = locate(owners, table, LINE)
    bits = tl.load(floats_at(line) + at, mask=inside, other=0.0).to(tl.int32, bitcast=True)
    tl.atomic_max(out + owner, tl.max((bits >> 23) & 0xFF), sem="relaxed")


@triton.jit
def _squares(
    owners: tl.tensor, table: tl.tensor, out: tl.tensor, scales: tl.tensor, LINE: tl.constexpr
) -> None:
    owner, line, _, _, at, inside = locate(owners, table, LINE)
    scaled = tl.load(floats_at(line) + at, mask=inside, other=0.0) * tl.load(scales + owner)
    squares = scaled * scaled
    # Beside 2**23 there is no room for a fraction, so this rounds to even as torch does.
    whole = tl.where(squares < 8388608.0, (squares + 8388608.0) - 8388608.0, squares)
    tl.atomic_add(out + owner, tl.sum(whole.to(tl.int64)), sem="relaxed")


def largest_exponents(exponents: Tensor, tensors: list[Tensor]) -> None:
    launch_on_tiles(_exponents, tensors, [[address(x)] for x in tensors], exponents.zero_())


def fixed_point_squares(sums: Tensor, tensors: list[Tensor], scales: Tensor) -> None:
    launch_on_tiles(_squares, tensors, [[address(x)] for x in tensors], sums.zero_(), scales)
