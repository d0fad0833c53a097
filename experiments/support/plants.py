"""Simulated plants with slow poles, smooth inputs, and modes that differ in one parameter.

Each function takes a seed and returns a `Problem`, whose settings hold only the model's size.
"""

from functools import partial
from itertools import count

import numpy as np
from scipy.signal import butter, sosfilt

import switchid as si
from support.problems import Problem, make_sticky_transition

INPUT_KINDS = ("white", "steps", "band_limited")
# In nats. The modes of a random plant explain this much more than any one of them does.
_MIN_MODE_EVIDENCE = 50.0
_MIN_MODE_SAMPLES = 25
# In standard errors. A weaker term is not worth its penalty, so a correct fit may omit it.
_MIN_TERM_STRENGTH = 6.0


def sample_input(kind, sample_count, rng, bandwidth=0.05):
    """Draw an input of unit variance. `bandwidth` is a fraction of the Nyquist frequency."""
    if kind == "white":
        return rng.standard_normal(sample_count)
    if kind == "steps":
        return np.repeat(rng.standard_normal(sample_count), round(1 / bandwidth))[:sample_count]
    u = sosfilt(butter(4, bandwidth, output="sos"), rng.standard_normal(sample_count + 1000))[1000:]
    return u / u.std()


def _simulate_plant(model, u, rng, sample_count=2000, history=None):
    """Draw records until every mode has enough samples. Return None if a record diverges."""
    settings = {"n_modes": model.n_modes}
    if isinstance(model, si.StateSpaceModel):
        settings["n_states"] = model.n_states
    steps = sample_count if u is None else len(u)
    for _ in range(100):
        try:
            simulation = model.simulate(
                u=u, steps=steps, history=history, seed=int(rng.integers(2**32))
            )
        except si.InputError:
            return None
        if np.bincount(simulation.modes, minlength=model.n_modes).min() >= _MIN_MODE_SAMPLES:
            return Problem(model, simulation.y, u, simulation.modes, settings)
    return None


def simulate_setpoints(seed):
    """A first-order plant whose setpoint switches between 10, 11 and 12."""
    equations = [{"y[t-1]": 0.9, "1": offset} for offset in (1.0, 1.1, 1.2)]
    model = si.NarxModel(equations, 0.02**2, make_sticky_transition(3, 0.995))
    return _simulate_plant(
        model, None, np.random.default_rng([10, seed]), history=(np.array([10.0]), None)
    )


def simulate_levels(seed):
    """Four constant levels, with noise of a twentieth of their spacing."""
    equations = [{"1": level} for level in (1.0, 2.0, 3.0, 4.0)]
    model = si.NarxModel(equations, 0.05**2, make_sticky_transition(4, 0.99))
    return _simulate_plant(model, None, np.random.default_rng([11, seed]))


def simulate_unstable_mode(seed):
    """A stable and an unstable mode, so that the output has peaks of many magnitudes."""
    equations = [{"y[t-1]": 1.1, "u[t-1]": 0.5}, {"y[t-1]": 0.5, "u[t-1]": 1.0}]
    model = si.NarxModel(equations, 0.01, make_sticky_transition(2, 0.95))
    rng = np.random.default_rng([12, seed])
    return _simulate_plant(model, rng.standard_normal(2000), rng)


def _build_rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def simulate_resonators(seed, input_kind):
    """A lightly damped resonator whose frequency switches."""
    model = si.StateSpaceModel(
        A=[0.99 * _build_rotation(angle) for angle in (0.05, 0.12)],
        B=[[0.05], [0.0]],
        C=[[0.0, 1.0]],
        Q=1e-4 * np.eye(2),
        R=[[0.01]],
        transition=make_sticky_transition(2, 0.99),
    )
    rng = np.random.default_rng([13, seed])
    return _simulate_plant(model, sample_input(input_kind, 2000, rng, 0.02), rng)


def simulate_maneuvering_target(seed):
    """A double integrator whose acceleration noise switches."""
    model = si.StateSpaceModel(
        A=[[1.0, 1.0], [0.0, 1.0]],
        C=[[1.0, 0.0]],
        Q=[np.diag([0.0, variance]) for variance in (1e-4, 0.1)],
        R=[[1.0]],
        transition=make_sticky_transition(2, 0.99),
    )
    return _simulate_plant(model, None, np.random.default_rng([14, seed]), 1000)


def simulate_filling(seed):
    """An integrator that fills or drains at a constant rate."""
    model = si.StateSpaceModel(
        A=[[1.0]],
        B=[[0.02]],
        C=[[1.0]],
        Q=[[1e-4]],
        R=[[0.02]],
        state_offset=[[0.03], [-0.03]],
        transition=make_sticky_transition(2, 0.99),
    )
    rng = np.random.default_rng([15, seed])
    return _simulate_plant(model, rng.standard_normal(2000), rng)


def _sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _sample_transition(rng, n_modes, sample_count):
    """Draw 6 to 100 switches per record. In a quarter of the plants the last mode is rare."""
    exit_probability = min(_sample_log_uniform(rng, 6, 100) / sample_count, 0.05)
    transition = make_sticky_transition(n_modes, 1 - exit_probability)
    if rng.random() < 0.25:
        transition[-1] = make_sticky_transition(n_modes, 1 - min(8 * exit_probability, 0.2))[-1]
    return transition


