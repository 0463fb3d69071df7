"""Attention within documents and windows, on torch's own flash kernel and with no mask tensor.

It is one operator to the compiler, and takes the documents' lengths on the host at a fixed size.
So any documents share one graph, and planning their calls never waits for the device.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_resume.distributed import randomness
from olmo_resume.kernels.kernel import to_device
from olmo_resume.model.attention.balance import Call, balanced_calls, blocks_per_pair
from olmo_resume.model.attention.torch_flash import CpuFlash, GpuFlash
from olmo_resume.model.masks import boundaries_of

_HEAD_MULTIPLE = 8  # The GPU's kernel takes no other size.
# A CUDA graph would replay the calls that were planned for the documents of its recording.
_PLANS_ON_THE_HOST = torch.Tag.cudagraph_unsafe


def attend_within(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, window: int | None, dropout: float
) -> Tensor:
    """Tensors are [batch, position, head, element]. Zeros pad `lengths`."""
    size = q.shape[-1]
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    if padding := -size % _HEAD_MULTIPLE:
        packed = [F.pad(x, (0, padding)) for x in packed]
    operator = _WITH_DROPOUT if dropout else _WITHOUT_DROPOUT
    mixed = operator(*packed, lengths, window or 0, dropout, size**-0.5)[0]
    return (mixed[..., :size] if padding else mixed).unflatten(0, q.shape[:2])


def backward_workspace_bytes(q: Tensor, processors: int) -> int:
    """The most that the backward pass holds beside its inputs and results."""
    sums_of_blocks = blocks_per_pair(q.shape[1], processors) * q.numel() * 4
    return sums_of_blocks + 11 * q.nbytes  # Five inputs in order, and three results twice.


@dataclass(frozen=True)
class _Part:
    """One call of the kernel."""

    tokens: slice  # Once they are in the plan's order.
    heads: slice
    key_heads: slice
    kernel: GpuFlash | CpuFlash

    def of(self, *tensors: Tensor) -> list[Tensor]:
        """Its share of tensors with a head for each query head, and of the keys and the values."""
        *like_queries, k, v = tensors
        shares = [x[self.tokens, self.heads] for x in like_queries]
        return [*shares, *(x[self.tokens, self.key_heads] for x in (k, v))]


@dataclass(frozen=True)
class _Plan:
    parts: Sequence[_Part]
    order: Tensor | None = None  # The tokens, with each call's together. None: as they lie.
    inverse: Tensor | None = None

    def arrange(self, x: Tensor) -> Tensor:
        if self.order is not None:
            return x.index_select(0, self.order)
        return x if x.stride(-1) == 1 else x.contiguous()

    def join(self, like: Tensor, results: Sequence[Tensor], *, of_keys: bool = False) -> Tensor:
        """Put the parts' results together, with the tokens back where they lay."""
        if len(results) == 1:
            return results[0].contiguous()
        whole = like.new_empty(like.shape)
        for part, result in zip(self.parts, results, strict=True):
            whole[part.tokens, part.key_heads if of_keys else part.heads] = result
        return whole if self.inverse is None else whole.index_select(0, self.inverse)


def _plan_for(
    q: Tensor, k: Tensor, lengths: Tensor, window: int, dropout: float, scale: float
) -> _Plan:
    padded = lengths.numpy()
    documents = padded[padded > 0].tobytes()
    return _plan(documents, window or None, dropout, scale, q.shape[1], k.shape[1], q.device)


