"""Rotary positions, pairing element j of a head with element j + h/2."""

from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import ModelConfig


class Rotation:
    """The angles for one sequence length.

    Not a dataclass or tuple: FSDP would look inside one and cast the tables to bf16.
    """

    def __init__(self, config: ModelConfig, length: int, device: torch.device) -> None:
        exponents = torch.arange(0, config.head_size, 2, device=device, dtype=torch.float32)
        frequencies = 1.0 / config.rope_theta ** (exponents / config.head_size)
        positions = torch.arange(length, device=device, dtype=torch.float32)
        angles = positions[:, None, None] * frequencies
        self.cos, self.sin = angles.cos().repeat(1, 1, 2), angles.sin()
        self.full_precision = config.rope_full_precision

    def apply(self, x: Tensor) -> Tensor:
        """Rotate a tensor of [batch, position, head, element]."""
        cos, sin = self.cos, self.sin
        if not self.full_precision:
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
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
