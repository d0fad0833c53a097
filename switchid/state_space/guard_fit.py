"""The stages of `fit_state_space` that estimate guards, and its argument `switch_on`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.events import EventHandler, IterationEvent
from switchid.core.linalg import floor_covariance
from switchid.core.validation import format_value
from switchid.fitting.em import EMResult, run_em
from switchid.fitting.subsampling import choose_segments, compute_mode_priorities
from switchid.state_space.guard_continuity import align_guards
from switchid.state_space.guard_features import GuardNotation, GuardSignals, format_state_term
from switchid.state_space.guard_scoring import Ascent, GuardedEstimate, Scope
from switchid.state_space.guard_search import GUARD_SEARCH, GuardSearch
from switchid.state_space.guarded_saem import GuardData, GuardedParameters, GuardedProblem
from switchid.state_space.m_step import M_STEP
from switchid.state_space.model import StateSpaceModel
from switchid.state_space.quasi_newton import compute_penalty
from switchid.state_space.saem import StateSpaceParameters, StateSpaceProblem, SufficientStatistics
from switchid.state_space.ties import TieRange, Ties
from switchid.transitions.guards import GuardedTransitions

type Result = EMResult[StateSpaceParameters, SufficientStatistics]

STATES = "states"


@dataclass(frozen=True)
class GuardFitSettings:
    """The constants of the stages.

    Attributes
    ----------
    max_sample_count : int
        The guards of a longer dataset are estimated on segments of this total length.
    min_state_noise : float
        Added to a singular Q of `init`, for white states. The ascent is in its logarithm.
    """

    max_sample_count: int = 10_000
    min_state_noise: float = 1e-8


GUARD_FIT = GuardFitSettings()


def parse_switch_on(
    switch_on: str | Sequence[str] | None, dataset: Dataset, init: StateSpaceModel | None
) -> tuple[str, ...] | None:
    """Return the canonical terms that guards may use, with `STATES` first, or None for "auto"."""
    if isinstance(switch_on, str) and switch_on == "auto":
        return None if init is None else tuple(list_guard_terms(init))
    texts = [switch_on] if isinstance(switch_on, str) else [] if switch_on is None else switch_on
    if not isinstance(texts, Iterable) or not all(isinstance(text, str) for text in texts):
        raise InputError(
            f'switch_on must be "auto", None, or a list of input terms and "{STATES}"; got '
            f"{format_value(switch_on)}."
        )
    terms = [STATES] if STATES in texts else []
    if inputs := [text for text in texts if text != STATES]:
        terms += GuardNotation(dataset.inputs, 0).format_terms(inputs)
    if init is not None and init.guards and set(terms) != set(list_guard_terms(init)):
        raise InputError(
            f"init has guards on {list_guard_terms(init)}, but switch_on is "
            f"{format_value(switch_on)}. Omit switch_on."
        )
    return tuple(dict.fromkeys(terms))


def list_guard_terms(model: StateSpaceModel) -> list[str]:
    """Return the value of `switch_on` that describes the guards of `model`."""
    if (features := model.guard_features) is None:
        return []
    assert isinstance(model.transitions, GuardedTransitions)
    pairs = zip(model.transitions.feature_names, features.state_indices)
    inputs = [name for name, index in pairs if index < 0]
    return [STATES, *inputs] if features.has_states else inputs


def _build_signals(dataset: Dataset, n_states: int, terms: Sequence[str] | None) -> GuardSignals:
    """Evaluate `terms` on `dataset`, in the user's units. None selects z[t-1], u[t-1] and u[t]."""
    notation = GuardNotation(dataset.inputs, n_states)
    if terms is None:
        terms = [STATES, *notation.list_input_terms((1, 0))]
    states = tuple(map(format_state_term, range(n_states))) if STATES in terms else ()
    inputs = tuple(term for term in terms if term != STATES)
    values = notation.parse_features(inputs).evaluate_inputs(dataset.u, dataset.offsets)
    return GuardSignals(notation, states, inputs, values)


