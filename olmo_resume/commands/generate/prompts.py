"""What is continued, a text or a chat, and its ids."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olmo_resume.errors import UserError

if TYPE_CHECKING:
    from olmo_resume.data.tokenizer import Tokenizer

Message = dict[str, Any]
Prompt = str | list[Message]

_FORM = 'Write a list such as [{"role": "user", "content": "Hello"}].'


def read_prompt(
    text: str | None, *, chat: bool, system: str | None, messages: Path | None
) -> Prompt:
    prompt: Prompt = text or ""
    if chat or system is not None or messages:
        prompt = [] if system is None else [{"role": "system", "content": system}]
        prompt += _read_messages(messages) if messages else []
        prompt += [] if text is None else [{"role": "user", "content": text}]
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeError:
        raise UserError("The prompt is not valid UTF-8. Convert it.") from None
    return prompt


def _read_messages(path: Path) -> list[Message]:
    """A list of them, or a record with `messages`, as `prepare` reads."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). {_FORM}") from None
    found = content.get("messages") if isinstance(content, dict) else content
    if not (isinstance(found, list) and found):
        raise UserError(f"{path} holds no messages. {_FORM}")
    for number, message in enumerate(found, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise UserError(f"Message {number} of {path} has no role. {_FORM}")
        if message.get("content") is None and not message.get("tool_calls"):
            raise UserError(f"Message {number} of {path} has no content. {_FORM}")
    return found


def encode(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    """As `transformers` does: a text gets any BOS of the tokenizer's, and a chat its template's."""
    is_text = isinstance(prompt, str)
    text = prompt if isinstance(prompt, str) else _rendered(prompt, tokenizer)
    tokenizer.backend.encode_special_tokens = False
    try:
        return tokenizer.backend.encode(text, add_special_tokens=is_text).ids
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"The tokenizer cannot encode the prompt: {error}. Change it.") from None


def _rendered(messages: list[Message], tokenizer: Tokenizer) -> str:
    from olmo_resume.data.chat_template import DEFAULT, ChatTemplate, RenderError, templates_of

    if (source := templates_of(tokenizer).get(DEFAULT)) is None:
        raise UserError(
            "The model's tokenizer has no chat template. Give a plain --prompt, or name a copy of "
            "the tokenizer that has one with --tokenizer."
        )
    try:
        return ChatTemplate(source, tokenizer).render(messages, add_generation_prompt=True)
    except RenderError as error:
        raise UserError(f"The chat template refuses this chat: {error}. Change it.") from None
