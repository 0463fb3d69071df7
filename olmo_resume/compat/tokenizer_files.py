"""The tokenizer's files in a Hugging Face export."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olmo_resume.config import ModelConfig
from olmo_resume.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# With these, `transformers` would rebuild parts of tokenizer.json, or import the folder's code.
# What they say of the ids is in the tokenizer.json that is written.
_OVERRIDING = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "added_tokens_decoder",
    "auto_map",
    "tokenizer_file",
    "name_or_path",
    "special_tokens_map_file",
    "backend",
    "from_slow",
    "max_length",
    "stride",
    "truncation_strategy",
    "pad_to_multiple_of",
)
_OLDER_FILES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
)


def write_tokenizer(
    folder: Path,
    tokenizer: Tokenizer,
    model: ModelConfig,
    *,
    as_prepared: bool,
    document_ends: Sequence[int] = (),
) -> dict[str, int | None]:
    """Write its files, and return the special ids for the model's config.

    A model that knows texts only `as_prepared` gets a tokenizer that adds nothing to them.
    `document_ends` are the ids that `prepare` ended the documents with, if it made them.
    """
    if (spare := tokenizer.vocab_size - model.embedding_rows) > 0:
        log.warning("The tokenizer's last %d token(s) have no embedding in this model.", spare)
    if tokenizer.turned_off:
        log.warning(
            "The tokenizer's %s is turned off in the export, as it is in `prepare`.",
            " and ".join(tokenizer.turned_off),
        )
    backend, ids = tokenizer.backend, _special_ids(model, tokenizer, document_ends)
    content = json.loads(backend.to_str())
    added = backend.encode("").tokens
    if as_prepared and added:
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
    if "add_prefix_space" in (splitter := content["pre_tokenizer"] or {}):
        settings["add_prefix_space"] = splitter["add_prefix_space"]  # Version 4 would turn it off.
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


def _special_ids(
    model: ModelConfig, tokenizer: Tokenizer, document_ends: Sequence[int]
) -> dict[str, int | None]:
    """Training hardly uses these, so configs get them wrong, and `transformers` relies on them."""
    name, rows = tokenizer.backend.id_to_token, model.embedding_rows
    eos: int | None = model.eos_token_id
    stated = name(model.eos_token_id)
    is_unset = eos in (0, ModelConfig.eos_token_id) and stated not in tokenizer.special
    if document_ends:
        eos = eos if eos in document_ends else document_ends[0]
    elif (is_unset or stated is None) and tokenizer.eos_id is not None:
        eos = tokenizer.eos_id
    if eos is not None and eos >= rows:
        eos = None
    if eos != model.eos_token_id:
        log.info(
            "model.eos_token_id, %d, ends no text. The export has %s.", model.eos_token_id, eos
        )
    # A turn often ends with another token than a text does.
    is_for_chats = bool(document_ends) and any("template" in n for n in tokenizer.side_files())
    if eos is not None and name(eos) not in tokenizer.added and eos != tokenizer.eos_id:
        log.warning(
            "model.eos_token_id, %d, is the ordinary token %a, at which generation will stop.",
            eos,
            name(eos),
        )
    elif eos is not None and tokenizer.eos_id not in (None, eos) and not is_for_chats:
        log.warning(
            "The model ends a text with id %d, its tokenizer with %d.", eos, tokenizer.eos_id
        )
    # `transformers` never trains the pad's embedding, so that must be no word.
    pads = (n for n in (model.pad_token_id, tokenizer.pad_id) if n is not None and n < rows)
    ids = {"eos_token_id": eos}
    ids["pad_token_id"] = next((n for n in pads if name(n) in tokenizer.added), None)
    if (bos := tokenizer.declared("bos")) is not None and bos < rows:
        ids["bos_token_id"] = bos
    return ids


def _write(path: Path, content: dict[str, Any], indent: int | None) -> None:
    path.write_text(json.dumps(content, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")
