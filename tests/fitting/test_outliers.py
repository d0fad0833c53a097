"""Invalid readings are masked and valid extremes are kept, in every model family."""

from functools import partial

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from support.problems import make_sticky_transition, simulate_example_1

import switchid as si
from switchid.fitting.outliers.excursions import find_excursions
from switchid.metrics import mode_accuracy
from tests.support.custom_models import arx, first_order, simulate_record

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning", "error::RuntimeWarning")

TWO_MODES = si.NarxModel(
    [{"y[t-1]": 0.9, "u[t-1]": 0.5}, {"y[t-1]": 0.3, "u[t-1]": 1.0}],
    0.01,
    make_sticky_transition(2, 0.98),
)
FIT_FUNCTIONS = {
    "narx": partial(si.fit_narx, lags=1),
    "state_space": partial(si.fit_state_space, n_states=1),
    "custom_regression": partial(si.fit, arx),
}
each_family = pytest.mark.parametrize("family", FIT_FUNCTIONS)
EXAMPLE_ARGUMENTS = {"n_modes": 2, "lags": 3, "degree": 2}


@pytest.fixture(scope="module")
def example():
    return simulate_example_1(5)


@each_family
@pytest.mark.parametrize("code", [-999.0, 0.0])
def test_runs_of_an_error_code_give_the_fit_with_nan(family, code):
    y, u, modes = simulate_record(TWO_MODES, 1000)
    rows = (np.arange(60, 1000, 120)[:, None] + np.arange(10)).ravel()
    coded, missing = y + 20, y + 20
    coded[rows], missing[rows] = code, np.nan
    fit, expected = (FIT_FUNCTIONS[family](each, u=u) for each in (coded, missing))
    assert_array_equal(fit.outliers["row"], rows)
    assert fit.log_likelihood == expected.log_likelihood and fit.n_scored == expected.n_scored
    assert mode_accuracy(modes, fit.modes) > 0.95


@pytest.mark.parametrize("family", [*FIT_FUNCTIONS, "custom_linear"])
@pytest.mark.parametrize(("signal", "row"), [("y", 0), ("y", 150), ("u", 150), ("u", 299)])
def test_a_gross_value_is_masked_by_the_fit_and_by_its_model(family, signal, row):
    y, u, modes = simulate_record(TWO_MODES, 300, seed=1)
    data = {"y": y, "u": u}
    data[signal][row] = 1e6
    fit = FIT_FUNCTIONS.get(family, partial(si.fit, first_order))(y, u=u)
    assert fit.outliers.to_numpy().tolist() == [[0, row, signal, 1e6]]
    assert f"'{signal}'" in fit.warnings[0] and f"row {row}" in fit.warnings[0]
    assert mode_accuracy(modes, fit.modes) > 0.9
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(**data))


@pytest.mark.parametrize("row", [0, 1000, 1999])
@pytest.mark.parametrize("signal", ["y", "u"])
def test_a_gross_value_does_not_change_the_terms(example, row, signal):
    data = {"y": example.y.copy(), "u": example.u.copy()}
    data[signal][row] = 1e6
    fit = si.fit_narx(**data, **EXAMPLE_ARGUMENTS)
    assert fit.outliers["row"].tolist() == [row] and all(example.check_terms(fit))


@pytest.mark.parametrize("n_modes", [2, range(1, 4)])
@pytest.mark.parametrize(
    ("rows", "value"),
    [([700], 4.0), ([700], 10.0), ([700], 25.0), ([700], 1000.0), ([9, 700, 1500], 6.0)],
)
def test_all_scores_exclude_the_same_outliers(example, n_modes, rows, value):
    y = example.y.copy()
    y[rows] = value
    fit = si.fit_narx(y, u=example.u, **EXAMPLE_ARGUMENTS | {"n_modes": n_modes})
    assert fit.outliers["row"].tolist() == rows and all(example.check_terms(fit))
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y, u=example.u))
    assert fit.n_scored == np.count_nonzero(fit.model.filter(y, u=example.u).log_likelihoods)
    assert fit.bic == pytest.approx(
        fit.n_parameters * np.log(fit.n_scored) - 2 * fit.log_likelihood
    )
    if fit.comparison is not None:
        assert fit.comparison.query("chosen")["bic"].item() == fit.bic


@each_family
def test_an_outlier_within_the_range_of_a_slow_signal_is_masked(family):
    u = np.repeat(np.random.default_rng(2).standard_normal(60), 10)
    y = TWO_MODES.simulate(u=u, seed=2).y
    y[305] += 3.0 if y[305] < 0 else -3.0
    assert FIT_FUNCTIONS[family](y, u=u).outliers["row"].tolist() == [305]


def test_a_scattered_error_code_is_not_a_mode(example, rng):
    is_coded = rng.random(2000) < 0.04
    fit = si.fit_narx(np.where(is_coded, -999, example.y), u=example.u, **EXAMPLE_ARGUMENTS)
    assert_array_equal(fit.outliers["row"], np.flatnonzero(is_coded))
    assert all(example.check_terms(fit))


def test_a_rare_disturbance_of_the_process_is_a_mode(rng):
    is_disturbed = rng.random(2000) < 0.01
    y = lfilter([1], [1, -0.5], 0.1 * rng.standard_normal(2000) + 2.0 * is_disturbed)
    fit = si.fit_narx(y, lags=1)
    assert (fit.modes == is_disturbed)[1:].all() and not fit.warnings


