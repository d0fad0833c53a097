"""The code that relies on numba's private interfaces. A change in numba fails here first."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

from switchid.kernels.intrinsics import (
    MAX_STACK_LENGTH,
    TILE_SIZE,
    allocate_stack_array,
    compile_without_allocation,
    compute_tile_product,
)


@numba.njit
def sum_on_stack(row_count, column_count):
    matrix, total = allocate_stack_array((row_count, column_count)), 0.0
    for index in range(matrix.size):
        matrix[index // column_count, index % column_count] = index
    for value in matrix.flat:
        total += value
    return total


@pytest.mark.parametrize("shape", [(3, 2), (MAX_STACK_LENGTH, MAX_STACK_LENGTH)])
def test_a_stack_array_stores_every_element(shape):
    assert sum_on_stack(*shape) == sum(range(np.prod(shape)))


@pytest.mark.parametrize("shape", [(MAX_STACK_LENGTH + 1, 1), (1, MAX_STACK_LENGTH + 1)])
def test_an_oversized_stack_array_is_rejected(shape):
    with pytest.raises(ValueError, match="MAX_STACK_LENGTH"):
        sum_on_stack(*shape)


def test_tile_product_matches_numpy(rng):
    left, right = rng.standard_normal((6, 5)), rng.standard_normal((7, 5)).T
    tile = numba.njit(lambda left, right: compute_tile_product(left, right, 1, 2, 5))(left, right)
    assert_allclose(tile, (left @ right)[1 : 1 + TILE_SIZE, 2 : 2 + TILE_SIZE].ravel())


def test_compile_without_allocation_disables_the_runtime():
    @compile_without_allocation
    def allocate_vector():
        return np.empty(3)[0]

    with pytest.raises(numba.TypingError, match="empty"):
        allocate_vector()
