"""AdamW and LionW on one rank's shards.

Every kernel here rounds an element alike wherever it lies in a shard, so the update does not
depend on the rank count. torch's fused AdamW does not, and is kept for `determinism: off`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from olmo_resume.config import OptimizerConfig
from olmo_resume.distributed.shards import Shard, elements_per_pass
from olmo_resume.optim.groups import parameter_groups

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "lionw": ("exp_avg",)}


class Optimizer:
    def __init__(
        self, config: OptimizerConfig, parameters: Mapping[str, Shard], *, fused: bool = False
    ) -> None:
        self.config, self.parameters, self.fused = config, parameters, fused
        self.groups = parameter_groups(parameters, config)
        self.moments = {
            f"{moment}/{name}": shard.holding(torch.zeros_like(shard.local))
            for moment in MOMENTS[config.name]
            for name, shard in parameters.items()
        }
        self.updates = 0  # Adam's count, which is not the step: OLMo's own is one ahead.
        self.grad_norm_averages: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "grad_norm_averages": dict(self.grad_norm_averages)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        self.grad_norm_averages = dict(state["grad_norm_averages"])

    def reset(self) -> None:
        self.updates, self.grad_norm_averages = 0, {}
        for moment in self.moments.values():
            moment.local.zero_()

    def clip_fixed(self, total_norm: float, limit: float) -> dict[str, float]:
        """What to multiply each gradient by, to hold the global norm to the limit."""
        return dict.fromkeys(self.parameters, min(1.0, limit / (total_norm + 1e-6)))

    def clip_adaptive(
        self, norms: Mapping[str, float], ratio: float, step: int
    ) -> dict[str, float]:
        """What to multiply each gradient by, to hold it near its own running average."""
        beta, factors = max(self.config.betas), {}
        for name, norm in norms.items():
            average = self.grad_norm_averages.get(name, norm)
            factors[name] = min(1.0, ratio * average / (norm + 1e-6))
            if step > 1:  # OLMo does not trust the first step's norms.
                self.grad_norm_averages[name] = beta * average + (1 - beta) * factors[name] * norm
        return factors

    def step(
        self, gradients: Mapping[str, Shard], factors: Mapping[str, float], learning_rate: float
    ) -> None:
        """Scale the gradients by their factors, in place, and update."""
        update = self._adamw if self.config.name == "adamw" else self._lionw
        for group in self.groups:
            for batch in self._batches(group.names, gradients):
                names, weights, grads, *moments = (list(part) for part in zip(*batch, strict=True))
                if any(factors[name] != 1.0 for name in names):
                    torch._foreach_mul_(grads, [factors[name] for name in names])
                state = [weights, *moments]
                selective = self.config.selective_updates
                before = [[piece.clone() for piece in part] for part in state if selective]
                update(grads, learning_rate, group.weight_decay, *state)
                for part, old_part in zip(state, before, strict=False):
                    for piece, old, grad in zip(part, old_part, grads, strict=True):
                        torch.where(grad == 0, old, piece, out=piece)
        self.updates += 1

    def direction(self, name: str, gradient: Tensor) -> Tensor:
        """The coming update of one shard, per unit of learning rate, before any sign or decay."""
        beta1, beta2 = self.config.betas
        mean = self.moments[f"exp_avg/{name}"].local.lerp(gradient, 1 - beta1)
        if self.config.name == "lionw":
            return mean
        square = self.moments[f"exp_avg_sq/{name}"].local.lerp(gradient.square(), 1 - beta2)
        count = self.updates + 1
        spread = square.sqrt_() / math.sqrt(1 - beta2**count) + self.config.eps
        return mean / (1 - beta1**count) / spread

    def _batches(self, names: list[str], gradients: Mapping[str, Shard]) -> Iterator[list[Any]]:
        """Matching pieces of weight, gradient and moments, few enough to bound the temporaries."""
        batch, elements = [], 0
        for name in names:
            moments = [self.moments[f"{moment}/{name}"] for moment in MOMENTS[self.config.name]]
            shards = [self.parameters[name], gradients[name], *moments]
            if not shards[0].local.numel():
                continue
            limit = elements_per_pass(shards[0].local.device)
            for pieces in zip(*(s.local.view(-1).split(limit) for s in shards), strict=True):
                batch.append((name, *pieces))
                elements += pieces[0].numel()
                if elements >= limit:
                    yield batch
                    batch, elements = [], 0
        if batch:
            yield batch

    def _adamw(self, grads: list[Tensor], rate: float, decay: float, *state: list[Tensor]) -> None:
        weights, means, squares = state
        device = weights[0].device if self.fused else "cpu"
        counts = list(torch.full((len(weights),), float(self.updates), device=device).unbind())
        beta1, beta2 = self.config.betas
        adamw(
            weights,
            grads,
            means,
            squares,
            [],
            counts,
            foreach=not self.fused,
            fused=self.fused,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=rate,
            weight_decay=decay,
            eps=self.config.eps,
            maximize=False,
        )

    def _lionw(self, grads: list[Tensor], rate: float, decay: float, *state: list[Tensor]) -> None:
        weights, means = state
        beta1, beta2 = self.config.betas
        # Products and sums are kept apart, so that no kernel can fuse them in its body alone.
        signs = torch._foreach_mul(means, beta1)
        torch._foreach_add_(signs, torch._foreach_mul(grads, 1 - beta1))
        torch._foreach_sign_(signs)
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_add_(weights, signs, alpha=-rate)
        torch._foreach_mul_(means, beta2)
        torch._foreach_add_(means, torch._foreach_mul(grads, 1 - beta2))
