"""Chat templates: where they are found, and their rendering, which is that of `transformers`."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.errors import ConfigError, machine_fault

Message = dict[str, Any]  # As a template takes it: a role, and whatever keys the template reads.
Templates = dict[str, str]  # Their sources, by name.

DEFAULT, WITH_TOOLS = "default", "tool_use"
# Around each {% generation %} block. They are halves of surrogate pairs, which no valid text holds.
OPEN, CLOSE = "\ud800", "\ud801"
_DICT_ATTRIBUTES = frozenset(dir(dict))


class RenderError(ConfigError):
    """A template has refused a conversation, or failed on it."""


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        first, last = (nodes.Output([nodes.TemplateData(mark)]) for mark in (OPEN, CLOSE))
        return nodes.Scope([first, *body, last]).set_lineno(line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` would first fail as an attribute, which takes much of a rendering's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _as_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class ChatTemplate:
    """One template, with the names of a tokenizer's special tokens. It runs in Jinja's sandbox."""

    def __init__(self, source: str, tokenizer: Tokenizer, today: date | None = None) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _as_json
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=(today or date.today()).strftime
        )
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"Line {error.lineno} of the chat template is not valid Jinja: {error.message} "
                "Mend it, or name another template."
            ) from None
        self.source = source
        self.marks_turns = any(
            text.data == OPEN for text in sandbox.parse(source).find_all(nodes.TemplateData)
        )
        self._variables = {"tools": None, "documents": None} | tokenizer.named_tokens()

    def render(self, messages: Sequence[Message], **variables: object) -> str:
        """`variables` are such as `tools` and `add_generation_prompt`."""
        return self.render_marked(messages, variables).replace(OPEN, "").replace(CLOSE, "")

    def render_marked(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        """With OPEN and CLOSE around what the template marks as the assistant's."""
        given = {**self._variables, "add_generation_prompt": False, **variables}
        try:
            return self._template.render(given, messages=messages)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise machine_fault(error) or RenderError(str(error)[:200]) from None


def prints_the_date(templates: Templates) -> bool:
    return any("strftime_now" in source for source in templates.values())


def templates_of(tokenizer: Tokenizer) -> Templates:
    """Those that `transformers` would find: in files of their own, or else in the settings."""
    files = tokenizer.side_files()
    found = {
        Path(name).stem if "/" in name else DEFAULT: _decoded(content, name)
        for name, content in files.items()
        if name.endswith(".jinja")
    }
    found = found or _named(tokenizer.settings.get("chat_template"), "tokenizer_config.json")
    if not found and (content := files.get(name := "chat_template.json")):
        return _in_json(_decoded(content, name), name)
    return found


def load_templates(given: str, tokenizer: Tokenizer) -> Templates:
    """A template's own text, a file, the name of one of the tokenizer's, or another tokenizer."""
    if "{{" in given:
        return {DEFAULT: given}
    if (path := Path(given).expanduser()).is_file() and path.name != "tokenizer.json":
        text = _decoded(path.read_bytes(), given)
        found = _in_json(text, given) if path.suffix == ".json" else {DEFAULT: text}
    elif given in (own := templates_of(tokenizer)):
        found = {DEFAULT: own[given]}
    elif (path / "chat_template.jinja").is_file() and not (path / "tokenizer.json").exists():
        found = load_templates(str(path / "chat_template.jinja"), tokenizer)
    elif path.suffix in (".jinja", ".jinja2", ".j2", ".txt"):
        raise ConfigError(f"There is no chat template at {given}. Check the path.")
    else:
        found = templates_of(load_tokenizer(given))
    if not found:
        raise ConfigError(
            f"{given} has no chat template. Name a .jinja file, or the tokenizer of a chat model."
        )
    return found


def _decoded(content: bytes, name: str) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise ConfigError(f"The chat template {name} is not Unicode. Save it as UTF-8.") from None


def _in_json(text: str, name: str) -> Templates:
    try:
        return _named(json.loads(text).get("chat_template"), name)
    except (ValueError, AttributeError):
        raise ConfigError(f"{name} is not a JSON object. Copy it again.") from None


def _named(setting: Any, name: str) -> Templates:
    if not setting or isinstance(setting, str):
        return {DEFAULT: setting} if setting else {}
    try:
        pairs = setting.items() if isinstance(setting, dict) else map(_pair, setting)
        return {str(key): str(source) for key, source in pairs}
    except (TypeError, KeyError):
        raise ConfigError(
            f"chat_template in {name} is neither a template nor a list of named ones. Mend it."
        ) from None


def _pair(entry: Mapping[str, str]) -> tuple[str, str]:
    return entry["name"], entry["template"]
