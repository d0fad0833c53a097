"""Times map to sample indices, and calendars continue past the last row."""

import datetime
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar

from switchid.core.dataset import interpolate_missing, read_dataset
from switchid.core.errors import InputError
from switchid.core.time_grid import read_index_grid

COUNT = 60
DAYS = pd.date_range("2024-01-20", periods=COUNT)
MONTHS = pd.date_range("2020-01-01", periods=COUNT, freq="MS")


def create_dates(start, frequency, zone=None):
    return pd.date_range(start, periods=COUNT, freq=frequency, tz=zone)


# Each of these has 60 consecutive samples.
INDEXES = {
    "integers": pd.Index(np.arange(COUNT), name="t"),
    "integer stride": pd.Index(10 * np.arange(COUNT) + 5, name="t"),
    "unsigned integers": pd.Index(np.arange(COUNT, dtype=np.uint8), name="t"),
    "nullable integers": pd.Index(np.arange(COUNT), dtype="Int64", name="t"),
    "floats": pd.Index(0.25 * np.arange(COUNT)),
    "durations": pd.timedelta_range("23h", periods=COUNT, freq="15min"),
    "milliseconds": create_dates("2024-01-01", "20ms"),
    "days": DAYS,
    "dates": pd.Index(DAYS.date),
    "categories": pd.CategoricalIndex(DAYS),
    "packed dates": pd.Index(DAYS.strftime("%Y%m%d").astype(int), name="day"),
    "daily periods": DAYS.to_period("D"),
    "weeks": create_dates("2024-01-01", "W"),
    "four weeks": create_dates("2024-01-01", "28D"),
    "thirty days": create_dates("2024-01-01", "30D"),
    "1st and 15th": create_dates("2024-01-01", "SMS"),
    "15th and month end": create_dates("2024-01-01", "SME"),
    "month starts": MONTHS,
    "15th of the month": MONTHS + pd.Timedelta(days=14, hours=12),
    "month ends": create_dates("2020-01-01", "ME"),
    "business month ends": create_dates("2020-01-01", "BME"),
    "third Fridays": create_dates("2020-01-01", "WOM-3FRI"),
    "quarter ends": create_dates("2000-01-01", "QE"),
    "years": create_dates("1950-01-01", "YS"),
    "quarterly periods": pd.period_range("2000Q1", periods=COUNT, freq="Q"),
    "every third monthly period": pd.period_range("2000-01", periods=3 * COUNT, freq="M")[::3],
    "hours into summer time": create_dates("2024-03-30", "h", "Europe/Berlin"),
    "hours into winter time": create_dates("2024-10-26", "h", "Europe/Berlin"),
    "local days over a clock change": create_dates("2024-03-01", "D", "Europe/Berlin"),
    "local days before a clock change": create_dates("2024-02-04", "D", "Europe/Berlin"),
    "local shifts": create_dates("2024-03-25", "8h").tz_localize("Europe/Berlin"),
}
each_index = pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
PRESENT = np.setdiff1d(np.arange(COUNT), [3, 17, 18, 19, 40])


def get_positions(index):
    return read_index_grid(index, "y").positions.tolist()


@each_index
def test_absent_times_are_gaps_in_any_row_order(index, rng):
    rows = rng.permutation(PRESENT)
    assert get_positions(index[rows]) == rows.tolist()


@each_index
@pytest.mark.parametrize("rows", [np.arange(55), PRESENT[:-5][::-1]], ids=["regular", "reversed"])
def test_index_without_a_frequency_continues(index, rows):
    labels = index[rows]
    if isinstance(labels, pd.DatetimeIndex | pd.TimedeltaIndex):
        labels = type(labels)(labels, freq=None)
    assert list(read_index_grid(labels, "y").continue_index(5)) == list(index[55:])


