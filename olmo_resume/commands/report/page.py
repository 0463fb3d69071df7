"""Gather what each run shows, and fill the page."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from olmo_resume.commands.report import curves, table
from olmo_resume.commands.report.charts import GROUPS, Chart, abandoned_curves, own_curves
from olmo_resume.commands.report.run import TOKENS, Run, read_run
from olmo_resume.commands.report.sections import SECTIONS
from olmo_resume.commands.report.trunks import Fork, first_resume, with_trunks
from olmo_resume.errors import UserError, from_os_error
from olmo_resume.runs import history
from olmo_resume.runs.columns import logged
from olmo_resume.runs.noise import CE
from olmo_resume.runs.text import printable, scrub
from olmo_resume.runs.timeline import Timeline
from olmo_resume.storage.files import write_atomically

_ASSETS = Path(__file__).parent
_MARKS = {"resume": "resume", "change": "change", "stage": "change", "rollback": "rollback"}


@dataclass(frozen=True)
class _Drawing:
    """One run's part of the charts."""

    for_script: dict[str, Any]
    shared_charts: list[Chart]
    section_charts: dict[str, list[Chart]]  # By the section's template.


def write_report(
    folders: Sequence[Path], output: Path, tokenizer: str | None = None
) -> list[dict[str, Any]]:
    """Write the page, and return each run's summary as JSON."""
    if output.suffix.lower() not in (".html", ".htm") or not output.parent.is_dir():
        raise UserError(f"Cannot write {output}. Give an .html file in a folder that exists.")
    timelines, forks = with_trunks([Timeline(folder) for folder in folders])
    names = _names([each.folder for each in timelines], given=len(folders))
    longest = max(sum(b - a + 1 for a, b in history.logged_steps(each)) for each in folders)
    window = min(max(longest // 20, 8), 500)
    settings = table.differing_settings(folders)
    summaries, drawings = [], []
    for index, timeline in enumerate(timelines):  # Only one run's rows are in memory at a time.
        run = read_run(
            names[index],
            timeline,
            patterns=[section.reads for section in SECTIONS if section.reads],
            tokenizer=tokenizer,
            points=curves.PAGE_POINTS // len(timelines),
        )
        summary, fork = None, forks.get(index)
        if index < len(folders):
            trunk = fork and {"name": names[fork.trunk], "step": fork.step}
            summary = scrub(_summary(run) | {"trunk": trunk, "settings": settings[index]})
            summaries.append(summary)
        offshoots = [each.step for each in forks.values() if each.trunk == index]
        drawings.append(_draw(run, summary, window=window, fork=fork, offshoots=offshoots))
    try:
        page = _render(summaries, drawings, window)
        write_atomically(output, page.encode(errors="backslashreplace"), durable=False)
    except OSError as error:
        message = f"Cannot write {output}: {error.strerror}. Choose another."
        raise from_os_error(error, message) from error
    return summaries


def _names(folders: Sequence[Path], *, given: int) -> list[str]:
    """As much of each path as tells the given runs apart."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    root = os.path.commonpath([path.parent for path in paths[:given]])
    return [os.path.relpath(path, root) for path in paths]


def _summary(run: Run) -> dict[str, Any]:
    folder, steps = run.timeline.folder, run.rows["step"]
    status = history.read_status(folder) or {}
    resume = first_resume(run.timeline)
    (_, losses) = logged(run.rows, CE)
    (_, tokens) = logged(run.rows, TOKENS)
    summary = {
        "name": run.name,
        "state": status.get("state", "unknown"),
        "reason": status.get("reason"),
        "step": int(steps[-1]) if len(steps) else 0,
        "tokens": int(tokens[-1]) if len(tokens) and np.isfinite(tokens[-1]) else None,
        "loss": f"{losses[-1]:.4f}" if len(losses) else None,
        "scores": {
            key: {"step": int(at[-1]), "value": float(values[-1])}
            for key, (at, values) in run.scores().items()
        },
        "loaded": resume and resume.checkpoint,
        "missing_steps": history.missing_steps(folder),
        "metrics_left_out": run.metrics_left_out,
    }
    for section in SECTIONS:
        summary |= section.facts(run)
    return summary


def _draw(
    run: Run,
    summary: dict[str, Any] | None,
    *,
    window: int,
    fork: Fork | None,
    offshoots: list[int],
) -> _Drawing:
    """A run with no summary is here only as a trunk, up to the last of its `offshoots`."""
    marks = _marks(summary) if summary else []
    own = own_curves(run, window)
    abandoned = [(rows, abandoned_curves(run, rows)) for rows in run.branches.values() if summary]
    of_sections = {section.template: section.curves(run) for section in SECTIONS if summary}
    every = [
        curve
        for group in (own, *(found for _, found in abandoned), *of_sections.values())
        for curve in group
    ]
    near = sorted({*offshoots, *(mark["step"] for mark in marks)})
    limits = curves.share_out(every, run.points)
    packed = {id(c): curves.pack(c, near, limit) for c, limit in zip(every, limits, strict=True)}
    in_sections: dict[str, list[Any]] = {}
    for curve in (curve for found in of_sections.values() for curve in found):
        in_sections.setdefault(curve.chart.id, []).append(packed[id(curve)])
    return _Drawing(
        for_script={
            "name": scrub(run.name),
            "fork": fork and asdict(fork),
            "until": None if summary else max(offshoots),
            "marks": marks,
            "axes": curves.axes(run.rows),
            "lines": {curve.chart.id: packed[id(curve)] for curve in own},
            "branches": [
                {"axes": curves.axes(rows), "lines": {c.chart.id: packed[id(c)] for c in found}}
                for rows, found in abandoned
                if found
            ],
            "sections": in_sections,
        },
        shared_charts=[
            curve.chart
            for curve in every
            if curve.chart.group and summary and np.isfinite(curve.values).any()
        ],
        section_charts={
            template: list(dict.fromkeys(curve.chart for curve in found))
            for template, found in of_sections.items()
        },
    )


def _marks(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"kind": _MARKS[event["event"]], "step": event["step"], "text": event["text"][:160]}
        for event in summary["events"]
        if event["event"] in _MARKS
    ] + [
        {"kind": "spike", "step": spike["step"], "text": spike.get("cause", ""), "number": number}
        for number, spike in enumerate(summary["spikes"])
    ]


def _render(summaries: list[dict[str, Any]], drawings: list[_Drawing], window: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"duration": _duration, "clock": _clock, "commas": "{:,}".format}
    environment.filters |= {"steps": history.in_words, "short": _short}
    charts = dict.fromkeys(chart for drawing in drawings for chart in drawing.shared_charts)
    return environment.get_template("page.html").render(
        runs=summaries,
        settings=table.setting_columns(summaries),
        scores=table.score_columns(summaries),
        groups={group: [chart for chart in charts if chart.group == group] for group in GROUPS},
        sections=[section.template for section in SECTIONS],
        section_charts=[drawing.section_charts for drawing in drawings],
        plots=[drawing.for_script for drawing in drawings],
        window=window,
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script="\n".join((_ASSETS / name).read_text("utf-8") for name in ("curves.js", "page.js")),
        plotly=get_plotlyjs(),
    )


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(min(seconds, 1e12)), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def _clock(seconds: float | None) -> str:
    if seconds is None or not 0 <= seconds < 1e11:
        return ""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")


def _short(count: int) -> str:
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.4g}{suffix}"
    return f"{count:,}"
