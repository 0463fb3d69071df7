"""Makes a `TrainConfig` of resolved values, with OLMo's older spellings brought up to date."""

from dataclasses import replace
from typing import Any

from olmo_resume.config.duration import parse_duration, parse_seconds
from olmo_resume.config.fields import Conflict, settings_of
from olmo_resume.config.keys import split_key
from olmo_resume.config.ranges import parse_range
from olmo_resume.config.reading.origins import DEFAULT, Origins
from olmo_resume.config.reading.typed import BOOLEANS, convert, with_defaults
from olmo_resume.config.schema import TrainConfig
from olmo_resume.errors import ConfigError

_DURATIONS = {"max_duration": parse_duration, "save_every": parse_seconds}


def to_config(values: dict[str, Any], origins: Origins) -> TrainConfig:
    """Check each value. Checks that span settings are left to `validate.conflicts`."""
    return TrainConfig(**{name: _top_level(name, values[name], origins) for name in values})


def with_changes(
    config: TrainConfig, *, old: dict[str, Any], new: dict[str, Any], origins: Origins
) -> TrainConfig:
    """The config of the values `new`, given that of `old`. Sections that both have are shared."""
    changed = [name for name in new if new[name] is not old[name]]
    return replace(config, **{name: _top_level(name, new[name], origins) for name in changed})


def conflict_error(conflict: Conflict, values: dict[str, Any], origins: Origins) -> ConfigError:
    keys, problem = conflict
    places = dict.fromkeys(origins.of(split_key(key, values)) for key in keys)
    stated = " and ".join(place for place in places if place != DEFAULT)
    return ConfigError(f"{stated or origins.of(())}: {problem}")


def _top_level(name: str, given: Any, origins: Origins) -> Any:
    setting = settings_of(TrainConfig)[name]
    given = _in_todays_spelling(name, with_defaults(given, setting.type, (name,), origins))
    value = convert(given, setting.type, setting.rules, (name,), origins)
    if name == "optimizer" and value.no_decay_norm_and_bias is not None:
        decay = not value.no_decay_norm_and_bias
        return replace(
            value, decay_norm_and_bias=decay, decay_embeddings=decay, no_decay_norm_and_bias=None
        )
    if name == "data":
        return replace(value, skip=_skip_ranges(given["skip"], origins))
    if name in _DURATIONS and value is not None:
        try:
            _DURATIONS[name](value)
        except ConfigError as error:
            raise ConfigError(f"{origins.of((name,))}: {name}: {error}") from None
    return value


def _in_todays_spelling(name: str, given: Any) -> Any:
    if name == "activation_checkpointing" and str(given).lower() in BOOLEANS:
        return "whole_layer" if BOOLEANS[str(given).lower()] else None
    if name == "optimizer" and isinstance(given, dict) and given["name"] == "decoupled_lionw":
        return given | {"name": "lionw", "eps": TrainConfig().optimizer.eps}
    if name == "auxiliary_loss_multiplier" and given is None:
        return TrainConfig.auxiliary_loss_multiplier
    return given


def _skip_ranges(given: Any, origins: Origins) -> list[list[int]]:
    if given is None:
        return []
    items, ranges = given if isinstance(given, list) else [given], []
    for index, item in enumerate(items):
        try:
            ranges.append(list(parse_range(item)))
        except ConfigError as error:
            origin = origins.of(("data", "skip", index))
            raise ConfigError(f"{origin}: data.skip: {error}") from None
    if len(items) == 2 and all(str(item).isdigit() for item in items):
        first, last = ranges[0][0], ranges[1][0]
        if last > first + 1:
            raise origins.error(
                ("data", "skip"),
                f"is [{first}, {last}], which could be one range or two batches. "
                f"Write [[{first}, {last}]] for the range, or [[{first}], [{last}]] for the two.",
            )
    return ranges
