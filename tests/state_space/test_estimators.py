"""The M-step, L-BFGS, subspace identification and basis alignment, given the mode sequence."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.problems import simulate_random_state_space

import switchid as si
from switchid.inference.kalman import smooth_path
from switchid.inference.observations import LinearSystem
from switchid.state_space.basis_alignment import SwitchStatistics, apply_similarity_transform
from switchid.state_space.quasi_newton import compute_penalty, optimize_lbfgs
from switchid.state_space.refinement import prepare_estimate
from switchid.state_space.scaling import Scaling
from switchid.state_space.subspace import identify_subspace_model
from tests.state_space.systems import build_scaled_problem
from tests.support.linear_oracles import sample_matrices

pytestmark = pytest.mark.filterwarnings("error")


def test_likelihood_is_invariant_to_units_and_state_basis(problem, rng):
    scaled, parameters = build_scaled_problem(problem.model, problem.y, problem.u)
    transform = np.vstack([rng.standard_normal((2, 3)), [0, 0, 1]])
    system = apply_similarity_transform(parameters.system, np.tile(transform, (3, 1, 1)))
    transformed = scaled.build_model(replace(parameters, system=system))
    expected = problem.model.log_likelihood(problem.y, u=problem.u)
    assert_allclose(transformed.log_likelihood(problem.y, u=problem.u), expected)
    assert si.metrics.h2_error(problem.model, transformed).max() < 1e-6


def test_m_step_is_least_squares_when_the_states_are_observed(rng):
    observed = {"C": np.eye(2), "R": 1e-9 * np.eye(2), "D": None, "output_offset": None}
    model, u = si.StateSpaceModel(**sample_matrices(rng, 1, p=2) | observed), rng.normal(size=200)
    y, identity = model.simulate(u=u).y, Scaling(np.zeros(2), np.ones(2), np.zeros(1), np.ones(1))
    scaled, parameters = build_scaled_problem(model, y, u, identity)
    system = scaled.run_m_step(scaled.run_e_step(parameters)[0], parameters).system
    x = np.column_stack([y, u, np.ones(200)])[:-1]
    expected = np.linalg.lstsq(x, y[1:])[0].T
    assert_allclose(system.dynamics_matrix[0], expected, atol=1e-5)
    assert_allclose(system.Q[0], np.cov((y[1:] - x @ expected.T).T, bias=True), atol=1e-5)


def test_penalty_gradient_matches_finite_differences(model, rng):
    step = LinearSystem(*(1e-6 * rng.standard_normal(part.shape) for part in model.system))
    step = step._replace(Q=step.Q + step.Q.mT)
    upper, lower = (
        compute_penalty(LinearSystem(*(x + sign * dx for x, dx in zip(model.system, step)))).value
        for sign in (1, -1)
    )
    penalty = compute_penalty(model.system)
    expected = np.vdot(penalty.Q_gradient, step.Q[:-1]) + np.vdot(penalty.R_gradient, step.R)
    assert_allclose((upper - lower) / 2, expected, rtol=1e-5)


def test_lbfgs_maximizes_the_mean_over_mode_sequences(problem):
    scaled, parameters = build_scaled_problem(problem.model, problem.y, problem.u)
    paths = [problem.modes, np.roll(problem.modes, 1)]

    def compute_objective(system):
        values = [smooth_path(system, scaled.observations, path).log_likelihood for path in paths]
        return np.mean(values) - compute_penalty(system).value

    joint, single = (
        optimize_lbfgs(parameters.system, scaled.observations, each, 60, True)
        for each in (paths, paths[:1])
    )
    assert_allclose(joint.objective, compute_objective(joint.system))
    assert joint.objective > compute_objective(single.system) + 1


def test_subspace_identification_recovers_noiseless_poles(problem):
    y = problem.model.simulate(u=problem.u, modes=problem.modes, noise=False).y
    scaled, _ = build_scaled_problem(problem.model, y, problem.u)
    system = identify_subspace_model(scaled.observations, problem.modes, 2, 2, True)
    poles = np.linalg.eigvals(system.dynamics_matrix[:-1, :, :2])
    expected = np.linalg.eigvals(problem.model.A.numpy())
    assert_allclose(np.sort_complex(poles), np.sort_complex(expected), atol=0.02)


@pytest.mark.parametrize("outgoing", [True, False])
def test_alignment_undoes_a_reflected_basis(outgoing):
    problem = simulate_random_state_space(2, 6000, n_modes=2)
    scaled, parameters = build_scaled_problem(problem.model, problem.y, problem.u)
    true = prepare_estimate(scaled, parameters).system
    reflection = np.array([np.eye(3), [[0.0, 1.3, 0.5], [0.8, 0.0, 0.0], [0.0, 0.0, 1.0]]])
    reflected = apply_similarity_transform(true, reflection)
    switches = SwitchStatistics.from_path(reflected, scaled.observations, problem.modes)
    transforms = np.tile(np.eye(3), (2, 1, 1))
    is_aligned = np.array([True, False])
    transforms[1] = switches.estimate_transform(transforms, 1, is_aligned, outgoing, True)
    best, before, after = (
        smooth_path(system, scaled.observations, problem.modes).log_likelihood
        for system in (true, reflected, apply_similarity_transform(reflected, transforms))
    )
    assert np.linalg.det(transforms[1]) < 0
    assert best - after < 0.2 * (best - before)
