"""The mean of several checkpoints' weights, read and written a few rows at a time."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.commands.export.writing import open_any
from olmo_resume.compat import known_tokenizer
from olmo_resume.compat.average import write_average
from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.compat.output import weight_names
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.config.changes import compare
from olmo_resume.config.dump import plain
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import CheckpointError, UserError
from olmo_resume.storage import hub
from olmo_resume.storage.drafts import new_folder, refuse_if_taken
from olmo_resume.storage.files import is_url, redact

log = logging.getLogger(__name__)

CHUNK_ELEMENTS = 1 << 21
_ADVICE = "Average checkpoints of one model."
# Settings under `model` that leave what given weights compute as it is, but for rounding.
_HARMLESS = (
    "attention_dropout",
    "residual_dropout",
    "embedding_dropout",
    "flash_attention",
    "init_fn",
    "init_std",
    "init_cutoff_factor",
    "emb_init_std",
    "scale_emb_init",
    "max_sequence_length",
    "vocab_size",
    "eos_token_id",
    "pad_token_id",
    "rope_full_precision",
    "moe.balance_loss",
    "moe.z_loss",
    "moe.bias_rate",
    "layer_norm_type",  # Any change of it that is not refused outright is one of precision.
)


@hub.one_commit_each()
def average(checkpoints: Sequence[str], output: str | Path, *, force: bool = False) -> list[Source]:
    """Write the folder `output`, and return what was read. No code of a fork is imported.

    With `force`, the checkpoints may differ in their tokenizers and in what their models compute.
    """
    if is_url(output):
        raise UserError(
            f"Cannot write to {redact(str(output))}. Name a local folder, and upload it."
        )
    refuse_if_taken(output := Path(output).expanduser())
    sources = [open_any(location) for location in checkpoints]
    for source in sources:
        for note in source.notes:
            log.info("%s: %s", source.location, note)
    # A Hugging Face model states only a few settings, so prefer a checkpoint that has them all.
    fullest = max(reversed(sources), key=lambda source: len(source.description.config))
    for source in sources:
        _check_same_model(source, fullest, force=force)
    tokenizer = _common_tokenizer(sources, fullest, force=force)
    weights = {name: _averaged(sources, f"model/{name}") for name in weight_names(fullest)}
    saved = fullest.description
    config = {key: value for key, value in saved.config.items() if key != "stages"}
    if fullest.format == hf_reader.FORMAT:  # Name it as `import` does, for an export to find.
        place = fullest.location
        place = os.path.abspath(place) if os.path.isdir(place) else hub.at_its_commit(place)
        model = plain(hf_reader.model_of(config["model"]))
        config = {"model": model, "load_path": place, "tokenizer": {"identifier": place}}
    data = saved.data | ({"tokenizer": tokenizer.plain()} if tokenizer else {})
    description = Description(None, config=config, data=data, environment=saved.environment)
    with new_folder(output) as draft:
        write_average(draft, weights, description, [source.location for source in sources])
    return sources


def _object(problem: str, *, force: bool) -> None:
    if not force:
        raise CheckpointError(f"{problem}. {_ADVICE} If it is meant, pass --force.")
    log.warning("%s. The average takes the second.", problem)


def _common_tokenizer(
    sources: Sequence[Source], fullest: Source, *, force: bool
) -> KnownTokenizer | None:
    """The one with most tokens, of those that the checkpoints record or come with."""
    ordered = [fullest, *(source for source in sources if source is not fullest)]
    shown = [known_tokenizer.shown_by(source) for source in ordered]
    names = {known_tokenizer.name_in(source.description.config) for source in ordered}
    if not any(shown) and len(names - {None}) < 2:
        return None
    widest = None
    holder = fullest
    result = None
    for source, certain in zip(ordered, shown, strict=True):
        if not (own := certain or known_tokenizer.named_by(source.description.config)):
            continue
        if widest and (fault := own.disagreement(widest)):
            problem = (
                f"{source.location} was trained with the tokenizer {own.identifier}, and "
                f"{holder.location} with {widest.identifier}: {fault}"
            )
            _object(problem, force=force)
            continue
        if not widest or own.vocab_size > widest.vocab_size:
            widest, holder = own, source
        if certain:
            result = certain.followed_by(result) if result else certain
    return result


def _check_same_model(source: Source, other: Source, *, force: bool) -> None:
    here, there = source.location, other.location
    for change in compare(source.description.config, other.description.config):
        told = f"{change.key} is {change.old!r} in {here} and {change.new!r} in {there}"
        if change.kind == "structural":
            raise CheckpointError(f"{told}. {_ADVICE}")
        section, _, key = change.key.partition(".")
        if section == "model" and key in _HARMLESS:
            log.info("%s. The average takes the second.", told)
        elif section == "model" and change.kind == "training":
            _object(told, force=force)
    for name in sorted({*weight_names(source), *weight_names(other)}):
        mine, theirs = (_kind(each, f"model/{name}") for each in (source, other))
        if mine != theirs:
            raise CheckpointError(f"{name} is {mine} in {here} and {theirs} in {there}. {_ADVICE}")


def _kind(source: Source, name: str) -> str:
    if (spec := source.specs.get(name)) is None:
        return "absent"
    return f"{'float' if _is_float(spec.dtype) else spec.dtype} {list(spec.shape)}"


def _is_float(dtype: str) -> bool:
    return getattr(torch, dtype).is_floating_point


def _averaged(sources: Sequence[Source], name: str) -> LazyTensor:
    """A mean of half-precision weights falls between their values, so it is kept in fp32."""
    spec = sources[0].specs[name]
    dtype = spec.dtype
    if _is_float(dtype):
        wide = any(source.specs[name].dtype == "float64" for source in sources)
        dtype = "float64" if wide else "float32"
    return LazyTensor(dtype, spec.shape, partial(_chunks, sources, name, dtype))


def _chunks(sources: Sequence[Source], name: str, dtype: str) -> Iterator[memoryview]:
    shape, last = sources[0].specs[name].shape, sources[-1]
    rows = shape[0] if shape else 1
    stride = max(CHUNK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)
    differing: dict[str, None] = {}
    for start in range(0, rows if math.prod(shape) else 0, stride):
        span = start, min(start + stride, rows)
        found = last.read_rows(name, *span)
        if _is_float(dtype):
            found = found.double()
        for source in sources[:-1]:
            if _is_float(dtype):
                found += source.read_rows(name, *span)
            elif not source.read_rows(name, *span).equal(found):
                differing[source.location] = None
        if _is_float(dtype):
            found = found.div_(len(sources)).to(getattr(torch, dtype))
        yield found.reshape(-1).view(torch.uint8).numpy().data
    if differing:
        log.warning(
            "%s is %s, which is not averaged. It is taken from %s, and differs in %s.",
            name.removeprefix("model/"),
            dtype,
            last.location,
            ", ".join(differing),
        )
