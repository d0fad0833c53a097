"""Argument validation. Each parser returns a plain value or raises `InputError`.

`name` is always the argument's name, for the error message.
"""

import reprlib
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from switchid.core.errors import InputError
from switchid.core.limits import MAX_MODES, check_limit
from switchid.core.types import Array

# Probabilities typed to three or four decimals still count as summing to one.
_SUM_TOLERANCE = 2e-3
# Covariances that were computed in float32 are symmetric and definite to about this.
_MATRIX_TOLERANCE = 1e-6


def format_value(value: Any) -> str:
    """Return an abbreviated `repr` of `value` for an error message."""
    return reprlib.repr(value)


def parse_count(value: Any, name: str, minimum: int = 1) -> int:
    """Return `value` as an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"{name} must be an integer of at least {minimum}; got {format_value(value)}."
        )
    return int(value)


def parse_flag(value: Any, name: str) -> bool:
    """Return `value` as a bool. Other truthy or falsy values are rejected."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False; got {format_value(value)}.")
    return bool(value)


def parse_float_array(value: Any, name: str) -> Array:
    """Return a finite, C-contiguous float64 copy of `value`."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to(torch.promote_types(value.dtype, torch.float64)).numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(_format_ragged_error(value, name)) from None
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers; got {format_value(value)}.")
    array = np.array(array, dtype=np.float64, order="C")
    if not np.isfinite(array).all():
        index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        location = f" at index {index}" if index else ""
        raise InputError(f"{name} must not contain NaN or infinity; got {array[index]}{location}.")
    return array


def _format_ragged_error(value: Any, name: str) -> str:
    """Name the first two entries of the nested sequence `value` whose shapes differ."""
    shapes = []
    for index, entry in enumerate(value if isinstance(value, Sequence) else ()):
        try:
            shapes.append(tuple(np.shape(entry)))
        except ValueError:
            return _format_ragged_error(entry, f"{name}[{index}]")
        if shapes[index] != shapes[0]:
            return (
                f"The entries of {name} must have one shape; {name}[0] has shape {shapes[0]} and "
                f"{name}[{index}] has shape {shapes[index]}."
            )
    return f"{name} must be a rectangular array of numbers; got {format_value(value)}."


def parse_shaped_array(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    """Return a finite float64 copy of `value`, which must have `shape`."""
    array = parse_float_array(value, name)
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}; got {array.shape}.")
    return array


def parse_probabilities(value: Any, name: str, n_modes: int) -> Array:
    """Return `value` as a normalized distribution over the modes, of shape (K,)."""
    probs = parse_shaped_array(value, name, (n_modes,))
    if (probs < 0).any() or abs(probs.sum() - 1) > _SUM_TOLERANCE:
        raise InputError(f"{name} must be probabilities that sum to 1; got {probs.tolist()}.")
    return _normalize_rows(probs)


def parse_transition_matrix(value: Any, name: str = "transition") -> Array:
    """Return `value` as a row-stochastic matrix of shape (K, K)."""
    matrix = parse_float_array(value, name)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise InputError(f"{name} must be a square matrix; got shape {matrix.shape}.")
    check_limit(len(matrix), MAX_MODES, "modes", "Use fewer modes.")
    if (matrix < 0).any():
        raise InputError(f"{name} contains the negative probability {matrix.min():g}.")
    if np.abs(matrix.sum(1) - 1).max() > _SUM_TOLERANCE:
        transposed = np.abs(matrix.sum(0) - 1).max() <= _SUM_TOLERANCE
        raise InputError(
            f"The rows of {name} must sum to 1; got {matrix.sum(1).round(6).tolist()}: "
            f"{name}[i, j] is the probability of a transition from i to j."
            + (" Its columns sum to 1, so it looks transposed." if transposed else "")
        )
    return _normalize_rows(matrix)


def _normalize_rows(probs: Array) -> Array:
    """Normalize the last axis. Sums within rounding of 1 are kept, so reloading is exact."""
    total = probs.sum(-1, keepdims=True)
    return np.where(np.abs(total - 1) < 1e-14, probs, probs / total)


def check_covariances(matrices: Array, name: str, *, singular: bool = False) -> None:
    """Require (..., n, n) `matrices` to be symmetric and positive definite.

    With `singular`, positive semidefinite matrices are accepted too.
    """
    variances = np.diagonal(matrices, axis1=-2, axis2=-1)
    scales = np.sqrt(np.where(variances > 0, variances, 1.0))
    with np.errstate(over="ignore"):
        scaled = np.clip(matrices / scales[..., :, None] / scales[..., None, :], -2.0, 2.0)
    if np.abs(scaled - scaled.swapaxes(-1, -2)).max() > _MATRIX_TOLERANCE:
        raise InputError(f"{name} must be symmetric.")
    min_eigenvalue = np.linalg.eigvalsh(scaled).min()
    if (variances < 0).any() or min_eigenvalue <= (-_MATRIX_TOLERANCE if singular else 1e-15):
        requirement = "semidefinite" if singular else "definite"
        raise InputError(f"{name} must be positive {requirement}.")


def parse_names(value: Any, name: str) -> tuple[str, ...]:
    """Return `value`, a string or an iterable of strings, as distinct signal names."""
    names = [value] if isinstance(value, str) else value
    if not np.iterable(names) or not all(isinstance(each, str) for each in names):
        raise InputError(f"{name} must be a list of names; got {format_value(value)}.")
    check_distinct_names(list(names))
    return tuple(str(each) for each in names)


def check_distinct_names(names: Sequence[str]) -> None:
    """Reject duplicate signal names."""
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"Two signals are named {repeated!r}. Signal names must be unique.")
