"""Weighted sums over each mode's samples, for a population of P candidates.

For mode k with regressors x[t], outputs y[t] and sample weights w[k, t], the normal equations are

    (sum_t w[k, t] x[t] x[t]' + ridge I) b = sum_t w[k, t] x[t] y[t].

The weights are given by `modes`, (P, T), as hard assignments, where -1 is an unassigned sample.
A nonempty `sample_weights`, (P, K, T), replaces them.
"""

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel

# Samples of lower weight are skipped, so that K modes together cost about one pass over the data.
_MIN_SAMPLE_WEIGHT = 3e-3
# Samples gathered at a time, so that their columns stay in the L1 cache.
_BLOCK_LENGTH = 256


@compile_kernel
def gather_mode_samples(
    modes: Array,
    sample_weights: Array,
    valid_mask: Array,
    candidate: int,
    mode: int,
    indices: Array,
    weights: Array,
) -> int:
    """Write the indices and weights of one mode's valid samples, and return their count.

    Parameters
    ----------
    modes : (P, T) int
    sample_weights : (P, K, T), or empty
    valid_mask : (T,) bool
    candidate, mode : int
    indices, weights : (T + 4,) uint64 and float64
        Outputs. Four zero-weight entries follow the last sample, for loops unrolled by 4.
    """
    count = np.uint64(0)
    if len(sample_weights):
        for t in range(len(valid_mask)):
            weight = sample_weights[candidate, mode, t]
            indices[count], weights[count] = t, weight
            count += np.uint64(valid_mask[t] & (weight > _MIN_SAMPLE_WEIGHT))
    else:
        for t in range(len(valid_mask)):
            indices[count] = t
            count += np.uint64(valid_mask[t] & (modes[candidate, t] == mode))
        for i in range(count):
            weights[i] = 1.0
    for i in range(4):
        indices[count + np.uint64(i)], weights[count + np.uint64(i)] = 0, 0.0
    return int(count)


@compile_kernel
def build_normal_equations(
    columns: Array,
    valid_mask: Array,
    modes: Array,
    sample_weights: Array,
    term_indices: Array,
    active: Array,
    ridge: float,
    relative_ridge: float,
) -> tuple[Array, Array]:
    """Accumulate the normal equations of every candidate, mode and output.

    Parameters
    ----------
    columns : (terms + outputs, T)
    valid_mask : (T,) bool
    modes : (P, T) int
    sample_weights : (P, K, T), or empty
    term_indices : (P, K, n) int
        Each mode's regressors, as indices into `columns`.
    active : (P, K, outputs, n) bool
        The regressors of each equation. The others get zero rows and columns.
    ridge, relative_ridge : float
        Each diagonal entry d becomes ``d + ridge + relative_ridge * d``.

    Returns
    -------
    matrices : (P, K, outputs, n, n)
    rhs : (P, K, outputs, n)
    """
    n_candidates, n_modes, n_outputs, size = active.shape
    matrices = np.empty((n_candidates, n_modes, n_outputs, size, size))
    rhs = np.empty(active.shape)
    indices, weights = np.empty(len(valid_mask) + 4, np.uint64), np.empty(len(valid_mask) + 4)
    gathered, weighted = np.empty((size + n_outputs, _BLOCK_LENGTH)), np.empty(_BLOCK_LENGTH)
    sums, used = np.empty((size + n_outputs, size)), np.empty(size + n_outputs, np.int64)
    for candidate in range(n_candidates):
        for mode in range(n_modes):
            mode_active, used_count = active[candidate, mode], 0
            for i in range(size + n_outputs):
                is_used = i >= size
                for output in range(0 if is_used else n_outputs):
                    is_used |= mode_active[output, i]
                used[used_count], used_count = i, used_count + is_used
                for j in range(size):
                    sums[i, j] = 0.0
            count = gather_mode_samples(
                modes, sample_weights, valid_mask, candidate, mode, indices, weights
            )
            for start in range(0, count, _BLOCK_LENGTH):
                block = indices[start : min(start + _BLOCK_LENGTH, count)]
                block_weights = weights[start:]
                for position in range(used_count):
                    i = used[position]
                    column = term_indices[candidate, mode, i] if i < size else i - size - n_outputs
                    source = columns[column]
                    for t in range(len(block)):
                        gathered[i, t] = source[block[t]]
                    for t in range(len(block)):
                        weighted[t] = gathered[i, t] * block_weights[t]
                    for other in range(min(position + 1, used_count - n_outputs)):
                        j, total = used[other], 0.0
                        for t in range(len(block)):
                            total += weighted[t] * gathered[j, t]
                        sums[i, j] += total
            for output in range(n_outputs):
                matrix, mask = matrices[candidate, mode, output], mode_active[output]
                for i in range(size):
                    for j in range(i + 1):
                        matrix[i, j] = matrix[j, i] = sums[i, j] if mask[i] and mask[j] else 0.0
                    matrix[i, i] += ridge + relative_ridge * matrix[i, i]
                    rhs[candidate, mode, output, i] = sums[size + output, i] if mask[i] else 0.0
    return matrices, rhs


@compile_kernel
def compute_scatter_matrices(residuals: Array, modes: Array, sample_weights: Array) -> Array:
    """Return each mode's weighted sum of residual outer products, (P, K, outputs, outputs).

    Parameters
    ----------
    residuals : (P, K, outputs, T)
    modes : (P, T) int
    sample_weights : (P, K, T), or empty
    """
    n_candidates, n_modes, n_outputs, sample_count = residuals.shape
    scatter = np.empty((n_candidates, n_modes, n_outputs, n_outputs))
    weighted = np.empty(sample_count)
    for candidate in range(n_candidates):
        for mode in range(n_modes):
            for i in range(n_outputs):
                residual = residuals[candidate, mode, i]
                if len(sample_weights):
                    for t in range(sample_count):
                        weighted[t] = residual[t] * sample_weights[candidate, mode, t]
                else:
                    for t in range(sample_count):
                        weighted[t] = residual[t] if modes[candidate, t] == mode else 0.0
                for j in range(i + 1):
                    total = 0.0
                    for t in range(sample_count):
                        total += weighted[t] * residuals[candidate, mode, j, t]
                    scatter[candidate, mode, i, j] = scatter[candidate, mode, j, i] = total
    return scatter
