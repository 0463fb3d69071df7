"""What stands in the way of training a config, and notes on settings that will do nothing."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from olmo_resume.config.conflicts import conflicts
from olmo_resume.config.dump import plain
from olmo_resume.config.fields import Setting, settings_of
from olmo_resume.config.meaning import meaningless
from olmo_resume.config.optimizers import optimizer_notices
from olmo_resume.config.reading.origins import quoted
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.secrets import missing_secrets
from olmo_resume.config.sections import PRECISIONS, DataConfig
from olmo_resume.config.stages import stage_configs
from olmo_resume.errors import ConfigError, require
from olmo_resume.storage.files import is_url


def check_trainable(config: TrainConfig) -> None:
    """Refuse a config that can be planned but not trained."""
    # It may have been built in Python. With stages, `obstacles` checks each as it makes it.
    for _, problem in () if config.stages else conflicts(config):
        raise ConfigError(problem)
    for problem in obstacles(config):
        raise ConfigError(problem)
    if config.wandb and os.environ.get("WANDB_MODE") != "disabled":
        require("Logging to W&B, which --wandb=null turns off,", "wandb", "wandb")


def obstacles(config: TrainConfig) -> Iterator[str]:
    """What must still be set before the config can be trained."""
    if not _has_source(config.data):
        yield (
            "data.paths names no token files. Pass --data.paths='[FILE,...]'; "
            "`olmo-resume prepare` makes them from text."
        )
    yield from meaningless(stage_configs(config))
    yield from missing_secrets(plain(config))
    if config.precision is None:
        yield f"precision is not set. Pass --precision with one of {', '.join(PRECISIONS)}."
    if config.determinism != "off" and config.compile and "autotune" in (config.compile.mode or ""):
        yield (
            f"compile.mode {config.compile.mode} picks kernels by timing them, so each job would "
            "have its own bits. Pass --compile.mode=default, or accept that with --determinism=off."
        )
    if is_url(config.save_folder):
        yield (
            f"save_folder is the URL {quoted(config.save_folder)}. Pass a local folder as "
            "--save_folder; a bucket goes in remote_save_folder."
        )
    for index, evaluator in enumerate(config.evaluators):
        if evaluator.type == "lm" and not _has_source(evaluator.data):
            yield (
                f"evaluators[{index}] ({quoted(evaluator.label)}) has no data.paths or "
                "data.datasets. Give it some, or `type: downstream` if the label is a task."
            )


def _has_source(data: DataConfig) -> bool:
    return bool(data.paths or data.datasets or data.listed_sources or data.custom_dataset)


def notices(config: TrainConfig) -> list[str]:
    """Lines to show at start, about settings that are given and change nothing."""
    lines = []
    obsolete = {
        key: setting.rules.obsolete
        for key, setting, value in _values(config, "")
        if setting.rules.obsolete and value != setting.default
    }
    if obsolete:
        listed = "; ".join(f"{key} ({reason})" for key, reason in obsolete.items())
        lines.append(f"Obsolete settings, with no effect here: {listed}.")
    scheduler = config.scheduler
    if (scheduler.grad_clip_warmup_steps is None) != (scheduler.grad_clip_warmup_factor is None):
        lines.append(
            "scheduler.grad_clip_warmup_steps and grad_clip_warmup_factor act only together, "
            "and one is not set."
        )
    has_decay = scheduler.t_decay is not None or scheduler.decay != "linear"
    names = {scheduler.name, *(stage.set.get("scheduler.name") for stage in config.stages)}
    if has_decay and "wsd" not in names:
        lines.append("scheduler.t_decay and scheduler.decay act only under scheduler.name: wsd.")
    lines += optimizer_notices(config.optimizer)
    if scheduler.olmo_core and "olmo_core" not in names:
        lines.append("scheduler.olmo_core acts only under scheduler.name: olmo_core.")
    if config.model.block_type == "llama" and config.model.norm_after:
        lines.append("model.norm_after has no effect on the llama block, as in OLMo.")
    return lines


def _values(section: Any, prefix: str) -> Iterator[tuple[str, Setting, Any]]:
    for name, setting in settings_of(section.__class__).items():
        value = getattr(section, setting.attribute)
        yield prefix + name, setting, value
        if dataclasses.is_dataclass(value):
            yield from _values(value, f"{prefix}{name}.")
        elif name == "evaluators":
            for evaluator in value:
                yield from _values(evaluator, "evaluators[].")
