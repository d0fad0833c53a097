"""The default search, which minimizes ``penalty(terms) - log p(y)`` and needs no tuning.

The first generation starts from random windows. Later candidates are drawn from the structure
distribution and modified by a proposal (`proposals`). Coordinate descent fits them, and EM refines
those that may improve on the incumbent. The update is the natural gradient of log E[J], with
``J = exp(-cost)``. Tied models (`tied_models`) join the first generation, and a generation without
improvement is followed by a population search over the terms (`term_search`).
"""

import math

import numpy as np
import torch
from torch import Tensor

from switchid.core.types import Array
from switchid.narx.search.coordinate_descent import run_coordinate_descent
from switchid.narx.search.em import refine_candidates
from switchid.narx.search.likelihood import PenalizedLikelihood
from switchid.narx.search.loop import SearchStrategy, UpdateInfo
from switchid.narx.search.population import (
    Population,
    constrain_terms,
    count_occupancy,
    count_transitions,
)
from switchid.narx.search.problem import SearchProblem
from switchid.narx.search.proposals import Incumbent, Proposer
from switchid.narx.search.relabeling import relabel_for_constraints
from switchid.narx.search.settings import DefaultSettings, Search
from switchid.narx.search.structure_distribution import StructureDistribution, Structures
from switchid.narx.search.term_search import search_terms
from switchid.narx.search.tied_models import fit_tied_models

# A candidate of lower weight is left out of the update, which it would not change.
_MIN_CANDIDATE_WEIGHT = 1e-6


def compute_candidate_weights(cost: Tensor) -> Tensor:
    """Return the (P,) weights of the score-function update: J over its sum."""
    return cost.nan_to_num().neg_().softmax(0)


