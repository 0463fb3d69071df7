"""Write any checkpoint as bare weights, for classic OLMo, or for Hugging Face."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.ema import WithEMA
from olmo_resume.compat.huggingface import mapping as hf_mapping
from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.compat.huggingface.custom import write_custom_hf
from olmo_resume.compat.huggingface.origin import lacks_tokenizer_json
from olmo_resume.compat.huggingface.writer import WriteTensors, write_hf, write_weights
from olmo_resume.compat.known_tokenizer import shown_by
from olmo_resume.compat.olmo import writer as olmo_writer
from olmo_resume.compat.olmo.unsharded import TOKENIZER_RECORD
from olmo_resume.compat.output import lazy_tensor, weight_names
from olmo_resume.compat.safetensors_file import write_safetensors
from olmo_resume.compat.tokenizer_choice import choose_tokenizer
from olmo_resume.config import TrainConfig, config_to_yaml
from olmo_resume.errors import CheckpointError, UserError
from olmo_resume.storage import hub
from olmo_resume.storage.drafts import new_folder, refuse_if_taken
from olmo_resume.storage.files import is_url, redact

log = logging.getLogger(__name__)


def open_any(location: str) -> Source:
    if not location.startswith("hf://") and (found := Catalog([layout.find(location)]).current):
        if not found[0].unsharded:
            return open_checkpoint(location)
        location = found[0].location
    if (source := open_foreign(location)) is None:
        raise CheckpointError(
            f"There is no checkpoint at {redact(location)}. Name a checkpoint's folder, a run's "
            "save_folder, or a Hugging Face model."
        )
    return source


@hub.one_commit_each()
def export(
    checkpoint: str,
    out: str | Path,
    format: str,
    *,
    tokenizer: str | None = None,
    dtype: str | None = None,
    ema: str | None = None,
    force: bool = False,
) -> Source:
    """Write the folder `out`, and return what was read."""
    if is_url(out):
        raise UserError(f"Cannot export to {redact(str(out))}. Name a local folder, and upload it.")
    if tokenizer and format != "hf":
        raise UserError("--tokenizer is for --format hf. Leave it out.")
    if force and format != "hf":
        raise UserError("--force is for --format hf. Leave it out.")
    if dtype and format == "olmo":
        raise UserError("--format olmo keeps the state exactly as it is. Leave out --dtype.")
    out = Path(out).expanduser()
    refuse_if_taken(out)
    source = open_any(checkpoint) if ema is None else WithEMA(open_any(checkpoint), ema)
    hub.pin(source.description.environment.get("hub", {}))
    for note in source.notes:
        log.info("%s: %s", redact(source.location), note)
    if format != "hf" and (known := shown_by(source)):  # So that later loads can check their data.
        data = source.description.data | {"tokenizer": known.plain()}
        source.description = replace(source.description, data=data)
    if format == "safetensors":
        _write_weights(source, out, dtype)
    elif format == "olmo":
        _write_for_olmo(source, out)
    else:
        write_for_transformers(
            source,
            olmo_writer.config_of(source),
            out,
            tokenizer=tokenizer or tokenizer_beside(source, checkpoint),
            dtype=dtype,
            force=force,
        )
    return source


def tokenizer_beside(source: Source, location: str) -> str | None:
    """That of a Hugging Face model at a URL, with the credentials that the user gave."""
    return location if source.format == hf_reader.FORMAT and is_url(location) else None


def write_for_transformers(
    source: Source,
    config: TrainConfig,
    out: Path,
    *,
    tokenizer: str | None,
    dtype: str | None,
    force: bool,
    write_tensors: WriteTensors = write_weights,
) -> None:
    model = config.model
    if model.custom:
        return write_custom_hf(
            source, config, tokenizer, out, dtype, force=force, write_tensors=write_tensors
        )
    hf_mapping.family_of(model)  # Before a tokenizer is fetched for nothing.
    readable = tokenizer or not lacks_tokenizer_json(source)
    chosen = choose_tokenizer(source, model, tokenizer, force=force) if readable else None
    write_hf(source, model, chosen, out, dtype, force=force, write_tensors=write_tensors)


def _write_weights(source: Source, out: Path, dtype: str | None) -> None:
    tensors = {name: lazy_tensor(source, f"model/{name}", dtype) for name in weight_names(source)}
    with new_folder(out) as draft:
        write_safetensors(draft / "model.safetensors", tensors)
        if known := source.description.data.get("tokenizer"):
            (draft / TOKENIZER_RECORD).write_text(json.dumps(known, indent=1))
        # A Hugging Face model states only a few settings, and defaults must not pass for its own.
        if len(source.description.config) > 1:
            config = config_to_yaml(olmo_writer.config_of(source))
            (draft / "config.yaml").write_text(config, encoding="utf-8")


def _write_for_olmo(source: Source, out: Path) -> None:
    model = olmo_writer.config_of(source).model
    if newer := olmo_writer.newer_options(model):
        raise UserError(
            f"Classic OLMo has no {' or '.join(f'model.{key}' for key in newer)}. "
            "Export this model with --format hf or --format safetensors."
        )
    olmo_writer.write_unsharded(source, out)
    for limit in olmo_writer.limits_in_olmo(source.description, olmo_writer.config_of(source)):
        log.warning("%s", limit)
    if not out.resolve().name.endswith("-unsharded"):
        log.warning("OLMo reads this format only from a folder whose name ends in -unsharded.")
