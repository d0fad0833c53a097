"""EM on a population, as one batched problem of `fitting.em.run_em`.

It minimizes the marginal cost ``penalty(terms) - log sum_s p(y, s)``. Hard assignments bias a model
wherever its modes overlap, so this cost, and not the Viterbi cost, ranks the candidates.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.types import Array
from switchid.fitting.em import EMProblem, StopReason, run_em
from switchid.kernels.hmm import find_most_probable_modes
from switchid.narx.model import NarxModel
from switchid.narx.search.dynamic_programming import ModePosterior, smooth_modes
from switchid.narx.search.least_squares import compute_residuals
from switchid.narx.search.likelihood import PenalizedLikelihood
from switchid.narx.search.population import ActiveSet, Population


class PopulationState(NamedTuple):
    """The candidates that are still iterating."""

    active: ActiveSet
    residuals: Tensor  # (P, K, outputs, T)
    previous_cost: Array  # (P,)
    selection_occupancy: Array  # (P, K), when each mode's terms were last selected
    min_iterations: Array  # (P,)
    iteration: int


class PopulationStatistics(NamedTuple):
    posterior: ModePosterior
    irls_weights: Tensor | None  # (P, K, T)


class PopulationProblem(EMProblem[PopulationState, PopulationStatistics]):
    """Updates the candidates in place, and retires each one when it stops making progress."""

    def __init__(self, likelihood: PenalizedLikelihood, incumbent_cost: float) -> None:
        self.likelihood = likelihood
        self.lowest_cost = incumbent_cost
        self.is_running = np.ones(0, bool)

    def run_e_step(self, parameters: PopulationState) -> tuple[PopulationStatistics, float]:
        likelihood, candidates = self.likelihood, parameters.active.candidates
        log_likelihoods, irls_weights = likelihood.evaluate_samples(
            candidates, parameters.residuals
        )
        chain = likelihood.build_chain(candidates)
        posterior = smooth_modes(likelihood.problem, log_likelihoods, chain)
        cost = likelihood.compute_penalty(candidates) - posterior.log_likelihood.numpy()
        candidates.arrays.cost[:] = cost
        for modes, probs in zip(candidates.arrays.modes, posterior.probs.numpy()):
            modes[:] = find_most_probable_modes(probs)
        self.lowest_cost = min(self.lowest_cost, cost.min())
        self.is_running = self._find_running_candidates(parameters, posterior.probs.numpy())
        return PopulationStatistics(posterior, irls_weights), -self.lowest_cost

    def _find_running_candidates(self, state: PopulationState, probs: Array) -> Array:
        """Mark the candidates that still improve and may yet reach the lowest cost, (P,)."""
        problem, settings = self.likelihood.problem, self.likelihood.settings
        cost = state.active.candidates.arrays.cost
        decrease = state.previous_cost - cost
        # EM gains at most about one nat per misclassified sample.
        misclassified_count = problem.sample_count - probs.max(1).sum(1)
        max_decrease = np.minimum(
            settings.em_horizon * decrease, misclassified_count + problem.selection.term_penalty
        )
        is_improving = decrease > settings.em_tolerance_per_mode * problem.n_modes
        is_promising = cost - max_decrease < self.lowest_cost
        return (is_improving & is_promising) | (state.iteration < state.min_iterations)

    def find_stop_reason(self, objectives: list[float], tolerance: float) -> StopReason | None:
        return None if self.is_running.any() else StopReason.LIKELIHOOD_CONVERGED

    def run_m_step(
        self, statistics: PopulationStatistics, parameters: PopulationState
    ) -> PopulationState:
        likelihood, settings, active = self.likelihood, self.likelihood.settings, parameters.active
        posterior, irls_weights = statistics
        probs = posterior.probs.numpy()
        weights, occupancy, counts, selection_occupancy, min_iterations = active.retain(
            self.is_running,
            probs if irls_weights is None else probs * irls_weights.numpy(),
            probs @ likelihood.problem.valid_weights,
            posterior.transition_counts.numpy(),
            parameters.selection_occupancy,
            parameters.min_iterations,
        )
        candidates, sample_weights = active.candidates, torch.from_numpy(weights)
        if parameters.iteration % settings.em_reselection_interval == 0:
            change = np.abs(occupancy - selection_occupancy)
            update_mask = change > settings.em_reselection_fraction * occupancy
            likelihood.select_terms(candidates, update_mask, sample_weights)
            selection_occupancy = np.where(update_mask, occupancy, selection_occupancy)
        likelihood.update_transition(candidates, counts)
        residuals = likelihood.update_equations(candidates, occupancy, sample_weights)
        cost, iteration = candidates.arrays.cost.copy(), parameters.iteration + 1
        return PopulationState(
            active, residuals, cost, selection_occupancy, min_iterations, iteration
        )

    def build_model(self, parameters: PopulationState) -> NarxModel:
        return parameters.active.candidates.select_best().build_model(self.likelihood.problem)


def refine_candidates(
    likelihood: PenalizedLikelihood,
    population: Population,
    incumbent_cost: float = math.inf,
    min_iterations: Array | int = 0,
) -> None:
    """Minimize each candidate's marginal cost in place, and give each sample its likeliest mode.

    Parameters
    ----------
    population : Population
        With fitted parameters.
    incumbent_cost : float
        A candidate stops early if it is unlikely to reach this cost, or the lowest of its batch.
    min_iterations : int or (P,)
        The M-steps that each candidate takes regardless of its progress.
    """
    state = PopulationState(
        ActiveSet(population),
        compute_residuals(likelihood.problem, population.coefficients),
        np.full(len(population), np.inf),
        np.zeros(population.terms.shape[:2]),
        np.full(len(population), min_iterations),
        0,
    )
    problem = PopulationProblem(likelihood, incumbent_cost)
    run_em(problem, state, likelihood.settings.max_iterations)
    state.active.write_back()
