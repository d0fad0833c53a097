"""Unconstrained local coordinates of a model's parameters, which are zero at the model itself."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from switchid.core.types import Array

if TYPE_CHECKING:
    from switchid.model.base import Model


class ParameterSpace(NamedTuple):
    """The d coordinates of a model.

    Attributes
    ----------
    is_logarithmic : (d,) bool
        The coordinates that are logarithms or logits, and therefore have no unit.
    build_model : callable
        Maps (d,) coordinates to a model without components.
    """

    is_logarithmic: Array
    build_model: Callable[[Array], Model]


class Domain(Enum):
    """The set in which the values of a field lie."""

    REAL = auto()
    POSITIVE = auto()
    COVARIANCE = auto()  # matrices on the last two axes
    PROBABILITY = auto()  # distributions on the last axis


def build_field_space(model: Model, domains: Mapping[str, Domain]) -> ParameterSpace:
    """Build the coordinates of a model whose constructor takes its `to_fields` as keywords.

    Only the fields in `domains` vary. A field has one coordinate per distinct nonzero value, so
    zeros stay zero and shared parameters stay equal.
    """
    fields = model.to_fields() | {"outputs": model.output_signals, "inputs": model.input_signals}
    distinct, is_logarithmic = {}, []
    for name, domain in domains.items():
        if name in fields:
            leaves = _list_leaves(fields[name])
            if domain is Domain.COVARIANCE:
                leaves = [np.tril(leaf) for leaf in leaves]
            values = np.unique(np.concatenate([[0.0], *(leaf.ravel() for leaf in leaves)]))
            distinct[name] = values[values != 0]
            is_logarithmic += [domain is not Domain.REAL] * len(distinct[name])

    def build_model(coordinates: Array) -> Model:
        parts = np.split(coordinates, np.cumsum([len(values) for values in distinct.values()]))
        changed = {
            name: _map_leaves(partial(_apply_steps, domains[name], values, steps), fields[name])
            for (name, values), steps in zip(distinct.items(), parts)
            if steps.any()
        }
        return type(model)(**fields | changed)

    return ParameterSpace(np.array(is_logarithmic, bool), build_model)


def _apply_steps(domain: Domain, distinct: Array, steps: Array, values: Array) -> Array:
    """Move each of the `values` by the step of its entry in the sorted `distinct` values."""
    indices = np.searchsorted(distinct, values).clip(max=len(distinct) - 1)
    step = np.where(values != 0, steps[indices], 0.0)
    if domain is Domain.REAL:
        return values + step
    if domain is Domain.COVARIANCE:
        # A congruence transformation keeps the matrices positive semidefinite.
        std = np.sqrt(np.diagonal(values, 0, -2, -1).clip(min=np.finfo(float).tiny))
        factor = np.tril(step * std[..., None] / std[..., None, :], -1)
        factor += np.exp(step / 2) * np.eye(values.shape[-1])
        covariance = factor @ values @ factor.mT
        return (covariance + covariance.mT) / 2
    scaled = values * np.exp(step)
    return scaled if domain is Domain.POSITIVE else scaled / scaled.sum(-1, keepdims=True)


def _map_leaves(function: Callable[[Array], Any], field: Any) -> Any:
    if isinstance(field, dict):
        return {key: _map_leaves(function, value) for key, value in field.items()}
    if isinstance(field, list):
        return [_map_leaves(function, value) for value in field]
    return function(np.asarray(field))


def _list_leaves(field: Any) -> list[Array]:
    leaves: list[Array] = []
    _map_leaves(leaves.append, field)
    return leaves
