"""The uncertainty that a fit leaves in a model, which only forecasts use.

A forecast divides its trajectories among an ensemble of parameter draws, and multiplies their
deviations from the mean by a factor per horizon and output. `fitting.uncertainty` estimates both.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import parse_float_array
from switchid.model.components import ModelComponent

if TYPE_CHECKING:
    from switchid.model.base import Model

# One lock for all instances, because a lock attribute cannot be pickled.
_estimation_lock = threading.RLock()


class UncertaintyEstimate(NamedTuple):
    """The saved form of `ForecastUncertainty`.

    Attributes
    ----------
    parameter_draws : (members, d)
        In the coordinates of `Model.build_parameter_space`. There may be no members.
    spread_factors : (horizons, outputs)
        For 1, 2, ... steps ahead. The last row also applies to all later steps.
    """

    parameter_draws: Array
    spread_factors: Array


class ForecastUncertainty(ModelComponent):
    """The parameter ensemble and the spread factors of `model`.

    Parameters
    ----------
    model : Model
    estimate : UncertaintyEstimate or callable
        A callable runs on first use and is then released, with the training data that it holds.
        It must be picklable.
    """

    name: ClassVar[str] = "uncertainty"

    def __init__(
        self, model: Model, estimate: UncertaintyEstimate | Callable[[], UncertaintyEstimate]
    ) -> None:
        self._model, self._estimate = model, estimate
        self._members: list[Model] | None = None

    def get_estimate(self) -> UncertaintyEstimate:
        """Return the estimate, which the first call computes."""
        if callable(self._estimate):
            with _estimation_lock:
                if callable(self._estimate):
                    self._estimate = self._estimate()
        return self._estimate

    def get_members(self) -> list[Model]:
        """Return one model per parameter draw, which the first call builds."""
        draws = self.get_estimate().parameter_draws
        if self._members is None and len(draws):
            self._members = list(map(self._model.build_parameter_space().build_model, draws))
        return self._members or []

    def get_spread_factors(self, steps: int) -> Array:
        """Return the (steps, outputs) factors."""
        factors = self.get_estimate().spread_factors
        return factors[np.arange(steps).clip(max=len(factors) - 1)]

    def to_fields(self) -> dict[str, Any]:
        return self.get_estimate()._asdict()

    @classmethod
    def from_fields(cls, fields: dict[str, Any], model: Model) -> Self:
        draws, factors = (
            parse_float_array(fields.get(name), name) for name in UncertaintyEstimate._fields
        )
        if draws.shape != (0,):
            size = len(model.build_parameter_space().is_logarithmic)
            if draws.shape[1:] != (size,):
                raise InputError(
                    f"parameter_draws must have shape (members, {size}); got {draws.shape}."
                )
        if factors.shape[1:] != (len(model.outputs),) or not (factors > 0).all():
            raise InputError(
                f"spread_factors must be positive, with shape (horizons, {len(model.outputs)}); "
                f"got shape {factors.shape}."
            )
        return cls(model, UncertaintyEstimate(draws, factors))
