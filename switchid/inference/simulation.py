"""Simulation of a jump Markov linear model along given or guarded mode sequences."""

from typing import NamedTuple

import numpy as np

from switchid.core.limits import check_memory
from switchid.core.results import Simulation
from switchid.core.types import Array
from switchid.inference.observations import LinearSystem
from switchid.kernels.guarded_paths import simulate_guarded_states
from switchid.kernels.particle_filter import propagate_states
from switchid.kernels.state_guards import StateGuards


class PreviousSample(NamedTuple):
    """The sample before S simulated trajectories.

    Attributes
    ----------
    states : (S, n)
    u : (1, m), its input, or the mean of a missing one
    input_cov : (m, m), or None if the input is known
    """

    states: Array
    u: Array
    input_cov: Array | None = None


def simulate_given_modes(
    system: LinearSystem,
    modes: Array,
    u: Array,
    generator: np.random.Generator | None,
    previous: PreviousSample | None = None,
) -> Simulation:
    """Draw states and outputs along each mode sequence.

    Parameters
    ----------
    modes : (S, T) int64
    u : (T, m)
    generator : None simulates without noise
    previous : None draws the first state from the initial distribution

    Returns
    -------
    The outputs, (S, T, p), the modes, and the states, (S, T, n).
    """
    n, p, dynamics_index = system.n_states, system.n_outputs, modes.copy()
    _check_simulation_memory(modes.size, 3 * (n + p))
    if previous is None:
        previous = PreviousSample(np.zeros((len(modes), n)), u[:1])
        dynamics_index[:, 0] = system.n_modes
    states = _sample_noise(system.Q, dynamics_index, generator)
    y = _sample_noise(system.R, modes, generator)
    if previous.input_cov is not None:
        B = system.B[:-1]
        states[:, 0] += _sample_noise(B @ previous.input_cov @ B.mT, modes[:, 0], generator)
    past_u = np.concatenate((previous.u, u[:-1]))
    propagate_states(system.dynamics_matrix, dynamics_index, past_u, previous.states, states)
    return _add_outputs(system, modes, states, u, y)


def simulate_with_guards(
    system: LinearSystem,
    log_initial: Array,
    guards: StateGuards,
    u: Array,
    draw_count: int,
    generator: np.random.Generator,
    noise: bool,
    past: tuple[PreviousSample, Array, bool] | None,
) -> Simulation:
    """Draw the modes, states and outputs of a model with `guards` on its state.

    Parameters
    ----------
    u : (T, m)
    noise : whether to draw the state and output noise
    past : the preceding sample, its (S,) modes, and whether the state after it has the initial
        distribution. None starts a record.
    """
    n, n_modes, guard_count = system.n_states, system.n_modes, len(guards.targets)
    _check_simulation_memory(draw_count * len(u), 3 * (n + system.n_outputs) + guard_count)
    noise_generator, base = generator if noise else None, np.exp(guards.log_base)
    # Entry 0 is the preceding sample.
    states = generator.standard_normal((draw_count, 1 + len(u), n)) * noise
    modes = np.zeros((draw_count, 1 + len(u)), dtype=np.int64)

    def simulate_samples(dynamics: Array, Q: Array, samples: slice, past_u: Array) -> None:
        simulate_guarded_states(
            np.ascontiguousarray(dynamics),
            _compute_roots(Q),
            guards._replace(
                offsets=guards.offsets[samples], missing_mask=guards.missing_mask[samples]
            ),
            base,
            np.ascontiguousarray(past_u),
            generator.random((draw_count, len(past_u), guard_count + 1)),
            1 + samples.start,
            states,
            modes,
        )

    if past is None:
        modes[:, 1] = generator.choice(n_modes, draw_count, p=np.exp(log_initial))
        initial_noise = states[:, 1] @ _compute_roots(system.Q[-1:])[0].T
        states[:, 1] = system.dynamics_matrix[-1, :, -1] + initial_noise
    else:
        previous, modes[:, 0], is_reset = past
        states[:, 0] = previous.states
        entries = np.full(n_modes, n_modes) if is_reset else np.arange(n_modes)
        Q, B = system.Q[entries], system.B[entries]
        if previous.input_cov is not None:
            Q = Q + B @ previous.input_cov @ B.mT
        simulate_samples(system.dynamics_matrix[entries], Q, slice(0, 1), previous.u)
    simulate_samples(system.dynamics_matrix, system.Q, slice(1, None), u[:-1])
    output_noise = _sample_noise(system.R, modes[:, 1:], noise_generator)
    return _add_outputs(system, modes[:, 1:], states[:, 1:], u, output_noise)


def _check_simulation_memory(sample_count: int, values_per_sample: int) -> None:
    check_memory(
        sample_count * values_per_sample,
        f"Simulating {sample_count:,} samples",
        "Reduce the number of time steps or n_samples.",
    )


def _add_outputs(
    system: LinearSystem, modes: Array, states: Array, u: Array, y: Array
) -> Simulation:
    """Add the output equation in place to `y`, which holds the output noise."""
    n = system.n_states
    with np.errstate(over="ignore", invalid="ignore"):
        for k, matrix in enumerate(system.output_matrix):
            draws, times = np.nonzero(modes == k)
            input_term = u @ matrix[:, n:-1].T + matrix[:, -1]
            y[draws, times] += states[draws, times] @ matrix[:, :n].T + input_term[times]
    return Simulation(y, modes, states)


def sample_gaussians(covs: Array, indices: Array, generator: np.random.Generator) -> Array:
    """Draw from N(0, covs[i]) for each i in `indices`.

    Parameters
    ----------
    covs : (J, n, n). They may be singular, and their variances may differ by many magnitudes.

    Returns
    -------
    The draws, (*indices.shape, n).
    """
    draws = generator.standard_normal((*indices.shape, covs.shape[1]))
    for index, root in enumerate(_compute_roots(covs)):
        is_selected = indices == index
        draws[is_selected] = draws[is_selected] @ root.T
    return draws


def _compute_roots(covs: Array) -> Array:
    """Return (J, n, n) factors F with ``F F' = covs``."""
    std = np.sqrt(np.maximum(np.diagonal(covs, axis1=1, axis2=2), 0.0))
    scale = np.where(std > 0, std, 1.0)
    values, vectors = np.linalg.eigh(covs / scale[:, :, None] / scale[:, None, :])
    return np.ascontiguousarray(
        std[:, :, None] * vectors * np.sqrt(np.maximum(values, 0.0))[:, None, :]
    )


def _sample_noise(covs: Array, indices: Array, generator: np.random.Generator | None) -> Array:
    if generator is None:
        return np.zeros((*indices.shape, covs.shape[1]))
    return sample_gaussians(covs, indices, generator)
