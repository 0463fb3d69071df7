"""Settings that change at a step or a token count: which may, and the config of each stage."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from olmo_resume.config.dump import plain
from olmo_resume.config.duration import parse_duration
from olmo_resume.config.fields import child_type, section_of
from olmo_resume.config.reading.overrides import override
from olmo_resume.config.reading.tree import Node, quoted
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.sections import StageConfig
from olmo_resume.errors import ConfigError

# What a stage may set, by the part of the trainer that must then be made again. A name stands
# for all the keys under it too.
_SHAPES_THE_BATCH = ("model.max_sequence_length", "data.generate_doc_lengths")
STAGED = {
    "nothing": (
        *("global_train_batch_size", "device_train_microbatch_size", "max_duration"),
        *("scheduler", "max_grad_norm", "max_grad_norm_ratio"),
        *("eval_interval", "save_interval", "save_interval_ephemeral", "save_interval_unsharded"),
    ),
    "data": (
        *("data.sources", "data.paths", "data.label_mask_paths", "data.instance_filter"),
        *("data.generate_attention_mask", *_SHAPES_THE_BATCH),
    ),
    "optimizer": (
        *("optimizer.learning_rate", "optimizer.weight_decay", "optimizer.betas"),
        *("optimizer.eps", "optimizer.momentum"),
    ),
    "engine": (
        "model.rope_theta",
        *("model.rope_scaling", "model.sliding_rope_theta", "model.sliding_windows"),
        *("model.attention_dropout", "model.residual_dropout", "model.embedding_dropout"),
        *("softmax_auxiliary_loss", "auxiliary_loss_multiplier", "fused_loss", "precision"),
        *("float8", "activation_checkpointing", "context_parallel", *_SHAPES_THE_BATCH),
    ),
    "evaluators": ("model.max_sequence_length",),
}


def parts_using(key: str) -> set[str]:
    """The names in `STAGED` that list this key. None do if it cannot change."""
    return {
        part
        for part, names in STAGED.items()
        if any(f"{key}.".startswith(f"{name}.") for name in names)
    }


def value_at(settings: Any, key: str) -> Any:
    """What a dotted key leads to in plain settings, or None."""
    for name in re.findall(r"[^.\[\]]+", key):
        if isinstance(settings, list):
            settings = dict(zip(map(str, range(len(settings))), settings, strict=True))
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def read_stages(
    config: TrainConfig, tree: Node, build: Callable[[Node], TrainConfig]
) -> list[TrainConfig]:
    """Check each stage, put `config.stages` into one spelling, and return the stages' configs."""
    tree, configs = copy.deepcopy(tree), []
    stages: list[StageConfig] = []
    listed, tree.value["stages"] = tree.value["stages"], Node([], "")
    entries = listed.value if isinstance(listed.value, list) else [listed]
    for number, entry in enumerate(entries if config.stages else []):
        name, changes = f"stages[{number}]", dict(_flattened(entry.value["set"], TrainConfig))
        unused = {}
        for key, node in changes.items():
            node.origin = f"{node.origin}, in {name}"
            if _is_of_a_dropped_source(config, key, node):
                unused[key] = node.plain()
                continue
            override(tree, key, node)
            if not parts_using(key):
                raise node.error(key, f"cannot change during a run. {_NEW_RUN}")
        configs.append(staged := build(tree))
        _check_settings(staged, changes, config)
        settings, at = plain(staged), _point(entry.value["at"], f"{name}.at", stages)
        stages.append(StageConfig(at, {key: value_at(settings, key) for key in changes} | unused))
    for number, each in enumerate([config, *configs]):
        each.stages, each.from_environment = stages[number:], config.from_environment
    return configs


def _is_of_a_dropped_source(config: TrainConfig, key: str, node: Node) -> bool:
    """A source that the config sets to null stays out, whatever weight a stage gives it."""
    name, _, setting = key.removeprefix("data.sources.").rpartition(".")
    if not key.startswith("data.sources.") or (config.data.sources or {}).get(name, True):
        return False
    if setting not in ("weight", "max_passes"):
        raise node.error(
            key,
            f"is set, but data.sources.{name} is null. Remove that null. To drop the source from "
            f"some step on, add a stage there that sets data.sources.{name} to null.",
        )
    return True


_NEW_RUN = (
    "Remove it from the stage, or start another run from a checkpoint with it. "
    "docs/recipes.md lists what a stage can set."
)


def _flattened(node: Node, annotation: Any, prefix: str = "") -> Iterator[tuple[str, Node]]:
    """Nested keys as dotted ones. A name that has a dot, as a source's may, stays nested."""
    for name, child in node.children():
        inner = annotation
        for part in name.split("."):
            inner = child_type(inner, part)
        names = child.value if isinstance(child.value, dict) else {}
        if names and (section_of(inner) or not any("." in each for each in names)):
            yield from _flattened(child, inner, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _point(node: Node, key: str, earlier: list[StageConfig]) -> int | str:
    try:
        amount, unit = parse_duration(node.spelling or node.value)
    except ConfigError:
        unit = "epochs"
    if unit == "epochs":
        raise node.error(key, f"is {node.shown()}. Write a step (5000) or tokens (2e12T).")
    for stage in earlier:
        if (before := parse_duration(stage.at)).unit == unit and before.amount >= amount:
            problem = (
                f"is {node.shown()}, which is not after an earlier stage's {quoted(stage.at)}."
            )
            raise node.error(key, f"{problem} List the stages in order, one for each point.")
    return amount if unit == "steps" else f"{amount}T"


def _check_settings(staged: TrainConfig, changes: dict[str, Node], first: TrainConfig) -> None:
    model, length = staged.model, first.model.max_sequence_length
    for key, node in changes.items():
        if key == "model.max_sequence_length" and model.max_sequence_length != length:
            if not (model.rope or model.alibi):
                raise node.error(key, f"is the size of the table of learned positions. {_NEW_RUN}")
            if parse_duration(staged.max_duration).unit == "epochs":
                raise node.error(
                    key, "would change an epoch. Give max_duration in steps or tokens."
                )
            if staged.device_train_microbatch_size == "auto" and model.max_sequence_length > length:
                problem = "needs more memory than `auto` measures at the first start."
                raise node.error(key, f"{problem} Set device_train_microbatch_size in the stage.")
        elif key == "device_train_microbatch_size" and node.value == "auto":
            raise node.error(key, "must be a number: `auto` is measured only at the first start.")
        elif key == "precision" and node.value is None:
            raise node.error(key, "cannot be null. Name a precision, or leave it out.")
