"""`fit_narx` and its arguments."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pytest
import statsmodels.api as sm
import torch
from scipy.optimize import minimize
from scipy.stats import chi2
from statsmodels.tsa.regime_switching.tests import test_markov_regression as fed_funds
from support.problems import (
    make_sticky_transition,
    simulate_example_1,
    simulate_example_2,
    simulate_hard_narx,
)

import switchid as si
from switchid.metrics import mode_accuracy
from tests.narx.helpers import fit_problem

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")


@pytest.fixture(scope="module")
def example_1():
    problem = simulate_example_1(0)
    return problem, fit_problem(problem)


def maximize_over_coefficients(model, y, u, directions):
    """Maximize the log-likelihood by BFGS. Each direction is a list of (mode, output, term)."""

    def compute_loss(steps):
        fields = model.to_fields()
        for step, direction in zip(steps, directions):
            for mode, output, term in direction:
                equation = fields["coefficients"][mode]
                (equation[output] if output else equation)[term] += step / 100
        return -si.NarxModel(**fields).log_likelihood(y, u=u)

    return -minimize(compute_loss, np.zeros(len(directions))).fun


@pytest.mark.parametrize("simulate", [simulate_example_1, simulate_example_2])
@pytest.mark.parametrize("seed", range(3))
def test_recovers_the_terms_and_the_modes(simulate, seed):
    problem = simulate(seed)
    fit = fit_problem(problem)
    assert all(problem.check_terms(fit)) and fit.converged and not fit.warnings
    assert mode_accuracy(problem.modes, fit.modes) > problem.compute_true_accuracy() - 0.01


def test_reported_posterior_is_that_of_the_model(example_1):
    problem, fit = example_1
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(problem.y, u=problem.u))
    smoothed = fit.model.smooth(problem.y, u=problem.u)
    np.testing.assert_allclose(fit.mode_probs, smoothed.mode_probs, atol=1e-8)


def test_modes_are_sorted_by_decreasing_occupancy():
    fit = fit_problem(simulate_example_2(0, 750))
    assert (np.diff(np.bincount(fit.modes)) <= 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_search_matches_initialization_at_the_true_model(seed):
    problem = simulate_hard_narx(seed)
    fit, reference = fit_problem(problem), fit_problem(problem, init=problem.model)
    assert fit.bic < reference.bic + 0.1
    assert mode_accuracy(problem.modes, fit.modes) > problem.compute_true_accuracy() - 0.01


@pytest.mark.parametrize("switch_probability", [0.002, 0.3, 0.7, 0.95])
def test_recovers_the_modes_at_any_switching_rate(switch_probability):
    problem = simulate_example_1(0, switch_probability=switch_probability)
    fit = fit_problem(problem)
    assert all(problem.check_terms(fit))
    assert mode_accuracy(problem.modes, fit.modes) > problem.compute_true_accuracy() - 0.02


@pytest.mark.parametrize(
    ("n_modes", "start", "terms", "stata_log_likelihood"),
    [
        (2, 0, ["1"], -508.63592),
        (2, 0, ["1", "y[t-1]"], -264.71069),
        (2, 3, ["1", "y[t-1]", "u0[t]", "u1[t]"], -229.25614),
        (3, 3, ["1", "y[t-1]", "u0[t]", "u1[t]"], -189.89493),
    ],
)
def test_reaches_stata_likelihood_on_the_fed_funds_rate(
    n_modes, start, terms, stata_log_likelihood
):
    y = np.array(fed_funds.fedfunds)[start:]
    u = np.column_stack([fed_funds.ogap, fed_funds.inf])[start:]
    fit = si.fit_narx(y, u=u, n_modes=n_modes, terms=terms, select=False, shared_noise=True)
    assert fit.log_likelihood > stata_log_likelihood - 0.01
    assert len(set(fit.model.noise_variance.tolist())) == 1


@pytest.mark.parametrize("terms", [["1", "y[t-1]", "u[t-1]"], ["y[t-1]", "u[t-1]"]])
def test_one_mode_is_ordinary_least_squares(terms):
    problem = simulate_example_1(0, 300)
    y, u = problem.y, problem.u
    fit = si.fit_narx(y, u=u, n_modes=1, terms=terms, select=False)
    columns = {"1": np.ones(299), "y[t-1]": y[:-1], "u[t-1]": u[:-1]}
    expected = sm.OLS(y[1:], np.column_stack([columns[term] for term in terms])).fit()
    np.testing.assert_allclose([fit.model.coefficients[0][term] for term in terms], expected.params)
    assert fit.log_likelihood == pytest.approx(expected.llf)
    # statsmodels does not count the variance as a parameter.
    assert fit.bic == pytest.approx(expected.bic + np.log(299))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, 6 + 2 + 2),
        ({"shared": ["u[t-1]"], "shared_noise": True}, 5 + 1 + 2),
        ({"noise": "student", "initial_probs": "learn"}, 6 + 3 + 3),
        ({"switch_on": ["u[t]"], "allowed_transitions": [[1, 1], [0, 1]]}, 6 + 2 + 2),
    ],
)
def test_parameter_count_is_coefficients_plus_noise_plus_transitions(arguments, expected):
    problem = simulate_example_1(0, 300)
    fit = si.fit_narx(problem.y, u=problem.u, lags=1, select=False, **arguments)
    assert fit.n_parameters == expected


def test_lags_by_input_and_required_terms(rng):
    problem = simulate_example_1(1)
    u = pd.DataFrame({"pump": problem.u, "fan": rng.random(2000)})
    fit = si.fit_narx(
        pd.Series(problem.y, name="level"),
        u=u,
        lags=[1, 4],
        input_lags={"pump": 1, "fan": [0]},
        degree=2,
        keep=["fan[t]"],
    )
    assert fit.structure.candidates[:5] == ["1", "level[t-1]", "level[t-4]", "fan[t]", "pump[t-1]"]
    assert len(fit.structure.candidates) == 15 and fit.n_scored == 1996
    assert all("fan[t]" in equation for equation in fit.model.coefficients)


def test_model_stores_the_lags_of_the_candidates(example_1):
    assert example_1[1].model.lags == {"y": [1, 2, 3], "u": [1, 2, 3]}


def test_shared_terms_have_one_maximum_likelihood_coefficient():
    problem = simulate_example_2(0, 800)
    y, u, shared = problem.y + 3, problem.u + 1, ["y[t-2]", "u[t-1]", "u[t-2]"]
    fit = si.fit_narx(y, u=u, n_modes=4, lags=2, shared=shared)
    for term in shared:
        assert np.ptp([equation[term] for equation in fit.model.coefficients]) < 1e-9
    directions = [[(mode, None, term) for mode in range(4)] for term in shared]
    assert maximize_over_coefficients(fit.model, y, u, directions) < fit.log_likelihood + 0.01


def test_shared_constant_is_shared_in_the_original_units():
    problem = simulate_example_2(0, 800)
    fit = si.fit_narx(problem.y, u=problem.u + 1, n_modes=4, lags=2, shared=["1"])
    constants = [equation["1"] for equation in fit.model.coefficients]
    assert np.ptp(constants) < 1e-9
    assert constants[0] == pytest.approx(-0.5, abs=3 * fit.standard_errors.coefficients[0]["1"])


def test_several_outputs_with_different_terms_and_correlated_noise(rng):
    equations = [
        {"y0": {"y0[t-1]": 0.7, "u[t-1]": 1.0}, "y1": {"1": 0.5, "y0[t-1]": -0.5}},
        {"y0": {"y1[t-1]": 0.6}, "y1": {"y1[t-2]": 0.4, "u[t-1]": -1.0}},
    ]
    covariance = np.array([[[0.1, 0.08], [0.08, 0.1]], [[0.2, -0.1], [-0.1, 0.1]]])
    u = rng.standard_normal(1500)
    y = si.NarxModel(equations, covariance, [[0.98, 0.02], [0.06, 0.94]]).simulate(u=u).y
    fit = si.fit_narx(y, u=u, lags=2)

    def list_terms(modes):
        return [{output: set(terms) for output, terms in mode.items()} for mode in modes]

    assert list_terms(fit.model.coefficients) == list_terms(equations)
    errors = np.abs(fit.model.noise_variance.numpy() - covariance)
    assert (errors < 4 * fit.standard_errors.noise_variance.numpy()).all()
    directions = [[(0, output, term)] for output, terms in equations[0].items() for term in terms]
    assert maximize_over_coefficients(fit.model, y, u, directions) < fit.log_likelihood + 0.01
    assert fit.structure.terms.batch_shape == (2, 2, 7)


@pytest.mark.parametrize("labeled", [slice(None, None, 40), slice(150, 160), slice(None)])
def test_labels_fix_the_modes_and_their_order(labeled):
    problem = simulate_example_2(1)
    labels = np.full(2000, -1)
    labels[labeled] = 3 - problem.modes[labeled]
    fit = fit_problem(problem, labels=labels)
    assert (fit.modes == labels)[labels >= 0].all()
    assert mode_accuracy(problem.modes, fit.modes) > 0.98
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(problem.y, u=problem.u))


@pytest.mark.parametrize("seed", range(3))
def test_allowed_transitions_and_initial_probs_are_enforced(seed):
    problem = simulate_example_2(seed)
    allowed = problem.model.transition.numpy() > 0
    fit = fit_problem(problem, allowed_transitions=allowed, initial_probs=[1, 0, 0, 0])
    assert np.mean(fit.modes == problem.modes) > 0.98
    assert allowed[fit.modes[:-1], fit.modes[1:]].all()
    assert (fit.model.transition.numpy()[~allowed] == 0).all()
    assert fit.model.initial_probs.tolist() == [1, 0, 0, 0]


def test_initial_probs_are_learned():
    problems = [simulate_example_2(seed, 200) for seed in range(5)]
    y, u = [problem.y for problem in problems], [problem.u for problem in problems]
    fit = si.fit_narx(y, u=u, initial_probs="learn")
    assert fit.model.initial_probs[fit.modes[0][0]] > 0.999


def test_student_noise_is_recovered():
    problem = simulate_example_2(0)
    true_model = si.NarxModel(
        problem.model.coefficients, 0.1, problem.model.transition, degrees_of_freedom=2.5
    )
    y = true_model.simulate(u=problem.u, modes=problem.modes).y
    fit = si.fit_narx(y, u=problem.u, n_modes=4, lags=3, noise="student")
    assert mode_accuracy(problem.modes, fit.modes) > 0.98 and all(problem.check_terms(fit))
    error = abs(fit.model.degrees_of_freedom[0] - 2.5)
    assert error < 3 * fit.standard_errors.degrees_of_freedom[0]
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y, u=problem.u))


@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_logistic_transitions_are_recovered(rng, offset):
    true_model = si.NarxModel(
        [{"y[t-1]": 0.8, "u[t-1]": 0.5}, {"y[t-1]": -0.5, "u[t-1]": -0.5}],
        0.01,
        make_sticky_transition(2, 0.9),
        switch_weights={"u[t]": [[0.0, 4.0], [-3.0, 0.0]]},
    )
    u = rng.standard_normal(3000)
    y = true_model.simulate(u=u).y
    fit = si.fit_narx(y, u=u + offset, lags=1, switch_on=["u[t]"])
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y, u=u + offset))
    likelihood_ratio = 2 * (fit.log_likelihood - true_model.log_likelihood(y, u=u))
    assert 0 < likelihood_ratio < chi2.isf(1e-3, fit.n_parameters)
    assert (fit.model.switch_centres is None) == (offset == 0)


def test_subsampled_search_finds_a_rare_mode():
    problem = simulate_example_2(0, 200_000)
    modes, rare_segment = problem.modes % 2, slice(101_700, 101_900)
    modes[rare_segment] = 3
    y = problem.model.simulate(u=problem.u, modes=modes).y
    fit = si.fit_narx(y, u=problem.u, n_modes=3, lags=2, progress=False)
    assert np.mean(fit.modes[rare_segment] == 2) > 0.95 and mode_accuracy(modes, fit.modes) > 0.98
    assert fit.structure.modes.batch_shape == (200_000,)


def test_history_has_one_row_per_iteration(example_1):
    fit = example_1[1]
    assert {"log_likelihood", "step_size", "share/0"} <= set(fit.history)
    assert len(fit.history) == fit.n_iterations


def test_callback_receives_each_model_and_adds_scalars():
    training, validation = simulate_example_1(0, 3000).split_samples(2000)

    def score_model(iteration, model):
        return {"validation": model.log_likelihood(validation.y, u=validation.u)}

    fit = fit_problem(training, callback=score_model)
    expected = score_model(0, fit.model)["validation"]
    assert fit.history["validation"].iloc[-1] == pytest.approx(expected)


def test_fit_is_immutable(example_1):
    with pytest.raises(AttributeError):
        example_1[1].modes = None


def test_fit_can_be_pickled(example_1):
    summary = str(pickle.loads(pickle.dumps(example_1[1])))
    assert summary == str(example_1[1]) and "y[t-1]^2" in summary


def test_global_state_is_neither_used_nor_changed():
    problem = simulate_example_2(3)
    expected = fit_problem(problem).log_likelihood
    torch.manual_seed(123)
    rng_state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        with torch.no_grad():
            fits = [fit_problem(problem)]
        with ThreadPoolExecutor(2) as pool:
            fits += pool.map(fit_problem, [problem] * 3)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == 2 == torch.get_num_threads()
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert torch.get_default_dtype() == torch.float32 and not pyro.get_param_store().keys()
    assert all(fit.log_likelihood == expected for fit in fits)


def test_large_fit_does_not_depend_on_the_thread_count():
    problem, thread_count = simulate_example_2(0, 40_000), torch.get_num_threads()
    serial = fit_problem(problem, progress=False)
    try:
        torch.set_num_threads(2)
        parallel = fit_problem(problem, progress=False)
    finally:
        torch.set_num_threads(thread_count)
    assert serial.model.coefficients == parallel.model.coefficients


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_modes": 0}, "n_modes"),
        ({"n_modes": 2.5}, "n_modes"),
        ({"n_modes": 33}, "limit of 32"),
        ({"n_modes": range(2, 2)}, "empty"),
        ({"lags": -1}, "lags"),
        ({"lags": [0, 1]}, "predicts"),
        ({"lags": 500}, "fewer modes or lags"),
        ({"lags": 10**9}, "limit"),
        ({"degree": 0}, "degree"),
        ({"input_lags": {"pump": 1}}, "pump"),
        ({"terms": ["z[t-1]"]}, "'z'"),
        ({"terms": ["y[t+1]"]}, "Cannot read"),
        ({"terms": []}, "empty"),
        ({"terms": ["1"], "lags": 2}, "terms replaces"),
        ({"select": "no"}, "True or False"),
        ({"noise": "laplace"}, "student"),
        ({"labels": np.full(200, 2)}, "mode 2 at (row|sample) 0"),
        ({"labels": np.zeros(199)}, "labels"),
        ({"labels": np.arange(200) % 2, "allowed_transitions": np.eye(2)}, "forbid"),
        ({"allowed_transitions": np.ones((3, 3))}, "shape"),
        ({"initial_probs": [0.5, 0.6]}, "sum to 1"),
        ({"search": "published"}, "Search"),
        ({"init": "model.json"}, "NarxModel"),
        ({"seed": -1}, "seed"),
        ({"max_iterations": 0}, "max_iterations"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    problem = simulate_example_1(0, 200)
    with pytest.raises(si.InputError, match=message):
        si.fit_narx(problem.y, u=problem.u, **arguments)
