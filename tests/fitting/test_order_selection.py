"""A range of `n_modes` picks the true number. experiments/model_choice.py runs many more seeds."""

import numpy as np
import pytest
from model_choice import CASES, run_trial
from support.problems import simulate_example_1

import switchid as si


@pytest.mark.parametrize("case", CASES)
def test_a_range_picks_the_true_number_of_modes(case):
    assert [run_trial(case, seed)["chosen"] for seed in range(2)] == [CASES[case][2]] * 2


def test_the_comparison_holds_each_size_as_if_fitted_alone():
    problem = simulate_example_1(0, 600)
    data = {"y": problem.y, "u": problem.u, "lags": 2, "degree": 2}
    fit = si.fit_narx(**data, n_modes=range(1, 4))
    table, alone = fit.comparison.set_index("n_modes"), si.fit_narx(**data, n_modes=2)
    assert table["chosen"].to_dict() == {1: False, 2: True, 3: False}
    assert fit.model.coefficients == alone.model.coefficients
    assert table["log_likelihood"][2] == pytest.approx(
        alone.model.log_likelihood(problem.y, u=problem.u)
    )
    penalty = table["n_parameters"] * np.log(598)
    np.testing.assert_allclose(table["bic"], penalty - 2 * table["log_likelihood"])
    assert table["score"].idxmin() == 2


@pytest.mark.filterwarnings("ignore::switchid.FitWarning")
def test_a_mode_of_a_few_extreme_samples_is_not_chosen(rng):
    y = rng.standard_normal(300)
    y[[40, 150, 260]] = 7.0
    table = si.fit_narx(y, lags=0, n_modes=[1, 2]).comparison
    assert table["bic"][1] < table["bic"][0]
    assert table["degenerate"].tolist() == [False, True]
    assert table["chosen"].tolist() == [True, False]
