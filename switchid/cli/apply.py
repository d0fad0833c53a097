"""``switchid apply``."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from switchid.cli.data import (
    DataSource,
    LoadedData,
    check_time_step,
    find_row_samples,
    load_data,
    write_modes,
)
from switchid.cli.run_directory import MODEL_FILE, RunStatus, list_run_files, read_settings
from switchid.cli.user_code import load_model, open_user_function
from switchid.core.dataset import Dataset, interpolate_missing
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.model.base import Model, SamplingOptions
from switchid.reporting.formatting import escape_control_characters, format_count
from switchid.reporting.residuals import compute_rms, predict_one_step

# A free run averages the maximum number of draws, or fewer if their values would exceed the budget.
_MAX_DRAW_COUNT = 1000
_MIN_DRAW_COUNT = 20
_DRAWN_VALUE_BUDGET = 2 * 10**7


def run_apply(
    source: DataSource,
    model_path: Path,
    output_path: Path | None,
    force: bool,
    function_reference: str | None,
    history_length: int | None,
    deterministic: bool,
    n_particles: int | None,
    seed: int | None,
) -> None:
    """Score a saved model on `source`, and write the modes to `output_path` if it is given."""
    if deterministic and history_length is None:
        raise InputError("--deterministic requires --free-run.")
    if output_path is not None:
        _check_output_path(output_path, force, [model_path, *source.files])
    sampling = SamplingOptions.from_arguments(n_particles, seed or 0)
    keywords: dict[str, Any] = {"n_particles": sampling.n_particles, "seed": sampling.seed}
    with open_user_function(function_reference) as model_function:
        model = load_model(model_path, model_function)
        data = _load_model_data(model, model_path, source)
        dataset = model.read_data(data.y, data.u)
        predictions = {"prediction": predict_one_step(model, dataset, sampling).mean}
        scored_count = np.count_nonzero(~np.isnan(predictions["prediction"] - dataset.y).all(1))
        if not scored_count:
            raise InputError("No sample has its output and every lag that the model requires.")
        if history_length is not None:
            predictions["free_run"] = _predict_free_run(
                model, dataset, history_length, deterministic, keywords
            )
        log_likelihood = model.log_likelihood(data.y, u=data.u, **keywords)
        modes, mode_probs = _estimate_modes(model, data, keywords)
    if output_path is not None:
        samples = find_row_samples(dataset)
        row_predictions = {name: values[samples] for name, values in predictions.items()}
        write_modes(output_path, data.tables, model.outputs, modes, mode_probs, row_predictions)
    occupancy = np.bincount(modes, minlength=model.n_modes) / len(modes)
    click.echo(f"Data: {format_count(len(modes), 'sample')}, {scored_count:,} scored")
    mean_log_likelihood = log_likelihood / scored_count
    click.echo(f"Log-likelihood: {log_likelihood:.4f} ({mean_log_likelihood:.4f} per sample)")
    click.echo("Occupancy: " + ", ".join(f"mode {k} {p:.1%}" for k, p in enumerate(occupancy)))
    for title, values in zip(("One-step", "Free-run"), predictions.values()):
        for name, rmse in zip(model.outputs, compute_rms(dataset.y - values)):
            click.echo(f"{title} RMSE of {escape_control_characters(name)}: {rmse:.6g}")


def _check_output_path(path: Path, force: bool, input_paths: Sequence[Path]) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"--out must be a regular file; got {path}.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in input_paths):
        raise InputError(f"--out would replace {path}, which this command reads.")
    if not force and path.with_name(MODEL_FILE).exists() and path in list_run_files(path.parent):
        raise InputError(f"{path} belongs to a run. Choose another --out, or add --force.")


def _load_model_data(model: Model, model_path: Path, source: DataSource) -> LoadedData:
    """Load the data under the model's signal names, and check them against the model's run."""
    source = replace(
        source,
        outputs=_resolve_signal_columns("--output", source.outputs, model.outputs),
        inputs=_resolve_signal_columns("--input", source.inputs, model.inputs),
    )
    data = load_data(source, model.outputs + model.inputs)
    settings = read_settings(model_path)
    if settings.get("status") == RunStatus.INTERRUPTED:
        click.echo(f"Warning: {model_path} comes from a fit that was interrupted.", err=True)
    if isinstance(step := settings.get("time_step"), float):
        check_time_step(source, source.files[0], data.time_step, model_path, step)
        if data.time_step is None and not source.ignore_time:
            click.echo(
                "Warning: the fit had times. Without --time, no gaps are detected.", err=True
            )
    return data


def _resolve_signal_columns(flag: str, columns: Sequence[str], names: list[str]) -> Sequence[str]:
    """Return the columns for the model's signals `names`, in the model's order."""
    if columns and len(columns) != len(names):
        raise InputError(f"{flag} was given {len(columns)} time(s), but the model has {names}.")
    # The model's own names identify their signals in any order.
    is_permutation = sorted(map(str.casefold, columns)) == sorted(map(str.casefold, names))
    return names if is_permutation or not columns else columns


def _estimate_modes(model: Any, data: LoadedData, keywords: dict[str, Any]) -> tuple[Array, Array]:
    """Return the (rows,) modes and (rows, modes) probabilities of all files, as a fit does."""
    y, u = (data.y, data.u) if isinstance(data.y, list) else ([data.y], [data.u])
    u = None if data.u is None else u
    smoothed = model.smooth(y, u=u, **keywords)
    modes = [record.modes for record in smoothed]
    # The marginally most probable modes could contain a transition of probability 0.
    if model.transition is not None and (model.transition == 0).any():
        modes = model.decode(y, u=u, **keywords)
    return np.concatenate(modes), np.concatenate([record.mode_probs for record in smoothed])


def _predict_free_run(
    model: Model,
    dataset: Dataset,
    history_length: int,
    deterministic: bool,
    keywords: dict[str, Any],
) -> Array:
    """Return the (T, outputs) run given the inputs and `history_length` rows of each record."""
    has_row = np.zeros(len(dataset.y), bool)
    has_row[find_row_samples(dataset)] = True
    inputs = dataset.u
    if missing_count := int(np.isnan(inputs).any(axis=1).sum()):
        samples = format_count(missing_count, "sample")
        click.echo(f"Warning: the free run interpolates the inputs of {samples}.", err=True)
        inputs = interpolate_missing(inputs, dataset.offsets)
    means = np.full_like(dataset.y, np.nan)
    for span in dataset.iter_slices():
        y, u, row_samples = dataset.y[span], inputs[span], np.flatnonzero(has_row[span])
        if history_length >= len(row_samples):
            raise InputError(
                f"--free-run {history_length} leaves none of a record's {len(row_samples):,} rows."
            )
        start = row_samples[history_length - 1] + 1
        if deterministic:
            past_u, future_u = (u[:start], u[start:]) if dataset.inputs else (None, None)
            means[span][start:] = model.predict_free_run(
                future_u, history=(y[:start], past_u), steps=len(y) - start, **keywords
            )
            continue
        arguments: dict[str, Any] = (
            {"u": u[:start], "future_u": u[start:]} if dataset.inputs else {}
        )
        draw_count = min(max(_DRAWN_VALUE_BUDGET // y.size, _MIN_DRAW_COUNT), _MAX_DRAW_COUNT)
        means[span][start:] = model.forecast(
            y[:start], steps=len(y) - start, n_samples=draw_count, **arguments, **keywords
        ).mean
    return means
