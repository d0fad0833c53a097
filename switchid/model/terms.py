"""Regression terms: their representation, their names and their encoding for the kernels.

A term is a product of lagged signals, and of functions of linear combinations of them,

    phi(t) = prod_i x[t - lag_i, signal_i] prod_j f_j(c_j + sum_k w_jk x[t - lag_jk, signal_jk]),

where x holds the outputs followed by the inputs. The empty product is the constant.

`model.term_syntax` reads and writes the text of a term, and `kernels.terms` evaluates it. Other
code uses the properties of `Term` and the text from `Notation`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from switchid.core.dataset import SignalNames
from switchid.core.errors import InputError
from switchid.core.limits import MAX_LAG, check_limit
from switchid.core.types import Array
from switchid.core.validation import check_distinct_names, format_value
from switchid.kernels.terms import END, FUNCTION_NAMES, SIGNAL, TERM_ROW
from switchid.model.term_syntax import Factor, Summand, join_factors, split_term

type LaggedSignal = tuple[int, int]  # (signal index, lag)


class FunctionCall(NamedTuple):
    """A function, named in `FUNCTION_NAMES`, of `constant` plus a weighted sum of `signals`."""

    function: str
    signals: tuple[LaggedSignal, ...]
    weights: tuple[float, ...] = (1.0,)
    constant: float = 0.0


@dataclass(frozen=True, order=True, slots=True)
class Term:
    """A product of lagged signals and function calls, each repeated according to its power.

    Attributes
    ----------
    factors : tuple of (signal index, lag)
        In the order of `Notation.sort_factors`.
    calls : tuple of FunctionCall
        Sorted.
    """

    factors: tuple[LaggedSignal, ...] = ()
    calls: tuple[FunctionCall, ...] = ()

    @property
    def degree(self) -> int:
        """The polynomial degree. A function counts as 2, the lowest nonlinear degree."""
        return len(self.factors) + 2 * len(self.calls)

    @property
    def is_polynomial(self) -> bool:
        return not self.calls

    @property
    def lagged_signals(self) -> frozenset[LaggedSignal]:
        """The samples that the term depends on."""
        if self.is_polynomial:
            return frozenset(self.factors)
        return frozenset(self.factors).union(*(call.signals for call in self.calls))

    @property
    def max_lag(self) -> int:
        return max((lag for _, lag in self.lagged_signals), default=0)

    @property
    def linear_factor(self) -> LaggedSignal | None:
        """The lagged signal that the term equals, or None if it is constant or nonlinear."""
        return self.factors[0] if self.degree == 1 else None

    def is_affine_in_outputs(self, output_count: int) -> bool:
        """Return whether the term is affine in the past outputs for fixed inputs."""
        if any(signal < output_count for call in self.calls for signal, _ in call.signals):
            return False
        return sum(signal < output_count for signal, _ in self.factors) <= 1

    def replace_signals(self, replacements: Mapping[LaggedSignal, LaggedSignal]) -> Term:
        """Return the same expression in other lagged signals, with its factors in this order."""
        calls = (
            call._replace(signals=tuple(replacements[signal] for signal in call.signals))
            for call in self.calls
        )
        return Term(tuple(replacements[factor] for factor in self.factors), tuple(calls))

    def list_divisors(self) -> set[Term]:
        """List the lower-degree terms that appear when the signals of a monomial are shifted."""
        return {
            Term(factors)
            for degree in range(len(self.factors))
            for factors in combinations(self.factors, degree)
        }


CONSTANT = Term()


@dataclass(frozen=True)
class Notation:
    """Parser and formatter of terms in the signals `outputs` and `inputs`."""

    outputs: SignalNames
    inputs: SignalNames

    def __post_init__(self) -> None:
        check_distinct_names(self.names)

    @property
    def names(self) -> tuple[str, ...]:
        return self.outputs.names + self.inputs.names

    def get_signal_index(self, name: str, argument: str) -> int:
        """Return the index of the signal `name`. An error message starts with `argument`."""
        if name not in self.names:
            raise InputError(
                f"{argument} names {format_value(name)}, but the outputs are "
                f"{list(self.outputs.names)} and the inputs are {list(self.inputs.names)}."
            )
        return self.names.index(name)

    def get_input_index(self, name: str, argument: str) -> int:
        """Return the index of the input `name` among all signals."""
        if name not in self.inputs.names:
            raise InputError(
                f"{argument} names {format_value(name)}, but the inputs are "
                f"{list(self.inputs.names)}."
            )
        return self.names.index(name)

    def make_lagged_signal(self, signal: int, lag: int) -> LaggedSignal:
        """Validate `lag` for the signal with index `signal`."""
        check_limit(lag, MAX_LAG, "lags", "Use a shorter lag, or downsample.")
        if lag == 0 and signal < len(self.outputs):
            raise InputError(
                f"{self.names[signal]}[t] is the output that the model predicts. Output lags must "
                "be at least 1; got 0."
            )
        return signal, lag

    def sort_factors(self, factors: Iterable[LaggedSignal]) -> tuple[LaggedSignal, ...]:
        """Sort `factors` in canonical order: outputs before inputs, then by increasing lag."""
        output_count = len(self.outputs)
        return tuple(
            sorted(factors, key=lambda factor: (factor[0] >= output_count, factor[1], factor[0]))
        )

    def parse_term(self, text: object) -> Term:
        """Parse text such as ``y[t-1]^2*u[t]`` or ``relu(u[t-1] - 0.5)``."""
        factors, calls, subject = [], [], f"The term {format_value(text)}"
        for factor in split_term(text):
            weights: dict[LaggedSignal, float] = {}
            for name, lag, weight in factor.summands:
                signal = self.make_lagged_signal(self.get_signal_index(name, subject), lag)
                weights[signal] = weights.get(signal, 0.0) + weight
            if factor.function is None:
                factors += list(weights) * factor.power
                continue
            if not all(map(math.isfinite, (*weights.values(), factor.constant))):
                raise InputError(f"{subject} has a weight or a constant that is not finite.")
            signals = self.sort_factors(signal for signal in weights if weights[signal])
            if not signals:
                raise InputError(f"{subject} applies {factor.function} to a constant.")
            call_weights = tuple(weights[signal] for signal in signals)
            call = FunctionCall(factor.function, signals, call_weights, factor.constant)
            calls += [call] * factor.power
        return Term(self.sort_factors(factors), tuple(sorted(calls)))

    def parse_terms(self, texts: str | Iterable[str], argument: str) -> list[Term]:
        """Parse one text or a list of texts, and remove duplicate terms."""
        texts = [texts] if isinstance(texts, str) else texts
        if not np.iterable(texts):
            raise InputError(
                f"{argument} must be a list of terms as strings; got {format_value(texts)}."
            )
        return list(dict.fromkeys(map(self.parse_term, texts)))

    def format_term(self, term: Term) -> str:
        """Return the canonical text of `term`, which `parse_term` inverts."""
        names = self.names
        factors = [
            Factor((Summand(names[signal], lag),), power)
            for (signal, lag), power in Counter(term.factors).items()
        ]
        for call, power in Counter(term.calls).items():
            summands = tuple(
                Summand(names[signal], lag, weight)
                for (signal, lag), weight in zip(call.signals, call.weights)
            )
            factors.append(Factor(summands, power, call.function, call.constant))
        return join_factors(factors)


def encode_terms(terms: Sequence[Term]) -> Array:
    """Encode `terms` as the (terms, rows) array that `kernels.terms` defines."""
    encoded = list(map(_encode_term, terms))
    row_count = max(map(len, encoded), default=0)
    padded = [rows + [(END, 0, 0, 0, 0.0)] * (row_count - len(rows)) for rows in encoded]
    return np.array(padded, dtype=TERM_ROW).reshape(len(terms), row_count)


def _encode_term(term: Term) -> list[tuple[int, int, int, int, float]]:
    rows = [(SIGNAL, 0, signal, lag, 1.0) for signal, lag in term.factors]
    for call in term.calls:
        rows.append((FUNCTION_NAMES.index(call.function), len(call.signals), 0, 0, call.constant))
        rows += [(SIGNAL, 0, *signal, weight) for signal, weight in zip(call.signals, call.weights)]
    return rows


def list_required_lags(
    terms: Iterable[Term], output_count: int, extra_lags: Iterable[LaggedSignal] = ()
) -> Array:
    """List the lagged signals that must be observed for a sample to enter the likelihood.

    Returns
    -------
    (pairs, 2) int64
        The sorted (signal index, lag) pairs of the current outputs, `terms` and `extra_lags`.
    """
    pairs = {(output, 0) for output in range(output_count)}
    pairs.update(extra_lags, *(term.lagged_signals for term in terms))
    return np.array(sorted(pairs), dtype=np.int64)
