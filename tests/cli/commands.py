"""Arguments and file access that the tests of the commands share."""

import json
from pathlib import Path

import pandas as pd

COLUMNS = ["--output", "LEVEL", "--input", "pump"]
FIT = ["fit", "data.csv", *COLUMNS, "--modes", "2", "--lags", "1", "--degree", "2", "--out", "run"]


def read_modes(path):
    # Unlike the default engine of pandas 2, Arrow reads every float exactly.
    return pd.read_csv(path, engine="pyarrow")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_settings(directory):
    return json.loads(Path(directory, "settings.json").read_text())
