"""NARX fits on degenerate, badly scaled and incomplete data."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from support.problems import make_sticky_transition, simulate_example_1, simulate_example_2

import switchid as si
from switchid.core.errors import WarningCode
from switchid.fitting.em import StopReason
from switchid.metrics import mode_accuracy
from tests.narx.helpers import assert_finite, fit_recording_warnings

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning", "error::RuntimeWarning")
ARGUMENTS = {"n_modes": 2, "lags": 3, "degree": 2}


@pytest.fixture(scope="module")
def problem():
    return simulate_example_1(5)


@pytest.fixture(scope="module")
def reference_fit(problem):
    return si.fit_narx(problem.y, u=problem.u, **ARGUMENTS)


def assert_em_is_nondecreasing(fit):
    em_start = max(fit.history.attrs["stages"])
    assert (np.diff(fit.history["log_likelihood"][em_start:]) > -1e-6).all()
    assert fit.stop_reason != StopReason.LIKELIHOOD_DECREASED.value


def make_read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


@pytest.mark.parametrize("seed", range(8))
def test_redundant_modes_are_reported(seed):
    y = lfilter([1], [1, -0.7], np.random.default_rng(seed).standard_normal(200))
    fit, messages = fit_recording_warnings(y, n_modes=4, lags=1)
    assert_finite(fit)
    assert "Reduce n_modes" in messages[WarningCode.REDUNDANT_MODE]


@pytest.mark.parametrize("n_modes", [2, 3])
@pytest.mark.parametrize("value", ["last", 0.0, 2.0])
def test_stuck_sensor_does_not_hide_the_other_modes(problem, n_modes, value):
    y, unaffected = problem.y.copy(), np.r_[0:895, 1005:2000]
    y[900:1000] = y[899] if value == "last" else value
    fit = si.fit_narx(y, u=problem.u, **ARGUMENTS | {"n_modes": n_modes})
    assert_finite(fit)
    true_model_modes = problem.model.smooth(problem.y, u=problem.u).modes
    expected = mode_accuracy(problem.modes[unaffected], true_model_modes[unaffected])
    assert mode_accuracy(problem.modes[unaffected], fit.modes[unaffected]) > expected - 0.02


@pytest.mark.parametrize("simulate", [simulate_example_1, simulate_example_2])
def test_noise_free_data(simulate):
    problem = simulate(0)
    y = problem.model.simulate(u=problem.u, modes=problem.modes, noise=False).y
    fit = si.fit_narx(y, u=problem.u, **problem.settings)
    assert_finite(fit)
    assert mode_accuracy(problem.modes, fit.modes) > 0.995 and all(problem.check_terms(fit))


@pytest.mark.parametrize("small_variance", [1e-5, 1e-8, 1e-12])
def test_variance_floor_does_not_bias_a_low_noise_mode(rng, small_variance):
    modes, u = np.arange(2000) // 100 % 2, rng.standard_normal(2000)
    variances = np.array([1.0, small_variance])
    equations = [{"y[t-1]": 0.5, "u[t-1]": 1.0}, {"y[t-1]": -0.5, "u[t-1]": 2.0}]
    y = si.NarxModel(equations, variances, np.full((2, 2), 0.5)).simulate(u=u, modes=modes).y
    estimated = si.fit_narx(y, u=u).model.noise_variance.sort(descending=True).values
    np.testing.assert_allclose(estimated, variances, rtol=4 * np.sqrt(2 / 1000))


@pytest.mark.parametrize("select", [True, False])
def test_collinear_terms_are_dropped_and_named(select):
    problem = simulate_example_2(0)
    u = pd.DataFrame({"drive": problem.u, "copy": 2 * problem.u, "constant": 0.1})
    fit, messages = fit_recording_warnings(
        problem.y, u=u, n_modes=4, lags=2, degree=2, select=select
    )
    assert all(term in messages[WarningCode.COLLINEAR] for term in ("copy[t-1]", "constant[t-1]"))
    assert not any("copy" in term or "constant" in term for term in fit.structure.candidates)
    assert "drive[t-1]^2" not in fit.structure.candidates
    assert mode_accuracy(problem.modes, fit.modes) > 0.98


def test_nearly_collinear_inputs_are_both_kept(rng):
    common, difference, noise = rng.standard_normal((3, 500))
    u = np.column_stack((common, common + 1e-5 * difference))
    fit = si.fit_narx(difference + 0.1 * noise, u=u, n_modes=1, lags=0)
    assert fit.model.coefficients[0] == pytest.approx({"u0[t]": -1e5, "u1[t]": 1e5}, rel=0.02)


@pytest.mark.parametrize("select", [True, False])
def test_linearly_dependent_outputs(select):
    problem = simulate_example_2(0, 800)
    second = problem.model.simulate(u=-problem.u, modes=problem.modes, seed=1).y
    y = np.column_stack([problem.y, second, problem.y + second])
    fit = si.fit_narx(y, u=problem.u, n_modes=4, lags=2, select=select)
    assert_finite(fit)
    assert mode_accuracy(problem.modes, fit.modes) > 0.97


@pytest.mark.parametrize("step", [0.25, 1.0])
def test_em_is_nondecreasing_on_a_quantized_output(problem, step):
    fit = si.fit_narx(np.round(problem.y / step), u=problem.u, lags=1, degree=2, select=False)
    assert_finite(fit)
    assert_em_is_nondecreasing(fit)


@pytest.mark.parametrize("step", [0.1, 0.25, 0.5])
def test_modes_are_recovered_from_a_quantized_output(problem, step):
    y, arguments = np.round(problem.y / step), {"lags": 1, "degree": 2, "select": False}
    fit = si.fit_narx(y, u=problem.u, **arguments)
    # Quantization removes information, so the reference is a model fitted to the true modes.
    supervised = si.fit_narx(y, u=problem.u, labels=problem.modes, **arguments).model
    expected = mode_accuracy(problem.modes, supervised.smooth(y, u=problem.u).modes)
    assert mode_accuracy(problem.modes, fit.modes) > expected - 0.05


def simulate_73_outputs(rng):
    modes = np.arange(1500) // 150 % 2
    return rng.standard_normal((1500, 73)) + modes[:, None] * rng.standard_normal(73), modes


@pytest.mark.parametrize("arguments", [{"lags": 1}, {"lags": 0, "select": False}])
@pytest.mark.slow
def test_modes_are_recovered_from_73_outputs(rng, arguments):
    y, modes = simulate_73_outputs(rng)
    fit = si.fit_narx(y, progress=False, **arguments)
    assert mode_accuracy(modes, fit.modes) > 0.99


@pytest.mark.slow
def test_em_is_nondecreasing_with_73_outputs_and_all_their_lags(rng):
    y, _ = simulate_73_outputs(rng)
    fit = si.fit_narx(y, lags=1, select=False, max_iterations=6, progress=False)
    assert_finite(fit)
    assert_em_is_nondecreasing(fit)


def test_missing_lags_are_reported(rng):
    y = lfilter([1], [1, -0.9], rng.standard_normal(500))
    _, messages = fit_recording_warnings(y, n_modes=1, lags=0)
    assert "lags" in messages[WarningCode.MISSING_OUTPUT_LAG]


@pytest.mark.parametrize("scale", [1e6, 1e-6])
def test_fit_is_equivariant_to_output_scaling(problem, reference_fit, scale):
    fit = si.fit_narx(scale * problem.y, u=problem.u, **ARGUMENTS)
    assert (fit.modes == reference_fit.modes).all()
    expected_log_likelihood = reference_fit.log_likelihood - 1997 * np.log(scale)
    assert fit.log_likelihood == pytest.approx(expected_log_likelihood, abs=0.01)
    powers = {"y[t-1]": 0, "u[t-1]": 1, "y[t-1]^2": -1}
    for equation, reference in zip(fit.model.coefficients, reference_fit.model.coefficients):
        expected = {term: value * scale ** powers[term] for term, value in reference.items()}
        assert equation == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("simulate", [simulate_example_1, simulate_example_2])
@pytest.mark.parametrize("degree", [2, 3])
def test_output_offset_of_1e5(simulate, degree):
    problem = simulate(5)
    y, u, n_modes = problem.y, problem.u, problem.model.n_modes
    reference, fit = (
        si.fit_narx(y + offset, u=u, n_modes=n_modes, lags=2, degree=degree) for offset in (0, 1e5)
    )
    assert mode_accuracy(reference.modes, fit.modes) > 0.99
    # The offset adds free coefficients, which increase the likelihood slightly.
    assert -1 < fit.log_likelihood - reference.log_likelihood < 4 * n_modes
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y + 1e5, u=u), abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "seed_count"), [({}, 20), ({"lags": 0}, 5), ({"degree": 2}, 5)]
)
def test_modes_do_not_depend_on_the_origin_without_inputs(arguments, seed_count):
    means = np.repeat([1.2, -0.4, 1.2, -0.4], [40, 30, 35, 30])
    for seed in range(seed_count):
        y = means + 0.8 * np.random.default_rng(seed).standard_normal(135)
        fit, shifted = (si.fit_narx(y + offset, **arguments) for offset in (0, 100))
        np.testing.assert_array_equal(fit.modes, shifted.modes)
        assert all("1" in equation for equation in fit.model.coefficients)


def test_nonlinear_modes_do_not_depend_on_the_origin_without_inputs():
    equations = [{"1": 0.6, "y[t-1]^2": -0.9}, {"y[t-1]*y[t-2]": 0.8, "y[t-1]": -0.6}]
    model = si.NarxModel(equations, 0.01, make_sticky_transition(2, 0.9))
    for seed in range(3):
        y = model.simulate(steps=500, seed=seed).y
        fit, shifted = (si.fit_narx(y + offset, degree=2) for offset in (0, 100))
        np.testing.assert_array_equal(fit.modes, shifted.modes)
        assert fit.log_likelihood == pytest.approx(shifted.log_likelihood, abs=0.01)
        assert any("y[t-1]^2" in equation for equation in fit.model.coefficients)


def test_random_walk(rng):
    modes, u = np.arange(3000) // 100 % 2, rng.standard_normal(3000)
    y = 1e5 + np.cumsum(np.where(modes, 1.0, -0.5) * u + 0.2 * rng.standard_normal(3000))
    fit = si.fit_narx(y, u=u, lags=2, input_lags=[0, 1])
    assert mode_accuracy(modes, fit.modes) > 0.99
    assert [set(equation) for equation in fit.model.coefficients] == [{"y[t-1]", "u[t]"}] * 2


@pytest.mark.parametrize("allowed", [None, [[1, 1], [0, 1]]])
@pytest.mark.parametrize(("sample_count", "switch_index"), [(1000, 700), (1000, 60), (100, 50)])
def test_single_switch_is_located_exactly(allowed, sample_count, switch_index):
    model = si.NarxModel(
        [{"y[t-3]": 0.5}, {"1": 5.0, "y[t-1]": -0.5}], 0.01, make_sticky_transition(2, 0.9)
    )
    y = model.simulate(modes=np.arange(sample_count) >= switch_index).y
    fit = si.fit_narx(y, lags=3, allowed_transitions=allowed)
    assert np.flatnonzero(np.diff(fit.modes)).tolist() == [switch_index - 1]
    assert (fit.model.filter(y).mode_probs.argmax(1)[3:] == fit.modes[3:]).all()


@pytest.mark.parametrize("n_modes", [1, 2])
def test_one_iteration_does_not_converge(problem, n_modes):
    fit, messages = fit_recording_warnings(
        problem.y, u=problem.u, n_modes=n_modes, max_iterations=1
    )
    assert not fit.converged and fit.n_iterations == 1 and WarningCode.NOT_CONVERGED in messages


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(np.float32),
        lambda x: x.astype(">f8"),
        make_read_only,
        lambda x: np.repeat(x, 2)[::2],
        lambda x: x.tolist(),
        lambda x: pd.Series(x, dtype="Int64"),
        lambda x: pd.Series(x, dtype=object),
        lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True),
    ],
)
def test_containers_and_dtypes_give_the_float64_result(convert):
    problem = simulate_example_2(0, 200)
    y, u = np.round(10 * problem.y), problem.u > 0
    expected = si.fit_narx(y, u=u.astype(float))
    assert si.fit_narx(convert(y), u=u).log_likelihood == expected.log_likelihood


def test_masked_and_null_values_equal_nan(problem):
    missing_mask = np.arange(2000) % 97 == 0
    y = np.where(missing_mask, np.nan, problem.y)
    expected = si.fit_narx(y, u=problem.u).log_likelihood
    masked = np.ma.array(np.nan_to_num(y, nan=np.inf), mask=missing_mask)
    with_none = [None if np.isnan(value) else value for value in y]
    for container in (masked, pd.Series(y, dtype="Float64"), with_none):
        assert si.fit_narx(container, u=problem.u).log_likelihood == expected


def test_outlier_masking_does_not_modify_the_argument(problem):
    y = problem.y.copy()
    y[5] = 1e9
    original = y.copy()
    si.fit_narx(y, u=problem.u)
    np.testing.assert_array_equal(y, original)


@pytest.mark.parametrize(
    ("y", "u", "message"),
    [
        (np.ones(50), np.ones(49), r"\(50, 1\).*\(49, 1\)"),
        (np.random.default_rng(0).random((2, 50)), None, "transposed"),
        (np.random.default_rng(0).random((2, 5000)), None, "transposed"),
        (np.ones((1, 50)), np.ones(50), "axis 0"),
        (pd.Series(np.ones(9)), pd.Series(np.ones(9), range(1, 10)), "indexes"),
        (np.r_[np.ones(7), np.inf], None, "y holds inf at row 7"),
        (np.ones(3), pd.Series([1, "off", 2], name="pump"), "'off' at row 1 of column 'pump'"),
        (["1", "2"], None, "real numbers"),
        (np.ones(9) * 1j, None, "real numbers"),
        (np.c_[np.arange(50), np.full(50, np.nan)], None, "'y1' of y has no values"),
        (np.arange(50) * 1e-170, None, "Rescale"),
        (np.empty(0), None, "T > 0"),
        (None, None, "y must"),
        (pd.DataFrame(np.ones((9, 2)), columns=["a", "a"]), None, "named 'a'"),
        (pd.Series(np.ones(9), name="a"), pd.Series(np.ones(9), name="a"), "named 'a'"),
        ([np.ones(9), np.ones(9)], np.ones(9), "2 record"),
    ],
)
def test_invalid_data_are_rejected(y, u, message):
    with pytest.raises(si.InputError, match=message):
        si.fit_narx(y, u=u)


def test_records_of_300_41_and_2_samples(problem):
    y, u = np.split(problem.y[:343], [300, 341]), np.split(problem.u[:343], [300, 341])
    fit, messages = fit_recording_warnings(y, u=u, lags=2, degree=2)
    by_record = [fit.model.log_likelihood(outputs, u=inputs) for outputs, inputs in zip(y, u)]
    assert fit.log_likelihood == pytest.approx(sum(by_record)) and by_record[2] == pytest.approx(0)
    assert fit.n_scored == 298 + 39 and "record 2" in messages[WarningCode.UNUSED_RECORD]
    assert [len(modes) for modes in fit.modes] == [300, 41, 2]


def test_gaps_do_not_shift_time(problem, reference_fit):
    y, u = problem.y.copy(), problem.u.copy()
    y[:10] = y[500:540] = u[1200] = np.nan
    fit = si.fit_narx(y, u=u, **ARGUMENTS)
    assert_finite(fit)
    assert fit.n_scored == 2000 - 13 - 43 - 3 and all(problem.check_terms(fit))
    assert np.mean(fit.modes == reference_fit.modes) > 0.97
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y, u=u))


@pytest.mark.parametrize("n_modes", [1, 2])
@pytest.mark.parametrize("value", [0.0, 7.3])
def test_constant_output(n_modes, value):
    fit = si.fit_narx(np.full(100, value), n_modes=n_modes)
    assert_finite(fit)
    assert fit.model.forecast(np.full(5, value), steps=1).mean[0] == pytest.approx(value)


def test_too_many_candidates_are_rejected_with_the_count(rng):
    with pytest.raises(si.InputError, match=r"3,478,761 candidate.*Lower degree"):
        si.fit_narx(rng.random(100), u=rng.random((100, 4)), lags=10, degree=5)


def test_more_candidates_than_samples():
    problem = simulate_example_1(0, 600)
    u = np.column_stack((problem.u, problem.u))
    fit, messages = fit_recording_warnings(problem.y, u=u, lags=6, degree=3, progress=False)
    assert mode_accuracy(problem.modes, fit.modes) > 0.93
    assert "u1[t-1]" in messages[WarningCode.COLLINEAR]
