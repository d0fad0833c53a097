"""Estimation of one guard, by logistic regression on uncertain outcomes.

Let z[t] be the guard's log odds, and r[t] the log-likelihood ratio of the data at t between the
guard firing and not firing. With sample weights w[t], the objective is::

    sum_t w[t] (log(sigmoid(z[t]) exp(r[t]) + sigmoid(-z[t])) - max(r[t], 0))
        - mean(z[t]^2) / (2 prior_deviation^2)

It is at most 0. Where r is infinite, it is that of ordinary logistic regression. The prior is
Zellner's g-prior, which is invariant to linear maps of the features, so two nearly collinear lags
can form a guard on their difference.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.kernels.guard_regression import evaluate_guard_objective
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard import Guard


@dataclass(frozen=True)
class GuardRegressionSettings:
    """The prior, and the Newton ascent."""

    # On a few thousand separable samples, this stops the width near the spacing of the samples at
    # the boundary, which is the uncertainty of the threshold. It costs about one nat.
    prior_deviation: float = 5e3
    # Stands for an infinite log-likelihood ratio.
    max_log_ratio: float = 1e7
    max_evaluations: int = 60
    # EM needs only an increase, and its next iteration continues the ascent.
    m_step_evaluations: int = 3
    # Each full step on separable data sharpens a guard by only half, so the step size is doubled
    # while the increase exceeds this multiple of the quadratic model's.
    expansion_ratio: float = 1.1
    backtracking_factor: float = 0.25


SETTINGS = GuardRegressionSettings()


class LogOdds(NamedTuple):
    """A guard's log odds, ``intercept + slopes @ (values - centers)``, on F features."""

    slopes: Array
    intercept: float

    @classmethod
    def from_guard(
        cls, guard: Guard, names: Iterable[str], features: TransitionFeatures
    ) -> LogOdds:
        """Convert `guard`. A width of 0 becomes the smallest that `max_log_ratio` can express."""
        slopes = np.array([guard.coefficients.get(name, 0.0) for name in names])
        excess = cls(slopes, float(slopes @ features.centers) - guard.threshold)
        min_width = (excess.compute_norm(features) or 1.0) / SETTINGS.max_log_ratio
        return excess.scale(1 / max(guard.width, min_width))

    def scale(self, factor: float) -> LogOdds:
        return LogOdds(factor * self.slopes, factor * self.intercept)

    def compute_norm(self, features: TransitionFeatures) -> float:
        """Return the root mean square over the samples."""
        variance = max(self.slopes @ features.covariance @ self.slopes, 0.0)
        return float(np.sqrt(self.intercept**2 + variance))

    def evaluate(self, features: TransitionFeatures) -> Array:
        """Return the (T,) log odds; the intercept at a sample without features."""
        return self.intercept + (self.slopes * features.deviations) @ features.regressors[1:]

    def to_guard(
        self, source: int | None, target: int, terms: dict[str, int], features: TransitionFeatures
    ) -> Guard:
        """Build the guard whose `terms` map to these feature indices."""
        weights = {term: float(self.slopes[index]) for term, index in terms.items()}
        intercept = self.intercept - float(self.slopes @ features.centers)
        return Guard.from_logit(source, target, weights, intercept)


def fit_log_odds(
    features: TransitionFeatures,
    directions: Array,
    initial: LogOdds,
    weights: Array,
    log_ratios: Array,
    tolerance: float,
    has_prior: bool = True,
    prior_deviation: float = SETTINGS.prior_deviation,
    max_evaluations: int = SETTINGS.max_evaluations,
) -> tuple[LogOdds, float]:
    """Maximize the objective locally, by Newton steps with the absolute values of the curvatures.

    Parameters
    ----------
    directions : (D, F)
        The slopes are a combination of these rows.
    initial : LogOdds
        It is first projected onto `directions`, by least squares over the samples.
    weights, log_ratios : (R, T)
        R outcomes at each sample. The weights are zero at a sample without features.
    tolerance : float
        In nats. A step that predicts a smaller increase is not taken.
    has_prior : bool
        If False, `prior_deviation` only damps the steps.
    prior_deviation : float
    max_evaluations : int
        Of the objective, after the first.

    Returns
    -------
    LogOdds, and its objective
    """
    regressors, basis = features.whiten(directions)
    parameters = np.append(initial.intercept, basis @ features.covariance @ initial.slopes)
    precision = prior_deviation**-2
    prior_weight = precision if has_prior else 0.0

    def evaluate(point: Array) -> tuple[float, Array, Array]:
        value, gradient, information = evaluate_guard_objective(
            point, regressors, weights, log_ratios
        )
        shrinkage = prior_weight * point
        return value - float(shrinkage @ point) / 2, gradient - shrinkage, information

    objective, gradient, information = evaluate(parameters)
    step_size, is_new_point = 1.0, True
    for _ in range(max_evaluations):
        if is_new_point:
            curvatures, axes = np.linalg.eigh(information)
            step = axes @ (gradient @ axes / (np.abs(curvatures) + precision))
            predicted = float(step @ gradient) / 2
        if predicted * min(2 * step_size, 1.0) < tolerance:
            break
        trial = evaluate(parameters + step_size * step)
        increase = trial[0] - objective
        if is_new_point := increase > 0:
            parameters, (objective, gradient, information) = parameters + step_size * step, trial
            is_underestimated = increase > SETTINGS.expansion_ratio * predicted
            step_size = min(2 * step_size, 4.0) if is_underestimated else 1.0
        else:
            step_size *= SETTINGS.backtracking_factor
    return LogOdds(parameters[1:] @ basis, float(parameters[0])), objective
