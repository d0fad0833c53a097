"""Validation of the arguments that all fitting functions share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from switchid.core.containers import MAX_MAGNITUDE
from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.limits import check_limit
from switchid.core.validation import format_value, parse_count

type ModelSize = Mapping[str, int]


def parse_sizes(value: Any, name: str, limit: int, description: str) -> list[int]:
    """Convert one size, or a range of sizes up to `limit`, to an increasing list."""
    if isinstance(value, range) and value:
        check_limit(max(value[0], value[-1]), limit, description, f"Lower {name}.")
    values = value if isinstance(value, range | list | tuple | np.ndarray) else [value]
    sizes = sorted({parse_count(size, name) for size in values})
    if not sizes:
        raise InputError(
            f"{name} is empty: {format_value(value)}. A range excludes its upper bound."
        )
    check_limit(sizes[-1], limit, description, f"Lower {name}.")
    return sizes


def get_logged_sizes(**sizes: list[int]) -> dict[str, int]:
    """Return the sizes that are single numbers, for HParams. A range's sub-runs log their own."""
    return {name: values[0] for name, values in sizes.items() if len(values) == 1}


def parse_device(device: Any) -> torch.device:
    """Validate the device of the tensor operations, by default the CPU."""
    try:
        requested = torch.device("cpu" if device is None else device)
        probe = torch.zeros((), dtype=torch.float64, device=requested)
        probe.item()
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"device {format_value(device)} cannot be used: {reason}") from None
    return probe.device  # with its index, as in cuda:0


def check_signals(dataset: Dataset) -> None:
    """Reject a transposed record, and a signal from which nothing can be estimated."""
    if dataset.y.shape[1] > len(dataset.y):
        raise InputError(
            f"y has shape {dataset.y.shape}, with more columns than rows. Time is axis 0: is y "
            "transposed?"
        )
    groups = ("y", dataset.y, dataset.outputs), ("u", dataset.u, dataset.inputs)
    for argument, values, signals in groups:
        for name, magnitude in zip(signals.names, np.fmax.reduce(abs(values))):
            if np.isnan(magnitude):
                raise InputError(f"Column {name!r} of {argument} has no values. Leave it out.")
            if 0 < magnitude < 1 / MAX_MAGNITUDE:
                raise InputError(
                    f"Column {name!r} of {argument} is too small to square. Rescale it."
                )


def check_labels(dataset: Dataset, n_modes: int) -> None:
    """Reject labels of `n_modes` or above."""
    if dataset.labels is not None and dataset.labels.max() >= n_modes:
        index = int(dataset.labels.argmax())
        raise InputError(
            f"labels has mode {dataset.labels[index]} at {dataset.format_location(index)}, but "
            f"the modes are 0 to {n_modes - 1}. Number them from 0, with -1 where unknown."
        )
