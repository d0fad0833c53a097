"""Locate the header and the first sample in the leading rows of a text file or a sheet.

The *schema* of a table is the most frequent sequence of cell types among the last of these rows.
Samples conform to it. Titles, metadata, names and units above the table do not.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest

from switchid.cli.readers.columns import ReadOptions, find_name, parse_column_number
from switchid.cli.readers.numbers import CellType, classify_cell
from switchid.core.errors import InputError

type Schema = tuple[CellType, ...]

# The table must start within this many rows, of which the last few determine the schema.
PREVIEW_ROW_COUNT = 1000
SCHEMA_ROW_COUNT = 20

# Text that is an invalid value rather than a unit: "~0.5", "about 12", "12 V", "#DIV/0!", "OVL".
_INVALID_VALUE = re.compile(
    r"\d[.,]\d|^(?!1/|10\^)\W*\d|[\s<>~=]\d+$|^#\w|^\W*(inf(inity)?|err(or)?|ovl?|over(flow|load)?"
    r"|bad|fault|fail(ed)?|invalid|missing|no ?data|timeout)\W*$",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r"[\[(].*[\])]|[-%]|.*[/°^].*|[mkuµn]?(s|m|g|V|A|N|W|K|Pa|Hz|bar)"
    r"|(?i:sec|second|min|volt|amp|ampere|deg|rad|rpm)s?"
)


@dataclass
class Row:
    """A nonblank row. A comment is never a sample, but it may be the header."""

    line_number: int
    cells: list[str]
    is_comment: bool = False

    @cached_property
    def types(self) -> Schema:
        """The type of each cell, without trailing missing values."""
        types = list(map(classify_cell, self.cells))
        while types and types[-1] is CellType.MISSING:
            types.pop()
        return tuple(types)

    def __str__(self) -> str:
        return f"{self.line_number}, {' | '.join(self.cells).strip(' |')[:80]!r},"


@dataclass(frozen=True)
class Layout:
    """The header (if any), the rows of units below it, and the samples within the preview."""

    schema: Schema
    header: Row | None
    unit_rows: list[Row]
    samples: list[Row]

    @property
    def names(self) -> list[str]:
        return self.header.cells if self.header else []


def detect_layout(rows: list[Row], options: ReadOptions) -> Layout:
    """Return the layout of the table in `rows`, which start at --header-row if it is given."""
    header = None
    if options.header_row:
        if not rows or rows[0].line_number != options.header_row:
            raise InputError(f"--header-row is {options.header_row}, but that line is empty.")
        header, *rows = rows
    schema = _infer_schema(rows)
    if options.header_row is None:
        header = _find_named_header(rows, schema, options) or _find_nearest_header(rows, schema)
    first_line = header.line_number + 1 if header else 1
    rows = [row for row in rows if row.line_number >= first_line and not row.is_comment]
    first_index = next(index for index, row in enumerate(rows) if _is_sample(row, schema))
    if header is None:
        return Layout(schema, None, [], rows[_skip_titles(rows, first_index, schema) :])
    start = _skip_units(rows[:first_index], schema)
    return Layout(schema, header, [row for row in rows[:start] if row.types], rows[start:])


def has_row_label(row: Row, schema: Schema) -> bool:
    """Return whether `row` starts with text where samples have none, as "Gain" or "Total" do."""
    if row.types[:1] != (CellType.TEXT,) or schema[0] is CellType.TEXT:
        return False
    # Oscilloscopes list their settings and values in two columns beside the first samples.
    is_setting = schema[:2] == (CellType.MISSING, CellType.MISSING) and any(row.cells[1:2])
    return not is_setting and not _INVALID_VALUE.search(row.cells[0])


def _infer_schema(rows: list[Row]) -> Schema:
    schemas = (row.types for row in reversed(rows) if not row.is_comment)
    counts = Counter(islice((s for s in schemas if CellType.NUMBER in s), SCHEMA_ROW_COUNT))
    if not counts:
        raise InputError("No rows of numbers were found.")
    return counts.most_common(1)[0][0]


def _get_value_cells(row: Row, schema: Schema) -> list[str]:
    """Return the cells of `row` in the numeric columns of `schema`."""
    pairs = zip_longest(row.cells, schema, fillvalue="")
    return [cell for cell, expected_type in pairs if expected_type is CellType.NUMBER]


def _is_sample(row: Row, schema: Schema) -> bool:
    value_types = set(map(classify_cell, _get_value_cells(row, schema)))
    return (
        not row.is_comment
        and CellType.NUMBER in row.types
        and value_types <= {CellType.NUMBER, CellType.MISSING}
        and CellType.NUMBER not in schema[len(row.cells) :]
        and not has_row_label(row, schema)
    )


def _is_descriptive(row: Row, schema: Schema) -> bool:
    """Return whether `row` holds names or units, as opposed to a sample with invalid values."""
    cells = [c for c in _get_value_cells(row, schema) if classify_cell(c) is not CellType.MISSING]
    if not cells and any(_get_value_cells(row, schema)):
        return False  # Every value is marked as missing.
    # "1" is the unit of a dimensionless quantity.
    words = [cell for cell in cells if cell != "1"]
    return (
        bool(row.types)
        and len(words) >= min(len(cells), 2)
        and not any(classify_cell(w) is CellType.NUMBER or _INVALID_VALUE.search(w) for w in words)
        and (CellType.TIME, CellType.TIME) not in zip(row.types, schema)
    )


def _find_named_header(rows: list[Row], schema: Schema, options: ReadOptions) -> Row | None:
    """Return the fullest row above the samples that contains every requested name."""
    names = [name for name in options.requested_columns if parse_column_number(name) is None]
    if not names:
        return None
    candidates: list[Row] = []
    for row in rows:
        if not _is_sample(row, schema):
            if all(find_name(row.cells, name) for name in names):
                candidates.append(row)
        elif candidates:
            break
    else:
        return None

    def rank_candidate(row: Row) -> tuple[bool, int]:
        return not row.is_comment, sum(map(bool, row.cells))

    header = max(candidates, key=rank_candidate)
    for other in candidates:
        if rank_candidate(other) == rank_candidate(header) and any(
            find_name(other.cells, name) != find_name(header.cells, name) for name in names
        ):
            raise InputError(
                f"Lines {header.line_number} and {other.line_number} could both be the header. "
                "Select one with --header-row."
            )
    return header


def _find_nearest_header(rows: list[Row], schema: Schema) -> Row | None:
    """Return the row closest to the first sample that names every numeric column."""
    # pandas writes its index as a first column without a name.
    has_index = schema[0] is CellType.NUMBER and schema.count(CellType.NUMBER) > 1
    full_rows = []
    for row in rows:
        if _is_sample(row, schema):
            break
        cells = _get_value_cells(row, schema)
        if row.is_comment or set(map(classify_cell, cells)) == {CellType.MISSING}:
            continue
        if CellType.TEXT in row.types and all(cells[int(has_index) :]):
            full_rows.append(row)
    text_rows = [
        row
        for row in full_rows
        if CellType.NUMBER not in map(classify_cell, _get_value_cells(row, schema))
    ]
    if not text_rows:
        # Instruments name their channels 1, 2, ...
        if full_rows and all(
            cell.isdigit() or classify_cell(cell) is not CellType.NUMBER
            for cell in full_rows[-1].cells
        ):
            return full_rows[-1]
        return None
    nearest = next(
        (row for row in reversed(text_rows) if _is_descriptive(row, schema)), text_rows[0]
    )
    for row in full_rows:
        names = [cell for cell in row.cells if cell]
        # `nearest` holds units if distinct names precede it. Two cells may be a key and its value.
        if row.line_number == nearest.line_number - 1 and len(set(names)) == len(names):
            return row if len(names) > 2 or any(map(_UNIT.fullmatch, nearest.cells)) else nearest
    return nearest


def _skip_units(rows: list[Row], schema: Schema) -> int:
    """Return the index at which samples start, among the rows from the header to a valid sample."""
    start = 0
    for index, row in enumerate(rows):
        if start and row.cells == rows[start - 1].cells:
            # Repeated text is an instrument's placeholder for a value, not a unit.
            return start - 1
        if _is_descriptive(row, schema):
            start = index + 1
        elif has_row_label(row, schema):
            raise _build_ambiguous_row_error(row)
        elif row.types:
            break
    return start


def _skip_titles(rows: list[Row], first_index: int, schema: Schema) -> int:
    """Return the index at which samples start in a table that has no header."""
    # pandas writes this header for a frame without column names.
    default_header = ["", *map(str, range(len(schema) - 1))]
    if rows[first_index].cells == default_header and schema[0] is CellType.NUMBER:
        raise _build_ambiguous_row_error(rows[first_index])
    for index in reversed(range(first_index)):
        types = rows[index].types
        if CellType.TEXT in types:
            if CellType.NUMBER in types and len(types) >= len(schema):
                raise _build_ambiguous_row_error(rows[index])
            return index + 1
    return 0


def _build_ambiguous_row_error(row: Row) -> InputError:
    return InputError(
        f"Line {row} could be a sample or a part of the header. Correct it, remove it, "
        "or give its number with --header-row if it is the header."
    )
