"""The sample, evaluate and update loop of Bianchi et al. (2020), section 4.

Each generation draws structures from a `StructureDistribution`, fits them, and updates the
distribution from their costs. The result is the best candidate of any generation.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from switchid.core.events import EventHandler, IterationEvent, ignore_event
from switchid.core.types import Array
from switchid.narx.model import NarxModel
from switchid.narx.search.population import (
    MODE_TENSOR_DTYPE,
    Population,
    constrain_terms,
    count_occupancy,
)
from switchid.narx.search.problem import SearchProblem
from switchid.narx.search.settings import Search
from switchid.narx.search.structure_distribution import StructureDistribution
from switchid.transitions.relabeling import sort_modes_by_occupancy

# With more inclusion probabilities than this, only those that have exceeded 0.5 are logged.
_MAX_LOGGED_TERMS = 200


class UpdateInfo(NamedTuple):
    step_size: float
    max_change: float  # of any probability


class SearchStrategy(ABC):
    """How one algorithm draws, fits and weights its candidates.

    Throughout, `best` is the best candidate so far, as a population of one.

    Attributes
    ----------
    min_improvement : float
        The decrease of the best cost that resets the patience.
    aligns_modes : bool
        Whether candidates are relabeled to agree with `best` before the update.
    """

    min_improvement: float
    aligns_modes: bool

    def __init__(
        self, problem: SearchProblem, search: Search, generator: np.random.Generator
    ) -> None:
        self.problem, self.search, self.generator = problem, search, generator

    @abstractmethod
    def create_distribution(self) -> StructureDistribution:
        """Return the distribution of the first generation."""

    @abstractmethod
    def run_generation(
        self, distribution: StructureDistribution, best: Population | None
    ) -> Population:
        """Draw candidates from `distribution`, and fit them."""

    @abstractmethod
    def evaluate_candidate(self, candidate: Population) -> None:
        """Compute, in place, the modes and the cost of a candidate that has only parameters."""

    @abstractmethod
    def update_distribution(
        self, distribution: StructureDistribution, candidates: Population, best: Population
    ) -> UpdateInfo:
        """Apply the score-function update."""

    @abstractmethod
    def has_converged(self, best: Population, stalled_count: int, max_change: float) -> bool:
        """Decide whether to stop, after `stalled_count` generations without improvement."""

    @abstractmethod
    def compute_log_likelihood(self, best: Population) -> float:
        """Return the log-likelihood of the searched samples, in the user's units."""

    def permute_modes(
        self, distribution: StructureDistribution, best: Population, order: Array
    ) -> None:
        """Make mode ``order[k]`` mode k in all the state of the search."""
        best.permute_modes(order[None])
        distribution.permute_modes(order)

    @torch.inference_mode()
    def build_candidate(self, model: NarxModel) -> Population:
        """Convert a model to an evaluated population of one."""
        problem, equations = self.problem, self.problem.design.extract_equations(model)
        terms = constrain_terms(problem, torch.from_numpy(equations.active)).unsqueeze(0)
        modes = terms.new_zeros((1, problem.sample_count), dtype=MODE_TENSOR_DTYPE)
        candidate = Population.from_structures(terms.contiguous(), modes)
        candidate.arrays.transition[0] = model.polynomial.transitions.transition
        candidate.arrays.coefficients[0] = equations.coefficients
        candidate.arrays.noise_covariance[0] = equations.noise_covariance
        self.evaluate_candidate(candidate)
        return candidate


@dataclass(frozen=True)
class SearchResult:
    """The best candidate, as a population of one, and the final distribution."""

    best: Population
    distribution: StructureDistribution
    converged: bool
    n_generations: int


def run_search(
    strategy: SearchStrategy,
    max_generations: int,
    report: EventHandler = ignore_event,
    best: Population | None = None,
) -> SearchResult:
    """Run generations until `strategy` has converged.

    Parameters
    ----------
    report : callable
        Receives an `IterationEvent` after each generation.
    best : Population, optional
        An evaluated candidate to continue from. It is required if `max_generations` is 0.
    """
    distribution, history = strategy.create_distribution(), _HistoryFormatter(strategy)
    if best is not None:
        strategy.update_distribution(distribution, best, best)
    generation_count, stalled_count, converged = 0, 0, max_generations == 0
    while generation_count < max_generations and not converged:
        previous_cost = math.inf if best is None else best.cost.item()
        best, update = _advance_search(strategy, distribution, best)
        has_improved = best.cost.item() < previous_cost - strategy.min_improvement
        stalled_count = 0 if has_improved else stalled_count + 1
        generation_count += 1
        if strategy.search.generations:
            converged = generation_count == strategy.search.generations
        else:
            converged = strategy.has_converged(best, stalled_count, update.max_change)
        if report is not ignore_event:  # outside inference mode: it calls the user's callback
            scalars = history.collect_scalars(distribution, best, update)
            build_model = partial(best.select_best().build_model, strategy.problem)
            report(IterationEvent("search", scalars, build_model))
    assert best is not None
    return SearchResult(best, distribution, converged, generation_count)


@torch.inference_mode()
def _advance_search(
    strategy: SearchStrategy, distribution: StructureDistribution, best: Population | None
) -> tuple[Population, UpdateInfo]:
    """Run one generation, update `distribution`, and return the new best candidate."""
    problem, candidates = strategy.problem, strategy.run_generation(distribution, best)
    if strategy.aligns_modes:
        reference = candidates.select_best() if best is None else best
        candidates.align_modes(problem, reference.modes[0])
    if best is None or candidates.arrays.cost.min() < best.cost.item():
        best = candidates.select_best()
    update = UpdateInfo(0.0, math.inf)
    if strategy.search.update:
        update = strategy.update_distribution(distribution, candidates, best)
    if not problem.fixes_mode_order:
        order = sort_modes_by_occupancy(count_occupancy(problem, best.modes)[0])
        if (np.diff(order) < 0).any():
            strategy.permute_modes(distribution, best, order)
    return best, update


class _HistoryFormatter:
    """Builds each generation's row of `Fit.history`."""

    def __init__(self, strategy: SearchStrategy) -> None:
        self.strategy, shape = strategy, strategy.problem.term_shape
        self.is_logged = np.full(shape, math.prod(shape) <= _MAX_LOGGED_TERMS)
        self.term_names: dict[int, str] = {}

    def collect_scalars(
        self, distribution: StructureDistribution, best: Population, update: UpdateInfo
    ) -> dict[str, float]:
        problem, design = self.strategy.problem, self.strategy.problem.design
        log_likelihood = self.strategy.compute_log_likelihood(best) * problem.subsampling_factor
        scalars = {
            "log_likelihood": log_likelihood,
            "step_size": update.step_size,
            "cost": best.cost.item(),
        }
        for mode, count in enumerate(count_occupancy(problem, best.modes).tolist()[0]):
            scalars[f"share/{mode}"] = count / design.n_scored
        inclusion = distribution.term_probs.numpy()
        self.is_logged |= inclusion > 0.5
        self.is_logged[..., 0] &= problem.selection.has_constant
        output_names = design.dataset.outputs.names
        prefixes = [f"{name}/" for name in output_names] if design.n_outputs > 1 else [""]
        indices, probs = np.argwhere(self.is_logged).tolist(), inclusion[self.is_logged].tolist()
        for (mode, output, term), prob in zip(indices, probs):
            if term not in self.term_names:
                self.term_names[term] = design.notation.format_term(design.terms[term])
            scalars[f"inclusion/{mode}/{prefixes[output]}{self.term_names[term]}"] = prob
        return scalars
