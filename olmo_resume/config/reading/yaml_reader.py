"""Reads YAML with PyYAML, and keeps each value's line and spelling."""

import json
import os
import re
from contextlib import suppress
from typing import Any

import yaml

from olmo_resume.config.reading.tree import MAX_BYTES, Node, SizeLimit, quoted
from olmo_resume.errors import ConfigError, StorageError, may_pass_by_itself
from olmo_resume.storage.disks import require_reachable
from olmo_resume.storage.files import redact

_TAG = "tag:yaml.org,2002:"
_TYPED = ("null", "bool", "int", "float")
_UNTYPED = ("str", "timestamp", "merge", "value", "seq", "map", "python/tuple")


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):  # type: ignore[misc]
    """libyaml's parser under the Python composer. Deep nesting would crash the one in C."""

    def __init__(self, text: str, source: str, numbered: bool) -> None:
        yaml.CSafeLoader.__init__(self, text)
        self.anchors, self._source, self._numbered = {}, source, numbered
        self._written, self._expanded, self._depth = SizeLimit(), SizeLimit(), 0

    def origin(self, line_index: int) -> str:
        return f"{self._source}, line {line_index + 1}" if self._numbered else self._source

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        self._written.count(None, self.origin(event.start_mark.line), self._depth)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor's name be used again.
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.ScalarEvent) and event.tag == "!":  # PyYAML would guess a type.
            node.tag, node.style = _TAG + "str", "'"
        return node

    def tree(self, node: Any, depth: int = 0, origin: str | None = None) -> Node:
        """Each use of an anchor becomes a copy, so that an override changes only one."""
        origin, tag = origin or self.origin(node.start_mark.line), node.tag.removeprefix(_TAG)
        self._expanded.count(node.value, origin, depth)
        if tag not in _TYPED + _UNTYPED:
            raise ConfigError(f"{origin}: the tag {quoted(node.tag)} is not allowed. Remove it.")
        if isinstance(node, yaml.SequenceNode):
            return Node([self.tree(item, depth + 1) for item in node.value], origin)
        if isinstance(node, yaml.MappingNode):
            return Node(self._mapping(node, depth + 1), origin)
        value = node.value
        if tag in _TYPED and len(value) <= 100:
            with suppress(ValueError, LookupError):
                value = self.yaml_constructors[node.tag](self, node)
        return Node(value, origin, None if node.style and tag not in _TYPED else node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in node.value:
            origin = self.origin(key.start_mark.line)
            child = self.tree(value, depth, origin)
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{origin}: a key must be a name, not a {key.id}.")
            if key.tag == _TAG + "merge":
                for base in child.value if isinstance(child.value, list) else [child]:
                    if not isinstance(base.value, dict):
                        raise ConfigError(f"{origin}: `<<` takes a mapping or a list of them.")
                    merged = base.value | merged
                continue
            name = key.value or str(self.tree(key).value)
            if name in own:
                problem = f"is set twice; the first is at {own[name].origin}. Remove one."
                raise child.error(quoted(key.value), problem)
            own[name] = child
        return merged | own


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e5`, which would be read back as a number."""


# YAML 1.1 wants a dot and a signed exponent, so to it `1e-4` is text.
_EXPONENT = re.compile(r"^[-+]?[0-9][0-9_]*(?:\.[0-9_]*)?[eE][-+]?[0-9]+$")
for _each in (_Loader, _Dumper):
    _each.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+0123456789"))


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, width=1_000_000)


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's mapping as plain values, with interpolations left as text."""
    return read_tree(path).plain()


def read_tree(path: str | os.PathLike[str]) -> Node:
    name = redact(str(path))
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{name} is over {MAX_BYTES >> 20} MiB, the limit for a config.")
        text = content.decode(json.detect_encoding(content))  # YAML's rule is the same as JSON's.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, OSError):
            require_reachable(os.path.expanduser(path))
            if may_pass_by_itself(error):
                raise StorageError(f"Cannot read {name}: {reason}. Check its disk.") from None
        raise ConfigError(f"Cannot read the config {name}: {reason}. Name a YAML file.") from None
    tree = parse(re.sub(r"\r+\n?", "\n", text).removesuffix("\x1a"), name)
    if not isinstance(tree.value, dict):
        found = "is empty" if tree.value is None else f"holds {tree.shown()}"
        raise ConfigError(f"{name} {found}. A config is YAML with lines of `key: value`.")
    return tree


def parse(text: str, source: str, *, numbered: bool = True) -> Node:
    """Read one document. Origins are `source`, with line numbers if `numbered`."""
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        source += numbered * ", line {}".format(text.count("\n", 0, bad.start()) + 1)
        raise ConfigError(f"{source}: YAML cannot hold the character {bad[0]!a}. Remove it.")
    loader, found = _Loader(text, source, numbered), Node(None, source)
    try:
        while loader.check_node():
            document = loader.tree(loader.get_node())
            if found.value is None:
                found = document
            elif document.value is not None:
                raise ConfigError(f"{document.origin}: a second YAML document. Remove the `---`.")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = " ".join(filter(None, [error.problem, error.context]))[:200]
        if numbered and error.context_mark and error.context_mark.line != line:
            problem += f" from line {error.context_mark.line + 1}"
        # The parser often stumbles one line after the mistake.
        lines = text.split("\n", line + 1)[max(line - 1, 0) : line + 1]
        advice = _advice(problem, "\n".join(lines))
        raise ConfigError(f"{loader.origin(line)}: not valid YAML ({problem}). {advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source}: not valid YAML ({quoted(error)}).") from None
    return found


def _advice(problem: str, lines: str) -> str:
    """Name the mistakes that are hard to see."""
    if "\t" in lines:
        return "There is a tab here: use spaces."
    if odd := re.search(r"[^\S \n]", lines):
        return f"There is a {odd[0]!a} here, which only looks like a space: retype it."
    if "```" in lines:
        return "Remove the Markdown fence."
    if "alias" in problem:
        return "Put text that starts with * in quotes."
    return "Check the indentation, brackets and quotes, and the space after each colon."
