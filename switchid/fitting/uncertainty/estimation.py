"""The choice of the corrections that a fitted model's forecasts need."""

import math

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.threads import limit_library_threads
from switchid.fitting import covariance
from switchid.fitting.uncertainty.ensemble import draw_parameters
from switchid.fitting.uncertainty.settings import ENSEMBLE_SETTINGS
from switchid.fitting.uncertainty.spread import calibrate_spread
from switchid.fitting.whiteness import compute_innovations, run_whiteness_test
from switchid.model.base import Model
from switchid.model.uncertainty import UncertaintyEstimate


@limit_library_threads()
def estimate_uncertainty(
    model: Model, dataset: Dataset, sample_count: int, parameter_count: int, seed: int
) -> UncertaintyEstimate:
    """Estimate the parameter draws and the spread factors of `model`.

    Parameters
    ----------
    model : Model
    dataset : Dataset
        The training data, with NaN in place of outliers.
    sample_count, parameter_count : int
        The fit's `n_scored` and `n_parameters`.
    seed : int
    """
    whiteness = run_whiteness_test(compute_innovations(model, dataset, seed))
    is_correlated = whiteness.p_value < covariance.SETTINGS.significance_level
    draws, factors = np.empty((0, 0)), np.ones((1, len(model.outputs)))
    if is_correlated:
        factors = calibrate_spread(model, dataset, seed)
    if parameter_count > ENSEMBLE_SETTINGS.max_parameter_count:
        # Akaike's final prediction error stands in for the draws.
        value_count = sample_count * len(model.outputs)
        factors *= math.sqrt(
            (value_count + parameter_count) / max(value_count - parameter_count, 1)
        )
    elif sample_count <= ENSEMBLE_SETTINGS.max_samples_per_parameter * parameter_count:
        draws = draw_parameters(model, dataset, is_correlated, seed)
    return UncertaintyEstimate(draws, factors)
