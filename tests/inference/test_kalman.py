"""Exact inference along one mode sequence, and the `SwitchingLinear` distribution."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.distributions import GaussianHMM, MultivariateNormal
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import switchid as si
from switchid.core import parallel_scan
from switchid.inference import kalman
from switchid.inference.kalman import smooth_path
from switchid.inference.observations import Observations
from tests.support.linear_oracles import compute_dense_posterior, sample_matrices

# (n, m, p): one static size, and dynamic sizes up to MAX_STATES.
SIZES = [(2, 1, 1), (5, 2, 3), (1, 0, 3), (50, 1, 2)]


def sample_record(rng, sample_count, m, p, missing_fraction=0.25):
    y = rng.standard_normal((sample_count, p))
    y[rng.random(y.shape) < missing_fraction] = np.nan
    return y, rng.standard_normal((sample_count, m))


def build_system(matrices):
    n_modes = len(matrices["A"])
    return si.StateSpaceModel(**matrices, transition=np.eye(n_modes)).system


@pytest.mark.parametrize("rank", [None, 1, 0])
@pytest.mark.parametrize(("n", "m", "p"), SIZES)
def test_smoother_matches_the_dense_gaussian(rng, n, m, p, rank):
    matrices, path = sample_matrices(rng, 3, n, m, p, rank), rng.integers(3, size=12)
    y, u = sample_record(rng, 12, m, p)
    posterior = smooth_path(build_system(matrices), Observations.from_arrays(y, u), path, covs=True)
    expected = compute_dense_posterior(matrices, path, y, u)
    assert_allclose(posterior.log_likelihood, expected.log_likelihood, rtol=1e-9)
    assert_allclose(posterior.means, expected.states, atol=1e-8)
    assert_allclose(posterior.covs, expected.state_covs, atol=1e-8)


@pytest.mark.parametrize(("n", "p"), [(1, 3), (6, 2)])
def test_steady_state_covariances_match_the_dense_gaussian(rng, monkeypatch, n, p):
    matrices, path = sample_matrices(rng, 2, n, 1, p), np.repeat([0, 1, 0], 90)
    matrices["A"] *= 0.3
    y, u = sample_record(rng, len(path), 1, p, missing_fraction=0)
    y[45, 0] = y[225] = np.nan
    system, observations = build_system(matrices), Observations.from_arrays(y, u)
    posterior = smooth_path(system, observations, path, covs=True, sums=True)
    expected = compute_dense_posterior(matrices, path, y, u)
    assert (posterior.covs[1:] == posterior.covs[:-1]).all((1, 2)).mean() > 0.3
    assert_allclose(posterior.log_likelihood, expected.log_likelihood, rtol=1e-10)
    assert_allclose(posterior.means, expected.states, atol=1e-10)
    assert_allclose(posterior.covs, expected.state_covs, atol=1e-10)
    monkeypatch.setattr(
        parallel_scan, "_BLOCK_OPERATIONS", 1
    )  # one sample per block, so no steady state
    unsteady = smooth_path(system, observations, path, sums=True)
    for actual, expected_part in zip(
        (*posterior.state, *posterior.output), (*unsteady.state, *unsteady.output)
    ):
        assert_allclose(actual, expected_part, atol=1e-9)


@pytest.mark.parametrize(("n", "m", "p"), SIZES)
def test_one_mode_matches_statsmodels_with_missing_outputs(rng, n, m, p):
    matrices = sample_matrices(rng, 1, n, m, p)
    M = {name: value if "initial" in name else value[0] for name, value in matrices.items()}
    y, u = sample_record(rng, 300, m, p)
    y[:3] = y[100:140] = np.nan
    reference = KalmanSmoother(p, n, tolerance=0)
    reference.bind(y)
    reference["design"], reference["obs_cov"], reference["selection"] = M["C"], M["R"], np.eye(n)
    reference["transition"], reference["state_cov"] = M["A"], M["Q"]
    reference["state_intercept"] = (u @ M["B"].T + M["state_offset"]).T
    reference["obs_intercept"] = (u @ M["D"].T + M["output_offset"]).T
    reference.initialize_known(M["initial_mean"], M["initial_cov"])
    expected = reference.smooth()
    model, data = si.StateSpaceModel(**matrices), {"y": y, "u": u if m else None}
    filtered, smoothed = model.filter(**data), model.smooth(**data)
    assert_allclose(model.log_likelihood(**data), expected.llf, rtol=1e-10)
    assert_allclose(filtered.log_likelihoods, expected.llf_obs, atol=1e-8)
    assert_allclose(filtered.states, expected.filtered_state.T, atol=1e-8)
    assert_allclose(filtered.prediction, expected.forecasts.T, atol=1e-8)
    assert_allclose(filtered.prediction_cov, expected.forecasts_error_cov.T, atol=1e-8)
    assert_allclose(smoothed.states, expected.smoothed_state.T, atol=1e-8)
    assert_allclose(smoothed.state_covs, expected.smoothed_state_cov.T, atol=1e-8)


def test_log_prob_matches_pyros_gaussian_hmm(rng):
    M = {name: torch.tensor(value) for name, value in sample_matrices(rng, 1, 2, 0).items()}
    A, C, Q, R = (M[name][0] for name in "ACQR")
    y, zero = torch.tensor(rng.standard_normal((30, 1))), torch.zeros(2, dtype=torch.float64)
    initial = MultivariateNormal(zero, M["initial_cov"])
    reference = GaussianHMM(
        initial, A.T, MultivariateNormal(zero, Q), C.T, MultivariateNormal(zero[:1], R)
    )
    # GaussianHMM makes one transition before its first output.
    initial_cov = A @ M["initial_cov"] @ A.T + Q
    distribution = si.SwitchingLinear(torch.zeros(30), A=A, C=C, Q=Q, R=R, initial_cov=initial_cov)
    assert_allclose(distribution.log_prob(y), reference.log_prob(y), rtol=1e-9)


def test_smoother_is_independent_of_blocks_and_checkpoints(rng, monkeypatch):
    system, path = build_system(sample_matrices(rng)), rng.integers(2, size=200)
    observations = Observations.from_arrays(*sample_record(rng, 200, 1, 1))
    unblocked = smooth_path(system, observations, path, covs=True, sums=True)
    monkeypatch.setattr(parallel_scan, "_BLOCK_OPERATIONS", 2000)
    monkeypatch.setattr(kalman, "_MAX_STORED_VALUES", 300)
    assert len(system.plan_scan(200).blocks) > 10
    blocked = smooth_path(system, observations, path, covs=True, sums=True)
    assert_allclose(blocked.log_likelihood, unblocked.log_likelihood)
    for actual, expected_part in zip(
        (blocked.covs, *blocked.state, *blocked.output),
        (unblocked.covs, *unblocked.state, *unblocked.output),
    ):
        assert_allclose(actual, expected_part, atol=1e-10)


def test_concatenated_records_are_independent(rng):
    matrices, path = sample_matrices(rng), rng.integers(2, size=15)
    y, u = sample_record(rng, 15, 1, 1)
    concatenated = smooth_path(
        build_system(matrices), Observations.from_arrays(y, u, np.array([0, 8, 9, 15])), path
    )
    parts = [
        compute_dense_posterior(matrices, path[span], y[span], u[span])
        for span in np.s_[:8, 8:9, 9:]
    ]
    assert_allclose(concatenated.log_likelihood, sum(part.log_likelihood for part in parts))
    assert_allclose(concatenated.means, np.vstack([part.states for part in parts]), atol=1e-9)


def test_covariances_are_equivariant_under_an_ill_conditioned_similarity_transform():
    """The smoother's gains reach 1e5, as for a weakly observable state and a precise output."""
    A, C, Q = np.array([[0.5, 0.3], [1.0, 0.2]]), np.array([[0.0, 1.0]]), np.diag([1.0, 0.0])
    basis = np.array([[0.8, -0.6], [0.6, 0.8]]) * [1.0, 1e-5]
    inverse = np.linalg.inv(basis)
    original = si.StateSpaceModel(A=A, C=C, Q=Q, R=[[0.1]], initial_cov=np.eye(2))
    transformed = si.StateSpaceModel(
        A=basis @ A @ inverse,
        C=C @ inverse,
        Q=basis @ Q @ basis.T,
        R=[[0.1]],
        initial_cov=basis @ basis.T,
    )
    y = original.simulate(steps=100).y
    expected = basis @ original.smooth(y).state_covs @ basis.T
    assert_allclose(transformed.smooth(y).state_covs, expected, atol=1e-4)

    def compute_noise_moments(model):
        observations, Q = (
            Observations.from_arrays(y[:, None], np.empty((100, 0))),
            model.system.Q[0],
        )
        return (
            Q
            @ smooth_path(
                model.system, observations, np.zeros(100, int), sums=True
            ).state.twice_covariance_gradient[0]
            @ Q
        )

    assert_allclose(
        compute_noise_moments(transformed),
        basis @ compute_noise_moments(original) @ basis.T,
        atol=1e-2,
    )


