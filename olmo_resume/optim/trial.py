"""Tries a user's optimizer on small stand-ins, to find what the owner method cannot keep."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from olmo_resume.distributed import randomness
from olmo_resume.distributed.packing import unpack
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.optim.owned import Factory, Solo

LONGEST_SIDE = 128
_FEW_STEPS, _STEPS, _MANY_STEPS = 4, 8, 132
_NEEDS = "Only an optimizer that updates each parameter on its own can be exact on any rank count"

Settings = Callable[[str], Mapping[str, Any]]


def refuse_closure(kind: Any, label: str) -> None:
    step = getattr(kind, "step", None)
    closure = step and inspect.signature(step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ConfigError(
            f"{label} needs a closure, as one that couples parameters through the loss does. "
            f"{_NEEDS}. Choose another."
        )


@dataclass
class Findings:
    """What a trial has found of an optimizer that does not couple parameters."""

    inexact: tuple[str, str] | None = None  # Why it cannot resume exactly, and the remedy.
    unread: list[str] = field(default_factory=list)  # Of its groups' `lr` and `weight_decay`.


def try_optimizer(
    factory: Factory,
    shapes: Mapping[str, tuple[int, ...]],
    group_of: Callable[[str], object],
    settings: Settings,
    device: torch.device,
    label: str,
    *,
    on_shards: bool = False,
) -> Findings:
    """Refuse one that couples parameters. One that steps `on_shards` must be elementwise too."""
    alike: dict[object, list[str]] = {}
    for name, shape in shapes.items():
        alike.setdefault((group_of(name), len(shape)), []).append(name)
    small = {
        name: tuple(min(n, LONGEST_SIDE) for n in shapes[name])
        for names in alike.values()
        for name in names[:2]
    }
    trial = _Trial(factory, small, settings, device)
    with randomness.all_keyed(device, "trial"):
        with _NoCollectives(label):
            try:
                for name in small:
                    trial.alone(name, steps=1)
            except Exception as error:
                if small.items() <= shapes.items() or isinstance(error, UserError):
                    raise
                # It may know the model's sizes. If not, it fails again.
                by_size = (
                    sorted(each, key=lambda n: math.prod(shapes[n])) for each in alike.values()
                )
                smallest = {name: shapes[name] for names in by_size for name in names[:2]}
                trial = _Trial(factory, smallest, settings, device)
                for name in smallest:
                    trial.alone(name, steps=1)
        return _findings(trial, settings, label, on_shards)


def _findings(trial: "_Trial", settings: Settings, label: str, on_shards: bool) -> Findings:
    names = list(trial.shapes)

    @functools.cache
    def usual(name: str, steps: int) -> Tensor:
        return trial.alone(name, steps)

    def changes(steps: int = _FEW_STEPS, **options: Any) -> bool:
        return not all(_same(trial.alone(n, steps, **options), usual(n, steps)) for n in names)

    if changes():
        advice = "If it has a generator of its own, draw from torch's instead."
        return Findings((f"{label} gives other bits each time that it is tried", advice))
    # Some estimate a step size, and leave their first guess only under a large rate.
    for rate in (None, 1.0):
        together = trial.raise_on_all_ranks(None, rate)
        for name in dict.fromkeys((names[0], names[-1])):
            if not _same(trial.raise_on_all_ranks(name, rate)[name], together[name]):
                raise ConfigError(
                    f"{label} couples parameters: its update of {name} changed with the other "
                    f"parameters' gradients. {_NEEDS}. Choose another, or turn off what "
                    "couples them. To clip by the global norm, use max_grad_norm."
                )
    found = Findings()
    # A counter of its own may act only now and then, as one that renews a basis does.
    if changes(_MANY_STEPS if trial.has_own_attributes else _FEW_STEPS, reload=True):
        found.inexact = (
            f"{label} has hidden state, as it took other steps after a save and a load",
            "Keep all that it remembers in self.state or self.param_groups, and draw from "
            "torch's generator and not one of its own.",
        )
    elif on_shards and not all(
        _same(trial.alone(name, lopsided=True)[:1], usual(name, _FEW_STEPS)[:1]) for name in names
    ):
        found.inexact = (
            f"{label} steps on shards, as it has an eval method, but is not elementwise",
            "Without that method it is given whole tensors.",
        )
    for key in ("lr", "weight_decay"):
        given, other = any(settings(name).get(key) for name in names), {key: 0.75}
        if given and not changes(other=other) and not changes(_MANY_STEPS, other=other):
            found.unread.append(key)
    return found


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


def _attributes(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """Those that are not torch's place for state."""
    return {k: repr(v) for k, v in vars(optimizer).items() if k not in ("state", "param_groups")}


