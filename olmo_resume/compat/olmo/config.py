"""The `config.yaml` in a classic checkpoint, corrected where OLMo did not follow it."""

from typing import Any

from olmo_resume.compat.stored import Span, damaged, reading
from olmo_resume.config import TrainConfig, config_from_dict, config_to_dict
from olmo_resume.config.fields import element_of, section_of, settings_of
from olmo_resume.config.reading.yaml_reader import parse
from olmo_resume.errors import CheckpointError, ConfigError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

UPSTREAM_Z_MULTIPLIER = 1e-4


def read_config(folder: str, notes: list[str]) -> dict[str, Any]:
    location = remote.join(folder, "config.yaml")
    if not remote.exists(location):
        notes.append("It has no config.yaml, so changed settings cannot be detected.")
        return {}
    try:
        with reading(location):
            values = parse(Span.of_file(location).read().decode(), redact(location)).plain()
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


def correct_z_loss(config: dict[str, Any], notes: list[str]) -> None:
    """Put in the Z-loss that OLMo applied, so that ours differing from it shows as a change."""
    if config.get("fused_loss") and not config["softmax_auxiliary_loss"]:
        config["softmax_auxiliary_loss"] = True
        notes.append(
            "OLMo's fused_loss applied Z-loss although softmax_auxiliary_loss was false. "
            "Pass --softmax_auxiliary_loss=true to keep it."
        )
    stated = config.get("auxiliary_loss_multiplier")
    if config.get("softmax_auxiliary_loss") and stated != UPSTREAM_Z_MULTIPLIER:
        config["auxiliary_loss_multiplier"] = UPSTREAM_Z_MULTIPLIER
        notes.append(
            f"OLMo trained it with a Z-loss multiplier of 1e-4, although its config says {stated}. "
            "Pass --auxiliary_loss_multiplier=1e-4 to keep that."
        )