def test_covariances_stay_positive_with_a_diffuse_initial_state_and_a_precise_sensor():
    model = si.StateSpaceModel(
        A=[[1.0, 1.0], [0.0, 1.0]],
        C=[[1.0, 0.0]],
        Q=np.diag([0.0, 1e-8]),
        R=[[1e-8]],
        initial_cov=1e7 * np.eye(2),
    )
    simulation = model.simulate(steps=200)
    filtered, smoothed = model.filter(simulation.y), model.smooth(simulation.y)
    assert (filtered.prediction_cov >= 1e-8).all()
    assert np.linalg.eigvalsh(smoothed.state_covs).min() > 0
    assert np.abs(smoothed.states - simulation.states).max() < 1e-3
    observations = Observations.from_arrays(simulation.y[:, None], np.empty((200, 0)))
    backward = smooth_path(model.system, observations, simulation.modes).log_likelihood
    assert_allclose(filtered.log_likelihoods.sum(), backward, atol=0.5)


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize(("n", "m", "p"), [(2, 1, 1), (3, 2, 3)])
def test_gradients_match_finite_differences(rng, n, m, p, rank):
    matrices, modes = sample_matrices(rng, 2, n, m, p), torch.tensor(rng.integers(2, size=7))
    y, u = sample_record(rng, 7, m, p, missing_fraction=0)
    missing_outputs = torch.tensor(np.where(rng.random(y.shape) < 0.25, np.nan, 0.0))
    for name in ("Q", "R", "initial_cov"):
        matrices[name] = np.linalg.cholesky(matrices[name])[..., : rank if name == "Q" else None]

    def compute_log_prob(y, u, *values):
        keywords = dict(zip(matrices, values))
        keywords |= {name: keywords[name] @ keywords[name].mT for name in ("Q", "R", "initial_cov")}
        return si.SwitchingLinear(modes, u, **keywords, validate_args=False).log_prob(
            y + missing_outputs
        )

    values = [torch.tensor(value, requires_grad=True) for value in (y, u, *matrices.values())]
    assert torch.autograd.gradcheck(compute_log_prob, values, fast_mode=True)