class _Trial:
    def __init__(
        self,
        factory: Factory,
        shapes: Mapping[str, tuple[int, ...]],
        settings: Settings,
        device: torch.device,
    ) -> None:
        self._factory, self._settings, self._device = factory, settings, device
        self.shapes = shapes
        self.has_own_attributes = False  # Whether the optimizer's steps have set any.

    def _noise(self, name: str, number: int) -> Tensor:
        seed = randomness.key_of(name, number)
        generator = torch.Generator(self._device).manual_seed(seed)
        return 0.02 * torch.randn(self.shapes[name], generator=generator, device=self._device)

    def _weight(self, name: str) -> Tensor:
        return self._noise(name, -1)

    def _gradient(self, name: str, step: int) -> Tensor:
        """They share a direction, as real ones do."""
        return self._noise(name, -2) + 0.3 * self._noise(name, step)

    def alone(
        self,
        name: str,
        steps: int = _FEW_STEPS,
        *,
        reload: bool = False,
        other: Mapping[str, float] = {},
        lopsided: bool = False,
    ) -> Tensor:
        """The weight after so many steps. `lopsided` scales all but the gradient's first row."""
        weight, solo = self._weight(name), None
        for step in range(steps):
            if solo is not None and reload and step < _FEW_STEPS:
                solo = self._reloaded(solo)
            gradient = self._gradient(name, step)
            if lopsided:
                gradient[1:] *= -300.0
            with randomness.all_keyed(self._device, "trial", step):
                solo = solo or Solo(self._factory, name, weight)
                before = _attributes(solo.optimizer) if step == 0 else None
                weight = solo.step(weight.clone(), gradient, {**self._settings(name), **other})
            if before is not None and _attributes(solo.optimizer) != before:
                self.has_own_attributes = True
        assert solo is not None
        solo.packed()
        return weight

    def _reloaded(self, solo: Solo) -> Solo:
        packed = solo.packed()
        room = unpack(packed, self._device, None)
        for name, shard in room.tensors.items():
            shard.local.copy_(packed.tensors[name].local)
        fresh = Solo(self._factory, solo.name, torch.zeros_like(self._weight(solo.name)))
        fresh.load(room.finish())
        return fresh

    def raise_on_all_ranks(self, kept: str | None, rate: float | None) -> dict[str, Tensor]:
        """One optimizer for all. The gradients of all but `kept` are scaled, and half reversed."""
        parameters = {name: nn.Parameter(self._weight(name)) for name in self.shapes}
        with randomness.all_keyed(self._device, "trial"):
            optimizer = self._factory(parameters)
            for group in optimizer.param_groups if rate else ():
                group["lr"] = rate
            for step in range(_STEPS):
                for name, parameter in parameters.items():
                    factor = 1.0 if kept in (None, name) else 300.0 * (-1) ** step
                    parameter.grad = self._gradient(name, step) * factor
                optimizer.step()
        return {name: parameter.detach() for name, parameter in parameters.items()}


class _NoCollectives(TorchDispatchMode):
    """Owners step at different times, so a collective in a step would hang the job."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in operator.namespace:
            raise ConfigError(
                f"{self._label} talks to other ranks. It is given whole tensors on one rank, so "
                "use its form for a single device."
            )
        return operator(*args, **kwargs or {})
