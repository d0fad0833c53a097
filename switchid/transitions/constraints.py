"""What the user knows of the chain: forbidden transitions and the first mode."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_probabilities, parse_shaped_array
from switchid.kernels.hmm import filter_forward
from switchid.transitions.chain import Chain
from switchid.transitions.labels import has_labels, mask_by_labels
from switchid.transitions.stationary import is_irreducible

# An allowed transition keeps this probability, so that new data that contain it have a likelihood.
MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class TransitionConstraints:
    """The constraints on a transition model's M-step.

    Attributes
    ----------
    allowed : (K, K) bool
    initial_probs : (K,) or None
        The first mode's distribution, if it is fixed.
    learn_initial : bool
        Whether that distribution is a parameter. With neither, the model's default holds.
    """

    allowed: Array
    initial_probs: Array | None = None
    learn_initial: bool = False

    @classmethod
    def from_arguments(
        cls, n_modes: int, allowed: Any = None, initial_probs: Any = None
    ) -> TransitionConstraints:
        """Validate the arguments `allowed_transitions` and `initial_probs`."""
        mask = np.ones((n_modes, n_modes))
        if allowed is not None:
            mask = parse_shaped_array(allowed, "allowed_transitions", mask.shape)
        if not np.isin(mask, (0, 1)).all() or not mask.any(1).all():
            raise InputError(
                "allowed_transitions must be booleans with at least one True in every row; got "
                f"{format_value(mask.tolist())}."
            )
        if isinstance(initial_probs, str):
            if initial_probs != "learn":
                raise InputError(
                    f"initial_probs must be probabilities or 'learn'; got {initial_probs!r}."
                )
            return cls(mask > 0, None, True)
        if initial_probs is not None:
            initial_probs = parse_probabilities(initial_probs, "initial_probs", n_modes)
        return cls(mask > 0, initial_probs)

    @property
    def n_modes(self) -> int:
        return len(self.allowed)

    @property
    def fixes_mode_order(self) -> bool:
        """Whether permuting the modes could violate a constraint."""
        return self.initial_probs is not None or not self.allowed.all()

    @cached_property
    def starts_stationary(self) -> bool:
        """Whether a constant chain's first mode follows its stationary distribution."""
        has_initial_probs = self.learn_initial or self.initial_probs is not None
        return not has_initial_probs and bool(is_irreducible(self.allowed))

    @property
    def parameter_count(self) -> int:
        """The free parameters of a constant chain."""
        initial_count = self.n_modes - 1 if self.learn_initial else 0
        return int(self.allowed.sum()) - self.n_modes + initial_count

    def check_labels(self, dataset: Dataset) -> None:
        """Reject labels that no allowed mode sequence satisfies."""
        if has_labels(dataset.labels) and self.fixes_mode_order:
            chain = Chain.from_matrix(self.normalize_counts(self.allowed), self.initial_probs)
            table = mask_by_labels(np.zeros((self.n_modes, len(dataset.y))), dataset.labels)
            _, log_likelihoods = filter_forward(*chain.get_kernel_arguments(table, dataset.offsets))
            if (is_impossible := np.isinf(log_likelihoods[0])).any():
                raise InputError(
                    f"labels has a mode at {dataset.format_location(int(is_impossible.argmax()))} "
                    "that allowed_transitions or initial_probs forbid there."
                )

    def normalize_counts(self, counts: Array) -> Array:
        """Convert (..., K, K) counts to transition matrices with only the allowed transitions."""
        counts = (np.maximum(counts, 0.0) + np.finfo(float).tiny) * self.allowed
        probs = np.maximum(counts / counts.sum(-1, keepdims=True), MIN_PROBABILITY) * self.allowed
        return probs / probs.sum(-1, keepdims=True)

    def estimate_initial_probs(self, initial_counts: Array) -> Array | None:
        """Return a model's `initial_probs`, given the (K,) counts of the records' first modes."""
        if not self.learn_initial:
            return self.initial_probs
        probs = np.maximum(initial_counts / initial_counts.sum(), MIN_PROBABILITY)
        return probs / probs.sum()

    def permute_modes(self, order: Array) -> TransitionConstraints:
        """Return the same constraints with mode ``order[k]`` as mode k."""
        initial_probs = None if self.initial_probs is None else self.initial_probs[order]
        return replace(
            self, allowed=self.allowed[np.ix_(order, order)], initial_probs=initial_probs
        )
