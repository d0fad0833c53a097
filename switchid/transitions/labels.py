"""Known modes as constraints on the mode sequence. `labels` is (T,), or None for no labels."""

import numpy as np

from switchid.core.dataset import UNKNOWN_MODE
from switchid.core.types import Array


def has_labels(labels: Array | None) -> bool:
    """Return whether the mode of any sample is known."""
    return labels is not None and bool((labels != UNKNOWN_MODE).any())


def is_fully_labeled(labels: Array | None) -> bool:
    """Return whether the mode of every sample is known."""
    return labels is not None and bool((labels != UNKNOWN_MODE).all())


def mask_by_labels(log_likelihoods: Array, labels: Array | None) -> Array:
    """Set, in place, the (..., K, T) log-likelihoods of the modes that `labels` exclude to -inf."""
    if labels is not None:
        modes = np.arange(log_likelihoods.shape[-2])[:, None]
        np.copyto(log_likelihoods, -np.inf, where=(labels != UNKNOWN_MODE) & (labels != modes))
    return log_likelihoods
