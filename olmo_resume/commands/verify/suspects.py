"""Finds the likely cause of a fork's difference: what it holds that a resume did not bring back."""

import gc
import json
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from olmo_resume.engine import fingerprints
from olmo_resume.engine.fingerprints import GENERATOR, VALUE, Fingerprints
from olmo_resume.runs.history import read_events
from olmo_resume.trainer.callbacks.base import Callback

_MOST_NAMED = 3
_ADVICE = {
    GENERATOR: (
        "randomness",
        "The fork has its own generator: draw from torch's default one, which is keyed by step",
    ),
    VALUE: (
        "hidden state",
        "Keep state in a callback's state_dict or the optimizer's state, and none in a module",
    ),
}
_IN_PASSES = (
    "which a forward pass changes. A rank runs only its own microbatches, and also blanks when it "
    "is idle, evaluations and probes. To count in a forward hook, call add_count and read "
    "step.counts"
)


class Inspector(Callback):
    """Notes, before each step, what rank 0's model, callbacks, optimizers and modules hold, and
    which of those values the step's first forward pass changes."""

    changes_training = False

    def __init__(self, path: str, modules: list[str]) -> None:
        self._path, self._modules = Path(path), modules
        self._hooks = ExitStack()

    def on_model(self, model: nn.Module) -> None:
        self._model = model

    def on_start(self, number: int) -> None:
        self._objects = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), Callback | torch.optim.Optimizer)
            and _is_the_users(type(each).__module__)
        ]

    def before_step(self, number: int) -> None:
        if dist.get_rank():
            return
        at_the_step, at_the_pass = self._take(), Fingerprints()

        def before(*_: object) -> None:
            at_the_pass.update(self._take())

        def after(*_: object) -> None:
            self._hooks.close()
            changed = fingerprints.differing(at_the_pass, self._take(), VALUE)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps([number, [at_the_step, changed]]) + "\n")

        self._hooks.close()
        self._hooks.enter_context(self._model.register_forward_pre_hook(before, prepend=True))
        self._hooks.enter_context(self._model.register_forward_hook(after))

    def _take(self) -> Fingerprints:
        found = fingerprints.of_model(self._model)
        for each in self._objects:
            own = vars(each)
            if isinstance(each, torch.optim.Optimizer):  # Checkpoints hold these.
                own = {k: v for k, v in own.items() if k not in ("state", "param_groups")}
            found |= fingerprints.of_attributes(type(each).__name__, own)
        for name in filter(_is_the_users, self._modules):
            found |= fingerprints.of_attributes(name, vars(sys.modules[name]))
        return found


class _Record(NamedTuple):
    before_the_step: Fingerprints
    changed_by_a_pass: list[str]


def _is_the_users(module: str) -> bool:
    return module in sys.modules and module.partition(".")[0] not in ("olmo_resume", "torch")


def record_of(run: Path) -> Path:
    return run.with_suffix(".state.jsonl")


def with_likely_cause(difference: dict[str, Any], straight: Path, other: Path) -> dict[str, Any]:
    """The difference, with what the fork does that would explain it."""
    if difference["cause"] in ("data", "log", "failure"):
        return difference
    cause, explanation = _explain(straight, other, difference["step"]) or (
        difference["cause"],
        "state that the fork keeps outside its attributes, or a result that depends on the rank",
    )
    detail = f"{difference['detail']}. Likely cause: {explanation}"
    return difference | {"cause": cause, "detail": detail}


def _explain(straight: Path, other: Path, step: int) -> tuple[str, str] | None:
    """From what the start found, or from how the two runs stood before this step or after it."""
    start = next(event for event in read_events(straight) if event["event"] == "start")
    if found_at_start := start["environment"].get("inexact"):
        cause, advice = _ADVICE[GENERATOR if "draws from" in found_at_start else VALUE]
        return cause, f"{found_at_start}. {advice}"
    expected = _read(straight)
    found = _read(other)
    # By the straight run's last step, its caches are full.
    in_passes = expected[max(expected)].changed_by_a_pass if expected else []
    for number in (n for n in (step, step + 1) if n in expected and n in found):
        theirs = found[number].before_the_step
        for kind, (cause, advice) in _ADVICE.items():
            places = fingerprints.differing(expected[number].before_the_step, theirs, kind)
            if not places:
                continue
            owners = {place.rpartition(".")[0] for place in places}
            related = [place for place in in_passes if place.rpartition(".")[0] in owners]
            # If all was alike before the step, the resume had brought everything back.
            if kind == VALUE and (blamed := related or (in_passes if number > step else [])):
                return _blame_passes(blamed)
            # What the resumed job has not set at all is more likely a cache.
            places.sort(key=lambda place: place not in theirs)
            named = " or ".join(places[:_MOST_NAMED])
            return cause, f"{named}, which by then differs from the straight run's. {advice}"
    return _blame_passes(in_passes) if in_passes else None


def _blame_passes(places: list[str]) -> tuple[str, str]:
    return _ADVICE[VALUE][0], f"{' or '.join(places[:_MOST_NAMED])}, {_IN_PASSES}"


def _read(run: Path) -> dict[int, _Record]:
    steps = {}
    with suppress(FileNotFoundError):
        for line in record_of(run).read_text(encoding="utf-8").splitlines():
            with suppress(ValueError):  # A kill may have cut it short.
                number, record = json.loads(line)
                steps[number] = _Record(*record)
    return steps
