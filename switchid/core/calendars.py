"""Sampling calendars: the rules that assign a sample index to a time, and a time to an index.

For increasing times t[i], a uniform grid of step h places row i at the sample index
``sum(round((t[j] - t[j-1]) / h) for j <= i)``. Rounding each interval, and not each time, tolerates
clock drift. Months, local days and trading days are uniform grids on their own ordinal numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from switchid.core.types import Array

_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
_SECONDS_PER_DAY = 86_400.0
_SECONDS_PER_MONTH = 365.25 / 12 * _SECONDS_PER_DAY


@dataclass(frozen=True)
class GridSettings:
    """Thresholds for inferring a sample grid from times."""

    # The fraction of a step by which an interval may differ from a whole number of steps.
    max_jitter: float = 0.3
    # More samples per row than this indicate a wrong time, or separate records.
    max_samples_per_row: int = 20
    # This quantile of the intervals is a single step, even if most intervals span a gap.
    step_quantile: float = 0.1
    # A weekend and a holiday move a monthly date by at most this many days.
    max_month_shift_days: int = 4
    # The longest regular closures of exchanges, at the Lunar New Year, in trading days.
    max_holiday_length: int = 7
    # Exchanges close on up to 21 of a year's 261 weekdays. More absences are missing data.
    max_holiday_fraction: float = 0.08
    # A weekend other than Saturday and Sunday must recur this often to rule out chance.
    min_custom_weekends: int = 8


SETTINGS = GridSettings()


class Calendar(NamedTuple):
    """A sample grid fitted to increasing times.

    Attributes
    ----------
    intervals : (rows - 1,)
        The distance between consecutive rows, in steps. It is fractional off the grid.
    step : float or None
        The sampling interval: in seconds for dates and durations, and None if unknown.
    shift_times : callable
        Maps (n,) row indices and (n,) step counts to the times that many steps after those rows.
    """

    intervals: Array
    step: float | None
    shift_times: Callable[[Array, Array], pd.Index]


def fit_calendar(times: pd.Index) -> Calendar:
    """Infer the calendar of strictly increasing numbers, timestamps, durations or periods."""
    if isinstance(times, pd.PeriodIndex):
        return _fit_periods(times)
    if isinstance(times, pd.DatetimeIndex):
        return _fit_timestamps(times)
    if isinstance(times, pd.TimedeltaIndex):
        return _fit_elapsed_time(times)
    values = times.to_numpy()
    default_step = times.step if isinstance(times, pd.RangeIndex) else 1
    intervals, step = _fit_uniform_grid(values, default_step)

    def shift_times(rows: Array, counts: Array) -> pd.Index:
        offsets = counts * step
        if values.dtype.kind == "i":
            offsets = np.rint(offsets).astype(np.int64)
        return pd.Index(values[rows] + offsets)

    return Calendar(intervals, step, shift_times)


def _fit_uniform_grid(values: Array, default_step: float = 1) -> tuple[Array, float]:
    """Return the intervals of increasing `values` in steps, and the step."""
    intervals = np.diff(values).astype(np.float64)
    if not len(intervals):
        return intervals, default_step
    step = np.quantile(intervals, SETTINGS.step_quantile, method="lower")
    # The quantile is biased low under jitter, so the single steps are selected twice.
    for _ in range(2):
        step = intervals[intervals < 1.5 * step].mean()
    return intervals / step, float(step)


def _fit_periods(periods: pd.PeriodIndex) -> Calendar:
    multiple = periods.freq.n
    intervals, stride = _fit_uniform_grid(periods.asi8, multiple)
    # Twelve periods average out the lengths of the months.
    seconds = ((periods[0] + 12).start_time - periods[0].start_time).total_seconds() / 12

    def shift_times(rows: Array, counts: Array) -> pd.Index:
        ordinals = periods.asi8[rows] + np.rint(counts * stride).astype(np.int64)
        return pd.PeriodIndex.from_ordinals(ordinals, freq=periods.freq)

    return Calendar(intervals, seconds * stride / multiple, shift_times)


def _fit_elapsed_time(times: pd.DatetimeIndex | pd.TimedeltaIndex) -> Calendar:
    ticks_per_second = np.timedelta64(1, "s") / np.timedelta64(1, times.unit)
    default_step = _SECONDS_PER_DAY * ticks_per_second
    if isinstance(times.freq, pd.offsets.Tick):
        default_step = pd.Timedelta(times.freq).total_seconds() * ticks_per_second
    intervals, step = _fit_uniform_grid(times.asi8, default_step)

    def shift_times(rows: Array, counts: Array) -> pd.Index:
        return times[rows] + np.rint(counts * step).astype(f"timedelta64[{times.unit}]")

    return Calendar(intervals, step / ticks_per_second if len(times) > 1 else None, shift_times)


def _fit_timestamps(times: pd.DatetimeIndex) -> Calendar:
    local_times = times.tz_localize(None)
    calendar = (
        _fit_months(local_times) or _fit_half_months(local_times) or _fit_trading_days(local_times)
    )
    if calendar is None:
        if times.tz is None or not _follows_wall_clock(times, local_times):
            return _fit_elapsed_time(times)
        calendar = _fit_elapsed_time(local_times)

    def shift_times(rows: Array, counts: Array) -> pd.Index:
        shifted = calendar.shift_times(rows, counts).as_unit(times.unit)
        is_summer_time = np.ones(len(shifted), bool)
        return shifted.tz_localize(times.tz, ambiguous=is_summer_time, nonexistent="shift_forward")

    return calendar._replace(shift_times=shift_times)


def _follows_wall_clock(times: pd.DatetimeIndex, local_times: pd.DatetimeIndex) -> bool:
    """Return whether sampling follows local time across a daylight-saving change."""
    local, elapsed = (np.gcd.reduce(np.diff(each.asi8)) for each in (local_times, times))
    ticks_per_day = _DAY // np.timedelta64(1, times.unit)
    return bool(local > elapsed or local % ticks_per_day == 0)


def _fit_months(times: pd.DatetimeIndex) -> Calendar | None:
    """Fit monthly, quarterly or annual dates. Return None for any other times."""
    if len(times) < 2:
        return None
    spacing = np.diff(times.to_numpy()) / _DAY
    if spacing.min() < 28 - SETTINGS.max_month_shift_days:
        return None
    is_uniform = len(spacing) > 1 and np.ptp(spacing) == 0
    days = times.to_numpy().astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    if (is_uniform and spacing[0] % 7 == 0) or not np.diff(months).astype(int).all():
        return None
    find_dates = max(_list_month_anchors(times), key=lambda find: (find(months) == days).sum())
    max_shift = np.abs(find_dates(months) - days).astype(int).max()
    if max_shift > (0 if is_uniform else SETTINGS.max_month_shift_days):
        return None
    intervals, stride = _fit_uniform_grid(months.astype(np.int64))

    def shift_times(rows: Array, counts: Array) -> pd.Index:
        dates = find_dates(months[rows] + np.rint(counts * stride).astype(np.int64) * _MONTH)
        return times[rows] + (dates - days[rows])

    return Calendar(intervals, stride * _SECONDS_PER_MONTH, shift_times)


def _list_month_anchors(times: pd.DatetimeIndex) -> list[Callable[[Array], Array]]:
    """List rules that map months to dates, in order of preference."""

    def find_first_day(months: Array) -> Array:
        return months.astype("datetime64[D]")

    def find_last_day(months: Array) -> Array:
        return find_first_day(months + _MONTH) - _DAY

    day = np.bincount(times.day).argmax()
    week = np.bincount((times.day - 1) // 7).argmax()
    weekday = np.arange(7) == np.bincount(times.day_of_week).argmax()
    return [
        find_last_day,
        lambda months: np.minimum(find_first_day(months) + (day - 1) * _DAY, find_last_day(months)),
        lambda months: np.busday_offset(find_last_day(months), 0, "backward"),
        lambda months: np.busday_offset(find_first_day(months), 0, "forward"),
        lambda months: np.busday_offset(find_last_day(months), 0, "backward", weekday),
        lambda months: np.busday_offset(find_first_day(months), week, "forward", weekday),
    ]


def _fit_half_months(times: pd.DatetimeIndex) -> Calendar | None:
    """Fit two fixed dates a month, such as the 1st and the 15th. Return None for other times."""
    if len(times) < 4 or times[1] - times[0] < 13 * _DAY:
        return None
    # The 31st stands for the last day of any month.
    anchors, halves = np.unique(np.where(times.is_month_end, 31, times.day), return_inverse=True)
    if len(anchors) != 2 or not 14 <= anchors[1] - anchors[0] <= 16:
        return None
    days = times.to_numpy().astype("datetime64[D]")
    ordinals = 2 * days.astype("datetime64[M]").astype(np.int64) + halves

    def shift_times(rows: Array, counts: Array) -> pd.Index:
        month_numbers, half = np.divmod(ordinals[rows] + counts, 2)
        months = month_numbers.astype("datetime64[M]")
        dates = np.minimum(months + (anchors[half] - 1) * _DAY, months + _MONTH - _DAY)
        return times[rows] + (dates - days[rows])

    return Calendar(np.diff(ordinals).astype(np.float64), _SECONDS_PER_MONTH / 2, shift_times)


def _fit_trading_days(times: pd.DatetimeIndex) -> Calendar | None:
    """Fit daily data that skip every weekend. Return None for any other times."""
    # Within one working week, an absent weekend cannot be told from two missing days.
    if len(times) <= 5 or times[-1] - times[0] < (len(times) - 1) * _DAY:
        return None
    days = times.to_numpy().astype("datetime64[D]")
    spacing = np.diff(days).astype(np.int64)
    if spacing.min() != 1:
        return None
    weekday_counts = np.bincount(times.day_of_week, minlength=7)
    weekmask = weekday_counts > SETTINGS.max_holiday_fraction * weekday_counts.max()
    if not weekmask[5:].any():
        weekmask[:5] = True
    elif weekmask.sum() not in (5, 6) or spacing.sum() < 7 * SETTINGS.min_custom_weekends:
        return None
    # A rare extra session on a weekend is a sample too.
    intervals = np.busday_count(days[:-1] + _DAY, days[1:], weekmask) + 1
    is_holiday = intervals - 1 <= SETTINGS.max_holiday_length
    max_holidays = SETTINGS.max_holiday_length + SETTINGS.max_holiday_fraction * intervals.sum()
    if (intervals[is_holiday] - 1).sum() <= max_holidays:
        intervals[is_holiday] = 1

    def shift_times(rows: Array, counts: Array) -> pd.Index:
        dates = np.busday_offset(days[rows], counts, "backward", weekmask)
        return times[rows] + (dates - days[rows])

    return Calendar(intervals.astype(np.float64), _SECONDS_PER_DAY, shift_times)
