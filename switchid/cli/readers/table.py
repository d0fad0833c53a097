"""Validate the columns that a reader returns, and index them by time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from switchid.cli.readers.columns import Columns, ReadOptions
from switchid.cli.readers.numbers import MISSING_TOKENS
from switchid.cli.readers.time_index import RowTimes, is_newest_first, locate_rows
from switchid.core.errors import InputError
from switchid.core.types import Array


@dataclass(frozen=True)
class Table:
    """One record.

    Attributes
    ----------
    signals : pandas.DataFrame
        The requested columns as float64, with the file's names and row order. A fit derives the
        time order and the gaps from the index.
    sample_indices : (rows,) array, optional
        The time step of each row; None if row i is time step i.
    times : pandas.Series, optional
        The cells of the --time column.
    time_step : float, optional
        The sampling interval, in seconds for dates and durations.
    notes, warnings : sequence of str
        What was read, and why a detected time column was not used.
    """

    signals: pd.DataFrame
    sample_indices: Array | None = None
    times: pd.Series | None = None
    time_step: float | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def build_table(columns: Columns, options: ReadOptions) -> Table:
    """Return the table of `columns`. Reject a column that is empty or holds an infinity."""
    for name, values in zip(columns.names, columns.values):
        if not np.isfinite(values).all():
            if np.isnan(values).all():
                raise InputError(f"Column {name!r} holds no numbers.")
            if np.isinf(values).any():
                location = columns.format_location(int(np.isinf(values).argmax()))
                raise InputError(
                    f"{location}, column {name!r} is infinite. Leave a missing value empty."
                )
    if columns.times is None:
        return _assemble_table(columns, None)
    is_detected = options.time is None
    is_timed = _find_timed_rows(columns, columns.times)
    timed_columns = columns if is_timed.all() else _select_rows(columns, is_timed)
    assert timed_columns.times is not None
    try:
        row_times = locate_rows(
            timed_columns.times, timed_columns.format_location, is_detected=is_detected
        )
    except InputError as error:
        if not is_detected:
            raise
        warning = f"Column {columns.times.name!r} gives no sample grid, so no gaps are detected."
        table = _assemble_consecutive_rows(columns, is_newest_first(columns.times))
        return replace(table, warnings=[f"{warning} {error}"])
    if not is_detected:
        return replace(_assemble_table(timed_columns, row_times), times=timed_columns.times)
    if not is_timed.all():
        intervals = np.diff(row_times.sample_indices)
        if np.array_equal(np.abs(intervals), np.diff(np.flatnonzero(is_timed))):
            # Each empty row stands for one missing sample, so it stays a row.
            return _assemble_consecutive_rows(columns, bool((intervals < 0).any()))
    return _assemble_table(timed_columns, row_times)


def _find_timed_rows(columns: Columns, times: pd.Series) -> Array:
    """Return the mask of rows that have a time or a value."""
    is_empty = np.logical_and.reduce([np.isnan(values) for values in columns.values])
    candidates = times[is_empty]
    is_missing = candidates.isna() | candidates.astype(str).str.lower().isin(MISSING_TOKENS)
    is_empty[is_empty] = is_missing.to_numpy()
    return ~is_empty


def _select_rows(columns: Columns, mask: Array) -> Columns:
    return replace(
        columns,
        values=[values[mask] for values in columns.values],
        times=None if columns.times is None else columns.times[mask].reset_index(drop=True),
        row_numbers=columns.row_numbers[mask],
    )


def _assemble_consecutive_rows(columns: Columns, is_reversed: bool) -> Table:
    if not is_reversed:
        return _assemble_table(columns, None)
    indices = np.arange(len(columns.row_numbers))[::-1]
    return _assemble_table(columns, RowTimes(pd.Index(indices, name="sample"), indices, None))


def _assemble_table(columns: Columns, row_times: RowTimes | None) -> Table:
    row_count = len(columns.row_numbers)
    notes = [f"{row_count:,} rows from {columns.format_location(0).lower()}", *columns.notes]
    signals = pd.DataFrame(np.stack(columns.values).T, columns=columns.names, copy=False)
    if row_times is None or columns.times is None:
        return Table(signals, notes=notes)
    labels, sample_indices, step = row_times
    notes.append(f"times from {columns.times.name!r}")
    if (np.diff(sample_indices) < 0).any():
        notes.append("the rows are sorted by time")
    if missing_count := sample_indices.max() + 1 - row_count:
        notes.append(f"{missing_count:,} more are missing")
    signals.index = labels
    return Table(signals, sample_indices, time_step=step, notes=notes)
