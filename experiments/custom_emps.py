"""The gallery's friction model on the EMPS positioning drive (Janot, Gautier and Brunot, 2019).

    python experiments/custom_emps.py --data DIR

DIR holds train.csv, with the columns t, u (volts) and y (metres). The fit starts from the gallery's
values and is not told the direction of motion.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import butter, sosfiltfilt

import switchid as si

sys.path.insert(0, str(Path(__file__).parents[1] / "models"))
from friction import friction

NEWTONS_PER_VOLT, RATE, CUTOFF = 35.15065, 1000, 100  # the last two in hertz
PUBLISHED = {"mass": 95.11, "viscous": 203.5, "coulomb": 20.39, "offset": -3.16}
EDGE = 50  # rows at each end that the filter disturbs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    record = pd.read_csv(parser.parse_args().data / "train.csv")
    position = sosfiltfilt(butter(4, CUTOFF, fs=RATE, output="sos"), record["y"])
    velocity = RATE * np.gradient(position)
    motion = np.column_stack([velocity, RATE * np.gradient(velocity)])[EDGE:-EDGE]
    force = NEWTONS_PER_VOLT * record["u"].to_numpy()[EDGE:-EDGE]

    fit = si.fit(friction, force, u=motion)
    errors = fit.standard_errors
    columns = {"fitted": fit.params, "error": errors, "uncorrected": errors.uncorrected}
    table = pd.DataFrame(
        {title: {name: float(at[name]) for name in PUBLISHED} for title, at in columns.items()}
    )
    table["published"] = pd.Series(PUBLISHED)
    table["off by %"] = 100 * (table["fitted"] / table["published"] - 1)
    print(table.round(3).to_string())
    print(f"Direction right in {np.mean(fit.modes == (motion[:, 0] < 0)):.2%} of the samples")


if __name__ == "__main__":
    main()
