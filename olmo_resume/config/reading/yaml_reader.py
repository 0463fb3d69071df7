"""Reads YAML with OmegaConf's loader, and takes each value's line and spelling from PyYAML's nodes.

The libraries decode the bytes, merge `<<`, read `1e-4`, and refuse duplicate keys, aliases that
multiply and tags that build objects. What is ours is that a setting's type decides how it is read.
"""

import functools
import os
import re
from contextlib import suppress
from typing import Any

import yaml

from olmo_resume.config.fields import alternatives, element_of, section_of, takes_text
from olmo_resume.config.keys import Keys, container_of, is_under, setting_at, type_at
from olmo_resume.config.reading.origins import (
    MAX_BYTES,
    MAX_VALUES,
    Origins,
    SizeLimit,
    quoted,
    shown,
    too_large,
)
from olmo_resume.errors import ConfigError, StorageError, may_pass_by_itself
from olmo_resume.storage.disks import require_reachable
from olmo_resume.storage.files import redact

_TAG = "tag:yaml.org,2002:"
_TYPED = tuple(_TAG + name for name in ("null", "bool", "int", "float"))
_TEXT = tuple(_TAG + name for name in ("str", "timestamp", "merge", "value"))
_SYNTAX = (
    "Indent with plain spaces and no tabs, put a space after each colon, close all brackets, "
    "put text that starts with * in quotes, and leave out any Markdown fence."
)


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's mapping as plain values, with interpolations left as text."""
    return read_file(path)[0]


def read_file(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Origins]:
    name = redact(str(path))
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, OSError):
            require_reachable(os.path.expanduser(path))
            if may_pass_by_itself(error):
                raise StorageError(f"Cannot read {name}: {reason}. Check its disk.") from None
        raise ConfigError(f"Cannot read the config {name}: {reason}. Name a YAML file.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{name} is over {MAX_BYTES >> 20} MiB, the limit for a config.")
    values, origins = parse(content, name)
    if not isinstance(values, dict):
        found = "is empty" if values is None else f"holds {shown(values)}"
        raise ConfigError(f"{name} {found}. A config is YAML with lines of `key: value`.")
    return values, origins


