"""The short config that continues an OLMo-core checkpoint, or the reasons why there is none."""

import copy
import shlex
from collections.abc import Collection
from typing import Any

from olmo_resume.compat.olmo_core.configs import Json, Obstacle
from olmo_resume.compat.olmo_core.data import found_from
from olmo_resume.compat.olmo_core.reader import CoreSource
from olmo_resume.config import TrainConfig
from olmo_resume.config.dump import plain
from olmo_resume.errors import CheckpointError, UserError
from olmo_resume.runs.text import printable

_ALWAYS_SHOWN = (
    *("name", "learning_rate", "weight_decay", "betas", "eps", "t_warmup", "alpha_f", "paths"),
    *("global_train_batch_size", "device_train_microbatch_size", "max_duration", "memmap_dtype"),
)


def starting_config(
    source: CoreSource, weights_only: bool, ignored: Collection[str]
) -> tuple[Json, list[str]]:
    """`ignored` has the keys of the obstacles that the user accepts."""
    obstacles, progress = source.findings.obstacles, source.description.progress
    optional = [each.key for each in obstacles if each.instead]
    if unknown := [key for key in ignored if key not in optional]:
        raise UserError(
            f"--ignore {unknown[0]} names no setting that can be ignored. "
            f"In {source.location}, those are: {printable(', '.join(optional)) or 'none'}."
        )
    values = copy.deepcopy(source.values)
    if weights_only or source.is_converted:
        values |= {"reset_trainer_state": True, "reset_optimizer_state": True}
        values |= {"stop_at": None, "loss_groups": 1}
        values["optimizer"].pop("step_increment_bugfix", None)
        notes = [
            "This starts a new run from the weights alone. The model's settings are its own. The "
            "rest are only a place to start: check the data, the rate, the batch and the length."
        ]
    elif left := [each for each in obstacles if each.key not in ignored]:
        raise CheckpointError(_refusal(source.location, left))
    else:
        assert progress is not None
        notes = [
            f"This continues OLMo-core's run after step {progress.step:,}, in its epoch "
            f"{progress.epoch + 1}. Epochs count from 0 here, so data.seed is its seed plus 1.",
            *source.notes,
        ]
        if "optimizer" not in source.description.parts:
            values["reset_optimizer_state"] = True
    for key in ("paths", "label_mask_paths"):
        if paths := values["data"].get(key):
            values["data"][key] = (found := found_from(paths, source.location)) or paths
            if found is None:
                notes.append(f"Its data.{key} are relative, and lead nowhere from here.")
    model = source.description.config["model"] | values.pop("model")
    short = _without_defaults(plain(values), plain(TrainConfig()))
    return {"load_path": source.location, "model": model} | short, notes


def _refusal(location: str, obstacles: list[Obstacle]) -> str:
    lines = [f"Cannot continue {location} as OLMo-core would:"]
    for each in obstacles:
        flag = f"--ignore {shlex.quote(each.key)}"
        way_out = f" Pass {flag} to {each.instead}." if each.instead else ""
        lines.append(f"  {each}.{way_out}")
    lines.append("To start a new run from its weights alone, pass --weights-only.")
    return "\n".join(map(printable, lines))


def _without_defaults(values: Json, defaults: Json) -> Json:
    kept: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults[key], dict):
            kept[key] = _without_defaults(value, defaults[key])
        elif key in _ALWAYS_SHOWN or value != defaults[key]:
            kept[key] = value
    return kept
