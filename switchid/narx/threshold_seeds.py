"""Initial modes for a guarded model: intervals of one candidate signal (Tong and Lim, 1980).

The samples are sorted by each candidate and pooled into bins, whose Gram matrices give the Gaussian
likelihood of a regression on any run of bins. Dynamic programming then finds the best K runs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array
from switchid.narx.design_matrix import DesignMatrix
from switchid.transitions.guard_selection import GuardCandidates


@dataclass(frozen=True)
class ThresholdSeedSettings:
    """The resolution of the scan. EM then moves the thresholds freely."""

    bin_count: int = 24
    # A bin has at least this many samples per column, so that no run is interpolated.
    min_samples_per_column: int = 2
    # Evenly spaced samples of a longer record.
    max_sample_count: int = 5000
    # With over two modes, this many candidates, those with the best single threshold, are divided.
    divided_candidate_count: int = 2
    # Relative to the Gram matrix of whitened columns. It bounds the gain of an exact fit.
    ridge: float = 1e-9


SETTINGS = ThresholdSeedSettings()


class ThresholdSeed(NamedTuple):
    """(T,) modes, with the log-likelihoods of their regressions and of a single regression."""

    modes: Array
    log_likelihood: float
    pooled_log_likelihood: float


def find_threshold_seed(
    design: DesignMatrix, candidates: GuardCandidates, n_modes: int
) -> ThresholdSeed | None:
    """Divide the samples into `n_modes` intervals. Return None if they are too few for that."""
    indices = np.flatnonzero(design.valid_mask & (candidates.features.regressors[0] > 0))
    indices = indices[:: 1 + len(indices) // SETTINGS.max_sample_count]
    column_count, output_count = len(design.columns), design.n_outputs
    max_bin_count = len(indices) // (SETTINGS.min_samples_per_column * column_count)
    bin_count = min(SETTINGS.bin_count, max_bin_count)
    if bin_count < n_modes:
        return None
    bin_size = len(indices) // bin_count
    indices = indices[: bin_count * bin_size]
    # The last orthonormal columns span the pooled residuals, however small those are.
    rows, triangle = np.linalg.qr(design.columns[:, indices].T)
    values = candidates.values[:, indices]
    orders = values.argsort(1)
    grams = np.zeros((len(orders), bin_count + 1, column_count, column_count))
    for gram, order in zip(grams, orders):
        bins = rows.take(order, axis=0).reshape(bin_count, bin_size, column_count)
        np.cumsum(bins.mT @ bins, axis=0, out=gram[1:])

    def compute_gains(run_grams: Array, lengths: Array) -> Array:
        """Return the log-likelihood per sample of runs of bins, above the pooled regression's."""
        fractions = lengths / bin_count
        factors = np.linalg.cholesky(run_grams + SETTINGS.ridge * np.eye(column_count))
        deviations = np.diagonal(factors, axis1=-2, axis2=-1)[..., -output_count:]
        return fractions * (output_count / 2 * np.log(fractions) - np.log(deviations).sum(-1))

    cuts = np.arange(1, bin_count)
    gains = compute_gains(grams[:, 1:-1], cuts)
    gains += compute_gains(grams[:, -1:] - grams[:, 1:-1], bin_count - cuts)
    ranking = np.argsort(-gains.max(1))
    best = gains[ranking[0]].max(), ranking[0], [cuts[gains[ranking[0]].argmax()]]
    if n_modes > 2:
        starts, stops = np.triu_indices(bin_count + 1, 1)
        divisions = []
        for index in ranking[: SETTINGS.divided_candidate_count]:
            run_gains = np.full((bin_count + 1, bin_count + 1), -np.inf)
            run_grams = grams[index, stops] - grams[index, starts]
            run_gains[starts, stops] = compute_gains(run_grams, stops - starts)
            gain, boundaries = _divide_bins(run_gains, n_modes)
            divisions.append((gain, index, boundaries))
        best = max(divisions)
    gain, index, boundaries = best
    thresholds = values[index, orders[index, np.array(boundaries) * bin_size]]
    modes = np.searchsorted(thresholds, candidates.values[index], side="right")
    variances = np.maximum(
        triangle.diagonal()[-output_count:] ** 2 / len(indices), GRAM_RESOLUTION**2
    )
    pooled = design.log_jacobian - design.n_scored / 2 * np.log(2 * np.pi * np.e * variances).sum()
    return ThresholdSeed(modes, pooled + design.n_scored * gain, pooled)


def _divide_bins(run_gains: Array, run_count: int) -> tuple[float, list[int]]:
    """Return the best total and its inner boundaries, from the gains by (start, stop)."""
    totals, previous_stops = run_gains[0], []
    for _ in range(run_count - 1):
        extended = totals[:, None] + run_gains
        previous_stops.append(extended.argmax(0))
        totals = extended.max(0)
    boundaries = [len(totals) - 1]
    for stops in reversed(previous_stops):
        boundaries.insert(0, int(stops[boundaries[0]]))
    return float(totals[-1]), boundaries[:-1]
