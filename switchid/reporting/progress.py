"""Progress output on stderr: one redrawn line on a terminal, and plain lines otherwise."""

import sys
import threading

from tqdm import tqdm

_TERMINAL_INTERVAL_SECONDS = 0.1
# A log file keeps every line, so it is written less often.
_LOG_INTERVAL_SECONDS = 10.0


class _StatusLine(tqdm):
    """tqdm without its monitor thread, and without the lock that fixes the start method."""

    monitor_interval = 0
    _lock = threading.RLock()


class ProgressDisplay:
    """Shows the latest status of one fit, at a limited rate."""

    def __init__(self) -> None:
        self._status_line: _StatusLine | None = None
        self._next_update_time = 0.0

    def show_status(self, text: str, elapsed_seconds: float) -> None:
        if elapsed_seconds < self._next_update_time:
            return
        if not sys.stderr.isatty():
            self._next_update_time = elapsed_seconds + _LOG_INTERVAL_SECONDS
            print(text, file=sys.stderr, flush=True)
            return
        self._next_update_time = elapsed_seconds + _TERMINAL_INTERVAL_SECONDS
        if self._status_line is None:
            self._status_line = _StatusLine(
                desc=text, file=sys.stderr, leave=False, bar_format="{desc}"
            )
        else:
            self._status_line.set_description_str(text)

    def close(self) -> None:
        """Erase the status line."""
        if self._status_line is not None:
            self._status_line.close()
            self._status_line = None


def print_message(text: str) -> None:
    """Print a permanent line to stderr, above any status line."""
    _StatusLine.write(text, file=sys.stderr)


def format_duration(seconds: float) -> str:
    """Format as [H:]MM:SS."""
    return tqdm.format_interval(seconds)
