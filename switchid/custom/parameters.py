"""The bijection between a model's constrained parameters and one unconstrained vector."""

from collections.abc import Mapping

import numpy as np
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.distributions.constraints import Constraint

from switchid.core.errors import InputError
from switchid.core.limits import MAX_PARAMETERS, check_limit
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_probabilities, parse_transition_matrix


def get_base_constraint(constraint: Constraint) -> Constraint:
    """Return `constraint` without its `independent` wrappers."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


class Reparameterization:
    """The d unconstrained coordinates of one parameter.

    Attributes
    ----------
    initial : (d,)
        The coordinates of the initial value.
    is_constrained : (d,) bool
        The coordinates that are logarithms or logits.
    """

    def __init__(
        self, name: str, value: Tensor, constraint: Constraint, device: torch.device
    ) -> None:
        constraint = get_base_constraint(constraint)
        if any(getattr(bound, "requires_grad", False) for bound in vars(constraint).values()):
            raise InputError(
                f"The bounds of {name!r} depend on another parameter. Give it fixed bounds, such "
                "as 0 and 1, and rescale it in the model."
            )
        self._is_simplex = constraint is constraints.simplex
        if self._is_simplex:
            _check_simplex(name, value)
            # Zeros stay zero, and the largest entry of each row is the reference of the logits.
            unconstrained = value.log()
            is_free = is_constrained = (value > 0).scatter(-1, value.argmax(-1, True), False)
        else:
            self._transform, is_triangular = _find_transform(name, constraint)
            unconstrained = self._invert_transform(name, value, constraint)
            is_free = torch.ones_like(unconstrained, dtype=torch.bool)
            is_constrained = is_free & (constraint is not constraints.real)
            if is_triangular:
                is_free, is_constrained = is_free.tril(), is_free.tril().triu()
        self.initial = unconstrained[is_free].numpy()
        self.is_constrained = is_constrained[is_free].numpy()
        self._unconstrained = unconstrained.to(device)
        self._free_mask = None if is_free.all() else is_free.to(device)

    def _invert_transform(self, name: str, value: Tensor, constraint: Constraint) -> Tensor:
        if constraint.check(value).all():
            unconstrained = self._transform.inv(value)
            if unconstrained.isfinite().all():
                return unconstrained
        raise InputError(
            f"The initial value of {name!r} must be strictly inside its constraint {constraint}; "
            f"got {format_value(value.tolist())}."
        )

    def compute_value(self, coordinates: Tensor) -> Tensor:
        """Return the parameter at the (d,) `coordinates`."""
        if self._free_mask is None:
            unconstrained = coordinates.reshape(self._unconstrained.shape)
        else:
            unconstrained = self._unconstrained.masked_scatter(self._free_mask, coordinates)
        return unconstrained.softmax(-1) if self._is_simplex else self._transform(unconstrained)


def _find_transform(name: str, constraint: Constraint) -> tuple[Transform, bool]:
    """Return a transform onto `constraint`, and whether it reads only a lower triangle."""
    try:
        return biject_to(constraint), False
    except NotImplementedError:
        pass
    try:
        return transform_to(constraint), constraint.event_dim == 2
    except NotImplementedError:
        raise InputError(
            f"{name!r} has the constraint {constraint}, which cannot be fitted."
        ) from None


def _check_simplex(name: str, value: Tensor) -> None:
    rows = torch.atleast_2d(value).flatten(0, -2)
    if len(rows) == rows.shape[1]:
        parse_transition_matrix(rows, name)
    for row in rows:
        parse_probabilities(row, f"Each row of {name}", len(row))


class ParameterVector:
    """The concatenated unconstrained coordinates of all parameters.

    Attributes
    ----------
    initial : (d,)
    is_constrained : (d,) bool
        The coordinates that are logarithms or logits.
    slices : dict of slice
        The coordinates of each parameter, by name.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        parameter_constraints: Mapping[str, Constraint],
        device: torch.device,
    ) -> None:
        self._parts = {
            name: Reparameterization(name, value, parameter_constraints[name], device)
            for name, value in values.items()
        }
        parts = self._parts.values()
        self._sizes = [len(part.initial) for part in parts]
        check_limit(sum(self._sizes), MAX_PARAMETERS, "parameters", "Use a smaller model.")
        if not sum(self._sizes):
            raise InputError(
                "The model has nothing to fit. Declare an unknown with pyro.param, or give it a "
                "prior with pyro.sample."
            )
        self.initial: Array = np.concatenate([part.initial for part in parts])
        self.is_constrained: Array = np.concatenate([part.is_constrained for part in parts])
        bounds = np.cumsum([0, *self._sizes]).tolist()
        self.slices = dict(zip(values, map(slice, bounds[:-1], bounds[1:])))

    def compute_values(self, unconstrained: Tensor) -> dict[str, Tensor]:
        """Return each parameter at the (d,) vector `unconstrained`."""
        pairs = zip(self._parts.items(), unconstrained.split(self._sizes))
        return {name: part.compute_value(coordinates) for (name, part), coordinates in pairs}
