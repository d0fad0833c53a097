"""Sampling and maximizing p(s | y, u) over the mode sequence s of a jump Markov linear model.

The states are integrated out, so every sweep targets::

    log p(y, s | u) = log p(y | u, s) + sum_t log p(s[t] | s[t-1])

`kernels.particle_sweeps` has the algorithms. A mode sequence, or *path*, is (T,) int64.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from switchid.core.dataset import UNKNOWN_MODE
from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.types import MODE_DTYPE, Array
from switchid.inference.guarded_chain import StateGuardedChain, compute_guard_factors, slice_guards
from switchid.inference.kalman import BackwardInformationFilter
from switchid.inference.observations import NO_INDICES, LinearSystem, Observations
from switchid.inference.particles import (
    allocate_candidates,
    allocate_particles,
    build_sample_block,
    copy_particles,
    get_active_particles,
    summarize_particles,
)
from switchid.kernels import particle_sweeps
from switchid.kernels.particle_filter import ParticleSet
from switchid.kernels.particle_sweeps import Reference
from switchid.kernels.state_guards import StateGuards
from switchid.transitions.chain import Chain


@dataclass(frozen=True)
class SweepSettings:
    """The computational budgets of decoding and smoothing.

    Attributes
    ----------
    max_greedy_sweeps : bounds the cost of decoding, in which no sweep lowers the probability
    smoothing_sample_budget : the default number of paths times their length, for a constant cost
    min_path_count, max_path_count : the bounds on that default number of paths
    smoothing_particle_count : more than SAEM uses, since few paths are averaged on a long record
    """

    max_greedy_sweeps: int = 5
    smoothing_sample_budget: int = 200_000
    min_path_count: int = 6
    max_path_count: int = 100
    smoothing_particle_count: int = 8


SETTINGS = SweepSettings()


def apply_labels(observations: Observations, labels: Array | None, chain: Chain) -> Observations:
    """Restrict `observations` to the paths that agree with `labels`, (T,), and `chain` allows."""
    if labels is None:
        return observations
    modes, start_mask = np.arange(len(chain.log_initial)), observations.start_mask
    allowed = (labels[:, None] == modes) | (labels[:, None] == UNKNOWN_MODE)
    if np.isneginf(chain.log_transition).any():
        particle_sweeps.remove_infeasible_modes(allowed, start_mask, chain.log_transition)
    allowed[start_mask] &= np.isfinite(chain.log_initial)
    if not allowed.any(1).all():
        raise InputError(
            "labels require a transition or an initial mode that has probability zero, at or after "
            f"row {np.flatnonzero(~allowed.any(1))[-1]}. Change the labels, or allow it."
        )
    return replace(observations, allowed_modes=allowed)


def compute_path_log_probs(chain: Chain, observations: Observations, path: Array) -> Array:
    """Return log p(s[t] | s[t-1]) along `path`, (T,)."""
    times = np.arange(len(path)) if len(chain.log_transition) > 1 else 0
    log_probs = chain.log_transition[times, np.roll(path, 1), path]
    return np.where(observations.start_mask, chain.log_initial[path], log_probs)


def run_cpfas_sweep(
    system: LinearSystem,
    chain: Chain,
    observations: Observations,
    reference: Array,
    n_particles: int,
    generator: np.random.Generator,
) -> Array:
    """Apply one step of Rao-Blackwellized CPF-AS, which leaves p(path | y, u) invariant.

    Parameters
    ----------
    reference : (T,), a path of positive probability, such as that of `run_greedy_sweep`
    n_particles : at least 2

    Returns
    -------
    The new path, (T,).
    """
    if system.n_modes == 1:
        return np.zeros(len(observations), dtype=np.int64)
    sweep = _Sweep(system, chain, observations, n_particles, reference)
    key = int(generator.integers(2**63))
    return sweep.run_kernel(
        particle_sweeps.sweep_cpfas,
        lambda block: (sweep.get_reference(block), key, block.start, sweep.get_guards(block)),
        generator,
    )


def run_gibbs_sweep(
    system: LinearSystem,
    chain: Chain,
    observations: Observations,
    reference: Array,
    generator: np.random.Generator,
    mode_probs: Array,
) -> Array:
    """Redraw each mode of `reference` given all the others, and return the new path.

    The conditional probabilities of the draws are added to `mode_probs`, (T, K). With guards on the
    state they have no closed form, so `reference` is kept and its indicators are added.
    """
    if isinstance(chain, StateGuardedChain):
        mode_probs[np.arange(len(reference)), reference] += 1.0
        return reference
    sweep = _Sweep(system, chain, observations, 1, reference)
    key, probs = int(generator.integers(2**63)), np.empty(mode_probs.shape)
    log_next = _compute_next_log_probs(chain, observations, reference)
    path = sweep.run_kernel(
        particle_sweeps.sweep_gibbs,
        lambda block: (sweep.get_reference(block), key, block.start, log_next[block], probs[block]),
        generator,
    )
    mode_probs += probs
    return path


def run_greedy_sweep(
    system: LinearSystem, chain: Chain, observations: Observations, reference: Array | None = None
) -> Array:
    """Return a probable path, (T,), which is at least as probable as `reference`."""
    if system.n_modes == 1:
        return np.zeros(len(observations), dtype=np.int64)
    sweep = _Sweep(system, chain, observations, system.n_modes + 1, reference)
    return sweep.run_kernel(
        particle_sweeps.sweep_greedy,
        lambda block: (sweep.get_reference(block), sweep.get_guards(block)),
    )


def decode_with_state_reset(
    system: LinearSystem, chain: Chain, observations: Observations
) -> Array:
    """Return a probable path, (T,), if every switch draws a new initial state.

    The modes then need no common state basis.
    """
    if system.n_modes == 1:
        return np.zeros(len(observations), dtype=np.int64)
    sweep = _Sweep(system, chain, observations, system.n_modes, None)
    return sweep.run_kernel(particle_sweeps.sweep_with_state_reset, lambda block: ())


def decode_greedy(system: LinearSystem, chain: Chain, observations: Observations) -> Array:
    """Repeat greedy sweeps until the path, (T,), no longer changes."""
    path = run_greedy_sweep(system, chain, observations)
    for _ in range(SETTINGS.max_greedy_sweeps):
        path, previous = run_greedy_sweep(system, chain, observations, path), path
        if np.array_equal(path, previous):
            break
    return path


def sample_paths(
    system: LinearSystem,
    chain: Chain,
    observations: Observations,
    n_paths: int | None,
    generator: np.random.Generator,
) -> tuple[Array, Array]:
    """Draw `n_paths` paths from the posterior by Markov chain Monte Carlo.

    CPF-AS changes whole segments of a path. The Gibbs sweep after it changes single samples, and
    its conditional probabilities have a much lower variance than the frequencies of the draws.

    Returns
    -------
    mode_probs : (T, K), the smoothed probabilities
    paths : (n_paths, T) of `MODE_DTYPE`; a single path if there is one mode
    """
    sample_count, n_modes = len(observations), system.n_modes
    if n_modes == 1:
        return np.ones((sample_count, 1)), np.zeros((1, sample_count), dtype=MODE_DTYPE)
    affordable_count = SETTINGS.smoothing_sample_budget // sample_count
    n_paths = n_paths or min(
        max(affordable_count, SETTINGS.min_path_count), SETTINGS.max_path_count
    )
    float_count = sample_count * n_paths * np.dtype(MODE_DTYPE).itemsize / 8
    check_memory(float_count, f"Averaging {n_paths:,} mode sequences", "Reduce n_particles.")
    probs = np.zeros((sample_count, n_modes))
    paths = np.empty((n_paths, sample_count), dtype=MODE_DTYPE)
    problem = system, chain, observations
    path = run_greedy_sweep(*problem, run_greedy_sweep(*problem))
    for index in range(n_paths):
        path = run_cpfas_sweep(*problem, path, SETTINGS.smoothing_particle_count, generator)
        paths[index] = path = run_gibbs_sweep(*problem, path, generator, probs)
    return probs / n_paths, paths


class _Sweep:
    """Runs a kernel of `particle_sweeps` over all blocks, and traces the resulting path."""

    def __init__(
        self,
        system: LinearSystem,
        chain: Chain,
        observations: Observations,
        capacity: int,
        reference: Array | None,
    ) -> None:
        check_memory(
            len(observations) * capacity / 2,
            f"The ancestry of {capacity:,} particles",
            "Reduce n_particles.",
        )
        self._system, self._chain, self._observations = system, chain, observations
        self._capacity, self._filter_count = capacity, capacity * (system.n_modes + 1)
        self._reference, self._backward = NO_INDICES, None
        if reference is not None:
            self._reference = reference
            self._backward = BackwardInformationFilter(
                system,
                observations,
                reference,
                include_current=False,
                filter_count=self._filter_count,
                factors=compute_guard_factors(
                    system, chain, observations, reference
                ).sqrt_information,
            )

    def get_guards(self, block: slice) -> StateGuards | None:
        return slice_guards(self._chain, block.start, block.stop)

    def get_reference(self, block: slice) -> Reference:
        n, backward = self._system.n_states, self._backward
        return Reference(
            self._reference[block],
            backward.get_sqrt_information(block) if backward else np.empty((0, n, n + 1)),
            np.empty(self._capacity * self._system.n_modes),
        )

    def run_kernel(
        self,
        kernel: Callable[..., int],
        get_arguments: Callable[[slice], tuple[Any, ...]],
        generator: np.random.Generator | None = None,
    ) -> Array:
        """Return the path of a final particle: a draw by weight, or the best without `generator`.

        `get_arguments` returns a block's kernel arguments after `ancestry`.
        """
        system, observations = self._system, self._observations
        ancestry = np.empty((len(observations), self._capacity), dtype=np.int32)
        initial = allocate_particles(system, self._chain, self._capacity)

        def sweep_block(previous: ParticleSet | None, block: slice) -> tuple[ParticleSet, None]:
            particles = copy_particles(previous or initial)
            size = kernel(
                *system.get_static_sizes(),
                *build_sample_block(system, self._chain, observations, block, previous is None),
                system.allocate_observation_cache(),
                allocate_candidates(system, self._capacity),
                particles,
                ancestry[block],
                *get_arguments(block),
            )
            return particles._replace(size=size), None

        scan = system.plan_scan(len(observations), self._filter_count)
        final, _ = scan.scan(sweep_block, initial, summarize_particles)
        log_weights = get_active_particles(final).log_weights
        if generator is not None:
            log_weights = log_weights + generator.gumbel(size=len(log_weights))
        path = np.empty(len(observations), dtype=np.int64)
        particle_sweeps.trace_ancestry(ancestry, int(log_weights.argmax()), system.n_modes, path)
        return path


def _compute_next_log_probs(chain: Chain, observations: Observations, path: Array) -> Array:
    """Return log p(path[t+1] | s[t] = k), (T, K), which is zero at the end of a record."""
    times = np.roll(np.arange(len(path)), -1) if len(chain.log_transition) > 1 else 0
    log_next = chain.log_transition[times, :, np.roll(path, -1)]
    log_next[np.roll(observations.start_mask, -1)] = 0.0
    return np.ascontiguousarray(log_next)
