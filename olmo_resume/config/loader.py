"""Defaults, then the files that a config extends, its own, and overrides; interpolations last."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from olmo_resume.config.dump import escape, plain
from olmo_resume.config.keys import Keys, first_null, flattened, value_at, with_value, without_files
from olmo_resume.config.reading.extends import ConfigFile, merge, read_files
from olmo_resume.config.reading.limits import check_limits
from olmo_resume.config.reading.origins import DEFAULT, Origins, SizeLimit
from olmo_resume.config.reading.overrides import apply_overrides
from olmo_resume.config.reading.typed import with_defaults
from olmo_resume.config.schema import TrainConfig, Written
from olmo_resume.config.stages import checked_config, keys_set_by, refuse_null_sources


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
    values, origins = merge([_without_stored_acceptance(file) for file in read_files(path)])
    config = _load(
        values,
        origins,
        overrides=overrides,
        unneeded=unneeded,
        unmatched_globs=unmatched_globs,
        is_stored=False,
    )
    refuse_null_sources(config, origins)
    return config


def config_from_dict(mapping: Mapping[str, Any], source: str = "config") -> TrainConfig:
    """Check values that are already resolved, such as a checkpoint's. Errors name `source`."""
    return checked_config(SizeLimit().copy(mapping, source), Origins(source))


def with_overrides(config: TrainConfig, overrides: Sequence[str]) -> TrainConfig:
    """A checked copy of the config, with these overrides from the command line."""
    values = SizeLimit().copy(escape(plain(config)), "config")
    new = _load(values, Origins("config"), overrides=overrides, is_stored=True)
    return replace(new, from_environment=config.from_environment | new.from_environment)


def _load(
    values: Any,
    origins: Origins,
    *,
    overrides: Sequence[str],
    is_stored: bool,
    unneeded: Collection[str] = (),
    unmatched_globs: list[str] | None = None,
) -> TrainConfig:
    # OmegaConf takes a tenth of a second to import, which most commands need not pay.
    from olmo_resume.config.reading.interpolation import resolve

    in_file = with_defaults(values, TrainConfig, (), origins)
    given = apply_overrides(in_file, origins, overrides)
    given = with_defaults(given, TrainConfig, (), origins)  # For the sections that overrides made.
    resolved, variables = resolve(given, origins, unneeded, unmatched_globs)
    if not is_stored:
        check_limits(resolved, origins)
    config = checked_config(resolved, origins)

    def written(keys: Keys) -> Written:
        inner = flattened(value_at(given, keys), keys) if first_null(given, keys) == keys else ()
        return Written(
            in_file=json.dumps(without_files(value_at(in_file, keys), keys), sort_keys=True),
            with_overrides=json.dumps(without_files(value_at(given, keys), keys), sort_keys=True),
            defaults=frozenset(each for each, _ in inner if origins.of(each) == DEFAULT),
        )

    staged = {keys: written(keys) for keys in keys_set_by(config.stages)}
    return replace(config, from_environment=variables, written=staged)


def _without_stored_acceptance(file: ConfigFile) -> ConfigFile:
    """A run's own config.yaml states every default, and `on_mismatch: warn` there is no choice."""
    keys = ("checkpoint", "on_mismatch")
    is_stored = file.values.keys() >= {"device_train_grad_accum", "reduce_group_size"}
    if is_stored and value_at(file.values, keys) == "warn":
        default = TrainConfig().checkpoint.on_mismatch
        return replace(file, values=with_value(file.values, keys, default))
    return file
