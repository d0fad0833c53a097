"""Simulated plants whose switches are caused by their signals.

Each function takes a seed and the noise's standard deviation, and returns a `Problem`. Its model
has sharp guards, and its settings hold only the number of modes.
"""

import numpy as np

import switchid as si
from support.problems import Problem

SAMPLE_COUNT = 3000
NOISE = 0.02
# Stands for the noise variance of a noise-free model, which must be positive.
_MIN_VARIANCE = 1e-24


def _build_partition(equations, guards, noise):
    """A model in which mode 0 holds wherever no guard does."""
    transition = np.zeros((len(equations), len(equations)))
    transition[:, 0] = 1.0
    variance = max(noise**2, _MIN_VARIANCE)
    return si.NarxModel(equations, variance, transition, guards=guards, initial_probs=transition[0])


def _simulate_held_input(equations, guards, noise, rng, sample_count):
    """Drive a partition with an input that is uniform on (-2, 2) and held for 5 samples."""
    model = _build_partition(equations, guards, noise)
    u = np.repeat(rng.uniform(-2, 2, sample_count // 5), 5)
    run = model.simulate(u=u, noise=noise > 0, seed=int(rng.integers(2**32)))
    return Problem(model, run.y, u, run.modes, {"n_modes": model.n_modes})


def _build_band_guards(coefficients, limit):
    """Mode 1 where the weighted sum is above `limit`, and mode 2 where it is below `-limit`."""
    negated = {term: -value for term, value in coefficients.items()}
    return [si.Guard(None, 1, coefficients, limit), si.Guard(None, 2, negated, limit)]


def simulate_saturation(seed, noise=NOISE, sample_count=SAMPLE_COUNT):
    """``0.8 y[t-1] + 0.4 clip(u[t-1], -1, 1)``."""
    equations = [{"y[t-1]": 0.8} | rest for rest in ({"u[t-1]": 0.4}, {"1": 0.4}, {"1": -0.4})]
    guards, rng = _build_band_guards({"u[t-1]": 1}, 1), np.random.default_rng([40, seed])
    return _simulate_held_input(equations, guards, noise, rng, sample_count)


def simulate_dead_zone(seed, noise=NOISE, sample_count=SAMPLE_COUNT):
    """``0.8 y[t-1] + 0.4 (u[t-1] - clip(u[t-1], -0.5, 0.5))``."""
    equations = [{"y[t-1]": 0.8}] + [{"y[t-1]": 0.8, "u[t-1]": 0.4, "1": c} for c in (-0.2, 0.2)]
    guards, rng = _build_band_guards({"u[t-1]": 1}, 0.5), np.random.default_rng([41, seed])
    return _simulate_held_input(equations, guards, noise, rng, sample_count)


def simulate_backlash(seed, noise=NOISE, sample_count=SAMPLE_COUNT):
    """The play operator, ``clip(y[t-1], u[t-1] - 0.5, u[t-1] + 0.5)``."""
    equations = [{"y[t-1]": 1.0}, {"u[t-1]": 1.0, "1": -0.5}, {"u[t-1]": 1.0, "1": 0.5}]
    guards = _build_band_guards({"y[t-1]": -1, "u[t-1]": 1}, 0.5)
    rng = np.random.default_rng([42, seed])
    return _simulate_held_input(equations, guards, noise, rng, sample_count)


def simulate_coulomb_friction(seed, noise=NOISE, sample_count=SAMPLE_COUNT):
    """``0.8 y[t-1] + 0.4 (u[t-1] - 0.5 sign(y[t-1]))``."""
    equations = [{"y[t-1]": 0.8, "u[t-1]": 0.4, "1": offset} for offset in (0.2, -0.2)]
    guards, rng = [si.Guard(None, 1, {"y[t-1]": 1}, 0)], np.random.default_rng([43, seed])
    return _simulate_held_input(equations, guards, noise, rng, sample_count)


def simulate_position_friction(seed, noise=NOISE, sample_count=20_000):
    """A 95 kg carriage with viscous and Coulomb friction under PD control, sampled at 1 kHz.

    The position `y` is in micrometers and the force `u` in newtons. The mass and the friction are
    those of the EMPS benchmark. The reference is three sinusoids of 2 mm, and the force is dithered
    by the held input of the other plants, times 10 N.
    """
    rng, period = np.random.default_rng([44, seed]), 1e-3
    gain, damping, friction = 1e6 * period**2 / 95.0, 203.0 * period / 95.0, 20.0
    common = {"y[t-1]": 2 - damping, "y[t-2]": damping - 1, "u[t-1]": gain}
    equations = [common | {"1": sign * gain * friction} for sign in (1, -1)]
    model = _build_partition(equations, [si.Guard(None, 1, {"y[t-1]": 1, "y[t-2]": -1}, 0)], noise)
    phases = rng.uniform(0.3, 2, (3, 1)) * period * np.arange(sample_count) + rng.random((3, 1))
    reference = 2000 * np.sin(2 * np.pi * phases).sum(0)
    u = 10 * np.repeat(rng.uniform(-2, 2, sample_count // 5), 5)
    y, modes = np.full(sample_count, reference[0]), np.zeros(sample_count, int)
    disturbance = noise * rng.standard_normal(sample_count)
    for t in range(2, sample_count):
        velocity = y[t - 1] - y[t - 2]
        u[t - 1] += 0.3 * (reference[t - 1] - y[t - 1]) - 8.0 * velocity
        modes[t] = velocity > 0
        force = u[t - 1] + friction * (1 - 2 * modes[t])
        y[t] = y[t - 1] + (1 - damping) * velocity + gain * force + disturbance[t]
    return Problem(model, y, u, modes, {"n_modes": 2})


def simulate_thermostat(seed, noise=NOISE, sample_count=SAMPLE_COUNT):
    """A room that tends to 10 or 30 degrees, and is heated from below 19 until above 21."""
    rng = np.random.default_rng([45, seed])
    model = si.NarxModel(
        [{"y[t-1]": 0.99, "1": offset} for offset in (0.1, 0.3)],
        max(noise**2, _MIN_VARIANCE),
        np.eye(2),
        guards=[si.Guard(0, 1, {"y[t-1]": -1}, -19), si.Guard(1, 0, {"y[t-1]": 1}, 21)],
    )
    history = rng.uniform(19, 21, 1), None
    run = model.simulate(
        steps=sample_count, history=history, noise=noise > 0, seed=int(rng.integers(2**32))
    )
    return Problem(model, run.y, None, run.modes, {"n_modes": 2})


def simulate_bemporad(seed, noise=NOISE, sample_count=SAMPLE_COUNT):
    """Bemporad et al. (2005), example 1. Any positive `noise` gives theirs: uniform on +-0.2."""
    rng, bound = np.random.default_rng([46, seed]), 0.2 if noise else 0.0
    rows = np.array([[0.5, -1.0, -0.5], [-0.4, 1.0, 1.5], [-0.3, 0.5, -1.7]])
    guards = [
        si.Guard(None, 1, {"y[t-1]": -1, "u[t-1]": 0.25}, 2.5),
        si.Guard(None, 2, {"y[t-1]": 1, "u[t-1]": 0.2}, 1.2),
    ]
    equations = [dict(zip(("y[t-1]", "u[t-1]", "1"), row)) for row in rows]
    u, y = rng.uniform(-4, 4, sample_count), rng.uniform(-bound, bound, sample_count)
    modes = np.zeros(sample_count, int)
    for t in range(1, sample_count):
        modes[t] = 1 if 4 * y[t - 1] - u[t - 1] + 10 < 0 else 2 * (5 * y[t - 1] + u[t - 1] > 6)
        y[t] += rows[modes[t]] @ (y[t - 1], u[t - 1], 1.0)
    return Problem(_build_partition(equations, guards, bound / 3**0.5), y, u, modes, {"n_modes": 3})


GUARDED_PLANTS = {
    "saturation": simulate_saturation,
    "dead_zone": simulate_dead_zone,
    "backlash": simulate_backlash,
    "coulomb_friction": simulate_coulomb_friction,
    "position_friction": simulate_position_friction,
    "thermostat": simulate_thermostat,
    "bemporad": simulate_bemporad,
}
