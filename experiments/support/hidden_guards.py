"""Simulated plants whose switches are caused by a state that is seen only through sensor noise.

Each function takes a seed, and returns a `Problem` whose model has sharp guards. The sensor noise
has 10% of the standard deviation of the noise-free output. The settings hold only the sizes.
"""

import numpy as np

import switchid as si
from support.problems import Problem

SAMPLE_COUNT = 3000
PROCESS_NOISE = 0.02
SENSOR_NOISE_FRACTION = 0.1


def _simulate_partition(rng, u, guards, sample_count, **matrices):
    """Simulate a model in which mode 0 holds wherever no guard does."""
    n_modes, (n_outputs, n_states) = len(matrices["state_offset"]), np.shape(matrices["C"])
    transition, seed = np.eye(n_modes)[np.zeros(n_modes, int)], int(rng.integers(2**32))
    keywords = {"Q": PROCESS_NOISE**2 * np.eye(n_states), "transition": transition} | matrices
    run = {"u": u, "steps": sample_count, "seed": seed}
    states = (
        si.StateSpaceModel(R=np.eye(n_outputs), guards=guards, **keywords).simulate(**run).states
    )
    R = np.diag(SENSOR_NOISE_FRACTION**2 * (states @ np.transpose(matrices["C"])).var(0))
    model = si.StateSpaceModel(R=R, guards=guards, **keywords)
    record = model.simulate(**run)
    return Problem(model, record.y, u, record.modes, {"n_modes": n_modes, "n_states": n_states})


def _draw_held_input(rng, sample_count):
    """An input that is uniform on (-2, 2) and held for 5 samples."""
    return np.repeat(rng.uniform(-2, 2, sample_count // 5), 5)


def simulate_friction(seed, sample_count=SAMPLE_COUNT):
    """``z[t] = 0.8 z[t-1] + 0.4 (u[t-1] - 0.5 sign(z[t-1]))``."""
    rng, guards = np.random.default_rng([60, seed]), [si.Guard(None, 1, {"state0[t-1]": 1}, 0)]
    matrices = {"A": [[0.8]], "B": [[0.4]], "C": [[1.0]], "state_offset": [[0.2], [-0.2]]}
    return _simulate_partition(
        rng, _draw_held_input(rng, sample_count), guards, sample_count, **matrices
    )


def simulate_saturation(seed, sample_count=SAMPLE_COUNT):
    """``z[t] = 0.8 clip(z[t-1], -1, 1) + 0.4 u[t-1]``."""
    rng = np.random.default_rng([61, seed])
    guards = [si.Guard(None, mode, {"state0[t-1]": sign}, 1) for mode, sign in ((1, 1), (2, -1))]
    A, offsets = [[[0.8]], [[0.0]], [[0.0]]], [[0.0], [0.8], [-0.8]]
    matrices = {"A": A, "B": [[0.4]], "C": [[1.0]], "state_offset": offsets}
    return _simulate_partition(
        rng, _draw_held_input(rng, sample_count), guards, sample_count, **matrices
    )


def simulate_racetrack(seed, sample_count=SAMPLE_COUNT):
    """Two straights and two turns about (2, 0) and (-2, 0), in 10 outputs (Linderman et al., 2017).

    The straights converge to a distance of 1 from the axis, so that the laps stay on the track.
    """
    rng, angle = np.random.default_rng([62, seed]), -np.pi / 24
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    straight, center = np.diag([1.0, 0.95]), np.array([2.0, 0.0])
    turn_offset = center - rotation @ center
    guards = [
        si.Guard(None, 1, {"state0[t-1]": 1}, 2),
        si.Guard(None, 2, {"state0[t-1]": -1}, 2),
        si.Guard(None, 3, {"state1[t-1]": 1}, 0),
    ]
    return _simulate_partition(
        rng,
        None,
        guards,
        sample_count,
        A=[straight, rotation, rotation, straight],
        C=rng.standard_normal((10, 2)),
        state_offset=[[-0.25, -0.05], turn_offset, -turn_offset, [0.1, 0.05]],
        initial_mean=[0.0, 1.0],
        initial_cov=0.01 * np.eye(2),
    )


HIDDEN_GUARD_PLANTS = {
    "friction": simulate_friction,
    "saturation": simulate_saturation,
    "racetrack": simulate_racetrack,
}
