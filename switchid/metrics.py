"""Scores that compare an estimate with the truth, which is always the first argument."""

from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, solve_discrete_lyapunov
from scipy.optimize import linear_sum_assignment

from switchid.core.containers import read_signals
from switchid.core.dataset import split_records
from switchid.core.errors import InputError
from switchid.core.limits import MAX_MODES
from switchid.core.types import Array, Data

__all__ = ["fit_rate", "h2_error", "match_modes", "mode_accuracy"]

# Bounds the size of the confusion matrix.
_MAX_MODE_NUMBER = 100 * MAX_MODES


@runtime_checkable
class _HasLinearSystems(Protocol):
    def get_linear_systems(self) -> list[tuple[Array, Array, Array, Array]]: ...


def _read_pair(true: Data, estimated: Data) -> tuple[Array, Array]:
    """Return both arguments as (rows, columns) arrays with corresponding rows."""
    true_parts, true_indexes, signals = [], [], None
    for record in split_records(true):
        array, signals, container = read_signals(record, "true", "y", signals)
        true_parts.append(array)
        true_indexes.append(container.index)
    # A single column may have any name: a true "label" is compared with an estimated "mode".
    signals = signals if signals and len(signals) > 1 else None
    estimated_parts = []
    for position, record in enumerate(split_records(estimated)):
        array, signals, container = read_signals(record, "The estimate", "y", signals)
        if position < len(true_indexes):
            array = _align_rows(array, container.index, true_indexes[position])
        estimated_parts.append(array)
    first, second = np.concatenate(true_parts), np.concatenate(estimated_parts)
    if first.shape != second.shape:
        raise InputError(f"true has shape {first.shape}, and the estimate has {second.shape}.")
    return first, second


def _align_rows(values: Array, index: pd.Index | None, target: pd.Index | None) -> Array:
    """Reorder `values` if `index` holds the times of `target` in another order."""
    if index is None or target is None or len(index) != len(target) or index.equals(target):
        return values
    # Unnamed integers are row numbers, which say nothing about time after a sort.
    if not index.is_unique or (index.dtype.kind in "iu" and index.name is None):
        return values
    rows = index.get_indexer(target)
    return values[rows] if (rows >= 0).all() else values


def _compute_confusion_matrix(true: Data, estimated: Data) -> Array:
    """Count the samples of each estimated mode (row) and true mode (column)."""
    pairs = np.hstack(_read_pair(true, estimated))
    if pairs.shape[1] != 2:
        raise InputError(f"Modes must be one number per row; got {pairs.shape[1] // 2} columns.")
    pairs = pairs[(pairs >= 0).all(1)]
    if not len(pairs) or (pairs % 1).any() or pairs.max() > _MAX_MODE_NUMBER:
        raise InputError(
            f"Modes must be integers from 0 to {_MAX_MODE_NUMBER}, with -1 or NaN where unknown."
        )
    size = int(pairs.max()) + 1
    return np.bincount((pairs @ [1, size]).astype(int), minlength=size**2).reshape(size, size)


def match_modes(true: Data, estimated: Data) -> Array:
    """Find the label permutation that best maps estimated modes to true ones.

    Parameters
    ----------
    true, estimated : (T,), or lists of such records
        Rows with -1 or NaN are ignored.

    Returns
    -------
    match : (K,)
        ``match[estimated]`` agrees with `true` on as many rows as possible.
    """
    return linear_sum_assignment(_compute_confusion_matrix(true, estimated), maximize=True)[1]


def mode_accuracy(true: Data, estimated: Data) -> float:
    """Compute the fraction of correct modes under the best label permutation.

    This is equation 23 of Bianchi et al. (2020).

    Parameters
    ----------
    true, estimated : (T,), or lists of such records
        Rows with -1 or NaN are ignored.
    """
    counts = _compute_confusion_matrix(true, estimated)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / counts.sum())


def fit_rate(true: Data, predicted: Data) -> float:
    """Compute ``100 * (1 - norm(y - prediction) / norm(y - mean))``, averaged over the outputs.

    This is equation 24 of Bianchi et al. (2020).

    Parameters
    ----------
    true, predicted : (T,) or (T, outputs), or lists of such records
        Values that are NaN in either are ignored.
    """
    y, prediction = _read_pair(true, predicted)
    y = np.ma.masked_where(np.isnan(y - prediction), y)
    deviation = y.std(0).filled(0.0)
    if not deviation.all():
        raise InputError(
            f"Output {deviation.argmin()} is constant where it is predicted, so its fit rate is "
            "undefined."
        )
    return float(np.mean(100 * (1 - np.sqrt(((y - prediction) ** 2).mean(0)) / deviation)))


def h2_error(true: _HasLinearSystems, estimated: _HasLinearSystems) -> Array:
    """Compute the H2 norm of the error in each true mode's transfer function.

    Parameters
    ----------
    true, estimated : Model
        Models with linear modes, which are paired to minimize the total error.

    Returns
    -------
    (K,)
        Independent of the state basis, and infinite for an unstable mode.
    """
    if not isinstance(true, _HasLinearSystems) or not isinstance(estimated, _HasLinearSystems):
        raise InputError("h2_error compares two models, such as a true one and fit.model.")
    first, second = true.get_linear_systems(), estimated.get_linear_systems()
    sizes = [(len(systems), *systems[0][-1].shape) for systems in (first, second)]
    if sizes[0] != sizes[1] or 0 in sizes[0]:
        raise InputError(
            "h2_error needs equal and nonzero numbers of (modes, outputs, inputs); got "
            f"{sizes[0]} and {sizes[1]}."
        )
    errors = np.array([[_compute_h2_distance(one, other) for other in second] for one in first])
    # The assignment solver needs finite costs.
    costs = np.minimum(errors, len(errors) * errors.max(initial=1.0, where=errors < np.inf) + 1)
    return errors[linear_sum_assignment(costs)]


def _compute_h2_distance(first: tuple[Array, ...], second: tuple[Array, ...]) -> float:
    (A1, B1, C1, D1), (A2, B2, C2, D2) = first, second
    A, B, C = block_diag(A1, A2), np.vstack((B1, B2)), np.hstack((C1, -C2))
    energy = np.sum((D1 - D2) ** 2)
    if len(A):
        if np.abs(np.linalg.eigvals(A)).max() >= 1:
            return np.inf
        energy += np.trace(C @ solve_discrete_lyapunov(A, B @ B.T) @ C.T)
    return float(np.sqrt(max(energy, 0.0)))
