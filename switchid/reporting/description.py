"""The content that the summary and the report have in common, independent of its layout.

A section appears if the model has the public attribute that it shows: `coefficients`,
`noise_variance`, `degrees_of_freedom`, `n_states` with the system matrices, `transition` and
`guards`. A new family that uses these names needs at most an entry in `_TITLES`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from switchid.core.types import Array
from switchid.distributions.system_tensors import MATRIX_NAMES
from switchid.model.base import Model
from switchid.reporting.formatting import (
    Coefficient,
    FormattedArray,
    convert_to_array,
    escape_control_characters,
    format_count,
    format_poles,
    list_equations,
)
from switchid.reporting.report_data import ReportData
from switchid.transitions.statistics import build_start_mask, count_transitions

_TITLES = {
    "narx": "Switched NARX model",
    "state_space": "Jump Markov linear model",
    "custom": "Custom model",
}
_MODE_MATRIX_NAMES = [name for name in MATRIX_NAMES if not name.startswith("initial_")]
# With more outputs, only the range of their noise levels is shown.
_MAX_LISTED_NOISE_LEVELS = 4
_MAX_PRINTED_DWELL_TIME = 1e9


@dataclass(frozen=True)
class ModeDescription:
    """One mode.

    Attributes
    ----------
    statistics : list of str
        Its occupancy, mean dwell time and noise level.
    equations : dict
        The coefficients of each output's equation.
    matrices : list of FormattedArray
    poles : str
    """

    statistics: list[str]
    equations: dict[str, list[Coefficient]]
    matrices: list[FormattedArray]
    poles: str


@dataclass(frozen=True)
class GuardDescription:
    """The rules of a model, under a `caption`, and the `fallback` lines for when none holds."""

    caption: str
    rules: list[str]
    fallback: list[str]


@dataclass(frozen=True)
class FitDescription:
    """The sections of a summary or a report. A section that does not apply is empty.

    Attributes
    ----------
    title : str
    overview : dict
        The data size, the scores and the stop reason, by label.
    modes : list of ModeDescription
    parameters : list of FormattedArray
        The parameters of a custom model.
    transition_caption : str
    transition : (K, K)
        The model's matrix if it is constant, and otherwise the empirical frequencies.
    guards : GuardDescription or None
    candidates : list of list of str
        The comparison of model sizes. The first row is the header.
    """

    title: str
    overview: dict[str, str]
    modes: list[ModeDescription]
    parameters: list[FormattedArray]
    transition_caption: str
    transition: Array
    guards: GuardDescription | None
    candidates: list[list[str]]


def describe_fit(data: ReportData) -> FitDescription:
    """Collect and format everything that the summary and the report show about a fit."""
    model, standard_errors = data.model, data.standard_errors or {}
    matrix = getattr(model, "transition", None)
    has_guards = bool(getattr(model, "guards", None))
    if matrix is None or has_guards:
        caption = "Transition frequencies in these data"
        transition, dwell_times = estimate_empirical_transitions(data)
    else:
        caption, transition = "Transition probabilities", convert_to_array(matrix)
        with np.errstate(divide="ignore"):
            dwell_times = 1 / (1 - np.diag(transition))
    return FitDescription(
        title=_format_title(data),
        overview=_build_overview(data),
        modes=_describe_modes(data, dwell_times),
        parameters=[
            FormattedArray.from_values(name, value, standard_errors.get(name))
            for name, value in (data.params or {}).items()
        ],
        transition_caption=f"{caption} (from the row's mode to the column's)",
        transition=transition,
        guards=_describe_guards(model) if has_guards else None,
        candidates=_format_candidates(data),
    )


def _format_title(data: ReportData) -> str:
    model, size = data.model, format_count(data.n_modes, "mode")
    if hasattr(model, "n_states"):
        size += f" and {format_count(model.n_states, 'state')}"
    return f"{_TITLES.get(model.family, type(model).__name__)} with {size}"


def _build_overview(data: ReportData) -> dict[str, str]:
    record_count, sample_count = len(data.dataset.formats), int(data.present_mask.sum())
    size = format_count(sample_count, "sample")
    if record_count > 1:
        size += f" in {record_count:,} records"
    if absent_count := len(data.present_mask) - sample_count:
        size += f" ({format_count(absent_count, 'time stamp')} absent)"
    status = "converged" if data.converged else "not converged"
    status += f" after {format_count(data.n_iterations, 'iteration')}"
    if data.stop_reason != "converged":
        status += f" ({data.stop_reason})"
    overview = {
        "Data": f"{size}, {data.n_scored:,} scored",
        "Score": f"log-likelihood {data.log_likelihood:,.2f}, BIC {data.bic:,.2f}",
        "Fit": status,
    }
    if data.choices:
        choices = ", ".join(f"{name}={value!r}" for name, value in data.choices.items())
        overview["Chose"] = escape_control_characters(choices)
    return overview


def _describe_modes(data: ReportData, dwell_times: Array) -> list[ModeDescription]:
    model = data.model
    coefficients = getattr(model, "coefficients", None)
    coefficient_errors = getattr(data.standard_errors, "coefficients", None)
    matrices = {name: getattr(model, name) for name in _MODE_MATRIX_NAMES if hasattr(model, name)}
    poles = model.poles() if matrices else None
    descriptions = []
    for mode, noise in enumerate(_describe_noise(model, data.n_modes)):
        statistics = [f"{data.occupancy[mode]:.1%} of the samples"]
        if data.n_modes > 1:
            statistics.append(_format_dwell_time(dwell_times[mode]))
        if noise:
            statistics.append(noise)
        equations = {}
        if coefficients is not None:
            errors = None if coefficient_errors is None else coefficient_errors[mode]
            equations = list_equations(model.outputs, coefficients[mode], errors)
        nonzero_matrices = [
            FormattedArray.from_values(name, values[mode])
            for name, values in matrices.items()
            if values.any()
        ]
        mode_poles = "" if poles is None else format_poles(poles[mode])
        descriptions.append(ModeDescription(statistics, equations, nonzero_matrices, mode_poles))
    return descriptions


def _describe_noise(model: Any, mode_count: int) -> list[str]:
    if hasattr(model, "R"):
        return [f"output noise s.d. {_format_noise_levels(R)}" for R in model.R]
    if not hasattr(model, "noise_variance"):
        return [""] * mode_count
    levels = map(_format_noise_levels, model.noise_variance)
    degrees_of_freedom = getattr(model, "degrees_of_freedom", None)
    if degrees_of_freedom is None:
        return [f"noise s.d. {level}" for level in levels]
    return [
        f"Student noise of scale {level} with {float(df):.3g} degrees of freedom"
        for level, df in zip(levels, degrees_of_freedom)
    ]


def _format_noise_levels(covariance: Tensor) -> str:
    levels = np.sqrt(np.diag(np.atleast_2d(convert_to_array(covariance))))
    if len(levels) > _MAX_LISTED_NOISE_LEVELS:
        return f"{levels.min():.3g} to {levels.max():.3g}"
    return " / ".join(f"{level:.3g}" for level in levels)


def _format_dwell_time(dwell_time: float) -> str:
    if np.isnan(dwell_time):
        return "never entered"
    if np.isinf(dwell_time):
        return "absorbing"
    if dwell_time >= _MAX_PRINTED_DWELL_TIME:
        return "nearly absorbing"
    return f"mean dwell {dwell_time:,.1f} samples"


def estimate_empirical_transitions(data: ReportData) -> tuple[Array, Array]:
    """Return the (K, K) transition frequencies and the (K,) mean dwell times of `data.modes`.

    A segment ends at a switch or at the end of a record. The successor of a sample before an
    absent time is unknown, so that sample is not counted.
    """
    modes = np.where(data.present_mask, data.modes, -1)
    counts = count_transitions(modes, build_start_mask(data.dataset.offsets), data.n_modes)
    final_modes = data.modes[data.dataset.offsets[1:] - 1]
    sample_counts = counts.sum(1) + np.bincount(final_modes, minlength=data.n_modes)
    with np.errstate(invalid="ignore", divide="ignore"):
        dwell_times = sample_counts / (sample_counts - np.diag(counts))
    return counts / np.maximum(counts.sum(1, keepdims=True), 1), dwell_times


def _format_rules(model: Model) -> list[str]:
    """Return each guard as text, with its width unless it is sharp."""
    rules = (
        f"{guard} (width {guard.width:.2g})" if guard.width else str(guard)
        for guard in model.guards
    )
    return list(map(escape_control_characters, rules))


def _describe_guards(model: Any) -> GuardDescription:
    if getattr(model, "switch_weights", None):
        caption = "Guards (where a transition is more probable than staying)"
        return GuardDescription(caption, _format_rules(model), [])
    base = convert_to_array(model.transition)
    if (np.diag(base) == 1).all():
        fallback = ["otherwise the mode stays"]
    elif (base == base[0]).all():
        fallback = [f"otherwise any -> {_format_targets(base[0])}"]
    else:
        fallback = [f"otherwise {mode} -> {_format_targets(row)}" for mode, row in enumerate(base)]
    return GuardDescription("Guards (the first that holds applies)", _format_rules(model), fallback)


def _format_targets(probs: Array) -> str:
    if probs.max() == 1:
        return str(probs.argmax())
    return ", ".join(f"{mode} ({prob:.2%})" for mode, prob in enumerate(probs) if prob)


def _format_candidates(data: ReportData) -> list[list[str]]:
    if data.comparison is None:
        return []
    table = data.comparison.reset_index(drop=data.comparison.index.names == [None])
    table = table.loc[:, table.any()]
    return [list(map(_format_cell, row)) for row in (table.columns, *table.itertuples(index=False))]


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.2f}" if isinstance(value, float) else escape_control_characters(value)
