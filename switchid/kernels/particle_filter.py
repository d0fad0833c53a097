"""The Rao-Blackwellized particle filter of a jump Markov linear model.

A particle is a mode sequence with the Kalman state estimate that it implies. At each sample every
particle i is extended by every mode k, which gives the candidate weight::

    w[i] p(s[t] = k | s[t-1] = modes[i]) p(y[t] | y[:t], particle i, s[t] = k)

and a selection rule reduces the candidates to the next particles. Identical particles are stored
once, with their multiplicity in the weight. `particle_sweeps` has the other selection rules.

With guards on the state, `split_particles` first conditions each particle on each next mode. The
kernels are compiled separately for `guards` of None, without that step.
"""

import math
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize
from switchid.kernels.intrinsics import (
    allocate_stack_array,
    compile_without_allocation,
    expand_subroutine,
    inline_subroutine,
)
from switchid.kernels.kalman_filter import (
    ObservationCache,
    SystemMatrices,
    compute_input_term,
    get_dimensions,
    predict_state,
    update_state,
    whiten_observation,
)
from switchid.kernels.linalg import add_symmetric_product, copy_matrix, multiply_matrices
from switchid.kernels.resampling import generate_uniform, normalize_log_weights, resample_optimal
from switchid.kernels.state_guards import StateGuards, split_estimate


class SampleBlock(NamedTuple):
    """A block of T samples, with the prior of their modes.

    Attributes
    ----------
    y : (T, p), NaN where missing
    u, past_u : (T, m), u[t] and u[t-1]
    start_mask : (T,), whether a sample starts a record
    allowed_modes : (T, K), or empty if every mode is allowed
    dynamics_offset : (T,), or empty for zeros. Mode k enters sample t by entry
        ``dynamics_offset[t] + k`` of the dynamics.
    log_initial : (K,)
    log_transition : (1 or T, K, K); entry t leads into sample t
    """

    y: Array
    u: Array
    past_u: Array
    start_mask: Array
    allowed_modes: Array
    dynamics_offset: Array
    log_initial: Array
    log_transition: Array


class ParticleSet(NamedTuple):
    """Storage for N particles, of which the first `size` are active.

    Attributes
    ----------
    state_estimates : (N, n, n + 1). Guards on the state need storage for N K particles.
    log_weights : (N,)
    modes : (N,), the last mode of each particle
    size : the kernels update the arrays in place, and return the new size
    """

    state_estimates: Array
    log_weights: Array
    modes: Array
    size: int


class Candidates(NamedTuple):
    """Workspace for the N K extensions of N particles, indexed as in `resampling`.

    Attributes
    ----------
    state_estimates : (N K, n, n + 1)
    log_weights, probs : (N K,)
    selected : (N,), the candidates that become the next particles
    """

    state_estimates: Array
    log_weights: Array
    probs: Array
    selected: Array


class FilterOutputs(NamedTuple):
    """The zeroed arrays that the filter fills. All but `log_likelihoods` may have no samples.

    Attributes
    ----------
    mode_probs, predicted_probs : (T, K)
    prediction, prediction_cov : (T, p) and (T, p, p)
    log_likelihoods : (T,)
    states : (T, n)
    """

    mode_probs: Array
    predicted_probs: Array
    prediction: Array
    prediction_cov: Array
    log_likelihoods: Array
    states: Array


@inline_subroutine
def clip_log_density(log_density: float) -> float:
    """Replace an overflow by a finite value, so that a feasible candidate stays feasible."""
    return log_density if abs(log_density) < 1e300 else -1e300


@inline_subroutine
def split_particles(
    guards: StateGuards | None,
    block: SampleBlock,
    t: int,
    particles: ParticleSet,
    count: int,
    n: int,
) -> int:
    """Condition `count` particles in place on each mode at sample t, and weight them by it.

    Returns
    -------
    The stride: particle i given mode k is entry ``k * stride + i``. It is 0 if no guard applies.
    """
    if guards is None:
        return np.int64(0)  # type: ignore[return-value]
    if block.start_mask[t]:
        return np.int64(0)  # type: ignore[return-value]
    state_estimates, log_weights, modes, _ = particles
    estimate = allocate_stack_array((n, n + 1))
    for i in range(count):
        log_weight = log_weights[i]
        copy_matrix(estimate, state_estimates[i], n, n + 1)
        for k in range(len(block.log_initial)):
            log_weights[k * count + i] = -np.inf
        split_estimate(
            guards, t, modes[i], estimate, log_weight, state_estimates, log_weights, i, count, n
        )
    return count


