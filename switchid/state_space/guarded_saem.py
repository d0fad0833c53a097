"""Particle SAEM for a state-space model with guards.

The smoother conditions on the guards through their Gaussian factors, and the matrices keep their
closed-form M-step. The guards and the base matrix take a step of `guard_scoring` at intervals,
which maximizes the likelihood itself, as in ECME (Liu and Rubin, 1994).
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.inference.guarded_chain import compute_guard_factors
from switchid.inference.kalman import PathPosterior, smooth_path
from switchid.state_space import m_step
from switchid.state_space.basis_alignment import (
    apply_similarity_transform,
    compute_whitening_transforms,
)
from switchid.state_space.guard_features import GuardSignals, format_state_term
from switchid.state_space.guard_scoring import Ascent, GuardedEstimate, Scope, maximize_likelihood
from switchid.state_space.saem import StateSpaceParameters, StateSpaceProblem, SufficientStatistics
from switchid.state_space.ties import Ties
from switchid.transitions.chain import Chain
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.guard import Guard
from switchid.transitions.guards import GuardedTransitions


@dataclass(frozen=True)
class GuardedParameters(StateSpaceParameters):
    """Parameters with guards, whose chain is that of the samples of `signals`."""

    transitions: GuardedTransitions
    signals: GuardSignals = field(kw_only=True)

    @cached_property
    def chain(self) -> Chain:
        return self.signals.build_chain(self.transitions)


class GuardData(NamedTuple):
    """A fit's samples, with the guards' features on them."""

    problem: StateSpaceProblem
    signals: GuardSignals

    def build_parameters(self, estimate: GuardedEstimate) -> GuardedParameters:
        return GuardedParameters(estimate.system, estimate.transitions, signals=self.signals)

    def maximize_likelihood(
        self, estimate: GuardedEstimate, scope: Scope | int, ascent: Ascent
    ) -> GuardedEstimate:
        """Apply `guard_scoring.maximize_likelihood` to these samples."""
        return maximize_likelihood(self.problem.observations, self.signals, estimate, scope, ascent)

    def smooth_states(self, parameters: StateSpaceParameters, path: Array) -> PathPosterior:
        """Smooth along `path`, (T,). The likelihood includes the factors of any state guards."""
        system, observations = parameters.system, self.problem.observations
        factors, log_likelihood = compute_guard_factors(
            system, parameters.chain, observations, path
        )
        posterior = smooth_path(system, observations, path, sums=True, factors=factors)
        return posterior if factors is None else replace(posterior, log_likelihood=log_likelihood)

    def whiten_states(self, parameters: GuardedParameters) -> GuardedParameters:
        """Return the equivalent model whose states are white."""
        system, path = parameters.system, self.problem.get_reference_path(parameters)
        moments = self.smooth_states(parameters, path).output.moments.sum(0, keepdims=True)
        transforms = compute_whitening_transforms(moments, system.n_states, self.problem.offsets)
        rules = [_transform_guard(guard, transforms[0]) for guard in parameters.transitions.rules]
        return replace(
            parameters,
            system=apply_similarity_transform(system, transforms.repeat(system.n_modes + 1, 0)),
            transitions=replace_guards(parameters.transitions, rules),
            reference_paths=[path],
        )


def replace_guards(transitions: GuardedTransitions, rules: list[Guard]) -> GuardedTransitions:
    """Return `transitions` with other guards, whose terms may differ."""
    names = tuple(dict.fromkeys(term for guard in rules for term in guard.coefficients))
    return replace(transitions, rules=tuple(rules), feature_names=names)


def _transform_guard(guard: Guard, transform: Array) -> Guard:
    """Express `guard` in the states ``transform @ (z, 1)``."""
    names = [format_state_term(index) for index in range(len(transform) - 1)]
    if guard.coefficients.keys().isdisjoint(names):
        return guard
    weights = np.array([*(guard.coefficients.get(name, 0.0) for name in names), -guard.threshold])
    *slopes, intercept = np.linalg.solve(transform.T, weights)
    inputs = {term: value for term, value in guard.coefficients.items() if term not in names}
    scaled = Guard.from_logit(
        guard.source, guard.target, dict(zip(names, slopes)) | inputs, intercept
    )
    return replace(scaled, width=scaled.width * guard.width)


class GuardedProblem(StateSpaceProblem):
    """SAEM on the samples of `data`. The guards are updated on those of `searched`."""

    def __init__(self, data: GuardData, searched: GuardData, ties: Ties) -> None:
        context = replace(data.problem.context, ties=ties)
        super().__init__(data.problem.dataset, context, data.problem.observations)
        self._data, self._searched = data, searched
        self._iteration, self._step_size = 0, 1.0
        # Even along known modes, the smoother is approximate, and the likelihood may decrease.
        self.is_exact = False

    def compute_statistics(
        self, parameters: StateSpaceParameters, paths: list[Array], pseudocount: float
    ) -> tuple[SufficientStatistics, float]:
        posterior = self._data.smooth_states(parameters, paths[0])
        state, output = m_step.compute_moments(parameters.system, posterior)
        counts = self.count_transitions(paths).add_pseudocount(pseudocount)
        return SufficientStatistics(state, output, counts, paths), posterior.log_likelihood

    def average_statistics(
        self, old: SufficientStatistics, new: SufficientStatistics, step: float
    ) -> SufficientStatistics:
        self._step_size = step
        return super().average_statistics(old, new, step)

    def run_m_step(
        self, statistics: SufficientStatistics, parameters: StateSpaceParameters
    ) -> GuardedParameters:
        assert isinstance(parameters, GuardedParameters)
        counts, initial_counts = statistics.transitions
        constant = ConstantTransitions.from_counts(self.constraints, counts[0])
        system = (
            super().run_m_step(statistics, StateSpaceParameters(parameters.system, constant)).system
        )
        transitions = replace(
            parameters.transitions.marginalize_features(counts[0]),
            initial_probs=self.constraints.estimate_initial_probs(initial_counts),
        )
        self._iteration += 1
        if self._iteration % self.evaluation_interval == 0:
            estimate = GuardedEstimate(system, transitions, self.ties)
            step_size = min(self._step_size * self.evaluation_interval, 1.0)
            estimate = self._searched.maximize_likelihood(
                estimate, Scope.TRANSITIONS, Ascent(1, 0.0, step_size)
            )
            transitions = estimate.transitions
        return replace(
            parameters, system=system, transitions=transitions, reference_paths=statistics.paths
        )