class DefaultStrategy(SearchStrategy):
    settings = DefaultSettings()
    aligns_modes = True

    def __init__(
        self, problem: SearchProblem, search: Search, generator: np.random.Generator
    ) -> None:
        super().__init__(problem, search, generator)
        settings = self.settings
        self.min_improvement = settings.min_improvement
        self.likelihood = PenalizedLikelihood(problem, settings)
        self.proposer = Proposer(problem, settings, generator)
        effort = settings.short_sample_count / problem.design.n_scored
        self._effort = min(max(effort, 1.0), settings.max_effort)
        self._previous_cost = math.inf
        self._searched_terms: set[bytes] = set()
        self._incumbent: Incumbent | None = None

    def create_distribution(self) -> StructureDistribution:
        problem = self.problem
        max_inclusion = self.settings.initial_term_count / problem.design.n_terms
        inclusion = min(self.search.inclusion, max_inclusion)
        return StructureDistribution(problem.term_shape, problem.sample_count, inclusion)

    def run_generation(
        self, distribution: StructureDistribution, best: Population | None
    ) -> Population:
        problem, size = self.problem, self.search.population or self.settings.population_size
        if problem.n_modes == 1:
            size = 1
        elif best is None and self.search.population is None:
            size *= round(self._effort)
        incumbent = None if best is None else self._get_incumbent(best)
        with_modes = incumbent is not None and self.search.update
        terms, modes = distribution.sample_structures(size, self.generator, with_modes)
        candidates = Population.from_structures(constrain_terms(problem, terms), modes)
        window_mask = np.full((size, problem.n_modes), not with_modes)
        start, is_stalled = 0, False
        if incumbent is not None:
            is_stalled = incumbent.cost > self._previous_cost - self.settings.min_improvement
            self._previous_cost = incumbent.cost
        if incumbent is None or not with_modes:
            self._initialize_candidates(candidates, is_first_generation=incumbent is None)
        else:
            candidates.transition.copy_(incumbent.candidate.transition)
            if self.search.restart:
                start = self._run_splits_and_crossovers(candidates, incumbent, is_stalled)
                for index in range(start, size):
                    view = candidates.get_view(index)
                    mode = self.proposer.propose_restart(view, incumbent, index - start)
                    window_mask[index, mode] = True
        candidates[start:].map_batches(
            problem,
            lambda batch, span: self._fit_by_descent(batch, window_mask[start:][span], incumbent),
        )
        if incumbent is None and problem.n_modes > 1 and not problem.fixes_mode_order:
            return candidates.concatenate(self._release_tied_models(candidates.arrays.cost.min()))
        if self.search.update and (is_stalled or problem.n_modes == 1):
            leader = candidates if best is None else candidates.concatenate(best)
            return self._append_term_search(candidates, leader.select_best())
        return candidates

    def _append_term_search(self, candidates: Population, leader: Population) -> Population:
        """Search the terms of `leader` unless that was done, and append any new result."""
        problem, key = self.problem, leader.arrays.terms.tobytes()
        optional_count = np.count_nonzero(~problem.selection.required_mask)
        if optional_count < self.settings.term_search_min_candidates or key in self._searched_terms:
            return candidates
        found = search_terms(self.likelihood, leader, self.generator)
        self._searched_terms |= {key, found.arrays.terms.tobytes()}
        if found.terms.equal(leader.terms):
            return candidates
        self.likelihood.update_equations(found, count_occupancy(problem, found.modes))
        refine_candidates(self.likelihood, found, leader.cost.item())
        return candidates.concatenate(found)

    def _release_tied_models(self, lowest_cost: float) -> Population:
        """Return the tied models that come near `lowest_cost`, refitted without their ties."""
        margin = self.settings.tied_margin_term_count * self.problem.selection.term_penalty / 2
        candidates = fit_tied_models(self.likelihood, lowest_cost + margin)
        if len(candidates):
            refine_candidates(self.likelihood, candidates, lowest_cost, min_iterations=2)
        return candidates

    def _initialize_candidates(self, candidates: Population, is_first_generation: bool) -> None:
        settings, proposer = self.settings, self.proposer
        for index in range(len(candidates)):
            view = candidates.get_view(index)
            if is_first_generation and index == 0 and settings.use_sequential_candidate:
                proposer.propose_segments(view)
            else:
                proposer.propose_windows(view)
            if is_first_generation and index == 2 and settings.use_alternating_candidate:
                proposer.propose_alternation(view)
            proposer.apply_labels(view, is_exclusive=index % 2 == 1)

    def _get_incumbent(self, best: Population) -> Incumbent:
        """Return the diagnostics of `best`, which are cached until it changes or is relabeled."""
        cached = self._incumbent
        if cached is None or not cached.candidate.coefficients.equal(best.coefficients):
            cached = self._incumbent = Incumbent(self.likelihood, best)
        return cached

    def _is_fast_switching(self, candidate: Population) -> bool:
        modes = candidate.arrays.modes[0, self.problem.valid_indices]
        switch_count = np.count_nonzero(modes[1:] != modes[:-1])
        return bool(switch_count > self.settings.fast_switching_rate * len(modes))

    def _run_splits_and_crossovers(
        self, candidates: Population, incumbent: Incumbent, is_stalled: bool
    ) -> int:
        """Propose and fit the first candidates of a generation, and return their number."""
        settings, size = self.settings, len(candidates)
        min_iterations = []
        # Restarts are cheaper, so splits wait for a generation without improvement.
        if is_stalled:
            split_count = min(len(incumbent.untried_splits), int(size * settings.split_fraction))
            for index in range(split_count):
                view = candidates.get_view(index)
                self.proposer.propose_split(view, incumbent)
                min_iterations.append(settings.split_iterations)
        if self._is_fast_switching(incumbent.candidate):
            for _ in range(int(size * settings.crossover_fraction)):
                view = candidates.get_view(len(min_iterations))
                self.proposer.propose_crossover(view, incumbent)
                min_iterations.append(settings.crossover_iterations)

        count = len(min_iterations)
        if count:
            candidates[:count].map_batches(
                self.problem,
                lambda batch, span: self._fit_by_em(
                    batch, incumbent, np.array(min_iterations[span])
                ),
            )
        return count

    def _fit_by_em(
        self, candidates: Population, incumbent: Incumbent, min_iterations: Array
    ) -> None:
        """Fit similar modes, one of which hard assignments would leave without samples."""
        self._initialize_transition(candidates)
        occupancy = count_occupancy(self.problem, candidates.modes)
        self.likelihood.update_equations(candidates, occupancy)
        refine_candidates(self.likelihood, candidates, incumbent.cost, min_iterations)

    def _initialize_transition(self, candidates: Population) -> None:
        """Estimate the transitions of mode sequences that may violate the constraints."""
        if self.problem.constraints.fixes_mode_order:
            relabel_for_constraints(self.problem, candidates)
        counts = count_transitions(self.problem, candidates.modes)
        self.likelihood.update_transition(candidates, counts)

    def _fit_by_descent(
        self, candidates: Population, window_mask: Array, incumbent: Incumbent | None
    ) -> None:
        likelihood = self.likelihood
        if self.problem.constraints.fixes_mode_order:
            # A window's mode number is arbitrary, so the constraints apply only after relabeling.
            run_coordinate_descent(likelihood, candidates, window_mask, constrained=False)
            self._initialize_transition(candidates)
            window_mask = np.zeros_like(window_mask)
        viterbi_cost = math.inf if incumbent is None else incumbent.viterbi_cost
        run_coordinate_descent(likelihood, candidates, window_mask, viterbi_cost)
        indices = self._select_for_refinement(candidates, incumbent)
        if len(indices):
            refined = candidates[indices]
            refine_candidates(
                likelihood, refined, math.inf if incumbent is None else incumbent.cost
            )
        # A Viterbi cost is not comparable with the marginal costs of the refined candidates.
        candidates.arrays.cost[:] = np.inf
        if len(indices):
            candidates[indices] = refined

    def _select_for_refinement(self, candidates: Population, incumbent: Incumbent | None) -> Array:
        """Return the indices of the candidates whose Viterbi cost is below the incumbent's."""
        problem, settings, cost = self.problem, self.settings, candidates.arrays.cost
        indices = cost.argsort(stable=True)
        if incumbent is not None:
            indices = indices[cost[indices] < incumbent.viterbi_cost - settings.min_improvement]
        is_long = problem.design.n_scored >= settings.short_sample_count
        has_excess = len(indices) > settings.refined_count
        if is_long and has_excess and not self._is_fast_switching(candidates.select_best()):
            # Long dwell times separate the modes, so the Viterbi costs rank reliably.
            indices = indices[: settings.refined_count]
        return indices

    def evaluate_candidate(self, candidate: Population) -> None:
        counts = candidate.arrays.transition * self.problem.sample_count
        self.likelihood.update_transition(candidate, counts)
        refine_candidates(self.likelihood, candidate)

    def update_distribution(
        self, distribution: StructureDistribution, candidates: Population, best: Population
    ) -> UpdateInfo:
        weights = compute_candidate_weights(torch.cat((candidates.cost, best.cost)))
        indices = torch.from_numpy(np.flatnonzero(weights.numpy() > _MIN_CANDIDATE_WEIGHT))
        terms = torch.cat((candidates.terms, best.terms)).index_select(0, indices)
        modes = torch.cat((candidates.modes, best.modes)).index_select(0, indices)
        weights, step_size = weights.index_select(0, indices), self.settings.step_size
        change = distribution.apply_natural_gradient(Structures(terms, modes), weights, step_size)
        return UpdateInfo(step_size, change)

    def has_converged(self, best: Population, stalled_count: int, max_change: float) -> bool:
        patience = self.search.patience or int((1 + self.problem.n_modes // 2) * self._effort)
        return self.problem.n_modes == 1 or stalled_count >= patience

    def compute_log_likelihood(self, best: Population) -> float:
        log_likelihood = self.likelihood.compute_penalty(best).item() - best.cost.item()
        return log_likelihood + self.problem.design.log_jacobian
