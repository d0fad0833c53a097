"""Load data files as the records of a fit, and write per-sample results as a CSV file."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from switchid.cli.readers import ReadOptions, Table, read_table
from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.serialization import replace_atomically
from switchid.core.time_grid import is_same_step
from switchid.core.types import Array
from switchid.reporting.formatting import escape_control_characters

type Frames = pd.DataFrame | list[pd.DataFrame]

# Months, and clocks with jitter, make the same sampling interval differ by a few percent.
_STEP_TOLERANCE = 0.1


@dataclass(frozen=True)
class DataSource:
    """The files, the columns to read from each, and the format options of `ReadOptions`."""

    files: Sequence[Path]
    outputs: Sequence[str]
    inputs: Sequence[str] = ()
    labels: str | None = None
    time: str | None = None
    ignore_time: bool = False
    header_row: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def to_read_options(self) -> ReadOptions:
        if self.ignore_time and self.time is not None:
            raise InputError("--time and --no-time are mutually exclusive.")
        labels = [] if self.labels is None else [self.labels]
        return ReadOptions(
            columns=[*self.outputs, *self.inputs, *labels],
            time=self.time,
            detect_time=not self.ignore_time,
            header_row=self.header_row,
            delimiter=self.delimiter,
            decimal=self.decimal,
            encoding=self.encoding,
            sheet=self.sheet,
        )


def pop_data_source(arguments: dict[str, Any]) -> DataSource:
    """Remove the arguments that describe the data from a command's `arguments`, and return them."""
    names = [field.name for field in fields(DataSource) if field.name in arguments]
    return DataSource(**{name: arguments.pop(name) for name in names})


@dataclass(frozen=True)
class LoadedData:
    """The tables, and the arguments of a fit: a frame for one file, or a list for several."""

    tables: list[Table]
    y: Frames
    u: Frames | None
    labels: Frames | None

    @property
    def time_step(self) -> float | None:
        return self.tables[0].time_step


def load_data(source: DataSource, names: Sequence[str] | None = None) -> LoadedData:
    """Read every file, and report on stderr what was read.

    Parameters
    ----------
    names : sequence of str, optional
        The names to give the signals. The default is their spelling in the first file.
    """
    options = source.to_read_options()
    tables: list[Table] = []
    for path in source.files:
        table = read_table(path, options)
        tables.append(table)
        names = names or list(table.signals.columns)
        _echo_to_stderr(f"{path}: read {', '.join(table.signals)}: {'; '.join(table.notes)}.")
        for warning in table.warnings:
            _echo_to_stderr(f"Warning: {path}: {warning}")
        _check_numbered_columns(path, options.columns, table, names)
        check_time_step(source, path, table.time_step, source.files[0], tables[0].time_step)
    frames = [table.signals.set_axis(names, axis=1) for table in tables]
    steps = [table.time_step for table in tables if table.time_step]
    if steps and not is_same_step(min(steps), max(steps)):
        # A fit would reject the difference that `check_time_step` has accepted.
        for frame, table in zip(frames, tables):
            if table.sample_indices is not None:
                frame.index = pd.Index(table.sample_indices, name="sample")

    def select_columns(start: int, stop: int) -> Frames:
        selected = [frame.iloc[:, start:stop] for frame in frames]
        return selected if len(selected) > 1 else selected[0]

    output_count = len(source.outputs)
    signal_count = output_count + len(source.inputs)
    return LoadedData(
        tables,
        y=select_columns(0, output_count),
        u=select_columns(output_count, signal_count) if source.inputs else None,
        labels=None if source.labels is None else select_columns(signal_count, signal_count + 1),
    )


def _echo_to_stderr(message: str) -> None:
    click.echo(escape_control_characters(message), err=True)


def _check_numbered_columns(
    path: Path, requested: Sequence[str], table: Table, expected_names: Sequence[str]
) -> None:
    """Reject a file in which a column number selects another signal than in the first file."""
    for column, name, expected in zip(requested, table.signals.columns, expected_names):
        # `column == expected` if the signal's name is a number, as oscilloscope channels are.
        if (
            column.isdecimal()
            and name != expected
            and (column == expected or name in expected_names)
        ):
            raise InputError(
                f"{path}: column {column} is {name!r}, where {expected!r} is expected. "
                f"Give the column by name, or as column{column} to select it by position."
            )


def check_time_step(
    source: DataSource, path: Path, step: float | None, reference: Path, expected: float | None
) -> None:
    """Reject two sampling intervals under --time. Only warn if the time column was detected."""
    if step and expected and not math.isclose(step, expected, rel_tol=_STEP_TOLERANCE):
        message = (
            f"{path} has a sampling interval of {step:.6g}, and {reference} has {expected:.6g}. "
            "A discrete-time model holds for one interval: resample."
        )
        if source.time is not None:
            raise InputError(message)
        _echo_to_stderr(f"Warning: {message}")


def find_row_samples(dataset: Dataset) -> Array:
    """Return the (rows,) index into `dataset` of every data row, in the order of the files."""
    records = zip(dataset.formats, dataset.iter_slices())
    return np.concatenate(
        [container.select_rows(np.arange(span.start, span.stop)) for container, span in records]
    )


def write_modes(
    path: Path,
    tables: Sequence[Table],
    output_names: Sequence[str],
    modes: Array,
    mode_probs: Array,
    predictions: Mapping[str, Array],
) -> None:
    """Write one CSV row for each data row of `tables`.

    Parameters
    ----------
    modes, mode_probs : (rows,) and (rows, modes) arrays
    predictions : mapping from str to (rows, outputs) array
        The key prefixes each output's name, so no spreadsheet evaluates a name as a formula.
    """
    row_counts = [len(table.signals) for table in tables]
    columns = [
        ("record", np.repeat(np.arange(len(tables)), row_counts)),
        ("row", np.concatenate([np.arange(count) for count in row_counts])),
        ("mode", modes),
        *((f"probability_{mode}", probs) for mode, probs in enumerate(mode_probs.T)),
        *(
            (f"{prefix}_{escape_control_characters(name)}", column)
            for prefix, values in predictions.items()
            for name, column in zip(output_names, values.T)
        ),
    ]
    if tables[0].times is not None:
        times = pd.concat([table.times for table in tables])
        columns.append(("time", times if times.dtype.kind in "iuf" else times.astype(str)))
    names = [name for name, _ in columns]
    body = pa.table([pa.array(values, from_pandas=True) for _, values in columns], names=names)
    header = io.StringIO()
    # A spreadsheet that splits at semicolons would start a new cell, or a formula, at one.
    csv.writer(header, lineterminator="\n").writerow(name.replace(";", ",") for name in names)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(header.getvalue().encode())
        arrow_csv.write_csv(body, file, arrow_csv.WriteOptions(include_header=False))
