"""Gives a conversation the ids of its rendering, and marks the assistant's turns as targets."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import tokenizers

from olmo_resume.commands.prepare.conversations import (
    ASSISTANT,
    ROLES,
    Conversation,
    conversation_in,
    parse_arguments,
)
from olmo_resume.commands.prepare.encoded import Batch, Encoded, OmittedError, is_held_out
from olmo_resume.commands.prepare.masks import Masked, MaskingEncoder, by_offsets
from olmo_resume.commands.prepare.records import Row
from olmo_resume.commands.prepare.turns import Turns, any_of
from olmo_resume.data.chat_template import (
    DEFAULT,
    WITH_TOOLS,
    ChatTemplate,
    Message,
    RenderError,
    Templates,
)
from olmo_resume.data.tokenizer import Tokenizer, can_be_spelt
from olmo_resume.errors import DataError

# It is put inside whatever a message quotes of the template's tokens, until the turns are found.
_QUOTE = "\ud802"
_SPELT_QUOTE = ascii(_QUOTE)[1:-1]  # As a template prints it within a list or an object.
_WORD = re.compile(r"\w+")
_SUBSTANCE = ("content", "tool_calls", "function_calls", "reasoning_content")

_QUOTING = "quote the template's tokens, which stayed text: see --special-tokens"
_LOST_THINKING = "have thinking that the chat template leaves out"
_LOST_TOOLS = "list tools that the chat template leaves out"
_LOST_TEXT = "have text beside a tool call that the chat template leaves out"


class _Rendered(NamedTuple):
    stretches: list[str]  # Every second one is a target.
    has_quotes: bool
    held_out: bool


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Templates,
        validation: float,
        special_tokens: bool,
        today: date,
    ) -> None:
        self._tokenizer, self._validation = tokenizer, validation
        self._special_tokens = special_tokens
        self._turns = {
            name: Turns(
                ChatTemplate(source, tokenizer, today), tokenizer, needs_tools=name == WITH_TOOLS
            )
            for name, source in templates.items()
        }
        each = self._turns.values()
        self.closers = self._turns[DEFAULT].closers
        frames = {text.strip() for t in each for text in (*t.openers, *t.closers, *t.next_turns)}
        frames |= {token for turns in each for token in turns.framing}
        roles = tokenizer.named_tokens()
        frames |= {roles[key] for key in ("bos_token", "eos_token", "pad_token") if key in roles}
        frames = set(filter(can_be_spelt, frames - {""}))
        reserved = frames.union(filter(can_be_spelt, tokenizer.special))
        # The assistant may write special tokens, as for thinking, but none that frame a turn.
        self._in_answers = any_of(frames)
        self._in_others = any_of(reserved)
        key = uuid.uuid4().hex  # No id depends on it, and no text can quote it.
        self._hidden = {t: f"{key}{n}x" for t, n in tokenizer.added.items() if t in reserved}
        self._added = any_of(tokenizer.added)
        self._to_hide = any_of(self._hidden)
        self._roles = ROLES.union(*(_quoted_words(source) for source in templates.values()))
        tokenizer.backend.encode_special_tokens = False
        self._encoder = MaskingEncoder(tokenizer)

    def encode(self, rows: Sequence[Row]) -> Batch:
        batch, rendered = Batch(), []
        for row in rows:
            try:
                rendered.append((row, self._render(row, batch)))
            except OmittedError as error:
                batch.omit(error, row.where)
            except RecursionError:
                raise DataError(f"{row.where} is nested too deeply. Remove it.") from None
        try:
            found = self._tokenize([each for _, each in rendered])
        except Exception as error:  # The library raises nothing narrower.
            raise DataError(
                f"The tokenizer cannot encode a conversation from {rows[0].where} to "
                f"{rows[-1].where}: {error}. Use a tokenizer that covers it."
            ) from None
        for (row, each), (ids, mask) in zip(rendered, found, strict=True):
            if mask[1:].any():  # Nothing predicts the first.
                batch.documents.append(Encoded(ids, mask, each.held_out))
            else:
                batch.omit(OmittedError("none of its tokens is a target"), row.where)
        return batch

    def _tokenize(self, rendered: Sequence[_Rendered]) -> list[Masked]:
        plain = iter(self._encoder.encode([r.stretches for r in rendered if not r.has_quotes]))
        quoting = [each.stretches for each in rendered if each.has_quotes]
        spelt = iter(by_offsets(self._spelling, quoting) if quoting else ())
        return [next(spelt if each.has_quotes else plain) for each in rendered]

    @cached_property
    def _spelling(self) -> tokenizers.Tokenizer:
        """It knows the template's tokens only by their hidden names, and spells out their own."""
        return self._tokenizer.renamed(self._hidden)

    def _render(self, row: Row, batch: Batch) -> _Rendered:
        given = conversation_in(row)
        self._check_messages(given.messages)
        with_tools = "tools" in given.variables and WITH_TOOLS in self._turns
        turns = self._turns[WITH_TOOLS if with_tools else DEFAULT]
        if not turns.takes_arguments_as_text:
            parse_arguments(given.messages)
        quotes: list[str] = []
        messages = [
            _guarded(m, self._in_answers if m["role"] == ASSISTANT else self._in_others, quotes)
            for m in given.messages
        ]
        variables = given.variables and _guarded(given.variables, self._in_others, quotes)
        try:
            text = turns.template.render_marked(messages, variables)
        except RenderError as error:
            raise OmittedError("the chat template fails on it", example=str(error)) from None
        if quotes:
            text = text.replace(_SPELT_QUOTE, _QUOTE)
        stretches = turns.split(text, sum(m["role"] == ASSISTANT for m in messages))
        by_turn = not turns.template.marks_turns
        for remark in _check_shown(Conversation(messages, variables), stretches, by_turn=by_turn):
            batch.note(remark, row.where)
        stretches = _without_unweighted_turns(messages, stretches)
        has_quotes = not self._special_tokens and any(map(self._to_hide.match, quotes))
        if has_quotes:
            batch.note(_QUOTING, row.where)
            stretches = [self._added.sub(self._hide, each) for each in stretches]
        if quotes:
            stretches = [each.replace(_QUOTE, "") for each in stretches]
        return _Rendered(stretches, has_quotes, self._holds_out(given.messages))

    def _hide(self, token: re.Match[str]) -> str:
        return self._hidden.get(token[0], token[0])

    def _check_messages(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if message["role"] not in self._roles:
                raise OmittedError("it has an unknown role", example=ascii(message["role"]))
            # Its text may be under a key that the template would pass over in silence.
            if message.keys().isdisjoint((*_SUBSTANCE, "functions")):
                raise OmittedError('a message has no "content"')
        if not any(m["role"] == ASSISTANT and any(map(m.get, _SUBSTANCE)) for m in messages):
            raise OmittedError("it has no assistant turn, or only empty ones")

    def _holds_out(self, messages: Sequence[Message]) -> bool:
        if not self._validation:
            return False
        said = [[each["role"], each.get("content")] for each in messages]
        return is_held_out(json.dumps(said, default=str).encode(), self._validation)


def _quoted_words(source: str) -> list[str]:
    """What a template compares a role with. It may know roles of its own."""
    tests = re.findall(r"""role\W{0,2}\s*(?:==|\bin\b)\s*([\[(][^\])]*|["'][^"']*.)""", source)
    return [word for test in tests for word in re.findall(r"""["']([^"',]+)["']""", test)]


def _guarded(value: Any, reserved: re.Pattern[str], quotes: list[str]) -> Any:
    """A copy, in plain types, in which nothing `reserved` is whole. That is added to `quotes`."""
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise OmittedError("it has half of a \\u surrogate pair") from None
        cuts = [0]
        while found := reserved.search(value, cuts[-1]):  # One may hold another.
            quotes.append(found[0])
            cuts.append(found.start() + 1)
        if len(cuts) == 1:
            return value
        return _QUOTE.join(value[start:stop] for start, stop in pairwise([*cuts, len(value)]))
    if isinstance(value, dict):
        return {
            key if key in _SUBSTANCE or key == "role" else _guarded(key, reserved, quotes): (
                _guarded(each, reserved, quotes)
            )
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_guarded(each, reserved, quotes) for each in value]
    if isinstance(value, int | float | None):
        return value
    return _guarded(str(value), reserved, quotes)  # Such as a table's dates.


def _check_shown(conversation: Conversation, stretches: list[str], *, by_turn: bool) -> set[str]:
    """Leave it out unless each message is where it belongs. Return remarks on lesser losses."""
    answers = [m for m in conversation.messages if m["role"] == ASSISTANT]
    if by_turn and len(stretches) // 2 != len(answers):
        raise OmittedError("the chat template does not set off each of its assistant turns")
    context = "".join(stretches[::2] if by_turn else stretches)
    for message in conversation.messages:
        if message["role"] != ASSISTANT and not _shows(context, message.get("content")):
            reason = "the chat template leaves out one of its messages"
            raise OmittedError(reason, example=f"role {message['role']!a}")
    remarks = set()
    places = stretches[1::2] if by_turn else [context] * len(answers)
    for message, place in zip(answers, places, strict=True):
        thought, _, answer = message.get("content", "").rpartition("</think>")
        calls = message.get("tool_calls", ())
        if not all(_shows(place, call["function"].get("name")) for call in calls) or not _shows(
            place, message.get("function_calls")
        ):
            raise OmittedError("the chat template leaves out its tool calls")
        if not _shows(place, answer):
            if not calls:
                raise OmittedError("the chat template leaves out an assistant turn")
            remarks.add(_LOST_TEXT)
        thought = message.get("reasoning_content") or thought.replace("<think>", "")
        if thought and not _shows(place, thought):
            remarks.add(_LOST_THINKING)
    tools = conversation.variables.get("tools") or ()
    if not all(_shows(context, name) for name in _names_of(tools)):
        remarks.add(_LOST_TOOLS)
    return remarks


def _names_of(tools: Iterable[Mapping[str, Any]]) -> Iterable[object]:
    functions = (tool.get("function", tool) for tool in tools if isinstance(tool, dict))
    return (function.get("name") for function in functions if isinstance(function, dict))


def _shows(place: str, text: object) -> bool:
    if isinstance(text, dict | list):  # Such as a tool's result.
        return all(
            _shows(place, each) for each in (text.values() if isinstance(text, dict) else text)
        )
    if type(text) is int:
        text = str(text)
    if not isinstance(text, str) or text.strip() in place:
        return True
    words = _WORD.findall(text)  # A template may quote it as JSON, or change its line ends.
    return all(word in place for word in (*words[:8], *words[-8:]))


def _without_unweighted_turns(messages: Sequence[Message], stretches: list[str]) -> list[str]:
    """A turn with `"weight": 0` is there to be read, and not to be learned."""
    weights = [message.get("weight") for message in messages if message["role"] == ASSISTANT]
    if 0 not in weights:
        return stretches
    if len(weights) != len(stretches) // 2:
        raise OmittedError("it has weights, and the chat template's marks are not one a turn")
    for at, weight in zip(range(1, len(stretches), 2), weights, strict=True):
        if weight == 0:
            stretches[at - 1 : at + 1] = stretches[at - 1] + stretches[at], ""
    return stretches
