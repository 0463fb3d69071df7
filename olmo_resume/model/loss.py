"""The output head's cross-entropy and Z-loss, computed together with their gradients."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_resume.kernels.loss import add_product, cross_entropy

IGNORED = -100


@dataclass(frozen=True)
class LossSettings:
    scale: float = 1.0  # One over the global batch's tokens, times any fp16 loss scale.
    z_multiplier: float = 0.0
    fused: bool = False  # Make the logits a few rows at a time, never all at once.
    # Each instance's loss is also divided by its entry. Integers, which FSDP does not cast.
    divisors: Tensor | None = None


class Losses(NamedTuple):
    objective: Tensor  # scale * (sum of CE + z_multiplier * sum of logsumexp squared).
    ce: Tensor  # Each instance's sum over its targets, detached and unscaled. Never includes Z.
    z: Tensor  # The same for logsumexp squared, without the multiplier.


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with `x` runs here."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def project(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    labels: Tensor | None,
    settings: LossSettings,
) -> Tensor | Losses:
    """Give the logits or, with labels that are already shifted, the losses."""
    if labels is None:
        logits = F.linear(hidden, weight, bias)
        return logits if logit_scale == 1.0 else logits * logit_scale
    dtype = compute_dtype(hidden)
    inputs = (hidden.flatten(0, 1).to(dtype), weight, bias)
    learning = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    with torch.autocast(hidden.device.type, enabled=False):
        return Losses(*_HeadLoss.apply(*inputs, labels, logit_scale, settings, learning))


def losses_from_logits(logits: Tensor, labels: Tensor, settings: LossSettings) -> Losses:
    """The same losses by autograd, for a model whose head is its own."""
    logits, counted = logits.float(), labels != IGNORED
    lse = logits.logsumexp(-1)
    chosen = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    ce, z = (torch.where(counted, x, 0).sum(1) for x in (lse - chosen, lse.square()))
    each = ce + settings.z_multiplier * z if settings.z_multiplier else ce
    total = (each if settings.divisors is None else each / settings.divisors).sum()
    return Losses(total * settings.scale, ce.detach(), z.detach())


def chunk_rows(tokens: int, width: int) -> int:
    """Tokens whose logits exist at once under `fused_loss`.

    Every chunk reads the weight and adds to its gradient, so a chunk much smaller than the weight
    would cost time and save little memory.
    """
    return min(max(width, 256), 2048, -(-tokens // 2))


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that no product is made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        logit_scale: float,
        settings: LossSettings,
        learning: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens = len(hidden)
        targets = labels.reshape(-1, 1)
        counted, targets = targets != IGNORED, targets.clamp(min=0)
        weight = weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)
        ce, lse = hidden.new_empty((2, tokens, 1), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if learning else None
        grad_weight = grad_bias = None

        weights = counted
        if settings.divisors is not None:
            weights = (counted.view(labels.shape) / settings.divisors[:, None]).view(-1, 1)

        step = chunk_rows(*hidden.shape) if settings.fused else tokens
        # One buffer holds each chunk's logits, and then their gradients.
        buffer = hidden.new_empty(step, len(weight))
        for start in range(0, tokens, step):
            rows, logits = slice(start, start + step), buffer[: tokens - start]
            if bias is None:
                torch.mm(hidden[rows], weight.t(), out=logits)
            else:
                torch.addmm(bias, hidden[rows], weight.t(), out=logits)
            if logit_scale != 1.0:
                logits.mul_(logit_scale)
            share = weights[rows] * (settings.scale * logit_scale) if learning else None
            cross_entropy(logits, ce[rows], lse[rows], targets[rows], share, settings.z_multiplier)
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[rows])
                if grad_weight is None:
                    grad_weight = logits.t() @ hidden[rows]
                else:  # A sum of several terms is kept in fp32.
                    add_product(grad_weight := grad_weight.float(), logits.t(), hidden[rows])
                if bias is not None:
                    column_sums = logits.sum(0, dtype=torch.float32)
                    grad_bias = column_sums if grad_bias is None else grad_bias.add_(column_sums)

        ce, z = (torch.where(counted, x, 0).view(labels.shape).sum(1) for x in (ce, lse.square()))
        sums = [(x if settings.divisors is None else x / settings.divisors).sum() for x in (ce, z)]
        total = sums[0] + settings.z_multiplier * sums[1] if settings.z_multiplier else sums[0]
        ctx.gradients = [grad_hidden, grad_weight, grad_bias]
        ctx.mark_non_differentiable(ce, z)
        return total * settings.scale, ce, z

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not saved: autograd copies a gradient that anything else still holds.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("The loss gives its gradients once. Run the forward pass again.")
        return *(x if x is None else x.mul_(grad) for x in gradients), None, None, None, None
