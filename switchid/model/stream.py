"""Online filtering, one sample at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from switchid.core.containers import MAX_MAGNITUDE, SignalNames, convert_samples
from switchid.core.errors import InputError
from switchid.core.results import Filtered
from switchid.core.types import Array
from switchid.core.validation import check_distinct_names
from switchid.inference.base import Engine
from switchid.model.outlier_rule import OutlierRule

type Sample = (
    float | Sequence[float | None] | Mapping[str, float | None] | Array | torch.Tensor | pd.Series
)


class Stream:
    """An online filter in constant memory, created by `Model.stream`."""

    def __init__(
        self, engine: Engine, outputs: SignalNames, inputs: SignalNames, outlier_rule: OutlierRule
    ) -> None:
        self._engine, self._outputs, self._inputs = engine, outputs, inputs
        self._state = engine.initialize_filter()
        self._empty_inputs = np.empty((1, 0))
        self._outlier_rule = outlier_rule
        self._previous_values = np.full((2, len(outputs) + len(inputs)), np.nan)

    def update(
        self, y: Sample | None, u: Sample | None = None
    ) -> Filtered[Array | torch.Tensor | float]:
        """Process the next sample. An update that raises leaves the stream unchanged.

        Parameters
        ----------
        y : number, (outputs,) vector, or dict or pandas row by name
            NaN or None marks a missing value.
        u : number, (inputs,) vector, or dict or pandas row by name, optional

        Returns
        -------
        Filtered
            The sample's row of `Model.filter`, without the time axis.
        """
        y_sample, is_scalar = _read_sample(y, "y", self._outputs)
        if u is None and self._inputs:
            raise InputError(f"The model has the inputs {list(self._inputs.names)}. Pass u=.")
        u_sample = self._empty_inputs if u is None else _read_sample(u, "u", self._inputs)[0]
        previous = self._previous_values
        if self._outlier_rule.readings:
            y_sample, u_sample, previous = self._outlier_rule.mask_sample(
                y_sample, u_sample, previous
            )
        self._state, filtered = self._engine.filter_samples(self._state, y_sample, u_sample)
        self._previous_values = previous
        output_index = (0, 0) if is_scalar else 0
        result = Filtered(
            filtered.mode_probs[0],
            filtered.predicted_probs[0],
            filtered.prediction[output_index],
            filtered.prediction_cov[(0, 0, 0) if is_scalar else 0],
            filtered.residuals[output_index],
            filtered.log_likelihoods[0],
            None if filtered.states is None else filtered.states[0],
        )
        if isinstance(y, torch.Tensor):
            for name, value in vars(result).items():
                if value is not None:
                    setattr(result, name, torch.tensor(value, device=y.device))
        return result


def _read_sample(value: Any, argument: str, signals: SignalNames) -> tuple[Array, bool]:
    """Return one sample as a (1, columns) array, and whether it was a scalar."""
    if isinstance(value, float) and len(signals.names) == 1 and abs(value) <= MAX_MAGNITUDE:
        return np.array(((value,),)), True
    if isinstance(value, pd.Series | Mapping):
        keys = list(value.keys())
        given = SignalNames(tuple(map(str, keys)), any(isinstance(key, str) for key in keys))
        check_distinct_names(given.names)
        value = [value[keys[index]] for index in signals.find_indices(given, argument)]
    is_null = value is None or value is pd.NA
    sample = convert_samples([value] if is_null else value, argument)
    if sample.ndim > 1 or sample.size != len(signals):
        raise InputError(
            f"{argument} must be one sample of {len(signals)} value(s); got shape {sample.shape}."
        )
    if any(math.fabs(number) > MAX_MAGNITUDE for number in sample.ravel().tolist()):
        raise InputError(f"{argument} holds {sample}. Mark a missing value with NaN.")
    return sample.reshape(1, -1).copy(), sample.ndim == 0 or is_null
