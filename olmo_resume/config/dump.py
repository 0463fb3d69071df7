"""A config as plain values and as YAML, safe to store and to show."""

import re
from collections.abc import Callable
from typing import Any

from olmo_resume.config.fields import section_of, settings_of
from olmo_resume.config.reading.yaml_reader import to_yaml
from olmo_resume.config.schema import TrainConfig
from olmo_resume.storage.files import environment_secrets, redact

# Outside a user's own `args`, only what no word, choice or path looks like counts as a secret.
_KEY_LIKE = re.compile(r"(?![/.~])(?=.*\d)(?=.*[A-Za-z])\S{20,}")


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


def _stored(config: TrainConfig, quote: Callable[[str], str]) -> dict[str, Any]:
    """A secret from the environment becomes a reference to its variable, so it loads back."""
    names = {s: n for s, n in environment_secrets().items() if re.fullmatch(r"\w+", n, re.ASCII)}

    def hide(text: str, secrets: list[str]) -> str:
        for secret in secrets:
            before, found, after = text.partition(secret)
            if found:
                lead = hide(before, secrets)
                if quote is escape:  # Backslashes just before an interpolation are doubled.
                    lead += "\\" * (len(lead) - len(lead.rstrip("\\")))
                return f"{lead}${{oc.env:{names[secret]},hidden}}{hide(after, secrets)}"
        return quote(text)

    def walk(value: Any, secrets: list[str]) -> Any:
        if isinstance(value, dict):
            return {k: walk(v, list(names) if k == "args" else secrets) for k, v in value.items()}
        if isinstance(value, list):
            return [walk(item, secrets) for item in value]
        return hide(redact(value), secrets) if isinstance(value, str) else value

    return walk(plain(config), list(filter(_KEY_LIKE.fullmatch, names)))


def config_to_dict(config: TrainConfig) -> dict[str, Any]:
    """JSON values under the YAML names, with no credentials from URLs or the environment."""
    return _stored(config, str)


def config_to_yaml(config: TrainConfig) -> str:
    """YAML that loads back as the same config, but for credentials in URLs."""
    return to_yaml(_stored(config, escape))
