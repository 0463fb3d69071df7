"""Any torch optimizer, exact on any rank count.

Each parameter has an optimizer of its own, on one rank. That rank gets the whole weight and
gradient, steps under a random stream keyed by the parameter, and sends the rows back.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from olmo_resume.distributed import randomness
from olmo_resume.distributed.digests import Digester, digest_key
from olmo_resume.distributed.owners import Owners, Task
from olmo_resume.distributed.packing import SPECS, Packed, Room, absent, pack, unpack
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World

# Makes one optimizer for these parameters, which are given by name.
Factory = Callable[[Mapping[str, nn.Parameter]], torch.optim.Optimizer]
_NOT_SETTINGS = ("params", "param_names")


class Solo:
    """One parameter's optimizer. Between steps, it holds neither weight nor gradient."""

    def __init__(self, factory: Factory, name: str, weight: Tensor) -> None:
        self.name, self.parameter = name, nn.Parameter(weight)
        self.optimizer = factory({name: self.parameter})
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
                if key not in _NOT_SETTINGS
                and (any(map(torch.is_tensor, tree_leaves(value))) or repr(value) != given.get(key))
            }
            for group, given in zip(rest.pop("param_groups"), self._given, strict=True)
        ]
        rest |= ({"state": entries} if entries else {}) | (
            {"groups": groups} if any(groups) else {}
        )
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

    def packed(self, primary: bool = True, prefix: str = "") -> Packed:
        """Its tensors are named `KEY/PARAMETER`."""

        def name(path: str) -> str:
            key = path.removeprefix("own/").replace("/", ".")
            return f"{prefix}{'own.model' if key == 'model' else key}/{self.name}"

        what = f"The state of {type(self.optimizer).__name__} for {self.name}"
        return pack(self.state(), name, what, primary)


class OwnedOptimizer:
    """A part of a checkpoint, which holds the state by parameter and not by rank."""

    optional = True  # Before the first update there is nothing to hold.

    def __init__(
        self,
        factory: Factory,
        sizes: Mapping[str, int],
        shapes: Mapping[str, tuple[int, ...]],
        owners: Owners,
        world: World,
        seed: int,
        prefix: str = "",
    ) -> None:
        """Owners are balanced by `sizes`. The names of its tensors begin with `prefix`."""
        self._factory, self._shapes, self._seed = factory, shapes, seed
        self._owners, self._world, self._prefix = owners, world, prefix
        self._owner_of = owners.assign(sizes)
        self._solos: dict[str, Solo] = {}  # This rank's, from their first gradient on.

    def owns(self, name: str) -> bool:
        return self._owner_of[name] == self._owners.rank

    def step(
        self,
        weights: Mapping[str, Shard],
        gradients: Mapping[str, Shard],
        settings: Callable[[str], Mapping[str, Any]],
        key: object,
    ) -> None:
        """Collective. `settings` go into a parameter's group, and `key` names this update."""

        def update(task: Task, weight: Tensor, gradient: Tensor) -> Tensor:
            name = task.name
            with randomness.all_keyed(weight.device, "optimizer", self._seed, key, name):
                if name not in self._solos:
                    self._solos[name] = Solo(self._factory, name, weight)
                return self._solos[name].step(weight, gradient, settings(name))

        tasks = [
            Task(name, range(shard.shape[0]), [weights[name], shard], self._owner_of[name])
            for name, shard in gradients.items()
        ]
        self._owners.run(tasks, update)

    def reset(self) -> None:
        self._solos.clear()

    def _packed(self) -> dict[str, Packed]:
        return {
            name: solo.packed(self._owners.primary, self._prefix)
            for name, solo in self._solos.items()
        }

    @property
    def tensors(self) -> dict[str, Shard]:
        """Those that this rank holds."""
        return {k: v for packed in self._packed().values() for k, v in packed.tensors.items()}

    def local_digest(self) -> Tensor:
        """This rank's part of a digest of the state's tensors, and of its other values."""
        outlines = {name: solo.packed(True, self._prefix) for name, solo in self._solos.items()}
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
            own = self._packed() if self._owners.primary else {}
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
                tensors |= {k: replace(v, primary=self._owners.primary) for k, v in held}
            else:
                tensors |= absent(outline)
        return Room(tensors, lambda: {name: room.finish() for name, room in rooms.items()})

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Take what `make_room` has finished."""
        device = self._world.device
        for name, state in states.items():
            with randomness.all_keyed(device, "optimizer"):
                weight = torch.zeros(self._shapes[name], device=device)
                self._solos[name] = Solo(self._factory, name, weight)
                self._solos[name].load(state)
