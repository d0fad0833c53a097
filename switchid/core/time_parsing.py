"""Parsing of time labels into numbers, timestamps, durations or periods."""

import datetime
import re
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

# Dates written as one integer, by digit count.
_PACKED_DATE_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_CLOCK = re.compile(r"(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?: ?([AaPp])[Mm])?")
_QUARTER = re.compile(r"(\d{4})[- ]?[qQ]([1-4])")
_DURATION = re.compile(r"-?\d+ days?\b.*")
_DECIMAL_COMMA = re.compile(r"(:\d\d),(\d)")
_TWO_DIGIT_YEAR = re.compile(r"^(\d\d?([-./ ])(?:\d\d?|[A-Za-z]{3,})\2)\d\d\b(?!:)")
_SECONDS_PER_DAY = 86_400


class ParsedTimes(NamedTuple):
    """One interpretation of a column of time labels.

    Attributes
    ----------
    times : Index
        Numbers, timestamps, durations or periods; NaN or NaT where a label is invalid.
    restore_labels : callable
        Converts times back to the type of the labels. Text is not restored.
    """

    times: pd.Index
    restore_labels: Callable[[pd.Index], pd.Index] = pd.Index

    @property
    def valid_mask(self) -> np.ndarray:
        if self.times.dtype.kind == "f":
            return np.isfinite(self.times.to_numpy())
        return ~self.times.isna()


def parse_times(labels: pd.Index) -> list[ParsedTimes]:
    """Return the interpretations of `labels`: several if the order of the date fields is open."""
    if isinstance(labels, pd.CategoricalIndex):
        labels = pd.Index(np.asarray(labels))
    if isinstance(labels, pd.IntervalIndex):
        labels = labels.left
    if labels.dtype == object:
        labels = labels.infer_objects()
    if isinstance(labels, pd.PeriodIndex):
        if labels.freqstr == "D":  # as timestamps, these can be trading days
            return [ParsedTimes(labels.to_timestamp(), _convert_to_days)]
        return [ParsedTimes(labels)]
    if labels.dtype.kind in "iuf":
        return [_parse_numbers(labels)]
    if labels.dtype.kind == "m":
        return [ParsedTimes(pd.TimedeltaIndex(labels))]
    if labels.inferred_type == "date":
        return [ParsedTimes(pd.to_datetime(labels), attrgetter("date"))]
    if labels.dtype.kind == "M":
        return [ParsedTimes(pd.DatetimeIndex(labels))]
    if isinstance(labels[0], datetime.datetime):  # with several UTC offsets
        return [ParsedTimes(pd.to_datetime(labels, errors="coerce", utc=True))]
    return _parse_text(pd.Series(labels.to_flat_index()).astype(str).fillna("").str.strip())


def _convert_to_days(times: pd.DatetimeIndex) -> pd.PeriodIndex:
    return times.to_period("D")


def _parse_numbers(numbers: pd.Index) -> ParsedTimes:
    """Keep numbers unless all are dates such as 20240131, which jump at the end of a month."""
    if numbers.dtype.kind == "f" or numbers.hasnans:
        numbers = pd.Index(numbers.to_numpy(np.float64, na_value=np.nan))
    else:
        numbers = numbers.astype(np.int64)
    digits = f"{numbers[0]:.0f}"
    date_format = _PACKED_DATE_FORMATS.get(len(digits))
    if date_format and digits[:2] in ("19", "20") and (np.floor(numbers) == numbers).all():
        # A prefix rules out most plain numbers without formatting all of them.
        for values in (numbers[:100], numbers):
            text = values.map("{:.0f}".format)
            dates = pd.to_datetime(text, format=date_format, errors="coerce")
            # pandas also accepts a field with a missing digit, so require an exact round trip.
            if not (dates.strftime(date_format) == text).all():
                return ParsedTimes(numbers)
        return ParsedTimes(dates, lambda times: times.strftime(date_format).astype(np.int64))
    return ParsedTimes(numbers)


