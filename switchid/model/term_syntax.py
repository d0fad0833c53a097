"""The syntax of term text. It is matched by regular expressions, and never evaluated::

    term    = "1" | factor ("*" factor)*
    factor  = (call | signal) [("^" | "**") integer]
    call    = function "(" ["+" | "-"] summand (("+" | "-") summand)* ")"
    summand = number | [number "*"] signal ["/" number]
    signal  = name "[t]" | name "[t-" integer "]"

A name is any text, in backticks where it would be ambiguous. Text is a call only if it is a whole
call with a signal in it, so ``abs(x)[t-1]`` is the signal ``abs(x)``.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from switchid.core.errors import InputError
from switchid.core.limits import MAX_DEGREE, MAX_SUMMANDS, check_limit
from switchid.core.validation import format_value
from switchid.kernels.terms import FUNCTION_NAMES

_FLAGS = re.VERBOSE | re.DOTALL
_NUMBER = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?+"
_SIGNAL = r"""\s*+ (?: `(?P<quoted>(?:[^`]|``)*+)` \s*+ | (?P<plain>(?:(?!\[\s*+t).)++) )
    \[ \s*+ t \s*+ (?: - \s*+ (?P<lag>[0-9]{1,9}) \s*+ )? \] \s*+"""
_CALL_START = rf"\s*+ (?P<function>{'|'.join(FUNCTION_NAMES)}) \s*+ \("
_FACTOR_END = r"\s*+ (?: (?:\^|\*\*) \s*+ (?P<power>[0-9]{1,9}) \s*+ )? (?: \*(?=.) | \Z )"

_SIGNAL_FACTOR_PATTERN = re.compile(_SIGNAL + _FACTOR_END, _FLAGS)
_CALL_START_PATTERN = re.compile(_CALL_START, _FLAGS)
_CALL_END_PATTERN = re.compile(r"\)" + _FACTOR_END, _FLAGS)
_SUMMAND_PATTERN = re.compile(
    rf"""\s*+ (?P<sign>[+-]?+) \s*+
    (?: (?P<constant>{_NUMBER}) \s*+
      | (?: (?P<weight>{_NUMBER}) \s*+ \* )?+ {_SIGNAL} (?: / \s*+ (?P<divisor>{_NUMBER}) \s*+ )?+
    ) (?=[+\-)])""",
    _FLAGS,
)
# Names that would be parsed as syntax unless they are enclosed in backticks.
_AMBIGUOUS_NAME_PATTERN = re.compile(
    rf"\[\s*t | \A[\s`*] | \s\Z | \A\Z | \A{_CALL_START}.*`", _FLAGS
)
_AMBIGUOUS_SUMMAND_PATTERN = re.compile(r"[0-9.+-]")


class Summand(NamedTuple):
    """The value ``weight * name[t - lag]``."""

    name: str
    lag: int
    weight: float = 1.0


class Factor(NamedTuple):
    """The value ``function(sum(summands) + constant) ** power``.

    `function` is None for a plain signal, which is the only summand.
    """

    summands: tuple[Summand, ...]
    power: int
    function: str | None = None
    constant: float = 0.0


def split_term(text: object) -> list[Factor]:
    """Split the text of a term into its factors. Raise `InputError` if it is not a term."""
    if isinstance(text, str) and text.strip() == "1":
        return []
    factors: list[Factor] = []
    source = text if isinstance(text, str) else ""
    position = degree = 0
    while not factors or position < len(source):
        parsed = _match_call(source, position) or _match_signal(source, position)
        if parsed is None or parsed[0].power == 0:
            raise InputError(
                f"Cannot read the term {format_value(text)}. A term is '1', or factors joined "
                "by '*', such as 'y[t-1]^2*u[t]'. A factor may also be one of "
                f"{', '.join(FUNCTION_NAMES)} of a linear combination of signals, such as "
                "'relu(2*u[t-1] - y[t-1] - 0.5)'."
            )
        factor, position = parsed
        factors.append(factor)
        degree += factor.power
        check_limit(degree, MAX_DEGREE, f"factors in {format_value(text)}", "Lower its powers.")
        check_limit(len(factor.summands), MAX_SUMMANDS, "signals in a function", "Use fewer.")
    return factors


def _read_summand(match: re.Match[str], weight: float = 1.0) -> Summand:
    name = match["plain"].strip() if match["plain"] else match["quoted"].replace("``", "`")
    return Summand(name, int(match["lag"] or 0), weight)


def _match_signal(source: str, position: int) -> tuple[Factor, int] | None:
    """Return the plain factor at `position` and the position of the next factor, or None."""
    if (match := _SIGNAL_FACTOR_PATTERN.match(source, position)) is None:
        return None
    return Factor((_read_summand(match),), int(match["power"] or 1)), match.end()


def _match_call(source: str, position: int) -> tuple[Factor, int] | None:
    """Return the call at `position` and the position of the next factor, or None."""
    if (start := _CALL_START_PATTERN.match(source, position)) is None:
        return None
    summands, constant, position = [], 0.0, start.end()
    while match := _SUMMAND_PATTERN.match(source, position):
        value = float(match["sign"] + (match["constant"] or match["weight"] or "1"))
        if match["constant"]:
            constant += value
        else:
            divisor = float(match["divisor"] or 1)
            summands.append(_read_summand(match, value / divisor if divisor else math.inf))
        position = match.end()
        if source[position] == ")":
            break
    if not summands or (end := _CALL_END_PATTERN.match(source, position)) is None:
        return None
    return Factor(tuple(summands), int(end["power"] or 1), start["function"], constant), end.end()


def join_factors(factors: Sequence[Factor]) -> str:
    """Return the text of a product, which `split_term` inverts."""
    return "*".join(map(_format_factor, factors)) or "1"


def _format_factor(factor: Factor) -> str:
    if factor.function is None:
        text = _format_signal(factor.summands[0], is_argument=False)
    else:
        text = f"{factor.function}({_format_argument(factor)})"
    return f"{text}^{factor.power}" if factor.power > 1 else text


def _format_argument(factor: Factor) -> str:
    parts = []
    for summand in factor.summands:
        magnitude, signal = abs(summand.weight), _format_signal(summand, is_argument=True)
        parts.append("-" if summand.weight < 0 else "+")
        parts.append(signal if magnitude == 1 else f"{format_exact_number(magnitude)}*{signal}")
    if factor.constant:
        parts += ["-" if factor.constant < 0 else "+", format_exact_number(abs(factor.constant))]
    return parts[0].removeprefix("+") + " ".join(parts[1:])


def _format_signal(summand: Summand, is_argument: bool) -> str:
    name = summand.name
    if _AMBIGUOUS_NAME_PATTERN.search(name) or (
        is_argument and _AMBIGUOUS_SUMMAND_PATTERN.match(name)
    ):
        name = "`" + name.replace("`", "``") + "`"
    return f"{name}[t-{summand.lag}]" if summand.lag else f"{name}[t]"


def format_exact_number(value: float) -> str:
    """Return the shortest text that converts back to `value`."""
    return repr(value).removesuffix(".0")
