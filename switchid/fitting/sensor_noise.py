"""The test for sensor noise behind a NARX fit.

White noise of variance r on the output of A(q) x = B(q) u + w gives the ARMAX model

    A(q) y = B(q) u + C(q) e,    var(e) |C|^2 = var(w) + r |A|^2.

A NARX model can only approximate 1 / C by long lags. Its residuals may then be white, so no test
of them finds the cause. Instead, ARMAX models of low order are fitted on the NARX model's mode
sequence, by the prediction error method (Ljung, 1999, section 10.2). Sensor noise is reported if
one has a better BIC than the NARX model, and its C matches a large r.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtbtrs

from switchid.core.errors import FitWarning, WarningCode
from switchid.core.types import Array
from switchid.fitting.residual_data import SETTINGS, Finding, ResidualData
from switchid.model.terms import CONSTANT

# The cost of a Gauss-Newton step grows with the samples and the square of the coefficients.
_MAX_SAMPLES = 4000
_MAX_COEFFICIENTS = 120
_MAX_RESTARTS = 10
_STEP_SIZES = (1.0, 0.5, 0.2, 0.05)
# In nats. A smaller increase ends the iteration.
_TOLERANCE = 0.5
_RIDGE = 1e-10
_INITIAL_POLE = 0.7
_INITIAL_ITERATIONS = 3
# Moves the roots of C inward, so that 1 / C is stable for an integrator.
_CONTRACTION = 0.95
# With at most this many lagged terms per mode, no ARMAX model has fewer coefficients.
_MAX_COMPACT_TERM_COUNT = 4


class _ArmaxFit(NamedTuple):
    """The penalized log-likelihoods with and without C, and the (K, order) lags of A and C."""

    score: float
    arx_score: float
    output_coefficients: Array
    noise_coefficients: Array
    variances: Array


class _ArmaxProblem:
    """The valid samples of one output, with the most probable mode of each."""

    def __init__(self, data: ResidualData, output: int) -> None:
        self.data, self.output = data, output
        weights = data.weights[:, output]
        self.samples = np.flatnonzero(weights.sum(0) > 0)[:_MAX_SAMPLES]
        self.used_modes, self.modes = np.unique(
            weights.argmax(0)[self.samples], return_inverse=True
        )
        self.indicators = self.modes == np.arange(len(self.used_modes))[:, None]
        self.counts = self.indicators.sum(1)
        self.y = data.signals[output, self.samples]
        self.residuals = data.residuals[self.used_modes[self.modes], output, self.samples]
        self.penalty = np.log(len(self.samples)) / 2

    def compute_variances(self, errors: Array) -> Array:
        """Return the (K,) variances. One pooled sample keeps those of rare modes positive."""
        squares = errors**2
        return (np.bincount(self.modes, squares) + squares.mean()) / (self.counts + 1)

    def compute_log_likelihood(self, errors: Array) -> float:
        return float(-self.counts @ np.log(self.compute_variances(errors)) / 2)

    def _expand_by_mode(self, columns: Array) -> Array:
        return (self.indicators[:, None] * columns).reshape(-1, len(self.y))

    def _solve_least_squares(self, columns: Array, target: Array, errors: Array) -> Array:
        scales = self.compute_variances(errors)[self.modes] ** -0.5
        columns = columns * scales
        gram = columns @ columns.T
        norms = np.sqrt(np.diag(gram)) + np.finfo(float).tiny ** 0.25
        gram = gram / np.outer(norms, norms) + _RIDGE * np.eye(len(gram))
        if not np.isfinite(gram).all():
            return np.zeros(len(gram))
        return np.linalg.solve(gram, columns @ (target * scales) / norms) / norms

    def fit_order(self, order: int, first_lags: dict[int, int]) -> _ArmaxFit | None:
        """Fit `order` lags of each signal, from its entry of `first_lags`. None if too large."""
        lagged_signals = [
            (signal, lag)
            for signal, first in ({self.output: 1} | first_lags).items()
            for lag in range(first, max(first, 1) + order)
        ]
        mode_count, count = self.indicators.shape
        size = mode_count * (len(lagged_signals) + 1 + order)
        if size > min(_MAX_COEFFICIENTS, count // 5):
            return None
        columns = np.array([*self.data.build_lags(lagged_signals), np.ones(self.data.sample_count)])
        # A drift would otherwise appear as a root near 1 in both A and C.
        time = np.interp(self.samples, self.samples[[0, -1]], [-1, 1])
        trend = np.cumprod([time] * SETTINGS.trend_degree, axis=0)
        # The recursion of 1 / C restarts after a gap. Impulses absorb its unknown initial state.
        is_adjacent = np.array(
            [self.samples - _delay_values(self.samples, lag) == lag for lag in range(1, order + 1)]
        )
        restarts = np.flatnonzero(~is_adjacent[-1])[: _MAX_RESTARTS * order]
        impulses = np.arange(count) == restarts[:, None]
        regressors = np.vstack((self._expand_by_mode(columns[:, self.samples]), trend, impulses))

        def apply_inverse_filter(parameters: Array, values: Array) -> Array:
            band = np.zeros((order + 1, count), order="F")
            lags = parameters[len(regressors) :].reshape(mode_count, order)[self.modes].T
            for lag, row in enumerate(lags * is_adjacent, 1):
                band[lag, :-lag] = row[lag:]
            return np.asarray(dtbtrs(band, values.T, uplo="L", diag="U")[0].T)

        def compute_errors(parameters: Array) -> tuple[Array, float]:
            equation_errors = self.y - parameters[: len(regressors)] @ regressors
            errors = apply_inverse_filter(parameters, equation_errors[None])[0]
            return errors, self.compute_log_likelihood(errors)

        def get_output_coefficients(parameters: Array) -> Array:
            return parameters[: mode_count * len(columns)].reshape(mode_count, -1)[:, :order]

        coefficients = self._solve_least_squares(regressors, self.y, self.residuals)
        parameters = np.append(coefficients, np.zeros(mode_count * order))
        errors, value = compute_errors(parameters)
        arx_value = value
        # Sensor noise biases least squares toward a local optimum. The iteration of Steiglitz and
        # McBride (1965), which has C = A, provides the other initial estimates.
        trial = np.append(coefficients, np.tile(np.poly([_INITIAL_POLE] * order)[1:], mode_count))
        for _ in range(_INITIAL_ITERATIONS):
            filtered = apply_inverse_filter(trial, np.vstack((regressors, self.y)))
            coefficients = self._solve_least_squares(filtered[:-1], filtered[-1], errors)
            contraction = _CONTRACTION ** np.arange(1, order + 1)
            trial = np.append(coefficients, -get_output_coefficients(coefficients) * contraction)
            trial_errors, trial_value = compute_errors(trial)
            if not np.isfinite(trial_value):
                break
            if trial_value > value:
                parameters, errors, value = trial, trial_errors, trial_value
        for _ in range(SETTINGS.max_armax_iterations):
            past = np.array([_delay_values(errors, lag) for lag in range(1, order + 1)])
            jacobian = np.vstack((regressors, self._expand_by_mode(past * is_adjacent)))
            jacobian = apply_inverse_filter(parameters, jacobian)
            step, previous = self._solve_least_squares(jacobian, errors, errors), value
            for step_size in _STEP_SIZES:
                trial = parameters + step_size * step
                trial_errors, trial_value = compute_errors(trial)
                if trial_value > value:
                    parameters, errors, value = trial, trial_errors, trial_value
                    break
            if value - previous < _TOLERANCE:
                break
        # Only the coefficients of lags are charged, here and to the NARX model.
        arx_penalty = mode_count * len(lagged_signals) * self.penalty
        return _ArmaxFit(
            value - arx_penalty - mode_count * order * self.penalty,
            arx_value - arx_penalty,
            get_output_coefficients(parameters),
            parameters[len(regressors) :].reshape(mode_count, order),
            self.compute_variances(errors),
        )


def _delay_values(values: Array, lag: int) -> Array:
    return np.concatenate((values[:lag], values[:-lag]))


def find_sensor_noise(data: ResidualData, output: int, *, has_misfit: bool) -> Finding | None:
    """Test `output` of a NARX model. `has_misfit` says whether another test has found a cause."""
    masks = {term: mask for term, mask in data.list_model_terms(output).items() if term != CONSTANT}
    term_counts = sum(masks.values(), np.zeros(data.model.n_modes))
    factors = [term.linear_factor for term in masks if term.linear_factor]
    may_approximate = len(factors) == len(masks) and term_counts.max() > _MAX_COMPACT_TERM_COUNT
    if not has_misfit and not may_approximate:
        return None
    first_lags: dict[int, int] = {}
    for signal, lag in sorted(factors, reverse=True):
        if signal != output:
            first_lags[signal] = lag
    problem = _ArmaxProblem(data, output)
    # Term selection may have dropped a small coefficient at lag 1, which is then no dead time.
    undelayed = dict.fromkeys(data.inputs, 1) | {
        signal: min(lag, 1) for signal, lag in first_lags.items()
    }
    delays = [first_lags] if undelayed == first_lags else [first_lags, undelayed]
    with np.errstate(all="ignore"):  # A trial step can make 1 / C unstable.
        fits = [fit for each in delays if (fit := _select_order(problem, each))]
    fit = max(fits, key=lambda each: each.score, default=None)
    if fit is None:
        return None
    arx_score = max(each.arx_score for each in fits)
    narx_penalty = term_counts[problem.used_modes].sum() * problem.penalty
    gain = fit.score - (problem.compute_log_likelihood(problem.residuals) - narx_penalty)
    fractions = list(map(_compute_sensor_fraction, fit.output_coefficients, fit.noise_coefficients))
    fraction = np.average(fractions, weights=problem.counts)
    is_significant = gain > 0 and fit.score - arx_score > SETTINGS.min_gain
    if not is_significant or fraction < SETTINGS.min_sensor_fraction:
        return None
    deviation = np.sqrt(np.average(fractions * fit.variances, weights=problem.counts))
    order = fit.noise_coefficients.shape[1]
    message = (
        f"The output {data.get_name(output)!r} has sensor noise, with a standard deviation of "
        f"about {deviation:.2g}: a model of order {order} with such noise has a BIC that is lower "
        f"by {2 * gain:.0f}. Sensor noise biases the poles of a NARX model, and can appear as "
        f"extra lags or modes. Use fit_state_space with n_states={order} or more."
    )
    gain *= data.weights[:, output].sum() / len(problem.samples)
    return Finding(gain, FitWarning(message, WarningCode.SENSOR_NOISE))


def _select_order(problem: _ArmaxProblem, first_lags: dict[int, int]) -> _ArmaxFit | None:
    """Raise the order until the score decreases. Without C, a higher order must not be better."""
    best, arx_score = None, -np.inf
    for order in range(1, SETTINGS.max_armax_order + 1):
        fit = problem.fit_order(order, first_lags)
        if fit is None:
            break
        arx_score = max(arx_score, fit.arx_score)
        if best is not None and fit.score <= best.score:
            break
        best = fit
    return None if best is None else best._replace(arx_score=arx_score)


def _compute_sensor_fraction(output_coefficients: Array, noise_coefficients: Array) -> float:
    """Estimate r / var(e) by least squares on the autocovariances of C and A at nonzero lags."""
    a, c = np.append(1, -output_coefficients), np.append(1, noise_coefficients)
    a_lags, c_lags = (np.correlate(each, each, "full")[len(each) :] for each in (a, c))
    fraction = a_lags @ c_lags / (a_lags @ a_lags + np.finfo(float).tiny)
    # Above 1, the variance of w would be negative: C is then not explained by sensor noise.
    return float(np.clip(min(fraction, 2 - fraction), 0, 1))
