"""Reads each row once, and writes the sum once."""

import triton
import triton.language as tl
from torch import Tensor

from olmo_resume.kernels.tiles import launch

_BLOCK = 8192


@triton.jit(do_not_specialize=["count", "accumulate"])
def _add_rows(
    total: tl.tensor,
    rows: tl.tensor,
    checksums: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    accumulate: tl.tensor,
    NOTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < length
    sums = tl.load(total + at, mask=inside & (accumulate != 0), other=0.0)
    index, terms = 0, rows
    while index < count:
        row = tl.load(terms + at, mask=inside, other=0.0)
        row = row.to(tl.float32)
        # Not zero plus the first row: that would lose the sign of a zero.
        sums = tl.where(index + accumulate > 0, sums + row, row)
        if NOTED:
            bits = tl.sum(row.to(tl.int32, bitcast=True).to(tl.int64))
            tl.atomic_add(checksums + index, bits.to(tl.int32), sem="relaxed")
        index, terms = index + 1, terms + stride
    tl.store(total + at, sums, mask=inside)


def add_rows(total: Tensor, rows: Tensor, accumulate: bool, checksums: Tensor | None) -> None:
    launch(
        _add_rows,
        triton.cdiv(len(total), _BLOCK),
        total,
        rows,
        checksums,
        len(total),
        rows.stride(0),
        len(rows),
        int(accumulate),
        NOTED=checksums is not None,
        BLOCK=_BLOCK,
        num_warps=8,
    )
