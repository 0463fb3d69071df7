"""Attention kernels: which of them a run may use, and calling each."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from olmo_resume.config import ModelConfig
from olmo_resume.kernels.kernel import expect_close, noise
from olmo_resume.model.masks import Visibility, build_visibility

_PINNED = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}
_FLASH_2, _FLASH_3 = "flash-attn", "flash-attn-3"
_RACING, _SPLIT = "-nondeterministic", "-split"  # For the second, see `heads_in_first_call`.
FLASH_ATTN = (_FLASH_2, _FLASH_2 + _RACING, _FLASH_2 + _SPLIT, _FLASH_3, _FLASH_3 + _RACING)
# Under plain "sdpa", torch chooses at each call.
KERNELS = ("sdpa", *_PINNED, "sdpa-flash" + _SPLIT, *FLASH_ATTN)


class Candidates(NamedTuple):
    kernels: list[str]  # The cheapest first.
    note: str | None  # Why flash-attn, which was asked for, is passed over.


def candidates(
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    deterministic: bool,
    documents: bool = False,
    compiler_recomputes: bool = False,
) -> Candidates:
    """The kernels that can run this model here. Their order follows from rules, never timings."""
    found, obstacle = [], None
    if config.flash_attention:
        obstacle = _flash_obstacle(config, device, dtype, compiler_recomputes)
    if config.flash_attention and not obstacle:
        if _has_flash_3(config, device, deterministic):
            obstacle = _flash_3_obstacle()
            found += [] if obstacle else [_FLASH_3]
        if (second := _flash_2_obstacle(deterministic, documents)) is None:
            found.append(_FLASH_2)
        obstacle = obstacle or (None if found else second)
    note = obstacle and f"flash_attention is set, but {obstacle}."
    if not deterministic:
        return Candidates([*(name + _RACING for name in found), "sdpa"], note)
    kernels = []
    for name in (*found, *_torch_backends(config, device, dtype)):
        is_flash_2 = name in (_FLASH_2, "sdpa-flash") and device.type == "cuda"
        kernels += [name + _SPLIT, name] if is_flash_2 and not torch.version.hip else [name]
    return Candidates(kernels, note)


def _flash_obstacle(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, compiler_recomputes: bool
) -> str | None:
    if device.type != "cuda":
        return "flash-attn needs a GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return "flash-attn needs precision amp_bf16 or amp_fp16"
    if config.head_size > 256:
        return "flash-attn takes heads of at most 256 elements"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "flash-attn needs an Ampere GPU or newer"
    if compiler_recomputes and config.attention_dropout:  # It is not told that the kernel draws.
        return "compiled activation checkpointing would redraw flash-attn's dropout masks"
    return None


def _has_flash_3(config: ModelConfig, device: torch.device, deterministic: bool) -> bool:
    """It is for Hopper, has no dropout, and is deterministic only for heads of up to 192."""
    hopper = not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    if not hopper or config.attention_dropout or (deterministic and config.head_size > 192):
        return False
    try:
        importlib.import_module("flash_attn_interface")
    except (ImportError, OSError):
        return False
    return True


def _flash_3_obstacle() -> str | None:
    """Builds from before its operators came cannot be compiled, and can hang on grouped heads."""
    forward = getattr(sys.modules["flash_attn_interface"], "_flash_attn_forward", None)
    if isinstance(forward, torch.library.CustomOpDef):
        return None
    return "flash-attn 3 is too old; build it from commit c7697bbf or later"


def _flash_2_obstacle(deterministic: bool, documents: bool) -> str | None:
    try:
        interface = importlib.import_module("flash_attn.flash_attn_interface")
    except (ImportError, OSError) as error:  # A build for another torch fails at import.
        return f"flash-attn cannot be imported ({error}); `pip install flash-attn` adds it"
    if deterministic and getattr(interface, "USE_TRITON_ROCM", False):
        return "flash-attn's Triton build for ROCm has no deterministic backward pass"
    if deterministic and torch.version.hip and not documents:  # Those would need a dense mask.
        return "flash-attn's deterministic backward pass on ROCm clears gigabytes for each layer"
    return None


def _torch_backends(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Those that obey `use_deterministic_algorithms`, as cuDNN's does not."""
    if device.type != "cuda":
        return ["sdpa-math" if config.attention_dropout else "sdpa-flash"]
    shape = (1, config.n_heads, config.max_sequence_length, config.head_size)
    x = torch.empty(shape, device=device, dtype=dtype, requires_grad=True)
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(x, x, x, None, config.attention_dropout, True, False)
    fits = (
        not config.alibi and cuda.can_use_flash_attention(call),
        cuda.can_use_efficient_attention(call),
        True,
    )
    return [name for name, usable in zip(_PINNED, fits, strict=True) if usable]


