"""Each source's share of the tokens, and its loss, over the steps of a run."""

from typing import Any

import numpy as np

from olmo_resume.runs import history
from olmo_resume.runs.columns import present, read_columns
from olmo_resume.runs.timeline import Timeline

_POINTS = 1000  # A longer run is averaged down to this many.


def source_names(timeline: Timeline) -> list[str]:
    """Every name that a source has had."""
    events = (event for launch in timeline.launches for event in launch.named("data"))
    surveys = (event.content.get("survey", {}) for event in events if event.content)
    names = {str(name) for survey in surveys for name in survey.get("sources", ())}
    last = (key.split("/") for key in history.last_row(timeline.folder) or ())
    return sorted(names | {key[1] for key in last if key[0] == "sources" and len(key) == 3})


def describe_mixture(timeline: Timeline) -> list[dict[str, Any]]:
    if not (names := source_names(timeline)):
        return []
    keys = [f"sources/{name}/{figure}" for name in names for figure in ("tokens", "loss")]
    rows = read_columns(timeline.folder, keys)
    if not len(steps := rows["step"]):
        return []
    starts = np.arange(0, len(steps), -(-len(steps) // _POINTS))
    # The log holds totals, and one that begins or follows a gap says nothing of its own step.
    known, gained = np.diff(steps, prepend=0) == 1, {}
    for name in names:
        totals = rows[f"sources/{name}/tokens"]
        logged = present(totals)
        known[1:] &= logged[:-1] | ~logged[1:]
        gained[name] = np.nan_to_num(np.diff(totals, prepend=0))
    tokens = {name: np.add.reduceat(gained[name] * known, starts) for name in names}
    total, found = sum(tokens.values()), []
    for name in names:
        logged = present(losses := rows[f"sources/{name}/loss"])
        counts = np.add.reduceat(logged.astype(int), starts)
        if counts.any():
            sums = np.add.reduceat(np.where(logged, losses, 0), starts)
            curves = {"share": (tokens[name], total), "loss": (sums, counts)}
            found.append({"name": name} | {k: _ratio(steps[starts], *v) for k, v in curves.items()})
    return found


def _ratio(steps: np.ndarray, above: np.ndarray, below: Any) -> dict[str, list[float]]:
    kept = (below > 0) & np.isfinite(above)
    return {"x": steps[kept].tolist(), "y": (above[kept] / below[kept]).round(5).tolist()}
