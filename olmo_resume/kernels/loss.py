"""The head's cross-entropy and Z-loss with their gradients, and the sum of its weight's."""

import itertools
from functools import partial

import torch
from torch import Tensor

from olmo_resume.kernels.kernel import kernel, noise


@kernel("logits", "ce", "lse")
def cross_entropy(
    logits: Tensor,
    ce: Tensor,
    lse: Tensor,
    targets: Tensor,
    shares: Tensor | None,
    z_multiplier: float,
) -> None:
    """Give each row's cross-entropy and logsumexp, in fp32 columns. The logits are spent.

    With `shares`, they become the gradient of `shares * (ce + z_multiplier * lse ** 2)`.
    """
    highest = logits.amax(1, keepdim=True).float()
    chosen = logits.gather(1, targets).float()
    probabilities = logits.float()
    torch.softmax(probabilities, 1, out=probabilities)
    # The likeliest token has at least 1/V of the mass, so this logarithm is always accurate.
    excess = -probabilities.amax(1, keepdim=True).log()
    torch.add(highest - chosen, excess, out=ce)
    torch.add(highest, excess, out=lse)
    if shares is not None:
        pull = shares * (1 + 2 * z_multiplier * lse)
        at_target = probabilities.gather(1, targets) * pull - shares
        torch.mul(probabilities, pull, out=logits)
        logits.scatter_(1, targets, at_target.to(logits.dtype))


@kernel("total")
def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matrix product to an fp32 sum."""
    total.addmm_(left, right) if left.dtype == torch.float32 else total.add_(left @ right)


def _logits(device: torch.device, dtype: torch.dtype, z_multiplier: float, learn: bool) -> tuple:
    width = 5008 if z_multiplier else 5003  # Triton compiles other code for aligned rows.
    logits = (noise(device, 3, width) * 3).to(dtype)
    ce, lse = torch.zeros(2, 3, 1, device=device)
    targets = torch.tensor([[5002], [0], [4096]], device=device)
    shares = torch.tensor([[0.5], [0.25], [0.0]], device=device) if learn else None
    return logits, ce, lse, targets, shares, z_multiplier


def check_cross_entropy(device: torch.device) -> None:
    tolerances = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
    for (dtype, tolerance), z_multiplier in itertools.product(tolerances.items(), (0.0, 0.1)):
        cross_entropy.compare(partial(_logits, device, dtype, z_multiplier, True), tolerance)
    cross_entropy.compare(partial(_logits, device, torch.float16, 0.0, False), 1e-5)


def check_product(device: torch.device) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        left, right = noise(device, 48, 64).to(dtype).t(), noise(device, 48, 32, seed=1).to(dtype)
        add_product.compare(lambda a=left, b=right: (noise(device, 64, 32).clone(), a, b), 1e-2)  # type: ignore[misc]
