"""Initial candidates from tied models, in which most parameters are common to all modes.

The modes of a slow plant often differ in one parameter. A short window then says little about the
dynamics, which all samples together determine well. A tied model

    y[t] = a' x[t] + b[s[t]]' z[t] + e[t]

has the terms of the one-mode fit, of which only z switch. It starts from a partition of the samples
by one statistic, and EM fits it. The search then releases the ties of those that fit well.

To add an initial candidate, write a function that returns a `TiedStart`, and list it in
`TIED_STARTS` and in `DefaultSettings.tied_starts`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.linalg import GRAM_RESOLUTION, floor_covariance
from switchid.core.types import MODE_DTYPE, Array
from switchid.narx.least_squares import solve_normal_equations
from switchid.narx.search.dynamic_programming import smooth_modes
from switchid.narx.search.least_squares import PackedTerms, build_normal_equations
from switchid.narx.search.likelihood import PenalizedLikelihood
from switchid.narx.search.population import ActiveSet, Population, count_occupancy
from switchid.narx.search.problem import SearchProblem

# The partition's bins span the statistic without this fraction at each end, which may be outliers.
_TAIL_FRACTION = 0.01


class TiedStart(NamedTuple):
    """A tied model and its initial mode sequence.

    Attributes
    ----------
    statistic : (valid samples,)
        Each mode starts on one of K equal bins of its range.
    switching_mask : (terms,) bool
        The terms with one coefficient per mode.
    shared_noise : bool
    dwell_time : float
        The initial mean dwell time, in samples.
    """

    statistic: Array
    switching_mask: Array
    shared_noise: bool
    dwell_time: float


def _project_on_principal_axis(values: Array) -> Array:
    """Reduce (outputs, samples) `values` to (samples,)."""
    return values[0] if len(values) == 1 else np.linalg.eigh(values @ values.T)[1][:, -1] @ values


def _start_from_levels(likelihood: PenalizedLikelihood) -> TiedStart:
    """Only the offset switches, and the output settles at each mode's level."""
    problem, design = likelihood.problem, likelihood.problem.design
    levels = _project_on_principal_axis(design.columns[design.n_terms :, problem.valid_indices])
    return TiedStart(
        levels, np.arange(design.n_terms) == 0, True, likelihood.settings.dwell_times[1]
    )


def _start_from_noise(likelihood: PenalizedLikelihood) -> TiedStart:
    """The noise and the offset switch, which shows in the size of each one-mode residual."""
    sizes = np.linalg.norm(likelihood.single_mode.residuals, axis=0)
    is_constant = np.arange(likelihood.problem.design.n_terms) == 0
    ranks = sizes.argsort().argsort()  # equal bins of skewed sizes would leave the last one empty
    return TiedStart(ranks, is_constant, False, likelihood.settings.dwell_times[0])


TIED_STARTS: dict[str, Callable[[PenalizedLikelihood], TiedStart | None]] = {
    "levels": _start_from_levels,
    "noise": _start_from_noise,
}


def fit_tied_models(likelihood: PenalizedLikelihood, target_cost: float) -> Population:
    """Fit the tied models by EM, and return those whose cost is below `target_cost`.

    A common term is penalized once, and each tied parameter earns a credit of one nat, which its
    release would gain by overfitting. A model stops early if it is unlikely to reach `target_cost`.
    """
    problem, settings = likelihood.problem, likelihood.settings
    starts = [start for name in settings.tied_starts if (start := TIED_STARTS[name](likelihood))]
    population = _build_population(likelihood, starts)
    if not starts:
        return population
    target_cost = min(target_cost, _compute_significant_cost(likelihood))
    switching = np.array([start.switching_mask for start in starts])
    shared_noise = np.array([start.shared_noise for start in starts])
    penalized = population.arrays.terms.copy()
    penalized[:, 1:] &= switching[:, None, None]
    penalty = problem.selection.compute_penalty(penalized)
    n_outputs = problem.design.n_outputs
    penalty -= (population.arrays.terms & ~penalized).sum((1, 2, 3))
    penalty -= shared_noise * (problem.n_modes - 1) * n_outputs * (n_outputs + 1) / 2
    active, weights = ActiveSet(population), None
    occupancy = count_occupancy(problem, population.modes)
    for _ in range(settings.max_iterations):
        candidates = active.candidates
        candidates.coefficients[:] = estimate_tied_coefficients(
            problem, candidates, switching, weights
        )
        residuals = likelihood.update_noise(candidates, occupancy, weights, shared_noise)
        log_likelihoods, irls_weights = likelihood.evaluate_samples(candidates, residuals)
        posterior = smooth_modes(problem, log_likelihoods, likelihood.build_chain(candidates))
        likelihood.update_transition(candidates, posterior.transition_counts.numpy())
        cost = penalty - posterior.log_likelihood.numpy()
        decrease = candidates.arrays.cost - cost
        candidates.arrays.cost[:] = cost
        is_running = decrease > settings.descent_tolerance
        is_running &= cost - settings.tied_horizon * decrease < target_cost
        if not is_running.any():
            break
        probs = posterior.probs.numpy()
        occupancy, probs, switching, shared_noise, penalty = active.retain(
            is_running,
            probs @ problem.valid_weights,
            probs if irls_weights is None else probs * irls_weights.numpy(),
            switching,
            shared_noise,
            penalty,
        )
        weights = torch.from_numpy(probs)
    active.write_back()
    return population[np.flatnonzero(population.arrays.cost < target_cost)]


