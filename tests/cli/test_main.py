import re
import subprocess
import sys

import pytest

from .commands import read_files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit absent.csv --output y --modes 2 --lags 1", "Cannot read absent.csv"),
        ("fit data.csv --output flow --modes 2 --lags 1", "no column 'flow'"),
        ("fit data.csv --modes 2", "--output"),
        ("fit data.csv --output level --lags 1 --modes 0", "--modes"),
        ("fit data.csv --output level --lags 1 --modes 3-1", "like 3, 1-4"),
        ("fit data.csv --output level --modes 2 --lags 1-99999999999", "like 3, 1-4"),
        ("fit data.csv --output level --modes 2 --lags 30 --degree 6", "candidate"),
        ("fit data.csv --output level --modes 2 --states 2 --lags 1", "--lags does not apply"),
        ("fit data.csv --output level --modes 2 --lags 1 --particles 3", "--particles does not"),
        ("fit data.csv --output level --modes 2 --lags 1 --tau 1", "--search published"),
        ("fit data.csv --output level --modes 2 --lags 1 --input-lags x=1", "names 'x'"),
        ("fit data.csv --output level --modes 2 --terms level(t)", "Cannot read the term"),
        ("fit data.csv --output level --modes 2 --lags 1 --labels pump", "mode number"),
        ("fit data.csv --output level --modes 2 --lags 1 --init data.csv", "not valid JSON"),
        ("fit data.csv --output level --modes 2 --lags 1 --out data.csv/run", "Cannot write"),
        ("fit data.csv --output level --modes 2 --lags 1 --encoding x", "no text encoding"),
        ("fit data.csv --output level --model user.py", "damper.py:damper"),
        ("fit data.csv --output level --model absent.py:f", "no file absent.py"),
        ("fit data.csv --output level --model user.py:f", "no function 'f'"),
        ("fit data.csv --output level --model user.py:broken", "undefined"),
        ("fit data.csv --output level --lags 1 --delimiter ab", "tab or space"),
        ("fit data.csv --output level --lags 1 --time t --no-time", "mutually exclusive"),
        ("apply model.json data.csv --model user.py:gains", "--model"),
        ("apply data.csv data.csv", "not valid JSON"),
        ("apply model.json data.csv --out data.csv", "which this command reads"),
        ("apply model.json data.csv --output 1 --output 3", "the model has"),
        ("apply model.json data.csv --free-run 600", "leaves none"),
    ],
)
def test_invalid_input_exits_2_and_changes_no_file(run_command, saved_model, arguments, message):
    previous_files = read_files(".")
    captured = run_command(*arguments.split(), status=2)
    assert message in captured.err
    assert captured.out == ""
    assert read_files(".") == previous_files


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "switchid", "fit", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--input-lags" in process.stdout
    assert not re.search(r"\b(torch|numpy|pandas)\b", process.stderr)
