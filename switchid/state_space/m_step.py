"""Sufficient statistics and closed-form M-step of a jump Markov linear model.

The state equation and the output equation of mode k both have the form::

    target = W[k] x + N(0, S[k])

with x = (z[t-1], u[t-1], 1) or x = (z[t], u[t], 1). Given the expected second moments `xx`, `tx`
and `tt` over the N[k] samples of the mode, the M-step is::

    W[k] = tx xx^-1
    S[k] = (E[sum of residual outer products] + nu H) / (N[k] + nu)

H is the harmonic mean of the current S[k], and nu is the weight of `compute_shrinkage`. The columns
of W that the modes share solve one generalized least-squares problem, given the current S[k].

Svensson, Schön and Lindsten (2014) average log p(y, s) in their step 2, which has no closed-form
maximizer. This module averages E[log p(y, z, s)]. The signals must have about unit variance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from switchid.core.linalg import GRAM_RESOLUTION, floor_covariance
from switchid.core.types import Array
from switchid.inference.kalman import PathPosterior, SmootherSums
from switchid.inference.observations import LinearSystem
from switchid.state_space.ties import EquationTies, Ties


@dataclass(frozen=True)
class MStepSettings:
    """The constants of the M-step, for signals and states of unit variance.

    Attributes
    ----------
    output_noise_floor : float
        The minimum eigenvalue of R. It bounds the likelihood of a stuck sensor or noiseless data.
    state_noise_floor : float
        The minimum eigenvalue of Q, which keeps a nearly singular Q above rounding error.
    damping : float
        Relative Levenberg-Marquardt damping. It leaves unidentified coefficients unchanged.
    shrinkage_weight : float
        The weight, in samples, of the prior that shrinks each mode's Q and R to a common value,
        where they are similar.
    max_cg_iterations : int
        Of conjugate gradients for the shared columns. One is exact if the covariance is shared too,
        and each increases the objective.
    """

    output_noise_floor: float = 1e-10
    state_noise_floor: float = 1e-12
    damping: float = 1e-11
    shrinkage_weight: float = 10.0
    max_cg_iterations: int = 10


M_STEP = MStepSettings()


class Moments(NamedTuple):
    """Expected sums over each mode's samples, for the equation ``target = matrix x + noise``.

    Attributes
    ----------
    xx : (K, d, d) array
        The last regressor is 1, so ``xx[:, -1, -1]`` is the sample count.
    tx : (K, size, d) array
    tt : (K, size, size) array
    """

    xx: Array
    tx: Array
    tt: Array

    @classmethod
    def from_smoother_sums(cls, sums: SmootherSums, matrices: Array, covs: Array) -> Moments:
        """Convert the sums that the smoother computed under `matrices` and `covs`."""
        noise_x = covs @ sums.matrix_gradient
        tx = matrices @ sums.moments + noise_x
        sample_counts = sums.moments[:, -1:, -1:]
        noise_noise = sample_counts * covs + covs @ sums.twice_covariance_gradient @ covs
        return cls(sums.moments, tx, tx @ matrices.mT + matrices @ noise_x.mT + noise_noise)

    def compute_scatter(self, matrices: Array) -> Array:
        """Return the expected sums of residual outer products under `matrices`."""
        half = self.tt / 2 + (matrices @ self.xx / 2 - self.tx) @ matrices.mT
        return half + half.mT

    def average_with(self, new: Moments, step_size: float) -> Moments:
        """Return ``(1 - step_size) * self + step_size * new``."""
        return Moments(*((1 - step_size) * a + step_size * b for a, b in zip(self, new)))


def compute_moments(system: LinearSystem, posterior: PathPosterior) -> tuple[Moments, Moments]:
    """Return the moments of the state equation and of the output equation."""
    return (
        Moments.from_smoother_sums(posterior.state, system.dynamics_matrix, system.Q),
        Moments.from_smoother_sums(posterior.output, system.output_matrix, system.R),
    )


def update_system(
    system: LinearSystem, state: Moments, output: Moments, offsets: bool, ties: Ties
) -> LinearSystem:
    """Solve each mode's two least-squares problems. The initial state distribution is unchanged.

    Parameters
    ----------
    system : LinearSystem
        The current estimate.
    state, output : Moments
        With K + 1 and K entries; the last entry of `state` belongs to the initial states.
    offsets : bool
        Whether the coefficients of the constant regressor are free.
    ties : Ties
        The result satisfies them, even if `system` does not.
    """
    state_ties, output_ties = ties.split_equations(system)
    dynamics, Q = system.dynamics_matrix.copy(), system.Q.copy()
    mode_moments = Moments(*(moment[:-1] for moment in state))
    dynamics[:-1], Q[:-1] = _update_equation(
        mode_moments, dynamics[:-1], Q[:-1], offsets, state_ties, M_STEP.state_noise_floor
    )
    output_matrix, R = _update_equation(
        output, system.output_matrix, system.R, offsets, output_ties, M_STEP.output_noise_floor
    )
    return LinearSystem(dynamics, Q, output_matrix, R)


def damp_moments(xx: Array, offsets: bool) -> tuple[Array, Array]:
    """Add damping to the moments of the regressors whose coefficients are free.

    A mode with few more samples than coefficients can interpolate them, so its likelihood is
    unbounded. Such a mode gets a damping of one sample, and its covariance is not estimated.

    Returns
    -------
    damped : (K, d, d) array, or (K, d - 1, d - 1) without `offsets`
    is_estimable : (K,) bool array
        Whether the mode has enough samples.
    """
    width = xx.shape[1] if offsets else xx.shape[1] - 1
    sample_counts = xx[:, -1, -1]
    is_estimable = sample_counts >= 2 * xx.shape[1] + 2
    diagonal = np.arange(width)
    damped = xx[:, :width, :width].copy()
    damping = np.where(is_estimable, M_STEP.damping * sample_counts, 1.0)
    damped[:, diagonal, diagonal] *= 1 + M_STEP.damping
    damped[:, diagonal, diagonal] += damping[:, None]
    return damped, is_estimable


def eliminate_free_columns(xx: Array, shared_mask: Array) -> Array:
    """Return the (K, shared, d) change of a matrix per unit change of each shared column.

    The free columns compensate by least squares under the (K, d, d) moments `xx`. With this result
    E, the moments that remain for the shared columns are the Schur complement ``E xx E'``.
    """
    shared, free = np.flatnonzero(shared_mask), np.flatnonzero(~shared_mask)
    directions = np.tile(np.eye(len(shared_mask))[shared], (len(xx), 1, 1))
    directions[..., free] = -np.linalg.solve(
        xx[:, *np.ix_(free, free)], xx[:, *np.ix_(free, shared)]
    ).mT
    return directions


def compute_pooled_whiteners(precisions: Array, grams: Array, counts: Array) -> tuple[Array, Array]:
    """Return (L, M) such that the sum of ``precisions[k] (x) grams[k]`` is white in Z for L Z M.

    This is exact if the (K, size, size) `precisions` are proportional. `counts` are their weights.
    """
    weights = counts + 1.0
    left = compute_whitening_matrix(np.average(precisions, 0, weights), 0.0).mT
    scales = np.abs((left.T @ precisions @ left).trace(axis1=1, axis2=2)) / len(left)
    if not grams.size:
        return left, grams[0]
    return left, compute_whitening_matrix(np.tensordot(scales, grams, 1), 0.0)


def _solve_shared_step(
    gradient: Array, xx: Array, covs: Array, counts: Array, mask: Array
) -> Array:
    """Return the (K, size, d) Newton step in the shared columns, with the free ones eliminated."""
    directions, precisions = eliminate_free_columns(xx, mask), np.linalg.inv(covs)
    grams = directions @ xx @ directions.mT
    left, right = compute_pooled_whiteners(precisions, grams, counts)
    target = (left.T @ precisions @ gradient @ directions.mT @ right.T).sum(0)
    precisions, grams = left.T @ precisions @ left, right @ grams @ right.T
    hessian = LinearOperator(
        (target.size, target.size),
        lambda step: (precisions @ step.reshape(target.shape) @ grams).sum(0),
        dtype=float,
    )
    step = cg(hessian, target.ravel(), maxiter=M_STEP.max_cg_iterations)[0]
    return left @ step.reshape(target.shape) @ right @ directions


def _update_equation(
    moments: Moments, matrices: Array, covs: Array, offsets: bool, ties: EquationTies, floor: float
) -> tuple[Array, Array]:
    damped, is_estimable = damp_moments(moments.xx, offsets)
    width, updated = damped.shape[1], ties.project_matrices(matrices)
    covs, sample_counts = ties.project_covs(covs), moments.xx[:, -1:, -1:]
    gradient, mask = (moments.tx - updated @ moments.xx)[..., :width], ties.shared_mask[:width]
    free = np.flatnonzero(~mask)
    updated[..., free] += np.linalg.solve(damped[:, *np.ix_(free, free)], gradient[..., free].mT).mT
    if mask.any():
        counts = sample_counts.ravel()
        updated[..., :width] += _solve_shared_step(gradient, damped, covs, counts, mask)
    scatter = moments.compute_scatter(updated)
    if ties.is_cov_shared:
        estimate = (scatter.sum(0) / sample_counts.sum())[None].repeat(len(covs), axis=0)
    else:
        pooled = _compute_harmonic_mean(np.linalg.inv(covs))
        weight = compute_shrinkage(covs).weight if len(covs) > 1 else 0.0
        shrunk = (scatter + weight * pooled) / (sample_counts + weight)
        estimate = np.where(is_estimable[:, None, None], shrunk, pooled)
    return updated, ties.project_covs(floor_covariance(ties.project_covs(estimate), floor))


def _compute_harmonic_mean(precisions: Array) -> Array:
    return np.linalg.inv(precisions.sum(0)) * len(precisions)


class Shrinkage(NamedTuple):
    """The penalty in nats, its (K, n, n) gradient, and the prior's current weight in samples."""

    penalty: float
    gradient: Array
    weight: float


