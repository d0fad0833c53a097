"""Plants whose lags are not 1 and 2, and records on which long lags are costly.

Each function takes a seed and returns a `LaggedPlant`.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

import switchid as si
from support.plants import INPUT_KINDS, sample_input
from support.problems import make_sticky_transition


class LaggedPlant(NamedTuple):
    """A record, the terms of all its modes and outputs, and the arguments of its fit."""

    y: np.ndarray | list[np.ndarray]
    u: np.ndarray | list[np.ndarray] | None
    terms: set[str]
    settings: dict


def list_terms(model):
    """List the terms of all modes and outputs, without the constant."""
    return set(map(model.notation.format_term, model.polynomial.terms)) - {"1"}


def _simulate_model(equations, u, seed, noise_variance=0.01, steps=None, **settings):
    transition = make_sticky_transition(len(equations), 0.99)
    model = si.NarxModel(equations, noise_variance, transition)
    y = model.simulate(u=u, steps=steps, seed=seed).y
    return LaggedPlant(y, u, list_terms(model), {"n_modes": len(equations), **settings})


def simulate_input_delays(seed):
    """Two outputs and three inputs of random kinds, with delays from 0 to 50."""
    rng = np.random.default_rng([30, seed])
    first, second, third = (
        f"u{index}[t-{delay}]" for index, delay in enumerate(rng.integers(51, size=3))
    )
    equation = {
        "y0": {"y0[t-1]": 0.8, first: 0.5, second: -0.4},
        "y1": {"y1[t-1]": 0.6, "y0[t-1]": 0.2, third: 0.5},
    }
    u = np.column_stack([sample_input(kind, 2000, rng, 0.2) for kind in rng.choice(INPUT_KINDS, 3)])
    return _simulate_model([equation], u, seed, 0.01 * np.eye(2))


def simulate_switched_delay(seed, gains=(0.5, 1.0), delay_change=0):
    """Two modes with a delay from 3 to 50, under an input of a random kind."""
    rng = np.random.default_rng([31, seed])
    delay = rng.integers(3, 51 - delay_change)
    equations = [
        {"y[t-1]": 0.8, f"u[t-{delay}]": gains[0]},
        {"y[t-1]": 0.6, f"u[t-{delay + delay_change}]": gains[1]},
    ]
    return _simulate_model(equations, sample_input(rng.choice(INPUT_KINDS), 2000, rng, 0.2), seed)


def simulate_switched_static_gain(seed):
    """A static gain that changes sign."""
    rng = np.random.default_rng([32, seed])
    u = sample_input(rng.choice(INPUT_KINDS), 2000, rng, 0.2)
    return _simulate_model([{"u[t]": 1.0}, {"u[t]": -1.0}], u, seed)


def simulate_seasonal(seed):
    """Two autoregressions with a period of 4, 7, 12, 24 or 52 samples."""
    period = np.random.default_rng([33, seed]).choice([4, 7, 12, 24, 52])
    equations = [{"y[t-1]": first, f"y[t-{period}]": 0.5} for first in (0.4, -0.4)]
    return _simulate_model(equations, None, seed, steps=2000)


def simulate_short_record(seed):
    """One mode with a delay from 1 to 6, in 30 to 200 samples."""
    rng = np.random.default_rng([34, seed])
    equation = {"y[t-1]": 0.7, f"u[t-{rng.integers(1, 7)}]": 1.0}
    return _simulate_model([equation], rng.standard_normal(rng.integers(30, 201)), seed)


def simulate_many_records(seed):
    """One mode with a delay of 5, in 100 records of 20 samples."""
    u = np.random.default_rng([35, seed]).standard_normal(2000)
    plant = _simulate_model([{"y[t-1]": 0.7, "u[t-5]": 1.0}], u, seed)
    return plant._replace(y=np.split(plant.y, 100), u=np.split(u, 100))


def simulate_gaps(seed):
    """The switched plant with a delay, with 5% of the outputs and of the inputs missing."""
    plant, rng = simulate_switched_delay(seed), np.random.default_rng([36, seed])
    y, u = (np.where(rng.random(2000) < 0.05, np.nan, signal) for signal in (plant.y, plant.u))
    return plant._replace(y=y, u=u)


def simulate_polynomial(seed):
    """Two modes with a delay from 3 to 20, fitted with a degree of 2 or 3."""
    rng = np.random.default_rng([37, seed])
    delayed = f"u[t-{rng.integers(3, 21)}]"
    equations = [{"y[t-1]": -0.7, delayed: 0.9}, {f"y[t-1]*{delayed}": 0.6, f"{delayed}^2": 0.5}]
    return _simulate_model(equations, rng.uniform(-1, 1, 2000), seed, degree=2 + seed % 2)


def simulate_closed_loop(seed, dither=0.0, limit=np.inf, delay=1, setpoint_kind="steps"):
    """A first-order plant under a PI controller with random gains.

    The controller adds noise of standard deviation `dither`, and saturates at `limit`.
    """
    rng = np.random.default_rng([38, seed])
    setpoint = sample_input(setpoint_kind, 2000, rng, 0.01)
    gain, integral_gain = rng.uniform([1.0, 0.0], [4.0, 0.3]) / delay
    y, u, integral = np.zeros(2000), np.zeros(2000), 0.0
    for t in range(delay, 2000):
        y[t] = 0.9 * y[t - 1] + 0.1 * u[t - delay] + 0.02 * rng.standard_normal()
        error = setpoint[t] - y[t]
        integral = np.clip(integral + integral_gain * error, -limit, limit)
        u[t] = np.clip(gain * error + integral + dither * rng.standard_normal(), -limit, limit)
    return LaggedPlant(y, u, {"y[t-1]", f"u[t-{delay}]"}, {"n_modes": range(1, 3)})


LAGGED_PLANTS = {
    "input_delays": simulate_input_delays,
    "switched_plant": simulate_switched_delay,
    "switched_delay": partial(simulate_switched_delay, delay_change=7),
    "reversing_gain": partial(simulate_switched_delay, gains=(1.0, -1.0)),
    "static_gain": simulate_switched_static_gain,
    "seasonal": simulate_seasonal,
    "short_record": simulate_short_record,
    "many_records": simulate_many_records,
    "gaps": simulate_gaps,
    "polynomial": simulate_polynomial,
    "noisy_controller": partial(simulate_closed_loop, dither=0.05),
    "saturated_controller": partial(simulate_closed_loop, limit=1.5),
    "delayed_loop": partial(simulate_closed_loop, delay=5),
    "smooth_setpoint": partial(simulate_closed_loop, setpoint_kind="band_limited"),
}
