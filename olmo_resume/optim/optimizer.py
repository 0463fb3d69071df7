"""The optimizer of a config: AdamW and LionW on one rank's shards, Muon, or the user's own.

Every kernel here rounds an element alike wherever it lies in a shard, so the update does not
depend on the rank count. torch's fused AdamW does not, and is kept for `determinism: off`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import OptimizerConfig
from olmo_resume.distributed.digests import digest_key
from olmo_resume.distributed.norms import clip_factor
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.errors import ConfigError
from olmo_resume.kernels.adamw import adamw_update, digest_state, torch_adamw, update_in_pieces
from olmo_resume.kernels.digests import digest
from olmo_resume.optim.custom import CustomFactory
from olmo_resume.optim.groups import Group, Role, parameter_groups, role_by_name
from olmo_resume.optim.muon import Muon
from olmo_resume.optim.owned import OwnedOptimizer
from olmo_resume.optim.trial import Findings

# The state that is sharded as the weights are.
MOMENTS = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "lionw": ("exp_avg",),
    "muon": ("momentum_buffer",),
    "custom": (),
}
OWNED = "owned_optimizer"  # The part of a checkpoint that holds the state of a custom one.


class Optimizer:
    """A parameter with no gradient is left as it is, with its state and its count of updates.

    One that is `frozen` gets its state with its first gradient. `world` and `seed` are for a
    custom optimizer.
    """

    grad_norm_averages: dict[str, float]
    _missed: dict[str, int]  # The updates in which each parameter had no gradient.

    def __init__(
        self,
        config: OptimizerConfig,
        parameters: Mapping[str, Shard],
        *,
        fused: bool = False,
        roles: Mapping[str, Role] | None = None,
        frozen: Collection[str] = (),
        owners: Owners | None = None,
        world: World | None = None,
        seed: int = 0,
    ) -> None:
        self.fused, self._frozen, self._owners = fused, set(frozen), owners or Owners()
        self._roles = roles or {name: role_by_name(name) for name in parameters}
        self.configure(config, parameters)
        self.moments: dict[str, Shard] = {}
        names = [f"model/{name}" for name in parameters]
        names += [key for name in parameters for key in self._moment_names(name)]
        self._digest_keys = {name: digest_key(name) for name in names}
        self.parts: dict[str, OwnedOptimizer] = {}
        self.custom: CustomFactory | None = None
        if shapes := self._shapes("custom"):
            assert world is not None
            self.custom = CustomFactory(config, lambda name: self._group_of[name])
            sizes = {name: parameters[name].numel for name in shapes}
            sizes |= dict.fromkeys(self._frozen & sizes.keys(), 1)
            self.parts[OWNED] = OwnedOptimizer(
                self.custom, sizes, shapes, self._owners, world, seed
            )
        self.reset()

    def configure(
        self, config: OptimizerConfig, parameters: Mapping[str, Shard] | None = None
    ) -> None:
        """Take other rates and decays, or the same parameters in new memory. The state stays."""
        self.config = config
        if parameters is not None:
            self.parameters = parameters
        self.groups = parameter_groups(self.parameters, config, self._roles)
        self._group_of = {name: group for group in self.groups for name in group.names}
        shapes = self._shapes("muon")
        self._muon = Muon(config, shapes, {n: self._split(n) for n in shapes}, self._owners)

    def _shapes(self, rule: str) -> dict[str, tuple[int, ...]]:
        return {n: s.shape for n, s in self.parameters.items() if self.rule_of(n) == rule}

    def _split(self, name: str) -> tuple[int, ...]:
        shape, shares = self.parameters[name].shape, self._group_of[name].split
        if len(shape) < 2:
            raise ConfigError(
                f"optimizer.groups gives {name} to Muon, which needs a matrix, and its shape is "
                f"{list(shape)}. Narrow the pattern."
            )
        if not shares:
            return self._roles[name].split
        if len(shape) > 2 or any(shape[0] * share % sum(shares) for share in shares):
            raise ConfigError(
                f"optimizer.groups cannot split the rows of {name}, of shape {list(shape)}, as "
                f"{list(shares)}. Give shares that divide them, or narrow the pattern."
            )
        return tuple(shape[0] * share // sum(shares) for share in shares)

    @property
    def owned(self) -> list[OwnedOptimizer]:
        return list(self.parts.values())

    def rule_of(self, name: str) -> str:
        return self._group_of[name].rule

    def try_custom(self, device: torch.device) -> Findings:
        return self.custom.check(self._shapes("custom"), device) if self.custom else Findings()

    def _moment_names(self, name: str) -> list[str]:
        return [f"{moment}/{name}" for moment in MOMENTS[self.rule_of(name)]]

    def _hold_moments(self, stateless: Collection[str]) -> None:
        """Have moments for all parameters but these. New ones are zero."""
        self._stateless, held = set(stateless) & self.parameters.keys(), self.moments
        self.moments = {
            key: held.get(key) or shard.holding(torch.zeros_like(shard.local))
            for place in range(max(map(len, MOMENTS.values())))
            for name, shard in self.parameters.items()
            for key in self._moment_names(name)[place : place + 1]
            if name not in self._stateless
        }

    def state_dict(self) -> dict[str, Any]:
        state = {"updates": self.updates, "grad_norm_averages": dict(self.grad_norm_averages)}
        rare = {"missed": dict(self._missed), "stateless": sorted(self._stateless)}
        return state | {key: value for key, value in rare.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        self.grad_norm_averages = dict(state["grad_norm_averages"])
        self._missed = dict(state.get("missed", {}))
        self._hold_moments(state.get("stateless", ()))

    def lacks(self, parts: Mapping[str, Any], tensors: Collection[str]) -> str | None:
        """Something that this optimizer needs, and a checkpoint of these contents does not hold."""
        if (state := parts.get("optimizer")) is None:
            return "the step count"
        stateless, missed = set(state.get("stateless", ())), state.get("missed", {})
        for name in self.parameters:
            keys = [] if name in stateless else self._moment_names(name)
            if missing := [key for key in keys if key not in tensors]:
                return missing[0]
            owned = self.rule_of(name) == "custom" and state["updates"] > missed.get(name, 0)
            if owned != (name in parts.get(OWNED, {})):
                return f"{name}'s state under this optimizer"
        return None

    def reset(self) -> None:
        self.updates = 0  # Adam's count, which is not the step: OLMo's own is one ahead.
        self.grad_norm_averages, self._missed = {}, {}
        for moment in self.moments.values():
            moment.local.zero_()
        self._hold_moments(self._frozen)
        for part in self.parts.values():
            part.reset()

    def count(self, name: str) -> int:
        """The updates that Adam's bias correction takes this parameter to have had."""
        return self.updates - self._missed.get(name, 0)

    def clip_fixed(self, total_norm: float, limit: float) -> dict[str, float]:
        """What to multiply each gradient by, to hold the global norm to the limit."""
        return dict.fromkeys(self.parameters, clip_factor(total_norm, limit))

    def clip_adaptive(
        self, norms: Mapping[str, float], ratio: float, step: int
    ) -> dict[str, float]:
        """What to multiply each gradient by, to hold it near its own running average."""
        beta, factors = max(self.config.betas), {}
        for name, norm in norms.items():
            average = self.grad_norm_averages.get(name, norm)
            factors[name] = clip_factor(norm, ratio * average)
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
        if not self._stateless.isdisjoint(gradients):
            self._hold_moments(self._stateless - gradients.keys())
        counts = self.config.step_increment_bugfix
        others = []  # Those whose digests no kernel gives along with the update.
        for group in self.groups:
            by_count = defaultdict(list)
            for name in group.names:
                if name not in gradients and counts:
                    self._missed[name] = self._missed.get(name, 0) + 1
                if name in gradients and group.rule in ("adamw", "lionw"):
                    by_count[self.count(name)].append(name)
                else:
                    others.append(name)
            for count, names in by_count.items():
                alike, rate = group._replace(names=names), learning_rate * group.lr_factor
                self._update(alike, count, digests, gradients, factors, rate)
        if others:
            whole = {name: gradients[name] for name in others if name in gradients}
            self._update_whole(whole, factors, learning_rate)
            self._digest(digests, others)
        self.updates += counts
        return digests

    def _update(
        self,
        group: Group,
        count: int,
        digests: Tensor,
        gradients: Mapping[str, Shard],
        factors: Mapping[str, float],
        rate: float,
    ) -> None:
        names = group.names
        moments = [f"{moment}/{name}" for moment in MOMENTS[group.rule] for name in names]
        shards = [*map(self.parameters.__getitem__, names), *map(self.moments.__getitem__, moments)]
        keys = [self._digest_keys[name] for name in (*(f"model/{n}" for n in names), *moments)]
        state, first_rows = [s.local for s in shards], [s.first_row for s in shards[: len(names)]]
        grads, scales = [gradients[name].local for name in names], [factors[name] for name in names]
        settings = [rate, group.weight_decay, *group.betas, group.eps]
        selective = self.config.selective_updates
        if group.rule == "lionw":
            update = partial(_lionw, settings=settings)
        elif self.fused and not adamw_update.is_fused:
            update = partial(torch_adamw, settings=settings, updates=count, fused=True)
        else:
            return adamw_update(
                digests, grads, state, keys, first_rows, scales, settings, count, selective
            )
        update_in_pieces(update, grads, state, scales, selective)
        digest_state(digests, state, keys, first_rows)

    def _update_whole(
        self, gradients: Mapping[str, Shard], factors: Mapping[str, float], rate: float
    ) -> None:
        """Update the parameters whose rule needs whole tensors."""
        for name, gradient in gradients.items():
            if factors[name] != 1.0:
                gradient.local.mul_(factors[name])
        matrices = {name: each for name, each in gradients.items() if self.rule_of(name) == "muon"}
        momenta = {name: self.moments[f"momentum_buffer/{name}"] for name in matrices}
        for name, direction in self._muon.directions(matrices, momenta).items():
            group, weight = self._group_of[name], self.parameters[name]
            self._muon.apply(name, weight, direction, rate * group.lr_factor, group.weight_decay)
        if rest := {name: each for name, each in gradients.items() if name not in matrices}:
            assert self.custom is not None
            settings = partial(self.custom.settings, rate=rate)
            self.parts[OWNED].step(self.parameters, rest, settings, self.updates)

    def _digest(self, digests: Tensor, names: list[str]) -> None:
        weights = {f"model/{name}": self.parameters[name] for name in names}
        keys = (key for name in names for key in self._moment_names(name))
        moments = {key: self.moments[key] for key in keys if key in self.moments}
        for total, shards in zip(digests, (weights, moments), strict=True):
            held = [shard.local for shard in shards.values()]
            first_rows = [shard.first_row for shard in shards.values()]
            digest(total, held, [self._digest_keys[key] for key in shards], first_rows)
        for part in self.parts.values():
            digests[1] += part.local_digest()

    def direction(self, name: str, gradient: Tensor) -> Tensor | None:
        """The coming update of one shard, per unit of learning rate, before any sign or decay.

        None where that would take the update itself to find.
        """
        group = self._group_of[name]
        if f"exp_avg/{name}" not in self.moments:
            return None
        (beta1, beta2), count = group.betas, self.count(name) + 1
        mean = self.moments[f"exp_avg/{name}"].local.lerp(gradient, 1 - beta1)
        if group.rule == "lionw":
            return mean
        square = self.moments[f"exp_avg_sq/{name}"].local.lerp(gradient.square(), 1 - beta2)
        spread = square.sqrt_() / math.sqrt(1 - beta2**count) + group.eps
        return mean / (1 - beta1**count) / spread * group.lr_factor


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