def _sample_modes(rng):
    """Draw a plant as one dict of physical parameters per mode. One parameter differs."""
    base = {
        "order": int(rng.integers(1, 3)),
        "is_integrating": rng.random() < 0.15,
        "is_resonant": rng.random() < 0.5,
        "rate": _sample_log_uniform(rng, 0.001, 0.5),
        "frequency": _sample_log_uniform(rng, 0.03, 0.8),
        "gain": 1.0,
        "offset": 0.0,
        "noise": _sample_log_uniform(rng, 0.03, 0.5),
    }
    name, n_modes = rng.choice(["offset", "gain", "noise", "rate", "frequency"]), rng.integers(2, 4)
    if name == "offset":
        values = rng.uniform(0.5, 2) * (np.arange(n_modes) - (n_modes - 1) / 2)
    else:
        values = base[name] * rng.uniform(2, 4) ** (np.arange(n_modes) - (n_modes - 1) / 2)
    return [base | {name: value} for value in rng.permutation(values)]


def _compute_denominator(mode):
    """Return the characteristic polynomial of a mode."""
    pole = 1.0 if mode["is_integrating"] else np.exp(-mode["rate"])
    if mode["order"] == 1:
        return np.poly([pole])
    if mode["is_resonant"] and not mode["is_integrating"]:
        return np.poly(pole * np.exp([1j * mode["frequency"], -1j * mode["frequency"]])).real
    return np.poly([pole, np.exp(-mode["frequency"])])


def _build_narx_model(modes, transition):
    equations = []
    for mode in modes:
        equation = {f"y[t-{lag}]": -a for lag, a in enumerate(_compute_denominator(mode)) if lag}
        equation["u[t-1]"] = mode["gain"]
        equations.append(equation | ({"1": mode["offset"]} if mode["offset"] else {}))
    return si.NarxModel(equations, [mode["noise"] ** 2 for mode in modes], transition)


def _build_state_space_model(modes, transition, sensor_noise):
    """Use the companion form, in which the input, the offset and the noise drive one state."""
    order = modes[0]["order"]
    first = np.eye(order)[0]
    return si.StateSpaceModel(
        A=[np.vstack((-_compute_denominator(mode)[1:], np.eye(order)[:-1])) for mode in modes],
        B=[mode["gain"] * first[:, None] for mode in modes],
        C=first[None],
        Q=[np.diag(mode["noise"] ** 2 * first) for mode in modes],
        R=[[sensor_noise**2]],
        state_offset=[mode["offset"] * first for mode in modes],
        transition=transition,
    )


def _has_strong_terms(problem):
    """Return whether each true NARX term is significant, given the true modes."""
    signals = {"y": problem.y, "u": problem.u}
    for mode, equation in enumerate(problem.model.coefficients):
        times = 2 + np.flatnonzero(problem.modes[2:] == mode)
        columns = [
            np.ones(len(times)) if term == "1" else signals[term[0]][times - int(term[-2])]
            for term in equation
        ]
        errors = np.linalg.norm(np.linalg.pinv(np.transpose(columns)), axis=1)
        errors *= float(problem.model.noise_variance[mode]) ** 0.5
        if (np.abs(list(equation.values())) < _MIN_TERM_STRENGTH * errors).any():
            return False
    return True


def simulate_random_plant(seed, family, max_sample_count=20_000):
    """A plant of order 1 or 2, with poles up to 0.999 or an integrator, and 100 to 20,000 samples.

    A plant is drawn again unless the data can distinguish each mode from the others. `family` is
    "narx", or "state_space" for a plant with sensor noise.
    """
    rng = np.random.default_rng([16, seed, len(family)])
    sample_count = round(_sample_log_uniform(rng, 100, max_sample_count))
    for _ in count():
        modes = _sample_modes(rng)
        build_model = _build_narx_model
        if family == "state_space":
            sensor_noise = _sample_log_uniform(rng, 0.05, 2.0)
            build_model = partial(_build_state_space_model, sensor_noise=sensor_noise)
        transition = _sample_transition(rng, len(modes), sample_count)
        bandwidth = _sample_log_uniform(rng, 0.02, 0.2)
        u = sample_input(rng.choice(INPUT_KINDS), sample_count, rng, bandwidth)
        problem = _simulate_plant(build_model(modes, transition), u, rng)
        if problem is None or np.abs(problem.y).max() > 1e6:
            continue
        if family == "narx" and not _has_strong_terms(problem):
            continue
        reduced_models = (
            build_model(modes[:k] + modes[k + 1 :], _remove_mode(transition, k))
            for k in range(len(modes))
        )
        best = max(model.log_likelihood(problem.y, u=u) for model in reduced_models)
        if problem.model.log_likelihood(problem.y, u=u) - best > _MIN_MODE_EVIDENCE:
            return problem


def _remove_mode(transition, mode):
    reduced = np.delete(np.delete(transition, mode, 0), mode, 1)
    return reduced / reduced.sum(1, keepdims=True)


PLANTS = {
    "setpoints": simulate_setpoints,
    "levels": simulate_levels,
    "unstable_mode": simulate_unstable_mode,
    "random_narx": partial(simulate_random_plant, family="narx"),
    "resonators_white": partial(simulate_resonators, input_kind="white"),
    "resonators_band_limited": partial(simulate_resonators, input_kind="band_limited"),
    "maneuvering_target": simulate_maneuvering_target,
    "filling": simulate_filling,
    "random_state_space": partial(simulate_random_plant, family="state_space"),
}
