"""Split the body of a delimited file into cells with Arrow's CSV parser, and validate its rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from switchid.cli.readers.cells import Selection
from switchid.cli.readers.header_detection import SCHEMA_ROW_COUNT
from switchid.cli.readers.numbers import MISSING_TOKENS, CellType, classify_cell
from switchid.core.errors import InputError
from switchid.core.types import Array

# Stands for any run of spaces and tabs.
WHITESPACE = " "
# The delimiter of a single column: a control character that text files do not contain.
NO_DELIMITER = "\N{INFORMATION SEPARATOR ONE}"
# A spreadsheet's error values start with "#" too.
COMMENT_MARKER = re.compile(r" *(?:#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?|NULL!|#+[,;\t])|%|//) *")

_NULL_VALUES = [*MISSING_TOKENS, *map(str.upper, MISSING_TOKENS), "NaN", "None"]


class Body:
    """The lines from the first sample on, with comments and padding removed.

    Attributes
    ----------
    data : bytes
        UTF-8 text with the original number of lines. Comments and blank lines are empty.
    line_numbers : array
        The line number in the file of each nonempty line.
    """

    def __init__(self, data: bytes, first_line: int, delimiter: str) -> None:
        self.delimiter = delimiter
        self._first_line = first_line
        if delimiter == NO_DELIMITER and (blank := re.search(rb"\n[ \t]*\n", data)):
            line_number = first_line + data.count(b"\n", 0, blank.end()) - 1
            raise InputError(
                f"Line {line_number} is blank, which in a single column could be a missing value "
                "or no sample. Write NaN there, or remove the line."
            )
        if delimiter == WHITESPACE:
            if _is_padded(data):
                data = b"\n".join([b" ".join(line.split()) for line in data.split(b"\n")])
        elif b" " in data or (delimiter != "\t" and b"\t" in data):
            padding = get_padding_characters(delimiter).encode()
            data = re.sub(b"\n[%b]+" % padding, b"\n", data).lstrip(padding)
            if b'"' in data:
                # Arrow recognizes a quote only as the first character of a cell.
                separator = delimiter.encode()
                data = re.sub(re.escape(separator) + b' +"', lambda _: separator + b'"', data)
        if any(marker in data for marker in b"#%/"):
            data = re.sub(f"\n{COMMENT_MARKER.pattern}.*".encode(), b"\n", data)
        self.data = data
        newlines = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        self._boundaries = np.concatenate(([-1], newlines, [len(data)]))
        self.line_numbers = first_line + np.flatnonzero(np.diff(self._boundaries) > 1)

    def get_line(self, line_number: int) -> str:
        start, stop = self._boundaries[line_number - self._first_line :][:2]
        return self.data[start + 1 : stop].decode()

    def iter_lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(self.data.decode().split("\n"), self._first_line)


def get_padding_characters(delimiter: str) -> str:
    """Return the characters that are ignored at the ends of a line."""
    return " " if delimiter == "\t" else " \t"


def _is_padded(data: bytes) -> bool:
    """Return whether `data` has whitespace other than single spaces between cells."""
    is_blank = np.frombuffer(data, np.uint8) <= ord(" ")
    return bool(
        b"\t" in data or is_blank[0] or is_blank[-1] or (is_blank[1:] & is_blank[:-1]).any()
    )


def count_filled_cells(cells: list[str]) -> int:
    """Return the number of cells, without trailing empty ones."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def parse_body(body: Body, selection: Selection) -> tuple[dict[int, pa.ChunkedArray], Array]:
    """Return the selected columns by index, and the line number of each row.

    Columns of plain numbers in a rectangular table come back as float64. Otherwise all come back
    as text, so that the caller can accept other notations or name the invalid cell.
    """
    layout = selection.layout
    numeric_indices = [i for i, type_ in enumerate(layout.schema) if type_ is CellType.NUMBER]
    min_count = len(layout.schema) if body.delimiter == WHITESPACE else numeric_indices[-1] + 1
    min_count = max(min_count, max(selection.signal_indices) + 1)
    if layout.header:
        max_count = max(min_count, count_filled_cells(layout.names))
    else:
        last_rows = layout.samples[-SCHEMA_ROW_COUNT:]
        max_count = max(min_count, min(len(row.cells) for row in last_rows))
    column_count = len(layout.samples[0].cells)

    if selection.decimal_mark is not None and column_count >= max(
        min_count, max(selection.indices) + 1
    ):
        types = dict.fromkeys(range(max_count, column_count), pa.null())
        types |= dict.fromkeys(selection.signal_indices, pa.float64())
        types |= {
            index: pa.float64() if index in numeric_indices else pa.string()
            for index in selection.time_indices
        }
        try:
            table = _read_csv(
                body.data, body.delimiter, column_count, types, selection.decimal_mark
            )
        except pa.ArrowException:
            pass  # The text pass below accepts the notation or names the line.
        else:
            if len(table) == len(body.line_numbers):
                return {
                    i: _trim_whitespace(table[str(i)]) for i in selection.indices
                }, body.line_numbers

    table, cell_counts = _read_ragged_rows(body, column_count)
    line_numbers = _locate_rows(table, body)
    filled_counts = np.zeros(len(table), np.int64)
    for count, column in enumerate(table.columns, 1):
        filled_counts[np.asarray(pc.not_equal(_trim_whitespace(column), ""))] = count
    is_invalid = (cell_counts < min_count) | (filled_counts > max_count)
    if is_invalid.any():
        index = is_invalid.argmax()
        line_number = line_numbers[index]
        raise InputError(
            f"Line {line_number}, {body.get_line(line_number)[:80]!r}, has {cell_counts[index]} "
            f"cells; expected {min_count if cell_counts[index] < min_count else max_count}. "
            "Mark each missing value, and quote any cell that contains the delimiter."
        )
    return {i: _trim_whitespace(table[str(i)]) for i in selection.indices}, line_numbers


