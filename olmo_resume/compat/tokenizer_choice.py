"""Which tokenizer goes into a Hugging Face export."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat import known_tokenizer
from olmo_resume.compat.huggingface.reader import FORMAT as HUGGING_FACE
from olmo_resume.config import ModelConfig
from olmo_resume.data.tokenizer import Tokenizer, on_disk, open_tokenizer
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import ConfigError, OlmoResumeError, UserError
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)

_ADVICE = "Name a tokenizer.json or a hub model with --tokenizer."


def choose_tokenizer(
    source: Source, model: ModelConfig, identifier: str | None = None, *, force: bool = False
) -> Tokenizer:
    """The one named, or the one that the checkpoint records, or its config's.

    It gets the chat template that the weights were trained with. With `force`, the one named need
    not be the one that they were trained with, and keeps its own template.
    """
    tokenizer = _choose(source, model, identifier, force=force)
    known = None if source.format == HUGGING_FACE else known_tokenizer.shown_by(source)
    if known and known.chat_templates and not (identifier and force):
        tokenizer.replace_chat_templates(known.chat_templates)
    return tokenizer


def _choose(
    source: Source, model: ModelConfig, identifier: str | None, *, force: bool
) -> Tokenizer:
    if identifier:
        tokenizer = open_tokenizer(identifier)
        known = known_tokenizer.shown_by(source)
        if known and (fault := _fault(tokenizer, identifier, known, model)):
            problem = (
                f"{redact(source.location)} was trained with the tokenizer {known.identifier}, "
                f"and --tokenizer is {redact(identifier)}: {fault}."
            )
            if not force:
                raise UserError(f"{problem} Leave out --tokenizer, or pass --force if it is meant.")
            log.warning("%s", problem)
        if not known or tokenizer.vocab_size > known.vocab_size:
            _refuse_if_too_large(tokenizer, model)
        return tokenizer
    if source.format == HUGGING_FACE:
        return _own(source.location)
    if known := known_tokenizer.shown_by(source):
        return _recorded(source, known, model)
    if (name := known_tokenizer.name_in(source.description.config)) is None:
        raise UserError(
            f"{redact(source.location)} does not say which tokenizer it was trained with. {_ADVICE}"
        )
    tokenizer = _own(name)
    if model.vocab_size - tokenizer.vocab_size > known_tokenizer.MOST_SPARE_IDS:
        raise UserError(
            f"The run's config names the tokenizer {redact(name)}, which has "
            f"{tokenizer.vocab_size:,} tokens, and the model {model.vocab_size:,}. {_ADVICE}"
        )
    _refuse_if_too_large(tokenizer, model)
    return tokenizer


def _own(name: str) -> Tokenizer:
    try:
        return open_tokenizer(name)
    except UserError as error:
        raise UserError(f"Cannot load the run's own tokenizer. {error}\n{_ADVICE}") from None


def _fault(
    tokenizer: Tokenizer, name: str, known: KnownTokenizer, model: ModelConfig
) -> str | None:
    if found := known.disagreement(KnownTokenizer.of(tokenizer, name)):
        return found
    if (lacking := min(known.vocab_size, model.embedding_rows) - tokenizer.vocab_size) > 0:
        return f"it lacks the last {lacking:,} token(s)"
    return None


def _refuse_if_too_large(tokenizer: Tokenizer, model: ModelConfig) -> None:
    if tokenizer.vocab_size > model.embedding_rows:
        raise ConfigError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{model.embedding_rows:,} embeddings. Name the tokenizer that made the training data "
            "with --tokenizer."
        )


def _recorded(source: Source, known: KnownTokenizer, model: ModelConfig) -> Tokenizer:
    """Of the copies that can be found, the one that fits the model and has most settings."""
    config = source.description.config
    published = source.description.environment.get("published_model")
    start = known_tokenizer.pretrained_in(config) or published
    named = known_tokenizer.name_in(config)
    # The config's own comes first, as it may have gained a chat template.
    is_nearby = named and (named in (start, config.get("load_path")) or on_disk(named))
    found = list(_agreeing(known, [named if is_nearby else None, known.copy, start]))
    least = min(known.vocab_size, model.embedding_rows)
    if not any(each.vocab_size >= least for each in found):
        found += _agreeing(known, [known.identifier])
    if not (whole := [each for each in found if each.vocab_size >= least]):
        copy = f", as has its copy in {known.copy}" if known.copy else ""
        raise UserError(
            f"The run was trained with the tokenizer {known.identifier}, which is gone or has "
            f"changed{copy}. {_ADVICE}"
        )
    # One that has gained tokens since would give ids that the model has never seen.
    chosen = min(whole, key=lambda t: (t.vocab_size > known.vocab_size, _lack_of_settings(t)))
    donor = min(found, key=_lack_of_settings)
    if chosen.side_files() or not donor.side_files() or donor.vocab_size > chosen.vocab_size:
        return chosen
    # Tokens were appended to a bare tokenizer.json, so the model's own settings still hold.
    if donor.backend.post_processor:
        chosen.backend.post_processor = donor.backend.post_processor
    return Tokenizer(chosen.backend, donor.folder)


def _agreeing(known: KnownTokenizer, places: list[str | None]) -> Iterator[Tokenizer]:
    for place in dict.fromkeys(filter(None, places)):
        with suppress(OlmoResumeError):
            tokenizer = open_tokenizer(place)
            if known.disagreement(KnownTokenizer.of(tokenizer, place)) is None:
                yield tokenizer


def _lack_of_settings(tokenizer: Tokenizer) -> tuple[bool, bool]:
    names = (*tokenizer.side_files(), *tokenizer.settings)
    return not any("chat_template" in name for name in names), not names
