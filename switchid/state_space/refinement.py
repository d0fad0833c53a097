"""Monte Carlo EM with the states integrated out, which brings an estimate to its local maximum.

Each round samples S mode sequences, and maximizes their mean penalized Kalman likelihood by L-BFGS
(`quasi_newton`). Only the modes are missing data, so this converges in a few rounds along the
directions in which SAEM's closed-form M-step, for which the states are missing too, is slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from switchid.core.linalg import floor_covariance
from switchid.core.types import Array
from switchid.inference import mode_sampling
from switchid.inference.kalman import smooth_path
from switchid.inference.observations import LinearSystem, Observations
from switchid.state_space import m_step
from switchid.state_space.basis_alignment import whiten_states
from switchid.state_space.m_step import M_STEP
from switchid.state_space.quasi_newton import OptimizationResult, compute_penalty, optimize_lbfgs
from switchid.state_space.saem import StateSpaceParameters, StateSpaceProblem
from switchid.state_space.ties import Ties


@dataclass(frozen=True)
class RefinementSettings:
    """The constants of Monte Carlo EM.

    Attributes
    ----------
    max_rounds, sample_budget : int
        The rounds are limited to `max_rounds`, and to `sample_budget` samples over all of them.
    max_paths, path_sample_budget : int
        A round uses up to `max_paths` sequences, with `path_sample_budget` samples in all. The
        Monte Carlo error of the maximum falls with their number.
    max_evaluations, tolerance : int, float
        The L-BFGS evaluations per round, and the increase in nats, beyond its standard error,
        below which the rounds end.
    exact_max_evaluations, exact_tolerance : int, float
        The same for a known mode sequence, where the objective is deterministic.
    em_steps : int
        EM steps before each L-BFGS run. They correct gross errors of scale at once.
    added_state_noise : tuple of float
        Candidate multiples of the identity to add to a singular Q, which is a stationary point of
        both EM and L-BFGS. The states are white, and a slow system needs the smallest.
    """

    max_rounds: int = 10
    sample_budget: int = 1_000_000
    max_paths: int = 4
    path_sample_budget: int = 10_000
    max_evaluations: int = 25
    tolerance: float = 0.5
    exact_max_evaluations: int = 100
    exact_tolerance: float = 1e-2
    em_steps: int = 2
    added_state_noise: tuple[float, ...] = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10)


REFINEMENT = RefinementSettings()


class Candidate(NamedTuple):
    """Parameters with their estimated log-likelihood, its variance, and that less the penalty."""

    parameters: StateSpaceParameters
    log_likelihood: float
    variance: float
    score: float
    ties: Ties

    @classmethod
    def from_parameters(
        cls, problem: StateSpaceProblem, parameters: StateSpaceParameters
    ) -> Candidate:
        log_likelihood, variance = problem.estimate_log_likelihood(parameters)
        penalty = compute_penalty(parameters.system).value
        return cls(parameters, log_likelihood, variance, log_likelihood - penalty, problem.ties)

    def compute_margin(self, other: Candidate, tolerance: float) -> float:
        """Return the score difference, in units of `tolerance` plus its standard error."""
        return (self.score - other.score) / (tolerance + np.sqrt(self.variance + other.variance))


def refine_estimate(
    problem: StateSpaceProblem, parameters: StateSpaceParameters
) -> Iterator[Candidate]:
    """Run Monte Carlo EM from `parameters`, and yield each round, until the score plateaus."""
    settings, sample_count = REFINEMENT, len(problem.observations)
    if problem.is_exact:
        max_evaluations, tolerance = settings.exact_max_evaluations, settings.exact_tolerance
        max_rounds, path_count = settings.max_rounds, 1
    else:
        max_evaluations, tolerance = settings.max_evaluations, settings.tolerance
        max_rounds = int(np.clip(settings.sample_budget // sample_count, 1, settings.max_rounds))
        path_count = int(
            np.clip(settings.path_sample_budget // sample_count, 1, settings.max_paths)
        )
    previous = None
    for _ in range(max_rounds):
        paths = []
        for _ in range(path_count):
            parameters = resample_path(problem, parameters)
            paths.append(problem.get_reference_path(parameters))
        result = fit_system(problem, parameters.system, paths, max_evaluations)
        parameters = problem.complete_parameters(result.system, result.posterior, paths)
        candidate = Candidate.from_parameters(problem, parameters)
        yield candidate
        if previous is not None and candidate.compute_margin(previous, tolerance) < 1:
            return
        previous = candidate


def resample_path(
    problem: StateSpaceProblem, parameters: StateSpaceParameters
) -> StateSpaceParameters:
    """Apply one CPF-AS sweep and one single-site Gibbs sweep to the path of `parameters`."""
    path = problem.get_reference_path(parameters)
    if not problem.is_exact:
        path = problem.get_sweeps(parameters)[0].sample_path(path, problem.generator)
        model = parameters.system, parameters.chain, problem.observations
        mode_probs = np.zeros((len(path), problem.n_modes))
        path = mode_sampling.run_gibbs_sweep(*model, path, problem.generator, mode_probs)
    return replace(parameters, reference_paths=[path])


def run_stochastic_em_step(
    problem: StateSpaceProblem,
    system: LinearSystem,
    path: Array,
    *,
    greedy: bool = False,
    max_evaluations: int = REFINEMENT.max_evaluations,
) -> StateSpaceParameters:
    """Fit the system to the (T,) `path`, and resample the path; with `greedy`, decode it first."""
    result = fit_system(problem, system, [path], max_evaluations)
    parameters = problem.complete_parameters(result.system, result.posterior, [path])
    if greedy:
        path = mode_sampling.run_greedy_sweep(
            parameters.system, parameters.chain, problem.observations, path
        )
    return resample_path(problem, replace(parameters, reference_paths=[path]))


@contextmanager
def suppress_numerical_errors() -> Iterator[None]:
    """Discard a candidate whose basis is numerically singular."""
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        yield


def fit_system(
    problem: StateSpaceProblem,
    system: LinearSystem,
    paths: list[Array],
    max_evaluations: int,
    observations: Observations | None = None,
) -> OptimizationResult:
    """Maximize the penalized likelihood given the (T,) `paths`, by EM steps and then L-BFGS.

    `observations` replaces those of `problem`. See `optimize_lbfgs` for the other parameters.
    """
    if observations is None:
        observations = problem.observations
    for _ in range(REFINEMENT.em_steps):
        posterior = smooth_path(system, observations, paths[0], sums=True)
        state, output = m_step.compute_moments(system, posterior)
        system = m_step.update_system(system, state, output, problem.offsets, problem.ties)
        system = problem.update_initial_state(system, state)
    return optimize_lbfgs(
        system, observations, paths, max_evaluations, problem.offsets, problem.ties
    )


def prepare_estimate(
    problem: StateSpaceProblem, parameters: StateSpaceParameters
) -> StateSpaceParameters:
    """Give a user's model white states, a mode sequence and positive definite covariances."""
    observations, system = problem.observations, parameters.system
    path = problem.get_reference_path(parameters)
    moments = smooth_path(system, observations, path, sums=True).output.moments.sum(0)
    system = whiten_states(system, moments, problem.offsets)
    system = system._replace(R=floor_covariance(system.R, M_STEP.output_noise_floor))
    if np.linalg.eigvalsh(system.Q[:-1]).min() < M_STEP.state_noise_floor / 10:
        identity = np.eye(system.n_states)
        system = max(
            (system._replace(Q=system.Q + v * identity) for v in REFINEMENT.added_state_noise),
            key=lambda trial: smooth_path(trial, observations, path).log_likelihood,
        )
    return StateSpaceParameters(system, parameters.transitions, [path])


def is_initial_state_improvable(
    problem: StateSpaceProblem, parameters: StateSpaceParameters
) -> bool:
    """Return whether `m_step.update_initial_state` increases the likelihood of `parameters`.

    That update is regularized toward the distribution of all states. For an integrator, this is
    far wider than an initial distribution that the user knows.
    """
    observations, system = problem.observations, parameters.system
    path = problem.get_reference_path(parameters)
    posterior = smooth_path(system, observations, path, sums=True)
    updated = m_step.update_initial_state(system, m_step.compute_moments(system, posterior)[0])
    return smooth_path(updated, observations, path).log_likelihood > posterior.log_likelihood
