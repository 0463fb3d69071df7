"""Command-line overrides: `--a.b=c`, `--a.b c`, `a.b=c` and `--flag`."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from olmo_resume.config.fields import alternatives, child_type, section_of, settings_of, takes_text
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.suggest import unknown_key
from olmo_resume.config.tree import MAX_DEPTH, Node, join, quoted
from olmo_resume.config.typed import BOOLEANS
from olmo_resume.config.yaml_reader import parse
from olmo_resume.errors import ConfigError

_KEY = re.compile(r"\w[\w-]*(\.[\w-]+|\[[0-9]+\])*")
_NULLS = ("", "~", "null", "Null", "NULL")


def apply_overrides(tree: Node, arguments: Sequence[str]) -> Node:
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
        tree = _put(tree, keys, _read(text, annotation, origin), TrainConfig, "")
    return tree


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


def _put(node: Node | None, keys: list[str], new: Node, annotation: Any, key: str) -> Node:
    if not keys:
        return _merge(node, new)
    name, inner = keys[0], child_type(annotation, keys[0])
    if node is None or node.value is None:
        node = Node({}, new.origin)
    if isinstance(node.value, dict):
        child = _put(node.value.get(name), keys[1:], new, inner, join(key, name))
        return Node(node.value | {name: child}, node.origin)
    if not isinstance(node.value, list):
        raise new.error(key, f"is {node.shown()}, which has no parts. Override the whole of it.")
    if not re.fullmatch("[0-9]{1,9}", name) or int(name) >= len(node.value):
        raise new.error(key, f"is {node.shown()}, counted from 0, with no item {quoted(name)}.")
    items, index = list(node.value), int(name)
    items[index] = _put(items[index], keys[1:], new, inner, join(key, index))
    return Node(items, node.origin)


def _merge(old: Node | None, new: Node) -> Node:
    if old is None or not (isinstance(old.value, dict) and isinstance(new.value, dict)):
        return new
    merged = {name: _merge(old.value.get(name), child) for name, child in new.children()}
    return Node(old.value | merged, old.origin)
