"""Exports a model that `from_transformers` built, whose tensors have its names already."""

from dataclasses import replace
from pathlib import Path

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.huggingface.writer import write_weights
from olmo_resume.compat.output import lazy_tensor, weight_names
from olmo_resume.compat.tokenizer_files import choose_tokenizer, write_tokenizer
from olmo_resume.config import TrainConfig
from olmo_resume.errors import UserError
from olmo_resume.model.custom.huggingface import transformers_config
from olmo_resume.storage.drafts import new_folder

HELPER = "olmo_resume.from_transformers"


def write_custom_hf(
    source: Source, config: TrainConfig, tokenizer: str | None, out: Path, dtype: str | None
) -> None:
    custom = config.model.custom
    if custom is None or custom.name != HELPER:
        raise UserError(
            f"This model was built by {custom and custom.name}, and transformers has no such "
            "architecture. Export it with --format safetensors, and load that into your module."
        )
    theirs = transformers_config(config, **custom.args or {})
    chosen = choose_tokenizer(source, tokenizer)
    theirs.dtype = dtype or "float32"
    theirs.architectures = [_class_name(theirs.model_type)]
    if getattr(theirs, "output_router_logits", False):  # Only training needs them.
        theirs.output_router_logits = False
    tensors = {name: lazy_tensor(source, f"model/{name}", dtype) for name in weight_names(source)}
    with new_folder(out) as draft:
        model = replace(config.model, embedding_size=theirs.get_text_config().vocab_size)
        write_tokenizer(draft, chosen, model, trained=True)
        write_weights(draft, tensors)
        theirs.save_pretrained(draft)


def _class_name(model_type: str) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
