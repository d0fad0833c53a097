"""An approximate mode sequence from a switched ARX fit, to initialize the other model families.

A linear system with n states and p outputs has an ARX representation with ceil(n / p) lags if it
is noiseless. Measurement noise adds a moving-average part, which one more lag approximates.
"""

from dataclasses import dataclass, replace

import numpy as np

from switchid.core.dataset import Dataset, SignalNames, interpolate_missing
from switchid.core.types import Array
from switchid.kernels.scaling import compute_scaling
from switchid.narx.estimation import estimate_narx
from switchid.narx.options import NarxArguments
from switchid.transitions.constraints import TransitionConstraints


@dataclass(frozen=True)
class SegmentationSettings:
    """The size of the switched ARX model.

    Attributes
    ----------
    max_components : int
        The fit uses this many principal components of the outputs, or one per state if that is
        more. The number of coefficients grows with the square of the output count.
    rank_tolerance : float
        A component with less than this fraction of the largest variance is a redundant output.
    extra_lags : tuple of int
        Added to ceil(n / p) by successive variants, so that they reach different local maxima.
    samples_per_term : int
        Each mode needs this many samples per regressor, which bounds the lag count.
    min_complete_fraction : float
        The lag count is reduced until this fraction of the samples has no missing regressor.
    max_iterations : int
        The mode sequence converges long before the coefficients do.
    """

    max_components: int = 4
    rank_tolerance: float = 1e-9
    extra_lags: tuple[int, ...] = (1, 0, 2)
    samples_per_term: int = 8
    min_complete_fraction: float = 0.3
    max_iterations: int = 30


SEGMENTATION = SegmentationSettings()


def segment_with_arx(
    dataset: Dataset,
    constraints: TransitionConstraints,
    generator: np.random.Generator,
    *,
    n_states: int = 0,
    lags: int | None = None,
    variant: int = 0,
    ignored_mask: Array | None = None,
) -> Array:
    """Fit a switched ARX model, and return its mode sequence.

    Parameters
    ----------
    dataset : Dataset
        T samples, in any units. Its labels are respected.
    constraints : TransitionConstraints
        They also give the number of modes.
    generator : numpy.random.Generator
        Seeds the fit.
    n_states : int
        The order of the state-space model to approximate, which determines the lag count.
    lags : int, optional
        The lag count, for a model that states one. Short or incomplete records get fewer.
    variant : int
        Selects an entry of `SegmentationSettings.extra_lags`, cyclically.
    ignored_mask : (T,) bool array, optional
        Samples whose outputs are treated as missing.

    Returns
    -------
    (T,) int64 array
    """
    settings, record_count = SEGMENTATION, len(dataset.offsets) - 1
    y, u = _standardize_signals(dataset.y), _standardize_signals(dataset.u)
    is_missing = np.isnan(y).any(1)
    if ignored_mask is not None:
        is_missing |= ignored_mask
    y = _project_outputs(
        interpolate_missing(y, dataset.offsets), max(settings.max_components, n_states)
    )
    if lags is None:
        lags = -(-n_states // y.shape[1]) + settings.extra_lags[variant % len(settings.extra_lags)]
    samples_per_lag = settings.samples_per_term * constraints.n_modes * (y.shape[1] + u.shape[1])
    max_lags = len(y) // max(samples_per_lag, 3 * record_count)
    lags = input_lags = min(lags, max_lags)
    required_count = max(settings.min_complete_fraction * len(y), samples_per_lag * (lags + 1))
    # Interpolated outputs would form their own mode, so first trade output lags for input lags.
    for output_lags in range(lags, -1 if u.size else min(lags, 1) - 1, -1):
        extended_lags = min(2 * lags - output_lags, max_lags)
        is_incomplete = _dilate_mask(is_missing, output_lags)
        is_incomplete |= _dilate_mask(np.isnan(u).any(1), extended_lags)
        if (~is_incomplete).sum() - extended_lags * record_count >= required_count:
            y[is_missing], lags, input_lags = np.nan, output_lags, extended_lags
            break
    else:
        u = interpolate_missing(u, dataset.offsets)
    arguments = NarxArguments(
        lags=lags,
        input_lags=list(range(input_lags + 1)) if u.size else None,
        select=False,
        noise="gaussian",
        allowed_transitions=constraints.allowed,
        initial_probs=constraints.initial_probs,
        seed=int(generator.integers(2**32)),
        max_iterations=settings.max_iterations,
    )
    outputs = SignalNames.from_count("y", y.shape[1])
    inputs = SignalNames.from_count("u", u.shape[1])
    reduced = replace(dataset, y=y, u=u, outputs=outputs, inputs=inputs)
    return estimate_narx(reduced, constraints.n_modes, arguments).modes.astype(np.int64)


def _standardize_signals(signals: Array) -> Array:
    centers, scales, is_constant = compute_scaling(signals)
    return (signals - centers) / np.where(is_constant, np.inf, scales)


def _dilate_mask(mask: Array, lags: int) -> Array:
    """Mark each sample that is in the (T,) `mask` or at most `lags` samples after one that is."""
    return np.convolve(mask, np.ones(lags + 1))[: len(mask)] > 0


def _project_outputs(y: Array, max_components: int) -> Array:
    """Return `y`, or its principal components if it has too many or linearly dependent columns."""
    values, vectors = np.linalg.eigh(y.T @ y)
    rank = (values > SEGMENTATION.rank_tolerance * values[-1]).sum()
    count = int(np.clip(rank, 1, max_components))
    return y if count == y.shape[1] else y @ vectors[:, -count:]