class GuardStages:
    """The estimation of guards on `terms` for `problem`, whose `dataset` is in the user's units."""

    def __init__(
        self,
        problem: StateSpaceProblem,
        dataset: Dataset,
        n_states: int,
        terms: Sequence[str] | None,
    ) -> None:
        self._dataset, self._n_states, self._terms = dataset, n_states, terms
        self._data = self._searched = GuardData(problem, _build_signals(dataset, n_states, terms))

    def _subsample(self, parameters: StateSpaceParameters) -> None:
        problem, budget = self._data.problem, GUARD_FIT.max_sample_count
        if len(problem.dataset.y) > budget:
            priorities = compute_mode_priorities(
                problem.get_reference_path(parameters), problem.n_modes
            )
            valid_mask = ~np.isnan(problem.dataset.y).all(1)
            segments = choose_segments(problem.dataset, valid_mask, budget, priorities)
            self._searched = GuardData(
                StateSpaceProblem(problem.dataset.select_segments(segments), problem.context),
                _build_signals(
                    self._dataset.select_segments(segments), self._n_states, self._terms
                ),
            )

    def add_guards(
        self, constant: Result, tie_range: TieRange, max_iterations: int, report: EventHandler
    ) -> tuple[StateSpaceProblem, Result]:
        """Return a fit with guards if they pay their penalty, and otherwise `constant`."""
        problem, parameters = self._data.problem, constant.parameters
        self._subsample(parameters)
        if self._searched is not self._data:
            parameters = replace(parameters, reference_paths=None)
        search = GuardSearch(self._searched, parameters, tie_range)
        if self._terms is None and not search.is_promising():
            return problem, constant
        estimates = list(islice(search.iter_estimates(), max_iterations // 2))
        if not estimates:
            return problem, constant

        def compute_score(each: StateSpaceParameters, ties: Ties) -> float:
            penalty = search.compute_penalty(each.system, each.transitions, ties)
            penalty += compute_penalty(each.system).value
            return problem.estimate_log_likelihood(each)[0] - penalty

        best = estimates[-1]
        if not compute_score(self._data.build_parameters(best), best.ties) > compute_score(
            constant.parameters, problem.ties
        ):
            return problem, constant
        return problem.replace_ties(best.ties), self._run_saem(estimates, max_iterations, report)

    def scale_init(self, init: StateSpaceModel) -> GuardedParameters:
        """Convert the guarded `init` to scaled units, and impose the fit's constraints on it."""
        context, transitions = self._data.problem.context, init.transitions
        assert isinstance(transitions, GuardedTransitions)
        if (transitions.support & ~context.constraints.allowed).any():
            raise InputError(
                "allowed_transitions forbids a transition that init's guards can take."
            )
        system = context.ties.project_system(context.scaling.scale_system(init.system))
        if not context.offsets:
            system.dynamics_matrix[:-1, :, -1] = system.output_matrix[..., -1] = 0.0
        initial_probs = context.constraints.estimate_initial_probs(
            np.exp(transitions.compute_log_initial())
        )
        transitions = replace(
            transitions, constraints=context.constraints, initial_probs=initial_probs
        )
        return GuardedParameters(system, transitions, signals=self._data.signals)

    def refine_init(
        self, init: GuardedParameters, max_iterations: int, report: EventHandler
    ) -> Result:
        """Refine the result of `scale_init`, and keep the form of its guards."""
        parameters = self._data.whiten_states(init)
        self._subsample(parameters)
        counts = self._data.problem.count_transitions(parameters.reference_paths or []).counts[0]
        system = parameters.system._replace(
            Q=floor_covariance(parameters.system.Q, GUARD_FIT.min_state_noise),
            R=floor_covariance(parameters.system.R, M_STEP.output_noise_floor),
        )
        transitions = parameters.transitions.marginalize_features(counts)
        estimate = GuardedEstimate(system, transitions, self._data.problem.ties)
        ascent = Ascent(GUARD_SEARCH.long_steps, GUARD_SEARCH.tolerance)
        estimate = self._searched.maximize_likelihood(estimate, Scope.ALL, ascent)
        return self._run_saem([estimate], max_iterations, report)

    def _run_saem(
        self, estimates: Sequence[GuardedEstimate], max_iterations: int, report: EventHandler
    ) -> Result:
        """Report `estimates` as stages, and run SAEM from the last one."""
        problem = GuardedProblem(self._data, self._searched, estimates[-1].ties)
        for estimate in estimates:
            parameters, max_iterations = self._data.build_parameters(estimate), max_iterations - 1
            scalars = {"log_likelihood": problem.estimate_log_likelihood(parameters)[0]}
            report(
                IterationEvent(
                    "start",
                    scalars,
                    partial(problem.replace_ties(estimate.ties).build_model, parameters),
                )
            )
        initial: StateSpaceParameters = self._data.whiten_states(parameters)
        result = run_em(problem, initial, max_iterations, report)
        final = result.parameters
        assert isinstance(final, GuardedParameters)
        aligned = align_guards(
            self._searched, GuardedEstimate(final.system, final.transitions, problem.ties)
        )
        return replace(result, parameters=replace(final, transitions=aligned.transitions))
