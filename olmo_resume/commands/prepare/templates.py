"""Which chat template applies. Nothing of it is read or checked unless conversations turn up."""

import logging
from datetime import date
from functools import cached_property

import xxhash

from olmo_resume.commands.prepare.chats import ChatEncoder
from olmo_resume.commands.prepare.documents import FileRead
from olmo_resume.data.chat_template import (
    DEFAULT,
    WITH_TOOLS,
    Templates,
    load_templates,
    templates_of,
)
from olmo_resume.data.tokenizer import Tokenizer
from olmo_resume.errors import UserError

log = logging.getLogger(__name__)


class TemplateChoice:
    today: date  # What the template takes for the date. Set it before any conversation is met.

    def __init__(
        self,
        tokenizer: Tokenizer,
        name: str,
        chat_template: str | None,
        validation: float,
        special_tokens: bool,
    ) -> None:
        """`name` is the tokenizer's, and `chat_template` what the user gave, if anything."""
        self._tokenizer, self._name = tokenizer, name
        self._validation, self._special_tokens = validation, special_tokens
        self._given = None if chat_template is None else load_templates(chat_template, tokenizer)
        self.fingerprint = xxhash.xxh3_64_hexdigest(
            ascii((self._given, tokenizer.side_files())).encode()
        )

    def check_against(self, file: FileRead) -> None:
        """Refuse a template that is missing, unusable or not needed for this kind of file."""
        if file.holds == "conversations":
            if not (self._given or templates_of(self._tokenizer)):
                raise UserError(
                    f"{file.path} holds conversations, and the tokenizer {self._name} has no chat "
                    "template. Name one with --chat-template: a .jinja file, or the tokenizer of a "
                    "chat model. To take another field as plain text, name it with --text-field."
                )
            self._warn_if_no_token_closes()
        elif self._given:
            raise UserError(
                f"--chat-template is for conversations, and {file.path} holds {file.holds}. Leave "
                "it out, or name the field that has the messages with --text-field."
            )

    @cached_property
    def templates(self) -> Templates:
        found = self._given or templates_of(self._tokenizer)
        if DEFAULT not in found:
            raise UserError(
                f"None of the chat templates ({', '.join(found)}) is the default. Name one with "
                "--chat-template."
            )
        return found

    @cached_property
    def encoder(self) -> ChatEncoder:
        used = {
            name: text for name, text in self.templates.items() if name in (DEFAULT, WITH_TOOLS)
        }
        return ChatEncoder(
            self._tokenizer, used, self._validation, self._special_tokens, self.today
        )

    def closing_id(self, eos_id: int) -> int:
        """The token that ends a last turn, at which a model has to stop. Or else `eos_id`."""
        closers = self.encoder.closers
        return self._tokenizer.added.get(closers[0], eos_id) if closers else eos_id

    def _warn_if_no_token_closes(self) -> None:
        closers, tokenizer = self.encoder.closers, self._tokenizer
        if not any(tokenizer.backend.token_to_id(text) is not None for text in closers):
            log.warning(
                "The chat template ends a turn with %s, so generation will not stop there.",
                f"{closers[0]!a}, which is not one token here" if closers else "no token",
            )
