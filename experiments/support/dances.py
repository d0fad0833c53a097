"""The six honeybee dances of Oh, Rehg, Balch and Dellaert (IJCV 77, 2008), with their labels.

The data are not part of this project. A directory of them holds sequence1.csv to sequence6.csv,
with the position `x`, `y`, the head angle `theta` in radians, and `mode`: 0 for a waggle, 1 for a
turn to the right and 2 for a turn to the left.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import switchid as si
from support import sweep

N_MODES = 3
# Table 5 of Bianchi et al. (2020).
PAPER = pd.DataFrame(
    {
        "paper, its algorithm": [79.6, 69.2, 75.3, 88.4, 87.5, 86.0],
        "paper, coordinate descent": [74.7, 65.0, 64.1, 88.0, 85.6, 82.6],
        "paper, Algorithm [10]": [46.5, 44.1, 45.6, 83.2, 93.2, 88.7],
    },
    index=range(1, 7),
).T


def parse_options(parser, argv):
    """The options, and the dances by number."""
    parser.add_argument("--data", type=Path, required=True, help="the directory of the six files")
    options = parser.parse_args(argv)
    try:
        return options, {
            number: pd.read_csv(
                options.data / f"sequence{number}.csv", usecols=["x", "y", "theta", "mode"]
            )
            for number in PAPER.columns
        }
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the dances in {options.data}: {error}")


def build_signals(dance):
    """The output and the inputs of equation 27, with the positions as z-scores."""
    positions = dance[["x", "y"]]
    inputs = ((positions - positions.mean()) / positions.std()).assign(sin=np.sin(dance.theta))
    return np.cos(dance.theta).rename("cos"), inputs


def fit_signals(y, u=None, lags=0, **options):
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        return si.fit_narx(
            y, u=u, n_modes=N_MODES, lags=lags, select=False, progress=False, **options
        )


def fit_equation_27(dance, **options):
    return fit_signals(*build_signals(dance), lags=1, **options)


def compute_accuracy(dance, modes):
    return 100 * si.metrics.mode_accuracy(dance["mode"].to_numpy(), np.asarray(modes))


def save_accuracies(table, path):
    """A table with one column for each dance, and then their mean."""
    sweep.save_table(table.assign(mean=table.mean(axis=1)), path)
