"""Order the rows of a file by its time column, which is either named by --time or detected.

A named column must fit a sample grid. If a detected column fits none, the rows are consecutive
samples, in the direction in which their times increase. It rejects a file only if that direction
is unknown.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from switchid.cli.readers.numbers import CellType, classify_cell
from switchid.core.errors import InputError
from switchid.core.time_grid import build_time_grid, is_monotonic
from switchid.core.time_parsing import parse_times
from switchid.core.types import Array

NO_TIME_ADVICE = "To read the rows as consecutive samples, use --no-time."
# Three numeric fields, or a year with a further field: 24/07/18, 2024-200, 06/2022, Jun-22,
# 02Jan2024, 2024-W05, Q3 2024.
_DATE_SHAPE = re.compile(
    r"\d\d?([-/.])\d\d?\1\d\d\b|(19|20)\d\d(\d{4})?\D\d\d?|\d\d?\D(19|20)\d\d$"
    r"|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[- ]\d\d(\d\d)?$"
    r"|\d\d?\.?[- ]?[^\W\d_]{3,}\.?[- ]?(19|20)\d\d\b"
    r"|(19|20)\d\d-?W\d\d|Q[1-4][- ]?(19|20)\d\d$"
)
# Unix times from September 2001 to 2065, in seconds, milliseconds, microseconds or nanoseconds.
_EPOCH_RANGES = [(1e9 * 1000**power, 3e9 * 1000**power) for power in range(4)]
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?")
_EPOCH_SHAPE = re.compile(r"\d+([.,]\d*)?([eE]\+?\d\d?)?")
# About a year, relative to the time since 1970.
_MAX_EPOCH_STEP = 0.03
EPOCH_PREVIEW_LENGTH = 50
# The fraction of changes in time that must be decreases for rows to count as newest first.
_MIN_DECREASE_FRACTION = 0.95
# Fewer gaps can be evenly spaced by chance.
_MIN_ROUNDING_GAP_COUNT = 5


class RowTimes(NamedTuple):
    """The time of each row, as the pandas index that a fit takes, and as a sample index."""

    labels: pd.Index
    sample_indices: Array
    step: float | None


def is_time_text(cell: str) -> bool:
    """Return whether `cell` is a time other than a number, or a date in an unsupported format."""
    if classify_cell(cell) is CellType.NUMBER or not re.search(r"\d", cell):
        return False
    return _DATE_SHAPE.match(cell) is not None or any(
        parsed.valid_mask.all() for parsed in parse_times(pd.Index([cell]))
    )


def is_compact_date(cell: str) -> bool:
    """Return whether `cell` is a date written as one integer, such as 20240131."""
    return _COMPACT_DATE.fullmatch(cell) is not None


def is_epoch_column(first_cells: Sequence[object] | pd.Series | Array) -> bool:
    """Return whether the numbers among a column's `first_cells` are Unix times in either order.

    A measured quantity of that magnitude is rarely monotonic in such small steps.
    """
    matches = (_EPOCH_SHAPE.fullmatch(str(cell).strip()) for cell in first_cells)
    values = np.array([float(match[0].replace(",", ".")) for match in matches if match])
    if len(values) < 2 or values.min() == values.max():
        return False
    intervals = np.diff(values)
    return bool(
        any(low <= values.min() and values.max() < high for low, high in _EPOCH_RANGES)
        and np.median(abs(intervals)) < _MAX_EPOCH_STEP * values.min()
        and ((intervals >= 0).all() or (intervals <= 0).all())
    )


def locate_rows(
    times: pd.Series, format_location: Callable[[int], str], *, is_detected: bool
) -> RowTimes:
    """Place the rows on the sample grid of `times`.

    Raises
    ------
    InputError
        If the times fit no grid, or fit one that a fault in the clock would also produce.
    """
    labels = pd.Index(times)
    interpretations = [parsed.times for parsed in parse_times(labels) if parsed.valid_mask.all()]
    if len(interpretations) == 1:
        labels = interpretations[0].rename(times.name)
    grid = build_time_grid(labels, format_location, NO_TIME_ADVICE)
    indices = grid.positions
    has_gaps = grid.sample_count > len(indices)
    # Sorting would hide a clock reset, or a 12-hour clock without AM and PM.
    if has_gaps and (is_detected or labels.dtype.kind == "m") and not is_monotonic(indices):
        directions = np.sign(np.diff(indices))
        row_index = int((directions != np.sign(directions.sum() + 0.5)).argmax()) + 1
        raise InputError(
            f"{format_location(row_index)}: the time is out of order, and the times have gaps. "
            f"Sort the rows, or put each record in its own file. {NO_TIME_ADVICE}"
        )
    if is_detected and has_gaps and _could_be_rounding(indices, grid.step):
        raise InputError(
            f"The times skip one step of {grid.step:.6g} at regular intervals, as rounded times "
            f"do. If samples are missing there, name the column with --time. {NO_TIME_ADVICE}"
        )
    if len(interpretations) > 1:
        labels = grid.build_index()[indices].rename(times.name)
    return RowTimes(labels, indices, grid.step)


def is_newest_first(times: pd.Series) -> bool:
    """Return whether the valid `times`, which may repeat or fit no grid, decrease on the whole.

    Raises
    ------
    InputError
        If the format of the times leaves their direction unknown.
    """
    interpretations = parse_times(pd.Index(times))
    valid_count = max(parsed.valid_mask.sum() for parsed in interpretations)
    orders = [
        parsed.times[parsed.valid_mask]
        for parsed in interpretations
        if parsed.valid_mask.sum() == valid_count
    ]
    text = times.dropna().astype(str)
    text = text[text.str.contains(r"\d")]
    if 2 * valid_count < len(text) and text.nunique() > 1:
        orders = [_rank_unsupported_times(text)]
    elif times.name == "t" and orders[0].dtype.kind in "iuf":
        return False  # Off any grid, this may be a falling temperature.
    is_decreasing = any(map(_is_decreasing, orders))
    if is_decreasing and any(_is_decreasing(order[::-1]) for order in orders):
        raise InputError(
            f"Column {times.name!r} has dates such as {text.iloc[0]!r}, which increase or decrease "
            f"depending on the order of their fields. Write them as 2024-01-31. {NO_TIME_ADVICE}"
        )
    return is_decreasing


def _is_decreasing(values: pd.Index) -> bool:
    decrease_count = (values[1:] < values[:-1]).sum()
    return bool(decrease_count > _MIN_DECREASE_FRACTION * (values[1:] != values[:-1]).sum())


def _rank_unsupported_times(text: pd.Series) -> pd.Index:
    """Rank times that differ only in their numbers, and have one number or start with the year."""
    has_one_format = text.str.replace(r"\d+(\.\d+)?", "0", regex=True).nunique() == 1
    if has_one_format and text.str.match(r"(19|20)\d\d").all():
        fields = text.str.findall(r"\d+").map(lambda numbers: tuple(map(int, numbers)))
        return pd.Index(pd.factorize(fields, sort=True)[0])
    if has_one_format and text.str.fullmatch(r"\d+(\.\d+)? ?[^\d.]+").all():
        return pd.Index(text.str.extract(r"([\d.]+)")[0].astype(float))
    raise InputError(
        f"Column {text.name!r} has times in an unsupported format, such as {text.iloc[0]!r}, so "
        f"the order of the rows is unknown. Write them as 2024-01-31 12:00:00. {NO_TIME_ADVICE}"
    )


def _could_be_rounding(sample_indices: Array, step: float | None) -> bool:
    """Return whether uniform times, rounded to a decimal digit of size `step`, give these gaps.

    For example, times every 0.0125 s that are written with two decimals skip every fifth value.
    """
    exponent = np.log10(step or 1)
    gap_count = sample_indices.max() + 1 - len(sample_indices)
    is_decimal_digit = exponent < 0.5 and np.isclose(exponent, np.rint(exponent), atol=1e-3)
    if not is_decimal_digit or gap_count < _MIN_ROUNDING_GAP_COUNT:
        return False
    rows = np.arange(len(sample_indices))
    residuals = sample_indices - np.polynomial.Polynomial.fit(rows, sample_indices, 1)(rows)
    # Rounding errors span one step. The margin covers the error of the fitted line.
    return bool(np.ptp(residuals) < 1.25)
