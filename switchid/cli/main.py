"""The commands. Each imports its implementation when it runs, so that ``--help`` is immediate."""

import io
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import click

from switchid.cli import options
from switchid.core.errors import InputError


class ExitStatus(IntEnum):
    SUCCESS = 0
    SYSTEM_ERROR = 1
    INVALID_INPUT = 2
    INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="switchid")
def switchid() -> None:
    """Identify switched systems: which mode was active when, and each mode's equations."""


@switchid.command("demo")
@click.option(
    "--out",
    "output_directory",
    type=options.DIRECTORY,
    default="runs",
    show_default=True,
    help="The parent directory of both runs.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed of the simulated data.")
def demo_command(output_directory: Path, seed: int) -> None:
    """Identify two simulated systems, and compare the estimates with the true models."""
    from switchid.cli.demo import run_demo

    run_demo(output_directory, seed)


@switchid.command("fit")
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@options.add_data_options(require_output=True)
@click.option(
    "--out",
    "output_directory",
    type=options.DIRECTORY,
    help="The run directory.  [default: runs/FILE]",
)
@click.option("--force", is_flag=True, help="Replace an existing run once this one is complete.")
@options.add_fit_options
def fit_command(**arguments: Any) -> None:
    """Fit a model to FILES, each of which is one record.

    The model is a switched NARX model, unless --states or --model selects another family.

    \b
      switchid fit data.csv --output level --input pump --modes 2 --lags 3 --degree 2
      switchid fit data.csv --output level --input pump --modes 1-4 --states 2
      switchid fit data.csv --output y --input u --model models/damper.py:damper
    """
    from switchid.cli.data import pop_data_source
    from switchid.cli.fit import run_fit

    run_fit(pop_data_source(arguments), **arguments)


@switchid.command("apply")
@click.argument("model_path", metavar="MODEL.json", type=options.FILE)
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@options.add_data_options(require_output=False)
@click.option(
    "--out",
    "output_path",
    type=options.FILE,
    help="Write the modes and predictions to this CSV file.",
)
@click.option("--force", is_flag=True, help="Allow --out to replace a file of a run.")
@click.option(
    "--model", "function_reference", type=options.FUNCTION, help="The function of a custom model."
)
@click.option(
    "--free-run",
    "history_length",
    type=click.IntRange(1),
    metavar="N",
    help="Also simulate from the inputs alone, after the first N samples.",
)
@click.option(
    "--deterministic", is_flag=True, help="The free run has no noise, in place of a mean over it."
)
@options.add_sampling_options
def apply_command(**arguments: Any) -> None:
    """Estimate the modes in FILES with a saved model, and score the model.

    The columns are those that the model names, unless --output and --input give others.
    """
    from switchid.cli.apply import run_apply
    from switchid.cli.data import pop_data_source

    run_apply(pop_data_source(arguments), **arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column name may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _interrupt_on_sigterm():
            warnings.showwarning = _show_warning
            return switchid.main(arguments, "switchid", standalone_mode=False) or ExitStatus.SUCCESS
    except click.ClickException as error:
        error.show()
        return ExitStatus.INVALID_INPUT
    except InputError as error:
        click.echo(f"Error: {_replace_keywords_with_flags(str(error))}", err=True)
        return ExitStatus.INVALID_INPUT
    except (OSError, MemoryError) as error:
        click.echo(f"Error: {str(error) or 'Out of memory'}. Earlier results are intact.", err=True)
        return ExitStatus.SYSTEM_ERROR
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return ExitStatus.INTERRUPTED


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, which schedulers send before they kill a job."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {message}", err=True)


def _replace_keywords_with_flags(message: str) -> str:
    """Spell keywords such as n_modes as their flags, except in quoted text and in paths."""
    flags = {str(p.name): p.opts[0] for p in fit_command.params if "_" in str(p.name)}
    pattern = rf"'[^' ]*'|(?<![\w/.-])({'|'.join(flags)})(?![\w/=-]|\.\w)"
    return re.sub(pattern, lambda match: flags.get(match[1], match[0]), message)
