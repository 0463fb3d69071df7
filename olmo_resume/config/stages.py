"""Settings that change at a step or a token count: which may, and the config of each stage.

The settings in force are a fold: the config's own values, and then each stage's in turn, with the
edits that outrank a past stage (see `passed.py`) right after that stage.
"""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from olmo_resume.config.conflicts import conflicts
from olmo_resume.config.dump import plain
from olmo_resume.config.duration import parse_duration
from olmo_resume.config.fields import alternatives, section_of
from olmo_resume.config.keys import (
    Keys,
    dotted,
    flattened,
    is_under,
    split_key,
    type_at,
    value_at,
    with_value,
)
from olmo_resume.config.reading.origins import MAX_DEPTH, Origins, quoted, shown, shown_key
from olmo_resume.config.reading.overrides import assign, require_known
from olmo_resume.config.reading.settings import conflict_error, to_config, with_changes
from olmo_resume.config.reading.typed import with_defaults
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.sections import Stage
from olmo_resume.errors import ConfigError

SOURCES = ("data", "sources")

# What a stage may set. A name stands for all the keys under it too. A start tries the later stages
# that reach the data, the engine or the evaluators. What only a step reads needs no such trial.
_SHAPES_THE_BATCH = ("model.max_sequence_length", "data.generate_doc_lengths", "data.packing")
STAGED = {
    "step": (
        "global_train_batch_size",
        "device_train_microbatch_size",
        "max_duration",
        "scheduler",
        "max_grad_norm",
        "max_grad_norm_ratio",
        "optimizer.learning_rate",
        "optimizer.weight_decay",
        "optimizer.betas",
        "optimizer.eps",
        "optimizer.momentum",
        "eval_interval",
        "save_interval",
        "save_interval_ephemeral",
        "save_interval_unsharded",
    ),
    "data": (
        "data.sources",
        "data.paths",
        "data.label_mask_paths",
        "data.instance_filter",
        "data.instance_table",
        "data.generate_attention_mask",
        *_SHAPES_THE_BATCH,
    ),
    "engine": (
        "model.rope_theta",
        "model.rope_scaling",
        "model.sliding_rope_theta",
        "model.sliding_windows",
        "model.attention_dropout",
        "model.residual_dropout",
        "model.embedding_dropout",
        "softmax_auxiliary_loss",
        "auxiliary_loss_multiplier",
        "fused_loss",
        "precision",
        "model.moe.balance_loss",
        "model.moe.z_loss",
        "model.moe.bias_rate",
        "expert_parallel",
        "float8",
        "activation_checkpointing",
        "context_parallel",
        *_SHAPES_THE_BATCH,
    ),
    "evaluators": ("model.max_sequence_length",),
}
_NEW_RUN = (
    "Remove it from the stage, or start another run from a checkpoint with it. "
    "`olmo-resume docs recipes` lists what a stage can set."
)

Edits = Mapping[int, Mapping[Keys, Any]]  # Values to put in once so many stages have begun.


@dataclass(frozen=True)
class InForce:
    """The settings from one boundary to the next."""

    config: TrainConfig  # Its `stages` are those to come.
    # Why a section that the config states is left out: it needs what a later stage adds to it.
    # That is no fault once that stage is past, but no step may be trained so.
    problem: str | None = None


def parts_using(key: str) -> set[str]:
    """The names in `STAGED` that list this key. None do if it cannot change."""
    keys = path_of(key)
    return {
        part
        for part, names in STAGED.items()
        if any(is_under(keys, path_of(name)) for name in names)
    }


@functools.lru_cache(maxsize=4096)
def path_of(key: str) -> Keys:
    """The path of a key in a checked stage's `set`, which can be read in only one way."""
    return split_key(key)


def keys_set_by(stages: Iterable[Stage]) -> list[Keys]:
    return list(dict.fromkeys(path_of(key) for stage in stages for key in stage.set))


def optional_section(keys: Keys) -> Keys | None:
    """The section that holds this key and may be null, such as `float8` or a source."""
    for end in range(len(keys) - 1, 0, -1):
        annotation = type_at(keys[:end])
        if section_of(annotation) and type(None) in alternatives(annotation):
            return keys[:end]
    return None


def remade_sections(stages: Sequence[Stage]) -> list[list[Keys]]:
    """For each stage, what an earlier one set to null, and this one makes anew."""
    nulls: dict[Keys, None] = {}
    found = []
    for stage in stages:
        values = {path_of(key): value for key, value in stage.set.items()}
        touched = [null for null in nulls if any(is_under(keys, null) for keys in values)]
        found.append([null for null in touched if null not in values])
        nulls = {null: None for null in nulls if null not in touched}
        nulls |= {keys: None for keys, value in values.items() if value is None}
    return found


