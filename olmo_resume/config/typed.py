"""A tree to dataclasses: defaults, types, choices and ranges."""

import dataclasses
import math
import operator
import os
import re
import typing
from decimal import Decimal
from typing import Any

from olmo_resume.config.dump import plain
from olmo_resume.config.fields import (
    Rules,
    alternatives,
    child_type,
    element_of,
    section_of,
    settings_of,
    takes_text,
)
from olmo_resume.config.suggest import nearest, unknown_key
from olmo_resume.config.tree import DEFAULT, Budget, Node, from_plain, join

BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "1"), True)
BOOLEANS |= dict.fromkeys(("false", "no", "off", "n", "0"), False)
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_BOUNDS = (
    ("least", "at least", operator.ge),
    ("above", "above", operator.gt),
    ("most", "at most", operator.le),
    ("below", "below", operator.lt),
)


def with_defaults(node: Node, annotation: Any, key: str = "") -> Node:
    """Refuse unknown keys, add the missing ones, and give text back the spelling it had."""
    section = section_of(annotation)
    if section is annotation and node.spelling == "":  # A heading with nothing under it.
        node = Node({}, node.origin)
    if isinstance(node.value, list):
        inner = element_of(annotation)
        items = [with_defaults(item, inner, join(key, i)) for i, item in node.children()]
        return Node(items, node.origin)
    if not isinstance(node.value, dict):
        keep_spelling = takes_text(annotation) and node.value is not None and node.spelling
        return Node(node.spelling, node.origin) if keep_spelling else node
    children = {}
    for name, child in node.children():
        if section and name not in settings_of(section):
            raise unknown_key(child.origin, key, name, section)
        children[name] = with_defaults(child, child_type(annotation, name), join(key, name))
    for name, setting in settings_of(section).items() if section else ():
        if name not in children:
            if setting.default is dataclasses.MISSING:
                raise node.error(key, f"needs a value for `{name}`.")
            children[name] = from_plain(plain(setting.default), DEFAULT, Budget())
    return Node(children, node.origin)


def convert(node: Node, annotation: Any, rules: Rules, key: str = "") -> Any:
    """The value of this type that the node stands for. The node has been given its defaults."""
    if annotation is Any:
        return node.plain()
    allowed = alternatives(annotation)
    container = typing.get_origin(allowed[0])
    if node.value is None:
        if type(None) in allowed:
            return None
        if container is list:
            return []
        raise node.error(key, "cannot be null or empty. Give it a value, or leave it out.")
    if node.value == "???":
        raise node.error(key, f"is ???, which asks for a value. Pass --{key}=VALUE.")
    if (section := section_of(annotation)) or container is dict:
        if not isinstance(node.value, dict):
            raise node.error(key, f"must hold `key: value` lines, not {node.shown()}.")
        if section:
            settings = settings_of(section).items()
            return section(
                **{
                    each.attribute: convert(
                        node.value[name], each.type, each.rules, join(key, name)
                    )
                    for name, each in settings
                }
            )
    if container:
        return _collection(node, container, element_of(annotation), rules, key)
    if isinstance(node.value, dict | list):
        raise node.error(key, f"takes a single value, not {node.shown()}.")
    if bool in allowed:
        return _boolean(node, key)
    if takes_text(annotation):
        return _choice(node, rules, key) if rules.choices else _text(node, rules, key)
    if str(node.value).lower() in rules.choices:  # A word in the place of a number: `auto`.
        return node.value.lower()
    if str in allowed and not rules.choices and _decimal(node) is None:  # A duration: `2ep`.
        return str(node.value)
    return _number(node, allowed, rules, key)


def _collection(node: Node, container: Any, element: Any, rules: Rules, key: str) -> Any:
    if container is tuple and not (isinstance(node.value, list) and len(node.value) == 2):
        raise node.error(key, f"must be a pair such as [0.9, 0.95], not {node.shown()}.")
    if container is list and not isinstance(node.value, list):
        if isinstance(node.value, dict) or section_of(element):
            raise node.error(key, f"must be a list, not {node.shown()}. Write [a, b] or `- a`.")
        node = Node([with_defaults(node, element)], node.origin)
    items = {at: convert(item, element, rules, join(key, at)) for at, item in node.children()}
    return items if container is dict else container(items.values())


def _boolean(node: Node, key: str) -> bool:
    if (value := BOOLEANS.get(str(node.value).strip().lower())) is None:
        raise node.error(key, f"must be true or false, not {node.shown()}.")
    return value


def _text(node: Node, rules: Rules, key: str) -> str:
    text = str(node.value)
    if re.search("[\0\ud800-\udfff]", text):  # Python reads bytes that are not UTF-8 as these.
        raise node.error(key, f"is {node.shown()}, which is not UTF-8 text. Rename it.")
    if rules.path and not text.strip():
        raise node.error(key, f"cannot be {node.shown()}. Give it a value, or leave it out.")
    return os.path.expanduser(text) if rules.path else text


def _choice(node: Node, rules: Rules, key: str) -> str:
    text = "off" if node.value is False else str(node.value).strip()
    # OmegaConf lets OLMo's enumerations be written as `ShardingStrategy.FULL_SHARD`.
    text = re.sub(r"^[A-Z][A-Za-z]+\.", "", text).lower()
    for choice in rules.choices:
        if text == choice.lower():
            return choice
    options = ", ".join(rules.choices)
    if reason := rules.refused.get(text):
        raise node.error(key, f"cannot be {text}: {reason}. Use one of {options}.")
    hint = f" Did you mean {close}?" if (close := nearest(text, rules.choices)) else ""
    raise node.error(key, f"must be one of {options}, not {node.shown()}.{hint}")


def _decimal(node: Node) -> Decimal | None:
    """The number exactly as it was typed: 9007199254740993e0 is more than a float holds."""
    for spelling in (node.spelling, node.value):
        text = str(spelling).strip().replace("_", "")
        if len(text) <= 100 and _NUMBER.fullmatch(text):
            return Decimal(text)
    return None


def _number(node: Node, allowed: tuple[Any, ...], rules: Rules, key: str) -> int | float:
    number = _decimal(node)
    is_whole = number is not None and number == int(number) and abs(number) < 2**63
    if number is None or not math.isfinite(number) or not (is_whole or float in allowed):
        wanted = ["a number" if float in allowed else "a whole number", *rules.choices]
        wanted += ["null"] * (type(None) in allowed)
        raise node.error(key, f"must be {' or '.join(wanted)}, not {node.shown()}.")
    # YAML reads 010 as 8 and 1:30 as 90. Only the second is ever meant, and only for seconds.
    is_octal = isinstance(node.value, int) and node.value != number
    if is_octal or (":" in (node.spelling or "") and "time" not in key):
        raise node.error(
            key, f"is {node.shown()}, which YAML reads as {node.value}. Write it in plain digits."
        )
    value = int(number) if is_whole and int in allowed else float(number)
    for name, words, holds in _BOUNDS:
        if (bound := getattr(rules, name)) is not None and not holds(value, bound):
            raise node.error(key, f"must be {words} {bound:,}, not {node.shown()}.")
    return value
