"""Plants that the default candidates or Gaussian white noise do not describe.

Each function takes a seed and returns a `Recording`. A fit that is too restricted explains the
model error by extra modes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

import switchid as si
from support.plants import sample_input
from support.problems import make_sticky_transition

SAMPLE_COUNT = 2000


class Recording(NamedTuple):
    """A record, and what a fit with a range of modes should find in it.

    A `n_states` other than None marks sensor noise, which only a state-space model describes.
    """

    y: np.ndarray
    u: np.ndarray | None
    n_modes: int
    check_model: Callable = lambda model: True
    n_states: int | None = None


def _filter_arx(numerator, denominator, u, noise):
    return lfilter(numerator, denominator, u) + lfilter([1], denominator, noise)


def simulate_dead_time(seed):
    """A delay of 8 samples, under a square wave that is held for 20."""
    rng = np.random.default_rng([20, seed])
    u = (np.arange(SAMPLE_COUNT) + rng.integers(40)) // 20 % 2 * 2.0 - 1
    y = _filter_arx([0] * 8 + [0.1], [1, -0.9], u, 0.01 * rng.standard_normal(SAMPLE_COUNT))
    return Recording(y, u, 1, lambda model: "u[t-8]" in model.coefficients[0])


def simulate_feedthrough(seed):
    """A resonant plant with a direct term, under a band-limited input."""
    rng = np.random.default_rng([21, seed])
    u = sample_input("band_limited", SAMPLE_COUNT, rng, 0.3)
    noise = 0.002 * rng.standard_normal(SAMPLE_COUNT)
    y = _filter_arx([0.06, 0.35, 0.03], [1, -1.47, 0.93], u, noise)
    return Recording(y, u, 1, lambda model: "u[t]" in model.coefficients[0])


def simulate_feedback(seed):
    """A first-order plant under PI control. The controller relates u[t] to y[t] exactly."""
    rng = np.random.default_rng([22, seed])
    setpoint = sample_input("steps", SAMPLE_COUNT, rng, 0.01)
    y, u, integral = np.zeros(SAMPLE_COUNT), np.zeros(SAMPLE_COUNT), 0.0
    for t in range(1, SAMPLE_COUNT):
        y[t] = 0.9 * y[t - 1] + 0.1 * u[t - 1] + 0.02 * rng.standard_normal()
        integral += setpoint[t] - y[t]
        u[t] = 2.0 * (setpoint[t] - y[t]) + 0.2 * integral

    def check_model(model):
        equation = model.coefficients[0]
        return "u[t]" not in equation and abs(equation.get("u[t-1]", 0.0) - 0.1) < 0.01

    return Recording(y, u, 1, check_model)


def _simulate_heavy_tails(seed, equations):
    transition = make_sticky_transition(len(equations), 0.99)
    model = si.NarxModel(equations, 0.01, transition, degrees_of_freedom=3.0)
    return Recording(model.simulate(steps=SAMPLE_COUNT, seed=seed).y, None, len(equations))


def simulate_heavy_tails(seed):
    """A first-order autoregression with Student noise of 3 degrees of freedom."""
    return _simulate_heavy_tails(seed, [{"y[t-1]": 0.8}])


def simulate_heavy_tailed_regimes(seed):
    """Two such autoregressions."""
    return _simulate_heavy_tails(seed, [{"y[t-1]": 0.8}, {"y[t-1]": 0.3, "1": 0.5}])


def simulate_sensor_noise(seed):
    """Poles at 0.9 and 0.8 and unit gain, measured with white noise."""
    rng = np.random.default_rng([23, seed])
    u = sample_input("steps", SAMPLE_COUNT, rng)
    y = lfilter([0, 0.02], np.poly([0.9, 0.8]), u) + 0.05 * rng.standard_normal(SAMPLE_COUNT)

    def check_model(model):
        ((A, B, C, D),) = model.get_linear_systems()
        gain = C @ np.linalg.solve(np.eye(len(A)) - A, B) + D
        poles = model.poles()[0].numpy()
        return abs(gain.item() - 1) < 0.05 and np.allclose(poles, [0.9, 0.8], atol=0.05)

    return Recording(y, u, 1, check_model, n_states=2)


def simulate_switched_sensor_noise(seed):
    """Two first-order modes, measured with white noise."""
    model = si.StateSpaceModel(
        A=[[[0.9]], [[0.6]]],
        B=[[[0.1]], [[0.8]]],
        C=[[1.0]],
        Q=[[1e-6]],
        R=[[0.1**2]],
        transition=make_sticky_transition(2, 0.99),
    )
    u = np.random.default_rng([24, seed]).standard_normal(SAMPLE_COUNT)

    def check_model(fitted):
        poles = sorted(each.real.item() for each in fitted.poles())
        return np.allclose(poles, [0.6, 0.9], atol=0.05)

    return Recording(model.simulate(u=u, seed=seed).y, u, 2, check_model, n_states=1)


def simulate_drift(seed):
    """A first-order plant whose output drifts by about three standard deviations."""
    rng = np.random.default_rng([25, seed])
    u = rng.standard_normal(SAMPLE_COUNT)
    y = _filter_arx([0, 0.5], [1, -0.7], u, 0.1 * rng.standard_normal(SAMPLE_COUNT))
    return Recording(y + np.linspace(0, 2, SAMPLE_COUNT), u, 1)


def simulate_moving_average_noise(seed):
    """A first-order plant whose equation error is a moving average."""
    rng = np.random.default_rng([26, seed])
    u = rng.standard_normal(SAMPLE_COUNT)
    noise = lfilter([1, 0.8], [1], 0.1 * rng.standard_normal(SAMPLE_COUNT))
    return Recording(_filter_arx([0, 0.5], [1, -0.7], u, noise), u, 1)


RECORDINGS = {
    "dead_time": simulate_dead_time,
    "feedthrough": simulate_feedthrough,
    "feedback": simulate_feedback,
    "heavy_tails": simulate_heavy_tails,
    "heavy_tailed_regimes": simulate_heavy_tailed_regimes,
    "drift": simulate_drift,
    "moving_average_noise": simulate_moving_average_noise,
    "sensor_noise": simulate_sensor_noise,
    "switched_sensor_noise": simulate_switched_sensor_noise,
}
