"""The run directory, written so that no failure loses an earlier result or misstates a status.

`settings.json` is the commit record: it says "finished" only after every other file is in place.
"""

import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import StrEnum, auto
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from switchid.cli.data import find_row_samples, write_modes
from switchid.cli.readers import Table
from switchid.core.errors import InputError
from switchid.core.serialization import write_text
from switchid.fitting.result import Fit
from switchid.model.base import Model, SamplingOptions
from switchid.reporting.residuals import predict_one_step

MODEL_FILE = "model.json"
MODES_FILE = "modes.csv"
REPORT_FILE = "report.html"
SETTINGS_FILE = "settings.json"
_LOCK_FILE = ".lock"
# The TensorBoard logs of the fit, of each candidate of a range, and of each refit without outliers.
_EVENT_PATTERNS = [f"{subrun}events.out.tfevents.*" for subrun in ("", "*modes=*/", "masked=*/")]
_STAGING_DIRECTORY = "unfinished"


class RunStatus(StrEnum):
    STARTED = auto()
    INTERRUPTED = auto()
    FINISHED = auto()


def list_run_files(directory: Path) -> list[Path]:
    """Return the files that a fit wrote in `directory`, with the event files of its sub-runs."""
    paths = [directory / name for name in (MODEL_FILE, MODES_FILE, REPORT_FILE, SETTINGS_FILE)]
    event_paths = {path for pattern in _EVENT_PATTERNS for path in directory.glob(pattern)}
    return [path for path in paths if path.exists()] + sorted(event_paths)


def create_unique_directory(path: Path) -> Path:
    """Create the first of path, path-2, path-3, ... that does not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        directory = path if number == 1 else path.with_name(f"{path.name}-{number}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


@contextmanager
def open_run_directory(directory: Path, force: bool, data_paths: Sequence[Path]) -> Iterator[Path]:
    """Lock `directory`, and yield the directory to write the run to.

    That is `directory` itself, unless it contains a run and `force` is set. Then it is a staging
    subdirectory, whose files replace that run when the context exits without an exception.
    """
    with _lock_directory(directory):
        previous_paths = list_run_files(directory)
        if previous_paths and not force:
            raise InputError(f"{directory} contains a run. Choose another --out, or add --force.")
        for path in data_paths:
            if path.resolve() in map(Path.resolve, previous_paths):
                raise InputError(f"The run would replace its data, {path}. Choose another --out.")
        target = directory
        if previous_paths:
            target = create_unique_directory(directory / _STAGING_DIRECTORY)
        try:
            write_settings(target, RunStatus.STARTED, {})
            yield target
        except BaseException:
            # A run without a model has no value, and would make the next attempt need --force.
            if not (target / MODEL_FILE).exists():
                _remove_files(list_run_files(target), directory)
            raise
        if previous_paths:
            _replace_run(directory, previous_paths, target)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock, which the system releases if the process is killed."""
    is_new = not directory.exists()
    lock = FileLock(directory / _LOCK_FILE)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another fit is writing to {directory}. Choose another --out, or wait until it ends."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (directory / _LOCK_FILE).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                directory.rmdir()  # Succeeds only if the run left nothing.


def _replace_run(directory: Path, previous_paths: list[Path], staging_directory: Path) -> None:
    """Move the staged run over the previous one. The status is "started" while the two mix."""
    sources = {
        directory / path.relative_to(staging_directory): path
        for path in sorted(list_run_files(staging_directory), key=lambda p: p.name == SETTINGS_FILE)
    }

    def move_remaining_files() -> None:
        _remove_files([path for path in previous_paths if path not in sources], directory)
        for target, source in sources.items():
            if source.exists():
                target.parent.mkdir(exist_ok=True)
                source.replace(target)

    try:
        write_settings(directory, RunStatus.STARTED, {})
        move_remaining_files()
    except KeyboardInterrupt:
        # The previous run is no longer intact, so the replacement must complete.
        move_remaining_files()
    shutil.rmtree(staging_directory)


def _remove_files(paths: list[Path], root: Path) -> None:
    """Remove `paths`, and the subdirectories of `root` that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
        for parent in itertools.takewhile(lambda parent: parent != root, path.parents):
            with suppress(OSError):
                parent.rmdir()


def write_settings(directory: Path, status: RunStatus, settings: Mapping[str, Any]) -> None:
    """Write `settings.json` atomically."""
    document = {"switchid": version("switchid"), "status": status, **settings}
    write_text(directory / SETTINGS_FILE, json.dumps(document, indent=1, default=str) + "\n")


def read_settings(model_path: Path) -> dict[str, Any]:
    """Return the settings of the run that `model_path` belongs to, or {} if it belongs to none."""
    with suppress(OSError, ValueError):
        settings = json.loads(model_path.with_name(SETTINGS_FILE).read_bytes())
        if model_path.name == MODEL_FILE and isinstance(settings, dict) and "switchid" in settings:
            return settings
    return {}


def save_model(
    directory: Path, model: Model, status: RunStatus, settings: Mapping[str, Any]
) -> None:
    """Save the settings and then the model, so that no model exists without its status."""
    write_settings(directory, status, settings)
    model.save(directory / MODEL_FILE)


def save_run(
    directory: Path, fit: Fit, tables: Sequence[Table], settings: Mapping[str, Any]
) -> None:
    """Write every file of a completed fit: the model first, and the status "finished" last."""
    from switchid.reporting.html import write_report

    score_names = ("log_likelihood", "bic", "n_scored", "converged", "stop_reason", "warnings")
    result = {name: getattr(fit, name) for name in (*score_names, "choices")}
    settings = {**settings, "result": {**result, "outliers": fit.outliers.to_dict("records")}}
    try:
        save_model(directory, fit.model, RunStatus.STARTED, settings)
        # The standard errors are computed here, after the model is safe.
        report_data = fit.report_data
        dataset = report_data.dataset
        predictions = predict_one_step(fit.model, dataset, SamplingOptions())
        samples = find_row_samples(dataset)
        write_modes(
            directory / MODES_FILE,
            tables,
            dataset.outputs.names,
            report_data.modes[samples],
            report_data.mode_probs[samples],
            {"prediction": predictions.mean[samples]},
        )
        write_report(report_data, directory / REPORT_FILE, predictions)
    except KeyboardInterrupt:
        save_model(directory, fit.model, RunStatus.INTERRUPTED, settings)
        raise
    write_settings(directory, RunStatus.FINISHED, settings)
