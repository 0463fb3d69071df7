"""Where a run's time went, and how many of its steps were thrown away."""

from typing import Any

import numpy as np

from olmo_resume.commands.report.run import STEP_SECONDS, TIME, Run
from olmo_resume.runs.columns import Columns


def account(run: Run) -> dict[str, Any]:
    """Split the time from the first start to the last sign of life."""
    timeline = run.timeline
    rows = run.rows
    branches = run.branches
    rollbacks = {
        event.abandoned for launch in timeline.launches for event in launch.named("rollback")
    }
    steps = {"restarts": 0, "rollbacks": 0}
    seconds = {"training": _total(rows), "restarts": 0.0, "rollbacks": 0.0}
    seen: set[tuple[int, float]] = set()
    for name, branch in branches.items():
        # A kill in the middle of setting rows aside can leave a second copy of them.
        if (identity := (int(branch["step"][0]), float(branch[TIME][0]))) not in seen:
            seen.add(identity)
            reason = "rollbacks" if name.partition("/")[0] in rollbacks else "restarts"
            steps[reason] += len(branch["step"])
            seconds[reason] += _total(branch)

    tables = [rows, *branches.values()]
    ends = np.concatenate([table[TIME] for table in tables])
    begins = ends - np.nan_to_num(np.concatenate([table[STEP_SECONDS] for table in tables]))
    order = np.argsort(ends)[: np.isfinite(ends).sum()]
    ends, begins = ends[order], begins[order]
    launches = [launch for launch in timeline.launches if launch.start.time is not None]
    starts = [launch.start.time or 0.0 for launch in launches]
    seconds["down"] = seconds["other"] = 0.0
    alive = None
    for launch, start, until in zip(launches, starts, [*starts[1:], np.inf], strict=False):
        first, last = np.searchsorted(ends, [start, until])
        latest = max([event.time or start for event in launch.events] + list(ends[first:last][-1:]))
        if alive is not None:  # Until its first step begins. Any run has to start once.
            seconds["down"] += max((begins[first] if first < last else latest) - alive, 0)
        alive = latest
    if alive is not None:
        seconds["other"] = max(alive - starts[0] - sum(seconds.values()), 0)
    seconds = {name: float(np.nan_to_num(value)) for name, value in seconds.items()}
    return {
        "restarts": max(len(timeline.launches) - 1, 0),
        "steps_lost": steps,
        "seconds_lost": seconds["restarts"] + seconds["down"],
        "seconds": seconds,
        "training_share": seconds["training"] / total if (total := sum(seconds.values())) else None,
    }


def _total(rows: Columns) -> float:
    return float(np.nansum(rows[STEP_SECONDS]))
