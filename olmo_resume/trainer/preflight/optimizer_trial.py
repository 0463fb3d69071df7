"""Tries a user's optimizer on small test tensors, to find what could not be kept exact."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from olmo_resume.config.imports import last_frame
from olmo_resume.distributed import randomness
from olmo_resume.distributed.packing import unpack
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.optim.per_parameter import (
    LONGEST_TRIAL_SIDE,
    WHY_NO_COUPLING,
    OptimizerFactory,
    PerParameterOptimizer,
    PerParameterRule,
)
from olmo_resume.optim.user_optimizers import KNOWN_ELEMENTWISE, UserOptimizer
from olmo_resume.optim.user_rules import CopyFactory

_FEW_STEPS, _STEPS, _MANY_STEPS = 4, 8, 132


@dataclass
class Findings:
    """What a trial has found of an optimizer that does not couple parameters."""

    inexact: tuple[str, str] | None = None  # Why it cannot resume exactly, and the remedy.
    unread: list[str] = field(default_factory=list)  # Of its groups' `lr` and `weight_decay`.


def try_custom_optimizer(factory: OptimizerFactory, device: torch.device) -> Findings:
    """Try a config's `optimizer.custom`, and refuse one that cannot be used."""
    try:
        with randomness.all_keyed(device, "trial"):
            trial = _start_trial(factory, device)
            if trial.has_evaluation_weights():
                raise ConfigError(
                    f"{factory.label} keeps other weights for its eval() mode, as schedule-free "
                    "optimizers do. Evaluations and exports would get the weights that it trains "
                    "at, which are not its result. Choose another optimizer, and average the "
                    "weights with the olmo_resume.EMA callback; or train with ExactRun, where your "
                    "loop calls eval(). To go on with the training weights, name a subclass of "
                    "the same name that sets `eval = None`."
                )
            return _findings(trial, on_shards=False)
    except (TypeError, ValueError) as error:  # How torch's refuse a value or a shape.
        raise ConfigError(
            f"{factory.label} failed in a trial step, with {type(error).__name__}: {error} "
            f"(at {last_frame(error)}). Check optimizer.custom.args. To keep some parameters from "
            "it, give them `optimizer: adamw` under optimizer.groups."
        ) from None


def try_user_optimizer(user: UserOptimizer) -> Findings:
    """Collective. Try one of an `ExactRun`'s, and refuse one that cannot be used."""
    if type(user.optimizer) in KNOWN_ELEMENTWISE:
        return Findings()
    if isinstance(user.rule, PerParameterRule):
        factory = user.rule.factory
    else:
        factory = CopyFactory(user.optimizer, user.model.module)
        factory.gather_initial_state(is_needed=lambda _: True)
    device = user.model.world.device
    with randomness.all_keyed(device, "trial"):
        return _findings(_start_trial(factory, device), on_shards=not user.steps_whole_tensors)


def _start_trial(factory: OptimizerFactory, device: torch.device) -> "_Trial":
    """On two parameters of each kind, at sizes on which the optimizer has taken a step."""
    shapes = factory.shapes
    alike: dict[tuple[int, int], list[str]] = {}
    for name, shape in shapes.items():
        alike.setdefault((factory.group_of(name), len(shape)), []).append(name)

    def stepped_once(chosen: Mapping[str, tuple[int, ...]]) -> _Trial:
        trial = _Trial(factory, chosen, device)
        with _NoCollectives(factory.label):
            for name in chosen:
                trial.alone(name, steps=1)
        return trial

    small = {
        name: tuple(min(side, LONGEST_TRIAL_SIDE) for side in shapes[name])
        for names in alike.values()
        for name in names[:2]
    }
    try:
        return stepped_once(small)
    except Exception as error:
        if small.items() <= shapes.items() or isinstance(error, UserError):
            raise
        # It may know the model's sizes. If not, it fails again.
        by_size = (sorted(each, key=lambda n: math.prod(shapes[n])) for each in alike.values())
        return stepped_once({name: shapes[name] for names in by_size for name in names[:2]})


