"""Values that remember where they were written, so that an error can point there."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from olmo_resume.errors import ConfigError
from olmo_resume.storage.files import redact

# The largest published OLMo config is 165 KB, with 1,600 values and 6 levels.
MAX_BYTES = 16 * 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32

DEFAULT = "the default"


@dataclass
class Node:
    value: Any  # A scalar, a list of nodes, or a dict of them.
    origin: str  # "run.yaml, line 7", "override --seed" or DEFAULT.
    spelling: str | None = None  # As typed, if unquoted: YAML reads `off` as false, `10:12` as 612.

    def children(self) -> Iterator[tuple[Any, "Node"]]:
        if isinstance(self.value, dict):
            yield from self.value.items()
        elif isinstance(self.value, list):
            yield from enumerate(self.value)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def shown(self) -> str:
        if isinstance(self.value, dict | list):
            return "a mapping" if isinstance(self.value, dict) else f"a list of {len(self.value)}"
        return "null" if self.value is None else quoted(self.spelling or self.value)

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {key or 'the config'} {problem}")


def quoted(value: object) -> str:
    """A user's value as it may be shown: short, with no credentials or control characters."""
    text = redact(str(value)[:4096])
    return repr(text if len(text) <= 120 else text[:117] + "...")


def join(key: str, child: object) -> str:
    if isinstance(child, int):
        return f"{key}[{child}]"
    name = str(child) if str(child).isprintable() and len(str(child)) < 80 else quoted(child)
    return f"{key}.{name}" if key else name


class SizeLimit:
    """Counts a config's values as aliases and interpolations expand, and refuses too many."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def count(self, value: object, origin: str, depth: int, weight: int = 1) -> None:
        self._values += weight
        self._characters += len(value) if isinstance(value, str) else 0
        advice = "Look for aliases or interpolations that multiply."
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: the config is nested over {MAX_DEPTH} deep. {advice}")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            size = f"{MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
            raise ConfigError(f"{origin}: the config expands to over {size}. {advice}")


def from_plain(value: Any, origin: str, limit: SizeLimit, depth: int = 0, weight: int = 1) -> Node:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    limit.count(value, origin, depth, weight)
    inside = (origin, limit, depth + 1, weight)
    if isinstance(value, Mapping):
        value = {str(key): from_plain(item, *inside) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = [from_plain(item, *inside) for item in value]
    elif not isinstance(value, str | int | float | None):
        raise ConfigError(f"{origin}: a config cannot hold a {type(value).__name__}.")
    return Node(value, origin)
