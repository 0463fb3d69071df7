"""The mean of several checkpoints' weights, read and written a few rows at a time."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.compat.average import write_average
from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.compat.output import weight_names
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.config.changes import compare
from olmo_resume.config.dump import plain
from olmo_resume.errors import CheckpointError, UserError
from olmo_resume.storage.drafts import new_folder, refuse_if_taken
from olmo_resume.storage.files import is_url, redact
from olmo_resume.tools.export import open_any

log = logging.getLogger(__name__)

CHUNK_ELEMENTS = 1 << 21
_ADVICE = "Average checkpoints of one model."


def average(checkpoints: Sequence[str], output: str | Path) -> list[Source]:
    """Write the folder `output`, and return what was read. No code of a fork is imported."""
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
        _check_same_model(source, fullest)
    weights = {name: _averaged(sources, f"model/{name}") for name in weight_names(fullest)}
    saved = fullest.description
    config = {key: value for key, value in saved.config.items() if key != "stages"}
    if fullest.format == hf_reader.FORMAT:  # Name it as `import` does, for an export to find.
        place = fullest.location
        place = os.path.abspath(place) if os.path.isdir(place) else place
        model = plain(hf_reader.model_of(config["model"]))
        config = {"model": model, "load_path": place, "tokenizer": {"identifier": place}}
    description = Description(None, config=config, data=saved.data, environment=saved.environment)
    with new_folder(output) as draft:
        write_average(draft, weights, description, [source.location for source in sources])
    return sources


def _check_same_model(source: Source, other: Source) -> None:
    here, there = source.location, other.location
    for change in compare(source.description.config, other.description.config):
        told = f"{change.key} is {change.old!r} in {here} and {change.new!r} in {there}"
        if change.kind == "structural":
            raise CheckpointError(f"{told}. {_ADVICE}")
        if change.key.startswith(("model.", "tokenizer.")):
            log.warning("%s. The average takes the second.", told)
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
    rows, stride = shape[0] if shape else 1, max(CHUNK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)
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
            *(name.removeprefix("model/"), dtype, last.location, ", ".join(differing)),
        )
