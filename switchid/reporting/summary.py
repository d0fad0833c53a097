"""The plain-text summary of a fit."""

import textwrap

from switchid.reporting.description import ModeDescription, describe_fit
from switchid.reporting.formatting import (
    Coefficient,
    FormattedArray,
    escape_control_characters,
    format_number,
    format_standard_error,
)
from switchid.reporting.report_data import ReportData

_LINE_WIDTH = 96
_INDENT = "  "
_CONTENT_WIDTH = _LINE_WIDTH - len(_INDENT)
_MAX_CONTINUATION_INDENT = 16
_ARRAY_SPACING = 3


def format_summary(data: ReportData) -> str:
    """Format the scores, each mode's equations or matrices, the transitions and the warnings."""
    description = describe_fit(data)
    overview = [f"{label + ':':7}{text}" for label, text in description.overview.items()]
    sections = [(description.title, overview)]
    for index, mode in enumerate(description.modes):
        sections.append((f"Mode {index}: {', '.join(mode.statistics)}", _format_mode(mode)))
    if description.parameters:
        sections.append(("Parameters", _format_arrays(description.parameters)))
    if guards := description.guards:
        sections.append((guards.caption, guards.rules + guards.fallback))
    if data.n_modes > 1:
        rows = [
            [f"{mode}:", *(f"{value:.4f}" for value in row)]
            for mode, row in enumerate(description.transition)
        ]
        sections.append((description.transition_caption, _align_columns(rows)))
    if description.candidates:
        sections.append(("Candidates", _align_columns(description.candidates)))
    if data.standard_errors is not None:
        sections.append(("± marks one standard error, given the model structure.", []))
    if data.warnings:
        wrapper = textwrap.TextWrapper(_CONTENT_WIDTH, initial_indent="- ", subsequent_indent="  ")
        messages = map(escape_control_characters, data.warnings)
        sections.append(("Warnings", [line for text in messages for line in wrapper.wrap(text)]))
    return "\n\n".join(f"\n{_INDENT}".join([heading, *lines]) for heading, lines in sections)


def format_equation(output: str, coefficients: list[Coefficient]) -> list[str]:
    """Return the lines of an equation, with any standard errors below their coefficients."""
    line, error_line, lines = f"{escape_control_characters(output)}[t] =", "", []
    if not coefficients:
        return [f"{line} 0"]
    indent = " " * min(len(line), _MAX_CONTINUATION_INDENT)
    for index, (term, value, standard_error) in enumerate(coefficients):
        minus, plus = ("- ", "+ ") if index else ("-", "")
        sign = minus if value < 0 else plus
        text = sign + format_number(abs(value), standard_error)
        if term != "1":
            # A signal name that starts with a digit must not read as part of the coefficient.
            text += ("*" if term[0].isdigit() else " ") + escape_control_characters(term)
        if index and len(line) + len(text) >= _CONTENT_WIDTH:
            lines += [line, error_line]
            line, error_line = indent, ""
        if standard_error is not None:
            # The term moves right if the previous standard error is longer than its term.
            line = line.ljust(len(error_line) + 1 - len(sign))
            error_line = error_line.ljust(len(line) + len(sign))
            error_line += format_standard_error(standard_error)
        line += f" {text}"
    return [text for text in (*lines, line, error_line) if text]


def _format_mode(mode: ModeDescription) -> list[str]:
    lines = []
    for output, coefficients in mode.equations.items():
        lines += format_equation(output, coefficients)
    if mode.poles:
        lines.append(f"poles: {mode.poles}")
    return lines + _format_arrays(mode.matrices)


def _format_arrays(arrays: list[FormattedArray]) -> list[str]:
    """Lay out the arrays side by side, wrapping at the line width."""
    lines: list[str] = []
    current: list[str] = []
    for array in arrays:
        label = f"{escape_control_characters(array.name)} = "
        rows = [f"[{row}]" if array.shape else row for row in _align_columns(array.rows)]
        rows = rows or [f"({' x '.join(map(str, array.shape))} values)"]
        rows = [label + rows[0], *(" " * len(label) + row for row in rows[1:])]
        column = max(map(len, current)) + _ARRAY_SPACING if current else 0
        if current and column + len(rows[0]) > _CONTENT_WIDTH:
            lines += current
            current, column = [], 0
        current += [""] * (len(rows) - len(current))
        for index, row in enumerate(rows):
            current[index] = current[index].ljust(column) + row
    return lines + current


def _align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
