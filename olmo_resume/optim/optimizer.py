"""AdamW and LionW on one rank's shards.

Every kernel here rounds an element alike wherever it lies in a shard, so the update does not
depend on the rank count. torch's fused AdamW does not, and is kept for `determinism: off`.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import OptimizerConfig
from olmo_resume.distributed.digests import digest_key
from olmo_resume.distributed.shards import Shard
from olmo_resume.kernels.adamw import adamw_update, digest_state, torch_adamw, update_in_pieces
from olmo_resume.optim.groups import Group, parameter_groups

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
        names = [*(f"model/{name}" for name in parameters), *self.moments]
        self._digest_keys = {name: digest_key(name) for name in names}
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
    ) -> Tensor:
        """Multiply the gradients by their factors, which spends them, and update.

        Return this rank's parts of the digests of the new weights and of the new moments.
        """
        shard = next(iter(self.parameters.values()))
        digests = torch.zeros(2, dtype=torch.int64, device=shard.local.device)
        for group in self.groups:
            self._update(group, digests, gradients, factors, learning_rate)
        self.updates += 1
        return digests if shard.primary else digests.zero_()

    def _update(
        self,
        group: Group,
        digests: Tensor,
        gradients: Mapping[str, Shard],
        factors: Mapping[str, float],
        rate: float,
    ) -> None:
        config, names = self.config, group.names
        moments = [f"{moment}/{name}" for moment in MOMENTS[config.name] for name in names]
        shards = [*map(self.parameters.__getitem__, names), *map(self.moments.__getitem__, moments)]
        keys = [self._digest_keys[name] for name in (*(f"model/{n}" for n in names), *moments)]
        state, first_rows = [s.local for s in shards], [s.first_row for s in shards[: len(names)]]
        grads, scales = [gradients[name].local for name in names], [factors[name] for name in names]
        settings = [rate, group.weight_decay, *config.betas, config.eps]
        selective = config.selective_updates
        if config.name == "lionw":
            update = partial(_lionw, settings=settings)
        elif self.fused and not adamw_update.is_fused:
            update = partial(torch_adamw, settings=settings, updates=self.updates, fused=True)
        else:
            return adamw_update(
                digests, grads, state, keys, first_rows, scales, settings, self.updates, selective
            )
        update_in_pieces(update, grads, state, scales, selective)
        digest_state(digests, state, keys, first_rows)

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


def _lionw(
    grads: list[Tensor], weights: list[Tensor], means: list[Tensor], *, settings: list[float]
) -> None:
    rate, decay, beta1, beta2, _ = settings
    # Products and sums are kept apart, so that no kernel can fuse them in its body alone.
    signs = torch._foreach_mul(means, beta1)
    torch._foreach_add_(signs, torch._foreach_mul(grads, 1 - beta1))
    torch._foreach_sign_(signs)
    torch._foreach_mul_(weights, 1 - rate * decay)
    torch._foreach_add_(weights, signs, alpha=-rate)
    torch._foreach_mul_(means, beta2)
    torch._foreach_add_(means, torch._foreach_mul(grads, 1 - beta2))
