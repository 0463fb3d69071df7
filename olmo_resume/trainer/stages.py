"""Takes a run from stage to stage, and back to the stage of any checkpoint that it loads."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from olmo_resume.checkpoint.source import Description
from olmo_resume.config import TrainConfig, config_to_dict, stage_configs
from olmo_resume.config.changes import Change
from olmo_resume.config.dump import plain
from olmo_resume.config.stages import STAGED, parts_using, value_at
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import has_reached
from olmo_resume.progress import Progress

Stage = dict[str, Any]  # As `config_to_dict` gives it.
_PATHS = re.compile(r"(\b|_)paths\b")
_MAY_BE_AS_TRAINED = (
    *("softmax_auxiliary_loss", "auxiliary_loss_multiplier"),
    *("optimizer.betas", "optimizer.eps", "optimizer.weight_decay"),
)


class Stages:
    """Owns `config`, the settings in force, which the trainer's parts share.

    Its values are replaced at a boundary. A part that keeps anything made from them registers
    under `rebuilds`, and is called at any change, or at those that `STAGED` lists under its name.
    A checkpoint is of the stage that trained its last step, so a resume compares like with like,
    and the next stage begins as it would have anyway.
    """

    def __init__(self, declared: TrainConfig) -> None:
        self.declared, self._stored = declared, config_to_dict(declared)
        self.config = copy.deepcopy(declared)
        self.number = 0  # How many stages have begun.
        self.rebuilds: dict[str, Callable[[], None]] = {}  # Collective, and called in this order.
        self._keys = _keys(self._stored["stages"])
        self._configs = stage_configs(declared)
        self._sources = {name for config in self._configs for name in config.data.sources or ()}
        self._replaced: dict[str, Any] = {}  # The config's own values, when a stage last set them.
        # The settings that OLMo ignored, each as it was `stated` and as it was `trained`.
        self._as_trained: dict[str, dict[str, Any]] = {}
        self._first = declared  # With those put in.
        self._overruled: list[str] = []  # Keys with new files, which a past stage replaces.

    @property
    def in_force(self) -> dict[str, Any]:
        """The present value of each key that any stage sets."""
        return self._values(self._keys)

    def _values(self, keys: list[str]) -> dict[str, Any]:
        settings = config_to_dict(self.config) if keys else {}
        return {key: value_at(settings, key) for key in keys}

    @property
    def fields(self) -> dict[str, Any]:
        """What an event says of the stage, in a run that has any."""
        return {"stage": self.number, "staged": self.in_force} if self._keys else {}

    def __str__(self) -> str:
        if not self.number:
            return "stage 0"
        stage = self.declared.stages[self.number - 1]
        return f"stage {self.number}, which began at {stage.at} and set {', '.join(stage.set)}"

    def each_changing(self, part: str) -> list[TrainConfig]:
        """The configs of the stages to come that set something which this part is made from."""
        pairs = [*zip(self.declared.stages, self._configs[1:], strict=True)][self.number :]
        return [c for stage, c in pairs if any(part in parts_using(key) for key in stage.set)]

    @property
    def to_come(self) -> list[tuple[str, TrainConfig]]:
        """Each later stage's name, for a message, and its config."""
        stages = [*enumerate(self.declared.stages)][self.number :]
        return [(f"stages[{n}], at {stage.at},", self._configs[n + 1]) for n, stage in stages]

    def is_due(self, progress: Progress) -> bool:
        """Whether another stage begins before the next step."""
        return bool(self.config.stages) and has_reached(progress, self.config.stages[0].at)

    def begin(self, progress: Progress) -> list[Change]:
        """Go on to the stage of the next step, past any that are too short to hold one."""
        number = self.number
        for stage in self.config.stages:
            if not has_reached(progress, stage.at):
                break
            self._replaced |= {key: value_at(self._stored, key) for key in stage.set}
            number += 1
        return self._switch(number)

    def follow(self, saved: Description, *, own: bool) -> str | None:
        """Go to a checkpoint's stage. If the config rewrites its past, say how, and go to none."""
        self._keep_as_trained(saved, own=own)
        part, declared = saved.parts.get("stages", {}), self._stored["stages"]
        past = part.get("past", [])
        if not own and not any(_is_past(stage, saved) for stage in declared):
            past = []  # A new run, which takes none of the old one's stages along.
        sources = self._sources & set(value_at(saved.config, "data.sources") or ())
        if (problem := _rewritten(past, declared, saved, sources)) or not past:
            self.restart()
            return problem
        # Of a stage and an edit to the config's own value, the later one holds.
        now = {key: value_at(self._stored, key) for key in _keys(declared[: len(past)])}
        self._replaced = {key: part["replaced"].get(key, value) for key, value in now.items()}
        settings = plain(self.declared)
        edits = {
            key: value_at(settings, key)
            for key, old in self._replaced.items()
            if _less_paths({key: old}) != _less_paths({key: now[key]})
        }
        self._overruled = [
            key
            for key in (now if own else ())
            if key.endswith("paths") and _names(now[key]) - _names(self._replaced[key])
        ]
        stages = list(self.declared.stages)
        for number, stage in enumerate(stages[: len(past)]):
            stages[number] = replace(stage, set={k: edits.get(k, v) for k, v in stage.set.items()})
        self._configs = stage_configs(replace(self._first, stages=stages))
        self._switch(len(past))
        return None

    def refuse_overruled_files(self) -> None:
        """They would be accepted, and never read."""
        for key in self._overruled if self.number else ():
            raise ConfigError(
                f"{key} names new files, but a stage that is past has replaced it, so they would "
                f"never be read. Put it back. To train on them now, add a stage that sets {key}."
            )

    def _keep_as_trained(self, saved: Description, *, own: bool) -> None:
        """Go on with the values that OLMo really used, where the user has not chosen others."""
        is_new_run = self.declared.reset_trainer_state and not own
        is_new_run = is_new_run and not saved.config.get("reset_trainer_state")
        self._as_trained = {
            key: values
            for key, values in saved.parts.get("as_trained", {}).items()
            if key in _MAY_BE_AS_TRAINED
            and value_at(self._stored, key) in values.values()
            and not is_new_run
        }
        self._first = copy.deepcopy(self.declared) if self._as_trained else self.declared
        for key, values in self._as_trained.items():
            holder, name = _place_of(self._first, key)
            setattr(holder, name, type(getattr(holder, name))(values["trained"]))

    def restart(self) -> None:
        """Go back to before the first stage."""
        self._configs, self._replaced = stage_configs(self._first), {}
        self._switch(0)

    def saved_parts(self) -> dict[str, Any]:
        """A checkpoint's config lists the stages to come. This is what it knows of the others."""
        past = self._stored["stages"][: self.number]
        parts = {"stages": {"past": past, "replaced": dict(self._replaced)}} if past else {}
        return parts | ({"as_trained": self._as_trained} if self._as_trained else {})

    def _switch(self, number: int) -> list[Change]:
        """Put that stage's settings in force, and rebuild what depends on those that change."""
        keys = list(dict.fromkeys([*self._keys, *_MAY_BE_AS_TRAINED]))
        old, target = self._values(keys), self._configs[number]
        for key in keys:
            section = key.partition(".")[0]
            if "." in key and None in (getattr(self.config, section), getattr(target, section)):
                key = section  # An optional section, such as float8, comes and goes whole.
            setattr(*_place_of(self.config, key), copy.deepcopy(getattr(*_place_of(target, key))))
        self.number, self.config.stages = number, target.stages
        pairs = ((key, old[key], new) for key, new in self._values(keys).items())
        changes = [Change(key, was, new, "training") for key, was, new in pairs if was != new]
        stale = {part for change in changes for part in parts_using(change.key)}
        for part, rebuild in self.rebuilds.items():
            if part in stale or (changes and part not in STAGED):
                rebuild()
        return changes


