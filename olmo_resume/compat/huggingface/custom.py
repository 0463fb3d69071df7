"""Exports a model that `from_transformers` built, whose tensors have its names already."""

import os
from dataclasses import replace
from pathlib import Path

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.huggingface.origin import Origin
from olmo_resume.compat.huggingface.writer import WriteTensors, write_for_text, write_weights
from olmo_resume.compat.known_tokenizer import FROM_TRANSFORMERS, name_in, pretrained_in, shown_by
from olmo_resume.compat.output import lazy_tensor, weight_names
from olmo_resume.compat.tokenizer_choice import choose_tokenizer
from olmo_resume.config import TrainConfig
from olmo_resume.data.tokenizer import on_disk
from olmo_resume.errors import UserError
from olmo_resume.model.custom.huggingface import model_folder, transformers_config
from olmo_resume.storage.drafts import new_folder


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
    custom = config.model.custom
    if custom is None or custom.name != FROM_TRANSFORMERS:
        raise UserError(
            f"This model was built by {custom and custom.name}, and transformers has no such "
            "architecture. Export it with --format safetensors, and load that into your module."
        )
    theirs = transformers_config(config, **custom.args or {})
    of_text, origin = theirs.get_text_config(), None
    model = replace(config.model, embedding_size=of_text.vocab_size)
    model = replace(model, vocab_size=min(model.vocab_size, of_text.vocab_size))
    if published := pretrained_in(source.description.config):
        origin = Origin.read(model_folder(published)[0], theirs.model_type)
        origin = replace(origin, config=of_text.to_dict())  # With the user's own settings.
        model = origin.as_published(model)
    is_named = tokenizer or shown_by(source) or name_in(source.description.config) != published
    as_it_is = (
        origin and not is_named and os.path.isdir(published or "") and not on_disk(origin.folder)
    )
    chosen = None if as_it_is else choose_tokenizer(source, model, tokenizer, force=force)
    theirs.dtype = dtype or "float32"
    theirs.architectures = [_class_name(theirs.model_type)]
    if getattr(theirs, "output_router_logits", False):  # Only training needs them.
        theirs.output_router_logits = False
    tensors = {name: lazy_tensor(source, f"model/{name}", dtype) for name in weight_names(source)}
    with new_folder(out) as draft:
        ids = write_for_text(draft, source, model, chosen, origin)
        pad_id = getattr(of_text, "pad_token_id", None)  # Another would freeze its embedding.
        of_text.update({"bos_token_id": None} | ids | {"pad_token_id": pad_id})
        write_tensors(draft, tensors)
        theirs.save_pretrained(draft)


def _class_name(model_type: str) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