def test_second_derivative_is_rejected(rng):
    y = torch.zeros(3, 1, requires_grad=True)
    log_prob = si.SwitchingLinear([0, 1, 1], np.ones(3), **sample_matrices(rng)).log_prob(y)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(log_prob, y, create_graph=True)


def test_batches_broadcast(rng):
    matrices, paths = sample_matrices(rng), rng.integers(2, size=(3, 4))
    y, u = sample_record(rng, 4, 1, 1, missing_fraction=0)
    gains = np.array([1.0, 0.5])
    batched = matrices | {"A": gains[:, None, None, None, None] * matrices["A"]}
    distribution = si.SwitchingLinear(paths, u, **batched)
    assert (distribution.batch_shape, distribution.event_shape) == ((2, 3), (4, 1))
    assert distribution.expand((5, 2, 3)).sample((2,)).shape == (2, 5, 2, 3, 4, 1)
    expected = [
        [
            compute_dense_posterior(
                matrices | {"A": gain * matrices["A"]}, path, y, u
            ).log_likelihood
            for path in paths
        ]
        for gain in gains
    ]
    assert_allclose(distribution.log_prob(y), expected)


def test_samples_have_the_prior_moments(rng):
    matrices, path = sample_matrices(rng), rng.integers(2, size=4)
    y, u = sample_record(rng, 4, 1, 1, missing_fraction=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        draws = si.SwitchingLinear(path, u, **matrices).sample((2000,)).numpy()
    prior = compute_dense_posterior(matrices, path, y * np.nan, u)
    assert (np.abs(draws.mean(0) - prior.y) < 4 * np.sqrt(prior.y_covs[:, 0] / 2000)).all()
    assert_allclose(draws.var(0), prior.y_covs[:, 0], rtol=4 * np.sqrt(2 / 2000))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"B": np.ones((2, 3))}, r"B must end in the shape \(2, 1\)"),
        ({"Q": 0.1}, "Q must have the axes"),
        ({"Q": [[1.0, 0.5], [0.0, 1.0]]}, "Q must be symmetric"),
        ({"initial_cov": [[1.0, 0.5], [0.0, 1.0]]}, "initial_cov must be symmetric"),
        ({"Q": -np.eye(2)}, "Q must be positive semidefinite"),
        ({"R": [[0.0]]}, "R must be positive definite"),
        ({"C": np.ones((3, 1, 2))}, "mode axis"),
        ({"modes": [0, 2, 1]}, "from 0 to 1"),
        ({"modes": [0, 1]}, "same T"),
        ({"u": [[0.0], [np.nan], [0.0]]}, "row 1"),
        ({"y": np.zeros((1, 3))}, "y must have shape"),
    ],
)
def test_invalid_arguments_are_rejected(rng, change, message):
    keywords = sample_matrices(rng) | {"modes": [0, 1, 1], "u": np.zeros((3, 1))} | change
    y = keywords.pop("y", np.zeros((3, 1)))
    with pytest.raises(si.InputError, match=message):
        si.SwitchingLinear(**keywords).log_prob(y)
