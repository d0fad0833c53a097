"""How often a range of `n_modes` picks the true number, on fresh simulations.

    python experiments/model_choice.py --seeds 100 --out runs/model_choice

Each fit is told the candidate terms and the range, and is otherwise a default `fit_narx`.
"""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from support import sweep
from support.problems import simulate_example_1, simulate_example_2

import switchid as si

FIRST_SEED = 10_000


def fix_mode(example, mode):
    """The example, held in one of its modes."""

    def simulate_problem(seed, n_samples=2000):
        problem, modes = example(seed, n_samples), np.full(n_samples, mode)
        y = problem.model.simulate(u=problem.u, modes=modes, seed=seed).y
        return replace(problem, y=y, modes=modes)

    return simulate_problem


# Each case has its problem, the range that is tried, and the true number of modes.
CASES = {
    "example-1": (simulate_example_1, range(1, 5), 2),
    "example-2": (simulate_example_2, range(1, 7), 4),
    "unswitched-1": (fix_mode(simulate_example_1, 1), range(1, 5), 1),
    "unswitched-2": (fix_mode(simulate_example_2, 0), range(1, 5), 1),
    "unswitched-short": (lambda seed: fix_mode(simulate_example_1, 0)(seed, 200), range(1, 5), 1),
}


def run_trial(case, seed):
    draw, sizes, n_modes = CASES[case]
    problem = draw(seed)
    settings = problem.settings | {"n_modes": sizes}
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        fit = si.fit_narx(problem.y, u=problem.u, progress=False, **settings)
    return {"chosen": fit.model.n_modes, "right": fit.model.n_modes == n_modes}


def main():
    options = sweep.build_parser(__doc__, seeds=100).parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    runs = sweep.run_sweep(run_trial, sweep.build_grid(case=CASES, seed=seeds), options)
    table = pd.crosstab(runs["case"], runs["chosen"])
    sweep.save_table(table.assign(right=runs.groupby("case")["right"].sum()), options.out / "runs")


if __name__ == "__main__":
    main()
