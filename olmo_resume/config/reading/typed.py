"""Turns plain values into dataclasses. This module reads the spellings, and msgspec checks."""

import dataclasses
import math
import os
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Union

import msgspec

from olmo_resume.config import fields
from olmo_resume.config.dump import plain
from olmo_resume.config.fields import Rules, section_of, settings_of
from olmo_resume.config.keys import Keys, container_of
from olmo_resume.config.reading.origins import DEFAULT, Origins, shown, shown_key
from olmo_resume.config.reading.suggest import nearest, unknown_key

BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "1"), True)
BOOLEANS |= dict.fromkeys(("false", "no", "off", "n", "0"), False)
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_TYPES_IN_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a single value",
    tuple: "a pair such as [0.9, 0.95]",
    list: "a list such as [a, b]",
}


def with_defaults(value: Any, annotation: Any, keys: Keys, origins: Origins) -> Any:
    """The value with its missing keys added. Unknown ones are refused."""
    if isinstance(value, list):
        element = fields.element_of(annotation)
        return [with_defaults(item, element, (*keys, at), origins) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    section, filled = section_of(annotation), {}
    settings = settings_of(section) if section else {}
    for name, item in value.items():
        inner = (*keys, name)
        if section and name not in settings:
            raise unknown_key(origins.of(inner), keys, name, section)
        filled[name] = with_defaults(item, fields.child_type(annotation, name), inner, origins)
    for name, setting in settings.items():
        if name not in filled:
            if setting.default is dataclasses.MISSING:
                raise origins.error(keys, f"needs a value for `{name}`.")
            filled[name], origins.by_keys[(*keys, name)] = plain(setting.default), DEFAULT
    return filled


def convert(given: Any, annotation: Any, rules: Rules, keys: Keys, origins: Origins) -> Any:
    """The value of this type that `given` stands for. It has its defaults already."""
    if annotation is Any:
        return given
    if (section := section_of(annotation)) and isinstance(given, dict):
        values = {
            each.attribute: convert(given[name], each.type, each.rules, (*keys, name), origins)
            for name, each in settings_of(section).items()
        }
        return section(**values)
    allowed = fields.alternatives(annotation)
    element = fields.element_of(annotation)
    container = container_of(annotation)
    if given is None and type(None) not in allowed:
        if container is list:
            return []
        raise origins.error(keys, "cannot be null or empty. Give it a value, or leave it out.")
    if container is list and not isinstance(given, list | dict | None):  # A list of one.
        return [convert(given, element, rules, keys, origins)]
    if container and isinstance(given, dict if container is dict else list):
        pairs = given.items() if isinstance(given, dict) else enumerate(given)
        items = {at: convert(item, element, rules, (*keys, at), origins) for at, item in pairs}
        value: Any = items if container is dict else list(items.values())
    else:
        value = _as_meant(given, allowed, rules, keys, origins)
    try:
        return msgspec.convert(value, Union[*(_limited(each, rules) for each in allowed)])
    except msgspec.ValidationError:
        raise origins.error(keys, _mistake(given, value, allowed, rules)) from None


def _limited(kind: Any, rules: Rules) -> Any:
    if kind in (int, float):
        limits: Any = {"ge": rules.least, "gt": rules.above, "le": rules.most, "lt": rules.below}
        return Annotated[kind, msgspec.Meta(**limits)]
    return Literal[rules.choices] if kind is str and rules.choices else kind


def _as_meant(
    given: Any, allowed: tuple[Any, ...], rules: Rules, keys: Keys, origins: Origins
) -> Any:
    """Read a single value as its setting's type. What cannot be read so is left as text."""
    if isinstance(given, dict | list | None):
        return given
    text = "off" if given is False and rules.choices else str(given)
    if text == "???":
        problem = f"is ???, which asks for a value. Pass --{shown_key(keys)}=VALUE."
        raise origins.error(keys, problem)
    if re.search("[\0\ud800-\udfff]", text):  # Python reads bytes that are not UTF-8 as these.
        raise origins.error(keys, f"is {shown(given)}, which is not UTF-8 text. Rename it.")
    if rules.path and not text.strip():
        raise origins.error(keys, f"cannot be {shown(given)}. Give it a value, or leave it out.")
    if bool in allowed:
        return BOOLEANS.get(text.strip().lower(), text)
    if (int in allowed or float in allowed) and (number := as_number(text)) is not None:
        is_whole = number == int(number) and abs(number) < 2**63
        return int(number) if is_whole and int in allowed else float(number)
    if rules.choices:
        # OmegaConf lets OLMo's enumerations be written as `ShardingStrategy.FULL_SHARD`.
        word = re.sub(r"^[A-Z][A-Za-z]+\.", "", text.strip()).lower()
        return next((choice for choice in rules.choices if choice.lower() == word), word)
    return os.path.expanduser(text) if rules.path else text


def as_number(text: str) -> Decimal | None:
    text = text.strip().replace("_", "")
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        return None
    return number if math.isfinite(number := Decimal(text)) else None


def _mistake(given: Any, value: Any, allowed: tuple[Any, ...], rules: Rules) -> str:
    options = ", ".join(rules.choices)
    if reason := rules.refused.get(str(value)):
        return f"cannot be {value}: {reason}. Use one of {options}."
    kind = float if float in allowed else container_of(allowed[0]) or allowed[0]
    wanted = _TYPES_IN_WORDS.get(kind, "lines of `key: value`")
    if options:
        wanted = f"one of {options}" if kind is str else f"{wanted} or {options}"
    wanted += " or null" * (type(None) in allowed)
    is_past_int64 = kind is int and type(value) is float and abs(value) >= 2**63
    if type(value) in {int, float} & {*allowed} or is_past_int64:
        most = 2**63 - 1 if is_past_int64 and rules.most is None else rules.most
        bounds = {"at least": rules.least, "above": rules.above}
        bounds |= {"at most": most, "below": rules.below}
        wanted = " and ".join(f"{word} {n:,}" for word, n in bounds.items() if n is not None)
    hint = f" Did you mean {close}?" if (close := nearest(str(value), rules.choices)) else ""
    return f"must be {wanted}, not {shown(given)}.{hint}"
