"""The inner loops of `transitions.guard_regression` and `transitions.guard_selection`."""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel

# Beyond this logit, a sample's gradient is below 1e-10.
_SATURATED_LOGIT = 23.0


@compile_kernel
def evaluate_guard_objective(
    parameters: Array, regressors: Array, weights: Array, log_ratios: Array
) -> tuple[float, Array, Array]:
    """Evaluate the objective of `transitions.guard_regression`, without its prior.

    Parameters
    ----------
    parameters : (P,)
    regressors : (P, T)
    weights, log_ratios : (R, T)

    Returns
    -------
    objective : float
    gradient : (P,)
    information : (P, P)
        The negative Hessian, which may be indefinite.
    """
    size, objective = len(parameters), 0.0
    gradient, information = np.zeros(size), np.zeros((size, size))
    for row in range(len(weights)):
        for t in range(regressors.shape[1]):
            weight, log_ratio = weights[row, t], log_ratios[row, t]
            if weight == 0.0:
                continue
            prior = 0.0
            for i in range(size):
                prior += parameters[i] * regressors[i, t]
            posterior = prior + log_ratio
            if min(prior, posterior) > _SATURATED_LOGIT:
                objective += weight * min(log_ratio, 0.0)
                continue
            if max(prior, posterior) < -_SATURATED_LOGIT:
                objective -= weight * max(log_ratio, 0.0)
                continue
            prior_odds = math.exp(-abs(prior)) if abs(prior) < _SATURATED_LOGIT else 0.0
            odds = math.exp(-abs(posterior)) if abs(posterior) < _SATURATED_LOGIT else 0.0
            value = max(posterior, 0.0) - max(log_ratio, 0.0) - max(prior, 0.0)
            prior_factor, factor = 1 / (1 + prior_odds), 1 / (1 + odds)
            objective += weight * (value + math.log((1 + odds) * prior_factor))
            residual = factor * (1.0 if posterior > 0 else odds)
            residual -= prior_factor * (1.0 if prior > 0 else prior_odds)
            curvature = prior_odds * prior_factor**2 - odds * factor**2
            for i in range(size):
                gradient[i] += weight * residual * regressors[i, t]
                for j in range(size):
                    information[i, j] += weight * curvature * regressors[i, t] * regressors[j, t]
    return objective, gradient, information


@compile_kernel
def find_best_threshold(
    sorted_values: Array, orders: Array, gains: Array
) -> tuple[float, int, float, float]:
    """Find the half-line of one of C candidates on which the sum of `gains`, (T,), is largest.

    Parameters
    ----------
    sorted_values, orders : (C, N)
        Each candidate's values in increasing order, and their sample indices.

    Returns
    -------
    gain : float
        Minus infinity if no candidate has two distinct values.
    candidate : int
    sign, threshold : float
        The half-line is ``sign * (value - threshold) > 0``.
    """
    best_gain, best_candidate, best_sign, best_threshold, total = -np.inf, 0, 1.0, 0.0, 0.0
    for n in range(orders.shape[1]):
        total += gains[orders[0, n]]
    for candidate in range(len(orders)):
        values, below = sorted_values[candidate], 0.0
        for n in range(len(values) - 1):
            below += gains[orders[candidate, n]]
            gain = max(below, total - below)
            if gain > best_gain and values[n] < values[n + 1]:
                best_gain, best_candidate = gain, candidate
                best_sign = -1.0 if below > total - below else 1.0
                best_threshold = (values[n] + values[n + 1]) / 2
    return best_gain, best_candidate, best_sign, best_threshold
