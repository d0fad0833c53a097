"""Isolated excursions of one signal, found without a model.

Equal consecutive values form a run, so a dropout of any length is one event. A run's error is its
distance from the running median. It must be isolated from the other runs' errors and from the
signal's ordinary steps, so a limit that the process runs into, or a level that it switches to, is
no excursion.
"""

import re
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from switchid.core.types import Array
from switchid.fitting.outliers.isolation import iter_gap_thresholds, measure_isolation
from switchid.fitting.outliers.settings import SETTINGS

_MIN_SAMPLES = 10
# Three or more nines, or the limit of a 16-bit or 32-bit integer.
_SENTINEL = re.compile(r"-?(9{3,}(\.9+)?|99\.9+|3276[78]|65535|214748364[78]|4294967295)")


class Excursions(NamedTuple):
    """A signal's isolated excursions.

    Attributes
    ----------
    certain : (T,) bool
        Error codes, gross values and sporadic spikes.
    ambiguous : (T,) bool
        Recurring or lasting excursions, which could be a mode.
    deviations : (T,)
        The signed error of each isolated sample, and zero elsewhere. This includes the pulses of
        an otherwise constant signal, which are neither certain nor ambiguous.
    """

    certain: Array
    ambiguous: Array
    deviations: Array


def is_sentinel(value: float) -> bool:
    """Return whether loggers conventionally write `value` for a missing reading."""
    return _SENTINEL.fullmatch(f"{value:.10g}") is not None


def find_excursions(signal: Array, start_mask: Array) -> Excursions:
    """Search the (T,) `signal`, with NaN where missing. `start_mask` marks where records start."""
    found = Excursions(
        np.zeros(len(signal), dtype=bool), np.zeros(len(signal), dtype=bool), np.zeros(len(signal))
    )
    observed = np.flatnonzero(~np.isnan(signal))
    if len(observed) < _MIN_SAMPLES:
        return found
    is_first = np.diff(np.cumsum(start_mask)[observed], prepend=0) > 0
    run_starts = np.flatnonzero(is_first | (np.diff(signal[observed], prepend=np.nan) != 0))
    values, lengths = signal[observed[run_starts]], np.diff(run_starts, append=len(observed))
    # The overall median serves where frequent excursions capture the running median.
    overall = values - np.median(signal[observed])
    local = values - median_filter(values, SETTINGS.median_window, mode="mirror")
    is_continuous = len(values) > 2 * SETTINGS.median_window and len(np.unique(values[:100])) > 2
    deviations = np.where(is_continuous & (abs(local) < abs(overall)), local, overall)
    steps = np.where(is_first[run_starts], 0.0, abs(np.diff(values, prepend=values[0])))
    errors, max_count = abs(deviations), max(int(SETTINGS.max_sentinel_fraction * len(values)), 1)
    for threshold in iter_gap_thresholds(errors, max_count):
        is_isolated, is_code = _group_by_value(values, lengths, errors >= threshold)
        counted = [run for run in np.flatnonzero(is_isolated) if not is_sentinel(values[run])]
        if lengths[counted].sum() > max(SETTINGS.max_fraction * len(observed), 1):
            continue
        is_ordinary_step = ~is_isolated & ~np.roll(is_isolated, 1)
        largest_step = steps[is_ordinary_step].max(initial=0.0)
        event_count = np.where(is_code, lengths, 1)[is_isolated].sum()
        if not (
            gap := measure_isolation(threshold, event_count, errors[~is_isolated], largest_step)
        ):
            continue
        found.deviations[observed] = np.repeat(np.where(is_isolated, overall, 0.0), lengths)
        if np.isfinite(gap):
            is_certain = is_code | (errors > SETTINGS.gross_gap * threshold / gap)
            if lengths[is_isolated & ~is_certain].sum() <= SETTINGS.max_sporadic_count:
                is_certain = is_isolated
        else:  # pulses on a constant signal are its only content
            is_isolated = is_certain = is_isolated.copy()
            is_isolated[counted] = False
        found.certain[observed] = np.repeat(is_isolated & is_certain, lengths)
        found.ambiguous[observed] = np.repeat(is_isolated & ~is_certain, lengths)
        break
    return found


def _group_by_value(values: Array, lengths: Array, is_large: Array) -> tuple[Array, Array]:
    """Extend `is_large` to every run of a value that is mostly large, and mark the error codes.

    A code is a sentinel, or a value that repeats in a signal whose other values do not.
    """
    distinct, groups = np.unique(values, return_inverse=True)
    is_mostly_large = 2 * np.bincount(groups, is_large) > np.bincount(groups)
    sample_counts = np.bincount(groups, lengths)
    others = sample_counts[~is_mostly_large]
    is_code = is_mostly_large & (sample_counts > 1) & (2 * len(others) > others.sum())
    for group in np.flatnonzero(is_mostly_large):
        is_code[group] |= is_sentinel(distinct[group])
    return is_large | is_mostly_large[groups], is_code[groups]
