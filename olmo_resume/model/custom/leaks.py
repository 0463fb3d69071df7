"""Whether a user's model keeps the documents of an instance apart."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


def leaks(model: nn.Module, shape: torch.Size, boundary: int, run: Callable[[], object]) -> bool:
    """`run` makes both passes of a batch whose targets all lie in a document from `boundary` on.

    Unless something leaks, the gradient at the tokens before it is exactly zero. Logits would be
    a worse witness: other tokens change the rounding of an expert's products.
    """
    probes: list[Tensor] = []

    def add_probe(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        if embedded.shape[:-1] != shape:
            return embedded
        probes.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + probes[-1]

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(add_probe))
        run()
    gradients = (probe.grad[:, :boundary] for probe in probes if probe.grad is not None)
    return any(bool((gradient.abs() > 0).any()) for gradient in gradients)
