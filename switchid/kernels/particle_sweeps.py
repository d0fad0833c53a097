"""Sweeps over the mode sequence of a jump Markov linear model, with the states integrated out.

Each sweep extends particles as `particle_filter` does, and has its own selection rule. Three of
them condition on a reference sequence s'. They weight candidate c by how well it explains the rest
of the reference, using the backward information filter along s'::

    ancestor_weight[c] = weight[c] p(y[t+1:] | y[:t+1], candidate c, s'[t+1:])

Guards on the state enter that filter as Gaussian factors (`guarded_paths`).

The sweeps share their first arguments with `particle_filter.run_particle_filter`. Each one updates
`particles` in place, returns their new number, and fills `ancestry`, (T, N), with
``parent * K + mode`` for every particle.
"""

import math
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize
from switchid.kernels.intrinsics import (
    allocate_stack_array,
    compile_subroutine,
    compile_without_allocation,
    inline_subroutine,
)
from switchid.kernels.kalman_filter import (
    ObservationCache,
    SystemMatrices,
    get_dimensions,
    update_state,
)
from switchid.kernels.linalg import copy_matrix
from switchid.kernels.particle_filter import (
    Candidates,
    ParticleSet,
    SampleBlock,
    clip_log_density,
    extend_particles,
    replace_particles,
    split_particles,
)
from switchid.kernels.resampling import (
    add_particle,
    find_argmax,
    generate_uniform,
    normalize_log_weights,
    sample_categorical,
)
from switchid.kernels.state_guards import StateGuards

# A greedy sweep prunes a sequence whose log weight is this far below the best. The ratio is under
# the machine epsilon.
_BEAM_WIDTH = 40.0


class Reference(NamedTuple):
    """The reference sequence over one block.

    Attributes
    ----------
    modes : (T,), or empty if there is no reference
    sqrt_information : (T, n, n + 1), on z[t] from y[t+1:] along the reference
    ancestor_log_weights : (N K,), workspace
    """

    modes: Array
    sqrt_information: Array
    ancestor_log_weights: Array


@inline_subroutine
def _compute_ancestor_log_weights(
    reference: Reference, t: int, candidates: Candidates, start: int, stop: int, n: int
) -> None:
    """Set ``reference.ancestor_log_weights[start:stop]``."""
    estimate = allocate_stack_array((n, n + 1))
    for candidate in range(start, stop):
        log_weight = candidates.log_weights[candidate]
        if log_weight > -np.inf:
            copy_matrix(estimate, candidates.state_estimates[candidate], n, n + 1)
            log_density = update_state(estimate, reference.sqrt_information[t], n, n)
            log_weight += clip_log_density(log_density)
        reference.ancestor_log_weights[candidate] = log_weight


@inline_subroutine
def _record_ancestry(
    ancestry: Array, selected: Array, selected_count: int, count: int, n_modes: int
) -> None:
    for i in range(selected_count):
        mode = selected[i] // count
        ancestry[i] = (selected[i] - mode * count) * n_modes + mode


@compile_subroutine
def _select_best_per_mode(
    selected: Array, log_weights: Array, selected_count: int, count: int, n_modes: int
) -> int:
    """Append each mode's best candidate to the 0 or 1 selected ones, and return their number."""
    reserved = selected[0] if selected_count else -1
    maximum = log_weights[find_argmax(log_weights, np.int64(0), count * n_modes)]
    for k in range(n_modes):
        candidate = find_argmax(log_weights, k * count, (k + 1) * count)
        if candidate != reserved and log_weights[candidate] >= maximum - _BEAM_WIDTH:
            selected[selected_count] = candidate
            selected_count += 1
    for i in range(selected_count):
        log_weights[selected[i]] -= maximum
    return selected_count


@compile_without_allocation
def sweep_cpfas(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    block: SampleBlock,
    cache: ObservationCache,
    candidates: Candidates,
    particles: ParticleSet,
    ancestry: Array,
    reference: Reference,
    key: int,
    first_index: int,
    guards: StateGuards | None,
) -> int:
    """Run the fully adapted conditional particle filter with ancestor sampling.

    Particle 0 follows the reference, and its ancestor is drawn by the ancestor weights (Svensson,
    Schön and Lindsten, 2014). The others are drawn independently from the candidates.
    """
    n, p = get_dimensions(static_states, static_outputs, system.Q, system.R)
    n_modes, count = len(system.R), particles.size
    _, log_weights, probs, selected = candidates
    multiplicity = reference.ancestor_log_weights  # free again once the ancestor is drawn
    zero = np.int64(0)
    for t in range(len(ancestry)):
        stride = split_particles(guards, block, t, particles, count, n)
        extend_particles(
            system, block, t, cache, particles, count, stride, candidates, np.False_, n, p
        )
        counter = (first_index + t) * len(selected)
        start, stop = reference.modes[t] * count, (reference.modes[t] + 1) * count
        ancestor = start
        if count > 1:
            _compute_ancestor_log_weights(reference, t, candidates, start, stop, n)
            normalize_log_weights(probs, reference.ancestor_log_weights, start, stop)
            ancestor = sample_categorical(probs, start, stop, generate_uniform(key, counter))
        selected_count = add_particle(selected, multiplicity, zero, ancestor)
        normalize_log_weights(probs, log_weights, zero, count * n_modes)
        for i in range(1, len(selected)):
            uniform = generate_uniform(key, counter + i)
            candidate = sample_categorical(probs, zero, count * n_modes, uniform)
            selected_count = add_particle(selected, multiplicity, selected_count, candidate)
        for i in range(selected_count):
            log_weights[selected[i]] = math.log(multiplicity[selected[i]])
        _record_ancestry(ancestry[t], selected, selected_count, count, n_modes)
        replace_particles(particles, count, candidates, selected_count, n)
        count = selected_count
    return count


