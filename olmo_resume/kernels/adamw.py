"""Clipping, AdamW and the digests of the new state."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from olmo_resume.kernels.digests import digest
from olmo_resume.kernels.kernel import elements_per_pass, expect_close, kernel, noise


@kernel("digests", "gradients", "state")
def adamw_update(
    digests: Tensor,
    gradients: list[Tensor],
    state: list[Tensor],
    keys: list[int],
    first_rows: list[int],
    factors: list[float],
    settings: list[float],
    updates: int,
    selective: bool,
) -> None:
    """Multiply each gradient by its factor, and update. The gradients are spent afterwards.

    Args:
        digests: Two int64s, which gain the digests of the new weights and of the new moments.
        state: All the weights, then all the means, then all the mean squares.
        keys: The digest's key for each tensor of `state`.
        first_rows: Where each shard begins in its whole tensor.
        settings: The learning rate, the weight decay, both betas, and epsilon.
        updates: How many there were before this one.
        selective: Leave alone the elements whose gradient is zero.
    """
    update = partial(torch_adamw, settings=settings, updates=updates)
    update_in_pieces(update, gradients, state, factors, selective)
    digest_state(digests, state, keys, first_rows)


def torch_adamw(
    gradients: list[Tensor],
    *state: list[Tensor],
    settings: list[float],
    updates: int,
    fused: bool = False,
) -> None:
    """With `fused`, a CPU rounds the tail of a tensor otherwise than its body."""
    (weights, means, squares), (rate, decay, beta1, beta2, eps) = state, settings
    device = weights[0].device if fused else "cpu"
    counts = list(torch.full((len(weights),), float(updates), device=device).unbind())
    adamw(
        weights,
        gradients,
        means,
        squares,
        [],
        counts,
        foreach=not fused,
        fused=fused,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=rate,
        weight_decay=decay,
        eps=eps,
        maximize=False,
    )


def update_in_pieces(
    update: Callable[..., None],
    gradients: list[Tensor],
    state: list[Tensor],
    factors: list[float],
    selective: bool,
) -> None:
    """Call `update(gradients, weights, *moments)` on batches that bound its temporaries."""
    for batch in _batches(gradients, state, factors):
        scales, grads, *parts = (list(part) for part in zip(*batch, strict=True))
        if any(scale != 1.0 for scale in scales):
            torch._foreach_mul_(grads, scales)
        before = [[piece.clone() for piece in part] for part in parts if selective]
        update(grads, *parts)
        for part, old_part in zip(parts, before, strict=False):
            for piece, old, grad in zip(part, old_part, grads, strict=True):
                torch.where(grad == 0, old, piece, out=piece)


def _batches(
    gradients: list[Tensor], state: list[Tensor], factors: list[float]
) -> Iterator[list[Any]]:
    batch, elements = [], 0
    for index, (gradient, factor) in enumerate(zip(gradients, factors, strict=True)):
        if not gradient.numel():
            continue
        tensors = [gradient, *state[index :: len(gradients)]]
        limit = elements_per_pass(gradient.device)
        for pieces in zip(*(tensor.view(-1).split(limit) for tensor in tensors), strict=True):
            batch.append((factor, *pieces))
            elements += pieces[0].numel()
            if elements >= limit:
                yield batch
                batch, elements = [], 0
    if batch:
        yield batch


def digest_state(
    digests: Tensor, state: list[Tensor], keys: list[int], first_rows: list[int]
) -> None:
    count = len(first_rows)
    digest(digests[0], state[:count], keys[:count], first_rows)
    digest(digests[1], state[count:], keys[count:], first_rows * (len(state) // count - 1))


def _example(device: torch.device, selective: bool) -> Sequence[Any]:
    shapes = (9, 300), (0, 4), (13,)
    gradients, *parts = ([noise(device, *s, seed=seed) for s in shapes] for seed in range(4))
    for gradient, square in zip(gradients, parts[2], strict=True):
        gradient.view(-1)[::3] = 0
        square.square_()
    digests, state = torch.zeros(2, dtype=torch.int64, device=device), sum(parts, [])  # noqa: RUF017
    keys, settings = list(range(-4, 5)), [0.1, 0.2, 0.9, 0.95, 1e-2]
    return digests, gradients, state, keys, [3, 0, 7], [0.5, 1.0, 1.0], settings, 4, selective


def check(device: torch.device) -> None:
    for selective in (False, True):
        ours = _example(device, selective)
        twins = _example(device, selective)
        adamw_update.fused(*ours)
        adamw_update.plain(*twins)
        digests, _, state, keys, first_rows, *_ = ours
        expect_close(state, twins[2], 1e-6)
        digest_state(expected := torch.zeros_like(digests), state, keys, first_rows)
        expect_close(digests, expected)
