"""The arguments and the result of `Model.predict_free_run`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from switchid.core.containers import ContainerFormat
from switchid.core.dataset import Dataset, split_argument, split_records
from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.time_grid import TimeGrid
from switchid.core.types import Array, Container, Data, Record
from switchid.inference.base import Engine
from switchid.model.forecast import build_forecast_container, read_future_inputs

if TYPE_CHECKING:
    from switchid.model.base import Model, SamplingOptions


class History(NamedTuple):
    """The (T, outputs) and (T, inputs) samples before a free run. T is 0 if there are none."""

    y: Array
    u: Array
    container: ContainerFormat | None = None

    @property
    def grid(self) -> TimeGrid | None:
        return None if self.container is None else self.container.grid

    def filter_samples[State](self, engine: Engine[State]) -> State:
        """Return the filter state of `engine` after these samples."""
        state = engine.initialize_filter()
        return engine.filter_samples(state, self.y, self.u)[0] if len(self.y) else state


def _read_history_dataset(model: Model, history: tuple[Data, Data | None]) -> Dataset:
    if not isinstance(history, tuple | list) or len(history) != 2:
        raise InputError("history must be a pair (y_past, u_past), with None for no input.")
    return model.read_data(*history)


def _split_histories(dataset: Dataset) -> list[History]:
    records = zip(dataset.iter_slices(), dataset.formats)
    return [History(dataset.y[span], dataset.u[span], container) for span, container in records]


def read_history(model: Model, history: tuple[Record, Record | None] | None) -> History:
    """Validate the optional history of one record."""
    if history is None:
        return History(np.empty((0, len(model.outputs))), np.empty((0, len(model.inputs))))
    dataset = _read_history_dataset(model, history)
    if dataset.is_sequence_list:
        raise InputError("history must hold one record, not a list of records.")
    return _split_histories(dataset)[0]


def predict_records(
    model: Model,
    u: Data | None,
    history: tuple[Data, Data | None] | None,
    steps: int | None,
    sampling: SamplingOptions,
) -> Container | list[Container]:
    """Run each record. `Model.predict_free_run` documents the parameters."""
    inputs: Sequence[Record | None]
    if history is None:
        inputs = split_records(u)
        histories, is_list = [read_history(model, None)] * len(inputs), inputs is u
    else:
        dataset = _read_history_dataset(model, history)
        histories, is_list = _split_histories(dataset), dataset.is_sequence_list
        inputs = split_argument(u, "u", len(histories), is_list)
    results = [
        _predict_record(model, each, past, steps, sampling._replace(record=record))
        for record, (each, past) in enumerate(zip(inputs, histories))
    ]
    return results if is_list else results[0]


def _predict_record(
    model: Model, u: Record | None, past: History, steps: int | None, sampling: SamplingOptions
) -> Container:
    future = read_future_inputs(model, u, "u", steps, past.grid)
    step_count, output_count = len(future.u), len(model.outputs)
    check_memory(step_count * output_count, f"A free run of {step_count:,} steps", "Request fewer.")
    # Like the history's outputs, so that the result can be subtracted from the next outputs.
    is_one_dimensional = past.container.is_one_dimensional if past.container else output_count == 1
    if isinstance(u, torch.Tensor):
        inputs = u[:step_count].reshape(future.u.shape).to("cpu", torch.float64)
        y = model.compute_free_run(past, inputs, sampling).to(u.device)
        return y[:, 0] if is_one_dimensional else y
    container = replace(future.container, is_one_dimensional=is_one_dimensional)
    if u is None and past.container is not None:
        container = build_forecast_container(past.container, future)
    with torch.no_grad():
        y = model.compute_free_run(past, torch.from_numpy(future.u), sampling)
    return container.wrap_outputs(y.numpy(), model.output_signals)
