"""The choice of the lags and of the noise distribution that the user of `fit_narx` left unset.

1. `LagScreen.find_initial_lags` extends the default lags before any fit.
2. Every size is fitted with those lags, and so on the same samples. Each size chooses its noise.
3. `LagScreen.find_further_lags` tests more lags, given the modes of the best size. If one is
   significant, step 2 is repeated.
4. The lags that no mode uses are dropped, and EM continues on the samples that this releases.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.events import EventHandler, IterationEvent, ignore_event
from switchid.core.threads import limit_library_threads
from switchid.fitting.driver import SizeFitter
from switchid.fitting.em import MAX_ITERATIONS, run_em
from switchid.fitting.estimate import Estimate, Selection
from switchid.fitting.options import ModelSize, check_signals
from switchid.model.terms import Notation, list_required_lags
from switchid.narx.design_matrix import DesignMatrix
from switchid.narx.em import NarxParameters, NarxProblem
from switchid.narx.estimation import Solution, build_estimate, find_solution, refine_on_all_samples
from switchid.narx.form_settings import FORM_SETTINGS
from switchid.narx.lag_screening import LagScreen, LagSet
from switchid.narx.model import NarxModel
from switchid.narx.noise_selection import choose_noise
from switchid.narx.options import CurrentInputs, NarxArguments, NarxOptions, parse_options
from switchid.narx.serial_dependence import compute_serial_dependence_gain
from switchid.narx.term_refinement import FittedProblem, compute_tolerance
from switchid.transitions.relabeling import count_overlap, find_best_order


class FormSelector:
    """The estimator and the revision of `run_fit`, for one call of `fit_narx`.

    Parameters
    ----------
    dataset : Dataset
        Validates `arguments`. The fits receive it again, with its outliers masked.
    mode_counts : sequence of int
        In increasing order.
    arguments : NarxArguments
    """

    def __init__(
        self, dataset: Dataset, mode_counts: Sequence[int], arguments: NarxArguments
    ) -> None:
        check_signals(dataset)
        for mode_count in mode_counts:  # reject an invalid size before any size is fitted
            options = parse_options(dataset, mode_count, arguments)
        self._arguments, self._mode_counts = arguments, mode_counts
        self._notation = Notation(dataset.outputs, dataset.inputs)
        is_free = arguments.select and arguments.init is None and not options.search.is_published
        self._chooses_noise = is_free and arguments.noise is None
        self._free_signals = _list_free_signals(self._notation, arguments) if is_free else []
        # The state of the current dataset.
        self._screen: LagScreen | None = None
        self._lags: LagSet = frozenset()
        self._solutions: dict[int, Solution] = {}
        self._final_solutions: dict[int, Solution] = {}

    @limit_library_threads()
    def estimate_size(
        self, dataset: Dataset, size: ModelSize, report: EventHandler
    ) -> Estimate[NarxModel]:
        """Fit one size with the current lags. In a range, all sizes score the same samples."""
        n_modes, arguments = size["n_modes"], self._arguments
        if self._free_signals and (self._screen is None or self._screen.dataset is not dataset):
            self._solutions, self._final_solutions = {}, {}
            options = parse_options(dataset, self._mode_counts[-1], arguments)
            self._screen = LagScreen(options, self._free_signals, arguments.degree)
            self._lags = self._screen.find_initial_lags()
        previous = self._solutions.get(n_modes)
        has_added_lags = self._screen is not None and self._lags != self._screen.default_lags
        searches_guards = previous is None  # a later lag round extends the guards of `previous`
        if previous is None and has_added_lags and n_modes > 1:
            # Switching can cause the pooled lags, and they can then mislead the search.
            previous = find_solution(self._parse_options(dataset, n_modes, arguments))
            searches_guards = not self._has_sufficient_guards(previous)
        arguments = replace(arguments, **self._format_lags(self._lags))
        if previous is not None and previous.options.constraints.is_student:  # saves a search
            arguments = replace(arguments, noise="student")
        options = self._parse_options(dataset, n_modes, arguments)
        solution = reported = find_solution(options, report, searches_guards=searches_guards)
        if previous is not None:
            solution = min(
                solution, _extend_solution(previous, solution), key=Solution.compute_score
            )
        if self._chooses_noise and solution.converged:
            solution = choose_noise(solution)
        final = solution
        if self._free_signals:
            if solution.converged:
                final = _release_samples(solution, self._list_used_lags(solution))
            self._solutions[n_modes], self._final_solutions[n_modes] = solution, final
        if final is not reported:
            _report_solution(final, report)
        if not (self._free_signals and len(self._mode_counts) > 1):
            return self._build_estimate(final)
        penalty = solution.selection_penalty - compute_serial_dependence_gain(solution)
        return replace(build_estimate(solution), selection_penalty=penalty)

    def revise_selection(
        self, selection: Selection[NarxModel], fit_sizes: SizeFitter[NarxModel]
    ) -> Selection[NarxModel]:
        """Refit while the best size needs further lags, and return it with only those it uses."""
        if self._screen is None:
            return selection
        for round_index in range(1, FORM_SETTINGS.max_lag_rounds + 1):
            solution = self._solutions[selection.estimate.n_modes]
            if not solution.converged:
                break
            with limit_library_threads():
                lags = self._screen.find_further_lags(self._lags, solution)
            if lags == self._lags:
                break
            self._lags = lags
            selection = fit_sizes(f"lag_round={round_index}")
        if len(self._mode_counts) > 1:
            final = self._final_solutions[selection.estimate.n_modes]
            selection = selection._replace(estimate=self._build_estimate(final))
        return selection

    def _parse_options(
        self, dataset: Dataset, n_modes: int, arguments: NarxArguments
    ) -> NarxOptions:
        options = parse_options(dataset, n_modes, arguments)
        if self._screen is None:
            return options
        inputs = [each for each in self._free_signals if each >= len(dataset.outputs)]
        return replace(options, current_inputs=CurrentInputs(inputs, self._screen.is_fed_back))

    def _has_sufficient_guards(self, solution: Solution) -> bool:
        """Return whether `solution`, on the default lags, has guards and needs no further lag."""
        assert self._screen is not None
        options, lags = solution.options, self._screen.default_lags
        has_guards = options.chooses_guards and bool(options.constraints.switch_on)
        return has_guards and self._screen.find_further_lags(lags, solution) == lags

    def _build_estimate(self, solution: Solution) -> Estimate[NarxModel]:
        choices = self._format_lags(self._list_used_lags(solution))
        if self._chooses_noise:
            choices["noise"] = "student" if solution.options.constraints.is_student else "gaussian"
        estimate = build_estimate(solution)
        return replace(estimate, choices=choices | dict(estimate.choices))

    def _list_used_lags(self, solution: Solution) -> LagSet:
        """List the lags of the model's terms and switch terms, and those that the user gave."""
        terms = [*solution.fitted.problem.design.terms, *solution.options.constraints.switch_on]
        lags = {pair for term in terms for pair in term.lagged_signals}
        outputs = range(len(self._notation.outputs))
        lags |= {(output, lag) for signal, lag in lags if signal in outputs for output in outputs}
        return frozenset(lags | {pair for pair in self._lags if pair[0] not in self._free_signals})

    def _format_lags(self, lags: LagSet) -> dict[str, Any]:
        """Express `lags` as the arguments that the user left unset, in whole or in part."""
        if not self._free_signals:
            return {}
        lags_by_name = [
            (name, sorted(lag for signal, lag in lags if signal == index))
            for index, name in enumerate(self._notation.names)
        ]
        output_count = len(self._notation.outputs)
        arguments: dict[str, Any] = {"lags": lags_by_name[0][1]}
        if self._free_signals[-1] >= output_count:
            arguments["input_lags"] = dict(lags_by_name[output_count:])
        return arguments


