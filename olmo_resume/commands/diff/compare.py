"""Find the first step at which two runs differ."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.commands.diff.cause import explain
from olmo_resume.runs import history, noise
from olmo_resume.runs.columns import present, read_columns, select
from olmo_resume.runs.compare import Mismatch, causal_order, first_mismatch
from olmo_resume.runs.text import scrub
from olmo_resume.runs.timeline import Timeline

_KEY = re.compile(r"[\w/.-]+", re.ASCII)
# A row that has lost one of these shows too little of its step.
_NEEDED = ("data/digest", "state/digest", "train/CrossEntropyLoss")


def diff_runs(a: Path, b: Path) -> dict[str, Any]:
    """Compare the steps that both runs trained. The result is JSON: see docs/run-folder.md."""
    runs = Timeline(a), Timeline(b)
    keys = _compared_keys(runs)
    trained = [_trained_steps(run) for run in runs]  # First, since a live run goes on.
    rows = [read_columns(run.folder, [*keys, *noise.KEYS]) for run in runs]
    steps, *places = np.intersect1d(
        rows[0]["step"], rows[1]["step"], assume_unique=True, return_indices=True
    )
    differs, compared, partial = np.zeros((3, len(steps)), bool)
    for key in keys:
        x, y = rows[0][key][places[0]], rows[1][key][places[1]]
        both = present(x) & present(y)
        compared |= both
        differs |= both & (x.view(np.int64) != y.view(np.int64))
        if key in _NEEDED:
            partial |= present(x) != present(y)
    compared &= ~partial
    common = max(first for first, _ in trained), min(last for _, last in trained)
    unseen = history.without([common], _spans(steps[compared]))
    rows = [{key: table[key] for key in ("step", *noise.KEYS)} for table in rows]

    first, mismatch = _first_mismatch(runs, steps[differs])
    result: dict[str, Any] = {
        "identical": bool(compared.any()) and mismatch is None,
        "first_difference": first,
        "cause": None,
        "compared": _extent(steps[compared]),
        "runs": [
            {
                "folder": str(run.folder),
                **_extent(own["step"]),
                "missing": history.without([span], _spans(own["step"])),
                "not_compared": _spans(np.setdiff1d(own["step"], steps[compared])),
                "resumes": noise.across_resumes(run, own, other),
            }
            for run, span, own, other in zip(runs, trained, rows, reversed(rows), strict=True)
        ],
    }
    # The steps before a difference are equal, and would only pull the ratios towards 1.
    later = steps >= (first or 0)
    tails = [select(table, place[later]) for table, place in zip(rows, places, strict=True)]
    result |= {"variance": noise.variances(*tails), "variance_steps": _extent(steps[later])}
    if first is not None and mismatch is not None:
        result |= explain(runs, first, mismatch, tails)
    elif result["identical"] and unseen and not runs[0].folder.samefile(runs[1].folder):
        detail = (
            f"Both runs trained {history.in_words(unseen)}, but their logs do not both show it."
        )
        result |= {"identical": False, "cause": "missing rows", "detail": detail}
    elif result["identical"] and (step := _finished_early(result["runs"])):
        result |= {"identical": False, "first_difference": step + 1, "cause": "length"}
    elif result["identical"]:
        result["detail"] = f"Identical in {history.in_words(_spans(steps[compared]))}."
        for name, run in zip("AB", result["runs"], strict=True):
            if run["not_compared"]:
                result["detail"] += f" Only {name} holds {history.in_words(run['not_compared'])}."
    return scrub(result)


def _trained_steps(run: Timeline) -> history.Span:
    """The steps that the folder's log should hold, by all that the folder says."""
    run_id = run.current[-1].start.run_id if run.current else None
    began = min((at.lowest_step for at in run.current if at.start.run_id == run_id), default=0)
    stops = run.current[-1].named("stop") if run.current else []
    status = history.read_status(run.folder) or {}
    endings = [(status.get("state"), status.get("step")), *((at.state, at.step) for at in stops)]
    reached = [
        # A job that fails or is killed may not have written its last row.
        *(step for state, step in endings if state in ("finished", "stopped", "preempted")),
        *(entry.step for entry in Catalog([layout.list_run(str(run.folder))]).current),
        (history.last_row(run.folder) or {}).get("step"),
    ]
    return began + 1, max((step for step in reached if type(step) is int), default=0)


def _finished_early(runs: list[dict[str, Any]]) -> int | None:
    """The step at which one run ended for good while the other went on."""
    short, long = sorted(runs, key=lambda run: run["last"])
    finished = (history.read_status(short["folder"]) or {}).get("state") == "finished"
    return short["last"] if finished and short["last"] < long["last"] else None


def _compared_keys(runs: tuple[Timeline, Timeline]) -> list[str]:
    """The keys of the first rows and the last. The digests stand for any that come and go."""
    keys = {"data/digest", "state/digest", *noise.KEYS}
    for run in runs:
        for _, row in zip(range(256), history.read_rows(run.folder), strict=False):
            keys |= row.keys()
        keys |= (history.last_row(run.folder) or {}).keys()
    return sorted(key for key in keys if _KEY.fullmatch(key) and causal_order(key) is not None)


def _first_mismatch(
    runs: tuple[Timeline, Timeline], steps: np.ndarray
) -> tuple[int | None, Mismatch | None]:
    for step in map(int, steps):
        a, b = (next(history.read_rows(run.folder, step, step), {}) for run in runs)
        if mismatch := first_mismatch(a, b):
            return step, mismatch
    return None, None


def _extent(steps: np.ndarray) -> dict[str, int | None]:
    first, last = map(int, steps[[0, -1]]) if len(steps) else (None, None)
    return {"steps": len(steps), "first": first, "last": last}


def _spans(steps: np.ndarray) -> list[history.Span]:
    runs = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs if len(run)]
