"""The estimate of a switched NARX model whose candidate terms and noise distribution are given.

The penalized log-likelihood of `narx.term_selection` is maximized in two stages. The randomized
structure search of `narx.search` finds the modes and their terms. `narx.term_refinement` then runs
EM on all samples, with a local search over the terms.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.events import EventHandler, ignore_event
from switchid.core.threads import limit_library_threads
from switchid.core.types import Array
from switchid.fitting.em import MAX_ITERATIONS, EMResult, StopReason
from switchid.fitting.estimate import Estimate, compute_bic
from switchid.fitting.redundancy import ModeEvidence, evaluate_modes
from switchid.kernels.hmm import find_most_probable_modes
from switchid.model.base import SamplingOptions
from switchid.model.terms import Notation
from switchid.narx.design_matrix import DesignMatrix
from switchid.narx.em import NarxParameters, NarxProblem
from switchid.narx.guard_search import convert_to_logistic, harden_exact_model, search_guarded_model
from switchid.narx.model import NarxModel
from switchid.narx.options import NarxArguments, NarxOptions, parse_options
from switchid.narx.search.run import SearchRun, search_dataset
from switchid.narx.settings import SETTINGS
from switchid.narx.standard_errors import compute_standard_errors
from switchid.narx.term_refinement import FittedProblem, refine_model
from switchid.narx.term_selection import TermSelection
from switchid.transitions.chain import Chain
from switchid.transitions.relabeling import is_mode_order_fixed, sort_modes_by_occupancy


class Solution(NamedTuple):
    """A local optimum for one number of modes, in the mode order of the search.

    Attributes
    ----------
    options : NarxOptions
    search_run : SearchRun
        The search from which `fitted` descends.
    fitted : FittedProblem
    excess_term_penalty : float
        `TermSelection.term_penalty` minus its BIC part, on the scale of twice the log-likelihood.
    """

    options: NarxOptions
    search_run: SearchRun
    fitted: FittedProblem
    excess_term_penalty: float

    def build_model(self) -> NarxModel:
        return self.fitted.problem.build_model(self.fitted.result.parameters)

    @property
    def converged(self) -> bool:
        return self.search_run.converged and self.fitted.result.converged

    @property
    def selection_penalty(self) -> float:
        """The penalty on the selected terms beyond the BIC's, in nats."""
        problem, required_terms = self.fitted.problem, self.search_run.selection.required_terms
        is_optional = np.array([term not in required_terms for term in problem.design.terms])
        return float((problem.active & is_optional).sum() * self.excess_term_penalty / 2)

    def compute_score(self) -> float:
        """Compute the criterion that compares solutions on the same samples. Lower is better."""
        problem, result = self.fitted
        parameter_count = problem.count_free_parameters(self.build_model())
        bic = compute_bic(result.log_likelihood, parameter_count, problem.design.n_scored)
        return bic + 2 * self.selection_penalty


@limit_library_threads()
def estimate_narx(
    dataset: Dataset, n_modes: int, arguments: NarxArguments, report: EventHandler = ignore_event
) -> Estimate[NarxModel]:
    """Fit a model of `n_modes` modes to `dataset`, and send each iteration to `report`."""
    return build_estimate(find_solution(parse_options(dataset, n_modes, arguments), report))


def find_solution(
    options: NarxOptions, report: EventHandler = ignore_event, *, searches_guards: bool = True
) -> Solution:
    """Run the structure search, refine its best model, and then search for guards.

    A caller that continues from the guards of an earlier solution passes ``searches_guards=False``.
    """
    if options.chooses_guards:  # discard those of an earlier solution
        options = replace(options, constraints=replace(options.constraints, switch_on=[]))
    search_run = search_dataset(options, report)
    if options.search.is_published:
        fitted = _evaluate_search_model(options, search_run)
    else:
        fitted = refine_on_all_samples(options, search_run, search_run.model, report)
    excess_penalty = search_run.selection.term_penalty - np.log(search_run.design.n_scored)
    solution = Solution(options, search_run, fitted, excess_penalty)
    return _search_guards(solution, report) if searches_guards else solution


def _search_guards(solution: Solution, report: EventHandler) -> Solution:
    """Continue from the best guarded model, if there is one and it improves on `solution`."""
    options, search_run, fitted, _ = solution
    given_terms = options.constraints.switch_on
    is_requested = options.chooses_guards or (given_terms and options.init is None)
    spent_count = search_run.n_generations + fitted.result.n_iterations
    remaining_count = (options.max_iterations or MAX_ITERATIONS) - fitted.result.n_iterations
    if not is_requested or options.n_modes == 1 or spent_count == options.max_iterations:
        return solution
    guarded = search_guarded_model(options, search_run.selection, fitted)
    if guarded is None:
        return solution
    if given_terms:
        if (model := convert_to_logistic(guarded, fitted, search_run.selection)) is None:
            return solution
    else:
        model = guarded.problem.build_model(guarded.result.parameters)
        options = replace(options, constraints=guarded.problem.constraints)
    limited = replace(options, max_iterations=options.max_iterations and remaining_count)
    fitted = refine_on_all_samples(limited, search_run, model, report)
    remaining_count -= fitted.result.n_iterations
    if remaining_count > search_run.n_generations and (hardened := harden_exact_model(fitted)):
        limited = replace(options, max_iterations=options.max_iterations and remaining_count)
        fitted = refine_on_all_samples(limited, search_run, hardened, report)
    return solution._replace(options=options, fitted=fitted)


