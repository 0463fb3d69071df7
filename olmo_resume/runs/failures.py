"""A run's failures, and what each cost. It reads the events, and only a few rows for each."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from olmo_resume.runs import history, jsonl
from olmo_resume.runs.timeline import Event, Launch, Timeline

# In each row: the time of the steps that the run has kept so far, and its share of all the time.
TRAINING_SECONDS, TRAINING_SHARE = "throughput/training_seconds", "throughput/training_share"
TIME = "throughput/time"

_FAULTS = ("rank failed", "node lost", "node left out")


@dataclass(frozen=True, kw_only=True)
class Failure:
    step: int  # The last that was trained before it.
    time: float | None
    kind: str
    cause: str
    steps: int  # To be trained again.
    seconds: float  # Until training went on, and for those steps, as far as they have run again.

    def __str__(self) -> str:
        cost = f"{self.seconds:,.1f} s and {self.steps:,} step{'s' * (self.steps != 1)}"
        return f"after step {self.step:,}, {self.kind}, which cost {cost}: {self.cause}"


def find_failures(timeline: Timeline) -> list[Failure]:
    launches = timeline.launches
    starts = [launch.start.time or 0.0 for launch in launches]
    # A recovery is recorded by a later launch than the one that it ended.
    ended_by: dict[int, list[Event]] = defaultdict(list)
    for event in (event for launch in launches for event in launch.named("recovery")):
        ended_by[max(bisect_right(starts, event.noticed or 0.0) - 1, 0)].append(event)
    rows = _Rows(timeline.folder)
    return [
        failure
        for number, (launch, later) in enumerate(zip(launches, [*launches[1:], None], strict=False))
        for failure in _ending(launch, later, ended_by[number], rows)
    ]


def number_in(row: jsonl.Record | None, key: str) -> float | None:
    value = row.get(key) if row else None
    return float(value) if isinstance(value, int | float) and abs(value) < 1e18 else None


class _Rows:
    def __init__(self, folder: Path) -> None:
        self.folder, self._last_step = folder, (history.last_row(folder) or {}).get("step", 0)

    def at(self, step: int) -> jsonl.Record | None:
        return next(history.read_rows(self.folder, step, step), None)

    def seconds_between(self, step: int, later: int) -> float:
        """What the steps after the one took, up to the other or to the log's end."""
        if (later := min(later, self._last_step)) <= step:
            return 0.0
        first, last = (number_in(self.at(each), TRAINING_SECONDS) or 0.0 for each in (step, later))
        return _positive(last - first)


def _ending(
    launch: Launch, later: Launch | None, recoveries: list[Event], rows: _Rows
) -> Iterator[Failure]:
    audit = next((e for e in launch.named("audit") if e.result in ("failed", "undecided")), None)
    if audit:
        left_out = next((each for each in recoveries if each.kind == "node left out"), None)
        steps, until = audit.steps or 0, later.start.time if later else None
        down = left_out.seconds if left_out else _seconds_between(audit.time, until)
        again = rows.seconds_between(audit.step - steps + bool(left_out), audit.step)
        yield Failure(
            step=audit.step,
            time=audit.time,
            kind="wrong rank",
            cause=f"{audit.detail}.",
            steps=steps,
            seconds=_positive(down) + (again if later else 0.0),
        )
    for event in recoveries:
        if event.kind in _FAULTS and not (audit and event.kind == "node left out"):
            steps = event.steps or 0
            again = rows.seconds_between(event.step + 1, event.step + steps)  # It has the first.
            yield Failure(
                step=event.step + steps,
                time=event.noticed,
                kind=event.kind or "",
                cause=event.cause or "",
                steps=steps,
                seconds=_positive(event.seconds) + again,
            )
    stop = next(reversed(launch.named("stop")), None)
    if not (audit or recoveries) and (stop.state == "failed" if stop else later):
        yield _end_of_job(launch, later, stop, rows)


def _end_of_job(launch: Launch, later: Launch | None, stop: Event | None, rows: _Rows) -> Failure:
    """One that no `launch` recovered from. The next job has set its last rows aside, if any."""
    last_row, last = None, launch.events[-1]
    if later and later.resume:
        name = later.resume.abandoned
        last_row = history.last_row(rows.folder / history.ABANDONED / name) if name else None
    step = last_row["step"] if last_row else max(last.step, later.step if later else 0)
    ended = max(last.time or 0.0, number_in(last_row, TIME) or 0.0) or None
    steps = step - later.step if later and step > later.step else 0
    down = _seconds_between(ended, later.start.time if later else None)
    return Failure(
        step=step,
        time=ended,
        kind="job failed" if stop else "job killed",
        cause=(stop.reason or "") if stop else "It ended without a word.",
        steps=steps,
        seconds=down + rows.seconds_between(step - steps, step),
    )


def _seconds_between(time: float | None, later: float | None) -> float:
    return _positive(later - time) if time and later else 0.0


def _positive(seconds: float | None) -> float:
    return seconds if seconds and 0 < seconds < math.inf else 0.0
