"""Files of typed arrays: Parquet, NumPy and MATLAB. Nothing is unpickled."""

import datetime
import warnings
from collections.abc import Iterator, Mapping
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from switchid.cli.readers.columns import (
    Columns,
    ReadOptions,
    convert_parser_errors,
    get_column_name,
    is_time_name,
    resolve_columns,
)
from switchid.cli.readers.time_index import EPOCH_PREVIEW_LENGTH, is_epoch_column, is_time_text
from switchid.core.errors import InputError
from switchid.core.types import Array

_HDF5_MAT_VERSION = 2
_NON_NUMERIC_MATLAB_CLASSES = ("char", "cell", "string")


class _MatlabObject(NamedTuple):
    """An instance of a class such as datetime or table. The file holds only a handle to it."""

    class_name: str


type _Column = Array | pd.Series | pd.Index | _MatlabObject


def read_parquet(path: Path, options: ReadOptions) -> Columns:
    """Return the requested columns of a Parquet file. A stored index follows the other columns."""
    with convert_parser_errors("Parquet file"), path.open("rb") as file:
        frame = pd.read_parquet(file)
    has_names = frame.columns.dtype.kind not in "iu"
    columns = [(str(name) if has_names else "", column) for name, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name is not None or not isinstance(frame.index, pd.RangeIndex):
            columns.append((str(name or "index"), frame.index.get_level_values(level)))
    return _select_columns(columns, options)


def read_numpy(path: Path, options: ReadOptions) -> Columns:
    """Return the requested columns of an .npy or .npz file."""
    with convert_parser_errors("NumPy file of numbers"), path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        variables = {"": content} if isinstance(content, np.ndarray) else dict(content)
    return _select_columns(list(_flatten_variable("", variables)), options)


def read_matlab(path: Path, options: ReadOptions) -> Columns:
    """Return the requested columns of a MAT-file: in stored order, or by name in version 7.3."""
    from scipy.io import matlab

    with (
        convert_parser_errors("MAT-file"),
        warnings.catch_warnings(action="ignore"),
        path.open("rb") as file,
    ):
        if matlab.matfile_version(file)[0] == _HDF5_MAT_VERSION:
            import h5py

            with h5py.File(path) as root:
                variables = _convert_hdf5_variable(root)
        else:
            variables = _convert_scipy_variable(matlab.loadmat(file, simplify_cells=True))
    return _select_columns(list(_flatten_variable("", variables)), options)


def _convert_scipy_variable(value: Any) -> Any:
    """Replace objects by `_MatlabObject`, and cell arrays and strings by None."""
    from scipy.io.matlab import MatlabOpaque

    if isinstance(value, dict):
        return {k: _convert_scipy_variable(v) for k, v in value.items() if not k.startswith("__")}
    if isinstance(value, MatlabOpaque):
        # SciPy 1.18 renamed the field that holds the class name.
        field = "_Class" if "_Class" in value.dtype.names else "s2"
        class_name = str(np.asarray(value[field].item(), str))
        return None if class_name in _NON_NUMERIC_MATLAB_CLASSES else _MatlabObject(class_name)
    return None if isinstance(value, np.ndarray) and value.dtype.kind == "O" else value


def _convert_hdf5_variable(node: Any) -> Any:
    """Convert an HDF5 group or dataset as `_convert_scipy_variable` does."""
    class_name = str(np.asarray(node.attrs.get("MATLAB_class", ""), str))
    if class_name in _NON_NUMERIC_MATLAB_CLASSES or {"MATLAB_empty", "MATLAB_sparse"} & {
        *node.attrs
    }:
        return None
    if class_name not in ("", "struct", "double", "single", "logical") and "int" not in class_name:
        return _MatlabObject(class_name)
    if isinstance(node, Mapping):
        return {name: _convert_hdf5_variable(node[name]) for name in sorted(node) if name[0] != "#"}
    if node.dtype.names == ("real", "imag"):
        return (node["real"] + 1j * node["imag"]).T
    # MATLAB stores arrays in column-major order.
    return None if node.dtype.kind == "O" else node[()].T


def _flatten_variable(name: str, value: Any) -> Iterator[tuple[str, _Column]]:
    """Yield named vectors: ``data.y`` is a field of a struct, and ``y_2`` a column of a matrix."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {field: value[field] for field in value.dtype.names}
    if isinstance(value, Mapping):
        for field, field_value in value.items():
            yield from _flatten_variable(f"{name}.{field}" if name else field, field_value)
    elif isinstance(value, _MatlabObject):
        yield name, value
    elif isinstance(value, np.ndarray) and value.size > 1:
        value = value.squeeze()
        if value.ndim == 2 and len(value) >= value.shape[1]:
            for number, column in enumerate(value.T, 1):
                yield f"{name}_{number}" if name else "", column
        else:
            yield name, value


def _select_columns(columns: list[tuple[str, Any]], options: ReadOptions) -> Columns:
    if not columns:
        raise InputError("The file holds no vector or matrix of numbers.")
    if len(columns) == 1:
        _check_vector(*columns[0])
    all_names = [name for name, _ in columns]
    indices = resolve_columns(options.requested_columns, all_names, len(columns))
    selected = [(get_column_name(all_names, index), columns[index][1]) for index in indices]
    first_name, first_column = selected[0]
    for name, column in selected:
        _check_vector(name, column)
        if len(column) != len(first_column):
            raise InputError(
                f"{first_name!r} has {len(first_column)} rows, and {name!r} has {len(column)}."
            )
    signals, time_columns = selected[: len(options.columns)], selected[len(options.columns) :]
    if options.time is None and options.detect_time:
        vectors = [
            (name, column)
            for index, (name, column) in enumerate(columns)
            if index not in indices
            and not isinstance(column, _MatlabObject)
            and column.shape == (len(first_column),)
            and len(column)
        ]
        time_columns = [each for each in vectors if _is_time_column(*each)] or [
            (name, column)
            for name, column in vectors
            if column.dtype.kind in "iuf" and is_epoch_column(column[:EPOCH_PREVIEW_LENGTH])
        ]
    times = [pd.Series(column, name=name).reset_index(drop=True) for name, column in time_columns]
    return Columns(
        names=[name for name, _ in signals],
        values=[_convert_to_float(name, column) for name, column in signals],
        times=times[0] if times else None,
        row_numbers=np.arange(1, len(first_column) + 1),
        row_unit="Row",
    )


def _is_time_column(name: str, column: pd.Series | Array) -> bool:
    if column.dtype.kind in "iuf":
        return is_time_name(name.rpartition(".")[2])
    first = next(iter(column))
    is_time_object = isinstance(first, datetime.date | datetime.time | pd.Period)
    return column.dtype.kind in "mM" or is_time_object or is_time_text(str(first))


def _check_vector(name: str, column: _Column) -> None:
    if isinstance(column, _MatlabObject):
        raise InputError(
            f"{name!r} is a MATLAB {column.class_name} object, which only MATLAB can read. "
            "Save it as a numeric array, for example with posixtime, seconds or table2array."
        )
    if column.ndim != 1:
        raise InputError(
            f"{repr(name) if name else 'The array'} has shape {column.shape}. "
            "Save it with one row per sample and one column per signal."
        )


def _convert_to_float(name: str, column: Any) -> Array:
    if column.dtype.kind not in "biuf":
        for row_number, (cell, is_missing) in enumerate(zip(column, pd.isna(column)), 1):
            if not (is_missing or isinstance(cell, Real | Decimal)) or column.dtype.kind == "m":
                raise InputError(
                    f"Row {row_number}, column {name!r} holds {str(cell)[:60]!r}, "
                    "which is not stored as a real number."
                )
    if isinstance(column, np.ndarray):
        return column.astype(np.float64)
    return np.asarray(column.to_numpy(dtype=np.float64, na_value=np.nan))
