"""Gaussian and Student output noise.

With p outputs, scale matrix S and squared Mahalanobis distance d = e' S^-1 e, the log densities
of a residual e are

    Gaussian:  -(p log(2 pi) + log det S + d) / 2
    Student:   log c(nu, p) - (log det S + (nu + p) log(1 + d / nu)) / 2.

Student noise is a Gaussian scale mixture. Its M-step is iteratively reweighted least squares
(IRLS) with weights (nu + p) / (nu + d) (Lange, Little and Taylor, 1989).
"""

from functools import cached_property

import numpy as np
from scipy.special import gammaln

from switchid.core.types import Array
from switchid.kernels import densities

# Used until the degrees of freedom are estimated; the value that Lange et al. (1989) recommend.
INITIAL_DEGREES_OF_FREEDOM = 4.0


class NoiseModel:
    """Zero-mean noise of K modes.

    Parameters
    ----------
    scale : (K, outputs, outputs)
        The covariance of Gaussian noise, or the scale matrix of Student noise.
    degrees_of_freedom : (K,), optional
        None for Gaussian noise.
    """

    def __init__(self, scale: Array, degrees_of_freedom: Array | None = None) -> None:
        self.scale, self.degrees_of_freedom = scale, degrees_of_freedom
        mode_count, self.n_outputs, _ = scale.shape
        if self.n_outputs == 1:  # LAPACK's call overhead would be 5% of a small fit
            self.cholesky_factor = np.sqrt(scale)
            self._whitening = 1 / self.cholesky_factor
        else:
            self.cholesky_factor = np.linalg.cholesky(scale)
            self._whitening = np.linalg.inv(self.cholesky_factor)
        self._log_normalizer = np.log(np.diagonal(self._whitening, axis1=1, axis2=2)).sum(1)
        if degrees_of_freedom is None:
            self.kernel_degrees_of_freedom = np.full(mode_count, np.inf)
            self._log_normalizer -= self.n_outputs / 2 * np.log(2 * np.pi)
        else:
            self.kernel_degrees_of_freedom = degrees_of_freedom
            self._log_normalizer += compute_student_log_normalizer(
                degrees_of_freedom, self.n_outputs
            )

    @cached_property
    def covariance(self) -> Array:
        """(K, outputs, outputs); infinite for Student noise with at most 2 degrees of freedom."""
        freedom = self.degrees_of_freedom
        if freedom is None:
            return self.scale
        inflation = np.full(len(freedom), np.inf)
        np.divide(freedom, freedom - 2, out=inflation, where=freedom > 2)
        return np.where(self.scale == 0, 1.0, inflation[:, None, None]) * self.scale

    def fill_squared_distances(self, means: Array, y: Array, out: Array, start: int = 0) -> None:
        """Write the squared Mahalanobis distances of `y` from `means` to `out`.

        Parameters
        ----------
        means : (K, outputs, samples)
        y : (outputs, samples)
        out : (K, T)
            Written from column `start`.
        """
        densities.compute_squared_distances(means, y, self._whitening, out, start)

    def compute_squared_distances(self, residuals: Array) -> Array:
        """Compute the (K, T) squared Mahalanobis norms of (K, outputs, T) `residuals`."""
        distances = np.empty((len(residuals), residuals.shape[2]))
        self.fill_squared_distances(residuals, np.zeros(residuals.shape[1:]), distances)
        return distances

    def compute_irls_weights(self, squared_distances: Array) -> Array:
        """Compute the (K, T) IRLS weights of Student noise from (K, T) `squared_distances`."""
        freedom = self.kernel_degrees_of_freedom[:, None]
        return (freedom + self.n_outputs) / (freedom + squared_distances)

    def convert_to_log_densities(
        self, squared_distances: Array, valid_mask: Array, start: int = 0
    ) -> None:
        """Replace `squared_distances` by log densities, in place.

        Parameters
        ----------
        squared_distances : (K, T)
            Converted from column `start`, for the length of `valid_mask`.
        valid_mask : (samples,) bool
            The log density is 0 where it is False.
        """
        densities.compute_log_densities(
            squared_distances,
            start,
            valid_mask,
            self._log_normalizer,
            self.kernel_degrees_of_freedom,
            self.n_outputs,
        )


def compute_student_log_normalizer(degrees_of_freedom: Array, output_count: int) -> Array:
    """Compute log c(nu, p), the log density at 0 of the standard Student distribution."""
    shape = degrees_of_freedom / 2
    log_gamma_ratio = gammaln(shape + output_count / 2) - gammaln(shape)
    return log_gamma_ratio - output_count / 2 * np.log(2 * np.pi * shape)
