"""One program a token: it reads the logits for their logsumexp, and again to write the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from olmo_resume.kernels.tiles import launch


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    ce: tl.tensor,
    lse: tl.tensor,
    targets: tl.tensor,
    shares: tl.tensor,
    stride: tl.tensor,
    z_multiplier: tl.tensor,
    WIDTH: tl.constexpr,
    LEARN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)  # Tokens times vocabulary may pass 2**31.
    row, target = logits + token * stride, tl.load(targets + token)
    highest, mass, chosen = float("-inf"), 0.0, tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(row + at, mask=at < WIDTH, other=float("-inf")).to(tl.float32)
        # Picked up here: a load of its own could come after another thread's write below.
        chosen = tl.where(at == target, values, chosen)
        higher = tl.maximum(highest, tl.max(values))
        mass = mass * tl.exp(highest - higher) + tl.sum(tl.exp(values - higher))
        highest = higher
    excess = tl.log(mass)
    tl.store(ce + token, (highest - tl.sum(chosen)) + excess)
    tl.store(lse + token, highest + excess)
    if LEARN:
        share = tl.load(shares + token)
        pull = share * (1 + 2 * z_multiplier * (highest + excess)) / mass
        for start in range(0, WIDTH, BLOCK):
            at = start + tl.arange(0, BLOCK)
            values = tl.load(row + at, mask=at < WIDTH, other=float("-inf")).to(tl.float32)
            gradient = tl.exp(values - highest) * pull - tl.where(at == target, share, 0.0)
            tl.store(row + at, gradient.to(logits.dtype.element_ty), mask=at < WIDTH)


def cross_entropy(
    logits: Tensor,
    ce: Tensor,
    lse: Tensor,
    targets: Tensor,
    shares: Tensor | None,
    z_multiplier: float,
) -> None:
    columns = (None if x is None else x.contiguous() for x in (targets, shares))
    launch(
        _cross_entropy,
        len(logits),
        logits,
        ce,
        lse,
        *columns,
        logits.stride(0),
        z_multiplier,
        WIDTH=logits.shape[1],
        LEARN=shares is not None,
        BLOCK=4096,
        num_warps=8,
    )


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """The vendor's matrix kernel keeps its sums in fp32, and can add them to the total itself."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, torch.float32, out=total)
