"""OLMo's three kinds of norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from olmo_resume.config import ModelConfig
from olmo_resume.model.sizes import norms_have_bias


class Norm(nn.Module):
    """A norm over the last dimension, of the kind that `layer_norm_type` names."""

    def __init__(self, config: ModelConfig, size: int, affine: bool) -> None:
        super().__init__()
        self.kind, self.eps = config.layer_norm_type, config.layer_norm_eps
        self.weight = nn.Parameter(torch.ones(size)) if affine else None
        self.bias = nn.Parameter(torch.zeros(size)) if affine and norms_have_bias(config) else None

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "rms":
            x = rms_norm(x, self.weight, self.eps)
            return x if self.bias is None else x + self.bias
        device, dtype = x.device.type, x.dtype
        if torch.is_autocast_enabled(device):
            # Autocast would choose fp32 on a GPU, and leave this operator alone on the CPU.
            low = self.kind == "low_precision"
            dtype = torch.get_autocast_dtype(device) if low else torch.float32
        weight = None if self.weight is None else self.weight.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        with torch.autocast(device, enabled=False):
            return F.layer_norm(x.to(dtype), x.shape[-1:], weight, bias, self.eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Divide by the root mean square, taken in fp32, and apply the weight."""
    # The compiler fuses torch's formula itself, and GPUs have a fused kernel for it.
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        return _RmsNorm.apply(x, weight, eps)
    with torch.autocast(x.device.type, enabled=False):
        if weight is None or weight.dtype == x.dtype:
            return F.rms_norm(x, x.shape[-1:], weight, eps)
        return F.rms_norm(x, x.shape[-1:], None, eps) * weight


class _RmsNorm(torch.autograd.Function):
    """On the CPU torch spells RMS norm as a dozen passes over memory. This makes six."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        normed = (x * inverse).to(x.dtype)
        if weight is None:
            return normed
        return normed.mul_(weight) if weight.dtype == x.dtype else normed * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        size, grad = x.shape[-1], grad.float().contiguous()
        gain = grad.new_ones(size) if weight is None else weight.float()
        # Layer norm's fused kernel, told that the mean is zero, gives every term that we need,
        # and also takes away each row's mean gradient, which is put back afterwards.
        wanted = [True, weight is not None, False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x.float(), [size], torch.zeros_like(inverse), inverse, gain, None, wanted
        )
        with torch.autocast("cpu", enabled=False):
            row_means = (grad @ gain).unsqueeze_(-1).div_(size)
        return grad_x.add_(row_means.mul_(inverse)), grad_weight, None