@pytest.mark.parametrize("name", ["floats", "month ends", "hours into winter time"])
def test_sample_index_includes_absent_times(name):
    index = INDEXES[name]
    assert list(read_index_grid(index[PRESENT[::-1]], "y").build_index()) == list(index)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index(np.round(np.arange(COUNT) / 3, 2)),
        pd.Index(1000 * np.arange(COUNT) + np.random.default_rng(0).integers(100, size=COUNT)),
        DAYS.strftime("%Y-%m-%d"),
        DAYS.strftime("%d.%m.%Y"),
        DAYS.strftime("%m/%d/%Y"),
        MONTHS.strftime("%b %Y"),
        create_dates("2024-01-01 23:30", "min").strftime("%H:%M:%S"),
        create_dates("2024-01-01 23:30", "min").strftime("%I:%M %p"),
        pd.Index(create_dates("2024-01-01 23:30", "min").time),
        INDEXES["durations"].astype(str),
        INDEXES["quarterly periods"].astype(str),
        INDEXES["hours into winter time"].astype(str),
        pd.MultiIndex.from_product([["pump"], DAYS]),
    ],
    ids=lambda labels: str(labels[1]),
)
@pytest.mark.parametrize("direction", [1, -1])
def test_rounded_and_textual_times_lie_on_the_grid(labels, direction):
    rows = PRESENT[::direction]
    assert get_positions(labels[rows].set_names("t", level=0 if labels.nlevels > 1 else None)) == [
        *rows
    ]


def create_trading_days():
    holidays = USFederalHolidayCalendar().holidays("2023", "2024")
    return pd.bdate_range("2023-01-01", "2023-12-29").drop(holidays, errors="ignore")


def test_weekends_and_holidays_are_not_gaps():
    days = create_trading_days()
    assert get_positions(days) == list(range(len(days)))


def test_sunday_to_thursday_weeks_are_not_gaps():
    days = pd.bdate_range("2023", periods=COUNT, freq="C", weekmask="Sun Mon Tue Wed Thu")
    assert get_positions(pd.DatetimeIndex(days, freq=None)) == list(range(COUNT))


def test_extra_session_on_a_saturday_does_not_make_weekends_gaps():
    days = create_trading_days().union([pd.Timestamp("2023-02-04")])
    assert get_positions(days) == list(range(len(days)))


def test_trading_days_continue_on_monday():
    future = read_index_grid(create_trading_days(), "y").continue_index(6)
    assert list(future) == list(pd.bdate_range("2024-01-01", periods=6))


def test_absent_month_of_trading_days_is_a_gap():
    rows = np.r_[:20, 40:60]
    assert get_positions(pd.bdate_range("2023", periods=COUNT)[rows]) == rows.tolist()


