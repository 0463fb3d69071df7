"""Gather what each run shows, and fill the page."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from olmo_resume.commands.report import curves, lost_time
from olmo_resume.commands.report.mixture import describe_mixture
from olmo_resume.commands.report.spikes import describe_rollback, describe_spikes
from olmo_resume.errors import UserError, from_os_error
from olmo_resume.runs import history, noise
from olmo_resume.runs.columns import Columns, present, read_columns
from olmo_resume.runs.noise import CE, Z_LOSS
from olmo_resume.runs.text import printable, scrub
from olmo_resume.runs.timeline import Event, Launch, Timeline
from olmo_resume.runs.variance import rolling_variance
from olmo_resume.storage.files import write_atomically

_CURVES = {
    "ce": CE,
    "z": Z_LOSS,
    "norm": "optim/total_grad_norm",
    "lr": "optim/learning_rate_group0",
    "speed": "throughput/tokens_per_second",
}
_MARKS = {"resume": "resume", "change": "change", "stage": "change", "rollback": "rollback"}


def write_report(
    folders: Sequence[Path], output: Path, tokenizer: str | None = None
) -> list[dict[str, Any]]:
    """Write the page, and return each run's summary as JSON."""
    if output.suffix.lower() not in (".html", ".htm") or not output.parent.is_dir():
        raise UserError(f"Cannot write {output}. Give an .html file in a folder that exists.")
    timelines = [Timeline(folder) for folder in folders]
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    keys = [*_CURVES.values(), *lost_time.KEYS, *noise.KEYS]
    tables = [read_columns(folder, keys) for folder in folders]
    window = min(max(max(len(rows["step"]) for rows in tables) // 20, 8), 500)
    runs, plots = [], []
    for path, timeline, rows in zip(paths, timelines, tables, strict=True):
        branches = _branches(timeline.folder)
        run = scrub(_summary(str(path.relative_to(root)), timeline, rows, branches, tokenizer))
        runs.append(run)
        plots.append(_plot(run, rows, branches, window) | {"sources": describe_mixture(timeline)})

    assets = files(__package__)
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"duration": _duration, "clock": _clock, "commas": "{:,}".format}
    environment.filters["steps"] = history.in_words
    page = environment.from_string((assets / "page.html").read_text("utf-8")).render(
        runs=runs,
        plots=plots,
        window=window,
        style=(assets / "page.css").read_text("utf-8"),
        script=(assets / "page.js").read_text("utf-8"),
        plotly=get_plotlyjs(),
    )
    try:
        write_atomically(output, page.encode(errors="backslashreplace"), durable=False)
    except OSError as error:
        message = f"Cannot write {output}: {error.strerror}. Choose another."
        raise from_os_error(error, message) from error
    return runs


def _branches(folder: Path) -> dict[str, Columns]:
    keys = [*_CURVES.values(), *lost_time.KEYS]
    branches = {
        f"{path.parent.name}/{path.name}": read_columns(path.parent, keys, path.name)
        for path in sorted((folder / history.ABANDONED).glob("*/metrics*.jsonl"))
    }
    return {name: rows for name, rows in branches.items() if len(rows["step"])}


def _summary(
    name: str,
    timeline: Timeline,
    rows: Columns,
    branches: dict[str, Columns],
    tokenizer: str | None,
) -> dict[str, Any]:
    status = history.read_status(timeline.folder) or {}
    last_losses = rows[CE][present(rows[CE])][-1:]
    return {
        "name": name,
        "state": status.get("state", "unknown"),
        "reason": status.get("reason"),
        "step": int(rows["step"][-1]) if len(rows["step"]) else 0,
        "loss": f"{last_losses[0]:.4f}" if len(last_losses) else None,
        "missing_steps": history.missing_steps(timeline.folder),
        **lost_time.account(timeline, rows, branches),
        "resumes": noise.across_resumes(timeline, rows),
        "spikes": describe_spikes(timeline, tokenizer),
        "events": [
            {"step": event.step, "time": event.time, "event": event.event, "text": text}
            for launch in timeline.launches
            for event in launch.events
            if (text := _describe_event(event, launch))
        ],
    }


def _describe_event(event: Event, launch: Launch) -> str | None:
    match event.event:
        case "start":
            device = event.environment.get("device")
            return f"{event.ranks} rank(s)" + (f" on {device}" if device else "")
        case "resume" if launch.exact is False:
            return f"Not exact: {'; '.join(event.reasons) or 'its own check failed'}"
        case "resume":
            return "Exact" if launch.exact else "Not shown to be the same run"
        case "change":
            return "; ".join(str(at) for at in event.changes if at.kind != "operational")
        case "stage" if event.changes:
            return f"Stage {event.stage}: {'; '.join(map(str, event.changes))}"
        case "data":
            return event.detail
        case "check":
            return ": ".join(filter(None, [event.result, event.detail or event.cause]))
        case "rollback":
            return describe_rollback(event)
        case "skip" if event.batches:
            return f"Batches {event.batches[0]} to {event.batches[-1]}"
        case "damage":
            return event.detail or event.reason or "A checkpoint was damaged"
        case "stop":
            return ": ".join(filter(None, [event.state, event.reason]))
    return None


def _plot(
    run: dict[str, Any], rows: Columns, branches: dict[str, Columns], window: int
) -> dict[str, Any]:
    marks = [
        {"kind": _MARKS[event["event"]], "step": event["step"], "text": event["text"]}
        for event in run["events"]
        if event["event"] in _MARKS
    ] + [
        {"kind": "spike", "step": spike["step"], "text": spike.get("cause", ""), "number": number}
        for number, spike in enumerate(run["spikes"])
    ]
    steps, near = rows["step"], sorted({mark["step"] for mark in marks})
    lines = {name: curves.pack(steps, rows[key], near) for name, key in _CURVES.items()}
    for name in ("ce", "z"):
        variance = rolling_variance(rows[_CURVES[name]], window)
        known = np.isfinite(variance)
        lines[f"{name}-variance"] = curves.pack(steps[known], variance[known], near)
    return {
        "name": run["name"],
        "marks": marks,
        "lines": lines,
        "branches": [
            {name: curves.pack(branch["step"], branch[key]) for name, key in _CURVES.items()}
            for branch in branches.values()
            if not _repeated(branch, rows)
        ],
    }


def _repeated(branch: Columns, rows: Columns) -> bool:
    """Whether these steps were only run again, and so lie under the run's own curve."""
    first = np.searchsorted(rows["step"], branch["step"][0])
    again = rows[CE][first : first + len(branch[CE])]
    return np.array_equal(again, branch[CE], equal_nan=True)


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(min(seconds, 1e12)), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def _clock(seconds: float | None) -> str:
    if seconds is None or not 0 <= seconds < 1e11:
        return ""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
