"""The two kinds of update rule, of which a config's optimizer and an `ExactRun`'s are both made.

An `ElementwiseRule` updates each rank's rows where they lie. A `WholeTensorRule` sends each tensor
to one rank, its owner, and the result back. Under either, the rank count changes no bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from olmo_resume.distributed.owners import Owners, Task
from olmo_resume.distributed.shards import Shard


@dataclass(frozen=True)
class UpdateInputs:
    """What one update is made from. Each mapping is by parameter."""

    number: int  # The count of updates so far. It keys what a rule draws at random.
    weights: Mapping[str, Shard]
    gradients: Mapping[str, Shard]  # A rule may overwrite them. A parameter with none is left.
    # A user's own loop gives none of these: it has clipped already, and its groups hold the rates.
    clip_factors: Mapping[str, float] = field(default_factory=dict)
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    missed: Mapping[str, int] = field(default_factory=dict)  # The updates with no gradient.

    def count(self, name: str) -> int:
        """The updates that this parameter has had."""
        return self.number - self.missed.get(name, 0)


@dataclass
class RuleState:
    """All that a rule remembers. It holds no weights, and outlives a change of settings."""

    # Sharded as the weights are, and named `MOMENT/PARAMETER`.
    moments: dict[str, Shard] = field(default_factory=dict)
    # By parameter, the rank that owns each run of its rows.
    owners: dict[str, dict[range, int]] = field(default_factory=dict)
    # By parameter, whatever this rank keeps as its owner.
    at_owner: dict[str, Any] = field(default_factory=dict)


class UpdateRule(ABC):
    """Updates some of a model's parameters. Every rank makes every call."""

    moment_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, names: Iterable[str], state: RuleState | None = None) -> None:
        self.names = list(names)
        self.state = state or RuleState()

    @abstractmethod
    def step(self, update: UpdateInputs) -> Tensor | None:
        """Update those of its parameters that have a gradient.

        Where a kernel gives them at no further cost, return this rank's parts of the digests of
        their new weights and moments.
        """

    @property
    def moments(self) -> dict[str, Shard]:
        return self.state.moments

    @property
    def parts(self) -> dict[str, Any]:
        """By name, the parts of a checkpoint that hold the rest of its state."""
        return {}

    def local_digest(self) -> Tensor | int:
        """This rank's part of a digest of the state that is not among `moments`."""
        return 0

    def moments_of(self, name: str) -> list[str]:
        return [f"{moment}/{name}" for moment in self.moment_names]

    def hold_moments(self, weights: Mapping[str, Shard], *, without: Collection[str]) -> None:
        """Have moments for all of its parameters but those. New ones are zero."""
        held, self.state.moments = self.state.moments, {}
        for moment in self.moment_names:
            for name in self.names:
                if name not in without:
                    key, weight = f"{moment}/{name}", weights[name]
                    self.moments[key] = held.get(key) or weight.holding(
                        torch.zeros_like(weight.local)
                    )

    def reset(self) -> None:
        for moment in self.moments.values():
            moment.local.zero_()
        self.state.at_owner.clear()

    def gradients_in(self, update: UpdateInputs) -> dict[str, Shard]:
        return {name: update.gradients[name] for name in self.names if name in update.gradients}


class ElementwiseRule(UpdateRule):
    """Sends nothing. It must round an element alike wherever that lies in a shard."""

    def direction(self, name: str, gradient: Tensor, count: int) -> Tensor | None:
        """The coming update of one shard, per unit of learning rate, before any sign or decay.

        None where that would take the update itself to find.
        """
        return None


class WholeTensorRule(UpdateRule):
    """Has each tensor, or each matrix within it, worked on whole by the rank that owns it."""

    def __init__(
        self,
        names: Iterable[str],
        *,
        costs: Mapping[tuple[str, range], int],
        owners: Owners,
        state: RuleState | None = None,
    ) -> None:
        """`costs` has an entry for each run of a parameter's rows that needs an owner.

        A state that is taken over keeps its owners, since part of it may lie with them.
        """
        super().__init__(names, state)
        self.owners = owners
        if not self.state.owners:
            assigned = owners.assign(costs)
            for name, rows in costs:
                self.state.owners.setdefault(name, {})[rows] = assigned[name, rows]

    def clipped_gradients(self, update: UpdateInputs) -> dict[str, Shard]:
        gradients = self.gradients_in(update)
        for name, gradient in gradients.items():
            if (factor := update.clip_factors.get(name, 1.0)) != 1.0:
                gradient.local.mul_(factor)
        return gradients

    def run_at_owners(
        self, tensors: Mapping[str, Sequence[Shard]], work: Callable[..., Tensor]
    ) -> None:
        """Each owner calls `work(name, *whole_tensors)`. The result replaces the first of them."""
        tasks = [
            Task(name=name, rows=rows, shards=shards, owner=owner)
            for name, shards in tensors.items()
            for rows, owner in self.state.owners[name].items()
        ]
        self.owners.run(tasks, lambda task, *whole: work(task.name, *whole))


class RuleSet:
    """All the rules of a run. This is what the engine saves, loads and digests."""

    def __init__(self, rules: Iterable[UpdateRule]) -> None:
        self.rules = list(rules)

    @property
    def moments(self) -> dict[str, Shard]:
        return {key: shard for rule in self.rules for key, shard in rule.moments.items()}

    @property
    def parts(self) -> dict[str, Any]:
        """Loading these makes room for `moments`."""
        return {name: part for rule in self.rules for name, part in rule.parts.items()}

    def local_digest(self) -> Tensor | int:
        """This rank's part of a digest of the state that is not among `moments`."""
        return sum(rule.local_digest() for rule in self.rules)
