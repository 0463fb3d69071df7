"""AdamW and LionW, on one rank's shards.

Every kernel here rounds an element alike wherever it lies in a shard. torch's fused AdamW does
not, and is kept for `determinism: off`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from olmo_resume.distributed.digests import digest_key
from olmo_resume.kernels.adamw import adamw_update, torch_adamw, update_in_pieces
from olmo_resume.optim.groups import Group
from olmo_resume.optim.rules import ElementwiseRule, RuleState, UpdateInputs


@dataclass(frozen=True)
class _Batch:
    """Parameters of one group that have had as many updates, in the form that kernels take."""

    count: int
    settings: list[float]  # The learning rate, the weight decay, both betas, and epsilon.
    gradients: list[Tensor]
    clip_factors: list[float]
    first_rows: list[int]
    state: list[Tensor]  # All the weights, and then all of each moment.
    digest_keys: list[int]  # One for each tensor of `state`.


class _BatchedRule(ElementwiseRule):
    def __init__(
        self, groups: Mapping[str, Group], *, selective: bool, state: RuleState | None = None
    ) -> None:
        """`groups` has each parameter's. `selective` leaves the elements whose gradient is zero."""
        super().__init__(groups, state)
        self._groups, self._selective = groups, selective
        keys = [key for name in groups for key in (f"model/{name}", *self.moments_of(name))]
        self._digest_keys = {key: digest_key(key) for key in keys}

    def _batches(self, update: UpdateInputs) -> Iterator[_Batch]:
        alike = defaultdict(list)
        for name in self.gradients_in(update):
            alike[id(self._groups[name]), update.count(name)].append(name)
        for (_, count), names in alike.items():
            group, rate = self._groups[names[0]], update.learning_rates[names[0]]
            shards = {f"model/{name}": update.weights[name] for name in names}
            for moment in self.moment_names:
                shards |= {f"{moment}/{name}": self.moments[f"{moment}/{name}"] for name in names}
            yield _Batch(
                count=count,
                settings=[rate, group.weight_decay, *group.betas, group.eps],
                gradients=[update.gradients[name].local for name in names],
                clip_factors=[update.clip_factors[name] for name in names],
                first_rows=[update.weights[name].first_row for name in names],
                state=[shard.local for shard in shards.values()],
                digest_keys=[self._digest_keys[key] for key in shards],
            )

    def _next_mean(self, name: str, gradient: Tensor) -> Tensor | None:
        mean = self.moments.get(f"exp_avg/{name}")
        return None if mean is None else mean.local.lerp(gradient, 1 - self._groups[name].betas[0])


class AdamW(_BatchedRule):
    moment_names = "exp_avg", "exp_avg_sq"

    def __init__(
        self,
        groups: Mapping[str, Group],
        *,
        selective: bool,
        allow_inexact: bool,
        state: RuleState | None = None,
    ) -> None:
        """`allow_inexact` takes torch's fused kernel where ours cannot run."""
        super().__init__(groups, selective=selective, state=state)
        self._allow_inexact = allow_inexact

    def step(self, update: UpdateInputs) -> Tensor | None:
        if self._allow_inexact and not adamw_update.is_fused:
            for batch in self._batches(update):
                fused = partial(
                    torch_adamw, settings=batch.settings, updates=batch.count, fused=True
                )
                update_in_pieces(
                    fused, batch.gradients, batch.state, batch.clip_factors, self._selective
                )
            return None
        digests = update.weights[self.names[0]].local.new_zeros(2, dtype=torch.int64)
        for batch in self._batches(update):
            adamw_update(
                digests,
                batch.gradients,
                batch.state,
                batch.digest_keys,
                batch.first_rows,
                batch.clip_factors,
                batch.settings,
                batch.count,
                self._selective,
            )
        return digests

    def direction(self, name: str, gradient: Tensor, count: int) -> Tensor | None:
        if (mean := self._next_mean(name, gradient)) is None:
            return None
        group = self._groups[name]
        beta1, beta2 = group.betas
        square = self.moments[f"exp_avg_sq/{name}"].local.lerp(gradient.square(), 1 - beta2)
        spread = square.sqrt_() / math.sqrt(1 - beta2 ** (count + 1)) + group.eps
        return mean / (1 - beta1 ** (count + 1)) / spread * group.lr_factor


class LionW(_BatchedRule):
    moment_names = ("exp_avg",)

    def step(self, update: UpdateInputs) -> None:
        for batch in self._batches(update):
            lionw = partial(_lionw, settings=batch.settings)
            update_in_pieces(
                lionw, batch.gradients, batch.state, batch.clip_factors, self._selective
            )

    def direction(self, name: str, gradient: Tensor, count: int) -> Tensor | None:
        return self._next_mean(name, gradient)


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
