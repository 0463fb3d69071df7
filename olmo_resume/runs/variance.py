"""How noisy a curve is, whatever its trend.

The second difference of a smooth curve is near zero, and that of independent noise has six times
the noise's variance. So no model of the trend is needed, and no smoothing window.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# Neighbouring second differences share values: about this many make one degree of freedom.
_VALUES_PER_DEGREE = 1.94
FEWEST_STEPS = 12  # Five degrees of freedom. A variance from fewer says nothing.


def _counted(values: np.ndarray) -> np.ndarray:
    """A loss of exactly 0 is that of a step with no targets."""
    return np.isfinite(values) & (values != 0)


def _squared_noise(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.diff(values, 2) ** 2 / 6


def detrended_variance(values: Sequence[float] | np.ndarray) -> float:
    """The variance of the finite values around their trend. NaN with fewer than three."""
    array = np.asarray(values, np.float64)
    squares = _squared_noise(array[_counted(array)])
    return float(squares.mean()) if len(squares) else math.nan


def rolling_variance(values: np.ndarray, window: int) -> np.ndarray:
    """The detrended variance of the `window` finite values that end at each one, else NaN."""
    finite = np.flatnonzero(_counted(values))
    result = np.full(len(values), math.nan)
    if len(finite) >= window:
        # Running sums would be quicker, but one huge spike would swamp every later window.
        weights = np.full(window - 2, 1 / (window - 2))
        result[finite[window - 1 :]] = np.convolve(_squared_noise(values[finite]), weights, "valid")
    return result


def compare_variance(a: np.ndarray, b: np.ndarray) -> dict[str, Any]:
    """Both variances, the ratio of b's to a's, and whether it is beyond three standard errors.

    There is no ratio unless each has FEWEST_STEPS values.
    """
    first = detrended_variance(a)
    second = detrended_variance(b)
    counts = [int(_counted(values).sum()) for values in (a, b)]
    ratio, significant = math.nan, False
    if min(counts) >= FEWEST_STEPS:
        ratio = 1.0 if first == second else second / first if first else math.nan
    if 0 < ratio < math.inf:
        degrees = [(count - 2) / _VALUES_PER_DEGREE for count in counts]
        # The log of a variance from few values has a heavy tail.
        significant = abs(math.log(ratio)) > 3 * math.sqrt(sum(2 / (n - 2) for n in degrees))
    numbers = {"a": first, "b": second, "ratio": ratio}
    return {
        **{name: number if math.isfinite(number) else None for name, number in numbers.items()},
        "significant": bool(significant),
    }
