"""Attention kernels: choosing one for a run, and calling it."""

import importlib
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from olmo_resume.config import ModelConfig
from olmo_resume.model.masks import Visibility

_PINNED = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}
FLASH_ATTN = ("flash-attn", "flash-attn-nondeterministic")
KERNELS = ("sdpa", *_PINNED, *FLASH_ATTN)  # Under plain "sdpa", torch chooses at each call.


def choose_kernel(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, deterministic: bool
) -> tuple[str, str | None]:
    """Name the kernel for this run, with a line for the log if it is not the one asked for."""
    obstacle = None
    if config.flash_attention:
        obstacle = _flash_attn_obstacle(config, device, dtype, deterministic)
        if obstacle is None:
            return FLASH_ATTN[0 if deterministic else 1], None
    kernel = _best_backend(config, device, dtype) if deterministic else "sdpa"
    return kernel, obstacle and f"flash_attention is set, but {obstacle}. Using {kernel}."


def _flash_attn_obstacle(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, deterministic: bool
) -> str | None:
    if device.type != "cuda":
        return "flash-attn needs a GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return "flash-attn needs precision amp_bf16 or amp_fp16"
    if config.head_size > 256:
        return "flash-attn takes heads of at most 256 elements"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "flash-attn needs an Ampere GPU or newer"
    try:
        interface = importlib.import_module("flash_attn.flash_attn_interface")
    except (ImportError, OSError) as error:  # A build for another torch fails at import.
        return f"flash-attn cannot be imported ({error}); `pip install flash-attn` adds it"
    if deterministic and getattr(interface, "USE_TRITON_ROCM", False):
        return "flash-attn's Triton build for ROCm has no deterministic backward pass"
    return None


def _best_backend(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> str:
    """The fastest of torch's backends that obeys `use_deterministic_algorithms`; cuDNN does not."""
    if device.type != "cuda":
        return "sdpa-math" if config.attention_dropout else "sdpa-flash"
    shape = (1, config.n_heads, config.max_sequence_length, config.head_size)
    x = torch.empty(shape, device=device, dtype=dtype, requires_grad=True)
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(x, x, x, None, config.attention_dropout, True, False)
    if not config.alibi and cuda.can_use_flash_attention(call):
        return "sdpa-flash"
    return "sdpa-efficient" if cuda.can_use_efficient_attention(call) else "sdpa-math"


def attend(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, dropout: float
) -> Tensor:
    """Causal attention over tensors of [batch, position, head, element]."""
    bias = visibility.bias
    if kernel in FLASH_ATTN and bias is None:
        return _flash_attn(q, k, v, visibility.boundaries, dropout, kernel == "flash-attn")
    group = q.shape[2] // k.shape[2]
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


def _flash_attn(
    q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor | None, dropout: float, deterministic: bool
) -> Tensor:
    import flash_attn

    options = {"dropout_p": dropout, "causal": True, "deterministic": deterministic}
    if boundaries is None:
        return flash_attn.flash_attn_func(q, k, v, **options)
    longest = q.shape[1]  # A bound will do, and this one is the same for every microbatch.
    packed = (x.flatten(0, 1) for x in (q, k, v))
    return flash_attn.flash_attn_varlen_func(
        *packed, boundaries, boundaries, longest, longest, **options
    ).unflatten(0, q.shape[:2])
