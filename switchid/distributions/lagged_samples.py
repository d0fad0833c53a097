"""The arguments of an emission: each sample with its lagged outputs and inputs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.limits import check_memory
from switchid.core.types import Array


class LaggedSamples(NamedTuple):
    """Samples with their lags. Time is axis 0, and any batch axes follow it.

    Attributes
    ----------
    y : (T, ..., outputs)
    past_y : (T, ..., lags, outputs)
        y[t-1], y[t-2], ...
    past_u : (T, ..., lags + 1, inputs)
        u[t], u[t-1], ...
    past_mask : (T, ...)
        True where `past_y` and `past_u` are observed.
    valid_mask : (T, ...)
        True where `y` is observed too, so that the sample enters the likelihood.
    """

    y: Tensor
    past_y: Tensor
    past_u: Tensor
    past_mask: Tensor
    valid_mask: Tensor

    @classmethod
    def from_signals(
        cls,
        y: Tensor,
        u: Tensor,
        lags: int,
        offsets: Array | None = None,
        for_prediction: bool = False,
    ) -> LaggedSamples:
        """Stack the lags of the signals.

        An emission may raise on NaN, so each incomplete sample is replaced by a complete one.

        Parameters
        ----------
        y : (T, ..., outputs)
        u : (T, ..., inputs)
        lags : int
        offsets : (records + 1,), optional
            The first sample of each record, then T. By default there is one record.
        for_prediction : bool
            Whether a sample is complete without its own output.
        """
        check_memory(2 * (lags + 1) * (y.numel() + u.numel()), f"{lags:,} lags", "Reduce lags.")
        has_y, has_u = (~np.isnan(signal.detach().cpu().numpy()).any(-1) for signal in (y, u))
        past_mask, has_both = has_u.copy(), has_y & has_u
        starts = np.array([0]) if offsets is None else offsets[:-1]
        for lag in range(1, lags + 1):
            past_mask[lag:] &= has_both[:-lag]
            past_mask[starts[starts + lag <= len(y)] + lag - 1] = False
        valid_mask = past_mask & has_y
        outputs, past_u = stack_lags(y, lags), stack_lags(u, lags)
        is_complete = past_mask if for_prediction else valid_mask
        if not is_complete.all():
            source = np.unravel_index(is_complete.argmax(), is_complete.shape)
            incomplete = np.nonzero(~is_complete)
            for values in (outputs, past_u):
                values[incomplete] = values[source].detach().nan_to_num(1.0)
        masks = (torch.from_numpy(mask).to(y.device) for mask in (past_mask, valid_mask))
        return cls(outputs[..., 0, :], outputs[..., 1:, :], past_u, *masks)

    def select_samples(self, indices: slice | Tensor) -> LaggedSamples:
        """Index the time axis of every field."""
        return LaggedSamples(*(field[indices] for field in self))


def stack_lags(signal: Tensor, lags: int) -> Tensor:
    """Convert (T, ..., columns) to (T, ..., lags + 1, columns). Early lags wrap around."""
    return torch.stack([signal.roll(lag, 0) for lag in range(lags + 1)]).movedim(0, -2)
