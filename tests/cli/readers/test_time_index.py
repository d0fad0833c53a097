import numpy as np
import pandas as pd
import pytest

from switchid import InputError
from switchid.cli.readers import ReadOptions, read_table
from switchid.core.dataset import read_dataset

NAN = np.nan
# Five rows on seven samples.
TIMES_WITH_A_GAP = [
    [0, 0.1, 0.2, 0.5, 0.6],
    [100.02, 100.97, 102.03, 104.98, 106.01],
    [f"2024-03-10T0{hour}:00:00Z" for hour in (0, 1, 2, 5, 6)],
    ["2024-03-31 01:00+01:00", *(f"2024-03-31 0{hour}:00+02:00" for hour in (3, 4, 7, 8))],
    [f"2024-0{month}-01" for month in (1, 2, 3, 6, 7)],
    [f"{day}.01.2024" for day in (10, 11, 12, 15, 16)],
    [f"1/{day}/2024" for day in (10, 11, 12, 15, 16)],
    [f"12:00:0{second}.5" for second in (0, 1, 2, 5, 6)],
    [20240130, 20240131, 20240201, 20240204, 20240205],
    [202311, 202312, 202401, 202404, 202405],
    [200011, 200012, 200013, 200016, 200017],
    ["1/15/2024 11:00 PM", *(f"1/16/2024 {hour}:00 AM" for hour in (12, 1, 4, 5))],
    ["1954Q3", "1954Q4", "1955Q1", "1955Q4", "1956Q1"],
    ["23:58:00", "23:59:00", "00:00:00", "00:03:00", "00:04:00"],
    ["22:00", "23:00", "24:00", "27:00", "28:00"],
]


def format_table(times, values=None, name="t"):
    values = np.arange(len(times)) + 0.5 if values is None else values
    return f"{name},y\n" + "".join(f"{time},{value}\n" for time, value in zip(times, values))


def get_samples(table):
    """Return the output as a fit sees it: in time order, with NaN at the missing times."""
    return read_dataset(table.signals).y[:, 0]


@pytest.mark.parametrize("times", TIMES_WITH_A_GAP)
@pytest.mark.parametrize("time", ["t", None])
@pytest.mark.parametrize("direction", [1, -1])
def test_times_give_the_order_and_the_gaps(read_content, times, time, direction):
    values = [0.5, 1.5, 2.5, 3.5, 4.5][::direction]
    table = read_content(format_table(times[::direction], values), "y", time=time)
    assert table.signals["y"].tolist() == values
    np.testing.assert_array_equal(get_samples(table), [0.5, 1.5, 2.5, NAN, NAN, 3.5, 4.5])


INVALID_TIMES = [
    ([0, 1, 1, 2], "Line 4: the time repeats"),
    ([0, 1, 2, 3, 4, 6.5], "Line 7 comes 2.5 after"),
    ([0, 1, 2, 1e12], "Line 5 comes .* steps after"),
    ([0, 1, "", 3], "Line 4 has the time"),
    (["2024-01-01", "2024-01-02", "soon", "2024-01-04"], "Line 4 has the time 'soon'"),
    ([f"01/{1 + n % 12:02}/{2020 + n // 12}" for n in range(24)], "day could come first"),
    (["10:00", "11:00", "12:00", "01:00", "02:00"], "Line 5: the time is out of order"),
]


@pytest.mark.parametrize(("times", "message"), INVALID_TIMES)
def test_invalid_named_times_are_rejected(read_content, times, message):
    with pytest.raises(InputError, match=message):
        read_content(format_table(times), "y", time="t")


@pytest.mark.parametrize(
    "times",
    [
        *(times for times, _ in INVALID_TIMES),
        pytest.param([0, 1, "x", 3], id="text among numbers"),
        pytest.param([90, 70.5, 61.2, 55.3, 52.9], id="falling temperature"),
        pytest.param([100, 101, 102, 90, 91, 92], id="clock reset"),
        pytest.param(np.round(np.arange(50) / 80, 2), id="rounded"),
    ],
)
def test_invalid_detected_times_leave_the_rows_consecutive(read_content, times):
    table = read_content(format_table(times), "y")
    np.testing.assert_array_equal(get_samples(table), np.arange(len(times)) + 0.5)
    assert "no gaps are detected" in table.warnings[0]


def test_newest_first_rows_are_reversed_even_if_times_repeat(read_content):
    times = [f"2024-01-0{day}" for day in (3, 3, 2, 2, 1, 1)]
    table = read_content(format_table(times, range(6), name="day"), "y")
    assert get_samples(table).tolist() == [5, 4, 3, 2, 1, 0]


