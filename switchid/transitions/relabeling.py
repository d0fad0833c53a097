"""Mode numbers: when they are fixed, and how they are chosen otherwise.

An `order` lists the old number of each new mode, so ``np.argsort(order)[modes]`` relabels a
sequence.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

from switchid.core.types import MODE_DTYPE, Array
from switchid.kernels.counting import count_mode_pairs
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.labels import has_labels


def is_mode_order_fixed(
    constraints: TransitionConstraints, labels: Array | None, *, has_init: bool
) -> bool:
    """Return whether the user's constraints, labels or initial model identify the modes."""
    return has_init or constraints.fixes_mode_order or has_labels(labels)


def sort_modes_by_occupancy(occupancy: Array) -> Array:
    """Return the order in which mode 0 has the most samples, from the (K,) sample counts."""
    return np.argsort(-occupancy, kind="stable")


def count_overlap(reference: Array, modes: Array, n_modes: int, mask: Array | None = None) -> Array:
    """Count the samples with mode i in `reference` and mode j in `modes`.

    Parameters
    ----------
    reference, modes : (..., T) int
        They broadcast. A negative entry is not counted.
    mask : (T,) bool, optional

    Returns
    -------
    (..., K, K)
    """
    *batch_shape, length = shape = np.broadcast_shapes(reference.shape, modes.shape)
    first, second = (
        np.array(np.broadcast_to(each, shape), MODE_DTYPE, order="C").reshape(-1, length)
        for each in (reference, modes)
    )
    mask = np.ones(length, dtype=bool) if mask is None else mask
    return count_mode_pairs(first, second, mask, n_modes, 0).reshape(*batch_shape, n_modes, n_modes)


def find_best_order(overlap: Array) -> Array:
    """Return the order of `modes` that agrees best with `reference`, from `count_overlap`."""
    return linear_sum_assignment(overlap, maximize=True)[1]