def _findings(trial: "_Trial", *, on_shards: bool) -> Findings:
    """Refuse one that couples parameters. One that steps `on_shards` must be elementwise too."""
    names, label = list(trial.shapes), trial.factory.label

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
        together = trial.together(rate=rate)
        for name in dict.fromkeys((names[0], names[-1])):
            if not _same(trial.together(rate=rate, unchanged=name)[name], together[name]):
                raise ConfigError(
                    f"{label} couples parameters: its update of {name} changed with the other "
                    f"parameters' gradients. {WHY_NO_COUPLING}. Choose another, or turn off what "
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
        given, other = any(trial.settings(name).get(key) for name in names), {key: 0.75}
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
        self, factory: OptimizerFactory, shapes: Mapping[str, tuple[int, ...]], device: torch.device
    ) -> None:
        self.factory = factory
        self.shapes = shapes
        self._device = device
        self.has_own_attributes = False  # Whether the optimizer's steps have set any.

    def settings(self, name: str) -> dict[str, Any]:
        """At the peak rate. A scheduler may begin at zero, which would hide everything."""
        settings = self.factory.settings(name)
        return settings | ({"lr": settings["initial_lr"]} if "initial_lr" in settings else {})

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
        other: dict[str, float] | None = None,
        lopsided: bool = False,
    ) -> Tensor:
        """The weight after so many steps. `lopsided` scales all but the gradient's first row."""
        weight, single = self._weight(name), None
        settings = self.settings(name) | (other or {})
        for step in range(steps):
            if single is not None and reload and step < _FEW_STEPS:
                single = self._reloaded(single)
            gradient = self._gradient(name, step)
            if lopsided:
                gradient[1:] *= -300.0
            with randomness.all_keyed(self._device, "trial", step):
                single = single or PerParameterOptimizer(self.factory, name, weight)
                before = _attributes(single.optimizer) if step == 0 else None
                weight = single.step(weight.clone(), gradient, settings)
            if before is not None and _attributes(single.optimizer) != before:
                self.has_own_attributes = True
        assert single is not None
        single.packed()
        return weight

    def _reloaded(self, single: PerParameterOptimizer) -> PerParameterOptimizer:
        packed = single.packed()
        room = unpack(packed, self._device, None)
        for name, shard in room.tensors.items():
            shard.local.copy_(packed.tensors[name].local)
        fresh = PerParameterOptimizer(
            self.factory, single.name, torch.zeros_like(self._weight(single.name))
        )
        fresh.load(room.finish())
        return fresh

    def together(self, *, rate: float | None, unchanged: str | None = None) -> dict[str, Tensor]:
        """The weights after one optimizer has stepped them all.

        If one is to be `unchanged`, the others' gradients are scaled, and half of them reversed.
        """
        parameters = {name: nn.Parameter(self._weight(name)) for name in self.shapes}
        self._step_together(parameters, rate=rate, unchanged=unchanged)
        return {name: parameter.detach() for name, parameter in parameters.items()}

    def has_evaluation_weights(self) -> bool:
        """Whether the optimizer has an `eval` method that changes the weights."""
        parameters = {name: nn.Parameter(self._weight(name)) for name in self.shapes}
        evaluate = getattr(self._step_together(parameters), "eval", None)
        if not callable(evaluate):
            return False
        trained = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        evaluate()
        return not all(_same(parameters[name].detach(), trained[name]) for name in parameters)

    def _step_together(
        self,
        parameters: Mapping[str, nn.Parameter],
        *,
        rate: float | None = None,
        unchanged: str | None = None,
    ) -> torch.optim.Optimizer:
        with randomness.all_keyed(self._device, "trial"):
            optimizer = self.factory.build(parameters)
            for group in optimizer.param_groups if rate else ():
                group["lr"] = rate
            for step in range(_STEPS):
                for name, parameter in parameters.items():
                    factor = 1.0 if unchanged in (None, name) else 300.0 * (-1) ** step
                    parameter.grad = self._gradient(name, step) * factor
                optimizer.step()
        return optimizer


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
