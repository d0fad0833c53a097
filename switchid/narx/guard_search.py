"""The search for a guarded NARX model, which competes with the one of constant transitions.

It has two starting points: the modes of the constant model, if a score test finds that their
transitions depend on a signal, and the intervals of one signal that `threshold_seeds` finds. From
each, it alternates the selection of terms, the selection of guards and EM. The cost is the negative
log-likelihood plus the penalties of `narx.term_selection` and `transitions.guard_selection`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from switchid.core.types import MODE_DTYPE, Array
from switchid.fitting.em import run_em
from switchid.fitting.subsampling import choose_segments
from switchid.model.terms import Term
from switchid.narx.design_matrix import DesignMatrix
from switchid.narx.em import NarxParameters, NarxProblem
from switchid.narx.guard_continuity import move_to_intersection
from switchid.narx.model import NarxModel
from switchid.narx.options import NarxOptions
from switchid.narx.term_refinement import FittedProblem
from switchid.narx.term_selection import TermSelection
from switchid.narx.threshold_seeds import find_threshold_seed
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard_selection import (
    ConstantPosterior,
    GuardCandidates,
    screen_sources,
    select_guards,
)
from switchid.transitions.guards import GuardedTransitions
from switchid.transitions.logistic import LogisticTransitions
from switchid.transitions.relabeling import count_overlap, find_best_order
from switchid.transitions.statistics import (
    TRANSITION_PSEUDOCOUNT,
    TransitionStatistics,
    build_start_mask,
)


@dataclass(frozen=True)
class GuardSearchSettings:
    """The candidates of the guards, and the effort spent on each starting point."""

    # Longer lags are candidates only if an equation uses them.
    max_unused_lag: int = 2
    # Of a longer dataset, the search reads evenly spaced segments. EM then uses every sample.
    max_sample_count: int = 6000
    max_rounds: int = 4
    trial_iterations: int = 10
    # In nats, of the EM run in each round.
    trial_tolerance: float = 1.0
    # If EM gains fewer nats after a selection, the guards' evidence is unchanged: no further round.
    min_round_gain: float = 10.0
    # Without evidence from the score test, a seed must reach this fraction of the incumbent's gain
    # over a single regression.
    min_seed_gain_fraction: float = 0.7
    # A seed that agrees with the guarded incumbent on this fraction of samples is not fitted.
    max_seed_agreement: float = 0.9
    # A model with more terms is seeded on its linear ones, since the scan is cubic in their number.
    max_seed_terms: int = 40
    # A mode with less noise variance than this fraction of the output's counts as exact.
    max_exact_variance: float = 1e-7
    # A mode that stays with less probability may hold only the switches of two merged modes.
    max_brief_stay: float = 0.5
    # Per output, with which each mode's noise is shrunk when models are compared.
    noise_pseudosamples: float = 2.0
    # M-steps that fit logistic transitions to the modes of a guarded model.
    logistic_iterations: int = 5
    # In nats. A smaller gain over the incumbent does not show another optimum.
    min_logistic_gain: float = 1.0


SETTINGS = GuardSearchSettings()


class _Member(NamedTuple):
    fitted: FittedProblem
    objective: float  # the log-likelihood minus both penalties


def _list_lagged_signals(design: DesignMatrix) -> list[Term]:
    """List the lagged signals that a guard may use beside the active terms of `design`."""
    used = {pair for term in design.terms for pair in term.lagged_signals}
    return [
        Term(((signal, lag),))
        for signal, lag in design.required_lags.tolist()
        if (lag or signal >= design.n_outputs)
        and (lag <= SETTINGS.max_unused_lag or (signal, lag) in used)
    ]


def _limit_samples(selection: TermSelection) -> TermSelection:
    """Return `selection` on at most about `max_sample_count` samples."""
    design = selection.design
    if design.n_scored <= SETTINGS.max_sample_count:
        return selection
    budget = SETTINGS.max_sample_count * len(design.valid_mask) // design.n_scored
    # The first samples of a segment only provide lags, so it must be much longer.
    min_length = 4 * int(design.required_lags[:, 1].max())
    segments = choose_segments(design.dataset, design.valid_mask, budget, min_length=min_length)
    dataset = design.dataset.select_segments(segments)
    return replace(
        selection, design=DesignMatrix.from_dataset(dataset, design.terms, design.required_lags)
    )


def _build_candidates(design: DesignMatrix, terms: Sequence[Term]) -> GuardCandidates:
    """Offer `terms`, and the differences of consecutive lags of each signal among them."""
    lagged = sorted((t.linear_factor, index) for index, t in enumerate(terms) if t.linear_factor)
    differences = [
        (first, second)
        for ((signal, lag), first), (next_pair, second) in pairwise(lagged)
        if next_pair == (signal, lag + 1)
    ]
    offsets = design.dataset.offsets
    values = design.evaluate_terms(terms)
    # After a sample outside the likelihood, the lags would reveal its mode, which is no cause.
    values[:, 1:][:, ~design.valid_mask[:-1]] = np.nan
    features = TransitionFeatures.from_values(values, offsets)
    names = tuple(map(design.notation.format_term, terms))
    return GuardCandidates(names, features, differences, offsets)


def search_guarded_model(
    options: NarxOptions, selection: TermSelection, fitted: FittedProblem
) -> FittedProblem | None:
    """Return the best guarded model, or None if constant transitions are better.

    Parameters
    ----------
    options : NarxOptions
        Its guard terms or switch terms, if it has any, are the only features.
    selection : TermSelection
        The candidate terms of the equations, on the samples to search.
    fitted : FittedProblem
        The best model without guards, on all samples.
    """
    design, current = fitted.problem.design, options.current_inputs
    selection = _limit_samples(selection)
    if terms := options.guard_terms or options.constraints.switch_on:
        return _GuardSearch(selection, fitted, terms).find_guarded_model()
    terms = _list_lagged_signals(design)
    # A current input must not remove samples from the likelihood.
    inputs = {
        Term(((signal, 0),)): signal
        for signal in (current.signals if current else ())
        if np.isfinite(design.dataset.u[design.valid_mask, signal - design.n_outputs]).all()
    }
    while offered := sorted({*terms, *inputs}):
        guarded = _GuardSearch(selection, fitted, offered).find_guarded_model()
        if guarded is None or current is None:
            return guarded
        used = inputs.keys() & guarded.problem.constraints.switch_on
        if not (
            fed_back := [term for term in used - {*terms} if current.is_fed_back(inputs[term])]
        ):
            return guarded
        for term in fed_back:
            del inputs[term]
    return None


def convert_to_logistic(
    guarded: FittedProblem, incumbent: FittedProblem, selection: TermSelection
) -> NarxModel | None:
    """Fit the logistic form of `incumbent` to the modes of `guarded`. Return it if it is better."""
    floor, constraints = incumbent.problem.variance_floor, incumbent.problem.constraints
    trials = []
    for fitted, step_count in ((incumbent, 0), (guarded, SETTINGS.logistic_iterations)):
        model = fitted.problem.build_model(fitted.result.parameters)
        active = selection.constrain_terms(selection.design.extract_equations(model).active)
        problem = NarxProblem(selection.design, active, floor, constraints)
        logistic = incumbent.result.parameters.transitions
        if step_count:
            counts = fitted.result.statistics.transitions.counts.sum(0) + TRANSITION_PSEUDOCOUNT
            constant = ConstantTransitions.from_counts(constraints.transitions, counts)
            assert problem.features is not None and isinstance(logistic, LogisticTransitions)
            logistic = LogisticTransitions.from_model(
                constant, logistic.feature_names, problem.features.centers
            )
        for _ in range(step_count):
            logistic = logistic.maximize(fitted.result.statistics.transitions, problem.features)
        trial = _run_trial(problem, NarxParameters(problem.convert_equations(model), logistic))
        trials.append(
            _Member(trial, trial.result.log_likelihood - float(selection.compute_penalty(active)))
        )
    if trials[1].objective < trials[0].objective + SETTINGS.min_logistic_gain:
        return None
    problem, result = trials[1].fitted
    return problem.build_model(result.parameters)


class _GuardSearch:
    """The state of `search_guarded_model`."""

    def __init__(
        self, selection: TermSelection, constant: FittedProblem, terms: Sequence[Term]
    ) -> None:
        self.selection, self.design = selection, selection.design
        self.constraints = replace(constant.problem.constraints, switch_on=[])
        self.variance_floor = constant.problem.variance_floor
        self.candidates = _build_candidates(self.design, terms)
        self.terms_by_name = dict(zip(self.candidates.names, terms))
        problem, result = constant
        if problem.design.dataset is not self.design.dataset or problem.features is not None:
            model = problem.build_model(result.parameters)
            problem = self._build_problem(self.design.extract_equations(model).active)
            transitions = problem.initialize_transitions(model, is_prior_mean=False)
            parameters = NarxParameters(problem.convert_equations(model), transitions)
            problem, result = constant = _run_trial(problem, parameters)
        counts = result.statistics.transitions.counts[0]
        penalty = self.candidates.compute_penalty(result.parameters.transitions, counts)
        self.constant = self._build_member(constant, penalty)

    def find_guarded_model(self) -> FittedProblem | None:
        """Return the best guarded model, or None if it does not improve on the constant one."""
        if not self.candidates.features.regressors[1:].any():
            return None
        problem, result = self.constant.fitted
        (equations, transitions), statistics = result.parameters, result.statistics
        log_likelihoods = problem.compute_mode_log_likelihoods(equations, statistics.residuals)
        posterior = ConstantPosterior.from_smoothed(
            transitions, log_likelihoods, statistics.probs, self.candidates.offsets
        )
        is_dependent = bool(screen_sources(self.candidates, posterior).any())
        best = self.constant
        if is_dependent:
            best = self._improve_member(problem, result.parameters, statistics.transitions, best)
        for design in self._list_seed_designs():
            if (seed := self._initialize_from_thresholds(design, best, is_dependent)) is not None:
                best = self._improve_member(*seed, best)
        if best is self.constant:
            return None
        fitted = self._impose_continuity(best.fitted)
        if fitted.result is not best.fitted.result:
            # The equations change with the samples that the guards reassign, and so does their
            # intersection.
            fitted = self._impose_continuity(_run_trial(fitted.problem, fitted.result.parameters))
        return fitted

    def _build_problem(self, active: Array, names: Sequence[str] = ()) -> NarxProblem:
        terms = [self.terms_by_name[name] for name in names]
        constraints = replace(self.constraints, switch_on=terms)
        active = self.selection.constrain_terms(active)
        return NarxProblem(self.design, active, self.variance_floor, constraints)

    def _expand_terms(self, problem: NarxProblem) -> Array:
        """Return the (K, outputs, terms) active terms of `problem` among all candidates."""
        indices = {term: index for index, term in enumerate(self.design.terms)}
        active = np.zeros((*problem.active.shape[:2], self.design.n_terms), bool)
        active[..., [indices[term] for term in problem.design.terms]] = problem.active
        return active

    def _build_member(self, fitted: FittedProblem, transition_penalty: float) -> _Member:
        term_penalty = float(self.selection.compute_penalty(self._expand_terms(fitted.problem)))
        objective = fitted.result.statistics.log_likelihood - term_penalty - transition_penalty
        return _Member(fitted, objective - _compute_shrinkage_loss(fitted))

    def _fit_equations(
        self, fitted: FittedProblem, active: Array, probs: Array, names: Sequence[str] = ()
    ) -> tuple[NarxProblem, NarxParameters]:
        """Fit the terms `active` to the (K, T) mode probabilities `probs`."""
        problem, parameters = self._build_problem(active, names), fitted.result.parameters
        model = fitted.problem.build_model(parameters)
        return problem, problem.initialize_parameters(model, parameters.transitions, probs)

    def _select_terms(self, fitted: FittedProblem) -> Array:
        """Return the (K, outputs, terms) result of stepwise regression from `fitted`."""
        problem, result = fitted
        weights = problem.compute_sample_weights(
            result.parameters.equations, result.statistics.probs, result.statistics.residuals
        )
        selected, update_mask = self._expand_terms(problem)[None], np.ones((1, len(weights)), bool)
        no_modes = np.empty((0, 0), MODE_DTYPE)
        self.selection.select_terms(
            selected, update_mask, no_modes, weights[None], self.variance_floor
        )
        return selected[0]

    @cached_property
    def _has_exact_mode(self) -> bool:
        """Whether a mode of the constant model has no noise, so its likelihood is arbitrary."""
        covariance = self.constant.fitted.result.parameters.equations.noise_covariance
        return bool(np.diagonal(covariance, axis1=1, axis2=2).min() < SETTINGS.max_exact_variance)

    def _list_seed_designs(self) -> list[DesignMatrix]:
        """List the regressors on which the modes are seeded."""
        designs = [self.constant.fitted.problem.design]
        if designs[0].n_terms > SETTINGS.max_seed_terms:
            designs[0] = designs[0].select_terms(np.array([t.degree < 2 for t in designs[0].terms]))
        stay_probs = self.constant.fitted.result.parameters.transitions.transition.diagonal()
        has_later_lags = any(term.max_lag > 1 for term in designs[0].terms)
        if self._has_exact_mode or (has_later_lags and stay_probs.min() < SETTINGS.max_brief_stay):
            # With little noise, an additional lag cancels any offset except at the switches. That
            # merges the modes and leaves a brief one, so the first lags are also tried alone.
            is_first = [term.degree < 2 and term.max_lag < 2 for term in self.design.terms]
            designs.insert(0, self.design.select_terms(np.array(is_first)))
        return [design for design in designs if design.n_terms <= SETTINGS.max_seed_terms]

    def _initialize_from_thresholds(
        self, design: DesignMatrix, best: _Member, is_dependent: bool
    ) -> tuple[NarxProblem, NarxParameters, TransitionStatistics] | None:
        """Fit equations to the best intervals of one candidate, if those may improve on `best`."""
        problem, result = best.fitted
        n_modes = len(problem.active)
        if (seed := find_threshold_seed(design, self.candidates, n_modes)) is None:
            return None
        gain = seed.log_likelihood - seed.pooled_log_likelihood
        min_gain = (n_modes - 1) * self.candidates.log_sample_count
        if not (is_dependent or self._has_exact_mode):
            best_gain = result.statistics.log_likelihood - seed.pooled_log_likelihood
            min_gain = max(min_gain, SETTINGS.min_seed_gain_fraction * best_gain)
        if not gain > min_gain:
            return None
        # The incumbent's mode numbers satisfy the labels and the constraints.
        reference = result.statistics.probs.argmax(0)
        overlap = count_overlap(reference, seed.modes, n_modes, design.valid_mask)
        order = find_best_order(overlap)
        agreement = np.trace(overlap[:, order]) / design.n_scored
        is_known = best is not self.constant and not self._has_exact_mode
        if is_known and agreement > SETTINGS.max_seed_agreement:
            return None
        modes = np.argsort(order)[seed.modes]
        probs = np.eye(n_modes)[:, modes]
        active = np.empty_like(self._expand_terms(problem))
        active[:] = [term in design.terms for term in self.design.terms]
        start_mask = build_start_mask(self.candidates.offsets)
        statistics = TransitionStatistics.from_path(modes, start_mask, n_modes)
        return *self._fit_equations(best.fitted, active, probs), statistics

    def _improve_member(
        self,
        problem: NarxProblem,
        parameters: NarxParameters,
        statistics: TransitionStatistics,
        incumbent: _Member,
    ) -> _Member:
        """Alternate selection and EM from `parameters`. Return the result or `incumbent`."""
        previous_objective = -np.inf
        for _ in range(SETTINGS.max_rounds):
            equations = parameters.equations
            constant = ConstantTransitions.from_counts(
                self.constraints.transitions, statistics.counts.sum(0), statistics.initial_counts
            )
            residuals = problem.compute_residuals(equations)
            log_likelihoods = problem.compute_mode_log_likelihoods(equations, residuals)
            if (chosen := select_guards(self.candidates, log_likelihoods, constant)) is None:
                break
            active = self._expand_terms(problem)
            problem = self._build_problem(active, chosen.transitions.feature_names)
            fitted = _run_trial(problem, NarxParameters(equations, chosen.transitions))
            result = fitted.result
            gain = result.statistics.log_likelihood - self.design.log_jacobian
            gain -= chosen.log_likelihood
            if not np.array_equal(selected := self._select_terms(fitted), active):
                probs, names = result.statistics.probs, chosen.transitions.feature_names
                problem, parameters = self._fit_equations(fitted, selected, probs, names)
                fitted = _run_trial(problem, parameters)
                gain += fitted.result.statistics.log_likelihood - result.statistics.log_likelihood
            member = self._build_member(fitted, chosen.penalty)
            if member.objective > incumbent.objective:
                incumbent = member
            if min(gain, member.objective - previous_objective) < SETTINGS.min_round_gain:
                break
            previous_objective, parameters = member.objective, fitted.result.parameters
            statistics = fitted.result.statistics.transitions
        return incumbent

    def _impose_continuity(self, fitted: FittedProblem) -> FittedProblem:
        """Move each guard of a partition to where its modes agree, if that saves its penalty."""
        problem, result = fitted
        assert problem.features is not None
        for index, guard in enumerate(result.parameters.transitions.guards):
            if guard.source is not None:
                continue
            (equations, transitions), statistics = result.parameters, result.statistics
            assert isinstance(transitions, GuardedTransitions)
            variances = np.diagonal(equations.noise_covariance.mean(0))
            moved = move_to_intersection(
                transitions,
                index,
                problem.features,
                statistics.probs * problem.design.valid_mask,
                statistics.residuals / np.sqrt(variances)[:, None],
            )
            if moved is None:
                continue
            trial = run_em(problem, NarxParameters(equations, moved), 0)
            size = len(transitions.list_directions(index))
            loss = statistics.log_likelihood - trial.statistics.log_likelihood
            if loss < size * self.candidates.log_sample_count:
                result = trial
        return FittedProblem(problem, result)


def _compute_shrinkage_loss(fitted: FittedProblem) -> float:
    """Return the log-likelihood lost by shrinking each noise covariance toward the pooled one.

    The structure search ranks its candidates with this shrinkage. Without it, a mode on a stuck
    sensor would outweigh all others.
    """
    problem, result = fitted
    covariance, output_count = (
        result.parameters.equations.noise_covariance,
        problem.design.n_outputs,
    )
    counts = problem.compute_occupancy(result.statistics.probs)
    pooled = np.tensordot(counts / counts.sum(), covariance, 1)
    prior_count = SETTINGS.noise_pseudosamples * output_count
    fractions = (prior_count / (counts + prior_count))[:, None, None]
    ratios = np.linalg.solve(covariance + fractions * (pooled - covariance), covariance)
    divergences = np.trace(ratios, axis1=1, axis2=2) - output_count - np.linalg.slogdet(ratios)[1]
    return float(counts @ divergences) / 2


def harden_exact_model(fitted: FittedProblem) -> NarxModel | None:
    """Return a model without noise with guards of width 0, if those separate its samples."""
    problem, result = fitted
    equations, transitions = result.parameters
    variances = np.diagonal(equations.noise_covariance, axis1=1, axis2=2)
    if not isinstance(transitions, GuardedTransitions) or problem.features is None:
        return None
    if (variances > 2 * problem.variance_floor).any():
        return None
    transitions = transitions.harden_guards(result.statistics.transitions, problem.features)
    parameters = NarxParameters(equations, transitions)
    is_better = problem.run_e_step(parameters)[1] > result.log_likelihood
    return problem.build_model(parameters) if is_better else None


def _run_trial(problem: NarxProblem, parameters: NarxParameters) -> FittedProblem:
    tolerance = SETTINGS.trial_tolerance
    result = run_em(problem, parameters, SETTINGS.trial_iterations, tolerance=tolerance)
    return FittedProblem(problem, result)
