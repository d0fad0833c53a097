"""The prediction and update steps of the Kalman filter, for a time-varying linear model::

    z[t] = dynamics_matrix[j] (z[t-1], u[t-1], 1) + N(0, Q[j])        j = dynamics_index[t]
    y[t] = output_matrix[k]   (z[t],   u[t],   1) + N(0, R[k])        k = modes[t]

The first sample of a record uses the initial distribution, a dynamics matrix whose only nonzero
column is the last, so records can be concatenated. Q may be singular, and any output may be NaN.

Two array layouts recur, both with n + 1 columns. A *state estimate* [P m] is the distribution
N(m, P) of the state. A *square-root information* matrix [H e] is a likelihood exp(-|H z - e|^2 / 2)
of the state: the whitened outputs of one sample, or all later samples. Neither is ever inverted.
"""

import math
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize
from switchid.kernels.intrinsics import allocate_stack_array, expand_subroutine, inline_subroutine
from switchid.kernels.linalg import (
    add_symmetric_product,
    factorize_cholesky,
    multiply_matrices,
    solve_lower_triangular,
)

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


class SystemMatrices(NamedTuple):
    """The C-contiguous matrices of K modes, with n states, m inputs and p outputs.

    Attributes
    ----------
    dynamics_matrix : (J, n, n + m + 1), the K modes, the initial distribution, and then any
        entries for single time steps
    Q : (J, n, n)
    output_matrix : (K, p, n + m + 1)
    R : (K, p, p)
    """

    dynamics_matrix: Array
    Q: Array
    output_matrix: Array
    R: Array


class PathSamples(NamedTuple):
    """A block of T samples along one mode sequence.

    Attributes
    ----------
    y : (T, p), NaN where missing
    u, past_u : (T, m), u[t] and u[t-1]
    dynamics_index : (T,), the entry of `dynamics_matrix` and `Q` that leads into each sample
    modes : (T,)
    """

    y: Array
    u: Array
    past_u: Array
    dynamics_index: Array
    modes: Array


class ObservationCache(NamedTuple):
    """Each mode's whitened output equation, for the most recent pattern of missing outputs.

    A missing output has zero rows and columns, so all zeros is a valid initial value.

    Attributes
    ----------
    whitening_matrix : (K, p, p), L^-1 with L L' = R
    precision : (K, p, p), R^-1
    sqrt_information : (K, p, n + 1), of the most recent sample
    log_normalizer : (K,), that of the Gaussian density of the observed outputs
    """

    whitening_matrix: Array
    precision: Array
    sqrt_information: Array
    log_normalizer: Array


@inline_subroutine
def get_dimensions(
    static_states: StaticSize, static_outputs: StaticSize, Q: Array, R: Array
) -> tuple[int, int]:
    """Return the numbers of states and of outputs, from the static sizes if those are set.

    After inlining they are constants to LLVM. To numba they are plain integers, so it types the
    subroutines that receive them only once.
    """
    n, p = len(static_states) or Q.shape[1], len(static_outputs) or R.shape[1]
    return np.int64(n), np.int64(p)  # type: ignore[return-value]


@inline_subroutine
def compute_input_term(matrix: Array, i: int, u: Array, n: int) -> float:
    """Return ``matrix[i, n:] @ (u, 1)``, the contribution of the input and the offset to row i."""
    total = matrix[i, n + len(u)]
    for j in range(len(u)):
        total += matrix[i, n + j] * u[j]
    return total


@expand_subroutine
def _refactor_noise_covariance(
    cache: ObservationCache, k: int, output_matrix: Array, R: Array, y: Array, n: int, p: int
) -> None:
    """Factorize mode k's noise covariance over the outputs that are observed in `y`."""
    whitening, precision = cache.whitening_matrix[k], cache.precision[k]
    observed_count = 0
    for i in range(p):
        observed_count += not math.isnan(y[i])
        for j in range(p):
            is_observed = not math.isnan(y[i] + y[j])
            precision[i, j] = R[i, j] if is_observed else np.float64(i == j)
            whitening[i, j] = np.float64(is_observed and i == j)
    cache.log_normalizer[k] = -factorize_cholesky(precision, p) - observed_count * _LOG_SQRT_TWO_PI
    solve_lower_triangular(whitening, precision, p, np.int64(0), p)
    multiply_matrices(precision, whitening.T, whitening, p, p, p)
    multiply_matrices(cache.sqrt_information[k], whitening, output_matrix, p, p, n)


