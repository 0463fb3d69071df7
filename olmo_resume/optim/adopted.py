"""Optimizers that the user has built on a sharded model, and steps in a loop of their own."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.sharding import ShardedModel
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import UserError
from olmo_resume.optim.owned import OwnedOptimizer
from olmo_resume.optim.regrouping import in_order, places_by_members
from olmo_resume.optim.stock import StockOptimizer, group_order, load_settings, settings_of
from olmo_resume.optim.trial import LONGEST_SIDE, Findings, refuse_closure, try_optimizer

# These round an element alike wherever it lies, so they step on the shards. A subclass may not.
_ELEMENTWISE = torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD


class ByOwners:
    """Steps one of the user's optimizers by the owner method. Its groups still set the rates."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: ShardedModel,
        owners: Owners,
        seed: int,
        prefix: str,
    ) -> None:
        self._optimizer, self._model, self._label = optimizer, model, type(optimizer).__name__
        refuse_closure(type(optimizer), self._label)
        names = self._names = {
            id(parameter): name for name, parameter in model.module.named_parameters()
        }
        members = [(p, n) for n, g in enumerate(optimizer.param_groups) for p in g["params"]]
        if any(id(parameter) not in names for parameter, _ in members):
            raise UserError(
                f"{self._label} has a tensor that is not among the sharded model's parameters. "
                "Build the optimizer after ExactRun.shard, from model.parameters()."
            )
        self._parameters = {names[id(parameter)]: parameter for parameter, _ in members}
        self._group_of = {names[id(parameter)]: number for parameter, number in members}
        self._shapes = {name: tuple(each.shape) for name, each in self._parameters.items()}
        sizes = {n: p.numel() if p.requires_grad else 1 for n, p in self._parameters.items()}
        self.owned = OwnedOptimizer(
            self._twin, sizes, self._shapes, owners, model.world, seed, prefix
        )
        self._first_states = {name: self._first_state(name) for name in self._parameters}

    def _first_state(self, name: str) -> dict[str, Any]:
        """What the constructor made, as Adagrad's does. Only the owner keeps all of it."""

        def whole(shards: DTensor) -> Tensor:
            sides = [None if self.owned.owns(name) else LONGEST_SIDE] * shards.ndim
            return shards.full_tensor()[tuple(map(slice, sides))].to("cpu", copy=True)

        state = self._optimizer.state.get(self._parameters[name], {})
        sharded = {key for key, value in state.items() if isinstance(value, DTensor)}
        return {k: (k in sharded, tree_map_only(DTensor, whole, v)) for k, v in state.items()}

    def _twin(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        """A copy of the optimizer for these whole parameters alone. Its hooks stay behind."""
        original = self._optimizer
        twin = object.__new__(type(original))
        twin.state, twin.param_groups = defaultdict(dict), []
        same: dict[int, Any] = {id(p): parameters.get(n, p) for n, p in self._parameters.items()}
        same |= {id(original): twin, id(original.state): twin.state}
        same[id(original.param_groups)] = twin.param_groups
        for key, value in vars(original).items():
            if key.endswith("_hooks"):
                setattr(twin, key, OrderedDict())
            elif key != "step":
                setattr(twin, key, copy.deepcopy(value, same))
        for number, group in enumerate(original.param_groups):
            if names := [name for name in parameters if self._group_of[name] == number]:
                own = copy.deepcopy(self._settings(names[0]), same)
                own |= {"param_names": names} if "param_names" in group else {}
                twin.param_groups.append(own | {"params": [parameters[name] for name in names]})
        for name, parameter in parameters.items():
            for key, (sharded, value) in self._first_states[name].items():
                cut = value[tuple(map(slice, parameter.shape))] if sharded else None
                twin.state[parameter][key] = (
                    copy.deepcopy(value) if cut is None else cut.to(parameter.device).clone()
                )
        if hasattr(twin, "eval") and hasattr(twin, "train"):  # A schedule-free one, in a trial.
            twin.train()
        return twin

    def _settings(self, name: str) -> dict[str, Any]:
        group = self._optimizer.param_groups[self._group_of[name]]
        return {key: value for key, value in group.items() if key not in ("params", "param_names")}

    def try_out(self, *, on_shards: bool = False) -> Findings:
        def at_its_peak(name: str) -> dict[str, Any]:
            """A scheduler may begin at a rate of zero, which would hide everything."""
            settings = self._settings(name)
            return settings | ({"lr": settings["initial_lr"]} if "initial_lr" in settings else {})

        return try_optimizer(
            self._twin,
            self._shapes,
            group_of=self._group_of.__getitem__,
            settings=at_its_peak,
            device=self._model.world.device,
            label=self._label,
            on_shards=on_shards,
        )

    def take_over(self, steps_so_far: Callable[[], int]) -> None:
        """Replace its `step`."""
        optimizer, model = self._optimizer, self._model
        groups = [len(group["params"]) for group in optimizer.param_groups]

        def step(_: Any, closure: Any = None) -> None:
            if closure is not None or groups != [len(g["params"]) for g in optimizer.param_groups]:
                raise UserError(
                    f"Under ExactRun, {self._label}.step takes no closure, and its parameters are "
                    "fixed at restore. To train some only later, freeze them until then."
                )
            optimizer._opt_called = True  # type: ignore[attr-defined]  # Schedulers look for it.
            gradients = {n: g for n, g in model.gradients().items() if n in self._shapes}
            self.owned.step(model.parameters, gradients, self._settings, steps_so_far())

        hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
        hooked._wrapped_by_lr_sched = True
        optimizer.step = MethodType(hooked, optimizer)  # type: ignore[method-assign]
        optimizer.state.clear()

    @property
    def moments(self) -> dict[str, Shard]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return settings_of(self._optimizer, self._names)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_settings(self._optimizer, self._names, state)


class AdoptedOptimizers:
    """All of a run's."""

    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        model: ShardedModel,
        owners: Owners,
        seed: int,
    ) -> None:
        self.each: dict[str, StockOptimizer | ByOwners] = {}
        self.parts: dict[str, Any] = {}
        self.optimizers, self._model, self._owners, self._seed = optimizers, model, owners, seed
        for number, optimizer in enumerate(optimizers, 1):
            suffix, prefix = (f" #{number}", f"optimizer{number}.") if number > 1 else ("", "")
            name = f"stock_optimizer{suffix}"
            # A schedule-free one is elementwise too, and its eval() needs the state at hand.
            if type(optimizer) in _ELEMENTWISE or hasattr(optimizer, "eval"):
                self.each[name] = StockOptimizer(optimizer, model.module, model.world.rank, prefix)
            else:
                self.each[name] = by_owners = ByOwners(optimizer, model, owners, seed, prefix)
                self.parts[f"owned_optimizer{suffix}"] = by_owners.owned
            self.parts[name] = self.each[name]

    @property
    def moments(self) -> dict[str, Shard]:
        return {name: shard for each in self.each.values() for name, shard in each.moments.items()}

    @property
    def owned(self) -> list[OwnedOptimizer]:
        return [each.owned for each in self.each.values() if isinstance(each, ByOwners)]

    @property
    def by_owners(self) -> list[str]:
        """The names of the parts whose optimizers the owner method steps."""
        return [name for name, each in self.each.items() if isinstance(each, ByOwners)]

    def try_out(self) -> list[tuple[str, Findings]]:
        """By class, what a trial finds of each that is not torch's own elementwise one."""
        found = []
        for optimizer, each in zip(self.optimizers, self.each.values(), strict=True):
            if isinstance(each, ByOwners):
                found.append((type(optimizer).__name__, each.try_out()))
            elif type(optimizer) not in _ELEMENTWISE:
                twins = ByOwners(optimizer, self._model, self._owners, self._seed, prefix="")
                found.append((type(optimizer).__name__, twins.try_out(on_shards=True)))
        return found

    def take_over(self, steps_so_far: Callable[[], int]) -> None:
        for each in self.each.values():
            if isinstance(each, ByOwners):
                each.take_over(steps_so_far)

    def settings(self) -> dict[str, dict[str, Any]]:
        """By part, as a checkpoint would hold them."""
        return {name: each.state_dict() for name, each in self.each.items()}

    def in_saved_order(self, saved: Mapping[str, Any]) -> "AdoptedOptimizers":
        """These optimizers, each with the part and the tensors' names that it was saved under."""
        if not self._has_as_many(saved):
            return self
        now, then = (
            [list(chain(*settings[name]["members"])) for name in self.each]
            for settings in (self.settings(), saved)
        )
        order = places_by_members(now, then, "optimizer")
        if order == sorted(order):
            return self
        optimizers = [self.optimizers[order.index(place)] for place in range(len(order))]
        return AdoptedOptimizers(optimizers, self._model, self._owners, self._seed)

    def regrouped(self, saved: Mapping[str, Any], name: str, part: Any, fresh: Any) -> Any:
        """The saved outline of one of the user's parts, such as a scheduler, for the groups as
        they are listed now. `fresh` is its outline as the program has made it."""
        outline, owner = saved["user"][name], getattr(part, "optimizer", None)
        sizes = [len(each.param_groups) for each in self.optimizers]
        for optimizer, (key, now) in zip(self.optimizers, self.settings().items(), strict=True):
            if owner is not optimizer and isinstance(owner, torch.optim.Optimizer):
                continue
            order = group_order(now, saved[key])
            if order != sorted(order):
                owned = owner is optimizer or sizes.count(len(order)) == 1
                outline = in_order(outline, fresh, order, name, owned=owned)
        return outline

    def schedulers(self, parts: Mapping[str, Any]) -> dict[str, str]:
        """For each of the user's parts that belongs to an optimizer, that optimizer's part."""
        return {
            name: key
            for name, part in parts.items()
            for key, optimizer in zip(self.each, self.optimizers, strict=True)
            if getattr(part, "optimizer", None) is optimizer
        }

    def _has_as_many(self, saved: Mapping[str, Any]) -> bool:
        return {name for name in saved if name.startswith("stock_optimizer")} == self.each.keys()

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        """What is not as in the checkpoint with these parts."""
        if not self._has_as_many(saved):
            return ["number of optimizers"]
        pairs = [(saved[name], now) for name, now in self.settings().items()]
        if any(then["kind"] != now["kind"] for then, now in pairs):
            return ["optimizer"]
        if any(len(then["groups"]) != len(now["groups"]) for then, now in pairs):
            return ["number of parameter groups"]
        return []
