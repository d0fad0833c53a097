"""How often `fit_narx` finds exactly the true terms when the lags are left unset.

    python experiments/narx_lags.py --seeds 100 --out runs/narx-lags [--plants NAME ...]

The constant is not compared. Every failure is listed, with its missing and extra terms.
"""

import time
import warnings

from support.lagged import LAGGED_PLANTS, list_terms
from support.plant_study import run_plant_study

import switchid as si


def run_trial(plant, seed):
    y, u, expected_terms, settings = LAGGED_PLANTS[plant](seed)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        fit = si.fit_narx(y, u=u, **settings, seed=seed, progress=False)
    terms = list_terms(fit.model)
    return {
        "success": 100.0 * (terms == expected_terms),
        "student": 100.0 * (fit.choices["noise"] == "student"),
        "seconds": time.process_time() - start,
        "missing": " ".join(sorted(expected_terms - terms)),
        "extra": " ".join(sorted(terms - expected_terms)),
    }


if __name__ == "__main__":
    run_plant_study(__doc__, LAGGED_PLANTS, run_trial)
