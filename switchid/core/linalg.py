"""Operations on Gram and covariance matrices that remain valid when those are singular."""

import math

import numpy as np

from switchid.core.types import Array

# A float64 Gram matrix cannot resolve less than this fraction of a column's energy.
GRAM_RESOLUTION = 1e-13


def floor_covariance(covariance: Array, floor: Array | float) -> Array:
    """Return the maximum-likelihood covariance subject to ``covariance >= diag(floor)``.

    The eigenvalues are clipped in the coordinates where the floor is the identity. They also stay
    above the rounding error of the largest, so that the result has a Cholesky factor.

    Parameters
    ----------
    covariance : (..., n, n)
        The unconstrained estimate.
    floor : float or (n,)
        The minimum variance, above zero.
    """
    size = covariance.shape[-1]
    if size == 1:
        return np.maximum(covariance, floor)
    deviation = np.sqrt(np.broadcast_to(floor, size))
    unit = np.outer(deviation, deviation)
    values, vectors = np.linalg.eigh(covariance / unit)
    values = np.maximum(values, np.maximum(1.0, 10 * GRAM_RESOLUTION * values[..., -1:]))
    clipped = (vectors * values[..., None, :]) @ vectors.mT
    return (clipped + clipped.mT) / 2 * unit


def find_dependent_columns(gram: Array) -> Array:
    """Mark the columns that are zero or in the span of earlier ones.

    This is a Cholesky factorization that skips each pivot lost in rounding.

    Parameters
    ----------
    gram : (n, n)

    Returns
    -------
    (n,) bool
    """
    factor, tolerance = np.zeros_like(gram), GRAM_RESOLUTION * gram.diagonal()
    for j in range(len(gram)):
        remainder = gram[j, j:] - factor[:j, j] @ factor[:j, j:]
        if remainder[0] > tolerance[j]:
            factor[j, j:] = remainder / math.sqrt(remainder[0])
    return factor.diagonal() == 0
