"""Recursions along single trajectories of a linear model with guards on its hidden state."""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize
from switchid.kernels.guards import ANY_SOURCE
from switchid.kernels.intrinsics import allocate_stack_array, compile_without_allocation
from switchid.kernels.kalman_filter import (
    ObservationCache,
    PathSamples,
    SystemMatrices,
    compute_input_term,
    get_dimensions,
    predict_state,
    update_state,
    whiten_observation,
)
from switchid.kernels.linalg import copy_matrix
from switchid.kernels.resampling import sample_categorical
from switchid.kernels.state_guards import (
    StateGuards,
    condition_estimate,
    project_estimate,
    split_estimate,
)

# A guard that moves the state's mean and variance by less than this fraction gets no factor.
_MIN_EFFECT = 1e-6
# The range of the variance ratio of a factor. Below 1, the factor is a proper likelihood.
_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 1e-8, 1 - 1e-6


@compile_without_allocation
def approximate_guard_factors(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    samples: PathSamples,
    start_mask: Array,
    guards: StateGuards,
    cache: ObservationCache,
    estimates: Array,
    log_weights: Array,
    factors: Array,
) -> float:
    """Filter whole records along one mode sequence, and express each guard as a Gaussian factor.

    This is one forward pass of expectation propagation (Minka, 2001).

    Parameters
    ----------
    estimates, log_weights : (K, n, n + 1) and (K,), workspace
    factors : (T, G, n + 1), zeroed. Entry t receives the square-root information on z[t] that has
        the same effect on the filter as p(s[t+1] | s[t], z[t]).

    Returns
    -------
    log p(y, s | u), without the probabilities of the records' first modes.
    """
    dynamics_matrix, Q, output_matrix, R = system
    y, u, past_u, dynamics_index, modes = samples
    n, p = get_dimensions(static_states, static_outputs, Q, R)
    estimate, scratch = allocate_stack_array((n, n + 1)), allocate_stack_array((n, n + 1))
    cross_cov, total = allocate_stack_array((n,)), 0.0
    for i in range(n):
        for j in range(n + 1):
            estimate[i, j] = 0.0
    for t in range(len(y)):
        entry, k = dynamics_index[t], modes[t]
        if not start_mask[t]:
            for mode in range(len(R)):
                log_weights[mode] = -np.inf
            copy_matrix(scratch, estimate, n, n + 1)
            zero, one = np.int64(0), np.int64(1)
            split_estimate(
                guards, t, modes[t - 1], scratch, 0.0, estimates, log_weights, zero, one, n
            )
            total += log_weights[k]
            if log_weights[k] > -np.inf:
                for guard in range(len(guards.targets)):
                    coefficients = guards.state_coefficients[guard]
                    new_mean, new_variance = project_estimate(
                        cross_cov, estimates[k], coefficients, n
                    )
                    mean, variance = project_estimate(cross_cov, estimate, coefficients, n)
                    if not variance > 0:
                        continue
                    shift, ratio = new_mean - mean, new_variance / variance
                    if abs(shift) / math.sqrt(variance) + abs(1 - ratio) < _MIN_EFFECT:
                        continue
                    ratio = min(max(ratio, _MIN_VARIANCE_RATIO), _MAX_VARIANCE_RATIO)
                    root = math.sqrt((1 / ratio - 1) / variance)
                    for i in range(n):
                        factors[t - 1, guard, i] = root * coefficients[i]
                    factors[t - 1, guard, n] = root * (mean + shift / (1 - ratio))
                    slope, curvature = shift / variance, (1 - ratio) / variance
                    condition_estimate(estimate, cross_cov, slope, curvature, n)
                copy_matrix(estimate, estimates[k], n, n + 1)
        predict_state(estimate, estimate, dynamics_matrix[entry], Q[entry], past_u[t], n)
        total += whiten_observation(cache, k, output_matrix[k], R[k], y[t], u[t], n, p)
        total += update_state(estimate, cache.sqrt_information[k], p, n)
    return total


@compile_without_allocation
def simulate_guarded_states(
    dynamics_matrix: Array,
    noise_roots: Array,
    guards: StateGuards,
    base: Array,
    past_u: Array,
    uniforms: Array,
    start: int,
    states: Array,
    modes: Array,
) -> None:
    """Draw S trajectories of modes and states in place, from sample `start` on.

    Parameters
    ----------
    noise_roots : (K, n, n), factors of Q
    base : (2, K, K), the exponential of `guards.log_base`
    past_u : (T, m). Entry 0 leads into sample `start`, as that of `guards` and `uniforms` does.
    uniforms : (S, T, G + 1)
    states : (S, start + T, n), standard normal noise on entry and the states on return
    modes : (S, start + T)
    """
    n, guard_count = states.shape[2], len(guards.targets)
    noise = allocate_stack_array((n,))
    for draw in range(len(states)):
        for t in range(len(past_u)):
            source, previous = modes[draw, start + t - 1], states[draw, start + t - 1]
            mode, is_missing = -1, guards.missing_mask[t]
            for guard in range(0 if is_missing else guard_count):
                if guards.sources[guard] == source or guards.sources[guard] == ANY_SOURCE:
                    excess, uniform = guards.offsets[t, guard], uniforms[draw, t, guard]
                    for i in range(n):
                        excess += guards.state_coefficients[guard, i] * previous[i]
                    if excess > guards.widths[guard] * math.log((uniform + 1e-300) / (1 - uniform)):
                        mode = guards.targets[guard]
                        break
            if mode < 0:
                probs, uniform = base[1 if is_missing else 0, source], uniforms[draw, t, -1]
                mode = sample_categorical(probs, np.int64(0), len(probs), uniform)
            modes[draw, start + t], state = mode, states[draw, start + t]
            for i in range(n):
                noise[i] = state[i]
            for i in range(n):
                total = compute_input_term(dynamics_matrix[mode], i, past_u[t], n)
                for j in range(n):
                    total += dynamics_matrix[mode, i, j] * previous[j]
                    total += noise_roots[mode, i, j] * noise[j]
                state[i] = total