def test_more_absent_weekdays_than_holidays_are_gaps(rng):
    rows = np.flatnonzero(np.r_[True, rng.random(1999) > 0.15])
    assert get_positions(pd.bdate_range("2015", periods=2000)[rows]) == rows.tolist()


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.Index([100]), 101),
        (pd.RangeIndex(100, 101), 101),
        (pd.PeriodIndex(["2020-03"], freq="M"), pd.Period("2020-04")),
        (pd.Index([datetime.date(2024, 2, 28)]), datetime.date(2024, 2, 29)),
        (pd.DatetimeIndex(["2024-01-15", "2024-02-15"]), pd.Timestamp("2024-03-15")),
        (pd.DatetimeIndex(["2024-07-01", "2024-08-01", "2024-09-01"]), pd.Timestamp("2024-10-01")),
    ],
)
def test_short_index_continues(index, expected):
    assert read_index_grid(index, "y").continue_index(1)[0] == expected


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["first", "second", "third"]),
        pd.Index(["May", "run 2", "run 3"]),
        pd.Index([True, False, True]),
        pd.MultiIndex.from_product([[2020, 2021], [1, 2, 3, 4]]),
    ],
)
def test_labels_that_are_not_times_have_no_grid(index):
    assert read_index_grid(index, "y") is None


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (pd.Index([0, 1, 2, 0, 1, 2]), "Row 3 of y: the time repeats that of row 0 of y"),
        (pd.MultiIndex.from_product([["a", "b"], DAYS]), "Row 60 of y: the time repeats"),
        (pd.MultiIndex.from_product([["a", "b"], range(3)]), "Row 3 of y: the time repeats"),
        (pd.Index([6.5, 4, 3, 2, 1, 0]), "Row 0 of y comes 2.5 after row 1 of y"),
        (pd.Index([0, 1, 2, 10**12]), "Row 3 of y comes .* steps after"),
        (pd.Index([0, 1, np.nan, 3]), "Row 2 of y has the time 'nan'"),
        (pd.Index([0, 1, 2, np.inf]), "Row 3 of y has the time 'inf'"),
        (DAYS.insert(0, pd.NaT), "Row 0 of y has the time 'NaT'"),
        (DAYS.astype(str).insert(COUNT, "Total"), "Row 60 of y has the time 'Total'"),
        (MONTHS.strftime("%d/%m/%Y")[:24], "the day could come first"),
        (pd.RangeIndex(9)[::-1], "time order is ambiguous.*sort_index"),
    ],
)
def test_times_that_fit_no_grid_are_rejected(index, message):
    with pytest.raises(InputError, match=message + r".*\.reset_index\(drop=True\)"):
        read_index_grid(index, "y")


def test_records_with_different_steps_are_rejected():
    y = pd.Series(np.ones(COUNT), create_dates("2024", "h"))
    with pytest.raises(InputError, match="3600 s, and record 1 has 7200 s"):
        read_dataset([y, y.iloc[::2]])


def test_locations_name_the_rows_of_the_user():
    dataset = read_dataset([np.ones(2), pd.Series(np.ones(4), DAYS[[4, 3, 1, 0]])])
    assert [dataset.format_location(sample) for sample in (1, 2, 4, 6)] == [
        "row 1 of record 0",
        "row 3 of record 1",
        "the absent time after row 2 of record 1",
        "row 0 of record 1",
    ]


def test_index_of_the_inputs_applies_to_plain_outputs_and_labels():
    dataset = read_dataset([3.0, 1.0, 0.0], pd.Series([30, 10, 0], DAYS[[3, 1, 0]]), [1, 0, 1])
    np.testing.assert_array_equal(dataset.y[:, 0], [0, 1, np.nan, 3])
    np.testing.assert_array_equal(dataset.u[:, 0], [0, 10, np.nan, 30])
    assert dataset.labels.tolist() == [1, 0, -1, 1]


def test_grid_pickles_after_use():
    grid = read_index_grid(MONTHS[PRESENT], "y")
    expected = grid.continue_index(3)
    assert pickle.loads(pickle.dumps(grid)).continue_index(3).equals(expected)


def test_interpolation_does_not_cross_records():
    signals = np.array([[0.0], [np.nan], [2.0], [np.nan], [np.nan], [100.0]])
    assert interpolate_missing(signals, [0, 4, 6])[:, 0].tolist() == [0, 1, 2, 2, 100, 100]


def test_time_grid_does_not_import_torch():
    code = "import sys, switchid.core.time_grid; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "date_format",
    [
        "%d.%m.%y",
        "%m/%d/%y %H:%M",
        "%y/%m/%d",
        "%d-%b-%y",
        "%d %b %Y",
        "%Y-%m-%d %I:%M %p",
        "%d.%m.%Y %H:%M:%S,000",
        "%Y-%m-%d %H:%M:%S UTC",
    ],
)
def test_date_formats_give_the_same_grid(date_format):
    rows = np.delete(np.arange(70), [7, 8, 40])
    labels = pd.date_range("2024-05-01 14:00", periods=70)[rows].strftime(date_format)
    np.testing.assert_array_equal(read_index_grid(labels, "y").positions, rows)
