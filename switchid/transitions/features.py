"""Signals on which the transitions depend."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array
from switchid.kernels.scaling import compute_scaling


@dataclass(frozen=True)
class TransitionFeatures:
    """F features of the training data, standardized for the M-step.

    Attributes
    ----------
    values : (F, T)
        In the user's units, with NaN where missing.
    centers, scales : (F,)
        The scale of a constant feature is infinite.
    regressors : (1 + F, T)
        A row of ones, then the standardized features. All are zero at a sample that starts a
        record or lacks a feature.
    """

    values: Array
    centers: Array
    scales: Array
    regressors: Array

    @classmethod
    def from_values(cls, values: Array, offsets: Array) -> TransitionFeatures:
        """Standardize the (F, T) `values` of records that start at `offsets`."""
        valid_mask = np.isfinite(values).all(0)
        centers, scales, is_constant = compute_scaling(values[:, valid_mask].T)
        scales[is_constant] = np.inf
        valid_mask[offsets[:-1]] = False
        standardized = (values - centers[:, None]) / scales[:, None]
        regressors = np.vstack((np.ones(len(valid_mask)), standardized))
        return cls(values, centers, scales, np.where(valid_mask, regressors, 0.0))

    @cached_property
    def deviations(self) -> Array:
        """(F,), `scales` with zero for a constant feature."""
        return np.where(np.isinf(self.scales), 0.0, self.scales)

    @cached_property
    def covariance(self) -> Array:
        """(F, F), in the user's units, over the samples that have `regressors`."""
        centered = self.regressors[1:] * self.deviations[:, None]
        return centered @ centered.T / max(self.regressors[0].sum(), 1.0)

    def whiten(self, directions: Array) -> tuple[Array, Array]:
        """Whiten the combinations ``directions @ values``, and drop those that are dependent.

        Returns
        -------
        regressors : (1 + D, T)
            Like the attribute, with uncorrelated rows of unit mean square.
        basis : (D, F)
            The weights of the centered features in those rows.
        """
        norms = np.linalg.norm(directions * self.deviations, axis=1)
        directions = directions[norms > 0] / norms[norms > 0, None]
        variances, vectors = np.linalg.eigh(directions @ self.covariance @ directions.T)
        is_kept = variances > GRAM_RESOLUTION * variances.max(initial=0.0)
        basis = (vectors[:, is_kept] / np.sqrt(variances[is_kept])).T @ directions
        rows = (basis * self.deviations) @ self.regressors[1:]
        return np.vstack((self.regressors[0], rows)), basis
