"""Calibration of the forecast spread on the multi-step errors of the training data.

A model assumes white noise. If its innovations are autocorrelated, errors accumulate at another
rate than its draws do. The model therefore forecasts its training data from many origins. For each
octave of horizons and each output, the factor is the smallest c for which the interval

    mean + c (low - mean) <= y <= mean + c (high - mean)

has its nominal coverage, as in conformal prediction.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.random import create_generator
from switchid.core.types import Array
from switchid.fitting.uncertainty.settings import SPREAD_SETTINGS as SETTINGS
from switchid.model.base import Model, SamplingOptions
from switchid.model.divergence import find_overflows, find_superexponential_growth

_FACTORS = np.geomspace(SETTINGS.min_factor, SETTINGS.max_factor, SETTINGS.grid_size)


def calibrate_spread(model: Model, dataset: Dataset, seed: int) -> Array:
    """Return the (horizons, outputs) spread factors of `model` on its training `dataset`."""
    sample_count = min(len(dataset.y), SETTINGS.max_samples)
    horizon = min(max(sample_count // SETTINGS.min_forecast_count, 1), SETTINGS.max_horizon)
    counts = np.zeros((horizon, len(model.outputs)))
    covered = np.zeros((*counts.shape, len(_FACTORS)))
    for y, draws in _iter_forecasts(model, dataset, sample_count, horizon, seed):
        tails = (1 - SETTINGS.level) / 2, (1 + SETTINGS.level) / 2
        mean = draws.mean(0)
        low, high = (np.quantile(draws, tails, axis=0, method="weibull") - mean)[..., None]
        errors = (y - mean)[..., None]
        covered[: len(y)] += (_FACTORS * low <= errors) & (errors <= _FACTORS * high)
        counts[: len(y)] += ~np.isnan(y)
    # The octaves hold the horizons 1, 2, 3 to 4, 5 to 8, and so on.
    edges = np.unique(np.minimum([0, *2 ** np.arange(horizon.bit_length() + 1)], horizon))
    factors = np.ones(counts.shape)
    for output in range(len(model.outputs)):
        centers, values = [], []
        for start, stop in pairwise(edges):
            if count := counts[start:stop, output].sum():
                coverage = covered[start:stop, output].sum(0) / count
                independent_count = min(counts[start, output], sample_count / stop)
                centers.append((start + stop - 1) / 2)
                values.append(_choose_factor(coverage, independent_count))
        if centers:
            factors[:, output] = np.interp(np.arange(horizon), centers, values)
    return factors


def _choose_factor(coverage: Array, independent_count: float) -> float:
    """Choose from `_FACTORS`, given the `coverage` of each."""

    def find_factor(level: float) -> float:
        return float(_FACTORS[np.argmax(coverage >= min(level, coverage.max()))])

    factor = find_factor(SETTINGS.level)
    standard_error = math.sqrt(SETTINGS.level * (1 - SETTINGS.level) / independent_count)
    upper_level = SETTINGS.level + SETTINGS.narrowing_threshold * standard_error
    is_narrower = upper_level < 1 and find_factor(upper_level) < 1
    return factor if is_narrower else max(factor, 1.0)


def _iter_forecasts(
    model: Model, dataset: Dataset, sample_count: int, horizon: int, seed: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the (steps, outputs) outputs after each origin, and their (draws, steps, outputs)."""
    generator = create_generator(seed, "spread_calibration")
    origins = np.unique(np.linspace(1, sample_count - 1, SETTINGS.origin_count).astype(int))
    records = np.searchsorted(dataset.offsets, origins, side="right") - 1
    for record in np.unique(records).tolist():
        start, end = dataset.offsets[record : record + 2]
        engine = model.build_engine(dataset.u[start:end], SamplingOptions(None, seed, record))
        state = engine.initialize_filter()
        for index in np.flatnonzero((records == record) & (origins > start)):
            origin = origins[index]
            past, start = slice(start, origin), origin
            state = engine.filter_samples(state, dataset.y[past], dataset.u[past])[0]
            is_short = index % SETTINGS.long_origin_stride
            steps = min(horizon, SETTINGS.short_horizon) if is_short else horizon
            u = dataset.u[origin : min(origin + steps, end)]
            u = u[np.isnan(u).any(1).cumsum() == 0]
            if not len(u):
                continue
            try:
                draws = engine.sample_future(state, u, SETTINGS.draw_count, generator).y
            except InputError:  # the history is too short, or ends with a missing value
                continue
            diverged = find_overflows(draws)
            diverged |= find_superexponential_growth(draws, dataset.y[:sample_count])
            if len(draws := draws[~diverged.any(1)]) > SETTINGS.draw_count / 2:
                yield dataset.y[origin : origin + len(u)], draws
