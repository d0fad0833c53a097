"""The test of whether the largest errors are isolated from the tail of the others.

For a Pareto tail with index 1 / xi, the order statistics satisfy ``m * log(e[m] / e[m + 1]) / xi
~ Exp(1)``. Hill's estimator gives xi from the errors below the gap. A heavy tail thus needs a wide
gap, and is not mistaken for contamination.
"""

from collections.abc import Iterator

import numpy as np

from switchid.core.types import Array
from switchid.fitting.outliers.settings import SETTINGS


def _select_largest(values: Array, count: int) -> Array:
    if len(values) > count:
        values = np.partition(values, len(values) - count)[len(values) - count :]
    return np.sort(values)[::-1]


def iter_gap_thresholds(errors: Array, max_count: int) -> Iterator[float]:
    """Yield, from the lowest, each of the `max_count` largest errors that has a gap below it."""
    largest = np.append(_select_largest(errors, max_count + 1), 0.0)[: max_count + 1]
    yield from largest[:-1][largest[:-1] > SETTINGS.min_gap * largest[1:]][::-1].tolist()


def measure_isolation(
    threshold: float, count: int, ordinary_errors: Array, ordinary_step: float = 0.0
) -> float:
    """Return the ratio of `threshold` to the largest ordinary error, or 0 if it is not isolated.

    Parameters
    ----------
    threshold : float
        The smallest of the `count` errors above the gap.
    ordinary_errors : (N,)
    ordinary_step : float
        Also counts as an ordinary error. If it and all the others are zero, the ratio is infinite.
    """
    errors = np.append(ordinary_errors, ordinary_step)
    tail = _select_largest(errors[errors > 0], SETTINGS.tail_length + 1)
    if not len(tail):
        return np.inf
    gap, spread = threshold / tail[0], np.log(tail / tail[-1:]).sum()
    if gap <= SETTINGS.min_gap:
        return 0.0
    spread = max(spread, SETTINGS.min_tail_index * (len(tail) - 1))
    # Minus the log of the p-value. Both `spread` and the gap are sums of exponential variables.
    significance = (len(tail) - 1) * np.log1p(count * np.log(gap) / spread) if spread else np.inf
    return float(gap) if significance >= SETTINGS.min_gap_significance else 0.0
