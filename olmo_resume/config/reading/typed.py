"""Turns a tree into dataclasses. This module reads the spellings, and msgspec checks the values."""

import dataclasses
import math
import os
import re
import typing
from decimal import Decimal
from typing import Annotated, Any, Literal, Union

import msgspec

from olmo_resume.config import fields
from olmo_resume.config.dump import plain
from olmo_resume.config.fields import Rules, section_of, settings_of, takes_text
from olmo_resume.config.reading.suggest import nearest, unknown_key
from olmo_resume.config.reading.tree import DEFAULT, Node, SizeLimit, from_plain, join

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


def add_defaults(node: Node, annotation: Any, key: str = "") -> None:
    """Add the missing keys, refuse unknown ones, and give text back the spelling it had."""
    section = section_of(annotation)
    if section is annotation and node.spelling == "":  # A heading with nothing under it.
        node.value, node.spelling = {}, None
    elif takes_text(annotation) and node.value is not None and node.spelling:
        node.value, node.spelling = node.spelling, None
    settings = settings_of(section) if section and isinstance(node.value, dict) else {}
    for name, child in node.children():
        if settings and name not in settings:
            raise unknown_key(child.origin, key, name, section)
        add_defaults(child, fields.child_type(annotation, name), join(key, name))
    for name, setting in settings.items():
        if name not in node.value:
            if setting.default is dataclasses.MISSING:
                raise node.error(key, f"needs a value for `{name}`.")
            node.value[name] = from_plain(plain(setting.default), DEFAULT, SizeLimit())


def convert(node: Node, annotation: Any, rules: Rules, key: str = "") -> Any:
    """The value of this type that the node stands for. The node has been given its defaults."""
    if annotation is Any:
        return node.plain()
    if (section := section_of(annotation)) and isinstance(node.value, dict):
        values = {
            each.attribute: convert(node.value[name], each.type, each.rules, join(key, name))
            for name, each in settings_of(section).items()
        }
        return section(**values)
    allowed, element = fields.alternatives(annotation), fields.element_of(annotation)
    container = typing.get_origin(allowed[0])
    if node.value is None and type(None) not in allowed:
        if container is list:
            return []
        raise node.error(key, "cannot be null or empty. Give it a value, or leave it out.")
    if container is list and not isinstance(node.value, list | dict | None):  # A list of one.
        add_defaults(node, element)
        return [convert(node, element, rules, key)]
    if container and isinstance(node.value, dict if container is dict else list):
        items = {at: convert(item, element, rules, join(key, at)) for at, item in node.children()}
        value: Any = items if container is dict else list(items.values())
    else:
        value = _as_meant(node, allowed, rules, key)
    try:
        return msgspec.convert(value, Union[*(_limited(each, rules) for each in allowed)])
    except msgspec.ValidationError:
        raise node.error(key, _mistake(node, value, allowed, rules)) from None


def _limited(kind: Any, rules: Rules) -> Any:
    if kind in (int, float):
        limits: Any = {"ge": rules.least, "gt": rules.above, "le": rules.most, "lt": rules.below}
        return Annotated[kind, msgspec.Meta(**limits)]
    return Literal[rules.choices] if kind is str and rules.choices else kind


def _as_meant(node: Node, allowed: tuple[Any, ...], rules: Rules, key: str) -> Any:
    """Read a single value as its setting's type. What cannot be read so is left as text."""
    if isinstance(node.value, dict | list | None):
        return node.plain()
    text = "off" if node.value is False and rules.choices else str(node.value)
    if text == "???":
        raise node.error(key, f"is ???, which asks for a value. Pass --{key}=VALUE.")
    if re.search("[\0\ud800-\udfff]", text):  # Python reads bytes that are not UTF-8 as these.
        raise node.error(key, f"is {node.shown()}, which is not UTF-8 text. Rename it.")
    if rules.path and not text.strip():
        raise node.error(key, f"cannot be {node.shown()}. Give it a value, or leave it out.")
    if bool in allowed:
        return BOOLEANS.get(text.strip().lower(), text)
    if (int in allowed or float in allowed) and (number := _number(node, key)) is not None:
        is_whole = number == int(number) and abs(number) < 2**63
        return int(number) if is_whole and int in allowed else float(number)
    if rules.choices:
        # OmegaConf lets OLMo's enumerations be written as `ShardingStrategy.FULL_SHARD`.
        word = re.sub(r"^[A-Z][A-Za-z]+\.", "", text.strip()).lower()
        return next((choice for choice in rules.choices if choice.lower() == word), word)
    return os.path.expanduser(text) if rules.path else text


def _number(node: Node, key: str) -> Decimal | None:
    """The number exactly as it was typed: 9007199254740993e0 is more than a float holds."""
    texts = (str(each).strip().replace("_", "") for each in (node.spelling, node.value))
    number = next((Decimal(x) for x in texts if len(x) <= 100 and _NUMBER.fullmatch(x)), None)
    if number is None or not math.isfinite(number):
        return None
    # YAML reads 010 as 8 and 1:30 as 90. Only the second is ever meant, and only for seconds.
    is_octal = isinstance(node.value, int) and node.value != number
    if is_octal or (":" in (node.spelling or "") and "time" not in key):
        problem = f"is {node.shown()}, which YAML reads as {node.value}. Write it in plain digits."
        raise node.error(key, problem)
    return number


def _mistake(node: Node, value: Any, allowed: tuple[Any, ...], rules: Rules) -> str:
    options = ", ".join(rules.choices)
    if reason := rules.refused.get(str(value)):
        return f"cannot be {value}: {reason}. Use one of {options}."
    kind = float if float in allowed else typing.get_origin(allowed[0]) or allowed[0]
    wanted = _TYPES_IN_WORDS.get(kind, "lines of `key: value`")
    if options:
        wanted = f"one of {options}" if kind is str else f"{wanted} or {options}"
    wanted += " or null" * (type(None) in allowed)
    if type(value) in {int, float} & {*allowed}:
        bounds = {"at least": rules.least, "above": rules.above}
        bounds |= {"at most": rules.most, "below": rules.below}
        wanted = " and ".join(f"{word} {n:,}" for word, n in bounds.items() if n is not None)
    hint = f" Did you mean {close}?" if (close := nearest(str(value), rules.choices)) else ""
    return f"must be {wanted}, not {node.shown()}.{hint}"
