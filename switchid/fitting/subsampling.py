"""Segments of a long dataset, on which a search or an initialization runs in place of all of it."""

from itertools import chain, zip_longest

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.types import Array

# Enough segments to cover the dataset, and few enough that each holds several dwell times.
SEGMENT_COUNT = 50
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def choose_segments(
    dataset: Dataset,
    valid_mask: Array,
    sample_budget: int,
    priorities: Array | None = None,
    *,
    priority_fraction: float = 0.5,
    min_length: int = 1,
    whole_records: bool = False,
) -> list[slice]:
    """Choose evenly spaced segments, and those that rank highest under each priority in turn.

    Parameters
    ----------
    valid_mask : (T,) bool
        The samples in the likelihood. A segment without any is never chosen.
    sample_budget : int
        The approximate total length of the result.
    priorities : (G, T), optional
        Nonnegative scores of the samples. Each of the G rows gets at least one segment, so that a
        rare mode is not missed.
    priority_fraction : float
        The fraction of the segments that `priorities` choose.
    min_length : int
        Of a segment.
    whole_records : bool
        Choose among the records, for a model that cannot be evaluated on a part of one.

    Returns
    -------
    list of slice
        In increasing order, with adjacent segments merged, for `Dataset.select_segments`.
    """
    sample_count = len(valid_mask)
    length = max(sample_budget // SEGMENT_COUNT, min_length)
    bounds = dataset.offsets if whole_records else np.r_[0:sample_count:length, sample_count]
    usable = np.flatnonzero(np.add.reduceat(valid_mask, bounds[:-1]))
    count = SEGMENT_COUNT
    if whole_records:
        count = max(round(sample_budget * (len(bounds) - 1) / sample_count), 1)
    priority_count = 0 if priorities is None else round(priority_fraction * count)
    spaced = np.linspace(0, len(usable) - 1, max(count - priority_count, 1)).astype(int)
    chosen = dict.fromkeys(usable[spaced].tolist())
    if priorities is not None:
        limit = len(chosen) + max(priority_count, len(priorities))
        totals = np.add.reduceat(priorities * valid_mask, bounds[:-1], axis=1, dtype=float)
        # A low-discrepancy sequence breaks ties, so that equal scores also cover the dataset.
        tie_breaker = np.arange(totals.shape[1]) * _GOLDEN_RATIO % 1
        rankings = [np.lexsort((tie_breaker, -row))[: np.count_nonzero(row)] for row in totals]
        for index in chain.from_iterable(zip_longest(*rankings)):
            if index is not None and len(chosen) < limit:
                chosen[int(index)] = None
    indices = np.sort(list(chosen))
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [slice(int(bounds[run[0]]), int(bounds[run[-1] + 1])) for run in runs]


def compute_mode_priorities(modes: Array, n_modes: int) -> Array:
    """Return (2 K, T) priorities for approximate (T,) `modes`: entries into each, and samples."""
    is_in_mode = modes == np.arange(n_modes)[:, None]
    return np.concatenate((is_in_mode & (modes != np.roll(modes, 1)), is_in_mode))
