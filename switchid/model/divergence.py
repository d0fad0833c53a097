"""Detection of sampled trajectories that diverge.

Past an unstable equilibrium, polynomial feedback of degree d gives y[t+1] ~ c y[t]^d, so the growth
factor g[t] = y[t] / y[t-1] obeys g[t+1] = g[t]^d. A few such draws dominate a sample mean long
before they overflow. Legitimate growth does not accelerate in this way: an unstable linear mode has
a constant growth factor, and that of an integrator or a step response decreases.

A draw therefore diverges if it overflows, or if it is far outside the range of the data and its
growth factor accelerates. Deviations are taken from the median trajectory, which removes the
response to the inputs that all draws share.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from switchid.core.containers import MAX_MAGNITUDE
from switchid.core.errors import FitWarning, InputError, WarningCode
from switchid.core.results import Simulation
from switchid.core.types import Array


@dataclass(frozen=True)
class DivergenceSettings:
    """Thresholds of the divergence test."""

    # Ranges exclude this probability in each tail, so that outliers do not set the scale.
    tail_probability: float = 0.01
    # A draw within this many data ranges of the median has a negligible effect on the mean.
    max_deviation: float = 10.0
    # The median of this many draws has a standard error of an eighth of their spread.
    median_draw_count: int = 101
    # Noise alone almost never multiplies the largest deviation so far by this factor.
    min_growth_factor: float = 2.0
    # Between the exponents 1 of linear feedback and 2 of quadratic feedback.
    min_growth_exponent: float = 1.5
    # Beyond this fraction, the remaining draws do not represent the model.
    max_diverged_fraction: float = 0.5


SETTINGS = DivergenceSettings()


def find_overflows(draws: Array) -> Array:
    """Return the (draws, steps) mask of overflows in the (draws, steps, outputs) `draws`."""
    return ~(np.abs(draws) < MAX_MAGNITUDE).all(2)


def find_superexponential_growth(draws: Array, past_y: Array) -> Array:
    """Find the steps at which a draw is far outside the data's range and accelerating.

    Parameters
    ----------
    draws : (draws, steps, outputs)
        NaN or infinite after an overflow.
    past_y : (T, outputs)
        The observed outputs, with NaN where missing.

    Returns
    -------
    (draws, steps) booleans
    """
    diverged = np.zeros(draws.shape[:2], bool)
    for values, observed in zip(np.moveaxis(draws, 2, 0), past_y.T):
        noise_range = _compute_range(values[:, 0])
        max_deviation = SETTINGS.max_deviation * max(noise_range, _compute_range(observed))
        if not noise_range or (values.max(0) <= values.min(0) + max_deviation).all():
            continue
        median = np.median(_clip_overflows(values[: SETTINGS.median_draw_count]), axis=0)
        candidates = np.flatnonzero(~(np.abs(values - median).max(1) <= max_deviation))
        deviations = np.abs(_clip_overflows(values[candidates]) - median)
        envelope = np.maximum.accumulate(deviations.clip(min=noise_range), axis=1)
        log_growth = np.diff(np.log(envelope), axis=1, prepend=np.log(noise_range))
        # Feedback through a longer lag grows intermittently, so compare with the previous jump.
        is_jump = log_growth >= np.log(SETTINGS.min_growth_factor)
        last_jump = np.maximum.accumulate(is_jump * np.arange(values.shape[1]), axis=1)
        previous = np.take_along_axis(np.where(is_jump, log_growth, np.inf), last_jump[:, :-1], 1)
        is_accelerating = log_growth[:, 1:] >= SETTINGS.min_growth_exponent * previous
        diverged[candidates, 1:] |= is_accelerating & (envelope[:, 1:] > max_deviation)
    return diverged


def report_divergence(diverged: Array, draws: Simulation, subject: str) -> None:
    """Warn about the (draws, steps) mask `diverged`, or raise if most draws diverged."""
    is_diverged = diverged.any(1)
    if not is_diverged.any():
        return
    step = diverged.any(0).argmax()
    mode = draws.modes[diverged[:, step].argmax(), step]
    if is_diverged.mean() > SETTINGS.max_diverged_fraction:
        raise InputError(
            f"{subject} diverged at step {step}, in mode {mode}: the model is unstable for these "
            "inputs. Request fewer steps, or fit a lower degree."
        )
    message = (
        f"{is_diverged.sum()} of {len(is_diverged)} draws ({is_diverged.mean():.1%}) diverged, the "
        f"first at step {step} in mode {mode}. The forecast excludes them."
    )
    warnings.warn(FitWarning(message, WarningCode.DIVERGED_SAMPLES), stacklevel=4)


def _clip_overflows(values: Array) -> Array:
    return np.nan_to_num(values, nan=MAX_MAGNITUDE).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)


def _compute_range(values: Array) -> float:
    finite = values[np.abs(values) < MAX_MAGNITUDE]
    if not len(finite):
        return 0.0
    low, high = np.quantile(finite, [SETTINGS.tail_probability, 1 - SETTINGS.tail_probability])
    return float(high - low)
