"""Check that files, as instruments and people saved them, are read correctly.

    python experiments/check_files.py --data DIR

DIR holds an oscilloscope export from HCui91/Scope_plot, two LabVIEW files from ladisk/lvm_read,
gnuplot's lcdemo.dat, and the cascaded tanks benchmark (Schoukens, Mattsson, Wigren and Noel,
2016). The expected values were copied from the files' own text, and from SciPy for the MAT-file.

DIR/one-table holds one table in several exported forms. Each must give the samples of clean.csv.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from switchid.cli.readers import ReadOptions, read_table
from switchid.core.dataset import read_dataset

# The file, the read options, the number of samples, the first row and the last.
TANKS = (1024, [5.205, 3.2567], [3.6831, 3.2615])
TANKS_FULL_PRECISION = (
    1024,
    [5.205004959182117, 3.2567230505556095],
    [3.683070115205615, 3.26145652099497],
)
LABVIEW = (16384, [0.052530, 0.244440], [0.052073, 0.263686])
DECIMAL_COMMAS = (10, [0.914018, 1.204792], [0.680572, 1.212775])
SCOPE = (2000, [-402.01005e-06, -201.00502e-06], [-201.00502e-06, -201.00502e-06])
CASES = [
    ("keysight_scope_0.csv", ReadOptions(["1", "2"]), *SCOPE),
    ("keysight_scope_0.csv", ReadOptions(["1", "3"], time="x-axis"), *SCOPE),
    ("labview_3ch.lvm", ReadOptions(["F", "m_2"]), *LABVIEW),
    ("labview_3ch.lvm", ReadOptions(["2", "4"]), *LABVIEW),
    ("labview_decimal_comma.lvm", ReadOptions(["excitation (trigger)", "3"]), *DECIMAL_COMMAS),
    ("labview_decimal_comma.lvm", ReadOptions(["2", "3"]), *DECIMAL_COMMAS),
    ("lcdemo.dat", ReadOptions(["1", "2"]), 37, [39.471, 1.03307], [49.314, 1.02231]),
    ("tanks.csv", ReadOptions(["yEst", "uest"]), *TANKS),
    ("tanks.csv", ReadOptions(["3", "1"]), *TANKS),
    ("tanks_v5.mat", ReadOptions(["yEst", "uEst"]), *TANKS_FULL_PRECISION),
]


def check_recorded_files(directory):
    """Yield a description of each case, and whether its size and end samples are as expected."""
    for file_name, options, row_count, first_row, last_row in CASES:
        table = read_table(directory / file_name, options)
        values = table.signals.to_numpy()
        passed = len(values) == row_count and np.array_equal(values[[0, -1]], [first_row, last_row])
        yield describe_table(file_name, table), passed and not table.warnings


def check_exported_forms(directory):
    """Yield a description of each form, and whether a fit would see the samples of clean.csv."""
    by_name = ["level", "pump"]
    expected = read_table(directory / "clean.csv", ReadOptions(by_name)).signals.to_numpy()
    for path in sorted(directory.iterdir()):
        if path.name == "settings_beside_data.csv":
            cases = [ReadOptions(["5", "4"])]
        else:
            cases = [ReadOptions(by_name), ReadOptions(by_name, time="date")]
        for options in cases:
            table = read_table(path, options)
            passed = np.array_equal(read_dataset(table.signals).y, expected)
            yield describe_table(path.name, table), passed and not table.warnings


def describe_table(file_name, table):
    return f"{file_name} {list(table.signals)}: {'; '.join([*table.notes, *table.warnings])}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the directory of the files")
    directory = parser.parse_args().data
    results = [*check_recorded_files(directory), *check_exported_forms(directory / "one-table")]
    for description, passed in results:
        print(f"{'pass' if passed else 'FAIL'}  {description}")
    return 0 if all(passed for _, passed in results) else 1


if __name__ == "__main__":
    sys.exit(main())
