"""`fit_state_space` on ordinary problems."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.stats import binom
from support.problems import simulate_random_state_space

import switchid as si
from switchid.metrics import mode_accuracy
from tests.state_space.systems import build_rotation, replace_fields

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 15), marks=pytest.mark.slow)])
def test_default_fits_predict_as_well_as_the_true_model_at_the_documented_rate(seeds):
    failure_count = 0
    for seed in seeds:
        train, test = simulate_random_state_space(seed, 6000).split_samples(2000)
        fit = si.fit_state_space(train.y, u=train.u, **train.settings)
        expected, actual = (
            each.log_likelihood(test.y, u=test.u) for each in (train.model, fit.model)
        )
        is_accurate = mode_accuracy(train.modes, fit.modes) > train.compute_true_accuracy() - 0.01
        failure_count += not (fit.converged and is_accurate and (expected - actual) / 4000 < 0.03)
    assert failure_count <= binom.ppf(0.99, len(seeds), 0.05)


def test_log_likelihood_is_that_of_the_model(problem, default_fit):
    assert default_fit.log_likelihood == default_fit.model.log_likelihood(problem.y, u=problem.u)


def test_modes_are_sorted_by_occupancy(default_fit):
    assert (np.diff(np.bincount(default_fit.modes)) <= 0).all()


def test_mode_probs_are_those_of_the_model(problem, default_fit):
    expected = default_fit.model.smooth(problem.y, u=problem.u).mode_probs
    assert np.abs(default_fit.mode_probs - expected).mean() < 0.03


def test_transfer_functions_are_recovered(problem, default_fit):
    assert si.metrics.h2_error(problem.model, default_fit.model).max() < 0.2


def test_history_records_every_iteration(default_fit):
    assert {"log_likelihood", "log_joint", "step_size", "share/1"} <= set(default_fit.history)
    assert len(default_fit.history) == default_fit.n_iterations
    assert default_fit.history["step_size"].iloc[-1] < 0.1


def test_stop_reason_gives_the_monte_carlo_error(default_fit):
    assert default_fit.converged
    assert "nats" in default_fit.stop_reason


def test_free_matrices_have_no_standard_errors(default_fit):
    assert default_fit.standard_errors is None


def test_fit_can_be_pickled(default_fit):
    assert str(pickle.loads(pickle.dumps(default_fit))) == str(default_fit)


def test_fit_is_reproducible_and_does_not_use_the_global_generator(problem, default_fit):
    with torch.random.fork_rng():
        state = torch.manual_seed(99).get_state()
        repeated = si.fit_state_space(problem.y, u=problem.u)
        assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(repeated.model.A, default_fit.model.A)
    assert_array_equal(repeated.mode_probs, default_fit.mode_probs)


def test_one_mode_reaches_the_maximum_of_the_kalman_likelihood():
    problem = simulate_random_state_space(5, 500, n_modes=1)
    problem.y[:40] = np.nan  # so that the regularized initial state distribution has no effect
    fit = si.fit_state_space(problem.y, u=problem.u, n_modes=1)
    fields, names = fit.model.to_fields(), ("A", "B", "C", "D", "output_offset", "Q", "R")
    sizes = [fields[name].numel() for name in names]

    def compute_loss(step):
        perturbed = dict(fields)
        for name, change in zip(names, torch.tensor(step).split(sizes)):
            value, change = fields[name], change.reshape(fields[name].shape)
            factor = torch.eye(change.shape[-1]) + change
            perturbed[name] = factor @ value @ factor.mT if name in "QR" else value + change
        return -si.StateSpaceModel(**perturbed).log_likelihood(problem.y, u=problem.u)

    maximum = -minimize(compute_loss, np.zeros(sum(sizes)), options={"maxiter": 20}).fun
    assert maximum < fit.log_likelihood + 0.05
    assert fit.converged


def test_initial_state_distribution_of_one_record_generalizes():
    train, test = simulate_random_state_space(4, 1000, n_modes=1).split_samples(500)
    fit = si.fit_state_space(train.y, u=train.u, n_modes=1)
    y, u = ([signal[t : t + 3] for t in range(400)] for signal in (test.y, test.u))
    assert (train.model.log_likelihood(y, u=u) - fit.model.log_likelihood(y, u=u)) / 400 < 0.5


def test_several_records_with_named_columns():
    problem = simulate_random_state_space(6, 1500, n_modes=2, n_inputs=2, n_outputs=2)
    y, u = pd.DataFrame(problem.y, columns=["a", "b"]), pd.DataFrame(problem.u, columns=["f", "g"])
    y.iloc[::7, 0] = np.nan
    spans = np.s_[:900, 900:1498, 1498:]
    ys, us = [y[span] for span in spans], [u[span] for span in spans]
    fit = si.fit_state_space(ys, u=us)
    assert mode_accuracy(problem.modes, pd.concat(fit.modes)) > 0.98
    assert fit.modes[1].index.equals(ys[1].index)
    swapped_ys, swapped_us = [each[["b", "a"]] for each in ys], [each[["g", "f"]] for each in us]
    assert fit.log_likelihood == fit.model.log_likelihood(swapped_ys, u=swapped_us)
    assert fit.log_likelihood > problem.model.log_likelihood(ys, u=us)


def test_model_without_inputs_or_offsets():
    true = si.StateSpaceModel(
        A=[0.97 * build_rotation(0.3), 0.97 * build_rotation(1.2)],
        C=[[1.0, 0.0]],
        Q=0.1 * np.eye(2),
        R=[[0.05]],
        transition=[[0.98, 0.02], [0.02, 0.98]],
    )
    y = true.simulate(steps=1500).y
    fit = si.fit_state_space(y, offsets=False)
    assert fit.log_likelihood > true.log_likelihood(y)
    assert_allclose(sorted(poles[0].angle() for poles in fit.model.poles()), [0.3, 1.2], atol=0.05)
    assert not fit.model.state_offset.any()
    assert not fit.model.output_offset.any()


@pytest.mark.parametrize("labeled", [slice(0, 600, 25), slice(None)])
def test_labels_fix_the_mode_order(problem, default_fit, labeled):
    expected, labels = 1 - default_fit.modes, np.full(600, -1)
    labels[labeled] = expected[labeled]
    fit = si.fit_state_space(problem.y, u=problem.u, labels=labels)
    assert_array_equal(fit.modes[labeled], labels[labeled])
    assert np.mean(fit.modes == expected) > 0.97
    assert fit.log_likelihood > default_fit.log_likelihood - 8


def test_transition_constraints_hold(rng):
    modes, u = (2 + np.arange(900) // 30) % 3, rng.standard_normal(900)
    allowed = np.eye(3, dtype=bool) | np.roll(np.eye(3, dtype=bool), 1, axis=1)
    y = simulate_random_state_space(8).model.simulate(u=u, modes=modes).y
    fit = si.fit_state_space(
        y, u=u, n_modes=3, allowed_transitions=allowed, initial_probs=[0, 0, 1]
    )
    assert not fit.model.transition[~allowed].any()
    assert fit.model.initial_probs.tolist() == [0, 0, 1]
    assert allowed[fit.modes[:-1], fit.modes[1:]].all()
    assert np.mean(fit.modes == modes) > 0.97


def test_many_short_records_identify_the_initial_distributions(problem, rng):
    true = replace_fields(
        problem.model,
        initial_probs=[0.9, 0.1],
        initial_mean=[3.0, -3.0],
        initial_cov=0.01 * np.eye(2),
    )
    us = list(rng.standard_normal((150, 15)))
    ys = [true.simulate(u=u, seed=seed).y for seed, u in enumerate(us)]
    fit = si.fit_state_space(ys, u=us, initial_probs="learn")
    assert_allclose(fit.model.initial_probs, [0.9, 0.1], atol=3.2 * np.sqrt(0.09 / 150))
    assert fit.log_likelihood > true.log_likelihood(ys, u=us) - 30


@pytest.mark.slow
def test_range_selects_the_true_mode_count(problem):
    fit = si.fit_state_space(problem.y, u=problem.u, n_modes=range(1, 4))
    assert fit.model.n_modes == 2
    assert (fit.comparison["likelihood_error"] > 0).tolist() == [False, True, True]
    linear = simulate_random_state_space(5, 500, n_modes=1)
    assert si.fit_state_space(linear.y, u=linear.u, n_modes=[1, 2]).model.n_modes == 1


@pytest.mark.slow
def test_range_selects_the_true_state_count(problem):
    resonator = si.StateSpaceModel(
        A=[[0.8, -0.5], [0.5, 0.8]], B=[[1.0], [0.0]], C=[[0.0, 1.0]], Q=0.01 * np.eye(2), R=[[0.1]]
    )
    y = resonator.simulate(u=problem.u).y
    assert si.fit_state_space(y, u=problem.u, n_modes=1, n_states=[2, 5]).model.n_states == 2
