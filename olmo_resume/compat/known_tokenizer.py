"""Which tokenizer a checkpoint's weights were trained with, as far as anything says."""

import logging
import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import msgspec

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.huggingface.hub import is_hub_name
from olmo_resume.compat.huggingface.reader import FORMAT as HUGGING_FACE
from olmo_resume.compat.stored import Span, reading
from olmo_resume.config.sections import TokenizerConfig
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import OlmoResumeError, UserError
from olmo_resume.model.custom.huggingface import FROM_TRANSFORMERS
from olmo_resume.storage import hub, remote
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)

MOST_SPARE_IDS = 1023  # Configs round a vocabulary up, but no further.


def shown_by(source: Source) -> KnownTokenizer | None:
    """The one that the checkpoint records, or that lies beside a Hugging Face model."""
    if source.format == HUGGING_FACE:
        return published_with(source.location)
    return KnownTokenizer.recorded_in(source.description.data_index)


def published_with(place: str) -> KnownTokenizer | None:
    """The tokenizer in a model's folder or repository. An outage is an error."""
    return _read(place, UserError)


def older_vocabulary(place: str) -> dict[int, str]:
    """The tokens in a model's vocab.json, which is all that some have. Empty if there is none."""
    if is_hub_name(place):
        place = str(hub.Snapshot.of(place, "config.json").optional("vocab.json") or "")
    else:
        place = remote.join(place, "vocab.json")
    if not (place and remote.exists(place)):
        return {}
    with reading(place):
        numbers = msgspec.json.decode(Span.of_file(place).read(), type=dict[str, int])
    return {number: token for token, number in numbers.items()}


def name_in(config: Mapping[str, Any]) -> str | None:
    """The tokenizer that a config names, or else that of its pretrained model.

    A saved config holds the default whether or not anybody chose it, so that names none.
    """
    name = (config.get("tokenizer") or {}).get("identifier")
    return pretrained_in(config) if name in (None, TokenizerConfig.identifier) else name


def pretrained_in(config: Mapping[str, Any]) -> str | None:
    custom = (config.get("model") or {}).get("custom") or {}
    args = (custom.get("args") or {}) if custom.get("name") == FROM_TRANSFORMERS else {}
    return args.get("name") if args.get("pretrained") else None


def named_by(config: Mapping[str, Any]) -> KnownTokenizer | None:
    """The one that a config names, if that can be read and has the size of its model's."""
    found = _read(name, OlmoResumeError) if (name := name_in(config)) else None
    if found is None or name == pretrained_in(config):
        return found
    model = config.get("model") or {}
    size = model.get("vocab_size") or model.get("embedding_size") or found.vocab_size
    rows = model.get("embedding_size") or size
    return found if size - MOST_SPARE_IDS <= found.vocab_size <= rows else None


def _read(place: str, passed_over: type[OlmoResumeError]) -> KnownTokenizer | None:
    if not find_spec("tokenizers"):
        return None
    from olmo_resume.data.tokenizer import open_tokenizer

    path = remote.local_path(place)
    try:
        tokenizer = open_tokenizer(place)
    except passed_over as error:
        log.info("No ids are compared with those of %s. %s", redact(place), error)
        return None
    lasting = os.path.abspath(path) if path and os.path.exists(path) else redact(place)
    return KnownTokenizer.of(tokenizer, lasting)
