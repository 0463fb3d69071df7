"""Where each value of a config was written, so that an error can point there; and its size."""

import os
from collections.abc import Mapping
from typing import Any

from olmo_resume.config.keys import Keys, dotted, is_under
from olmo_resume.errors import ConfigError
from olmo_resume.storage.files import redact

# The largest published OLMo config is 165 KB, with 1,600 values and 6 levels.
MAX_BYTES = 16 * 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32

DEFAULT = "the default"


class Origins:
    """An origin is "run.yaml, line 7", "override --seed" or DEFAULT."""

    def __init__(self, source: str) -> None:
        self.by_keys: dict[Keys, str] = {(): source}

    def of(self, keys: Keys) -> str:
        """A value with no origin of its own has that of what holds it."""
        while keys not in self.by_keys:
            keys = keys[:-1]
        return self.by_keys[keys]

    def replace(self, keys: Keys, origin: str) -> None:
        """The value, with all that it holds, now comes from here."""
        kept = {each: old for each, old in self.by_keys.items() if not is_under(each, keys)}
        self.by_keys = kept | {keys: origin}

    def error(self, keys: Keys, problem: str) -> ConfigError:
        return ConfigError(f"{self.of(keys)}: {shown_key(keys) or 'the config'} {problem}")


def quoted(value: object) -> str:
    """A user's value as it may be shown: short, with no credentials or control characters."""
    text = redact(str(value)[:4096])
    return repr(text if len(text) <= 120 else text[:117] + "...")


def shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else f"a list of {len(value)}"
    return "null" if value is None else quoted(value)


def shown_key(keys: Keys) -> str:
    return dotted(
        tuple(k if str(k).isprintable() and len(str(k)) < 80 else quoted(k) for k in keys)
    )


class SizeLimit:
    """Counts a config's values as aliases and interpolations expand, and refuses too many."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def count(self, value: object, origin: str, depth: int, weight: int = 1) -> None:
        self._values += weight
        self._characters += len(value) if isinstance(value, str) else 0
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: the config is nested over {MAX_DEPTH} deep. {_ADVICE}")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise too_large(origin)

    def copy(self, value: Any, origin: str, *, depth: int = 0, weight: int = 1) -> Any:
        """Count the value and all that it holds, and return it as dicts, lists and scalars."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        self.count(value, origin, depth, weight)

        def inner(item: Any) -> Any:
            return self.copy(item, origin, depth=depth + 1, weight=weight)

        if isinstance(value, Mapping):
            return {str(key): inner(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [inner(item) for item in value]
        if not isinstance(value, str | int | float | None):
            raise ConfigError(f"{origin}: a config cannot hold a {type(value).__name__}.")
        return value


_ADVICE = "Look for aliases or interpolations that multiply."


def too_large(origin: str) -> ConfigError:
    size = f"{MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
    return ConfigError(f"{origin}: the config expands to over {size}. {_ADVICE}")
