"""All of a model's expert blocks together: their kernels, their load, and their biases."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from olmo_resume.errors import ConfigError
from olmo_resume.model.experts.block import ExpertBlock
from olmo_resume.model.experts.layer import Experts
from olmo_resume.model.experts.products import GROUPED, PLAIN, check_grouped, suits_grouped
from olmo_resume.model.experts.router import Router

GROUPED_KERNEL = "grouped_experts"
_MOST_STEPS_BETWEEN_TABLES = 100
_COLLAPSED = 0.8  # Of the way from an even load to every token.


class ExpertBlocks:
    """Those inside `model`, wherever a fork has put them. With none, it does nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._blocks = {n: b for n, b in model.named_modules() if isinstance(b, ExpertBlock)}
        self.layers = [each for each in model.modules() if isinstance(each, Experts)]
        self._routers = {  # By their names. A fork may have wrapped one, or put its own there.
            name: (router, block)
            for prefix, block in self._blocks.items()
            for name, router in block.named_modules(prefix=prefix)
            if isinstance(router, Router)
        }
        self._first_biases = {name: bias.clone() for name, bias in self.biases.items()}
        self._check_routers()
        self._count_copies_apart()

    def _check_routers(self) -> None:
        with_a_router = {block for _, block in self._routers.values()}
        for name, block in self._blocks.items():
            if block.settings.bias_rate and block not in with_a_router:
                raise ConfigError(
                    f"model.moe.bias_rate moves the built-in router's bias, and {name} has another "
                    "router. Wrap the built-in one, or set bias_rate to 0."
                )

    def _count_copies_apart(self) -> None:
        """A fork's copy of a block has the same layer number, but a load of its own."""
        taken = set()
        for name, block in self._blocks.items():
            if block.load_name in taken:
                block.load_name = f"moe/load/{name}"
            taken.add(block.load_name)

    @property
    def biases(self) -> dict[str, Tensor]:
        return {f"{name}.bias": router.bias for name, (router, _) in self._routers.items()}

    @property
    def unused_parameters(self) -> int:
        """How many belong to experts that a token does not choose."""
        return sum(
            stack.weight.numel() // layer.count * (layer.count - block.settings.top_k)
            for block in self._blocks.values()
            for layer in block.modules()
            if isinstance(layer, Experts)
            for stack in layer.stacks
        )

    def reset_biases(self) -> None:
        for name, bias in self.biases.items():
            bias.copy_(self._first_biases[name])

    def move_biases(self, counts: Mapping[str, Tensor]) -> None:
        for router, block in self._routers.values():
            if block.settings.bias_rate and block.training and block.load_name in counts:
                router.move_bias(counts[block.load_name].numpy(), block.settings.bias_rate)

    def metrics(self, step: int, counts: Mapping[str, Tensor]) -> dict[str, Any]:
        names = (block.load_name for block in self._blocks.values())
        loads = [counts[name].numpy() for name in names if name in counts]
        if not loads:
            return {}
        metrics: dict[str, Any] = {
            "moe/max_load": max(int(n.max()) * len(n) / max(int(n.sum()), 1) for n in loads),
            "moe/idle_experts": sum(int(np.count_nonzero(load == 0)) for load in loads),
        }
        if has_load_table(step):
            metrics["moe/load"] = [load.tolist() for load in loads]
        return metrics

    def collapse(self, counts: Mapping[str, Tensor]) -> str | None:
        """In words, the routers that send nearly every token to one and the same expert."""
        found = []
        for name, block in self._blocks.items():
            if block.load_name in counts and (load := counts[block.load_name].numpy()).any():
                top_k = block.settings.top_k
                share = top_k * load.max() / load.sum()
                even = top_k / len(load)
                if even < 1 and share - even >= _COLLAPSED * (1 - even):
                    found.append((share, name, int(load.argmax()), even))
        if not found:
            return None
        share, name, expert, even = max(found, key=lambda each: each[0])
        others = f", as have those of {len(found) - 1} more layer(s)" if found[1:] else ""
        return (
            f"the router of {name} has collapsed{others}: {share:.0%} of the tokens chose its "
            f"expert {expert}, where an even load is {even:.0%}"
        )

    def kernel_checks(
        self, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Callable[[], None]]:
        shapes = {stack.shape for each in self.layers for stack in each.stacks}
        experts = max((each.count for each in self.layers), default=0)
        if not shapes or not all(suits_grouped(experts, shape, device, dtype) for shape in shapes):
            return {}
        return {GROUPED_KERNEL: partial(_check_all, sorted(shapes), device, dtype)}

    def use_kernels(self, names: Collection[str]) -> None:
        for layer in self.layers:
            layer.products = GROUPED if GROUPED_KERNEL in names else PLAIN


def has_load_table(step: int) -> bool:
    """Steps 1 to 10, every tenth up to 100, and then every hundredth. A table has thousands of
    numbers, so every row cannot have one."""
    return step % min(10 ** (len(str(step)) - 1), _MOST_STEPS_BETWEEN_TABLES) == 0


def _check_all(shapes: list[tuple[int, int]], device: torch.device, dtype: torch.dtype) -> None:
    for shape in shapes:
        check_grouped(shape, device, dtype)
