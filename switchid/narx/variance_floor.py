"""The lower bound on the noise variances during EM.

The likelihood of a switched regression is unbounded, since a mode can fit a few samples or a stuck
sensor exactly. The bound must prevent that without biasing a mode whose noise is merely small.
"""

import numpy as np

from switchid.core.types import Array
from switchid.narx.design_matrix import (
    DesignMatrix,
    Equations,
    compute_resolution_variance,
    compute_variance_floor,
)
from switchid.narx.em import NarxProblem, NarxStatistics
from switchid.narx.settings import SETTINGS


def compute_initial_floor(
    design: DesignMatrix, noise_covariance: Array, must_be_feasible: bool
) -> Array:
    """Compute the (outputs,) floor from the initial (K, outputs, outputs) `noise_covariance`.

    With `must_be_feasible`, the floor is lowered until `noise_covariance` satisfies it.
    """
    floor = compute_variance_floor(design, _compute_mean_variance(noise_covariance))
    if must_be_feasible:
        relative_covariance = noise_covariance / np.sqrt(np.outer(floor, floor))
        floor = floor * min(np.linalg.eigvalsh(relative_covariance).min(), 1.0)
    return floor


def compute_relaxed_floor(
    problem: NarxProblem, equations: Equations, statistics: NarxStatistics
) -> Array:
    """Lower the (outputs,) floor below the noise of each well-determined mode that it constrains.

    The squared median absolute deviation of a mode's residuals is less than half of a Gaussian
    variance, and it is zero for a stuck sensor, which therefore keeps the floor.
    """
    design, floor = problem.design, problem.variance_floor.copy()
    variances = np.diagonal(equations.noise_covariance, axis1=1, axis2=2)
    is_constrained = (variances < 2 * floor).any(1)
    if not is_constrained.any():
        return floor
    resolution = compute_resolution_variance(design, variances.mean(0))
    for mode in np.flatnonzero(is_constrained):
        sample_mask = design.valid_mask & (statistics.probs[mode] > 0.5)
        coefficient_count = max(problem.active[mode].sum(1).max(), 1)
        if sample_mask.sum() >= SETTINGS.min_samples_per_coefficient * coefficient_count:
            residuals = statistics.residuals[mode][:, sample_mask]
            deviations = np.abs(residuals - np.median(residuals, axis=1, keepdims=True))
            robust_variance = np.median(deviations, axis=1) ** 2
            np.minimum(floor, robust_variance, out=floor, where=robust_variance > resolution)
    return floor


def _compute_mean_variance(noise_covariance: Array) -> Array:
    return np.diagonal(noise_covariance, axis1=1, axis2=2).mean(0)
