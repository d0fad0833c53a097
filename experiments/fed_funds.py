"""Our likelihoods and fits beside Stata's four `mswitch` examples on the fed funds rate.

    python experiments/fed_funds.py --data DIR

DIR holds `fedfunds.csv`, with the columns fedfunds, ogap and inf, and `stata.json`, with each
fit's regressors, parameters and log-likelihood. Both are as held in statsmodels' tests.
"""

import argparse
import json
import warnings
from pathlib import Path

import pandas as pd

import switchid as si


def compare_with_stata(table, stata, n_seeds):
    y, u = table["fedfunds"].rename("y"), table[["ogap", "inf"]]
    terms = stata["regressors"]
    model = si.NarxModel(
        [dict(zip(terms, values)) for values in stata["coef"]],
        stata["variance"],
        stata["transition"],
        inputs=list(u),
    )
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        settings = {"n_modes": model.n_modes, "terms": terms, "select": False, "shared_noise": True}
        fits = [si.fit_narx(y, u=u, **settings, seed=seed) for seed in range(n_seeds)]
    assert fits[0].n_scored == len(y) - stata["first_row_modelled"]
    return {
        "modes": model.n_modes,
        "terms": len(terms),
        "Stata": stata["loglik_stata"],
        "ours at its parameters": model.log_likelihood(y, u=u),
        "our fit": fits[0].log_likelihood,
        "our worst seed": min(fit.log_likelihood for fit in fits),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args(arguments)
    table = pd.read_csv(options.data / "fedfunds.csv")
    fits = json.loads((options.data / "stata.json").read_text())
    rows = pd.DataFrame([compare_with_stata(table, stata, options.seeds) for stata in fits])
    print(rows.to_string(index=False, float_format="{:.5f}".format))


if __name__ == "__main__":
    main()
