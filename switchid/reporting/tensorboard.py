"""One TensorBoard run: an event file with scalars, settings and final scores."""

import itertools
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from switchid.core.errors import InputError
from switchid.core.serialization import PathLike
from switchid.core.validation import format_value
from switchid.reporting import tensorboard_internals

_FILE_PREFIX = "events.out.tfevents"


class EventLog:
    """An event file that is flushed after every write.

    Parameters
    ----------
    directory : path-like
        If it already contains a run, the first free one of ``directory-2``, ``directory-3``, ...
    settings : mapping
        Shown in the HParams view. None values are omitted.
    """

    def __init__(self, directory: PathLike, settings: Mapping[str, object]) -> None:
        try:
            self._file = _create_event_file(Path(directory).resolve())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write to log_dir {str(directory)!r}: {error}.") from None
        self.directory = Path(self._file.name).parent
        hyperparameters = {
            name: _convert_setting(value) for name, value in settings.items() if value is not None
        }
        self._write_event(tensorboard_internals.encode_file_version())
        self._write_event(tensorboard_internals.encode_hyperparameters(hyperparameters))

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._write_event(tensorboard_internals.encode_scalars(step, scalars))

    def close(self) -> None:
        # Every event was flushed, so an error here repeats one that has been reported.
        with suppress(OSError):
            self._file.close()

    def delete_file(self) -> None:
        """Remove the event file, so that the next run can use the directory."""
        self.close()
        Path(self._file.name).unlink(missing_ok=True)

    def _write_event(self, event: bytes) -> None:
        if self._file.closed:
            return
        try:
            tensorboard_internals.write_record(self._file, event)
        except OSError as error:
            self.close()
            warnings.warn(
                f"Cannot write to log_dir {str(self.directory)!r}: {error.strerror}. The fit "
                "continues without logging.",
                RuntimeWarning,
                stacklevel=2,
            )


def _create_event_file(requested: Path) -> BinaryIO:
    for number in itertools.count(1):
        directory = requested if number == 1 else requested.with_name(f"{requested.name}-{number}")
        directory.mkdir(parents=True, exist_ok=True)
        if not any(directory.glob(f"{_FILE_PREFIX}.*")):
            with suppress(FileExistsError):
                return (directory / f"{_FILE_PREFIX}.{int(time.time())}.switchid").open("xb")
    raise AssertionError("unreachable")


def _convert_setting(value: object) -> tensorboard_internals.Hyperparameter:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | dict | range):
        return format_value(value)
    return getattr(value, "__name__", type(value).__name__)
