"""Contingency tables of mode sequences."""

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel


@compile_kernel
def count_mode_pairs(first: Array, second: Array, mask: Array, n_modes: int, shift: int) -> Array:
    """Count the samples t in `mask` with ``first[t - shift] == i`` and ``second[t] == j``.

    Parameters
    ----------
    first, second : (P, T)
        Mode sequences. A negative entry is not counted.
    mask : (T,) bool
    shift : int
        0 for the overlap of two sequences, 1 for the transitions of one.

    Returns
    -------
    (P, K, K)
    """
    counts = np.zeros((len(first), n_modes, n_modes))
    for index in range(len(first)):
        earlier, later, included = first[index], second[index, shift:], mask[shift:]
        # Runs of one pair accumulate in a register, which is faster than a store per sample.
        run_length, i, j = 0, 0, 0
        for t in range(len(included)):
            if earlier[t] != i or later[t] != j:
                if min(i, j) >= 0:
                    counts[index, i, j] += run_length
                run_length, i, j = 0, earlier[t], later[t]
            run_length += included[t]
        if min(i, j) >= 0:
            counts[index, i, j] += run_length
    return counts
