"""The charts that runs share, and each run's curves in them."""

import hashlib
from dataclasses import dataclass

import numpy as np

from olmo_resume.commands.report.run import NORM, RATE, SPEED, Run, is_score
from olmo_resume.runs.columns import Columns, logged
from olmo_resume.runs.noise import CE, Z_LOSS
from olmo_resume.runs.variance import rolling_variance

GROUPS = ("Loss", "Evaluation", "Training", "Other metrics")  # In the page's order.


@dataclass(frozen=True)
class Chart:
    id: str  # Of its element.
    title: str
    group: str | None = None  # One of GROUPS, unless it is in a section of one run.
    log: bool = False
    smooth: bool = False  # Whether the slider applies.
    stacked: bool = False  # Its curves are shares of a whole, at the same steps.
    ticks: str = ".4~g"  # In d3's notation.
    detail: float = 1  # Its weight when points are shared out.


@dataclass(frozen=True)
class Curve:
    chart: Chart
    steps: np.ndarray
    values: np.ndarray
    name: str | None = None  # In the legend of a section's chart.


_CE = Chart("ce", "Cross-entropy", "Loss", smooth=True, detail=4)
_Z = Chart("z", "Z-loss", "Training", smooth=True)
_NORM = Chart("norm", "Gradient norm", "Training", log=True, smooth=True, detail=2)
_RATE = Chart("lr", "Learning rate", "Training", detail=0.5)
_SPEED = Chart("speed", "Tokens per second", "Training", smooth=True, ticks=".4~s")
_OF_KEYS = {CE: _CE, NORM: _NORM, RATE: _RATE, SPEED: _SPEED, Z_LOSS: _Z}
_VARIANCES = {
    CE: Chart("ce-variance", "Cross-entropy variance", "Training", log=True, detail=0.5),
    Z_LOSS: Chart("z-variance", "Z-loss variance", "Training", log=True, detail=0.5),
}


def own_curves(run: Run, window: int) -> list[Curve]:
    """Those of the run's current history. Its variances are over `window` steps."""
    curves = _logged_curves(run, run.rows, scores=False)
    for key, chart in _VARIANCES.items():
        variance = rolling_variance(run.rows[key], window)
        known = np.isfinite(variance)
        curves.append(Curve(chart, run.rows["step"][known], variance[known]))
    scores = run.scores()
    curves += [Curve(_chart_of(key), *scores[key]) for key in without_perplexities(list(scores))]
    return [curve for curve in curves if len(curve.steps)]


def abandoned_curves(run: Run, branch: Columns) -> list[Curve]:
    """None if its steps were only run again, and so lie under the run's own curve."""
    first = np.searchsorted(run.rows["step"], branch["step"][0])
    if np.array_equal(run.rows[CE][first : first + len(branch[CE])], branch[CE], equal_nan=True):
        return []
    return [curve for curve in _logged_curves(run, branch, scores=True) if len(curve.steps)]


def without_perplexities(keys: list[str]) -> list[str]:
    """A perplexity says nothing that the loss beside it does not."""
    restated = {key.removesuffix("/CrossEntropyLoss") + "/Perplexity" for key in keys}
    return [key for key in keys if key not in restated]


def _logged_curves(run: Run, rows: Columns, *, scores: bool) -> list[Curve]:
    metrics = [key for key in without_perplexities(run.metrics) if scores or not is_score(key)]
    return [Curve(_chart_of(key), *logged(rows, key)) for key in (*_OF_KEYS, *metrics)]


def _chart_of(key: str) -> Chart:
    if key in _OF_KEYS:
        return _OF_KEYS[key]
    element = f"metric-{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:12]}"
    if is_score(key):
        return Chart(element, key, "Evaluation")
    return Chart(element, key, "Other metrics", smooth=True)
