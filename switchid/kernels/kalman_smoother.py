"""The Kalman smoother along one mode sequence, in the model and layouts of `kalman_filter`.

A backward square-root information filter computes [H e], the likelihood of y[t:] as a function of
the predicted state x = A z[t-1] + B u[t-1] + offset. Given all outputs the states are still a
Markov chain, with ``E[z[t] | z[t-1]] = x + Q H' (e - H x)``, so one forward pass gives the
smoothed moments without a forward filter. The *scaled disturbance* r = H' (e - H x) is the smoothed
noise times the inverse of its covariance (Durbin and Koopman, 2012, sections 4.5 and 7.3.3).

During a long dwell in one mode, H and P reach a steady state. At dynamic sizes the smoother then
updates only e and the mean, at a cost of O(n^2) per sample instead of O(n^3).
"""

import math
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize
from switchid.kernels.intrinsics import (
    allocate_stack_array,
    compile_without_allocation,
    inline_subroutine,
)
from switchid.kernels.kalman_filter import (
    ObservationCache,
    PathSamples,
    SystemMatrices,
    compute_input_term,
    get_dimensions,
    whiten_observation,
)
from switchid.kernels.linalg import (
    add_symmetric_product,
    are_matrices_close,
    compute_square_root,
    copy_matrix,
    factorize_cholesky,
    multiply_matrices,
    solve_lower_triangular,
    triangularize_system,
)


class SmootherSums(NamedTuple):
    """The smoother's sums for one equation ``target = matrix x + N(0, cov)``, for each matrix.

    x is (z[t-1], u[t-1], 1) in the state equation and (z[t], u[t], 1) in the output equation.
    With e the equation's noise, G = `matrix_gradient`, W = `twice_covariance_gradient`, and
    expectations given y and the mode sequence::

        sum E[x x'] = moments                    the sample count N is moments[-1, -1]
        sum E[e x'] = cov G                      d log p(y | path) / d matrix = G
        sum E[e e'] = N cov + cov W cov          d log p(y | path) / d cov = W / 2

    The identities also hold for a singular covariance and with missing outputs.
    """

    moments: Array
    matrix_gradient: Array
    twice_covariance_gradient: Array


class SmootherOutputs(NamedTuple):
    """The arrays that `smooth_forward` fills. An empty one, other than `means`, is skipped.

    Attributes
    ----------
    means : (T, n), the smoothed states
    covs : (T, n, n), their covariances
    scaled_disturbances : (T, n + p), zeroed. It receives the gradient of the log-likelihood in a
        constant added to each equation at each sample, and requires the sums.
    state_sums, output_sums : are added to
    """

    means: Array
    covs: Array
    scaled_disturbances: Array
    state_sums: SmootherSums
    output_sums: SmootherSums


@inline_subroutine
def _is_same_as_next(y: Array, dynamics_index: Array, modes: Array, t: int) -> bool:
    """Whether samples t and t + 1 have the same matrices and the same missing outputs."""
    is_same = dynamics_index[t] == dynamics_index[t + 1] and modes[t] == modes[t + 1]
    for i in range(y.shape[1]):
        is_same &= math.isnan(y[t, i]) == math.isnan(y[t + 1, i])
    return is_same


@inline_subroutine
def _absorb_factors(information: Array, factors: Array, n: int) -> None:
    """Multiply `information`, (n, n + 1), in place by each nonzero row of `factors`."""
    columns = allocate_stack_array((n + 1, n + 1))
    for row in range(len(factors)):
        is_used = False
        for j in range(n + 1):
            is_used |= factors[row, j] != 0
            columns[j, n] = factors[row, j]
            for i in range(n):
                columns[j, i] = information[i, j]
        if is_used:
            triangularize_system(information, columns, n + 1, np.int64(0), n)


