"""The parts of torch's `Distribution` interface that the sequence distributions share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to
from torch.distributions.constraint_registry import ConstraintRegistry
from torch.distributions.transforms import Transform

type Shape = torch.Size | Sequence[int]


class SequenceDistribution(TorchDistribution):
    """A distribution whose parameters broadcast against `batch_shape` where they are used."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:  # type: ignore[override]
        """Return a distribution with a larger batch shape, which shares the parameter tensors."""
        expanded = self.__new__(type(self)) if _instance is None else _instance
        expanded.__dict__.update(self.__dict__)
        # Tensor.expand raises for a shape that self.batch_shape does not broadcast to.
        expanded._batch_shape = torch.empty(()).expand(self.batch_shape).expand(batch_shape).shape
        return expanded


class RecordSupport(constraints.independent):
    """Arrays of shape (T, outputs) whose samples are missing (NaN) or satisfy a constraint.

    Parameters
    ----------
    base_constraint : Constraint
        The support of one output (``event_dim`` 0) or of one sample (``event_dim`` 1).
    check_record : callable, optional
        Replaces `check` if the bounds of `base_constraint` depend on the mode or on past samples.
    """

    def __init__(
        self,
        base_constraint: constraints.Constraint,
        check_record: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(base_constraint, 2 - base_constraint.event_dim)
        self._check_record = check_record

    def check(self, value: Tensor) -> Tensor:
        if self._check_record is not None:
            return self._check_record(value)
        is_missing = value.isnan()
        if self.base_constraint.event_dim:
            return (is_missing.any(-1) | self.base_constraint.check(value)).all(-1)
        return (is_missing | self.base_constraint.check(value)).all(-1).all(-1)


def _build_transform(registry: ConstraintRegistry, support: RecordSupport) -> Transform:
    axis_count = support.reinterpreted_batch_ndims
    return registry(constraints.independent(support.base_constraint, axis_count))


biject_to.register(RecordSupport, partial(_build_transform, biject_to))
transform_to.register(RecordSupport, partial(_build_transform, transform_to))
