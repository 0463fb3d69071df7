"""The optimizers that a user has built on a sharded model, and steps in a loop of their own."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from types import MethodType
from typing import Any

import torch

from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.sharding import ShardedModel
from olmo_resume.errors import UserError
from olmo_resume.optim.per_parameter import PART_NAME, PerParameterRule
from olmo_resume.optim.regrouping import in_order, places_by_members
from olmo_resume.optim.rules import RuleSet, UpdateInputs
from olmo_resume.optim.user_groups import SavedGroups
from olmo_resume.optim.user_rules import CopyFactory, ShardedTorchRule

# These round an element alike wherever it lies. A subclass may not.
KNOWN_ELEMENTWISE = torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD
_GROUPS_PART_NAME = "stock_optimizer"


class UserOptimizer:
    """One optimizer, with its rule and its part of a checkpoint. `number` counts from 1."""

    rule: ShardedTorchRule | PerParameterRule
    part: ShardedTorchRule | SavedGroups

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: ShardedModel,
        *,
        number: int,
        owners: Owners,
        seed: int,
    ) -> None:
        self.optimizer, self.model = optimizer, model
        self.groups = SavedGroups(optimizer, model.module)
        suffix, prefix = (f" #{number}", f"optimizer{number}.") if number > 1 else ("", "")
        self.part_name = _GROUPS_PART_NAME + suffix
        # A schedule-free one is elementwise too, and its eval() needs the state at hand.
        if type(optimizer) in KNOWN_ELEMENTWISE or hasattr(optimizer, "eval"):
            self.rule = self.part = ShardedTorchRule(
                optimizer, model.module, rank=model.world.rank, prefix=prefix
            )
            return
        factory = CopyFactory(optimizer, model.module)
        self.part = self.groups
        self.rule = PerParameterRule(
            factory,
            frozen={name for name, p in model.module.named_parameters() if not p.requires_grad},
            owners=owners,
            world=model.world,
            seed=seed,
            part_name=PART_NAME + suffix,
            prefix=prefix,
        )
        factory.gather_initial_state(is_needed=self.rule.owns)

    @property
    def steps_whole_tensors(self) -> bool:
        return isinstance(self.rule, PerParameterRule)

    def replace_step(self, steps_so_far: Callable[[], int]) -> None:
        """Have the optimizer's `step` run its rule."""
        optimizer, model = self.optimizer, self.model
        sizes = [len(group["params"]) for group in optimizer.param_groups]

        def step(_: Any, closure: Any = None) -> None:
            if closure is not None or sizes != [len(g["params"]) for g in optimizer.param_groups]:
                raise UserError(
                    f"Under ExactRun, {type(optimizer).__name__}.step takes no closure, and its "
                    "parameters are fixed at restore. To train some only later, freeze them until "
                    "then."
                )
            optimizer._opt_called = True  # type: ignore[attr-defined]  # Schedulers look for it.
            update = UpdateInputs(
                number=steps_so_far(), weights=model.parameters, gradients=model.gradients()
            )
            self.rule.step(update)

        hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
        hooked._wrapped_by_lr_sched = True
        optimizer.step = MethodType(hooked, optimizer)  # type: ignore[method-assign]
        optimizer.state.clear()


class UserOptimizers(RuleSet):
    """All of a run's. A program may list them, and their groups, in another order at a resume."""

    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        model: ShardedModel,
        *,
        owners: Owners,
        seed: int,
    ) -> None:
        self._model = model
        self._owners = owners
        self._seed = seed
        self.each = [
            UserOptimizer(optimizer, model, number=number, owners=owners, seed=seed)
            for number, optimizer in enumerate(optimizers, 1)
        ]
        super().__init__(each.rule for each in self.each)

    @property
    def parts(self) -> dict[str, Any]:
        return super().parts | {each.part_name: each.part for each in self.each}

    @property
    def whole_tensor_parts(self) -> list[str]:
        """The part of each optimizer that steps whole tensors."""
        return [each.part_name for each in self.each if each.steps_whole_tensors]

    def replace_steps(self, steps_so_far: Callable[[], int]) -> None:
        for each in self.each:
            if each.steps_whole_tensors:
                each.replace_step(steps_so_far)

    def settings(self) -> dict[str, dict[str, Any]]:
        """By part, as a checkpoint would hold them."""
        return {each.part_name: each.part.state_dict() for each in self.each}

    def schedulers(self, user_parts: Mapping[str, Any]) -> dict[str, str]:
        """For each of the user's parts that belongs to an optimizer, that optimizer's part."""
        return {
            name: each.part_name
            for name, part in user_parts.items()
            for each in self.each
            if getattr(part, "optimizer", None) is each.optimizer
        }

    def in_saved_order(self, saved: Mapping[str, Any]) -> "UserOptimizers":
        """These optimizers, each with the part and the tensors' names that it was saved under."""
        if not self._has_as_many(saved):
            return self
        now, then = (
            [list(chain(*settings[each.part_name]["members"])) for each in self.each]
            for settings in (self.settings(), saved)
        )
        order = places_by_members(now, then, "optimizer")
        if order == sorted(order):
            return self
        optimizers = [self.each[order.index(place)].optimizer for place in range(len(order))]
        return UserOptimizers(optimizers, self._model, owners=self._owners, seed=self._seed)

    def regrouped(self, saved: Mapping[str, Any], *, name: str, part: Any, fresh: Any) -> Any:
        """The saved outline of one of the user's parts, such as a scheduler, for the groups as
        they are listed now. `fresh` is its outline as the program has made it."""
        outline, its_optimizer = saved["user"][name], getattr(part, "optimizer", None)
        sizes = [len(each.optimizer.param_groups) for each in self.each]
        for each in self.each:
            is_its_own = its_optimizer is each.optimizer
            if isinstance(its_optimizer, torch.optim.Optimizer) and not is_its_own:
                continue
            order = each.groups.saved_order(saved[each.part_name])
            if order != sorted(order):
                belongs = is_its_own or sizes.count(len(order)) == 1
                outline = in_order(outline, fresh, order, name, belongs=belongs)
        return outline

    def difference(self, saved: Mapping[str, Any]) -> str | None:
        """In words, what is not as in the checkpoint with these parts."""
        if not self._has_as_many(saved):
            return "number of optimizers"
        pairs = [(saved[name], now) for name, now in self.settings().items()]
        if any(then["kind"] != now["kind"] for then, now in pairs):
            return "optimizer"
        if any(len(then["groups"]) != len(now["groups"]) for then, now in pairs):
            return "number of parameter groups"
        return None

    def _has_as_many(self, saved: Mapping[str, Any]) -> bool:
        then = {name for name in saved if name.startswith(_GROUPS_PART_NAME)}
        return then == {each.part_name for each in self.each}
