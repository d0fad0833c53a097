"""Excel workbooks. Cells are converted to text, so that sheets and text files share one layout."""

import datetime
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from switchid.cli.readers.cells import (
    Selection,
    check_no_final_total,
    check_no_subtotals,
    parse_cells,
    select_columns,
)
from switchid.cli.readers.columns import Columns, ReadOptions, convert_parser_errors, find_name
from switchid.cli.readers.header_detection import PREVIEW_ROW_COUNT, Row, detect_layout
from switchid.cli.readers.numbers import CellType
from switchid.core.errors import InputError


class _Sheet(NamedTuple):
    """The nonempty rows, and the address by (line, column index) of each formula with no result."""

    rows: list[Row]
    unevaluated_cells: dict[tuple[int, int], str]


def read_workbook(path: Path, options: ReadOptions) -> Columns:
    """Return the requested columns of the one sheet that has them."""
    sheets = _load_sheets(path, options.sheet)
    selections, errors = {}, []
    for title, sheet in sheets.items():
        rows = [row for row in sheet.rows if row.line_number >= (options.header_row or 0)]
        try:
            layout = detect_layout(rows[:PREVIEW_ROW_COUNT], options)
            selections[title] = select_columns(layout, options, ".")
        except InputError as error:
            errors.append(f"Sheet {title!r}: {error}")
    if not selections:
        raise InputError(" ".join(errors))
    if len(selections) > 1:
        raise InputError(
            f"The sheets {list(selections)} all have the columns. Select one with --sheet."
        )
    ((title, selection),) = selections.items()
    return _read_sheet(sheets[title], selection, options)


@contextmanager
def _open_workbook(path: Path, *, data_only: bool) -> Iterator[Any]:
    # pandas.read_excel would turn error cells, such as #DIV/0!, into missing values.
    from openpyxl import load_workbook

    with (
        convert_parser_errors("Excel workbook"),
        warnings.catch_warnings(action="ignore"),
        closing(load_workbook(path, read_only=True, data_only=data_only)) as workbook,
    ):
        for sheet in workbook.worksheets:
            # Some programs record the wrong dimensions, which would truncate the table.
            sheet.reset_dimensions()
        yield workbook


def _load_sheets(path: Path, requested_title: str | None) -> dict[str, _Sheet]:
    with _open_workbook(path, data_only=True) as workbook:
        titles = all_titles = [sheet.title for sheet in workbook.worksheets]
        if requested_title is not None:
            titles = [all_titles[index] for index in find_name(all_titles, requested_title)]
        if not titles:
            raise InputError(f"There is no sheet {requested_title!r}. The sheets are {all_titles}.")
        return {title: _load_sheet(workbook[title], path) for title in titles}


def _load_sheet(sheet: Any, path: Path) -> _Sheet:
    from openpyxl.cell.read_only import EMPTY_CELL

    values, valueless_cells = [], set()
    for cells in sheet.iter_rows():
        values.append([cell.value for cell in cells])
        # A formula whose stored result is the empty string has the data type "str".
        valueless_cells |= {
            (cell.row, cell.column - 1)
            for cell in cells
            if cell.value is None and cell is not EMPTY_CELL and cell.data_type != "str"
        }
    unevaluated_cells = {}
    if valueless_cells:
        with _open_workbook(path, data_only=False) as workbook:
            for cells in workbook[sheet.title].iter_rows():
                for cell in cells:
                    if cell.data_type == "f" and (cell.row, cell.column - 1) in valueless_cells:
                        unevaluated_cells[cell.row, cell.column - 1] = cell.coordinate
                        # A placeholder keeps the row a sample during header detection.
                        values[cell.row - 1][cell.column - 1] = 0
    return _Sheet(_format_rows(values, sheet.parent.epoch), unevaluated_cells)


def _format_rows(values: list[list[Any]], epoch: datetime.datetime) -> list[Row]:
    from openpyxl.utils.datetime import to_excel

    column_count = max(map(len, values), default=0)
    clock_indices = {
        index for row in values for index, v in enumerate(row) if isinstance(v, datetime.time)
    }
    rows = []
    for line_number, row in enumerate(values, 1):
        cells = [""] * column_count
        for index, value in enumerate(row):
            # In the format h:mm, a duration of 24 hours or more is loaded as a date in 1900.
            if index in clock_indices and getattr(value, "year", np.inf) <= epoch.year + 1:
                value = datetime.timedelta(days=to_excel(value, epoch))
            cells[index] = _format_cell(value)
        if any(cells):
            rows.append(Row(line_number, cells))
    return rows


def _format_cell(value: Any) -> str:
    if isinstance(value, float) and np.isfinite(value):
        # An integer mantissa has the same value under either decimal mark: 1.25 is 125e-2.
        sign, digits, exponent = Decimal(repr(value)).as_tuple()
        return f"{'-' if sign else ''}{''.join(map(str, digits))}e{exponent}"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds(), 3), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return "" if value is None else str(value).strip()


def _read_sheet(sheet: _Sheet, selection: Selection, options: ReadOptions) -> Columns:
    layout = selection.layout
    first_line = layout.samples[0].line_number
    required_indices = selection.signal_indices if options.time is None else selection.indices
    for (line_number, index), address in sheet.unevaluated_cells.items():
        if line_number >= first_line and index in required_indices:
            raise InputError(
                f"Cell {address} holds a formula with no stored result. "
                "Open the workbook in a spreadsheet program and save it, to calculate the result."
            )
    rows = [row for row in sheet.rows if row.line_number >= first_line]
    line_numbers = [row.line_number for row in rows]
    empty_lines = [line + 1 for line, next_line in pairwise(line_numbers) if next_line > line + 1]
    if empty_lines and options.time is None and not _has_key_column(rows, selection):
        raise InputError(
            f"Row {empty_lines[0]} is empty, which could be a missing sample or no sample. "
            "Write NaN in it, remove it, or name the time column with --time."
        )
    check_no_subtotals(rows, layout)
    cells = {index: pa.array([row.cells[index] for row in rows]) for index in selection.indices}
    columns = parse_cells(cells, np.array(line_numbers), selection, options)
    check_no_final_total(rows[-1], columns.values, layout)
    return columns


def _has_key_column(rows: Sequence[Row], selection: Selection) -> bool:
    """Return whether the first column is a date or a counter, which a missing sample would have."""
    schema = selection.layout.schema
    index = next(i for i, cell_type in enumerate(schema) if cell_type is not CellType.MISSING)
    if schema[index] is not CellType.NUMBER:
        return schema[index] is CellType.TIME
    counter = pd.to_numeric([row.cells[index] for row in rows], errors="coerce")
    return index not in selection.signal_indices and bool((np.diff(counter) > 0).all())
