"""The test of whether an input is computed from the current output.

A controller u[t] = f(y[t], past) makes u[t] a good regressor for y[t], and a fit that uses it
returns the inverse of the controller. The instantaneous correlation has no direction, so the test
uses two other properties of a loop. The output's noise reaches future inputs, which makes them
significant regressors (Sims, 1972). And a loop opposes the plant, so the coefficient of u[t] has
the opposite sign to the delayed response, which a regression on the past alone estimates
consistently in closed loop (Ljung, 1999, section 13.5).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array


@dataclass(frozen=True)
class FeedbackSettings:
    """The thresholds of the feedback test."""

    # The future samples of an input that are tested for feedback, and the test's level.
    lead_count: int = 2
    level: float = 1e-3
    # A sampled band-limited signal makes future inputs significant in a long record, but they
    # explain less than this fraction of what u[t] does.
    min_lead_ratio: float = 0.25
    # In standard errors. The sign of a weaker delayed response is unknown.
    min_response_significance: float = 2.5
    # A relation is exact if it leaves less than this fraction of the innovation variance.
    exact_variance_ratio: float = 1e-6


FEEDBACK_SETTINGS = FeedbackSettings()


def is_fed_back(y: Array, u: Array, past: Array, is_input_lag: Array) -> bool:
    """Return whether the relation between one output and the current input may be a controller.

    All signals are standardized, and have no missing values.

    Parameters
    ----------
    y : (N,)
    u : (N, 2 + leads)
        The input at t - 1, t, t + 1 and so on.
    past : (N, regressors)
        The constant and the lagged signals.
    is_input_lag : (regressors,) bool
        The columns of `past` that are lags of this input.
    """
    freedom = len(y) - past.shape[1] - u.shape[1]
    if freedom < 1:
        return True
    inverse_gram = np.linalg.inv(past.T @ past + GRAM_RESOLUTION * len(y) * np.eye(past.shape[1]))
    targets = np.column_stack((y, u[:, 1:]))
    coefficients = inverse_gram @ (past.T @ targets)
    innovations = targets - past @ coefficients
    output, current = innovations[:, 0], innovations[:, 1]
    past_rss, current_rss, lead_rss = (
        _compute_rss(output, innovations[:, 1:stop]) for stop in (1, 2, None)
    )
    current_gain, lead_gain = freedom * np.log([past_rss / current_rss, current_rss / lead_rss])
    has_leads = lead_gain > chdtri(u.shape[1] - 2, FEEDBACK_SETTINGS.level)

    response = is_input_lag @ coefficients[:, 0]
    response_error = np.sqrt(is_input_lag @ inverse_gram @ is_input_lag * past_rss / freedom)
    if abs(response) > FEEDBACK_SETTINGS.min_response_significance * response_error:
        is_opposing = response * (output @ current) < 0
    else:  # an exact proportional controller leaves the plant unidentifiable
        is_exact = current_rss < FEEDBACK_SETTINGS.exact_variance_ratio * past_rss
        is_opposing = is_exact and output @ current < 0
    if not is_opposing:
        return bool(has_leads and lead_gain > FEEDBACK_SETTINGS.min_lead_ratio * current_gain)
    # The plant's noise would make a controller's output colored, and change it at every sample.
    predictability = freedom * np.log(_compute_rss(u[:, 1], past[:, :1]) / _compute_rss(current))
    is_white = predictability < chdtri(past.shape[1] - 1, FEEDBACK_SETTINGS.level)
    is_held = np.median(abs(u[:, 1] - u[:, 0])) == 0
    return bool(has_leads or not (is_white or (is_held and 2 * current_rss < past_rss)))


def _compute_rss(target: Array, regressors: Array | None = None) -> float:
    """Compute the residual sum of squares of a standardized `target`, at least its resolution."""
    if regressors is not None:
        target = target - regressors @ np.linalg.lstsq(regressors, target)[0]
    return float(target @ target + GRAM_RESOLUTION * len(target))
