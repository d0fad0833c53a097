"""Poles and python-control systems: of each linear mode, or of the whole switched model."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import format_value
from switchid.model.dynamics import Dynamics, RunStart

if TYPE_CHECKING:
    from control import NonlinearIOSystem, StateSpace

type SystemMatrices = tuple[Array, Array, Array, Array]


def compute_poles(systems: Sequence[SystemMatrices]) -> list[Tensor]:
    """Return the complex (states,) poles of each (A, B, C, D), by decreasing magnitude."""
    poles = [np.linalg.eigvals(A).astype(complex) for A, *_ in systems]
    return [torch.from_numpy(each[np.lexsort((-each.imag, -abs(each)))]) for each in poles]


def build_control_systems(
    systems: Sequence[SystemMatrices], outputs: list[str], inputs: list[str], dt: bool | float
) -> list[StateSpace]:
    """Convert each (A, B, C, D) to a python-control system with the sampling time `dt`."""
    import control

    dt = _parse_sampling_time(dt)
    labels = _make_labels([*outputs, *inputs])
    return [
        control.ss(*system, dt=dt, outputs=labels[: len(outputs)], inputs=labels[len(outputs) :])
        for system in systems
    ]


def pack_control_state(dynamics: Dynamics, start: RunStart) -> Array:
    """Return the state of `build_nonlinear_system`: each branch's state, then any probabilities."""
    states, weights = dynamics.merge_branches(start.states, start.probs)
    return np.append(states, weights) if len(weights) > 1 else states[0]


def build_nonlinear_system(dynamics: Dynamics, dt: bool | float) -> NonlinearIOSystem:
    """Convert the free run of `dynamics` to one python-control system."""
    import control

    shape = branch_count, _ = dynamics.branch_count, len(dynamics.state_signals)
    output_count, equation_count = dynamics.output_count, dynamics.coefficients.shape[1]

    def advance_state(x: Array, u: Array) -> tuple[Array, Array]:
        states, weights = np.split(np.asarray(x, float), [math.prod(shape)])
        # python-control's default state is zero, which stands for uniform probabilities.
        weights = weights / weights.sum() if weights.any() else np.full(shape[0], 1 / shape[0])
        inputs = np.array(u, float).reshape(1, -1)
        y, states, weights = dynamics.run_branches(inputs, states.reshape(shape), weights)
        return np.append(states, weights) if branch_count > 1 else states[0, 0], y[0]

    def compute_next_state(t: float, x: Array, u: Array, params: dict[str, Any]) -> Array:
        return advance_state(x, u)[0]

    def compute_output(t: float, x: Array, u: Array, params: dict[str, Any]) -> Array:
        return advance_state(x, u)[1]

    states = dynamics.state_names
    if branch_count > 1:
        states = [f"{name} in mode {mode}" for mode in range(branch_count) for name in states]
        states += [f"probability of mode {mode}" for mode in range(branch_count)]
    labels = _make_labels([*dynamics.names[:output_count], *dynamics.names[equation_count:]])
    return control.nlsys(
        compute_next_state if states else None,
        compute_output,
        dt=_parse_sampling_time(dt),
        outputs=labels[:output_count],
        inputs=labels[output_count:],
        states=_make_labels(states) or None,
    )


def _parse_sampling_time(dt: bool | float) -> bool | float:
    if not isinstance(dt, Real) or not 0 < float(dt) < math.inf:
        raise InputError(f"dt must be True or a positive sampling time; got {format_value(dt)}.")
    return True if dt is True else float(dt)


def _make_labels(names: list[str]) -> list[str]:
    """Replace dots, which python-control reserves for subsystems, and keep the labels unique."""
    labels: list[str] = []
    for name in names:
        label = name.replace(".", "_")
        while label != name and (label in names or label in labels):
            label += "_"
        labels.append(label)
    return labels
