"""How often `fit_narx` finds the guards of plants whose signals cause their switches.

    python experiments/guard_accuracy.py --seeds 100 --out runs/guards [--plants NAME ...]

A fit is told only the number of modes. With noise, it must meet four criteria:

- modes: its accuracy is within 1 point of the true model's;
- features: each true guard has a fitted one on the same terms, and there is no other;
- thresholds: each is within 2% of the range of its weighted sum;
- prediction: the free-run RMSE on a new record is at most 1.1 times the true model's. The
  thermostat's range and period must be within 5% instead, and the one-step fit of Bemporad's system
  at least 95%.

The plants named exact_* have no noise. Their guards must select an exact equation at every training
sample, and the median absolute error on a new record must be under 0.1% of the range. Every failure
is listed.
"""

import time
import warnings

import numpy as np
from support.guarded_plants import GUARDED_PLANTS, NOISE
from support.plant_study import run_plant_study

import switchid as si
from switchid.inference.regression import Window

TEST_SEED_OFFSET = 10**6
HISTORY_LENGTH = 50
CRITERIA = ["modes", "features", "thresholds", "separation", "prediction"]


def build_window(problem):
    u = np.empty((len(problem.y), 0)) if problem.u is None else problem.u[:, None]
    return Window(problem.y.reshape(-1, 1), u)


def measure_threshold_error(problem, model):
    """Return the largest threshold error in percent of its range, or NaN if the terms differ."""
    true = problem.model.polynomial
    sums = true.transitions.arrays.coefficients @ true.evaluate_switch_terms(build_window(problem))
    errors = []
    for guard, values in zip(problem.model.guards, sums):
        term = next(iter(guard.coefficients))
        thresholds = [
            each.threshold * guard.coefficients[term] / each.coefficients[term]
            for each in model.guards
            if set(each.coefficients) == set(guard.coefficients)
            and (each.source is None) == (guard.source is None)
        ]
        error = min((abs(each - guard.threshold) for each in thresholds), default=np.nan)
        errors.append(100 * error / (np.nanmax(values) - np.nanmin(values)))
    return np.max(errors) if len(model.guards) == len(errors) else np.nan


def count_misassigned_samples(problem, fit):
    """Count the training samples at which the guards select an equation that is not exact."""
    engine, window = fit.model.polynomial, build_window(problem)
    times = np.arange(max(engine.lags, problem.model.polynomial.lags) + 1, len(problem.y))
    shape = len(problem.y), engine.n_modes, engine.n_modes
    log_transition = np.broadcast_to(engine.compute_log_transition(window), shape)
    modes = log_transition[times, fit.modes[times - 1]].argmax(1)
    errors = engine.compute_moments(window)[0][modes, 0, times] - window.y[times, 0]
    return int((np.abs(errors) > 1e-6 * np.ptp(problem.y)).sum())


def predict_record(model, problem, is_one_step):
    """Predict the samples after the history."""
    y, u, start = problem.y, problem.u, HISTORY_LENGTH
    if is_one_step:
        return model.filter(y, u=u).prediction[start:].ravel()
    if u is None:
        return model.predict_free_run(steps=len(y) - start, history=(y[:start], None)).ravel()
    return model.predict_free_run(u[start:], history=(y[:start], u[:start])).ravel()


def measure_cycle(y):
    """Return the range and the mean period of an oscillation."""
    crossings = np.flatnonzero((y[:-1] < y.mean()) & (y[1:] >= y.mean()))
    return np.array([np.ptp(y), np.diff(crossings).mean() if len(crossings) > 1 else np.inf])


def score_prediction(plant, noise, model, test):
    """Return the plant's prediction score on the record `test`, and whether it is good enough."""
    y = test.y[HISTORY_LENGTH:].ravel()
    try:
        fitted, true = (predict_record(m, test, plant == "bemporad") for m in (model, test.model))
    except si.InputError:  # the free run diverged
        return np.inf, False
    if plant == "thermostat":
        error = 100 * np.abs(measure_cycle(fitted) / measure_cycle(true) - 1).max()
        return error, error <= 5
    if not noise:
        error = 100 * np.median(np.abs(fitted - y)) / np.ptp(y)
        return error, error < 0.1
    if plant == "bemporad":
        fit_rate = 100 * (1 - np.linalg.norm(fitted - y) / np.linalg.norm(y - y.mean()))
        return fit_rate, fit_rate >= 95
    ratio = np.linalg.norm(fitted - y) / np.linalg.norm(true - y)
    return ratio, ratio <= 1.1


def run_trial(plant, seed):
    plant, noise = plant.removeprefix("exact_"), 0.0 if plant.startswith("exact_") else NOISE
    problem, test = (GUARDED_PLANTS[plant](each, noise) for each in (seed, seed + TEST_SEED_OFFSET))
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        fit = si.fit_narx(problem.y, u=problem.u, **problem.settings, seed=seed, progress=False)
    seconds = time.process_time() - start
    accuracy = 100 * si.metrics.mode_accuracy(problem.modes, fit.modes)
    threshold_error = measure_threshold_error(problem, fit.model)
    score, is_accurate = score_prediction(plant, noise, fit.model, test)
    checks = {"prediction": is_accurate}
    if noise:
        checks["modes"] = accuracy >= 100 * problem.compute_true_accuracy() - 1
        checks["features"] = not np.isnan(threshold_error)
        checks["thresholds"] = threshold_error <= 2
    else:
        checks["separation"] = count_misassigned_samples(problem, fit) == 0
    return {
        "success": 100.0 * all(checks.values()),
        **{name: 100.0 * checks.get(name, np.nan) for name in CRITERIA},
        "mode_accuracy": accuracy,
        "threshold_error": threshold_error,
        "score": score,
        "seconds": seconds,
    }


def main(arguments=None):
    run_plant_study(
        __doc__,
        [*GUARDED_PLANTS, *(f"exact_{name}" for name in GUARDED_PLANTS)],
        run_trial,
        arguments,
    )


if __name__ == "__main__":
    main()
