"""`Search.published` against direct implementations of Bianchi et al. (2020)."""

from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from support import problems

import switchid as si
from switchid.narx.search.bianchi import estimate_transition_costs
from switchid.narx.search.least_squares import (
    PackedTerms,
    compute_ridge_variances,
    estimate_ridge_coefficients,
)
from switchid.narx.search.population import count_occupancy
from switchid.narx.search.result import predict_recursively
from switchid.narx.search.structure_distribution import StructureDistribution
from tests.narx.search.builders import build_population, build_strategy

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")

TAU, SWITCH_PROBABILITY = 0.024, 0.025


def compute_equation_22(n_modes):
    stay_probability = 1 - (n_modes - 1) * SWITCH_PROBABILITY
    return -TAU * np.log(np.where(np.eye(n_modes), stay_probability, SWITCH_PROBABILITY))


def compute_equation_19(has_element, scores):
    """For each element: the mean score of the candidates with it, minus that of the others."""
    differences = [
        scores[mask].mean() - scores[~mask].mean() if 0 < mask.sum() < len(mask) else 0.0
        for mask in has_element.reshape(len(has_element), -1).T
    ]
    return np.reshape(differences, has_element.shape[1:])


def compute_equation_14(modes, previous_costs):
    """Computed in the paper's index order, (i, j) for j to i, and transposed at the end."""
    n_modes, transitions = len(previous_costs), list(zip(modes[1:], modes[:-1]))
    costs = np.empty((n_modes, n_modes))
    for i, j in product(range(n_modes), repeat=2):
        joint = (1 + transitions.count((i, j))) / (len(modes) + n_modes**2)
        marginal = (1 + sum(modes[:-1] == j)) / (len(modes) + n_modes)
        costs[i, j] = -np.log(joint / marginal)
    return (previous_costs.T.sum(1, keepdims=True) * costs / costs.sum(1, keepdims=True)).T


def build_published_strategy(y, u, n_modes=2, **options):
    search = si.Search.published(TAU, SWITCH_PROBABILITY, population=4, **options)
    return build_strategy(y, u, n_modes, search=search)


def build_regressors(y, u):
    return np.c_[np.ones(len(y)), y, u][:-1]


def enumerate_sequences(losses, costs):
    """Return every mode sequence for (K, T) losses, and the cost of each."""
    sequences = np.array(list(product(range(len(losses)), repeat=losses.shape[1])))
    total_losses = losses[sequences, np.arange(losses.shape[1])].sum(1)
    return sequences, total_losses + costs[sequences[:, :-1], sequences[:, 1:]].sum(1)


def test_update_equals_equations_16_to_21(rng):
    strategy = build_published_strategy(rng.normal(size=60), rng.normal(size=60), n_modes=3)
    strategy.cost_scale = None
    terms, modes = rng.random((30, 3, 1, 3)) < 0.4, rng.integers(3, size=(30, 60))
    terms[:, 0, 0, 0], terms[:, 1, 0, 0] = True, False  # (19) is undefined for these
    modes[:, 0], modes[:, 1] = 2, modes[:, 1] % 2
    candidates, cost = build_population(terms, modes), rng.uniform(20, 60, 30)
    candidates.arrays.cost[:] = cost
    distribution = StructureDistribution((3, 1, 3), 60, 0.4)
    strategy.update_distribution(distribution, candidates, candidates.select_best())

    scores = np.exp(-0.01 * cost)
    step_size = 1 / (10 * (scores.max() - scores.mean()) + 0.1)
    term_probs = 0.4 + step_size * compute_equation_19(terms, scores)
    mode_probs = 1 / 3 + step_size * compute_equation_19(modes[..., None] == np.arange(3), scores)
    assert np.abs(term_probs - 0.4).max() > 0.02
    assert_allclose(distribution.terms.probs, term_probs, atol=1e-12)
    assert_allclose(distribution.modes.probs, mode_probs / mode_probs.sum(1)[:, None], atol=1e-12)


