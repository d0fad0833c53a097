"""`Guard`, a switching rule in the user's units, and its validation and text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from switchid.core.errors import InputError
from switchid.core.validation import format_value, parse_count, parse_shaped_array

_SIGNIFICANT_DIGITS = 4
# A threshold far from zero, such as a pressure in Pa, keeps this many decimals.
_MIN_DECIMALS = 2


@dataclass(frozen=True)
class Guard:
    """A rule that switches to mode `target` when a weighted sum of terms exceeds `threshold`.

    The rule fires with probability ``sigmoid((weighted sum - threshold) / width)``. A model tests
    its guards in order, and the first that fires sets the mode. If none fires, the mode is drawn
    from the model's `transition`.

    Parameters
    ----------
    source : int or None
        The previous mode in which the rule applies. None means any mode, including `target`.
    target : int
    coefficients : dict of str to float
        The weight of each term, such as ``{"temperature[t-1]": -1.0}``.
    threshold : float
    width : float
        In the units of `threshold`. With 0, the rule fires exactly if the sum exceeds `threshold`.
    """

    source: int | None
    target: int
    coefficients: Mapping[str, float]
    threshold: float
    width: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.coefficients, Mapping) or not self.coefficients:
            raise InputError(
                "A guard's coefficients must be a dict of at least one term; got "
                f"{format_value(self.coefficients)}."
            )
        source = self.source
        parsed = {
            "source": None if source is None else parse_count(source, "A guard's source", 0),
            "target": parse_count(self.target, "A guard's target", 0),
            "coefficients": {
                term: _parse_number(value, f"coefficient of {format_value(term)}")
                for term, value in self.coefficients.items()
            },
            "threshold": _parse_number(self.threshold, "threshold"),
            "width": _parse_number(self.width, "width"),
        }
        for name, value in parsed.items():
            object.__setattr__(self, name, value)
        if self.width < 0:
            raise InputError(f"A guard's width must be at least 0; got {self.width}.")

    @classmethod
    def from_logit(
        cls, source: int | None, target: int, weights: Mapping[str, float], intercept: float
    ) -> Guard:
        """Build the guard with the log odds ``intercept + sum(weights[term] * term)``.

        It is scaled so that the first nonzero coefficient is 1 or -1.
        """
        scale = next((abs(weight) for weight in weights.values() if weight), 1.0)
        coefficients = {term: weight / scale for term, weight in weights.items()}
        return cls(source, target, coefficients, -intercept / scale, 1 / scale)

    @property
    def is_difference(self) -> bool:
        """Whether the coefficients are exactly 1 and -1, which a fit then keeps."""
        return sorted(self.coefficients.values()) == [-1.0, 1.0]

    @property
    def condition(self) -> str:
        """The inequality as text, with a positive first coefficient."""
        sign = math.copysign(1.0, next(iter(self.coefficients.values())))
        parts = []
        for term, coefficient in self.coefficients.items():
            magnitude = f"{abs(coefficient):.{_SIGNIFICANT_DIGITS}g}"
            parts.append("-" if sign * coefficient < 0 else "+")
            parts.append(term if magnitude == "1" else f"{magnitude} {term}")
        threshold = sign * self.threshold + 0.0  # adding zero removes the sign of -0.0
        digits = max(_SIGNIFICANT_DIGITS, len(f"{abs(threshold):.0f}") + _MIN_DECIMALS)
        return f"{' '.join(parts[1:])} {'>' if sign > 0 else '<'} {threshold:.{digits}g}"

    def __str__(self) -> str:
        source = "any" if self.source is None else self.source
        return f"{source} -> {self.target} when {self.condition}"


class GuardList(list[Guard]):
    """A list of guards that prints one rule per line."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "[]"


def _parse_number(value: Any, name: str) -> float:
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return float(parse_shaped_array(value, f"A guard's {name}", ()))


def parse_guards(guards: Sequence[Guard | Mapping[str, Any]] | None, n_modes: int) -> list[Guard]:
    """Validate a model's argument `guards`, whose entries are guards or dicts of their fields."""
    if guards is None:
        return []
    if not isinstance(guards, list | tuple):
        raise InputError(f"guards must be a list of switchid.Guard; got {format_value(guards)}.")
    names = {each.name for each in fields(Guard)}
    parsed = []
    for index, guard in enumerate(guards):
        if isinstance(guard, Mapping) and {*guard, "width"} == names:
            guard = Guard(**guard)
        if not isinstance(guard, Guard):
            raise InputError(
                f"guards[{index}] must be a switchid.Guard, or a dict with the keys "
                f"{sorted(names)}; got {format_value(guard)}."
            )
        if (mode := max(guard.source or 0, guard.target)) >= n_modes:
            raise InputError(f"guards[{index}] names mode {mode}, but the model has {n_modes}.")
        parsed.append(guard)
    return parsed
