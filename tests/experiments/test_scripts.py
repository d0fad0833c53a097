"""Each of the papers' scripts at a small size, and the sweep runner."""

import importlib
import json
import os
from functools import partial

import narx_table_1
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from matplotlib.image import imread
from support import narx_trials, problems, sweep
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import switchid as si

POSTER = "--rows 200 --iterations 20 --burn-in 10"
# A script's options, and the tables and figures that it must write.
SCRIPTS = {
    "narx_table_1": ("--rows 300", "table_1", "table_1"),
    "narx_figure_2": ("--rows 300 --noise 0.012 --multiples 0.5 1", "figure_2", "figure_2"),
    "narx_figures_3_4": ("--rows 300", "figure_3", "figure_3 figure_4"),
    "narx_figure_5": ("--rows 300 --probabilities 0.7", "figure_5", "figure_5"),
    "narx_figure_6": ("--rows 200 300", "figure_6", "figure_6"),
    "narx_tables_2_3": ("--rows 400", "table_2 table_3", "table_2"),
    "narx_figure_7": ("--rows 400", "figure_7", "figure_7"),
    "poster_example_1": (POSTER, "example_1", "example_1"),
    "poster_example_2": (POSTER, "example_2", "example_2"),
}


def run_script(name, directory, options, tables, figures):
    """The results of one seed, after checking that all the files are there."""
    importlib.import_module(name).main(["--seeds", "1", "--out", str(directory), *options])
    for table in tables.split():
        assert len(pd.read_csv(directory / f"{table}.csv")) > 1
    for figure in figures.split():
        assert imread(directory / f"{figure}.png").std() > 0.02
    results = [json.loads(path.read_text())["result"] for path in directory.glob("results/*")]
    assert len(list(directory.glob("logs/*/events.*"))) == len(results)
    return pd.DataFrame(results)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_simulated_experiment_runs(name, tmp_path):
    options, tables, figures = SCRIPTS[name]
    results = run_script(name, tmp_path, options.split(), tables, figures)
    if name.startswith("poster"):
        assert (results.h2_error < results.start_h2_error).any()
    else:
        assert results.filter(["accuracy", "accuracy_decoded"]).max(axis=None) > 70


@pytest.fixture
def dances(tmp_path, rng):
    """A simulated stand-in: a bee that waggles, and then turns right and left in turn."""
    modes = np.tile(np.repeat([0, 1, 0, 2], 25), 2)
    for number in range(1, 7):
        swing = 0.4 * (modes == 0) * (-1) ** np.arange(200)
        angle = np.cumsum(rng.normal(np.array([0, 0.2, -0.2])[modes], 0.02)) + swing
        position = {"x": np.cumsum(np.cos(angle)), "y": np.cumsum(np.sin(angle))}
        dance = pd.DataFrame({**position, "theta": np.angle(np.exp(1j * angle)), "mode": modes})
        dance.to_csv(tmp_path / f"sequence{number}.csv")
    return ["--data", str(tmp_path)]


def test_the_honeybee_protocol_of_the_paper_runs(dances, tmp_path):
    options = [*dances, "--taus", "0.02"]
    results = run_script(
        "honeybee_paper", tmp_path, options, "table_4 table_5", "figure_8 figure_9"
    )
    assert results.accuracy.mean() > 60


def test_the_label_free_honeybee_protocols_run(dances, tmp_path):
    options = [*dances, "--recipes", "rate over 2", "rate + energy over 5"]
    results = run_script("honeybee_label_free", tmp_path, options, "accuracy", "accuracy")
    assert results.accuracy.mean() > 80


def test_missing_dances_are_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_script("honeybee_paper", tmp_path, ["--data", str(tmp_path)], "", "")
    assert "sequence1.csv" in capsys.readouterr().err


def test_decoded_scores_use_each_modes_own_equation():
    problem = problems.simulate_example_1(0, 100)
    y, u = problem.y[:-1], problem.u[:-1]
    found = narx_trials.predict_by_mode(problem.model, problem)[:, 1:]
    np.testing.assert_allclose(found, [0.9 * u - 0.905 * y, 0.5 * u - 0.4 * y**2])
    with_empty_mode = si.NarxModel(
        [{"u[t-1]": 1.0}, {}], 1.0, problems.make_sticky_transition(2, 0.9)
    )
    assert not narx_trials.predict_by_mode(with_empty_mode, problem)[1].any()


def parse_options(directory, *others):
    return sweep.build_parser("", seeds=1).parse_args(["--out", str(directory), *others])


def test_a_sweep_resumes_after_an_interruption(tmp_path):
    calls, cases = [], sweep.build_grid(name=["a/b", "c"], seed=range(2))

    def trial(scale, name, seed):
        calls.append((name, seed))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return {"score": scale * seed}

    with pytest.raises(KeyboardInterrupt):
        sweep.run_sweep(partial(trial, 1), cases, parse_options(tmp_path))
    assert sweep.run_sweep(partial(trial, 1), cases, parse_options(tmp_path)).score.tolist() == [
        0,
        1,
        0,
        1,
    ]
    assert calls == [("a/b", 0), ("a/b", 1), ("c", 0), ("c", 0), ("c", 1)]
    # Other arguments invalidate the stored results.
    assert sweep.run_sweep(partial(trial, 5), cases, parse_options(tmp_path)).score.tolist() == [
        0,
        5,
        0,
        5,
    ]
    assert len(list(tmp_path.glob("logs/*/events.*"))) == 4


def test_a_case_is_logged_with_its_settings_scores_and_curves(tmp_path):
    def trial(method, seed):
        return {"score": np.float64(0.5), "curves": {"cost": np.array([3.0, 2.0])}}

    sweep.run_sweep(trial, [{"method": "a", "seed": 7}], parse_options(tmp_path))
    log = EventAccumulator(str(tmp_path / "logs" / "method=a,seed=7")).Reload()
    assert [point.value for point in log.Scalars("score")] == [0.5]
    assert [point.value for point in log.Scalars("trace/cost")] == [3.0, 2.0]
    (content,) = log.PluginTagToContent("hparams").values()
    settings = parse_session_start_info_plugin_data(content).hparams
    assert (settings["method"].string_value, settings["seed"].number_value) == ("a", 7)


@pytest.mark.slow
def test_workers_and_a_dask_cluster_give_the_same_numbers(tmp_path):
    def trial(**case):
        return narx_table_1.run_trial(**case) | {"process": os.getpid()}

    def read_numbers(name, *others):
        cases = sweep.build_grid(method=narx_trials.SEARCHES, rows=[200], seed=range(2))
        results = sweep.run_sweep(trial, cases, parse_options(tmp_path / name, *others))
        assert (os.getpid() in set(results.process)) == (not others)
        return results.drop(columns=["seconds", "process"])

    alone = read_numbers("alone")
    pd.testing.assert_frame_equal(read_numbers("two", "--workers", "2"), alone, check_exact=True)
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster:
        on_dask = read_numbers("dask", "--scheduler", cluster.scheduler_address)
    pd.testing.assert_frame_equal(on_dask, alone, check_exact=True)


def test_dask_workers_with_several_threads_are_rejected(tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    local |= {"processes": False, "protocol": "tcp://"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
        options = parse_options(tmp_path, "--scheduler", cluster.scheduler_address)
        with pytest.raises(SystemExit, match="--nthreads 1"):
            sweep.run_sweep(dict, [{"seed": 0}], options)
