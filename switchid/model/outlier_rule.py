"""The readings that a fit found invalid, which its model then treats as missing.

The rule is causal, so `filter` and `stream` agree, and it is saved with the model, so the model's
likelihood of the training data is the fit's. An error code is also recognized in new data.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_count, parse_shaped_array
from switchid.model.components import ModelComponent

if TYPE_CHECKING:
    from switchid.model.base import Model


class InvalidReading(NamedTuple):
    """A value of one signal, numbered with the outputs first.

    If `previous` is not None, the value is also a valid reading, as in a quantized signal. It is
    then invalid only where the signal jumps to it from `previous`.
    """

    signal: int
    value: float
    previous: float | None = None


def find_previous_values(values: Array) -> Array:
    """Return, for each of the (T,) `values`, the last different one before it; NaN if none."""
    observed = np.flatnonzero(~np.isnan(values))
    is_new = np.diff(values[observed], prepend=np.nan) != 0
    previous = np.full(len(values), np.nan)
    previous[observed] = np.append(np.nan, values[observed][is_new])[np.cumsum(is_new) - 1]
    return previous


@dataclass(frozen=True)
class OutlierRule(ModelComponent):
    """A set of invalid readings."""

    name: ClassVar[str] = "outliers"
    readings: tuple[InvalidReading, ...] = ()

    @classmethod
    def from_mask(cls, dataset: Dataset, mask: Array) -> OutlierRule:
        """Build the rule that selects the (T, outputs + inputs) `mask` in `dataset`.

        A marked reading is left out if neither its value nor its predecessor identifies it.
        """
        readings = []
        for signal in np.flatnonzero(mask.any(0)).tolist():
            values, is_marked = np.hstack((dataset.y, dataset.u))[:, signal], mask[:, signal]
            is_shared = np.isin(values, values[~is_marked])
            readings += [
                InvalidReading(signal, value)
                for value in np.unique(values[~is_shared]).tolist()
                if not np.isnan(value)
            ]
            previous = np.concatenate(
                [find_previous_values(values[span]) for span in dataset.iter_slices()]
            )
            for index in np.flatnonzero(is_marked & is_shared & ~np.isnan(previous)):
                if is_marked[(values == values[index]) & (previous == previous[index])].all():
                    pair = float(values[index]), float(previous[index])
                    readings.append(InvalidReading(signal, *pair))
        return cls(tuple(dict.fromkeys(readings)))

    @classmethod
    def from_fields(cls, fields: dict[str, Any], model: Model) -> Self:
        """Invert `to_fields`, and validate the result."""
        rows, signal_count = fields.get("readings"), len(model.outputs) + len(model.inputs)
        if not isinstance(rows, list):
            raise InputError(f"outliers must hold a list of readings; got {format_value(fields)}.")
        readings = []
        for row in rows:
            if not isinstance(row, list) or len(row) not in (2, 3):
                raise InputError(f"An outlier must have 2 or 3 entries; got {format_value(row)}.")
            if (signal := parse_count(row[0], "An outlier's signal", 0)) >= signal_count:
                raise InputError(f"An outlier has signal {signal}, of {signal_count} signals.")
            values = parse_shaped_array(row[1:], "An outlier's value", (len(row) - 1,))
            readings.append(InvalidReading(signal, *values.tolist()))
        return cls(tuple(readings))

    def to_fields(self) -> dict[str, Any]:
        """Return each reading as [signal, value] or [signal, value, previous]."""
        return {"readings": [[x for x in each if x is not None] for each in self.readings]}

    def find_outliers(self, signals: Array) -> Array:
        """Mark the invalid readings in the (T, outputs + inputs) `signals` of one record."""
        mask = np.zeros(signals.shape, dtype=bool)
        for signal in {reading.signal for reading in self.readings}:
            values, own = signals[:, signal], [x for x in self.readings if x.signal == signal]
            mask[:, signal] = np.isin(values, [x.value for x in own if x.previous is None])
            if pairs := [complex(x.value, x.previous) for x in own if x.previous is not None]:
                mask[:, signal] |= np.isin(values + 1j * find_previous_values(values), pairs)
        return mask

    def find_dataset_outliers(self, dataset: Dataset) -> Array:
        """Apply `find_outliers` to each record."""
        signals = np.hstack((dataset.y, dataset.u))
        if all(reading.previous is None for reading in self.readings):
            return self.find_outliers(signals)
        return np.concatenate([self.find_outliers(signals[at]) for at in dataset.iter_slices()])

    def mask_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the invalid readings missing."""
        if not self.readings:
            return dataset
        y, u = apply_mask(dataset.y, dataset.u, self.find_dataset_outliers(dataset))
        return replace(dataset, y=y, u=u)

    def mask_sample(self, y: Array, u: Array, context: Array) -> tuple[Array, Array, Array]:
        """Mask the next sample of a stream.

        Parameters
        ----------
        y, u : (1, outputs) and (1, inputs)
        context : (2, outputs + inputs)
            The last two different values of each signal; NaN at the start.

        Returns
        -------
        y, u, context
        """
        signals = np.vstack((context, np.hstack((y, u))))
        has_changed = ~np.isnan(signals[2]) & (signals[2] != signals[1])
        masked = apply_mask(y, u, self.find_outliers(signals)[2:])
        return *masked, np.where(has_changed, signals[1:], context)


def apply_mask(y: Array, u: Array, mask: Array) -> tuple[Array, Array]:
    """Set the readings in the (T, outputs + inputs) `mask` to NaN.

    An invalid input removes its whole sample, which every family can then skip.
    """
    is_skipped = mask[:, y.shape[1] :].any(1, keepdims=True)
    return np.where(mask[:, : y.shape[1]] | is_skipped, np.nan, y), np.where(is_skipped, np.nan, u)
