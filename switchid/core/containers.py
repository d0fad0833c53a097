"""Conversion between the user's containers (NumPy, torch, pandas) and float64 arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from switchid.core.errors import InputError
from switchid.core.time_grid import TimeGrid
from switchid.core.types import Array, Container
from switchid.core.validation import check_distinct_names, format_value

# The squares of larger values overflow float64.
MAX_MAGNITUDE = 1e150


@dataclass(frozen=True)
class SignalNames:
    """The names of a group of columns, and whether the user supplied them."""

    names: tuple[str, ...]
    named: bool = False

    @classmethod
    def from_count(cls, stem: str, count: int) -> SignalNames:
        """Generate default names: `stem` for one column, and `stem0`, `stem1`, ... for several."""
        return cls((stem,) if count == 1 else tuple(f"{stem}{i}" for i in range(count)))

    def __len__(self) -> int:
        return len(self.names)

    def find_indices(self, given: SignalNames, argument: str) -> list[int]:
        """Return each signal's column in `given`: by name if both are named, else by position."""
        if given.named and (self.named or set(self.names) == set(given.names)):
            absent = [name for name in self.names if name not in given.names]
            if absent:
                raise InputError(
                    f"{argument} has no column {absent[0]!r}: it has {list(given.names)}, and "
                    f"{list(self.names)} are expected. Rename them, or pass a plain array."
                )
            return [given.names.index(name) for name in self.names]
        if len(given) != len(self):
            raise InputError(
                f"{argument} has {len(given)} column(s), and {len(self)} are expected"
                + (f": {list(self.names)}. Time is axis 0." if self.names else ". Omit it.")
            )
        return list(range(len(self)))


@dataclass(frozen=True)
class ContainerFormat:
    """The container of one record, in which its results are returned.

    Attributes
    ----------
    is_one_dimensional : bool
    index : Index or None
        The pandas index of the user's rows.
    device : torch.device or None
        The device of a tensor.
    grid : TimeGrid or None
        Maps rows to samples. Without it, row i is sample i.
    """

    is_one_dimensional: bool = False
    index: pd.Index | None = None
    device: torch.device | None = None
    grid: TimeGrid | None = None

    @property
    def sample_index(self) -> pd.Index | None:
        """The label of each sample, in time order and including absent samples."""
        if self.grid is None or self.grid.sample_indices is None:
            return self.index
        return self.grid.build_index()

    def select_rows(self, values: Array, axis: int = 0) -> Array:
        """Select the user's rows, in the user's order, along the sample `axis` of `values`."""
        if self.grid is None or self.grid.sample_indices is None:
            return values
        return values.take(self.grid.sample_indices, axis)

    def wrap_array(self, values: Array) -> Array | torch.Tensor:
        """Convert `values` to a tensor if the record was one."""
        return values if self.device is None else torch.from_numpy(values).to(self.device)

    def wrap_samples(self, values: Array, name: str | None = None) -> Container:
        """Return (samples, ...) `values` on the user's rows. pandas holds at most two axes."""
        values = self.select_rows(values)
        if self.index is None or values.ndim > 2:
            return self.wrap_array(values)
        if values.ndim == 1:
            return pd.Series(values, index=self.index, name=name, copy=False)
        return pd.DataFrame(values, index=self.index, copy=False)

    def wrap_outputs(self, values: Array, signals: SignalNames) -> Container:
        """Return (samples, outputs) `values` on the user's rows, shaped and named as `y`."""
        if self.is_one_dimensional:
            return self.wrap_samples(values[:, 0], signals.names[0])
        values = self.select_rows(values)
        if self.index is None:
            return self.wrap_array(values)
        return pd.DataFrame(values, index=self.index, columns=list(signals.names), copy=False)


