"""The syntax of a cell: its type, and its value with a point or a comma as the decimal mark."""

import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

import numpy as np

from switchid.core.errors import InputError
from switchid.core.types import Array

MISSING_TOKENS = ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none")
_CONSTANTS = dict.fromkeys(MISSING_TOKENS, np.nan) | {"true": 1.0, "false": 0.0}
_MINUS = "\N{MINUS SIGN}"
# Thousands separators that no locale uses as its decimal mark.
_THOUSANDS_SEPARATORS = (
    "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
)
_OTHER_MARK = {".": ",", ",": "."}


class CellType(Enum):
    """The lexical class of a cell. TIME is any other text that starts with a digit."""

    MISSING = auto()
    NUMBER = auto()
    TIME = auto()
    TEXT = auto()


def _compile_number_pattern(mark: str) -> re.Pattern[str]:
    sign = f"[-+{_MINUS}]?"
    fraction = r"\.\d*" if mark == "." else r",\d+"
    plain = rf"(?:\d+(?:{fraction})?|[{mark}]\d+)(?:[eEdD]{sign}\d+)?"
    grouped = rf"[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]}{_THOUSANDS_SEPARATORS}]\d{{3}})+"
    return re.compile(f"{sign}(?:{plain}|{grouped}(?:{fraction})?)", re.ASCII)


_MATCH_NUMBER = {mark: _compile_number_pattern(mark).fullmatch for mark in _OTHER_MARK}
_TO_FLOAT_SYNTAX = {
    mark: str.maketrans(f"{mark}{_MINUS}dD", ".-ee", other_mark + _THOUSANDS_SEPARATORS)
    for mark, other_mark in _OTHER_MARK.items()
}


def classify_cell(cell: str) -> CellType:
    """Return the type of a stripped cell, accepting either decimal mark."""
    if cell.lower() in MISSING_TOKENS:
        return CellType.MISSING
    if cell.lower() in _CONSTANTS or _MATCH_NUMBER["."](cell) or _MATCH_NUMBER[","](cell):
        return CellType.NUMBER
    return CellType.TIME if cell[0].isdigit() else CellType.TEXT


def _find_implied_mark(cell: str) -> str | None:
    """Return the only decimal mark under which `cell` is a number: "," for 0,125, not 1,125."""
    fits_point, fits_comma = bool(_MATCH_NUMBER["."](cell)), bool(_MATCH_NUMBER[","](cell))
    if fits_point == fits_comma:
        return None
    return "." if fits_point else ","


def infer_decimal_mark(cells: Iterable[str], default: str | None) -> str | None:
    """Return the mark that `cells` imply: `default` if they imply none, None if they imply both."""
    marks = set(map(_find_implied_mark, cells)) - {None}
    if not marks:
        return default
    return marks.pop() if len(marks) == 1 else None


def parse_numbers(
    cells: Sequence[str],
    stated_mark: str | None,
    file_mark: str | None,
    format_location: Callable[[int], str],
) -> Array:
    """Convert a column of text to the nearest float64 values.

    Parameters
    ----------
    cells : sequence of str
        The stripped cells.
    stated_mark : str or None
        The value of --decimal. If None, the column's own cells determine the mark.
    file_mark : str or None
        The mark of the file's other columns. It can confirm that a character is a decimal mark,
        but never that it is a thousands separator: instruments mix conventions between columns.
    format_location : callable
        Maps a row index to its location, for error messages.

    Returns
    -------
    (T,) array
        NaN where a value is missing.
    """
    column_mark = stated_mark or next(filter(None, map(_find_implied_mark, cells)), None)
    ambiguous_marks = set() if column_mark else _OTHER_MARK.keys() - {file_mark}
    mark = column_mark or file_mark or "."
    match_number, to_float_syntax = _MATCH_NUMBER[mark], _TO_FLOAT_SYNTAX[mark]
    values = []
    for row_index, cell in enumerate(cells):
        if match_number(cell):
            if ambiguous_marks and not ambiguous_marks.isdisjoint(cell):
                raise InputError(
                    f"{format_location(row_index)} holds {cell!r}, which could have a decimal mark "
                    "or a thousands separator. Give the decimal mark: --decimal . or --decimal ,"
                )
            values.append(float(cell.translate(to_float_syntax)))
        elif cell.lower() in _CONSTANTS:
            values.append(_CONSTANTS[cell.lower()])
        elif classify_cell(cell) is CellType.NUMBER:
            raise InputError(
                f"{format_location(row_index)} holds {cell!r}, "
                f"but the column's decimal mark is {mark!r}."
            )
        else:
            raise InputError(
                f"{format_location(row_index)} holds {cell[:60]!r}, which is not a finite number. "
                "Correct it, or leave the cell empty if the value is missing."
            )
    return np.array(values)
