"""The stopping rule of exact EM."""

import numpy as np
import pytest

from switchid.fitting.em import EMProblem, StopReason, run_em


class ScriptedProblem(EMProblem):
    """The parameter is the iteration number, and the objectives are given."""

    def __init__(self, objectives):
        self.objectives = objectives

    def run_e_step(self, parameters):
        return None, self.objectives[parameters]

    def run_m_step(self, statistics, parameters):
        return parameters + 1

    def build_model(self, parameters):
        return parameters


@pytest.mark.parametrize("last", [-3.0, np.nan])
def test_a_decrease_is_discarded_and_is_not_convergence(last):
    result = run_em(ScriptedProblem([-9.0, -2.0, -1.0, last]), 0)
    assert not result.converged and result.stop_reason is StopReason.LIKELIHOOD_DECREASED
    assert (result.parameters, result.log_likelihood) == (2, -1.0)


@pytest.mark.parametrize("rate", [0.3, 0.98])
def test_linear_convergence_stops_within_the_tolerance_of_the_limit(rate):
    result = run_em(ScriptedProblem(-10 * rate ** np.arange(1001)), 0, tolerance=1e-3)
    assert result.converged and -1e-3 < result.log_likelihood < -1e-5