@compile_without_allocation
def sweep_gibbs(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    block: SampleBlock,
    cache: ObservationCache,
    candidates: Candidates,
    particles: ParticleSet,
    ancestry: Array,
    reference: Reference,
    key: int,
    first_index: int,
    log_next: Array,
    mode_probs: Array,
) -> int:
    """Draw each mode given all the others, with one particle (Gerlach, Carter and Kohn, 2000).

    Parameters
    ----------
    log_next : (T, K), log p(s'[t+1] | s[t] = k)
    mode_probs : (T, K), receives the conditional probabilities
    """
    n, p = get_dimensions(static_states, static_outputs, system.Q, system.R)
    n_modes, zero, one = len(system.R), np.int64(0), np.int64(1)
    for t in range(len(ancestry)):
        extend_particles(system, block, t, cache, particles, one, zero, candidates, np.False_, n, p)
        for k in range(n_modes):
            candidates.log_weights[k] += log_next[t, k]
        _compute_ancestor_log_weights(reference, t, candidates, zero, n_modes, n)
        normalize_log_weights(mode_probs[t], reference.ancestor_log_weights, zero, n_modes)
        uniform = generate_uniform(key, first_index + t)
        mode = sample_categorical(mode_probs[t], zero, n_modes, uniform)
        ancestry[t, 0] = candidates.selected[0] = mode
        candidates.log_weights[mode] = 0.0
        replace_particles(particles, one, candidates, one, n)
    return 1


@compile_without_allocation
def sweep_greedy(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    block: SampleBlock,
    cache: ObservationCache,
    candidates: Candidates,
    particles: ParticleSet,
    ancestry: Array,
    reference: Reference,
    guards: StateGuards | None,
) -> int:
    """Keep the best sequence into each mode: the approximate Viterbi of Pavlovic et al. (2000).

    With a reference, the candidate of the largest ancestor weight is kept too, so the best final
    particle is at least as probable as the reference.
    """
    n, p = get_dimensions(static_states, static_outputs, system.Q, system.R)
    n_modes, count = len(system.R), particles.size
    _, log_weights, _, selected = candidates
    reserved_count = min(len(reference.modes), 1)
    for t in range(len(ancestry)):
        stride = split_particles(guards, block, t, particles, count, n)
        extend_particles(
            system, block, t, cache, particles, count, stride, candidates, np.False_, n, p
        )
        if reserved_count:
            start, stop = reference.modes[t] * count, (reference.modes[t] + 1) * count
            if count > 1:
                _compute_ancestor_log_weights(reference, t, candidates, start, stop, n)
            selected[0] = find_argmax(reference.ancestor_log_weights, start, stop)
        selected_count = _select_best_per_mode(
            selected, log_weights, reserved_count, count, n_modes
        )
        _record_ancestry(ancestry[t], selected, selected_count, count, n_modes)
        replace_particles(particles, count, candidates, selected_count, n)
        count = selected_count
    return count


@compile_without_allocation
def sweep_with_state_reset(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    block: SampleBlock,
    cache: ObservationCache,
    candidates: Candidates,
    particles: ParticleSet,
    ancestry: Array,
) -> int:
    """Keep the best sequence into each mode, if every switch draws a new initial state."""
    n, p = get_dimensions(static_states, static_outputs, system.Q, system.R)
    n_modes, count = len(system.R), particles.size
    _, log_weights, _, selected = candidates
    for t in range(len(ancestry)):
        extend_particles(
            system, block, t, cache, particles, count, np.int64(0), candidates, np.True_, n, p
        )
        selected_count = _select_best_per_mode(selected, log_weights, np.int64(0), count, n_modes)
        _record_ancestry(ancestry[t], selected, selected_count, count, n_modes)
        replace_particles(particles, count, candidates, selected_count, n)
        count = selected_count
    return count


@compile_without_allocation
def trace_ancestry(ancestry: Array, particle: int, n_modes: int, path: Array) -> None:
    """Fill `path`, (T,), with the mode sequence of the final particle `particle`."""
    for t in range(len(path) - 1, -1, -1):
        particle, path[t] = ancestry[t, particle] // n_modes, ancestry[t, particle] % n_modes


@compile_without_allocation
def remove_infeasible_modes(allowed_modes: Array, start_mask: Array, log_transition: Array) -> None:
    """Clear each entry of `allowed_modes`, (T, K), from which no allowed sequence continues."""
    for t in range(len(allowed_modes) - 1, 0, -1):
        log_probs = log_transition[t if len(log_transition) > 1 else 0]
        for i in range(len(log_probs)):
            has_successor = start_mask[t]
            for j in range(len(log_probs)):
                has_successor |= allowed_modes[t, j] and log_probs[i, j] > -np.inf
            allowed_modes[t - 1, i] &= has_successor
