"""How often the default fits reach the true model's likelihood on realistic plants.

    python experiments/plant_accuracy.py --seeds 100 --out runs/plants [--plants NAME ...]

A fit is told only the numbers of modes and states. It succeeds if its log-likelihood is at least
the true model's minus 3, on the samples that both score. For a state-space model, two standard
errors of the particle estimates are allowed too. Every failure is listed. `initial_shortfall` is
the part of a state-space model's shortfall that arises in the first `n_states` samples.
"""

import time
import warnings

import numpy as np
from support.plant_study import run_plant_study
from support.plants import PLANTS

import switchid as si

TOLERANCE = 3.0
FILTER_RUN_COUNT = 4


def measure_shortfall(problem, model):
    """Return the true model's log-likelihood minus that of `model`, and its standard error."""
    run_count = FILTER_RUN_COUNT if isinstance(model, si.StateSpaceModel) else 1
    differences = []
    for seed in range(run_count):
        true, fitted = (
            each.filter(problem.y, u=problem.u, seed=seed).log_likelihoods
            for each in (problem.model, model)
        )
        differences.append((true - fitted)[(true != 0) & (fitted != 0)].sum())
    error = np.std(differences, ddof=1) / np.sqrt(run_count) if run_count > 1 else 0.0
    return np.mean(differences), error


def measure_initial_shortfall(problem, model):
    """Return the shortfall in the samples that the initial state distribution predicts."""
    if not isinstance(model, si.StateSpaceModel):
        return 0.0
    y, u = problem.y[: model.n_states], None if problem.u is None else problem.u[: model.n_states]
    return problem.model.log_likelihood(y, u=u) - model.log_likelihood(y, u=u)


def run_trial(plant, seed):
    problem = PLANTS[plant](seed)
    fit_function = si.fit_state_space if "n_states" in problem.settings else si.fit_narx
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        fit = fit_function(problem.y, u=problem.u, **problem.settings, seed=seed, progress=False)
    seconds = time.process_time() - start
    shortfall, error = measure_shortfall(problem, fit.model)
    return {
        "success": 100.0 * (shortfall <= TOLERANCE + 2 * error),
        "shortfall": shortfall,
        "initial_shortfall": measure_initial_shortfall(problem, fit.model),
        "mode_accuracy": 100 * si.metrics.mode_accuracy(problem.modes, fit.modes),
        "true_model": 100 * problem.compute_true_accuracy(),
        "samples": len(problem.y),
        "seconds": seconds,
    }


if __name__ == "__main__":
    run_plant_study(__doc__, PLANTS, run_trial)
