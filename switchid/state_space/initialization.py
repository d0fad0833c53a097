"""Multistart initialization of a jump Markov linear model.

The likelihood has two kinds of local maxima. One is a wrong alignment of the modes' state bases,
which `basis_alignment` addresses. The other is a systematic error in the switching times: a
switched ARX model tends to switch one sample late, and similarity transforms estimated from
delayed switching times reinforce the delay. Each restart therefore begins from a differently
perturbed mode sequence, until other restarts reproduce the best result. Restarts are ranked by
the penalized marginal likelihood, because the likelihood given a fitted mode sequence is biased.
The best model of `tied_initialization`, with its ties released, competes with the first restart.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from switchid.core.threads import map_parallel
from switchid.core.types import Array
from switchid.fitting.subsampling import choose_segments, compute_mode_priorities
from switchid.inference import mode_sampling
from switchid.inference.observations import LinearSystem
from switchid.narx.segmentation import segment_with_arx
from switchid.state_space import basis_alignment
from switchid.state_space.quasi_newton import OptimizationResult
from switchid.state_space.refinement import (
    Candidate,
    fit_system,
    refine_estimate,
    resample_path,
    run_stochastic_em_step,
    suppress_numerical_errors,
)
from switchid.state_space.saem import StateSpaceParameters, StateSpaceProblem
from switchid.state_space.subspace import identify_subspace_model
from switchid.state_space.tie_selection import compute_bic_score, release_ties, select_ties
from switchid.state_space.tied_initialization import fit_tied_models
from switchid.state_space.ties import TieRange, Ties


@dataclass(frozen=True)
class InitializationSettings:
    """The constants of the multistart search.

    Attributes
    ----------
    max_restarts, confirmation_count : int
        The search ends after `max_restarts`, or once `confirmation_count` other restarts have
        reached the best score.
    tied_restarts : int
        It ends after this many if a tied model has a better BIC than all of them.
    tolerance : float
        Scores within this many nats, plus their standard error, count as the same local maximum.
    alignment_rounds, refinement_rounds : int
        Per restart: the basis alignments, and the stochastic EM iterations after them.
    single_mode_evaluations, short_run_evaluations : int
        L-BFGS evaluations for the separate modes, and for each candidate alignment.
    max_sample_count : int
        A longer dataset is searched on segments of this total length, and then refined in full.
    temperature : float
        Multiplies Q and R in a tempered restart, which randomizes the switching times.
    min_dwell_time : float
        A mode with a shorter mean dwell time may only model the ARX residuals at the switches.
    """

    max_restarts: int = 8
    confirmation_count: int = 2
    tied_restarts: int = 2
    tolerance: float = 2.0
    alignment_rounds: int = 2
    refinement_rounds: int = 4
    single_mode_evaluations: int = 10
    short_run_evaluations: int = 12
    max_sample_count: int = 10_000
    temperature: float = 3.0
    min_dwell_time: float = 4.0


INITIALIZATION = InitializationSettings()


def initialize_parameters(
    problem: StateSpaceProblem, n_states: int, tie_range: TieRange
) -> Iterator[Candidate]:
    """Yield the best estimate so far, after each stage of the multistart and of the refinement.

    `problem` has the required ties of `tie_range`.
    """
    searched = _subsample_problem(problem, n_states)
    common = _estimate_common_system(searched, n_states)
    tied_fits: list[Candidate] = []
    for best in accumulate(_run_restarts(searched, common, tied_fits), _select_better):
        yield best._replace(
            parameters=best.parameters if searched is problem else _drop_paths(best.parameters),
            log_likelihood=best.log_likelihood * len(problem.dataset.y) / len(searched.dataset.y),
        )
    best = select_ties(searched, tie_range, best, tied_fits)
    problem, parameters = problem.replace_ties(best.ties), best.parameters
    if len(searched.observations) < len(problem.observations):
        problem, parameters = release_ties(problem, tie_range, _drop_paths(parameters))
    yield from refine_estimate(problem, parameters)


def _drop_paths(parameters: StateSpaceParameters) -> StateSpaceParameters:
    return replace(parameters, reference_paths=None)


def _select_better(old: Candidate, new: Candidate) -> Candidate:
    return old if old.score > new.score else new


def _subsample_problem(problem: StateSpaceProblem, n_states: int) -> StateSpaceProblem:
    """Restrict a long dataset to segments that cover it and contain switches into every mode."""
    dataset, budget = problem.dataset, INITIALIZATION.max_sample_count
    if len(dataset.y) <= budget:
        return problem
    priorities = compute_mode_priorities(_segment_dataset(problem, n_states, 0), problem.n_modes)
    segments = choose_segments(dataset, ~np.isnan(dataset.y).all(1), budget, priorities)
    return StateSpaceProblem(dataset.select_segments(segments), problem.context)


def _segment_dataset(
    problem: StateSpaceProblem, n_states: int, variant: int, ignored_mask: Array | None = None
) -> Array:
    """Return the (T,) mode sequence if it is known, and otherwise that of a switched ARX fit."""
    dataset = problem.dataset
    if problem.is_exact:
        return (
            np.zeros(len(dataset.y), np.int64) if dataset.labels is None else dataset.labels.clip(0)
        )
    return segment_with_arx(
        dataset,
        problem.constraints,
        problem.generator,
        n_states=n_states,
        variant=variant,
        ignored_mask=ignored_mask,
    )


def _run_restarts(
    problem: StateSpaceProblem, common: LinearSystem, tied_fits: list[Candidate]
) -> Iterator[Candidate]:
    """Yield each stage of the first restart, whose score may decrease, and then the incumbent.

    The tied models that follow the first restart are appended to `tied_fits`.
    """
    settings, n_states = INITIALIZATION, common.n_states
    best: Candidate | None = None
    confirmation_count = 0
    for restart in range(settings.max_restarts):
        path = _propose_path(problem, n_states, best, restart)
        for round_index in range(1 if problem.is_exact else settings.alignment_rounds):
            parameters = _align_mode_bases(problem, path, common, restart + round_index)
            path = problem.get_reference_path(parameters)
            if best is None or restart == 0:
                best = Candidate.from_parameters(problem, parameters)
            yield best
        for _ in range(settings.refinement_rounds):
            parameters = run_stochastic_em_step(problem, parameters.system, path)
            path = problem.get_reference_path(parameters)
        candidate = Candidate.from_parameters(problem, parameters)
        assert best is not None
        margin = candidate.compute_margin(best, settings.tolerance) if restart else np.inf
        if margin > 1:
            confirmation_count = 0
        elif margin > -1:
            confirmation_count += 1
        if margin > 0:
            best = candidate
        if restart == 0 and problem.n_modes > 1:
            tied_fits += fit_tied_models(problem, common, best)
            for tied in tied_fits:
                best = _select_better(best, _release_tied_fit(problem, tied))
        yield best
        extra_count = 1 if _has_short_dwell_time(problem, best.parameters) else 0
        if confirmation_count >= settings.confirmation_count + extra_count:
            return
        if restart + 1 >= settings.tied_restarts and any(
            compute_bic_score(problem, tied) > compute_bic_score(problem, best)
            for tied in tied_fits
        ):
            return


def _release_tied_fit(problem: StateSpaceProblem, tied: Candidate) -> Candidate:
    parameters = tied.parameters
    for _ in range(INITIALIZATION.refinement_rounds):
        path = problem.get_reference_path(parameters)
        parameters = run_stochastic_em_step(problem, parameters.system, path)
    return Candidate.from_parameters(problem, parameters)


def _propose_path(
    problem: StateSpaceProblem, n_states: int, best: Candidate | None, restart: int
) -> Array:
    """Return a restart's mode sequence: two ARX fits, then perturbations of the incumbent's."""
    if problem.is_exact or restart == 1:
        return _segment_dataset(problem, n_states, restart)
    if best is None:
        return _reestimate_switch_times(problem, _segment_dataset(problem, n_states, 0), n_states)
    if restart % 2:
        return _sample_tempered_path(problem, best.parameters)
    path = problem.get_reference_path(best.parameters)
    if _has_short_dwell_time(problem, best.parameters):
        path = _segment_dataset(problem, n_states, restart, path != np.roll(path, 1))
    elif restart == 4:
        return _jitter_switch_times(problem, path)
    return _reestimate_switch_times(problem, path, n_states)


def _has_short_dwell_time(problem: StateSpaceProblem, parameters: StateSpaceParameters) -> bool:
    if problem.is_exact:
        return False
    statistics = problem.count_transitions([problem.get_reference_path(parameters)])
    segment_counts = statistics.occupancy - statistics.counts[0].diagonal()
    return bool((statistics.occupancy <= INITIALIZATION.min_dwell_time * segment_counts).any())


def _align_mode_bases(
    problem: StateSpaceProblem, path: Array, common: LinearSystem, variant: int
) -> StateSpaceParameters:
    """Estimate one system per mode and transform them to a common state basis.

    Run L-BFGS from each candidate alignment, then refine the candidate with the highest penalized
    log-likelihood. The `common` system is a candidate too. It suits similar modes, and is well
    conditioned where a mode has too few samples, or too little excitation, for its own basis.
    """
    settings = INITIALIZATION

    def run_short_fit(system: LinearSystem) -> OptimizationResult | None:
        with suppress_numerical_errors():
            return fit_system(problem, system, [path], settings.short_run_evaluations)
        return None

    systems = [common]
    with suppress_numerical_errors():
        separate = _estimate_separate_systems(problem, path, common.n_states, variant)
        systems += basis_alignment.generate_alignments(
            separate, problem.observations, path, problem.offsets, problem.generator
        )
    results = [
        result
        for result in map_parallel(run_short_fit, systems)
        if result is not None and np.isfinite(result.objective)
    ]
    system = max(results, key=lambda result: result.objective).system if results else common
    for _ in range(2):
        parameters = run_stochastic_em_step(problem, system, path, greedy=True)
        system, path = parameters.system, problem.get_reference_path(parameters)
    return parameters


def _estimate_separate_systems(
    problem: StateSpaceProblem, path: Array, n_states: int, variant: int
) -> LinearSystem:
    """Fit each mode to its own segments. `variant` selects one of three subspace horizons."""
    observations, offsets, settings = problem.observations, problem.offsets, INITIALIZATION
    problem = problem.replace_ties(Ties(is_diagonal=problem.ties.is_diagonal))
    extra_lags = 1 + variant % 3 * (4 if problem.n_modes == 1 else 1)
    system = identify_subspace_model(
        observations, path, problem.n_modes, n_states, offsets, extra_lags
    )
    segments = basis_alignment.split_at_switches(observations, path)
    result = fit_system(problem, system, [path], settings.single_mode_evaluations, segments)
    moments = result.posterior.output.moments
    system = basis_alignment.apply_similarity_transform(
        result.system, basis_alignment.compute_whitening_transforms(moments, n_states, offsets)
    )
    system.dynamics_matrix[-1], system.Q[-1] = 0.0, np.eye(n_states)
    return system


def _estimate_common_system(problem: StateSpaceProblem, n_states: int) -> LinearSystem:
    """Fit one linear system to all samples, and assign it to every mode."""
    observations, offsets = problem.observations, problem.offsets
    path = np.zeros(len(observations), np.int64)
    system = identify_subspace_model(observations, path, 1, n_states, offsets)
    result = fit_system(problem, system, [path], INITIALIZATION.single_mode_evaluations)
    moments = result.posterior.output.moments[0]
    system = basis_alignment.whiten_states(result.system, moments, offsets)
    return system.select_modes(np.zeros(problem.n_modes, np.int64))


def _reestimate_switch_times(problem: StateSpaceProblem, path: Array, n_states: int) -> Array:
    """Decode under a model that resets the state at each switch, and so needs no alignment."""
    for _ in range(2):
        system = _estimate_separate_systems(problem, path, n_states, 0)
        chain = problem.estimate_transitions([path]).build_chain()
        path = mode_sampling.decode_with_state_reset(system, chain, problem.observations)
    return path


def _sample_tempered_path(problem: StateSpaceProblem, parameters: StateSpaceParameters) -> Array:
    system, temperature = parameters.system, INITIALIZATION.temperature
    tempered = system._replace(Q=temperature * system.Q, R=temperature * system.R)
    return problem.get_reference_path(resample_path(problem, replace(parameters, system=tempered)))


def _jitter_switch_times(problem: StateSpaceProblem, path: Array) -> Array:
    """Advance each switch by one sample with probability 1/2."""
    is_last = np.roll(problem.observations.start_mask, -1)
    is_advanced = (problem.generator.random(len(path)) < 0.5) & ~is_last
    return np.where(is_advanced, np.roll(path, -1), path)
