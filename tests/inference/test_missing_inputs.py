"""Integrating missing inputs out, against a dense Gaussian that holds the input in its state."""

import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.distributions import constraints
from scipy.linalg import block_diag
from scipy.signal import lfilter

import switchid as si
from switchid.core import parallel_scan
from switchid.inference import missing_inputs, mode_sampling
from switchid.inference.kalman import smooth_path
from switchid.inference.linear import LinearEngine
from switchid.inference.missing_inputs import predict_missing_inputs
from switchid.inference.observations import LinearSystem, Observations
from switchid.inference.sensitivity import iter_sensitivities
from tests.support.linear_oracles import compute_dense_posterior, enumerate_paths, sample_matrices

TRANSITION = [[0.7, 0.3], [0.4, 0.6]]
# One gap before the input variance can be estimated, one of a single sample, and a longer one.
GAPS = [1, 6, 9, 10, 11]


def build_problem(rng, sample_count=15, gaps=GAPS, n=2, m=2, p=1, rank=None):
    matrices = sample_matrices(rng, 2, n, m, p, rank)
    u = 3 + lfilter([1], [1, -0.8], rng.standard_normal((sample_count, m)), axis=0)
    y = rng.standard_normal((sample_count, p))
    y[gaps] = u[gaps[:-1]] = u[gaps[-1], 0] = np.nan
    return matrices, si.StateSpaceModel(**matrices, transition=TRANSITION), y, u


def predict_inputs(u):
    return predict_missing_inputs(u, np.arange(len(u)) == 0)


def compute_augmented_posterior(matrices, path, y, u):
    """Condition on y with the state (z[t], u[t] - mean[t]), and one dense mode per time step."""
    means, missing = predict_inputs(u)
    n, m = matrices["B"].shape[1:]
    input_covs = np.concatenate((missing.covs, np.zeros((1, m, m))))[missing.gap_index]
    steps = {name: value[path] for name, value in matrices.items() if "initial" not in name}
    is_reset = ~np.append(missing.is_estimated, True)[missing.past_gap_index]
    steps["A"][is_reset] = steps["B"][is_reset] = 0.0
    steps["Q"][is_reset] = matrices["initial_cov"]
    steps["state_offset"][is_reset] = matrices["initial_mean"]
    augmented = steps | {
        "A": np.pad(np.dstack((steps["A"], steps["B"])), ((0, 0), (0, m), (0, 0))),
        "B": np.pad(steps["B"], ((0, 0), (0, m), (0, 0))),
        "C": np.dstack((steps["C"], steps["D"])),
        "Q": np.array([block_diag(*covs) for covs in zip(steps["Q"], input_covs)]),
        "state_offset": np.pad(steps["state_offset"], ((0, 0), (0, m))),
        "initial_mean": np.append(matrices["initial_mean"], np.zeros(m)),
        "initial_cov": block_diag(matrices["initial_cov"], input_covs[0]),
    }
    posterior = compute_dense_posterior(augmented, np.arange(len(y)), y, means)
    posterior.states[:, n:] += means
    return posterior


def enumerate_augmented(matrices, model, y, u):
    return enumerate_paths(matrices, model.chain, y, u, compute_augmented_posterior)


@pytest.mark.parametrize("rho", [0.0, 0.9])
@pytest.mark.parametrize("gap_length", [1, 4])
def test_the_predicted_sum_over_a_gap_is_calibrated(rng, rho, gap_length):
    mixing = np.array([[1.0, 0.0], [2.0, 1.0]])
    truth = 100 + lfilter([1], [1, -rho], rng.standard_normal((40_000, 2)) @ mixing.T, axis=0)
    gaps = np.arange(4000, len(truth), 20)[:, None] + np.arange(gap_length)
    u = truth.copy()
    u[gaps] = np.nan
    means, missing = predict_inputs(u)
    root = np.linalg.cholesky(missing.covs[missing.gap_index[gaps]].sum(1))
    errors = np.linalg.solve(root, (truth - means)[gaps].sum(1)[..., None])[..., 0]
    assert_allclose(errors.T @ errors / len(gaps), np.eye(2), atol=4 * np.sqrt(2 / len(gaps)))


