"""`shared` and `diagonal`: the estimators, the choice of ties, and the tied initialization."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from support.plants import PLANTS
from support.problems import make_sticky_transition

import switchid as si
from switchid.inference.kalman import smooth_path
from switchid.state_space import m_step
from switchid.state_space.quasi_newton import compute_penalty
from switchid.state_space.refinement import fit_system
from switchid.state_space.ties import Ties
from tests.state_space.systems import build_scaled_problem, replace_fields

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")


@pytest.fixture(scope="module")
def plant():
    """Return a model with two sensors in which only B switches, with its record and input."""
    model = si.StateSpaceModel(
        A=[[0.8]],
        B=[[[1.0]], [[-0.5]]],
        C=[[1.0], [0.5]],
        Q=[[0.1]],
        R=np.diag([0.1, 0.3]),
        transition=make_sticky_transition(2, 0.97),
    )
    u = np.random.default_rng(0).standard_normal(600)
    return model, model.simulate(u=u, seed=0), u


def fit_labeled(record, u, **arguments):
    return si.fit_state_space(record.y, u=u, labels=record.modes, n_states=1, **arguments)


def test_m_step_solves_generalized_least_squares(problem):
    scaled, parameters = build_scaled_problem(problem.model, problem.y, problem.u)
    system = parameters.system._replace(R=parameters.system.R * [[[1.0]], [[9.0]]])
    state, output = m_step.compute_moments(
        system, smooth_path(system, scaled.observations, problem.modes, sums=True)
    )

    def build_matrices(point):
        return np.hstack((np.tile(point[:2], (2, 1)), point[2:].reshape(2, 2)))[:, None]

    def compute_loss(point):
        return (output.compute_scatter(build_matrices(point)) / system.R).sum() / len(problem.y)

    expected = build_matrices(minimize(compute_loss, np.zeros(6), tol=1e-10).x)
    updated = m_step.update_system(system, state, output, True, Ties(frozenset("C")))
    assert_allclose(updated.output_matrix, expected, atol=1e-5)


@pytest.mark.parametrize("shared", ["ACR", "BDQ"])
def test_lbfgs_reaches_a_fixed_point_of_the_constrained_m_step(plant, shared):
    model, record, u = plant
    scaled, parameters = build_scaled_problem(model, record.y, u)
    ties, path = Ties(frozenset(shared), True), record.modes.astype(np.int64)
    result = fit_system(scaled.replace_ties(ties), parameters.system, [path], 200)
    moments = m_step.compute_moments(result.system, result.posterior)
    updated = m_step.update_system(result.system, *moments, True, ties)
    before, after = (
        smooth_path(each, scaled.observations, path).log_likelihood - compute_penalty(each).value
        for each in (result.system, updated)
    )
    assert -1e-8 < after - before < 0.01


@pytest.mark.parametrize(
    ("shared", "diagonal", "count"), [([], [], 24), (["C", "R"], ["R"], 18), (["B"], ["R"], 21)]
)
def test_fit_has_exactly_the_given_ties(plant, shared, diagonal, count):
    _, record, u = plant
    fit = fit_labeled(record, u, shared=shared, diagonal=diagonal)
    assert Ties.from_system(fit.model.system) == Ties(frozenset(shared), bool(diagonal))
    assert fit.n_parameters == count + 2  # 13 per free mode, less 2 for the basis, and transitions
    assert fit.choices == {"switch_on": []}


def test_fit_chooses_the_true_ties(plant):
    _, record, u = plant
    fit = si.fit_state_space(record.y, u=u, n_states=1)
    assert fit.choices == {
        "shared": [*"ACDQR", "output_offset"],
        "diagonal": ["R"],
        "switch_on": [],
    }


def test_choices_reproduce_the_model_form(plant):
    fit = fit_labeled(*plant[1:])
    repeated = fit_labeled(*plant[1:], **fit.choices)
    assert Ties.from_system(repeated.model.system) == Ties.from_system(fit.model.system)
    assert_allclose(repeated.log_likelihood, fit.log_likelihood, atol=1.0)


def test_ties_of_init_are_released_where_the_data_reject_them(plant):
    model, _, u = plant
    truth = replace_fields(model, R=[[[0.1, 0.1], [0.1, 0.3]], [[1.0, 0.8], [0.8, 1.0]]])
    choices = fit_labeled(truth.simulate(u=u, seed=1), u, init=model).choices
    assert choices["diagonal"] == []
    assert {"A", "C"} <= set(choices["shared"]) <= {*"ACDQ", "output_offset"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shared": ["E"]}, "shared must be a list of names"),
        ({"shared": True}, "shared must be a list of names"),
        ({"diagonal": ["Q"]}, "diagonal must be a list of names"),
        ({"shared": ["A", "state_offset"]}, "'state_offset' only together with"),
    ],
)
def test_invalid_ties_are_rejected(plant, arguments, message):
    with pytest.raises(si.InputError, match=message):
        fit_labeled(*plant[1:], **arguments)


def test_shrinkage_weight_falls_for_covariances_that_differ():
    similar, different = (np.array([np.eye(2), np.diag([1.0, ratio])]) for ratio in (1.1, 1e3))
    assert m_step.compute_shrinkage(similar).weight == 10
    assert m_step.compute_shrinkage(different).weight < 1.0


@pytest.mark.parametrize(
    "name",
    [
        "resonators_band_limited",
        pytest.param("resonators_white", marks=pytest.mark.slow),
        pytest.param("filling", marks=pytest.mark.slow),
    ],
)
def test_default_fit_reaches_the_true_likelihood(name):
    problem = PLANTS[name](0)
    fit = si.fit_state_space(problem.y, u=problem.u, **problem.settings)
    assert fit.log_likelihood > problem.model.log_likelihood(problem.y, u=problem.u) - 3
