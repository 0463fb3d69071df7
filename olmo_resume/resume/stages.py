"""Takes a run from stage to stage, and back to the stage of any checkpoint that it loads."""

import copy
import itertools
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from olmo_resume.checkpoint.source import Description
from olmo_resume.config import TrainConfig, config_to_dict, stage_configs
from olmo_resume.config.changes import Change
from olmo_resume.config.duration import has_reached
from olmo_resume.config.keys import Keys, dotted, is_under, names_files, value_at, without_files
from olmo_resume.config.passed import Passed
from olmo_resume.config.stages import SOURCES, STAGED, fold, keys_set_by, parts_using, path_of
from olmo_resume.errors import ConfigError
from olmo_resume.progress import Progress

Stage = dict[str, Any]  # As `config_to_dict` gives it.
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
        # One that was built in Python may spell its stages in any way.
        self.declared = replace(declared, stages=stage_configs(declared)[0].stages)
        self._stored, self._keys = config_to_dict(self.declared), keys_set_by(self.declared.stages)
        self._passed, self._folded = Passed(), fold(self.declared, edits={})
        self.config = copy.deepcopy(self._folded[0].config)
        self.rebuilds: dict[str, Callable[[], None]] = {}  # Collective, and called in this order.
        self._sources = {name for each in self._folded for name in each.config.data.sources or ()}
        # The settings that OLMo ignored, each as it was `stated` and as it was `trained`.
        self._as_trained: dict[str, dict[str, Any]] = {}
        self._overruled: list[Keys] = []  # Those with new files, which a past stage replaces.

    @property
    def number(self) -> int:
        """How many stages have begun."""
        return self._passed.count

    @property
    def in_force(self) -> dict[str, Any]:
        """The present value of each key that any stage sets."""
        return self._values(self._keys)

    def _values(self, paths: list[Keys]) -> dict[str, Any]:
        settings = config_to_dict(self.config) if paths else {}
        return {dotted(keys): value_at(settings, keys) for keys in paths}

    @property
    def spelt_out(self) -> TrainConfig:
        """The declared config, as the run's config.yaml states it."""
        return self._passed.spelt_out(self.declared, in_force=self.config)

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
        pairs = [*zip(self.declared.stages, self._folded[1:], strict=True)][self.number :]
        return [
            later.config
            for stage, later in pairs
            if any(part in parts_using(key) for key in stage.set)
        ]

    @property
    def to_come(self) -> list[tuple[str, TrainConfig]]:
        """Each later stage's name, for a message, and its config."""
        stages = [*enumerate(self.declared.stages)][self.number :]
        return [(f"stages[{n}], at {stage.at},", self._folded[n + 1].config) for n, stage in stages]

    def is_due(self, progress: Progress) -> bool:
        """Whether another stage begins before the next step."""
        return bool(self.config.stages) and has_reached(progress, self.config.stages[0].at)

    def begin(self, progress: Progress) -> list[Change]:
        """Go on to the stage of the next step, past any that are too short to hold one."""
        return self._switch(self._passed.up_to(self._number_at(progress), self.declared))

    def _number_at(self, progress: Progress) -> int:
        due = itertools.takewhile(lambda stage: has_reached(progress, stage.at), self.config.stages)
        return self.number + len(list(due))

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
        passed = Passed.from_part(part).resumed_with(self.declared)
        self._overruled = [
            keys
            for keys, then in (passed.replaced.items() if own else ())
            if names_files(keys)
            and _names(value_at(self._stored, keys))
            - _names(then.value)
            - _names(value_at(saved.config, keys))
        ]
        self._go_to(passed)
        return None

    def refuse_overruled_files(self) -> None:
        """They would be accepted, and never read."""
        for key in map(dotted, self._overruled if self.number else ()):
            raise ConfigError(
                f"{key} names new files, but a stage that is past has replaced it, so they would "
                f"never be read. Put it back. To train on them now, add a stage that sets {key}."
            )

    def refuse_incomplete_sections(self, progress: Progress) -> None:
        """Only a stage that has begun can supply what a section of the config lacks."""
        for each in self._folded[self._number_at(progress) :]:
            if each.problem:
                raise ConfigError(each.problem)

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

    def restart(self) -> None:
        """Go back to before the first stage."""
        self._go_to(Passed())

    def saved_parts(self) -> dict[str, Any]:
        """A checkpoint's config lists the stages to come. This is what it knows of the others."""
        parts = {"stages": self._passed.to_part(self.declared)} if self.number else {}
        return parts | ({"as_trained": self._as_trained} if self._as_trained else {})

    def _go_to(self, passed: Passed) -> None:
        trained = {path_of(key): values["trained"] for key, values in self._as_trained.items()}
        edits = {**passed.edits(self.declared), **({0: trained} if trained else {})}
        self._folded = fold(self.declared, edits=edits)
        self._switch(passed)

    def _switch(self, passed: Passed) -> list[Change]:
        """Put that stage's settings in force, and rebuild what depends on those that change."""
        paths = list(dict.fromkeys([*self._keys, *map(path_of, _MAY_BE_AS_TRAINED)]))
        old, target = self._values(paths), self._folded[passed.count].config
        for keys in paths:
            _copy_setting(keys, source=target, destination=self.config)
        self._passed = passed
        object.__setattr__(self.config, "stages", target.stages)
        pairs = ((key, old[key], new) for key, new in self._values(paths).items())
        changes = [Change(key, was, new, "training") for key, was, new in pairs if was != new]
        stale = {part for change in changes for part in parts_using(change.key)}
        for part, rebuild in self.rebuilds.items():
            if part in stale or (changes and part not in STAGED):
                rebuild()
        return changes


def _copy_setting(keys: Keys, *, source: Any, destination: Any) -> None:
    """Sections stay, since parts hold those too. An optional one, such as float8, comes whole."""
    name = str(keys[0])
    if keys[1:] and None not in (getattr(source, name), getattr(destination, name)):
        source, destination, name = getattr(source, name), getattr(destination, name), str(keys[1])
    object.__setattr__(destination, name, copy.deepcopy(getattr(source, name)))


def in_words(changes: Iterable[Change]) -> str:
    told = (f"{c.key} {json.dumps(c.old)[:200]} -> {json.dumps(c.new)[:200]}" for c in changes)
    return "; ".join(told) or "no setting changes"


def _names(paths: list[str] | str | None) -> set[str]:
    return {
        path.rpartition("/")[2] for path in ([paths] if isinstance(paths, str) else paths or ())
    }


def _steering(stage: Stage, sources: Collection[str] = ()) -> Any:
    """What the stage did to the run's steps, as far as that concerns these of its sources.

    One that is dropped or renamed must leave the past stages too.
    """
    steers = {}
    for key, value in stage["set"].items():
        keys = path_of(key)
        is_of_another_source = is_under(keys, SOURCES) and keys[2:] and keys[2] not in sources
        if not (is_of_another_source or key.startswith(("save_", "eval_"))):
            steers[keys] = without_files(value, keys)
    return stage["at"], steers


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
