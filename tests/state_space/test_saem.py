"""The SAEM that `fit_state_space` and `fit` share."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
from custom_recovery import build_free_model, compare_fits, simulate_comparison_problem
from numpy.testing import assert_array_equal
from pyro.infer import MCMC
from support.problems import simulate_random_state_space

import switchid as si
from switchid.distributions.mode_sweep import ModeSweep
from switchid.fitting.em import SCHEDULE, SAEMProblem, run_em
from switchid.state_space.saem import StateSpaceParameters, trace_problem
from switchid.transitions.constant import ConstantTransitions
from tests.state_space.systems import build_scaled_problem


class WhiteNoiseProblem(SAEMProblem):
    """The parameter is the iteration index, and the statistics are 500 standard normal draws."""

    def __init__(self, slope, rng):
        self.slope, self.rng = slope, rng

    def run_e_step(self, iteration):
        return self.rng.standard_normal(500), 0.0

    def run_m_step(self, statistics, iteration):
        return iteration + 1

    def average_statistics(self, old, new, step):
        return (1 - step) * old + step * new

    def estimate_log_likelihood(self, iteration):
        return self.slope * iteration + self.rng.standard_normal(), 1.0

    def build_model(self, iteration):
        return None


@pytest.mark.parametrize(("slope", "converges"), [(0.0, True), (1.0, False)])
def test_saem_converges_only_on_a_plateau(rng, slope, converges):
    result = run_em(WhiteNoiseProblem(slope, rng), 0, 400)
    assert (result.converged, result.standard_error) == (converges, 1.0)
    assert (result.n_iterations < 400) == converges


def test_saem_averages_its_last_iterations_at_the_iteration_limit(rng):
    statistics, variance = run_em(WhiteNoiseProblem(1.0, rng), 0, 400).statistics, 1.0
    for step in np.arange(2, 102) ** -SCHEDULE.decay:
        variance = (1 - step) ** 2 * variance + step**2
    assert abs(np.mean(statistics**2) / variance - 1) < 4 * np.sqrt(2 / 500)


def test_saem_exceeds_the_true_likelihood_from_a_perturbed_model():
    problem = simulate_random_state_space(3, 1000)
    scaled, true = build_scaled_problem(problem.model, problem.y, problem.u)
    dynamics, R = 0.7 * true.system.dynamics_matrix, 5 * true.system.R
    initial = StateSpaceParameters(
        true.system._replace(dynamics_matrix=dynamics, R=R),
        ConstantTransitions.from_matrix(np.full((3, 3), 1 / 3)),
        [np.zeros(1000, dtype=np.int64)],
    )
    result, expected = run_em(scaled, initial), scaled.estimate_log_likelihood(true)[0]
    assert scaled.estimate_log_likelihood(initial)[0] + 500 < expected < result.log_likelihood
    assert result.converged


def test_saem_takes_its_system_chain_and_data_from_the_pyro_trace(problem, monkeypatch):
    def run_other_model(self, u, y):
        chain = si.MarkovChain([[0.5, 0.5], [0.25, 0.75]], len(u))
        matrices = {"A": 0 * self.A, "C": self.C, "Q": self.Q, "R": self.R}
        pyro.sample("y", si.SwitchingLinear(pyro.sample("modes", chain), 2 * u, **matrices), obs=-y)

    scaled, parameters = build_scaled_problem(problem.model, problem.y, problem.u)
    monkeypatch.setattr(si.StateSpaceModel, "__call__", run_other_model)
    traced, initial = trace_problem(scaled.dataset, scaled.context, parameters, problem.modes)
    assert not initial.system.dynamics_matrix.any()
    assert initial.transitions.transition[1, 0] == pytest.approx(0.25)
    assert_array_equal(traced.observations.y, -scaled.dataset.y)
    assert_array_equal(traced.observations.u, 2 * scaled.dataset.u)


@pytest.mark.filterwarnings("ignore::switchid.FitWarning")
def test_both_fits_and_cpfas_apply_the_same_sweep(problem, pyro_sandbox, monkeypatch):
    class SweepCalled(BaseException):
        pass

    def raise_sweep_called(*_):
        raise SweepCalled

    y, u, model = problem.y, problem.u, problem.model
    scaled, parameters = build_scaled_problem(model, y, u)
    monkeypatch.setattr(ModeSweep, "sample_path", raise_sweep_called)
    for run in (
        lambda: run_em(scaled, replace(parameters, reference_paths=[problem.modes])),
        lambda: si.fit(build_free_model(model), y, u=u, init={}),
        lambda: MCMC(si.CPFAS(model), num_samples=1, disable_progbar=True).run(u, y),
    ):
        with pytest.raises(SweepCalled):
            run()


def test_fit_and_fit_state_space_reach_the_same_likelihood(pyro_sandbox):
    """The systematic difference is below two standard errors of one pair of fits, either way."""
    results = [compare_fits(*simulate_comparison_problem(seed)) for seed in range(3)]
    differences = [result["fit"] - result["fit_state_space"] for result in results]
    standard_error = np.sqrt(np.mean([result["standard_error"] ** 2 for result in results]))
    assert abs(np.mean(differences)) < 2 * standard_error
    assert all(result["fit_state_space"] > result["truth"] for result in results)
