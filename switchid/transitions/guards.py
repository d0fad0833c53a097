"""Transitions by an ordered list of guards: a stick-breaking model (Linderman et al., 2017).

For the transition into sample t, the guards whose source is ``s[t-1]`` or None are tested in
order. Guard g fires with probability::

    a[g] = sigmoid((coefficients[g] @ x[t] - threshold[g]) / width[g])

The first guard that fires sets ``s[t]`` to its target. If none fires, ``s[t]`` is drawn from the
base matrix `transition`::

    p(s[t] = j | s[t-1] = i) = sum over g with target j of a[g] prod(1 - a[h] for h < g)
                               + transition[i, j] prod(1 - a[h] for all h)

With a width of 0, ``a[g]`` is 1 if the sum strictly exceeds the threshold, and 0 otherwise. Guard g
then holds on a polyhedron: its own open half-space, less those of the applicable guards before it.
A piecewise-affine partition has K - 1 guards without a source, and a base matrix whose rows all
select the remaining mode. Hysteresis has one guard per edge, and the identity as the base matrix.

The M-step treats the index of the guard that fired as latent. Each guard is then a weighted
logistic regression. The zeros of the base matrix and each guard's terms are kept. A guard of width
0 is a fixed point of EM, since the posterior obeys it exactly.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from switchid.core.types import Array
from switchid.kernels import guards as kernels
from switchid.kernels.guards import ANY_SOURCE, GuardArrays
from switchid.transitions.chain import compute_log
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.feature_dependent import FeatureDependentTransitions
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard import Guard, GuardList
from switchid.transitions.guard_regression import SETTINGS, LogOdds, fit_log_odds
from switchid.transitions.statistics import TransitionStatistics

# In nats, of each guard's regression in the M-step.
_TOLERANCE = 1e-3


def encode_guards(guards: Sequence[Guard], feature_names: Sequence[str]) -> GuardArrays:
    """Convert `guards`, whose terms are among `feature_names`, for `kernels.guards`."""
    coefficients = [[each.coefficients.get(name, 0.0) for name in feature_names] for each in guards]
    return GuardArrays(
        np.array([ANY_SOURCE if each.source is None else each.source for each in guards], np.int64),
        np.array([each.target for each in guards], np.int64),
        np.array(coefficients, float).reshape(len(guards), len(feature_names)),
        np.array([each.threshold for each in guards], float),
        np.array([each.width for each in guards], float),
    )


@dataclass(frozen=True)
class GuardedTransitions(FeatureDependentTransitions):
    """An ordered list of guards, followed by the base matrix `transition`.

    Attributes
    ----------
    rules : tuple of Guard
        Their terms are among `feature_names`.
    has_prior : bool
        Whether `maximize` applies the prior of `guard_regression`. Without it, EM cannot lower the
        likelihood of a model that the user gave.
    prior_deviation : float
    max_evaluations : int
        Of each guard's objective in one M-step.
    """

    rules: tuple[Guard, ...]
    has_prior: bool = True
    prior_deviation: float = SETTINGS.prior_deviation
    max_evaluations: int = SETTINGS.m_step_evaluations

    @classmethod
    def from_guards(
        cls,
        guards: Sequence[Guard],
        transition: Array,
        initial_probs: Array | None = None,
        marginal_transition: Array | None = None,
    ) -> Self:
        """Build the model of `guards`. Its features are their terms, in order of appearance."""
        names = tuple(dict.fromkeys(term for guard in guards for term in guard.coefficients))
        constraints = TransitionConstraints(_find_support(guards, transition), initial_probs)
        base = transition, initial_probs, constraints
        return cls(*base, names, tuple(guards), marginal_transition=marginal_transition)

    @property
    def guards(self) -> GuardList:
        return GuardList(self.rules)

    @cached_property
    def arrays(self) -> GuardArrays:
        return encode_guards(self.rules, self.feature_names)

    @property
    def support(self) -> Array:
        return _find_support(self.rules, self.transition)

    @property
    def parameter_count(self) -> int:
        base = replace(self.constraints, allowed=self.transition > 0)
        sizes = (1 if each.is_difference else len(each.coefficients) for each in self.rules)
        return base.parameter_count + sum(1 + size for size in sizes)

    def compute_observed_log_transition(self, features: Array) -> Array:
        log_base, rows = compute_log(self.transition), np.ascontiguousarray(features.T)
        return kernels.compute_log_transitions(self.arrays, log_base, rows)

    def attribute_transitions(
        self, statistics: TransitionStatistics, features: TransitionFeatures
    ) -> tuple[Array, Array, Array]:
        """Return the results of `kernels.guards.attribute_transitions`."""
        log_base, rows = compute_log(self.transition), np.ascontiguousarray(features.values.T)
        return kernels.attribute_transitions(self.arrays, log_base, rows, statistics.counts)

    def list_directions(self, index: int) -> Array:
        """Return the (D, F) combinations of the features that guard `index` may weight."""
        guard = self.rules[index]
        if guard.is_difference:
            return self.arrays.coefficients[index, None]
        is_used = [name in guard.coefficients for name in self.feature_names]
        return np.eye(len(is_used))[is_used]

    def build_guard(self, index: int, log_odds: LogOdds, features: TransitionFeatures) -> Guard:
        """Return guard `index` with new `log_odds`."""
        guard = self.rules[index]
        terms = {term: self.feature_names.index(term) for term in guard.coefficients}
        return log_odds.to_guard(guard.source, guard.target, terms, features)

    def maximize(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Self:
        assert features is not None
        fired, passed, base_counts = self.attribute_transitions(statistics, features)
        log_ratios = np.full((2, fired.shape[1]), SETTINGS.max_log_ratio) * [[1], [-1]]
        rules = []
        for index, guard in enumerate(self.rules):
            if guard.width == 0:
                rules.append(guard)
                continue
            log_odds, _ = fit_log_odds(
                features,
                self.list_directions(index),
                LogOdds.from_guard(guard, self.feature_names, features),
                np.stack((fired[index], passed[index])),
                log_ratios,
                _TOLERANCE,
                self.has_prior,
                self.prior_deviation,
                self.max_evaluations,
            )
            rules.append(self.build_guard(index, log_odds, features))
        base = replace(self.constraints, allowed=self.transition > 0)
        return replace(
            self,
            transition=base.normalize_counts(base_counts),
            initial_probs=self.constraints.estimate_initial_probs(statistics.initial_counts),
            rules=tuple(rules),
        )

    def harden_guards(self, statistics: TransitionStatistics, features: TransitionFeatures) -> Self:
        """Return guards of width 0, which separate the samples if a boundary can."""
        sharpened = replace(
            self, prior_deviation=SETTINGS.max_log_ratio, max_evaluations=SETTINGS.max_evaluations
        )
        rules = sharpened.maximize(statistics, features).rules
        return replace(self, rules=tuple(replace(guard, width=0.0) for guard in rules))

    def compute_log_prior(self, features: TransitionFeatures | None = None) -> float:
        if not self.has_prior:
            return 0.0
        assert features is not None
        estimated = (each for each in self.rules if each.width)
        log_odds = (LogOdds.from_guard(each, self.feature_names, features) for each in estimated)
        norms = np.array([each.compute_norm(features) for each in log_odds])
        return -float(norms @ norms) / (2 * self.prior_deviation**2)

    def count_transitions(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Array:
        assert features is not None
        return self.attribute_transitions(statistics, features)[2]

    def compute_score(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Array:
        counts = self.count_transitions(statistics, features)
        return (counts - counts.sum(1, keepdims=True) * self.transition)[..., None]

    def permute_modes(self, order: Array) -> Self:
        labels: dict[Any, Any] = {None: None} | {old: new for new, old in enumerate(order.tolist())}
        rules = tuple(
            replace(guard, source=labels[guard.source], target=labels[guard.target])
            for guard in self.rules
        )
        return replace(super().permute_modes(order), rules=rules)

    def to_fields(self) -> dict[str, Any]:
        return super().to_fields() | {"guards": [asdict(guard) for guard in self.rules]}


def _find_support(guards: Sequence[Guard], transition: Array) -> Array:
    support = transition > 0
    for guard in guards:
        support[slice(None) if guard.source is None else guard.source, guard.target] = True
    return support
