"""Whether `fit_narx` reaches the same optimum from every seed, on two real records.

    python experiments/narx_real_optimum.py --seeds 30 --out runs/narx-optimum [--tanks train.csv]

Stata's absolute returns, from statsmodels' tests, have a switching intercept, slope and variance.
Stata reports a log-likelihood of -745.798. The cascaded tanks' file has the columns `u` and `y`.
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.tsa.regime_switching.tests.test_markov_regression import areturns
from support import sweep

import switchid as si

FIRST_SEED = 9100


def run_trial(tanks_path, record, seed):
    if record == "areturns":
        y, options = np.array(areturns), {"lags": 1, "select": False}
    else:
        table = pd.read_csv(tanks_path)
        y, options = table["y"], {"u": table["u"], "n_modes": 3, "lags": 3, "degree": 2}
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        fit = si.fit_narx(y, **options, seed=FIRST_SEED + seed, progress=False)
    return {"log_likelihood": fit.log_likelihood}


def main(arguments=None):
    parser = sweep.build_parser(__doc__, seeds=30)
    parser.add_argument("--tanks", type=Path, help="the training record of the cascaded tanks")
    options = parser.parse_args(arguments)
    records = ["areturns", "tanks"] if options.tanks else ["areturns"]
    cases = sweep.build_grid(record=records, seed=range(options.seeds))
    results = sweep.run_sweep(partial(run_trial, options.tanks), cases, options)
    table = results.groupby("record")["log_likelihood"].agg(["min", "max"])
    sweep.save_table(table.assign(range=table["max"] - table["min"]), options.out / "optimum")


if __name__ == "__main__":
    main()
