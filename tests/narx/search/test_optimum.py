"""Local optima that the search must escape, and the choice between sparse and dense models."""

import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.regime_switching.tests.test_markov_regression import areturns
from support.plants import PLANTS
from support.problems import make_sticky_transition, simulate_correlated_narx, simulate_dense_ar

import switchid as si

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")
OPTIONS = {"noise": "gaussian", "switch_on": []}


@pytest.mark.parametrize("seed", range(3))
def test_areturns_reaches_the_likelihood_that_stata_reports(seed):
    fit = si.fit_narx(np.array(areturns), lags=1, select=False, seed=seed)
    assert fit.log_likelihood == pytest.approx(-745.7977, abs=0.005)


@pytest.mark.parametrize(
    ("plant", "seed"), [("setpoints", 54), ("levels", 26), ("unstable_mode", 73)]
)
def test_fit_reaches_the_true_models_likelihood(plant, seed):
    problem = PLANTS[plant](seed)
    fit = si.fit_narx(problem.y, u=problem.u, **problem.settings, **OPTIONS, lags=2, seed=seed)
    true, fitted = (
        model.filter(problem.y, u=problem.u).log_likelihoods[2:].sum()
        for model in (problem.model, fit.model)
    )
    assert fitted > true - 3


def test_saturated_samples_get_their_own_mode(rng):
    y = lfilter([0.1], [1, -0.99], rng.standard_normal(1000))
    y = np.minimum(y, np.quantile(y, 0.9))
    fit = si.fit_narx(y, lags=1, **OPTIONS)
    # Both y[t] = y[t-1] and a constant fit exactly, except at the first sample of a run.
    is_saturated = y == y.max()
    is_determined = ~(is_saturated & ~np.roll(is_saturated, 1))
    # The slope is free, so the mode can also interpolate one other sample.
    assert (fit.modes != is_saturated)[is_determined].sum() <= 1


def test_term_search_escapes_a_local_optimum_of_stepwise_regression():
    problem = simulate_correlated_narx(2, 600, 8)
    assert all(
        problem.check_terms(si.fit_narx(problem.y, u=problem.u, **problem.settings, **OPTIONS))
    )


@pytest.mark.parametrize("deviation", [None, 0.035])
def test_dense_model_keeps_every_lagged_output(deviation):
    problem = simulate_dense_ar(0, 6000, 3, 6, deviation)
    fit = si.fit_narx(problem.y, **problem.settings, **OPTIONS)
    for equations in fit.model.coefficients:
        assert all(len(set(equation) - {"1"}) == 12 for equation in equations.values())


@pytest.mark.parametrize("neighbor_count", [1, 4])
def test_sparse_multi_output_model_keeps_its_exact_terms(rng, neighbor_count):
    names = [f"y{index}" for index in range(5)]
    expected = [
        {
            name: {
                f"{names[(index + shift) % 5]}[t-1]": sign * rng.uniform(0.18, 0.24)
                for shift in range(neighbor_count)
            }
            for index, name in enumerate(names)
        }
        for sign in (1, -1)
    ]
    model = si.NarxModel(expected, [np.eye(5), 4 * np.eye(5)], make_sticky_transition(2, 0.98))
    fit = si.fit_narx(model.simulate(steps=5000, seed=0).y, lags=2, **OPTIONS)
    for equations in fit.model.coefficients:
        assert [set(each) - {"1"} for each in equations.values()] == list(
            map(set, expected[0].values())
        )
