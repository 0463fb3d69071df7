"""The `config.yaml` in a classic checkpoint, corrected where OLMo did not follow it."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from olmo_resume.compat.stored import Span, damaged, reading
from olmo_resume.config import TrainConfig, config_from_dict, config_to_dict
from olmo_resume.config.fields import element_of, section_of, settings_of
from olmo_resume.config.reading.yaml_reader import parse
from olmo_resume.errors import CheckpointError, ConfigError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

UPSTREAM_Z_MULTIPLIER = 1e-4
GROUP_SETTINGS = ("betas", "eps", "weight_decay")  # Those that `correct` reads.


def read_config(folder: str, notes: list[str]) -> dict[str, Any]:
    location = remote.join(folder, "config.yaml")
    if not remote.exists(location):
        notes.append("It has no config.yaml, so changed settings cannot be detected.")
        return {}
    try:
        with reading(location):
            values = parse(Span.of_file(location).read(), redact(location))[0]
        if not isinstance(values, dict) or "model" not in values:
            raise damaged(location, "it is not an OLMo config")
        if unknown := _drop_unknown(values, TrainConfig):
            listed = ", ".join(ascii(key) for key in unknown)
            notes.append(f"Its config.yaml has settings that are not known here: {listed}.")
        return config_to_dict(config_from_dict(values, redact(location)))
    except ConfigError as error:
        raise CheckpointError(f"Cannot use the checkpoint's own config. {error}") from None


def _drop_unknown(values: dict[str, Any], section: type, prefix: str = "") -> list[str]:
    """Older releases and forks of OLMo have further settings, and their weights still load."""
    settings, dropped = settings_of(section), []
    for key, value in list(values.items()):
        if key not in settings:
            del values[key]
            dropped.append(f"{prefix}{key}")
        elif isinstance(value, dict) and (inner := section_of(settings[key].type)):
            dropped += _drop_unknown(value, inner, f"{prefix}{key}.")
        elif isinstance(value, list) and (inner := section_of(element_of(settings[key].type))):
            for item in (item for item in value if isinstance(item, dict)):
                dropped += _drop_unknown(item, inner, f"{prefix}{key}[].")
    return dropped


def correct(config: dict[str, Any], groups: Iterator[Mapping[str, Any]]) -> dict[str, Any]:
    """Put in the values that OLMo trained with, and return both values of each that differs.

    `groups` are the optimizer's. Each time that OLMo loads them, they outrank its config.
    """
    if not config:
        return {}
    trained: dict[str, Any] = {}
    if config["fused_loss"] or config["softmax_auxiliary_loss"]:
        trained["softmax_auxiliary_loss"] = True
        trained["auxiliary_loss_multiplier"] = UPSTREAM_Z_MULTIPLIER
    if first := next(groups, None):
        if "betas" in first:
            trained["optimizer.betas"] = [float(beta) for beta in first["betas"]]
        if "eps" in first:
            trained["optimizer.eps"] = float(first["eps"])
        if all(group.get("weight_decay") == 0 for group in chain([first], groups)):
            trained["optimizer.weight_decay"] = 0.0  # A load replaces only decays above 0.
    differing = {}
    for key, value in trained.items():
        section, _, name = key.rpartition(".")
        if (holder := config[section] if section else config)[name] != value:
            differing[key], holder[name] = {"stated": holder[name], "trained": value}, value
    return differing
