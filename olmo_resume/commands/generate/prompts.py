"""What is continued, a text or a chat, and its ids."""

import json
from pathlib import Path

from olmo_resume.commands.prepare.conversations import (
    Conversation,
    conversation_in,
    parse_arguments,
)
from olmo_resume.commands.prepare.encoded import OmittedError
from olmo_resume.commands.prepare.records import CHATS, Row
from olmo_resume.commands.prepare.turns import Turns
from olmo_resume.data.chat_template import (
    DEFAULT,
    WITH_TOOLS,
    ChatTemplate,
    RenderError,
    templates_of,
)
from olmo_resume.data.tokenizer import Tokenizer
from olmo_resume.errors import UserError

Prompt = str | Conversation

_FORM = 'Write a list such as [{"role": "user", "content": "Hello"}].'


def read_prompt(
    text: str | None, *, chat: bool, system: str | None, messages: Path | None
) -> Prompt:
    prompt: Prompt = text or ""
    if chat or system is not None or messages:
        prompt = _read_chat(messages) if messages else Conversation([], {})
        if system is not None:
            prompt.messages.insert(0, {"role": "system", "content": system})
        if text is not None:
            prompt.messages.append({"role": "user", "content": text})
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeError:
        raise UserError("The prompt is not valid UTF-8. Convert it.") from None
    return prompt


def _read_chat(path: Path) -> Conversation:
    """A list of messages, or a record as `prepare` reads it."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). {_FORM}") from None
    fields = content if isinstance(content, dict) else {CHATS[0]: content}
    if (key := next(filter(fields.get, CHATS), None)) is None:
        raise UserError(f"{path} holds no messages. {_FORM}")
    try:
        found = conversation_in(Row("conversations", key, fields, str(path)))
    except OmittedError as error:
        raise UserError(
            f"The chat in {path} cannot be continued: {error.reason}. Change it."
        ) from None
    for number, message in enumerate(found.messages, 1):
        if "content" not in message and "tool_calls" not in message:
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


def _rendered(chat: Conversation, tokenizer: Tokenizer) -> str:
    """As `prepare` would, so that the model meets what it was trained on."""
    templates = templates_of(tokenizer)
    with_tools = "tools" in chat.variables and WITH_TOOLS in templates
    if (source := templates.get(WITH_TOOLS if with_tools else DEFAULT)) is None:
        raise UserError(
            "The model's tokenizer has no chat template. Give a plain --prompt, or name a copy of "
            "the tokenizer that has one with --tokenizer."
        )
    template = ChatTemplate(source, tokenizer)
    has_calls = any("tool_calls" in message for message in chat.messages)
    if has_calls and not Turns(template, tokenizer, needs_tools=with_tools).takes_arguments_as_text:
        parse_arguments(chat.messages)
    try:
        return template.render(chat.messages, **chat.variables | {"add_generation_prompt": True})
    except RenderError as error:
        raise UserError(f"The chat template refuses this chat: {error}. Change it.") from None
