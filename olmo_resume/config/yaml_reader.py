"""YAML to a tree, from the parser's events: limits are met before anything is built."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from olmo_resume.config.tree import MAX_BYTES, Budget, Node, quoted
from olmo_resume.errors import ConfigError
from olmo_resume.storage.files import redact

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG + name for name in ("null", "bool", "int", "float")}
_OTHER_TAGS = {None, "!", *(_TAG + name for name in ("str", "seq", "map", "python/tuple"))}
_SCALARS = yaml.SafeLoader("")

# YAML 1.1 wants a dot and a signed exponent, so to it `1e-4` is text.
EXPONENT = re.compile(r"^[-+]?[0-9][0-9_]*(?:\.[0-9_]*)?[eE][-+]?[0-9]+$")


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's mapping as plain values, with interpolations left as text."""
    return read_tree(path).plain()


def read_tree(path: str | os.PathLike[str]) -> Node:
    name = redact(str(path))
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the config {name}: {reason}. Name a YAML file.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{name} is over {MAX_BYTES >> 20} MiB, the limit for a config.")
    tree = parse(_decode(content, name), name)
    if not isinstance(tree.value, dict):
        found = "is empty" if tree.value is None else f"holds {tree.shown()}"
        raise ConfigError(f"{name} {found}. A config is YAML with lines of `key: value`.")
    return tree


def _decode(content: bytes, name: str) -> str:
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:  # UTF-16 with no mark: a config starts with an ASCII character.
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        return re.sub(r"\r+\n?", "\n", content.decode(encoding)).removesuffix("\x1a")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, source: str, *, numbered: bool = True) -> Node:
    """Read one document. Origins are `source`, with line numbers if `numbered`."""
    reader = _Reader(text, source, numbered)
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        origin = reader.origin(text.count("\n", 0, bad.start()))
        raise ConfigError(f"{origin}: YAML cannot hold the character {bad[0]!a}. Remove it.")
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = " ".join(filter(None, [error.problem, error.context]))
        if numbered and error.context_mark and error.context_mark.line != line:
            problem += f" from line {error.context_mark.line + 1}"
        advice = _advice(text.split("\n", line + 1)[max(line - 1, 0) : line + 1])
        raise ConfigError(f"{reader.origin(line)}: not valid YAML ({problem}). {advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source}: not valid YAML ({quoted(error)}).") from None


def _advice(lines: list[str]) -> str:
    """Name what the eye misses. The parser often stumbles one line after the mistake."""
    text = "\n".join(lines)
    if "\t" in text:
        return "There is a tab here: use spaces."
    if odd := re.search(r"[^\S \n]", text):
        return f"There is a {odd[0]!a} here, which only looks like a space: retype it."
    if "```" in text:
        return "Remove the Markdown fence."
    return "Check the indentation, brackets and quotes, and the space after each colon."


class _Reader:
    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self.events: Iterator[Any] = yaml.parse(text, Loader=_Parser)
        self.source, self.numbered = source, numbered
        self.budget = Budget()
        self.anchors: dict[str, Node] = {}

    def origin(self, line_index: int) -> str:
        return f"{self.source}, line {line_index + 1}" if self.numbered else self.source

    def document(self) -> Node:
        found = Node(None, self.source)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                node = self.node(event, 0)
                if found.value is None:
                    found = node
                elif node.value is not None:
                    raise ConfigError(f"{node.origin}: a second YAML document. Remove the `---`.")
        return found

    def node(self, event: Any, depth: int, origin: str | None = None) -> Node:
        origin = origin or self.origin(event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise ConfigError(
                    f"{origin}: the alias {quoted(event.anchor)} has no finished anchor before "
                    "it. Put text that starts with * in quotes."
                )
            node = self.anchors[event.anchor]
            self.charge(node, origin, depth)
            return Node(node.value, origin, node.spelling)
        if event.tag not in _OTHER_TAGS and event.tag not in _SCALAR_TAGS:
            raise ConfigError(f"{origin}: the tag {quoted(event.tag)} is not allowed. Remove it.")
        self.budget.spend(origin, depth, characters=len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, origin)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self.node(item, depth + 1) for item in self.until_end()], origin)
        else:
            node = Node(self.mapping(depth), origin)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def charge(self, node: Node, origin: str, depth: int) -> None:
        """An alias counts against the limits as if it were written out."""
        characters = len(node.value) if isinstance(node.value, str) else 0
        self.budget.spend(origin, depth, characters=characters)
        for _, child in node.children():
            self.charge(child, origin, depth + 1)

    def until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for event in self.until_end():
            key = self.node(event, depth + 1)
            if isinstance(key.value, dict | list):
                raise ConfigError(f"{key.origin}: a key must be a name, not {key.shown()}.")
            name = key.spelling or str(key.value)
            value = self.node(next(self.events), depth + 1, key.origin)
            if key.spelling == "<<":
                for base in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(base.value, dict):
                        raise ConfigError(f"{key.origin}: `<<` takes a mapping or a list of them.")
                    inherited = base.value | inherited
            elif name in own:
                raise ConfigError(
                    f"{key.origin}: {quoted(name)} is set twice; the first is at "
                    f"{own[name].origin}. Remove one."
                )
            else:
                own[name] = value
        return inherited | own


def _scalar(event: Any, origin: str) -> Node:
    text, tag = event.value, event.tag
    if tag is None and event.implicit[0]:
        tag = _SCALARS.resolve(yaml.ScalarNode, text, event.implicit)
        if EXPONENT.match(text):
            tag = _TAG + "float"
        if tag not in _SCALAR_TAGS or len(text) > 100:
            return Node(text, origin, text)
    elif tag not in _SCALAR_TAGS:
        return Node(text, origin)
    try:
        value = _SCALARS.yaml_constructors[tag](_SCALARS, yaml.ScalarNode(tag, text[:100]))
    except (ValueError, LookupError):
        value = text
    return Node(value, origin, text)
