"""Progress events that an estimation loop emits after each iteration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class IterationEvent:
    """One completed iteration.

    Attributes
    ----------
    stage : str
        The stage of the fit, such as "search" or "em".
    scalars : dict
        The row of `Fit.history`, with `log_likelihood` in the user's units.
    build_model : callable
        Builds the best model so far, in the user's units. It is called only on demand.
    """

    stage: str
    scalars: dict[str, float]
    build_model: Callable[[], Any]


type EventHandler = Callable[[IterationEvent], None]


def ignore_event(event: IterationEvent) -> None:
    """Discard `event`. This is the handler of an unmonitored loop."""
