"""Outliers within a signal's range, which only a fitted model's predictions reveal.

An outlier inflates the noise variance of its mode, or takes a mode, and so hides itself. A reading
is therefore only suspected under the model that was fitted to it, and is confirmed under a model
fitted without it.
"""

from dataclasses import replace

import numpy as np
from scipy.ndimage import maximum_filter1d

from switchid.core.dataset import Dataset
from switchid.core.results import Filtered
from switchid.core.types import Array
from switchid.fitting.estimate import Estimate
from switchid.fitting.outliers.isolation import iter_gap_thresholds, measure_isolation
from switchid.fitting.outliers.settings import SETTINGS
from switchid.fitting.predictions import predict_samples

# The median absolute value of a standard normal variable.
_NORMAL_MEDIAN = 0.6745


def find_surprising_samples(
    estimate: Estimate, dataset: Dataset, seed: int, *, confirm: bool
) -> Array:
    """Return the (T, outputs) readings with isolated errors, from which the process does not go on.

    Parameters
    ----------
    estimate : Estimate
    dataset : Dataset
        It may contain readings that `estimate` was not fitted to.
    seed : int
    confirm : bool
        If False, a gap in the errors suffices. If True, it must also be too wide for their tail,
        unless the following samples contradict the reading.
    """
    mask = np.zeros(dataset.y.shape, dtype=bool)
    predictions = predict_samples(estimate.model, dataset, seed)
    log_likelihoods = predictions.log_likelihoods
    typical = np.median(log_likelihoods[estimate.valid_mask])
    # In Gaussian standard deviations, whatever the model's noise distribution.
    errors = np.sqrt(2 * np.where(log_likelihoods != 0, typical - log_likelihoods, 0.0).clip(0.0))
    if estimate.choices.get("noise") == "student" and not confirm:
        # Outliers may be why the tails were chosen, so invert the Student density to a distance.
        freedom = float(estimate.model.degrees_of_freedom.min())
        errors = np.sqrt(freedom * np.expm1(errors**2 / (freedom + dataset.y.shape[1])))
    is_rare = find_rare_modes(estimate)[estimate.modes]
    if errors.max() < SETTINGS.min_surprise and not is_rare.any():
        return mask
    standardized = _standardize_residuals(predictions)
    errors = np.where(is_rare, np.maximum(errors, standardized.max(1)), errors)
    times, is_significant = _find_separated_onsets(errors)
    if len(times):
        mask[times, standardized[times].argmax(1)] = True
        corrections = np.nan_to_num(predictions.prediction)
        if (np.nan_to_num(dataset.y) % 1 == 0).all():  # a discrete emission takes only integers
            corrections = corrections.round()
        corrected = replace(dataset, y=np.where(mask, corrections, dataset.y))
        losses = log_likelihoods - predict_samples(estimate.model, corrected, seed).log_likelihoods
        for t, has_evidence in zip(times, is_significant | (not confirm)):
            loss = losses[t + 1 :][: SETTINGS.recovery_length].sum()
            mask[t] &= loss < (1 if has_evidence else -1) * SETTINGS.max_propagation
    return mask


def find_rare_modes(estimate: Estimate) -> Array:
    """Return the (K,) modes that may consist of outliers, whose likelihood is then no evidence."""
    evidence = estimate.mode_evidence
    is_rare = evidence.occupancy < SETTINGS.min_mode_fraction * estimate.n_scored
    return np.asarray(is_rare | evidence.is_underdetermined)


def _standardize_residuals(predictions: Filtered) -> Array:
    """Return the (T, outputs) absolute residuals, in robust standard deviations."""
    residuals = abs(predictions.residuals)
    scales = np.ma.median(np.ma.masked_invalid(residuals), axis=0).filled(0.0) / _NORMAL_MEDIAN
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.nan_to_num(residuals / scales, posinf=0.0)


def _find_separated_onsets(errors: Array) -> tuple[Array, Array]:
    """Return the times of the (T,) `errors` above a gap, and whether each is isolated.

    An error that follows a large one is left out, because that one may have caused it.
    """
    length, is_large = SETTINGS.recovery_length, errors > SETTINGS.min_surprise
    recent = maximum_filter1d(is_large, length, mode="constant", origin=(length - 1) // 2)
    onset_errors = np.where(np.append(False, recent[:-1]), 0.0, errors)
    max_count = max(int(SETTINGS.max_fraction * len(errors) / length), SETTINGS.max_sporadic_count)
    is_separated, is_isolated = np.zeros((2, len(errors)), dtype=bool)
    for threshold in iter_gap_thresholds(onset_errors, max_count):
        if threshold > SETTINGS.min_surprise:
            is_above = onset_errors >= threshold
            is_separated |= is_above
            if measure_isolation(threshold, int(is_above.sum()), onset_errors[~is_above]):
                is_isolated |= is_above
    return np.flatnonzero(is_separated), is_isolated[is_separated]
