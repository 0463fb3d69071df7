"""Defaults, then the file, then overrides; interpolations last."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from olmo_resume.config.dump import escape, plain
from olmo_resume.config.duration import parse_duration, parse_seconds
from olmo_resume.config.fields import Rules
from olmo_resume.config.ranges import parse_range
from olmo_resume.config.reading.overrides import apply_overrides
from olmo_resume.config.reading.tree import DEFAULT, Node, SizeLimit, from_plain
from olmo_resume.config.reading.typed import BOOLEANS, add_defaults, convert
from olmo_resume.config.reading.yaml_reader import read_tree
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.stages import read_stages
from olmo_resume.config.validate import conflicts
from olmo_resume.errors import ConfigError


def load_config(
    path: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    unneeded: Collection[str] = (),
    unmatched_globs: list[str] | None = None,
) -> TrainConfig:
    """Read and check a config, or raise `ConfigError`.

    Interpolations under the top-level keys in `unneeded` stay as text. Given the list
    `unmatched_globs`, a pattern that matches no file adds a message to it, and is no error.
    """
    # OmegaConf takes a tenth of a second to import, which commands that read a run need not pay.
    from olmo_resume.config.reading.interpolation import resolve

    _drop_stored_acceptance(tree := read_tree(path))
    add_defaults(tree, TrainConfig)
    apply_overrides(tree, overrides)
    add_defaults(tree, TrainConfig)  # For the sections that overrides made.
    read = resolve(tree, unneeded, unmatched_globs)
    return replace(_build(tree), from_environment=read)


def config_from_dict(mapping: Mapping[str, Any], source: str = "config") -> TrainConfig:
    """Check values that are already resolved, such as a checkpoint's. Errors name `source`."""
    return _build(from_plain(mapping, source, SizeLimit()))


def with_overrides(config: TrainConfig, overrides: Sequence[str]) -> TrainConfig:
    """A checked copy of the config, with these overrides from the command line."""
    from olmo_resume.config.reading.interpolation import resolve

    tree = from_plain(escape(plain(config)), "config", SizeLimit())
    apply_overrides(tree, overrides)
    add_defaults(tree, TrainConfig)
    read = resolve(tree, (), None)
    return replace(_build(tree), from_environment=config.from_environment | read)


def stage_configs(config: TrainConfig) -> list[TrainConfig]:
    """The settings before the first stage, and then in each. Their `stages` are those to come."""
    if not config.stages:
        return [config]
    tree = from_plain(plain(config), "config", SizeLimit())
    return [config, *read_stages(config, tree, _settings)]


def _build(tree: Node) -> TrainConfig:
    config = _settings(tree)
    if config.stages:
        read_stages(config, tree, _settings)
    return config


def _settings(tree: Node) -> TrainConfig:
    """Check and convert all but what the stages set."""
    add_defaults(tree, TrainConfig)
    _update_old_spellings(tree)
    config: TrainConfig = convert(tree, TrainConfig, Rules("training"))

    optimizer = config.optimizer
    if optimizer.no_decay_norm_and_bias is not None:
        decay = not optimizer.no_decay_norm_and_bias
        optimizer.decay_norm_and_bias = optimizer.decay_embeddings = decay
        optimizer.no_decay_norm_and_bias = None
    if config.auxiliary_loss_multiplier is None:
        config.auxiliary_loss_multiplier = TrainConfig.auxiliary_loss_multiplier
    config.data.skip = _skip_ranges(_find(tree, "data.skip"))
    for key, parse in (("max_duration", parse_duration), ("save_every", parse_seconds)):
        try:
            if (value := getattr(config, key)) is not None:
                parse(value)
        except ConfigError as error:
            raise _find(tree, key).error(f"{key}:", str(error)) from None

    for keys, problem in conflicts(config):
        origins = dict.fromkeys(_find(tree, key).origin for key in keys)
        raise ConfigError(f"{' and '.join(x for x in origins if x != DEFAULT)}: {problem}")
    return config


def _find(tree: Node, key: str) -> Node:
    for name in key.split("."):
        tree = tree.value[int(name) if isinstance(tree.value, list) else name]
    return tree


def _drop_stored_acceptance(tree: Node) -> None:
    """A run's own config.yaml states every default, and `on_mismatch: warn` there is no choice."""
    is_stored = tree.value.keys() >= {"device_train_grad_accum", "reduce_group_size", "checkpoint"}
    section = tree.value["checkpoint"].value if is_stored else None
    given = section.get("on_mismatch") if isinstance(section, dict) else None
    if section and given is not None and given.value == "warn":
        del section["on_mismatch"]


def _update_old_spellings(tree: Node) -> None:
    if not isinstance(tree.value, dict):
        return
    node = tree.value["activation_checkpointing"]
    if (enabled := BOOLEANS.get(str(node.value).lower())) is not None:
        node.value = "whole_layer" if enabled else None
    optimizer = tree.value["optimizer"].value
    if isinstance(optimizer, dict) and optimizer["name"].value == "decoupled_lionw":
        optimizer["name"].value = "lionw"
        optimizer["eps"] = Node(TrainConfig().optimizer.eps, DEFAULT)


def _skip_ranges(node: Node) -> list[list[int]]:
    if node.value is None:
        return []
    items = node.value if isinstance(node.value, list) else [node]
    ranges = []
    for item in items:
        try:
            ranges.append(list(parse_range(_as_typed(item))))
        except ConfigError as error:
            raise item.error("data.skip:", str(error)) from None
    if len(items) == 2 and all(str(_as_typed(item)).isdigit() for item in items):
        first, last = ranges[0][0], ranges[1][0]
        if last > first + 1:
            raise node.error(
                "data.skip",
                f"is [{first}, {last}], which could be one range or two batches. "
                f"Write [[{first}, {last}]] for the range, or [[{first}], [{last}]] for the two.",
            )
    return ranges


def _as_typed(node: Node) -> Any:
    if isinstance(node.value, list):
        return [_as_typed(item) for item in node.value]
    return node.spelling or node.plain()
