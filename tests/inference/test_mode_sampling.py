"""The particle filter, the smoother and the sweeps, against enumeration of every path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import switchid as si
from switchid.core import parallel_scan
from switchid.inference import kalman, mode_sampling
from switchid.inference.kalman import BackwardInformationFilter
from switchid.inference.linear import LinearEngine
from switchid.inference.observations import Observations
from switchid.transitions.chain import Chain
from tests.support.linear_oracles import enumerate_paths, sample_matrices

TRANSITION = [[0.7, 0.3], [0.4, 0.6]]


def build_problem(seed, sample_count=5, n=2, m=1, p=1, rank=None):
    rng = np.random.default_rng(seed)
    matrices = sample_matrices(rng, 2, n, m, p, rank)
    # With slow poles and little process noise, later outputs are informative about earlier modes.
    matrices["A"] = 0.95 * np.linalg.qr(matrices["A"])[0]
    matrices["Q"] *= 0.1
    model = si.StateSpaceModel(**matrices, transition=TRANSITION)
    u = rng.standard_normal((sample_count, m))
    y = model.simulate(u=u, seed=seed).y.reshape(sample_count, p)
    y[2, 0] = np.nan
    return matrices, model, y, u


def estimate_path_frequencies(step, system, chain, y, u, copy_count=4000, sweep_count=60):
    """Return the frequencies of the paths and their standard errors, over copies of a record."""
    sample_count, rng = len(y), np.random.default_rng(0)
    offsets = sample_count * np.arange(copy_count + 1)
    observations = Observations.from_arrays(
        np.tile(y, (copy_count, 1)), np.tile(u, (copy_count, 1)), offsets
    )
    if len(chain.log_transition) > 1:
        chain = Chain(chain.log_initial, np.tile(chain.log_transition, (copy_count, 1, 1)))
    path, counts = (
        np.zeros(len(observations), dtype=np.int64),
        np.zeros((copy_count, 2**sample_count)),
    )
    for sweep in range(-30, sweep_count):
        path = step(system, chain, observations, path, rng)
        path_indices = path.reshape(copy_count, sample_count) @ 2 ** np.arange(sample_count)[::-1]
        counts[np.arange(copy_count), path_indices] += 1 / sweep_count if sweep >= 0 else 0.0
    return counts.mean(0), counts.std(0) / np.sqrt(copy_count)


def compute_max_z_score(step, seed=1, chain=None, **sizes):
    """Return the largest error of a path's frequency, in standard errors."""
    matrices, model, y, u = build_problem(seed, **sizes)
    chain = chain or model.chain
    exact = enumerate_paths(matrices, chain, y, u).probs
    actual, standard_error = estimate_path_frequencies(step, model.system, chain, y, u)
    return np.max(
        np.abs(actual - exact) / np.maximum(standard_error, np.sqrt(exact / 240_000) + 2e-5)
    )


def make_cpfas_step(n_particles):
    def run_cpfas_step(system, chain, observations, path, rng):
        return mode_sampling.run_cpfas_sweep(system, chain, observations, path, n_particles, rng)

    return run_cpfas_step


def run_gibbs_step(system, chain, observations, path, rng):
    return mode_sampling.run_gibbs_sweep(
        system, chain, observations, path, rng, np.zeros((len(path), 2))
    )


@pytest.mark.parametrize("step", [make_cpfas_step(2), make_cpfas_step(3), run_gibbs_step])
@pytest.mark.parametrize("sizes", [{}, {"n": 3, "p": 3, "rank": 1}])
def test_sweeps_leave_the_posterior_invariant(step, sizes):
    assert compute_max_z_score(step, **sizes) < 4


@pytest.mark.parametrize("step", [make_cpfas_step(2), run_gibbs_step])
def test_sweeps_leave_the_posterior_invariant_with_time_varying_transitions(rng, step):
    chain = Chain(np.log([0.2, 0.8]), np.log(rng.dirichlet([2, 2], (5, 2))))
    assert compute_max_z_score(step, chain=chain) < 4


@pytest.mark.parametrize("n_particles", [2, 3])
def test_the_invariance_test_detects_ancestor_weights_without_future_outputs(
    monkeypatch, n_particles
):
    class UninformativeFilter(BackwardInformationFilter):
        def get_sqrt_information(self, block):
            return 0 * super().get_sqrt_information(block)

    monkeypatch.setattr(mode_sampling, "BackwardInformationFilter", UninformativeFilter)
    assert compute_max_z_score(make_cpfas_step(n_particles)) > 8


@pytest.mark.parametrize("sizes", [{}, {"n": 3, "m": 2, "p": 3, "rank": 1}])
def test_filter_is_exact_while_particles_cover_all_paths(sizes):
    matrices, model, y, u = build_problem(2, **sizes)
    filtered = model.filter(y, u=u)
    for t in range(len(y)):
        current = enumerate_paths(matrices, model.chain, y[: t + 1], u[: t + 1])
        masked_y = np.vstack([y[:t], y[:1] * np.nan])
        predictive = enumerate_paths(matrices, model.chain, masked_y, u[: t + 1])
        assert_allclose(filtered.log_likelihoods[: t + 1].sum(), current.log_likelihood, atol=1e-9)
        assert_allclose(filtered.mode_probs[t], current.mode_probs[t], atol=1e-9)
        assert_allclose(filtered.states[t], current.states[t], atol=1e-9)
        assert_allclose(filtered.predicted_probs[t], predictive.mode_probs[t], atol=1e-9)
        assert_allclose(filtered.prediction[t], predictive.y[t], atol=1e-9)
        assert_allclose(filtered.prediction_cov[t], predictive.y_covs[t], atol=1e-9)