@functools.lru_cache(maxsize=8)  # All layers of a microbatch ask for one of a few.
def _plan(
    documents: bytes,
    window: int | None,
    dropout: float,
    scale: float,
    heads: int,
    key_heads: int,
    device: torch.device,
) -> _Plan:
    lengths = np.frombuffer(documents, np.int32)
    whole = slice(None)
    if (processors := processors_of(device)) is None:
        kernel = CpuFlash([0, *lengths.cumsum().tolist()], window, scale)
        return _Plan([_Part(whole, whole, whole, kernel)])
    group = heads // key_heads
    calls = balanced_calls(lengths, window, key_heads=key_heads, group=group, processors=processors)
    parts: list[_Part] = []
    for call in calls:
        query_heads = slice(call.key_heads.start * group, call.key_heads.stop * group)
        if call.key_heads.start:  # The same documents as in the call before.
            parts.append(replace(parts[-1], heads=query_heads, key_heads=call.key_heads))
            continue
        own, start = lengths[call.documents], parts[-1].tokens.stop if parts else 0
        boundaries = boundaries_of(own, device)
        flash = GpuFlash(boundaries, int(own.max()), window, dropout, scale)
        parts.append(
            _Part(slice(start, start + int(own.sum())), query_heads, call.key_heads, flash)
        )
    return _Plan(parts, *_orders(lengths, calls, device))


def processors_of(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_properties(device).multi_processor_count


def _orders(lengths: np.ndarray, calls: Sequence[Call], device: torch.device) -> list[Tensor]:
    """The tokens in the order of their calls, and the way back. Neither, if they lie so."""
    call_of = np.empty(len(lengths), np.int16)
    for number, call in enumerate(calls):
        call_of[call.documents] = number
    if (np.diff(call_of) >= 0).all():
        return []
    order = call_of.repeat(lengths).argsort(kind="stable")
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return [to_device(order, device), to_device(inverse, device)]


def _draw_key(device: torch.device) -> int:
    """From the device's stream, which recomputation puts back, and without waiting for it."""
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    torch.rand(1, device=device)
    return randomness.key_of(state.numpy().tobytes().hex()) >> 1


def _forward(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, window: int, dropout: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, its logsumexp as [token, head], and the key of its dropout."""
    plan = _plan_for(q, k, lengths, window, dropout, scale)
    key = _draw_key(q.device) if dropout else 0
    arranged = [plan.arrange(x) for x in (q, k, v)]
    with _stream(q.device, key):
        mixed, lse = zip(
            *(part.kernel.forward(*part.of(*arranged)) for part in plan.parts), strict=True
        )
    like_lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return plan.join(q, mixed), plan.join(like_lse, lse), torch.tensor([key])


@torch.library.custom_op(
    "olmo_resume::attention_backward", mutates_args=(), tags=(_PLANS_ON_THE_HOST,)
)
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mixed: Tensor,
    lse: Tensor,
    key: Tensor,
    lengths: Tensor,
    window: int,
    dropout: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    plan, results = _plan_for(q, k, lengths, window, dropout, scale), []
    arranged = [plan.arrange(x) for x in (grad, mixed, lse, q, k, v)]
    with _stream(q.device, int(key)):
        for part in plan.parts:
            results.append(part.kernel.backward(*part.of(*arranged)))
    dq, dk, dv = zip(*results, strict=True)
    return plan.join(q, dq), plan.join(k, dk, of_keys=True), plan.join(v, dv, of_keys=True)


def _stream(device: torch.device, key: int) -> AbstractContextManager[None]:
    """In which both passes draw the same masks."""
    return randomness.keyed(device, "attention", key) if key else nullcontext()


def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return q.new_empty(q.shape), lse, torch.empty(1, dtype=torch.int64, device="cpu")


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, lengths, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output, lengths)
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None


def _operator(name: str, *tags: torch.Tag) -> Any:
    operator = torch.library.custom_op(
        f"olmo_resume::{name}", _forward, mutates_args=(), tags=(_PLANS_ON_THE_HOST, *tags)
    )
    operator.register_fake(_fake_forward)
    operator.register_autograd(_differentiate, setup_context=_keep)
    return operator


# Where it recomputes a random operator, the compiler saves the generator's state at each call,
# and torch 2.10 caches no such graph. So only dropout makes attention one.
_WITHOUT_DROPOUT = _operator("attention")
_WITH_DROPOUT = _operator("attention_with_dropout", torch.Tag.nondeterministic_seeded)
