"""The search for guards, which follows a state-space fit with constant transitions.

`select_guards` tests whether the smoothed states or the inputs predict a sampled mode sequence, and
`nonlinearity` whether they predict the innovations. On Markov data the search ends there. Otherwise
several initial models are refined by `guard_scoring`, and the best one's guards gain and lose
terms. Models are ranked by::

    log p(y | u) - shrinkage - BIC penalty of the system - penalty of `guard_selection`

The state basis is arbitrary, so a guard has either all states or none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from switchid.core.linalg import floor_covariance
from switchid.core.types import Array
from switchid.inference.observations import LinearSystem
from switchid.state_space.basis_alignment import whiten_states
from switchid.state_space.guard_scoring import (
    Ascent,
    GuardedEstimate,
    Scope,
)
from switchid.state_space.guarded_saem import GuardData, replace_guards
from switchid.state_space.nonlinearity import measure_nonlinearity
from switchid.state_space.refinement import fit_system, resample_path
from switchid.state_space.saem import StateSpaceParameters
from switchid.state_space.tie_selection import TIE_SELECTION, compute_bic_penalty
from switchid.state_space.ties import TieRange, Ties, count_entries
from switchid.transitions.base import TransitionModel
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard import Guard
from switchid.transitions.guard_selection import GuardCandidates, select_guards
from switchid.transitions.guards import GuardedTransitions


@dataclass(frozen=True)
class GuardSearchSettings:
    """The constants of the search.

    Attributes
    ----------
    path_log_odds : float
        Of a sampled mode against each other one, as evidence for `select_guards`.
    initial_width : float
        The minimum width of an initial guard, relative to the deviation of its weighted sum. A
        sharper guard has a gradient at too few samples.
    partition_count, max_direction_correlation : int, float
        The directions along which one linear model is split. A direction that is more correlated
        with an earlier one is skipped.
    pooled_evaluations : int
        Of L-BFGS for that model.
    min_state_noise, min_output_noise_ratio : float
        Its initial Q is at least the former, for white states, and R the latter times C Q C'.
    short_steps, long_steps, term_steps : int
        Of `guard_scoring`: for guards of a new form, for all parameters, and for one change.
    tolerance : float
        In nats, of those ascents.
    max_rounds : int
        Of changing the guards' terms and form.
    """

    path_log_odds: float = 8.0
    initial_width: float = 0.1
    partition_count: int = 2
    max_direction_correlation: float = 0.9
    pooled_evaluations: int = 25
    min_state_noise: float = 1e-5
    min_output_noise_ratio: float = 0.3
    short_steps: int = 8
    long_steps: int = 40
    term_steps: int = 3
    tolerance: float = 0.3
    max_rounds: int = 3


GUARD_SEARCH = GuardSearchSettings()
_DYNAMICS = frozenset({"A", "B", "state_offset"})


class GuardSearch:
    """The search on `data`, from the fitted `constant` model."""

    def __init__(
        self, data: GuardData, constant: StateSpaceParameters, tie_range: TieRange
    ) -> None:
        self._data, self._problem, self._signals = data, data.problem, data.signals
        self._constant, self._tie_range = constant, tie_range
        self._candidates, self._selected, self._counts = self._select_guards(constant)

    def is_promising(self) -> bool:
        """Whether the features predict the modes or the innovations of the constant model."""
        if self._selected is not None:
            return True
        directions = self._list_directions(self._constant.system)
        return bool(measure_nonlinearity(self._data, self._constant, directions).max() > 1)

    def _select_guards(
        self, parameters: StateSpaceParameters
    ) -> tuple[GuardCandidates, GuardedTransitions | None, Array]:
        """Select guards for a sampled mode sequence. Also return its (K, K) transition counts."""
        problem, signals, offsets = self._problem, self._signals, self._problem.dataset.offsets
        path = problem.get_reference_path(resample_path(problem, parameters))
        values = signals.stack_values(self._data.smooth_states(parameters, path).means)
        features = TransitionFeatures.from_values(values, offsets)
        candidates = GuardCandidates(signals.names, features, (), offsets)
        is_other = np.arange(problem.n_modes)[:, None] != path
        constant = problem.estimate_transitions([path])
        selection = select_guards(candidates, -GUARD_SEARCH.path_log_odds * is_other, constant)
        transitions = None if selection is None else selection.transitions
        return candidates, transitions, problem.count_transitions([path]).counts[0]

    def compute_penalty(
        self, system: LinearSystem, transitions: TransitionModel, ties: Ties
    ) -> float:
        """Return the module's penalty on the number of parameters, in nats."""
        base_counts = self._counts.sum(1, keepdims=True) * transitions.transition
        penalty = compute_bic_penalty(self._problem, ties, system)
        return penalty + self._candidates.compute_penalty(transitions, base_counts)

    def _compute_score(self, estimate: GuardedEstimate) -> float:
        return estimate.objective - self.compute_penalty(*estimate[:3])

    def _maximize(
        self, estimate: GuardedEstimate, scope: Scope | int, steps: int, target: float = -np.inf
    ) -> GuardedEstimate:
        return self._data.maximize_likelihood(
            estimate, scope, Ascent(steps, GUARD_SEARCH.tolerance, target=target)
        )

    def iter_estimates(self) -> Iterator[GuardedEstimate]:
        """Yield the best estimate so far after each stage."""
        settings = GUARD_SEARCH
        best, best_score = None, -np.inf
        for start in self._generate_starts():
            target = best_score + self.compute_penalty(*start[:3])
            estimate = self._maximize(start, Scope.ALL, settings.long_steps, target)
            if (score := self._compute_score(estimate)) > best_score:
                best, best_score = estimate, score
        if best is None:
            return
        yield best
        for round_index in range(settings.max_rounds):
            changed = self._change_terms(self._change_form(best))
            if round_index == 0:
                changed = self._change_ties(changed)
            if changed is best:
                return
            best = self._maximize(changed, Scope.ALL, settings.long_steps)
            yield best

    def _soften_guards(
        self, transitions: GuardedTransitions, candidates: GuardCandidates
    ) -> GuardedTransitions:
        """Widen each guard to the initial width, and give it all states if it has any."""
        rules, states = [], self._signals.state_names
        for guard in transitions.rules:
            weights, coefficients = self._signals.get_weights(guard), dict(guard.coefficients)
            if not coefficients.keys().isdisjoint(states):
                coefficients = dict.fromkeys(states, 0.0) | coefficients
            deviation = np.sqrt(weights @ candidates.features.covariance @ weights)
            width = max(guard.width, GUARD_SEARCH.initial_width * deviation)
            rules.append(replace(guard, coefficients=coefficients, width=width))
        return replace_guards(transitions, rules)

    def _generate_starts(self) -> Iterator[GuardedEstimate]:
        """Yield the constant model with guards, and copies of one linear model with guards.

        The constant model's modes can be wrong, because only the guards identify modes that agree
        at their boundary. The copies therefore also start from a partition at quantiles.
        """
        system, selected = self._constant.system, self._selected
        pooled, values = self._fit_pooled_system()
        required, permitted = self._tie_range.required, self._tie_range.permitted
        shared, rules = required.shared | (permitted.shared - _DYNAMICS), []
        ties = Ties(shared, self._problem.ties.is_diagonal).release_dependent_offsets()
        copies = _balance_noise(pooled.system)
        if selected is not None:
            selected = self._soften_guards(selected, self._candidates)
            yield GuardedEstimate(system, selected, self._problem.ties)
            rules = [self._convert_guard(guard, values) for guard in selected.rules]
        if self._problem.constraints.allowed.all():
            for transitions in islice(
                self._generate_partitions(pooled, values, rules), GUARD_SEARCH.partition_count
            ):
                yield GuardedEstimate(copies, transitions, ties)
        if selected is not None:
            yield GuardedEstimate(copies, replace_guards(selected, rules), ties)

    def _list_directions(self, system: LinearSystem) -> Array:
        """Return the (D, F) weights of each feature, and of the states in the first outputs."""
        identity, count = np.eye(len(self._signals.names)), len(self._signals.state_names)
        C = system.output_matrix[0, : count - 1 if count else 0, :count]
        return np.vstack((identity, C @ identity[:count]))

    def _generate_partitions(
        self, pooled: StateSpaceParameters, values: Array, rules: list[Guard]
    ) -> Iterator[GuardedTransitions]:
        """Yield partitions along the directions in which `pooled` fits worst."""
        directions = np.vstack(
            (self._list_directions(pooled.system), *map(self._signals.get_weights, rules))
        )
        statistics = measure_nonlinearity(self._data, pooled, directions)
        previous: list[Array] = []
        for index in np.argsort(-statistics):
            sums = directions[index] @ values[:, self._candidates.features.regressors[0] > 0]
            if sums.std() > 0 and all(
                abs(np.corrcoef(sums, each)[0, 1]) < GUARD_SEARCH.max_direction_correlation
                for each in previous
            ):
                previous.append(sums)
                yield self._build_partition(directions[index], sums)

    def _fit_pooled_system(self) -> tuple[StateSpaceParameters, Array]:
        """Return one linear model as every mode, and the (F, T) features in its state basis."""
        problem, path = self._problem, np.zeros(len(self._problem.observations), np.int64)
        initial = self._constant.system.select_modes(self._counts.sum(1).argmax(keepdims=True))
        result = fit_system(problem, initial, [path], GUARD_SEARCH.pooled_evaluations)
        system = whiten_states(result.system, result.posterior.output.moments[0], problem.offsets)
        system = system.select_modes(np.zeros(problem.n_modes, np.int64))
        parameters = StateSpaceParameters(system, self._constant.transitions)
        return parameters, self._signals.stack_values(
            self._data.smooth_states(parameters, path).means
        )

    def _convert_guard(self, guard: Guard, values: Array) -> Guard:
        """Regress the excess of `guard` on its terms' (F, T) `values` in another state basis."""
        features, names = self._candidates.features, self._signals.names
        is_valid, rows = (
            features.regressors[0] > 0,
            [names.index(term) for term in guard.coefficients],
        )
        excess = self._signals.get_weights(guard) @ features.values[:, is_valid] - guard.threshold
        regressors = np.vstack((values[rows][:, is_valid], np.ones(len(excess))))
        *slopes, intercept = np.linalg.lstsq(regressors.T, excess)[0]
        return replace(
            guard, coefficients=dict(zip(guard.coefficients, slopes)), threshold=-intercept
        )

    def _build_partition(self, direction: Array, sums: Array) -> GuardedTransitions:
        """Divide the samples equally among the modes, by their `sums` along `direction`."""
        n_modes, constraints = self._problem.n_modes, self._problem.constraints
        terms = {name: weight for name, weight in zip(self._signals.names, direction) if weight}
        if not terms.keys().isdisjoint(self._signals.state_names):
            terms = dict.fromkeys(self._signals.state_names, 0.0) | terms
        width = GUARD_SEARCH.initial_width * sums.std()
        rules = [
            Guard(None, mode, terms, np.quantile(sums, mode / n_modes), width)
            for mode in range(n_modes - 1, 0, -1)
        ]
        base = np.eye(n_modes)[np.zeros(n_modes, int)]
        transitions = GuardedTransitions.from_guards(
            rules, base, self._constant.transitions.initial_probs
        )
        return replace(transitions, constraints=constraints).marginalize_features(self._counts)

    def _change_form(self, best: GuardedEstimate) -> GuardedEstimate:
        """Select the guards again for the modes of `best`, and keep the better model."""
        candidates, selected, _ = self._select_guards(self._data.build_parameters(best))
        if selected is None:
            return best
        trial = best._replace(transitions=self._soften_guards(selected, candidates))
        if _describe_form(trial.transitions) == _describe_form(best.transitions):
            return best
        trial = self._maximize(trial, Scope.TRANSITIONS, GUARD_SEARCH.short_steps)
        return max(best, trial, key=self._compute_score)

    def _change_ties(self, best: GuardedEstimate) -> GuardedEstimate:
        """Try to share or release each matrix whose tie is optional."""
        optional = self._tie_range.permitted.shared - self._tie_range.required.shared
        sizes = count_entries(best.system, False)
        empty = frozenset(name for name in self._tie_range.permitted.shared if not sizes[name])
        for name in TIE_SELECTION.order:
            ties = replace(
                best.ties, shared=best.ties.shared ^ {name} | empty
            ).release_dependent_offsets()
            is_changed = (name in ties.shared) != (name in best.ties.shared)
            if name in optional and is_changed and ties.count_mode_parameters(best.system):
                trial = GuardedEstimate(ties.project_system(best.system), best.transitions, ties)
                target = self._compute_score(best) + self.compute_penalty(*trial[:3])
                trial = self._maximize(trial, Scope.ALL, GUARD_SEARCH.term_steps, target)
                best = max(best, trial, key=self._compute_score)
        return best

    def _change_terms(self, best: GuardedEstimate) -> GuardedEstimate:
        """Try to remove or add each input term, and the states, in each guard."""
        signals = self._signals
        groups = [group for group in (signals.state_names, *zip(signals.input_names)) if group]
        for index in range(len(best.transitions.rules)):
            for group in reversed(groups):
                rules = list(best.transitions.rules)
                guard, terms = rules[index], dict(rules[index].coefficients)
                threshold = guard.threshold
                if group[0] in terms:
                    removed = np.array([terms.pop(name) for name in group])
                    threshold -= removed @ signals.get_scaling(group)[0]
                else:
                    terms |= dict.fromkeys(group, 0.0)
                if not any(terms.values()):
                    continue
                ordered = {name: terms[name] for name in signals.names if name in terms}
                rules[index] = replace(guard, coefficients=ordered, threshold=threshold)
                trial = best._replace(transitions=replace_guards(best.transitions, rules))
                trial = self._maximize(trial, index, GUARD_SEARCH.term_steps)
                best = max(best, trial, key=self._compute_score)
        return best


def _balance_noise(system: LinearSystem) -> LinearSystem:
    """Raise Q and R from zero, where the likelihood has no gradient in their logarithms.

    One linear model attributes its misfit to Q, and may leave nothing to R.
    """
    Q, R = floor_covariance(system.Q, GUARD_SEARCH.min_state_noise), system.R
    if system.n_outputs <= system.n_states:  # further outputs identify R
        C = system.output_matrix[..., : system.n_states]
        deficit = GUARD_SEARCH.min_output_noise_ratio * C @ Q[:-1] @ C.mT - R
        R = R + np.maximum(deficit, 0.0) * np.eye(system.n_outputs)
    return system._replace(Q=Q, R=R)


def _describe_form(transitions: GuardedTransitions) -> tuple[int, ...]:
    """Return the numbers of guards, of those with a source, and of positive base entries."""
    edge_count = sum(guard.source is not None for guard in transitions.rules)
    return len(transitions.rules), edge_count, int(np.count_nonzero(transitions.transition))
