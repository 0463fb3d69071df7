"""Command-line overrides: `--a.b=c`, `--a.b c`, `a.b=c` and `--flag`."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from olmo_resume.config.fields import alternatives, section_of, settings_of, takes_text
from olmo_resume.config.keys import (
    Keys,
    first_null,
    flattened,
    split_key,
    type_at,
    value_at,
    with_value,
)
from olmo_resume.config.reading.origins import MAX_DEPTH, Origins, quoted, shown, shown_key
from olmo_resume.config.reading.suggest import unknown_key
from olmo_resume.config.reading.typed import BOOLEANS
from olmo_resume.config.reading.yaml_reader import parse
from olmo_resume.config.schema import TrainConfig
from olmo_resume.errors import ConfigError

_KEY = re.compile(r"\w[\w-]*(\.[\w+-]+|\[[\w.+-]+\])*")
_NULLS = ("", "~", "null", "Null", "NULL")


def apply_overrides(values: Any, origins: Origins, arguments: Sequence[str]) -> Any:
    """The values with these overrides, of which later ones win. `origins` is brought up to date."""
    waiting = deque(argument for argument in arguments if argument != "--")
    while waiting:
        argument = waiting.popleft()
        name, equals, text = argument.lstrip("-").partition("=")
        if not _KEY.fullmatch(name) or name.count(".") + name.count("[") > MAX_DEPTH:
            raise ConfigError(f"{quoted(argument)} is not an override. Write --key.sub=value.")
        origin, keys = f"override --{name}", split_key(name, values)
        require_known(keys, origin)
        if not equals:
            text = _value_after(name, type_at(keys), waiting)
        for inner, value in flattened(_read(text, keys, origin), keys):
            values = assign(values, origins, keys=inner, value=value, origin=origin)
    return values


def require_known(keys: Keys, origin: str) -> None:
    for end, key in enumerate(keys):
        if (section := section_of(type_at(keys[:end]))) and key not in settings_of(section):
            raise unknown_key(origin, keys[:end], ".".join(map(str, keys[end:])), section)


def assign(values: Any, origins: Origins, *, keys: Keys, value: Any, origin: str) -> Any:
    """The values with one replaced. An empty mapping makes a section, or leaves it as it is."""
    for end, key in enumerate(keys):
        holder = value_at(values, keys[:end])
        if isinstance(holder, list) and not (isinstance(key, int) and key < len(holder)):
            problem = f"is {shown(holder)}, counted from 0, with no item {quoted(key)}."
        elif not isinstance(holder, dict | list | None):
            problem = f"is {shown(holder)}, which has no parts. Override the whole of it."
        else:
            continue
        raise ConfigError(f"{origin}: {shown_key(keys[:end])} {problem}")
    if value == {} and isinstance(value_at(values, keys), dict):
        return values
    origins.replace(first_null(values, keys), origin)
    return with_value(values, keys, value)


def names_a_setting(word: str) -> bool:
    """Whether it is an override of the form `a.b=c`."""
    first_name = re.match(r"(\w+)[\w.+\[\]-]*=", word)
    return first_name is not None and first_name[1] in settings_of(TrainConfig)


def _value_after(name: str, annotation: Any, waiting: deque[str]) -> str:
    following = waiting[0] if waiting else "--"
    if bool in alternatives(annotation):
        return waiting.popleft() if following.lower() in (*BOOLEANS, "null") else "true"
    if following.startswith("--") or names_a_setting(following):
        if annotation is Any:
            return "true"
        raise ConfigError(f"The override --{name} has no value. Write --{name}=VALUE.")
    return waiting.popleft()


def _read(text: str, keys: Keys, origin: str) -> Any:
    if text.strip() in _NULLS:
        return None
    # A path or a name may hold `#`, `[` or `: `, all of which mean something to YAML.
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if (takes_text(type_at(keys)) and not is_quoted) or text.startswith("${"):
        return text
    return parse(text.encode(errors="surrogatepass"), origin, at=keys)[0]
