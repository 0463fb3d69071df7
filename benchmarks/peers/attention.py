"""Times every attention kernel that the bare loop could use, with no promise to repeat its bits."""

import math
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from olmo_resume.config import TrainConfig
from olmo_resume.model.attention.choice import candidates
from olmo_resume.model.attention.kernels import attend, mask_form
from olmo_resume.model.masks import build_visibility

_FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, *_FLASH_FIRST]
_TRIALS = 10  # The quickest counts: the first builds the kernel, and other trainers are starting.


def fastest_attention(
    config: TrainConfig, device: torch.device, dtype: torch.dtype
) -> tuple[str, list[SDPBackend]]:
    """A kernel's name, and the order in which torch is to try its backends."""
    kernels = candidates(config.model, device, dtype, deterministic=False).kernels
    choices = [(kernel, _FLASH_FIRST) for kernel in kernels]
    if device.type == "cuda" and not torch.version.hip:
        choices.append(("sdpa", _CUDNN_FIRST))
    if len(choices) == 1:
        return choices[0]
    return min(choices, key=lambda choice: _seconds(*choice, config, device, dtype))


def _seconds(
    kernel: str,
    backends: list[SDPBackend],
    config: TrainConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """For both passes of one microbatch, through each kind of layer."""
    model, quickest = config.model, math.inf
    size = config.device_train_microbatch_size, model.max_sequence_length
    q, k, v = (
        torch.randn(*size, heads, model.head_size, device=device, dtype=dtype, requires_grad=True)
        for heads in (model.n_heads, model.kv_heads, model.kv_heads)
    )
    windows = [model.window(layer) for layer in range(min(model.n_layers, 4))]
    masks = [build_visibility(model, q, dtype, window=w, form=mask_form(kernel)) for w in windows]
    for _ in range(_TRIALS):
        began = time.perf_counter()
        with sdpa_kernel(backends, set_priority=True):
            for visibility in masks:
                mixed = attend(kernel, q, k, v, visibility, 0.0)
                torch.autograd.grad(mixed, (q, k, v), mixed.detach())
        mixed.sum().item()  # Waits for the device.
        quickest = min(quickest, time.perf_counter() - began)
    return quickest
