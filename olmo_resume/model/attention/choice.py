"""Which attention kernels a run may use, and the check that each must pass."""

import importlib
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from olmo_resume.config import ModelConfig
from olmo_resume.kernels.kernel import expect_close, noise
from olmo_resume.model.attention.kernels import (
    FLASH_2,
    FLASH_3,
    PINNED,
    RACING,
    SPLIT,
    VARLEN,
    attend,
    mask_form,
)
from olmo_resume.model.masks import build_visibility

# Up to here a CPU's one masked call is about as quick as a call for each document.
_LONGEST_MASKED_ON_A_CPU = 2048
_LONGEST_REPEATED = 8192  # Of the sequence on which the check has a kernel repeat its bits.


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
            found += [] if obstacle else [FLASH_3]
        if (second := _flash_2_obstacle(deterministic)) is None:
            found.append(FLASH_2)
        obstacle = obstacle or (None if found else second)
    note = obstacle and f"flash_attention is set, but {obstacle}."
    backends = _torch_backends(config, device, dtype)
    if "sdpa-flash" in backends and _wants_varlen(config, device, documents):
        # It runs flash-attn 2's kernel, in calls that suit the documents' lengths.
        ahead = deterministic and documents and FLASH_2 in found
        found.insert(found.index(FLASH_2) if ahead else len(found), VARLEN)
    if not deterministic:
        return Candidates([*(name + RACING for name in found), "sdpa"], note)
    kernels = []
    for name in (*found, *backends):
        is_flash_2 = name in (FLASH_2, "sdpa-flash") and device.type == "cuda"
        kernels += [name + SPLIT, name] if is_flash_2 and not torch.version.hip else [name]
    return Candidates(kernels, note)


def _wants_varlen(config: ModelConfig, device: torch.device, documents: bool) -> bool:
    length = config.max_sequence_length
    has_windows = any(window and window < length for window in config.windows)
    if config.alibi or not (documents or has_windows):
        return False
    return device.type == "cuda" or config.flash_attention or length > _LONGEST_MASKED_ON_A_CPU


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


def _flash_2_obstacle(deterministic: bool) -> str | None:
    try:
        interface = importlib.import_module("flash_attn.flash_attn_interface")
    except (ImportError, OSError) as error:  # A build for another torch fails at import.
        return f"flash-attn cannot be imported ({error}); `pip install flash-attn` adds it"
    if deterministic and getattr(interface, "USE_TRITON_ROCM", False):
        return "flash-attn's Triton build for ROCm has no deterministic backward pass"
    if deterministic and torch.version.hip:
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
    return [name for name, usable in zip(PINNED, fits, strict=True) if usable]


def check(
    kernel: str,
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    documents: bool = False,
) -> None:
    """Raise unless both passes agree with the plain formula and, if it promises to, repeat."""
    must_repeat = kernel != "sdpa" and not kernel.endswith(RACING)
    length, short = config.max_sequence_length, min(config.max_sequence_length, 512)
    doc_lens = np.array([[short // 8, 1, short // 2]]) if documents else None
    # In so short a window, one key too many shows.
    for window in (None, 4) if any(config.windows) else (None,):
        passes = partial(_passes, config, _inputs(config, device, dtype, short), doc_lens, window)
        found = passes(kernel, dtype)
        expect_close(found, passes("sdpa-math", torch.float32), 0.03)
        if must_repeat:
            expect_close(passes(kernel, dtype), found)
    if must_repeat and length > short and _may_race_at_other_lengths(config, device):
        inputs = _inputs(config, device, dtype, min(length, _LONGEST_REPEATED))
        passes = partial(_passes, config, inputs, None, None)
        expect_close(passes(kernel, dtype), passes(kernel, dtype))


def _may_race_at_other_lengths(config: ModelConfig, device: torch.device) -> bool:
    """ROCm's AOTriton picks a backward kernel by the shape.

    Before its release 0.12 that may be one which races, even in deterministic mode. ALiBi's mask
    would be too large to try.
    """
    return device.type == "cuda" and bool(torch.version.hip) and not config.alibi


def _inputs(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, length: int
) -> list[Tensor]:
    """Queries, keys, values and the result's gradient."""
    heads = config.n_heads, config.kv_heads, config.kv_heads, config.n_heads
    return [
        # Copied, since attention kernels need aligned addresses.
        noise(device, 1, length, count, config.head_size, seed=seed).to(dtype, copy=True)
        for seed, count in enumerate(heads)
    ]


def _passes(
    config: ModelConfig,
    inputs: list[Tensor],
    doc_lens: np.ndarray | None,
    window: int | None,
    kernel: str,
    precision: torch.dtype,
) -> list[Tensor]:
    q, k, v = (x.to(precision, copy=True).requires_grad_() for x in inputs[:3])
    visibility = build_visibility(
        config, q, precision, doc_lens=doc_lens, window=window, form=mask_form(kernel)
    )
    mixed = attend(kernel, q, k, v, visibility, 0.0)
    return [mixed.detach(), *torch.autograd.grad(mixed, (q, k, v), inputs[3].to(precision))]
