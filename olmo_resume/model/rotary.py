"""Rotary positions, pairing element j of a head with element j + h/2."""

import math
from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import ModelConfig
from olmo_resume.config.sections import RopeScalingConfig


def frequencies(
    size: int, theta: float, scaling: RopeScalingConfig | None, device: torch.device
) -> Tensor:
    """Radians a position, for each pair in a head of this size."""
    plain = 1.0 / theta ** (torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)
    if scaling is None:
        return plain
    slowed = _share_slowed(plain, theta, scaling).clamp(0, 1)
    return plain / scaling.factor * slowed + plain * (1 - slowed)


def _share_slowed(plain: Tensor, theta: float, scaling: RopeScalingConfig) -> Tensor:
    """Pairs that turned often within the original length keep their speed, and the rest slow."""
    if scaling.name == "linear":
        return torch.ones_like(plain)
    turns = scaling.original_length / (2 * math.pi)  # Of the fastest pair.
    if scaling.name == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        return (high - turns * plain) / (high - low)
    first, last = (
        len(plain) * math.log(turns / beta, theta)
        for beta in (scaling.beta_fast, scaling.beta_slow)
    )
    first = max(math.floor(first), 0)
    last = min(math.ceil(last), 2 * len(plain) - 1)
    return (torch.arange(len(plain), device=plain.device) - first) / (last - first or 1e-3)


class Rotation:
    """The angles for one sequence length, in the layers that have this window.

    Not a dataclass or tuple: FSDP would look inside one and cast the tables to bf16.
    """

    def __init__(
        self, config: ModelConfig, length: int, device: torch.device, window: int | None = None
    ) -> None:
        theta, scaling = config.rope_under(window)
        positions = torch.arange(length, device=device, dtype=torch.float32)
        angles = positions[:, None, None] * frequencies(config.head_size, theta, scaling, device)
        self.cos = angles.cos().repeat(1, 1, 2)
        self.sin = angles.sin()
        if scaling:
            self.cos, self.sin = self.cos * scaling.amplitude, self.sin * scaling.amplitude
        self.full_precision = config.rope_full_precision

    def apply(self, x: Tensor) -> Tensor:
        """Rotate a tensor of [batch, position, head, element]."""
        cos, sin = self.cos, self.sin
        if not self.full_precision:
            cos = cos.to(x.dtype)
            sin = sin.to(x.dtype)
        if not torch.compiler.is_compiling():
            return _Rotate.apply(x, cos, sin)
        first, second = x.chunk(2, dim=-1)
        return (x * cos + torch.cat((-second * sin, first * sin), dim=-1)).to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = x.shape[-1] // 2
    rotated = x * cos
    rotated[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    rotated[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return rotated.to(x.dtype)


class _Rotate(torch.autograd.Function):
    """A rotation's gradient is the opposite rotation, which needs no copies and no saved input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None
