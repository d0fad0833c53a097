"""Simulation and forecasting: random streams, time indexes and diverging draws."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_series_equal
from scipy import stats

import switchid as si
from switchid.core.errors import WarningCode
from tests.support.families import (
    GAINS,
    MODELS,
    POLES,
    TRANSITION,
    each_model,
    simulate_hourly_record,
)

pytestmark = pytest.mark.filterwarnings("error::switchid.FitWarning")
NARX = MODELS["narx"]


def compute_max_z_score(first, second, max_lag=4):
    """Return the largest cross-correlation in units of its standard error, 1 / sqrt(T)."""
    first, second = stats.zscore(first), stats.zscore(second)
    lags = range(-max_lag, max_lag + 1)
    return max(abs(first @ np.roll(second, lag)) for lag in lags) / np.sqrt(len(first))


@each_model
def test_simulated_switches_are_independent_of_inputs_with_the_same_seed(model):
    draws = np.random.default_rng(0).random(600)
    modes = model.simulate(u=np.c_[draws, draws], seed=0).modes
    assert compute_max_z_score(np.diff(modes, prepend=modes[0]), draws) < 4


@each_model
def test_simulated_noise_is_independent_of_inputs_with_the_same_seed(model):
    draws = np.random.default_rng(0).standard_normal(1200)
    u = np.c_[draws[:300], draws[:300]]
    y = model.simulate(u=u, modes=np.zeros(300), seed=0).y
    noise = y[1:] - POLES[0] * y[:-1] - u[:-1] @ GAINS[0]
    # An engine may draw several numbers per step.
    assert max(compute_max_z_score(noise, draws[::stride][:299]) for stride in (1, 2, 3)) < 4.5


@each_model
def test_simulation_and_each_forecast_record_use_separate_streams(model):
    y, u, future_u = np.zeros(3), np.zeros((3, 2)), np.zeros((20, 2))
    forecasts = model.forecast([y, y], u=[u, u], future_u=[future_u] * 2, n_samples=1)
    paths = [model.simulate(u=future_u, history=(y, u)).y, *(f.samples[0] for f in forecasts)]
    assert len(np.unique(paths)) == 60


@each_model
def test_forecast_continues_trading_days(model):
    y, u = simulate_hourly_record(20)
    y.index = u.index = pd.DatetimeIndex(pd.bdate_range("2024-01-01", periods=20), freq=None)
    forecast = model.forecast(y, u=u, future_u=np.zeros((2, 2)), n_samples=9)
    for values in (forecast.mean, forecast.median, forecast.mode_probs, *forecast.interval()):
        assert list(values.index) == list(pd.date_range("2024-01-29", periods=2))


def test_future_inputs_may_skip_a_weekend_and_a_holiday():
    y, u = simulate_hourly_record(20)
    y.index = u.index = pd.bdate_range("2024-01-01", periods=21).delete(15)
    forecast = NARX.forecast(y[:13], u=u[:13], future_u=u[13:])
    assert forecast.mean.index.equals(y.index[13:])


@each_model
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (slice(600, 605), "501 steps after"),
        (slice(101, 105), "2 steps after"),
        (slice(95, 105), "time repeats"),
        ([100, 101, 104], r"skips 2 step\(s\) before row 2"),
        (slice(100, 120, 2), r"skips 1 step\(s\) before row 1"),
    ],
)
def test_future_inputs_that_do_not_follow_the_past_are_rejected(model, rows, message):
    y, u = simulate_hourly_record(610)
    with pytest.raises(si.InputError, match=message):
        model.forecast(y[:100], u=u[:100], future_u=u.iloc[rows])
    with pytest.raises(si.InputError, match=message):
        model.simulate(u=u.iloc[rows], history=(y[:100], u[:100]))


def test_future_inputs_with_a_distant_integer_index_are_rejected():
    y, u = (part.reset_index(drop=True) for part in simulate_hourly_record(610))
    with pytest.raises(si.InputError, match="501 steps after"):
        NARX.forecast(y[:100], u=u[:100], future_u=u[600:])


def test_future_inputs_with_the_default_index_follow_the_past():
    y, u = simulate_hourly_record(30)
    expected = NARX.forecast(y[:20], u=u[:20], future_u=u[20:]).mean
    forecast = NARX.forecast(y[:20], u=u[:20], future_u=u[20:].reset_index(drop=True))
    assert_array_equal(forecast.mean, expected)


@each_model
def test_reversed_future_inputs_give_the_reversed_forecast(model):
    y, u = simulate_hourly_record(30)
    options = {"steps": 6, "n_samples": 9}
    expected = model.forecast(y[:20], u=u[:20], future_u=u[20:], **options)
    forecast = model.forecast(y[:20][::-1], u=u[:20][::-1], future_u=u[20:][::-1], **options)
    assert_series_equal(forecast.mean, expected.mean[::-1])
    assert_series_equal(forecast.median, expected.median[::-1])
    assert_array_equal(forecast.samples, expected.samples[:, ::-1])


@each_model
def test_reversed_inputs_and_modes_give_the_reversed_simulation(model):
    _, u = simulate_hourly_record(30)
    modes = np.arange(30) // 20
    expected = model.simulate(u=u, modes=modes).y
    assert_series_equal(model.simulate(u=u[::-1], modes=modes[::-1]).y, expected[::-1])


def test_forecast_pickles():
    y, u = simulate_hourly_record(30)
    forecast = NARX.forecast(y[:20], u=u[:20], future_u=u[20:])
    assert_series_equal(pickle.loads(pickle.dumps(forecast)).median, forecast.median)


@pytest.mark.parametrize("term", ["y[t-1]^2", "y[t-2]^2", "y[t-1]^3"])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_diverging_draws_are_counted_and_do_not_dominate_the_mean(term, scale):
    coefficient = 0.5 / scale ** (int(term[-1]) - 1)
    model = si.NarxModel([{"y[t-1]": 0.5}, {term: coefficient}], 0.25 * scale**2, TRANSITION)
    y = scale * np.array([0.3, -0.6, 0.9, -0.2, 0.1, 0.5])
    with pytest.warns(si.FitWarning, match=r"draws \(\d+\.\d%\) diverged") as caught:
        forecast = model.forecast(y, steps=15, n_samples=4000)
    assert caught[0].message.code is WarningCode.DIVERGED_SAMPLES
    assert caught[0].filename == __file__
    assert forecast.diverged_fraction == pytest.approx(1 - len(forecast.samples) / 4000)
    # The noise has the standard deviation 0.5, and the distribution is nearly symmetric.
    assert np.abs(forecast.mean - forecast.median).max() < 0.15 * scale


def test_forecast_in_which_most_draws_diverge_is_rejected_before_overflow():
    model = si.NarxModel([{"y[t-1]^2": 0.5}], 0.01, [[1.0]])
    with pytest.raises(si.InputError, match="diverged at step"):
        model.forecast([2.5, 3.0], steps=7)


RARE_FAULT = [[0.999, 0.001], [0.0, 1.0]]
LEGITIMATE_GROWTH = {
    "integrator": ({"y[t-1]": 1.0}, {"y[t-1]": 1.0, "1": 5.0}, {}),
    "double integrator": ({"y[t-1]": 0.5}, {"y[t-1]": 2.0, "y[t-2]": -1.0, "1": 1.0}, {}),
    "exponential growth": ({"y[t-1]": 1.1}, {"y[t-1]": 1.3}, {}),
    "rare unstable mode": ({"y[t-1]": 0.5}, {"y[t-1]": 1.8}, {}),
    "rare distant level": ({"y[t-1]": 0.5}, {"y[t-1]": 0.9, "1": 1e4}, {}),
    "input step": ({"y[t-1]": 0.9, "u[t]": 1.0}, {"y[t-1]": 0.9, "u[t]": 2.0}, {}),
    "heavy tails": ({"y[t-1]": 0.5}, {"y[t-1]": 0.9}, {"degrees_of_freedom": 3}),
}


@pytest.mark.parametrize("name", LEGITIMATE_GROWTH)
def test_legitimate_growth_is_not_divergence(name, rng):
    *modes, options = LEGITIMATE_GROWTH[name]
    # A negligible quadratic term removes the closed-form mean, so that the draws are tested.
    modes = [mode | {"y[t-1]^2": 1e-60} for mode in modes]
    model = si.NarxModel(modes, 1.0, RARE_FAULT, initial_probs=[1, 0], inputs=["u"], **options)
    future_u = np.repeat([0.0, 1e3], 30)
    forecast = model.forecast(rng.standard_normal(20), u=np.zeros(20), future_u=future_u)
    assert forecast.diverged_fraction == 0 and len(forecast.samples) == 1000


def test_median_matches_the_gaussian_mean():
    forecast = si.NarxModel([{"y[t-1]": 0.5}], 1.0, [[1.0]]).forecast([8.0], steps=3)
    standard_error = np.sqrt(np.pi / 2 * 4 / 3 / 1000)
    assert_allclose(forecast.median, [4, 2, 1], atol=4 * standard_error)