def _list_free_signals(notation: Notation, arguments: NarxArguments) -> list[int]:
    """List the signals whose lags are chosen. Given `lags`, an unset `input_lags` follows it."""
    if arguments.lags is not None or arguments.terms is not None:
        return []
    given = arguments.input_lags
    if not isinstance(given, Mapping):
        given = {} if given is None else dict.fromkeys(notation.inputs.names, given)
    return [index for index, name in enumerate(notation.names) if name not in given]


def _extend_solution(previous: Solution, current: Solution) -> Solution:
    """Refine the model of `previous` over the larger set of candidates of `current`."""
    problem, result = previous.fitted
    parameters = result.parameters
    if not current.search_run.fixes_mode_order:  # `Fit.structure` has the order of the search
        reference = current.fitted.result.statistics.probs.argmax(0)
        modes = result.statistics.probs.argmax(0)
        overlap = count_overlap(reference, modes, current.options.n_modes)
        parameters = parameters.permute_modes(find_best_order(overlap))
    model = problem.build_model(parameters)
    switch_on = previous.options.constraints.switch_on  # the terms of its own guards
    constraints = replace(current.options.constraints, switch_on=switch_on)
    options = replace(current.options, constraints=constraints)
    fitted = refine_on_all_samples(options, current.search_run, model, ignore_event)
    return current._replace(options=options, fitted=fitted)


def _release_samples(solution: Solution, lags: LagSet) -> Solution:
    """Continue EM, with the same terms, on every sample at which `lags` are observed."""
    options, (problem, result) = solution.options, solution.fitted
    required_lags = list_required_lags([], problem.design.n_outputs, lags)
    if np.array_equal(required_lags, options.required_lags):
        return solution
    design = DesignMatrix.from_dataset(options.dataset, problem.design.terms, required_lags)
    scale_ratios = (problem.design.scales / design.scales)[design.n_terms :]
    floor = problem.variance_floor * scale_ratios**2
    problem = NarxProblem(design, problem.active, floor, problem.constraints)
    equations = problem.convert_equations(solution.build_model())
    parameters = NarxParameters(equations, result.parameters.transitions)
    tolerance = compute_tolerance(parameters.transitions, design.n_scored)
    result = run_em(
        problem, parameters, options.max_iterations or MAX_ITERATIONS, tolerance=tolerance
    )
    return solution._replace(
        options=replace(options, required_lags=required_lags), fitted=FittedProblem(problem, result)
    )


def _report_solution(solution: Solution, report: EventHandler) -> None:
    """End the history with `solution`, whose own iterations were not reported."""
    problem, result = solution.fitted
    scalars = problem.get_history_scalars(result.statistics, result.parameters)
    report(IterationEvent("choices", scalars, solution.build_model))
