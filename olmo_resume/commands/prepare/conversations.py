"""Turns a record's conversation, in any of the usual notations, into messages for a template."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from olmo_resume.commands.prepare.encoded import OmittedError
from olmo_resume.commands.prepare.records import (
    COMPLETIONS,
    PROMPT,
    SYSTEM,
    Repeating,
    Row,
    list_in,
    unpacked,
)
from olmo_resume.data.chat_template import Message
from olmo_resume.errors import DataError

ASSISTANT = "assistant"
ROLES = frozenset(
    (ASSISTANT, "user", "system", "developer", "tool", "function", "ipython", "environment")
)
_OTHER_NAMES = {
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_THINKING = ("reasoning_content", "thinking", "reasoning")
_TRAINS = ("train", "training", "loss")  # Other trainers' words for a weight of 1 or 0.


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # For the template, such as its tools.


def conversation_in(row: Row) -> Conversation:
    if row.key in COMPLETIONS and PROMPT in row.fields:
        listed = [*_side(row, PROMPT, "user"), *_side(row, row.key, ASSISTANT)]
    elif isinstance(listed := list_in(row, row.key), dict):
        if not all(isinstance(values, list) for values in listed.values()):
            raise _malformed(row, f'"{row.key}" is not a list of messages')
        rows = zip(*listed.values(), strict=False)
        listed = [dict(zip(listed, values, strict=True)) for values in rows]
    if not isinstance(listed, list):
        raise _malformed(row, f'"{row.key}" is not a list of messages')
    messages = [_message(each, row) for each in listed]
    stated = (row.fields.get(key) for key in SYSTEM)
    system = next((each for each in stated if isinstance(each, str | list) and each), None)
    if system and all(each["role"] != "system" for each in messages):
        messages.insert(0, _message({"role": "system", "content": system}, row))
    variables = list_in(row, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise _malformed(row, '"chat_template_kwargs" is not an object')
    if tools := _objects(row.fields.get("tools"), "tools", row) or _older_tools(row):
        variables = variables | {"tools": tools}
    return Conversation(messages, variables)


def parse_arguments(messages: Sequence[Message]) -> None:
    """OpenAI's format has them as a string of JSON, which most templates would quote again."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            if isinstance(arguments := call["function"].get("arguments"), str):
                with suppress(ValueError):
                    call["function"]["arguments"] = json.loads(arguments or "{}")


def _older_tools(row: Row) -> list[dict[str, Any]]:
    """OpenAI's `functions`. A field of that name may also be about something else."""
    functions = row.fields.get("functions")
    return [
        each if "function" in each else {"type": "function", "function": each}
        for each in (functions if isinstance(functions, list) else ())
        if isinstance(each, dict) and ("name" in each or "function" in each)
    ]


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # As pandas has it.


def _side(row: Row, key: str, role: str) -> list[Any]:
    """A prompt or a completion: a text, or a list of messages."""
    value = row.fields[key]
    if isinstance(value, str) and value.startswith(('[{"role"', "[{'role'", '[{"content"')):
        value = unpacked(value, key, row.where)
    if isinstance(value, int | float):  # Such as the answer to a sum.
        value = "" if _is_null(value) else str(value)
    if not value:
        raise OmittedError(f"its {key} is empty")
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(given: object, row: Row) -> Message:
    if isinstance(given, str):
        given = unpacked(given, row.key, row.where)
    if not isinstance(given, dict):
        raise _malformed(row, f"a message is not an object, but {repr(given)[:40]}")
    if isinstance(given, Repeating):
        raise _malformed(row, f"a message gives {min(given.twice)[:40]!a} twice")
    message = {key: value for key, value in given.items() if not _is_null(value)}
    if "role" not in message and "from" in message:  # ShareGPT's names.
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if not isinstance(role := message.get("role"), str):
        raise _malformed(row, 'a message has neither a "role" nor a "from"')
    if role not in ROLES:
        name = role.strip().lower()
        message["role"] = name if name in ROLES else _OTHER_NAMES.get(name, role)
    if role == "function_call":
        message["tool_calls"], message["content"] = message.get("content"), ""
    if len(message) > 2 or not isinstance(message.get("content"), str):
        _settle_extras(message, row)
    return message


def _settle_extras(message: Message, row: Row) -> None:
    """Put the content, thinking and tool calls into the one form that all templates read."""
    content = message.get("content")
    if isinstance(content, int | float):
        message["content"] = str(content)
    elif isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        _join_parts(message, content)
    elif isinstance(content, list | dict) and message["role"] in (ASSISTANT, "user", "system"):
        raise _malformed(row, "a message's content is neither a string nor a list of typed parts")
    if (thinking := next((message[key] for key in _THINKING if key in message), None)) is not None:
        message["reasoning_content"] = thinking
        message.setdefault("thinking", thinking)
    if message["role"] == ASSISTANT:
        _settle_weight(message)
    older = message.pop("function_call", None)
    if calls := _objects(message.pop("tool_calls", None) or older, "tool_calls", row):
        message["tool_calls"] = [
            call if "function" in call else {"type": "function", "function": call} | _id_of(call)
            for call in calls
        ]
        if not all(isinstance(call["function"], dict) for call in message["tool_calls"]):
            raise _malformed(row, 'the "function" of a tool call is not an object')


def _settle_weight(message: Message) -> None:
    if any(message.get(key) is False for key in _TRAINS):
        message["weight"] = 0
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise OmittedError('a turn has a "weight" other than 0 or 1', example=ascii(weight)[:40])


def _id_of(call: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": call["id"]} if "id" in call else {}


def _join_parts(message: Message, parts: list[dict[str, Any]]) -> None:
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for part in parts:
        kind = str(part["type"])
        if kind not in texts or not isinstance(text := part.get(kind, part.get("text")), str):
            raise OmittedError("a message has a part that is not text", example=kind)
        texts[kind].append(text)
    message["content"] = "".join(texts["text"])
    if texts["thinking"]:
        message["reasoning_content"] = "".join(texts["thinking"])


def _objects(value: object, key: str, row: Row) -> list[dict[str, Any]]:
    """A list of objects, or one alone. The list, or each object, may be a string of JSON."""
    if isinstance(value, str):
        value = unpacked(value, key, row.where) if value.strip() else None
    listed: list[Any] = value if isinstance(value, list) else [value] if value else []
    found = [unpacked(each, key, row.where) if isinstance(each, str) else each for each in listed]
    if not all(isinstance(each, dict) for each in found):
        raise _malformed(row, f'"{key}" is not a list of objects')
    return found


def _malformed(row: Row, fault: str) -> DataError:
    return DataError(
        f"{row.where}: {fault}. Write a conversation as a list of messages such as "
        '{"role": "user", "content": "..."}, or remove the record.'
    )
