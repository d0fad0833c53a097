"""L-BFGS on the penalized Kalman likelihood, given sampled mode sequences s[1], ..., s[S]::

    objective = mean_i log p(y | u, s[i]) - shrinkage(Q) - shrinkage(R)

EM converges slowly where the states carry much missing information: in the split of the noise
between Q and R, and in the modes' bases relative to each other. Here the states are integrated
out, and preconditioned L-BFGS needs tens of smoother passes in those directions.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import fmin_l_bfgs_b

from switchid.core.types import Array
from switchid.inference.kalman import PathPosterior, SmootherSums, smooth_path
from switchid.inference.observations import LinearSystem, Observations
from switchid.state_space.m_step import (
    M_STEP,
    Shrinkage,
    compute_pooled_whiteners,
    compute_shrinkage,
    compute_whitening_matrix,
    damp_moments,
    eliminate_free_columns,
)
from switchid.state_space.ties import NO_TIES, EquationTies, Ties


@dataclass(frozen=True)
class LBFGSSettings:
    """The constants of the optimizer.

    Attributes
    ----------
    history_size : int
        The number of stored correction pairs, about the number of evaluations in one run.
    min_precision : float
        Added to the noise precision in the preconditioner. It limits a step in a weakly observable
        direction to about the size of the scaled signals.
    """

    history_size: int = 20
    min_precision: float = 0.2


LBFGS = LBFGSSettings()


class Gradient(NamedTuple):
    """For one equation: the gradient in its matrices, and twice that in its covariances."""

    matrices: Array
    twice_covs: Array


class Penalty(NamedTuple):
    """The penalty in nats, with its (K, ., .) gradients in Q and R."""

    value: float
    Q_gradient: Array
    R_gradient: Array


class OptimizationResult(NamedTuple):
    """A system, its smoother pass on the first mode sequence, and the objective's value."""

    system: LinearSystem
    posterior: PathPosterior
    objective: float


class _Evaluation(NamedTuple):
    result: OptimizationResult
    state_gradient: Gradient
    output_gradient: Gradient


class _Termination(Exception):
    """Raised when the evaluation limit is reached or the objective is not finite."""


class _Reparameterization:
    """Coordinates of one equation in which the Fisher information is near the identity.

    The information of a mode's matrix is about the Kronecker product of the regressor moments and
    the precision with which the outputs determine the equation's noise. EM uses the inverse of Q
    or R for that precision, which is far too large. A point holds [Z E] for each mode, and maps to
    the matrix ``matrices + root Z whitener`` and the covariance ``F F' + floor``, with
    ``F = factor + factor_root E``. One more [Z E] changes the shared columns, and a shared
    covariance, of all K modes at once. The entries after those K, for the initial state, are fixed.
    """

    def __init__(
        self,
        matrices: Array,
        covs: Array,
        sums: SmootherSums,
        disturbances: Array,
        equation_index: Array,
        n_modes: int,
        offsets: bool,
        ties: EquationTies,
        floor: float,
    ) -> None:
        self.matrices, self.covs, self.ties, self.n_modes = matrices, covs, ties, n_modes
        _, size, self.width = matrices.shape
        self.shape, self.floor = (n_modes + 1, size, self.width + size), floor * np.eye(size)
        moments = sums.moments[:n_modes]
        sample_counts = moments[:, -1:, -1:]
        squares = np.stack(
            [disturbances.T * (equation_index == k) @ disturbances for k in range(n_modes)]
        )
        precision = squares - sums.twice_covariance_gradient[:n_modes]
        precision /= np.maximum(sample_counts, 1.0)
        self.root = compute_whitening_matrix(precision, LBFGS.min_precision).mT
        damped, is_estimable = damp_moments(moments, offsets)
        mask = ties.shared_mask[: damped.shape[1]]
        self.whitener, self.shared_whitener = np.zeros((2, n_modes, self.width, self.width))
        if not mask.all():
            free = np.flatnonzero(~mask)
            block = slice(None), free[:, None], free
            self.whitener[block] = compute_whitening_matrix(damped[block], 0.0)
        self.shared_root = np.zeros((size, size))
        if mask.any() or ties.is_cov_shared:
            directions, inverse_root = (
                eliminate_free_columns(damped, mask),
                np.linalg.inv(self.root),
            )
            self.shared_root, right = compute_pooled_whiteners(
                inverse_root.mT @ inverse_root,
                directions @ damped @ directions.mT,
                sample_counts.ravel(),
            )
            self.shared_whitener[:, : len(right), : len(mask)] = right @ directions
        if ties.is_cov_shared:
            root, scale = self.shared_root, 1 / np.sqrt(2 * sample_counts.sum() + 1)
            self.factor_index = slice(n_modes, None)
        else:
            root, scale = self.root, is_estimable[:, None, None] / np.sqrt(2 * sample_counts + 1)
            self.factor_index = slice(n_modes)
        excess, self.factor_mask = covs[:n_modes] - self.floor, np.ones((size, size))
        if ties.is_cov_diagonal:
            self.factor_mask = np.eye(size)
            self.factor = np.sqrt(np.maximum(excess, 0.0))
            root = self.factor_mask / np.linalg.norm(np.linalg.inv(root), axis=-2, keepdims=True)
        else:
            values, vectors = np.linalg.eigh(excess)
            self.factor = vectors * np.sqrt(np.maximum(values, 0.0))[:, None, :]
        self.factor_root = scale * root

    def transform_point(self, point: Array) -> tuple[Array, Array]:
        """Return the matrices and covariances at `point`."""
        point, modes = point.reshape(self.shape), slice(self.n_modes)
        Z, E = point[..., : self.width], point[self.factor_index, :, self.width :]
        self._last_factor = self.factor + self.factor_root @ (self.factor_mask * E)
        matrices, covs = self.matrices.copy(), self.covs.copy()
        matrices[modes] += self.root @ Z[modes] @ self.whitener
        matrices[modes] += self.shared_root @ Z[-1] @ self.shared_whitener
        covs[modes] = self._last_factor @ self._last_factor.mT + self.floor
        return matrices, covs

    def transform_gradient(self, gradient: Gradient) -> Array:
        """Apply the chain rule at the point last passed to `transform_point`."""
        result, modes = np.zeros(self.shape), slice(self.n_modes)
        Z, E = result[..., : self.width], result[self.factor_index, :, self.width :]
        Z[modes] = self.root.mT @ gradient.matrices[modes] @ self.whitener.mT
        Z[-1] = self.shared_root.T @ (gradient.matrices[modes] @ self.shared_whitener.mT).sum(0)
        factor_gradient = self.factor_root.mT @ gradient.twice_covs[modes] @ self._last_factor
        if self.ties.is_cov_shared:
            factor_gradient = factor_gradient.sum(0)
        E[:] = self.factor_mask * factor_gradient
        return result.ravel()


