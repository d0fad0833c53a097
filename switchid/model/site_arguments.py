"""Conversion of the arguments of ``model(u, y)`` to the tensors that Pyro sites take."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from switchid.core.containers import convert_samples
from switchid.core.errors import InputError
from switchid.core.types import Array, Record
from switchid.model.forecast import read_future_inputs

if TYPE_CHECKING:
    from switchid.model.base import Model


def convert_site_arguments(
    model: Model, u: Record | None, y: Record | None
) -> tuple[Tensor, Tensor | None]:
    """Convert `u` and `y`. `Model.convert_site_arguments` documents the result."""
    device = next((value.device for value in (y, u) if isinstance(value, Tensor)), None)
    if y is None:
        if u is None:
            raise InputError("Give the length as u=torch.empty(T, 0), or give y.")
        if not isinstance(u, Tensor):
            u = torch.from_numpy(read_future_inputs(model, u, "u", None, None).u)
        return _convert_tensor(u, "u", device), None
    if _has_batch_axes(y) or _has_batch_axes(u):
        outputs = _convert_tensor(y, "y", device)
        if isinstance(u, pd.Series | pd.DataFrame):
            u = read_future_inputs(model, u, "u", None, None).u
        elif u is None:
            u = np.empty((outputs.shape[-2], 0))
        return _mask_outliers(model, _convert_tensor(u, "u", device), outputs)
    dataset = model.read_data(y, u)
    if len(dataset.formats) > 1:
        raise InputError(
            f"model(u, y) takes one record; got {len(dataset.formats)}. Call it once per record."
        )
    grid = dataset.formats[0].grid

    def convert_signal(value: Record | None, samples: Array) -> Tensor:
        converted = torch.tensor(samples, device=device)
        if not isinstance(value, Tensor):
            return converted
        # Differentiable operations keep the gradient with respect to `value`.
        rows = value.to(converted).reshape(len(value), samples.shape[1])
        if grid is not None and grid.sample_indices is not None:
            rows = converted.index_copy(0, torch.tensor(grid.sample_indices, device=device), rows)
        return torch.where(converted.isnan(), converted, rows)

    return convert_signal(u, dataset.u), convert_signal(y, dataset.y)


def _mask_outliers(model: Model, u: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the model's outlier rule to a batch of outputs with the (T, inputs) `u`."""
    if not model.outlier_rule.readings or u.ndim > 2:
        return u, y
    records = list(y.flatten(0, -3))
    dataset = model.read_data(records, [u] * len(records) if u.numel() else None)
    return (
        u.masked_fill(u.new_tensor(dataset.u[: len(u)]).isnan(), torch.nan),
        y.masked_fill(y.new_tensor(dataset.y).isnan().view(y.shape), torch.nan),
    )


def _has_batch_axes(value: Record | None) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 2


def _convert_tensor(value: Record, argument: str, device: torch.device | None) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.tensor(convert_samples(value, argument), device=device)
    return value.double()[:, None] if value.ndim == 1 else value.double()
