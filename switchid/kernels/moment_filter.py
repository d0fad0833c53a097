"""The interacting multiple model filter (Blom and Bar-Shalom, 1988), with guards on the state.

It keeps one Gaussian per mode. Its likelihood is an approximation, but unlike a particle estimate
it is a smooth function of the parameters.
"""

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize
from switchid.kernels.intrinsics import allocate_stack_array, compile_without_allocation
from switchid.kernels.kalman_filter import ObservationCache, SystemMatrices, get_dimensions
from switchid.kernels.linalg import copy_matrix
from switchid.kernels.particle_filter import Candidates, ParticleSet, SampleBlock, extend_particles
from switchid.kernels.resampling import normalize_log_weights
from switchid.kernels.state_guards import StateGuards, split_estimate

# A mode with a smaller log probability is not propagated.
_MIN_LOG_WEIGHT = -25.0


@compile_without_allocation
def run_moment_filter(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    block: SampleBlock,
    cache: ObservationCache,
    candidates: Candidates,
    mixed: ParticleSet,
    guards: StateGuards,
    log_likelihoods: Array,
) -> None:
    """Write log p(y[t] | y[:t], u) of whole records to `log_likelihoods`, (T,).

    `candidates` and `mixed` are workspace with K entries, and ``block.log_transition`` is zero.
    """
    n, p = get_dimensions(static_states, static_outputs, system.Q, system.R)
    n_modes, zero, one = len(system.R), np.int64(0), np.int64(1)
    estimates, log_weights, probs, _ = candidates
    mixed_estimates, mixed_log_weights, _, _ = mixed
    estimate = allocate_stack_array((n, n + 1))
    for t in range(len(block.y)):
        is_start = block.start_mask[t]
        for k in range(n_modes):
            mixed_log_weights[k] = 0.0 if is_start else -np.inf
        for source in range(n_modes):
            log_weight = log_weights[source]
            if not is_start and log_weight > _MIN_LOG_WEIGHT:
                copy_matrix(estimate, estimates[source], n, n + 1)
                split_estimate(
                    guards,
                    t,
                    source,
                    estimate,
                    log_weight,
                    mixed_estimates,
                    mixed_log_weights,
                    zero,
                    one,
                    n,
                )
        extend_particles(system, block, t, cache, mixed, one, one, candidates, np.False_, n, p)
        log_likelihoods[t] = normalize_log_weights(probs, log_weights, zero, n_modes)