def test_dynamic_programming_equals_enumeration(rng):
    strategy = build_published_strategy(rng.normal(size=40), rng.normal(size=40), n_modes=3)
    strategy.costs = rng.random((3, 3))
    # Mode 0 is forced after the first 7 samples.
    losses = np.tile(np.array([[0.0], [1e3], [1e3]]), (20, 1, 40))
    losses[..., :7] = rng.random((20, 3, 7))
    for loss, modes, score in zip(losses, *strategy.assign_modes(torch.from_numpy(-losses))):
        sequences, costs = enumerate_sequences(loss[:, :8], strategy.costs)
        assert modes[:8].tolist() == sequences[costs.argmin()].tolist()
        assert -score.item() == pytest.approx(costs.min() + 32 * strategy.costs[0, 0])


def test_ridge_regression_and_t_test_equal_equations_11_5_and_6(rng):
    u = rng.normal(size=80)
    y = 0.4 * np.roll(u, 1) + 0.6 + rng.normal(size=80)
    strategy = build_published_strategy(y, u, ridge=3.0, alpha=0.1)
    terms, modes = rng.random((200, 2, 1, 3)) < 0.7, rng.integers(2, size=(200, 80))
    problem, candidates = strategy.problem, build_population(terms, modes)
    packed = PackedTerms.from_mask(terms)
    coefficients, variances = (
        packed.unpack_values(function(problem, packed, candidates.modes, 3.0), 3).numpy()
        for function in (estimate_ridge_coefficients, compute_ridge_variances)
    )
    occupancy = torch.from_numpy(count_occupancy(problem, candidates.modes))
    is_significant = strategy.find_significant_terms(candidates, occupancy).numpy()
    assert 0.2 < is_significant[terms].mean() < 0.8
    assert not is_significant[~terms].any()
    for candidate, mode in product(range(200), range(2)):
        sample_mask, term_mask = modes[candidate, 1:] == mode, terms[candidate, mode, 0]
        x, target = build_regressors(y, u)[sample_mask][:, term_mask], y[1:][sample_mask]
        inverse = np.linalg.inv(x.T @ x + 3.0 * np.eye(x.shape[1]))
        solution, variance = inverse @ x.T @ target, np.diag(inverse @ x.T @ x @ inverse)
        dof, index = len(x) - x.shape[1], (candidate, mode, 0, term_mask)
        z = solution / np.sqrt(((target - x @ solution) ** 2).sum() / dof * variance)
        assert_allclose(coefficients[index], solution, atol=1e-10)
        assert_allclose(variances[index], variance)
        assert is_significant[index].tolist() == (np.abs(z) > stats.t.ppf(0.95, dof)).tolist()


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_result_is_the_ridge_solution_with_cost_3(n_outputs):
    problem = problems.simulate_example_1(0, 300)
    y = np.c_[problem.y, np.cos(3 * np.roll(problem.u, 1))][:, :n_outputs]
    search = si.Search.published(TAU, SWITCH_PROBABILITY, population=10, ridge=0.5)
    fit = si.fit_narx(y, u=problem.u, lags=1, select=False, search=search, progress=False)
    cost = compute_equation_22(2)[fit.modes[:-1], fit.modes[1:]].sum()
    for mode, equations in enumerate(fit.model.coefficients):
        sample_mask = fit.modes[1:] == mode
        x, target = build_regressors(y, problem.u)[sample_mask], y[1:][sample_mask]
        solution = np.linalg.solve(x.T @ x + 0.5 * np.eye(x.shape[1]), x.T @ target)
        cost += ((target - x @ solution) ** 2).sum() + 0.5 * (solution**2).sum()
        by_output = [equations] if n_outputs == 1 else equations.values()
        assert_allclose([[*each.values()] for each in by_output], solution.T, atol=1e-9)
    assert fit.history.cost.iloc[-1] == pytest.approx(cost)
    assert fit.history.cost.is_monotonic_decreasing
    assert_allclose(fit.structure.transition_costs, compute_equation_22(2))


def test_recursive_prediction_equals_enumeration(rng):
    gains = np.array([-1.0, 0.2, 1.0])
    transition = problems.make_sticky_transition(3, 0.9)
    model = si.NarxModel([{"u[t]": gain} for gain in gains], 1.0, transition)
    for _ in range(20):
        u, y, costs = rng.normal(size=6), rng.normal(size=6), rng.random((3, 3))
        result, losses = predict_recursively(model, costs, y, u), (y - np.outer(gains, u)) ** 2
        sequences, totals = enumerate_sequences(losses, costs)
        assert result.modes.tolist() == sequences[totals.argmin()].tolist()
        for t in range(1, 6):
            past_losses = np.c_[losses[:, :t], np.zeros(3)]  # y[t] is not observed yet
            sequences, totals = enumerate_sequences(past_losses, costs)
            assert result.predicted_modes[t] == sequences[totals.argmin(), -1]
        assert_allclose(result.prediction, gains[result.predicted_modes] * u)


