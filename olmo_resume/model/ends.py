"""Spares the embedding and the head a gather for the backward pass, which reads neither.

An embedding's gradient needs only the tokens, and the head takes its own in the forward pass.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from olmo_resume.model.transformer import Head, Transformer

_KINDS = {"wte": nn.Embedding, "ff_out": Head}


def plain_ends(model: nn.Module, units: Sequence[nn.Module]) -> list[nn.Module]:
    """Those among the units. Call it before sharding, which changes their classes and hooks."""
    if not isinstance(model, Transformer):
        return []
    parts = model.transformer.named_children()
    return [part for name, part in parts if part in units and _is_plain(part, _KINDS.get(name))]


def _is_plain(module: nn.Module, kind: type[nn.Module] | None) -> bool:
    """A fork's subclass, hook or wrapper might use the weight in some other way."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    return type(module) is kind and not hooked and "forward" not in vars(module)


def gather_for_forward_only(ends: Sequence[Any]) -> None:
    for end in ends:
        end.set_unshard_in_backward(False)
        if isinstance(end, Head):
            end.register_forward_hook(_gather_again_for_logits)


def _gather_again_for_logits(head: Any, _: Any, output: Any) -> None:
    """A fork may train on the head's logits, whose backward pass does read the weight."""
    if isinstance(output, Tensor) and output.requires_grad:
        head.set_unshard_in_backward(True)
