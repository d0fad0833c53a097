"""Time the command line's reader on a million-row CSV file, beside pandas.read_csv.

python experiments/benchmarks/reading.py
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from switchid.cli.readers import ReadOptions, read_table

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.timing import measure_median_seconds

ROW_COUNT = 10**6


def main():
    frame = pd.DataFrame(
        np.random.default_rng(0).normal(size=(ROW_COUNT, 3)), columns=["r", "u", "y"]
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.csv")
        for label, float_format in ("6 decimals", "%.6f"), ("17 digits", None):
            frame.to_csv(path, index=False, float_format=float_format)
            seconds, pandas_seconds = measure_median_seconds(
                lambda: read_table(path, ReadOptions(["r", "u", "y"])), lambda: pd.read_csv(path)
            )
            ratio = seconds / pandas_seconds
            print(f"{label}: {seconds:.2f} s, {ratio:.1f} times pandas' {pandas_seconds:.2f} s")


if __name__ == "__main__":
    main()
