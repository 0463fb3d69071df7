"""What `plan` says of the data, from the sizes of its files alone."""

import os
from typing import Any

import numpy as np

from olmo_resume.config import TrainConfig
from olmo_resume.data.corpus import list_entries
from olmo_resume.data.mixture import listing
from olmo_resume.data.mixture.forecast import Phase, cautions, forecast
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.optim.schedule import spans
from olmo_resume.progress import Progress
from olmo_resume.storage.remote import local_path


def count_files(config: TrainConfig) -> int:
    data = config.data
    by_source = [source.paths for source in data.listed_sources.values()]
    return sum(map(len, [data.paths or [], *(data.datasets or {}).values(), *by_source]))


def count_instances(config: TrainConfig) -> int | None:
    survey = _sizes(config)
    return listing.instances_in_use(survey) if survey else None


def plan_sources(config: TrainConfig, instances: int | None) -> tuple[dict[str, Any], list[str]]:
    """Each source's weight, size and passes by the end, as far as they are known, and notes."""
    rest, found, notes = spans(config, Progress(), instances), {}, []
    for sources in (span.config.data.listed_sources for span in rest):
        total = sum(source.weight for source in sources.values())
        for name, source in sources.items():
            found[name] = {"share": source.weight / total, "instances": None, "passes": None}
    phases = [
        Phase(survey, start, steps, each.global_train_batch_size)
        for each, start, steps, _ in (rest if found else ())
        if (survey := _sizes(each)) and steps is not None
    ]
    if len(phases) == len(rest):
        try:
            for phase in phases:
                if "sources" in phase.survey:
                    listing.check_sources(phase.survey)
            outlooks = forecast(None, phases[0].survey, phases, 0, config.data.skip_ranges)
        except DataError as error:
            return found, [f"Before training: {error}"]
        found, notes = {name: each._asdict() for name, each in outlooks.items()}, cautions(outlooks)
    return found, notes


def _sizes(config: TrainConfig) -> listing.Survey | None:
    """If all files are on this machine. A header counts as tokens, and a path as the content."""
    try:
        entries = list_entries(config.data)
    except ConfigError:
        return None
    files, width = [], np.dtype(config.data.memmap_dtype).itemsize
    for entry in entries:
        if (path := local_path(entry.path)) is None or not os.path.isfile(path):
            return None
        file = {"path": entry.path, "sample": os.path.realpath(path)}
        source = {"source": entry.label} if config.data.listed_sources else {}
        files.append(file | source | {"count": os.path.getsize(path) // width})
    cut = {
        "sequence_length": config.model.max_sequence_length,
        "chunk_size": config.data.chunk_size,
    }
    survey = listing.with_weights({"files": files, **cut}, config.data)
    return survey | {"instances": sum(listing.sizes_of(survey))}
