"""Adds rows in fp32, one after the other."""

import itertools
from functools import partial

import torch
from torch import Tensor

from olmo_resume.kernels.kernel import elements_per_pass, kernel, noise


@kernel("total", "checksums")
def add_rows(total: Tensor, rows: Tensor, accumulate: bool, checksums: Tensor | None) -> None:
    """Set `total` to the rows' sum from first to last, beginning with itself if `accumulate`.

    `checksums[i]` gains the bits of row i as fp32, modulo 2**32. They are taken while the row is
    at hand, and so cost no pass over memory.
    """
    size, bits = elements_per_pass(total.device), []
    for into, pieces in zip(total.split(size), rows.split(size, dim=1), strict=True):
        pieces = pieces.float()
        for index, piece in enumerate(pieces):
            into.add_(piece) if index or accumulate else into.copy_(piece)
        if checksums is not None:
            bits.append(pieces.view(torch.int32).sum(1, dtype=torch.int32))
    if checksums is not None:
        checksums.add_(torch.stack(bits).sum(0, dtype=torch.int32))


def _example(device: torch.device, dtype: torch.dtype, accumulate: bool, noted: bool) -> tuple:
    rows = (noise(device, 3, 9001) * torch.tensor([[1.0], [300.0], [1e-3]], device=device)).to(
        dtype
    )
    rows[:, 0] = -0.0
    if dtype == torch.float32:
        rows[:, 1] = 1e-41  # A device may flush these to zero.
    checksums = torch.arange(3, dtype=torch.int32, device=device) if noted else None
    return noise(device, 9001, seed=1), rows, accumulate, checksums


def check(device: torch.device) -> None:
    for dtype, accumulate in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        add_rows.compare(partial(_example, device, dtype, accumulate, True))
    add_rows.compare(partial(_example, device, torch.float16, True, False))
    # Triton compiles other code for aligned lengths and addresses, which most models have.
    rows, zeros = noise(device, 8, 4096).bfloat16(), partial(torch.zeros, device=device)
    add_rows.compare(lambda: (zeros(4096), rows, False, zeros(8, dtype=torch.int32)))
