"""The balancing loss that a model of `transformers` returns, as `aux_loss`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


class BalancingLoss:
    """Watches each such model in `module`, which may be one itself."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._unpadded: Tensor | None = None
        self._weights: list[tuple[Tensor, float]] = []  # Of this pass's losses.
        for each in module.modules():
            if hasattr(each, "get_output_embeddings") and _weight_in(each) is not None:
                each.register_forward_hook(self._note)

    @contextmanager
    def over(self, unpadded: Tensor | None) -> Iterator[None]:
        """Around a forward pass. `unpadded` is false at a packed batch's padding."""
        self._unpadded = unpadded
        try:
            yield
        finally:
            self._unpadded, self._weights = None, []

    def weight_of(self, loss: Tensor) -> float:
        """Its model's coefficient, also where a wrapper has passed the loss on."""
        weights = [weight for each, weight in self._weights if each is loss]
        return next(each for each in (*weights, _weight_in(self._module), 1.0) if each is not None)

    def _note(self, model: nn.Module, _: Any, output: Any) -> None:
        if not isinstance(getattr(output, "aux_loss", None), Tensor):
            return
        if self._unpadded is not None:
            output.aux_loss = _without_padding(model, output, self._unpadded)
        if (weight := _weight_in(model)) is not None:
            self._weights.append((output.aux_loss, weight))


def _weight_in(model: nn.Module) -> float | None:
    return getattr(getattr(model, "config", None), "router_aux_loss_coef", None)


def _without_padding(model: Any, output: Any, unpadded: Tensor) -> Tensor:
    """By the model's own function. The model cannot be given the mask: with one, it would take
    each row for a single document."""
    code = inspect.getmodule(inspect.unwrap(type(model).forward))
    balance = getattr(code, "load_balancing_loss_func", None)
    if balance is None or list(inspect.signature(balance).parameters) != _ARGUMENTS:
        return output.aux_loss
    logits = output.router_logits
    if len(logits[0]) != unpadded.numel():  # A wrapper has added or dropped tokens.
        return output.aux_loss
    mask = unpadded | ~unpadded.any()  # It divides by the number of tokens.
    return balance(logits, logits[0].shape[-1], model.config.num_experts_per_tok, mask)