@pytest.mark.parametrize("n_particles", [2, 3, 5])
def test_the_likelihood_is_unbiased_with_few_particles(n_particles):
    matrices, model, y, u = build_problem(3, sample_count=7)
    exact = enumerate_paths(matrices, model.chain, y, u).log_likelihood
    actual = [model.log_likelihood(y, u=u, n_particles=n_particles, seed=s) for s in range(1000)]
    ratios = np.exp(np.array(actual) - exact)
    assert ratios.std() > 1e-3
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(1000)


def test_smooth_matches_enumeration():
    matrices, model, y, u = build_problem(1, sample_count=6)
    exact, actual = (
        enumerate_paths(matrices, model.chain, y, u),
        model.smooth(y, u=u, n_particles=2000),
    )
    tolerance = 4 / np.sqrt(2000)
    assert_allclose(actual.mode_probs, exact.mode_probs, atol=0.5 * tolerance)
    state_std = np.sqrt(exact.state_covs.max())
    assert_allclose(actual.states, exact.states, atol=tolerance * state_std)
    assert_allclose(actual.state_covs, exact.state_covs, atol=tolerance * state_std**2)


def test_decode_matches_enumeration():
    matrices, model, y, u = build_problem(1, sample_count=6)
    exact = enumerate_paths(matrices, model.chain, y, u)
    assert_array_equal(model.decode(y, u=u), exact.paths[exact.probs.argmax()])


def test_state_reset_sweep_decodes_modes_that_have_different_state_bases():
    # Each mode holds its state constant, and the state jumps at the switch.
    model = si.StateSpaceModel(
        A=[[1.0]],
        C=[[1.0]],
        Q=[[0.0]],
        R=[[[0.01]], [[1.0]]],
        initial_cov=[[1e4]],
        transition=TRANSITION,
    )
    y = np.concatenate((np.zeros(10), 50 + (-1.0) ** np.arange(10)))[:, None]
    observations = Observations.from_arrays(y, np.empty((20, 0)))
    path = mode_sampling.decode_with_state_reset(model.system, model.chain, observations)
    assert_array_equal(path, np.repeat([0, 1], 10))


@pytest.mark.parametrize("seed", range(5))
def test_a_greedy_path_is_at_least_as_probable_as_its_reference(seed):
    matrices, model, y, u = build_problem(seed)
    exact = enumerate_paths(matrices, model.chain, y, u)
    for path, prob in zip(exact.paths, exact.probs):
        greedy_path = mode_sampling.run_greedy_sweep(
            model.system, model.chain, Observations.from_arrays(y, u), path
        )
        assert exact.probs[greedy_path @ 2 ** np.arange(5)[::-1]] >= prob


def test_labels_constrain_an_absorbing_chain():
    matrices, model, y, u = build_problem(1, sample_count=6)
    chain = Chain.from_matrix(np.array([[0.5, 0.5], [0.0, 1.0]]))
    engine, exact = LinearEngine(model.system, chain, 1000), enumerate_paths(matrices, chain, y, u)
    weights = exact.probs * (exact.paths[:, 3] == 0)
    expected = weights @ exact.paths / weights.sum()
    labels = np.array([-1, -1, -1, 0, -1, -1])
    assert_allclose(engine.smooth_samples(y, u, labels).mode_probs[:, 1], expected, atol=0.05)
    assert_array_equal(engine.decode_modes(y, u, labels)[:4], 0)


def test_infeasible_labels_are_rejected():
    _, model, y, u = build_problem(1, sample_count=6)
    engine = LinearEngine(model.system, Chain.from_matrix(np.array([[0.5, 0.5], [0.0, 1.0]])))
    with pytest.raises(si.InputError, match="probability zero"):
        engine.smooth_samples(y, u, np.array([-1, 1, -1, 0, -1, -1]))


def test_forecast_means_are_exact_and_draws_agree():
    matrices, model, y, u = build_problem(4, sample_count=7)
    y[4:] = np.nan
    exact = enumerate_paths(matrices, model.chain, y, u)
    forecast = model.forecast(y[:4], u=u[:4], future_u=u[4:], n_samples=20_000)
    assert_allclose(forecast.mean, exact.y[4:], atol=1e-9)
    assert_allclose(forecast.mode_probs, exact.mode_probs[4:], atol=1e-9)
    variance = exact.y_covs[4:, 0]
    assert (np.abs(forecast.samples.mean(0) - exact.y[4:]) < 4 * np.sqrt(variance / 20_000)).all()
    assert_allclose(forecast.samples.var(0), variance, rtol=0.06)


def test_moments_before_any_sample_are_those_of_the_prior():
    matrices, model, y, u = build_problem(4)
    engine, prior = (
        LinearEngine(model.system, model.chain),
        enumerate_paths(matrices, model.chain, y[:3] * np.nan, u[:3]),
    )
    assert_allclose(
        engine.predict_future_moments(engine.initialize_filter(), u[:3])[1], prior.y, atol=1e-9
    )


def test_draws_are_independent_of_blocks_and_checkpoints(monkeypatch):
    _, model, y, u = build_problem(5, sample_count=300)

    def compute_results():
        smoothed = model.smooth(y, u=u, n_particles=3)
        return model.filter(y, u=u).states, smoothed.mode_probs, model.decode(y, u=u)

    unblocked = compute_results()
    monkeypatch.setattr(parallel_scan, "_BLOCK_OPERATIONS", 30_000)
    monkeypatch.setattr(kalman, "_MAX_STORED_VALUES", 300)
    for actual, expected in zip(compute_results(), unblocked):
        assert_allclose(actual, expected, atol=1e-9)
