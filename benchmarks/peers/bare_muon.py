"""Muon for the bare loop, from stock collectives. It makes the update of `optimizer.name: muon`.

The ranks share out the matrices, as a loop written by hand for speed would.
"""

import torch
import torch.distributed as dist
from torch import nn

from olmo_resume.config import TrainConfig
from olmo_resume.model.roles import roles_of
from olmo_resume.optim.muon import orthogonalize, rate_factor


class BareMuon:
    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self.model, self.settings = model, config.optimizer
        roles, named = roles_of(model, config.model), dict(model.named_parameters())
        matrices = [name for name, role in roles.items() if role.kind == "matrix"]
        self.weights = [named.pop(name) for name in matrices]
        self.splits = [
            roles[n].split or len(w) for n, w in zip(matrices, self.weights, strict=True)
        ]
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]
        rate, betas, eps = self.settings.learning_rate, self.settings.betas, self.settings.eps
        self.adamw = torch.optim.AdamW(named.values(), rate, betas, eps, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        settings, rank, ranks = self.settings, dist.get_rank(), dist.get_world_size()
        gradients = [weight.grad for weight in self.weights]
        torch._foreach_lerp_(self.momenta, gradients, 1 - settings.momentum)
        torch._foreach_lerp_(gradients, self.momenta, settings.momentum)
        updates = [gradient.bfloat16().full_tensor() for gradient in gradients]
        blocks = [b for u, rows in zip(updates, self.splits, strict=True) for b in u.split(rows)]
        blocks.sort(key=lambda block: block.numel())
        for block in blocks[rank::ranks]:
            found = orthogonalize(block, settings.ns_coefficients, settings.ns_steps)
            block.copy_(found * rate_factor(settings.adjust_lr_fn, *block.shape))
        for work in [dist.broadcast(b, n % ranks, async_op=True) for n, b in enumerate(blocks)]:
            work.wait()
        for weight, update in zip(self.weights, updates, strict=True):
            own = weight.to_local().mul_(1 - settings.learning_rate * settings.weight_decay)
            own.add_(update.chunk(ranks)[rank], alpha=-settings.learning_rate)
        self.adamw.step()

    def zero_grad(self) -> None:
        self.model.zero_grad()
