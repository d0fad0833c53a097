"""Figure 7 of Bianchi et al. (2020): example 2 against SON-EM, on the training data.

    python experiments/narx_figure_7.py --seeds 100 --out runs/example_2

SON-EM is told the true terms. It runs with the paper's weight of 1, and with 30, the best of 1, 3,
10, 30 and 100 on other seeds. The searches' cases are those of narx_tables_2_3.py, so with that
script's directory as --out they are not run again.
"""

import time

import narx_tables_2_3
import numpy as np
import pandas as pd
from support import charts, problems, sweep
from support import narx_trials as trials
from support.baselines import son_em

WEIGHTS = {"SON-EM weight 1": 1.0, "SON-EM weight 30": 30.0}
SCORES = ["accuracy_decoded", "fit_decoded", "accuracy_ahead", "fit_ahead", "seconds"]
LAGS = 2


def run_son_em_trial(method, rows, seed):
    whole = problems.simulate_example_2(seed, rows)
    x = np.c_[whole.y[1:-1], whole.y[:-2], whole.u[1:-1], whole.u[:-2]]
    problem = whole.split_samples(LAGS)[1]
    start = time.process_time()
    modes, coefficients = son_em.fit_model(
        x, problem.y, problem.model.n_modes, WEIGHTS[method], seed
    )
    seconds = time.process_time() - start
    return trials.score_decoded(problem, modes, coefficients @ x.T) | {"seconds": seconds}


def main(argv=None):
    options = trials.build_parser(__doc__, 100, [*trials.SEARCHES, *WEIGHTS]).parse_args(argv)
    cases = trials.list_cases(options)
    searches = [case for case in cases if case["method"] in trials.SEARCHES]
    baselines = [case for case in cases if case["method"] in WEIGHTS]
    parts = [
        sweep.run_sweep(narx_tables_2_3.run_trial, searches, options),
        sweep.run_sweep(run_son_em_trial, baselines, options),
    ]
    results = pd.concat(parts).reindex(columns=["method", *SCORES])
    table = results.groupby("method", sort=False).agg(["mean", "median"])
    sweep.save_table(table, options.out / "figure_7")
    figure, axes = charts.create_panels(1, 2, height=2.4, sharey=True)
    for each, score in zip(axes, SCORES):
        charts.plot_runs(each, results, score)
    charts.save_figure(figure, options.out / "figure_7")


if __name__ == "__main__":
    main()
