"""The covariance of an estimate, and standard errors from it.

The covariance is the inverse of the observed information, which is minus the derivative of the
exact gradient. If the innovations are autocorrelated, the block of the emission parameters is
replaced by the sandwich estimate ``H^-1 J H^-1``, where J is the long-run covariance of the
per-sample scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import oaconvolve
from torch import Tensor

from switchid.core.types import Array
from switchid.fitting.whiteness import WhitenessTest


@dataclass(frozen=True)
class CovarianceSettings:
    """The numerical settings of standard errors."""

    # Of the central differences, in approximate standard errors.
    difference_step: float = 1e-2
    # A direction with less than this fraction of its parameters' own information is unidentified.
    rank_tolerance: float = 1e-7
    # The level of the whiteness test that selects the sandwich estimate.
    significance_level: float = 0.05
    # Prewhitening by a root closer to 1 would amplify noise without bound.
    max_root: float = 0.995


SETTINGS = CovarianceSettings()


class StandardErrors(dict[str, Any]):
    """Standard errors by name, with NaN where the data do not identify a value.

    For a NARX fit the names are the model's attributes, which are also attributes here. For a
    custom fit they are those of `fit.params`.

    Attributes
    ----------
    uncorrected : StandardErrors
        From the observed information alone. It is this object if the residuals are white.
    """

    _uncorrected: StandardErrors | None = None

    @property
    def uncorrected(self) -> StandardErrors:
        return self if self._uncorrected is None else self._uncorrected

    @property
    def params(self) -> dict[str, Tensor]:
        return self

    @property
    def coefficients(self) -> list[dict[str, Any]] | None:
        return self.get("coefficients")

    @property
    def noise_variance(self) -> Tensor | None:
        return self.get("noise_variance")

    @property
    def transition(self) -> Tensor | None:
        return self.get("transition")

    @property
    def degrees_of_freedom(self) -> Tensor | None:
        return self.get("degrees_of_freedom")

    @property
    def switch_weights(self) -> dict[str, Tensor] | None:
        return self.get("switch_weights")


class LocalLikelihood(NamedTuple):
    """A log-likelihood near its maximum, in d coordinates that are zero there.

    Each coordinate must be scaled so that its standard error is about 1, within a factor of 10.

    Attributes
    ----------
    size : int
        d.
    emission_size : int
        The first n coordinates belong to the emissions, and the others to the chain.
    compute_gradient : callable
        From (d,) coordinates to the (d,) gradient, with the modes summed out.
    compute_sample_scores : callable
        Returns the (T, n) contributions of the samples to the gradient at zero.
    missing_information : (d, d), optional
        Subtracted from the information, if the gradient is conditional on sampled modes
        (Louis, 1982).
    compute_prior_information : callable, optional
        Returns the (n, n) part of the information that comes from priors.
    """

    size: int
    emission_size: int
    compute_gradient: Callable[[Array], Array]
    compute_sample_scores: Callable[[], Array]
    missing_information: Array | None = None
    compute_prior_information: Callable[[], Array] | None = None


class ParameterCovariance(NamedTuple):
    """The covariance of an estimate, in the coordinates of its `LocalLikelihood`.

    Attributes
    ----------
    matrix : (d, d)
        Zero along unidentified directions.
    uncorrected : (d, d) or None
        The inverse information, if `matrix` is corrected for autocorrelation.
    null_space : (d, m)
        The unidentified directions.
    """

    matrix: Array
    uncorrected: Array | None
    null_space: Array

    def build_standard_errors(
        self,
        jacobian: Array,
        format_errors: Callable[[Array], dict[str, Any]],
        null_effects: Array | None = None,
    ) -> StandardErrors:
        """Propagate the covariance to N reported quantities, by the delta method.

        Parameters
        ----------
        jacobian : (N, d)
        format_errors : callable
            Arranges (N,) standard errors by name.
        null_effects : (N, m), optional
            The changes of the quantities along unidentified directions outside the coordinates.
        """
        null_variance = np.sum((jacobian @ self.null_space) ** 2, axis=1)
        if null_effects is not None:
            null_variance += np.sum(null_effects**2, axis=1)

        def propagate_covariance(covariance: Array) -> StandardErrors:
            variance = np.maximum(np.einsum("ij,ij->i", jacobian @ covariance, jacobian), 0.0)
            errors = np.where(null_variance > 1e-3 * variance, np.nan, np.sqrt(variance))
            return StandardErrors(format_errors(errors))

        errors = propagate_covariance(self.matrix)
        if self.uncorrected is not None:
            errors._uncorrected = propagate_covariance(self.uncorrected)
        return errors


def estimate_covariance(
    likelihood: LocalLikelihood, whiteness: WhitenessTest
) -> ParameterCovariance:
    """Invert the observed information, and correct it if the innovations are autocorrelated."""
    information = compute_observed_information(
        likelihood.compute_gradient, np.zeros(likelihood.size), np.ones(likelihood.size)
    )
    if likelihood.missing_information is not None:
        information -= likelihood.missing_information
    covariance, null_space = invert_information(information)
    if not likelihood.emission_size or whiteness.p_value >= SETTINGS.significance_level:
        return ParameterCovariance(covariance, None, null_space)
    # The correction is computed with the chain's parameters held fixed.
    block = (slice(likelihood.emission_size),) * 2
    conditional = invert_information(information[block])[0]
    corrected = covariance.copy()
    corrected[block] += compute_sandwich_covariance(conditional, likelihood.compute_sample_scores())
    corrected[block] -= conditional
    if likelihood.compute_prior_information is not None:
        corrected[block] += conditional @ likelihood.compute_prior_information() @ conditional
    return ParameterCovariance(corrected, covariance, null_space)


def compute_observed_information(
    compute_gradient: Callable[[Array], Array], point: Array, scales: Array
) -> Array:
    """Return minus the Hessian at the (d,) `point`, with steps in proportion to `scales`."""
    steps = SETTINGS.difference_step * scales
    rows = [compute_gradient(point - h) - compute_gradient(point + h) for h in np.diag(steps)]
    matrix = np.array(rows).reshape(len(point), len(point)) / (2 * steps[:, None])
    return (matrix + matrix.T) / 2


def invert_information(matrix: Array) -> tuple[Array, Array]:
    """Return the covariance of the identified directions, and the other directions as columns."""
    scales = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0))
    values, vectors = np.linalg.eigh(matrix / scales / scales[:, None])
    vectors, is_identified = vectors / scales[:, None], values > SETTINGS.rank_tolerance
    identified = vectors[:, is_identified]
    return (identified / values[is_identified]) @ identified.T, vectors[:, ~is_identified]


def compute_sandwich_covariance(covariance: Array, sample_scores: Array) -> Array:
    """Correct a (n, n) inverse information for correlation between the (T, n) `sample_scores`.

    The long-run covariance of the scores is estimated with a Bartlett window, after prewhitening
    by a first-order autoregression (Andrews and Monahan, 1992).
    """
    scores, mixing = _decorrelate_scores(sample_scores)
    roots = _compute_first_autocorrelation(scores)
    white = scores[1:] - roots * scores[:-1]
    remaining_roots = _compute_first_autocorrelation(white)
    persistence = np.mean(4 * remaining_roots**2 / (1 - remaining_roots**2) ** 2)
    bandwidth = int(min(1.1447 * (persistence * len(white)) ** (1 / 3), len(white) / 4))
    window = 1 - np.abs(np.arange(-bandwidth, bandwidth + 1)) / (bandwidth + 1)
    smoothed = oaconvolve(white, window[:, None], mode="same", axes=0)
    # The relative variance that an estimated root gives to a long-run variance. The root's bias
    # shortens a standard error by about half of it, and its variance calls for a Student quantile
    # that is wider by as much again.
    inflation = 4 * np.einsum("ti,ti->i", white**2, scores[:-1] ** 2) / (1 - roots) ** 2
    outer = covariance @ mixing * (1 + np.minimum(inflation, 1.0)) / (1 - roots)
    return outer @ (white.T @ smoothed) @ outer.T


def _decorrelate_scores(scores: Array) -> tuple[Array, Array]:
    """Factor ``scores = columns @ mixing.T``, with columns uncorrelated at lags 0 and 1.

    One root cannot whiten a sum of a slow and a fast series, and this separates them.
    """
    columns, singular_values, directions = np.linalg.svd(scores, full_matrices=False)
    kept = singular_values >= SETTINGS.rank_tolerance * singular_values[0]
    columns, mixing = columns[:, kept], directions[kept].T * singular_values[kept]
    lagged = columns[1:].T @ columns[:-1]
    rotation = np.linalg.eigh(lagged + lagged.T)[1]
    return columns @ rotation, mixing @ rotation


def _compute_first_autocorrelation(series: Array) -> Array:
    energy = np.einsum("ti,ti->i", series, series) + np.finfo(float).tiny
    roots = np.einsum("ti,ti->i", series[1:], series[:-1]) / energy
    return np.clip(roots, -SETTINGS.max_root, SETTINGS.max_root)
