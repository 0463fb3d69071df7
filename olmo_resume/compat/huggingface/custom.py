"""Exports a model of `transformers` that `model.custom` built, bare or inside a user's module."""

import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.huggingface import conversion
from olmo_resume.compat.huggingface.origin import Origin
from olmo_resume.compat.huggingface.writer import WriteTensors, write_for_text, write_weights
from olmo_resume.compat.known_tokenizer import name_in, pretrained_in, shown_by
from olmo_resume.compat.output import weight_names
from olmo_resume.compat.stored import reading
from olmo_resume.compat.tokenizer_choice import choose_tokenizer
from olmo_resume.config import TrainConfig
from olmo_resume.data.tokenizer import on_disk
from olmo_resume.errors import UserError, require
from olmo_resume.model.custom.huggingface import (
    FROM_TRANSFORMERS,
    Wrapped,
    model_folder,
    transformers_config,
)
from olmo_resume.storage.drafts import new_folder

log = logging.getLogger(__name__)

_OR_ELSE = "Export it with --format safetensors, and load that into your module."


def write_custom_hf(
    source: Source,
    config: TrainConfig,
    tokenizer: str | None,
    out: Path,
    dtype: str | None,
    *,
    force: bool = False,
    write_tensors: WriteTensors = write_weights,
) -> None:
    """With `force`, what a user's module has added to the model is left out."""
    custom = config.model.custom
    assert custom is not None
    if custom.name == FROM_TRANSFORMERS:
        theirs = transformers_config(config, **custom.args or {})
        renamed = {name: name for name in weight_names(source)}
        published = pretrained_in(source.description.config)
    else:
        wrapped = _wrapped_in(source, custom.name)
        theirs, renamed = _config_of(wrapped, custom.name), wrapped.names
        published = wrapped.published
    empty = conversion.empty_model(theirs)
    names = _saved_names(empty, source, renamed, custom.name, force=force)
    if custom.name != FROM_TRANSFORMERS:
        log.warning(
            "The export is the %s inside the model of %s. What your own code does around it is "
            "no part of it.",
            type(empty).__name__,
            custom.name,
        )

    of_text, origin = theirs.get_text_config(), None
    model = replace(config.model, embedding_size=of_text.vocab_size)
    model = replace(model, vocab_size=min(model.vocab_size, of_text.vocab_size))
    if published:
        origin = Origin.read(model_folder(published)[0], theirs.model_type)
        origin = replace(origin, config=of_text.to_dict())  # With the user's own settings.
        model = origin.as_published(model)
    in_config = name_in(source.description.config)
    is_named = tokenizer or shown_by(source) or in_config not in (None, published)
    as_it_is = (
        origin and not is_named and os.path.isdir(published or "") and not on_disk(origin.folder)
    )
    chosen = None if as_it_is else choose_tokenizer(source, model, tokenizer, force=force)
    theirs.dtype = dtype or "float32"
    theirs.architectures = [type(empty).__name__]
    if getattr(theirs, "output_router_logits", False):  # Only training needs them.
        theirs.output_router_logits = False
    with new_folder(out) as draft:
        ids = write_for_text(draft, source, model, chosen, origin)
        pad_id = getattr(of_text, "pad_token_id", None)  # Another would freeze its embedding.
        of_text.update({"bos_token_id": None} | ids | {"pad_token_id": pad_id})
        write_tensors(draft, conversion.as_saved(empty, source, names, dtype))
        theirs.save_pretrained(draft)


def _wrapped_in(source: Source, builder: str) -> Wrapped:
    if not (record := source.description.environment.get(Wrapped.KEY)):
        raise UserError(
            f"This model was built by {builder}, and its checkpoint records no single model of "
            f"transformers inside it. {_OR_ELSE}"
        )
    with reading(source.location):
        return msgspec.convert(record, Wrapped)


def _config_of(wrapped: Wrapped, builder: str) -> Any:
    require("Exporting this model", "transformers", "transformers")
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(wrapped.config, encoding="utf-8")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError):
            config = None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"This model was built by {builder}, and transformers has no such architecture. "
            f"{_OR_ELSE}"
        )
    return config


def _saved_names(
    empty: Any, source: Source, renamed: dict[str, str], builder: str, *, force: bool
) -> dict[str, str]:
    """The checkpoint's name for each tensor of the model of `transformers`."""
    wanted = conversion.tensors_of(empty)
    names = {}
    extra = []
    for name in weight_names(source):
        own = renamed.get(name, "")
        if own in wanted and own not in names:
            names[own] = f"model/{name}"
        else:
            extra.append(name)
    plain = f"a plain {type(empty).__name__}"
    for name, tensor in wanted.items():
        if name not in names or (source.specs[names[name]].shape or (1,)) != (tensor.shape or (1,)):
            raise UserError(
                f"The model of {builder} lacks the {name} of {tuple(tensor.shape)} that {plain} "
                f"has. {_OR_ELSE}"
            )
    if extra:
        problem = (
            f"The model of {builder} has {len(extra):,} tensor(s) with no place in {plain}, "
            f"such as {extra[0]}."
        )
        if not force:
            raise UserError(f"{problem} {_OR_ELSE} Or pass --force to leave them out.")
        log.warning("%s They are left out.", problem)
    return names
