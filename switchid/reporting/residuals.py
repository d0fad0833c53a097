"""Residual analysis of the one-step predictions.

For a correct model, the standardized residuals::

    e[t] = (y[t] - E[y[t] | past]) / sqrt(Var[y[t] | past])

have unit variance, and are uncorrelated with earlier residuals and with the inputs.
"""

from dataclasses import dataclass

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.types import Array
from switchid.model.base import Model, SamplingOptions

_MAX_LAG = 25
_NORMAL_QUANTILE_975 = 1.96


@dataclass(frozen=True)
class Predictions:
    """The one-step predictive distribution of each sample.

    Attributes
    ----------
    mean, variance : (T, outputs)
    modes : (T,)
        The most probable predicted mode.
    n_modes : int
    """

    mean: Array
    variance: Array
    modes: Array
    n_modes: int


def predict_one_step(model: Model, dataset: Dataset, sampling: SamplingOptions) -> Predictions:
    """Filter every record of `dataset`."""
    filtered = model.filter_dataset(dataset, sampling, diagonal=True)
    modes = filtered.predicted_probs.argmax(1)
    return Predictions(filtered.prediction, filtered.prediction_cov, modes, model.n_modes)


def compute_rms(values: Array) -> Array:
    """Return the root mean square along axis 0, ignoring NaN. An all-NaN column gives NaN."""
    observed_mask = ~np.isnan(values)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.sqrt(np.sum(values**2, axis=0, where=observed_mask) / observed_mask.sum(0))


@dataclass(frozen=True)
class ResidualDiagnostics:
    """Statistics of the one-step residuals.

    Attributes
    ----------
    standardized : (T, outputs)
        NaN where a sample has no residual.
    rmse, fit_rate : (outputs,)
    standardized_rms : (outputs,)
        1 for a correct model.
    standardized_rms_by_mode : (K,)
        The same over all outputs, grouped by the predicted mode.
    autocorrelation : (lags, outputs)
        From lag 1.
    input_correlation : (lags + 1, outputs, inputs)
        From lag 0.
    confidence_bound : float
        The two-sided 95% bound of a sample correlation of white residuals.
    """

    standardized: Array
    rmse: Array
    fit_rate: Array
    standardized_rms: Array
    standardized_rms_by_mode: Array
    autocorrelation: Array
    input_correlation: Array
    confidence_bound: float


def compute_residual_diagnostics(dataset: Dataset, predictions: Predictions) -> ResidualDiagnostics:
    """Compute the size and the correlations of the residuals of `predictions`."""
    residuals = dataset.y - predictions.mean
    valid_mask = ~np.isnan(residuals)
    rmse = compute_rms(residuals)
    # Student noise with at most 2 degrees of freedom has no finite variance.
    has_variance = np.isfinite(predictions.variance) & (predictions.variance > 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        standardized = residuals / np.sqrt(np.where(has_variance, predictions.variance, rmse**2))
        fit_rate = 100 * (1 - rmse / compute_rms(_center_columns(dataset.y, valid_mask)))
    # Zero padding between records keeps each lagged product within one record.
    padding_indices = np.repeat(dataset.offsets[1:-1], _MAX_LAG)
    errors, inputs = (
        np.insert(_normalize_columns(values), padding_indices, 0, axis=0)
        for values in (standardized, dataset.u)
    )
    length = len(errors)
    lags = range(min(_MAX_LAG, length - 1) + 1)
    autocorrelation = [np.einsum("to,to->o", errors[lag:], errors[: length - lag]) for lag in lags]
    by_mode = (standardized[predictions.modes == mode] for mode in range(predictions.n_modes))
    return ResidualDiagnostics(
        standardized=standardized,
        rmse=rmse,
        fit_rate=fit_rate,
        standardized_rms=compute_rms(standardized),
        standardized_rms_by_mode=np.array([compute_rms(values.ravel()) for values in by_mode]),
        autocorrelation=np.array(autocorrelation)[1:],
        input_correlation=np.array([errors[lag:].T @ inputs[: length - lag] for lag in lags]),
        confidence_bound=_NORMAL_QUANTILE_975 / np.sqrt(max(valid_mask.sum(0).min(), 1)),
    )


def _center_columns(values: Array, mask: Array) -> Array:
    mean = np.sum(values, axis=0, where=mask) / np.maximum(mask.sum(0), 1)
    return np.where(mask, values - mean, np.nan)


def _normalize_columns(values: Array) -> Array:
    """Center the columns and scale them to unit norm. Missing values become 0."""
    centered = np.nan_to_num(_center_columns(values, np.isfinite(values)), copy=False)
    norms = np.linalg.norm(centered, axis=0)
    return centered / np.where(norms > 0, norms, 1)
