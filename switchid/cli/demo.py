"""``switchid demo``: identify two simulated systems, and compare the estimates with the truth."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import switchid as si
from switchid.cli.readers import Table
from switchid.cli.run_directory import (
    REPORT_FILE,
    create_unique_directory,
    open_run_directory,
    save_run,
)
from switchid.core.random import create_generator
from switchid.core.results import Simulation
from switchid.core.types import Array
from switchid.fitting.result import Fit
from switchid.model.base import Model
from switchid.reporting.formatting import format_poles, list_equations
from switchid.reporting.summary import format_equation

_SAMPLE_COUNT = 2000


def run_demo(output_directory: Path, seed: int) -> None:
    """Run both examples, each in a new subdirectory of `output_directory`."""
    narx_directory = _run_narx_example(output_directory / "demo-narx", seed)
    linear_directory = _run_state_space_example(output_directory / "demo-linear", seed)
    data_path = shlex.quote(str(narx_directory / "data.csv"))
    click.echo(
        f"Reports:      {narx_directory / REPORT_FILE} and {linear_directory / REPORT_FILE}\n"
        f"Convergence:  tensorboard --logdir {shlex.quote(str(output_directory))}\n"
        f"Next:         switchid fit {data_path} --output y --input u --modes 1-3 --lags 3 "
        f"--degree 2 --out {shlex.quote(str(output_directory / 'mine'))}"
    )


def _run_narx_example(directory: Path, seed: int) -> Path:
    click.echo(
        f"1. A switched NARX system: example 1 of Bianchi et al. (2020), {_SAMPLE_COUNT:,} samples."
        "\n   The fit is given 2 modes, 3 lags and degree 2, which yields 28 candidate terms.\n"
    )
    true_model = si.NarxModel(
        coefficients=[{"y[t-1]": -0.905, "u[t-1]": 0.9}, {"y[t-1]^2": -0.4, "u[t-1]": 0.5}],
        noise_variance=0.012,
        transition=[[0.975, 0.025], [0.025, 0.975]],
    )
    u = create_generator(seed, "demo input", 0).random(_SAMPLE_COUNT)
    simulation = _simulate_finite_record(true_model, u, create_generator(seed, "demo noise", 0))
    keywords = {"n_modes": 2, "lags": 3, "degree": 2}
    fit, directory = _fit_and_save(si.fit_narx, keywords, simulation, u, directory)
    _print_comparison(true_model, fit, simulation, u, _format_mode_equation)
    return directory


def _run_state_space_example(directory: Path, seed: int) -> Path:
    click.echo(
        f"2. A jump Markov linear system with unmeasured states, {_SAMPLE_COUNT:,} samples.\n"
        "   The fit is given 2 modes and 2 states. Poles are invariant to the state basis.\n"
    )
    true_model = si.StateSpaceModel(
        A=[[[0.8, 0.4], [-0.4, 0.8]], [[0.7, 0.2], [0.0, -0.5]]],
        B=[[1.0], [0.8]],
        C=[[1.0, -0.7]],
        Q=0.01 * np.eye(2),
        R=[[0.02]],
        transition=[[0.98, 0.02], [0.03, 0.97]],
    )
    u = create_generator(seed, "demo input", 1).standard_normal(_SAMPLE_COUNT)
    simulation = _simulate_finite_record(true_model, u, create_generator(seed, "demo noise", 1))
    keywords = {"n_modes": 2, "n_states": 2}
    fit, directory = _fit_and_save(si.fit_state_space, keywords, simulation, u, directory)
    _print_comparison(true_model, fit, simulation, u, _format_mode_poles)
    return directory


def _simulate_finite_record(
    model: Model, u: Array, generator: np.random.Generator
) -> Simulation[Any]:
    """Simulate until a record stays finite: about one in 500 of example 1 diverges."""
    while True:
        with suppress(si.InputError):
            return model.simulate(u=u, seed=int(generator.integers(2**32)))


def _fit_and_save(
    fit_function: Callable[..., Fit],
    keywords: dict[str, int],
    simulation: Simulation[Any],
    u: Array,
    directory: Path,
) -> tuple[Fit, Path]:
    """Fit the record, and save it with the run in a new directory named after `directory`."""
    directory = create_unique_directory(directory)
    frame = pd.DataFrame({"u": u, "y": simulation.y, "mode": simulation.modes})
    with open_run_directory(directory, force=False, data_paths=[]):
        frame.to_csv(directory / "data.csv", index=False)
        fit = fit_function(simulation.y, u=u, log_dir=directory, **keywords)
        save_run(directory, fit, [Table(frame)], {"options": keywords})
    return fit, directory


def _print_comparison(
    true_model: Model,
    fit: Fit,
    simulation: Simulation[Any],
    u: Array,
    format_mode: Callable[[Any, int], str],
) -> None:
    fitted_modes = np.argsort(si.metrics.match_modes(simulation.modes, fit.modes))
    for mode in range(true_model.n_modes):
        click.echo(f"   true    {format_mode(true_model, mode)}")
        click.echo(f"   found   {format_mode(fit.model, fitted_modes[mode])}\n")
    accuracy = si.metrics.mode_accuracy(simulation.modes, fit.modes)
    true_accuracy = np.mean(true_model.smooth(simulation.y, u=u).modes == simulation.modes)
    click.echo(f"   Mode accuracy: {accuracy:.1%}. The true model reaches {true_accuracy:.1%}.\n")


def _format_mode_equation(model: Any, mode: int) -> str:
    terms = list_equations(model.outputs, model.coefficients[mode])["y"]
    return " ".join(format_equation("y", sorted(terms, reverse=True)))


def _format_mode_poles(model: Model, mode: int) -> str:
    return f"poles {format_poles(model.poles()[mode])}"
