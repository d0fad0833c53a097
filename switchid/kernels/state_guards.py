"""Guards on a Gaussian hidden state, by assumed-density filtering.

Guard g of `transitions.guards` fires with probability ``sigmoid(x / width)``, where the excess
``x = state_coefficients[g] @ z[t-1] + offsets[t, g]`` is Gaussian under a Kalman state estimate.
Each outcome then has the probability Z = E[sigmoid(+-x / width)], and the state given the outcome
is replaced by the Gaussian with the same moments::

    mean + P c (d log Z / d E[x])        P + P c c' P (d^2 log Z / d E[x]^2)

The guards are applied in order, and outcomes that lead to the same mode are merged by their
moments. The layouts are those of `kalman_filter`.
"""

import math
from typing import NamedTuple

from switchid.core.types import Array
from switchid.kernels.guards import ANY_SOURCE
from switchid.kernels.intrinsics import allocate_stack_array, compile_subroutine, inline_subroutine
from switchid.kernels.linalg import copy_matrix

# sigmoid(x) is the sum of weight * Phi(slope * x), to within 5e-5 (Monahan and Stefanski, 1992).
_PROBIT_WEIGHTS = (0.252201578098282, 0.585225059235736, 0.162573362665982)
_PROBIT_SLOPES = (0.907930837449693, 0.577787276140136, 0.364037729479770)
# Below this logit, sigmoid(x) equals exp(x) to 0.3%, whereas the probit tails fall too fast.
_EXPONENTIAL_TAIL = -6.0
# Below this standard score, the normal tail is replaced by its asymptotic series.
_NORMAL_TAIL = -8.0
# An impossible outcome keeps a finite weight, so that a reference sequence always has an ancestor.
_MIN_LOG_PROBABILITY = -1e100
_SQRT_TWO_PI = math.sqrt(2 * math.pi)


class StateGuards(NamedTuple):
    """G guards over a block of T samples.

    Attributes
    ----------
    sources, targets : (G,) int64, as in `kernels.guards.GuardArrays`
    state_coefficients : (G, n)
    widths : (G,)
    offsets : (T, G), the weighted sum of the input terms, less the threshold
    missing_mask : (T,), whether an input term is missing, so that no guard is tested
    log_base : (2, K, K), the log transitions where no guard fires, and where none is tested
    """

    sources: Array
    targets: Array
    state_coefficients: Array
    widths: Array
    offsets: Array
    missing_mask: Array
    log_base: Array


@compile_subroutine
def _integrate_lower_tail(mean: float, variance: float, width: float) -> tuple[float, float, float]:
    """Return log Z and its first derivative, and minus its second, in `mean`, which is <= 0."""
    if variance <= 0.0:
        if width == 0.0:
            return _MIN_LOG_PROBABILITY, 0.0, 0.0
        return mean / width - math.log1p(math.exp(mean / width)), 0.0, 0.0
    if width > 0.0:
        logit, logit_variance = mean / width, variance / width**2
        if logit + logit_variance + 3 * math.sqrt(logit_variance) < _EXPONENTIAL_TAIL:
            return logit + logit_variance / 2, 1 / width, 0.0
    deviation = math.sqrt(variance + (width / _PROBIT_SLOPES[2]) ** 2)
    score = mean / deviation
    if score < _NORMAL_TAIL:
        log_prob = max(-0.5 * score**2 - math.log(-score * _SQRT_TWO_PI), _MIN_LOG_PROBABILITY)
        return log_prob, -(score + 1 / score) / deviation, (1 - 1 / score**2) / deviation**2
    prob, first, second = 0.0, 0.0, 0.0
    for j in range(len(_PROBIT_WEIGHTS)):
        deviation = math.sqrt(variance + (width / _PROBIT_SLOPES[j]) ** 2)
        score = mean / deviation
        density = _PROBIT_WEIGHTS[j] * math.exp(-0.5 * score**2) / (_SQRT_TWO_PI * deviation)
        prob += _PROBIT_WEIGHTS[j] * 0.5 * math.erfc(-score / math.sqrt(2.0))
        first += density
        second -= density * score / deviation
    return math.log(prob), first / prob, (first / prob) ** 2 - second / prob


