"""What `plan` says of the data."""

import os
from typing import Any

from olmo_resume.commands.plan.sizes import Sizes, without_remote_mask
from olmo_resume.config import DataConfig, TrainConfig, stage_configs
from olmo_resume.data.arrays import open_array
from olmo_resume.data.corpus import list_entries, open_parts
from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.mixture import listing
from olmo_resume.data.mixture.forecast import Phase, cautions, forecast
from olmo_resume.data.packing.report import counts_of, losses_in_words, real_share
from olmo_resume.data.table import TableFile
from olmo_resume.errors import DataError, OlmoResumeError
from olmo_resume.optim.schedule import spans
from olmo_resume.progress import Progress
from olmo_resume.storage.remote import local_path
from olmo_resume.storage.threads import in_threads


def count_files(config: TrainConfig) -> int:
    data = config.data
    by_source = [source.paths for source in data.listed_sources.values()]
    return sum(map(len, [data.paths or [], *(data.datasets or {}).values(), *by_source]))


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
    if data.custom_dataset or not (data.paths or data.datasets or data.listed_sources):
        return None
    try:
        entries = [without_remote_mask(entry) for entry in list_entries(data)]
        local = [entry for entry in entries if local_path(entry.path)]
        parts = open_parts(local, data.memmap_dtype, sequence_length)
        masks = [e.mask_path for e in entries if e.mask_path and not local_path(e.path)]
        if data.instance_table and local_path(data.instance_table):
            table = TableFile(data.instance_table)
            if len(local) == len(entries):
                files = [
                    IndexedFile(path=part.tokens.name, count=part.tokens.count) for part in parts
                ]
                table.check_fit(
                    DataIndex(
                        files=files, sequence_length=sequence_length, chunk_size=data.chunk_size
                    )
                )
        in_threads(lambda mask: open_array(mask, "uint8", "label_mask_paths"), masks)
    except OlmoResumeError as error:
        return str(error)
    return None


def plan_sources(
    config: TrainConfig, instances: int | None, sizes: Sizes
) -> tuple[dict[str, Any], list[str]]:
    """Each source's weight, size and passes by the end, as far as they are known, and notes."""
    rest = spans(config, Progress(), instances)
    found = {}
    notes = []
    for sources in (span.config.data.listed_sources for span in rest):
        total = sum(source.weight for source in sources.values())
        for name, source in sources.items():
            found[name] = {"share": source.weight / total, "instances": None, "passes": None}
    phases = [
        Phase(index, start, steps, each.global_train_batch_size)
        for each, start, steps, _ in (rest if found else ())
        if (index := sizes.of(each)) and steps is not None
    ]
    if len(phases) == len(rest):
        try:
            for phase in phases:
                if phase.data.sources:
                    listing.check_sources(phase.data)
            forecasts = forecast(None, phases[0].data, phases, 0, config.data.skip_ranges)
        except DataError as error:
            return found, [f"Before training: {error}"]
        found = {name: each._asdict() for name, each in forecasts.items()}
        notes = cautions(forecasts)
    return found, notes


def plan_packs(config: TrainConfig, sizes: Sizes) -> tuple[dict[str, Any] | None, list[str]]:
    """What packing makes of the first stage's documents, if it is on, and notes on every stage."""
    notes = [
        note
        for index in map(sizes.of, stage_configs(config))
        if index and index.packed
        for note in losses_in_words(counts_of(index), index.sequence_length, "data")
    ]
    figures = None
    if (first := sizes.of(config)) and first.packed:
        figures = counts_of(first)._asdict() | {"real_token_fraction": real_share(first)}
    return figures, list(dict.fromkeys(notes))
