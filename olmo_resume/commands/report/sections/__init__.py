"""The sections of each run's card. A new one is a template, a module and a line in SECTIONS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from olmo_resume.commands.report.charts import Curve
from olmo_resume.commands.report.run import Run
from olmo_resume.commands.report.sections import (
    events,
    experts,
    failures,
    lost_time,
    mixture,
    spikes,
)
from olmo_resume.runs.noise import across_resumes


@dataclass(frozen=True)
class Section:
    # A file in this folder. It gets the summary as `run`, and shows nothing if it has nothing.
    template: str
    # JSON values to add to the run's summary, which `--json` prints too.
    facts: Callable[[Run], dict[str, Any]] = lambda run: {}
    # The template gets their charts as `charts`, each for the macro `figure`.
    curves: Callable[[Run], list[Curve]] = lambda run: []
    # A pattern of the further keys that it needs in `Run.rows`. They get no chart of their own.
    reads: str | None = None


SECTIONS = (
    Section("lost_time.html", facts=lost_time.account),
    Section("failures.html", facts=failures.facts),
    Section("mixture.html", curves=mixture.curves, reads=mixture.KEY.pattern),
    Section("experts.html", facts=experts.facts),
    Section("resumes.html", facts=lambda run: {"resumes": across_resumes(run.timeline, run.rows)}),
    Section("spikes.html", facts=spikes.facts),
    Section("events.html", facts=events.facts),
)
