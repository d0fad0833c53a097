"""Subspace identification of each mode by canonical variate analysis (Larimore, 1990).

Let p[t] stack the past h outputs and inputs, and f[t] the next h outputs. After the future inputs
are regressed out of both, the state is the n leading canonical variates of the past::

    U S V' = cov(f)^-1/2 cov(f, p) cov(p)^-1/2,        z[t] = V[:, :n]' cov(p)^-1/2 p[t]

The system matrices follow by least squares. No input is required, and z has unit covariance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from switchid.core.linalg import floor_covariance
from switchid.core.types import Array
from switchid.inference.observations import LinearSystem, Observations
from switchid.state_space.m_step import M_STEP, compute_whitening_matrix


@dataclass(frozen=True)
class SubspaceSettings:
    """The constants of canonical variate analysis.

    Attributes
    ----------
    invalid_window_weight : float
        The weight of a window with a switch, a missing value or a record boundary. Such windows
        affect the estimate only if a mode has no others.
    ridge : float
        Regularizes the regressions and the whitening of collinear lags.
    isotropic_noise_fraction : float
        The fraction of the mean eigenvalue that is added to Q. The innovations form has a singular
        Q, which is a fixed point of EM.
    """

    invalid_window_weight: float = 1e-4
    ridge: float = 1e-9
    isotropic_noise_fraction: float = 0.02


SUBSPACE = SubspaceSettings()


class _Regression(NamedTuple):
    coefficients: Array  # (targets, regressors)
    residual_cov: Array  # (targets, targets)


def _solve_weighted_least_squares(x: Array, target: Array, weights: Array) -> _Regression:
    """Regress (N, targets) `target` on (N, regressors) `x`.

    The M-step has only expected moments, and forms its residual covariance as their difference.
    Here the residuals are explicit: their covariance is whitened next, and for noiseless data that
    difference would be rounding error, with negative eigenvalues.
    """
    weighted = x.T * (weights / weights.sum())
    gram = weighted @ x
    regularized = gram + np.diag(SUBSPACE.ridge * (1 + gram.diagonal()))
    coefficients = np.linalg.solve(regularized, weighted @ target).T
    residuals = target - x @ coefficients.T
    return _Regression(coefficients, residuals.T * (weights / weights.sum()) @ residuals)


def identify_subspace_model(
    observations: Observations,
    path: Array,
    n_modes: int,
    n_states: int,
    offsets: bool,
    extra_lags: int = 1,
) -> LinearSystem:
    """Estimate each mode's system from its own segments, in its own state basis.

    Parameters
    ----------
    observations : Observations
        T scaled samples with p outputs.
    path : (T,) int array
        The mode of each sample. A mode without samples is estimated from all of them.
    n_modes, n_states : int
    offsets : bool
        Whether the equations have offsets.
    extra_lags : int
        The horizon h is ``ceil(n_states / p) + extra_lags``.

    Returns
    -------
    LinearSystem
        With a standard normal initial state.
    """
    (sample_count, p), n = observations.y.shape, n_states
    horizon = -(-n // p) + extra_lags
    signals = np.hstack((observations.y, observations.u))
    is_break = observations.start_mask | (path != np.roll(path, 1)) | np.isnan(signals).any(1)
    signals = np.nan_to_num(signals)
    windows = sliding_window_view(np.pad(signals, ((horizon, horizon), (0, 0))), horizon, axis=0)
    break_counts = np.cumsum(np.pad(is_break, horizon, constant_values=True))
    is_valid = break_counts[2 * horizon :] == break_counts[:sample_count]
    estimates = []
    for mode in range(n_modes):
        times = np.flatnonzero(path == mode)
        if not len(times):
            times = np.arange(sample_count)
        weights = np.where(is_valid[times], 1.0, SUBSPACE.invalid_window_weight)
        past, next_past = (windows[times + shift].reshape(len(times), -1) for shift in (0, 1))
        future, constant = windows[times + horizon], np.full((len(times), 1), float(offsets))
        future_y, future_u = (part.reshape(len(times), -1) for part in np.split(future, [p], 1))
        cov = _solve_weighted_least_squares(
            np.hstack((future_u, constant)), np.hstack((past, future_y)), weights
        ).residual_cov
        projection = _compute_canonical_projection(cov, past.shape[1], n)
        x = np.hstack((past @ projection.T, signals[times, p:], constant))
        dynamics, Q = _solve_weighted_least_squares(x, next_past @ projection.T, weights)
        output_matrix, R = _solve_weighted_least_squares(x, signals[times, :p], weights)
        # The innovations form has one noise source in both equations. Split it equally.
        Q = Q / 2 + SUBSPACE.isotropic_noise_fraction * np.trace(Q) / n * np.eye(n)
        Q = floor_covariance(Q, SUBSPACE.ridge)
        R = floor_covariance(R / 2, M_STEP.output_noise_floor)
        estimates.append((dynamics, Q, output_matrix, R))
    dynamics, Q, output_matrix, R = map(np.stack, zip(*estimates))
    return LinearSystem(
        np.concatenate((dynamics, np.zeros_like(dynamics[:1]))),
        np.concatenate((Q, np.eye(n)[None])),
        output_matrix,
        R,
    )


def _compute_canonical_projection(cov: Array, past_size: int, n_states: int) -> Array:
    """Return the (n_states, past_size) map to the state, given the covariance of (past, future)."""
    past_whitener = compute_whitening_matrix(cov[:past_size, :past_size], SUBSPACE.ridge)
    future_whitener = compute_whitening_matrix(cov[past_size:, past_size:], SUBSPACE.ridge)
    correlation = future_whitener @ cov[past_size:, :past_size] @ past_whitener.T
    return np.linalg.svd(correlation).Vh[:n_states] @ past_whitener
