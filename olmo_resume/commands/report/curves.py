"""Curves for the page: few enough points to open at once, and every spike among them."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from olmo_resume.commands.report.charts import Curve
from olmo_resume.commands.report.run import STEP_SECONDS, TOKENS
from olmo_resume.runs.columns import Columns, logged

PAGE_POINTS = 800_000  # 8.5 MB of text.
MAX_POINTS = 60_000  # The page thins these again for the steps in view, so zooming shows more.
_MIN_POINTS = 32
_DETAIL_STEPS = 100  # Steps this close to an event are kept, while there is room.
_SPIKE_DEVIATIONS = 8  # Median absolute deviations, of which normal noise passes 1 in 30 million.
_TIME_KNOTS = 300


def share_out(curves: Sequence[Curve], points: int) -> list[int]:
    """The most points for each curve. What a short one leaves goes to the others."""
    limits = [0] * len(curves)
    weight = sum(curve.chart.detail for curve in curves)
    needs = [len(curve.steps) / curve.chart.detail for curve in curves]
    for index in np.argsort(needs):
        curve = curves[index]
        limits[index] = min(max(int(points * curve.chart.detail / weight), _MIN_POINTS), MAX_POINTS)
        points -= min(limits[index], len(curve.steps))
        weight -= curve.chart.detail
    return limits


def thin(steps: np.ndarray, values: np.ndarray, events: Sequence[int], limit: int) -> np.ndarray:
    """The positions to draw: each bucket's lowest, highest and first gap, any other spike in it,
    and those near events. A quarter of the limit is left for the buckets' means."""
    count = len(values)
    if count <= limit:
        return np.arange(count)
    buckets = _buckets(values, limit)
    finite = np.isfinite(buckets)
    starts = np.arange(0, buckets.size, buckets.shape[1])
    keep = np.zeros(buckets.size, bool)
    keep[starts + np.where(finite, buckets, np.inf).argmin(axis=1)] = True
    keep[starts + np.where(finite, buckets, -np.inf).argmax(axis=1)] = True
    keep[(starts + finite.argmin(axis=1))[~finite.all(axis=1)]] = True
    keep[_spikes(buckets, most=limit // 8)] = True
    reach = min(_DETAIL_STEPS, limit // (16 * max(len(events), 1)))
    for place in np.searchsorted(steps, events):
        keep[max(place - reach, 0) : place + reach + 1] = True
    keep[[0, count - 1]] = True
    return np.flatnonzero(keep[:count])


def _buckets(values: np.ndarray, limit: int) -> np.ndarray:
    width = -(-len(values) // (limit // 4))
    return np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)


def _spikes(buckets: np.ndarray, *, most: int) -> np.ndarray:
    """The positions that stand furthest above their neighbours, if far beyond the noise."""
    with np.errstate(over="ignore", invalid="ignore"):
        rise = (buckets - np.median(buckets, axis=1, keepdims=True)).ravel()
    rise[~np.isfinite(rise)] = 0
    high = np.flatnonzero(rise > _SPIKE_DEVIATIONS * np.median(np.abs(rise)))
    return high[np.argsort(-rise[high])[:most]]


def pack(curve: Curve, events: Sequence[int], limit: int) -> dict[str, Any]:
    """A thinned curve gets its buckets' means too, since extremes cannot be smoothed."""
    steps, values = curve.steps, curve.values
    kept = slice(None) if curve.chart.stacked else thin(steps, values, events, limit)
    packed: dict[str, Any] = {"name": curve.name, **_points(steps[kept], values[kept])}
    if curve.chart.smooth and len(steps) > limit:
        starts = np.arange(0, len(steps), _buckets(values, limit).shape[1])
        finite = np.isfinite(values)
        with np.errstate(over="ignore", invalid="ignore"):
            sums = np.add.reduceat(np.where(finite, values, 0), starts)
            means = sums / np.add.reduceat(finite.astype(int), starts)
        packed["means"] = _points(steps[[*(starts[1:] - 1), -1]], means)
    return packed


def axes(rows: Columns) -> dict[str, dict[str, list[float]]]:
    """For tokens and for training time, the points between which the page interpolates a step.

    Time starts at 0 before the first row, and the page adds that of the steps which led there.
    """
    found = {}
    steps, tokens = _finite(rows, TOKENS)
    if len(steps):
        slopes = np.diff(tokens) / np.diff(steps)
        bends = np.flatnonzero(np.diff(slopes)) + 1  # Where the batch changed.
        knots = np.unique([0, *bends[:: len(bends) // 2000 + 1], len(steps) - 1])
        found["tokens"] = {"x": steps[knots].tolist(), "y": tokens[knots].tolist()}
    steps, seconds = _finite(rows, STEP_SECONDS)
    if len(steps):
        steps, total = np.r_[steps[0] - 1, steps], np.r_[0, seconds.clip(0, 1e9).cumsum()]
        knots = np.unique([1, *np.linspace(0, len(steps) - 1, _TIME_KNOTS).astype(int)])
        found["time"] = {"x": steps[knots].tolist(), "y": total[knots].round(4).tolist()}
    return found


def _finite(rows: Columns, key: str) -> tuple[np.ndarray, np.ndarray]:
    steps, values = logged(rows, key)
    return steps[np.isfinite(values)], values[np.isfinite(values)]


def _points(steps: np.ndarray, values: np.ndarray) -> dict[str, str]:
    """Base64 of int32 steps and float32 values, little-endian."""
    with np.errstate(over="ignore", invalid="ignore"):
        arrays = {"x": steps.astype("<i4"), "y": values.astype("<f4")}
    return {axis: base64.b64encode(array.tobytes()).decode() for axis, array in arrays.items()}