def read_signals(
    value: Any, argument: str, stem: str, expected: SignalNames | None = None
) -> tuple[Array, SignalNames, ContainerFormat]:
    """Validate one record of one argument. Its rows keep their order.

    Parameters
    ----------
    value : (rows,) or (rows, columns)
    argument : str
        The argument's name, for error messages.
    stem : str
        The stem of default column names.
    expected : SignalNames, optional
        The columns to select, in this order.

    Returns
    -------
    array : (rows, columns)
        C-contiguous float64, with NaN for missing values. It may share memory with `value`.
    signals : SignalNames
    container : ContainerFormat
    """
    names, index, device = None, None, None
    if isinstance(value, pd.Series | pd.DataFrame):
        index, names = value.index, _get_column_names(value)
        array = _convert_pandas(value, argument)
    else:
        device = value.device if isinstance(value, torch.Tensor) else None
        array = convert_samples(value, argument)
    if array.ndim not in (1, 2) or len(array) == 0:
        raise InputError(
            f"{argument} must have shape (T,) or (T, columns) with T > 0; got {array.shape}. "
            "For several records, pass a list of arrays."
        )
    container = ContainerFormat(array.ndim == 1, index, device)
    array = np.require(array[:, None] if array.ndim == 1 else array, requirements=["C", "W", "A"])
    _check_magnitude(array, argument)
    signals = (
        SignalNames.from_count(stem, array.shape[1]) if names is None else SignalNames(names, True)
    )
    if expected is None:
        return array, signals, container
    columns = expected.find_indices(signals, argument)
    if columns != list(range(len(signals))):
        array = np.ascontiguousarray(array[:, columns])
    return array, expected if expected.named or not signals.named else signals, container


def convert_samples(value: Any, argument: str) -> Array:
    """Convert an array-like of any shape to float64, with NaN where it is masked or None."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to(torch.promote_types(value.dtype, torch.float64)).numpy()
    try:
        array = np.asanyarray(value)
    except ValueError, TypeError, RuntimeError:
        raise InputError(
            f"{argument} has rows of different lengths. For several records, pass a list of arrays."
        ) from None
    if array.dtype.kind == "O" and array.ndim in (1, 2):
        return _convert_pandas(pd.DataFrame(array), argument).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{argument} must hold real numbers; got {format_value(value)}.")
    if isinstance(array, np.ma.MaskedArray):
        return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
    return np.asarray(array, dtype=np.float64)


def _get_column_names(table: pd.Series | pd.DataFrame) -> tuple[str, ...] | None:
    columns = [table.name] if table.ndim == 1 else list(table.columns)
    if not any(isinstance(column, str | tuple) for column in columns):
        return None
    names = tuple(map(str, columns))
    check_distinct_names(names)
    return names


def _convert_pandas(table: pd.Series | pd.DataFrame, argument: str) -> Array:
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    array = np.empty((len(table), len(columns)))
    for position, column in enumerate(columns):
        if column.dtype.kind not in "biuf":
            for row, cell in enumerate(column):
                if not _is_number_or_null(cell):
                    raise InputError(
                        f"{argument} holds {format_value(cell)} at row {row} of column "
                        f"{column.name!r}. Pass real numbers, with NaN for a missing value."
                    )
        array[:, position] = column.to_numpy(dtype=np.float64, na_value=np.nan)
    return array.reshape(table.shape)


def _is_number_or_null(cell: object) -> bool:
    return isinstance(cell, int | float | np.integer | np.floating) or cell is None or cell is pd.NA


def _check_magnitude(array: Array, argument: str) -> None:
    flat = array.ravel()
    if flat.size and max(np.fmax.reduce(flat), -np.fmin.reduce(flat)) > MAX_MAGNITUDE:
        row, column = np.argwhere(np.abs(array) > MAX_MAGNITUDE)[0]
        raise InputError(
            f"{argument} holds {array[row, column]} at row {row}, column {column}. "
            f"Magnitudes must be below {MAX_MAGNITUDE:g}; mark a missing value with NaN."
        )
