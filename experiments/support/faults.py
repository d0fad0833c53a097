"""Random plants, each with the arguments of a fit that omits one known part of it.

Each function takes a seed, and returns the outputs and the keyword arguments of the fit. The key in
`FAULTS` begins with the code of the expected warning.
"""

from functools import partial

import numpy as np
from scipy.signal import lfilter

from support.plants import INPUT_KINDS, sample_input
from switchid.core.errors import WarningCode

MISFIT_CODES = {
    WarningCode.SENSOR_NOISE,
    WarningCode.MISSING_INPUT_LAG,
    WarningCode.FEEDTHROUGH,
    WarningCode.MISSING_OUTPUT_LAG,
    WarningCode.MISSING_STATES,
    WarningCode.DRIFT,
    WarningCode.SIGNAL_DEPENDENT_SWITCHING,
    WarningCode.HEAVY_TAILS,
    WarningCode.AUTOCORRELATED_RESIDUALS,
}
SAMPLE_COUNT = 1500
_FIXED_FORM = {"noise": "gaussian", "switch_on": []}


def simulate_linear_fault(seed, fault):
    """A plant of order 1 or 2, under a white, stepped or band-limited input."""
    rng = np.random.default_rng([30, seed])
    order = int(rng.integers(1, 3))
    poles = rng.uniform(0.5, 0.95, order)
    u = sample_input(rng.choice(INPUT_KINDS), SAMPLE_COUNT, rng, rng.uniform(0.1, 0.4))
    numerator, noise = [0, rng.uniform(0.5, 1.5)], 0.1 * rng.standard_normal(SAMPLE_COUNT)
    if fault == "dead_time":
        numerator = [0] * int(rng.integers(3, 20)) + numerator
    elif fault == "feedthrough":
        numerator[0] = rng.uniform(0.5, 1.5)
    elif fault == "resonance":
        pole = rng.uniform(0.7, 0.95) * np.exp(1j * rng.uniform(0.3, 1.5))
        poles = [*poles, pole, pole.conjugate()]
    elif fault == "heavy_tails":
        noise = 0.1 * rng.standard_t(rng.uniform(2.5, 4), SAMPLE_COUNT)
    elif fault == "drift":
        noise += rng.uniform(0.2, 1) * np.linspace(0, 1, SAMPLE_COUNT) ** rng.uniform(1, 2)
    denominator = np.poly(poles).real
    y = lfilter(numerator, denominator, u) + lfilter([1], denominator, noise)
    if fault == "sensor_noise":
        y += rng.uniform(0.2, 1) * rng.standard_normal(SAMPLE_COUNT)
    return y, {"u": u, "n_modes": 1, "lags": order} | _FIXED_FORM


def simulate_state_space_fault(seed, fault):
    """Such a plant with weak sensor noise, for a state-space fit."""
    y, arguments = simulate_linear_fault(seed, fault)
    y += 0.05 * np.random.default_rng([31, seed]).standard_normal(SAMPLE_COUNT)
    return y, {"u": arguments["u"], "n_modes": 1, "n_states": arguments["lags"]}


def simulate_guard(seed):
    """Two first-order modes, selected by a threshold on the previous input or output."""
    rng = np.random.default_rng([32, seed])
    u, y = np.repeat(rng.uniform(-2, 2, SAMPLE_COUNT // 5), 5), np.zeros(SAMPLE_COUNT)
    signal, threshold = (u, y)[seed % 2], rng.uniform(-0.4, 0.4)
    poles, gains = rng.uniform(0.4, 0.8, 2), rng.uniform(0.3, 0.5) * np.array([1, 2])
    for t in range(1, SAMPLE_COUNT):
        mode = int(signal[t - 1] > threshold)
        y[t] = poles[mode] * y[t - 1] + gains[mode] * u[t - 1] + 0.03 * rng.standard_normal()
    return y, {"u": u, "n_modes": 2, "lags": 1} | _FIXED_FORM


def simulate_closed_loop(seed):
    """A first-order plant under PI control, whose input responds to the current output."""
    rng = np.random.default_rng([33, seed])
    setpoint = sample_input("steps", SAMPLE_COUNT, rng, 0.01) * rng.uniform(0.02, 1)
    pole, proportional, integral = rng.uniform(0.7, 0.95), rng.uniform(0.5, 3), rng.uniform(0, 0.3)
    y, u, error_sum = np.zeros(SAMPLE_COUNT), np.zeros(SAMPLE_COUNT), 0.0
    for t in range(1, SAMPLE_COUNT):
        y[t] = pole * y[t - 1] + (1 - pole) * u[t - 1] + 0.05 * rng.standard_normal()
        error_sum += setpoint[t] - y[t]
        u[t] = proportional * (setpoint[t] - y[t]) + integral * error_sum
    return y, {"u": u, "n_modes": 1, "lags": 1} | _FIXED_FORM


FAULTS = {
    "sensor_noise": partial(simulate_linear_fault, fault="sensor_noise"),
    "missing_input_lag": partial(simulate_linear_fault, fault="dead_time"),
    "feedthrough": partial(simulate_linear_fault, fault="feedthrough"),
    "missing_output_lag": partial(simulate_linear_fault, fault="resonance"),
    "drift": partial(simulate_linear_fault, fault="drift"),
    "heavy_tails": partial(simulate_linear_fault, fault="heavy_tails"),
    "signal_dependent_switching": simulate_guard,
    "missing_states": partial(simulate_state_space_fault, fault="resonance"),
    "missing_input_lag_state_space": partial(simulate_state_space_fault, fault="dead_time"),
    "none": partial(simulate_linear_fault, fault=None),
    "none_closed_loop": simulate_closed_loop,
}
