"""Command-line overrides: `--a.b=c`, `--a.b c`, `a.b=c` and `--flag`."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from olmo_resume.config.fields import alternatives, child_type, section_of, settings_of, takes_text
from olmo_resume.config.reading.suggest import unknown_key
from olmo_resume.config.reading.tree import MAX_DEPTH, Node, join, quoted
from olmo_resume.config.reading.typed import BOOLEANS
from olmo_resume.config.reading.yaml_reader import parse
from olmo_resume.config.schema import TrainConfig
from olmo_resume.errors import ConfigError

_KEY = re.compile(r"\w[\w-]*(\.[\w-]+|\[[0-9]+\])*")
_NULLS = ("", "~", "null", "Null", "NULL")


def apply_overrides(tree: Node, arguments: Sequence[str]) -> None:
    """Mappings merge; everything else is replaced. Later overrides win."""
    waiting = deque(argument for argument in arguments if argument != "--")
    while waiting:
        argument = waiting.popleft()
        name, equals, text = argument.lstrip("-").partition("=")
        if not _KEY.fullmatch(name) or name.count(".") + name.count("[") > MAX_DEPTH:
            raise ConfigError(f"{quoted(argument)} is not an override. Write --key.sub=value.")
        origin = f"override --{name}"
        keys, annotation = _locate(re.findall(r"[\w-]+", name), origin)
        if not equals:
            text = _value_after(name, annotation, waiting)
        _merge(_find_or_make(tree, keys, origin), _read(text, annotation, origin))


def override(tree: Node, name: str, value: Node) -> None:
    """Set one dotted key."""
    keys, _ = _locate(re.findall(r"[^.\[\]]+", name), value.origin)
    _merge(_find_or_make(tree, keys, value.origin), value)


def _locate(names: list[str], origin: str) -> tuple[list[str], Any]:
    """The keys as the schema spells them, and the type at their end."""
    keys: list[str] = []
    annotation: Any = TrainConfig
    for name in names:
        if section := section_of(annotation):
            name = name.replace("-", "_")
            if name not in settings_of(section):
                rest = names[len(keys) + 1 :]
                raise unknown_key(origin, ".".join(keys), ".".join([name, *rest]), section)
        keys.append(name)
        annotation = child_type(annotation, name)
    return keys, annotation


def _value_after(name: str, annotation: Any, waiting: deque[str]) -> str:
    following = waiting[0] if waiting else "--"
    if bool in alternatives(annotation):
        return waiting.popleft() if following.lower() in (*BOOLEANS, "null") else "true"
    first_name = re.match(r"(\w+)[\w.\[\]-]*=", following)
    if following.startswith("--") or (first_name and first_name[1] in settings_of(TrainConfig)):
        if annotation is Any:
            return "true"
        raise ConfigError(f"The override --{name} has no value. Write --{name}=VALUE.")
    return waiting.popleft()


def _read(text: str, annotation: Any, origin: str) -> Node:
    if text.strip() in _NULLS:
        return Node(None, origin)
    # A path or a name may hold `#`, `[` or `: `, all of which mean something to YAML.
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if (takes_text(annotation) and not is_quoted) or text.startswith("${"):
        return Node(text, origin)
    return parse(text, origin, numbered=False)


def _find_or_make(node: Node, keys: list[str], origin: str) -> Node:
    key = ""
    for name in keys:
        if node.value is None:
            node.value, node.origin, node.spelling = {}, origin, None
        if isinstance(node.value, dict):
            node, key = node.value.setdefault(name, Node(None, origin)), join(key, name)
        elif isinstance(node.value, list):
            if not re.fullmatch("[0-9]{1,9}", name) or int(name) >= len(node.value):
                problem = f"is {node.shown()}, counted from 0, with no item {quoted(name)}."
                raise ConfigError(f"{origin}: {key} {problem}")
            node, key = node.value[int(name)], join(key, int(name))
        else:
            problem = f"is {node.shown()}, which has no parts. Override the whole of it."
            raise ConfigError(f"{origin}: {key} {problem}")
    return node


def _merge(old: Node, new: Node) -> None:
    if isinstance(old.value, dict) and isinstance(new.value, dict):
        for name, child in new.children():
            _merge(old.value.setdefault(name, Node(None, child.origin)), child)
    else:
        old.value, old.origin, old.spelling = new.value, new.origin, new.spelling
