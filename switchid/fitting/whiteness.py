"""The test of whether a model's one-step prediction errors are uncorrelated in time."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from switchid.core.dataset import Dataset
from switchid.core.types import Array
from switchid.fitting.predictions import predict_samples
from switchid.model.base import Model

_LAG_COUNT = 5
# The test has ample power on this much data.
_MAX_SAMPLES = 20_000
_MAX_RECORDS = 50
# In median absolute innovations, about 3 standard deviations of Gaussian noise. An unpredictable
# switch causes one large innovation, and these would dominate the variance.
_CLIP_LEVEL = 4.5
# Innovations with less variance than this, relative to the predicted one, are rounding errors.
_MIN_VARIANCE = 1e-2


class WhitenessTest(NamedTuple):
    """The autocorrelation of largest magnitude, and the p-value of the Box-Pierce test."""

    correlation: float
    p_value: float


def compute_innovations(model: Model, dataset: Dataset, seed: int) -> Array:
    """Return the standardized one-step errors of the first samples, with NaN between records."""
    count = min(_MAX_SAMPLES, dataset.offsets[: _MAX_RECORDS + 1][-1])
    filtered = predict_samples(model, dataset, seed, count)
    with np.errstate(invalid="ignore", divide="ignore"):
        innovations = filtered.residuals / np.sqrt(filtered.prediction_cov)
    boundaries = dataset.offsets[1:][dataset.offsets[1:] < count]
    return np.insert(innovations, boundaries.repeat(_LAG_COUNT), np.nan, axis=0)


def run_whiteness_test(innovations: Array) -> WhitenessTest:
    """Test standardized (T, outputs) innovations, with NaN where missing."""
    correlations, statistic = [], 0.0
    for column in innovations.T:
        is_present = np.isfinite(column)
        present = column[is_present]
        if not len(present) or np.mean(present**2) < _MIN_VARIANCE:
            continue
        present = present - np.median(present)
        bound = _CLIP_LEVEL * np.median(np.abs(present)) or np.inf
        present = present.clip(-bound, bound)
        values = np.zeros(len(column))
        values[is_present] = present - present.mean()
        products = np.array([values[lag:] @ values[:-lag] for lag in range(1, _LAG_COUNT + 1)])
        correlations += list(products / (values @ values or np.inf))
        statistic += len(present) * np.sum(np.square(correlations[-_LAG_COUNT:]))
    if not correlations:
        return WhitenessTest(0.0, 1.0)
    p_value = chdtrc(len(correlations), statistic)
    return WhitenessTest(float(max(correlations, key=abs)), float(p_value))
