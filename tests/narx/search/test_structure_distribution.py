"""The distribution over structures, and its role in the search."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.problems import simulate_example_1

import switchid as si
from switchid.narx.search import default
from switchid.narx.search.population import MODE_TENSOR_DTYPE
from switchid.narx.search.structure_distribution import StructureDistribution, Structures

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")


def test_natural_gradient_moves_toward_the_weighted_frequencies(rng):
    distribution, weights = StructureDistribution((3, 1, 4), 10, 0.2), rng.dirichlet(np.ones(5))
    structures = distribution.sample_structures(5, rng)
    distribution.apply_natural_gradient(structures, torch.from_numpy(weights), 0.7)
    term_frequencies = np.tensordot(weights, structures.terms.numpy(), 1)
    mode_frequencies = np.tensordot(weights, np.eye(3)[structures.modes.numpy()], 1)
    assert_allclose(distribution.terms.probs, 0.3 * 0.2 + 0.7 * term_frequencies)
    assert_allclose(distribution.modes.probs, 0.3 / 3 + 0.7 * mode_frequencies)


def test_large_step_keeps_probabilities_inside_the_unit_interval():
    distribution = StructureDistribution((2, 1, 1), 1, 0.5)
    terms = torch.eye(2, dtype=torch.bool)[..., None, None]
    modes = torch.tensor([[0], [1]], dtype=MODE_TENSOR_DTYPE)
    scores = torch.tensor([1.0, 0.0], dtype=torch.float64)
    distribution.apply_published_gradient(Structures(terms, modes), scores, 10.0)
    for probs in (distribution.terms.probs.ravel(), distribution.modes.probs.ravel()):
        assert 0.99 < probs[0] < 1
        assert 0 < probs[1] < 0.01


def test_sampling_leaves_the_global_generator_unchanged(rng):
    state = torch.get_rng_state()
    StructureDistribution((2, 1, 3), 10, 0.5).sample_structures(4, rng)
    assert torch.equal(state, torch.get_rng_state())


def replace_draws(monkeypatch, family, value):
    """Make every draw of a Pyro `family` equal `value`."""

    def sample_constant(self, sample_shape=()):
        return torch.as_tensor(value).expand(*sample_shape, *self.batch_shape)

    monkeypatch.setattr(family, "sample", sample_constant)


@pytest.mark.parametrize("mask", [[0, 1, 0], [0, 0, 1]])
def test_published_search_can_only_select_terms_that_pyro_draws(monkeypatch, mask):
    problem = simulate_example_1(0, 500)
    replace_draws(monkeypatch, dist.Bernoulli, mask)
    search = si.Search.published(0.024, 0.025, population=5, generations=2)
    fit = si.fit_narx(problem.y, u=problem.u, lags=1, search=search)
    assert set().union(*fit.model.coefficients) == {fit.structure.candidates[mask.index(1)]}


def test_default_search_fits_the_structures_that_pyro_draws(monkeypatch):
    problem, fitted = simulate_example_1(0, 1100), []
    drawn = {dist.Bernoulli: [], dist.Categorical: []}
    for family, draws in drawn.items():

        def record_draw(self, sample_shape, sample=family.sample, draws=draws):
            draws.append(sample(self, sample_shape))
            return draws[-1].clone()

        monkeypatch.setattr(family, "sample", record_draw)
    run_coordinate_descent = default.run_coordinate_descent

    def record_candidates(likelihood, population, *arguments):
        fitted.append(population[np.arange(len(population))])
        run_coordinate_descent(likelihood, population, *arguments)

    monkeypatch.setattr(default, "run_coordinate_descent", record_candidates)
    search = si.Search(generations=3, restart=False)
    si.fit_narx(problem.y, u=problem.u, **problem.settings, search=search)
    assert len(fitted) == 3
    assert_array_equal(torch.cat([each.terms for each in fitted]), torch.cat(drawn[dist.Bernoulli]))
    # The first generation takes its modes from windows.
    modes = torch.cat([each.modes for each in fitted[1:]])
    assert_array_equal(modes, torch.cat(drawn[dist.Categorical]))


@pytest.fixture(scope="module")
def fit():
    problem = simulate_example_1(0)
    return si.fit_narx(problem.y, u=problem.u, **problem.settings)


def test_final_distribution_concentrates_on_the_fitted_structure(fit):
    terms, modes, candidates = fit.structure.terms, fit.structure.modes, fit.structure.candidates
    assert isinstance(terms, dist.Bernoulli) and terms.batch_shape == (2, 28)
    assert isinstance(modes, dist.Categorical) and modes.batch_shape == (2000,)
    for probs, equation in zip(terms.probs, fit.model.coefficients):
        assert {term for term, prob in zip(candidates, probs) if prob > 0.5} == set(equation)
    assert np.mean(modes.probs.argmax(1).numpy() == fit.modes) > 0.98


def test_final_distribution_supports_autograd(fit):
    scale = torch.ones((), requires_grad=True)
    for distribution in (fit.structure.terms, fit.structure.modes):
        (gradient,) = torch.autograd.grad((scale * distribution.logits).sum(), scale)
        assert gradient.item() == pytest.approx(distribution.logits.sum().item(), rel=1e-5)


def test_history_records_every_generation(fit):
    assert {"log_likelihood", "step_size", "share/0", "inclusion/1/u[t-1]"} <= set(fit.history)
    assert len(fit.history) == fit.n_iterations
