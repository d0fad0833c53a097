"""Selection of the model size among fitted candidates, by the Bayesian information criterion."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from switchid.fitting.estimate import Estimate
from switchid.fitting.options import ModelSize


def compare_sizes(sizes: Sequence[ModelSize], estimates: Sequence[Estimate]) -> pd.DataFrame:
    """Build `Fit.comparison`.

    The chosen size is the smallest whose score is within two standard errors of the best. A size
    with an underdetermined mode is chosen only if all have one.
    """
    table = pd.DataFrame(list(sizes))
    for column in ("log_likelihood", "likelihood_error", "n_parameters", "bic", "converged"):
        table[column] = [getattr(estimate, column) for estimate in estimates]
    table["score"] = [estimate.bic + 2 * estimate.selection_penalty for estimate in estimates]
    table["degenerate"] = [estimate.is_degenerate for estimate in estimates]
    eligible = table if table["degenerate"].all() else table[~table["degenerate"]]
    score_errors, best = 2 * eligible["likelihood_error"], eligible["score"].idxmin()
    margins = 2 * np.hypot(score_errors, score_errors[best])
    is_tied = eligible["score"] <= eligible["score"][best] + margins
    table["chosen"] = table.index == eligible["n_parameters"][is_tied].idxmin()
    return table
