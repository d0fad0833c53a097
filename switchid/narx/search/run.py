"""The entry point of the structure search, including the subsampling of a long dataset."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from pyro.distributions import Bernoulli, Categorical

from switchid.core.errors import FitWarning, WarningCode
from switchid.core.events import EventHandler
from switchid.core.limits import check_memory
from switchid.core.random import create_generator
from switchid.core.types import Array
from switchid.fitting.subsampling import choose_segments
from switchid.inference.regression import Window
from switchid.model.terms import CONSTANT, Term
from switchid.narx.dense_terms import find_dense_terms
from switchid.narx.design_matrix import DesignMatrix, compute_valid_mask
from switchid.narx.model import NarxModel
from switchid.narx.options import NarxOptions
from switchid.narx.search.bianchi import BianchiStrategy
from switchid.narx.search.default import DefaultStrategy
from switchid.narx.search.loop import SearchResult, SearchStrategy, run_search
from switchid.narx.search.problem import SearchProblem
from switchid.narx.search.result import Structure
from switchid.narx.term_selection import TermSelection, find_collinear_terms
from switchid.transitions.constraints import MIN_PROBABILITY

# A safeguard only: both algorithms stop after a number of generations without improvement.
MAX_GENERATIONS = 500
_MAX_LISTED_TERMS = 12


@dataclass(frozen=True)
class SearchRun:
    """A finished search.

    Attributes
    ----------
    model : NarxModel
        The best candidate, in the user's units.
    n_generations : int
        Summed over all passes.
    sample_indices : int array
        The samples of the user's dataset that the last pass searched.
    """

    strategy: SearchStrategy
    result: SearchResult
    model: NarxModel
    n_generations: int
    sample_indices: Array
    warnings: list[FitWarning]

    @property
    def selection(self) -> TermSelection:
        return self.strategy.problem.selection

    @property
    def design(self) -> DesignMatrix:
        return self.selection.design

    @property
    def converged(self) -> bool:
        return self.result.converged

    @property
    def fixes_mode_order(self) -> bool:
        return self.strategy.problem.fixes_mode_order

    @property
    def modes(self) -> Array:
        """The best candidate's mode at each of `sample_indices`."""
        return self.result.best.arrays.modes[0].astype(np.int64)

    @property
    def active_terms(self) -> Array:
        """The best candidate's (K, outputs, terms) term mask."""
        return self.result.best.arrays.terms[0]

    def build_structure(self, model: NarxModel, order: Array, probs: Array) -> Structure:
        """Express the final distribution in the mode numbers of the fitted model.

        Parameters
        ----------
        model : NarxModel
        order : (K,) int
            The search's number of each of the model's modes.
        probs : (K, T)
            The model's smoothed probabilities, for the samples that were not searched.
        """
        distribution, index = self.result.distribution, torch.from_numpy(order)
        first_term = 0 if self.selection.has_constant else 1
        term_probs = distribution.term_probs[index, :, first_term:].squeeze(1)
        mode_probs = torch.from_numpy(probs).clamp(min=MIN_PROBABILITY)
        searched_probs = distribution.mode_probs.T.index_select(0, index)
        mode_probs.index_copy_(1, torch.from_numpy(self.sample_indices), searched_probs)
        published = self.strategy if isinstance(self.strategy, BianchiStrategy) else None
        return Structure(
            Bernoulli(logits=term_probs.logit()),
            Categorical(logits=mode_probs.log_().T, validate_args=False),
            [self.design.notation.format_term(term) for term in self.design.terms[first_term:]],
            self.n_generations,
            len(published.sequence_hashes) if published else None,
            [len(term_sets) for term_sets in published.term_sets] if published else None,
            model,
            published.costs if published else None,
        )


