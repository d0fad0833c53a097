"""The interface of the format readers: what is requested, how names resolve, what is returned."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pandas as pd

from switchid.core.errors import InputError
from switchid.core.types import Array

_COLUMN_NUMBER = re.compile(r"(?:column)?([1-9][0-9]{0,8})", re.IGNORECASE)
# An uppercase T is a temperature as often as a time.
_TIME_NAME = re.compile(r"(t|(?i:time|time_?stamp|date|date_?time|epoch))([ _]?[\[(].*|_[mun]?s)?")
_MAX_LISTED_NAMES = 30


@dataclass(frozen=True)
class ReadOptions:
    """The columns to read, and the options that resolve a file's ambiguities.

    Attributes
    ----------
    columns : sequence of str
        The signal columns, by name or by 1-based number.
    time : str, optional
        The time column.
    detect_time : bool
        Whether to look for a time column if `time` is None.
    header_row : int, optional
        The 1-based line number of the header, or 0 if there is none.
    delimiter, decimal, encoding, sheet : str, optional
        Detected if None.
    """

    columns: Sequence[str]
    time: str | None = None
    detect_time: bool = True
    header_row: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    @property
    def requested_columns(self) -> list[str]:
        """The signal columns, followed by the time column if one is named."""
        return [*self.columns] if self.time is None else [*self.columns, self.time]


@dataclass(frozen=True)
class Columns:
    """The requested columns of a file, in the file's row order.

    Attributes
    ----------
    names, values : list of str, list of (T,) arrays
        The signals.
    times : pandas.Series, optional
        The named or detected time column, as numbers, timestamps or text.
    row_numbers : (T,) array
        The 1-based number of each sample's line or row, as `row_unit` says.
    notes : sequence of str
        The decisions that the reader made, for the user to check.
    """

    names: list[str]
    values: list[Array]
    times: pd.Series | None
    row_numbers: Array
    row_unit: str = "Line"
    notes: Sequence[str] = ()

    def format_location(self, row_index: int) -> str:
        """Return the location of a sample in the file, such as "Line 12"."""
        return f"{self.row_unit} {self.row_numbers[row_index]}"


def parse_column_number(column: str) -> int | None:
    """Return the number that "3" or "column3" denotes, or None for a name."""
    match = _COLUMN_NUMBER.fullmatch(column.strip())
    return int(match[1]) if match else None


def get_column_name(names: Sequence[str], index: int) -> str:
    """Return the name of column `index`, or "columnN" if it has no unique name."""
    name = names[index] if index < len(names) else ""
    return name if name and names.count(name) == 1 else f"column{index + 1}"


def is_time_name(name: str) -> bool:
    """Return whether `name` denotes time, as "t", "Time (s)" and "timestamp_ms" do."""
    return _TIME_NAME.fullmatch(name) is not None


def find_name(names: Sequence[str], name: str) -> list[int]:
    """Return the indices of `name`: its exact matches, or else its case-insensitive matches."""
    if name in names:
        return [index for index, candidate in enumerate(names) if candidate == name]
    key = _normalize_name(name)
    return [index for index, candidate in enumerate(names) if _normalize_name(candidate) == key]


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def resolve_columns(requested: Sequence[str], names: Sequence[str], column_count: int) -> list[int]:
    """Return the 0-based index of each requested column. A name takes precedence over a number."""
    indices: list[int] = []
    for column in requested:
        matches, number = find_name(names, column), parse_column_number(column)
        if len(matches) > 1:
            raise InputError(
                f"Columns {matches[0] + 1} and {matches[1] + 1} are both named {column!r}. "
                "Give the column by number."
            )
        if matches:
            index = matches[0]
        elif number is not None and number <= column_count:
            index = number - 1
        else:
            raise InputError(f"There is no column {column!r}. {_list_columns(names, column_count)}")
        if index in indices:
            raise InputError(f"Column {get_column_name(names, index)!r} is requested twice.")
        indices.append(index)
    return indices


def _list_columns(names: Sequence[str], column_count: int) -> str:
    if not any(names):
        return (
            f"No header was found: give a number from 1 to {column_count}, "
            "or the header's line with --header-row."
        )
    listed = [repr(name[:60]) for name in names[:_MAX_LISTED_NAMES] if name]
    if len(names) > _MAX_LISTED_NAMES:
        listed.append("...")
    return f"The columns are {', '.join(listed)}."


@contextmanager
def convert_parser_errors(format_name: str) -> Iterator[None]:
    """Raise InputError for a file that a library cannot parse, whichever exception it raises."""
    try:
        yield
    except InputError, ImportError, FileNotFoundError, PermissionError:
        raise
    except Exception as error:
        raise InputError(f"This is not a readable {format_name}: {error}") from None