def check(kernel: str, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless both passes agree with the plain formula and, if it promises to, repeat."""
    heads = config.n_heads, config.kv_heads, config.kv_heads, config.n_heads
    shapes = [(1, min(config.max_sequence_length, 512), n, config.head_size) for n in heads]
    *inputs, grad = (
        # Copied, since attention kernels need aligned addresses.
        noise(device, *shape, seed=seed).to(dtype, copy=True)
        for seed, shape in enumerate(shapes)
    )

    def passes(name: str, precision: torch.dtype, window: int | None) -> list[Tensor]:
        q, k, v = (x.to(precision, copy=True).requires_grad_() for x in inputs)
        visibility = Visibility()
        if window:
            flash = name in FLASH_ATTN
            visibility = build_visibility(
                config, q, precision, window=window, takes_boundaries=flash
            )
        mixed = attend(name, q, k, v, visibility, 0.0)
        return [mixed.detach(), *torch.autograd.grad(mixed, (q, k, v), grad.to(precision))]

    # In so short a window, one key too many shows.
    for window in (None, 4) if any(config.windows) else (None,):
        found = passes(kernel, dtype, window)
        expect_close(found, passes("sdpa-math", torch.float32, window), 0.03)
        if kernel != "sdpa" and not kernel.endswith(_RACING):
            expect_close(passes(kernel, dtype, window), found)


def attend(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, dropout: float
) -> Tensor:
    """Causal attention over tensors of [batch, position, head, element]."""
    bias, group = visibility.bias, q.shape[2] // k.shape[2]
    if visibility.bands:
        return _attend_in_bands(kernel, q, k, v, visibility.bands, dropout)
    if kernel.endswith(_SPLIT):
        kernel, heads = kernel.removesuffix(_SPLIT), k.shape[2]
        processors = torch.cuda.get_device_properties(q.device).multi_processor_count
        first = heads_in_first_call(heads, int(len(q) * group), processors)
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
    pinned = kernel in _PINNED and (bias is None or kernel == "sdpa-math")
    backends = [_PINNED[kernel]] if pinned else list(_PINNED.values())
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


def _attend_in_bands(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, bands: Sequence[Tensor], dropout: float
) -> Tensor:
    # Split and joined, since the gradient of each slice would be as large as the whole.
    size, parts = bands[0].shape[-2], []
    qs, ks, vs = (x.split(size, dim=1) for x in (q, k, v))
    for index, bias in enumerate(bands):
        near = slice(index - (bias.shape[-1] - bias.shape[-2]) // size, index + 1)
        keys, values = torch.cat(ks[near], dim=1), torch.cat(vs[near], dim=1)
        parts.append(attend(kernel, qs[index], keys, values, Visibility(bias), dropout))
    return torch.cat(parts, dim=1)


def heads_in_first_call(heads: int, pairs_per_head: int, processors: int) -> int:
    """Where to cut the key heads in two calls of flash-attn 2; all of them, if one is as good.

    Its deterministic backward pass gives each pair of sequence and query head just enough blocks
    to cover the processors, and they run in waves: 64 pairs on 108 make 128 blocks, and the second
    wave is nearly idle. 54 pairs and then 10 take two thirds of that time.
    """
    best, least = heads, 0.85 * _backward_time(heads * pairs_per_head, processors)
    for first in range(heads - 1, 0, -1):
        time = _backward_time(first * pairs_per_head, processors)
        time += _backward_time((heads - first) * pairs_per_head, processors)
        if time < least:
            best, least = first, time
    return best


def _backward_time(pairs: int, processors: int) -> float:
    """In units of what one processor takes for one pair."""
    blocks_per_pair = -(-processors // pairs)
    # The last term is an allowance for each call's own cost.
    return -(-pairs * blocks_per_pair // processors) / blocks_per_pair + 0.02


def _flash_attn(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, dropout: float
) -> Tensor:
    options: dict[str, Any] = {"causal": True, "deterministic": not kernel.endswith(_RACING)}
    if kernel.startswith(_FLASH_3):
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
