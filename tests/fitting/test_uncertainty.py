"""Forecasts of fitted models: parameter uncertainty, correlated residuals and model files."""

import copy
import json
import pickle

import numpy as np
import pytest
from interval_coverage import FAMILIES, SYSTEMS, run_trial, simulate_system
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from statsmodels.api import OLS

import switchid as si
from switchid.fitting.uncertainty.settings import ENSEMBLE_SETTINGS
from switchid.model.uncertainty import ForecastUncertainty, UncertaintyEstimate

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")
Y, U = simulate_system(SYSTEMS["slow"], 0.7, 0.05, 110, np.random.default_rng(0))


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return FAMILIES[request.param](Y[:100], U[:100]).model


def forecast_record(model, **options):
    return model.forecast(Y[:100], u=U[:100], future_u=U[100:], **options)


def fit_one_mode(y, u, terms):
    return si.fit_narx(y, u=u, n_modes=1, terms=terms, select=False, progress=False).model


def test_copies_made_before_the_first_forecast_give_the_same_forecast(model):
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in copies:
        assert_array_equal(forecast_record(each).samples, forecast_record(model).samples)


def test_loaded_model_gives_the_same_forecast(model, tmp_path):
    model.save(tmp_path / "model.json")
    function = model.program.function if model.family == "custom" else None
    loaded = si.load(tmp_path / "model.json", model=function)
    assert_allclose(forecast_record(loaded).samples, forecast_record(model).samples, atol=1e-9)


def test_intervals_are_wider_than_those_of_the_point_estimate(model):
    low, high = forecast_record(model, n_samples=4000).interval()
    point_low, point_high = forecast_record(model.to_point_estimate(), n_samples=4000).interval()
    assert np.mean(high - low) > 1.05 * np.mean(point_high - point_low)


def test_mean_is_consistent_with_the_draws(model):
    forecast = forecast_record(model, n_samples=20_000)
    standard_error = forecast.samples.std(0) / np.sqrt(20_000)
    assert (np.abs(forecast.mean - forecast.samples.mean(0)) < 4 * standard_error).all()


def test_simulation_uses_the_point_estimate(model):
    assert_array_equal(model.simulate(u=U).y, model.to_point_estimate().simulate(u=U).y)


@pytest.mark.parametrize("draw_count", [1, 2, 7])
def test_fewer_draws_than_members_give_a_finite_forecast(model, draw_count):
    forecast = forecast_record(model, n_samples=draw_count)
    assert forecast.samples.shape == (draw_count, 10) and np.isfinite(forecast.mean).all()
    assert_allclose(forecast.mode_probs.sum(1), 1)


def test_training_data_are_released_after_the_first_forecast(rng):
    y = rng.standard_normal(1000)
    model = fit_one_mode(y, None, ["1", "y[t-1]"])
    model.forecast(y, steps=1)
    assert y[:2].tobytes() not in pickle.dumps(model)


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_extrapolation_has_the_variance_of_least_squares(scale, rng):
    u = rng.standard_normal(400)
    y = scale * (2 * u + rng.standard_normal(400))
    forecast = fit_one_mode(y, u, ["u[t]"]).forecast(y, u=u, future_u=[1e4])
    expected = 1e4 * OLS(y, u).fit().bse[0] * np.sqrt(ENSEMBLE_SETTINGS.covariance_inflation)
    # The four antithetic pairs estimate a standard deviation to about a third.
    assert 0.4 < forecast.samples.std() / expected < 2


def test_spread_follows_the_accumulation_of_correlated_noise(rng):
    noise = lfilter([1], [1, -0.5], rng.standard_normal(20_000))
    y = np.cumsum(noise)
    forecast = fit_one_mode(y, None, ["y[t-1]"]).forecast(y, steps=16)
    lags = np.abs(np.subtract.outer(np.arange(16), np.arange(16)))
    expected = np.sqrt(np.sum(0.5**lags) / 0.75)  # 1.66 times that of white noise
    # A 90% quantile of 128 errors has a relative standard error of 8%.
    assert forecast.samples[:, -1].std() == pytest.approx(expected, rel=0.24)


def test_mode_without_noise_stays_without_noise(rng):
    is_full = np.arange(400) // 50 % 2
    y = np.where(is_full, 10.0, lfilter([1], [1, -0.8], rng.standard_normal(400)))
    model = si.fit_narx(y, terms=["1"], labels=is_full, progress=False).model
    members = model.get_component(ForecastUncertainty).get_members()
    assert len(members) and all(member.noise_variance[1] < 1e-3 for member in members)


def test_members_of_a_stable_model_are_stable(rng):
    y = lfilter([1], [1, -0.99], rng.standard_normal(100))
    model = fit_one_mode(y, None, ["1", "y[t-1]"])
    members = model.get_component(ForecastUncertainty).get_members()
    assert len(members) and all(each.poles()[0].abs() < 1 for each in (model, *members))


def test_parameter_space_keeps_zeros_and_shared_values():
    modes = [{"y[t-1]": 0.5, "1": 1.0}, {"y[t-1]": 0.5}]
    space = si.NarxModel(modes, 0.1, [[0.9, 0.1], [0.0, 1.0]]).build_parameter_space()
    member = space.build_model(np.linspace(0.1, 0.2, len(space.is_logarithmic)))
    assert member.coefficients[1] == {"y[t-1]": member.coefficients[0]["y[t-1]"]} != modes[1]
    assert member.transition[1, 0] == 0 and member.noise_variance[0] == member.noise_variance[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("parameter_draws", [[0.0]]), ("spread_factors", [[-1.0]]), ("spread_factors", None)],
)
def test_invalid_saved_uncertainty_is_rejected(name, value, tmp_path):
    model, path = si.NarxModel([{"y[t-1]": 0.5}], 0.1, [[1.0]]), tmp_path / "model.json"
    estimate = UncertaintyEstimate(np.empty((0, 0)), np.ones((1, 1)))
    model.attach_component(ForecastUncertainty(model, estimate)).save(path)
    content = json.loads(path.read_text())
    content["components"]["uncertainty"][name] = value
    path.write_text(json.dumps(content))
    with pytest.raises(si.InputError, match=name):
        si.load(path)


@pytest.mark.parametrize(
    "family",
    ["narx", *(pytest.param(name, marks=pytest.mark.slow) for name in ("state_space", "custom"))],
)
def test_intervals_have_nominal_coverage_after_a_short_record(family):
    runs = [
        run_trial(family, 100, noise, seed)
        for noise in ("white", "correlated")
        for seed in range(8)
    ]
    coverage = np.array([np.mean([run[f"steps {h}"] for h in (1, 5, 20)]) for run in runs])
    assert coverage.mean() == pytest.approx(0.9, abs=3 * coverage.std(ddof=1) / np.sqrt(len(runs)))
