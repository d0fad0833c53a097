"""The value and the gradient of one regression term.

`signals` is (T, outputs + inputs). `encoded_terms`, (terms, rows), has the dtype `TERM_ROW`. A term
is a sequence of factors, each of which starts with a row that holds its `operation`:

- `SIGNAL` is ``signals[t - lag, signal]``.
- A function is applied to `value` plus the `summand_count` rows that follow, each of which is
  ``value * signals[t - lag, signal]``. Functions come after the plain signals.
- `END` pads the term.
"""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel, inline_kernel

# The operation of a function is its index here.
FUNCTION_NAMES = ("abs", "sign", "sqrt", "relu", "tanh", "sin", "cos", "exp")
_ABS, _SIGN, _SQRT, _RELU, _TANH, _SIN, _COS, _EXP = range(len(FUNCTION_NAMES))
SIGNAL, END = -1, -2
TERM_ROW = np.dtype(
    [(name, np.int32) for name in ("operation", "summand_count", "signal", "lag")]
    + [("value", np.float64)]
)


@compile_kernel
def _apply_function(operation: int, x: float) -> float:
    """Return the function at `x`. The square root of a negative number is 0."""
    if math.isnan(x):
        return x
    if operation == _ABS:
        return abs(x)
    if operation == _SIGN:
        return math.copysign(1.0, x) if x else 0.0
    if operation == _SQRT:
        return math.sqrt(max(x, 0.0))
    if operation == _RELU:
        return max(x, 0.0)
    if operation == _TANH:
        return math.tanh(x)
    if operation == _SIN:
        return math.sin(x)
    return math.cos(x) if operation == _COS else math.exp(x)


@compile_kernel
def _differentiate_function(operation: int, x: float) -> float:
    """Return the derivative at `x`, or 0 where there is none."""
    if operation == _ABS:
        return _apply_function(_SIGN, x)
    if operation == _SIGN:
        return 0.0
    if operation == _SQRT:
        return 0.5 / math.sqrt(x) if x > 0 else 0.0
    if operation == _RELU:
        return 1.0 if x > 0 else 0.0
    if operation == _TANH:
        return 1 / math.cosh(x) ** 2
    if operation == _SIN:
        return math.cos(x)
    return -math.sin(x) if operation == _COS else math.exp(x)


@inline_kernel
def _evaluate_argument(signals: Array, encoded_terms: Array, term: int, row: int, t: int) -> float:
    """Return the argument of the function in `row` at sample `t`; NaN if a lag precedes 0."""
    total = 0.0
    for offset in range(encoded_terms[term, row].summand_count):
        summand = encoded_terms[term, row + 1 + offset]
        total += summand.value * signals[max(t - summand.lag, 0), summand.signal]
        total = np.nan if summand.lag > t else total
    return total + encoded_terms[term, row].value


@inline_kernel
def evaluate_term(
    signals: Array, encoded_terms: Array, term: int, t: int, omitted_row: int
) -> float:
    """Return `term` at sample `t`, without the factor that starts in `omitted_row`, if any.

    `t` must be at least the largest lag.
    """
    product, row = 1.0, 0
    while row < encoded_terms.shape[1] and encoded_terms[term, row].operation == SIGNAL:
        factor = encoded_terms[term, row]
        if row != omitted_row:
            product *= signals[np.uint64(t - factor.lag), np.uint64(factor.signal)]
        row += 1
    while row < encoded_terms.shape[1] and encoded_terms[term, row].operation != END:
        factor = encoded_terms[term, row]
        if row != omitted_row:
            argument = _evaluate_argument(signals, encoded_terms, term, row, t)
            product *= _apply_function(factor.operation, argument)
        row += 1 + factor.summand_count
    return product


@inline_kernel
def evaluate_term_block(
    signals: Array, encoded_terms: Array, term: int, start: int, count: int, values: Array
) -> None:
    """Write `term` at `count` samples from `start` to `values`; NaN if a lag precedes sample 0."""
    for t in range(count):
        values[t] = 1.0
    row = 0
    while row < encoded_terms.shape[1] and encoded_terms[term, row].operation != END:
        factor = encoded_terms[term, row]
        operation, signal, lag = factor.operation, factor.signal, factor.lag
        if operation == SIGNAL:
            undefined_count = min(max(lag - start, 0), count)
            for t in range(undefined_count):
                values[t] = np.nan
            # Unsigned indices have no wraparound check, which would prevent vectorization.
            for t in range(undefined_count, count):
                values[np.uint64(t)] *= signals[np.uint64(start + t - lag), np.uint64(signal)]
        else:
            for t in range(count):
                argument = _evaluate_argument(signals, encoded_terms, term, row, start + t)
                values[t] *= _apply_function(operation, argument)
        row += 1 + factor.summand_count


@inline_kernel
def add_term_gradient(
    signals: Array, encoded_terms: Array, term: int, t: int, scale: float, gradient: Array
) -> None:
    """Add `scale` times the gradient of `term` at sample `t` to `gradient`, shaped as `signals`."""
    row = 0
    while row < encoded_terms.shape[1] and encoded_terms[term, row].operation != END:
        factor = encoded_terms[term, row]
        weight = scale * evaluate_term(signals, encoded_terms, term, t, row)
        if factor.operation == SIGNAL:
            gradient[t - factor.lag, factor.signal] += weight
        else:
            argument = _evaluate_argument(signals, encoded_terms, term, row, t)
            weight *= _differentiate_function(factor.operation, argument)
            for offset in range(factor.summand_count):
                summand = encoded_terms[term, row + 1 + offset]
                gradient[t - summand.lag, summand.signal] += weight * summand.value
        row += 1 + factor.summand_count
