"""An optimizer that the user has built on the sharded model, as a rule of either kind."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.errors import UserError
from olmo_resume.optim.per_parameter import (
    LONGEST_TRIAL_SIDE,
    MEMBER_KEYS,
    OptimizerFactory,
    refuse_closure,
)
from olmo_resume.optim.rules import ElementwiseRule, UpdateInputs
from olmo_resume.optim.user_groups import SavedGroups


class ShardedTorchRule(ElementwiseRule):
    """The optimizer steps on the model's DTensors, and keeps its state itself.

    As a part of a checkpoint, this holds its groups and an outline of that state.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, *, rank: int, prefix: str
    ) -> None:
        """The names of its tensors begin with `prefix`."""
        self._optimizer = optimizer
        self._rank = rank
        self._prefix = prefix
        self._parameters = dict(model.named_parameters())
        self._groups = SavedGroups(optimizer, model)
        super().__init__(name for group in self._groups.state_dict()["members"] for name in group)

    def step(self, update: UpdateInputs) -> None:
        """It finds its gradients and rates itself, so the user's loop may also call it directly."""
        self._optimizer.step()

    @property
    def moments(self) -> dict[str, Shard]:
        return {
            f"{self._prefix}{key}/{name}": shard_of(value, self._rank)
            for name, entries in self._entries().items()
            for key, value in entries.items()
            if isinstance(value, Tensor)
        }

    def state_dict(self) -> dict[str, Any]:
        outline = {
            name: {key: _outline(value) for key, value in entries.items()}
            for name, entries in self._entries().items()
        }
        return self._groups.state_dict() | {"state": outline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved settings, and make empty tensors to load into. No step is taken."""
        self._groups.load_state_dict(state)
        self._optimizer.state.clear()
        for name, parameter in self._parameters.items():
            for key, entry in state["state"][name].items():
                self._optimizer.state[parameter][key] = _empty(entry, parameter)

    def _entries(self) -> dict[str, dict[str, Any]]:
        return {name: self._optimizer.state.get(p, {}) for name, p in self._parameters.items()}


def _outline(value: Any) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        return {"value": value}
    return {
        "shape": None if isinstance(value, DTensor) else list(value.shape),
        "dtype": str(value.dtype).removeprefix("torch."),
        "on_host": value.device.type == "cpu",
    }


def _empty(entry: Mapping[str, Any], parameter: Tensor) -> Any:
    if "value" in entry:
        return entry["value"]
    dtype = getattr(torch, entry["dtype"])
    if entry["shape"] is None:
        return torch.zeros_like(parameter, dtype=dtype)
    device = "cpu" if entry["on_host"] else parameter.device
    return torch.zeros(entry["shape"], dtype=dtype, device=device)


class CopyFactory(OptimizerFactory):
    """Copies the optimizer for whole parameters. The original's groups still set the rates."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        self._optimizer, self.label = optimizer, type(optimizer).__name__
        refuse_closure(type(optimizer), self.label)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._parameters: dict[str, nn.Parameter] = {}
        self._group_numbers: dict[str, int] = {}
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if (name := names.get(id(parameter))) is None:
                    raise UserError(
                        f"{self.label} has a tensor that is not among the sharded model's "
                        "parameters. Build the optimizer after ExactRun.shard, from "
                        "model.parameters()."
                    )
                self._parameters[name], self._group_numbers[name] = parameter, number
        self.shapes = {name: tuple(each.shape) for name, each in self._parameters.items()}
        # By parameter and key: whether the entry was sharded, and its whole value.
        self._initial_states: dict[str, dict[str, tuple[bool, Any]]] = {}

    def gather_initial_state(self, *, is_needed: Callable[[str], bool]) -> None:
        """Collective. Keep the state that the constructor has made, as Adagrad's does.

        Of a parameter that is not needed on this rank, only enough for a trial is kept.
        """
        for name, parameter in self._parameters.items():
            side = slice(None if is_needed(name) else LONGEST_TRIAL_SIDE)

            def gather(shards: DTensor, side: slice = side) -> Tensor:
                return shards.full_tensor()[(side,) * shards.ndim].to("cpu", copy=True)

            self._initial_states[name] = {
                key: (isinstance(value, DTensor), tree_map_only(DTensor, gather, value))
                for key, value in self._optimizer.state.get(parameter, {}).items()
            }

    def group_of(self, name: str) -> int:
        return self._group_numbers[name]

    def settings(self, name: str) -> dict[str, Any]:
        group = self._optimizer.param_groups[self.group_of(name)]
        return {key: value for key, value in group.items() if key not in MEMBER_KEYS}

    def build(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        """The original's hooks are not copied."""
        original = self._optimizer
        made = object.__new__(type(original))
        made.state, made.param_groups = defaultdict(dict), []
        # What `deepcopy` is to put in the place of each of these objects.
        memo: dict[int, Any] = {id(p): parameters.get(n, p) for n, p in self._parameters.items()}
        memo[id(original)] = made
        memo[id(original.state)] = made.state
        memo[id(original.param_groups)] = made.param_groups
        for key, value in vars(original).items():
            if key.endswith("_hooks"):
                setattr(made, key, OrderedDict())
            elif key != "step":
                setattr(made, key, copy.deepcopy(value, memo))
        for number, group in enumerate(original.param_groups):
            if names := [name for name in parameters if self.group_of(name) == number]:
                own = copy.deepcopy(self.settings(names[0]), memo)
                own |= {"param_names": names} if "param_names" in group else {}
                made.param_groups.append(own | {"params": [parameters[name] for name in names]})
        for name, parameter in parameters.items():
            for key, (was_sharded, value) in self._initial_states[name].items():
                if was_sharded:  # A trial's parameter may be smaller.
                    corner = value[tuple(map(slice, parameter.shape))]
                    made.state[parameter][key] = corner.to(parameter.device).clone()
                else:
                    made.state[parameter][key] = copy.deepcopy(value)
        if hasattr(made, "eval") and hasattr(made, "train"):  # A schedule-free one, in a trial.
            made.train()
        return made
