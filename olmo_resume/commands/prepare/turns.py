"""Finds the assistant's turns in a rendered conversation.

A template may mark them. If it does not, sample conversations show what it writes before a turn
and after one, and each conversation, rendered once, is searched for that. Rendering it turn by turn
would not do: many templates write a turn differently once it is not the last.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from olmo_resume.data.chat_template import CLOSE, OPEN, ChatTemplate, Message, RenderError
from olmo_resume.data.tokenizer import Tokenizer
from olmo_resume.errors import ConfigError

_MARKED = re.compile(f"{OPEN}(.*?){CLOSE}", re.DOTALL)
_ROLES = ("user", "assistant", "user", "assistant")
_WORDS = ("Aardvark", "Bittern", "Capybara", "Dugong")
_SAMPLE = [{"role": role, "content": word} for role, word in zip(_ROLES, _WORDS, strict=True)]
_ARGUMENT, _RESULT, _CALL_ID = "Egret", "Fulmar", "call00001"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": "look_up", "description": "Look it up", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for each of the texts, the longest first. With none, it matches nothing."""
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Turns:
    """How one template frames the assistant's turns."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, *, needs_tools: bool) -> None:
        self.template = template
        self.openers: list[str] = []  # A turn begins after one of these,
        self.closers: list[str] = []  # and ends with one of these; the first ends a last turn.
        self.next_turns: list[str] = []  # Where no token ends it, it ends before one of these.
        self.framing: set[str] = set()  # The tokens that the template writes around turns.
        self.takes_arguments_as_text = True  # Of a tool call, as JSON.
        self._special, self._eos = tokenizer.special, tokenizer.named_tokens().get("eos_token")
        self._added = any_of(token for token in tokenizer.added if token.strip())
        self._tools = _TOOLS if needs_tools else None
        reason = "it writes nothing of its own before and after them"
        try:
            self._learn_from_plain_turns()
        except RenderError as error:
            reason = f"it fails on a plain conversation of four turns ({error})"
        if not (template.marks_turns or (self.openers and (self.closers or self.next_turns))):
            raise ConfigError(
                f"Cannot find the assistant's turns with this chat template: {reason}. Put each "
                "between {% generation %} and {% endgeneration %} in a copy of the template, and "
                "name that, or another template, with --chat-template."
            )
        self._learn_from_a_tool_call()
        self._opener = any_of(self.openers)
        self._closer = any_of(self.closers)
        self._end = any_of(self.closers + self.next_turns)
        self._closer_ahead = re.compile(rf"\s*(?:{self._closer.pattern})")

    def split(self, text: str, turns: int) -> list[str]:
        """The text in stretches. The second, the fourth and so on are the assistant's."""
        return self._by_marks(text) if self.template.marks_turns else self._by_search(text, turns)

    def _by_marks(self, text: str) -> list[str]:
        stretches = [each.replace(OPEN, "").replace(CLOSE, "") for each in _MARKED.split(text)]
        for at in range(1, len(stretches), 2):  # Some leave the closing token out of the block.
            closer = self._closer_ahead.match(stretches[at + 1])
            if closer and not self._closer.search(stretches[at]):
                stretches[at] += closer[0]
                stretches[at + 1] = stretches[at + 1][closer.end() :]
        return stretches

    def _by_search(self, text: str, turns: int) -> list[str]:
        stretches, position = list[str](), 0
        while opener := self._opener.search(text, position):
            start = opener.end()
            end = self._end.search(text, opener.end())
            # Where it is the end of a user's turn that opens ours, the last of several counts.
            while later := self._opener.search(text, start, end.start() if end else len(text)):
                start = later.end()
            if end and end[0] in self.closers:
                stop = end.end()
            else:
                stop = start + len(text[start : end.start() if end else None].rstrip())
            if stop == start and not end:  # It asks for a further turn.
                break
            stretches += text[position:start], text[start:stop]
            position = stop
        stretches.append(text[position:])
        if len(stretches) // 2 > turns:  # Some write the thinking as a turn of its own.
            for at in reversed(range(2, len(stretches) - 1, 2)):
                if stretches[at].lstrip() in self.openers:
                    stretches[at - 1 : at + 2] = ["".join(stretches[at - 1 : at + 2])]
        return stretches

    def _gaps(
        self, messages: Sequence[Message], words: Sequence[str], **given: object
    ) -> list[str]:
        """What the template writes before, between and after these words of the messages."""
        rest, gaps = self.template.render(messages, **{"tools": self._tools} | given), []
        for word in words:
            gap, found, rest = rest.partition(word)
            if not found:
                raise RenderError("it leaves out a message")
            gaps.append(gap)
        return [*gaps, rest]

    def _learn_from_plain_turns(self) -> None:
        first, before, between, before_last, last = self._gaps(_SAMPLE, _WORDS)
        unasked = self._gaps(_SAMPLE[:1], _WORDS[:1])[1]
        asking = self._gaps(_SAMPLE[:1], _WORDS[:1], add_generation_prompt=True)[1]
        lead = self._shared_start(before, before_last, asking if asking != unasked else before)
        lead = re.split(r"<\W*think", lead)[0]  # Thinking is part of the turn.
        opener = lead.removeprefix(self._shared_start(lead, unasked)).lstrip() or lead.lstrip()
        self.openers = [opener] if opener else []
        # In a vocabulary that lacks the closing token, it is the text that follows every turn.
        in_words = self._shared_start(between, last).strip().partition("\n")[0]
        closers = [self._leading_token(gap) or in_words for gap in (last, between)]
        self.closers = list(filter(None, [closers[0] or last.strip(), closers[1]]))
        if not closers[1] and between.strip():
            self.next_turns = [between.strip()]
        elif not closers[1]:
            self.closers = []
        self.framing = {token for token in self._added.findall(first) if token in self._special}
        self.framing |= {*self._added.findall(lead + between + last)}

    def _learn_from_a_tool_call(self) -> None:
        with_object = self._gaps_of_a_call({"key": _ARGUMENT})
        with_text = self._gaps_of_a_call(json.dumps({"key": _ARGUMENT}))
        if with_object:
            self.takes_arguments_as_text = bool(with_text and with_text[0].endswith('{"key": "'))
        if not (gaps := with_object or with_text):
            return
        _, after_call, after_result, _ = gaps
        if not any(closer in after_call for closer in self.closers):
            self.closers += [t for t in self._added.findall(after_call) if t in self._special][:1]
        if not any(opener in after_result for opener in self.openers):
            self.openers += self._added.findall(after_result)[-1:]

    def _gaps_of_a_call(self, arguments: object) -> list[str] | None:
        function = {"name": _FUNCTION["name"], "arguments": arguments}
        call = {"type": "function", "id": _CALL_ID, "function": function}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        result: Message = {"role": "tool", "name": function["name"], "tool_call_id": _CALL_ID}
        messages = [_SAMPLE[0], calling, result | {"content": _RESULT}, _SAMPLE[3]]
        with suppress(RenderError):  # Many templates have no tool calls.
            return self._gaps(messages, (_ARGUMENT, _RESULT, _WORDS[3]), tools=_TOOLS)
        return None

    def _shared_start(self, *texts: str) -> str:
        """The words, signs and whole tokens with which all the texts begin."""
        units = (re.findall(rf"(?s){self._added.pattern}|\w+|.", text) for text in texts)
        shared = itertools.takewhile(lambda same: len(set(same)) == 1, zip(*units, strict=False))
        return "".join(same[0] for same in shared)

    def _leading_token(self, gap: str) -> str | None:
        """The token that follows a turn's text. Of several in a row, the EOS counts."""
        if not (run := re.match(rf"\s*((?:{self._added.pattern})+)", gap)):
            return None
        tokens = self._added.findall(run[1])
        return self._eos if self._eos in tokens else tokens[0]
