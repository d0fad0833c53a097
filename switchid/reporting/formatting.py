"""Text formatting of numbers, names, arrays and equations."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from switchid.core.torch_utils import to_array
from switchid.core.types import Array

_DEFAULT_DIGITS = 4
_MAX_DIGITS = 10
# An array with more rows or columns is shown by its shape only.
_MAX_TABLE_SIZE = 12


class Coefficient(NamedTuple):
    term: str
    value: float
    standard_error: float | None


@dataclass(frozen=True)
class FormattedArray:
    """A named array as a table of strings. `rows` is empty if the array is too large to show."""

    name: str
    shape: tuple[int, ...]
    rows: list[list[str]]

    @classmethod
    def from_values(
        cls, name: str, values: Tensor | ArrayLike, standard_errors: Tensor | None = None
    ) -> FormattedArray:
        """Format `values`, with all axes but the last flattened into rows."""
        array = convert_to_array(values)
        table = array.reshape(math.prod(array.shape[:-1]), *array.shape[-1:] or (1,))
        if max(table.shape) > _MAX_TABLE_SIZE:
            return cls(name, array.shape, [])
        if standard_errors is None:
            return cls(name, array.shape, [list(map(format_number, row)) for row in table])
        error_table = convert_to_array(standard_errors).reshape(table.shape)
        rows = [list(map(_format_estimate, *pair)) for pair in zip(table, error_table)]
        return cls(name, array.shape, rows)


def list_equations(
    outputs: Sequence[str],
    coefficients: Mapping[str, Any],
    standard_errors: Mapping[str, Any] | None = None,
) -> dict[str, list[Coefficient]]:
    """Group one mode's entry of ``model.coefficients``, and its standard errors, by output."""
    if len(outputs) == 1:
        coefficients = {outputs[0]: coefficients}
        standard_errors = {outputs[0]: standard_errors} if standard_errors else None
    return {
        output: [
            Coefficient(term, value, standard_errors[output][term] if standard_errors else None)
            for term, value in coefficients[output].items()
        ]
        for output in outputs
    }


def convert_to_array(values: Tensor | ArrayLike) -> Array:
    return to_array(values) if isinstance(values, Tensor) else np.asarray(values, dtype=float)


def format_number(value: float, standard_error: float | None = None) -> str:
    """Format with four significant digits, or more if `standard_error` is small enough."""
    digits = _DEFAULT_DIGITS
    if standard_error is not None and 0 < standard_error < abs(value) < math.inf:
        significant_digits = math.ceil(math.log10(abs(value) / standard_error)) + 1
        digits = min(max(digits, significant_digits), _MAX_DIGITS)
    return f"{value + 0.0:.{digits}g}"  # the addition turns -0.0 into 0.0


def format_standard_error(standard_error: float) -> str:
    """Format a standard error. NaN marks an unidentified parameter."""
    return "±?" if math.isnan(standard_error) else f"±{standard_error:.2g}"


def _format_estimate(value: float, standard_error: float) -> str:
    return f"{format_number(value, standard_error)} {format_standard_error(standard_error)}"


def escape_control_characters(text: object) -> str:
    """Replace control characters by escape sequences, so that a terminal does not execute them."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Cn")
        else character
        for character in str(text)
    )


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_poles(poles: Tensor | ArrayLike) -> str:
    """Format poles, with one entry per complex conjugate pair."""
    return ", ".join(
        f"{format_number(pole.real)} ± {format_number(pole.imag)}j"
        if pole.imag
        else format_number(pole.real)
        for pole in np.asarray(poles)
        if pole.imag >= 0
    )
