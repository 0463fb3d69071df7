"""The optimizer of a config: it gives each parameter its rule, clips, and counts the updates."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import OptimizerConfig
from olmo_resume.config.roles import Role, role_by_name
from olmo_resume.distributed.digests import digest_key
from olmo_resume.distributed.norms import clip_factor
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.kernels.digests import digest
from olmo_resume.optim.custom import CustomFactory
from olmo_resume.optim.elementwise import AdamW, LionW
from olmo_resume.optim.groups import parameter_groups
from olmo_resume.optim.muon import Muon
from olmo_resume.optim.per_parameter import PART_NAME, PerParameterRule
from olmo_resume.optim.rules import ElementwiseRule, RuleSet, RuleState, UpdateInputs, UpdateRule

# By the name that a config gives each rule, its state that is sharded as the weights are.
MOMENTS = {
    "adamw": AdamW.moment_names,
    "lionw": LionW.moment_names,
    "muon": Muon.moment_names,
    "custom": PerParameterRule.moment_names,
}

_digest_key = cache(digest_key)


@dataclass
class OptimizerState:
    """All that an optimizer remembers. It holds no weights, and outlives a change of settings."""

    rows: dict[str, range]  # Those of each parameter that this rank holds.
    stateless: set[str]  # Frozen from the start. Each gets its moments with its first gradient.
    updates: int = 0  # Adam's count, which is not the step: OLMo's own is one ahead.
    missed: dict[str, int] = field(default_factory=dict)  # The updates with no gradient.
    grad_norm_averages: dict[str, float] = field(default_factory=dict)
    by_rule: dict[str, RuleState] = field(default_factory=lambda: defaultdict(RuleState))


class Optimizer(RuleSet):
    """A parameter with no gradient is left as it is, with its state and its count of updates.

    Args:
        fused: Allows a kernel whose bits depend on the rank count, where that is faster.
        frozen: Parameters that get no state until their first gradient.
        world, seed: Only a custom optimizer needs these.
        state: That of an earlier optimizer, to go on from under these settings. It is taken over
            without a copy, so the earlier one must not be used again.
    """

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
        state: OptimizerState | None = None,
    ) -> None:
        self.config = config
        self.parameters = parameters
        self._frozen = set(frozen)
        roles = roles or {name: role_by_name(name) for name in parameters}
        owners = owners or Owners()
        rows = {n: range(s.first_row, s.first_row + len(s.local)) for n, s in parameters.items()}
        self.state = state or OptimizerState(rows=rows, stateless=self._frozen)
        if self.state.rows != rows:
            raise ValueError("That optimizer state is of other shards. Load it from a checkpoint.")
        self.groups = parameter_groups(parameters, config, roles)
        self._group_of = {name: group for group in self.groups for name in group.names}
        self.custom: CustomFactory | None = None

        def build(rule: str) -> UpdateRule:
            groups = {n: self._group_of[n] for n in parameters if self.rule_of(n) == rule}
            shapes = {name: parameters[name].shape for name in groups}
            kept, selective = self.state.by_rule[rule], config.selective_updates
            if rule == "adamw":
                return AdamW(groups, selective=selective, allow_inexact=fused, state=kept)
            if rule == "lionw":
                return LionW(groups, selective=selective, state=kept)
            if rule == "muon":
                return Muon(config, groups, shapes=shapes, roles=roles, owners=owners, state=kept)
            assert world is not None
            self.custom = CustomFactory(config, groups, shapes)
            return PerParameterRule(
                self.custom, frozen=frozen, owners=owners, world=world, seed=seed, state=kept
            )

        used = {group.rule for group in self.groups}
        self._rule_named = {rule: build(rule) for rule in MOMENTS if rule in used}
        super().__init__(self._rule_named.values())
        self._hold_moments(without=self.state.stateless)

    def rule_of(self, name: str) -> str:
        return self._group_of[name].rule

    @property
    def updates(self) -> int:
        return self.state.updates

    @property
    def grad_norm_averages(self) -> dict[str, float]:
        return self.state.grad_norm_averages

    def count(self, name: str) -> int:
        """The updates that Adam's bias correction takes this parameter to have had."""
        return self.state.updates - self.state.missed.get(name, 0)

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
        """Multiply the gradients by their factors, and update. The gradients are overwritten.

        Return this rank's parts of the digests of the new weights and of the new state.
        """
        state = self.state
        if not state.stateless.isdisjoint(gradients):
            self._hold_moments(without=state.stateless - gradients.keys())
        update = UpdateInputs(
            number=state.updates,
            weights=self.parameters,
            gradients=gradients,
            clip_factors=factors,
            learning_rates={n: learning_rate * g.lr_factor for n, g in self._group_of.items()},
            missed=state.missed,
        )
        digests = next(iter(self.parameters.values())).local.new_zeros(2, dtype=torch.int64)
        for rule in self.rules:
            if (of_updated := rule.step(update)) is None:
                self._add_digests(digests, rule, rule.names)
            else:
                digests += of_updated
                self._add_digests(digests, rule, [n for n in rule.names if n not in gradients])
        if self.config.step_increment_bugfix:
            state.updates += 1
            for name in self._group_of:
                if name not in gradients:
                    state.missed[name] = state.missed.get(name, 0) + 1
        return digests

    def _add_digests(self, digests: Tensor, rule: UpdateRule, names: list[str]) -> None:
        if not names:
            return
        weights = {f"model/{name}": self.parameters[name] for name in names}
        keys = (key for name in names for key in rule.moments_of(name))
        moments = {key: rule.moments[key] for key in keys if key in rule.moments}
        for total, shards in zip(digests, (weights, moments), strict=True):
            tensors = [shard.local for shard in shards.values()]
            first_rows = [shard.first_row for shard in shards.values()]
            digest(total, tensors, [_digest_key(key) for key in shards], first_rows)
        digests[1] += rule.local_digest()

    def direction(self, name: str, gradient: Tensor) -> Tensor | None:
        """As `ElementwiseRule.direction`, and None under a rule of the other kind."""
        rule = self._rule_named[self.rule_of(name)]
        if isinstance(rule, ElementwiseRule):
            return rule.direction(name, gradient, self.count(name))
        return None

    def _hold_moments(self, *, without: Iterable[str]) -> None:
        self.state.stateless = set(without) & self.parameters.keys()
        for rule in self.rules:
            rule.hold_moments(self.parameters, without=self.state.stateless)

    def state_dict(self) -> dict[str, Any]:
        state = self.state
        usual = {"updates": state.updates, "grad_norm_averages": dict(state.grad_norm_averages)}
        rare = {"missed": dict(state.missed), "stateless": sorted(state.stateless)}
        return usual | {key: value for key, value in rare.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state.updates = state["updates"]
        self.state.grad_norm_averages = dict(state["grad_norm_averages"])
        self.state.missed = dict(state.get("missed", {}))
        self._hold_moments(without=state.get("stateless", ()))

    def reset(self) -> None:
        for rule in self.rules:
            rule.reset()
        self.load_state_dict({"updates": 0, "grad_norm_averages": {}, "stateless": self._frozen})


def missing_state(
    rules: Mapping[str, str], *, parts: Mapping[str, Any], tensors: Collection[str]
) -> str | None:
    """In words, the first thing that these parameters' rules need and a checkpoint lacks."""
    if (state := parts.get("optimizer")) is None:
        return "the step count"
    stateless = set(state.get("stateless", ()))
    missed = state.get("missed", {})
    for name, rule in rules.items():
        keys = [] if name in stateless else [f"{moment}/{name}" for moment in MOMENTS[rule]]
        if missing := [key for key in keys if key not in tensors]:
            return missing[0]
        has_own_optimizer = rule == "custom" and state["updates"] > missed.get(name, 0)
        if has_own_optimizer != (name in parts.get(PART_NAME, {})):
            return f"{name}'s state under this optimizer"
    return None
