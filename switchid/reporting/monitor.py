"""The event handler of a fit: history, user callback, progress output and TensorBoard log."""

import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from switchid.core.errors import InputError
from switchid.core.events import IterationEvent
from switchid.core.serialization import PathLike
from switchid.core.validation import format_value
from switchid.reporting.progress import ProgressDisplay, format_duration, print_message

if TYPE_CHECKING:
    from switchid.reporting.tensorboard import EventLog

# The model's type depends on the family.
type Callback = Callable[[int, Any], Mapping[str, float] | None]

# With progress=None, a fit that ends before this prints nothing.
_PROGRESS_DELAY_SECONDS = 1.5
_SLOW_FIT_SECONDS = 60.0
# The time per iteration is a median over this many, which excludes one that compiled a kernel.
_TIMING_WINDOW = 3


class Monitor:
    """A context manager that receives the `IterationEvent` objects of a fit.

    Parameters
    ----------
    progress : bool or None
        Whether to show progress on stderr. None shows it after a short delay.
    log_dir : path-like, optional
        The TensorBoard run. If it already contains one, a numeric suffix is appended.
    callback : callable, optional
        ``callback(iteration, model)``, which returns None or a dict of additional scalars.
    settings : mapping, optional
        The arguments of the fit, for TensorBoard's HParams view.
    expected_iterations : int
        The typical iteration count, from which the duration is extrapolated.
    """

    def __init__(
        self,
        progress: bool | None = None,
        log_dir: PathLike | None = None,
        callback: Callback | None = None,
        settings: Mapping[str, Any] | None = None,
        expected_iterations: int = 100,
    ) -> None:
        if not (progress is None or isinstance(progress, bool | np.bool_)):
            raise InputError(f"progress must be True, False or None; got {format_value(progress)}.")
        if not (log_dir is None or (isinstance(log_dir, str | os.PathLike) and log_dir != "")):
            raise InputError(f"log_dir must be a directory path; got {format_value(log_dir)}.")
        if not (callback is None or callable(callback)):
            raise InputError(
                f"callback must be a function of (iteration, model); got {format_value(callback)}."
            )
        self._progress = None if progress is None else bool(progress)
        self._log_dir, self._callback = log_dir, callback
        self._settings = dict(settings or {})
        self._expected_iterations = min(
            expected_iterations, self._settings.get("max_iterations") or expected_iterations
        )
        self._history: list[dict[str, float]] = []
        self._stage_starts: dict[int, str] = {}
        self._stage: str | None = None
        self._timestamps = [monotonic()]
        self._event_log: EventLog | None = None
        self._display = ProgressDisplay()
        self._name = ""
        self._root = self
        self._has_warned = False
        self._has_children = False

    def __enter__(self) -> Self:
        if self._log_dir is not None:
            from switchid.reporting.tensorboard import EventLog

            self._event_log = EventLog(self._log_dir, self._settings)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._display.close()
        if self._event_log is not None:
            if exception_type is not None and not self._history and not self._has_children:
                self._event_log.delete_file()
            self._event_log.close()
        # A Fit keeps its monitor, and must be picklable.
        self._event_log = self._callback = None

    def __call__(self, event: IterationEvent) -> None:
        iteration, scalars = len(self._history), dict(event.scalars)
        if self._callback is not None:
            result = self._callback(iteration, event.build_model())
            scalars |= _parse_callback_result(result, scalars)
        self._history.append(scalars)
        if event.stage != self._stage:
            self._stage_starts[iteration] = self._stage = event.stage
        if self._event_log is not None:
            self._event_log.write_scalars(iteration, scalars)
        self._timestamps.append(monotonic())
        if self._progress or (
            self._progress is None and self._elapsed_seconds > _PROGRESS_DELAY_SECONDS
        ):
            self._check_duration()
            self._show_progress(event)

    @property
    def n_iterations(self) -> int:
        return len(self._history)

    @property
    def history(self) -> pd.DataFrame:
        """One row per iteration. ``attrs["stages"]`` maps each stage's first one to its name."""
        history = pd.DataFrame(self._history, dtype=np.float64).rename_axis("iteration")
        history.attrs["stages"] = dict(self._stage_starts)
        return history

    @property
    def directory(self) -> Path | None:
        """The directory of the open TensorBoard run."""
        return None if self._event_log is None else self._event_log.directory

    @property
    def _elapsed_seconds(self) -> float:
        return self._timestamps[-1] - self._root._timestamps[0]

    def log_final_scores(self, scores: Mapping[str, float]) -> None:
        """Log `scores` with the prefix ``final/``. Call this inside the ``with`` block."""
        if self._event_log is not None:
            scalars = {f"final/{name}": float(value) for name, value in scores.items()}
            self._event_log.write_scalars(len(self._history), scalars)

    def create_child(self, name: str, settings: Mapping[str, Any]) -> Monitor:
        """Return the monitor of one candidate model size, which logs to the subdirectory `name`."""
        child = Monitor(
            self._progress,
            None if self.directory is None else self.directory / name,
            self._callback,
            {**self._settings, **settings},
            self._expected_iterations,
        )
        child._name, child._root = name, self._root
        self._has_children = True
        return child

    def warn_if_slow(self, seconds_per_iteration: float, remaining_iterations: int) -> None:
        """Print the extrapolated duration of the fit, once, if it exceeds a minute."""
        seconds = self._elapsed_seconds + seconds_per_iteration * remaining_iterations
        if (
            seconds > _SLOW_FIT_SECONDS
            and self._progress is not False
            and not self._root._has_warned
        ):
            self._root._has_warned = True
            print_message(
                f"switchid: this fit may take {seconds / 60:.0f} min or more, at "
                f"{seconds_per_iteration:.2g} s per iteration. Press Ctrl-C to stop it, or reduce "
                "max_iterations."
            )

    def _check_duration(self) -> None:
        if not self._root._has_warned and self.n_iterations >= _TIMING_WINDOW:
            durations = np.diff(self._timestamps[-_TIMING_WINDOW - 1 :])
            remaining_iterations = max(self._expected_iterations - self.n_iterations, 0)
            self.warn_if_slow(statistics.median(durations), remaining_iterations)

    def _show_progress(self, event: IterationEvent) -> None:
        label, details = (
            f"{self._name} {event.stage}".strip(),
            format_duration(self._elapsed_seconds),
        )
        if "log_likelihood" in event.scalars:
            details += f", log-likelihood {event.scalars['log_likelihood']:,.2f}"
        text = f"{label}: iteration {self.n_iterations} [{details}]"
        self._display.show_status(text, self._elapsed_seconds)


def _parse_callback_result(result: Any, logged: Mapping[str, float]) -> dict[str, float]:
    if result is None:
        return {}
    try:
        scalars = {str(name): float(value) for name, value in result.items()}
    except AttributeError, TypeError, ValueError, RuntimeError:
        raise InputError(
            f"callback must return None or a dict of numbers; got {format_value(result)}."
        ) from None
    if duplicates := sorted(scalars.keys() & logged.keys()):
        raise InputError(
            f"callback returned the key {duplicates[0]!r}, which the fit already logs. Rename it."
        )
    return scalars
