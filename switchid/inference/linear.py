"""Inference in a jump Markov linear model whose modes are unknown.

p(z[t], s[t] | y[:t+1]) is a mixture of K^(t+1) Gaussians. Filtering keeps N of them
(`kernels.particle_filter`), and smoothing averages Kalman smoothers along sampled mode sequences
(`mode_sampling`). With one mode, both are exact.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from operator import call
from typing import NamedTuple

import numpy as np

from switchid.core.limits import check_memory
from switchid.core.results import Filtered, Simulation, Smoothed
from switchid.core.threads import map_parallel
from switchid.core.types import Array
from switchid.inference import mode_sampling
from switchid.inference.base import Engine
from switchid.inference.guarded_chain import StateGuardedChain, compute_guard_factors, slice_guards
from switchid.inference.kalman import PathPosterior, smooth_path
from switchid.inference.missing_inputs import InputHistory, MissingInputs, check_no_missing_inputs
from switchid.inference.observations import ANY_MODE, NO_INDICES, LinearSystem, Observations
from switchid.inference.particles import (
    allocate_candidates,
    allocate_particles,
    build_sample_block,
    copy_particles,
    get_active_particles,
    slice_log_transition,
    summarize_particles,
)
from switchid.inference.simulation import (
    PreviousSample,
    sample_gaussians,
    simulate_given_modes,
    simulate_with_guards,
)
from switchid.kernels.compilation import bind_kernel
from switchid.kernels.kalman_filter import ObservationCache
from switchid.kernels.particle_filter import (
    Candidates,
    FilterOutputs,
    ParticleSet,
    SampleBlock,
    run_particle_filter,
)
from switchid.transitions.chain import Chain

DEFAULT_CPFAS_PARTICLES = 3
# The number of samples after which two filters with the same random stream typically coincide.
_FILTER_WARMUP_LENGTH = 2048


@dataclass(frozen=True)
class FilterSettings:
    """The default numbers of particles.

    Attributes
    ----------
    particle_count, particles_per_mode : the filter uses the larger of the two totals. The standard
        deviation of its log-likelihood is then well below 1 per 1,000 samples.
    monitoring_particle_count : for `estimate_log_likelihood`, which a fit calls repeatedly
    monitoring_sample_limit : on a longer record, that function uses 2 particles per mode
    """

    particle_count: int = 32
    particles_per_mode: int = 4
    monitoring_particle_count: int = 16
    monitoring_sample_limit: int = 50_000


SETTINGS = FilterSettings()


class ParticleFilterState(NamedTuple):
    """The filter after `sample_count` samples.

    Attributes
    ----------
    last_u : (1, m), the last input, or its predicted mean
    last_input_cov : (m, m), or None if the last input is complete
    is_reset : whether the next state has the initial distribution
    inputs : from which the distribution of a missing input is estimated
    """

    particles: ParticleSet
    sample_count: int
    last_u: Array
    last_input_cov: Array | None
    is_reset: bool
    inputs: InputHistory


type _Workspace = tuple[ObservationCache, Candidates, Array]


class LinearEngine(Engine[ParticleFilterState]):
    """The engine of a `LinearSystem` whose modes follow a `Chain`.

    A sample may have missing inputs if all of its outputs are missing too.

    Parameters
    ----------
    n_particles : the number of particles of the filter, and of paths that the smoother averages.
        None selects a default for each.
    generator : seeds the filter and the smoother

    Attributes
    ----------
    chain_start : the sample of the record to which the first entry of `chain` belongs
    """

    def __init__(
        self,
        system: LinearSystem,
        chain: Chain,
        n_particles: int | None = None,
        generator: np.random.Generator | None = None,
    ) -> None:
        self.system, self.chain, self.n_modes = system, chain, system.n_modes
        self.n_particles, self.chain_start = n_particles, 0
        self._static_sizes, self._matrices = system.get_static_sizes(), system.to_kernel_matrices()
        self._n_states, self._n_outputs = system.n_states, system.n_outputs
        self._key = 0 if generator is None else int(generator.integers(2**63))
        default = max(SETTINGS.particle_count, SETTINGS.particles_per_mode * self.n_modes)
        self._capacity = 1 if self.n_modes == 1 else n_particles or default
        self._stream_kernel: Callable[..., int] | None = None

    def initialize_filter(self) -> ParticleFilterState:
        particles = allocate_particles(self.system, self.chain, self._capacity)
        last_u = np.zeros((1, self.system.n_inputs))
        return ParticleFilterState(
            particles, 0, last_u, None, True, InputHistory(self.system.n_inputs)
        )

    def filter_samples(
        self, state: ParticleFilterState, y: Array, u: Array
    ) -> tuple[ParticleFilterState, Filtered]:
        particles, first_index, past_u, last_input_cov, _, inputs = state
        count, missing = len(y), None
        inputs = inputs.append_inputs(u)
        if last_input_cov is not None or _has_nan(u):
            check_no_missing_inputs(u, lambda index: f"row {first_index + index}", y)
            means, missing = inputs.predict_recent_inputs()
            u, missing = means[-count:], missing.select_samples(slice(-count, None))
        start_mask, outputs = np.zeros(count, dtype=bool), self._allocate_outputs(count, count)
        start_mask[0] = first_index == 0
        if count == 1 and missing is None:
            particles = self._filter_one_sample(state, y, u, start_mask, outputs)
        else:
            past_u = np.concatenate((past_u, u[:-1]))
            observations = Observations(y, u, past_u, start_mask, ANY_MODE, missing)
            particles = self._filter_observations(particles, observations, first_index, outputs)
        last_input_cov, is_reset = None, False
        if missing is not None:
            _add_feedthrough_uncertainty(self.system, missing, outputs)
            if (index := missing.gap_index[-1]) >= 0:
                last_input_cov, is_reset = (
                    missing.covs[index].copy(),
                    not missing.is_estimated[index],
                )
        probs, predicted_probs, mean, cov, log_likelihoods, states = outputs
        return (
            ParticleFilterState(
                particles, first_index + count, u[-1:].copy(), last_input_cov, is_reset, inputs
            ),
            Filtered(probs, predicted_probs, mean, cov, y - mean, log_likelihoods, states),
        )

    def compute_log_likelihood(self, y: Array, u: Array) -> float:
        return float(self.compute_sample_log_likelihoods(self._build_observations(y, u)).sum())

    def compute_sample_log_likelihoods(self, observations: Observations) -> Array:
        """Return log p(y[t] | y[:t], u) of whole records, (T,), without computing predictions."""
        outputs = self._allocate_outputs(len(observations), 0)
        self._filter_observations(self.initialize_filter().particles, observations, 0, outputs)
        return outputs.log_likelihoods

    def predict_records(self, observations: Observations) -> FilterOutputs:
        """Filter whole records, with their one-step predictions."""
        outputs = self._allocate_outputs(len(observations), len(observations))
        self._filter_observations(self.initialize_filter().particles, observations, 0, outputs)
        return outputs

    def smooth_samples(self, y: Array, u: Array, labels: Array | None = None) -> Smoothed:
        # The covariances are computed lazily, after the caller may have modified the arrays.
        observations = self._build_observations(y.copy(), u.copy(), labels)
        generator = np.random.default_rng(self._key)
        probs, paths = mode_sampling.sample_paths(
            self.system, self.chain, observations, self.n_particles, generator
        )
        states = np.zeros((len(y), self._n_states))
        for path in paths:
            states += _smooth_states(self.system, self.chain, observations, path).means / len(paths)
        model = self.system, self.chain, observations
        compute_covs = partial(_compute_state_covs, *model, paths, states.copy())
        return Smoothed(probs, probs.argmax(1), states, compute_covs)

    def decode_modes(self, y: Array, u: Array, labels: Array | None = None) -> Array:
        observations = self._build_observations(y, u, labels)
        return mode_sampling.decode_greedy(self.system, self.chain, observations)

    def sample_future(
        self,
        state: ParticleFilterState,
        u: Array,
        n_samples: int,
        generator: np.random.Generator,
        modes: Array | None = None,
        noise: bool = True,
    ) -> Simulation:
        estimates, log_weights, last_modes, _ = get_active_particles(state.particles)
        weights = np.exp(log_weights)
        ancestors = generator.choice(len(weights), n_samples, p=weights / weights.sum())
        start = state.sample_count - self.chain_start
        guards = slice_guards(self.chain, start, start + len(u))
        if modes is not None:
            paths = np.tile(modes, (n_samples, 1))
        elif guards is None:
            paths = np.empty((n_samples, len(u)), dtype=np.int64)
            for mode in np.unique(last_modes[ancestors]):
                in_mode = last_modes[ancestors] == mode
                chain = self._continue_chain(state, mode, len(u))
                paths[in_mode] = chain.sample_prior(in_mode.sum(), len(u), generator)
        last_states = estimates[ancestors, :, -1]
        if noise:
            last_states = last_states + sample_gaussians(estimates[:, :, :-1], ancestors, generator)
        previous = PreviousSample(
            np.ascontiguousarray(last_states), state.last_u, state.last_input_cov
        )
        if guards is not None and modes is None:
            log_initial, sources = self.chain.log_initial, last_modes[ancestors]
            past = (previous, sources, state.is_reset) if state.sample_count else None
            model = self.system, log_initial, guards
            return simulate_with_guards(*model, u, n_samples, generator, noise, past)
        return simulate_given_modes(
            self.system,
            paths,
            u,
            generator if noise else None,
            None if state.is_reset else previous,
        )

    def predict_future_moments(
        self, state: ParticleFilterState, u: Array
    ) -> tuple[Array | None, Array | None]:
        """Propagate E[(z, u, 1) 1{s = k}], which follows a linear recursion for a Markov chain."""
        if isinstance(self.chain, StateGuardedChain):
            return None, None
        dynamics_matrix, _, output_matrix, _ = self.system
        n, n_modes, first_index = self._n_states, self.n_modes, state.sample_count
        estimates, log_weights, modes, _ = get_active_particles(state.particles)
        moments = np.zeros((n_modes, dynamics_matrix.shape[2]))
        np.add.at(moments[:, :n], modes, np.exp(log_weights)[:, None] * estimates[:, :, n])
        moments[:, -1] = np.bincount(modes, np.exp(log_weights), n_modes)
        moments[:, n:-1] = moments[:, -1:] * state.last_u
        start = first_index - self.chain_start
        log_transition = slice_log_transition(self.chain, start, start + len(u))
        transitions = np.broadcast_to(np.exp(log_transition), (len(u), n_modes, n_modes))
        probs, means = np.empty((len(u), n_modes)), np.empty((len(u), self._n_outputs))
        for t, transition in enumerate(transitions):
            if first_index + t == 0:
                moments = np.outer(np.exp(self.chain.log_initial), moments.sum(0))
            else:
                moments = transition.T @ moments
            dynamics = dynamics_matrix[-1] if t == 0 and state.is_reset else dynamics_matrix[:-1]
            moments[:, :n] = (dynamics @ moments[..., None])[..., 0]
            moments[:, n:-1] = moments[:, -1:] * u[t]
            probs[t], means[t] = moments[:, -1], (output_matrix @ moments[..., None]).sum((0, 2))
        return probs, means

    def _continue_chain(self, state: ParticleFilterState, mode: int, sample_count: int) -> Chain:
        """Return the chain of the samples after `state`, for a particle in `mode`."""
        start = state.sample_count - self.chain_start
        log_transition = slice_log_transition(self.chain, start, start + sample_count)
        log_initial = log_transition[0, mode] if state.sample_count else self.chain.log_initial
        return Chain(log_initial, log_transition)

    def _build_observations(self, y: Array, u: Array, labels: Array | None = None) -> Observations:
        check_no_missing_inputs(u, "row {}".format, y)
        return mode_sampling.apply_labels(Observations.from_arrays(y, u), labels, self.chain)

    def _allocate_outputs(self, sample_count: int, prediction_count: int) -> FilterOutputs:
        p = self._n_outputs
        return FilterOutputs(
            np.zeros((prediction_count, self.n_modes)),
            np.zeros((prediction_count, self.n_modes)),
            np.zeros((prediction_count, p)),
            np.zeros((prediction_count, p, p)),
            np.zeros(sample_count),
            np.zeros((prediction_count, self._n_states)),
        )

    def _allocate_workspace(self) -> _Workspace:
        n, p = self._n_states, self._n_outputs
        cache = self.system.allocate_observation_cache()
        return cache, allocate_candidates(self.system, self._capacity), np.empty((3, p, p + n))

    def _filter_observations(
        self,
        initial: ParticleSet,
        observations: Observations,
        first_index: int,
        outputs: FilterOutputs,
    ) -> ParticleSet:
        start = first_index - self.chain_start

        def filter_block(previous: ParticleSet | None, block: slice) -> tuple[ParticleSet, None]:
            views = FilterOutputs(*(output[block] for output in outputs))
            for view in views:
                view[:] = 0.0
            particles = copy_particles(
                previous or allocate_particles(self.system, self.chain, self._capacity)
            )
            size = run_particle_filter(
                *self._static_sizes,
                *build_sample_block(
                    self.system, self.chain, observations, block, previous is None, start
                ),
                *self._allocate_workspace(),
                particles,
                self._key,
                first_index + block.start,
                views,
                slice_guards(self.chain, start + block.start, start + block.stop),
            )
            return particles._replace(size=size), None

        filter_count = self._capacity * self.n_modes
        scan = self.system.plan_scan(len(observations), filter_count, _FILTER_WARMUP_LENGTH)
        return scan.scan(filter_block, initial, summarize_particles)[0]

    def _filter_one_sample(
        self,
        state: ParticleFilterState,
        y: Array,
        u: Array,
        start_mask: Array,
        outputs: FilterOutputs,
    ) -> ParticleSet:
        """Update a stream. A scan, allocation or type dispatch would cost more than the kernel."""
        index, contiguous = state.sample_count, np.ascontiguousarray
        start = index - self.chain_start
        # The bound kernel checks no types, so whatever varies between calls is converted.
        block = SampleBlock(
            contiguous(y, np.float64),
            contiguous(u, np.float64),
            contiguous(state.last_u, np.float64),
            start_mask,
            ANY_MODE,
            NO_INDICES,
            self.chain.log_initial,
            slice_log_transition(self.chain, start, start + 1),
        )
        state_estimates, log_weights, modes, _ = particles = copy_particles(state.particles)
        arguments = (
            *self._static_sizes,
            self._matrices,
            block,
            *self._stream_workspace,
            particles,
            self._key,
            index,
            outputs,
            slice_guards(self.chain, start, start + 1),
        )
        if self._stream_kernel is None:
            self._stream_kernel = bind_kernel(run_particle_filter, arguments)
        return ParticleSet(state_estimates, log_weights, modes, self._stream_kernel(*arguments))

    @cached_property
    def _stream_workspace(self) -> _Workspace:
        return self._allocate_workspace()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_stream_kernel": None}


def estimate_log_likelihood(
    system: LinearSystem, chain: Chain, observations: Observations, generator: np.random.Generator
) -> tuple[float, float]:
    """Estimate log p(y | u) from two independent runs of a small filter.

    On a long record the second run covers only a prefix, and the variance is extrapolated.

    Returns
    -------
    The estimate and its variance.
    """
    sample_count, limit = len(observations), SETTINGS.monitoring_sample_limit
    is_short = sample_count <= limit
    n_particles = max(2 * system.n_modes, SETTINGS.monitoring_particle_count if is_short else 0)
    runs = [
        partial(
            LinearEngine(system, chain, n_particles, generator).compute_sample_log_likelihoods, part
        )
        for part in (observations, observations.select_samples(slice(limit)))
    ]
    # A long record is already filtered in parallel chunks.
    full, prefix = map_parallel(call, runs) if is_short else map(call, runs)
    difference, fraction = prefix.sum() - full[: len(prefix)].sum(), len(prefix) / sample_count
    return float(full.sum() + difference / 2), float(difference**2 / 2 * (1 / fraction - 1 / 2))


def _has_nan(u: Array) -> bool:
    """Test for NaN. For a stream's single sample, a Python sum is faster than NumPy's."""
    return math.isnan(sum(u.tolist()[0]) if len(u) == 1 else u.sum())


def _add_feedthrough_uncertainty(
    system: LinearSystem, missing: MissingInputs, outputs: FilterOutputs
) -> None:
    """Add D S D' to the covariance of each prediction whose input is missing.

    Where S cannot be estimated yet, an output with feedthrough has no prediction.
    """
    samples = np.flatnonzero(missing.gap_index >= 0)
    input_covs = missing.covs[missing.gap_index[samples]]
    for probs, D in zip(outputs.predicted_probs[samples].T, system.D):
        outputs.prediction_cov[samples] += probs[:, None, None] * (D @ input_covs @ D.T)
    unknown = samples[~missing.is_estimated[missing.gap_index[samples]], None]
    affected = np.flatnonzero(system.D.any((0, 2)))
    outputs.prediction[unknown, affected] = np.nan
    outputs.prediction_cov[unknown, affected] = outputs.prediction_cov[unknown, :, affected] = (
        np.nan
    )


def _smooth_states(
    system: LinearSystem, chain: Chain, observations: Observations, path: Array, covs: bool = False
) -> PathPosterior:
    path = path.astype(np.int64)
    factors = compute_guard_factors(system, chain, observations, path).sqrt_information
    return smooth_path(system, observations, path, covs=covs, factors=factors)


def _compute_state_covs(
    system: LinearSystem, chain: Chain, observations: Observations, paths: Array, states: Array
) -> Array:
    """Apply the law of total covariance over `paths`, whose mean trajectory is `states`."""
    check_memory(
        3 * states.size * system.n_states,
        f"state_covs of {len(states):,} samples",
        "Smooth a shorter record.",
    )
    if len(paths) == 1:
        return _smooth_states(system, chain, observations, paths[0], covs=True).covs
    total = np.zeros((*states.shape, system.n_states))
    for path in paths:
        posterior = _smooth_states(system, chain, observations, path, covs=True)
        deviations = posterior.means - states
        total += posterior.covs
        total += deviations[:, :, None] * deviations[:, None, :]
    return total / len(paths)
