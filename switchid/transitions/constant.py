"""A time-invariant Markov chain: ``s[t] ~ Categorical(transition[s[t - 1]])``.

The M-step maximizes ``sum(counts * log(transition)) + initial_counts @ log(initial_probs)``. With
a stationary first mode, `initial_probs` depends on `transition`, so the normalized counts are not
the maximum. Natural-gradient steps then continue from them.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from switchid.core.types import Array
from switchid.transitions.base import TransitionModel
from switchid.transitions.chain import compute_log
from switchid.transitions.constraints import MIN_PROBABILITY, TransitionConstraints
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.stationary import (
    compute_default_initial_probs,
    compute_stationary_distribution,
)
from switchid.transitions.statistics import TransitionStatistics


@dataclass(frozen=True)
class NaturalGradientSettings:
    """The ascent under a stationary first mode."""

    max_steps: int = 20
    # All are evaluated as one batch. Zero makes the ascent monotone.
    step_sizes: tuple[float, ...] = (0.0, 0.01, 0.1, 0.5, 1.0)
    # In nats. EM needs only an increase, and its next iteration continues the ascent.
    tolerance: float = 1e-3


SETTINGS = NaturalGradientSettings()


@dataclass(frozen=True)
class ConstantTransitions(TransitionModel):
    """Constant transition probabilities. By default, an irreducible chain starts stationary."""

    @classmethod
    def from_matrix(cls, transition: Array, initial_probs: Array | None = None) -> Self:
        """Build the model of a (K, K) matrix. Its zeros and `initial_probs` are constraints."""
        return cls(transition, initial_probs, TransitionConstraints(transition > 0, initial_probs))

    @classmethod
    def from_counts(
        cls, constraints: TransitionConstraints, counts: Array, initial_counts: Array | None = None
    ) -> Self:
        """Normalize (K, K) counts or probabilities under `constraints`.

        The (K,) `initial_counts` matter only if the first mode is learned; None makes it uniform.
        """
        if initial_counts is None:
            initial_counts = np.ones(len(counts))
        initial_probs = constraints.estimate_initial_probs(initial_counts)
        return cls(constraints.normalize_counts(counts), initial_probs, constraints)

    def compute_log_initial(self) -> Array:
        if self.initial_probs is None:
            return compute_log(compute_default_initial_probs(self.transition))
        return compute_log(self.initial_probs)

    def compute_log_transition(self, features: Array | None = None) -> Array:
        return compute_log(self.transition)[None]

    def maximize(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Self:
        counts, initial_counts = statistics.counts[0], statistics.initial_counts
        normalized = self.from_counts(self.constraints, counts, initial_counts)
        if self.n_modes == 1 or not self.constraints.starts_stationary:
            return normalized
        candidates = np.stack((normalized.transition, self.transition))
        transition = _ascend_natural_gradient(self.constraints, counts, initial_counts, candidates)
        return replace(normalized, transition=transition)

    def compute_score(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Array:
        counts, transition = statistics.counts[0], self.transition
        score = counts - counts.sum(1, keepdims=True) * transition
        if self.constraints.starts_stationary:
            stationary = compute_stationary_distribution(transition)
            score += _compute_initial_score(statistics.initial_counts, transition, stationary)
        return score[..., None]


def _compute_initial_score(initial_counts: Array, transition: Array, stationary: Array) -> Array:
    """Differentiate ``initial_counts @ log(stationary)`` in the logits (fundamental matrix)."""
    identity = np.eye(len(stationary))
    potential = np.linalg.solve(identity - transition + stationary, initial_counts / stationary)
    return stationary[:, None] * transition * (potential - (transition @ potential)[:, None])


def _ascend_natural_gradient(
    constraints: TransitionConstraints, counts: Array, initial_counts: Array, candidates: Array
) -> Array:
    """Improve the best of the (N, K, K) `candidates` under a stationary first mode."""
    allowed = constraints.allowed

    def select_best(matrices: Array) -> tuple[float, Array, Array]:
        matrices = constraints.normalize_counts(matrices)
        stationary = compute_stationary_distribution(matrices)
        objectives = np.log(matrices[:, allowed]) @ counts[allowed]
        objectives += compute_log(stationary) @ initial_counts
        best = objectives.argmax()
        return objectives[best], matrices[best], stationary[best]

    counts = counts * allowed
    totals, step_sizes = counts.sum(1, keepdims=True), np.array(SETTINGS.step_sizes)[:, None, None]
    information = totals + initial_counts[:, None] + MIN_PROBABILITY
    objective, transition, stationary = select_best(candidates)
    for _ in range(SETTINGS.max_steps):
        score = counts - totals * transition
        score += _compute_initial_score(initial_counts, transition, stationary)
        previous = objective
        objective, transition, stationary = select_best(
            transition + step_sizes * score / information
        )
        if objective < previous + SETTINGS.tolerance:
            break
    return transition
