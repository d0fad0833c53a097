"""`fit_state_space` with guards."""

import numpy as np
import pytest
from support.hidden_guards import simulate_friction, simulate_saturation

import switchid as si

SIZES = {"n_modes": 2, "n_states": 1}


def build_two_gains(**transitions):
    return si.StateSpaceModel(
        A=[[[0.9]], [[0.3]]],
        B=[[[1.0]], [[-1.0]]],
        C=[[1.0]],
        Q=[[0.01]],
        R=[[0.01]],
        **transitions,
    )


def convert_threshold(model, guard):
    """Return the noise-free output at which a guard on one state fires, for zero input."""
    state = guard.threshold / guard.coefficients["state0[t-1]"]
    return float(model.C[0, 0, 0] * state + model.output_offset[0, 0])


@pytest.fixture(scope="module")
def problem():
    return simulate_friction(0, 600)


@pytest.fixture(scope="module")
def fit(problem):
    return si.fit_state_space(problem.y, u=problem.u, **SIZES)


def test_default_fit_finds_the_guard_on_the_state(problem, fit):
    assert fit.choices["switch_on"] == ["states"]
    (guard,) = fit.model.guards
    assert abs(convert_threshold(fit.model, guard)) < 0.02 * np.ptp(problem.y)


def test_fit_reaches_the_true_likelihood(problem, fit):
    assert fit.converged
    assert fit.log_likelihood > problem.model.log_likelihood(problem.y, u=problem.u) - 3


def test_fitted_model_forecasts_and_prints_its_guard(problem, fit):
    y, u = problem.y, problem.u
    forecast = fit.model.forecast(y[:500], u=u[:500], future_u=u[500:], n_samples=200)
    low, high = forecast.interval(0.9)
    assert ((low < y[500:]) & (y[500:] < high)).mean() > 0.75
    assert (high - low).mean() < 0.25 * np.ptp(y)
    assert "Mode 0" in str(fit)


def test_init_keeps_its_guards_and_its_likelihood(problem):
    fit = si.fit_state_space(problem.y, u=problem.u, init=problem.model)
    assert [(guard.source, guard.target) for guard in fit.model.guards] == [(None, 1)]
    assert fit.log_likelihood >= problem.model.log_likelihood(problem.y, u=problem.u)


def test_guard_on_a_listed_input_term_is_in_the_input_units():
    guards = [si.Guard(None, 1, {"u[t-2]": 1.0}, 50.0)]
    truth = build_two_gains(transition=[[1.0, 0.0], [1.0, 0.0]], guards=guards)
    u = 100 * np.random.default_rng(0).standard_normal((2, 200))
    y = [truth.simulate(u=each, seed=seed).y for seed, each in enumerate(u)]
    y[0][[30, 31]] = u[0, [30, 31]] = np.nan
    fit = si.fit_state_space(y, u=list(u), **SIZES, switch_on=["u[t-2]", "u[t]"], outliers=False)
    (guard,) = fit.model.guards
    assert list(guard.coefficients) == ["u[t-2]"]
    assert guard.threshold / guard.coefficients["u[t-2]"] == pytest.approx(50.0, abs=5.0)


@pytest.mark.parametrize("switch_on", ["auto", ["states"]])
def test_markov_data_get_no_guard(switch_on):
    truth = build_two_gains(transition=[[0.95, 0.05], [0.05, 0.95]])
    u = np.random.default_rng(0).standard_normal(400)
    fit = si.fit_state_space(truth.simulate(u=u).y, u=u, **SIZES, switch_on=switch_on)
    assert not fit.model.guards


@pytest.mark.slow
def test_saturation_gets_sharp_guards_at_the_limits():
    problem = simulate_saturation(0)
    model = si.fit_state_space(problem.y, u=problem.u, **problem.settings).model
    thresholds = sorted(convert_threshold(model, guard) for guard in model.guards)
    np.testing.assert_allclose(thresholds, [-1.0, 1.0], atol=0.02 * np.ptp(problem.y))
    assert [guard.width for guard in model.guards] == [0.0, 0.0]


@pytest.mark.parametrize("switch_on", [["y[t-1]"], ["state0[t-1]"], 3, "state"])
def test_invalid_switch_on_is_rejected(problem, switch_on):
    with pytest.raises(si.InputError, match='"states"'):
        si.fit_state_space(problem.y, u=problem.u, switch_on=switch_on)