def compute_penalty(system: LinearSystem) -> Penalty:
    """Return the shrinkage penalty on Q and R, which is zero where all modes have the same."""
    Q, R = (
        Shrinkage(0.0, np.zeros_like(covs), 0.0)
        if (covs == covs[0]).all()
        else compute_shrinkage(covs)
        for covs in (system.Q[:-1], system.R)
    )
    return Penalty(Q.penalty + R.penalty, Q.gradient, R.gradient)


def _evaluate_objective(
    system: LinearSystem,
    observations: Observations,
    paths: Sequence[Array],
    disturbances: bool = False,
) -> _Evaluation:
    posteriors = [
        smooth_path(system, observations, path, sums=True, disturbances=disturbances)
        for path in paths
    ]
    state = _average_gradients([posterior.state for posterior in posteriors])
    output = _average_gradients([posterior.output for posterior in posteriors])
    penalty = compute_penalty(system)
    state.twice_covs[:-1] -= 2 * penalty.Q_gradient
    output.twice_covs[:] -= 2 * penalty.R_gradient
    log_likelihood = sum(posterior.log_likelihood for posterior in posteriors) / len(paths)
    result = OptimizationResult(system, posteriors[0], log_likelihood - penalty.value)
    return _Evaluation(result, state, output)


def _average_gradients(sums: Sequence[SmootherSums]) -> Gradient:
    return Gradient(
        np.asarray(sum(each.matrix_gradient for each in sums)) / len(sums),
        np.asarray(sum(each.twice_covariance_gradient for each in sums)) / len(sums),
    )


def optimize_lbfgs(
    system: LinearSystem,
    observations: Observations,
    paths: Sequence[Array],
    max_evaluations: int,
    offsets: bool,
    ties: Ties = NO_TIES,
) -> OptimizationResult:
    """Maximize the objective from `system`, with the initial state distribution held fixed.

    Parameters
    ----------
    system : LinearSystem
        The initial estimate.
    observations : Observations
        T scaled samples.
    paths : sequence of (T,) int64 arrays
        The mode sequences. The preconditioner is computed from the first.
    max_evaluations : int
        Each evaluation costs one smoother pass per mode sequence.
    offsets : bool
        Whether the offsets are free.
    ties : Ties
        `system` must satisfy them.

    Returns
    -------
    OptimizationResult
        The evaluated system with the highest objective.
    """
    initial = _evaluate_objective(system, observations, paths, disturbances=True)
    best = initial.result
    posterior, n = best.posterior, system.n_states
    state_ties, output_ties = ties.split_equations(system)
    state = _Reparameterization(
        system.dynamics_matrix,
        system.Q,
        posterior.state,
        posterior.scaled_disturbances[:, :n],
        observations.compute_dynamics_index(paths[0], system.n_modes),
        system.n_modes,
        offsets,
        state_ties,
        M_STEP.state_noise_floor,
    )
    output = _Reparameterization(
        system.output_matrix,
        system.R,
        posterior.output,
        posterior.scaled_disturbances[:, n:],
        paths[0],
        system.n_modes,
        offsets,
        output_ties,
        M_STEP.output_noise_floor,
    )
    state_size, evaluation_count = int(np.prod(state.shape)), 0

    def compute_loss(point: Array) -> tuple[float, Array]:
        nonlocal best, evaluation_count
        trial = LinearSystem(
            *state.transform_point(point[:state_size]), *output.transform_point(point[state_size:])
        )
        result, state_gradient, output_gradient = (
            _evaluate_objective(trial, observations, paths) if evaluation_count else initial
        )
        gradient = np.concatenate(
            (state.transform_gradient(state_gradient), output.transform_gradient(output_gradient))
        )
        evaluation_count += 1
        if not np.isfinite(result.objective + gradient @ gradient):
            raise _Termination
        if result.objective > best.objective:
            best = result
        if evaluation_count >= max_evaluations:
            raise _Termination
        return -result.objective, -gradient

    origin = np.zeros(state_size + np.prod(output.shape))
    with (
        suppress(_Termination, np.linalg.LinAlgError),
        np.errstate(over="ignore", invalid="ignore"),
    ):
        fmin_l_bfgs_b(compute_loss, origin, m=LBFGS.history_size, factr=1e5)
    return best
