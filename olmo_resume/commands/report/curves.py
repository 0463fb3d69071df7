"""Curves for the page: few enough points to open at once, and every extreme among them."""

import base64
from collections.abc import Sequence

import numpy as np

from olmo_resume.runs.columns import present

MAX_POINTS = 40_000  # The page thins these again for the steps in view, so zooming shows more.
_DETAIL_STEPS = 100  # Every step this close to an event is kept.


def thin(steps: np.ndarray, values: np.ndarray, events: Sequence[int] = ()) -> np.ndarray:
    """The positions to draw: each bucket's lowest, highest and first gap, and those near events."""
    count = len(values)
    if count <= MAX_POINTS:
        return np.arange(count)
    width = -(-count // (MAX_POINTS // 2))
    buckets = np.pad(values, (0, -count % width), mode="edge").reshape(-1, width)
    finite = np.isfinite(buckets)
    keep = np.zeros(buckets.size, bool)
    starts = np.arange(len(buckets)) * width
    keep[starts + np.where(finite, buckets, np.inf).argmin(axis=1)] = True
    keep[starts + np.where(finite, buckets, -np.inf).argmax(axis=1)] = True
    keep[(starts + finite.argmin(axis=1))[~finite.all(axis=1)]] = True
    reach = min(_DETAIL_STEPS, MAX_POINTS // (2 * max(len(events), 1)))
    for place in np.searchsorted(steps, events):
        keep[max(place - reach, 0) : place + reach] = True
    keep[[0, count - 1]] = True
    return np.flatnonzero(keep[:count])


def pack(steps: np.ndarray, values: np.ndarray, events: Sequence[int] = ()) -> dict[str, str]:
    """The thinned curve as base64 arrays: int32 steps and float32 values, little-endian."""
    logged = present(values)
    steps, values = steps[logged], values[logged]
    kept = thin(steps, values, events)
    with np.errstate(over="ignore", invalid="ignore"):
        arrays = {"x": steps[kept].astype("<i4"), "y": values[kept].astype("<f4")}
    return {axis: base64.b64encode(array.tobytes()).decode() for axis, array in arrays.items()}
