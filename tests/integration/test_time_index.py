"""For every family, absent rows equal NaN rows, and the order of the rows does not matter."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import switchid as si
from tests.support.families import each_model, linear, regression, simulate_hourly_record

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")
FITS = {
    "narx": partial(si.fit_narx, lags=1),
    "state_space": partial(si.fit_state_space, n_states=1, max_iterations=6),
    "custom_regression": partial(si.fit, regression, max_iterations=4),
    "custom_linear": partial(si.fit, linear, max_iterations=4),
}


def create_record(change, seed, sample_count):
    """Return `y` and `u` on the full grid, and the samples that the changed record keeps."""
    y, u = simulate_hourly_record(sample_count, seed)
    if change == "reversed":
        return y, u, np.arange(sample_count)[::-1]
    rng = np.random.default_rng(seed)
    is_absent = rng.random(sample_count) < 0.1
    is_absent[[0, -2, -1]] = False
    y[is_absent], u[is_absent] = np.nan, np.nan
    rows = np.flatnonzero(~is_absent)
    if change == "dropna":
        return y.reset_index(drop=True), u.reset_index(drop=True), rows
    return y, u, rng.permutation(rows) if change == "absent and shuffled" else rows


@each_model
@pytest.mark.parametrize(
    ("seed", "change"), list(enumerate(["absent", "dropna", "reversed", "absent and shuffled"]))
)
def test_methods_return_the_full_grid_result_on_the_given_rows(model, seed, change):
    y, u, rows = create_record(change, seed, 60)

    def run_methods(y, u):
        filtered, smoothed = model.filter(y, u=u), model.smooth(y, u=u)
        forecast = model.forecast(y, u=u, future_u=np.ones((3, 2)), n_samples=5)
        simulation = model.simulate(u=np.ones((3, 2)), history=(y, u))
        per_row = [*vars(filtered).values(), smoothed.mode_probs, smoothed.modes, smoothed.states]
        per_row += [smoothed.state_covs, model.decode(y, u=u)]
        totals = [model.log_likelihood(y, u=u), forecast.mean, forecast.samples, simulation.y]
        return [values for values in per_row if values is not None], totals

    expected_per_row, expected_totals = run_methods(y.to_numpy(), u.to_numpy())
    per_row, totals = run_methods(y.iloc[rows], u.iloc[rows])
    for values, expected in zip(per_row, expected_per_row, strict=True):
        assert_array_equal(values, expected[rows])
        assert values.ndim == 3 or values.index.equals(y.index[rows])
    for values, expected in zip(totals, expected_totals):
        assert_array_equal(values, expected)


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_fit_returns_the_full_grid_result_on_the_given_rows(fit):
    y, u, rows = create_record("absent and shuffled", 0, 300)
    labels = pd.Series(-1, y.index)
    labels.iloc[0] = 0
    expected = fit(y, u=u, labels=labels, progress=False)
    result = fit(y.iloc[rows], u=u.iloc[rows], labels=labels.iloc[rows], progress=False)
    assert (result.log_likelihood, result.n_scored) == (expected.log_likelihood, expected.n_scored)
    pd.testing.assert_frame_equal(result.mode_probs, expected.mode_probs.iloc[rows])
    pd.testing.assert_series_equal(result.modes, expected.modes.iloc[rows])


def test_absent_rows_do_not_bias_the_noise_variance_or_the_mode_count():
    y, u, rows = create_record("absent", 0, 2000)
    fit = si.fit_narx(y.iloc[rows], u=u.iloc[rows], n_modes=range(1, 5), lags=1, progress=False)
    assert fit.model.n_modes == 2
    standard_error = 0.01 * np.sqrt(2 / (fit.n_scored / 2))
    np.testing.assert_allclose(fit.model.noise_variance, 0.01, atol=4 * standard_error)


def test_errors_name_the_row_of_the_user():
    y, u = (part[::-1].copy() for part in simulate_hourly_record(50))
    u.iloc[7, 1] = np.nan
    with pytest.raises(si.InputError, match="row 7"):
        si.fit_state_space(y, u=u)
