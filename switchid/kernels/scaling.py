"""Standardization of signals and regressors to zero mean and unit variance."""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel

# A standard deviation below this fraction of the mean magnitude is the rounding error of a
# constant column.
_CONSTANT_TOLERANCE = 1e-13


@compile_kernel
def standardize_column(values: Array, valid_mask: Array, center: bool) -> tuple[float, float, bool]:
    """Replace `values` by ``(values - center) / scale``, and by zero outside `valid_mask`.

    Parameters
    ----------
    values : (T,)
    valid_mask : (T,) bool
    center : bool
        False scales to unit root mean square, without subtracting the mean.

    Returns
    -------
    center, scale : float
        The scale of a constant column is its magnitude, or 1 if that is zero.
    is_constant : bool
        A constant column becomes zero.
    """
    count, total, magnitude, energy = 0, 0.0, 0.0, 0.0
    for t in range(len(values)):
        count += valid_mask[t]
        total += values[t] if valid_mask[t] else 0.0
        magnitude += abs(values[t]) if valid_mask[t] else 0.0
    mean = total / count if center and count else 0.0
    magnitude = magnitude / count if magnitude else 1.0
    # Dividing by the magnitude first keeps the squares from overflowing.
    for t in range(len(values)):
        energy += ((values[t] - mean) / magnitude) ** 2 if valid_mask[t] else 0.0
    relative_deviation = math.sqrt(energy / max(count, 1))
    is_constant = relative_deviation < _CONSTANT_TOLERANCE
    scale = magnitude if is_constant else magnitude * relative_deviation
    inverse = 0.0 if is_constant else 1 / scale
    for t in range(len(values)):
        values[t] = (values[t] - mean) * inverse if valid_mask[t] else 0.0
    return mean, scale, is_constant


def compute_scaling(signals: Array, *, center: bool = True) -> tuple[Array, Array, Array]:
    """Apply `standardize_column` to a copy of each column, ignoring NaN.

    Parameters
    ----------
    signals : (T, columns)

    Returns
    -------
    centers, scales : (columns,)
    is_constant : (columns,) bool
    """
    results = [standardize_column(each.copy(), np.isfinite(each), center) for each in signals.T]
    centers, scales, is_constant = np.array(results).reshape(-1, 3).T
    return centers.copy(), scales.copy(), is_constant > 0
