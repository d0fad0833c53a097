import errno
import io
import itertools
import json
import pickle
import re
import subprocess
import sys
import time
import urllib.request
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from switchid import InputError
from switchid.core.events import IterationEvent
from switchid.reporting import tensorboard_internals
from switchid.reporting.monitor import Monitor


def make_event(value, stage="em", **scalars):
    return IterationEvent(stage, {"log_likelihood": value, **scalars}, lambda: f"model {value}")


def read_scalars(directory):
    run = EventAccumulator(str(directory)).Reload()
    return {tag: [(p.step, p.value) for p in run.Scalars(tag)] for tag in run.Tags()["scalars"]}


def read_settings(directory):
    (content,) = EventAccumulator(str(directory)).Reload().PluginTagToContent("hparams").values()
    hparams = parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in hparams.items()}


def install_clock(seconds, monkeypatch):
    clock = itertools.count(0.0, seconds)
    monkeypatch.setattr("switchid.reporting.monitor.monotonic", lambda: next(clock))


def test_history_includes_callback_scalars():
    calls = []

    def callback(iteration, model):
        calls.append((iteration, model))
        return {"held_out": torch.tensor(2.0 * iteration)}

    with Monitor(callback=callback) as monitor:
        monitor(make_event(-3.0, "search", step_size=0.5))
        monitor(make_event(-2.0))
        monitor(make_event(-1.0))
    history = pickle.loads(pickle.dumps(monitor)).history
    assert calls == [(0, "model -3.0"), (1, "model -2.0"), (2, "model -1.0")]
    assert list(history) == ["log_likelihood", "step_size", "held_out"]
    np.testing.assert_array_equal(history, [[-3, 0.5, 0], [-2, np.nan, 2], [-1, np.nan, 4]])
    assert history.attrs["stages"] == {0: "search", 1: "em"}