def _compute_significant_cost(likelihood: PenalizedLikelihood) -> float:
    """Return the one-mode cost less the BIC penalty of the transition matrix.

    Above it there is no evidence of switching, and K levels would only imitate an autoregression.
    """
    problem, fit = likelihood.problem, likelihood.single_mode
    sample_count, n_modes = problem.design.n_scored, problem.n_modes
    covariance = floor_covariance(
        fit.residuals @ fit.residuals.T / sample_count, likelihood.variance_floor
    )
    entropy = np.linalg.slogdet(2 * np.pi * np.e * covariance).logabsdet / 2
    cost = sample_count * entropy + problem.selection.compute_penalty(fit.terms[None])
    return float(cost - n_modes * (n_modes - 1) / 2 * np.log(sample_count))


def _build_population(likelihood: PenalizedLikelihood, starts: list[TiedStart]) -> Population:
    problem, n_modes = likelihood.problem, likelihood.problem.n_modes
    terms = np.tile(likelihood.single_mode.terms, (len(starts), n_modes, 1, 1))
    modes = np.zeros((len(starts), problem.sample_count), MODE_DTYPE)
    population = Population.from_structures(torch.from_numpy(terms), torch.from_numpy(modes))
    tail_count = int(_TAIL_FRACTION * len(problem.valid_indices))
    for index, start in enumerate(starts):
        low, high = np.sort(start.statistic)[[tail_count, -1 - tail_count]]
        edges = low + (high - low) * np.arange(1, n_modes) / n_modes
        modes[index, problem.valid_indices] = edges.searchsorted(start.statistic)
        switch_rate = 1 / start.dwell_time
        population.arrays.transition[index] = (1 - switch_rate) * np.eye(
            n_modes
        ) + switch_rate / n_modes
    return population


def estimate_tied_coefficients(
    problem: SearchProblem, candidates: Population, switching: Array, sample_weights: Tensor | None
) -> Tensor:
    """Solve least squares with common coefficients, by eliminating each mode's own.

    Parameters
    ----------
    candidates : Population
        All modes of a candidate have the same terms. The constant is always estimated.
    switching : (P, terms) bool
        The terms whose coefficients differ between the modes.
    sample_weights : (P, K, T), optional
        Replaces the candidates' mode sequences.

    Returns
    -------
    (P, K, outputs, terms)
    """
    terms = candidates.arrays.terms.copy()
    terms[..., 0] = True
    packed = PackedTerms.from_mask(terms)
    matrices, rhs = build_normal_equations(
        problem, packed, candidates.modes, GRAM_RESOLUTION, sample_weights
    )
    gram, system = matrices.numpy(), np.concatenate((matrices.numpy(), rhs.numpy()[..., None]), -1)
    is_own = np.take_along_axis(switching[:, None], packed.indices, -1)[:, :, None, :, None]

    def solve_rows(matrix: Array, right_sides: Array, row_mask: Array) -> Array:
        restricted = np.where(row_mask & row_mask.mT, matrix, np.eye(matrix.shape[-1]))
        tensors = torch.from_numpy(restricted), torch.from_numpy(right_sides * row_mask)
        return solve_normal_equations(*tensors, device=problem.device).numpy()

    eliminated = solve_rows(gram, system, is_own)
    reduced = (system - gram @ eliminated).sum(1, keepdims=True)
    common = solve_rows(reduced[..., :-1], reduced[..., -1:], ~is_own[:, :1])
    solution = common + eliminated[..., -1:] - eliminated[..., :-1] @ common
    return packed.unpack_values(torch.from_numpy(solution[..., 0]), problem.design.n_terms)
