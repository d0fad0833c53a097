"""Validation of the arguments of `NarxModel`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from switchid.core import validation
from switchid.core.dataset import SignalNames
from switchid.core.errors import InputError
from switchid.core.limits import MAX_CANDIDATES, check_limit
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_float_array, parse_shaped_array
from switchid.model.base import parse_signal_names
from switchid.model.term_syntax import split_term
from switchid.model.terms import CONSTANT, LaggedSignal, Notation, Term
from switchid.narx.noise import NoiseModel
from switchid.transitions.base import TransitionModel
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.feature_dependent import (
    FeatureDependentTransitions,
    parse_marginal_transition,
)
from switchid.transitions.guard import Guard
from switchid.transitions.guards import GuardedTransitions
from switchid.transitions.logistic import LogisticTransitions

type Equation = Mapping[str, float]  # coefficients by term text
type ModeEquations = Equation | Mapping[str, Equation]  # the latter by output name

# Above this, the Student normalizer loses its precision to cancellation.
_MAX_DEGREES_OF_FREEDOM = 1e9


def parse_mapping(value: object, argument: str) -> Mapping[Any, Any]:
    """Validate an optional dict; None becomes an empty one."""
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{argument} must be a dict; got {format_value(value)}.")
    return value or {}


def parse_equations(
    coefficients: Sequence[ModeEquations],
    mode_count: int,
    outputs: Sequence[str] | SignalNames | None,
) -> tuple[list[list[Equation]], SignalNames]:
    """Return the equations by mode and output, and the names of the outputs."""
    if not isinstance(coefficients, list | tuple) or len(coefficients) != mode_count:
        raise InputError(
            f"coefficients must be a list of {mode_count} dict(s), one for each row of transition; "
            f"got {format_value(coefficients)}."
        )
    modes = [parse_mapping(mode, "A mode's entry in coefficients") for mode in coefficients]
    if not any(isinstance(value, Mapping) for mode in modes for value in mode.values()):
        return [[mode] for mode in modes], parse_signal_names(outputs, "outputs", "y", 1)
    keys = list(modes[0])
    if outputs is None and set(keys) != set(SignalNames.from_count("y", len(keys)).names):
        outputs = keys
    signals = parse_signal_names(outputs, "outputs", "y", len(keys))
    for index, mode in enumerate(modes):
        if set(mode) != set(signals.names):
            raise InputError(
                f"coefficients[{index}] must have one dict for each of the outputs "
                f"{list(signals.names)}; got the keys {format_value(list(mode))}."
            )
    return [[parse_mapping(mode[name], name) for name in signals.names] for mode in modes], signals


def parse_input_names(
    inputs: Sequence[str] | SignalNames | None, term_texts: Iterable[str], outputs: SignalNames
) -> SignalNames:
    """Return the named inputs, or by default the `u` or `u0, u1, ...` that `term_texts` use."""
    if isinstance(inputs, SignalNames):
        return inputs
    if inputs is not None:
        return SignalNames(validation.parse_names(inputs, "inputs"), True)
    factors = [factor for text in term_texts for factor in split_term(text)]
    names = {summand.name for factor in factors for summand in factor.summands} - set(outputs.names)
    if not all(re.fullmatch("u[0-9]{0,3}", name) for name in names):
        raise InputError(
            f"The terms use the signals {sorted(names)}. Declare them in outputs= and inputs=."
        )
    if names <= {"u"}:
        return SignalNames(tuple(names))
    input_count = 1 + max(int(name[1:] or 0) for name in names)
    return SignalNames(tuple(f"u{index}" for index in range(input_count)))


def parse_distinct_terms(texts: Iterable[str], notation: Notation) -> list[Term]:
    """Parse `texts`, and reject two spellings of one term."""
    terms = [notation.parse_term(text) for text in texts]
    if len(set(terms)) < len(terms):
        raise InputError(
            f"Two of {format_value(list(texts))} are the same term. Merge them into one entry."
        )
    return terms


def parse_coefficients(
    equations: list[list[Equation]], notation: Notation
) -> tuple[list[Term], Array]:
    """Return the sorted terms of `equations`, and their (K, outputs, terms) coefficients."""
    entries = {}
    for mode, mode_equations in enumerate(equations):
        for output, equation in enumerate(mode_equations):
            for term, (text, value) in zip(
                parse_distinct_terms(equation, notation), equation.items()
            ):
                description = f"The coefficient of {format_value(text)}"
                entries[mode, output, term] = float(parse_shaped_array(value, description, ()))
    terms = sorted({term for _, _, term in entries}, key=lambda term: (term.degree, term))
    check_limit(len(terms), MAX_CANDIDATES, "terms", "Use fewer.")
    term_indices = {term: index for index, term in enumerate(terms)}
    coefficients = np.zeros((len(equations), len(notation.outputs), len(terms)))
    for (mode, output, term), value in entries.items():
        coefficients[mode, output, term_indices[term]] = value
    return terms, coefficients


def parse_transitions(
    transition: Array,
    initial_probs: ArrayLike | None,
    guards: Sequence[Guard],
    switch_weights: Mapping[str, ArrayLike],
    switch_centres: Mapping[str, float] | None,
    marginal_transition: ArrayLike | None,
    notation: Notation,
) -> tuple[TransitionModel, list[Term]]:
    """Return the transition model and its features, for a validated (K, K) `transition`."""
    if initial_probs is not None:
        initial_probs = validation.parse_probabilities(
            initial_probs, "initial_probs", len(transition)
        )
    constant = ConstantTransitions.from_matrix(transition, initial_probs)
    terms = parse_distinct_terms(switch_weights, notation)
    centers_by_text = parse_mapping(switch_centres, "switch_centres")
    centers = dict(zip(parse_distinct_terms(centers_by_text, notation), centers_by_text.values()))
    if unmatched := sorted(map(notation.format_term, set(centers) - set(terms))):
        raise InputError(f"switch_centres has the terms {unmatched}, which switch_weights lacks.")
    if guards and terms:
        raise InputError("guards and switch_weights are two forms of transitions. Pass only one.")
    transitions: FeatureDependentTransitions
    if guards:
        guards = [_format_guard_terms(guard, notation) for guard in guards]
        transitions = GuardedTransitions.from_guards(guards, transition, initial_probs)
        terms = parse_distinct_terms(transitions.feature_names, notation)
    elif terms:
        logits = [
            parse_shaped_array(values, "A switch weight", transition.shape)
            for values in switch_weights.values()
        ]
        center_values = [centers.get(term, 0) for term in terms]
        transitions = LogisticTransitions(
            transition,
            initial_probs,
            constant.constraints,
            tuple(map(notation.format_term, terms)),
            np.stack(logits, axis=-1),
            parse_shaped_array(center_values, "switch_centres", (len(terms),)),
        )
    elif marginal_transition is not None:
        raise InputError("marginal_transition requires switch_weights or guards.")
    else:
        return constant, []
    marginal = parse_marginal_transition(marginal_transition, transitions.support)
    return replace(transitions, marginal_transition=marginal), terms


def _format_guard_terms(guard: Guard, notation: Notation) -> Guard:
    """Return `guard` with the canonical text of each term."""
    terms = parse_distinct_terms(guard.coefficients, notation)
    if CONSTANT in terms:
        raise InputError("A guard cannot have the term '1'. Subtract it from the threshold.")
    texts = map(notation.format_term, terms)
    return replace(guard, coefficients=dict(zip(texts, guard.coefficients.values())))


def parse_lags(lags: Mapping[str, Sequence[int]] | None, notation: Notation) -> list[LaggedSignal]:
    """Convert lags by signal name to (signal index, lag) pairs."""
    pairs = []
    for name, signal_lags in parse_mapping(lags, "lags").items():
        signal = notation.get_signal_index(name, "lags")
        if not isinstance(signal_lags, list | tuple | range):
            raise InputError(f"lags[{name!r}] must be a list; got {format_value(signal_lags)}.")
        for lag in signal_lags:
            pairs.append(
                notation.make_lagged_signal(signal, validation.parse_count(lag, "A lag", 0))
            )
    return pairs


def parse_noise(
    noise_variance: ArrayLike,
    degrees_of_freedom: ArrayLike | None,
    mode_count: int,
    output_count: int,
) -> NoiseModel:
    """Validate the noise parameters, and broadcast them over the modes."""
    scale = parse_float_array(noise_variance, "noise_variance")
    given_shape, shape = scale.shape, (mode_count, output_count, output_count)
    if output_count == 1 and scale.ndim < 2:
        scale = scale[..., None, None]
    if scale.shape not in (shape, shape[1:]):
        expected = shape[:1] if output_count == 1 else shape
        raise InputError(f"noise_variance must have shape {expected}; got {given_shape}.")
    validation.check_covariances(scale, "noise_variance")
    scale = np.broadcast_to(scale, shape).copy()
    if degrees_of_freedom is None:
        return NoiseModel(scale)
    freedom = parse_float_array(degrees_of_freedom, "degrees_of_freedom")
    is_in_range = ((freedom > 0) & (freedom < _MAX_DEGREES_OF_FREEDOM)).all()
    if freedom.shape not in ((), (mode_count,)) or not is_in_range:
        raise InputError(
            f"degrees_of_freedom must be one number or {mode_count} numbers, above 0 and below "
            f"1e9; got {format_value(freedom.tolist())}. Omit it for Gaussian noise."
        )
    return NoiseModel(scale, np.broadcast_to(freedom, (mode_count,)).copy())
