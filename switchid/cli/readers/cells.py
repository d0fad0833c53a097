"""From the cells below a header to signals: the steps that text files and sheets share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from switchid.cli.readers.columns import (
    Columns,
    ReadOptions,
    get_column_name,
    is_time_name,
    resolve_columns,
)
from switchid.cli.readers.header_detection import Layout, Row, has_row_label
from switchid.cli.readers.numbers import CellType, infer_decimal_mark, parse_numbers
from switchid.cli.readers.time_index import (
    EPOCH_PREVIEW_LENGTH,
    is_compact_date,
    is_epoch_column,
    is_time_text,
)
from switchid.core.errors import InputError
from switchid.core.types import Array

_CLOCK_TIME = re.compile(r"\d\d?:\d\d")
_SUMMARY_LABEL = re.compile(r"(grand )?(totals?|sum|mean|average)\W*", re.IGNORECASE)
# The labels that spreadsheets give the sum of a group: "Subtotal", "March Total".
_SUBTOTAL_LABEL = re.compile(r"(.* )?(sub-?)?totals?\W*", re.IGNORECASE)
# Among fewer values, one may equal the sum of the others by chance.
_MIN_SUMMAND_COUNT = 5


@dataclass(frozen=True)
class Selection:
    """The columns to read from a table, as 0-based indices.

    Attributes
    ----------
    time_indices : list of int
        Empty, or the time column, or a detected date column and the time-of-day column after it.
    decimal_mark : str or None
        The mark that --decimal states or the first samples imply; None if it is ambiguous.
    """

    layout: Layout
    signal_indices: list[int]
    time_indices: list[int]
    decimal_mark: str | None

    @property
    def indices(self) -> list[int]:
        return self.signal_indices + self.time_indices


def select_columns(layout: Layout, options: ReadOptions, default_mark: str | None) -> Selection:
    """Resolve the requested columns, and detect a time column if none is named."""
    column_count = max(len(row.cells) for row in layout.samples)
    indices = resolve_columns(options.requested_columns, layout.names, column_count)
    signal_indices, time_indices = indices[: len(options.columns)], indices[len(options.columns) :]
    if options.time is None and options.detect_time:
        time_indices = _detect_time_columns(layout, signal_indices)
    cells = (cell for row in layout.samples for cell in row.cells)
    mark = options.decimal or infer_decimal_mark(cells, default_mark)
    return Selection(layout, signal_indices, time_indices, mark)


def _detect_time_columns(layout: Layout, signal_indices: list[int]) -> list[int]:
    """Return the first column of dates or times of day, or one named as time, or Unix times."""
    cells = next(row.cells for row in layout.samples if row.types == layout.schema)
    for index, cell in enumerate(cells):
        is_time = is_time_text(cell) or (index == 0 and is_compact_date(cell))
        if is_time and index not in signal_indices:
            is_date = ":" not in cell and not cell.isdigit()
            has_clock = is_date and any(map(_CLOCK_TIME.match, cells[index + 1 :][:1]))
            return [index, index + 1] if has_clock else [index]
    for index, (name, cell) in enumerate(zip(layout.names, cells)):
        if index not in signal_indices and cell and is_time_name(name):
            return [index]
    rows = [
        row.cells for row in layout.samples[:EPOCH_PREVIEW_LENGTH] if len(row.cells) >= len(cells)
    ]
    for index, column in enumerate(zip(*rows)):
        if index not in signal_indices and is_epoch_column(column):
            return [index]
    return []


def parse_cells(
    cells: Mapping[int, pa.Array | pa.ChunkedArray],
    line_numbers: Array,
    selection: Selection,
    options: ReadOptions,
) -> Columns:
    """Convert the selected columns to signals and times.

    Parameters
    ----------
    cells : mapping from column index to Arrow array
        Stripped text, or float64 where the parser has converted the column already.
    line_numbers : (T,) array
        The line of each sample.
    """
    layout = selection.layout

    def format_location(name: str, row_index: int) -> str:
        return f"Line {line_numbers[row_index]}, column {name!r}"

    def parse_column(index: int) -> Array:
        if pa.types.is_floating(cells[index].type):
            return np.asarray(cells[index])
        locate = partial(format_location, get_column_name(layout.names, index))
        text = cells[index].to_pylist()
        return parse_numbers(text, options.decimal, selection.decimal_mark, locate)

    times = None
    if selection.time_indices:
        index, *clock_indices = selection.time_indices
        times = cells[index].to_pandas().rename(get_column_name(layout.names, index))
        for clock_index in clock_indices:
            times = (times + " " + cells[clock_index].to_pandas()).rename(times.name)
        if layout.schema[index : index + 1] == (CellType.NUMBER,):
            try:
                times = pd.Series(parse_column(index), name=times.name)
            except InputError:
                # In a column that was only detected, an invalid cell must not reject the file.
                if options.time is not None:
                    raise
    return Columns(
        names=[get_column_name(layout.names, index) for index in selection.signal_indices],
        values=[parse_column(index) for index in selection.signal_indices],
        times=times,
        row_numbers=line_numbers,
        notes=[f"line {row} is read as units" for row in layout.unit_rows],
    )


def check_no_subtotals(rows: Iterable[Row], layout: Layout) -> None:
    """Reject a row labeled as a total, unless the first sample has such a label too."""
    if any(map(_SUBTOTAL_LABEL.fullmatch, layout.samples[0].cells)):
        return
    for row in rows:
        if any(map(_SUBTOTAL_LABEL.fullmatch, row.cells)):
            raise _build_total_error(row)


def check_no_final_total(last_row: Row, signals: Sequence[Array], layout: Layout) -> None:
    """Reject a last row that is labeled as a summary, or that holds the sum of every signal."""
    labels = set(filter(_SUMMARY_LABEL.fullmatch, last_row.cells)) - set(layout.samples[0].cells)
    is_sum = last_row.types != layout.schema and all(map(_ends_with_sum, signals))
    if labels or is_sum or has_row_label(last_row, layout.schema):
        raise _build_total_error(last_row)


def _ends_with_sum(values: Array) -> bool:
    summands = values[:-1][~np.isnan(values[:-1])]
    return bool(
        len(summands) >= _MIN_SUMMAND_COUNT
        and abs(values[-1]) > np.abs(summands).max()
        and np.isclose(values[-1], summands.sum(), rtol=1e-4, atol=0)
    )


def _build_total_error(row: Row) -> InputError:
    return InputError(f"Line {row} looks like a total or a note, not a sample. Remove it.")
