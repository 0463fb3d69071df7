"""Refuses token ids that mean one thing to the weights and another to their data."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat import known_tokenizer
from olmo_resume.compat.huggingface.reader import FORMAT as HUGGING_FACE
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.data.index import DataIndex
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import ConfigError, DataError


@dataclass
class TokenizerCheck:
    """Follows what the weights take ids for, from their origin through each stage's data.

    Its methods raise at a mismatch, or yield it as a warning under `tokenizer.on_mismatch`.
    """

    config: TrainConfig
    known: KnownTokenizer | None = None  # As a record or a model's own files show it.
    # The config that the weights were trained under. A name there counts if nothing is known.
    claimed: Mapping[str, Any] | None = None
    whose: str = ""  # Completes "... the tokenizer X".
    published: str | None = None  # The folder or hub name of a Hugging Face model.

    @classmethod
    def of_checkpoint(cls, config: TrainConfig, source: Source) -> "TokenizerCheck":
        known, whose = known_tokenizer.shown_by(source), f"{source.location} was trained with"
        published = source.location if source.format == HUGGING_FACE else None
        return cls(config, known, source.description.config, whose, published)

    @classmethod
    def of_same_data(cls, config: TrainConfig, source: Source) -> "TokenizerCheck":
        """For a checkpoint that goes on with its own files, whose name the config may correct."""
        if known_tokenizer.shown_by(source):
            return cls.of_checkpoint(config, source)
        return cls.of_new_model(config, None)

    @classmethod
    def of_new_model(cls, config: TrainConfig, published: str | None) -> "TokenizerCheck":
        """`published` is where its embeddings came from, if they are pretrained."""
        if published is None:
            return cls(config, None, config_to_dict(config), "tokenizer.identifier names")
        known = known_tokenizer.published_with(published)
        return cls(config, known, None, f"{published} was trained with", published)

    @cached_property
    def _claim(self) -> KnownTokenizer | None:
        return known_tokenizer.named_by(self.claimed) if self.claimed else None

    def against_name(self) -> Iterator[str]:
        """For files with no record, whose tokenizer only the config names."""
        settings = config_to_dict(self.config)
        name, before = (known_tokenizer.name_in(each or {}) for each in (settings, self.claimed))
        if name in (None, before, self.known and self.known.identifier):
            return
        if not (self.known or (_is_at_hand(name) and _is_at_hand(before))):
            return  # Two bare names are not worth the network.
        if named := known_tokenizer.named_by(settings):
            advice = (
                "Train on files that were made with the first, and name it as tokenizer.identifier."
            )
            for line in self._compare(named, "tokenizer.identifier is", advice):
                self.known = self.claimed = self._claim = None
                yield line
            if self.known and named.vocab_size > self.known.vocab_size:  # Tokens were appended.
                self.known = self.known.followed_by(named)

    def train_on(self, index: DataIndex, *, only_data: bool = False) -> Iterator[str]:
        """From here on the weights also know these files' tokens.

        If this is the `only_data` that they have met, its record counts before any name.
        """
        if (own := KnownTokenizer.recorded_in(index)) is None:
            return
        if self.known or not only_data:
            for line in self._compare(own, f"{own.file} was prepared with"):
                self.known = None
                yield line
        if self.known is None or own.vocab_size > self.known.vocab_size:
            self.whose = f"{own.file} was prepared with"
        self.known = self.known.followed_by(own) if self.known else own

    def score_on(self, index: DataIndex) -> Iterator[str]:
        if own := KnownTokenizer.recorded_in(index):
            yield from self._compare(own, f"{own.file} was prepared with")

    def score_tasks(self, config: TrainConfig) -> Iterator[str]:
        """Downstream tasks make their own ids, with `tokenizer.identifier`."""
        if all(each.type == "lm" for each in config.evaluators):
            return
        from olmo_resume.data.tokenizer import open_tokenizer

        name, size = config.tokenizer.identifier, config.model.vocab_size
        named = KnownTokenizer.of(open_tokenizer(name), name)
        advice = "The downstream scores would mean nothing. Name the first as tokenizer.identifier."
        yield from self._compare(named, "tokenizer.identifier is", advice)
        if not self.known and named.vocab_size != size:  # There is nothing else to tell by.
            raise ConfigError(
                f"The tokenizer {name} has {named.vocab_size:,} tokens, but model.vocab_size is "
                f"{size:,}. Downstream evaluators need the model's own: set tokenizer.identifier."
            )

    def note_on_name(self, index: DataIndex) -> Iterator[str]:
        """Training, `eval` and `export` go by the files' record, whatever the config names."""
        own = KnownTokenizer.recorded_in(index)
        name = known_tokenizer.name_in(settings := config_to_dict(self.config))
        if own and name != own.identifier and _is_at_hand(name):
            named = known_tokenizer.named_by(settings | {"model": {}})
            if named and own.disagreement(named):
                yield (
                    f"tokenizer.identifier is {name}, but {own.file} was prepared with another "
                    f"tokenizer, {own.identifier}. Name that one, or its copy {own.copy}."
                )

    def _compare(self, other: KnownTokenizer, source: str, advice: str = "") -> Iterator[str]:
        if not self.known and known_tokenizer.name_in(self.claimed or {}) == other.identifier:
            return
        name, fault = "in its vocab.json", None
        if ours := self.known or self._claim:
            name, fault = ours.identifier, ours.disagreement(other)
        elif self.published and (tokens := known_tokenizer.older_vocabulary(self.published)):
            fault = other.disagreement_with_tokens(tokens)
        if fault is None:
            return
        changed = "another version of " if name == other.identifier else ""
        problem = (
            f"{self.whose} the tokenizer {name}, and {source} {changed}{other.identifier}: {fault}."
        )
        if self.config.tokenizer.on_mismatch == "refuse":
            advice = advice or "Run `olmo-resume prepare` again, with one tokenizer for both."
            raise DataError(
                f"{problem} {advice} If the mismatch is meant, pass "
                "--tokenizer.on_mismatch=continue."
            )
        yield problem


def _is_at_hand(name: str | None) -> bool:
    return name is not None and (name == "bytes" or os.path.exists(os.path.expanduser(name)))