def parse(content: bytes, source: str, *, at: Keys = ()) -> tuple[Any, Origins]:
    """Read a whole config, or the value of the setting `at`, whose origins have no lines."""
    origins, limit = Origins(source), SizeLimit()

    def origin_of(line_index: int) -> str:
        return source if at else f"{source}, line {line_index + 1}"

    def values_of(node: yaml.Node, keys: Keys, line_index: int) -> Any:
        """Each use of an anchor becomes a copy, so that an override changes only one."""
        origins.by_keys[keys] = origin = origin_of(line_index)
        limit.count(node.value, origin, len(keys))
        if isinstance(node, yaml.MappingNode):
            return {
                name.value: values_of(item, (*keys, name.value), name.start_mark.line)
                for name, item in node.value
            }
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [values_of(item, (*keys, index), item.start_mark.line) for index, item in items]
        return _scalar(node, keys, origins) if node.tag in _TYPED else node.value

    loader = _loader()(content, source)
    try:
        documents = []
        while loader.check_node():
            if (node := loader.get_node()).tag != _TAG + "null":  # Such as after a last `---`.
                documents.append(node)
        if documents[1:]:
            second = origin_of(documents[1].start_mark.line)
            raise ConfigError(f"{second}: a second YAML document. Remove the `---`.")
        if not documents:
            return None, origins
        loader.construct_document(documents[0])  # Checks the nodes, and merges `<<` into them.
        return values_of(documents[0], at, documents[0].start_mark.line), origins
    except yaml.reader.ReaderError as error:
        origin = origin_of(content.count(b"\n", 0, error.position))
        raise ConfigError(f"{origin}: {error.reason}. Save it as plain UTF-8 text.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = " ".join(filter(None, [error.problem, error.context]))
        if "max_yaml_expanded_nodes" in problem:  # Its advice is for OmegaConf's own callers.
            raise too_large(origin_of(line)) from None
        problem = quoted(problem)[1:-1]
        if not at and error.context_mark and error.context_mark.line != line:
            problem += f" from line {error.context_mark.line + 1}"
        advice = "Remove it." if isinstance(error, yaml.constructor.ConstructorError) else _SYNTAX
        raise ConfigError(f"{origin_of(line)}: not valid YAML ({problem}). {advice}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source}: not valid YAML ({quoted(error)}).") from None


def _scalar(node: Any, keys: Keys, origins: Origins) -> Any:
    """YAML reads `off` as false, `1.10` as 1.1 and `10:12` as 612, whatever the setting is."""
    value = text = node.value
    if len(text) <= 100:
        with suppress(ValueError, LookupError):
            constructor = yaml.constructor.SafeConstructor()
            value = constructor.construct_object(node)
    setting = setting_at(keys)
    annotation = type_at(setting)
    if value is None:
        is_heading = text == "" and section_of(annotation) is annotation
        return {} if is_heading else None
    if container_of(annotation) is list:  # A list of one.
        annotation = element_of(annotation)
    if takes_text(annotation) or is_under(setting, ("data", "skip")):
        return text
    if {int, float} & {*alternatives(annotation)} and type(value) in (int, float):
        is_octal = re.fullmatch(r"[-+]?0[0-7_]+", text) and abs(value) > 7
        if is_octal or (":" in text and "time" not in str(setting[-1])):  # 1:30 may be seconds.
            problem = f"is {quoted(text)}, which YAML reads as {value}. Write it in plain digits."
            raise origins.error(keys, problem)
        if isinstance(value, float) and abs(value) >= 2**53 and int in alternatives(annotation):
            return text  # 9007199254740993e0 is more than a float holds.
    return value


@functools.cache
def _loader() -> Any:
    # OmegaConf takes a tenth of a second to import, which most commands need not pay.
    # `OmegaConf.load` uses this loader too, but gives no nodes, and so no lines.
    from omegaconf._yaml import get_yaml_loader

    base = get_yaml_loader(max_yaml_expanded_nodes=2 * MAX_VALUES)  # It counts the keys too.

    class Loader(yaml.composer.Composer, base):  # type: ignore[misc,valid-type]
        """With PyYAML's composer in Python, since deep nesting crashes the one in C."""

        def __init__(self, content: bytes, source: str) -> None:
            base.__init__(self, content)
            self.anchors = {}
            self._source = source
            self._limit = SizeLimit()
            self._depth = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            self._limit.count(None, self._source, self._depth)
            if not isinstance(event := self.peek_event(), yaml.AliasEvent):
                self.anchors.pop(event.anchor, None)  # YAML lets an anchor's name be used again.
            self._depth += 1
            node = super().compose_node(parent, index)
            self._depth -= 1
            return node

        def flatten_mapping(self, node: Any) -> None:
            merges = [pair for pair in node.value if pair[0].tag == _TAG + "merge"]
            own = [pair for pair in node.value if pair[0].tag != _TAG + "merge"]
            for key, _ in own:
                if not isinstance(key, yaml.ScalarNode):
                    problem = f"found a {key.id} as a key"
                    raise yaml.constructor.ConstructorError(None, None, problem, key.start_mark)
                if key.tag in _TYPED:
                    key.tag = _TAG + "str"  # A key is a name, even `2024.10` or `on`.
            node.value = merges[::-1] + own  # Of two `<<`, the first wins, as within one.
            super().flatten_mapping(node)
            node.value = list({key.value: (key, item) for key, item in node.value}.values())

    safe = yaml.SafeLoader.yaml_constructors
    Loader.yaml_constructors = {
        None: safe[None],  # Refuses every other tag.
        **dict.fromkeys((*_TYPED, *_TEXT), safe[_TAG + "str"]),
        **dict.fromkeys((_TAG + "seq", _TAG + "python/tuple"), safe[_TAG + "seq"]),
        _TAG + "map": safe[_TAG + "map"],
    }
    return Loader


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e5`, which YAML 1.1 takes for text and OmegaConf for a number."""


_EXPONENT = re.compile(r"^[-+]?[0-9][0-9_]*(?:\.[0-9_]*)?[eE][-+]?[0-9]+$")
_Dumper.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+0123456789"))


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, width=1_000_000)
