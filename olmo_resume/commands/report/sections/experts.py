"""How evenly the routers spread the tokens: by layer and expert, and by layer over the steps."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from olmo_resume.commands.report.run import Run
from olmo_resume.config.consent import read_run_config
from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs import history, jsonl

_KEY = "moe/load"  # In some rows: for each layer with experts, the tokens that chose each.
_MOST_STEPS, _MOST_COLUMNS = 60, 512
# Of the load over the layer's mean: a shade begins at each. The template's key shows them.
_SHADES = (1e-9, 0.25, 0.5, 0.8, 1.25, 2, 4)


def facts(run: Run) -> dict[str, Any]:
    tables = _tables(run.timeline.folder) if "moe/max_load" in run.rows else {}
    if not tables:
        return {}
    step = max(tables)
    last = tables[max(tables)]
    steps = [each for each, table in tables.items() if table.shape == last.shape]
    together = -(-last.shape[1] // _MOST_COLUMNS)
    load = np.maximum.reduceat(last, np.arange(0, last.shape[1], together), axis=1)
    busiest = np.stack([tables[each].max(axis=1) for each in steps], axis=1)
    return {
        "experts": {
            "step": step,
            "count": last.shape[1],
            "idle": int(np.count_nonzero(last == 0)),
            "layers": _layer_numbers(run.timeline.folder, len(last)),
            "by_expert": _picture(load, list(range(0, last.shape[1], together))),
            "by_step": _picture(busiest, steps),
        }
    }


def _picture(load: np.ndarray, columns: list[int]) -> dict[str, Any]:
    shades = np.digitize(load, _SHADES)
    return {"columns": columns, "load": load.round(2).tolist(), "shades": shades.tolist()}


def _tables(folder: Path) -> dict[int, np.ndarray]:
    """At steps spread over the run, and its last: each expert's load over its layer's mean."""
    key = f'"{_KEY}"'.encode()
    places = []
    tables = {}
    with jsonl.reading(folder / history.METRICS) as file:
        while line := jsonl.read_line(file):
            if key in line and line.endswith(b"\n"):
                places.append(file.tell() - len(line))
        for index in np.linspace(0, len(places) - 1, min(len(places), _MOST_STEPS)).round():
            file.seek(places[int(index)])
            row = jsonl.decode(jsonl.read_line(file)) or {}
            with suppress(KeyError, TypeError, ValueError, OverflowError):  # A damaged row.
                counts = np.array(row[_KEY], np.int64)
                if counts.ndim == 2 and counts.size and counts.min() >= 0:
                    means = counts.mean(axis=1, keepdims=True)
                    tables[row["step"]] = counts / np.where(means > 0, means, 1)
    return tables


def _layer_numbers(folder: Path, count: int) -> list[int]:
    """The log leaves out the dense layers."""
    with suppress(OlmoResumeError):
        if len(layers := read_run_config(folder).model.expert_layers) == count:
            return layers
    return list(range(count))
