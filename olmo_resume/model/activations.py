"""The MLP's activations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(x: Tensor) -> Tensor:
    """Gate the first half of the last dimension by the second."""
    if not torch.compiler.is_compiling():
        return _SwiGlu.apply(x)
    value, gate = x.chunk(2, dim=-1)
    return F.silu(gate) * value


class _SwiGlu(torch.autograd.Function):
    """Keeps only its input, and writes both halves of the gradient where they belong."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        value, gate = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _swiglu_gradient(grad, *ctx.saved_tensors)


def _swiglu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    grad_x = torch.empty_like(x)
    (value, gate) = x.chunk(2, dim=-1)
    (grad_value, grad_gate) = grad_x.chunk(2, dim=-1)
    torch.ops.aten.silu.out(gate, out=grad_value).mul_(grad)
    torch.mul(grad, value, out=grad_gate)
    torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
    return grad_x


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": swiglu,
    "gelu": F.gelu,
    "relu": F.relu,
}
# The gradient of each one's input, from that of its output and the input itself.
GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": _swiglu_gradient,
    "gelu": torch.ops.aten.gelu_backward,
    "relu": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
}
