"""The command-line options. Each flag of a fit is stored under the keyword that it sets."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

type Decorator = Callable[[Any], Any]

# Longer than any range of lags or modes, and short enough that a typo cannot exhaust memory.
_MAX_RANGE_LENGTH = 10_000
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class _ParsedType(click.ParamType):
    """A parameter type defined by a function that raises ValueError for invalid text."""

    def __init__(self, name: str, parse: Callable[[str], object], examples: str) -> None:
        self.name, self._parse, self._examples = name, parse, examples

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError:
            self.fail(
                f"cannot parse {value!r}. Expected a value like {self._examples}.", param, ctx
            )


def _parse_counts(text: str) -> int | list[int]:
    """Parse one integer, or a comma-separated list of integers and inclusive ranges."""
    if text.strip().isdecimal():
        return int(text)
    counts: list[int] = []
    for part in text.removesuffix(",").split(","):
        first, dash, last = part.partition("-")
        start, stop = int(first), int(last if dash else first) + 1
        if not 0 < stop - start <= _MAX_RANGE_LENGTH:
            raise ValueError
        counts += range(start, stop)
    return counts


def _parse_input_lags(text: str) -> tuple[str | None, int | list[int]]:
    name, equals_sign, lags = text.rpartition("=")
    return name if equals_sign else None, _parse_counts(lags)


def _parse_transition_mask(text: str) -> list[list[bool]]:
    rows = [re.sub(r"[\s,]", "", row) for row in re.split("[;/]", text)]
    if any(len(row) != len(rows) or set(row) - {"0", "1"} for row in rows):
        raise ValueError
    return [[entry == "1" for entry in row] for row in rows]


def _parse_probabilities(text: str) -> str | list[float]:
    return text if text == "learn" else [float(part) for part in text.split(",")]


def _parse_function_reference(text: str) -> str:
    file_name, _, function_name = text.rpartition(":")
    if not file_name or not function_name.isidentifier():
        raise ValueError
    return text


def _parse_delimiter(text: str) -> str:
    delimiter = _DELIMITER_NAMES.get(text.lower(), text)
    if not re.fullmatch(r"[\t -~]", delimiter) or delimiter.isalnum() or delimiter in '"+-.':
        raise ValueError
    return delimiter


FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
FUNCTION = _ParsedType("FILE:FUNCTION", _parse_function_reference, "models/damper.py:damper")
_COUNTS = _ParsedType("N", _parse_counts, "3, 1-4 or 1,2,12")


def _combine_options(*options: Decorator) -> Decorator:
    def decorate_command(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate_command


def _add_repeated_option(
    flag: str, keyword: str, metavar: str, help_text: str, **attributes: Any
) -> Decorator:
    return click.option(flag, keyword, metavar=metavar, multiple=True, help=help_text, **attributes)


def add_data_options(*, require_output: bool) -> Decorator:
    """Return the decorator for the options that select columns and describe the file format."""
    return _combine_options(
        _add_repeated_option(
            "--output",
            "outputs",
            "COLUMN",
            "An output, by name or by number from 1. Repeatable.",
            required=require_output,
        ),
        _add_repeated_option("--input", "inputs", "COLUMN", "An input. Repeatable."),
        click.option(
            "--time",
            metavar="COLUMN",
            help="The times that order the rows and locate gaps.  [default: detected]",
        ),
        click.option(
            "--no-time",
            "ignore_time",
            is_flag=True,
            help="Read the rows as consecutive samples, whatever their times.",
        ),
        click.option(
            "--header-row",
            type=click.IntRange(0),
            metavar="N",
            help="The header's line number from 1, or 0 for no header.  [default: detected]",
        ),
        click.option(
            "--delimiter",
            type=_ParsedType("CHARACTER", _parse_delimiter, "';', tab or space"),
            help="One character, tab or space.  [default: detected]",
        ),
        click.option(
            "--decimal",
            type=click.Choice([".", ","]),
            help="The decimal mark.  [default: detected]",
        ),
        click.option("--encoding", help="The encoding of text files.  [default: detected]"),
        click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    )


add_sampling_options = _combine_options(
    click.option(
        "--particles",
        "--n-particles",
        "n_particles",
        type=int,
        help="The number of particles, for models with continuous states.",
    ),
    click.option("--seed", type=click.IntRange(0), help="The same seed gives the same result."),
)

add_fit_options = _combine_options(
    click.option(
        "--modes",
        "--n-modes",
        "n_modes",
        type=_COUNTS,
        help="The number of modes, or a range to select from, such as 1-4.",
    ),
    click.option(
        "--states",
        "--n-states",
        "n_states",
        type=_COUNTS,
        help="Fit a state-space model of this order, or select the order from a range.",
    ),
    click.option(
        "--model", type=FUNCTION, help="Fit a custom Pyro model, such as models/damper.py:damper."
    ),
    click.option(
        "--lags",
        type=_COUNTS,
        help="NARX: 3 means 1 to 3; or a list such as 1,2,12. Chosen if unset.",
    ),
    _add_repeated_option(
        "--input-lags",
        "input_lags",
        "[INPUT=]N",
        "NARX: the lags of all inputs, or of one; a list may include 0.",
        type=_ParsedType("lags", _parse_input_lags, "2, 0-3 or pump=0,1"),
    ),
    click.option("--degree", type=int, help="NARX: the polynomial degree."),
    _add_repeated_option(
        "--functions", "functions", "NAMES", "NARX: functions of each lag, such as 'abs,sign'."
    ),
    _add_repeated_option(
        "--terms", "terms", "TERMS", "NARX: the candidate terms, such as '1,y[t-1],u[t]^2'."
    ),
    _add_repeated_option("--keep", "keep", "TERMS", "NARX: terms that are never removed."),
    _add_repeated_option(
        "--shared",
        "shared",
        "TERMS",
        "Terms, or state-space matrices, that are equal in all modes; '' for none.",
    ),
    _add_repeated_option(
        "--diagonal",
        "diagonal",
        "NAMES",
        "State space: R for uncorrelated output noise; '' for a full R.",
    ),
    _add_repeated_option(
        "--switch-on",
        "switch_on",
        "TERMS",
        "The terms that drive the transitions; states (hidden), auto (the default) or none.",
    ),
    click.option(
        "--switch-form",
        type=click.Choice(["guards", "logistic"]),
        help="NARX: how the listed terms of --switch-on drive the transitions.",
    ),
    click.option("--select/--no-select", default=None, help="NARX: select terms, or keep all."),
    click.option(
        "--shared-noise/--no-shared-noise",
        default=None,
        help="NARX: one noise covariance for all modes.",
    ),
    click.option(
        "--noise",
        type=click.Choice(["gaussian", "student"]),
        help="NARX: the noise distribution. Chosen if unset.",
    ),
    click.option(
        "--search",
        type=click.Choice(["default", "published"]),
        help="NARX: the default structure search, or that of Bianchi et al. (2020).",
    ),
    click.option("--population", type=int, help="NARX: candidates per iteration of the search."),
    click.option("--tau", type=float, help="Published search: the weight of the switching cost."),
    click.option(
        "--switch-probability",
        type=float,
        help="Published search: the probability of a switch per sample.",
    ),
    click.option("--offsets/--no-offsets", default=None, help="State space: fit constant terms."),
    click.option(
        "--outliers/--no-outliers",
        default=None,
        help="Mask outliers (the default), or use every sample.",
    ),
    click.option("--labels", metavar="COLUMN", help="Known modes; empty or -1 where unknown."),
    click.option(
        "--allowed-transitions",
        type=_ParsedType("ROWS", _parse_transition_mask, "11/01 or '1,1;0,1'"),
        help="A square matrix of 0 and 1: 11/01 never leaves mode 1.",
    ),
    click.option(
        "--initial-probs",
        type=_ParsedType("PROBS", _parse_probabilities, "0.9,0.1 or learn"),
        help="The distribution of the first mode, such as 0.9,0.1; or learn.",
    ),
    click.option("--init", type=FILE, help="A saved model as the initial estimate."),
    click.option("--max-iterations", type=int, help="The iteration limit."),
    add_sampling_options,
    click.option("--device", help="The torch device, such as cuda."),
    click.option("--callback", type=FUNCTION, help="Called with (iteration, model)."),
    click.option(
        "--progress/--no-progress", default=None, help="By default, shown only for slow fits."
    ),
    click.option(
        "--log-dir", type=DIRECTORY, help="The TensorBoard directory.  [default: the run directory]"
    ),
)
