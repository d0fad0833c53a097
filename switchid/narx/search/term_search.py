"""A population search over the terms of one candidate, with its mode sequence fixed.

Among many correlated candidates, stepwise regression stops at term sets in which several false
terms replace a true one. Different starts reach different such sets, which tend to share their
true terms. Each round therefore draws term sets from a Bernoulli distribution, improves them by
stepwise regression, and updates the distribution from all of them. Given the modes, the cost is a
sum over the equations, so each equation has its own weights and its own best term set.
"""

import numpy as np
import torch
from pyro.distributions import Bernoulli
from torch import Tensor

from switchid.core.global_state import pyro_lock
from switchid.core.torch_utils import seed_torch
from switchid.core.types import Array
from switchid.fitting.score_function import update_logits
from switchid.narx.search.least_squares import (
    compute_residuals,
    compute_scatter_matrices,
    estimate_coefficients,
)
from switchid.narx.search.likelihood import PenalizedLikelihood
from switchid.narx.search.population import Population, constrain_terms, count_occupancy


def search_terms(
    likelihood: PenalizedLikelihood, best: Population, generator: np.random.Generator
) -> Population:
    """Return a copy of the one candidate `best` with the best terms found, not yet refitted."""
    problem, settings, best = likelihood.problem, likelihood.settings, best.select_best()
    size, n_terms = settings.term_population_size, problem.design.n_terms
    probs = np.where(best.arrays.terms[0], 0.5, settings.initial_term_count / n_terms)
    logits = torch.from_numpy(probs).logit()
    best_costs = _compute_equation_costs(likelihood, best)
    stalled_counts = np.zeros(problem.n_modes, int)
    while (is_running := stalled_counts < settings.term_patience).any():
        distribution, candidates = Bernoulli(logits=logits), best[np.zeros(size, int)]
        draws = constrain_terms(problem, sample_terms(distribution, best, size, generator))
        candidates.arrays.terms[:, is_running] = draws.numpy()[:, is_running]
        likelihood.select_terms(candidates, np.tile(is_running, (size, 1)))
        costs = np.concatenate((best_costs, _compute_equation_costs(likelihood, candidates)))
        terms = np.concatenate((best.arrays.terms, candidates.arrays.terms))
        logits = update_logits(
            distribution,
            torch.from_numpy(terms),
            torch.from_numpy(costs),
            effective_size=settings.term_effective_size,
            step_size=settings.term_step_size,
            min_probability=settings.initial_term_count / n_terms,
        )
        best_costs = costs.min(0, keepdims=True)
        best.arrays.terms[:] = np.take_along_axis(terms, costs.argmin(0)[None, ..., None], 0)
        has_improved = (best_costs[0] < costs[0] - settings.min_improvement).any(1)
        stalled_counts = np.where(has_improved, 0, stalled_counts + 1)
        # A mode is finished when most starts lead to its best term sets.
        is_agreed = (np.median(costs[1:], axis=0) < best_costs[0] + settings.min_improvement).all(1)
        stalled_counts[is_agreed] = settings.term_patience
    best.terms.copy_(constrain_terms(problem, best.terms))
    return best


def sample_terms(
    distribution: Bernoulli, best: Population, size: int, generator: np.random.Generator
) -> Tensor:
    """Draw `size` term masks with the shape of those of `best`."""
    with pyro_lock, seed_torch(generator):
        return distribution.sample((size,)).to(best.terms.dtype)


def _compute_equation_costs(likelihood: PenalizedLikelihood, candidates: Population) -> Array:
    """Return the (P, K, outputs) penalized Gaussian costs on each mode's samples, in nats."""
    problem, terms, modes = likelihood.problem, candidates.terms, candidates.modes
    residuals = compute_residuals(problem, estimate_coefficients(problem, terms, modes))
    squares = compute_scatter_matrices(residuals, modes).numpy().diagonal(axis1=2, axis2=3)
    occupancy = count_occupancy(problem, modes)[..., None]
    # As in stepwise regression, a term that nearly interpolates the samples gains nothing.
    residual_dof = np.maximum(occupancy - candidates.arrays.terms.sum(-1), 1)
    variances = squares / residual_dof + likelihood.variance_floor
    penalties = problem.selection.compute_penalty(candidates.arrays.terms[..., None, None, :])
    return occupancy / 2 * np.log(variances) + penalties
