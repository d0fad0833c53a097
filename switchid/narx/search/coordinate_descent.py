"""Coordinate descent on a population: section 4.2 of Bianchi et al. (2020).

It alternates least squares (11) and dynamic programming (12) to minimize the Viterbi cost

    penalty(terms) - max_s log p(y, s).

Unlike the paper, it also estimates the noise and the transitions, and selects terms stepwise.
"""

import math

import numpy as np
import torch

from switchid.core.types import Array
from switchid.narx.search.dynamic_programming import decode_modes
from switchid.narx.search.likelihood import PenalizedLikelihood
from switchid.narx.search.population import (
    ActiveSet,
    Population,
    count_occupancy,
    count_overlap,
    count_transitions,
)


def run_coordinate_descent(
    likelihood: PenalizedLikelihood,
    population: Population,
    window_mask: Array,
    incumbent_cost: float = math.inf,
    constrained: bool = True,
) -> None:
    """Minimize each candidate's Viterbi cost, in place.

    Parameters
    ----------
    population : Population
        With initial terms, modes and transition matrices.
    window_mask : (P, K) bool
        The modes that are initialized on a short window.
    incumbent_cost : float
        A candidate stops early if it is unlikely to reach this cost, or the lowest of its batch.
    constrained : bool
        Whether the user's transition constraints apply.
    """
    problem, settings, active = likelihood.problem, likelihood.settings, ActiveSet(population)
    # A window is too short for the full penalty. A spurious term is dropped in the next iteration.
    window_penalty = 2 * math.log(problem.design.n_terms) + 2
    likelihood.select_terms(population, window_mask, term_penalty=window_penalty)
    occupancy, sample_weights = count_occupancy(problem, population.modes), None
    # The number of samples that entered or left each mode since its terms were selected.
    turnover = np.where(window_mask, np.inf, 0.0)
    target_cost = incumbent_cost - problem.selection.term_penalty / 2
    population.arrays.cost[:] = np.inf
    for iteration in range(settings.max_iterations):
        candidates = active.candidates
        residuals = likelihood.update_equations(candidates, occupancy, sample_weights)
        log_likelihoods, irls_weights = likelihood.evaluate_samples(candidates, residuals)
        chain = likelihood.build_chain(candidates, constrained)
        modes, log_joint = decode_modes(problem, log_likelihoods, chain)
        if iteration == 0:  # changes so far only correct the sampling noise of the drawn modes
            occupancy, has_changed = count_occupancy(problem, modes), np.True_
        else:
            overlap = count_overlap(problem, modes, candidates.modes)
            previous_occupancy, occupancy = occupancy, overlap.sum(2)
            changes = previous_occupancy + occupancy - 2 * overlap.diagonal(axis1=1, axis2=2)
            turnover += changes
            # Unchanged modes are a fixed point, unless the samples are also reweighted.
            has_changed = changes.any(1) | problem.is_student
        cost = likelihood.compute_penalty(candidates) - log_joint.numpy()
        decrease = candidates.arrays.cost - cost
        candidates.arrays.modes[:], candidates.arrays.cost[:] = modes.numpy(), cost
        likelihood.update_transition(candidates, count_transitions(problem, modes), constrained)

        is_running = has_changed & (decrease > settings.descent_tolerance)
        if iteration >= 2:
            is_running &= cost - settings.descent_horizon * decrease < min(target_cost, cost.min())
        if iteration + 1 == settings.max_iterations or not is_running.any():
            break
        occupancy, turnover = active.retain(is_running, occupancy, turnover)
        if irls_weights is not None:
            is_assigned = modes.numpy()[:, None] == np.arange(problem.n_modes)[:, None]
            sample_weights = torch.from_numpy((irls_weights.numpy() * is_assigned)[is_running])
        update_mask = turnover > settings.descent_reselection_fraction * occupancy
        likelihood.select_terms(active.candidates, update_mask, sample_weights)
        turnover[update_mask] = 0.0
    active.write_back()
