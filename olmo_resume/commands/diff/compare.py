"""Find the first step at which two runs differ, and why."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.config import config_from_dict, config_to_dict, read_yaml
from olmo_resume.config.changes import LAYOUT, compare
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.changes import changes_between
from olmo_resume.runs import history, noise
from olmo_resume.runs.columns import Columns, present, read_columns, select
from olmo_resume.runs.compare import Mismatch, causal_order, first_mismatch
from olmo_resume.runs.text import scrub
from olmo_resume.runs.timeline import SettingChange, Timeline

_KEY = re.compile(r"[\w/.-]+", re.ASCII)
# These act only through values that each row holds. Where the rows agree, they are not the cause.
_ACTS_THROUGH = {
    "data": ("data.", "seed", "global_train_batch_size", "fast_forward", "restore_data", "epoch"),
    "learning rate": (
        "optimizer.learning_rate",
        "scheduler.",
        "max_duration",
        "spikes.lr_",
        "reset_optimizer_state",
    ),
}
_ALSO_ACTS_DIRECTLY = ("seed", "scheduler.grad_clip")
# A row that has lost one of these shows too little of its step.
_NEEDED = ("data/digest", "state/digest", "train/CrossEntropyLoss")
# The parts of the environment that change no bit, or only along with the number of ranks.
_HARMLESS = {"python", "numpy", "driver", "nccl", "nodes", "ranks"}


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
        result |= _explain(runs, first, mismatch, tails)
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


def _explain(
    runs: tuple[Timeline, Timeline], step: int, mismatch: Mismatch, tails: list[Columns]
) -> dict[str, Any]:
    launches = [run.launch_of(step) for run in runs]
    settings = _different_settings(runs, step)
    environment = _different_environment(runs, step)
    # What was done to a run just before this step, which its config need not show.
    notes = []
    resumed = []
    inexact = False
    in_stages = 0
    for name, run, launch in zip("AB", runs, launches, strict=True):
        if launch and launch.resume and launch.step == step - 1:
            resumed.append(name)
            inexact |= any(change.kind == "one_shot" for change in launch.changes)
            notes += [f"{name} resumed at step {step - 1}", *launch.resume.reasons]
        if (stage := run.stage_of(step)) and stage.stage:
            began = stage.changes and stage.step == step - 1
            notes.append(f"{name} {'began' if began else 'was in'} stage {stage.stage}")
            in_stages += not began
        notes += [
            f"{name} rolled back to step {event.to_step} after a spike at step {event.onset}"
            for past in run.current
            for event in past.named("rollback")
            if event.to_step is not None and event.to_step < step <= event.step
        ]
    indirect = tuple(prefix for prefixes in _ACTS_THROUGH.values() for prefix in prefixes)
    direct = [
        change
        for change in settings
        if change.kind != "one_shot"
        and (not change.key.startswith(indirect) or change.key.startswith(_ALSO_ACTS_DIRECTLY))
    ]
    if mismatch.cause in _ACTS_THROUGH:
        cause = mismatch.cause
        named = [change for change in settings if change.key.startswith(_ACTS_THROUGH[cause])]
        detail = f"The runs used {'other data' if cause == 'data' else 'other learning rates'}"
        detail += f" ({'; '.join(map(str, named))})." if named else "."
        if edits := _different_data(runs, step) if cause == "data" else []:
            detail += f" From A's data to B's, {'; '.join(edits)}."
        if len({str(launch.start.data) for launch in launches if launch}) > 1:
            detail += " Their token files differ."
        elif (
            resumed and not settings and not edits and len(notes) == len(resumed) + in_stages
        ):  # Just a resume.
            detail += " No setting accounts for it: this points to a faulty restore."
    elif direct or inexact:
        cause = "setting"
        detail = f"The runs had other settings ({'; '.join(map(str, direct or notes))})."
    elif environment:
        cause = "environment"
        detail = f"Steps agree only to rounding here ({'; '.join(environment)})."
    else:
        cause = "state"
        detail = "The data, the learning rate and the recorded settings and environment agree. " + (
            "This points to a faulty restore."
            if resumed
            else f"`olmo-resume replay RUN --step {step}` shows which run does not repeat."
        )
    return {
        "cause": cause,
        "detail": detail,
        "stage": mismatch.cause,
        "key": mismatch.key,
        "values": [mismatch.expected, mismatch.found],
        "notes": notes,
        "settings": [{"key": c.key, "a": c.old, "b": c.new} for c in settings],
        "environment": environment,
        "findings": noise.data_findings(tails[0], tails[1], launches[0], launches[1]),
    }


def _different_data(runs: tuple[Timeline, Timeline], step: int) -> list[str]:
    a, b = (run.data_of(step) for run in runs)
    if not (a and b):
        return []
    old = DataIndex.from_json(a["survey"])
    new = DataIndex.from_json(b["survey"])
    return changes_between(old, new).in_words


def _different_settings(runs: tuple[Timeline, Timeline], step: int) -> list[SettingChange]:
    a, b = (_settings_at(run, step) for run in runs)
    if a is None or b is None:
        return []
    launches = (run.launch_of(step) for run in runs)
    portable = all(at and at.start.environment.get("determinism") == "portable" for at in launches)
    return [
        SettingChange(*change)
        for change in compare(a, b)
        if change.kind != "operational" and not (portable and change.key in LAYOUT)
    ]


def _settings_at(run: Timeline, step: int) -> dict[str, Any] | None:
    if not (path := run.folder / "config.yaml").is_file():
        return None
    settings = config_to_dict(config_from_dict(read_yaml(path)))
    run.rewind(settings, step)
    if (writer := run.launch_of(step)) and writer.start.microbatch_size:  # What `auto` chose.
        settings["device_train_microbatch_size"] = writer.start.microbatch_size
    return settings


def _different_environment(runs: tuple[Timeline, Timeline], step: int) -> list[str]:
    launch_a, launch_b = (run.launch_of(step) for run in runs)
    if launch_a is None or launch_b is None:
        return []
    a, b = launch_a.start.environment, launch_b.start.environment
    found = [
        f"{key}: {a[key]} -> {b[key]}"
        for key in sorted(a.keys() & b.keys() - _HARMLESS)
        if a[key] != b[key]
    ]
    modes = a.get("determinism"), b.get("determinism")
    ranks = launch_a.start.ranks, launch_b.start.ranks
    if ranks[0] != ranks[1] and ("fixed" in modes or "off" in modes):
        found.append(f"ranks: {ranks[0]} -> {ranks[1]}, without determinism: portable")
    # On a CPU even the fastest kernels repeat, so `off` excuses nothing there.
    elif "off" in modes and not str(a.get("device")).lower().startswith("cpu"):
        found.append("determinism: off")
    return found