@compile_without_allocation
def filter_backward(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    samples: PathSamples,
    cache: ObservationCache,
    work: Array,
    boundary: Array,
    out: Array,
    include_current: bool,
    factors: Array | None,
) -> float:
    """Run the backward square-root information filter over one block of samples.

    Parameters
    ----------
    work : (n + 1, n + p), workspace
    boundary : (n, n + 1), the information on the block's last state from the later samples.
        It is replaced by the information on the state before the block.
    out : (T, n, n + 1), receives the information on z[t] from y[t+1:]
    include_current : store instead the information from y[t:] on z[t] minus its process noise
    factors : (T, G, n + 1), further square-root information on each state. The returned value
        omits their residuals.

    Returns
    -------
    The logarithm of the factor of the likelihood that does not depend on the state.
    """
    dynamics_matrix, Q, output_matrix, R = system
    y, u, past_u, dynamics_index, modes = samples
    n, p = get_dimensions(static_states, static_outputs, Q, R)
    information, updated = allocate_stack_array((n, n + 1)), allocate_stack_array((n, n + 1))
    product, cov = allocate_stack_array((n, n)), allocate_stack_array((n, n))
    copy_matrix(information, boundary, n, n + 1)
    log_factor, log_det, is_steady = 0.0, 0.0, False
    for t in range(len(y) - 1, -1, -1):
        entry, k = dynamics_index[t], modes[t]
        is_steady = is_steady and _is_same_as_next(y, dynamics_index, modes, t)
        if factors is not None:
            is_steady = False
            _absorb_factors(information, factors[t], n)
        start = n if is_steady else 0
        if not include_current:
            copy_matrix(out[t], information, n, n + 1)

        # Measurement update: stack the whitened outputs under [H e], and triangularize.
        log_factor += whiten_observation(cache, k, output_matrix[k], R[k], y[t], u[t], n, p)
        for j in range(start, n + 1):
            for i in range(n):
                work[j, i] = information[i, j]
            for i in range(p):
                work[j, n + i] = cache.sqrt_information[k, i, j]
        log_factor -= 0.5 * triangularize_system(updated, work, n + p, start, n)

        # Integrate out the process noise: whiten by the Cholesky factor of I + H Q H'.
        if not is_steady:
            multiply_matrices(product, updated, Q[entry], n, n, n)
            for i in range(n):
                for j in range(n):
                    cov[i, j] = 1.0 if i == j else 0.0
            add_symmetric_product(cov, cov, product, updated, n, n)
            log_det = factorize_cholesky(cov, n)
        solve_lower_triangular(updated, cov, n, start, n + 1)
        log_factor -= log_det
        if include_current:
            copy_matrix(out[t], updated, n, n + 1)

        # Substitute the state equation.
        if not is_steady:
            multiply_matrices(product, updated, dynamics_matrix[entry], n, n, n)
            is_steady = not len(static_states) and are_matrices_close(product, information, n)
            copy_matrix(information, product, n, n)
        for i in range(n):
            information[i, n] = updated[i, n]
        for j in range(n):
            input_term = compute_input_term(dynamics_matrix[entry], j, past_u[t], n)
            for i in range(n):
                information[i, n] -= updated[i, j] * input_term
    copy_matrix(boundary, information, n, n + 1)
    return log_factor


@inline_subroutine
def _compute_scaled_disturbance(
    out: Array, whitening: Array, sqrt_information: Array, mean: Array, size: int, n: int
) -> None:
    """Set `out` to ``whitening' (e - H mean)``."""
    for i in range(size):
        out[i] = 0.0
    for row in range(size):
        residual = sqrt_information[row, n]
        for j in range(n):
            residual -= sqrt_information[row, j] * mean[j]
        for i in range(size):
            out[i] += whitening[row, i] * residual


@inline_subroutine
def _compute_covariance_terms(
    cross_term: Array,
    quadratic_term: Array,
    work: Array,
    whitening: Array,
    precision: Array,
    whitened_root: Array,
    root: Array,
    size: int,
    n: int,
) -> None:
    """Compute the terms of an equation's gradients that come from the state covariance.

    For the scaled disturbance r, `cross_term` receives -Cov(r, z), and `quadratic_term` receives
    Cov(r) - `precision`. `whitened_root` is `whitening` times the equation's matrix times `root`,
    the square root of the state covariance. `cross_term` may be `whitened_root`.
    """
    multiply_matrices(work, whitening.T, whitened_root, size, size, n)
    multiply_matrices(cross_term, work, root.T, size, n, n)
    for i in range(size):
        for j in range(i + 1):
            quadratic_term[i, j] = -precision[i, j]
    add_symmetric_product(quadratic_term, quadratic_term, work, work, size, n)


@inline_subroutine
def _accumulate_sums(
    sums: SmootherSums,
    index: int,
    disturbance: Array,
    mean: Array,
    cov: Array,
    u: Array,
    cross_term: Array,
    quadratic_term: Array,
    size: int,
    n: int,
) -> None:
    """Add one sample to entry `index` of `sums`. Symmetric sums get only their lower triangle."""
    moments, matrix_gradient = sums.moments[index], sums.matrix_gradient[index]
    covariance_gradient = sums.twice_covariance_gradient[index]
    for i in range(n):
        for j in range(i + 1):
            moments[i, j] += mean[i] * mean[j] + cov[i, j]
    for i in range(size):
        for j in range(n):
            matrix_gradient[i, j] += disturbance[i] * mean[j] - cross_term[i, j]
        for j in range(i + 1):
            covariance_gradient[i, j] += disturbance[i] * disturbance[j] + quadratic_term[i, j]
    for i in range(len(u) + 1):
        value = u[i] if i < len(u) else 1.0
        for j in range(n):
            moments[n + i, j] += value * mean[j]
        for j in range(i):
            moments[n + i, n + j] += value * u[j]
        moments[n + i, n + i] += value * value
        for j in range(size):
            matrix_gradient[j, n + i] += disturbance[j] * value