def test_default_monitor_builds_no_model_and_imports_no_tensorboard(tmp_path):
    script = """
import sys
from switchid.core.events import IterationEvent
from switchid.reporting.monitor import Monitor
with Monitor() as monitor:
    monitor(IterationEvent("em", {"log_likelihood": 1.0}, None))
    monitor.log_final_scores({"bic": 1.0})
assert "tensorboard" not in sys.modules and "matplotlib" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stderr, list(tmp_path.iterdir())) == (0, b"", [])


def test_scalars_are_on_disk_while_the_fit_runs(tmp_path):
    tag = "inclusion/0/`<b>flow m³/h $x$`[t-1]"
    settings = {"n_modes": np.int64(2), "lags": [1, 3], "select": True, "init": None}
    with Monitor(log_dir=tmp_path, settings=settings) as monitor:
        monitor(make_event(-2.0, **{tag: 0.25}))
        monitor(make_event(-1.0))
        assert read_scalars(tmp_path) == {"log_likelihood": [(0, -2), (1, -1)], tag: [(0, 0.25)]}
        monitor.log_final_scores({"bic": 7.0, "converged": True})
    assert read_scalars(tmp_path)["final/bic"] == [(2, 7.0)]
    assert read_settings(tmp_path) == {"n_modes": 2, "lags": "[1, 3]", "select": True}


def test_tensorboard_server_reads_scalars_and_settings(tmp_path):
    for bic in (5.0, 7.0):
        with Monitor(log_dir=tmp_path / "fit", settings={"n_modes": 2}) as monitor:
            monitor(make_event(-bic))
            monitor.log_final_scores({"bic": bic})
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line)))

            def fetch_json(path, **query):
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with opener.open(f"{url}data/plugin/{path}?{urlencode(query)}") as response:
                    return json.load(response)

            for _ in range(300):
                if sum(map(len, fetch_json("scalars/tags").values())) == 4:
                    break
                time.sleep(0.1)
            curve = fetch_json("scalars/scalars", run="fit-2", tag="log_likelihood")
            request = json.dumps({"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"]})
            trials = fetch_json("hparams/session_groups", request=request)["sessionGroups"]
        finally:
            server.terminate()
    assert [point[1:] for point in curve] == [[0, -7.0]]
    rows = {row["name"]: (row["hparams"], row["metricValues"][0]["value"]) for row in trials}
    assert rows == {"fit": ({"n_modes": 2}, 5.0), "fit-2": ({"n_modes": 2}, 7.0)}


def test_existing_run_gets_numeric_suffix(tmp_path):
    for value in (1.0, 2.0, 3.0):
        with Monitor(log_dir=f"{tmp_path}/run/") as monitor:
            monitor(make_event(value))
    actual = {path.name: read_scalars(path)["log_likelihood"] for path in tmp_path.iterdir()}
    assert actual == {"run": [(0, 1)], "run-2": [(0, 2)], "run-3": [(0, 3)]}


def test_rejected_fit_leaves_no_event_file(tmp_path):
    with pytest.raises(InputError), Monitor(log_dir=tmp_path):
        raise InputError("bad data")
    assert not list(tmp_path.iterdir())


def test_each_candidate_logs_to_a_subdirectory(tmp_path):
    with Monitor(log_dir=tmp_path, settings={"n_modes": range(1, 3), "seed": 4}) as monitor:
        for n_modes in (1, 2):
            with monitor.create_child(f"modes={n_modes}", {"n_modes": n_modes}) as child:
                child(make_event(float(n_modes)))
    assert read_scalars(tmp_path / "modes=2") == {"log_likelihood": [(0, 2)]}
    assert read_settings(tmp_path / "modes=1") == {"n_modes": 1, "seed": 4}


def test_full_disk_stops_logging_only(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Monitor(log_dir=tmp_path) as monitor:
        monitor(make_event(1.0))
        monkeypatch.setattr(tensorboard_internals.RecordWriter, "write", raise_disk_full)
        with pytest.warns(RuntimeWarning, match="No space left"):
            monitor(make_event(2.0))
        monitor(make_event(3.0))
    assert monitor.n_iterations == 3
    assert read_scalars(tmp_path) == {"log_likelihood": [(0, 1)]}


@pytest.mark.parametrize(
    ("progress", "seconds", "is_shown", "warning_count"),
    [
        (None, 0.01, False, 0),
        (None, 0.4, True, 0),
        (None, 2, True, 1),
        (True, 0.01, True, 0),
        (False, 2, False, 0),
    ],
)
def test_progress_depends_on_iteration_time(
    progress, seconds, is_shown, warning_count, monkeypatch, capsys
):
    install_clock(seconds, monkeypatch)
    with Monitor(progress) as monitor:
        for _ in range(10):
            monitor(make_event(-1234.5))
    out, err = capsys.readouterr()
    assert out == ""
    assert ("log-likelihood -1,234.50" in err) == is_shown
    assert err.count("may take 3 min") == err.count("may take") == warning_count


def test_progress_without_a_terminal_is_plain_lines(monkeypatch, capsys):
    install_clock(4.0, monkeypatch)
    with Monitor(True, expected_iterations=4) as monitor:
        for value in (-1000.0, -3.0, -2.0, -1.0):
            monitor(make_event(value))
    assert capsys.readouterr().err == (
        "em: iteration 1 [00:04, log-likelihood -1,000.00]\n"
        "em: iteration 4 [00:16, log-likelihood -1.00]\n"
    )


def test_progress_on_a_terminal_redraws_and_erases_one_line(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    install_clock(0.2, monkeypatch)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Monitor(True) as monitor:
        monitor(make_event(-2.0))
        monitor(make_event(-1.0))
    assert [text.strip() for text in terminal.getvalue().split("\r") if text] == [
        "em: iteration 1 [00:00, log-likelihood -2.00]",
        "em: iteration 2 [00:00, log-likelihood -1.00]",
        "",
    ]


def test_private_api_writes_the_events_of_the_public_writer(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "public") as writer:
        writer.add_scalar("log_likelihood", -2.0, 0)
    with Monitor(log_dir=tmp_path / "private") as monitor:
        monitor(make_event(-2.0))
    expected, actual = (
        list(LegacyEventFileLoader(str(next((tmp_path / name).iterdir()))).Load())
        for name in ("public", "private")
    )
    assert actual[0].file_version == expected[0].file_version
    assert (actual[-1].step, actual[-1].summary) == (expected[-1].step, expected[-1].summary)


@pytest.mark.parametrize(
    "arguments",
    [
        {"progress": "yes"},
        {"log_dir": 3},
        {"log_dir": ""},
        {"log_dir": __file__},
        {"callback": 1},
        {"callback": lambda *_: 0.5},
        {"callback": lambda *_: {"score": "high"}},
        {"callback": lambda *_: {"log_likelihood": 1.0}},
    ],
)
def test_invalid_argument_is_named(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))), Monitor(**arguments) as monitor:
        monitor(make_event(1.0))
