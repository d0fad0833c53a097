"""The polynomial basis from which a NARX fit selects terms.

With m lagged signals, there are (m + degree choose degree) monomials, including the constant.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement

import numpy as np

from switchid.core.errors import InputError
from switchid.core.limits import MAX_CANDIDATES, MAX_DEGREE, MAX_LAG, check_limit
from switchid.core.validation import format_value, parse_count
from switchid.kernels.terms import FUNCTION_NAMES
from switchid.model.terms import FunctionCall, Notation, Term

type Lags = int | Sequence[int]
type InputLags = Lags | Mapping[str, Lags]

DEFAULT_LAGS = 2


def list_polynomial_terms(
    notation: Notation, lags: Lags | None, input_lags: InputLags | None, degree: int
) -> list[Term]:
    """List all products of at most `degree` lagged signals, by increasing degree.

    `lags`, `input_lags` and `degree` are the unvalidated arguments of `fit_narx`.
    """
    degree = parse_count(degree, "degree")
    output_lags = _parse_lags(DEFAULT_LAGS if lags is None else lags, "lags")
    default_input_lags = output_lags or [0]
    output_count = len(notation.outputs)
    input_indices = range(output_count, len(notation.names))
    lags_by_signal = dict.fromkeys(range(output_count), output_lags)
    lags_by_signal |= dict.fromkeys(input_indices, default_input_lags)
    if isinstance(input_lags, Mapping):
        for name, value in input_lags.items():
            signal = notation.get_input_index(name, "input_lags")
            lags_by_signal[signal] = _parse_lags(value, "input_lags")
    elif input_lags is not None:
        lags_by_signal |= dict.fromkeys(input_indices, _parse_lags(input_lags, "input_lags"))
    check_limit(degree, MAX_DEGREE, "factors in a term", "Lower degree.")
    check_limit(
        math.comb(sum(map(len, lags_by_signal.values())) + degree, degree),
        MAX_CANDIDATES,
        "candidate terms",
        "Lower degree, lags or input_lags, or list the candidates in terms=.",
    )
    lagged_signals = notation.sort_factors(
        notation.make_lagged_signal(signal, lag)
        for signal, signal_lags in lags_by_signal.items()
        for lag in signal_lags
    )
    return [
        Term(factors)
        for term_degree in range(degree + 1)
        for factors in combinations_with_replacement(lagged_signals, term_degree)
    ]


def list_function_terms(terms: Sequence[Term], functions: str | Sequence[str] | None) -> list[Term]:
    """Apply each of `functions`, the argument of `fit_narx`, to each lagged signal in `terms`."""
    names = [] if functions is None else [functions] if isinstance(functions, str) else functions
    if not isinstance(names, list | tuple) or not all(
        isinstance(name, str) and name in FUNCTION_NAMES for name in names
    ):
        raise InputError(
            f"functions must be a list of names among {list(FUNCTION_NAMES)}; got "
            f"{format_value(functions)}."
        )
    if not names:
        return []
    signals = sorted({signal for term in terms for signal in term.lagged_signals})
    return [Term((), (FunctionCall(name, (signal,)),)) for name in names for signal in signals]


def _parse_lags(value: Lags, argument: str) -> list[int]:
    """Parse a list of lags, or a count n that stands for the lags 1 to n."""
    if isinstance(value, list | tuple | range | np.ndarray) and np.shape(value[:1]) in ((0,), (1,)):
        check_limit(len(value), MAX_LAG, "lags", f"Lower {argument}.")
        return sorted({parse_count(lag, f"Each of {argument}", 0) for lag in value})
    lag_count = parse_count(value, argument, 0)
    check_limit(lag_count, MAX_LAG, "lags", f"Lower {argument}.")
    return list(range(1, lag_count + 1))