@inline_subroutine
def extend_particles(
    system: SystemMatrices,
    block: SampleBlock,
    t: int,
    cache: ObservationCache,
    particles: ParticleSet,
    count: int,
    stride: int,
    candidates: Candidates,
    reset_on_switch: bool,
    n: int,
    p: int,
) -> None:
    """Compute the state estimate and log weight of each extension of `count` particles to y[t].

    `stride` comes from `split_particles`. With `reset_on_switch`, a change of mode draws the state
    from the initial distribution.
    """
    dynamics_matrix, Q, output_matrix, R = system
    y, u, past_u, start_mask, allowed_modes, dynamics_offset, log_initial, log_transition = block
    state_estimates, log_weights, modes, _ = particles
    n_modes, is_start = len(R), start_mask[t]
    step = t if len(log_transition) > 1 else 0
    offset = dynamics_offset[t] if len(dynamics_offset) else 0
    estimate = allocate_stack_array((n, n + 1))
    for k in range(n_modes):
        log_normalizer = whiten_observation(cache, k, output_matrix[k], R[k], y[t], u[t], n, p)
        for i in range(count):
            log_prior = log_initial[k] if is_start else log_transition[step, modes[i], k]
            log_weight = log_weights[k * stride + i] + log_prior
            if len(allowed_modes) and not allowed_modes[t, k]:
                log_weight = -np.inf
            if log_weight > -np.inf:
                is_reset = is_start or (reset_on_switch and modes[i] != k)
                entry = n_modes if is_reset else offset + k
                previous = state_estimates[k * stride + i]
                predict_state(estimate, previous, dynamics_matrix[entry], Q[entry], past_u[t], n)
                log_density = update_state(estimate, cache.sqrt_information[k], p, n)
                log_weight += clip_log_density(log_normalizer + log_density)
                copy_matrix(candidates.state_estimates[k * count + i], estimate, n, n + 1)
            candidates.log_weights[k * count + i] = log_weight


@inline_subroutine
def replace_particles(
    particles: ParticleSet, count: int, candidates: Candidates, selected_count: int, n: int
) -> None:
    """Replace `count` particles by the first `selected_count` selected candidates."""
    for i in range(selected_count):
        candidate = candidates.selected[i]
        copy_matrix(particles.state_estimates[i], candidates.state_estimates[candidate], n, n + 1)
        particles.log_weights[i] = candidates.log_weights[candidate]
        particles.modes[i] = candidate // count


@expand_subroutine
def _predict_sample(
    system: SystemMatrices,
    block: SampleBlock,
    t: int,
    particles: ParticleSet,
    count: int,
    stride: int,
    weights: Array,
    work: Array,
    predicted_probs: Array,
    mean: Array,
    cov: Array,
    n: int,
    p: int,
) -> None:
    """Compute the predicted mode probabilities, and the `mean` and `cov` of y[t]."""
    dynamics_matrix, Q, output_matrix, R = system
    _, u, past_u, start_mask, _, dynamics_offset, log_initial, log_transition = block
    state_estimates, log_weights, modes, _ = particles
    n_modes, is_start = len(R), start_mask[t]
    step = t if len(log_transition) > 1 else 0
    offset = dynamics_offset[t] if len(dynamics_offset) else 0
    mixture, cumulative_prob = allocate_stack_array((n, n + 1)), 0.0
    projected, mode_cov, deviation = work[0], work[1], work[2, 0]
    for k in range(n_modes):
        mode_prob, estimates = 0.0, state_estimates[k * stride :]
        for i in range(count):
            log_prior = log_initial[k] if is_start else log_transition[step, modes[i], k]
            weights[i] = math.exp(log_weights[k * stride + i] + log_prior)
            mode_prob += weights[i]
        predicted_probs[k] = mode_prob
        if mode_prob < 1e-300:
            continue
        for a in range(n):
            total = 0.0
            for i in range(count):
                # A particle whose state has overflowed has zero weight and NaN moments.
                total += weights[i] * estimates[i, a, n] if weights[i] else 0.0
            mixture[a, n] = total / mode_prob
            for b in range(a + 1):
                total = 0.0
                for i in range(count):
                    outer = (estimates[i, a, n] - mixture[a, n]) * (
                        estimates[i, b, n] - mixture[b, n]
                    )
                    total += weights[i] * (estimates[i, a, b] + outer) if weights[i] else 0.0
                mixture[a, b] = mixture[b, a] = total / mode_prob
        entry = n_modes if is_start else offset + k
        predict_state(mixture, mixture, dynamics_matrix[entry], Q[entry], past_u[t], n)
        multiply_matrices(projected, output_matrix[k], mixture, p, n, n + 1)
        add_symmetric_product(mode_cov, R[k], projected, output_matrix[k], p, n)
        # Welford's update over the modes, which avoids cancellation when the mean is large.
        cumulative_prob += mode_prob
        fraction = mode_prob / cumulative_prob
        for a in range(p):
            input_term = compute_input_term(output_matrix[k], a, u[t], n)
            deviation[a] = projected[a, n] + input_term - mean[a]
            mean[a] += fraction * deviation[a]
            for b in range(a + 1):
                increment = mode_cov[a, b] + (1 - fraction) * deviation[a] * deviation[b]
                cov[a, b] = cov[b, a] = (1 - fraction) * cov[a, b] + fraction * increment


