"""Validated records, held as float64 arrays on a uniform sample grid.

Records are concatenated along time, and `offsets` marks their boundaries. A record with a pandas
time index is sorted, and each absent time becomes a sample whose outputs and inputs are NaN. Its
`ContainerFormat` maps results back to the user's rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from switchid.core.containers import ContainerFormat, SignalNames, read_signals
from switchid.core.errors import InputError
from switchid.core.time_grid import check_equal_steps, read_index_grid
from switchid.core.types import Array, Container, Data

UNKNOWN_MODE = -1


class SampleLocation(NamedTuple):
    """The position of a sample in the user's data."""

    record: int
    row: int  # for an absent sample, the row that precedes it in time
    is_absent: bool


@dataclass(frozen=True)
class Dataset:
    """One or more records, concatenated along time. The arrays must not be modified.

    Attributes
    ----------
    y : (T, outputs)
        NaN where missing.
    u : (T, inputs)
        NaN where missing.
    offsets : (records + 1,)
        The first sample of each record, followed by T.
    outputs, inputs : SignalNames
    formats : tuple of ContainerFormat
        One per record.
    is_sequence_list : bool
        Whether the user passed a list of records, in which case results are lists.
    labels : (T,) or None
        Known modes, and `UNKNOWN_MODE` elsewhere.
    """

    y: Array
    u: Array
    offsets: Array
    outputs: SignalNames
    inputs: SignalNames
    formats: tuple[ContainerFormat, ...]
    is_sequence_list: bool = False
    labels: Array | None = None

    def iter_slices(self) -> Iterator[slice]:
        """Yield the samples of each record."""
        bounds = self.offsets.tolist()
        return map(slice, bounds[:-1], bounds[1:])

    def collect_results[Result](self, results: list[Result]) -> Result | list[Result]:
        """Return the per-record `results` as a list only if the user passed a list."""
        return results if self.is_sequence_list else results[0]

    def wrap_samples(self, values: Array, name: str | None = None) -> Container | list[Container]:
        """Split (T, ...) `values` into records, each on the user's rows and in its container."""
        records = zip(self.formats, self.iter_slices())
        return self.collect_results(
            [container.wrap_samples(values[samples], name) for container, samples in records]
        )

    def select_segments(self, segments: Sequence[slice]) -> Dataset:
        """Return a dataset with one record per segment, split further at record boundaries."""
        pieces: list[Array] = []
        for segment in segments:
            is_inside = (self.offsets > segment.start) & (self.offsets < segment.stop)
            boundaries = self.offsets[is_inside].tolist()
            pieces += map(np.arange, [segment.start, *boundaries], [*boundaries, segment.stop])
        indices = np.concatenate(pieces)
        return replace(
            self,
            y=self.y[indices],
            u=self.u[indices],
            offsets=np.cumsum([0, *map(len, pieces)]),
            formats=(ContainerFormat(),) * len(pieces),
            is_sequence_list=True,
            labels=None if self.labels is None else self.labels[indices],
        )

    def locate_sample(self, index: int) -> SampleLocation:
        """Return the user's record and row for the sample `index` of the concatenated records."""
        record = int(np.searchsorted(self.offsets, index, side="right")) - 1
        sample, grid = int(index - self.offsets[record]), self.formats[record].grid
        if grid is None or grid.sample_indices is None:
            return SampleLocation(record, sample, False)
        row = int(np.where(grid.sample_indices <= sample, grid.sample_indices, -1).argmax())
        return SampleLocation(record, row, bool(grid.sample_indices[row] != sample))

    def format_location(self, index: int) -> str:
        """Name the sample `index` by the user's row and record, for a message."""
        record, row, is_absent = self.locate_sample(index)
        location = f"the absent time after row {row}" if is_absent else f"row {row}"
        return f"{location} of record {record}" if self.is_sequence_list else location


def interpolate_missing(signals: Array, offsets: Array | Sequence[int]) -> Array:
    """Fill NaN by linear interpolation within each record.

    Parameters
    ----------
    signals : (T, columns)
    offsets : (records + 1,)
        The record boundaries, as in `Dataset`.

    Returns
    -------
    (T, columns)
        A copy. The nearest value extends to a record's ends. A column with no value in a record
        is filled with its mean over the other records, or with 0 if it has no value at all.
    """
    filled = signals.copy()
    for column in filled.T:
        is_missing = np.isnan(column)
        if not is_missing.any():
            continue
        mean = 0.0 if is_missing.all() else column[~is_missing].mean()
        for start, stop in pairwise(offsets):
            values, gaps = column[start:stop], is_missing[start:stop]
            if gaps.all():
                values[:] = mean
            elif gaps.any():
                values[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), values[~gaps])
    return filled


def _is_record_list(value: object) -> bool:
    containers = np.ndarray | torch.Tensor | pd.Series | pd.DataFrame
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, containers) and item.ndim > 0 for item in value)
    )


def split_records(value: Any) -> Sequence[Any]:
    """Return the records of `value`: its items if it is a list of containers, or else itself."""
    return value if _is_record_list(value) else [value]


