"""Figures of a fit. A long record is reduced to its range in each of a fixed number of bins."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, dates
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import parse_count, parse_names
from switchid.reporting.formatting import escape_control_characters
from switchid.reporting.report_data import ReportData
from switchid.reporting.residuals import ResidualDiagnostics

# Each mode with the (4, segments) endpoints x0, y0, x1, y1 of its line segments.
type LineSegments = list[tuple[int, Array]]

MAX_PANELS = 6
MAX_UNBINNED_SAMPLES = 4000
_BIN_COUNT = 1000
_MAX_THICK_LINE_POINTS = 400
_MAX_MARKED_ITERATIONS = 60
_MAX_LISTED_STAGES = 4
_MAX_DRAWN_BOUNDARIES = 50
_MAX_LABEL_LENGTH = 70
_WIDTH_INCHES = 10
DARK_GRAY, LIGHT_GRAY = "#30343b", "#b9bec7"
# The first eight follow Okabe and Ito's palette for color-blind readers.
_MODE_COLORS = [
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#d9cc2b", "#5d3a9b"),
    *(to_hex(colormaps["tab20b"](index * 9 % 20)) for index in range(20)),
    *("#000000", "#808080", "#e41a1c", "#00e5e5"),
]


def get_mode_color(mode: int) -> str:
    return _MODE_COLORS[mode % len(_MODE_COLORS)]


def plot_fit(
    data: ReportData,
    start: int | None = None,
    stop: int | None = None,
    signals: Sequence[str] | None = None,
) -> Figure:
    """Create a pyplot figure of the signals, colored by mode, above the mode probabilities.

    Parameters
    ----------
    data : ReportData
    start, stop : int, optional
        The range of the user's samples, counted in time order through all records.
    signals : sequence of str, optional
        The names of the outputs and inputs to draw. By default the first six.
    """
    from matplotlib import pyplot

    available = data.dataset.outputs.names + data.dataset.inputs.names
    names = available[:MAX_PANELS] if signals is None else parse_names(signals, "signals")
    if unknown := [name for name in names if name not in available]:
        raise InputError(f"signals must be among {list(available)}; got {unknown[0]!r}.")
    present = np.flatnonzero(data.present_mask)
    start = 0 if start is None else parse_count(start, "start", 0)
    stop = len(present) if stop is None else parse_count(stop, "stop")
    selected = present[start:stop]
    if not len(selected):
        raise InputError(
            f"start={start} and stop={stop} select none of the {len(present):,} samples."
        )
    indices = [available.index(name) for name in names]
    figure = draw_signals(pyplot.figure(), data, indices, selected[0], selected[-1] + 1)
    if signals is None and len(available) > MAX_PANELS:
        title = f"{MAX_PANELS} of {len(available)} signals; select others with signals="
        figure.suptitle(title, size="medium")
    return figure


def draw_signals(
    figure: Figure, data: ReportData, signals: Sequence[int], start: int, stop: int
) -> Figure:
    """Draw samples `start` to `stop` of the dataset. `signals` indexes the outputs, then inputs."""
    dataset, output_count = data.dataset, len(data.dataset.outputs)
    names, columns = dataset.outputs.names + dataset.inputs.names, [*dataset.y.T, *dataset.u.T]
    heights = [1.7 if signal < output_count else 1.1 for signal in signals] + [1.1]
    configure_figure(figure, sum(heights) + 0.9)
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    bin_starts = _compute_bin_starts(start, stop)
    times = _configure_time_axis(panels[-1], dataset, bin_starts)
    boundaries = dataset.offsets[(dataset.offsets > start) & (dataset.offsets < stop)]
    for panel, signal in zip(panels, signals):
        is_output = signal < output_count
        modes = data.modes if is_output else None
        _draw_series(panel, times, columns[signal][:stop], bin_starts, modes, boundaries)
        set_title(panel, names[signal] if is_output else f"{names[signal]} (input)")
    _draw_mode_probs(panels[-1], times, data, bin_starts, stop)
    for panel in panels:
        panel.margins(x=0)
        if 0 < len(boundaries) <= _MAX_DRAWN_BOUNDARIES:
            transform = panel.get_xaxis_transform()
            panel.vlines(boundaries - 0.5, 0, 1, DARK_GRAY, "dotted", transform=transform, lw=0.8)
    handles = [Patch(color=get_mode_color(k), label=f"mode {k}") for k in range(data.n_modes)]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=8, frameon=False, handlelength=1
    )
    return figure


def draw_residuals(figure: Figure, data: ReportData, diagnostics: ResidualDiagnostics) -> Figure:
    """Draw the standardized residuals, their RMS in each mode, and their correlations."""
    dataset, residuals = data.dataset, diagnostics.standardized
    configure_figure(figure, 4.4)
    lower: list[Any] = ["rms", "auto", "input"] if dataset.inputs else ["rms", "auto"]
    panels = figure.subplot_mosaic([["time"] * len(lower), lower])
    bin_starts = _compute_bin_starts(0, len(residuals))
    times = _configure_time_axis(panels["time"], dataset, bin_starts)
    _draw_series(panels["time"], times, residuals, bin_starts, None, dataset.offsets[1:-1])
    panels["time"].margins(x=0)
    suffix = ", range over all outputs" if residuals.shape[1] > 1 else ""
    set_title(panels["time"], f"Standardized one-step residuals{suffix}")

    modes = range(data.n_modes)
    colors = [get_mode_color(mode) for mode in modes]
    panels["rms"].bar(modes, diagnostics.standardized_rms_by_mode, 0.6, color=colors)
    panels["rms"].axhline(1, color=DARK_GRAY, linewidth=0.6)
    panels["rms"].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panels["rms"].set(xlabel="predicted mode", xlim=(-0.8, data.n_modes - 0.2))
    set_title(panels["rms"], "Standardized RMS")
    bound = diagnostics.confidence_bound
    _draw_correlations(panels["auto"], diagnostics.autocorrelation, 1, bound)
    set_title(panels["auto"], "Autocorrelation")
    if dataset.inputs:
        _draw_correlations(panels["input"], diagnostics.input_correlation, 0, bound)
        set_title(panels["input"], "Cross-correlation with the inputs")
    return figure


def draw_convergence(figure: Figure, history: pd.DataFrame) -> Figure:
    """Draw the log-likelihood and the mode occupancies against the iteration."""
    configure_figure(figure, 2.6)
    occupancy_columns = [name for name in history if name.startswith("share/")]
    panels = figure.subplots(1, 2 if occupancy_columns else 1, squeeze=False)[0]
    marker = "." if len(history) <= _MAX_MARKED_ITERATIONS else None
    style = {"color": DARK_GRAY, "marker": marker, "linewidth": 1.2}
    panels[0].plot(history["log_likelihood"].dropna(), **style)
    panels[0].ticklabel_format(axis="y", useOffset=False)
    set_title(panels[0], "Log-likelihood")
    if occupancy_columns:
        # The curves have no mode colors, because the fit may have permuted the labels since.
        for name in occupancy_columns:
            panels[1].plot(history[name].dropna(), **style)
        panels[1].set_ylim(0, 1.1 * history[occupancy_columns].max(axis=None))
        set_title(panels[1], "Mode occupancy")
    stages, label = history.attrs.get("stages", {}), "iteration"
    if 1 < len(stages) <= _MAX_LISTED_STAGES:
        label += f" ({', then '.join(stages.values())})"
    for panel in panels:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.set_xlabel(label)
        for stage_start in list(stages)[1:]:
            panel.axvline(stage_start - 0.5, color=LIGHT_GRAY, linewidth=0.8, linestyle=":")
    return figure


def configure_figure(figure: Figure, height_inches: float) -> None:
    figure.set_size_inches(_WIDTH_INCHES, height_inches)
    figure.set_layout_engine("constrained")


def build_label_properties(text: str, max_length: int = _MAX_LABEL_LENGTH) -> dict[str, Any]:
    """Return the text properties that draw `text` literally, without mathtext or LaTeX."""
    text = escape_control_characters(text)
    if len(text) > max_length:
        text = f"{text[: max_length - 3]}..."
    return {"text": text, "parse_math": False, "usetex": False}


def set_title(panel: Axes, text: str) -> None:
    panel.set_title("", loc="left", fontsize="medium", pad=4).set(**build_label_properties(text))
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(labelsize="small")


def _compute_bin_starts(start: int, stop: int) -> Array:
    """Return the first sample of each bin. A short range has one bin per sample."""
    if stop - start <= MAX_UNBINNED_SAMPLES:
        return np.arange(start, stop)
    return np.linspace(start, stop, _BIN_COUNT, endpoint=False).astype(np.int64)


def _configure_time_axis(panel: Axes, dataset: Dataset, samples: Array) -> Array:
    """Label the x axis, and return the coordinates of `samples`.

    The coordinates are the pandas index of a single record if that is increasing, and otherwise
    the sample indices.
    """
    record_count = len(dataset.formats)
    index = dataset.formats[0].sample_index if record_count == 1 else None
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index is not None and index.dtype.kind in "iufmM" and index.is_monotonic_increasing:
        name, index = index.name, index[samples]
        if isinstance(index, pd.DatetimeIndex):
            locator = dates.AutoDateLocator(index.tz)
            panel.xaxis.set_major_locator(locator)
            panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, index.tz))
            utc_times = index if index.tz is None else index.tz_convert(None)
            return dates.date2num(utc_times.to_numpy())
        if isinstance(index, pd.TimedeltaIndex):
            name, index = "seconds", index.total_seconds()
        if name is not None or not np.array_equal(index, samples):
            panel.xaxis.label.set(**build_label_properties("" if name is None else str(name)))
            return index.to_numpy(dtype=np.float64)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 2.5, 5, 10]))
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.set_xlabel(
        f"time step, through {record_count:,} records" if record_count > 1 else "time step"
    )
    return samples


def _draw_mode_probs(
    panel: Axes, times: Array, data: ReportData, bin_starts: Array, stop: int
) -> None:
    """Draw each bin's mean over the user's samples. A bin of absent times stays empty."""
    weights = data.present_mask[:stop, None].astype(float)
    counts = np.add.reduceat(weights, bin_starts)
    probs = np.add.reduceat(data.mode_probs[:stop] * weights, bin_starts) / np.maximum(counts, 1)
    is_binned = len(bin_starts) < stop - bin_starts[0]
    colors = [get_mode_color(mode) for mode in range(data.n_modes)]
    panel.stackplot(times, probs.T, colors=colors, linewidth=0, step="mid", rasterized=is_binned)
    panel.set(ylim=(0, 1), yticks=[0, 0.5, 1])
    suffix = f", averaged over {counts[counts > 0].mean():,.0f} samples" if is_binned else ""
    set_title(panel, f"Mode probabilities{suffix}")


def _draw_series(
    panel: Axes,
    times: Array,
    values: Array,
    bin_starts: Array,
    modes: Array | None,
    boundaries: Array,
) -> None:
    """Draw (T,) `values`, or the range of (T, columns), from the first bin on.

    `modes`, (at least T,), colors the line. `boundaries` holds the first samples of records.
    """
    start = bin_starts[0]
    values = values[start:].reshape(len(values) - start, -1)
    groups = np.zeros(len(values), np.int64) if modes is None else modes[start:][: len(values)]
    is_binned = values.size > len(bin_starts)
    if is_binned:
        segments = _build_range_segments(times, values, groups, bin_starts - start)
    else:
        segments = _build_line_segments(
            times, values[:, 0], groups, np.isin(bin_starts, boundaries)
        )
    for mode, (x0, y0, x1, y1) in segments:
        separators = np.full(len(x0), np.nan)
        panel.plot(
            np.stack([x0, x1, separators], 1).ravel(),
            np.stack([y0, y1, separators], 1).ravel(),
            color=DARK_GRAY if modes is None else get_mode_color(mode),
            linewidth=0.9 if len(bin_starts) > _MAX_THICK_LINE_POINTS else 1.4,
            solid_capstyle="round",
            rasterized=is_binned,
        )


def _build_line_segments(
    times: Array, values: Array, modes: Array, start_mask: Array
) -> LineSegments:
    """Connect each sample to its predecessor, except across a gap or a record boundary."""
    indices = np.arange(len(values))
    previous = np.maximum(indices - 1, 0)
    previous = np.where(start_mask | np.isnan(values[previous]), indices, previous)
    endpoints = np.stack([times[previous], values[previous], times, values])
    return [(mode, endpoints[:, modes == mode]) for mode in np.unique(modes)]


def _build_range_segments(
    times: Array, values: Array, modes: Array, bin_starts: Array
) -> LineSegments:
    """Return each mode's range in each bin. Modes with wide ranges come first, to lie behind."""
    run_starts = np.union1d(bin_starts, np.flatnonzero(np.diff(modes)) + 1)
    cells = modes[run_starts], np.searchsorted(bin_starts, run_starts, side="right") - 1
    low, high = np.full((2, modes.max() + 1, len(bin_starts)), np.nan)
    for bound, extremum in (low, np.fmin), (high, np.fmax):
        extremum.at(bound, cells, extremum.reduce(extremum.reduceat(values, run_starts), axis=1))
    # Extend each range to that of the previous bin, so that a slow signal stays connected.
    low[:, 1:], high[:, 1:] = (
        np.where(high[:, :-1] < low[:, 1:], high[:, :-1], low[:, 1:]),
        np.where(low[:, :-1] > high[:, 1:], low[:, :-1], high[:, 1:]),
    )
    order = np.argsort(-np.nansum(high - low, axis=1))
    return [(mode, np.stack([times, low[mode], times, high[mode]])) for mode in order]


def _draw_correlations(panel: Axes, values: Array, first_lag: int, bound: float) -> None:
    """Draw the range of (lags, ...) correlations at each lag, and the confidence band."""
    lags, signal_axes = first_lag + np.arange(len(values)), tuple(range(1, values.ndim))
    low, high = values.min(signal_axes, initial=0), values.max(signal_axes, initial=0)
    panel.axhspan(-bound, bound, color=LIGHT_GRAY, alpha=0.5, linewidth=0)
    panel.vlines(lags, low, high, DARK_GRAY, lw=2)
    panel.axhline(0, color=DARK_GRAY, linewidth=0.6)
    limit = 1.1 * max(np.abs(values).max(initial=0), 2.5 * bound)
    panel.set(xlabel="lag", ylim=(-limit, limit))