def _place_of(config: TrainConfig, key: str) -> tuple[object, str]:
    """The object and the attribute to replace. Sections stay, since parts hold those too."""
    name, *inner = (part.partition("[")[0] for part in key.split("."))
    return (getattr(config, name), inner[0]) if inner else (config, name)


def in_words(changes: Iterable[Change]) -> str:
    told = (f"{c.key} {json.dumps(c.old)[:200]} -> {json.dumps(c.new)[:200]}" for c in changes)
    return "; ".join(told) or "no setting changes"


def _keys(stages: list[Stage]) -> list[str]:
    return list(dict.fromkeys(key for stage in stages for key in stage["set"]))


def _names(paths: list[str] | None) -> set[str]:
    return {path.rpartition("/")[2] for path in paths or ()}


def _less_paths(values: Any) -> Any:
    """Files may move: it is their content that is compared, elsewhere."""
    if not isinstance(values, dict):
        return values
    return {key: None if _PATHS.search(key) else _less_paths(each) for key, each in values.items()}


def _steering(stage: Stage, sources: Collection[str] = ()) -> Any:
    """What the stage did to the run's steps, as far as that concerns these of its sources.

    One that is dropped or renamed must leave the past stages too.
    """
    kept = tuple(f"data.sources.{name}." for name in sources)
    passed_over = "save_", "eval_", "data.sources."
    steers = {
        key: value
        for key, value in stage["set"].items()
        if f"{key}.".startswith(kept) or not key.startswith(passed_over)
    }
    return stage["at"], _less_paths(steers)


def _is_past(stage: Stage, saved: Description) -> bool:
    """Whether the stage would have applied to the checkpoint's last step."""
    if not (now := saved.progress) or stage in saved.config.get("stages", []):
        return False
    if _steering(stage) in map(_steering, saved.parts.get("stages", {}).get("past", [])):
        return True
    size = saved.config.get("global_train_batch_size", 0)
    tokens = size * saved.config.get("model", {}).get("max_sequence_length", 0)
    return has_reached(Progress(now.step - 1, tokens=now.tokens - max(tokens, 1)), stage["at"])


def _rewritten(
    past: list[Stage], declared: list[Stage], saved: Description, sources: set[str]
) -> str | None:
    for number, stage in enumerate(past):
        now = declared[number] if number < len(declared) else None
        if not now or _steering(now, sources) != _steering(stage, sources):
            became = f"is now {json.dumps(now)[:500]}" if now else "is gone from the config"
            return f"stages[{number}] is past. It was {json.dumps(stage)[:500]}, and {became}"
    for number, stage in enumerate(declared[len(past) :], len(past)):
        if _is_past(stage, saved):
            return (
                f"stages[{number}] is at {stage['at']}, which is past: the run went on without it"
            )
    return None
