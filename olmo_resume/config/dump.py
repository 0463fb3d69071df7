"""A config as plain values and as YAML, safe to store and to show."""

import re
from typing import Any

from olmo_resume.config.fields import section_of, settings_of
from olmo_resume.config.reading.yaml_reader import to_yaml
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.secrets import Secrets, with_leaves


def plain(value: Any) -> Any:
    """Sections become dicts and tuples lists, with the text left as it is."""
    if section := section_of(type(value)):
        settings = settings_of(section)
        return {key: plain(getattr(value, each.attribute)) for key, each in settings.items()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def escape(value: Any) -> Any:
    """Keep OmegaConf from reading `${` as an interpolation, anywhere in a plain value."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def unescape(value: Any) -> Any:
    """Undo `escape`. An interpolation stays as text."""

    def halve(match: re.Match[str]) -> str:
        return match[1][: len(match[1]) // 2] + "${"

    def undo(_: object, item: Any) -> Any:
        return re.sub(r"(?<!\\)(\\+)\$\{", halve, item) if isinstance(item, str) else item

    return with_leaves(value, undo)


def secrets_of(config: TrainConfig) -> Secrets:
    return Secrets(plain(config), config.from_environment)


def config_to_dict(config: TrainConfig) -> dict[str, Any]:
    """JSON values under the YAML names, with no secrets."""
    return secrets_of(config).hidden()


def config_to_yaml(config: TrainConfig) -> str:
    """YAML that loads back as the same config, but for typed secrets and credentials in URLs."""
    return to_yaml(secrets_of(config).hidden(escape))