def stage_configs(config: TrainConfig) -> list[TrainConfig]:
    """The settings before the first stage, and then in each. Their `stages` are those to come."""
    return [each.config for each in fold(config, edits={})]


def fold(config: TrainConfig, *, edits: Edits) -> list[InForce]:
    """The settings before the first stage, and then in each."""
    if not config.stages and not edits:
        return [InForce(config)]
    values = plain(config)
    origins = Origins("config")
    first = replace(to_config(values, origins), from_environment=config.from_environment)
    return _fold(first, values, origins, edits)


def checked_config(values: Any, origins: Origins) -> TrainConfig:
    """The config of these resolved values, with each stage checked and put into one spelling."""
    values = with_defaults(values, TrainConfig, (), origins)
    config = to_config(values, origins)
    return replace(config, stages=_fold(config, values, origins, edits={})[0].config.stages)


def refuse_null_sources(config: TrainConfig, origins: Origins) -> None:
    """A source that a user sets to null stays out, so no stage may bring files for it."""
    for number, stage in enumerate(config.stages):
        for keys in map(path_of, stage.set):
            if _is_of_a_null_source(config, keys) and keys[3] not in ("weight", "max_passes"):
                source = shown_key(keys[:3])
                raise ConfigError(
                    f"{origins.of(('stages', number))}, in stages[{number}]: {shown_key(keys)} is "
                    f"set, but {source} is null. Remove that null. To drop the source from some "
                    f"step on, add a stage there that sets {source} to null."
                )


@dataclass(frozen=True)
class _Assignment:
    keys: Keys
    value: Any
    origin: str
    typed: str = ""  # The key as the stage spells it.

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {shown_key(self.keys)} {problem}")


def _fold(first: TrainConfig, values: Any, origins: Origins, edits: Edits) -> list[InForce]:
    """`first` is the config of `values`, not yet checked for conflicts."""
    origins, config = copy.deepcopy(origins), first
    assignments = _assignments(first, origins)
    remade = remade_sections(
        [Stage(0, {dotted(each.keys): each.value for each in own}) for own in assignments]
    )
    last_setter = {each.keys: n for n, own in enumerate(assignments, 1) for each in own}
    stages: list[Stage] = []
    found: list[InForce] = []
    for number in range(len(assignments) + 1):
        own = assignments[number - 1] if number else []
        unused = _of_dropped_sources(first, values, own)
        used = [each for each in own if each not in unused]
        new = values
        for keys in remade[number - 1] if number else ():
            new = with_value(new, keys, None)  # An edit may have brought the old one back.
        for each in used:
            new = _assigned(new, origins, each)
        config, values = with_changes(config, old=values, new=new, origins=origins), new
        if number:
            at = _point(first.stages[number - 1].at, ("stages", number - 1, "at"), origins, stages)
            settings = _as_set(config, used) | {dotted(each.keys): each.value for each in unused}
            stages.append(Stage(at, settings))
        for keys, value in edits.get(number, {}).items():
            new = with_value(new, keys, value)
        config, values = with_changes(config, old=values, new=new, origins=origins), new
        later = [keys for keys, last in last_setter.items() if last > number]
        found.append(_in_force(config, values, origins, later))
        _check_settings(config, used, first)
    return [
        replace(each, config=replace(each.config, stages=stages[number:]))
        for number, each in enumerate(found)
    ]


def _assignments(config: TrainConfig, origins: Origins) -> list[list[_Assignment]]:
    """What each stage sets. Its keys may be dotted, nested or both."""

    def within(mapping: Any, keys: Keys, place: Keys, names: Any) -> Iterator[_Assignment]:
        for name, value in mapping.items():
            inner, at = (*keys, name), (*place, name)
            origin = f"{origins.of(at)}, in stages[{at[1]}]"
            if name.count(".") + name.count("[") > MAX_DEPTH:
                raise ConfigError(f"{origin}: {quoted(name)} is not a setting. Remove it.")
            if section_of(type_at(keys)):  # Elsewhere, as under data.sources, it is only a name.
                inner = split_key(name, names, under=keys)
            require_known(inner, origin)
            if isinstance(value, dict) and value:
                yield from within(value, inner, at, names)
            else:
                yield _Assignment(inner, value, origin, typed=".".join(map(str, at[3:])))

    found, names = [], {"data": {"sources": dict.fromkeys(config.data.sources or ())}}
    for number, stage in enumerate(config.stages):
        found.append(list(within(stage.set, (), ("stages", number, "set"), names)))
        sources = (each.keys[2:3] for each in found[-1] if is_under(each.keys, SOURCES))
        names["data"]["sources"] |= {str(name): None for source in sources for name in source}
    return found


