"""Lets one launch work on many tensors: each program takes one tile of one of them.

A table on the device has a line for each tensor: its rows, its width, the number of its first
tile, and then whatever the kernel needs, such as addresses. Every element takes the same
instructions wherever it lies, so no result depends on how a tensor is sharded.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from olmo_resume.kernels.kernel import to_device

_ROWS, _COLUMNS = 8, 256
ROWS, COLUMNS = tl.constexpr(_ROWS), tl.constexpr(_COLUMNS)


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Sizes are fixed, never tuned, and products are rounded before they are added."""
    if programs:
        kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)


def launch_on_tiles(
    kernel: Any,
    tensors: Sequence[Tensor],
    lines: Sequence[Sequence[int]],
    *arguments: Any,
    **options: Any,
) -> None:
    """Call `kernel(owners, table, *arguments, LINE)`, with each tensor's line in the table."""
    if not tensors:
        return
    shapes = tuple((len(x) if x.ndim else 1, math.prod(x.shape[1:])) for x in tensors)
    owners, heads = _layout(shapes, tensors[0].device)
    table = to_device(np.concatenate([heads, np.array(lines, np.int64)], axis=1), owners.device)
    launch(kernel, len(owners), owners, table, *arguments, LINE=table.shape[1], **options)


def address(tensor: Tensor) -> int:
    if not tensor.is_contiguous() or tensor.element_size() != 4:
        raise ValueError(f"Tiles need contiguous 4-byte elements, not these of {tensor.dtype}")
    return tensor.data_ptr()


@functools.lru_cache(maxsize=16)
def _layout(shapes: tuple[tuple[int, int], ...], device: torch.device) -> tuple[Tensor, np.ndarray]:
    """The tensor that each tile belongs to, and the start of each tensor's line."""
    counts = [triton.cdiv(rows, _ROWS) * triton.cdiv(width, _COLUMNS) for rows, width in shapes]
    owners = np.repeat(np.arange(len(shapes), dtype=np.int32), counts)
    return to_device(owners, device), np.column_stack([shapes, np.cumsum(counts) - counts])


@triton.jit
def locate(owners: tl.tensor, table: tl.tensor, LINE: tl.constexpr) -> tuple:
    """This tile's tensor and the rest of its line; its rows, columns, offsets and mask."""
    owner = tl.load(owners + tl.program_id(0))
    line = table + owner * LINE
    height = tl.load(line)
    width = tl.load(line + 1)
    tile = tl.program_id(0) - tl.load(line + 2)
    across = tl.cdiv(width, COLUMNS)
    rows = (tile // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < height) & (columns < width)
    return owner, line + 3, rows, columns, rows * width + columns, inside


@triton.jit
def floats_at(entry: tl.tensor) -> tl.tensor:
    """The tensor whose address is in this entry of the table."""
    return tl.load(entry).to(tl.pointer_type(tl.float32))
