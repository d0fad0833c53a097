"""Standard errors against finite differences, statsmodels and repeated simulations."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import binom
from standard_error_coverage import (
    LAGS,
    fit_true_terms,
    run_trial,
    simulate_autocorrelated,
    simulate_student,
    simulate_switch_on,
)
from statsmodels.api import OLS
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from support.problems import make_sticky_transition, simulate_example_1

import switchid as si
from switchid.fitting.covariance import compute_sandwich_covariance
from switchid.narx.standard_errors import LocalCoordinates, compute_standard_errors

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")


def simulate_two_outputs(seed, sample_count):
    problem = simulate_example_1(seed, sample_count)
    noise = np.random.default_rng(seed).standard_normal(sample_count)
    problem.y = np.column_stack((problem.y, problem.y * (1 + problem.modes) + 0.2 * noise))
    return problem


def simulate_records_with_gaps(seed, sample_count):
    problem = simulate_switch_on(seed, sample_count)
    problem.y[[50, 51, 200]] = np.nan
    problem.y, problem.u = np.split(problem.y, [120]), np.split(problem.u, [120])
    return problem


@pytest.mark.parametrize(
    ("simulate", "arguments"),
    [
        (simulate_example_1, {"degree": 2}),
        (simulate_example_1, {"n_modes": 1}),
        (simulate_example_1, {"shared": ["u[t-1]", "1"], "shared_noise": True}),
        (simulate_example_1, {"initial_probs": [0.3, 0.7]}),
        (
            simulate_example_1,
            {"n_modes": 3, "allowed_transitions": [[1, 1, 0], [0, 1, 1], [1, 0, 1]]},
        ),
        (simulate_student, {"noise": "student"}),
        (simulate_switch_on, {"switch_on": ["y[t-1]", "u[t]"]}),
        (simulate_records_with_gaps, {"switch_on": ["y[t-1]"], "noise": "student"}),
        (simulate_records_with_gaps, {}),
        (
            simulate_student,
            {"init": si.NarxModel(LAGS, 0.05, np.full((2, 2), 0.5), degrees_of_freedom=[3, 5])},
        ),
        (simulate_two_outputs, {}),
        (simulate_two_outputs, {"noise": "student", "shared_noise": True}),
    ],
)
def test_gradient_matches_finite_differences(simulate, arguments, rng):
    data = simulate(0, 400)
    fit = si.fit_narx(data.y, u=data.u, lags=1, **arguments)
    coordinates = LocalCoordinates(*fit._selection.estimate.compute_standard_errors.args)
    point = 0.3 * rng.standard_normal(coordinates.size)

    def compute_log_likelihood(point):
        model = coordinates.problem.build_model(coordinates.build_parameters(point))
        return model.log_likelihood(data.y, u=data.u)

    steps = 1e-5 * np.eye(coordinates.size)
    expected = [
        (compute_log_likelihood(point + step) - compute_log_likelihood(point - step)) / 2e-5
        for step in steps
    ]
    np.testing.assert_allclose(coordinates.compute_gradient(point), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
@pytest.mark.parametrize(
    ("terms", "start"),
    [(["1"], 0), (["1", "y[t-1]"], 1), (["1", "y[t-1]", "ogap[t]", "inf[t]"], 4)],
)
def test_uncorrected_errors_equal_statsmodels_on_the_fed_funds_rate(terms, start):
    from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds, inf, ogap

    data = pd.DataFrame({"y": fedfunds, "ogap": ogap, "inf": inf})
    samples = data[max(start - 1, 0) :]
    fit = si.fit_narx(
        samples["y"], u=samples[["ogap", "inf"]], terms=terms, select=False, shared_noise=True
    )
    regressors = pd.concat([data["y"].shift(), data["ogap"], data["inf"]], axis=1).to_numpy()
    exog = regressors[start:, : len(terms) - 1] if start else None
    reference_model = MarkovRegression(data["y"].to_numpy()[start:], 2, exog=exog)

    def to_statsmodels_vector(estimate):
        coefficients = [mode[term] for term in terms for mode in estimate.coefficients]
        return np.array([*estimate.transition[:, 0], *coefficients, estimate.noise_variance[0]])

    result = reference_model.fit(to_statsmodels_vector(fit.model), em_iter=0, cov_type="approx")
    assert fit.log_likelihood == pytest.approx(result.llf, abs=0.01)
    np.testing.assert_allclose(
        to_statsmodels_vector(fit.standard_errors.uncorrected), result.bse, rtol=0.02
    )


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_one_mode_gives_the_errors_of_least_squares(offset, rng):
    u = offset + rng.standard_normal(500)
    y = 3 + 2 * u + rng.standard_normal(500)
    errors = si.fit_narx(y, u=u, n_modes=1, lags=0, select=False).standard_errors.uncorrected
    expected = OLS(y, np.column_stack((np.ones(500), u))).fit().bse * np.sqrt(498 / 500)
    np.testing.assert_allclose(list(errors.coefficients[0].values()), expected, rtol=1e-3)


def test_unobserved_transition_has_no_standard_error(rng):
    y = np.tile(np.repeat([0.0, 5.0, 10.0], 30), 6) + 0.3 * rng.standard_normal(540)
    fit = si.fit_narx(y, n_modes=3, lags=0, select=False)
    unobserved_mask = (fit.model.transition < 1e-3).numpy()
    assert unobserved_mask.sum() == 3
    np.testing.assert_array_equal(fit.standard_errors.transition.isnan(), unobserved_mask)
    levels = [mode["1"] for mode in fit.standard_errors.coefficients]
    assert levels == pytest.approx([0.3 / np.sqrt(180)] * 3, rel=0.2)


def test_switch_weights_keep_their_errors_when_two_transitions_are_equally_likely():
    model = si.NarxModel(
        LAGS, 0.01, make_sticky_transition(2, 0.5), switch_weights={"u[t]": [[0, 1], [0, 1]]}
    )
    u = np.random.default_rng(0).standard_normal(600)
    fit = si.fit_narx(model.simulate(u=u).y, u=u, init=model)
    problem, parameters = fit._selection.estimate.compute_standard_errors.args
    parameters.transitions.transition[:] = [0.5 + 1e-9, 0.5 - 1e-9]
    errors = compute_standard_errors(problem, parameters)
    assert errors.switch_weights["u[t]"].sum(1).tolist() == pytest.approx([0.15, 0.15], abs=0.05)


def test_sandwich_estimates_the_long_run_variance_of_mixed_slow_and_fast_scores(rng):
    roots, mixing = np.array([0.95, 0.0, -0.5]), rng.standard_normal((3, 3))
    series = [lfilter([1], [1, -root], rng.standard_normal(200_000)) for root in roots]
    expected = 200_000 * mixing / (1 - roots) ** 2 @ mixing.T
    result = compute_sandwich_covariance(np.eye(3), (mixing @ series).T)
    ratios = np.linalg.eigvals(np.linalg.solve(expected, result))
    np.testing.assert_allclose(ratios, 1, atol=0.1)


def test_white_residuals_are_corrected_at_the_nominal_rate():
    fits = (fit_true_terms(simulate_autocorrelated(seed, 300, 0.0)) for seed in range(20))
    corrected_count = sum(
        fit.standard_errors.uncorrected is not fit.standard_errors for fit in fits
    )
    assert corrected_count <= binom.isf(1e-3, 20, 0.05)


def test_correction_matches_the_long_run_variance_of_ar1_residuals():
    errors = fit_true_terms(simulate_autocorrelated(0, 2000, 0.7)).standard_errors
    ratio = errors.coefficients[0]["1"] / errors.uncorrected.coefficients[0]["1"]
    assert ratio == pytest.approx(np.sqrt(1.7 / 0.3), rel=0.2)


@pytest.mark.parametrize(
    "case",
    [
        "example-1",
        "ar1-0.7",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("student", "switch-on")),
    ],
)
def test_intervals_have_nominal_coverage(case):
    runs = pd.DataFrame([run_trial(case, seed, 1000) for seed in range(30)], dtype=float)
    forecasts = runs.filter(like="forecast").to_numpy()
    # Three binomial standard errors, for 4 coefficients and 3 horizons in each run.
    assert runs["coefficients"].mean() == pytest.approx(0.95, abs=3 * np.sqrt(0.0475 / 120))
    assert forecasts.mean() == pytest.approx(0.9, abs=3 * np.sqrt(0.09 / 90))
    if case.startswith("ar1"):
        assert runs["uncorrected"].mean() < 0.8
