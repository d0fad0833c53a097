"""Figures of a model's guards: a diagram of the modes, and the regions among the data."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.kernels.polynomial import evaluate_terms
from switchid.model.base import SamplingOptions
from switchid.model.dynamics import Switching
from switchid.model.terms import encode_terms
from switchid.reporting.description import estimate_empirical_transitions
from switchid.reporting.plots import (
    DARK_GRAY,
    LIGHT_GRAY,
    build_label_properties,
    configure_figure,
    get_mode_color,
    set_title,
)
from switchid.reporting.report_data import ReportData
from switchid.transitions.guard import Guard

_MAX_POINTS = 5000
_MAX_PANELS = 9
_MAX_LISTED_RULES = 14
_PANELS_PER_ROW = 3
_GRID_SIZE = 400
_MAX_AXIS_LABEL_LENGTH = 40
_ARROW_CURVATURE = 0.16
_LABEL_BOX = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": LIGHT_GRAY}


class _Samples(NamedTuple):
    """N samples with all F guard features, (F, N), and their first output, mode and last mode."""

    features: Array
    output: Array
    modes: Array
    previous_modes: Array


def plot_guards(data: ReportData) -> Figure:
    """Create a pyplot figure with `draw_guards`."""
    from matplotlib import pyplot

    if not data.model.guards:
        raise InputError("The model has no guards: its transitions do not depend on any signal.")
    return draw_guards(pyplot.figure(), data)


def draw_guards(figure: Figure, data: ReportData) -> Figure:
    """Draw the modes and their numbered rules, above the samples and each rule's boundary.

    Parallel boundaries share one axis, and boundaries in two features share their plane. Otherwise,
    each rule has a panel.
    """
    guards, dynamics = data.model.guards, data.model.build_dynamics()
    names = list(map(dynamics.format_term, dynamics.switching.terms))
    weights = np.array([[guard.coefficients.get(name, 0.0) for name in names] for guard in guards])
    thresholds = np.array([guard.threshold for guard in guards])
    samples, output_name = _collect_samples(data, dynamics.switching), data.model.outputs[0]
    direction = _get_direction(guards[0]) * weights[0]
    scales = weights @ direction / (direction @ direction or 1.0)
    is_parallel = scales.all() and np.allclose(np.outer(scales, direction), weights, 1e-9, 0.0)
    panel_count = 1 if is_parallel or len(names) == 2 else min(len(guards), _MAX_PANELS)
    column_count = min(panel_count, _PANELS_PER_ROW)
    row_count = math.ceil(panel_count / column_count)
    heights = [1.6 if data.n_modes == 2 else 3.4, 3.6 if row_count == 1 else 2.5 * row_count]
    configure_figure(figure, sum(heights))
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
    diagram, rule_list = top.subplots(1, 2, width_ratios=[2, 3])
    _draw_diagram(diagram, data)
    _list_rules(rule_list, data)
    panels = [bottom.add_subplot(row_count, column_count, n + 1) for n in range(panel_count)]
    if is_parallel:
        _draw_line_panel(panels[0], direction @ samples.features, samples, thresholds / scales)
        _set_labels(panels[0], _format_sum(guards[0]), f"{output_name}[t]")
        _shade_regions(panels[0], dynamics.switching, np.outer(scales, (1, 0)), thresholds)
    elif len(names) == 2:
        _draw_plane(panels[0], samples, weights, thresholds)
        _set_labels(panels[0], *names)
        _shade_regions(panels[0], dynamics.switching, weights, thresholds)
    else:
        for index, (panel, guard) in enumerate(zip(panels, guards)):
            applies = (samples.previous_modes == guard.source) | (guard.source is None)
            selected, sign = (
                _Samples(*(each[..., applies] for each in samples)),
                _get_direction(guard),
            )
            values = sign * weights[index] @ selected.features
            _draw_line_panel(panel, values, selected, sign * thresholds[index, None], index)
            _set_labels(panel, _format_sum(guard), f"{output_name}[t]")
            source = "any mode" if guard.source is None else f"mode {guard.source}"
            set_title(panel, f"Rule {index + 1}: samples after {source}")
        return figure
    set_title(panels[0], "Samples, colored by mode, and the boundary of each rule")
    return figure


def _get_direction(guard: Guard) -> float:
    """Return the sign by which `Guard.condition` multiplies the coefficients."""
    return math.copysign(1.0, next(iter(guard.coefficients.values())))


def _format_sum(guard: Guard) -> str:
    return guard.condition.rsplit(" ", 2)[0]


def _collect_samples(data: ReportData, switching: Switching) -> _Samples:
    """Evaluate the features on the data, with filtered estimates of any hidden states."""
    dataset, parts = data.dataset, [data.dataset.y, data.dataset.u]
    if hasattr(data.model, "n_states"):
        states = data.model.filter_dataset(dataset, SamplingOptions(), diagonal=True).states
        assert states is not None
        parts.insert(1, states)
    features = np.empty((len(switching.terms), len(dataset.y)))
    evaluate_terms(np.hstack(parts), encode_terms(switching.terms), features)
    is_complete = np.isfinite(features).all(0) & np.isfinite(dataset.y[:, 0])
    for record in dataset.iter_slices():
        is_complete[record][: max(1, *(term.max_lag for term in switching.terms))] = False
    indices = np.flatnonzero(is_complete)
    # A random subset, since a regular one could alias with a limit cycle.
    indices = np.random.default_rng(0).permutation(indices)[:_MAX_POINTS]
    modes = data.modes
    return _Samples(features[:, indices], dataset.y[indices, 0], modes[indices], modes[indices - 1])


def _draw_diagram(panel: Axes, data: ReportData) -> None:
    """Draw an arrow for each transition in the data or with its own rule, with the rule numbers."""
    mode_count, guards = data.n_modes, data.model.guards
    angles = np.pi - 2 * np.pi * np.arange(mode_count) / mode_count
    centers = np.column_stack((np.cos(angles), np.sin(angles)))
    radius = min(0.2, 1.3 / mode_count)
    nodes = [Circle(center, radius, color=get_mode_color(k)) for k, center in enumerate(centers)]
    for mode, node in enumerate(nodes):
        panel.add_patch(node)
        panel.text(
            centers[mode, 0],
            centers[mode, 1],
            str(mode),
            ha="center",
            va="center_baseline",
            color="white",
            weight="bold",
        )
    frequencies = estimate_empirical_transitions(data)[0]
    for source, target in np.argwhere(~np.eye(mode_count, dtype=bool)).tolist():
        sources = (source, None) if frequencies[source, target] else (source,)
        numbers = [
            str(number)
            for number, guard in enumerate(guards, 1)
            if guard.target == target and guard.source in sources
        ]
        if not (numbers or frequencies[source, target]):
            continue
        start, end = centers[source], centers[target]
        panel.add_patch(
            FancyArrowPatch(
                start,
                end,
                patchA=nodes[source],
                patchB=nodes[target],
                connectionstyle=f"arc3,rad={_ARROW_CURVATURE}",
                arrowstyle="-|>",
                mutation_scale=11,
                color=DARK_GRAY if numbers else LIGHT_GRAY,
                linewidth=0.9,
            )
        )
        if numbers:  # at the midpoint of the quadratic Bezier curve
            normal = np.array([end[1] - start[1], start[0] - end[0]])
            position = (start + end + _ARROW_CURVATURE * normal) / 2
            _label_rule(panel, position, ", ".join(numbers))
    height = 0.35 if mode_count == 2 else 1.25
    panel.set(xlim=(-1.25, 1.25), ylim=(-height, height), aspect="equal")
    panel.set_axis_off()


def _list_rules(panel: Axes, data: ReportData) -> None:
    lines = [f"{number}.  {rule}" for number, rule in enumerate(data.model.guards, 1)]
    if len(lines) > _MAX_LISTED_RULES:
        lines[_MAX_LISTED_RULES:] = [f"and {len(lines) - _MAX_LISTED_RULES} more rules"]
    for index, line in enumerate(lines):
        offset = 14 * ((len(lines) - 1) / 2 - index)
        text = panel.annotate("", (0, 0.5), (0, offset), textcoords="offset points", va="center")
        text.set(**build_label_properties(line), in_layout=False)
    panel.set_axis_off()


def _label_rule(panel: Axes, position: Array | tuple[float, float], text: str) -> None:
    panel.text(
        position[0],
        position[1],
        text,
        ha="center",
        va="center",
        size="small",
        bbox=_LABEL_BOX,
        zorder=5,
    )


def _draw_points(panel: Axes, x: Array, y: Array, modes: Array) -> None:
    colors = list(map(get_mode_color, modes))
    panel.scatter(x, y, s=5, c=colors, linewidths=0, rasterized=True)


def _draw_line_panel(
    panel: Axes, values: Array, samples: _Samples, boundaries: Array, first_index: int = 0
) -> None:
    _draw_points(panel, values, samples.output, samples.modes)
    low, high = panel.get_ylim()
    for index, boundary in enumerate(boundaries):
        panel.axvline(boundary, color=DARK_GRAY, linewidth=0.9, linestyle="dashed")
        height = high - (high - low) * (0.06 + 0.08 * (index % 4))
        _label_rule(panel, (boundary, height), str(first_index + index + 1))


def _draw_plane(panel: Axes, samples: _Samples, weights: Array, thresholds: Array) -> None:
    _draw_points(panel, samples.features[0], samples.features[1], samples.modes)
    limits = np.array([panel.get_xlim(), panel.get_ylim()])
    panel.set_autoscale_on(False)
    for index, (normal, threshold) in enumerate(zip(weights, thresholds)):
        if not normal.any():
            continue
        # Solve for the coordinate across which the boundary is steeper on the page.
        solved = int(np.abs(normal * np.ptp(limits, axis=1)).argmax())
        points = np.linspace(limits[:, 0], limits[:, 1], _GRID_SIZE)
        points[:, solved] = (threshold - normal[1 - solved] * points[:, 1 - solved]) / normal[
            solved
        ]
        points = points[((points >= limits[:, 0]) & (points <= limits[:, 1])).all(1)]
        if len(points):
            panel.plot(*points.T, color=DARK_GRAY, linewidth=0.9, linestyle="dashed")
            _label_rule(panel, points[int(len(points) * (0.92 - index % 4 / 10))], str(index + 1))


def _shade_regions(panel: Axes, switching: Switching, weights: Array, thresholds: Array) -> None:
    """Color the mode of each point, if the (G, 2) `weights` of the two axes determine it."""
    if not (switching.is_memoryless and len(switching.guards.targets)):
        return
    extent, base = (*panel.get_xlim(), *panel.get_ylim()), switching.transition[0, 0]
    axes = (np.linspace(low, high, _GRID_SIZE) for low, high in (extent[:2], extent[2:]))
    fires = np.stack(np.meshgrid(*axes), axis=-1) @ weights.T > thresholds
    default = base.argmax() if base.max() == 1 else np.nan
    modes = np.where(fires.any(-1), switching.guards.targets[fires.argmax(-1)], default)
    panel.imshow(
        modes,
        ListedColormap(list(map(get_mode_color, range(len(base))))),
        vmin=-0.5,
        vmax=len(base) - 0.5,
        alpha=0.12,
        extent=extent,
        origin="lower",
        aspect="auto",
        interpolation="nearest",
    )


def _set_labels(panel: Axes, x_label: str, y_label: str) -> None:
    for axis, text in ((panel.xaxis, x_label), (panel.yaxis, y_label)):
        axis.label.set(**build_label_properties(text, _MAX_AXIS_LABEL_LENGTH))
