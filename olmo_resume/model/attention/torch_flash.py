"""One call of torch's own flash kernel on documents laid end to end, in either pass.

Tensors are [token, head, element], and the logsumexp is [token, head]. The public `varlen_attn`
lacks windows or dropout in some of the supported versions, so the operators under it are called.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_QUERIES_IN_A_BAND = 256


@dataclass(frozen=True)
class GpuFlash:
    boundaries: Tensor  # int32, on the device: where each document starts, and the last one's end.
    longest: int
    window: int | None  # How many keys a query sees, its own included.
    dropout: float
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        mixed, lse, _, _ = self._forward(q, k, v)
        if lse.ndim == 2:
            return mixed, lse.t()
        tokens = torch.arange(len(q), device=q.device, dtype=torch.int32)
        documents = torch.bucketize(tokens, self.boundaries[1:], right=True)
        return mixed, lse[documents, :, tokens - self.boundaries[documents]]

    def backward(
        self, grad: Tensor, mixed: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, ...]:
        """Call it with the generator as it was for `forward`."""
        if self.dropout:  # Each vendor keeps its random state in a form of its own.
            mixed, lse, seed, offset = self._forward(q, k, v)
        else:
            seed = torch.zeros(2, dtype=torch.uint64, device=q.device)
            offset = torch.empty(0, device=q.device)
            if _pads_lse(q.device):
                tokens = self.boundaries[:-1, None] + torch.arange(self._longest, device=q.device)
                lse = lse[tokens.clamp_(max=len(q) - 1)]
            lse = lse.transpose(-2, -1)
        tensors = grad.contiguous(), q, k, v, mixed, lse.contiguous()
        return aten._flash_attention_backward(
            *tensors, *self._arguments, seed, offset, **self._options
        )

    def _forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return aten._flash_attention_forward(q, k, v, *self._arguments, False, **self._options)[:4]

    @property
    def _longest(self) -> int:
        return max(self.longest, 2)  # At 1 the kernel takes the call for a step of decoding.

    @property
    def _arguments(self) -> tuple[Any, ...]:
        """The queries' and the keys' boundaries and longest length, dropout, and causality."""
        return self.boundaries, self.boundaries, self._longest, self._longest, self.dropout, True

    @property
    def _options(self) -> dict[str, Any]:
        # No limit is left unsaid, since ROCm reads -1 as a limit in some versions.
        if self.window is None or self.window >= self.longest:
            return {"scale": self.scale}
        return {"scale": self.scale, "window_size_left": self.window - 1, "window_size_right": 0}


@functools.cache
def _pads_lse(device: torch.device) -> bool:
    """Some builds for ROCm keep the logsumexp as [document, head, position]."""
    x = torch.zeros(2, 1, 64, dtype=torch.float16, device=device)
    boundaries = torch.arange(0, 3, 2, dtype=torch.int32, device=device)
    return GpuFlash(boundaries, 2, None, 0.0, 1.0)._forward(x, x, x)[1].ndim == 3


@dataclass(frozen=True)
class CpuFlash:
    """A CPU's kernel takes no boundaries, window or dropout, so it is called for each document."""

    boundaries: list[int]
    window: int | None
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        parts = [
            aten._scaled_dot_product_flash_attention_for_cpu(
                *_heads_first(q[queries], k[keys], v[keys]), **options
            )
            for queries, keys, options in self._runs(q)
        ]
        mixed = torch.cat([part[0][0].transpose(0, 1) for part in parts])
        return mixed, torch.cat([part[1][0] for part in parts], dim=1).t()

    def backward(
        self, grad: Tensor, mixed: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, ...]:
        dq, dk, dv = (torch.zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        for queries, keys, options in self._runs(q):
            parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_heads_first(grad[queries], q[queries], k[keys], v[keys], mixed[queries]),
                lse[queries].t()[None],
                **options,
            )
            for total, part in zip((dq[queries], dk[keys], dv[keys]), parts, strict=True):
                total += part[0].transpose(0, 1)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)

    def _runs(self, q: Tensor) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
        """Each run of queries, the keys that it sees, and the kernel's options for it."""
        options = {"dropout_p": 0.0, "scale": self.scale}
        for start, stop in itertools.pairwise(self.boundaries):
            window = self.window or stop - start
            head = slice(start, min(start + window, stop))
            yield head, head, options | {"is_causal": True}
            for first in range(head.stop, stop, _QUERIES_IN_A_BAND):
                size = min(_QUERIES_IN_A_BAND, stop - first)
                band = _band(window, q.dtype)[:size, : size + window - 1]
                keys = slice(first - window + 1, first + size)
                masked = options | {"is_causal": False, "attn_mask": band}
                yield slice(first, first + size), keys, masked


@functools.lru_cache(maxsize=4)
def _band(window: int, dtype: torch.dtype) -> Tensor:
    """The bias of a run of queries that each see a whole window."""
    shape = _QUERIES_IN_A_BAND, _QUERIES_IN_A_BAND + window - 1
    seen = torch.ones(shape, dtype=torch.bool).triu().tril(window - 1)
    return torch.where(seen, 0.0, -torch.inf).to(dtype)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]