def _assigned(values: Any, origins: Origins, each: _Assignment) -> Any:
    if not parts_using(dotted(each.keys)):
        raise each.error(f"cannot change during a run. {_NEW_RUN}")
    return assign(values, origins, keys=each.keys, value=each.value, origin=each.origin)


def _as_set(config: TrainConfig, assignments: list[_Assignment]) -> dict[str, Any]:
    """A stage's `set` as it is stored: a dotted key for each value, as the config has read it."""
    names = {str(each.keys[0]) for each in assignments}
    values = {name: plain(getattr(config, name)) for name in names}
    stored = {}
    for each in assignments:
        for keys, value in flattened(value_at(values, each.keys), each.keys):
            is_item = isinstance(keys[-1], int) and split_key(each.typed) == keys
            stored[each.typed if is_item else dotted(keys)] = value  # `.0` and `[0]` both stay.
    return stored


def _is_of_a_null_source(config: TrainConfig, keys: Keys) -> bool:
    sources = config.data.sources or {}
    return is_under(keys, SOURCES) and len(keys) > 3 and not sources.get(str(keys[2]), True)


def _of_dropped_sources(
    first: TrainConfig, values: Any, own: list[_Assignment]
) -> list[_Assignment]:
    """A source that the config sets to null stays out, whatever weight a stage gives it."""
    given_files = {each.keys[:3] for each in own if each.keys[3:] == ("paths",)}
    return [
        each
        for each in own
        if _is_of_a_null_source(first, each.keys)
        and each.keys[:3] not in given_files
        and value_at(values, each.keys[:3]) is None
    ]


def _in_force(config: TrainConfig, values: Any, origins: Origins, later: list[Keys]) -> InForce:
    """Check the config, less any section that cannot stand without the keys that come `later`."""
    problem, kept = None, values
    for name, source in (config.data.sources or {}).items():
        if source and not source.paths and (*SOURCES, name, "paths") in later:
            advice = "has no paths until a later stage. Give it some, or set its keys there."
            problem = str(origins.error((*SOURCES, name), advice))
            others = {key: each for key, each in value_at(kept, SOURCES).items() if key != name}
            kept = with_value(kept, SOURCES, others or None)
    while True:
        in_force = with_changes(config, old=values, new=kept, origins=origins)
        if (conflict := next(conflicts(in_force), None)) is None:
            return InForce(in_force, problem)
        error = conflict_error(conflict, values, origins)
        sections = {optional_section(keys) for keys in later if not is_under(keys, SOURCES)}
        named = (path_of(key) for key in conflict[0])
        section = next((s for keys in named for s in sections if s and is_under(keys, s)), None)
        if section is None or value_at(kept, section) is None:
            raise error
        problem = problem or str(error)
        kept = with_value(kept, section, None)


def _point(at: int | str, keys: Keys, origins: Origins, earlier: list[Stage]) -> int | str:
    try:
        amount, unit = parse_duration(at)
    except ConfigError:
        unit = "epochs"
    if unit == "epochs":
        raise origins.error(keys, f"is {shown(at)}. Write a step (5000) or tokens (2e12T).")
    point = amount if unit == "steps" else f"{amount}T"
    last = next((each.at for each in reversed(earlier) if type(each.at) is type(point)), None)
    if last is not None and parse_duration(last).amount >= amount:
        problem = f"is {shown(at)}, which is not after an earlier stage's {quoted(last)}."
        raise origins.error(keys, f"{problem} List the stages in order, one for each point.")
    return point


def _check_settings(staged: TrainConfig, own: list[_Assignment], first: TrainConfig) -> None:
    model, length = staged.model, first.model.max_sequence_length
    is_auto = staged.device_train_microbatch_size == "auto"
    for each in own:
        if each.keys == ("model", "max_sequence_length") and model.max_sequence_length != length:
            if not (model.rope or model.alibi):
                raise each.error(f"is the size of the table of learned positions. {_NEW_RUN}")
            if parse_duration(staged.max_duration).unit == "epochs":
                raise each.error("would change an epoch. Give max_duration in steps or tokens.")
            if is_auto and model.max_sequence_length > length:
                problem = "needs more memory than `auto` measures at the first start."
                raise each.error(f"{problem} Set device_train_microbatch_size in the stage.")
        elif each.keys == ("device_train_microbatch_size",) and is_auto:
            raise each.error("must be a number: `auto` is measured only at the first start.")
        elif each.keys == ("precision",) and staged.precision is None:
            raise each.error("cannot be null. Name a precision, or leave it out.")
