import datetime
import zipfile

import numpy as np
import openpyxl
import pytest

from switchid import InputError
from switchid.cli.readers import ReadOptions, read_table

from .sample_table import BY_NAME, BY_NUMBER, FRAME, VALUES

ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
TITLED_ROWS = [["Tank test"], [], ROWS[0], ["s", "V", "cm"], ROWS[1], [], *ROWS[2:]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.XLSX"


def save_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


@pytest.mark.parametrize(
    ("sheets", "options"),
    [
        ({"Run": [[None, *row] for row in ROWS]}, ReadOptions(BY_NAME)),
        ({"Notes": [["rig", "B"]], "Run": TITLED_ROWS}, ReadOptions(BY_NAME)),
        ({"Run": TITLED_ROWS}, ReadOptions(BY_NAME, header_row=3)),
        ({"Run": ROWS[1:]}, ReadOptions(BY_NUMBER)),
        ({"A": ROWS[:3], "B": ROWS}, ReadOptions(BY_NAME, sheet="b")),
        ({"Run": [*ROWS[:2], [1, "-1,5", "980,5"], *ROWS[3:]]}, ReadOptions(BY_NAME, decimal=",")),
        ({"Run": [[*ROWS[0], "x"], *([*row, "=1+1"] for row in ROWS[1:])]}, ReadOptions(BY_NAME)),
    ],
)
def test_every_layout_gives_the_clean_values(path, sheets, options):
    save_workbook(path, sheets)
    np.testing.assert_array_equal(read_table(path, options).signals, VALUES)


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"A": ROWS, "B": ROWS}, "Select one with --sheet"),
        ({"A": [*ROWS, [4, 1, "#REF!"]]}, "Line 6.*#REF!"),
        ({"A": [*ROWS, [], ROWS[1]]}, "Row 6 is empty"),
        ({"A": [*ROWS, ["Subtotal", 1, 2], ROWS[1]]}, "Line 6.* a total"),
        ({"A": [*ROWS, [4, 1, "=B6*2"]]}, "Cell C6 holds a formula with no stored result"),
        ({"A": [ROWS[0], ["=0", "=1", "=2"], ["=1", "=2", "=3"]]}, "Cell B2 holds a formula"),
    ],
)
def test_ambiguous_or_invalid_sheet_is_rejected(path, sheets, message):
    save_workbook(path, sheets)
    with pytest.raises(InputError, match=message):
        read_table(path, ReadOptions(BY_NAME))


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [('<c r="C6"><f>B6*2</f><v>2</v></c>', 2), ('<c r="C6" t="str"><f>""</f><v></v></c>', np.nan)],
)
def test_stored_result_of_a_formula_is_read(tmp_path, path, cell_xml, expected):
    # openpyxl cannot write a formula together with its result.
    save_workbook(tmp_path / "b.xlsx", {"A": [*ROWS, [4, 1, 777]]})
    with zipfile.ZipFile(tmp_path / "b.xlsx") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name).decode()
            target.writestr(name, content.replace('<c r="C6" t="n"><v>777</v></c>', cell_xml))
    np.testing.assert_equal(read_table(path, ReadOptions(["level"])).signals.iloc[-1, 0], expected)


@pytest.mark.parametrize("number_format", ["[h]:mm:ss", "h:mm:ss"])
def test_durations_continue_past_24_hours(path, number_format):
    workbook = openpyxl.Workbook()
    workbook.active.append(["elapsed", "y"])
    for hours in (0, 12, 24, 48, 60):
        workbook.active.append([datetime.timedelta(hours=hours), 1.5])
        workbook.active.cell(workbook.active.max_row, 1).number_format = number_format
    workbook.save(path)
    table = read_table(path, ReadOptions(["y"], time="elapsed"))
    assert (table.sample_indices.tolist(), table.time_step) == ([0, 1, 2, 4, 5], 12 * 3600)
