"""Local search over the terms of a NARX model, with the modes marginalized out.

The objective is the penalized log-likelihood of `narx.term_selection`. Each round proposes new
terms by stepwise regression on the smoothed mode probabilities, evaluates the proposals by short
EM runs, and accepts the first one that increases the objective.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from switchid.core.events import EventHandler
from switchid.core.threads import map_blocks, map_parallel
from switchid.core.types import MODE_DTYPE, Array
from switchid.fitting.em import TOLERANCE, EMResult, run_em
from switchid.narx.em import NarxConstraints, NarxParameters, NarxProblem, NarxStatistics
from switchid.narx.model import NarxModel
from switchid.narx.noise import INITIAL_DEGREES_OF_FREEDOM
from switchid.narx.settings import SETTINGS
from switchid.narx.term_selection import TermSelection
from switchid.narx.variance_floor import compute_initial_floor, compute_relaxed_floor
from switchid.transitions.base import TransitionModel
from switchid.transitions.feature_dependent import FeatureDependentTransitions
from switchid.transitions.guards import GuardedTransitions


class FittedProblem(NamedTuple):
    """A fixed structure and the result of EM on it."""

    problem: NarxProblem
    result: EMResult[NarxParameters, NarxStatistics]


class _Proposal(NamedTuple):
    active: Array  # (K, outputs, terms) bool
    mode_probs: Array  # (K, T), the weights of the initial M-step


def compute_tolerance(transitions: TransitionModel, sample_count: int) -> float:
    """Return the convergence tolerance of EM, in nats."""
    if isinstance(transitions, GuardedTransitions):
        return max(TOLERANCE, SETTINGS.guarded_tolerance_per_sample * sample_count)
    return max(TOLERANCE, SETTINGS.tolerance_per_sample * sample_count)


def refine_model(
    selection: TermSelection,
    constraints: NarxConstraints,
    model: NarxModel,
    max_iterations: int,
    report: EventHandler,
    *,
    is_user_init: bool = False,
) -> FittedProblem:
    """Maximize the penalized log-likelihood locally, from `model`.

    Parameters
    ----------
    max_iterations : int
        Bounds the reported EM iterations, which exclude the runs that evaluate proposals.
    is_user_init : bool
        If True, the log-likelihood of the result is at least that of `model` under `constraints`.
    """
    design = selection.design
    equations = design.extract_equations(model)
    floor = compute_initial_floor(design, equations.noise_covariance, is_user_init)
    active = selection.constrain_terms(equations.active)
    problem = NarxProblem(design, active, floor, constraints)
    transitions = problem.initialize_transitions(model, is_prior_mean=is_user_init)
    parameters = NarxParameters(problem.convert_equations(model), transitions)
    statistics = problem.run_e_step(parameters)[0]
    min_log_likelihood = statistics.log_likelihood if is_user_init else -np.inf
    parameters = problem.initialize_parameters(model, transitions, statistics.probs)

    tolerance = compute_tolerance(transitions, design.n_scored)
    iteration_count = 0

    def run_to_convergence(problem: NarxProblem, parameters: NarxParameters) -> FittedProblem:
        nonlocal iteration_count
        result = run_em(problem, parameters, max_iterations - iteration_count, report, tolerance)
        iteration_count += result.n_iterations
        return FittedProblem(problem, replace(result, n_iterations=iteration_count))

    current = run_to_convergence(problem, parameters)
    evaluated_structures = {active.tobytes()}
    for _ in range(SETTINGS.max_refinement_rounds):
        if not (selection.has_optional_terms and current.result.converged):
            break
        improved = _find_improvement(selection, current, evaluated_structures, min_log_likelihood)
        if improved is None:
            break
        current = run_to_convergence(improved.problem, improved.result.parameters)

    problem, result = current
    floor = compute_relaxed_floor(problem, result.parameters.equations, result.statistics)
    if result.converged and (floor < problem.variance_floor).any():
        problem = NarxProblem(problem.design, problem.active, floor, constraints)
        problem, result = current = run_to_convergence(problem, result.parameters)

    # The transitions at missing features were held fixed, which keeps each EM run monotone.
    transitions = result.parameters.transitions
    if not isinstance(transitions, FeatureDependentTransitions):
        return current
    transitions = transitions.marginalize_features(result.statistics.transitions.counts.sum(0))
    parameters = result.parameters._replace(transitions=transitions)
    if not problem.has_missing_features:
        return FittedProblem(problem, replace(result, parameters=parameters))
    if result.converged and problem.run_e_step(parameters)[1] >= min_log_likelihood:
        return run_to_convergence(problem, parameters)
    return current


def _find_improvement(
    selection: TermSelection,
    current: FittedProblem,
    evaluated_structures: set[bytes],
    min_log_likelihood: float,
) -> FittedProblem | None:
    """Return the first new proposal that increases the penalized log-likelihood, or None."""
    problem, result = current
    active = np.zeros((*problem.active.shape[:2], selection.design.n_terms), bool)
    active[..., problem.term_mask] = problem.active
    objective = result.log_likelihood - selection.compute_penalty(active)
    for proposal in _generate_proposals(selection, current, active):
        if proposal.active.tobytes() in evaluated_structures:
            continue
        evaluated_structures.add(proposal.active.tobytes())
        trial = _fit_proposal(selection, current, proposal, SETTINGS.trial_iterations)
        trial_objective = trial.result.log_likelihood - selection.compute_penalty(proposal.active)
        is_feasible = trial.result.log_likelihood >= min_log_likelihood
        if is_feasible and trial_objective > objective + SETTINGS.trial_tolerance:
            return trial
    return None


def _generate_proposals(
    selection: TermSelection, current: FittedProblem, active: Array
) -> Iterator[_Proposal]:
    """Propose new terms for one mode at a time.

    The first pass adds several terms before it removes any, which finds terms that help only
    jointly. The second omits the samples of highest leverage, since a few of them that belong to
    another mode can support a false term.
    """
    problem, result = current
    design, probs = selection.design, result.statistics.probs
    squared_norms = np.empty(len(design.valid_mask))

    def fill_squared_norms(block: slice) -> None:
        regressors = design.columns[: design.n_terms, block]
        np.einsum("jt,jt->t", regressors, regressors, out=squared_norms[block])

    map_blocks(fill_squared_norms, len(squared_norms))
    norm_threshold = np.quantile(squared_norms, 1 - SETTINGS.trimmed_fraction)
    trimmed_probs = probs * (squared_norms <= norm_threshold)
    for mode_probs, lookahead in ((probs, SETTINGS.lookahead), (trimmed_probs, 0)):
        weights = problem.compute_sample_weights(
            result.parameters.equations, mode_probs, result.statistics.residuals
        )
        propose = partial(_select_terms, selection, problem, active, weights, 1.0, lookahead)
        for proposed in map_parallel(propose, range(len(active)), design.columns.size / 8):
            yield _Proposal(proposed, mode_probs)
    is_overlapping = np.vecdot(probs, probs) < SETTINGS.overfit_purity * probs.sum(1)
    if is_overlapping.any():
        yield from _generate_pruned_proposals(selection, current, active)


def _generate_pruned_proposals(
    selection: TermSelection, current: FittedProblem, active: Array
) -> Iterator[_Proposal]:
    """Run EM on an overparameterized structure, then prune it at the full penalty.

    The samples that show a mode's missing term are assigned to a similar mode. They are
    reassigned only if the term is present, and if the first E-step tolerates large residuals.
    """
    problem, result = current
    equations, residuals = result.parameters.equations, result.statistics.residuals
    student_equations = replace(
        equations, degrees_of_freedom=np.full(len(active), INITIAL_DEGREES_OF_FREEDOM)
    )
    probs = problem.run_e_step(result.parameters._replace(equations=student_equations))[0].probs
    weights = problem.compute_sample_weights(equations, probs, residuals)
    enlarged = _select_terms(selection, problem, active, weights, SETTINGS.overfit_penalty_factor)
    trial = _fit_proposal(
        selection, current, _Proposal(enlarged, probs), SETTINGS.overfit_iterations
    )
    probs, residuals = trial.result.statistics.probs, trial.result.statistics.residuals
    weights = problem.compute_sample_weights(trial.result.parameters.equations, probs, residuals)
    pruned = _select_terms(selection, problem, enlarged, weights)
    yield _Proposal(pruned, probs)
    for mode in range(len(active)):
        proposed = active.copy()
        proposed[mode] = pruned[mode]
        yield _Proposal(proposed, probs)


def _select_terms(
    selection: TermSelection,
    problem: NarxProblem,
    active: Array,
    sample_weights: Array,
    penalty_factor: float = 1.0,
    lookahead: int = 0,
    mode: int | slice = slice(None),
) -> Array:
    """Run stepwise regression from `active` for `mode`, with (K, T) `sample_weights`."""
    selected, update_mask = active[None].copy(), np.zeros((1, len(active)), bool)
    update_mask[0, mode] = True
    selection.select_terms(
        selected,
        update_mask,
        np.empty((0, 0), MODE_DTYPE),
        sample_weights[None],
        problem.variance_floor,
        penalty_factor * selection.term_penalty,
        lookahead,
    )
    return selected[0]


def _fit_proposal(
    selection: TermSelection, current: FittedProblem, proposal: _Proposal, max_iterations: int
) -> FittedProblem:
    """Run a short EM on the structure of `proposal`."""
    problem, result = current
    trial = NarxProblem(
        selection.design, proposal.active, problem.variance_floor, problem.constraints
    )
    model = problem.build_model(result.parameters)
    parameters = trial.initialize_parameters(
        model, result.parameters.transitions, proposal.mode_probs
    )
    tolerance = compute_tolerance(parameters.transitions, trial.design.n_scored)
    tolerance = max(tolerance, SETTINGS.trial_tolerance)
    return FittedProblem(trial, run_em(trial, parameters, max_iterations, tolerance=tolerance))
