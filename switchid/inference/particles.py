"""Allocation and layout of the arguments that the particle filter and the sweeps share."""

import numpy as np

from switchid.core.limits import check_memory
from switchid.core.types import Array
from switchid.inference.guarded_chain import StateGuardedChain
from switchid.inference.observations import LinearSystem, Observations, build_mode_dynamics
from switchid.kernels.kalman_filter import SystemMatrices
from switchid.kernels.particle_filter import Candidates, ParticleSet, SampleBlock
from switchid.transitions.chain import Chain


def allocate_particles(system: LinearSystem, chain: Chain, capacity: int) -> ParticleSet:
    """Return the particles before a record's first sample: one active, of weight 1."""
    n = system.n_states
    check_memory(
        (system.n_modes + 1) * capacity * (n * n + n + 3),
        f"A filter with {capacity:,} particles",
        "Reduce n_particles.",
    )
    if isinstance(chain, StateGuardedChain):
        capacity *= system.n_modes
    modes = np.zeros(capacity, dtype=np.int64)
    return ParticleSet(np.zeros((capacity, n, n + 1)), np.zeros(capacity), modes, 1)


def allocate_candidates(system: LinearSystem, capacity: int) -> Candidates:
    """Return the workspace for extending `capacity` particles by every mode."""
    n, count = system.n_states, capacity * system.n_modes
    selected = np.empty(capacity, dtype=np.int64)
    return Candidates(np.empty((count, n, n + 1)), np.empty(count), np.empty(count), selected)


def copy_particles(particles: ParticleSet) -> ParticleSet:
    state_estimates, log_weights, modes, size = particles
    return ParticleSet(state_estimates.copy(), log_weights.copy(), modes.copy(), size)


def get_active_particles(particles: ParticleSet) -> ParticleSet:
    """Return views of the active particles only."""
    state_estimates, log_weights, modes, size = particles
    return ParticleSet(state_estimates[:size], log_weights[:size], modes[:size], size)


def summarize_particles(particles: ParticleSet) -> tuple[Array, ...]:
    """Return the arrays by which `ChunkedScan.scan` compares two runs."""
    state_estimates, log_weights, modes, _ = get_active_particles(particles)
    # The comparison is relative, and the appended 1 makes it absolute for log weights near zero.
    return modes, np.append(log_weights, 1.0), state_estimates.reshape(-1, state_estimates.shape[2])


def slice_log_transition(chain: Chain, start: int, stop: int) -> Array:
    """Return the log transition matrices into these samples, (1 or stop - start, K, K)."""
    log_transition = chain.log_transition
    return log_transition[start:stop] if len(log_transition) > 1 else log_transition


def build_sample_block(
    system: LinearSystem,
    chain: Chain,
    observations: Observations,
    block: slice,
    is_warmup: bool,
    first_index: int = 0,
) -> tuple[SystemMatrices, SampleBlock]:
    """Lay out one block of samples for the particle kernels.

    Parameters
    ----------
    is_warmup : treat the block as the start of a record, in any mode, as the first pass over a
        chunk must
    first_index : the number of samples of `chain` that precede `observations`
    """
    part = observations.select_samples(block)
    log_initial, start_mask = chain.log_initial, part.start_mask
    if is_warmup:
        log_initial, start_mask = np.zeros_like(log_initial), np.append(True, start_mask[1:])
    matrices, dynamics_offset = build_mode_dynamics(system, part.missing_inputs)
    log_transition = slice_log_transition(
        chain, first_index + block.start, first_index + block.stop
    )
    return matrices, SampleBlock(
        part.y,
        part.u,
        part.past_u,
        start_mask,
        part.allowed_modes,
        dynamics_offset,
        log_initial,
        log_transition,
    )
