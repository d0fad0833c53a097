"""Simulation and forecasting: draws from p(y[T..T+H-1] | y[0..T-1], u[0..T+H-1]).

The filter state at T summarizes the past, and the engine samples trajectories from it. The mean and
the mode probabilities are exact where the engine has a closed form, and sample averages otherwise.
A fitted model forecasts with its `ForecastUncertainty`; simulation never uses it.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from switchid.core.containers import ContainerFormat, read_signals
from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.random import create_generator
from switchid.core.results import Forecast, Simulation
from switchid.core.time_grid import RESET_ADVICE, TimeGrid, locate_future_rows
from switchid.core.types import Array, Container, Record
from switchid.core.validation import format_value, parse_count
from switchid.inference.base import Engine
from switchid.model.divergence import (
    find_overflows,
    find_superexponential_growth,
    report_divergence,
)
from switchid.model.uncertainty import ForecastUncertainty

if TYPE_CHECKING:
    from switchid.model.base import Model, SamplingOptions

# An ensemble member continues the model's filter this many samples before the end of the past.
_MEMBER_FILTER_LENGTH = 50
# The upper end of the confidence interval of a sample mean, about 3.3 standard errors.
_MEAN_QUANTILE = 0.9995


class FutureInputs(NamedTuple):
    """The (steps, inputs) values in time order, and the container in which results go back."""

    u: Array
    container: ContainerFormat


def simulate_record(
    model: Model,
    u: Record | None,
    steps: int | None,
    modes: Record | None,
    history: tuple[Record, Record | None] | None,
    noise: bool,
    sampling: SamplingOptions,
) -> Simulation[Container]:
    """Draw one record. `Model.simulate` documents the parameters."""
    if steps is None and u is None and modes is not None:
        steps = len(read_signals(modes, "modes", "mode")[0])
    past = None if history is None else _read_history(model, history)
    future = read_future_inputs(model, u, "u", steps, past.formats[0].grid if past else None)
    _check_draw_memory(model, 1, len(future.u))
    if past is None:
        engine = model.build_engine(future.u, sampling)
        state = engine.initialize_filter()
    else:
        engine, state = _filter_past(model, past.y, past.u, future.u, sampling)
    path = None if modes is None else _read_modes(modes, model.n_modes, future)
    generator = create_generator(sampling.seed, "simulate")
    draws = engine.sample_future(state, future.u, 1, generator, path, noise)
    report_divergence(find_overflows(draws.y), draws, "The simulation")
    container = replace(future.container, is_one_dimensional=len(model.output_signals) == 1)
    return Simulation(
        container.wrap_outputs(draws.y[0], model.output_signals),
        container.wrap_samples(draws.modes[0], "mode"),
        None if draws.states is None else container.wrap_samples(draws.states[0]),
    )


def forecast_record(
    model: Model,
    dataset: Dataset,
    future_u: Record | None,
    steps: int | None,
    n_samples: int,
    sampling: SamplingOptions,
) -> Forecast[Container]:
    """Forecast record `sampling.record` of `dataset`. `Model.forecast` documents the parameters."""
    record = sampling.record
    samples, past_container = slice(*dataset.offsets[record : record + 2]), dataset.formats[record]
    future = read_future_inputs(model, future_u, "future_u", steps, past_container.grid)
    _check_draw_memory(model, n_samples, len(future.u))
    past_y, past_u = dataset.y[samples], dataset.u[samples]
    uncertainty = model.get_component(ForecastUncertainty)
    members = uncertainty.get_members() if uncertainty else []
    if members:
        engine, state, draws = _sample_ensemble(
            model, members, past_y, past_u, future.u, n_samples, sampling
        )
    else:
        engine, state = _filter_past(model, past_y, past_u, future.u, sampling)
        generator = create_generator(sampling.seed, "forecast", record)
        draws = engine.sample_future(state, future.u, n_samples, generator)
    mode_probs, mean = engine.predict_future_moments(state, future.u)
    diverged = find_overflows(draws.y)
    # A closed-form mean exists only for linear feedback, whose growth cannot accelerate.
    if mean is None:
        diverged |= find_superexponential_growth(draws.y, past_y)
    report_divergence(diverged, draws, "The forecast")
    is_diverged = diverged.any(1)
    y, modes = draws.y, draws.modes
    if is_diverged.any():
        y, modes = y[~is_diverged], modes[~is_diverged]
    if mean is None:
        mean = y.mean(0)
    elif members and len(y) > 1:
        mean = _clip_to_sample_mean(mean, y.mean(0), y.var(0, ddof=1), len(y))
    if mode_probs is None or members:
        mode_probs = _estimate_mode_probs(modes, mode_probs, model.n_modes)
    if uncertainty:
        y = _scale_spread(y, mean, uncertainty.get_spread_factors(len(future.u)))
    container = build_forecast_container(past_container, future)
    wrap_output = partial(container.wrap_outputs, signals=dataset.outputs)
    trajectories = container.select_rows(y[..., 0] if container.is_one_dimensional else y, axis=1)
    return Forecast(
        wrap_output(mean),
        container.wrap_samples(mode_probs),
        container.wrap_array(trajectories),
        float(is_diverged.mean()),
        y,
        wrap_output,
    )


def _sample_ensemble(
    model: Model,
    members: list[Model],
    y: Array,
    u: Array,
    future_u: Array,
    draw_count: int,
    sampling: SamplingOptions,
) -> tuple[Engine, Any, Simulation]:
    """Return the engine and the final filter state of `model`, and the draws of its `members`."""
    inputs, split = np.concatenate((u, future_u)), max(len(y) - _MEMBER_FILTER_LENGTH, 0)
    engine = model.build_engine(inputs, sampling)
    shared_state = engine.initialize_filter()
    if split:
        shared_state = engine.filter_samples(shared_state, y[:split], u[:split])[0]
    generator = create_generator(sampling.seed, "forecast", sampling.record)
    # Shuffled, so that any subset of the draws is a sample of the whole ensemble.
    member_indices = generator.permutation(max(draw_count, len(members)))[:draw_count]
    member_indices %= len(members)
    draws = Simulation(
        np.empty((draw_count, len(future_u), y.shape[1])),
        np.empty((draw_count, len(future_u)), np.int64),
    )
    for index in np.unique(member_indices):
        member_engine, rows = members[index].build_engine(inputs, sampling), member_indices == index
        state = member_engine.filter_samples(shared_state, y[split:], u[split:])[0]
        part = member_engine.sample_future(state, future_u, int(rows.sum()), generator)
        draws.y[rows], draws.modes[rows] = part.y, part.modes
    return engine, engine.filter_samples(shared_state, y[split:], u[split:])[0], draws


def _clip_to_sample_mean(exact: Array, mean: Array, variance: Array, draw_count: int) -> Array:
    """Move the point estimate's `exact` mean into the confidence interval of the draws' `mean`.

    This avoids Monte Carlo error wherever the ensemble does not measurably shift the mean.
    """
    margin = stdtrit(draw_count - 1, _MEAN_QUANTILE) * np.sqrt(variance / draw_count)
    return exact.clip(mean - margin, mean + margin)


def _estimate_mode_probs(modes: Array, exact: Array | None, n_modes: int) -> Array:
    """Return (steps, K) from the (draws, steps) `modes`, and the point estimate's `exact` ones."""
    frequencies = np.stack([(modes == mode).mean(0) for mode in range(n_modes)], axis=1)
    if exact is None or len(modes) == 1:
        return frequencies if exact is None else exact
    variance = np.maximum(exact * (1 - exact), frequencies * (1 - frequencies))
    probs = _clip_to_sample_mean(exact, frequencies, variance, len(modes))
    return probs / probs.sum(1, keepdims=True)


