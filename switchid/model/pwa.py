"""The piecewise-affine form of a model with affine modes, for hybrid model predictive control."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.kernels.guards import ANY_SOURCE
from switchid.model.dynamics import Dynamics, RunStart, Switching
from switchid.model.terms import CONSTANT, Term

# Multiplies logistic weights, so that the softmax selects the largest logit.
_HARDENING_GAIN = 1e12


class Region(NamedTuple):
    """Mode `target` follows mode `source` where ``H @ concatenate((x[t], u[t])) <= h``."""

    source: int
    target: int
    H: Array
    h: Array


class StateEstimate(NamedTuple):
    """The state after a history, from which an exported system continues.

    Attributes
    ----------
    x : (states,)
        The state of `PiecewiseAffineSystem`, given `mode`.
    mode : int
        The most probable mode of the history's last sample.
    mode_probs : (K,)
    control_state : 1-D array
        The state of ``to_control(nonlinear=True)``.
    """

    x: Array
    mode: int
    mode_probs: Array
    control_state: Array


@dataclass(frozen=True)
class PiecewiseAffineSystem:
    """K affine modes on a state x of past signals, with n entries, m inputs and p outputs::

        s[t]   = target of the first region with source s[t-1] that contains (x[t], u[t])
        y[t]   = C[s[t]] x[t] + D[s[t]] u[t] + output_offset[s[t]]
        x[t+1] = A[s[t]] x[t] + B[s[t]] u[t] + state_offset[s[t]]

    Attributes
    ----------
    A, B, C, D : (K, n, n), (K, n, m), (K, p, n), (K, p, m) arrays
    state_offset, output_offset : (K, n), (K, p) arrays
    regions : list of Region
        Those of one source cover the space, and overlap only on their boundaries. A pair of modes
        may have several. The list is empty if several modes switch independently of the signals.
    states, inputs, outputs : list of str
    is_exact : bool
        Whether the model's transitions are deterministic, so that `regions` approximates nothing.
    hardening_rmse : (p,) array or None
        The RMS difference from `predict_free_run`, if `to_pwa` was given a run to compare on.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    state_offset: Array
    output_offset: Array
    regions: list[Region]
    states: list[str]
    inputs: list[str]
    outputs: list[str]
    is_exact: bool
    hardening_rmse: Array | None = None


def build_pwa(dynamics: Dynamics) -> PiecewiseAffineSystem:
    """Express `dynamics` in matrices, with a sharp boundary in place of each soft guard."""
    mode_count, equation_count, _ = dynamics.coefficients.shape
    n, p, switching = len(dynamics.state_signals), dynamics.output_count, dynamics.switching
    equations = dynamics.coefficients @ _build_term_matrix(dynamics, list(dynamics.terms))
    variable_count = equations.shape[2] - 1
    identity = np.tile(np.eye(variable_count, variable_count + 1), (mode_count, 1, 1))
    update = np.concatenate((identity, equations), axis=1)[:, dynamics.arrays.state_sources]
    output, features = equations[:, :p], _build_term_matrix(dynamics, list(switching.terms))
    regions = []
    if switching.terms or mode_count == 1:
        list_regions = _list_logistic_regions if len(switching.centers) else _list_guard_regions
        for source in range(mode_count):
            for target, rows in list_regions(switching, features, source):
                regions.append(Region(source, target, rows[:, :-1] + 0.0, 0.0 - rows[:, -1]))
    is_deterministic = np.isin(switching.transition, (0, 1)).all()
    return PiecewiseAffineSystem(
        A=update[..., :n],
        B=update[..., n:-1],
        C=output[..., :n],
        D=output[..., n:-1],
        state_offset=update[..., -1],
        output_offset=output[..., -1],
        regions=regions,
        states=dynamics.state_names,
        inputs=list(dynamics.names[equation_count:]),
        outputs=list(dynamics.names[:p]),
        is_exact=bool(regions and is_deterministic and not switching.guards.widths.any()),
    )


def _build_term_matrix(dynamics: Dynamics, terms: list[Term]) -> Array:
    """Return the matrix that maps (x, u, 1) to the affine `terms`."""
    variable_count = len(dynamics.value_indices) - dynamics.coefficients.shape[1]
    matrix = np.zeros((len(terms), variable_count + 1))
    for row, term in zip(matrix, terms):
        if term.linear_factor is None and term != CONSTANT:
            raise InputError(
                f"to_pwa requires affine modes and guards; got the term "
                f"{dynamics.format_term(term)}. Use to_control(nonlinear=True), or fit with "
                "degree=1 and no functions."
            )
        row[-1 if term.linear_factor is None else dynamics.value_indices[term.linear_factor]] = 1.0
    return matrix


def _list_guard_regions(
    switching: Switching, features: Array, source: int
) -> list[tuple[int, Array]]:
    """List each target with the rows G of its region ``G (x, u, 1) <= 0``.

    A guard does not fire on its boundary, so its region comes after those where it does not fire.
    """
    guards = switching.guards
    indices = np.flatnonzero(np.isin(guards.sources, (source, ANY_SOURCE)))
    excess = guards.coefficients[indices] @ features
    excess[:, -1] -= guards.thresholds[indices]
    regions = [
        (int(target), np.vstack((excess[:index], -excess[index])))
        for index, target in enumerate(guards.targets[indices])
    ]
    return [(int(switching.transition[0, source].argmax()), excess), *reversed(regions)]


def _list_logistic_regions(
    switching: Switching, features: Array, source: int
) -> list[tuple[int, Array]]:
    """List each target with the rows G of the region ``G (x, u, 1) <= 0`` of its largest logit."""
    targets = np.flatnonzero(switching.transition[0, source])
    weights = switching.weights[source, targets]
    logits = weights @ features
    logits[:, -1] += np.log(switching.transition[0, source, targets]) - weights @ switching.centers
    return [
        (int(target), np.delete(logits, index, axis=0) - logits[index])
        for index, target in enumerate(targets)
    ]


def compute_hardening_rmse(dynamics: Dynamics, start: RunStart, u: Array) -> Array:
    """Return the (outputs,) RMS difference between the free runs of `build_pwa` and `dynamics`."""
    switching, one_hot = dynamics.switching, np.eye(len(start.probs))
    if len(switching.centers):
        # Each intercept becomes the weight of a constant feature, since it would underflow.
        is_allowed = switching.transition > 0
        intercepts = np.log(np.where(is_allowed, switching.transition, 1.0))[0, ..., None]
        switching = switching._replace(
            transition=is_allowed * 1.0,
            terms=[*switching.terms, CONSTANT],
            weights=_HARDENING_GAIN * np.concatenate((switching.weights, intercepts), axis=2),
            centers=np.append(switching.centers, 0.0),
        )
    else:
        guards = switching.guards._replace(widths=np.zeros_like(switching.guards.widths))
        transition = one_hot[switching.transition.argmax(2)]
        switching = switching._replace(transition=transition, guards=guards)
    hard_start, inputs = start._replace(probs=one_hot[start.probs.argmax()]), torch.from_numpy(u)
    hard_run = replace(dynamics, switching=switching).run_free(hard_start, inputs)
    return (hard_run - dynamics.run_free(start, inputs)).square().mean(0).sqrt().numpy()
