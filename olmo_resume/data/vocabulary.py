"""What token ids mean, in the short form that records and checkpoints hold.

Two tokenizers agree if every id that both have is the same token in each. So one may have tokens
appended to the other's. Those with the same words must also split a text in the same way.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from olmo_resume.data.index import DataIndex
from olmo_resume.errors import OlmoResumeError, require

if TYPE_CHECKING:
    from olmo_resume.data.tokenizer import Tokenizer


class Vocabulary(msgspec.Struct, frozen=True):
    words: int  # The ids below it are those of the tokenizer's model.
    words_hash: str
    splits_hash: str  # Of the ids of sample texts, with no added token.
    added: list[str | None]  # The tokens of the ids from `words` on.


class KnownTokenizer(msgspec.Struct, frozen=True, kw_only=True):
    """The tokenizer that some token files were made with, or some weights were trained with."""

    identifier: str  # A name, or an absolute path.
    fingerprint: str
    vocab_size: int
    vocabulary: Vocabulary | None = None  # Without it, its tokenizer.json is read to compare it.
    copy: str | None = None  # The folder in which `prepare` kept it.
    file: str | None = None  # One of the token files.
    eos_ids: list[int] = []  # What ends their documents.
    chat_templates: dict[str, str] = {}  # Those of the latest chats among them, by name.

    @classmethod
    def of(cls, tokenizer: Tokenizer, identifier: str) -> KnownTokenizer:
        return cls(
            identifier=tokenizer.on_hub or identifier,
            fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            vocabulary=tokenizer.vocabulary,
        )

    @classmethod
    def recorded_in(cls, index: DataIndex) -> KnownTokenizer | None:
        return msgspec.convert(index.tokenizer, cls) if index.tokenizer else None

    def plain(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def followed_by(self, later: KnownTokenizer) -> KnownTokenizer:
        """What weights know after training with this one and then another that agrees with it."""
        wider = later if later.vocab_size >= self.vocab_size else self
        templates = later.chat_templates or self.chat_templates
        return msgspec.structs.replace(wider, eos_ids=later.eos_ids, chat_templates=templates)

    def disagreement(self, other: KnownTokenizer) -> str | None:
        """Why the two cannot be used together, if they cannot."""
        if self.fingerprint == other.fingerprint:
            return None
        ours = self._vocabulary()
        theirs = other._vocabulary()
        if ours and theirs and ours.words == theirs.words:
            return _difference(ours, theirs)
        # The longer one's own file shows whether it begins with the other.
        shorter, longer = sorted((self, other), key=lambda each: each.vocab_size)
        short, long = (ours, theirs) if shorter is self else (theirs, ours)
        if short and long and short.words > long.words:
            (shorter, longer), short = (longer, shorter), long
        if (tokenizer := longer.open()) is None:
            return f"they differ, and {longer.identifier} is gone or has changed since"
        if short:
            return _difference(short, tokenizer.vocabulary_of(short.words), same_words=False)
        if tokenizer.cut_to(shorter.vocab_size).fingerprint != shorter.fingerprint:
            return _OTHER_IDS
        return None

    def disagreement_with_tokens(self, tokens: Mapping[int, str]) -> str | None:
        """The same for a bare vocabulary, which says nothing of how a text is split."""
        if (tokenizer := self.open()) is None:
            return None
        own = tokenizer.backend.id_to_token
        differs = any(own(number) not in (None, token) for number, token in tokens.items())
        return _OTHER_IDS if differs else None

    def _vocabulary(self) -> Vocabulary | None:
        if self.vocabulary is None and (tokenizer := self.open()):
            return tokenizer.vocabulary
        return self.vocabulary

    def open(self) -> Tokenizer | None:
        """The very tokenizer, from its copy or by its name, if it is still there."""
        require("Reading a tokenizer", "tokenizers", "tokenizers")
        from olmo_resume.data.tokenizer import open_tokenizer

        for place in filter(None, (self.copy, self.identifier)):
            with suppress(OlmoResumeError, OSError):
                found = open_tokenizer(place, settings=self.vocabulary is not None)
                if found.fingerprint == self.fingerprint:
                    return found
        return None


_OTHER_IDS = "their ids mean different things"


def _difference(one: Vocabulary, other: Vocabulary, *, same_words: bool = True) -> str | None:
    if one.words_hash != other.words_hash:
        return _OTHER_IDS
    pairs = zip(one.added, other.added, strict=False)
    for number, (ours, theirs) in enumerate(pairs, one.words):
        if None not in (ours, theirs) and ours != theirs:
            return f"{_OTHER_IDS}: {number} is {ours!a} in one and {theirs!a} in the other"
    if same_words and one.splits_hash != other.splits_hash:
        return "they have the same tokens, but split a text differently"
    return None