def _scale_spread(draws: Array, mean: Array, factors: Array) -> Array:
    """Multiply the deviations of `draws` from `mean` by the (steps, outputs) `factors`."""
    if (factors == 1).all():
        return draws
    scaled = mean + factors * (draws - mean)
    is_count = ((draws >= 0) & (draws == draws.round())).all((0, 1))
    return np.where(is_count, scaled.round().clip(min=0), scaled)


def read_future_inputs(
    model: Model, u: Record | None, argument: str, steps: int | None, past: TimeGrid | None
) -> FutureInputs:
    """Validate the inputs of the samples to draw.

    Parameters
    ----------
    model : Model
    u : (rows, inputs) or None
    argument : str
        The name of `u` in error messages.
    steps : int or None
        The number of samples, by default all rows of `u`.
    past : TimeGrid or None
        The grid that a time index of `u` must continue.
    """
    if u is None:
        if model.input_signals:
            raise InputError(
                f"The model has the inputs {model.inputs}. Pass their values for the steps to "
                f"draw as {argument}=."
            )
        return FutureInputs(np.empty((parse_count(steps, "steps"), 0)), ContainerFormat())
    values, _, container = read_signals(u, argument, "u", model.input_signals)
    steps = len(values) if steps is None else parse_count(steps, "steps")
    if steps > len(values):
        raise InputError(f"steps is {steps}, but {argument} has only {len(values)} rows.")
    rows = np.arange(steps)
    if container.index is not None:
        positions = locate_future_rows(past, container.index, argument)
        rows = np.argsort(positions, kind="stable")[:steps]
        _check_consecutive(positions, rows, argument)
        selected = np.sort(rows)
        index = container.index[:steps] if selected[-1] < steps else container.index[selected]
        grid = TimeGrid(index, steps, None if (rows == selected).all() else positions[selected])
        container = replace(container, index=index, grid=grid)
    values = values[rows]
    if np.isnan(values).any():
        row = rows[np.isnan(values).any(1).argmax()]
        raise InputError(f"{argument} has a missing value at row {row}. Every step needs inputs.")
    return FutureInputs(values, container)


