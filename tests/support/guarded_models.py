"""Small models with each kind of transition, for the free run and the exports."""

import numpy as np

import switchid as si

_TRANSITION = [[0.9, 0.1], [0.3, 0.7]]
_EQUATIONS = [
    {"y[t-1]": 0.7, "y[t-2]": -0.2, "u[t-2]": 0.5, "1": 0.1},
    {"y[t-1]": -0.4, "u[t]": 1.0},
]
_MATRICES = {
    "A": [[[0.8, 0.2], [-0.2, 0.7]], [[0.3, 0.0], [0.4, -0.5]]],
    "B": [[[1.0], [0.0]], [[0.2], [0.5]]],
    "C": [[[1.0, 0.0], [0.3, 1.0]], [[0.5, 1.0], [0.0, 1.0]]],
    "D": [[0.1], [0.0]],
    "Q": 1e-4 * np.eye(2),
    "R": 1e-4 * np.eye(2),
    "state_offset": [[0.1, 0.0], [0.0, -0.2]],
    "output_offset": [0.3, 0.0],
    "initial_mean": [0.5, -0.5],
}


def build_saturation(width=0.0):
    equations = [{"y[t-1]": 0.8} | each for each in ({"u[t-1]": 0.4}, {"1": 0.4}, {"1": -0.4})]
    guards = [
        si.Guard(None, 1, {"u[t-1]": 1.0}, 1.0, width),
        si.Guard(None, 2, {"u[t-1]": -1.0}, 1.0, width),
    ]
    return si.NarxModel(equations, 4e-4, [[1, 0, 0]] * 3, guards=guards)


def build_thermostat(width=0.0):
    equations = [{"y[t-1]": 0.98, "1": 0.2}, {"y[t-1]": 0.98, "1": 0.6}]
    guards = [
        si.Guard(0, 1, {"y[t-1]": -1.0}, -19.0, width),
        si.Guard(1, 0, {"y[t-1]": 1.0}, 21.0, width),
    ]
    return si.NarxModel(equations, 4e-4, np.eye(2), guards=guards)


def build_hysteresis(width=0.0):
    guards = [
        si.Guard(0, 1, {"y[t-1]": 1.0, "u[t]": 0.5}, 0.5, width),
        si.Guard(None, 0, {"u[t-3]": -1.0}, 0.8, width),
        si.Guard(0, 1, {"u[t]": 1.0}, 1.5, width),
    ]
    return si.NarxModel(_EQUATIONS, 1e-6, np.eye(2), guards=guards)


def build_hidden_guard(width=0.0):
    guard = si.Guard(None, 1, {"u[t-2]": 0.3, "state1[t-1]": 1.0, "u[t]": 0.5}, 0.1, width)
    return si.StateSpaceModel(**_MATRICES, transition=[[1, 0], [1, 0]], guards=[guard])


def build_logistic():
    weights = {"y[t-1]": [[0, 2], [0, -1]], "u[t]": [[0, 1], [0.5, 0]]}
    return si.NarxModel(
        _EQUATIONS, 1e-6, _TRANSITION, switch_weights=weights, switch_centres={"u[t]": 0.2}
    )


_FUNCTION_EQUATIONS = [
    {"tanh(y[t-1] - 2*u[t])^2*u[t-1]": 0.5, "abs(u[t] + 0.1)": 0.3, "sin(y[t-2])*cos(u[t])": 0.4},
    {"sqrt(y[t-1] + u[t])": 0.4, "relu(u[t-1])*sign(u[t])": 0.5, "exp(-u[t])*y[t-1]^2": 0.02},
]
MODELS = {
    "markov": si.NarxModel(_EQUATIONS, 0.2, _TRANSITION, initial_probs=[0.4, 0.6]),
    "markov_state_space": si.StateSpaceModel(
        **_MATRICES, transition=_TRANSITION, initial_probs=[0.4, 0.6]
    ),
    "functions": si.NarxModel(_FUNCTION_EQUATIONS, 0.1, _TRANSITION),
    "logistic": build_logistic(),
    "soft_partition": build_saturation(0.4),
    "soft_hysteresis": build_hysteresis(0.4),
    "sharp_hysteresis": build_hysteresis(),
    "soft_hidden_guard": build_hidden_guard(0.4),
}


def simulate_history(model, future_count=60):
    """Return a history of 30 samples, and the inputs that follow it."""
    u = np.random.default_rng(0).uniform(-2, 2, 30 + future_count)
    return (model.simulate(u=u[:30]).y, u[:30]), u[30:]