def test_noise_named_time_does_not_reverse_the_rows(read_content):
    table = read_content(format_table([9.1, 7.7, 8.3, 4.9, 1.3, 0.2], range(6), name="time"), "y")
    assert get_samples(table).tolist() == [0, 1, 2, 3, 4, 5]


def test_compact_dates_are_detected_under_any_name(read_content):
    table = read_content(format_table([20240201, 20240131, 20240130], range(3), name="d"), "y")
    assert get_samples(table).tolist() == [2, 1, 0]


DAYS = pd.date_range("2024-01-20", periods=30)
MONTHS = pd.date_range("2021-06-01", periods=30, freq="MS")
WEEKS = pd.date_range("2023-10-02", periods=30, freq="7D")
EPOCH_SECONDS = 1_700_000_000 + 60 * np.arange(30)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("d", MONTHS.strftime("%b %Y")),
        ("d", DAYS.strftime("%Y%m%d_020000")),
        ("d", [f"{day.year}年{day.month}月{day.day}日" for day in DAYS]),
        ("d", DAYS.strftime("%Y-%j")),
        ("d", DAYS.strftime("%y/%m/%d")),
        ("d", WEEKS.strftime("%G-W%V")),
        ("time", [f"{2.5 * step} ms" for step in range(30)]),
        ("logged", EPOCH_SECONDS),
        ("logged", EPOCH_SECONDS + 0.25),
        ("logged", EPOCH_SECONDS * 1000),
        ("logged", EPOCH_SECONDS * 10**9),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_detected_times_give_the_direction(read_content, name, times, direction):
    content = format_table(times[::direction], range(30)[::direction], name=name)
    assert get_samples(read_content(content, "y")).tolist() == list(range(30))


@pytest.mark.parametrize(
    "times",
    [
        DAYS.strftime("%d %B %Y").str.replace("January", "janvier").str.replace("February", "mars"),
        MONTHS.strftime("%b-%y"),
        [f"Q{1 + quarter % 4} {2010 + quarter // 4}" for quarter in range(30)],
    ],
)
def test_times_of_unknown_direction_are_rejected(read_content, times):
    content = format_table(times[::-1], name="d")
    with pytest.raises(InputError, match=r"'d' has times in an unsupported format.*--no-time"):
        read_content(content, "y")
    assert get_samples(read_content(content, "y", detect_time=False))[0] == 0.5


def test_unix_times_are_detected_in_a_binary_file(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, logged=EPOCH_SECONDS[::-1], y=np.arange(30.0)[::-1])
    assert get_samples(read_table(path, ReadOptions(["y"]))).tolist() == list(range(30))


def test_measurement_of_the_magnitude_of_unix_times_is_no_time(read_content, rng):
    table = read_content(format_table(1.5e9 + rng.permutation(30), name="frequency"), "y")
    assert table.sample_indices is None and not table.warnings


@pytest.mark.parametrize("time", ["t", None])
def test_shuffled_rows_are_sorted(read_content, time):
    order = [2, 0, 3, 1, 4]
    table = read_content(format_table(order, order), "y", time=time)
    assert get_samples(table).tolist() == [0, 1, 2, 3, 4]


def test_separate_date_and_time_columns_are_joined(read_content):
    content = "2024-01-02 00:01 1.5\n2024-01-02 00:00 2.5\n2024-01-01 23:58 3.5\n"
    np.testing.assert_array_equal(get_samples(read_content(content, "3")), [3.5, NAN, 2.5, 1.5])


@pytest.mark.parametrize(
    ("name", "options"), [("T", {}), ("depth", {}), ("t", {"detect_time": False})]
)
def test_other_decreasing_columns_do_not_reorder_the_rows(read_content, name, options):
    table = read_content(format_table([9, 8, 7, 5], name=name), "y", **options)
    assert get_samples(table).tolist() == [0.5, 1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    ("times", "expected"), [("01 34", [0, 1, NAN, 3, 4]), ("01 23", [0, 1, 2, 3])]
)
def test_times_decide_whether_an_empty_row_is_a_sample(read_content, times, expected):
    table = read_content(format_table(times, times), "y")
    np.testing.assert_array_equal(table.signals["y"], expected)
    np.testing.assert_array_equal(get_samples(table), expected)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
@pytest.mark.parametrize("time", ["day", None])
def test_stored_dates_give_gaps(tmp_path, suffix, time):
    days = pd.DatetimeIndex(["2024-01-01", "2024-01-02", "2024-01-04", "2024-01-05"], name="day")
    frame = pd.DataFrame({"y": [0.5, 1.5, 2.5, 3.5]}, days)
    path = tmp_path / f"a.{suffix}"
    (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(path)
    table = read_table(path, ReadOptions(["y"], time=time))
    np.testing.assert_array_equal(get_samples(table), [0.5, 1.5, NAN, 2.5, 3.5])
    assert table.time_step == 86400
