"""Each source's share of the tokens, and its loss, over the steps of a run."""

import re

import numpy as np

from olmo_resume.commands.report.charts import Chart, Curve
from olmo_resume.commands.report.run import Run
from olmo_resume.runs.columns import present

KEY = re.compile(r"sources/(.+)/(?:tokens|loss)")
_SHARE = Chart("share", "The mix: each source's share of the tokens", stacked=True, ticks=".0%")
_LOSS = Chart("loss", "Each source's loss")


def curves(run: Run) -> list[Curve]:
    rows, steps = run.rows, run.rows["step"]
    names = sorted({match[1] for match in map(KEY.fullmatch, rows) if match})
    names = [n for n in names if {f"sources/{n}/tokens", f"sources/{n}/loss"} <= rows.keys()]
    if not names:
        return []
    points = min(max(run.points // (8 * len(names)), 20), 1000)  # A longer run is averaged down.
    starts = np.arange(0, len(steps), -(-len(steps) // points))
    # The log holds totals, and one that begins or follows a gap says nothing of its own step.
    known, gained = np.diff(steps, prepend=0) == 1, {}
    for name in names:
        totals = rows[f"sources/{name}/tokens"]
        logged = present(totals)
        known[1:] &= logged[:-1] | ~logged[1:]
        gained[name] = np.nan_to_num(np.diff(totals, prepend=0))
    tokens = {name: np.add.reduceat(gained[name] * known, starts) for name in names}
    total = np.sum(list(tokens.values()), axis=0)

    def ratio(chart: Chart, name: str, above: np.ndarray, below: np.ndarray) -> Curve:
        kept = (below > 0) & np.isfinite(above)
        return Curve(chart, steps[starts][kept], above[kept] / below[kept], name)

    found = []
    for name in names:
        logged = present(losses := rows[f"sources/{name}/loss"])
        sums = np.add.reduceat(np.where(logged, losses, 0), starts)
        counts = np.add.reduceat(logged.astype(int), starts)
        found += [ratio(_SHARE, name, tokens[name], total), ratio(_LOSS, name, sums, counts)]
    return found