@pytest.mark.parametrize(("delay", "pole"), [(0, 0.0), (12, 0.0), (1, 0.5)])
def test_an_impulse_experiment_is_kept(rng, delay, pole):
    u = 1e-3 * rng.standard_normal(2000)
    u[100::200] = 1.0
    y = lfilter([1], [1, -pole], 2 * np.roll(u, delay) + 0.01 * rng.standard_normal(2000))
    fit = si.fit_narx(y, u=u, n_modes=1, lags=1, input_lags=[delay])
    gain = fit.model.coefficients[0][f"u[t-{delay}]" if delay else "u[t]"]
    assert fit.outliers.empty and gain == pytest.approx(2, abs=4 * 0.01 / np.sqrt(10))


@each_family
def test_an_impulse_response_is_kept(family, rng):
    u = 1e-3 * rng.standard_normal(400)
    u[50::100] = 1.0
    y = lfilter([1], [1, -0.5], 2 * np.roll(u, 1) + 0.01 * rng.standard_normal(400))
    assert FIT_FUNCTIONS[family](y, u=u).outliers.empty


@each_family
def test_labeled_samples_are_kept(family, rng):
    y, labels = 0.1 * rng.standard_normal(400), np.full(400, -1)
    y[200:215] += 50
    labels[200:215] = 1
    fit = FIT_FUNCTIONS[family](y, u=rng.standard_normal(400), labels=labels)
    assert fit.outliers.empty and (fit.modes[200:215] == 1).all()


def test_a_limit_that_the_process_reaches_is_kept(rng):
    y = np.minimum(lfilter([1], [1, -0.98], rng.standard_normal(1000)), 6.0)
    assert (y == 6.0).sum() > 20 and si.fit_narx(y, lags=1).outliers.empty


@each_family
def test_outliers_false_uses_every_sample(family):
    y, u, _ = simulate_record(TWO_MODES, 200)
    y[100] = -999
    fit = FIT_FUNCTIONS[family](y, u=u, outliers=False)
    assert fit.outliers.empty and fit.n_scored >= 199


@pytest.mark.parametrize("dof", [1.5, 3, 100])
def test_heavy_tails_are_rarely_taken_for_outliers(dof):
    draws = np.random.default_rng(0).standard_t(dof, (200, 1000))
    start_mask = np.arange(1000) == 0
    assert sum(find_excursions(row, start_mask).certain.any() for row in draws) <= 2


def test_outliers_are_listed_by_the_users_record_and_row():
    y, u, _ = simulate_record(TWO_MODES, 400)
    frame = pd.DataFrame({"level": y, "pump": u}, pd.date_range("2024", periods=400, freq="h"))
    records = [frame[:200], frame[200:].drop(frame.index[390:393])[::-1].copy()]
    records[1].iloc[20, 1] = -999
    fit = si.fit_narx([each["level"] for each in records], u=[each["pump"] for each in records])
    assert fit.outliers.to_numpy().tolist() == [[1, 20, "pump", -999]]
    assert "row 20 of record 1" in fit.warnings[0]


@pytest.fixture(scope="module", params=FIT_FUNCTIONS)
def reloaded_fit(request, tmp_path_factory):
    """A model with an error code in each signal, after a save and load, and new coded data."""
    records = [simulate_record(TWO_MODES, count, seed)[:2] for seed, count in enumerate((300, 40))]
    for y, u in records:
        y[10:13], u[25] = -999, 9999
    path = tmp_path_factory.mktemp("outliers") / "model.json"
    FIT_FUNCTIONS[request.param](records[0][0], u=records[0][1]).model.save(path)
    return si.load(path, model=arx if request.param == "custom_regression" else None), *records[1]


def test_a_saved_model_masks_its_error_codes_in_new_data(reloaded_fit):
    model, y, u = reloaded_fit
    y_missing = np.where((y == -999) | (u == 9999), np.nan, y)
    expected = model.log_likelihood(y_missing, u=np.where(u == 9999, np.nan, u))
    assert model.log_likelihood(y, u=u) == expected


def test_a_stream_masks_error_codes(reloaded_fit):
    model, y, u = reloaded_fit
    stream = model.stream()
    mode_probs = [stream.update(*sample).mode_probs for sample in zip(y, u)]
    assert_allclose(mode_probs, model.filter(y, u=u).mode_probs, atol=1e-12)


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_a_pyro_call_masks_error_codes(reloaded_fit, batch_shape):
    model, y, u = reloaded_fit
    tensors = torch.tensor(u[:, None]), torch.tensor(y[:, None]).expand(*batch_shape, -1, -1)
    observed = pyro.poutine.trace(model).get_trace(*tensors).nodes["y"]["value"]
    assert observed.isnan().reshape(-1, 40)[-1].nonzero().ravel().tolist() == [10, 11, 12, 25]


def test_an_invalid_rule_in_a_file_is_rejected(reloaded_fit):
    model = reloaded_fit[0]
    with pytest.raises(si.InputError, match="signal 2, of 2 signals"):
        type(model.outlier_rule).from_fields({"readings": [[2, 1.0]]}, model)
