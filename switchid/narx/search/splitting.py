"""Detection of a mode that merges two true modes, and a partition of its samples.

A sample's score is its residual times its regressors. If a mode mixes two coefficient vectors, the
scores have a component along their difference whose sign follows the true mode. The noise is white
and that sign is not, so the direction is the leading eigenvector of the whitened scores'
autocovariance.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from switchid.core.types import Array
from switchid.narx.design_matrix import DesignMatrix
from switchid.narx.search.settings import DefaultSettings

_MIN_SAMPLES_PER_LAG = 10
_RANK_TOLERANCE = 1e-10


class Split(NamedTuple):
    strength: float  # the leading eigenvalue, in standard errors
    mode: int
    sample_indices: Array  # those that move to a new mode


def find_best_split(
    design: DesignMatrix,
    settings: DefaultSettings,
    mode: int,
    sample_indices: Array,
    terms: Array,
    residuals: Array,
) -> Split:
    """Partition one mode's samples. The strength is 0 if they are too few, or fit exactly.

    Parameters
    ----------
    sample_indices : (N,) int
        The mode's valid samples, in time order.
    terms : (outputs, terms) bool
    residuals : (outputs, T)
    """
    lag_count, no_split = settings.split_lag_count, Split(0.0, mode, sample_indices[:0])
    if len(sample_indices) < _MIN_SAMPLES_PER_LAG * lag_count:
        return no_split
    estimated = terms.copy()
    estimated[:, 0] = True
    term, output = (index[: settings.max_split_scores] for index in np.nonzero(estimated.T))
    scores = design.columns[term[:, None], sample_indices]
    scores *= residuals[output[:, None], sample_indices]
    values, vectors = np.linalg.eigh(scores @ scores.T / len(sample_indices))
    in_range = values > _RANK_TOLERANCE * values[-1]
    if not in_range.any():
        return no_split
    whitened = (vectors[:, in_range] / np.sqrt(values[in_range])).T @ scores
    products = [whitened[:, lag:] @ whitened[:, :-lag].T for lag in range(1, lag_count + 1)]
    persistent = np.linalg.eigh(sum(each + each.T for each in products) / np.sqrt(4 * lag_count))
    # Modes that alternate at almost every sample make the first autocovariance negative.
    alternating = np.linalg.eigh((products[0] + products[0].T) / -2)
    if persistent.eigenvalues[-1] > alternating.eigenvalues[-1]:
        eigenvalue = persistent.eigenvalues[-1]
        projection = uniform_filter1d(persistent.eigenvectors[:, -1] @ whitened, 2 * lag_count + 1)
    else:
        eigenvalue = alternating.eigenvalues[-1]
        projection = alternating.eigenvectors[:, -1] @ whitened
    strength = float(eigenvalue / np.sqrt(len(sample_indices)))
    return Split(strength, mode, sample_indices[projection > 0])
