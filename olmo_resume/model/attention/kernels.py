"""The attention kernels by name, and the call of each."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from olmo_resume.model.attention.balance import heads_in_first_call
from olmo_resume.model.attention.varlen import attend_within
from olmo_resume.model.masks import MaskForm, Visibility

PINNED = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}
FLASH_2, FLASH_3, VARLEN = "flash-attn", "flash-attn-3", "torch-varlen"
RACING, SPLIT = "-nondeterministic", "-split"  # For the second, see `heads_in_first_call`.
FLASH_ATTN = (FLASH_2, FLASH_2 + RACING, FLASH_2 + SPLIT, FLASH_3, FLASH_3 + RACING)
# Under plain "sdpa", torch chooses at each call.
KERNELS = ("sdpa", *PINNED, "sdpa-flash" + SPLIT, VARLEN, VARLEN + RACING, *FLASH_ATTN)


def mask_form(kernel: str) -> MaskForm:
    if kernel in FLASH_ATTN:
        return "boundaries"
    return "lengths" if kernel.startswith(VARLEN) else "bias"


def attend(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, dropout: float
) -> Tensor:
    """Causal attention over tensors of [batch, position, head, element]."""
    bias, group = visibility.bias, q.shape[2] // k.shape[2]
    if visibility.lengths is not None:
        return attend_within(q, k, v, visibility.lengths, visibility.window, dropout)
    if visibility.bands:
        return _attend_in_bands(kernel, q, k, v, visibility.bands, dropout)
    if kernel.endswith(SPLIT):
        kernel, heads = kernel.removesuffix(SPLIT), k.shape[2]
        first = heads_in_first_call(heads, int(len(q) * group), _processors(q.device))
        if first < heads and bias is None and visibility.boundaries is None:
            qs = q.split([first * group, (heads - first) * group], dim=2)
            ks, vs = (x.split([first, heads - first], dim=2) for x in (k, v))
            parts = [attend(kernel, qs[i], ks[i], vs[i], visibility, dropout) for i in (0, 1)]
            return torch.cat(parts, dim=2)
    if kernel in FLASH_ATTN and bias is None:
        return _flash_attn(kernel, q, k, v, visibility, dropout)
    shares_heads = group > 1 and bias is None and kernel == "sdpa-flash"
    if group > 1 and not shares_heads:  # The other GPU kernels want a key head for each query head.
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    # Flash kernels on a GPU take no mask. The first of the rest that fits is a fixed choice too.
    pinned = kernel in PINNED and (bias is None or kernel == "sdpa-math")
    backends = [PINNED[kernel]] if pinned else list(PINNED.values())
    with nullcontext() if kernel == "sdpa" else sdpa_kernel(backends):
        return F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=bias,
            dropout_p=dropout,
            is_causal=bias is None,
            enable_gqa=shares_heads,
        ).transpose(1, 2)


@torch.compiler.assume_constant_result
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _attend_in_bands(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, bands: Sequence[Tensor], dropout: float
) -> Tensor:
    # Split and joined, since the gradient of each slice would be as large as the whole.
    size, parts = bands[0].shape[-2], []
    qs, ks, vs = (x.split(size, dim=1) for x in (q, k, v))
    for index, bias in enumerate(bands):
        near = slice(index - (bias.shape[-1] - bias.shape[-2]) // size, index + 1)
        keys = torch.cat(ks[near], dim=1)
        values = torch.cat(vs[near], dim=1)
        parts.append(attend(kernel, qs[index], keys, values, Visibility(bias), dropout))
    return torch.cat(parts, dim=1)


def _flash_attn(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, dropout: float
) -> Tensor:
    options: dict[str, Any] = {"causal": True, "deterministic": not kernel.endswith(RACING)}
    if kernel.startswith(FLASH_3):
        import flash_attn_interface as library
    else:
        import flash_attn as library  # type: ignore[no-redef]

        options["dropout_p"] = dropout
    if visibility.window:  # Its limit counts the keys before the query's own.
        options["window_size"] = (visibility.window - 1, 0)
    if (boundaries := visibility.boundaries) is None:
        return library.flash_attn_func(q, k, v, **options)
    longest = q.shape[1]  # A bound will do, and this one is the same for every microbatch.
    packed = (x.flatten(0, 1) for x in (q, k, v))
    return library.flash_attn_varlen_func(
        *packed, boundaries, boundaries, longest, longest, **options
    ).unflatten(0, q.shape[:2])