@inline_subroutine
def whiten_observation(
    cache: ObservationCache,
    k: int,
    output_matrix: Array,
    R: Array,
    y: Array,
    u: Array,
    n: int,
    p: int,
) -> float:
    """Store the likelihood of one sample under mode k in ``cache.sqrt_information[k]``.

    Parameters
    ----------
    output_matrix, R : (p, n + m + 1) and (p, p), those of mode k
    y, u : (p,) and (m,)

    Returns
    -------
    The log normalizer of the likelihood.
    """
    whitening, sqrt_information = cache.whitening_matrix[k], cache.sqrt_information[k]
    is_stale = False
    for i in range(p):
        is_stale |= math.isnan(y[i]) != (whitening[i, i] == 0)
    if is_stale:
        _refactor_noise_covariance(cache, k, output_matrix, R, y, n, p)
    for i in range(p):
        sqrt_information[i, n] = 0.0
    for j in range(p):
        if not math.isnan(y[j]):
            residual = y[j] - compute_input_term(output_matrix, j, u, n)
            for i in range(j, p):
                sqrt_information[i, n] += whitening[i, j] * residual
    return cache.log_normalizer[k]


@inline_subroutine
def predict_state(
    out: Array, state_estimate: Array, dynamics_matrix: Array, Q: Array, past_u: Array, n: int
) -> None:
    """Set `out`, (n, n + 1), to the state estimate one step later. It may be `state_estimate`."""
    propagated = allocate_stack_array((n, n + 1))
    multiply_matrices(propagated, dynamics_matrix, state_estimate, n, n, n + 1)
    add_symmetric_product(out, Q, propagated, dynamics_matrix, n, n)
    for i in range(n):
        out[i, n] = propagated[i, n] + compute_input_term(dynamics_matrix, i, past_u, n)


@inline_subroutine
def update_state(state_estimate: Array, sqrt_information: Array, row_count: int, n: int) -> float:
    """Condition `state_estimate` in place on each row of `sqrt_information` in turn.

    Returns
    -------
    log E[exp(-|H z - e|^2 / 2)] under the prior state estimate.
    """
    cross_cov, gain = allocate_stack_array((n,)), allocate_stack_array((n,))
    deviance, det = 0.0, 1.0
    for row in range(row_count):
        variance, innovation = 0.0, sqrt_information[row, n]
        for i in range(n):
            total = 0.0
            for j in range(n):
                total += state_estimate[i, j] * sqrt_information[row, j]
            cross_cov[i] = total
            variance += total * sqrt_information[row, i]
            innovation -= state_estimate[i, n] * sqrt_information[row, i]
        variance = 1.0 + max(variance, 0.0)
        for i in range(n):
            gain[i] = cross_cov[i] / variance
            state_estimate[i, n] += gain[i] * innovation
        # Joseph form. `correction` is zero except for the rounding that would make P indefinite.
        for i in range(n):
            correction = gain[i]
            for j in range(n):
                state_estimate[i, j] -= gain[i] * cross_cov[j]
                correction -= state_estimate[i, j] * sqrt_information[row, j]
            for j in range(n):
                state_estimate[i, j] += correction * gain[j]
        for i in range(n):
            for j in range(i):
                average = 0.5 * (state_estimate[i, j] + state_estimate[j, i])
                state_estimate[i, j] = state_estimate[j, i] = average
        deviance += innovation * innovation / variance
        det *= variance
        if det > 1e100:
            deviance, det = deviance + math.log(det), 1.0
    return -0.5 * (deviance + math.log(det))
