"""Linear algebra on small matrices, as scalar loops that are inlined into the kernels.

numba's ``@`` and ``np.linalg`` allocate on every call and take many seconds to compile. These
subroutines take their sizes as arguments, so that a static size unrolls them, and they access only
the leading rows and columns of a larger array.
"""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.intrinsics import (
    MAX_STACK_LENGTH,
    TILE_SIZE,
    allocate_stack_array,
    compile_subroutine,
    compute_tile_product,
    inline_subroutine,
)

# The relative error of a short sum of products: about ten times the machine epsilon.
_ROUNDING_TOLERANCE = 2e-15


@inline_subroutine
def copy_matrix(out: Array, source: Array, row_count: int, column_count: int) -> None:
    """Copy the leading (row_count, column_count) block of `source` into `out`."""
    for i in range(row_count):
        for j in range(column_count):
            out[i, j] = source[i, j]


@compile_subroutine
def _multiply_in_tiles(
    out: Array, left: Array, right: Array, row_count: int, inner_size: int, column_count: int
) -> None:
    """Multiply tile by tile. The last tiles overlap their neighbors, so that none is partial."""
    for tile_row in range((row_count + TILE_SIZE - 1) // TILE_SIZE):
        for tile_column in range((column_count + TILE_SIZE - 1) // TILE_SIZE):
            row = min(tile_row * TILE_SIZE, row_count - TILE_SIZE)
            column = min(tile_column * TILE_SIZE, column_count - TILE_SIZE)
            tile = compute_tile_product(left, right, row, column, inner_size)
            for i in range(TILE_SIZE):
                for j in range(TILE_SIZE):
                    out[np.uint64(row + i), np.uint64(column + j)] = tile[i * TILE_SIZE + j]


@inline_subroutine
def multiply_matrices(
    out: Array, left: Array, right: Array, row_count: int, inner_size: int, column_count: int
) -> None:
    """Set `out`, (row_count, column_count), to ``left @ right``. It must alias neither factor."""
    if min(row_count, column_count) > TILE_SIZE:
        _multiply_in_tiles(out, left, right, row_count, inner_size, column_count)
        return
    for i in range(row_count):
        for j in range(column_count):
            total = 0.0
            for k in range(inner_size):
                total += left[i, k] * right[k, j]
            out[i, j] = total


@inline_subroutine
def add_symmetric_product(
    out: Array, base: Array, left: Array, right: Array, size: int, inner_size: int
) -> None:
    """Set `out`, (size, size), to ``base + left @ right.T``, which must be symmetric.

    Only the lower triangle of `base` is read, and `out` may be `base`.
    """
    is_tiled = TILE_SIZE < size <= MAX_STACK_LENGTH
    buffer_size = min(size, MAX_STACK_LENGTH)
    product = allocate_stack_array((buffer_size, buffer_size))
    if is_tiled:
        _multiply_in_tiles(product, left, right.T, size, inner_size, size)
    for i in range(size):
        for j in range(i + 1):
            total = base[i, j] + product[i, j] if is_tiled else base[i, j]
            for k in range(0 if is_tiled else inner_size):
                total += left[i, k] * right[j, k]
            out[i, j] = out[j, i] = total


@inline_subroutine
def compute_square_root(root: Array, cov: Array, n: int) -> None:
    """Set `root`, (n, n), to a lower triangular factor of `cov`, which may be singular."""
    for j in range(n):
        inverse_pivot = 0.0
        for i in range(j):
            root[i, j] = 0.0
        for i in range(j, n):
            entry = cov[i, j]
            for k in range(j):
                entry -= root[i, k] * root[j, k]
            if i == j and entry > max(_ROUNDING_TOLERANCE * cov[j, j], 1e-300):
                inverse_pivot = 1.0 / math.sqrt(entry)
            root[i, j] = entry * inverse_pivot


@inline_subroutine
def factorize_cholesky(cov: Array, size: int) -> float:
    """Overwrite the lower triangle of `cov` with its Cholesky factor L, and return log det L.

    The diagonal is stored as its reciprocal, as `solve_lower_triangular` expects.
    """
    log_det, det = 0.0, 1.0
    for i in range(size):
        pivot = cov[i, i]
        for j in range(i):
            entry = cov[i, j]
            for k in range(j):
                entry -= cov[i, k] * cov[j, k]
            cov[i, j] = entry = entry * cov[j, j]
            pivot -= entry * entry
        # The pivot is clamped to the rounding error of its diagonal entry.
        root = math.sqrt(max(pivot, 2e-16 * cov[i, i]))
        cov[i, i] = 1.0 / root
        det *= root
        if not 1e-100 < det < 1e100:
            log_det, det = log_det + math.log(det), 1.0
    return log_det + math.log(det)


@inline_subroutine
def solve_lower_triangular(matrix: Array, factor: Array, size: int, start: int, stop: int) -> None:
    """Multiply ``matrix[:size, start:stop]`` in place by L^-1, for L from `factorize_cholesky`."""
    for i in range(size):
        for column in range(np.uint64(start), np.uint64(stop)):
            entry = matrix[i, column]
            for j in range(i):
                entry -= factor[i, j] * matrix[j, column]
            matrix[i, column] = entry * factor[i, i]


@inline_subroutine
def triangularize_system(out: Array, columns: Array, row_count: int, start: int, n: int) -> float:
    """Reduce the least-squares problem |H z - e| to n rows, by modified Gram-Schmidt.

    Parameters
    ----------
    out : (n, n + 1), receives the triangular system
    columns : (n + 1, row_count), the transpose of [H e]. It is overwritten.
    start : 0, or n to reuse the orthogonalized H of the previous call and update only e

    Returns
    -------
    The residual sum of squares.
    """
    for i in range(n):
        squared_norm = 0.0
        for k in range(row_count):
            squared_norm += columns[i, k] * columns[i, k]
        inverse = 1.0 / squared_norm if squared_norm > 1e-300 else 0.0
        norm = math.sqrt(squared_norm)
        for j in range(start, n + 1):
            coefficient = 1.0 if j == i else 0.0
            if j > i:
                for k in range(row_count):
                    coefficient += columns[i, k] * columns[j, k]
                coefficient *= inverse
                for k in range(row_count):
                    columns[j, k] -= coefficient * columns[i, k]
            out[i, j] = coefficient * norm
    squared_norm = 0.0
    for k in range(row_count):
        squared_norm += columns[n, k] * columns[n, k]
    return squared_norm


@compile_subroutine
def are_matrices_close(left: Array, right: Array, n: int) -> bool:
    """Whether two (n, n) matrices are equal up to rounding, relative to each column's scale."""
    for j in range(n):
        scale, difference = 0.0, 0.0
        for i in range(n):
            scale = max(scale, abs(left[i, j]))
            difference += abs(left[i, j] - right[i, j])
        if not difference <= _ROUNDING_TOLERANCE * n * scale:
            return False
    return True
