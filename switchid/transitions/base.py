"""The interface of a transition model, which all model families share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from switchid.core.types import Array
from switchid.transitions.chain import Chain, compute_log
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard import GuardList
from switchid.transitions.statistics import TransitionStatistics


@dataclass(frozen=True)
class TransitionModel(ABC):
    """The distribution of the mode sequence, with its M-step. It is immutable.

    A model defines a chain of S states for K modes, which may depend on F features of the signals.
    A model without features takes None for them.

    Attributes
    ----------
    transition : (K, K)
        The transition matrix between modes, at the features' centers or where no guard fires.
    initial_probs : (K,) or None
        None selects the model's default.
    constraints : TransitionConstraints
        What `maximize` must keep.
    """

    transition: Array
    initial_probs: Array | None
    constraints: TransitionConstraints

    @property
    def n_modes(self) -> int:
        return len(self.transition)

    @property
    def state_modes(self) -> Array | None:
        """(S,), the mode of each state, or None if the states are the modes."""
        return None

    @property
    def support(self) -> Array:
        """(K, K) bool: the transitions that can have a positive probability."""
        return self.transition > 0

    @property
    def guards(self) -> GuardList:
        """The rules by which the features cause transitions."""
        return GuardList()

    @property
    def parameter_count(self) -> int:
        """The number of free parameters."""
        return self.constraints.parameter_count

    @abstractmethod
    def compute_log_initial(self) -> Array:
        """Return the (S,) log probabilities of a record's first state."""

    @abstractmethod
    def compute_log_transition(self, features: Array | None = None) -> Array:
        """Return the (1 or T, S, S) log transitions, for (F, T) features with NaN where missing."""

    def build_chain(self, features: Array | None = None) -> Chain:
        """Return the chain for (F, T) features."""
        log_transition = self.compute_log_transition(features)
        return Chain(self.compute_log_initial(), log_transition, self.state_modes)

    @abstractmethod
    def maximize(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Self:
        """Return a model whose expected log-likelihood plus `compute_log_prior` is no lower."""

    def compute_log_prior(self, features: TransitionFeatures | None = None) -> float:
        """Return the log prior that `maximize` adds to the likelihood, up to a constant."""
        return 0.0

    def count_transitions(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Array:
        """Return the (K, K) expected numbers of the transitions that `compute_logits` governs."""
        return statistics.counts.sum(0)

    def compute_logits(self, features: TransitionFeatures | None = None) -> Array:
        """Return the (K, K, 1 + F) unconstrained parameters: intercepts, then feature weights.

        By default these are the (K, K, 1) logits of `transition`.
        """
        return compute_log(self.transition)[..., None]

    def replace_logits(self, logits: Array, features: TransitionFeatures | None = None) -> Self:
        """Invert `compute_logits`."""
        return replace(self, transition=softmax(logits[..., 0], axis=1))

    @abstractmethod
    def compute_score(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Array:
        """Return the gradient of the log-likelihood in the logits, by Fisher's identity.

        `statistics` must come from an E-step at this model.
        """

    def permute_modes(self, order: Array) -> Self:
        """Return the same model with mode ``order[k]`` as mode k."""
        return replace(
            self,
            transition=self.transition[np.ix_(order, order)],
            initial_probs=None if self.initial_probs is None else self.initial_probs[order],
            constraints=self.constraints.permute_modes(order),
        )

    def to_fields(self) -> dict[str, Any]:
        """Return the model-file fields, which are also the model constructors' keywords."""
        fields = {"transition": self.transition, "initial_probs": self.initial_probs}
        return {name: value for name, value in fields.items() if value is not None}
