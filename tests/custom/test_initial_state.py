"""The prior of an initial state that the model does not specify."""

import numpy as np
import pyro
import pytest
import torch
from pyro.distributions import constraints

import switchid as si
from tests.support.custom_models import fit_quietly

Q, R = 0.01, 0.04


def make_decay_model(poles, **initial_state):
    transition = np.full((len(poles),) * 2, 0.02) + (1 - 0.02 * len(poles)) * np.eye(len(poles))

    def model(u, y=None):
        q, r = (pyro.param(name, torch.eye(1), constraint=constraints.positive) for name in "qr")
        modes = pyro.sample("modes", si.MarkovChain(transition, duration=len(u)))
        A = torch.tensor(poles).reshape(-1, 1, 1)
        outputs = si.SwitchingLinear(modes, A=A, C=[[1.0]], Q=q, R=r, **initial_state)
        return pyro.sample("y", outputs, obs=y)

    return model


def simulate_decay(poles, initial, sample_count, generator):
    states = [initial]
    for t in range(1, sample_count):
        states.append(poles[t // 50 % len(poles)] * states[-1] + generator.normal(0, Q**0.5))
    return np.array(states) + generator.normal(0, R**0.5, sample_count)


@pytest.mark.parametrize(
    "poles, initial_states",
    [
        ([0.95], [300.0]),
        ([1.0], [1e5]),
        ([0.95], [300.0, -200.0, 0.0]),
        ([0.98, 0.8], [300.0]),
    ],
)
def test_noise_variances_are_recovered_from_a_distant_initial_state(poles, initial_states, rng):
    y = [simulate_decay(poles, each, 600 // len(initial_states), rng) for each in initial_states]
    fit = fit_quietly(make_decay_model(poles), y)
    for name, expected in (("q", Q), ("r", R)):
        error = fit.standard_errors[name].item()
        assert abs(fit.params[name].item() - expected) < 4 * error < expected


def test_prior_is_saved_with_the_model(rng, tmp_path):
    function, y = make_decay_model([0.95]), simulate_decay([0.95], 300.0, 200, rng)
    fit = fit_quietly(function, y)
    fit.model.save(tmp_path / "model.json")
    loaded = si.load(tmp_path / "model.json", model=function)
    assert loaded.initial_variances.tolist() == [1e5]
    assert loaded.log_likelihood(y) == fit.model.log_likelihood(y) == fit.log_likelihood


def test_prior_covers_a_record_that_starts_within_the_fitted_range(rng):
    y = simulate_decay([1.02], 1.0, 300, rng)
    model = fit_quietly(make_decay_model([1.02]), y).model
    filtered = model.filter(y[250:])
    assert abs(y[250]) > 30 and abs(filtered.states[0, 0] - y[250]) < 4 * R**0.5


def test_init_model_with_a_narrow_prior_is_refitted(rng):
    function = make_decay_model([0.95])
    init = fit_quietly(function, simulate_decay([0.95], 0.0, 100, rng)).model
    fit = fit_quietly(function, simulate_decay([0.95], 300.0, 600, rng), init=init)
    assert abs(fit.params["r"] - R) < 4 * fit.standard_errors["r"] < R


@pytest.mark.parametrize("initial_state", [{"initial_mean": [300.0]}, {"initial_cov": [[1e6]]}])
def test_specified_initial_state_is_unchanged(initial_state, rng):
    y = simulate_decay([0.95], 300.0, 100, rng)
    fit = fit_quietly(make_decay_model([0.95], **initial_state), y)
    matrices = {"A": [[0.95]], "C": [[1.0]], "Q": fit.params["q"], "R": fit.params["r"]}
    expected = si.StateSpaceModel(**matrices, **initial_state).log_likelihood(y)
    assert fit.model.initial_variances is None and fit.log_likelihood == pytest.approx(expected)
