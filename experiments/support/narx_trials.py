"""Shared code of the scripts for the simulated examples of Bianchi et al. (2020)."""

import time
import warnings
from functools import cache

import numpy as np

import switchid as si
from support import problems, sweep

SEARCHES = ["published", "default"]
# Tau and the switch probability, as sections 5.2 and 5.3 give them.
EXAMPLE_1, EXAMPLE_2 = (0.024, 0.025), (0.5, 0.01)


def build_parser(description, seeds, methods=SEARCHES):
    options = sweep.build_parser(description, seeds)
    options.add_argument("--methods", nargs="+", choices=methods, default=methods)
    options.add_argument(
        "--rows",
        type=sweep.parse_positive,
        default=2000,
        help="samples to fit (default %(default)s)",
    )
    return options


def list_cases(options, **axes):
    return sweep.build_grid(
        method=options.methods, rows=[options.rows], **axes, seed=range(options.seeds)
    )


def time_fit(method, problem, costs, seed):
    """A fit by one of the `SEARCHES`, and its CPU seconds. Only the published one has `costs`."""
    _load_kernels(method, problem.model.n_modes)
    start = time.process_time()
    result = _fit_problem(method, problem, costs, seed=seed)
    return result, time.process_time() - start


def _fit_problem(method, problem, costs, **options):
    search = si.Search.published(*costs) if method == "published" else None
    with warnings.catch_warnings(
        action="ignore", category=si.FitWarning
    ):  # `score_fit` counts them
        return si.fit_narx(
            problem.y, u=problem.u, **problem.settings, search=search, progress=False, **options
        )


@cache
def _load_kernels(method, n_modes):
    """Compile the kernels before any fit is timed."""
    example = {2: problems.simulate_example_1, 4: problems.simulate_example_2}[n_modes]
    limit = 2 if method == "published" else None
    _fit_problem(method, example(0, 400), EXAMPLE_2, max_iterations=limit)


def match_true_modes(problem, result):
    """The fitted mode that matches each true one."""
    match = si.metrics.match_modes(problem.modes, result.modes)
    return [*np.argsort(match), *range(len(match), problem.model.n_modes)]


def score_fit(problem, result, seconds):
    """A fit's scores on its own record."""
    searched = result.history.get("cost")
    return {
        "seconds": seconds,
        "generations": result.structure.n_generations,
        "accuracy": compute_accuracy(problem, result.modes),
        "true_model_accuracy": 100 * problem.compute_true_accuracy(),
        **{f"right_terms_{k + 1}": 100 * hit for k, hit in enumerate(problem.check_terms(result))},
        "warnings": len(result.warnings),
        "curves": {
            "log_likelihood": result.history.log_likelihood.to_numpy(),
            "cost": searched.dropna().to_numpy(),
        },
    }


def compute_accuracy(problem, modes):
    return 100 * si.metrics.mode_accuracy(problem.modes, modes)


def predict_by_mode(model, problem):
    """Each mode's prediction of every output, (K, T)."""
    alone = (si.NarxModel([each], 1.0, [[1.0]], inputs=model.inputs) for each in model.coefficients)
    return np.stack([each.filter(problem.y, u=problem.u).prediction for each in alone])


def score_decoded(problem, modes, predictions):
    """The scores of `modes` that were chosen given y[t], given (K, T) `predictions`."""
    chosen = predictions[modes, np.arange(len(modes))]
    return {
        "accuracy_decoded": compute_accuracy(problem, modes),
        "fit_decoded": si.metrics.fit_rate(problem.y, chosen),
    }


def evaluate_model(problem, model, recursion=None):
    """Scores on a record one step ahead, and with the modes decoded from all of it.

    `recursion` is a published fit's `structure.predict`. Without it, the model's filter and
    smoother serve. Returns the scores and the decoded modes.
    """
    if recursion:
        prediction, predicted, modes = recursion(problem.y, u=problem.u)
    else:
        filtered = model.filter(problem.y, u=problem.u)
        prediction, predicted = filtered.prediction, filtered.predicted_probs.argmax(1)
        modes = model.smooth(problem.y, u=problem.u).modes
    scores = {
        "accuracy_ahead": compute_accuracy(problem, predicted),
        "fit_ahead": si.metrics.fit_rate(problem.y, prediction),
    }
    return scores | score_decoded(problem, modes, predict_by_mode(model, problem)), modes


def fit_and_evaluate(method, training, held_out, costs, seed):
    """`evaluate_model` on `held_out` after a fit by `method`, which may also be "true model"."""
    if method == "true model":
        return evaluate_model(held_out, training.model)
    result, seconds = time_fit(method, training, costs, seed)
    recursion = result.structure.predict if method == "published" else None
    scores, modes = evaluate_model(held_out, result.model, recursion)
    return score_fit(training, result, seconds) | scores, modes
