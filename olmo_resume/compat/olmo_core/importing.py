"""The short config that continues an OLMo-core checkpoint, or the reasons why there is none."""

import copy
import os
import shlex
from collections.abc import Collection
from typing import Any, NamedTuple

from olmo_resume.compat.olmo_core.configs import Json, Obstacle
from olmo_resume.compat.olmo_core.data import CoreData
from olmo_resume.compat.olmo_core.files import IF_MISSING, Files, Finder, files_of
from olmo_resume.compat.olmo_core.mixture import mixture_table
from olmo_resume.compat.olmo_core.packs import packed_table
from olmo_resume.compat.olmo_core.reader import CoreSource
from olmo_resume.config import TrainConfig
from olmo_resume.config.dump import plain
from olmo_resume.data.table import Table
from olmo_resume.errors import CheckpointError, UserError
from olmo_resume.runs.text import printable
from olmo_resume.storage.files import is_url, redact

_ALWAYS_SHOWN = (
    "name",
    "learning_rate",
    "weight_decay",
    "betas",
    "eps",
    "t_warmup",
    "alpha_f",
    "paths",
    "global_train_batch_size",
    "device_train_microbatch_size",
    "max_duration",
    "memmap_dtype",
)


def starting_config(
    source: CoreSource, weights_only: bool, ignored: Collection[str]
) -> tuple[Json, list[str]]:
    """`ignored` has the keys of the obstacles that the user accepts."""
    obstacles, progress = source.findings.obstacles, source.description.progress
    optional = [each.key for each in obstacles if each.instead]
    if unknown := [key for key in ignored if key not in optional]:
        raise UserError(
            f"--ignore {unknown[0]} names no setting that can be ignored. "
            f"In {source.location}, those are: {printable(', '.join(optional)) or 'none'}."
        )
    values = copy.deepcopy(source.values)
    if weights_only or source.is_converted:
        values |= {"reset_trainer_state": True, "reset_optimizer_state": True}
        values |= {"stop_at": None, "stop_at_epoch": None, "loss_groups": 1}
        values["data"].pop("on_change", None)
        values["optimizer"].pop("step_increment_bugfix", None)
        notes = [
            "This starts a new run from the weights alone. The model's settings are its own. The "
            "rest are only a place to start: check the data, the rate, the batch and the length."
        ]
    elif left := [each for each in obstacles if each.key not in ignored]:
        raise CheckpointError(_refusal(source.location, left))
    else:
        assert progress is not None
        notes = [
            f"This continues OLMo-core's run after step {progress.step:,}, in its epoch "
            f"{progress.epoch + 1}. Epochs count from 0 here, so data.seed is its seed plus 1.",
            *source.notes,
        ]
        if "optimizer" not in source.description.parts:
            values["reset_optimizer_state"] = True
    model = source.description.config["model"] | values.pop("model")
    short = _without_defaults(plain(values), plain(TrainConfig()))
    return {"load_path": source.location, "model": model} | short, notes


class FoundData(NamedTuple):
    settings: Json  # Under `data`: those that the config must have otherwise.
    notes: list[str]
    table: Table | None = None


def find_data(source: CoreSource, config: TrainConfig, finder: Finder) -> FoundData:
    """Where the run's files lie now, and which tokens its instances hold.

    `config` is the starting one, with the user's overrides.
    """
    now, then = config.data, source.values["data"]
    if source.data is None or now.listed_sources or now.datasets or now.custom_dataset:
        return FoundData({}, [])
    paths = now.paths if now.paths != then["paths"] else None
    masks = now.label_mask_paths if now.label_mask_paths != then["label_mask_paths"] else None
    is_new = config.reset_trainer_state or bool(paths and not config.restore_dataloader)
    if is_new:
        found = _for_a_new_start(source.data, finder, paths, masks)
    else:
        found = _to_go_on(source.data, finder, paths, masks, has_table=bool(now.instance_table))
    if unused := finder.unused_moves:
        raise UserError(
            printable(
                f"--moved {shlex.quote(unused[0] or '.')} is the start of none of the run's paths. "
                f"See its data_paths.txt and config.json, in {source.location}."
            )
        )
    changed = {key: value for key, value in found.settings.items() if value != getattr(now, key)}
    if now.packing is None and is_new and source.data.is_packed:
        changed["packing"] = True
    elif now.packing is None and not is_new and not source.data.needs_table:
        changed["packing"] = False  # Even if its files are chats that `prepare` wrote.
    return found._replace(settings=changed)


def _for_a_new_start(
    data: CoreData, finder: Finder, paths: list[str] | None, masks: list[str] | None
) -> FoundData:
    """The run's own files are a place to start, where no data need be opened to name them."""
    lacks_masks = data.dataset.label_mask_paths and not (masks or data.masks)
    if paths is None and data.paths and not (data.is_mixture or lacks_masks):
        paths = finder.places(data.paths)
    if masks is None and data.masks:
        masks = finder.places(data.masks)
    note = "It had label masks. Name those of your data as data.label_mask_paths."
    return FoundData({"label_mask_paths": masks, "paths": paths}, [note] if lacks_masks else [])


def _to_go_on(
    data: CoreData,
    finder: Finder,
    paths: list[str] | None,
    masks: list[str] | None,
    *,
    has_table: bool,
) -> FoundData:
    are_its_own = paths is None or len(paths) == len(data.paths or ())
    if paths and data.paths and are_its_own:
        finder.follow(data.paths, paths)
    table, notes = None, list[str]()
    if not data.is_mixture:
        files = files_of(data, finder, paths, masks)
    elif paths and not are_its_own:
        files = Files(paths, masks)
    else:
        files, table = mixture_table(data, finder)
    if data.is_packed and not has_table:
        table, notes = packed_table(data, files.paths, finder)
    if table and not finder.skipped and data.fingerprint not in (None, table.header.origin):
        notes.append(
            "The files are not those of its fingerprint. With data.on_change: continue, it goes "
            "on at the same position in another order."
        )
    if absent := [p for p in files.paths if not is_url(p) and not os.path.isfile(p)]:
        notes.append(
            f"{len(absent):,} of its files are not here, such as {absent[0]}. {IF_MISSING}"
        )
    settings: Json = {"label_mask_paths": files.masks, "paths": files.paths}
    if skipped := finder.skipped:
        settings = {"on_change": "continue"} | settings
        notes.append(
            f"{len(skipped):,} missing file(s), such as {redact(skipped[0])}, are left out, so the "
            "epoch goes on at the same position in another order. Once it has saved, remove "
            "data.on_change to have a later change of the data refused."
        )
    return FoundData(settings, notes, None if has_table else table)


def _refusal(location: str, obstacles: list[Obstacle]) -> str:
    lines = [f"Cannot continue {location} as OLMo-core would:"]
    for each in obstacles:
        flag = f"--ignore {shlex.quote(each.key)}"
        way_out = f" Pass {flag} to {each.instead}." if each.instead else ""
        lines.append(f"  {each}.{way_out}")
    lines.append("To start a new run from its weights alone, pass --weights-only.")
    return "\n".join(map(printable, lines))


def _without_defaults(values: Json, defaults: Json) -> Json:
    kept: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults[key], dict):
            kept[key] = _without_defaults(value, defaults[key])
        elif key in _ALWAYS_SHOWN or value != defaults[key]:
            kept[key] = value
    return kept