@compile_without_allocation
def run_particle_filter(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    block: SampleBlock,
    cache: ObservationCache,
    candidates: Candidates,
    work: Array,
    particles: ParticleSet,
    key: int,
    first_index: int,
    outputs: FilterOutputs,
    guards: StateGuards | None,
) -> int:
    """Run the discrete particle filter of Fearnhead and Clifford (2003) over one block.

    Without `guards`, it is exact as long as the number of mode sequences is within the capacity.

    Parameters
    ----------
    work : (3, p, p + n), workspace
    particles : those before the block. They are updated in place.
    key, first_index : the random stream, and the position in it of the block's first sample

    Returns
    -------
    The number of active particles after the block.
    """
    n, p = get_dimensions(static_states, static_outputs, system.Q, system.R)
    n_modes, count = len(system.R), particles.size
    estimates, log_weights, probs, selected = candidates
    mode_probs, predicted_probs, prediction, prediction_cov, log_likelihoods, states = outputs
    for t in range(len(block.y)):
        stride = split_particles(guards, block, t, particles, count, n)
        if len(prediction):
            _predict_sample(
                system,
                block,
                t,
                particles,
                count,
                stride,
                probs,
                work,
                predicted_probs[t],
                prediction[t],
                prediction_cov[t],
                n,
                p,
            )
        extend_particles(
            system, block, t, cache, particles, count, stride, candidates, np.False_, n, p
        )
        # The literal 0 selects the order of summation on which seeded likelihoods depend:
        # resampling breaks ties between particles by the last bit of their weights.
        log_total = normalize_log_weights(probs, log_weights, 0, count * n_modes)
        for i in range(p):
            if not math.isnan(block.y[t, i]):
                log_likelihoods[t] = log_total
        for k in range(n_modes if len(mode_probs) else 0):
            for candidate in range(k * count, (k + 1) * count):
                if probs[candidate] > 0:
                    mode_probs[t, k] += probs[candidate]
                    for i in range(n):
                        states[t, i] += probs[candidate] * estimates[candidate, i, n]
        uniform = generate_uniform(key, first_index + t)
        selected_count = resample_optimal(selected, log_weights, probs, count, n_modes, uniform)
        replace_particles(particles, count, candidates, selected_count, n)
        count = selected_count or count
    return count


@compile_without_allocation
def propagate_states(
    dynamics_matrix: Array, dynamics_index: Array, past_u: Array, previous: Array, states: Array
) -> None:
    """Simulate S state trajectories in place.

    Parameters
    ----------
    dynamics_index : (S, T)
    past_u : (T, m)
    previous : (S, n), the states before the first sample
    states : (S, T, n), the process noise on entry and the states on return
    """
    n = states.shape[2]
    for draw in range(len(states)):
        for t in range(len(past_u)):
            matrix = dynamics_matrix[dynamics_index[draw, t]]
            state = states[draw, t - 1] if t else previous[draw]
            for i in range(n):
                total = compute_input_term(matrix, i, past_u[t], n)
                for j in range(n):
                    total += matrix[i, j] * state[j]
                states[draw, t, i] += total
