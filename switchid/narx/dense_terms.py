"""Detection of the terms that belong in every equation of a multi-output model.

Selection one coefficient at a time assumes that a coefficient is either large or zero. In a dense
model many are small, and dropping them all costs far more than estimating them. Let z be the
t-statistics of the omitted coefficients in the model that has them. They are N(0, 1) if those
coefficients are zero, and N(0, v) otherwise, with v estimated from the data. A term with d omitted
coefficients, whose squares sum to S, has the log Bayes factor

    (S (1 - 1 / v) - d log v) / 2.

If their sum pays for one more term, the model is dense, and every equation gets each term whose own
factor does not clearly oppose that. A model with exact zeros keeps them.
"""

import numpy as np

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array
from switchid.narx.settings import SETTINGS
from switchid.narx.term_selection import TermSelection


def find_dense_terms(
    selection: TermSelection, active: Array, modes: Array, variance_floor: Array
) -> Array:
    """Mark the optional terms, (terms,), that every equation should have.

    Parameters
    ----------
    active : (K, outputs, terms) bool
        The result of selection one coefficient at a time.
    modes : (T,) int
    variance_floor : (outputs,)
    """
    design, is_dense = selection.design, np.zeros(selection.design.n_terms, bool)
    is_used = active.any((0, 1))
    if design.n_outputs == 1 or active[..., is_used].all():
        return is_dense
    squares = _compute_squared_t_statistics(selection, is_used, modes, len(active), variance_floor)
    is_omitted = ~active[..., is_used] & np.isfinite(squares)
    # Larger values are due to collinear terms, which selection chose between.
    squares = np.minimum(squares, selection.term_penalty)
    sums, counts = squares.sum((0, 1), where=is_omitted), is_omitted.sum((0, 1))
    variance = sums.sum() / max(counts.sum(), 1)
    if variance > SETTINGS.min_dense_variance:
        evidence = sums * (1 - 1 / variance) - counts * np.log(variance)
        if evidence.sum() > selection.term_penalty:
            is_dense[is_used] = evidence > -SETTINGS.dense_prior_penalty
    return is_dense & ~selection.required_mask


def _compute_squared_t_statistics(
    selection: TermSelection, is_used: Array, modes: Array, n_modes: int, variance_floor: Array
) -> Array:
    """Regress on all used terms. Returns (K, outputs, used terms), NaN where undetermined."""
    design, indices = selection.design, np.flatnonzero(is_used)
    regressors = design.columns[np.union1d(0, indices)]
    # The constant's coefficient is the intercept in the user's units.
    contrasts = np.eye(len(regressors))
    contrasts[0] = design.origin[np.union1d(0, indices)]
    squares = np.full((n_modes, design.n_outputs, len(regressors)), np.nan)
    for mode in range(n_modes):
        is_member = design.valid_mask & (modes == mode)
        x, y = regressors[:, is_member], design.columns[design.n_terms :, is_member]
        if x.shape[1] < SETTINGS.min_dense_samples_per_term * len(x):
            continue
        inverse = np.linalg.inv(x @ x.T + GRAM_RESOLUTION * x.shape[1] * np.eye(len(x)))
        coefficients = y @ x.T @ inverse
        noise = ((y - coefficients @ x) ** 2).sum(1) / (x.shape[1] - len(x)) + variance_floor
        values = coefficients @ contrasts.T
        values[:, 0] -= design.origin[design.n_terms :]
        squares[mode] = values**2 / np.outer(noise, np.vecdot(contrasts @ inverse, contrasts))
    return squares[..., len(regressors) - len(indices) :]