def _check_consecutive(positions: Array, rows: Array, argument: str) -> None:
    """Require `rows`, which are in time order, to have the sample `positions` 0, 1, 2, ..."""
    offsets = positions[rows] - np.arange(len(rows))
    if offsets[0]:
        raise InputError(
            f"{argument} must start 1 step after the past data end, but its index starts "
            f"{offsets[0] + 1:,} steps after. {RESET_ADVICE}"
        )
    if offsets.any():
        gap = (offsets != 0).argmax()
        raise InputError(
            f"The index of {argument} skips {offsets[gap]:,} step(s) before row {rows[gap]}. Every "
            f"step needs inputs: reindex and interpolate {argument}. {RESET_ADVICE}"
        )


def build_forecast_container(past: ContainerFormat, future: FutureInputs) -> ContainerFormat:
    """Use the index of the future inputs if they have one, and else continue that of the past."""
    index, steps = future.container.index, len(future.u)
    if index is None and past.index is not None:
        if past.grid is not None:
            index = past.grid.continue_index(steps)
        else:
            index = pd.RangeIndex(len(past.index), len(past.index) + steps, name=past.index.name)
    return replace(past, index=index, grid=future.container.grid)


def _filter_past(
    model: Model, y: Array, u: Array, future_u: Array, sampling: SamplingOptions
) -> tuple[Engine, Any]:
    """Return an engine for the past and future inputs, and its filter state between them."""
    engine = model.build_engine(np.concatenate((u, future_u)), sampling)
    state, _ = engine.filter_samples(engine.initialize_filter(), y, u)
    return engine, state


def _read_history(model: Model, history: tuple[Record, Record | None]) -> Dataset:
    if not isinstance(history, tuple | list) or len(history) != 2:
        raise InputError("history must be a pair (y_past, u_past), with None for no input.")
    past = model.read_data(*history)
    if past.is_sequence_list:
        raise InputError("history must hold one record, not a list of records.")
    return past


def _read_modes(modes: Record, n_modes: int, future: FutureInputs) -> Array:
    """Return the (steps,) mode sequence in time order. Its rows match those of the inputs."""
    path, _, _ = read_signals(modes, "modes", "mode")
    if path.shape != (len(future.u), 1) or not np.isin(path, np.arange(n_modes)).all():
        raise InputError(
            f"modes must be {len(future.u)} integers from 0 to {n_modes - 1}, one per step; got "
            f"{format_value(modes)}."
        )
    grid = future.container.grid
    return (path if grid is None else grid.expand_rows(path))[:, 0].astype(np.int64)


def _check_draw_memory(model: Model, draw_count: int, steps: int) -> None:
    float_count = draw_count * steps * (2 * len(model.output_signals) + 2)
    check_memory(float_count, f"{draw_count:,} draw(s) of {steps:,} steps", "Request fewer.")