def test_the_prediction_is_equivariant_under_a_change_of_units(rng):
    *_, u = build_problem(rng)
    scale, origin = np.array([1e-3, -50.0]), np.array([1e2, 7.0])
    (means, missing), (actual_means, actual) = predict_inputs(u), predict_inputs(u * scale + origin)
    assert_allclose((actual_means - origin) / scale, means, atol=1e-8)
    assert_allclose(actual.covs / np.outer(scale, scale), missing.covs, atol=1e-8)


def test_no_statistic_crosses_records(rng):
    _, model, y, u = build_problem(rng, gaps=[0, 6, 14])
    path = rng.integers(2, size=15)
    twice = Observations.from_arrays(np.tile(y, (2, 1)), np.tile(u, (2, 1)), np.array([0, 15, 30]))
    expected = 2 * smooth_path(model.system, Observations.from_arrays(y, u), path).log_likelihood
    assert_allclose(smooth_path(model.system, twice, np.tile(path, 2)).log_likelihood, expected)


@pytest.mark.parametrize("block_operations", [2e8, 1000])
@pytest.mark.parametrize("sizes", [{}, {"rank": 1}, {"n": 5, "p": 3}])
def test_smoother_and_moments_match_the_dense_gaussian(rng, monkeypatch, sizes, block_operations):
    monkeypatch.setattr(parallel_scan, "_BLOCK_OPERATIONS", block_operations)
    matrices, model, y, u = build_problem(rng, **sizes)
    path, n = rng.integers(2, size=len(y)), model.n_states
    actual = smooth_path(model.system, Observations.from_arrays(y, u), path, covs=True, sums=True)
    expected = compute_augmented_posterior(matrices, path, y, u)
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=1e-9)
    assert_allclose(actual.means, expected.states[:, :n], atol=1e-8)
    assert_allclose(actual.covs, expected.state_covs[:, :n, :n], atol=1e-8)
    x = np.pad(expected.states, ((0, 0), (0, 1)), constant_values=1)
    moments = x[:, :, None] * x[:, None] + np.pad(expected.state_covs, ((0, 0), (0, 1), (0, 1)))
    for mode in range(2):
        steps = np.setdiff1d(np.flatnonzero(path == mode), [0, GAPS[0] + 1])
        assert_allclose(actual.state.moments[mode], moments[steps - 1].sum(0), atol=1e-8)


def test_log_prob_gradients_match_finite_differences(rng):
    matrices, _, y, u = build_problem(rng)
    modes = rng.integers(2, size=len(y))
    for name in ("Q", "R", "initial_cov"):
        matrices[name] = np.linalg.cholesky(matrices[name])

    def compute_log_prob(y_shift, u_shift, *values):
        keywords = dict(zip(matrices, values))
        keywords |= {name: keywords[name] @ keywords[name].mT for name in ("Q", "R", "initial_cov")}
        distribution = si.SwitchingLinear(modes, torch.tensor(u) + u_shift, **keywords)
        return distribution.log_prob(torch.tensor(y) + y_shift)

    arrays = np.zeros(y.shape), np.zeros(u.shape), *matrices.values()
    values = [torch.tensor(array, requires_grad=True) for array in arrays]
    assert torch.autograd.gradcheck(compute_log_prob, values)


