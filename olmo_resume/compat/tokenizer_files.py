"""The tokenizer of a Hugging Face export: which one it is, and its files."""

import atexit
import json
import logging
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.stored import Span
from olmo_resume.config import ModelConfig
from olmo_resume.config.sections import TokenizerConfig
from olmo_resume.data.tokenizer import FILES, Tokenizer, load_tokenizer, on_disk
from olmo_resume.errors import ConfigError, OlmoResumeError, UserError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)

_ADVICE = "Name a tokenizer.json or a hub model with --tokenizer."
# With these, `transformers` would rebuild parts of tokenizer.json, or import the folder's code.
_OVERRIDING = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "added_tokens_decoder", "auto_map"),
    *("tokenizer_file", "name_or_path", "special_tokens_map_file", "backend", "from_slow"),
    *("max_length", "stride", "truncation_strategy", "pad_to_multiple_of"),
)
_OLDER_FILES = (
    *("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.*"),
)


def open_tokenizer(identifier: str) -> Tokenizer:
    """As `load_tokenizer`, but also from the URL of a model's folder."""
    if (path := remote.local_path(identifier)) is not None or identifier.startswith("hf://"):
        return load_tokenizer(path or identifier)
    folder = Path(tempfile.mkdtemp(prefix="tokenizer-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name in FILES:
        if remote.exists(file := remote.join(identifier, name)):
            (folder / name).write_bytes(Span.of_file(file).read())
    if not on_disk(str(folder)):
        raise ConfigError(f"There is no tokenizer.json in {redact(identifier)}.")
    return load_tokenizer(str(folder))


def choose_tokenizer(source: Source, identifier: str | None) -> Tokenizer:
    """The one named, or the one that `prepare` recorded for the run's data, or the config's."""
    recorded = (source.description.data or {}).get("tokenizer")
    configured = source.description.config.get("tokenizer", {}).get("identifier")
    if identifier:
        tokenizer = open_tokenizer(identifier)
        if recorded and tokenizer.fingerprint != recorded["fingerprint"]:
            log.warning(
                "%s is not the tokenizer that made the run's data, which was %s.",
                *(redact(identifier), recorded["identifier"]),
            )
        return tokenizer
    if recorded:
        # The config's own comes first if it is the same, as it may have gained a chat template.
        imported = configured == source.description.config.get("load_path")
        nearby = [configured] if configured and (imported or on_disk(configured)) else []
        found = []
        for place in (*nearby, recorded["copy"]):
            with suppress(OlmoResumeError):
                found.append(open_tokenizer(place))
        found = [each for each in found if each.fingerprint == recorded["fingerprint"]]
        with suppress(OlmoResumeError):
            found = found or [open_tokenizer(recorded["identifier"])]
        if found and found[0].fingerprint == recorded["fingerprint"]:
            return next((each for each in found if each.settings), found[0])
        raise UserError(
            f"The run's data was made with the tokenizer {recorded['identifier']}, which is gone "
            f"or has changed, as has its copy in {recorded['copy']}. {_ADVICE}"
        )
    configured = configured or (source.location if on_disk(source.location) else None)
    if configured is None:
        raise UserError(f"{redact(source.location)} does not name its tokenizer. {_ADVICE}")
    if configured == TokenizerConfig.identifier:
        log.warning("Taking the default tokenizer, %s. If it is another: %s", configured, _ADVICE)
    try:
        return open_tokenizer(configured)
    except UserError as error:
        raise UserError(f"Cannot load the run's own tokenizer. {error}\n{_ADVICE}") from None


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, model: ModelConfig, *, trained: bool
) -> dict[str, int | None]:
    """Write its files, and return the special ids for the model's config.

    A model `trained` here saw texts with nothing added to them, so its tokenizer adds nothing.
    """
    if tokenizer.vocab_size > model.embedding_rows:
        raise ConfigError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{model.embedding_rows:,} embeddings. Name the tokenizer that made the training data "
            "with --tokenizer."
        )
    if model.vocab_size - tokenizer.vocab_size >= 1024:  # Configs round it up, but not so far.
        log.warning(
            "The tokenizer has %s tokens, and the model %s. Is it the run's? %s",
            *(f"{tokenizer.vocab_size:,}", f"{model.vocab_size:,}", _ADVICE),
        )
    if tokenizer.turned_off:
        log.warning(
            "The tokenizer's %s is turned off in the export, as it is in `prepare`.",
            " and ".join(tokenizer.turned_off),
        )
    backend, ids = tokenizer.backend, _special_ids(model, tokenizer)
    content = json.loads(backend.to_str())
    added = backend.encode("").tokens
    if trained and added:
        log.warning(
            "The tokenizer adds %s to each text, and `prepare` does not. Nor will the export's.",
            " and ".join(added),
        )
        content["post_processor"] = None
    settings = {key: value for key, value in tokenizer.settings.items() if key not in _OVERRIDING}
    roles = {"eos": ids["eos_token_id"], "pad": ids["pad_token_id"], "unk": tokenizer.unknown_id}
    for role, number in roles.items():
        # `transformers` splits texts at any token that has a role, so a word must not get one.
        name = None if number is None else backend.id_to_token(number)
        if tokenizer.declared(role) is None and (role != "unk" or name in tokenizer.added):
            settings[f"{role}_token"] = name if role == "eos" or name in tokenizer.added else None
    settings = {"clean_up_tokenization_spaces": False} | settings
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.max_sequence_length,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    for name, file in tokenizer.side_files().items():
        if "template" in name:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(file)
    _write(folder / "tokenizer.json", content, indent=None)
    _write(folder / "tokenizer_config.json", settings, indent=2)
    return ids


def copy_older_tokenizer(source: Path, folder: Path) -> bool:
    """Copy the files of one that has no tokenizer.json, and say whether there were any."""
    files = [path for pattern in _OLDER_FILES for path in source.glob(pattern) if path.is_file()]
    for path in files:
        shutil.copyfile(path, folder / path.name)
    return bool(files)


def _special_ids(model: ModelConfig, tokenizer: Tokenizer) -> dict[str, int | None]:
    """Training hardly uses these, so configs get them wrong, and `transformers` relies on them."""
    eos, name = model.eos_token_id, tokenizer.backend.id_to_token
    if eos == 0 and name(0) not in tokenizer.special and tokenizer.eos_id:
        eos = tokenizer.eos_id
        log.warning("model.eos_token_id is 0. The export has the tokenizer's own, %d.", eos)
    ids: dict[str, int | None] = {"eos_token_id": eos, "pad_token_id": model.pad_token_id}
    for key, number in (("eos_token_id", eos), ("pad_token_id", model.pad_token_id)):
        if number >= model.embedding_rows:
            ids[key] = None
            log.warning("model.%s, %d, has no embedding, and is left out.", key, number)
        elif name(number) not in tokenizer.added:
            what = f"the ordinary token {name(number)!a}" if name(number) else "no token"
            log.warning(
                "model.%s, %d, is %s to this tokenizer. Check --tokenizer, or correct the id in "
                "the export's config.json, generation_config.json and tokenizer_config.json.",
                *(key, number, what),
            )
    if ids["eos_token_id"] is not None and tokenizer.eos_id not in (None, eos):
        log.warning(
            "The model ends a text with id %d, its tokenizer with %d.", eos, tokenizer.eos_id
        )
    if (bos := tokenizer.declared("bos")) is not None:
        ids["bos_token_id"] = bos
    return ids


def _write(path: Path, content: dict[str, Any], indent: int | None) -> None:
    path.write_text(json.dumps(content, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")
