"""What `plan` says of the data, from the sizes and the headers of its files."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from olmo_resume.config import DataConfig, TrainConfig, stage_configs
from olmo_resume.data.arrays import open_array
from olmo_resume.data.corpus import Entry, list_entries, open_part
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture import listing
from olmo_resume.data.mixture.forecast import Phase, cautions, forecast
from olmo_resume.errors import ConfigError, DataError, OlmoResumeError
from olmo_resume.optim.schedule import spans
from olmo_resume.progress import Progress
from olmo_resume.storage.remote import local_path
from olmo_resume.storage.threads import in_threads


def count_files(config: TrainConfig) -> int:
    data = config.data
    by_source = [source.paths for source in data.listed_sources.values()]
    return sum(map(len, [data.paths or [], *(data.datasets or {}).values(), *by_source]))


def count_instances(config: TrainConfig) -> int | None:
    index = _sizes(config)
    return listing.instances_in_use(index) if index else None


def path_problems(config: TrainConfig) -> list[str]:
    """What the trainer would say of the local paths, in any stage: the first fault of each list."""
    problems = []
    for stage in stage_configs(config):
        lists = {f"Evaluator {own.label}: ": own.data for own in stage.evaluators} | {
            "": stage.data
        }
        for prefix, data in lists.items():
            if problem := _first_problem(data, stage.model.max_sequence_length):
                problems.append(prefix + problem)
    weights = config.load_path and "${" not in config.load_path and local_path(config.load_path)
    is_own_folder = config.load_path == config.save_folder  # Which a first start may lack.
    if weights and not is_own_folder and not os.path.exists(weights):
        problems.append(
            f"load_path {weights} does not exist. Check the path, or leave it out to start from "
            "step 0."
        )
    return list(dict.fromkeys(problems))


def _first_problem(data: DataConfig, sequence_length: int) -> str | None:
    def try_opening(entry: Entry) -> None:
        mask = entry.mask_path if entry.mask_path and local_path(entry.mask_path) else None
        if local_path(entry.path):
            open_part(replace(entry, mask_path=mask), data.memmap_dtype, sequence_length)
        elif mask:
            open_array(mask, "uint8", "label_mask_paths")

    if data.custom_dataset or not (data.paths or data.datasets or data.listed_sources):
        return None
    try:
        in_threads(try_opening, list_entries(data))
    except OlmoResumeError as error:
        return str(error)
    return None


def plan_sources(config: TrainConfig, instances: int | None) -> tuple[dict[str, Any], list[str]]:
    """Each source's weight, size and passes by the end, as far as they are known, and notes."""
    rest, found, notes = spans(config, Progress(), instances), {}, []
    for sources in (span.config.data.listed_sources for span in rest):
        total = sum(source.weight for source in sources.values())
        for name, source in sources.items():
            found[name] = {"share": source.weight / total, "instances": None, "passes": None}
    phases = [
        Phase(index, start, steps, each.global_train_batch_size)
        for each, start, steps, _ in (rest if found else ())
        if (index := _sizes(each)) and steps is not None
    ]
    if len(phases) == len(rest):
        try:
            for phase in phases:
                if phase.data.sources:
                    listing.check_sources(phase.data)
            outlooks = forecast(None, phases[0].data, phases, 0, config.data.skip_ranges)
        except DataError as error:
            return found, [f"Before training: {error}"]
        found, notes = {name: each._asdict() for name, each in outlooks.items()}, cautions(outlooks)
    return found, notes


def _sizes(config: TrainConfig) -> DataIndex | None:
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
    index = DataIndex(
        files=files,
        sequence_length=config.model.max_sequence_length,
        chunk_size=config.data.chunk_size,
    )
    index = listing.with_weights(index, config.data)
    return replace(index, instances=sum(listing.sizes_of(index)))
