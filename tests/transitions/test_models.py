"""The contract of `TransitionModel`, for each implementation, against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.logistic import LogisticTransitions
from switchid.transitions.statistics import TransitionStatistics

OFFSETS = np.array([0, 40, 120])
CONSTRAINTS = {
    "stationary": {},
    "fixed_initial": {"initial_probs": [0.2, 0.5, 0.3]},
    "learned_initial": {"initial_probs": "learn"},
    "forbidden": {"allowed": [[1, 1, 0], [0, 1, 1], [1, 0, 1]]},
    "absorbing": {"allowed": [[1, 1, 1], [0, 1, 1], [0, 0, 1]]},
}


class Case:
    """A transition model with its features, and the log-likelihoods of 120 samples."""

    def __init__(self, kind, constraint_name, rng):
        constraints = TransitionConstraints.from_arguments(3, **CONSTRAINTS[constraint_name])
        self.model = ConstantTransitions.from_counts(constraints, rng.random((3, 3)) + np.eye(3))
        self.log_likelihoods, self.features = 2 * rng.standard_normal((3, 120)), None
        if kind == "logistic":
            values = [[100.0], [0.0]] + [[3.0], [0.1]] * rng.standard_normal((2, 120))
            self.features = TransitionFeatures.from_values(values, OFFSETS)
            model = LogisticTransitions.from_model(self.model, ("a", "b"), self.features.centers)
            logits = model.compute_logits(self.features) + rng.standard_normal((3, 3, 3))
            self.model = model.replace_logits(logits, self.features)

    def run_e_step(self, model, order=slice(None)):
        chain = model.build_chain(None if self.features is None else self.features.values)
        table = self.log_likelihoods[order].copy()
        probs, counts, log_likelihood = chain.run_forward_backward(table, OFFSETS)
        return TransitionStatistics.from_posterior(probs, counts, OFFSETS), log_likelihood


@pytest.fixture(params=[(kind, name) for kind in ("constant", "logistic") for name in CONSTRAINTS])
def case(request, rng):
    return Case(*request.param, rng)


def test_score_equals_finite_differences(case, rng):
    model, features = case.model, case.features
    logits = model.compute_logits(features)
    direction = 1e-6 * rng.standard_normal(logits.shape)
    upper, lower = (
        case.run_e_step(model.replace_logits(logits + sign * direction, features))[1]
        for sign in (1, -1)
    )
    score = model.compute_score(case.run_e_step(model)[0], features)
    assert np.vdot(score, direction) == pytest.approx((upper - lower) / 2, rel=1e-5)


def test_em_objective_is_nondecreasing_and_constraints_hold(case):
    model, objectives = case.model, []
    for _ in range(8):
        statistics, log_likelihood = case.run_e_step(model)
        objectives.append(log_likelihood + model.compute_log_prior(case.features))
        model = model.maximize(statistics, case.features)
    assert np.diff(objectives).min() > -1e-9 and objectives[-1] > objectives[0] + 1
    assert_allclose(model.transition > 0, case.model.constraints.allowed)


def test_permutation_preserves_the_likelihood(case):
    order = np.array([2, 0, 1])
    permuted = case.model.permute_modes(order)
    assert case.run_e_step(permuted, order)[1] == pytest.approx(case.run_e_step(case.model)[1])
    assert_allclose(permuted.transition > 0, permuted.constraints.allowed)


def test_m_step_reaches_the_maximum_under_a_stationary_first_mode():
    counts, initial_counts = np.array([[499.0, 1.0], [0.0, 499.0]]), np.array([1.0, 0.0])

    def compute_objective(exit_probs):
        a, b = exit_probs
        return np.sum(counts * np.log([[1 - a, a], [b, 1 - b]])) + np.log(b / (a + b))

    best = minimize(lambda x: -compute_objective(np.exp(x)), [-6, -6], method="Nelder-Mead")
    model = ConstantTransitions.from_matrix(np.full((2, 2), 0.5))
    found = model.maximize(TransitionStatistics(counts[None], initial_counts)).transition
    assert compute_objective([found[0, 1], found[1, 0]]) > -best.fun - 0.01
