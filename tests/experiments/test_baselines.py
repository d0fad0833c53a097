"""The papers' baselines against independent answers, so that the comparisons are fair."""

from itertools import product

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal
from support import problems
from support.baselines import coordinate_descent, kernel_method, particle_em, rb_psaem, son_em

import switchid as si

SAMPLE_COUNT, N_STATES = 4, 2


def test_the_viterbi_path_has_the_lowest_cost(rng):
    losses, costs = rng.random((6, 3)), rng.random((3, 3))
    paths = np.array(list(product(range(3), repeat=6)))
    totals = losses[range(6), paths].sum(1) + costs[paths[:, :-1], paths[:, 1:]].sum(1)
    path, cost = coordinate_descent.decode_viterbi(losses, costs)
    assert path.tolist() == paths[totals.argmin()].tolist()
    assert cost == pytest.approx(totals.min())


def test_coordinate_descent_separates_two_gains(rng):
    x, modes = rng.normal(size=(300, 1)), np.arange(300) // 50 % 2
    y = x[:, 0] * (2 * modes - 1) + rng.normal(0, 0.1, 300)
    found = coordinate_descent.fit_model(x, y, 2, 0.02, 0.02, rng, n_starts=3)[1]
    assert si.metrics.mode_accuracy(modes, found) > 0.98


def test_feature_vectors_span_the_other_points(rng):
    x = rng.random((200, 2))
    assert (
        len(kernel_method.select_feature_vectors(kernel_method.compute_linear_kernel(x, x), 0.9999))
        == 2
    )
    gram = kernel_method.make_rbf_kernel(0.3)(x, x)
    chosen = kernel_method.select_feature_vectors(gram, 0.99)

    def compute_fitness(points):
        return (gram[points] * np.linalg.solve(gram[np.ix_(points, points)], gram[points])).sum(0)

    assert compute_fitness(chosen).mean() >= 0.99 > compute_fitness(chosen[:-1]).mean()


def test_the_kernel_method_recovers_a_line_and_a_curve(rng):
    x, modes = rng.uniform(-1, 1, (300, 1)), np.arange(300) // 50 % 2
    truth = np.stack([x[:, 0] - 2, np.sin(3 * x[:, 0])])
    y = truth[modes, range(300)] + rng.normal(0, 0.02, 300)
    model = kernel_method.fit_model(
        x, y, [kernel_method.compute_linear_kernel, kernel_method.make_rbf_kernel(0.3)], rng
    )
    assert np.abs(model.predict(x) - truth).mean() < 0.02
    assert (kernel_method.assign_modes(model.predict(x), y) == modes).all()


def test_son_em_recovers_constant_segments(rng):
    x, modes = rng.normal(size=(200, 2)), np.arange(200) // 50 % 2
    truth = np.array([[1.0, 0.5], [-1.0, 0.5]])
    y = (x * truth[modes]).sum(1) + rng.normal(0, 0.05, 200)
    pooled = np.tile(np.linalg.lstsq(x, y)[0], (200, 1))
    np.testing.assert_allclose(son_em.fit_varying_coefficients(x, y, 1e4), pooled, atol=1e-4)
    found, coefficients = son_em.fit_model(x, y, 2, 1.0, seed=0)
    assert si.metrics.mode_accuracy(modes, found) > 0.97
    np.testing.assert_allclose(coefficients[[found[0], found[-1]]], truth, atol=0.05)


@pytest.fixture(scope="module")
def tiny():
    """A model with wide noise, under which every mode path has some weight, and its data."""
    rng = np.random.default_rng(1)
    A, B = rng.normal(0, 0.5, (2, 2, 2)), rng.normal(size=(2, 2, 1))
    C, D = rng.normal(size=(2, 1, 2)), rng.normal(size=(2, 1, 1))
    Q, R = [[[1.0, 0.4], [0.4, 0.6]], [[0.5, -0.2], [-0.2, 0.9]]], [[[1.0]], [[2.0]]]
    model = si.StateSpaceModel(A=A, B=B, C=C, D=D, Q=Q, R=R, transition=[[0.8, 0.2], [0.4, 0.6]])
    return model, rng.normal(size=(SAMPLE_COUNT, 1)), rng.normal(size=(SAMPLE_COUNT, 1))


