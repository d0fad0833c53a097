"""Stack allocation, a vectorized matrix tile, and compilation without reference counting.

numba has no public interface for these. This is the only module that uses its code generation
helpers and its `_nrt` option.
"""

from functools import partial, reduce
from typing import Any, SupportsIndex

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array

from switchid.core.limits import MAX_STATES
from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize, compile_kernel

# A kernel that allocates nothing on the heap needs no reference count on each array view.
compile_without_allocation = partial(compile_kernel, _nrt=False, no_cfunc_wrapper=True)
# Only kernels call a subroutine, so its Python wrapper is not compiled.
compile_subroutine = partial(compile_without_allocation, no_cpython_wrapper=True)
inline_subroutine = partial(compile_subroutine, forceinline=True)
# For a subroutine with one caller. It is expanded in the caller's source, and never compiled alone.
expand_subroutine = numba.njit(inline="always")

# The longest axis of a stack array: a state covariance with the mean as an extra column.
MAX_STACK_LENGTH = MAX_STATES + 1
# The side of the square tiles of a matrix product: one 256-bit register of float64.
TILE_SIZE = 4


def _define_stack_array(typing_context: Any, shape: Any) -> Any:
    """Allocate an uninitialized float64 vector or matrix on the stack. It must not be returned.

    At static sizes the compiler keeps it in registers and removes the bounds check.
    An axis longer than `MAX_STACK_LENGTH` raises ValueError.
    """
    array_type = types.Array(types.float64, len(shape), "C")
    message = f"A stack array has an axis longer than MAX_STACK_LENGTH = {MAX_STACK_LENGTH}."

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lengths = cgutils.unpack_tuple(builder, arguments[0])
        for length in lengths:
            is_too_long = builder.icmp_signed(">", length, length.type(MAX_STACK_LENGTH))
            with builder.if_then(is_too_long, likely=False):
                context.call_conv.return_user_exc(builder, ValueError, (message,))
        itemsize = context.get_constant(types.intp, 8)
        strides = [builder.mul(length, itemsize) for length in lengths[1:]] + [itemsize]
        capacity = MAX_STACK_LENGTH ** len(lengths)
        data = cgutils.alloca_once(builder, context.get_data_type(types.float64), size=capacity)
        array = context.make_array(array_type)(context, builder)
        populate_array(array, data, lengths, strides, itemsize, meminfo=None)
        return array._getvalue()

    return array_type(shape), generate_code


def _define_tile_product(
    typing_context: Any, left: Any, right: Any, row: Any, column: Any, inner_size: Any
) -> Any:
    """Compute the tile of ``left @ right`` that starts at (row, column), as a row-major tuple.

    Each row of the tile is accumulated in one vector register. numba vectorizes only much longer
    loops.
    """
    tile_type = types.UniTuple(types.float64, TILE_SIZE**2)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, _, first_row, first_column, term_count = arguments
        zeros = ir.VectorType(ir.DoubleType(), TILE_SIZE)([0.0] * TILE_SIZE)
        offsets = [context.get_constant(types.intp, offset) for offset in range(TILE_SIZE)]

        def load_element(position: int, *index: Any) -> Any:
            array_type = signature.args[position]
            array = context.make_array(array_type)(context, builder, arguments[position])
            pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
            return builder.load(pointer)

        def build_vector(values: list[Any]) -> Any:
            elements = zip(values, offsets)
            return reduce(
                lambda vector, item: builder.insert_element(vector, *item), elements, zeros
            )

        sums = [cgutils.alloca_once_value(builder, zeros) for _ in offsets]
        with cgutils.for_range(builder, term_count) as loop:
            right_row = build_vector(
                [load_element(1, loop.index, builder.add(first_column, j)) for j in offsets]
            )
            for total, i in zip(sums, offsets):
                factor = load_element(0, builder.add(first_row, i), loop.index)
                term = builder.fmul(
                    build_vector([factor] * TILE_SIZE), right_row, flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        values = [
            builder.extract_element(builder.load(total), j) for total in sums for j in offsets
        ]
        return context.make_tuple(builder, tile_type, values)

    return tile_type(left, right, types.intp, types.intp, types.intp), generate_code


allocate_stack_array: Any = intrinsic(_define_stack_array)
compute_tile_product: Any = intrinsic(_define_tile_product)


def _define_work_array(static_size: Any, shape: Any) -> Any:
    if len(static_size):
        return lambda static_size, shape: allocate_stack_array(shape)
    return lambda static_size, shape: np.empty(shape)


def allocate_work_array(static_size: StaticSize, shape: tuple[SupportsIndex, ...]) -> Array:
    """Allocate on the heap, or in a kernel on its stack if `static_size` bounds `shape`."""
    return np.empty(shape)


overload(allocate_work_array, inline="always", strict=False)(_define_work_array)
