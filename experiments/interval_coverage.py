"""Coverage of the 90% forecast intervals of fitted models, on fresh simulations.

    python experiments/interval_coverage.py --seeds 100 --out runs/interval_coverage

Each run fits one record with two modes, and then forecasts 20 steps from each of 20 consecutive
origins, starting at the end of that record. Correlated noise is AR(1) with the root 0.7, which the
fit is not told. A figure is the mean over runs, with the standard error of that mean. The columns
"point" are for the same fits with their parameters taken as exact and their noise as white.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from scipy.signal import lfilter
from support import sweep

import switchid as si

HORIZONS = 1, 5, 20
ORIGIN_COUNT = 20
BURN_IN = 200
NOISE_ROOTS = {"white": 0.0, "correlated": 0.7}


class System(NamedTuple):
    """x[t] = pole x[t-1] + gain u[t-1] + offset + noise, with one value of each per mode."""

    poles: tuple
    gains: tuple
    offsets: tuple
    noise_stds: tuple
    stay_probability: float
    input_root: float


SYSTEMS = {
    "fast": System((0.8, -0.3), (0.5, 1.0), (0.0, 0.0), (0.2, 0.3), 0.95, 0.0),
    "slow": System((0.9, 0.7), (0.3, 0.8), (0.2, -0.3), (0.2, 0.2), 0.9, 0.5),
}


def simulate_system(system, noise_root, sensor_std, sample_count, rng):
    """Return y, which is x plus white sensor noise, and u."""
    total = BURN_IN + sample_count
    u, noise = (
        lfilter([np.sqrt(1 - root**2)], [1, -root], rng.standard_normal(total))
        for root in (system.input_root, noise_root)
    )
    modes = np.cumsum(rng.random(total) > system.stay_probability) % 2
    x = np.zeros(total)
    for t, mode in enumerate(modes[1:], 1):
        pole, gain, offset, noise_std = (values[mode] for values in system[:4])
        x[t] = pole * x[t - 1] + gain * u[t - 1] + offset + noise_std * noise[t]
    return (x + sensor_std * rng.standard_normal(total))[BURN_IN:], u[BURN_IN:]


def first_order(u, y=None):
    poles = pyro.param("poles", torch.tensor([0.7, 0.2]))
    gains = pyro.param("gains", torch.tensor([0.4, 0.9]))
    offsets = pyro.param("offsets", torch.zeros(2))
    stds = pyro.param("stds", torch.full((2,), 0.5), constraint=constraints.positive)
    P = pyro.param("P", torch.tensor([[0.9, 0.1], [0.1, 0.9]]), constraint=constraints.simplex)

    def emission(past_y, past_u):
        return dist.Normal(poles * past_y[..., 0, :] + gains * past_u[..., 1, :] + offsets, stds)

    chain = si.MarkovChain(P, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


FAMILIES = {
    "narx": lambda y, u: si.fit_narx(y, u=u, n_modes=2, progress=False),
    "state_space": lambda y, u: si.fit_state_space(y, u=u, n_modes=2, n_states=1, progress=False),
    "custom": lambda y, u: si.fit(first_order, y, u=u, progress=False),
}


def measure_coverage(model, y, u, sample_count):
    """Return the fraction of origins whose interval holds the output, at each of `HORIZONS`."""
    steps, is_covered = HORIZONS[-1], []
    for origin in range(sample_count, len(y), steps):
        future, past = slice(origin, origin + steps), slice(max(origin - BURN_IN, 0), origin)
        try:
            forecast = model.forecast(y[past], u=u[past], future_u=u[future], seed=origin)
        except si.InputError:  # most draws diverged
            is_covered.append(np.zeros(steps, bool))
            continue
        low, high = forecast.interval(0.9)
        is_covered.append((low <= y[future]) & (y[future] <= high))
    return np.mean(is_covered, axis=0)[np.subtract(HORIZONS, 1)]


def run_trial(family, sample_count, noise, seed):
    """Fit and forecast one record. Even and odd seeds alternate between the `SYSTEMS`."""
    system = list(SYSTEMS.values())[seed % len(SYSTEMS)]
    sensor_std = 0.1 if family == "state_space" else 0.0
    total, rng = sample_count + ORIGIN_COUNT * HORIZONS[-1], np.random.default_rng([7, seed])
    y, u = simulate_system(system, NOISE_ROOTS[noise], sensor_std, total, rng)
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        model = FAMILIES[family](y[:sample_count], u[:sample_count]).model
        return {
            f"{prefix}{steps}": coverage
            for prefix, each in (("steps ", model), ("point ", model.to_point_estimate()))
            for steps, coverage in zip(HORIZONS, measure_coverage(each, y, u, sample_count))
        }


def main():
    parser = sweep.build_parser(__doc__, seeds=100)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--lengths", nargs="+", type=sweep.parse_positive, default=[100, 2000])
    options = parser.parse_args()
    axes = {"family": options.families, "sample_count": options.lengths, "noise": NOISE_ROOTS}
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs = sweep.run_sweep(run_trial, sweep.build_grid(**axes, seed=seeds), options)
    percent = (100 * runs.drop(columns="seed").set_index(list(axes))).groupby(
        list(axes), sort=False
    )
    sweep.save_table(percent.mean().round(1), options.out / "percent_covered")
    sweep.save_table(percent.sem().round(1), options.out / "standard_errors")


if __name__ == "__main__":
    main()