@compile_without_allocation
def smooth_forward(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    samples: PathSamples,
    cache: ObservationCache,
    work: Array,
    sqrt_information: Array,
    state_estimate: Array,
    outputs: SmootherOutputs,
) -> None:
    """Propagate the smoothed state through one block of samples.

    For an almost noiseless output the gains are large, and a product with the covariance on both
    sides would be lost to rounding. All such products therefore use its square root.

    Parameters
    ----------
    work : (3, p, max(n, p)), workspace
    sqrt_information : (T, n, n + 1), from `filter_backward` with `include_current`
    state_estimate : (n, n + 1), of the state before the block. It is replaced by that of the
        block's last state.
    """
    dynamics_matrix, Q, output_matrix, R = system
    y, u, past_u, dynamics_index, modes = samples
    means, covs, scaled_disturbances, state_sums, output_sums = outputs
    n, p = get_dimensions(static_states, static_outputs, Q, R)
    has_sums = len(state_sums.moments) > 0
    mean, predicted = allocate_stack_array((n,)), allocate_stack_array((n,))
    disturbance = allocate_stack_array((n,))
    cov, next_cov = allocate_stack_array((n, n)), allocate_stack_array((n, n))
    root, next_root = allocate_stack_array((n, n)), allocate_stack_array((n, n))
    whitened_root = next_cov  # its last use precedes the first write to next_cov
    gain, product = allocate_stack_array((n, n)), allocate_stack_array((n, n))
    cross_term, quadratic_term = allocate_stack_array((n, n)), allocate_stack_array((n, n))
    is_steady, steady_index = False, 0
    copy_matrix(cov, state_estimate, n, n)
    compute_square_root(root, cov, n)
    for i in range(n):
        mean[i] = state_estimate[i, n]
    for t in range(len(y)):
        entry, k = dynamics_index[t], modes[t]
        A, noise_cov, H = dynamics_matrix[entry], Q[entry], sqrt_information[t]
        for i in range(n):
            predicted[i] = compute_input_term(A, i, past_u[t], n)
            for j in range(n):
                predicted[i] += A[i, j] * mean[j]
        _compute_scaled_disturbance(disturbance, H, H, predicted, n, n)
        is_steady = (
            is_steady
            and entry == dynamics_index[t - 1]
            and are_matrices_close(H, sqrt_information[steady_index], n)
        )
        updates_cov = (has_sums or len(covs) > 0) and not is_steady
        if updates_cov:
            multiply_matrices(next_root, A, root, n, n, n)
            multiply_matrices(whitened_root, H, next_root, n, n, n)
        if has_sums:
            if updates_cov:
                multiply_matrices(product, H.T, H, n, n, n)
                _compute_covariance_terms(
                    cross_term, quadratic_term, gain, H, product, whitened_root, root, n, n
                )
            _accumulate_sums(
                state_sums,
                entry,
                disturbance,
                mean,
                cov,
                past_u[t],
                cross_term,
                quadratic_term,
                n,
                n,
            )
        if updates_cov:
            # With G = Q H' and F = A - G H A, the next covariance is F cov F' + Q - G G'.
            multiply_matrices(gain, noise_cov, H.T, n, n, n)
            multiply_matrices(product, gain, whitened_root, n, n, n)
            for i in range(n):
                for j in range(n):
                    next_root[i, j], product[i, j] = next_root[i, j] - product[i, j], -gain[i, j]
            add_symmetric_product(next_cov, noise_cov, product, gain, n, n)
            add_symmetric_product(next_cov, next_cov, next_root, next_root, n, n)
            is_steady = not len(static_states) and are_matrices_close(next_cov, cov, n)
            steady_index = t
            copy_matrix(cov, next_cov, n, n)
            compute_square_root(root, cov, n)
        if len(covs):
            copy_matrix(covs[t], cov, n, n)
        for i in range(n):
            for j in range(n):
                predicted[i] += noise_cov[i, j] * disturbance[j]
            means[t, i] = mean[i] = predicted[i]
        is_observed = False
        for i in range(p):
            is_observed |= not math.isnan(y[t, i])
        if has_sums and is_observed:
            whiten_observation(cache, k, output_matrix[k], R[k], y[t], u[t], n, p)
            whitening, observation = cache.whitening_matrix[k], cache.sqrt_information[k]
            scratch, cross, quadratic = work[0], work[1], work[2]
            multiply_matrices(cross, observation, root, p, n, n)
            _compute_covariance_terms(
                cross, quadratic, scratch, whitening, cache.precision[k], cross, root, p, n
            )
            residual = scratch[0]
            _compute_scaled_disturbance(residual, whitening, observation, mean, p, n)
            _accumulate_sums(output_sums, k, residual, mean, cov, u[t], cross, quadratic, p, n)
            if len(scaled_disturbances):
                for i in range(p):
                    scaled_disturbances[t, n + i] = residual[i]
        if len(scaled_disturbances):
            for i in range(n):
                scaled_disturbances[t, i] = disturbance[i]
    copy_matrix(state_estimate, cov, n, n)
    for i in range(n):
        state_estimate[i, n] = mean[i]
    for symmetric in (
        state_sums.moments,
        state_sums.twice_covariance_gradient,
        output_sums.moments,
        output_sums.twice_covariance_gradient,
    ):
        for index in range(len(symmetric)):
            for i in range(symmetric.shape[1]):
                for j in range(i):
                    symmetric[index, j, i] = symmetric[index, i, j]
