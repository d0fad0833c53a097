"""Gaussian and Student log densities of residuals, and the moments of their mixtures.

With the squared Mahalanobis distance d of a residual with p outputs::

    Gaussian:  log p = log_normalizer - d / 2
    Student:   log p = log_normalizer - (df + p) / 2 * log(1 + d / df)
"""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel

# Distances are clipped to this, so that an overflow gives a small density and not zero.
_MAX_DISTANCE = 1e290


@compile_kernel
def compute_squared_distances(
    means: Array, y: Array, whitening: Array, out: Array, start: int
) -> None:
    """Compute the squared Mahalanobis distance of each sample in each mode.

    Parameters
    ----------
    means : (K, outputs, samples)
    y : (outputs, samples)
    whitening : (K, outputs, outputs)
        The inverse Cholesky factors of the noise covariances.
    out : (K, T)
        Receives the distances, from column `start`.
    """
    mode_count, output_count, sample_count = means.shape
    whitened = np.empty(sample_count)
    for k in range(mode_count):
        distances = out[k, start:]
        for i in range(output_count):
            for j in range(i + 1):
                weight, mean, observed = whitening[k, i, j], means[k, j], y[j]
                for t in range(sample_count):
                    whitened[t] = (whitened[t] if j else 0.0) + weight * (observed[t] - mean[t])
            for t in range(sample_count):
                distances[t] = (distances[t] if i else 0.0) + whitened[t] * whitened[t]


@compile_kernel
def compute_log_densities(
    distances: Array,
    start: int,
    valid_mask: Array,
    log_normalizers: Array,
    degrees_of_freedom: Array,
    n_outputs: int,
) -> None:
    """Replace squared distances by log densities, in place.

    Parameters
    ----------
    distances : (K, T)
        Columns ``start`` to ``start + len(valid_mask)`` are converted.
    valid_mask : (samples,)
        Samples outside the mask get the log density 0.
    log_normalizers : (K,)
        The log densities of a zero residual.
    degrees_of_freedom : (K,)
        Infinite for Gaussian noise.
    """
    for k in range(len(distances)):
        values, log_normalizer, df = distances[k, start:], log_normalizers[k], degrees_of_freedom[k]
        if df < np.inf:
            for t in range(len(valid_mask)):
                values[t] = (df + n_outputs) * math.log1p(values[t] / df)
        for t in range(len(valid_mask)):
            distance = values[t] if values[t] < _MAX_DISTANCE else _MAX_DISTANCE
            values[t] = log_normalizer - 0.5 * distance if valid_mask[t] else 0.0


@compile_kernel
def compute_mixture_moments(probs: Array, means: Array, covariances: Array) -> tuple[Array, Array]:
    """Compute the mean and the covariance of a mixture over modes.

    Parameters
    ----------
    probs : (K, T)
    means : (K, outputs, T)
    covariances : (1 or T, K, outputs, outputs)

    Returns
    -------
    mean : (T, outputs)
    covariance : (T, outputs, outputs)
    """
    mode_count, output_count, sample_count = means.shape
    mean = np.zeros((sample_count, output_count))
    covariance = np.zeros((sample_count, output_count, output_count))
    for t in range(sample_count):
        step = min(t, len(covariances) - 1)
        for k in range(mode_count):
            for i in range(output_count):
                mean[t, i] += probs[k, t] * means[k, i, t]
        for k in range(mode_count):
            if probs[k, t] > 0.0:
                for i in range(output_count):
                    for j in range(output_count):
                        between = (means[k, i, t] - mean[t, i]) * (means[k, j, t] - mean[t, j])
                        covariance[t, i, j] += probs[k, t] * (covariances[step, k, i, j] + between)
    return mean, covariance