def _parse_text(text: pd.Series) -> list[ParsedTimes]:
    first = text[0]
    if _QUARTER.fullmatch(first):
        quarters = text.str.replace(f"^{_QUARTER.pattern}$", r"\1Q\2", regex=True)
        quarters = quarters.where(text.str.fullmatch(_QUARTER.pattern))
        return [ParsedTimes(pd.PeriodIndex(quarters, freq="Q"))]
    if _CLOCK.fullmatch(first):
        return [ParsedTimes(_parse_clock_times(text))]
    if _DURATION.fullmatch(first):
        return [ParsedTimes(pd.TimedeltaIndex(pd.to_timedelta(text, errors="coerce")))]
    if re.fullmatch(r"-?\d+(\.\d*)?", first):
        return [_parse_numbers(pd.Index(pd.to_numeric(text, errors="coerce")))]
    if _DECIMAL_COMMA.search(first):
        text = text.str.replace(_DECIMAL_COMMA.pattern, r"\1.\2", regex=True)
    has_offset = re.search(r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d:?(\d\d)?)$", first)
    interpretations = []
    for date_format in _guess_date_formats(text[0]):
        dates = pd.DatetimeIndex(
            pd.to_datetime(text, format=date_format, errors="coerce", utc=True)
        )
        interpretations.append(ParsedTimes(dates if has_offset else dates.tz_localize(None)))
    return interpretations


def _guess_date_formats(label: str) -> list[str]:
    """Return the `strptime` formats that `label` could have."""
    if month_and_year := re.fullmatch(r"[A-Za-z]{3,}([- ])\d{4}", label):
        return [f"{code}{month_and_year[1]}%Y" for code in ("%b", "%B")]
    starts_with_year = re.match(r"\d{4}\D", label)
    if starts_with_year and not re.search(r"(?i)[AP]M|UTC", label):
        return ["ISO8601"]
    # pandas recognizes a 12-hour clock only in a morning time, and a year only with four digits.
    label = re.sub(r"(?i)\d+(:[\d:.]+ ?)[AP]M", r"01\1AM", label)
    label, has_short_year = _TWO_DIGIT_YEAR.subn(r"\g<1>2000", label)
    day_first_flags = [False] if starts_with_year else [False, True]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(label, dayfirst=flag) for flag in day_first_flags}
    formats = {guess for guess in guesses if guess and "%y" in guess.lower()}
    if has_short_year:
        formats = {date_format.replace("%Y", "%y") for date_format in formats}
        formats |= {re.sub(r"^%[dm](.)%[dm](.)%y", r"%y\1%m\2%d", each) for each in formats}
    if "may" in label.lower():  # both the name of the month and its abbreviation
        formats = {re.sub("%[bB]", code, each) for each in formats for code in ("%b", "%B")}
    return sorted(formats) or ["ISO8601"]


def _parse_clock_times(text: pd.Series) -> pd.TimedeltaIndex:
    """Parse times of day, or durations in the same notation, and unwrap them at midnight."""
    fields = text.str.extract(f"^{_CLOCK.pattern}$")
    hours, minutes = fields[0].astype(float), fields[1].astype(float)
    meridiem = fields[3].fillna("").str.lower()
    hours = hours.where(meridiem == "", hours % 12 + np.where(meridiem == "p", 12, 0))
    seconds = fields[2].fillna("0").str.replace(",", ".").astype(float)
    total = (
        (3600 * hours + 60 * minutes + seconds).where((minutes < 60) & (seconds < 61)).to_numpy()
    )
    if (total < _SECONDS_PER_DAY).all():
        # Most intervals give the direction of time. A jump of over half a day against that
        # direction crosses midnight; a long jump along it is a gap.
        intervals = np.diff(total)
        direction = -1 if (intervals < 0).sum() > (intervals > 0).sum() else 1
        crossings = np.cumsum(direction * intervals < -_SECONDS_PER_DAY / 2)
        days = direction * np.append(0, crossings)
        total = total + _SECONDS_PER_DAY * (days - days.min())
    return pd.to_timedelta(total, unit="s")
