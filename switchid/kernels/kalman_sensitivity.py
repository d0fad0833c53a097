"""A Kalman filter in complex arithmetic, for complex-step derivatives of its predictions.

With matrices ``M + i h dM`` and a tiny h, the imaginary part of each result is h times its
derivative along dM, free of cancellation (Squire and Trapp, 1998).

This recursion cannot be that of `kalman_filter`, for two reasons. The complex step requires every
operation to be analytic, and that filter clamps its pivots and variances. The Fisher information
needs each output's conditional mean and variance, and that filter conditions on outputs that are
whitened by a factor of R, which itself depends on the parameters. Here only rational operations
occur, on the joint covariance of the state and the raw outputs. The likelihood and its gradient
come from `kalman_smoother`, so rounding error here affects only the curvature.
"""

from switchid.core.types import Array
from switchid.kernels.compilation import StaticSize
from switchid.kernels.intrinsics import compile_without_allocation, inline_subroutine
from switchid.kernels.kalman_filter import PathSamples, SystemMatrices, get_dimensions


@inline_subroutine
def _propagate_moments(
    joint: Array,
    start: int,
    size: int,
    matrix: Array,
    noise_cov: Array,
    u: Array,
    work: Array,
    n: int,
) -> None:
    """Write the moments of ``matrix (z, u, 1) + noise`` into `joint`, from row and column `start`.

    `joint` holds covariances, with the means in its last column and z in its first n rows.
    `work` receives the covariance of the result with z.
    """
    last = joint.shape[1] - 1
    for i in range(size):
        mean = matrix[i, n + len(u)]
        for j in range(len(u)):
            mean += matrix[i, n + j] * u[j]
        for j in range(n):
            mean += matrix[i, j] * joint[j, last]
            work[i, j] = 0.0
            for k in range(n):
                work[i, j] += matrix[i, k] * joint[k, j]
        work[i, n] = mean
    for i in range(size):
        joint[start + i, last] = work[i, n]
        for j in range(i + 1):
            cov = noise_cov[i, j]
            for k in range(n):
                cov += work[i, k] * matrix[j, k]
            joint[start + i, start + j] = joint[start + j, start + i] = cov


@inline_subroutine
def _condition_on_entry(joint: Array, index: int, value: float, size: int) -> None:
    """Condition the other entries of `joint` on the `value` of entry `index`."""
    last, precision = joint.shape[1] - 1, 1.0 / joint[index, index]
    for i in range(size):
        if i != index:
            gain = joint[index, i] * precision
            joint[i, last] += gain * (value - joint[index, last])
            for j in range(size):
                joint[i, j] -= gain * joint[index, j]


@compile_without_allocation
def predict_outputs(
    static_states: StaticSize,
    static_outputs: StaticSize,
    system: SystemMatrices,
    samples: PathSamples,
    joint: Array,
    work: Array,
    means: Array,
    variances: Array,
) -> None:
    """Compute each output's moments given the earlier samples and the sample's earlier outputs.

    Parameters
    ----------
    system, samples : with complex matrices and inputs
    joint : (n + p, n + p + 1), the covariance and mean of (z, y), carried from block to block
    work : (n + p, n + 1), workspace
    means, variances : (T, p), receive the results
    """
    dynamics_matrix, Q, output_matrix, R = system
    y, u, past_u, dynamics_index, modes = samples
    n, p = get_dimensions(static_states, static_outputs, Q, R)
    for t in range(len(y)):
        entry, k = dynamics_index[t], modes[t]
        _propagate_moments(joint, 0, n, dynamics_matrix[entry], Q[entry], past_u[t], work, n)
        _propagate_moments(joint, n, p, output_matrix[k], R[k], u[t], work, n)
        for i in range(p):
            for j in range(n):
                joint[n + i, j] = joint[j, n + i] = work[i, j]
        for i in range(p):
            means[t, i], variances[t, i] = joint[n + i, n + p], joint[n + i, n + i]
            if y[t, i] == y[t, i] and variances[t, i].real > 0.0:
                _condition_on_entry(joint, n + i, y[t, i], n + p)
