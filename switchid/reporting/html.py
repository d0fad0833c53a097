"""The HTML report: one self-contained file without scripts."""

import base64
import io
import warnings
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from switchid.core.serialization import PathLike, write_text
from switchid.model.base import SamplingOptions
from switchid.model.term_syntax import format_exact_number, split_term
from switchid.reporting import plots
from switchid.reporting.description import describe_fit
from switchid.reporting.formatting import (
    escape_control_characters,
    format_number,
    format_standard_error,
)
from switchid.reporting.guard_plots import draw_guards
from switchid.reporting.report_data import ReportData
from switchid.reporting.residuals import (
    Predictions,
    ResidualDiagnostics,
    compute_residual_diagnostics,
    predict_one_step,
)

_DETAIL_SAMPLE_COUNT = 600
_DETAIL_SIGNAL_COUNT = 3
_MAX_SIGNALS = 8 * plots.MAX_PANELS
# The browser renders the text, since it has fonts for every script. The salt fixes the SVG ids.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "switchid", "font.size": 9.5}


class _Image(NamedTuple):
    caption: str
    data_uri: str


class _ReportImages(NamedTuple):
    signals: list[_Image]
    detail: _Image | None
    residuals: _Image
    convergence: _Image | None
    guards: _Image | None


def write_report(data: ReportData, path: PathLike, predictions: Predictions | None = None) -> None:
    """Write the report to `path` atomically.

    Parameters
    ----------
    data : ReportData
    path : path-like
    predictions : Predictions, optional
        The one-step predictions of ``data.dataset``, if the caller has computed them already.
    """
    dataset = data.dataset
    predictions = predictions or predict_one_step(data.model, dataset, SamplingOptions())
    diagnostics = compute_residual_diagnostics(dataset, predictions)
    with warnings.catch_warnings(), matplotlib.style.context(["default", _STYLE]):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        images = _render_images(data, diagnostics)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    for function in (
        escape_control_characters,
        format_exact_number,
        format_number,
        format_standard_error,
        split_term,
        plots.get_mode_color,
    ):
        environment.filters[function.__name__] = function
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        data=data,
        description=describe_fit(data),
        diagnostics=diagnostics,
        images=images,
        omitted_signal_count=len(dataset.outputs) + len(dataset.inputs) - _MAX_SIGNALS,
    )
    write_text(path, page)


def _render_images(data: ReportData, diagnostics: ResidualDiagnostics) -> _ReportImages:
    sample_count = len(data.modes)
    signals = range(min(len(data.dataset.outputs) + len(data.dataset.inputs), _MAX_SIGNALS))
    groups = [signals[start : start + plots.MAX_PANELS] for start in signals[:: plots.MAX_PANELS]]
    signal_images = [
        _encode_figure(
            f"Signals, part {number} of {len(groups)}",
            plots.draw_signals(Figure(), data, group, 0, sample_count),
        )
        for number, group in enumerate(groups, 1)
    ]
    detail = convergence = guards = None
    if sample_count > plots.MAX_UNBINNED_SAMPLES:
        start = _choose_detail_start(data)
        stop = start + _DETAIL_SAMPLE_COUNT
        figure = plots.draw_signals(Figure(), data, signals[:_DETAIL_SIGNAL_COUNT], start, stop)
        first, end = data.present_mask[:start].sum(), data.present_mask[:stop].sum()
        detail = _encode_figure(f"Samples {first:,} to {end - 1:,}", figure)
    if "log_likelihood" in data.history:
        convergence = _encode_figure("Convergence", plots.draw_convergence(Figure(), data.history))
    if data.model.guards:
        guards = _encode_figure("Mode diagram and regions", draw_guards(Figure(), data))
    residuals = _encode_figure(
        "Residual analysis", plots.draw_residuals(Figure(), data, diagnostics)
    )
    return _ReportImages(signal_images, detail, residuals, convergence, guards)


def _choose_detail_start(data: ReportData) -> int:
    """Return the first sample of a window that is centered on the median switching time."""
    indices = np.flatnonzero(data.present_mask)
    switches = indices[np.flatnonzero(np.diff(data.modes[indices]))]
    center = switches[len(switches) // 2] if len(switches) else 0
    latest_start = len(data.modes) - _DETAIL_SAMPLE_COUNT
    return int(np.clip(center - _DETAIL_SAMPLE_COUNT // 2, 0, latest_start))


def _encode_figure(caption: str, figure: Figure) -> _Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=160, metadata={"Date": None})
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return _Image(caption, f"data:image/svg+xml;base64,{encoded}")