def compute_shrinkage(covs: Array) -> Shrinkage:
    """Evaluate the prior that shrinks the (K, n, n) `covs` toward their harmonic mean H::

        penalty = d if d < c else c (1 + log(d / c))
        d       = nu / 2 * sum(log det S[k] - log det H)

    d is the negative log density of an inverse Wishart prior of weight nu, with its common scale H
    profiled out. Without it, each mode's Q becomes singular in a different direction, which creates
    local maxima and lowers the held-out likelihood. Under that prior, d is about half the number of
    entries that can differ, and c is one more. Beyond c the weight falls to ``nu c / d``, so
    covariances that differ by orders of magnitude are hardly biased.
    """
    (count, size, _), precisions = covs.shape, np.linalg.inv(covs)
    pooled = _compute_harmonic_mean(precisions)
    ratios = precisions @ pooled
    log_ratio = max(-float(np.linalg.slogdet(ratios)[1].sum()), 0.0)
    threshold = 1 + (count - 1) * size * (size + 1) / 4
    divergence = M_STEP.shrinkage_weight / 2 * log_ratio
    excess = max(divergence / threshold, 1.0)
    weight = M_STEP.shrinkage_weight / excess
    gradient = weight / 2 * (precisions - ratios @ precisions)
    return Shrinkage(
        min(divergence, threshold) + threshold * float(np.log(excess)), gradient, weight
    )


