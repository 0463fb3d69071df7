"""From a prompt to its continuation, with the tokenizer and the stop ids that an export has."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from olmo_resume.commands.generate.models import Model, ModelChoice, open_model
from olmo_resume.commands.generate.prompts import Prompt, encode
from olmo_resume.commands.generate.sampling import Sampling
from olmo_resume.compat.huggingface.settings import token_ids
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.errors import UserError
from olmo_resume.storage import hub

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Continuation:
    prompt_ids: list[int]
    ids: list[int]
    stopped: bool  # Whether the last of `ids` is a stop id. The texts leave that out.
    text: str
    with_prompt: str  # Decoded as one, since some tokenizers drop a text's first space.


@hub.one_commit_each()
def generate(choice: ModelChoice, prompt: Prompt, sampling: Sampling) -> Continuation:
    with tempfile.TemporaryDirectory(prefix="olmo-generate-") as scratch:
        folder = Path(scratch)
        with _without_the_exports_remarks():
            model = open_model(choice, folder)
        tokenizer = _tokenizer(folder)
        usual = _read(folder / "generation_config.json")
        stops = token_ids(usual.get("eos_token_id"))
        prompt_ids = encode(prompt, tokenizer) or stops[:1]  # A document begins after an EOS.
    _check(prompt_ids, model)
    penalty = sampling.repetition_penalty or float(usual.get("repetition_penalty") or 1)
    ids = model.continue_ids(prompt_ids, replace(sampling, repetition_penalty=penalty), stops)
    stopped = ids[-1] in stops
    if model.length and (total := len(prompt_ids) + len(ids)) > model.length + 1:
        log.warning("The text has %d tokens, and the model was made for %d.", total, model.length)
    words = ids[:-1] if stopped else ids
    return Continuation(
        prompt_ids=prompt_ids,
        ids=ids,
        stopped=stopped,
        text=tokenizer.decode(words),
        with_prompt=tokenizer.backend.decode(prompt_ids + words, skip_special_tokens=True),
    )


@contextmanager
def _without_the_exports_remarks() -> Iterator[None]:
    """Its warnings hold for a sample too."""
    logger = logging.getLogger("olmo_resume.compat")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _read(path: Path) -> dict:
    return json.loads(path.read_bytes())


def _tokenizer(folder: Path) -> Tokenizer:
    if not (folder / "tokenizer.json").exists():  # Only a model of `transformers` comes without.
        if not any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
            raise UserError("The model has no tokenizer. Name one with --tokenizer.")
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(folder)
    return load_tokenizer(str(folder))


def _check(prompt_ids: list[int], model: Model) -> None:
    if not prompt_ids:
        raise UserError("The prompt is empty, and the model has no EOS to begin with. Give a text.")
    if max(prompt_ids) >= model.embeddings:
        raise UserError(
            f"The prompt has the id {max(prompt_ids):,}, and the model only {model.embeddings:,} "
            "embeddings. Leave out that token, or name the model's own --tokenizer."
        )