def condition_gaussian(model, y, u, modes):
    """Compute p(y | modes) and the moments of all states from their joint distribution."""
    A, B, C, D, Q, R = (getattr(model, name).numpy()[modes] for name in "ABCDQR")
    shift = np.eye(SAMPLE_COUNT * N_STATES)
    shift[N_STATES:, :-N_STATES] -= block_diag(*A[1:])
    scale, output_equation = np.linalg.inv(shift), block_diag(*C)
    mean = scale @ np.append(np.zeros(N_STATES), B[1:] @ u[:-1, :, None])
    cov = scale @ block_diag(np.eye(N_STATES), *Q[1:]) @ scale.T
    error = y.ravel() - output_equation @ mean - (D @ u[..., None]).ravel()
    total = output_equation @ cov @ output_equation.T + block_diag(*R)
    gain = cov @ output_equation.T @ np.linalg.inv(total)
    return (
        multivariate_normal(cov=total).pdf(error),
        mean + gain @ error,
        cov - gain @ output_equation @ cov,
    )


def flatten_statistics(statistics):
    return np.concatenate([each.ravel() for each in statistics])


def test_the_smoother_equals_gaussian_conditioning(tiny):
    modes = np.array([0, 1, 1, 0])
    _, mean, cov = condition_gaussian(*tiny, modes)
    means, covs, cross_covs = rb_psaem.smooth_states(*tiny, modes)
    blocks, t = cov.reshape(SAMPLE_COUNT, N_STATES, SAMPLE_COUNT, N_STATES), np.arange(SAMPLE_COUNT)
    np.testing.assert_allclose(means.ravel(), mean)
    np.testing.assert_allclose(covs, blocks[t, :, t])
    np.testing.assert_allclose(cross_covs, blocks[t[:-1], :, t[1:]])


@pytest.mark.parametrize("method", ["PSAEM", "PS+EM"])
def test_sampled_statistics_average_to_the_exact_ones(tiny, method, rng):
    model, weights, exact = tiny[0], [], []
    for modes in np.array(list(product(range(2), repeat=SAMPLE_COUNT))):
        prior = model.transition.numpy()[modes[:-1], modes[1:]].prod()
        weights.append(prior * condition_gaussian(*tiny, modes)[0])
        exact.append(flatten_statistics(rb_psaem.compute_statistics(*tiny, modes)))
    draws, path = [], (np.zeros(SAMPLE_COUNT, np.int64), np.zeros((SAMPLE_COUNT, N_STATES)))
    for _ in range(3000 if method == "PSAEM" else 300):
        if method == "PSAEM":  # the kernel is exact with as few as three particles
            found, path = particle_em.run_cpfas_sweep(*tiny, 3, path, rng)
        else:
            found = particle_em.run_smoothing_sweep(*tiny, 500, 20, rng)
        draws.append(flatten_statistics(found))
    batches = np.reshape(draws, (30, -1, len(draws[0]))).mean(1)
    deviations = batches.mean(0) - np.average(exact, 0, weights)
    assert (np.abs(deviations) < 4.5 * batches.std(0, ddof=1) / np.sqrt(30)).all()


def test_the_m_step_recovers_the_model_from_its_own_statistics():
    problem = problems.simulate_random_state_space(0, 20_000, 2, N_STATES)
    true = problem.model
    found = rb_psaem.compute_statistics(true, problem.y.reshape(-1, 1), problem.u, problem.modes)
    estimate = particle_em.run_m_step(*found, N_STATES)
    for name in [*"ABCDQR", "transition"]:
        np.testing.assert_allclose(getattr(estimate, name), getattr(true, name), atol=0.015)