def _read_csv(
    data: bytes,
    delimiter: str,
    column_count: int,
    types: Mapping[int, pa.DataType],
    decimal_mark: str = ".",
    handle_invalid_row: Callable[[arrow_csv.InvalidRow], str] | None = None,
) -> pa.Table:
    """Parse rows of `column_count` cells. Return the columns in `types`, named by their index."""
    return arrow_csv.read_csv(
        pa.py_buffer(data),
        arrow_csv.ReadOptions(
            use_threads=False,
            column_names=[str(index) for index in range(column_count)],
        ),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=b'"' in data,
            invalid_row_handler=handle_invalid_row,
        ),
        arrow_csv.ConvertOptions(
            column_types={str(index): data_type for index, data_type in types.items()},
            include_columns=[str(index) for index in types],
            null_values=_NULL_VALUES,
            decimal_point=decimal_mark,
        ),
    )


def _read_ragged_rows(body: Body, column_count: int) -> tuple[pa.Table, Array]:
    """Return every cell as text (null past the end of a row), and each row's cell count.

    Arrow reads one row length at a time, so the other lengths are collected and read afterward.
    """
    deferred_rows: dict[int, dict[int, str]] = defaultdict(dict)

    def defer_row(row: arrow_csv.InvalidRow) -> str:
        deferred_rows[row.actual_columns][row.number - 1] = row.text
        return "skip"

    def read_text_cells(data: bytes, count: int) -> pa.Table:
        types = dict.fromkeys(range(count), pa.string())
        try:
            return _read_csv(data, body.delimiter, count, types, handle_invalid_row=defer_row)
        except pa.ArrowException as error:
            raise InputError(f"A line is too long, or a quote is not closed: {error}") from None

    tables = [read_text_cells(body.data, column_count)]
    cell_counts = np.full(len(tables[0]) + sum(map(len, deferred_rows.values())), column_count)
    for count, rows in list(deferred_rows.items()):
        cell_counts[list(rows)] = count
        tables.append(read_text_cells("\n".join(rows.values()).encode(), count))
    row_indices = np.concatenate([np.flatnonzero(cell_counts == t.num_columns) for t in tables])
    table = pa.concat_tables(tables, promote_options="default")
    return table.take(np.argsort(row_indices, kind="stable")), cell_counts


def _locate_rows(table: pa.Table, body: Body) -> Array:
    """Return the first line of each row. Reject a quoted cell that spans lines of numbers."""
    if len(table) == len(body.line_numbers):
        return body.line_numbers
    columns = [column.fill_null("") for column in table.columns]
    break_counts = np.asarray(
        reduce(pc.add, (pc.count_substring_regex(column, "\n+") for column in columns))
    )
    line_numbers = body.line_numbers[np.arange(len(table)) + break_counts.cumsum() - break_counts]
    for row_index in np.flatnonzero(break_counts):
        for column in columns:
            continuation = column[row_index].as_py().partition("\n")[2]
            parts = continuation.replace("\n", body.delimiter).split(body.delimiter)
            if any(classify_cell(part.strip()) is CellType.NUMBER for part in parts):
                raise InputError(
                    f"Line {line_numbers[row_index]} opens a quote that spans later rows."
                )
    return line_numbers


def _trim_whitespace(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type):
        return column
    return pc.utf8_trim_whitespace(column.fill_null(""))
