"""Accuracy of the default `fit_narx` on the paper's two examples and on Hard NARX.

python experiments/narx_accuracy.py --seeds 100 --out runs/narx-accuracy
"""

import time
import warnings

from support import problems, sweep

import switchid as si

# No default was tuned on these seeds.
FIRST_SEED = 5000


def score_fit(problem, **options):
    """Fit a problem, and compare the result with the truth."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        fit = si.fit_narx(problem.y, u=problem.u, **problem.settings, progress=False, **options)
    seconds = time.process_time() - start
    ours, truth = (
        si.metrics.mode_accuracy(problem.modes, fit.modes),
        problem.compute_true_accuracy(),
    )
    return {
        "modes_right": 100 * ours,
        "true_model": 100 * truth,
        "within_1_point": 100 * (ours >= truth - 0.01),
        "all_terms_right": 100 * all(problem.check_terms(fit)),
        "generations": fit.structure.n_generations,
        "seconds": seconds,
    }


def run_trial(problem, seed):
    return score_fit(getattr(problems, f"simulate_{problem}")(FIRST_SEED + seed))


def main(arguments=None):
    options = sweep.build_parser(__doc__, seeds=100).parse_args(arguments)
    cases = sweep.build_grid(
        problem=["example_1", "example_2", "hard_narx"], seed=range(options.seeds)
    )
    results = sweep.run_sweep(run_trial, cases, options).drop(columns="seed")
    sweep.save_table(results.groupby("problem").mean(), options.out / "accuracy")


if __name__ == "__main__":
    main()
