"""The two passes of a norm in fixed point. The ranks agree on the scales between them."""

import math

import torch
from torch import Tensor

from olmo_resume.kernels.kernel import elements_per_pass, kernel, noise


@kernel("exponents")
def largest_exponents(exponents: Tensor, tensors: list[Tensor]) -> None:
    """Each fp32 tensor's largest exponent field, as int32. Unlike a float's, NaN's is defined."""
    extremes = [torch.stack(x.aminmax()) if x.numel() else x.new_zeros(2) for x in tensors]
    exponents.copy_(((torch.stack(extremes).view(torch.int32) >> 23) & 0xFF).amax(1))


@kernel("sums")
def fixed_point_squares(sums: Tensor, tensors: list[Tensor], scales: Tensor) -> None:
    """Each tensor's sum of `round((x * scale) ** 2)`, as int64, if all its values are finite."""
    found = []
    for values, scale in zip(tensors, scales, strict=True):
        pieces = values.view(-1).split(elements_per_pass(values.device))
        parts = [(piece * scale).square_().round_().long().sum() for piece in pieces]
        found.append(parts[0] if len(parts) == 1 else torch.stack(parts).sum())
    torch.stack(found, out=sums)


def _tensors(device: torch.device) -> list[Tensor]:
    return [noise(device, *shape) for shape in ((9, 300), (0, 4), (13,), (2, 3, 5))]


def check_exponents(device: torch.device) -> None:
    odd = [torch.tensor([1e-41, x], device=device) for x in (0.0, -1e30, math.nan, -math.inf)]
    largest_exponents.compare(
        lambda: (torch.ones(8, dtype=torch.int32, device=device), _tensors(device) + odd)
    )


def check_squares(device: torch.device) -> None:
    # Squares on both sides of 2**23, from which on every fp32 value is whole, and far beyond.
    scales = torch.tensor([2.0**11, 1.0, 2.0**26, 2.0], device=device)
    fixed_point_squares.compare(
        lambda: (torch.ones(4, dtype=torch.int64, device=device), _tensors(device), scales)
    )
