"""How often `fit_state_space` finds guards on a state that is seen only through sensor noise.

    python experiments/hidden_guard_accuracy.py --seeds 30 --out runs/hidden-guards

A fit is told only the numbers of modes and states. It must meet four criteria:

- modes: its accuracy is within 1 point of the true model's;
- features: it has guards, and they depend on the states alone;
- thresholds: for each true guard, a fitted boundary lies within 2% of the range of the weighted
  sum, at the samples where the true state crosses it. The bases are matched by regression;
- prediction: the RMSE of free runs on a new record is at most 1.1 times the true model's.
  A plant without inputs loses its phase, so its runs restart every 50 samples.

Every failure is listed.
"""

import time
import warnings

import numpy as np
from support.hidden_guards import HIDDEN_GUARD_PLANTS
from support.plant_study import run_plant_study

import switchid as si

TEST_SEED_OFFSET = 10**6
HISTORY_LENGTH = 50
CRITERIA = ["modes", "features", "thresholds", "prediction"]


def get_guard_planes(model):
    """Return (guards, states + 1) weights, whose product with (z, 1) is each guard's excess."""
    names = [f"state{index}[t-1]" for index in range(model.n_states)]
    return np.array(
        [
            [*(each.coefficients.get(name, 0.0) for name in names), -each.threshold]
            for each in model.guards
        ]
    )


def measure_threshold_error(problem, model):
    """Return the largest distance to a true boundary, in percent of the weighted sum's range."""
    true, fitted = (
        np.column_stack((each.smooth(problem.y, u=problem.u).states, np.ones(len(problem.y))))
        for each in (problem.model, model)
    )
    planes = get_guard_planes(model) @ np.linalg.lstsq(true, fitted)[0].T
    errors, is_tested = [], np.ones(len(true), bool)
    for plane in get_guard_planes(problem.model):
        excess = true @ plane
        if (is_crossing := is_tested & (np.diff(excess > 0, prepend=excess[0] > 0))).sum() > 2:
            normal = np.append(plane[:-1], 0.0) / (plane[:-1] @ plane[:-1])
            boundary = true[is_crossing] - np.outer(excess[is_crossing], normal)
            distances = np.abs(boundary @ planes.T / (planes @ normal))
            errors.append(100 * distances.min(1).mean() / np.ptp(excess))
        is_tested &= excess <= 0
    return max(errors)


def compute_run_error(model, y, u):
    """Return the RMSE of free runs after the history."""
    start = HISTORY_LENGTH
    if u is not None:
        runs = [model.predict_free_run(u[start:], history=(y[:start], u[:start]))]
    else:
        runs = [
            model.predict_free_run(steps=start, history=(y[stop - start : stop], None))
            for stop in range(start, len(y), start)
        ]
    return np.sqrt(np.mean((np.concatenate(runs) - y[start:]) ** 2))


def measure_error_ratio(problem, model, test_u, seed):
    """Return the free-run RMSE of `model` on a new record, relative to the true model's."""
    y = problem.model.simulate(u=test_u, steps=len(problem.y), seed=seed).y
    return compute_run_error(model, y, test_u) / compute_run_error(problem.model, y, test_u)


def run_trial(plant, seed):
    problem, test = (HIDDEN_GUARD_PLANTS[plant](each) for each in (seed, seed + TEST_SEED_OFFSET))
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        fit = si.fit_state_space(
            problem.y, u=problem.u, **problem.settings, seed=seed, progress=False
        )
    seconds = time.process_time() - start
    accuracy = 100 * si.metrics.mode_accuracy(problem.modes, fit.modes)
    true_accuracy = 100 * problem.compute_true_accuracy()
    has_features = fit.choices["switch_on"] == ["states"]
    threshold_error = measure_threshold_error(problem, fit.model) if has_features else np.nan
    error_ratio = measure_error_ratio(problem, fit.model, test.u, seed + TEST_SEED_OFFSET)
    checks = accuracy >= true_accuracy - 1, has_features, threshold_error <= 2, error_ratio <= 1.1
    return {
        "success": 100.0 * all(checks),
        **{name: 100.0 * check for name, check in zip(CRITERIA, checks)},
        "mode_accuracy": accuracy,
        "true_model": true_accuracy,
        "threshold_error": threshold_error,
        "error_ratio": error_ratio,
        "seconds": seconds,
    }


def main(arguments=None):
    run_plant_study(__doc__, HIDDEN_GUARD_PLANTS, run_trial, arguments)


if __name__ == "__main__":
    main()
