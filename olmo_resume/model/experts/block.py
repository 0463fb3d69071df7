"""A block whose MLP is a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import ModelConfig
from olmo_resume.model.block import Block
from olmo_resume.model.counts import add_count
from olmo_resume.model.experts.layer import Experts
from olmo_resume.model.experts.router import Balance, Router, Routing
from olmo_resume.model.masks import Visibility
from olmo_resume.model.named_losses import add_loss
from olmo_resume.model.rotary import Rotation

BALANCE_LOSS, Z_LOSS = "LoadBalancingLoss", "RouterZLoss"


class ExpertBlock(Block):
    """Its shared experts, if it has any, are one MLP under the plain block's names."""

    def __init__(self, config: ModelConfig, index: int, strategy: str | None) -> None:
        super().__init__(config, index, strategy)
        assert config.moe is not None
        self.settings, self.load_name = config.moe, f"moe/load/{index}"
        self.share_of_losses = 1 / len(config.expert_layers)
        self.router = Router(config.d_model, config.moe)
        self.experts = Experts(config)

    def forward(self, x: Tensor, rotation: Rotation | None, visibility: Visibility) -> Tensor:
        x, balance = self._run(self.recompute_whole, self._routed, x, rotation, visibility)
        if balance is not None and torch.is_grad_enabled():
            share, settings = self.share_of_losses, self.settings
            add_count(self.load_name, balance.load)
            add_loss(BALANCE_LOSS, balance.loss * share, settings.balance_loss)
            add_loss(Z_LOSS, balance.z_loss * share, settings.z_loss)
        return x

    def compile(self, *args: Any, **options: Any) -> None:
        """Each part around the experts by itself. A graph that broke at them would leave all of a
        recomputed block uncompiled."""
        for name in ("_attend_and_route", "_mlp", "_combine"):
            setattr(self, name, torch.compile(getattr(self, name), *args, **options))
        # By this, torch marks a module as compiled, and the trainer keeps its own hooks out of one.
        self._compiled_call_impl = self._call_impl

    def _routed(
        self, x: Tensor, rotation: Rotation | None, visibility: Visibility
    ) -> tuple[Tensor, Balance | None]:
        x, normed, routing = self._attend_and_route(x, rotation, visibility)
        tokens = (x if normed is None else normed).flatten(0, 1)
        results, shared = self.experts(
            tokens, routing.choices, lambda: self._mlp(tokens) if self.mlp_width else None
        )
        return self._combine(x, results, routing.weights, shared), routing.balance

    def _attend_and_route(
        self, x: Tensor, rotation: Rotation | None, visibility: Visibility
    ) -> tuple[Tensor, Tensor | None, Routing]:
        x = self._attention_branch(x, rotation, visibility)
        normed = None if self.norm_after else self._part(self.ff_norm, x)
        tokens = (x if normed is None else normed).flatten(0, 1)
        return x, normed, self.router(tokens, visibility.real_tokens, visibility.piece)

    def _combine(
        self, x: Tensor, results: Tensor, weights: Tensor, shared: Tensor | None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            mixed = (weights[..., None] * results).sum(1).to(results.dtype)
        else:  # The same sum, with no copy of all the results in fp32.
            mixed = torch.bmm(weights.to(results.dtype)[:, None], results)[:, 0]
        mixed = (mixed if shared is None else mixed + shared).view(x.shape)
        return self._add(x, self._part(self.ff_norm, mixed) if self.norm_after else mixed)
