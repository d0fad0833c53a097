"""The test of whether an output responds to the isolated excursions of an input.

If it does, the excursions are an experiment, such as an impulse test, and neither they nor the
response are outliers.
"""

import numpy as np

from switchid.core.types import Array
from switchid.fitting.outliers.excursions import Excursions
from switchid.fitting.outliers.settings import SETTINGS

# Longer signals are thinned to about this many samples when their ordinary changes are measured.
_MAX_REFERENCE_SAMPLES = 20_000


def find_response(u: Array, pulses: Excursions, y: Array, excursions: Excursions) -> Array | None:
    """Return the (T,) samples of `y` that may hold a response to `u`, or None if there is none.

    The output responds if, at some delay, its median change since the pulses began is larger than
    its changes over the same interval elsewhere can explain.

    Parameters
    ----------
    u, y : (T,)
        One input and one output.
    pulses, excursions : Excursions
        Those of `u` and of `y`.
    """
    is_pulse = pulses.deviations != 0
    onsets = np.flatnonzero(is_pulse & ~np.append(False, is_pulse[:-1]))
    is_shared_fault = _is_shared_fault(u, is_pulse, y, excursions)
    y = np.where(is_shared_fault & is_pulse, np.nan, y)
    # A response may last, so the reference samples are the later half of each interval.
    times = np.arange(len(y))
    latest = np.searchsorted(onsets, times, side="right") - 1
    elapsed, intervals = times - onsets[latest], np.diff(onsets, append=len(y))[latest]
    is_reference = (latest < 0) | (2 * elapsed > intervals)
    reference = np.where(is_reference & (excursions.deviations == 0), y, np.nan)
    stride = max(len(y) // _MAX_REFERENCE_SAMPLES, 1)
    padded = np.concatenate(([np.nanmedian(y)], y, np.full(SETTINGS.max_delay, np.nan)))
    signs = np.sign(pulses.deviations[onsets])
    for delay in range(min(SETTINGS.max_delay, len(y) - 2) + 1):
        changes = signs * (padded[onsets + delay + 1] - padded[onsets])
        changes = changes[~np.isnan(changes)]
        ordinary = abs(reference[delay + 1 :: stride] - reference[: -delay - 1 : stride])
        if len(changes) and not np.isnan(ordinary).all():
            largest = np.quantile(abs(changes), 0.5, method="lower")
            coherent = np.sqrt(len(changes)) * min(abs(np.median(changes)), largest)
            if max(largest, coherent) > SETTINGS.min_response * np.nanmax(ordinary):
                return (latest >= 0) & (elapsed <= SETTINGS.max_delay)
    return None


def _is_shared_fault(u: Array, is_pulse: Array, y: Array, excursions: Excursions) -> bool:
    """Return whether the logger failed in both signals at once.

    The output is then exactly constant during the pulses, or equal to the input. A noise-free
    static gain looks the same, but it also holds between the pulses.
    """
    both = is_pulse & (excursions.deviations != 0)
    if not both.any():
        return False
    if not (np.array_equal(y[both], u[both]) or (both.sum() > 1 and np.ptp(y[both]) == 0)):
        return False
    between = ~is_pulse & (excursions.deviations == 0) & ~np.isnan(u + y)
    gain = excursions.deviations[both][0] / (u[both][0] - np.median(u[between]))
    return bool(2 * np.var(y[between] - gain * u[between]) > np.var(y[between]))
