import errno
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import switchid as si

from .commands import FIT, read_files, read_settings

RESULT_FILES = ["model.json", "modes.csv", "report.html", "settings.json"]

requires_posix_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@contextmanager
def start_paused_fit(*arguments):
    """Start a fit in a child process, and yield the process once its callback has paused it."""
    command = [sys.executable, "-m", "switchid", *FIT, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "paused\n"
            yield process
        finally:
            process.kill()


def test_force_replaces_only_the_files_of_the_run(run_command, empty_report):
    assert "Candidates" in run_command(*FIT, "--modes", "1-3").out
    assert si.load("run/model.json").n_modes == 2
    assert len(list(Path("run").glob("*/events.*"))) == 3
    Path("run/notes.txt").write_text("user notes")
    previous_files = read_files("run")
    assert "--force" in run_command(*FIT, "--modes", 1, status=2).err
    assert read_files("run") == previous_files
    run_command(*FIT, "--modes", 1, "--force")
    assert si.load("run/model.json").n_modes == 1
    events, *names = sorted(path.name for path in Path("run").iterdir())
    assert (events[:6], names) == ("events", sorted([*RESULT_FILES, "notes.txt"]))


def test_ctrl_c_saves_the_best_model_so_far(run_command, empty_report):
    err = run_command(*FIT, "--modes", "1-3", "--callback", "user.py:interrupt", status=130).err
    assert "run/model.json" in err
    assert (read_settings("run")["status"], si.load("run/model.json").n_modes) == ("interrupted", 2)
    assert "interrupted" in run_command("apply", "run/model.json", "data.csv").err


def test_ctrl_c_under_force_keeps_both_results(run_command, empty_report):
    run_command(*FIT, "--modes", 1)
    previous_files = read_files("run")
    run_command(*FIT, "--force", "--callback", "user.py:interrupt", status=130)
    assert previous_files.items() <= read_files("run").items()
    assert read_settings("run/unfinished")["status"] == "interrupted"
    assert si.load("run/unfinished/model.json").n_modes == 2


def test_full_disk_preserves_the_previous_run(run_command, empty_report, monkeypatch):
    def write_to_full_disk(_, file, __):
        file.write(b"0,0")
        raise OSError(errno.ENOSPC, "No space left on device")

    run_command(*FIT, "--modes", 1)
    run_command("apply", "run/model.json", "data.csv", "--out", "run/new.csv")
    previous_files = read_files("run")
    monkeypatch.setattr("pyarrow.csv.write_csv", write_to_full_disk)
    assert "No space left" in run_command(*FIT, "--force", status=1).err
    run_command("apply", "run/model.json", "data.csv", "--out", "run/new.csv", status=1)
    assert previous_files.items() <= read_files("run").items()
    assert not list(Path("run").rglob(".*"))


def test_status_is_not_finished_while_files_of_two_runs_mix(run_command, empty_report, monkeypatch):
    run_command(*FIT, "--modes", 1)
    statuses, replace_file = {}, Path.replace

    def record_status(source, target):
        if source.parent.name == "unfinished" and Path(target).parent.name == "run":
            statuses[source.name] = read_settings("run")["status"]
        return replace_file(source, target)

    monkeypatch.setattr(Path, "replace", record_status)
    run_command(*FIT, "--modes", 1, "--force")
    assert set(statuses.values()) == {"started"}
    assert list(statuses)[-1] == "settings.json"
    assert read_settings("run")["status"] == "finished"


@requires_posix_signals
def test_sigkill_while_saving_leaves_the_status_started(frame):
    with start_paused_fit("--callback", "user.py:pause_in_report") as process:
        process.kill()
    assert si.load("run/model.json").n_modes == 2
    assert not Path("run/report.html").exists()
    assert read_settings("run")["status"] == "started"


@requires_posix_signals
def test_sigterm_saves_the_best_model_so_far(frame):
    with start_paused_fit("--callback", "user.py:pause") as process:
        process.terminate()
        assert process.wait(timeout=60) == 130
    assert si.load("run/model.json").n_modes == 2
    assert read_settings("run")["status"] == "interrupted"


@requires_posix_signals
def test_running_fit_blocks_force_until_it_is_killed(run_command, empty_report):
    run_command(*FIT)
    previous_files = read_files("run")
    with start_paused_fit("--force", "--callback", "user.py:pause"):
        assert "Another fit is writing to run" in run_command(*FIT, "--force", status=2).err
    assert previous_files.items() <= read_files("run").items()
    run_command(*FIT, "--force", "--modes", 1)
    assert si.load("run/model.json").n_modes == 1


def test_force_removes_the_logs_of_earlier_refits(run_command, empty_report):
    run_command(*FIT, "--modes", 1)
    Path("run/masked=3").mkdir()
    Path("run/masked=3/events.out.tfevents.1").touch()
    run_command(*FIT, "--modes", 1, "--force", "--no-outliers")
    assert not Path("run/masked=3").exists()