@inline_subroutine
def project_estimate(
    cross_cov: Array, estimate: Array, coefficients: Array, n: int
) -> tuple[float, float]:
    """Return the mean and variance of ``coefficients @ z``, and store its covariance with z."""
    mean, variance = 0.0, 0.0
    for i in range(n):
        total = 0.0
        for j in range(n):
            total += estimate[i, j] * coefficients[j]
        cross_cov[i] = total
        mean += estimate[i, n] * coefficients[i]
        variance += total * coefficients[i]
    return mean, variance


@inline_subroutine
def condition_estimate(
    estimate: Array, cross_cov: Array, slope: float, curvature: float, n: int
) -> None:
    """Apply the module's moment update in place. `curvature` is minus the second derivative."""
    for i in range(n):
        estimate[i, n] += slope * cross_cov[i]
        for j in range(n):
            estimate[i, j] -= curvature * (cross_cov[i] * cross_cov[j])


@inline_subroutine
def _merge_outcome(
    estimates: Array, log_weights: Array, index: int, estimate: Array, log_weight: float, n: int
) -> None:
    """Add a weighted Gaussian to entry `index`, and match the moments of the mixture."""
    previous = log_weights[index]
    if not log_weight > previous - 40.0:  # below the machine epsilon of the sum
        return
    if previous < log_weight - 40.0:
        copy_matrix(estimates[index], estimate, n, n + 1)
        log_weights[index] = log_weight
        return
    ratio = math.exp(log_weight - previous)
    fraction, merged = ratio / (1 + ratio), estimates[index]
    log_weights[index] = previous + math.log1p(ratio)
    for i in range(n):
        for j in range(n):
            outer = (estimate[i, n] - merged[i, n]) * (estimate[j, n] - merged[j, n])
            merged[i, j] += fraction * (estimate[i, j] - merged[i, j] + (1 - fraction) * outer)
    for i in range(n):
        merged[i, n] += fraction * (estimate[i, n] - merged[i, n])


@inline_subroutine
def split_estimate(
    guards: StateGuards,
    t: int,
    source: int,
    estimate: Array,
    log_weight: float,
    estimates: Array,
    log_weights: Array,
    first: int,
    stride: int,
    n: int,
) -> None:
    """Divide a weighted estimate of z[t-1] in mode `source` among the modes at sample t.

    Parameters
    ----------
    estimate : (n, n + 1). It is overwritten.
    estimates, log_weights : mode k's part is merged into entry ``first + k * stride``
    """
    cross_cov, fired = allocate_stack_array((n,)), allocate_stack_array((n, n + 1))
    is_missing = guards.missing_mask[t]
    for guard in range(0 if is_missing else len(guards.targets)):
        if guards.sources[guard] != source and guards.sources[guard] != ANY_SOURCE:
            continue
        mean, variance = project_estimate(cross_cov, estimate, guards.state_coefficients[guard], n)
        mean += guards.offsets[t, guard]
        rare = _integrate_lower_tail(-abs(mean), variance, guards.widths[guard])
        prob = math.exp(rare[0])
        odds = prob / (1 - prob)
        curvature = (odds * rare[1]) ** 2 + odds * (rare[1] ** 2 - rare[2]) if odds else 0.0
        common = math.log1p(-prob), -odds * rare[1], curvature
        fires, passes, sign = (common, rare, -1.0) if mean > 0 else (rare, common, 1.0)
        copy_matrix(fired, estimate, n, n + 1)
        condition_estimate(fired, cross_cov, sign * fires[1], fires[2], n)
        index = first + guards.targets[guard] * stride
        _merge_outcome(estimates, log_weights, index, fired, log_weight + fires[0], n)
        condition_estimate(estimate, cross_cov, sign * passes[1], passes[2], n)
        log_weight += passes[0]
    log_base = guards.log_base[1 if is_missing else 0, source]
    for k in range(len(log_base)):
        index = first + k * stride
        _merge_outcome(estimates, log_weights, index, estimate, log_weight + log_base[k], n)
