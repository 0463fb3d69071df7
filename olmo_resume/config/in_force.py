"""The settings in force: the config, with the stages that have begun folded in."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from olmo_resume.config.changes import Change
from olmo_resume.config.dump import config_to_dict
from olmo_resume.config.duration import has_reached
from olmo_resume.config.keys import dotted, value_at
from olmo_resume.config.passed import Passed
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.stages import (
    Edits,
    InForce,
    fold,
    keys_set_by,
    parts_using,
    path_of,
    stage_configs,
)
from olmo_resume.errors import ConfigError
from olmo_resume.progress import Progress


class AsTrained(TypedDict):
    """A setting that classic OLMo ignored."""

    stated: Any
    trained: Any


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """`config` holds from one boundary to the next. A stage makes a new value, and changes none.

    A checkpoint is of the stage that trained its last step, so a resume compares like with like,
    and the next stage begins as it would have anyway.
    """

    declared: TrainConfig  # The file and the overrides, with all the stages.
    passed: Passed
    as_trained: Mapping[str, AsTrained]
    folded: Sequence[InForce]  # Before the first stage, and then in each.
    chat_files: frozenset[str] = frozenset()

    @classmethod
    def first(
        cls, declared: TrainConfig, chat_files: frozenset[str] = frozenset()
    ) -> "StageConfig":
        """`chat_files` are those of any stage that hold conversations."""
        # One that was built in Python may spell its stages in any way.
        declared = replace(declared, stages=stage_configs(declared)[0].stages)
        folded = _folded(declared, {}, chat_files)
        return cls(
            declared=declared, passed=Passed(), as_trained={}, folded=folded, chat_files=chat_files
        )

    def after(self, passed: Passed, as_trained: Mapping[str, AsTrained]) -> "StageConfig":
        """The settings of a run that has this past."""
        trained = {path_of(key): values["trained"] for key, values in as_trained.items()}
        edits = {**passed.edits(self.declared), **({0: trained} if trained else {})}
        folded = _folded(self.declared, edits, self.chat_files)
        return replace(self, passed=passed, as_trained=as_trained, folded=folded)

    def for_step_after(self, progress: Progress) -> "StageConfig":
        """The next step's settings, past any stage that is too short to hold a step."""
        return replace(self, passed=self.passed.up_to(self._number_at(progress), self.declared))

    @property
    def config(self) -> TrainConfig:
        """Its `stages` are those to come."""
        return self.folded[self.number].config

    @property
    def number(self) -> int:
        """How many stages have begun."""
        return self.passed.count

    def is_over(self, progress: Progress) -> bool:
        """Whether another stage begins before the next step."""
        return bool(self.config.stages) and has_reached(progress, self.config.stages[0].at)

    def _number_at(self, progress: Progress) -> int:
        due = itertools.takewhile(lambda stage: has_reached(progress, stage.at), self.config.stages)
        return self.number + len(list(due))

    @property
    def to_come(self) -> list[tuple[str, TrainConfig]]:
        """Each later stage's name, for a message, and its config."""
        stages = [*enumerate(self.declared.stages)][self.number :]
        return [(f"stages[{n}], at {stage.at},", self.folded[n + 1].config) for n, stage in stages]

    def each_changing(self, part: str) -> list[TrainConfig]:
        """The configs of the stages to come that set something which this part is made from."""
        pairs = [*zip(self.declared.stages, self.folded[1:], strict=True)][self.number :]
        return [
            later.config
            for stage, later in pairs
            if any(part in parts_using(key) for key in stage.set)
        ]

    def refuse_incomplete_sections(self, progress: Progress) -> None:
        """Only a stage that has begun can supply what a section of the config lacks."""
        for each in self.folded[self._number_at(progress) :]:
            if each.problem:
                raise ConfigError(each.problem)

    @property
    def staged_values(self) -> dict[str, Any]:
        """The present value of each key that any stage sets."""
        paths = keys_set_by(self.declared.stages)
        settings = config_to_dict(self.config) if paths else {}
        return {dotted(keys): value_at(settings, keys) for keys in paths}

    def changes_since(self, earlier: "StageConfig") -> list[Change]:
        old, new = earlier.staged_values, self.staged_values
        return [Change(key, old[key], new[key], "training") for key in new if old[key] != new[key]]

    @property
    def spelt_out(self) -> TrainConfig:
        """The declared config, as the run's config.yaml states it."""
        return self.passed.spelt_out(self.declared, in_force=self.config)

    @property
    def event_fields(self) -> dict[str, Any]:
        """What an event says of the stage, in a run that has any."""
        values = self.staged_values
        return {"stage": self.number, "staged": values} if values else {}

    @property
    def saved_parts(self) -> dict[str, Any]:
        """A checkpoint's config lists the stages to come. This is what it knows of the others."""
        parts = {"stages": self.passed.to_part(self.declared)} if self.number else {}
        return parts | ({"as_trained": dict(self.as_trained)} if self.as_trained else {})

    def __str__(self) -> str:
        if not self.number:
            return "stage 0"
        stage = self.declared.stages[self.number - 1]
        return f"stage {self.number}, which began at {stage.at} and set {', '.join(stage.set)}"


def _folded(declared: TrainConfig, edits: Edits, chat_files: frozenset[str]) -> list[InForce]:
    return [
        replace(each, config=with_chat_defaults(each.config, chat_files))
        for each in fold(declared, edits=edits)
    ]


def with_chat_defaults(config: TrainConfig, chat_files: frozenset[str]) -> TrainConfig:
    """Unless the config says otherwise, chats are packed and their loss is a mean over targets."""
    if not chat_files or chat_files.isdisjoint(config.data.token_paths):
        return config
    data = replace(config.data, packing=config.data.packing is not False)
    denominator = "targets" if config.loss_denominator == "auto" else config.loss_denominator
    return replace(config, data=data, loss_denominator=denominator)


def in_words(changes: Iterable[Change]) -> str:
    told = (f"{c.key} {json.dumps(c.old)[:200]} -> {json.dumps(c.new)[:200]}" for c in changes)
    return "; ".join(told) or "no setting changes"
