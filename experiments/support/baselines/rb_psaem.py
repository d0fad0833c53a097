"""Rao-Blackwellized PSAEM as the poster of Svensson, Schön and Lindsten (2014) states it.

`si.fit_state_space` improves its start before SAEM and decides when to stop. To compare iteration
by iteration, this is the bare loop around the same kernel, `si.CPFAS`, with the M-step and the
step sizes of the other two methods. A sweep's paths coincide but for their last samples, so the one
that is drawn represents them all.
"""

from itertools import count

import numba
import numpy as np
import torch

import switchid as si
from support.baselines import particle_em


@numba.njit
def _multiply_matrices(left, right):
    result = np.zeros((left.shape[0], right.shape[1]))
    for i, j, k in np.ndindex(*result.shape, len(right)):
        result[i, j] += left[i, k] * right[k, j]
    return result


@numba.njit
def _invert_matrix(matrix):
    """In place, by Gauss-Jordan steps. The matrix is positive definite."""
    for k in range(len(matrix)):
        pivot, matrix[k, k] = matrix[k, k], 1.0
        for j in range(len(matrix)):
            matrix[k, j] /= pivot
        for i in range(len(matrix)):
            if i != k:
                factor, matrix[i, k] = matrix[i, k], 0.0
                for j in range(len(matrix)):
                    matrix[i, j] -= factor * matrix[k, j]


@numba.njit
def _add_in_place(target, values):
    for index in np.ndindex(target.shape):
        target[index] += values[index]


@numba.njit
def _solve_block_tridiagonal(blocks, links, shifts):
    """The means, covariances and cov(z[t], z[t + 1]) of a Gaussian chain in information form.

    Its precision has the (T, n, n) `blocks` on the diagonal and minus the `links` above them.
    `blocks` and the (T, n, 1) `shifts` are overwritten.
    """
    gains, means, cross_covs = np.zeros_like(links), np.zeros_like(shifts), np.zeros_like(links)
    for t in range(len(blocks)):
        _invert_matrix(blocks[t])
        _add_in_place(means[t], _multiply_matrices(blocks[t], shifts[t]))
        if t < len(links):
            _add_in_place(gains[t], _multiply_matrices(blocks[t], links[t]))
            _add_in_place(blocks[t + 1], -_multiply_matrices(links[t].T, gains[t]))
            _add_in_place(shifts[t + 1], _multiply_matrices(links[t].T, means[t]))
    for t in range(len(links) - 1, -1, -1):
        _add_in_place(means[t], _multiply_matrices(gains[t], means[t + 1]))
        _add_in_place(cross_covs[t], _multiply_matrices(gains[t], blocks[t + 1]))
        _add_in_place(blocks[t], _multiply_matrices(cross_covs[t], gains[t].T))
    return means[..., 0], blocks, cross_covs


def smooth_states(model, y, u, modes):
    """The states' means, covariances and cov(z[t], z[t + 1]), given the (T,) `modes`."""
    A, B, C, D, Q, R = (getattr(model, name).numpy() for name in "ABCDQR")
    moved, precision = modes[1:], np.linalg.inv(Q)
    back, seen = A.mT @ precision, C.mT @ np.linalg.inv(R)
    blocks = (seen @ C)[modes]
    blocks[0] += np.eye(model.n_states)
    blocks[1:] += precision[moved]
    blocks[:-1] += (back @ A)[moved]
    shifts = seen[modes] @ (y[..., None] - D[modes] @ u[..., None])
    shifts[1:] += (precision @ B)[moved] @ u[:-1, :, None]
    shifts[:-1] -= (back @ B)[moved] @ u[:-1, :, None]
    return _solve_block_tridiagonal(blocks, back[moved], shifts)


def compute_statistics(model, y, u, modes):
    """Those of `particle_em.compute_statistics`, with the states integrated out."""
    (means, covs, cross_covs), n = smooth_states(model, y, u, modes), model.n_states
    indicators = (modes == np.arange(model.n_modes)[:, None]).astype(float)
    steps, readings = np.c_[means[:-1], u[:-1], means[1:]], np.c_[means, u, y]
    of_states = (steps.T * indicators[:, None, 1:]) @ steps
    of_outputs = (readings.T * indicators[:, None]) @ readings
    shared = np.tensordot(indicators[:, 1:], cross_covs, 1)
    of_states[:, :n, :n] += np.tensordot(indicators[:, 1:], covs[:-1], 1)
    of_states[:, -n:, -n:] += np.tensordot(indicators[:, 1:], covs[1:], 1)
    of_states[:, :n, -n:] += shared
    of_states[:, -n:, :n] += shared.mT
    of_outputs[:, :n, :n] += np.tensordot(indicators, covs, 1)
    return of_states, of_outputs, indicators[:, :-1] @ indicators[:, 1:].T, indicators.sum(1)


def run_rb_psaem(model, y, u, rng, burn_in, n_particles=3):
    """Each iteration's model, without end. `y` is (T, outputs) and `u` is (T, inputs)."""
    draw, average = None, None
    for iteration in count():
        kernel = si.CPFAS(model, n_particles)
        kernel.initial_params = draw
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**62)))
            kernel.setup(0, torch.from_numpy(u), torch.from_numpy(y))
            draw = kernel.sample(kernel.initial_params)
        found = compute_statistics(model, y, u, draw["modes"].long().numpy())
        average = particle_em.average_statistics(average, found, iteration - burn_in)
        model = particle_em.run_m_step(*average, model.n_states)
        yield model