@pytest.mark.parametrize("varies_inputs", [False, True])
@pytest.mark.parametrize("is_complete", [False, True])
def test_sensitivities_give_the_finite_difference_score(rng, varies_inputs, is_complete):
    _, model, y, u = build_problem(rng)
    u = np.nan_to_num(u) if is_complete else u
    system, path = model.system, rng.integers(2, size=len(y))
    changes = [rng.standard_normal(part.shape) for part in system]
    changes[0][-1, :, :-1] = 0.0
    changes[1], changes[3] = changes[1] + changes[1].mT, changes[3] + changes[3].mT
    u_change = rng.standard_normal(u.shape) if varies_inputs else np.zeros(u.shape)
    parts = [*changes, u_change] if varies_inputs else changes
    direction = np.concatenate([part.ravel() for part in parts])

    def compute_log_likelihood(step):
        shifted = LinearSystem(*(part + step * change for part, change in zip(system, changes)))
        observations = Observations.from_arrays(y, u + step * u_change)
        return smooth_path(shifted, observations, path).log_likelihood

    (block,) = iter_sensitivities(system, Observations.from_arrays(y, u), path, direction[None])
    _, innovations, means, log_variances = block
    score = (innovations * means + (innovations**2 - 1) * log_variances / 2).sum()
    expected = (compute_log_likelihood(1e-6) - compute_log_likelihood(-1e-6)) / 2e-6
    assert_allclose(score, expected, rtol=1e-6)


def test_filter_matches_enumeration(rng):
    matrices, model, y, u = build_problem(rng, 8, [1, 5, 6])
    engine = LinearEngine(model.system, model.chain, 256)
    _, filtered = engine.filter_samples(engine.initialize_filter(), y, u)
    for t in (2, 6, 7):
        expected = enumerate_augmented(matrices, model, y[: t + 1], u[: t + 1])
        assert_allclose(filtered.log_likelihoods[: t + 1].sum(), expected.log_likelihood)
        assert_allclose(filtered.mode_probs[t], expected.mode_probs[t])
        assert_allclose(filtered.states[t], expected.states[t, :2])
        if t == 6:
            assert_allclose(filtered.prediction[t], expected.y[t])
            assert_allclose(filtered.prediction_cov[t], expected.y_covs[t])
    assert_allclose(engine.compute_log_likelihood(y, u), expected.log_likelihood)


def test_an_output_has_no_prediction_before_the_input_variance_is_estimated(rng):
    _, model, y, u = build_problem(rng)
    engine = LinearEngine(model.system, model.chain)
    _, filtered = engine.filter_samples(engine.initialize_filter(), y, u)
    assert np.flatnonzero(np.isnan(filtered.prediction)).tolist() == GAPS[:1]


@pytest.mark.parametrize("algorithm", ["cpfas", "gibbs"])
def test_sweeps_sample_the_enumerated_posterior(rng, algorithm):
    matrices, model, y, u = build_problem(rng, 8, [1, 5, 6])
    copy_count, single = 3000, Observations.from_arrays(y, u)
    copies = single.select_samples(np.tile(np.arange(8), copy_count))
    problem, path = (model.system, model.chain, copies), np.zeros(len(copies), dtype=np.int64)
    for _ in range(30):
        if algorithm == "cpfas":
            path = mode_sampling.run_cpfas_sweep(*problem, path, 3, rng)
        else:
            path = mode_sampling.run_gibbs_sweep(*problem, path, rng, np.zeros((len(path), 2)))
    expected = enumerate_augmented(matrices, model, y, u).mode_probs[:, 1]
    standard_errors = np.sqrt(expected * (1 - expected) / copy_count)
    assert (
        np.abs(path.reshape(-1, 8).mean(0) - expected) < 4 * standard_errors + 1 / copy_count
    ).all()


