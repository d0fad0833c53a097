import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from scipy.signal import lfilter
from support.faults import FAULTS, MISFIT_CODES
from support.misspecified import RECORDINGS
from support.problems import make_sticky_transition, simulate_example_1

import switchid as si
from switchid.core.errors import WarningCode
from switchid.fitting.redundancy import ModeEvidence

FIXED_FORM = {"noise": "gaussian", "switch_on": []}


def fit_recording_warnings(y, *, model=None, **arguments):
    """Return the fit, and its warnings as a list of (code, message)."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("error", RuntimeWarning)
        if model is not None:
            fit = si.fit(model, y, **arguments, progress=False)
        elif "n_states" in arguments:
            fit = si.fit_state_space(y, **arguments, progress=False)
        else:
            fit = si.fit_narx(y, **arguments, progress=False)
    messages = [each.message for each in caught if each.category is si.FitWarning]
    return fit, [(each.code, str(each)) for each in messages]


def diagnose_fit(y, **arguments):
    """Return the message of each warning about misfit, by code."""
    _, messages = fit_recording_warnings(y, **arguments)
    return {code: message for code, message in messages if code in MISFIT_CODES}


def simulate_first_order(rng, numerator, sample_count=1000):
    u, noise = rng.standard_normal((2, sample_count))
    return lfilter(numerator, [1, -0.8], u) + lfilter([0.1], [1, -0.8], noise), u


@pytest.mark.parametrize("fault", FAULTS)
def test_the_only_warning_about_misfit_names_the_fault(fault):
    y, arguments = FAULTS[fault](0)
    assert set(diagnose_fit(y, **arguments)) == {
        code for code in MISFIT_CODES if fault.startswith(code)
    }


@pytest.mark.parametrize("lags", [2, 16])
@pytest.mark.parametrize("name", ["sensor_noise", "switched_sensor_noise"])
def test_sensor_noise_is_found_whether_or_not_long_lags_whiten_the_residuals(name, lags):
    recording = RECORDINGS[name](0)
    messages = diagnose_fit(recording.y, u=recording.u, n_modes=recording.n_modes, lags=lags)
    expected = f"fit_state_space with n_states={recording.n_states}"
    assert expected in messages[WarningCode.SENSOR_NOISE]


def test_moving_average_noise_is_not_called_sensor_noise():
    recording = RECORDINGS["moving_average_noise"](0)
    assert not diagnose_fit(recording.y, u=recording.u, n_modes=1, lags=10)


@pytest.mark.parametrize("layout", ["one record", "short records", "gaps"])
def test_dead_time_warning_names_the_term(rng, layout):
    y, u = simulate_first_order(rng, [0] * 7 + [1])
    if layout == "gaps":
        y[rng.random(len(y)) < 0.05] = np.nan
    elif layout == "short records":
        y, u = np.split(y, 10), np.split(u, 10)
    messages = diagnose_fit(y, u=u, n_modes=1, lags=1, **FIXED_FORM)
    assert "explained by u[t-7]" in messages[WarningCode.MISSING_INPUT_LAG]


def test_warning_names_the_output_that_has_the_fault(rng):
    y = lfilter([1], [1, -0.5], rng.standard_normal((1000, 6)), axis=0)
    y[:, 4] = lfilter([1], [1, 0, 0, -0.7], y[:, 4])
    messages = diagnose_fit(y, n_modes=1, lags=1, **FIXED_FORM)
    assert "'y4' is explained by y4[t-3]" in messages[WarningCode.MISSING_OUTPUT_LAG]


@pytest.mark.parametrize(("seed", "term"), [(0, "u[t-1]"), (1, "y[t-1]")])
def test_switching_warning_names_the_term_that_removes_it(seed, term):
    y, arguments = FAULTS["signal_dependent_switching"](seed)
    assert f"['{term}']" in diagnose_fit(y, **arguments)[WarningCode.SIGNAL_DEPENDENT_SWITCHING]
    assert not diagnose_fit(y, **arguments | {"switch_on": [term]})


def test_feedback_is_never_called_feedthrough():
    for seed in range(20):
        y, arguments = FAULTS["none_closed_loop"](seed)
        assert WarningCode.FEEDTHROUGH not in diagnose_fit(y, **arguments)


def test_significant_but_small_effect_gives_no_warning(rng):
    # The omitted term explains 4% of the residual variance, at 20 standard errors.
    y, u = simulate_first_order(rng, [0, 1, 0, 0, 0.02], 10_000)
    assert not diagnose_fit(y, u=u, n_modes=1, lags=1, **FIXED_FORM)


def test_data_from_the_model_give_no_warning():
    for seed in range(10):
        problem = simulate_example_1(seed)
        assert not diagnose_fit(problem.y, u=problem.u, **problem.settings)


def test_largest_size_is_reported_only_if_it_wins():
    problem = simulate_example_1(0)
    for largest, expected in ((2, True), (3, False)):
        arguments = problem.settings | {"n_modes": range(1, largest + 1)}
        _, messages = fit_recording_warnings(problem.y, u=problem.u, **arguments)
        assert (WarningCode.LARGEST_SIZE_CHOSEN in dict(messages)) == expected


def build_level_model(n_modes, input_count, emission_type=dist.Normal):
    """Return a regression whose modes share the gains, and differ in the level."""

    def level_model(u, y=None):
        transition = pyro.param(
            "transition",
            torch.tensor(make_sticky_transition(n_modes, 0.9)),
            constraint=constraints.simplex,
        )
        levels = pyro.param("levels", torch.linspace(0, 1, n_modes))
        gains = pyro.param("gains", torch.zeros(input_count))
        scale = pyro.param("scale", torch.ones(1), constraint=constraints.positive)

        def emission(past_y, past_u):
            return emission_type((past_u[..., 0, :] * gains).sum(-1, keepdim=True) + levels, scale)

        chain = si.MarkovChain(transition, duration=len(u))
        return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=0), obs=y)

    return level_model


@pytest.mark.parametrize(("emission_type", "expected"), [(dist.Normal, 1), (dist.Laplace, 0)])
def test_heavy_tails_are_reported_only_for_a_gaussian_emission(rng, emission_type, expected):
    u = rng.standard_normal(1000)
    model = build_level_model(1, 1, emission_type)
    messages = diagnose_fit(u + rng.laplace(size=1000), u=u, model=model)
    assert list(messages) == [WarningCode.HEAVY_TAILS] * expected


def simulate_weak_regime(seed, input_count):
    """Two levels, from indistinguishable to distinct, of which one may have very few samples."""
    rng = np.random.default_rng(seed)
    u, length = rng.standard_normal((300, input_count)), rng.choice([3, 6, 100])
    y = u.sum(1) + rng.standard_normal(300)
    y[100 : 100 + length] += rng.uniform(0, 15) / np.sqrt(length)
    return y, u


@pytest.mark.parametrize(
    ("family", "record_count"), [("narx", 30), ("shared", 12), ("custom", 4), ("state_space", 3)]
)
def test_refit_without_a_redundant_mode_has_no_worse_bic(family, record_count):
    input_count = 1 if family == "state_space" else 12

    def fit_size(y, u, n_modes):
        arguments = {
            "narx": {"n_modes": n_modes, "lags": 0} | FIXED_FORM,
            "shared": {"n_modes": n_modes, "lags": 0, "shared_noise": True}
            | {"shared": [f"u{index}[t]" for index in range(input_count)]}
            | FIXED_FORM,
            "custom": {"model": build_level_model(n_modes, input_count)},
            "state_space": {"n_modes": n_modes, "n_states": 1},
        }[family]
        return fit_recording_warnings(y, u=u, outliers=False, **arguments)

    advised_count = 0
    for seed in range(record_count):
        y, u = simulate_weak_regime(seed, input_count)
        fit, messages = fit_size(y, u, 2)
        if any("Reduce n_modes" in message for _, message in messages):
            advised_count += 1
            # A difference of 6 is the conventional threshold of strong evidence.
            assert fit_size(y, u, 1)[0].bic < fit.bic + 6, seed
    assert advised_count


def test_rare_mode_that_the_model_needs_is_not_called_redundant(rng):
    y, u = simulate_first_order(rng, [0, 1])
    y[500:504] += 50
    _, messages = fit_recording_warnings(y, u=u, lags=1, select=False, outliers=False)
    assert WarningCode.UNDERDETERMINED_MODE in dict(messages)
    assert not any("Reduce n_modes" in message for _, message in messages)


def test_loss_within_the_particle_noise_of_the_penalty_is_not_redundant():
    evidence = ModeEvidence(np.array([1.0, 18.0]), np.full(2, 20.0), np.ones(2), np.zeros(2, bool))
    assert evidence.find_redundant_modes(0.0).tolist() == [True, True]
    assert evidence.find_redundant_modes(2.0).tolist() == [True, False]


def test_manual_lists_every_warning_code(request):
    manual = (request.config.rootpath / "docs" / "data.md").read_text(encoding="utf-8")
    assert [code for code in WarningCode if f"| `{code}` |" not in manual] == []