def compute_whitening_matrix(covs: Array, ridge: float) -> Array:
    """Return W with ``W (cov + ridge I) W' = I``. It is finite for a singular covariance."""
    values, vectors = np.linalg.eigh(covs)
    values = np.maximum(values, GRAM_RESOLUTION * np.abs(values[..., -1:])) + ridge
    return vectors.mT / np.sqrt(values)[..., None]


def update_initial_state(system: LinearSystem, state: Moments) -> LinearSystem:
    """Estimate `initial_mean` and `initial_cov` from the (K + 1) moments of the state equation.

    With one record, the maximum likelihood distribution is a point mass, which does not generalize
    to new records. The marginal distribution of all states therefore acts as a prior with the
    weight of n + 1 records. That weight decays quadratically beyond n + 1 real records.
    """
    n, record_count = system.n_states, state.xx[-1, -1, -1]
    prior_count = (n + 1) * min(1.0, (n + 1) / record_count) ** 2
    weight, total = prior_count / state.xx[:, -1, -1].sum(), record_count + prior_count
    mean = (state.tx[-1, :, -1] + weight * state.tx[:, :, -1].sum(0)) / total
    second_moment = (state.tt[-1] + weight * state.tt.sum(0)) / total
    dynamics, Q = system.dynamics_matrix.copy(), system.Q.copy()
    dynamics[-1, :, -1] = mean
    Q[-1] = floor_covariance(second_moment - np.outer(mean, mean), M_STEP.output_noise_floor)
    return system._replace(dynamics_matrix=dynamics, Q=Q)