def test_cost_update_equals_equation_14(rng):
    modes, previous_costs = rng.choice(3, 200, p=[0.6, 0.3, 0.1]), rng.random((3, 3))
    counts = np.bincount(3 * modes[:-1] + modes[1:]).reshape(3, 3)
    costs, _ = estimate_transition_costs(counts, previous_costs)
    assert_allclose(costs, compute_equation_14(modes, previous_costs))


def test_estimated_costs_follow_the_fitted_mode_order(rng):
    # The dwell times are 30 and 10 samples, whereas (22) assumes equal ones.
    modes, u = np.arange(400) % 40 // 30, rng.uniform(1, 2, 400)
    y = (2 * modes - 1) * u + rng.normal(0, 0.1, 400)
    search = si.Search.published(TAU, SWITCH_PROBABILITY, population=20, cost_updates=1)
    fit = si.fit_narx(y, u=u, terms=["u[t]"], search=search, progress=False)
    assert fit.modes.tolist() == modes.tolist()
    expected = compute_equation_14(modes, compute_equation_22(2))
    assert_allclose(fit.structure.transition_costs, expected)


@pytest.fixture(scope="module")
def example_1():
    problem = problems.simulate_example_1(1001)
    search = si.Search.published(TAU, SWITCH_PROBABILITY)
    fit = si.fit_narx(problem.y, u=problem.u, **problem.settings, search=search, progress=False)
    return problem, fit


def test_example_1_is_identified(example_1):
    problem, fit = example_1
    accuracy = si.metrics.mode_accuracy(problem.modes, fit.modes)
    assert all(problem.check_terms(fit))
    assert accuracy > problem.compute_true_accuracy() - 0.01


def test_final_distribution_has_the_models_mode_order(example_1):
    problem, fit = example_1
    structure = fit.structure
    # The best candidate may come from an early generation, so its terms need not be the likeliest.
    terms = np.array([np.isin(structure.candidates, [*each]) for each in fit.model.coefficients])
    probs = structure.terms.probs.numpy()
    assert probs[terms].sum() > probs[terms[::-1]].sum()
    # Two near-optimal decodings differ in at most the sum of their error rates.
    disagreement = np.mean(structure.modes.probs.argmax(1).numpy() != fit.modes)
    assert disagreement < 2 * (1 - problem.compute_true_accuracy())
    assert 100 < structure.n_sequences <= 100 * structure.n_generations


def test_structure_predict_reproduces_the_fitted_modes(example_1):
    problem, fit = example_1
    assert np.mean(fit.structure.predict(problem.y, u=problem.u).modes == fit.modes) > 0.995


@pytest.mark.slow
def test_similar_modes_of_example_2_are_separated():
    problem = problems.simulate_example_2(1001)
    search = si.Search.published(0.5, 0.01)
    fit = si.fit_narx(problem.y, u=problem.u, **problem.settings, search=search, progress=False)
    assert si.metrics.mode_accuracy(problem.modes, fit.modes) > 0.97


def test_labels_and_forbidden_transitions_are_respected():
    problem, labels = problems.simulate_example_2(0, 400), np.full(400, -1)
    labels[[50, 150, 250, 350]] = range(4)
    allowed = (np.eye(4) + np.roll(np.eye(4), 1, axis=1)) > 0
    search = si.Search.published(0.5, 0.01, population=10)
    options = {"labels": labels, "allowed_transitions": allowed, "select": False}
    fit = si.fit_narx(problem.y, u=problem.u, n_modes=4, lags=2, search=search, **options)
    assert fit.modes[labels >= 0].tolist() == [0, 1, 2, 3]
    assert allowed[fit.modes[:-1], fit.modes[1:]].all()


def test_infeasible_switch_probability_is_rejected(rng):
    with pytest.raises(si.InputError, match=r"under 0\.5; got 0\.6"):
        si.fit_narx(rng.normal(size=200), n_modes=3, search=si.Search.published(1.0, 0.6))