@pytest.mark.parametrize("block_lengths", [[1] * 700, [7, 300, 1, 392]])
def test_filtering_in_blocks_equals_filtering_at_once(rng, monkeypatch, block_lengths):
    """The gaps straddle the blocks, and the points at which a stream summarizes its inputs."""
    monkeypatch.setattr(missing_inputs, "_MAX_BUFFER_BYTES", 256 * 2 * 8)
    _, model, y, u = build_problem(rng, 700, [0, 6, 7, 255, 256, 257, 258, 306, 307, 600])
    engine = LinearEngine(model.system, model.chain)
    _, expected = engine.filter_samples(engine.initialize_filter(), y, u)
    state, blocks = engine.initialize_filter(), []
    for samples in np.split(np.arange(len(y)), np.cumsum(block_lengths)[:-1]):
        state, filtered = engine.filter_samples(state, y[samples], u[samples])
        blocks.append(filtered)
        if samples[-1] == 306:
            engine, state = pickle.loads(pickle.dumps((engine, state)))
    for name in ("log_likelihoods", "prediction", "prediction_cov", "states"):
        actual = np.concatenate([getattr(block, name) for block in blocks])
        assert_allclose(actual, getattr(expected, name), atol=1e-9)


@pytest.mark.parametrize("past_count", [2, 6], ids=["initial_distribution", "estimated"])
def test_a_forecast_after_a_missing_input_matches_enumeration(rng, past_count):
    matrices, model, y, u = build_problem(rng, past_count + 2, [past_count - 1])
    y[past_count:], draw_count = np.nan, 40_000
    expected = enumerate_augmented(matrices, model, y, u)
    mean, variance = expected.y[past_count:], expected.y_covs[past_count:, 0]
    engine = LinearEngine(model.system, model.chain, 64)
    state, _ = engine.filter_samples(engine.initialize_filter(), y[:past_count], u[:past_count])
    assert_allclose(engine.predict_future_moments(state, u[past_count:])[1], mean)
    squares = (engine.sample_future(state, u[past_count:], draw_count, rng).y - mean) ** 2
    assert (np.abs(squares.mean(0) - variance) < 4 * squares.std(0) / np.sqrt(draw_count)).all()


def test_a_missing_input_beside_an_observed_output_is_rejected(rng):
    _, model, y, u = build_problem(rng, p=2)
    y[6, 1] = 0.0
    engine = LinearEngine(model.system, model.chain)
    with pytest.raises(si.InputError, match="u has a missing value at row 6, column 0"):
        engine.compute_log_likelihood(y, u)
    with pytest.raises(si.InputError, match="u has a missing value at row 6, column 0"):
        engine.filter_samples(engine.initialize_filter(), y, u)


def define_scalar_model(u, y=None):
    a, b = pyro.param("a", torch.tensor([[0.5]])), pyro.param("b", torch.tensor([[0.5]]))
    Q, R = (pyro.param(name, torch.tensor([[0.1]]), constraints.positive) for name in "QR")
    modes = pyro.sample("modes", si.MarkovChain(torch.ones(1, 1), duration=len(u)))
    pyro.sample("y", si.SwitchingLinear(modes, u, A=a, B=b, C=torch.eye(1), Q=Q, R=R), obs=y)


def fit_process_noise(family, y, u):
    """Return the fitted Q in the state basis in which C = 1."""
    if family == "custom":
        return float(si.fit(define_scalar_model, y, u=u, progress=False).model.params["Q"])
    model = si.fit_state_space(y, u=u, n_modes=1, n_states=1, progress=False).model
    return float(model.Q * model.C**2)


@pytest.mark.parametrize("family", ["state_space", "custom"])
def test_a_fit_recovers_the_process_noise_with_absent_samples(rng, family):
    """Interpolating the white input would give about 11 times the true Q."""
    u, Q = rng.standard_normal(2000), 0.01
    states = lfilter([1], [1, -0.9], np.append(0, u[:-1]) + np.sqrt(Q) * rng.standard_normal(2000))
    frame = pd.DataFrame(
        {"y": states + 0.1 * rng.standard_normal(2000), "u": u},
        index=pd.date_range("2020-01-01", periods=2000, freq="s"),
    )[rng.random(2000) >= 0.1]
    # The standard deviation of the estimate over such records is 0.09 Q.
    assert fit_process_noise(family, frame.y, frame.u) == pytest.approx(Q, rel=4 * 0.09)
