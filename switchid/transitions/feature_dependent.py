"""What all transition models that depend on features x of the signals share.

Where a feature is missing, it is integrated out over its distribution in the source mode::

    marginal_transition[i, j] = E[p(s[t] = j | s[t-1] = i, x[t]) | s[t-1] = i]

A fit estimates this matrix by the normalized expected transition counts. A model without it
predicts the missing features by their last observed values.
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.types import Array
from switchid.core.validation import parse_probabilities, parse_shaped_array
from switchid.transitions.base import TransitionModel
from switchid.transitions.chain import compute_log
from switchid.transitions.statistics import TRANSITION_PSEUDOCOUNT

# Before a record's first observed features, in a model without `marginal_transition`. The
# likelihoods of saved models depend on it.
_FALLBACK_STAY_PROBABILITY = 0.9


@dataclass(frozen=True)
class FeatureDependentTransitions(TransitionModel):
    """Transitions that depend on F features. By default, the first mode is uniform.

    Attributes
    ----------
    feature_names : F strings
    marginal_transition : (K, K) or None
        The transition matrix where a feature is missing. `maximize` holds it fixed.
    """

    feature_names: tuple[str, ...]
    marginal_transition: Array | None = field(default=None, kw_only=True)

    @abstractmethod
    def compute_observed_log_transition(self, features: Array) -> Array:
        """Return the (T, K, K) log transitions for finite (F, T) `features`."""

    def compute_log_initial(self) -> Array:
        if self.initial_probs is None:
            return np.full(self.n_modes, -np.log(self.n_modes))
        return compute_log(self.initial_probs)

    def compute_log_transition(self, features: Array | None = None) -> Array:
        assert features is not None
        check_memory(
            4 * features.shape[1] * self.n_modes**2,
            "A transition matrix per sample",
            "Pass fewer samples.",
        )
        if self.marginal_transition is None:
            features = hold_last_features(features)
        is_missing = ~np.isfinite(features).all(0)
        log_transition = self.compute_observed_log_transition(np.where(is_missing, 0.0, features))
        log_transition[is_missing] = compute_log(self.get_missing_feature_transition())
        return log_transition

    def get_missing_feature_transition(self) -> Array:
        """Return the (K, K) matrix that applies where the features are unknown."""
        if self.marginal_transition is not None:
            return self.marginal_transition
        allowed, stay = self.support, _FALLBACK_STAY_PROBABILITY
        fallback = stay * np.diag(allowed.diagonal()) + (1 - stay) * allowed / self.n_modes
        return fallback / fallback.sum(1, keepdims=True)

    def marginalize_features(self, counts: Array) -> Self:
        """Estimate `marginal_transition` from the (K, K) expected transition counts.

        The pseudocount keeps a transition that the training data lack possible within a gap.
        """
        constraints = replace(self.constraints, allowed=self.support)
        marginal = constraints.normalize_counts(counts + TRANSITION_PSEUDOCOUNT)
        return replace(self, marginal_transition=marginal)

    def permute_modes(self, order: Array) -> Self:
        marginal = self.marginal_transition
        return replace(
            super().permute_modes(order),
            marginal_transition=None if marginal is None else marginal[np.ix_(order, order)],
        )

    def to_fields(self) -> dict[str, Any]:
        if self.marginal_transition is None:
            return super().to_fields()
        return super().to_fields() | {"marginal_transition": self.marginal_transition}


def hold_last_features(features: Array) -> Array:
    """Replace each incomplete column of one record's (F, T) features by the last complete one."""
    is_complete = np.isfinite(features).all(0)
    return features[:, np.maximum.accumulate(np.arange(len(is_complete)) * is_complete)]


def parse_marginal_transition(value: ArrayLike | None, support: Array) -> Array | None:
    """Validate a model's argument `marginal_transition` against its (K, K) `support`."""
    if value is None:
        return None
    matrix = parse_shaped_array(value, "marginal_transition", support.shape)
    for mode, row in enumerate(matrix):
        parse_probabilities(row, f"marginal_transition[{mode}]", len(matrix))
    if len(forbidden := np.argwhere((matrix > 0) & ~support)):
        raise InputError(
            "marginal_transition must be 0 where transition is 0 and no guard applies; got a "
            f"positive value at index {tuple(forbidden[0].tolist())}."
        )
    return matrix
