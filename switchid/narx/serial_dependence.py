"""The allowance for serially dependent noise when numbers of modes are compared.

A drift or a slow disturbance is equation noise with a pole near 1 that a zero nearly cancels,

    e[t] - pole e[t-1] = v[t] - zero v[t-1],    v white.

Finitely many lags approximate it poorly, and modes with staggered offsets approximate it well, so
the likelihood of a NARX model prefers extra modes. Each size is therefore also credited with what
this noise would gain. Given its decoded modes, the filter and the coefficients are estimated
alternately (Cochrane and Orcutt, 1949), and terms that only imitated the filter are removed.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array
from switchid.narx.estimation import Solution
from switchid.narx.form_settings import FORM_SETTINGS

type NoiseFilter = tuple[float, float]  # (pole, zero)


class _Regression(NamedTuple):
    """The equation of one output in all modes."""

    columns: Array  # (regressors + 1, N): each mode's terms, zero in the other modes; the output
    weights: Array  # (N,), the noise precisions
    penalties: Array  # (regressors,), on the scale of twice the log-likelihood; 0 if required


class _RegressionFit(NamedTuple):
    residuals: Array  # (N,)
    innovations: Array  # (N,), the filtered residuals
    penalty: float


def compute_serial_dependence_gain(solution: Solution) -> float:
    """Compute the increase, in nats, of the penalized log-likelihood under ARMA(1, 1) noise.

    It is zero if that noise does not pay for its parameters.
    """
    problem, result = solution.fitted
    design, equations = problem.design, result.parameters.equations
    times = np.flatnonzero(design.valid_mask)[: FORM_SETTINGS.max_sample_count]
    probs = result.statistics.probs
    modes = probs[:, times].argmax(0)
    residuals = result.statistics.residuals
    robust_weights = problem.compute_sample_weights(equations, np.ones(probs.shape), residuals)
    robust_weights = robust_weights[modes, times]
    bic_penalty, sample_ratio = math.log(design.n_scored), design.n_scored / len(times)
    is_optional = np.array([term not in solution.options.required_terms for term in design.terms])
    is_optional[0] = False  # the columns are centered
    term_penalties = is_optional * (bic_penalty + solution.excess_term_penalty)

    white_fits, colored_fits = [], []
    for output in range(design.n_outputs):
        is_estimated = problem.active[:, output].copy()
        is_estimated[:, 0] = True
        term_modes, terms = np.nonzero(is_estimated)
        columns = design.columns[np.ix_(np.append(terms, design.n_terms + output), times)]
        columns[:-1] *= modes == term_modes[:, None]
        weights = sample_ratio * robust_weights / equations.noise_covariance[modes, output, output]
        regression = _Regression(columns, weights, term_penalties[terms])
        white_fits.append(_fit_coefficients(regression, (0.0, 0.0)))
        colored_fits.append(_fit_colored_noise(regression, white_fits[-1], 2 * bic_penalty))

    def compute_cost(fits: list[_RegressionFit]) -> float:
        innovations = np.array([fit.innovations for fit in fits]) * np.sqrt(robust_weights)
        cost = sum(fit.penalty for fit in fits)
        for mode in np.unique(modes):
            own = innovations[:, modes == mode]
            # One pseudo-sample of the fitted noise keeps a rare mode from being interpolated.
            scatter = own @ own.T + equations.noise_covariance[mode]
            scatter += own.shape[1] * np.diag(problem.variance_floor)
            cost += sample_ratio * own.shape[1] * np.linalg.slogdet(scatter).logabsdet
        return cost / 2

    return max(compute_cost(white_fits) - compute_cost(colored_fits), 0.0)


def _fit_colored_noise(
    regression: _Regression, white_fit: _RegressionFit, filter_penalty: float
) -> _RegressionFit:
    """Return the best fit with a noise filter, or `white_fit` if none is worth its penalty."""
    fits = [white_fit]
    for noise_filter in FORM_SETTINGS.initial_noise_filters:
        fit = _fit_coefficients(regression, noise_filter) if any(noise_filter) else white_fit
        for _ in range(FORM_SETTINGS.noise_filter_iterations):
            fit = _fit_coefficients(regression, _fit_filter(fit.residuals, regression.weights))
        fits.append(fit._replace(penalty=fit.penalty + filter_penalty))
    return min(fits, key=lambda fit: regression.weights @ fit.innovations**2 + fit.penalty)


def _fit_filter(residuals: Array, weights: Array) -> NoiseFilter:
    """Search the zero on a grid. Given the zero, the pole is a least-squares coefficient."""
    zeros = FORM_SETTINGS.moving_average_roots
    filtered = np.array([lfilter([1.0], [1.0, -zero], residuals) for zero in zeros])
    current, previous = filtered[:, 1:], filtered[:, :-1]
    energies = previous**2 @ weights[1:] + np.finfo(float).tiny
    poles = (current * previous @ weights[1:] / energies).clip(-1.0, 1.0)
    best = ((current - poles[:, None] * previous) ** 2 @ weights[1:]).argmin()
    return float(poles[best]), zeros[best]


def _fit_coefficients(regression: _Regression, noise_filter: NoiseFilter) -> _RegressionFit:
    """Run least squares on the filtered columns, and then backward elimination."""
    columns, weights, penalties = regression
    pole, zero = noise_filter
    filtered = lfilter([1.0, -pole], [1.0, -zero], columns)
    gram = filtered * weights @ filtered.T
    ridge = GRAM_RESOLUTION * (gram.diagonal()[:-1] + 1.0)
    covariance = np.linalg.inv(gram[:-1, :-1] + np.diag(ridge))
    coefficients, is_kept = covariance @ gram[:-1, -1], np.ones(len(penalties), bool)
    while len(optional := np.flatnonzero(is_kept & (penalties > 0))):
        wald_statistics = coefficients[optional] ** 2 / covariance.diagonal()[optional]
        if (wald_statistics >= penalties[optional]).all():
            break
        weakest = optional[wald_statistics.argmin()]
        direction = covariance[weakest] / covariance[weakest, weakest]
        coefficients -= coefficients[weakest] * direction
        covariance -= np.outer(covariance[weakest], direction)
        is_kept[weakest] = False
    combination = np.append(-coefficients, 1.0)
    return _RegressionFit(combination @ columns, combination @ filtered, float(penalties @ is_kept))
