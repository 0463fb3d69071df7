"""Paths of keys into a config's plain values, and their spelling as dotted text.

A source may be named `cc-2024.10`, so text is split once, by the schema, and all else takes paths.
"""

import difflib
import re
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from olmo_resume.config.fields import alternatives, child_type, element_of, section_of, settings_of
from olmo_resume.config.schema import TrainConfig

Keys = tuple[str | int, ...]

_PART = re.compile(r"\[[^\[\]]+\]|[^.\[\]]+")
_INDEX = re.compile(r"[0-9]{1,9}")


def type_at(keys: Keys) -> Any:
    """The declared type of the setting; Any where the schema does not say."""
    annotation: Any = TrainConfig
    for key in keys:
        annotation = child_type(annotation, key)
    return annotation


def container_of(annotation: Any) -> Any:
    """`list`, `tuple` or `dict`, if the type is one of them."""
    return typing.get_origin(alternatives(annotation)[0])


def split_key(text: str, values: Any = None, *, under: Keys = ()) -> Keys:
    """The path that `a.b[0].c` names. What stands in brackets is always one key.

    Where a name with dots could be read in two ways, one that `values` has is preferred.
    """
    keys, parts = under, _PART.findall(text)
    while parts:
        annotation = type_at(keys)
        found = value_at(values, keys)
        container, length = container_of(annotation), 1
        if container is dict and element_of(annotation) is not Any:
            length = _length_of_name(parts, element_of(annotation), known=found)
        name = ".".join(parts[:length]).strip("[]")
        is_list = container in (list, tuple) or isinstance(found, list)
        if section_of(annotation):
            name = name.replace("-", "_")
        keys += (int(name) if is_list and _INDEX.fullmatch(name) else name,)
        parts = parts[length:]
    return keys


def _length_of_name(parts: Sequence[str], element: Any, known: Any) -> int:
    """How many of the parts are the name of a source or of a dataset."""
    longest = next((at for at, part in enumerate(parts) if part.startswith("[")), len(parts))
    section = section_of(element)

    def is_setting(part: str) -> bool:
        # A near miss counts, so that it is refused as a misspelt setting.
        names = settings_of(section) if section else ()
        return bool(difflib.get_close_matches(part[:100].replace("-", "_"), names, cutoff=0.8))

    for length in range(longest, 0, -1):
        if isinstance(known, dict) and ".".join(parts[:length]) in known:
            rest = parts[length:longest]
            if not rest or (is_setting(rest[0]) if section else _INDEX.fullmatch(rest[0])):
                return length
    for length in range(longest - 1, 0, -1):
        if is_setting(parts[length]) and all(map(_INDEX.fullmatch, parts[length + 1 : longest])):
            return length
    return max(longest, 1)


def setting_at(keys: Keys) -> Keys:
    """A key in a stage's `set` stands for the setting that it names."""
    if keys[:1] != ("stages",) or keys[2:3] != ("set",) or not keys[3:]:
        return keys
    setting: Keys = ()
    for key in keys[3:]:
        is_dotted = isinstance(key, str) and section_of(type_at(setting))
        setting = split_key(str(key), under=setting) if is_dotted else (*setting, key)
    return setting


def dotted(keys: Keys) -> str:
    """Text that `split_key` reads back as this path."""

    def spelt(*, brackets: bool) -> str:
        parts = (
            f"[{key}]" if isinstance(key, int) or (brackets and "." in key) else f".{key}"
            for key in keys
        )
        return "".join(parts).removeprefix(".")

    text = spelt(brackets=False)
    has_dots = any("." in str(key) for key in keys)
    return spelt(brackets=True) if has_dots and split_key(text) != keys else text


def is_under(keys: Keys, parent: Keys) -> bool:
    """A path counts as under itself."""
    return keys[: len(parent)] == parent


def value_at(values: Any, keys: Keys | str) -> Any:
    """What the path or the dotted key leads to in plain values, or None."""
    for key in split_key(keys, values) if isinstance(keys, str) else keys:
        if isinstance(values, list):
            values = values[key] if isinstance(key, int) and key < len(values) else None
        else:
            values = values.get(key) if isinstance(values, dict) else None
    return values


def with_value(values: Any, keys: Keys, value: Any) -> Any:
    """A copy with this value, and the mappings that lead to it. All else is shared."""
    if not keys:
        return value
    key, inner = keys[0], with_value(value_at(values, keys[:1]), keys[1:], value)
    if isinstance(values, list):
        return [inner if index == key else item for index, item in enumerate(values)]
    return {**(values or {}), key: inner}


def first_null(values: Any, keys: Keys) -> Keys:
    """The path, cut where it first meets a null or leaves the values."""
    ends = (end for end in range(1, len(keys)) if value_at(values, keys[:end]) is None)
    return keys[: next(ends, len(keys))]


def flattened(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    """What a mapping sets, key by key. A list is one value, and so is an empty mapping."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from flattened(item, (*keys, name))
    else:
        yield keys, value


def names_files(keys: Keys) -> bool:
    """Whether this is a list of data files, or an item of one."""
    if keys and isinstance(keys[-1], int):
        keys = keys[:-1]
    return keys[-1:] in (("paths",), ("label_mask_paths",)) and bool(section_of(type_at(keys[:-1])))


def without_files(value: Any, keys: Keys) -> Any:
    """For comparing settings. Files may move: it is their content that is compared, elsewhere."""
    if isinstance(value, dict):
        return {name: without_files(item, (*keys, name)) for name, item in value.items()}
    return None if names_files(keys) else value
