"""Which parts of a user's model are gathered by themselves, and recomputed."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from olmo_resume.errors import ConfigError
from olmo_resume.model.block import RECOMPUTES_BLOCK, Block

_LISTS = (nn.ModuleList, nn.Sequential)
# A list of any other name may hold experts, which only some microbatches call.
_LISTS_OF_LAYERS = ("blocks", "layers", "layer", "h")


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The model's `sharding_units()`, or else the members of its outermost lists of layers."""
    if not hasattr(model, "sharding_units"):
        return list(dict.fromkeys(_layers(model, is_list=False)))
    named, inside = list(model.sharding_units()), list(model.modules())[1:]  # type: ignore[operator]
    if strays := [unit for unit in named if unit not in inside or not _is_callable(unit)]:
        raise ConfigError(
            f"model.custom: sharding_units() gives a {type(strays[0]).__name__}. "
            "Give modules inside the model, each with a forward method."
        )
    return [module for module in inside if module in named]


def _layers(module: nn.Module, is_list: bool) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        if is_list and _is_callable(child):
            yield child
        elif not is_list or isinstance(child, nn.ModuleList):
            of_layers = isinstance(child, _LISTS) and (is_list or name in _LISTS_OF_LAYERS)
            if of_layers or not isinstance(child, nn.ModuleList):
                yield from _layers(child, of_layers)


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def separable(layers: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Those that share no parameter with the rest, inner ones first, as FSDP2 takes them."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))

    in_all = uses(model)
    own = [each for each in layers if all(in_all[key] == n for key, n in uses(each).items())]
    return sorted(own, key=lambda each: len(list(each.modules())))


def recompute(layers: list[nn.Module], strategy: str | None) -> None:
    """Apply `activation_checkpointing`. The built-in blocks have applied it themselves."""
    if strategy is None:
        return
    others = {
        index: layer
        for index, layer in enumerate(layers)
        if not any(isinstance(each, Block) for each in layer.modules())
    }
    if strategy == "fine_grained" and len(others) == len(layers):
        raise ConfigError(
            "activation_checkpointing: fine_grained knows only the built-in blocks, and "
            "model.custom has none. Use whole_layer."
        )
    for index, layer in others.items():
        if RECOMPUTES_BLOCK[strategy](index):
            # In place of its method, where a wrapper module would change the parameters' names.
            layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
