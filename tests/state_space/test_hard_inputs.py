"""`fit_state_space` on degenerate, badly scaled and invalid inputs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from support.problems import simulate_random_state_space

import switchid as si
from switchid.metrics import mode_accuracy
from switchid.state_space import fit as fit_module
from switchid.state_space import initialization
from tests.state_space.systems import replace_fields

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::switchid.FitWarning")

FAULT_MODES = (np.arange(600) >= 150).astype(int)


def assert_valid_fit(fit):
    assert np.isfinite(fit.log_likelihood)
    assert np.isfinite(fit.mode_probs).all()
    replace_fields(fit.model)  # the constructor validates every matrix


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2))])
def test_redundant_modes_are_reported(seed):
    y = lfilter([1], [1, -0.7], np.random.default_rng(seed).standard_normal(200))
    fit = si.fit_state_space(y, n_modes=4)
    assert_valid_fit(fit)
    assert any("redundant" in message for message in fit.warnings)


@pytest.mark.parametrize(
    ("seed", "noise"), [(2, 3e-3), pytest.param(0, 0.0, marks=pytest.mark.slow), (1, 0.0)]
)
def test_smooth_output_with_brief_saturation(seed, noise):
    rng, times = np.random.default_rng(seed), np.arange(600)
    u = np.interp(times, times[::25], rng.uniform(-1, 1, 24))
    inflow = lfilter([0, 0.01], [1, -0.9], u) + noise * np.append(0, rng.standard_normal(599))
    level = lfilter([1], [1, -0.9], inflow)
    y = np.minimum(level, np.quantile(level, 0.96))
    n_states = 2 if noise else 3
    fit = si.fit_state_space(y, u=u, n_modes=3, n_states=n_states, seed=seed, max_iterations=60)
    assert_valid_fit(fit)
    # The median log density of a Gaussian is -log(standard deviation) - 1.15.
    assert np.median(fit.model.filter(y, u=u).log_likelihoods) > -np.log(noise + 1e-4) - 1.5


def test_stuck_sensor_gets_its_own_mode(problem):
    y, modes = problem.y.copy(), problem.modes.copy()
    y[200:300], modes[200:300] = 1.5, 2
    fit = si.fit_state_space(y, u=problem.u, n_modes=3)
    assert_valid_fit(fit)
    assert mode_accuracy(modes, fit.modes) > 0.96


def test_noiseless_data(problem):
    simulation = problem.model.simulate(u=problem.u, noise=False)
    fit = si.fit_state_space(simulation.y, u=problem.u)
    assert_valid_fit(fit)
    assert mode_accuracy(simulation.modes, fit.modes) > 0.995
    assert si.metrics.h2_error(problem.model, fit.model).max() < 1e-3


@pytest.mark.parametrize("n_modes", [1, 2])
def test_constant_output(problem, n_modes):
    y, u = np.full(100, 3.0), problem.u[:100]
    fit = si.fit_state_space(y, u=u, n_modes=n_modes)
    assert_valid_fit(fit)
    assert_allclose(fit.model.filter(y, u=u).prediction, 3.0)


def test_collinear_inputs_are_dropped_and_reported(problem, default_fit):
    u = pd.DataFrame({"level": 0.1, "pump": problem.u[:, 0], "copy": 2 * problem.u[:, 0] + 1})
    fit = si.fit_state_space(problem.y, u=u)
    assert any("'level', 'copy'" in message for message in fit.warnings)
    assert not fit.model.B[..., [0, 2]].any()
    assert not fit.model.D[..., [0, 2]].any()
    assert fit.n_parameters == default_fit.n_parameters
    assert abs(fit.log_likelihood - default_fit.log_likelihood) < 4


def test_linearly_dependent_outputs():
    problem = simulate_random_state_space(6, 600, n_modes=2, n_outputs=2)
    fit = si.fit_state_space(np.column_stack([problem.y, problem.y.sum(1)]), u=problem.u)
    assert_valid_fit(fit)
    assert mode_accuracy(problem.modes, fit.modes) > 0.97


def test_quantized_output(problem):
    y = np.digitize(problem.y, [-1.5, -0.5, 0.5, 1.5])
    assert_valid_fit(si.fit_state_space(y, u=problem.u))
    em_history = si.fit_state_space(y, u=problem.u, n_modes=1).history.dropna()
    assert len(em_history) > 1
    assert (np.diff(em_history["log_likelihood"]) > -1e-8).all()


@pytest.mark.slow
def test_73_outputs():
    problem = simulate_random_state_space(1, 400, n_modes=2, n_outputs=73)
    fit = si.fit_state_space(problem.y, u=problem.u, max_iterations=2)
    assert_valid_fit(fit)
    assert mode_accuracy(problem.modes, fit.modes) > 0.99


@pytest.mark.parametrize(("gain", "level"), [(1e6, 0.0), (1e-6, 0.0), (1.0, 1e5)])
def test_fit_is_invariant_to_units_and_origin(problem, default_fit, gain, level):
    fit = si.fit_state_space(gain * problem.y + level, u=problem.u + level)
    assert np.mean(fit.modes == default_fit.modes) > 0.99
    assert abs(fit.log_likelihood + 600 * np.log(gain) - default_fit.log_likelihood) < 3
    assert_allclose(fit.model.D / gain, default_fit.model.D, atol=0.02)


def test_random_walk(problem):
    true = replace_fields(problem.model, A=np.diag([1.0, 0.5]), C=[[1.0, 1.0]])
    y = true.simulate(u=problem.u).y
    fit = si.fit_state_space(y, u=problem.u)
    expected = si.fit_state_space(y, u=problem.u, init=true, **fit.choices)
    assert mode_accuracy(expected.modes, fit.modes) > 0.9
    assert fit.log_likelihood > expected.log_likelihood - 4


@pytest.mark.parametrize("allowed", [None, [[True, True], [False, True]]])
def test_permanent_fault(problem, allowed):
    true = replace_fields(problem.model, Q=problem.model.Q / 100, R=problem.model.R / 100)
    y = true.simulate(u=problem.u, modes=FAULT_MODES).y
    fit = si.fit_state_space(y, u=problem.u, allowed_transitions=allowed)
    healthy_mode = 0 if allowed else 1
    assert_array_equal(fit.modes[:148], healthy_mode)
    assert_array_equal(fit.modes[153:], 1 - healthy_mode)
    assert (fit.model.filter(y, u=problem.u).mode_probs[5:148, healthy_mode] > 0.5).all()


def test_noisy_permanent_fault_is_as_likely_as_with_the_true_modes_given(problem):
    differences, time_errors = [], []
    for seed in range(3):
        y = problem.model.simulate(u=problem.u, modes=FAULT_MODES, seed=seed).y
        fit, labeled = (si.fit_state_space(y, u=problem.u, labels=x) for x in (None, FAULT_MODES))
        differences.append(fit.log_likelihood - labeled.log_likelihood)
        time_errors.append(600 * (1 - mode_accuracy(FAULT_MODES, fit.modes)))
    assert np.median(differences) > -0.5
    assert np.median(time_errors) < 3.5


@pytest.mark.slow
def test_excess_states_do_not_harm_prediction():
    train, test = simulate_random_state_space(7, 4000, n_modes=2).split_samples(2000)
    fits = [si.fit_state_space(train.y, u=train.u, n_states=n) for n in (2, 5)]
    expected, actual = (fit.model.log_likelihood(test.y, u=test.u) for fit in fits)
    assert_valid_fit(fits[1])
    assert (expected - actual) / 2000 < 0.03


@pytest.mark.parametrize("n_modes", [1, 2])
def test_one_iteration_is_not_convergence(problem, n_modes):
    fit = si.fit_state_space(problem.y, u=problem.u, n_modes=n_modes, max_iterations=1)
    assert (fit.converged, fit.n_iterations) == (False, 1)


def test_one_mode_accepts_partial_labels(problem):
    labeled, unlabeled = (
        si.fit_state_space(problem.y, u=problem.u, n_modes=1, labels=labels)
        for labels in (np.arange(600) % 2 - 1, None)
    )
    assert labeled.log_likelihood == unlabeled.log_likelihood


def test_fit_is_invariant_to_dtype_and_container(problem):
    y, u = np.round(10 * problem.y), problem.u > 0
    expected = si.fit_state_space(y, u=u.astype(float), max_iterations=2)
    strided = np.repeat(y.astype(np.float32), 2)[::2]
    strided.flags.writeable = False
    for converted in (y.astype(int), strided, torch.tensor(y), pd.Series(y, dtype="Int64")):
        fit = si.fit_state_space(converted, u=u, max_iterations=2)
        assert torch.equal(fit.model.A, expected.model.A)


@pytest.mark.parametrize("missing", [np.r_[:20, 300:350], np.s_[1::3]])
def test_missing_outputs_keep_the_time_alignment(problem, missing):
    y = problem.y.copy()
    y[missing] = np.nan
    fit, true_accuracy = (
        si.fit_state_space(y, u=problem.u),
        replace(problem, y=y).compute_true_accuracy(),
    )
    assert fit.n_scored == np.isfinite(y).sum()
    assert mode_accuracy(problem.modes, fit.modes) > true_accuracy - 0.03
    assert fit.log_likelihood > problem.model.log_likelihood(y, u=problem.u)


def test_skipped_samples_with_unknown_white_inputs(rng):
    train, test = simulate_random_state_space(7, 4000, n_modes=2).split_samples(2000)
    is_present = rng.random(2000) > 0.1
    y, u = pd.Series(train.y)[is_present], pd.Series(train.u[:, 0])[is_present]
    fit = si.fit_state_space(y, u=u)
    assert fit.modes.index.equals(y.index)
    assert fit.log_likelihood > train.model.log_likelihood(y, u=u)
    expected, actual = (each.log_likelihood(test.y, u=test.u) for each in (train.model, fit.model))
    assert (expected - actual) / 2000 < 0.03
    assert si.metrics.h2_error(train.model, fit.model).max() < 0.1


@pytest.mark.slow
def test_subsampled_search_finds_a_rare_mode(rng, monkeypatch):
    settings = replace(initialization.INITIALIZATION, max_sample_count=2000)
    monkeypatch.setattr(initialization, "INITIALIZATION", settings)
    modes, u = np.arange(20_000) // 40 % 2, rng.standard_normal(20_000)
    modes[13_010:13_160] = 2
    y = simulate_random_state_space(8).model.simulate(u=u, modes=modes).y
    fit = si.fit_state_space(y, u=u, n_modes=3)
    assert mode_accuracy(modes, fit.modes) > 0.97
    assert np.mean(fit.modes[modes == 2] == 2) > 0.95


@pytest.mark.parametrize(("seed", "n_modes"), [(7, 2), (25, 3)])
def test_callback_receives_the_best_model_so_far_until_an_interrupt(seed, n_modes):
    problem, models = simulate_random_state_space(seed, 600, n_modes), []
    y, u = problem.y, problem.u

    def record_and_interrupt(iteration, model):
        models.append(model)
        if iteration == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        si.fit_state_space(y, u=u, n_modes=n_modes, callback=record_and_interrupt)
    scores = np.array([model.log_likelihood(y, u=u) for model in models])
    assert (scores > np.maximum.accumulate(scores) - 3).all()  # the ranking has a penalty and noise
    assert scores[-1] > problem.model.log_likelihood(y, u=u)


def test_device_other_than_the_cpu_is_rejected(problem, monkeypatch):
    monkeypatch.setattr(fit_module, "parse_device", torch.device)  # as if a GPU were available
    with pytest.raises(si.InputError, match=r"device must be 'cpu'.*cuda"):
        si.fit_state_space(problem.y, u=problem.u, device="cuda")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"u": np.where(np.arange(600) == 7, np.nan, 1.0)}, "u has a missing value at row 7"),
        ({"u": np.zeros(599)}, "same number of"),
        ({"y": np.zeros((1, 600)), "u": None}, "transposed"),
        ({"y": np.full((600, 2), [1.0, np.nan])}, "no values"),
        ({"n_states": 51}, "limit of 50"),
        ({"n_states": 0}, "n_states"),
        ({"n_modes": 33}, "limit of 32"),
        ({"n_particles": 1}, "n_particles"),
        ({"n_particles": 10**10}, "n_particles"),
        ({"labels": np.full(600, 2)}, "labels has mode 2"),
        ({"labels": np.arange(600) % 2, "allowed_transitions": np.eye(2)}, "probability zero"),
        ({"init": "model.json"}, "init must be"),
        ({"outliers": "no"}, "outliers"),
    ],
)
def test_invalid_arguments_are_rejected(problem, arguments, message):
    with pytest.raises(si.InputError, match=message):
        si.fit_state_space(**{"y": problem.y, "u": problem.u} | arguments)
