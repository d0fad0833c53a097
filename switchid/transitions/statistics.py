"""The sufficient statistics of a transition model."""

from typing import NamedTuple

import numpy as np

from switchid.core.types import MODE_DTYPE, Array
from switchid.kernels.counting import count_mode_pairs

# Added to the count of each allowed transition in a sampled or decoded path. Without it, a rare
# transition that one path lacks would get probability zero and could never be sampled again.
TRANSITION_PSEUDOCOUNT = 0.1


def count_transitions(paths: Array, start_mask: Array, state_count: int) -> Array:
    """Count the transitions within records.

    Parameters
    ----------
    paths : (..., T) int
        Transitions from or to a negative entry are not counted.
    start_mask : (T,) bool
        The first sample of each record.

    Returns
    -------
    (..., state_count, state_count)
    """
    batch = np.ascontiguousarray(paths, MODE_DTYPE).reshape(-1, paths.shape[-1])
    counts = count_mode_pairs(batch, batch, ~start_mask, state_count, 1)
    return counts.reshape(*paths.shape[:-1], state_count, state_count)


def build_start_mask(offsets: Array) -> Array:
    """Mark the first sample of each record, (T,), from `Dataset.offsets`."""
    start_mask = np.zeros(offsets[-1], dtype=bool)
    start_mask[offsets[:-1]] = True
    return start_mask


class TransitionStatistics(NamedTuple):
    """Expected counts of the chain's states.

    Attributes
    ----------
    counts : (1 or T, S, S)
        Transitions from i to j, aligned with `Chain.log_transition`.
    initial_counts : (S,)
        States at the first sample of each record.
    """

    counts: Array
    initial_counts: Array

    @classmethod
    def from_posterior(
        cls, state_probs: Array, counts: Array, offsets: Array
    ) -> TransitionStatistics:
        """Collect the results of `Chain.run_forward_backward`."""
        return cls(counts, state_probs[:, offsets[:-1]].sum(1))

    @classmethod
    def from_path(
        cls, path: Array, start_mask: Array, state_count: int, *, time_varying: bool = False
    ) -> TransitionStatistics:
        """Count one (T,) path. With `time_varying`, each sample has its own one-hot matrix."""
        initial_counts = np.bincount(path[start_mask], minlength=state_count).astype(float)
        if not time_varying:
            return cls(count_transitions(path[None], start_mask, state_count), initial_counts)
        counts = np.zeros((len(path), state_count, state_count))
        times = np.flatnonzero(~start_mask)
        counts[times, path[times - 1], path[times]] = 1.0
        return cls(counts, initial_counts)

    @property
    def occupancy(self) -> Array:
        """(S,), the expected number of samples in each state."""
        return self.counts.sum((0, 1)) + self.initial_counts

    def add_pseudocount(self, pseudocount: float = TRANSITION_PSEUDOCOUNT) -> TransitionStatistics:
        """Add `pseudocount` to each total. The M-step ignores it on forbidden transitions."""
        counts = self.counts + pseudocount / len(self.counts)
        return TransitionStatistics(counts, self.initial_counts + pseudocount)

    def average_with(self, other: TransitionStatistics, step: float) -> TransitionStatistics:
        """Return ``(1 - step) * self + step * other``."""
        return TransitionStatistics(*(old + step * (new - old) for old, new in zip(self, other)))
