import csv
import gzip
import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import problems
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import switchid as si
from switchid.cli.main import fit_command

from .commands import COLUMNS, FIT, read_modes, read_settings


def test_fit_writes_the_results_of_the_python_api(run_command, frame):
    fit = si.fit_narx(frame["level"], u=frame["pump"], n_modes=2, lags=1, degree=2)
    assert run_command(*FIT).out == fit.summary() + "\n"
    assert si.load("run/model.json").coefficients == fit.model.coefficients
    modes = read_modes("run/modes.csv")
    assert ",".join(modes) == "record,row,mode,probability_0,probability_1,prediction_level"
    np.testing.assert_array_equal(modes["mode"], fit.modes)
    np.testing.assert_allclose(modes.filter(like="probability"), fit.mode_probs, atol=1e-12)
    expected = fit.model.filter(frame["level"], u=frame["pump"]).prediction
    np.testing.assert_array_equal(modes["prediction_level"], expected)
    assert "<math>" in Path("run/report.html").read_text()
    assert read_settings("run")["status"] == "finished"
    assert len(EventAccumulator("run").Reload().Scalars("log_likelihood")) == len(fit.history)


def test_every_keyword_of_the_fit_calls_is_a_flag():
    flags = {parameter.name for parameter in fit_command.params} | {"y", "u"}
    for call in (si.fit_narx, si.fit_state_space, si.fit):
        assert set(inspect.signature(call).parameters) <= flags


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (
            "--lags 1,3 --input-lags PUMP=0-1 --no-select --shared-noise --shared 1 --seed 3",
            {"lags": [1, 3], "input_lags": {"pump": [0, 1]}, "select": False}
            | {"shared_noise": True, "shared": ["1"], "seed": 3},
        ),
        (
            "--terms level[t-1],level[t-1]^2 --terms pump[t-1],1 --keep 1 --noise student "
            "--allowed-transitions 11/01 --initial-probs 1,0 --max-iterations 4 --population 3",
            {"terms": ["level[t-1]", "level[t-1]^2", "pump[t-1]", "1"], "keep": ["1"]}
            | {"noise": "student", "allowed_transitions": [[True, True], [False, True]]}
            | {"initial_probs": [1, 0], "max_iterations": 4, "search": si.Search(population=3)},
        ),
        (
            "--lags 1 --search published --tau 0.03 --switch-probability 0.02 --max-iterations 2",
            {"lags": 1, "max_iterations": 2}
            | {"search": si.Search.published(tau=0.03, switch_probability=0.02)},
        ),
        ("--lags 1 --functions abs,sign", {"lags": 1, "functions": ["abs", "sign"]}),
        ("--lags 1 --switch-on pump[t-1] --device cpu", {"lags": 1, "switch_on": ["pump[t-1]"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::switchid.FitWarning")
def test_flags_equal_keywords(run_command, frame, empty_report, flags, keywords):
    fit = si.fit_narx(frame["level"], u=frame["pump"], n_modes=2, **keywords)
    assert run_command("fit", "data.csv", *COLUMNS, "--modes", 2, *flags.split()).out == f"{fit}\n"
    assert Path("runs/data/model.json").exists()


def test_labels_and_init_fix_the_order_of_the_modes(run_command, frame, empty_report):
    rare_mode = frame["truth"].value_counts().idxmin()
    expected_modes = (frame["truth"] != rare_mode).astype(int)
    frame.assign(known=expected_modes.where(frame.index % 10 == 0)).to_csv("data.csv", index=False)
    run_command(*FIT, "--labels", "known")
    run_command(*FIT, "--init", "run/model.json", "--out", "again")
    for directory in ("run", "again"):
        assert np.mean(read_modes(f"{directory}/modes.csv")["mode"] == expected_modes) > 0.93


def test_files_with_missing_times_keep_their_rows(run_command, frame, empty_report):
    parts = [frame[:400].drop(range(100, 110)), frame[400:]]
    parts[0].to_csv("data.csv", index=False)
    parts[1].iloc[:, ::-1].rename(columns=str.title).to_parquet("more.parquet")
    assert "10 more are missing" in run_command(*FIT, "more.parquet", "--time", "t").err
    modes, kept = read_modes("run/modes.csv"), pd.concat(parts)
    assert modes["record"].tolist() == [0] * 390 + [1] * 200
    assert modes["row"].tolist() == [*range(390), *range(200)]
    np.testing.assert_allclose(modes["time"], kept["t"])
    assert np.flatnonzero(modes["prediction_level"].isna()).tolist() == [0, 100, 390]
    assert si.metrics.mode_accuracy(kept["truth"].to_numpy(), modes["mode"].to_numpy()) > 0.93


def test_column_number_must_select_the_same_signal_in_every_file(run_command, frame, empty_report):
    frame[["t", "level", "pump"]].to_csv("swapped.csv", index=False)
    err = run_command("fit", "data.csv", "swapped.csv", "--output", 3, "--input", 2, status=2).err
    assert "column 3 is 'pump', where 'level' is expected" in err
    frame.rename(columns={"level": "1"}).to_csv("scope.csv", index=False)
    run_command("fit", "scope.csv", "--output", 1, "--modes", 1)
    assert (
        "column 1 is 't'" in run_command("apply", "runs/scope/model.json", "data.csv", status=2).err
    )


def test_states_select_the_state_space_family(run_command):
    problem = problems.simulate_random_state_space(0, 400, n_modes=2)
    np.save("data.npy", np.c_[problem.u, problem.y])
    out = run_command(
        "fit", "data.npy", "--output", 2, "--input", 1, "--modes", 2, "--states", 2
    ).out
    assert out.startswith("Jump Markov linear model with 2 modes and 2 states")
    run_command("apply", "runs/data/model.json", "data.npy", "--out", "new.csv", "--particles", 5)
    for path in ("runs/data/modes.csv", "new.csv"):
        assert si.metrics.mode_accuracy(problem.modes, read_modes(path)["mode"].to_numpy()) > 0.9


def test_custom_model_is_fitted_and_applied(run_command):
    out = run_command("fit", "data.csv", *COLUMNS, "--model", "user.py:gains", "--out", "run").out
    assert "gain = [" in out
    applied = run_command("apply", "run/model.json", "data.csv", "--model", "user.py:gains").out
    fitted = read_settings("run")["result"]["log_likelihood"]
    assert f"Log-likelihood: {fitted:.4f}" in applied
    assert "--model" in run_command("apply", "run/model.json", "data.csv", status=2).err


def test_module_class_gives_a_reproducible_fit(run_command, empty_report):
    arguments = ["fit", "data.csv", *COLUMNS, "--model", "user.py:Network", "--max-iterations", 1]
    first = run_command(*arguments).out
    torch.rand(3)
    assert "layer.weight" in first
    assert run_command(*arguments, "--force").out == first


def test_column_name_is_never_written_as_a_formula(run_command, frame, empty_report):
    name = '=HYPERLINK("x");=1+1,@a'
    frame.rename(columns={"level": name}).to_csv("data.csv", index=False)
    run_command("fit", "data.csv", "--output", name, "--modes", 1, "--terms", f"1,{name}[t-1]")
    run_command("apply", "runs/data/model.json", "data.csv", "--out", "new.csv")
    for separator in ",;":
        header = next(csv.reader(Path("new.csv").read_text().splitlines(), delimiter=separator))
        assert all(cell[0].isalpha() for cell in header)
    assert si.load("runs/data/model.json").outputs == [name]


def format_export(frame, form):
    """Return the bytes of `frame` (columns date, pump and level) as another program saves it."""
    with_unit = frame.assign(**{"ambient °C": 20.5}).to_csv(index=False)
    match form:
        case "utf-16" | "cp1252":
            return with_unit.encode(form)
        case "gzip":
            return gzip.compress(with_unit.encode())
        case "R":
            frame = frame.astype({"date": str}).rename(str)
            return frame.to_csv(index_label=False, quoting=csv.QUOTE_NONNUMERIC).encode()
        case "times of day":
            return frame.assign(date=frame["date"].dt.time).to_csv(index=False).encode()
        case "newest first":
            return frame[::-1].to_csv(index=False).encode()


@pytest.mark.parametrize("form", ["utf-16", "cp1252", "gzip", "R", "times of day", "newest first"])
def test_exported_forms_give_the_result_of_the_clean_file(run_command, frame, empty_report, form):
    dates = pd.date_range("2026-03-05 23:00", periods=200, freq="min")
    frame = frame[:200].assign(date=dates)[["date", "pump", "level"]].drop([70, 71])
    frame.to_csv("data.csv", index=False)
    file_name = "export.csv.gz" if form == "gzip" else "export.csv"
    Path(file_name).write_bytes(format_export(frame, form))
    expected_summary = run_command(*FIT).out
    assert run_command("fit", file_name, *FIT[2:], "--out", "export").out == expected_summary
    expected = read_modes("run/modes.csv").drop(columns="row")
    actual = read_modes("export/modes.csv").drop(columns="row")
    np.testing.assert_array_equal(actual[::-1] if form == "newest first" else actual, expected)


def test_no_time_reads_the_rows_as_consecutive(run_command, frame, empty_report):
    frame.drop(range(100, 110)).to_csv("data.csv", index=False)
    run_command(*FIT, "--no-time")
    assert read_settings("run")["result"]["n_scored"] == 590 - 1


def test_business_days_have_no_gaps(run_command, frame, empty_report):
    frame.assign(t=pd.bdate_range("2024-01-01", periods=600)).to_csv("data.csv", index=False)
    run_command(
        *FIT,
        "--time",
        "t",
        "--lags",
        5,
        "--modes",
        1,
        "--degree",
        1,
        "--no-select",
        "--no-outliers",
    )
    assert read_settings("run")["result"]["n_scored"] == 600 - 5


def test_different_intervals_are_an_error_only_under_time(run_command, frame, empty_report):
    frame.assign(t=2 * frame["t"]).to_csv("slow.csv", index=False)
    message = "slow.csv has a sampling interval of 0.2"
    assert message in run_command(*FIT, "slow.csv", "--time", "t", status=2).err
    assert f"Warning: {message}" in run_command(*FIT, "slow.csv", "--modes", 1).err


@pytest.mark.parametrize("flags", [[], ["--no-outliers"]])
def test_settings_list_the_masked_outliers(run_command, frame, empty_report, flags):
    frame.loc[100, "level"] = -999.0
    frame[::-1].to_csv("data.csv", index=False)
    run_command(*FIT, *flags)
    outlier = {"record": 0, "row": 499, "signal": "level", "value": -999.0}
    assert read_settings("run")["result"]["outliers"] == ([] if flags else [outlier])


@pytest.mark.parametrize(("flag", "is_shared"), [("C,R", True), ("", False)])
def test_shared_names_state_space_matrices(run_command, flag, is_shared):
    problem = problems.simulate_random_state_space(0, 400, n_modes=2)
    np.save("data.npy", np.c_[problem.u, problem.y, problem.modes])
    columns = "--output", 2, "--input", 1, "--labels", 3
    run_command("fit", "data.npy", *columns, "--states", 2, "--shared", flag, "--diagonal", "R")
    model = si.load("runs/data/model.json")
    assert [bool((each[0] == each[1]).all()) for each in (model.C, model.R)] == [is_shared] * 2
