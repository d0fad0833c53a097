"""`fit_state_space` from a given initial estimate."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.problems import simulate_random_state_space

import switchid as si
from tests.state_space.systems import build_maneuvering_target, build_resonators, replace_fields

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::switchid.FitWarning")


def compute_increase(init, y, u, **options):
    fit = si.fit_state_space(y, u=u, init=init, **options)
    return fit.log_likelihood - init.log_likelihood(y, u=u)


@pytest.mark.parametrize("seed", range(6))
def test_no_fit_ends_below_its_init(seed):
    """The init is the true model, and then the result of the fit, which is near the maximum."""
    rng = np.random.default_rng(seed)
    n_modes, n_states = 1 + seed % 3, int(rng.integers(1, 4))
    problem = simulate_random_state_space(seed, int(rng.integers(100, 400)), n_modes, n_states)
    y, u, init = problem.y, problem.u, problem.model
    for max_iterations in (None, int(rng.integers(1, 30))):
        fit = si.fit_state_space(y, u=u, init=init, max_iterations=max_iterations)
        assert fit.log_likelihood >= init.log_likelihood(y, u=u) - 1e-6
        init = fit.model


@pytest.mark.parametrize("seed", range(3))
def test_fit_improves_on_the_true_resonators(seed):
    model, u = build_resonators(), np.random.default_rng(seed).standard_normal(2000)
    assert compute_increase(model, model.simulate(u=u, seed=seed).y, u) > 1


@pytest.mark.parametrize("seed", range(3))
def test_fit_does_not_end_below_the_true_maneuvering_target(seed):
    """The modes' Q differ by a factor of 1,000, so the shrinkage prior offsets the increase."""
    model = build_maneuvering_target()
    assert compute_increase(model, model.simulate(steps=1000, seed=seed).y, None) > -1e-6


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_init_with_no_state_noise_reaches_the_maximum_in_its_mode_order(
    problem, default_fit, order
):
    matrices = {name: getattr(problem.model, name)[order] for name in "ABCDR"}
    init = si.StateSpaceModel(**matrices, Q=np.zeros((2, 2)), transition=[[0.5, 0.5]] * 2)
    fit = si.fit_state_space(problem.y, u=problem.u, init=init)
    accuracy = np.mean(np.array(order)[fit.modes] == problem.modes)
    assert accuracy > problem.compute_true_accuracy() - 0.03
    assert fit.log_likelihood > default_fit.log_likelihood - 5


def test_zero_transitions_and_initial_probs_are_kept(problem):
    init = replace_fields(
        problem.model, transition=[[0.99, 0.01], [0, 1]], initial_probs=[0.75, 0.25]
    )
    y = init.simulate(u=problem.u, modes=np.arange(600) // 300).y
    model = si.fit_state_space(y, u=problem.u, init=init).model
    assert model.transition[1].tolist() == [0, 1]
    assert model.initial_probs.tolist() == [0.75, 0.25]


def test_arguments_override_the_form_of_init(problem):
    init = replace_fields(problem.model, output_offset=[0.1], initial_probs=[0.75, 0.25])
    options = {"offsets": False, "initial_probs": [0.5, 0.5], "max_iterations": 4}
    model = si.fit_state_space(problem.y, u=problem.u, init=init, **options).model
    assert not model.output_offset.any()
    assert_allclose(model.initial_probs, 0.5)


def test_sizes_that_differ_from_init_are_rejected(problem):
    with pytest.raises(si.InputError, match="init has 2 states"):
        si.fit_state_space(problem.y, u=problem.u, init=problem.model, n_states=3)
