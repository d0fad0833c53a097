"""The lags and the noise distribution that `fit_narx` chooses when they are left unset."""

import numpy as np
import pytest
from scipy.signal import lfilter
from support.lagged import LAGGED_PLANTS, list_terms
from support.misspecified import RECORDINGS
from support.plants import sample_input, simulate_levels
from support.problems import simulate_example_1

import switchid as si
from switchid.narx import noise_selection
from switchid.narx.form_settings import FORM_SETTINGS

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")


@pytest.fixture(scope="module")
def dead_time():
    return RECORDINGS["dead_time"](0)


@pytest.mark.parametrize(
    "name",
    [
        "dead_time",
        "feedthrough",
        "feedback",
        "heavy_tails",
        "heavy_tailed_regimes",
        "drift",
        "moving_average_noise",
    ],
)
def test_misfit_does_not_become_modes(name):
    recording = RECORDINGS[name](0)
    model = si.fit_narx(recording.y, u=recording.u, n_modes=range(1, 4)).model
    assert model.n_modes == recording.n_modes and recording.check_model(model)


def test_sensor_noise_is_approximated_by_lags():
    recording = RECORDINGS["sensor_noise"](0)
    model = si.fit_narx(recording.y, u=recording.u, n_modes=range(1, 3)).model
    assert model.n_modes == 1
    ((A, B, C, D),) = model.get_linear_systems()
    assert (C @ np.linalg.solve(np.eye(len(A)) - A, B) + D).item() == pytest.approx(1, abs=0.05)


def test_switching_levels_are_not_attributed_to_a_drift():
    assert si.fit_narx(simulate_levels(0).y, n_modes=[1, 3, 4]).model.n_modes == 4


@pytest.mark.parametrize("name", LAGGED_PLANTS)
def test_true_terms_are_found(name):
    y, u, expected_terms, settings = LAGGED_PLANTS[name](0)
    assert list_terms(si.fit_narx(y, u=u, **settings).model) == expected_terms


@pytest.mark.parametrize("name", ["gaps", "many_records", "noisy_controller", "input_delays"])
def test_scores_describe_the_samples_of_the_model(name):
    y, u, _, settings = LAGGED_PLANTS[name](1)
    fit = si.fit_narx(y, u=u, **settings)
    filtered = fit.model.filter(y, u=u)
    records = filtered if isinstance(y, list) else [filtered]
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y, u=u))
    assert fit.n_scored == sum(np.count_nonzero(each.log_likelihoods) for each in records)


def test_unused_lags_cost_no_samples(dead_time):
    y = dead_time.y.copy()
    y[1000] = np.nan
    fit = si.fit_narx(y, u=dead_time.u, n_modes=1)
    assert fit.model.lags == {"y": [1], "u": [8]} and fit.n_scored == len(y) - 8 - 2


def test_choices_reproduce_the_fit(dead_time):
    fit = si.fit_narx(dead_time.y, u=dead_time.u, n_modes=1)
    assert fit.choices == {"lags": [1], "input_lags": {"u": [8]}, "noise": "gaussian"}
    repeated = si.fit_narx(dead_time.y, u=dead_time.u, n_modes=1, **fit.choices)
    assert repeated.choices == {} and repeated.log_likelihood == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize(
    ("arguments", "expected_lags", "expected_choices"),
    [
        ({"lags": 1}, [1], {"noise"}),
        ({"input_lags": [3, 9]}, [3, 9], {"lags", "noise"}),
        ({"terms": ["y[t-1]", "u[t-4]"]}, [4], {"noise"}),
        ({"noise": "student"}, [8], {"lags", "input_lags"}),
        ({"keep": ["u[t-70]"]}, [8, 70], {"lags", "input_lags", "noise"}),
        ({"select": False}, [1, 2], set()),
        ({"search": si.Search.published(0.01, 0.01, population=4, generations=1)}, [1, 2], set()),
        ({"init": si.NarxModel([{"y[t-1]": 0.5, "u[t-3]": 0.1}], 1.0, [[1.0]])}, [3], set()),
    ],
)
def test_given_arguments_are_respected(dead_time, arguments, expected_lags, expected_choices):
    fit = si.fit_narx(dead_time.y, u=dead_time.u, n_modes=1, **arguments)
    assert fit.model.lags["u"] == expected_lags and set(fit.choices) == expected_choices


def test_an_input_that_input_lags_omits_is_chosen(dead_time):
    u = np.column_stack((np.random.default_rng(0).standard_normal(2000), dead_time.u))
    fit = si.fit_narx(dead_time.y, u=u, n_modes=1, input_lags={"u0": [0, 5]})
    assert fit.choices["input_lags"] == {"u0": [0, 5], "u1": [8]}


def test_a_lag_that_would_remove_most_samples_is_not_chosen():
    rng = np.random.default_rng(0)
    u = rng.standard_normal(2000)
    y = np.roll(u, 15) + 0.1 * rng.standard_normal(2000)
    assert si.fit_narx(np.split(y, 100), u=np.split(u, 100), n_modes=1).n_scored >= 900


def test_candidate_count_is_bounded():
    recording = RECORDINGS["sensor_noise"](0)
    fit = si.fit_narx(recording.y[:1000], u=recording.u[:1000], n_modes=1, degree=3)
    assert 35 < len(fit.structure.candidates) <= FORM_SETTINGS.max_candidate_count


@pytest.mark.parametrize("integral_gain", [0.0, 0.2])
def test_a_regulator_at_a_constant_setpoint_is_not_returned(integral_gain):
    noise = 0.02 * np.random.default_rng(0).standard_normal(2000)
    controller, integrator = np.array([2.0 + integral_gain, -2.0]), [1.0, -1.0]
    loop = np.convolve([1.0, -0.9], integrator) + np.convolve([0.0, 0.1], controller)
    y = lfilter(integrator, loop, noise)
    u = -lfilter(controller, integrator, y)
    assert "u[t]" not in si.fit_narx(y, u=u, n_modes=1).model.coefficients[0]


@pytest.mark.parametrize("input_kind", ["white", "steps"])
def test_an_inverse_response_in_open_loop_keeps_its_feedthrough(input_kind):
    rng = np.random.default_rng(0)
    u = sample_input(input_kind, 2000, rng)
    y = lfilter([1.0], [1.0, -0.8], lfilter([-0.5, 1.0], 1.0, u) + 0.05 * rng.standard_normal(2000))
    assert si.fit_narx(y, u=u, n_modes=1).choices["input_lags"] == {"u": [0, 1]}


def test_gaussian_noise_causes_no_student_fit(monkeypatch):
    monkeypatch.delattr(noise_selection, "refine_on_all_samples")
    problem = simulate_example_1(0)
    assert si.fit_narx(problem.y, u=problem.u, **problem.settings).choices["noise"] == "gaussian"
