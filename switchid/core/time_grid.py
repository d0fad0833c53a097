"""The mapping between the rows of a table and the uniformly spaced samples of a model.

A *row* is a position in the user's data. A *sample* is a time step. Rows may be in any order, and
a sample without a row is missing. This module does not import torch.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from switchid.core.calendars import SETTINGS, Calendar, fit_calendar
from switchid.core.errors import InputError
from switchid.core.time_parsing import ParsedTimes, parse_times
from switchid.core.types import Array

type RowFormatter = Callable[[int], str]

RESET_ADVICE = "To read the rows as consecutive samples, call .reset_index(drop=True)."
# Estimated steps within this relative difference are the same sampling interval.
_STEP_TOLERANCE = 0.05
# With fewer rows, a gap can be mistaken for the step.
_MIN_ROWS_FOR_STEP = 5


class _Timeline(NamedTuple):
    """Times in increasing order, with their calendar."""

    times: pd.Index
    calendar: Calendar
    restore_labels: Callable[[pd.Index], pd.Index]


@dataclass(frozen=True, eq=False)
class TimeGrid:
    """The sample grid of one record.

    Attributes
    ----------
    labels : Index
        The time of each row, as given.
    sample_count : int
    sample_indices : (rows,) or None
        The sample of each row. None if row i is sample i.
    interpretation : int or None
        Which result of `parse_times` applies. None if the order of day and month is unknown.
    """

    labels: pd.Index
    sample_count: int
    sample_indices: Array | None = None
    interpretation: int | None = 0

    def __getstate__(self) -> dict[str, object]:
        # The cached timeline holds closures.
        return {name: value for name, value in vars(self).items() if name != "_timeline"}

    @property
    def positions(self) -> Array:
        """The (rows,) sample index of each row."""
        return np.arange(self.sample_count) if self.sample_indices is None else self.sample_indices

    @cached_property
    def _timeline(self) -> _Timeline:
        times, restore_labels = parse_times(self.labels)[self.interpretation or 0]
        if self.sample_indices is not None:
            times = times[np.argsort(self.sample_indices)]
        return _Timeline(times, fit_calendar(times), restore_labels)

    @property
    def step(self) -> float | None:
        """The sampling interval, in seconds for dates and durations; None for a single row."""
        return self._timeline.calendar.step if len(self.labels) > 1 else None

    def expand_rows(self, values: Array, fill_value: float = np.nan) -> Array:
        """Arrange (rows, ...) `values` as (samples, ...), with `fill_value` for absent samples."""
        if self.sample_indices is None:
            return values
        expanded = np.full((self.sample_count, *values.shape[1:]), fill_value, values.dtype)
        expanded[self.sample_indices] = values
        return expanded

    def build_index(self) -> pd.Index:
        """Return the time of every sample, or sample numbers if the dates are ambiguous."""
        if self.interpretation is None:
            return pd.RangeIndex(self.sample_count)
        times, calendar, _ = self._timeline
        if len(times) < self.sample_count:
            present = np.sort(self.positions)
            absent = np.setdiff1d(np.arange(self.sample_count), present, assume_unique=True)
            preceding = np.searchsorted(present, absent) - 1
            times = times.append(calendar.shift_times(preceding, absent - present[preceding]))
            times = times[np.argsort(np.concatenate((present, absent)))]
        return times.rename(self.labels.name)

    def continue_index(self, steps: int) -> pd.Index:
        """Return the times of the `steps` samples after the last one."""
        labels = self.labels
        if self.interpretation is None:
            return pd.RangeIndex(self.sample_count, self.sample_count + steps, name=labels.name)
        if isinstance(labels, pd.RangeIndex) and labels.step > 0 and len(labels) > 1:
            start = labels[-1] + labels.step
            return pd.RangeIndex(start, start + steps * labels.step, labels.step, name=labels.name)
        if isinstance(labels, pd.DatetimeIndex) and labels.freq is not None and labels.freq.n > 0:
            return pd.date_range(
                labels[-1], periods=steps + 1, freq=labels.freq, name=labels.name, unit=labels.unit
            )[1:]
        times, calendar, restore_labels = self._timeline
        future = calendar.shift_times(np.full(steps, len(times) - 1), np.arange(1, steps + 1))
        return pd.Index(restore_labels(future)).rename(labels.name)


def build_time_grid(
    times: pd.Index | pd.Series | Array, format_row: RowFormatter, advice: str
) -> TimeGrid:
    """Place rows on a uniform sample grid.

    Parameters
    ----------
    times : (rows,)
        Numbers, timestamps, dates, durations, periods or their text, in any order.
    format_row : callable
        Names a row in an error message, such as "Line 4".
    advice : str
        The last sentence of an error message: how to ignore the times.

    Raises
    ------
    InputError
        If a time is missing, invalid, repeated, ambiguous or off the grid.
    """
    labels = times if isinstance(times, pd.Index) else pd.Index(times)
    if _get_uniform_step(labels) is not None:
        return TimeGrid(labels, len(labels))
    return _fit_grid(labels, parse_times(labels), format_row, advice)


def read_index_grid(index: pd.Index, argument: str) -> TimeGrid | None:
    """Return the grid of the pandas `index` of `argument`, or None if its labels are not times."""
    labels = _select_time_level(index)
    if labels is None:
        return None
    if _get_uniform_step(labels) is not None:
        return TimeGrid(labels, len(labels))
    interpretations = parse_times(labels)
    if labels.dtype.kind not in "iufmM" and not _has_times(interpretations):
        return None
    is_row_numbers = labels.dtype.kind in "iu" and labels.name is None
    if is_row_numbers and not labels.is_monotonic_increasing and labels.is_unique:
        # sort_values("time") leaves such an index on rows that are already in time order.
        raise InputError(
            f"{argument} has an unnamed integer index that is not increasing, so the time order is "
            f"ambiguous. If the index is the time, call .sort_index(). {RESET_ADVICE}"
        )
    return _fit_grid(labels, interpretations, lambda row: f"Row {row} of {argument}", RESET_ADVICE)


def locate_future_rows(past: TimeGrid | None, index: pd.Index, argument: str) -> Array:
    """Return the sample of each row of future data, where 0 is the sample right after `past`.

    If the two indexes are not comparable, the earliest row is sample 0. pandas' default index
    carries no times, so its rows always follow `past`.
    """
    labels = _select_time_level(index)
    if labels is None or _is_default_index(labels):
        return np.arange(len(index))
    if past is not None and labels.equals(past.continue_index(len(labels))):
        return np.arange(len(index))
    joined = None if past is None else _join_labels(past.labels, labels)
    if past is None or joined is None:
        grid = read_index_grid(labels, argument)
        return np.arange(len(index)) if grid is None else grid.positions
    row_count = len(past.labels)

    def format_row(row: int) -> str:
        if row < row_count:
            return f"Row {row} of the past data"
        return f"Row {row - row_count} of {argument}"

    grid = build_time_grid(joined, format_row, RESET_ADVICE)
    if row_count >= _MIN_ROWS_FOR_STEP and not is_same_step(past.step, grid.step):
        raise InputError(
            f"{argument} has a sampling interval of {grid.step:.6g}, and the past data have "
            f"{past.step:.6g}. Resample {argument}. {RESET_ADVICE}"
        )
    return grid.positions[row_count:] - grid.positions[:row_count].max() - 1


def is_same_step(first: float | None, second: float | None) -> bool:
    """Return whether two sampling intervals agree. An unknown interval agrees with any."""
    return not first or not second or math.isclose(first, second, rel_tol=_STEP_TOLERANCE)


def check_equal_steps(grids: Sequence[TimeGrid | None]) -> None:
    """Reject records whose time indexes have different sampling intervals."""
    candidates = {
        record: grid
        for record, grid in enumerate(grids)
        if grid and len(grid.labels) >= _MIN_ROWS_FOR_STEP and not _is_default_index(grid.labels)
    }
    steps = {_get_uniform_step(grid.labels) for grid in candidates.values()}
    if len(steps) == 1 and None not in steps:
        return
    references: dict[bool, tuple[int, float | None]] = {}
    for record, grid in candidates.items():
        # Numbers have no unit, so they are compared only with numbers.
        is_numeric = grid.labels.dtype.kind in "iuf"
        reference, step = references.setdefault(is_numeric, (record, grid.step))
        if not is_same_step(step, grid.step):
            unit = "" if is_numeric else " s"
            raise InputError(
                f"Record {reference} has a sampling interval of {step:.6g}{unit}, and record "
                f"{record} has {grid.step:.6g}{unit}. Resample to one interval. {RESET_ADVICE}"
            )


def is_monotonic(values: pd.Index | Array) -> bool:
    """Return whether `values` never increase or never decrease."""
    index = pd.Index(values)
    return bool(index.is_monotonic_increasing or index.is_monotonic_decreasing)


def _is_default_index(labels: pd.Index) -> bool:
    return labels.name is None and labels.equals(pd.RangeIndex(len(labels)))


def _get_uniform_step(labels: pd.Index) -> Hashable | None:
    """Return a key for the step if `labels` increase by a constant one. This is the fast path."""
    if isinstance(labels, pd.RangeIndex):
        return labels.step if labels.step > 0 else None
    if isinstance(labels, pd.DatetimeIndex | pd.TimedeltaIndex) and labels.freq is not None:
        return labels.freq if labels.freq.n > 0 else None
    if isinstance(labels, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex):
        values = labels.asi8
    elif isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "if":
        values = labels.to_numpy()
    else:
        return None
    if len(values) < 3 or not values[0] < values[1] < values[-1] < np.inf:
        return None
    intervals = np.diff(values)
    # The tolerance covers the rounding of float times.
    return (labels.dtype, intervals[0]) if intervals.max() <= 1.001 * intervals.min() else None


def _has_times(interpretations: list[ParsedTimes]) -> bool:
    return any(parsed.valid_mask.mean() > 0.5 for parsed in interpretations)


def _select_time_level(index: pd.Index) -> pd.Index | None:
    """Return `index`, or the level of a MultiIndex that holds the times, or None."""
    if not isinstance(index, pd.MultiIndex):
        return index
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    levels = [level for level in levels if level.nunique() > 1] or levels[-1:]
    for level in levels:
        if level.dtype.kind in "mM" or level.inferred_type in ("period", "date"):
            return level
    # Several numeric levels, such as year and quarter, are parts of one time.
    if len(levels) > 1 and all(level.dtype.kind in "iuf" for level in levels):
        return None
    return levels[-1]


def _join_labels(past: pd.Index, future: pd.Index) -> pd.Index | None:
    """Concatenate two indexes, or return None if their times are not comparable."""
    interpretations = parse_times(past), parse_times(future)
    if not all(map(_has_times, interpretations)):
        return None
    if past.dtype == future.dtype:
        return past.append(future)
    first, second = (parsed[0].times for parsed in interpretations)
    if isinstance(first, pd.DatetimeIndex) and isinstance(second, pd.DatetimeIndex):
        if (first.tz is None) != (second.tz is None):
            return first.tz_localize(None).append(second.tz_localize(None))
        return first.append(second if first.tz is None else second.tz_convert(first.tz))
    kinds = {first.dtype.kind, second.dtype.kind}
    return first.append(second) if kinds <= {"i", "f"} or kinds == {"m"} else None


def _fit_grid(
    labels: pd.Index, interpretations: list[ParsedTimes], format_row: RowFormatter, advice: str
) -> TimeGrid:
    valid = [index for index, parsed in enumerate(interpretations) if parsed.valid_mask.all()]
    if not valid:
        row = max(int(parsed.valid_mask.argmin()) for parsed in interpretations)
        raise InputError(
            f"{format_row(row)} has the time {str(labels[row])[:60]!r}. Every row needs a number, "
            f"or a date or time of day in one format, such as 2024-01-31 12:00:00. {advice}"
        )
    # Rows in time order are evidence for the order of the date fields.
    valid = [index for index in valid if is_monotonic(interpretations[index].times)] or valid
    candidates, errors = {}, []
    for index in valid:
        try:
            candidates[index] = _locate_rows(interpretations[index].times, format_row, advice)
        except InputError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    (interpretation, positions), *alternatives = candidates.items()
    if any(not np.array_equal(positions, other) for _, other in alternatives):
        raise InputError(
            f"{format_row(0)} has the date {labels[0]!r}, and the day could come first or the "
            f"month could. Write dates as 2024-01-31. {advice}"
        )
    is_identity = np.array_equal(positions, np.arange(len(positions)))
    return TimeGrid(
        labels,
        int(positions.max()) + 1,
        None if is_identity else positions,
        None if alternatives else interpretation,
    )


def _locate_rows(times: pd.Index, format_row: RowFormatter, advice: str) -> Array:
    """Return the (rows,) sample index of each of the valid `times`."""
    order = times.argsort(kind="stable")
    sorted_times = times if times.is_monotonic_increasing else times[order]

    def format_pair(interval: int) -> tuple[str, str]:
        earlier = format_row(int(order[interval]))
        return format_row(int(order[interval + 1])), earlier[0].lower() + earlier[1:]

    repeats = np.flatnonzero(sorted_times[1:] == sorted_times[:-1])
    if len(repeats):
        later, earlier = format_pair(repeats[0])
        raise InputError(
            f"{later}: the time repeats that of {earlier} ({sorted_times[repeats[0]]}). Remove "
            f"duplicates, or pass separate recordings as separate records. {advice}"
        )
    intervals, step, _ = fit_calendar(sorted_times)
    step_counts = np.maximum(np.rint(intervals), 1)
    off_grid = np.flatnonzero(~(np.abs(intervals - step_counts) <= SETTINGS.max_jitter))
    if len(off_grid):
        later, earlier = format_pair(off_grid[0])
        unit = "" if times.dtype.kind in "if" else " s"
        raise InputError(
            f"{later} comes {intervals[off_grid[0]] * step:.6g}{unit} after {earlier}, which is "
            f"not a multiple of the step {step:.6g}{unit}. Resample to a constant step. {advice}"
        )
    if step_counts.sum() > SETTINGS.max_samples_per_row * len(times):
        later, earlier = format_pair(int(step_counts.argmax()))
        raise InputError(
            f"{later} comes {step_counts.max():,.0f} steps after {earlier}, and there are only "
            f"{len(times):,} rows. Correct the time, or split the record there. {advice}"
        )
    positions = np.zeros(len(times), np.int64)
    positions[order[1:]] = np.cumsum(step_counts.astype(np.int64))
    return positions
