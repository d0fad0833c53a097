"""Small custom models, the built-in models that they can represent, and simulated records."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from support.problems import make_sticky_transition

import switchid as si

ARX = si.NarxModel(
    [{"y[t-1]": 0.8, "u[t-1]": 1.0}, {"y[t-1]": -0.5, "u[t-1]": 0.3, "1": 0.5}],
    [0.01, 0.04],
    [[0.98, 0.02], [0.04, 0.96]],
)
FIRST_ORDER = si.StateSpaceModel(
    A=[[[0.9]], [[0.2]]],
    B=[[1.0]],
    C=[[1.0]],
    Q=[[0.02]],
    R=[[0.02]],
    transition=make_sticky_transition(2, 0.96),
)


def simulate_record(model, sample_count=500, seed=0, **options):
    """Return y, u and the modes. `simulate` draws from a stream that is independent of u's."""
    u = np.random.default_rng(seed).standard_normal(sample_count)
    simulation = model.simulate(u=u, seed=seed, **options)
    return simulation.y, u, simulation.modes


def make_transition(n_modes=2, initial=None):
    initial = make_sticky_transition(n_modes, 0.9) if initial is None else initial
    return pyro.param("P", torch.tensor(initial), constraint=constraints.simplex)


def observe_regression(emission, u, y, lags=1, P=None):
    chain = si.MarkovChain(make_transition() if P is None else P, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=lags), obs=y)


def arx(u, y=None, n_modes=2, lags=1, initial=None):
    """A switched ARX model whose initial values are equal for all modes."""
    a, b, offset = (pyro.param(name, torch.zeros(n_modes)) for name in ("a", "b", "offset"))
    noise = pyro.param("noise", torch.ones(n_modes), constraint=constraints.positive)

    def emission(past_y, past_u):
        return dist.Normal(a * past_y[..., 0, :] + b * past_u[..., 1, :] + offset, noise)

    return observe_regression(emission, u, y, lags, make_transition(n_modes, initial))


def first_order(u, y=None, n_modes=2, initial=None):
    A = pyro.param("A", torch.linspace(0.7, 0.4, n_modes).reshape(-1, 1, 1))
    B = pyro.param("B", torch.ones(1, 1))
    Q, R = (pyro.param(name, torch.eye(1), constraint=constraints.positive) for name in "QR")
    modes = pyro.sample("modes", si.MarkovChain(make_transition(n_modes, initial), duration=len(u)))
    return pyro.sample("y", si.SwitchingLinear(modes, u, A=A, B=B, C=[[1.0]], Q=Q, R=R), obs=y)


FAMILIES = {"regression": (arx, ARX), "linear": (first_order, FIRST_ORDER)}


def fit_quietly(*args, **kwargs):
    """Fit without emitting warnings. They remain in `fit.warnings`."""
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        return si.fit(*args, progress=False, **kwargs)


def has_warning(fit, text):
    return any(text in warning for warning in fit.warnings)
