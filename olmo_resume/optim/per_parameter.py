"""Any torch optimizer, exact on any rank count.

Each parameter has an optimizer of its own, on one rank. That rank gets the whole weight and
gradient, steps under a random stream keyed by the parameter, and sends the rows back.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from olmo_resume.distributed import randomness
from olmo_resume.distributed.digests import Digester, digest_key
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.packing import SPECS, Packed, Room, absent, pack, unpack
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.errors import ConfigError
from olmo_resume.optim.rules import RuleState, UpdateInputs, WholeTensorRule

PART_NAME = "owned_optimizer"  # The part of a checkpoint that holds these optimizers' state.
MEMBER_KEYS = "params", "param_names"  # Those of a group that are not its settings.
LONGEST_TRIAL_SIDE = 128  # A trial cuts its test tensors down to this.
WHY_NO_COUPLING = (
    "Only an optimizer that updates each parameter on its own can be exact on any rank count"
)


class OptimizerFactory(ABC):
    """Makes a user's optimizer for any of its parameters: from a config, or from their own."""

    label: str  # What messages call it.
    shapes: Mapping[str, tuple[int, ...]]  # Of all its parameters.

    @abstractmethod
    def build(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        """One optimizer for these whole tensors."""

    @abstractmethod
    def group_of(self, name: str) -> int:
        """A number that the parameters of one group share."""

    @abstractmethod
    def settings(self, name: str) -> dict[str, Any]:
        """What goes into the parameter's group before each step. A schedule may replace `lr`."""


def refuse_closure(kind: type | None, label: str) -> None:
    step = getattr(kind, "step", None)
    closure = step and inspect.signature(step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ConfigError(
            f"{label} needs a closure, as one that couples parameters through the loss does. "
            f"{WHY_NO_COUPLING}. Choose another."
        )


class PerParameterOptimizer:
    """One parameter's optimizer. Between steps, it holds neither weight nor gradient."""

    def __init__(self, factory: OptimizerFactory, name: str, weight: Tensor) -> None:
        self.name, self.parameter = name, nn.Parameter(weight)
        self.optimizer = factory.build({name: self.parameter})
        # What it was made with or handed is not its state: a new config may change that.
        self._given = [{k: repr(v) for k, v in g.items()} for g in self.optimizer.param_groups]
        self._release()

    def _release(self) -> None:
        weight = self.parameter
        weight.grad, weight.data = None, weight.new_zeros(()).expand(weight.shape)

    def step(self, weight: Tensor, gradient: Tensor, settings: Mapping[str, Any]) -> Tensor:
        self.parameter.data, self.parameter.grad = weight, gradient
        for group, given in zip(self.optimizer.param_groups, self._given, strict=True):
            for key, value in settings.items():  # It may count in a key that it was given.
                if key in ("lr", "weight_decay") or repr(value) != given.get(key):
                    group[key], given[key] = value, repr(value)
        self.optimizer.step()
        updated = self.parameter.data
        self._release()
        return updated

    def state(self) -> dict[str, Any]:
        """The parameter's entries, and under `optimizer` whatever else the optimizer keeps."""
        rest = dict(self.optimizer.state_dict())
        entries = dict(rest.pop("state"))
        own = dict(entries.pop(0, {}))
        groups = [
            {
                key: value
                for key, value in group.items()
                if key not in MEMBER_KEYS
                and (any(map(torch.is_tensor, tree_leaves(value))) or repr(value) != given.get(key))
            }
            for group, given in zip(rest.pop("param_groups"), self._given, strict=True)
        ]
        if entries:
            rest["state"] = entries
        if any(groups):
            rest["groups"] = groups
        return {"own": own} | ({"optimizer": rest} if rest else {})

    def load(self, state: Mapping[str, Any]) -> None:
        optimizer, own, rest = self.optimizer, state["own"], dict(state.get("optimizer", {}))
        groups = optimizer.state_dict()["param_groups"]
        for group, saved in zip(groups, rest.pop("groups", ()), strict=False):
            group.update(saved)
        entries = rest.pop("state", {}) | ({0: own} if own else {})
        optimizer.load_state_dict(rest | {"state": entries, "param_groups": groups})
        # torch has cast each tensor to the parameter's dtype, and taken text for a sequence.
        loaded = optimizer.state.get(self.parameter, {})
        loaded.update({key: value for key, value in own.items() if key in loaded})

    def packed(self, *, primary: bool = True, prefix: str = "") -> Packed:
        """Its tensors are named `KEY/PARAMETER`."""

        def name(path: str) -> str:
            key = path.removeprefix("own/").replace("/", ".")
            return f"{prefix}{'own.model' if key == 'model' else key}/{self.name}"

        what = f"The state of {type(self.optimizer).__name__} for {self.name}"
        return pack(self.state(), name, what, primary)


class PerParameterRule(WholeTensorRule):
    """It is also a part of a checkpoint, which holds the state by parameter and not by rank."""

    optional = True  # Before the first update there is nothing to hold.

    def __init__(
        self,
        factory: OptimizerFactory,
        *,
        frozen: Collection[str],
        owners: Owners,
        world: World,
        seed: int,
        part_name: str = PART_NAME,
        prefix: str = "",
        state: RuleState | None = None,
    ) -> None:
        """Owners are balanced by what is not `frozen`. Its tensors' names begin with `prefix`."""
        costs = {
            (name, range(shape[0])): 1 if name in frozen else math.prod(shape)
            for name, shape in factory.shapes.items()
        }
        super().__init__(factory.shapes, costs=costs, owners=owners, state=state)
        self.factory = factory
        self._world = world
        self._seed = seed
        self._part_name, self._prefix = part_name, prefix
        # This rank's, from their first gradient on.
        self._optimizers: dict[str, PerParameterOptimizer] = self.state.at_owner
        # Those that are taken over are made anew around their tensors, as a resume would make
        # them, since an optimizer may remember the settings that it was made with.
        self.load_state_dict({name: each.state() for name, each in self._optimizers.items()})

    def owns(self, name: str) -> bool:
        return self.owners.rank in self.state.owners[name].values()

    def step(self, update: UpdateInputs) -> None:
        def step_one(name: str, weight: Tensor, gradient: Tensor) -> Tensor:
            settings = self.factory.settings(name)
            if name in update.learning_rates:
                settings["lr"] = update.learning_rates[name]
            with randomness.all_keyed(weight.device, "optimizer", self._seed, update.number, name):
                if name not in self._optimizers:
                    self._optimizers[name] = PerParameterOptimizer(self.factory, name, weight)
                return self._optimizers[name].step(weight, gradient, settings)

        gradients = self.clipped_gradients(update)
        tensors = {name: [update.weights[name], each] for name, each in gradients.items()}
        self.run_at_owners(tensors, step_one)

    @property
    def parts(self) -> dict[str, Any]:
        return {self._part_name: self}

    def _packed(self, *, primary: bool) -> dict[str, Packed]:
        return {
            name: each.packed(primary=primary, prefix=self._prefix)
            for name, each in self._optimizers.items()
        }

    @property
    def tensors(self) -> dict[str, Shard]:
        """Those that this rank holds."""
        outlines = self._packed(primary=self.owners.primary)
        return {k: v for packed in outlines.values() for k, v in packed.tensors.items()}

    def local_digest(self) -> Tensor:
        """This rank's part of a digest of the state's tensors, and of its other values."""
        outlines = self._packed(primary=True)  # Each replica digests its own copy.
        tensors = {k: v for packed in outlines.values() for k, v in packed.tensors.items()}
        total = Digester(tensors, self._world.device).local()
        for name, outline in outlines.items():
            values = {key: item for key, item in outline.items() if key != SPECS}
            if others := [leaf for leaf in tree_leaves(values) if leaf not in outline.tensors]:
                total += digest_key(repr([name, others]))
        return total

    def state_dict(self) -> Packed:
        """Collective."""
        with self._world.raise_on_all_ranks():
            own = self._packed(primary=True) if self.owners.primary else {}
        found = self._world.gather({name: dict(outline) for name, outline in own.items()})
        outlines = dict(sorted(item for each in found for item in each.items()))
        tensors: dict[str, Shard] = {}
        for name, outline in outlines.items():
            tensors |= own[name].tensors if name in own else absent(outline)
        return Packed(outlines).carrying(tensors)

    def make_room(self, outlines: Mapping[str, Any]) -> Room:
        self.reset()
        rooms: dict[str, Room] = {}
        tensors: dict[str, Shard] = {}
        for name, outline in outlines.items():
            if self.owns(name):
                rooms[name] = unpack(outline, self._world.device, None)
                held = rooms[name].tensors.items()
                tensors |= {k: replace(v, primary=self.owners.primary) for k, v in held}
            else:
                tensors |= absent(outline)
        return Room(tensors, lambda: {name: room.finish() for name, room in rooms.items()})

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Take what `make_room` has finished."""
        device = self._world.device
        for name, state in states.items():
            with randomness.all_keyed(device, "optimizer"):
                weight = torch.zeros(self.factory.shapes[name], device=device)
                self._optimizers[name] = PerParameterOptimizer(self.factory, name, weight)
                self._optimizers[name].load(state)
