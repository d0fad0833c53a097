"""Delimited text: decode the file, find its delimiter and header, and pass the body to Arrow.

Only a preview of the file is inspected here. Every value comes from `delimited_body`.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from fileinput import hook_compressed
from itertools import dropwhile, islice
from pathlib import Path

import chardet

from switchid.cli.readers.cells import (
    Selection,
    check_no_final_total,
    check_no_subtotals,
    parse_cells,
    select_columns,
)
from switchid.cli.readers.columns import (
    Columns,
    ReadOptions,
    convert_parser_errors,
    find_name,
    is_time_name,
)
from switchid.cli.readers.delimited_body import (
    COMMENT_MARKER,
    NO_DELIMITER,
    WHITESPACE,
    Body,
    count_filled_cells,
    get_padding_characters,
    parse_body,
)
from switchid.cli.readers.header_detection import (
    PREVIEW_ROW_COUNT,
    SCHEMA_ROW_COUNT,
    Layout,
    Row,
    detect_layout,
)
from switchid.cli.readers.numbers import CellType, classify_cell
from switchid.core.errors import InputError

# A table of numbers has too few letters to distinguish one legacy code page from another.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Examining a whole large file would take nearly as long as parsing it.
_DETECTION_BYTES = 4 * 10**6
_HDF5_SIGNATURE = b"\x89HDF\r\n"
# One line, or several where a quoted cell (such as a wrapped name) continues with no number.
_RECORD = re.compile(rb'((?:[^"\n]+|(?<![^\n,;\t|])"[^"\n]*(?:\n(?![-+.\d])[^"\n]*)*"|")*+)\n?')
_EMPTY_ROW_CHARACTERS = ' \t\n,;|"'
# Loggers name a last column for remarks, and omit its cells.
_REMARK_NAME = re.compile(r"(comment|note|remark)s?", re.IGNORECASE)
_COUNTER_NAME = re.compile(r"[#ikn]|id|index|no\.?|row|sample|step", re.IGNORECASE)

type Preview = dict[int, str]


def read_delimited(path: Path, options: ReadOptions) -> Columns:
    """Return the requested columns of a text file, which may be compressed with gzip or bzip2."""
    data = _read_as_utf8(path, options.encoding)
    records = dropwhile(lambda pair: pair[0] < (options.header_row or 0), _iter_records(data))
    matches = dict(islice(records, PREVIEW_ROW_COUNT))
    preview = {number: match[1].decode().replace("\n", " ") for number, match in matches.items()}
    delimiter, selection = _detect_table(preview, options)
    layout = selection.layout
    first_line = layout.samples[0].line_number
    data = data[matches[first_line].start() : _find_end_of_table(data, delimiter)]
    body = Body(data, first_line, delimiter)
    # The search for one character is many times faster, and rules out most tables of numbers.
    if (b"l" in data and b"otal" in data) or (b"L" in data and b"OTAL" in data):
        labeled_lines = (pair for pair in body.iter_lines() if "total" in pair[1].lower())
        check_no_subtotals((_split_line(*pair, delimiter) for pair in labeled_lines), layout)
    cells, line_numbers = parse_body(body, selection)
    columns = parse_cells(cells, line_numbers, selection, options)
    last_line = int(line_numbers[-1])
    last_row = _split_line(last_line, body.get_line(last_line), delimiter)
    check_no_final_total(last_row, columns.values, layout)
    return columns


def _read_as_utf8(path: Path, encoding: str | None) -> bytes:
    """Return the text of `path` in UTF-8, with no byte-order mark and with LF line endings."""
    with convert_parser_errors("file"), hook_compressed(path, "rb") as file:
        content = file.read()
    if content.startswith(_HDF5_SIGNATURE):
        raise InputError("HDF5 files are not supported. Export the signals as CSV or Parquet.")
    if encoding is None:
        result = chardet.detect(content, max_bytes=_DETECTION_BYTES, include_encodings=_ENCODINGS)
        encoding = "utf-8" if result["encoding"] == "ascii" else result["encoding"]
    if encoding is None:
        raise InputError("This is not Unicode or Windows-1252 text. Give its --encoding.")
    try:
        if encoding != "utf-8" or not content.isascii():
            content = content.decode(encoding).removeprefix("\N{BYTE ORDER MARK}").encode()
    except UnicodeError as error:
        raise InputError(f"This is not {encoding} text ({error}). Give its --encoding.") from None
    except LookupError:
        raise InputError(f"--encoding: there is no text encoding {encoding!r}.") from None
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content


def _iter_records(data: bytes) -> Iterator[tuple[int, re.Match[bytes]]]:
    line_number = 1
    for match in _RECORD.finditer(data):
        yield line_number, match
        line_number += match[0].count(b"\n")
        if match.end() == len(data):
            return


def _find_end_of_table(data: bytes, delimiter: str) -> int:
    """Return the end of the last line that is not blank, bare delimiters or a comment."""
    end = len(data)
    while end > 0:
        start = data.rfind(b"\n", 0, end) + 1
        line = data[start:end].decode()
        if line.strip(_EMPTY_ROW_CHARACTERS + delimiter) and not COMMENT_MARKER.match(line):
            break
        end = start - 1
    return end


def _split_line(line_number: int, line: str, delimiter: str) -> Row:
    if delimiter == WHITESPACE:
        line = line.replace("\t", " ")
    line = line.strip(get_padding_characters(delimiter))
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"Line {line_number} is not delimited text: {error}.") from None
    return Row(line_number, [cell.strip() for cell in cells])


def _detect_table(preview: Preview, options: ReadOptions) -> tuple[str, Selection]:
    """Return the delimiter, and the selected columns under it."""
    delimiter = options.delimiter
    if delimiter is None:
        lines = [
            pair
            for pair in preview.items()
            if pair[1].strip(_EMPTY_ROW_CHARACTERS) and not COMMENT_MARKER.match(pair[1])
        ]
        lines = lines[len(lines) // 2 :][-SCHEMA_ROW_COUNT:]
        candidates = ("\t", ";", "|", ",", WHITESPACE)
        delimiter = next((c for c in candidates if _is_delimiter(c, lines)), NO_DELIMITER)
        line_types = {classify_cell(line.strip()) for _, line in lines}
        if delimiter == "," and line_types == {CellType.NUMBER}:
            return _resolve_comma(preview, options)
    return delimiter, _select_from_preview(preview, delimiter, options)


def _is_delimiter(candidate: str, lines: list[tuple[int, str]]) -> bool:
    """Return whether `candidate` splits at least half of `lines` into cells with a number."""

    def count_numbers(text: str) -> int:
        return list(map(classify_cell, re.split("[ \t]+", text))).count(CellType.NUMBER)

    def is_space_delimited(cells: list[str]) -> bool:
        # Columns aligned with both tabs and spaces, or decimal commas between spaces.
        has_number_list = any(count_numbers(cell) == len(cell.split()) > 1 for cell in cells)
        return candidate in "\t," and has_number_list and count_numbers(candidate.join(cells)) > 1

    rows = [_split_line(*pair, candidate) for pair in lines]
    split_count = sum(
        len(row.cells) > 1 and CellType.NUMBER in row.types and not is_space_delimited(row.cells)
        for row in rows
    )
    return 2 * split_count >= max(len(rows), 1)


def _resolve_comma(preview: Preview, options: ReadOptions) -> tuple[str, Selection]:
    """Decide whether rows such as 12,5 hold two integers or one number with a decimal comma."""
    if options.decimal != ",":
        try:
            selection = _select_from_preview(preview, ",", options)
        except InputError:
            if options.decimal or len(options.requested_columns) > 1:
                raise
        else:
            if selection.layout.header or options.decimal or selection.indices != [0]:
                return ",", selection
    selection = _select_from_preview(preview, NO_DELIMITER, options)
    if selection.layout.header is None and options.decimal is None:
        raise InputError(
            f"Line {selection.layout.samples[0]} could be one number or two. "
            "Give the decimal mark: --decimal . or --decimal ,"
        )
    return NO_DELIMITER, selection


def _select_from_preview(preview: Preview, delimiter: str, options: ReadOptions) -> Selection:
    rows = []
    for line_number, line in preview.items():
        line = line.strip(get_padding_characters(delimiter))
        marker = COMMENT_MARKER.match(line)
        content = line[marker.end() :] if marker else line
        if not content:
            continue
        row = _split_line(line_number, content, delimiter)
        if marker:
            row.is_comment = True
            # The marker may be a part of the first name, as in "%open".
            if find_name(options.requested_columns, marker[0] + row.cells[0]):
                row.cells[0] = marker[0] + row.cells[0]
        rows.append(row)
    layout = detect_layout(rows, options)
    if layout.header and _has_row_names(layout, preview, delimiter):
        layout = replace(layout, header=Row(layout.header.line_number, ["", *layout.names]))
    # Where semicolons delimit, the point in 1.234 is as likely to be a thousands separator.
    selection = select_columns(layout, options, None if delimiter == ";" else ".")
    _check_header_width(layout)
    return selection


def _has_row_names(layout: Layout, preview: Preview, delimiter: str) -> bool:
    """Return whether the header omits a first column of row names, as R's write.table does."""
    if any(len(row.cells) != len(layout.names) + 1 for row in layout.samples):
        return False
    if not any(row.cells[-1] for row in layout.samples):
        return False
    row_names = [row.cells[0] for row in layout.samples]
    line = preview[layout.samples[0].line_number]
    if line.startswith('"') and line.count('"') < 2 * len(layout.samples[0].cells):
        return len(set(row_names)) == len(row_names)
    # Unquoted, the missing name could be any, and a comma could be a decimal mark.
    return (
        delimiter != ","
        and row_names == [str(number + 1) for number in range(len(row_names))]
        and not (is_time_name(layout.names[0]) or _COUNTER_NAME.fullmatch(layout.names[0]))
    )


def _check_header_width(layout: Layout) -> None:
    if layout.header is None:
        return
    name_count = count_filled_cells(layout.names)
    unused_names = layout.names[max(len(row.cells) for row in layout.samples) : name_count]
    if name_count < len(layout.schema) or not all(map(_REMARK_NAME.fullmatch, unused_names)):
        raise InputError(
            f"The header on line {layout.header.line_number} has {name_count} names, and the rows "
            f"have {len(layout.schema)} values. Give each column one name and quote any cell that "
            "contains the delimiter, or pass --header-row 0 and give the columns by number."
        )
