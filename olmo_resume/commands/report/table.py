"""The table that compares runs: the settings in which they differ, and their last scores."""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_resume.commands.report.charts import without_perplexities
from olmo_resume.config import config_to_dict
from olmo_resume.config.consent import read_run_config
from olmo_resume.config.dump import plain
from olmo_resume.config.fields import section_of, settings_of
from olmo_resume.config.keys import Keys, dotted, type_at
from olmo_resume.errors import OlmoResumeError

log = logging.getLogger(__name__)

# They differ between any two runs, or tell only how the last job was started.
_NOT_COMPARED = {
    ("run_name",),
    ("save_folder",),
    ("remote_save_folder",),
    ("load_path",),
    ("try_load_latest_save",),
    ("save_overwrite",),
    ("wandb", "name"),
}
_LOWER_IS_BETTER = re.compile(r"(CrossEntropyLoss|Perplexity|_ce_loss|_bpb)$")
_HIGHER_IS_BETTER = re.compile(r"(_acc|_len_norm|_f1)$")
_CELL_CHARACTERS, _HINT_CHARACTERS = 48, 400


@dataclass(frozen=True)
class Cell:
    text: str = ""
    hint: str = ""  # Shown on hover.
    note: str = ""
    best: bool = False


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[Cell]  # One for each run.


def differing_settings(folders: Sequence[Path]) -> list[dict[str, Any]]:
    """For each run, its value of each setting in which the runs differ, by dotted key."""
    settings = {index: each for index, each in enumerate(map(_settings, folders)) if each}
    found: list[dict[str, Any]] = [{} for _ in folders]
    for keys, values in _differences(list(settings.values()), ()):
        for index, value in zip(settings, values, strict=True):
            found[index][dotted(keys)] = _without_defaults(value, keys)
    return found


def _settings(folder: Path) -> dict[str, Any] | None:
    try:
        return (
            config_to_dict(read_run_config(folder)) if (folder / "config.yaml").exists() else None
        )
    except OlmoResumeError as error:
        log.warning("The settings of %s are not compared. %s", folder, error)
        return None


def _differences(values: list[Any], keys: Keys) -> Iterator[tuple[Keys, list[Any]]]:
    if keys in _NOT_COMPARED or all(value == values[0] for value in values):
        return
    if all(isinstance(value, dict) for value in values):
        for name in dict.fromkeys(name for value in values for name in value):
            yield from _differences([value.get(name) for value in values], (*keys, name))
    elif all(_holds_mappings(value) and len(value) == len(values[0]) for value in values):
        for index, items in enumerate(zip(*values, strict=True)):
            yield from _differences(list(items), (*keys, index))
    else:
        yield keys, values


def _holds_mappings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _without_defaults(value: Any, keys: Keys) -> Any:
    """A section as a user would have written it."""
    if isinstance(value, list) and _holds_mappings(value):
        return [_without_defaults(item, (*keys, index)) for index, item in enumerate(value)]
    if not (isinstance(value, dict) and (section := section_of(type_at(keys)))):
        return value
    settings = settings_of(section)
    return {
        name: _without_defaults(item, (*keys, name))
        for name, item in value.items()
        if item != plain(settings[name].default)
    }


def setting_columns(summaries: Sequence[dict[str, Any]]) -> list[Column]:
    columns, settings = [], [run["settings"] for run in summaries]
    for key in dict.fromkeys(key for each in settings for key in each):
        lists = [set(map(_spelt, each[key])) for each in settings if type(each.get(key)) is list]
        shared = set.intersection(*lists) if lists else set()
        cells = [_setting_cell(each[key], shared) if key in each else Cell() for each in settings]
        columns.append(Column(key, cells))
    return columns


def _setting_cell(value: Any, shared: set[str]) -> Cell:
    """A long list is told by an item that not every run has, and a long text by both its ends."""
    text = whole = _spelt(value)
    note = ""
    if len(text) > _CELL_CHARACTERS and isinstance(value, list):
        items = list(map(_spelt, value))
        text = next((item for item in items if item not in shared), items[0])
        note = f"and {len(items) - 1:,} more" if items[1:] else ""
    if len(text) > _CELL_CHARACTERS:
        text = f"{text[: _CELL_CHARACTERS // 3]}\u2026{text[-2 * _CELL_CHARACTERS // 3 :]}"
    return Cell(text, hint="" if text == whole else whole[:_HINT_CHARACTERS], note=note)


def _spelt(value: Any) -> str:
    """As in a config."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelt, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value)


def score_columns(summaries: Sequence[dict[str, Any]]) -> list[Column]:
    keys = dict.fromkeys(key for run in summaries for key in run["scores"])
    return [_score_column(key, summaries) for key in without_perplexities(list(keys))]


def _score_column(key: str, summaries: Sequence[dict[str, Any]]) -> Column:
    values = [run["scores"][key]["value"] for run in summaries if key in run["scores"]]
    finite, best = list(filter(math.isfinite, values)), None
    if len(set(finite)) > 1 and _LOWER_IS_BETTER.search(key):
        best = min(finite)
    elif len(set(finite)) > 1 and _HIGHER_IS_BETTER.search(key):
        best = max(finite)

    def cell(run: dict[str, Any]) -> Cell:
        if (score := run["scores"].get(key)) is None:
            return Cell()
        value, step = score["value"], score["step"]
        return Cell(
            f"{value:.4f}" if 0.01 <= abs(value) < 1e6 else f"{value:.4g}",
            note="" if step == run["step"] else f"at {step:,}",
            best=value == best,
        )

    return Column(key.removeprefix("eval/"), [cell(run) for run in summaries])