def search_dataset(options: NarxOptions, report: EventHandler) -> SearchRun:
    """Search for the terms and the modes.

    The default search reads a long dataset in two passes: evenly spaced segments, and then also
    the segments that the first pass fits worst, where a rare mode would be.

    Parameters
    ----------
    options : NarxOptions
    report : callable
        Receives an `IterationEvent` after each generation.

    Returns
    -------
    SearchRun
    """
    dataset, is_published = options.dataset, options.search.is_published
    settings = DefaultStrategy.settings
    generator = create_generator(options.seed, "narx_search", options.n_modes)
    limit = options.max_iterations or MAX_GENERATIONS
    if options.max_iterations and not is_published:
        limit = (limit + 1) // 2  # EM gets the other half
    candidate_count = max(len(options.candidates), 1)
    budget = min(settings.max_sample_count, settings.max_design_size // candidate_count)
    if is_published or len(dataset.y) <= budget:
        return _search_segments(options, None, options.init, limit, generator, report)

    valid_mask = compute_valid_mask(dataset, options.required_lags)

    def choose_by_priority(priorities: Array) -> list[slice]:
        return choose_segments(
            dataset,
            valid_mask,
            budget,
            priorities[None],
            priority_fraction=settings.poor_fit_fraction,
            # The first samples of a segment only provide lags, so it must be much longer.
            min_length=4 * int(options.required_lags[:, 1].max()),
        )

    segments = choose_by_priority(np.zeros(len(valid_mask)))
    first = _search_segments(options, segments, options.init, (limit + 1) // 2, generator, report)
    if options.init is not None or first.n_generations == limit:
        return first
    log_likelihoods = _compute_best_mode_log_likelihoods(options, first.model)
    threshold = np.quantile(log_likelihoods[valid_mask], settings.poor_fit_quantile)
    segments = choose_by_priority(np.maximum(threshold - log_likelihoods, 0.0))
    limit -= first.n_generations
    second = _search_segments(options, segments, first.model, limit, generator, report)
    return replace(second, n_generations=first.n_generations + second.n_generations)


def _compute_best_mode_log_likelihoods(options: NarxOptions, model: NarxModel) -> Array:
    """Return each sample's highest log-likelihood under any mode, (T,)."""
    dataset, engine = options.dataset, model.polynomial
    windows = (Window(dataset.y[record], dataset.u[record]) for record in dataset.iter_slices())
    return np.concatenate([engine.compute_mode_log_likelihoods(each).max(0) for each in windows])


def _search_segments(
    options: NarxOptions,
    segments: list[slice] | None,
    initial_model: NarxModel | None,
    max_generations: int,
    generator: np.random.Generator,
    report: EventHandler,
) -> SearchRun:
    """Run one pass on `segments`, or on the whole dataset if that is None."""
    search, sample_indices = options.search, np.arange(len(options.dataset.y))
    if segments is not None:
        sample_indices = np.concatenate([sample_indices[segment] for segment in segments])
    _check_fit_memory(options, len(sample_indices))
    problem, collinear_terms = _build_problem(options, segments)
    warnings = _format_collinear_warnings(problem.design, collinear_terms)
    strategy_class = BianchiStrategy if search.is_published else DefaultStrategy
    strategy = strategy_class(problem, search, generator)
    best = None if initial_model is None else strategy.build_candidate(initial_model)
    if options.init is not None and not search.is_published:
        result = run_search(strategy, 0, report, best)
        return SearchRun(strategy, result, options.init, 0, sample_indices, warnings)
    result = run_search(strategy, max_generations, report, best)
    generation_count = result.n_generations
    for _ in range(search.cost_updates):
        if isinstance(strategy, BianchiStrategy) and generation_count < max_generations:
            strategy.update_transition_costs(result.best)
            result = run_search(strategy, max_generations - generation_count, report, result.best)
            generation_count += result.n_generations
    model = result.best.build_model(problem)
    if isinstance(strategy, DefaultStrategy):
        selection, candidate = problem.selection, result.best.get_view(0)
        floor = strategy.likelihood.variance_floor
        is_dense = find_dense_terms(selection, candidate.terms, candidate.modes, floor)
        if is_dense.any():
            selection = replace(selection, required_mask=selection.required_mask | is_dense)
            strategy = DefaultStrategy(replace(problem, selection=selection), search, generator)
            limit = 0 if search.generations else max_generations - generation_count
            dense = run_search(strategy, limit, report, strategy.build_candidate(model))
            result = replace(dense, converged=result.converged and dense.converged)
            generation_count += dense.n_generations
            model = result.best.build_model(problem)
    return SearchRun(strategy, result, model, generation_count, sample_indices, warnings)


def _check_fit_memory(options: NarxOptions, searched_count: int) -> None:
    """Reject a fit whose EM arrays (about four copies) and population would exceed the memory."""
    dataset, n_modes = options.dataset, options.n_modes
    values_per_sample = n_modes * (len(dataset.outputs) + 1)
    if options.constraints.switch_on:
        values_per_sample += n_modes**2
    population_size = 3 * (options.search.population or 0) * searched_count
    value_count = 4 * values_per_sample * len(dataset.y) + population_size
    check_memory(value_count, "This fit", "Lower n_modes or the search's population.")


def _build_problem(
    options: NarxOptions, segments: list[slice] | None
) -> tuple[SearchProblem, list[Term]]:
    """Return the problem on `segments`, and the collinear terms that it leaves out."""
    candidates, constraints = options.candidates, options.constraints
    dataset = options.dataset if segments is None else options.dataset.select_segments(segments)
    design = DesignMatrix.from_dataset(dataset, candidates, options.required_lags)
    # The initial model keeps all its terms, or the fit could end below its likelihood.
    initial_terms = set() if options.init is None else set(options.init.polynomial.terms)
    preferred_terms = options.required_terms | initial_terms
    is_collinear = find_collinear_terms(design, CONSTANT in candidates, preferred_terms)
    is_collinear &= [term not in initial_terms for term in design.terms]
    collinear_terms = [design.terms[index] for index in np.flatnonzero(is_collinear).tolist()]
    if options.search.is_published:  # its ridge penalizes the raw coefficients
        design = DesignMatrix.from_dataset(dataset, candidates, options.required_lags, scale=False)
    if collinear_terms:
        design = design.select_terms(~is_collinear)
    problem = SearchProblem(
        TermSelection.from_candidates(design, candidates, options.required_terms),
        constraints.transitions,
        constraints.shared_noise,
        constraints.is_student,
        constraints.device,
        has_init=options.init is not None,
        subsampling_factor=len(options.dataset.y) / len(dataset.y),
    )
    return problem, collinear_terms


def _format_collinear_warnings(design: DesignMatrix, terms: list[Term]) -> list[FitWarning]:
    if not terms:
        return []
    listed = ", ".join(map(design.notation.format_term, terms[:_MAX_LISTED_TERMS]))
    if len(terms) > _MAX_LISTED_TERMS:
        listed += f" and {len(terms) - _MAX_LISTED_TERMS} more"
    message = f"Collinear with simpler terms on these data, and therefore dropped: {listed}."
    return [FitWarning(message, WarningCode.COLLINEAR)]