def build_estimate(solution: Solution) -> Estimate[NarxModel]:
    """Order the modes of `solution`, decode them, and evaluate the evidence for each."""
    options, search_run, fitted, _ = solution
    dataset, n_modes = options.dataset, options.n_modes
    order = np.arange(n_modes)
    if options.search.is_published:
        modes, stop_reason = search_run.modes, StopReason.SEARCH_CONVERGED
    else:
        modes, stop_reason = _decode_modes(fitted), fitted.result.stop_reason
        has_init = options.init is not None
        if not is_mode_order_fixed(
            options.constraints.transitions, dataset.labels, has_init=has_init
        ):
            order = sort_modes_by_occupancy(np.bincount(modes, minlength=n_modes))

    problem, result = fitted
    parameters, probs = result.parameters.permute_modes(order), result.statistics.probs[order]
    ordered_problem = NarxProblem(
        problem.design, problem.active[order], problem.variance_floor, options.constraints
    )
    model = problem.build_model(parameters)
    log_likelihood = result.statistics.log_likelihood
    if dataset.labels is not None:  # EM maximized log p(y, labels | u)
        log_likelihood = model.compute_dataset_log_likelihood(dataset, SamplingOptions())
    return Estimate(
        model=model,
        modes=np.argsort(order)[modes],
        mode_probs=probs.T,
        log_likelihood=log_likelihood,
        n_scored=problem.design.n_scored,
        valid_mask=problem.design.valid_mask,
        n_parameters=problem.count_free_parameters(model),
        stop_reason=stop_reason if search_run.converged else StopReason.ITERATION_LIMIT,
        max_iterations=options.max_iterations or MAX_ITERATIONS,
        warnings=search_run.warnings,
        selection_penalty=solution.selection_penalty,
        choices=list_transition_choices(options),
        mode_evidence=_evaluate_mode_evidence(fitted).permute_modes(order),
        structure=search_run.build_structure(model, order, probs),
        compute_standard_errors=partial(compute_standard_errors, ordered_problem, parameters),
    )


def list_transition_choices(options: NarxOptions) -> dict[str, Any]:
    """Return the arguments that repeat the choice of `switch_on="auto"`."""
    if not options.chooses_guards or options.guard_terms or options.n_modes == 1:
        return {}
    notation = Notation(options.dataset.outputs, options.dataset.inputs)
    terms = list(map(notation.format_term, options.constraints.switch_on))
    return {"switch_on": terms, "switch_form": "guards"} if terms else {"switch_on": []}


def _evaluate_search_model(options: NarxOptions, search_run: SearchRun) -> FittedProblem:
    """Run one E-step on the model of the published algorithm, which has no EM stage."""
    design, model = search_run.design, search_run.model
    floor = np.zeros(design.n_outputs)
    problem = NarxProblem(design, search_run.active_terms, floor, options.constraints)
    equations = replace(problem.design.extract_equations(model), active=problem.active)
    transitions = replace(model.polynomial.transitions, constraints=options.constraints.transitions)
    parameters = NarxParameters(equations, transitions)
    statistics, objective = problem.run_e_step(parameters)
    result = EMResult(parameters, statistics, objective, converged=True, n_iterations=0)
    return FittedProblem(problem, result)


def refine_on_all_samples(
    options: NarxOptions, search_run: SearchRun, model: NarxModel, report: EventHandler
) -> FittedProblem:
    """Refine `model` over the candidates of `search_run`, which may have seen only a subset."""
    dataset, constraints, selection = options.dataset, options.constraints, search_run.selection
    remaining_iterations = (options.max_iterations or MAX_ITERATIONS) - search_run.n_generations
    if selection.design.dataset is not dataset:
        terms = list(selection.design.terms)
        if len(terms) * len(dataset.y) > SETTINGS.max_design_size:
            # Select among all candidates on the subset, and keep only the result for all samples.
            problem, result = refine_model(
                selection, constraints, model, remaining_iterations // 2, report
            )
            remaining_iterations -= result.n_iterations
            model = options.init or problem.build_model(result.parameters)
            retained_terms = {*problem.design.terms, *model.polynomial.terms}
            terms = [term for term in terms if term in retained_terms]
        design = DesignMatrix.from_dataset(dataset, terms, options.required_lags)
        selection = TermSelection.from_candidates(
            design, options.candidates, options.required_terms | selection.required_terms
        )
    is_user_init = options.init is not None
    return refine_model(
        selection, constraints, model, remaining_iterations, report, is_user_init=is_user_init
    )


def _compute_mode_log_likelihoods(fitted: FittedProblem) -> Array:
    problem, result = fitted
    equations, residuals = result.parameters.equations, result.statistics.residuals
    return problem.compute_mode_log_likelihoods(equations, residuals)


def _decode_modes(fitted: FittedProblem) -> Array:
    """Return the (T,) marginal modes, or the Viterbi path if some transitions are forbidden."""
    problem, result = fitted
    if problem.constraints.transitions.allowed.all():
        return find_most_probable_modes(result.statistics.probs)
    chain = problem.build_chain(result.parameters.transitions)
    return chain.decode_viterbi(
        _compute_mode_log_likelihoods(fitted), problem.design.dataset.offsets
    )


def _evaluate_mode_evidence(fitted: FittedProblem) -> ModeEvidence:
    problem, result = fitted
    design, chain = problem.design, problem.build_chain(result.parameters.transitions)
    log_likelihoods = _compute_mode_log_likelihoods(fitted)

    def compute_log_likelihood(modify_chain: Callable[[Chain], Chain]) -> float:
        modified = modify_chain(chain)
        return modified.compute_log_likelihood(log_likelihoods.copy(), design.dataset.offsets)

    shared_count = design.n_outputs * int(problem.least_squares.shared.sum())
    noise_count = 0 if problem.constraints.shared_noise else design.n_outputs
    return evaluate_modes(
        compute_log_likelihood,
        problem.compute_occupancy(result.statistics.probs),
        problem.active.sum((1, 2)) - shared_count + noise_count,
        design.n_outputs,
    )
