"""Which stage a checkpoint is in, and whether the config keeps the stages that are past. Pure."""

import json
from collections.abc import Collection
from typing import Any

from olmo_resume.config import config_to_dict
from olmo_resume.config.duration import has_reached
from olmo_resume.config.in_force import AsTrained, StageConfig
from olmo_resume.config.keys import dotted, is_under, names_files, value_at, without_files
from olmo_resume.config.passed import Passed
from olmo_resume.config.stages import SOURCES, path_of
from olmo_resume.errors import ConfigError
from olmo_resume.progress import Progress
from olmo_resume.resume.saved import SavedRun, StoredStage

_MAY_BE_AS_TRAINED = (
    "softmax_auxiliary_loss",
    "auxiliary_loss_multiplier",
    "optimizer.betas",
    "optimizer.eps",
    "optimizer.weight_decay",
)


def stage_of(saved: SavedRun, first: StageConfig, *, own: bool) -> tuple[StageConfig, str | None]:
    """The settings in force at the checkpoint's last step.

    If the config rewrites the past, they are those before any stage, and come with a refusal.
    """
    stored = config_to_dict(first.declared)
    declared, past = stored["stages"], saved.past_stages
    as_trained = _as_trained(saved, stored, own=own)
    if not own and not any(_is_past(stage, saved) for stage in declared):
        past = []  # A new run, which takes none of the old one's stages along.
    sources = {name for each in first.folded for name in each.config.data.sources or ()}
    sources &= set(value_at(saved.config, "data.sources") or ())
    if problem := _rewritten(past, declared, saved, sources):
        return first.after(Passed(), as_trained), (
            f"Cannot go on from {saved.location}: {problem}. Put the stages back as they were. To "
            "change a setting from here on, override it, or add a stage at this step or later."
        )
    passed = saved.passed.resumed_with(first.declared) if past else Passed()
    return first.after(passed, as_trained), None


def refuse_overruled_files(saved: SavedRun, stage: StageConfig) -> None:
    """New files under a key that a past stage has replaced would be accepted, and never read."""
    stored = config_to_dict(stage.declared) if stage.number else {}
    for keys, then in stage.passed.replaced.items():
        if not names_files(keys):
            continue
        known = _names(then.value) | _names(value_at(saved.config, keys))
        if _names(value_at(stored, keys)) - known:
            key = dotted(keys)
            raise ConfigError(
                f"{key} names new files, but a stage that is past has replaced it, so they would "
                f"never be read. Put it back. To train on them now, add a stage that sets {key}."
            )


def _as_trained(saved: SavedRun, stored: dict[str, Any], *, own: bool) -> dict[str, AsTrained]:
    """The values that OLMo really used, where the user has not chosen others."""
    if stored["reset_trainer_state"] and not own and not saved.config.get("reset_trainer_state"):
        return {}  # A new run.
    return {
        key: values
        for key, values in saved.as_trained.items()
        if key in _MAY_BE_AS_TRAINED and value_at(stored, key) in values.values()
    }


def _names(paths: list[str] | str | None) -> set[str]:
    return {
        path.rpartition("/")[2] for path in ([paths] if isinstance(paths, str) else paths or ())
    }


def _steering(stage: StoredStage, sources: Collection[str] = ()) -> Any:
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


def _is_past(stage: StoredStage, saved: SavedRun) -> bool:
    """Whether the stage would have applied to the checkpoint's last step."""
    if not (now := saved.progress) or stage in saved.config.get("stages", []):
        return False
    if _steering(stage) in map(_steering, saved.past_stages):
        return True
    size = saved.config.get("global_train_batch_size", 0)
    tokens = size * saved.config.get("model", {}).get("max_sequence_length", 0)
    return has_reached(Progress(now.step - 1, tokens=now.tokens - max(tokens, 1)), stage["at"])


def _rewritten(
    past: list[StoredStage], declared: list[StoredStage], saved: SavedRun, sources: set[str]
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