def split_argument(
    value: Any, argument: str, record_count: int, is_sequence_list: bool
) -> Sequence[Any]:
    """Split an argument that accompanies `y` into one entry per record."""
    if value is None:
        return [None] * record_count
    entries = split_records(value)
    if is_sequence_list and isinstance(value, list | tuple) and all(map(np.ndim, value)):
        entries = value
    if len(entries) != record_count:
        raise InputError(f"y has {record_count} record(s), but {argument} has {len(entries)}.")
    return entries


def read_dataset(
    y: Data,
    u: Data | None = None,
    labels: Data | None = None,
    *,
    outputs: SignalNames | None = None,
    inputs: SignalNames | None = None,
) -> Dataset:
    """Validate the user's data, and place each record on its sample grid.

    Parameters
    ----------
    y : (rows,) or (rows, outputs), or a list of such records
    u : (rows,) or (rows, inputs), or a list of such records, optional
    labels : (rows,), or a list of such records, optional
        Known modes, with -1 or NaN where unknown.
    outputs, inputs : SignalNames, optional
        A model's signals, to which the columns are matched.
    """
    is_sequence_list, y_records = _is_record_list(y), split_records(y)
    if u is None and inputs:
        raise InputError(f"The model has the inputs {list(inputs.names)}. Pass them as u=.")
    u_records = split_argument(u, "u", len(y_records), is_sequence_list)
    label_records = split_argument(labels, "labels", len(y_records), is_sequence_list)
    records = []
    for index, values in enumerate(zip(y_records, u_records, label_records)):
        suffix = f"[{index}]" if is_sequence_list else ""
        records.append(_read_record(*values, suffix, outputs, inputs))
        outputs, inputs = records[-1].outputs, records[-1].inputs
    if not is_sequence_list:
        return records[0]
    formats = tuple(record.formats[0] for record in records)
    check_equal_steps([container.grid for container in formats])
    mode_labels = None
    if labels is not None:
        mode_labels = np.concatenate(
            [
                np.full(len(record.y), UNKNOWN_MODE) if record.labels is None else record.labels
                for record in records
            ]
        )
    return Dataset(
        np.concatenate([record.y for record in records]),
        np.concatenate([record.u for record in records]),
        np.cumsum([0, *(len(record.y) for record in records)]),
        records[-1].outputs,
        records[-1].inputs,
        formats,
        True,
        mode_labels,
    )


def _read_record(
    y: Any,
    u: Any,
    labels: Any,
    suffix: str,
    outputs: SignalNames | None,
    inputs: SignalNames | None,
) -> Dataset:
    """Read one record. `suffix` follows the argument names in error messages."""
    y, outputs, container = read_signals(y, f"y{suffix}", "y", outputs)
    if not outputs:
        raise InputError("y has no columns.")
    indexes = {f"y{suffix}": container.index}
    if u is not None:
        u, inputs, u_container = read_signals(u, f"u{suffix}", "u", inputs)
        _check_row_count(y, u, f"u{suffix}")
        indexes[f"u{suffix}"] = u_container.index
    elif inputs:
        raise InputError(f"u{suffix} is None. Every record needs the inputs.")
    else:
        u, inputs = np.empty((len(y), 0)), SignalNames(())
    if labels is not None:
        labels, _, label_container = read_signals(labels, f"labels{suffix}", "label")
        _check_row_count(y, labels, f"labels{suffix}")
        labels = _parse_labels(labels, f"labels{suffix}")
        indexes[f"labels{suffix}"] = label_container.index
    grid = None
    if indexed := [(name, index) for name, index in indexes.items() if index is not None]:
        (argument, index), *others = indexed
        for name, other in others:
            if not other.equals(index):
                raise InputError(
                    f"{argument} and {name} have different pandas indexes. Align them first."
                )
        grid = read_index_grid(index, argument)
    if grid is not None:
        y, u = grid.expand_rows(y), grid.expand_rows(u)
        labels = None if labels is None else grid.expand_rows(labels, UNKNOWN_MODE)
    is_one_dimensional = container.is_one_dimensional and len(outputs) == 1
    container = ContainerFormat(is_one_dimensional, container.index, container.device, grid)
    return Dataset(y, u, np.array([0, len(y)]), outputs, inputs, (container,), False, labels)


def _check_row_count(y: Array, other: Array, argument: str) -> None:
    if len(other) != len(y):
        raise InputError(
            f"y has shape {y.shape} and {argument} has shape {other.shape}. "
            "They need the same number of rows: time is axis 0."
        )


def _parse_labels(array: Array, argument: str) -> Array:
    labels = np.nan_to_num(array, nan=UNKNOWN_MODE)
    if labels.shape[1] != 1 or (labels % 1 != 0).any() or (labels < UNKNOWN_MODE).any():
        raise InputError(f"{argument} must be one mode number per row, with -1 where unknown.")
    return np.minimum(labels[:, 0], np.iinfo(np.int32).max).astype(np.int64)
