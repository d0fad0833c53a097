"""Switched regression by kernel expansions on a few selected points: the FVS method.

This is the baseline [21] of Bianchi et al. (2020), who give its kernels, their width, C and the
rule (25). The rest is assumed:

- Feature vector selection adds, one at a time, the point that most improves how well the chosen
  points span all the others in the kernel's feature space.
- The weights minimize C times the mean product of the modes' squared errors, plus each mode's mean
  squared weight. That is least squares in one mode at a time.
- Each mode is then refitted to the samples that it explains best, until those stay the same.
- Of several starts, the one with the least squared error under (25) is kept.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

_MAX_STEPS = 200
_TOLERANCE = 1e-4  # of the product's cost
_SEGMENT_LENGTH = 30


def compute_linear_kernel(first, second):
    return first @ second.T


def make_rbf_kernel(width):
    return partial(_compute_rbf_kernel, width)


def _compute_rbf_kernel(width, first, second):
    return np.exp(-cdist(first, second, "sqeuclidean") / (2 * width**2))


def select_feature_vectors(gram, fitness):
    """The points whose span holds, on average, the fraction `fitness` of each point's image."""
    norms, left, chosen = gram.diagonal().copy(), gram.copy(), []
    while np.mean(left.diagonal() / norms) > 1 - fitness:
        gains = np.einsum("ij,ij,j->i", left, left, 1 / norms) / (left.diagonal() + 1e-9 * norms)
        point = int(gains.argmax())
        left -= np.outer(left[point], left[point] / left[point, point])
        chosen.append(point)
    return chosen


@dataclass
class KernelModel:
    """For each mode, a kernel, its selected points, and their weights followed by a constant."""

    kernels: list
    points: list
    weights: list

    def compute_features(self, x):
        pairs = zip(self.kernels, self.points)
        return [np.c_[kernel(x, points), np.ones(len(x))] for kernel, points in pairs]

    def predict(self, x):
        """Each mode's prediction, (K, T)."""
        return _predict_outputs(self.compute_features(x), self.weights)


def assign_modes(predictions, y):
    """Rule (25): the mode that best explains each output, whatever came before."""
    return np.abs(predictions - y).argmin(0)


def fit_model(x, y, kernels, rng, C=1e3, fitness=0.99, n_starts=10):
    """A model of the (T,) outputs `y` on the (T, n) regressors `x`, with one kernel a mode."""
    points = [x[select_feature_vectors(kernel(x, x), fitness)] for kernel in kernels]
    features = KernelModel(kernels, points, []).compute_features(x)
    ends = [
        _refit_modes(features, y, C, _minimize_product(features, y, C, rng))
        for _ in range(n_starts)
    ]
    best = min(
        ends, key=lambda weights: ((y - _predict_outputs(features, weights)) ** 2).min(0).sum()
    )
    return KernelModel(kernels, points, best)


def _predict_outputs(features, weights):
    return np.stack([columns @ own for columns, own in zip(features, weights)])


def _solve_ridge(columns, y, sample_weights, C):
    size = columns.shape[1] - 1
    weighted = columns.T * (sample_weights * C / len(y))
    penalty = np.diag([*np.full(size, 1 / size), 1e-12])
    return np.linalg.solve(weighted @ columns + penalty, weighted @ y)


def _minimize_product(features, y, C, rng):
    """The weights that are reached from fits to random segments of the record."""
    starts, rows = rng.integers(len(y) - _SEGMENT_LENGTH, size=len(features)), np.arange(len(y))
    segments = [(start <= rows) & (rows < start + _SEGMENT_LENGTH) for start in starts]
    weights = [
        _solve_ridge(each, y, own * len(y) / _SEGMENT_LENGTH, C)
        for each, own in zip(features, segments)
    ]
    squares, before = (y - _predict_outputs(features, weights)) ** 2, np.inf
    for _ in range(_MAX_STEPS):
        for mode, columns in enumerate(features):
            weights[mode] = _solve_ridge(columns, y, np.delete(squares, mode, 0).prod(0), C)
            squares[mode] = (y - columns @ weights[mode]) ** 2
        cost = C * squares.prod(0).mean() + sum(np.mean(each[:-1] ** 2) for each in weights)
        if before - cost < _TOLERANCE * cost:
            break
        before = cost
    return weights


def _refit_modes(features, y, C, weights):
    before = None
    for _ in range(_MAX_STEPS):
        modes = assign_modes(_predict_outputs(features, weights), y)
        if np.array_equal(modes, before):
            break
        weights = [_solve_ridge(columns, y, modes == k, C) for k, columns in enumerate(features)]
        before = modes
    return weights
