"""The batched steps on a population, against one NumPy computation per candidate."""

from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from support.problems import simulate_example_1

from switchid.narx.search.dynamic_programming import ChainScores, smooth_modes
from switchid.narx.search.em import refine_candidates
from switchid.narx.search.least_squares import compute_residuals, estimate_coefficients
from switchid.narx.search.population import ActiveSet, count_occupancy, count_transitions
from tests.narx.search.builders import build_population, build_strategy


@pytest.mark.parametrize("is_weighted", [False, True])
def test_coefficients_equal_least_squares_in_the_users_units(rng, is_weighted):
    y, u = 5 + rng.normal(size=(90, 2)), 3 * rng.normal(size=90) - 2
    problem = build_strategy(y, u).problem
    terms, modes = rng.random((20, 2, 2, 4)) < 0.6, rng.integers(2, size=(20, 90))
    weights = (modes[:, None] == np.arange(2)[:, None]) * 1.0
    if is_weighted:
        weights = rng.uniform(0.1, 1, weights.shape)
    candidates = build_population(terms, modes)
    sample_weights = torch.from_numpy(weights) if is_weighted else None
    scaled = estimate_coefficients(problem, candidates.terms, candidates.modes, sample_weights)
    coefficients = problem.design.unscale_coefficients(scaled.numpy())
    regressors = np.c_[np.ones(90), y, u][:-1]
    for index in np.ndindex(20, 2, 2):
        root_weights, expected = np.sqrt(weights[index[:2]][1:]), np.zeros(4)
        x = regressors[:, terms[index]] * root_weights[:, None]
        expected[terms[index]] = np.linalg.lstsq(x, y[1:, index[2]] * root_weights)[0]
        assert_allclose(coefficients[index], expected, atol=1e-8)


@pytest.mark.parametrize("density", [0.1, 1.0])
def test_sparse_and_dense_residuals_equal_the_matrix_product(rng, density):
    problem = build_strategy(rng.normal(size=50), rng.normal(size=50)).problem
    coefficients = rng.normal(size=(9, 2, 1, 3)) * (rng.random((9, 2, 1, 3)) < density)
    expected = problem.design.columns[3:] - coefficients @ problem.design.columns[:3]
    assert_allclose(
        compute_residuals(problem, torch.from_numpy(coefficients)), expected, atol=1e-12
    )


def test_smoothing_equals_enumeration(rng):
    problem = build_strategy(rng.normal(size=10), rng.normal(size=10)).problem
    scores, initial = rng.normal(size=(3, 2, 10)), np.log(rng.dirichlet([1, 1], 3))
    transition = np.log(rng.dirichlet([1, 1], (3, 2)))
    chain = ChainScores(torch.from_numpy(initial), torch.from_numpy(transition))
    posterior = smooth_modes(problem, torch.tensor(scores), chain)
    paths = np.array(list(product(range(2), repeat=10)))
    log_joint = initial[:, paths[:, 0]] + scores[:, paths, np.arange(10)].sum(-1)
    log_joint += transition[:, paths[:, :-1], paths[:, 1:]].sum(-1)
    log_likelihood = logsumexp(log_joint, axis=1)
    assert_allclose(posterior.log_likelihood, log_likelihood)
    assert_allclose(posterior.probs[:, 1], np.exp(log_joint - log_likelihood[:, None]) @ paths)


def test_alignment_undoes_a_permutation(rng):
    problem = build_strategy(rng.normal(size=60), rng.normal(size=60), 3).problem
    terms, modes = rng.random((1, 3, 1, 3)) < 0.5, rng.integers(3, size=(1, 60))
    candidates = build_population(terms.repeat(2, 0), modes.repeat(2, 0))
    candidates.arrays.transition[:] = rng.random((3, 3))
    candidates.permute_modes(np.array([[0, 1, 2], [2, 0, 1]]))
    assert_array_equal(candidates.terms[1], terms[0, [2, 0, 1]])
    candidates.align_modes(problem, candidates.modes[0].clone())
    for array in candidates.arrays:
        assert_array_equal(array[0], array[1])


def test_active_set_writes_each_candidate_back_to_its_index():
    population = build_population(np.ones((4, 1, 1, 1), bool), np.zeros((4, 5), int))
    active = ActiveSet(population)
    for cost, mask in enumerate(([True, False, True, True], [True, False, True], [False, True])):
        active.candidates.cost.fill_(cost)
        active.retain(np.array(mask))
    active.candidates.cost.fill_(3)
    active.write_back()
    assert population.cost.tolist() == [2, 0, 1, 3]


def test_batched_em_cost_is_each_models_penalized_likelihood(rng):
    data = simulate_example_1(0, 400)
    strategy = build_strategy(data.y, data.u, initial_probs=[0.5, 0.5])
    problem, likelihood = strategy.problem, strategy.likelihood
    flips = rng.random((3, 400)) < [[0.0], [0.2], [0.4]]
    candidates = build_population(np.ones((3, 2, 1, 3), bool), data.modes ^ flips)
    likelihood.update_transition(candidates, count_transitions(problem, candidates.modes))
    likelihood.update_equations(candidates, count_occupancy(problem, candidates.modes))
    refine_candidates(likelihood, candidates, min_iterations=np.array([1, 3, 6]))
    for index in range(3):
        candidate = candidates[index : index + 1]
        expected = candidate.build_model(problem).log_likelihood(data.y, u=data.u)
        assert strategy.compute_log_likelihood(candidate) == pytest.approx(expected)
