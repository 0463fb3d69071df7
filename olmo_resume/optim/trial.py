"""Tries a user's optimizer on small stand-ins, to find what the owner method cannot keep."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from olmo_resume.distributed import randomness
from olmo_resume.distributed.packing import unpack
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.optim.owned import Factory, Solo

LONGEST_SIDE = 128
_STEPS = 8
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


def try_optimizer(
    factory: Factory,
    shapes: Mapping[str, tuple[int, ...]],
    group_of: Callable[[str], object],
    settings: Settings,
    device: torch.device,
    label: str,
) -> list[str]:
    """Refuse one that couples parameters. Return warnings."""
    alike: dict[object, list[str]] = {}
    for name, shape in shapes.items():
        alike.setdefault((group_of(name), len(shape)), []).append(name)
    chosen = {name: shapes[name] for names in alike.values() for name in names[:2]}
    small = {name: tuple(min(n, LONGEST_SIDE) for n in shape) for name, shape in chosen.items()}
    trial = _Trial(factory, small, settings, device)
    with randomness.all_keyed(device, "trial"):
        with _NoCollectives(label):
            try:
                for name in small:
                    trial.alone(name, steps=1)
            except Exception as error:
                if small == chosen or isinstance(error, UserError):
                    raise
                # It may know the model's sizes. If not, it fails again.
                for name, shape in chosen.items():
                    weight, gradient = (0.02 * torch.randn(shape, device=device) for _ in range(2))
                    Solo(factory, name, weight).step(weight, gradient, settings(name))
                return [
                    f"{label} takes no small stand-ins, so it was tried for one step only. If it "
                    "couples parameters, each will see only itself. Run `olmo-resume verify`."
                ]
        return _findings(trial, list(small), settings, label)


def _findings(trial: "_Trial", names: list[str], settings: Settings, label: str) -> list[str]:
    first = {name: trial.alone(name) for name in names}

    def changes(**options: Any) -> bool:
        return not all(_same(trial.alone(name, **options), first[name]) for name in names)

    if changes():
        return [
            f"{label} gives other bits each time that it is tried, so this run will not resume "
            "exactly. It may have a generator of its own: draw from torch's instead."
        ]
    # Some estimate a step size, and leave their first guess only under a large rate.
    for rate in (None, 1.0):
        usual = trial.together(None, rate)
        for name in dict.fromkeys((names[0], names[-1])):
            if not _same(trial.together(name, rate)[name], usual[name]):
                raise ConfigError(
                    f"{label} couples parameters: its update of {name} changed with the other "
                    f"parameters' gradients. {_NEEDS}. Choose another, or turn off what "
                    "couples them. To clip by the global norm, use max_grad_norm."
                )
    warnings = []
    if changes(reload=True):
        warnings.append(
            f"{label} has hidden state: after a save and a load it took another step, so this "
            "run will not resume exactly. Keep all that it remembers in self.state or "
            "self.param_groups, and draw from torch's generator and not one of its own."
        )
    for key, lost in (("lr", "schedule"), ("weight_decay", "weight decay")):
        if any(settings(name).get(key) for name in names) and not changes(other={key: 0.75}):
            warnings.append(f"{label} does not read group[{key!r}], so it follows no {lost}.")
    return warnings


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


class _Trial:
    def __init__(
        self,
        factory: Factory,
        shapes: Mapping[str, tuple[int, ...]],
        settings: Settings,
        device: torch.device,
    ) -> None:
        self._factory, self._settings, self._device = factory, settings, device
        generator = torch.Generator().manual_seed(0)
        self._noise = {
            name: 0.02 * torch.randn(_STEPS + 2, *shape, generator=generator).to(device)
            for name, shape in shapes.items()
        }

    def _weight(self, name: str) -> Tensor:
        return self._noise[name][-1].clone()

    def _gradient(self, name: str, step: int) -> Tensor:
        """They share a direction, as real ones do."""
        return self._noise[name][-2] + 0.3 * self._noise[name][step]

    def alone(
        self, name: str, steps: int = 4, reload: bool = False, other: Mapping[str, float] = {}
    ) -> Tensor:
        weight, solo = self._weight(name), None
        for step in range(steps):
            if solo is not None and reload and step == 2:
                solo = self._reloaded(solo)
            with randomness.all_keyed(self._device, "trial", step):
                solo = solo or Solo(self._factory, name, weight)
                settings = {**self._settings(name), **other}
                weight = solo.step(weight.clone(), self._gradient(name, step), settings)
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

    def together(self, kept: str | None, rate: float | None) -> dict[str, Tensor]:
        """One optimizer for all. The gradients of all but `kept` are scaled, and half reversed."""
        parameters = {name: nn.Parameter(self._weight(name)) for name in self._noise}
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
