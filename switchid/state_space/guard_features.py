"""The features of a state-space model's guards: terms in the inputs, and the previous states."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from switchid.core.containers import SignalNames
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import format_value
from switchid.inference.guarded_chain import StateGuardedChain
from switchid.kernels.polynomial import evaluate_terms
from switchid.kernels.scaling import compute_scaling
from switchid.kernels.state_guards import StateGuards
from switchid.model.terms import CONSTANT, Notation, Term, encode_terms
from switchid.transitions.chain import Chain, compute_log
from switchid.transitions.feature_dependent import hold_last_features
from switchid.transitions.guard import Guard
from switchid.transitions.guards import GuardedTransitions

_STATE_PATTERN = re.compile(r"state[0-9]+")


def format_state_term(index: int) -> str:
    return f"state{index}[t-1]"


@dataclass(frozen=True)
class GuardFeatures:
    """F features of a model with `n_states`.

    Attributes
    ----------
    state_indices : (F,) int array
        The entry of z[t-1] that each feature is, or -1 for a term in the inputs.
    input_terms : tuple of Term
        Those terms, whose signal indices count the states first and then the inputs.
    """

    n_states: int
    state_indices: Array
    input_terms: tuple[Term, ...]

    @property
    def has_states(self) -> bool:
        return bool((self.state_indices >= 0).any())

    @property
    def lags(self) -> int:
        return max((term.max_lag for term in self.input_terms), default=0)

    @cached_property
    def _encoded_terms(self) -> Array:
        return encode_terms(self.input_terms)

    def list_terms(self, first_index: int) -> list[Term]:
        """List the F features, in signals among which the first state has `first_index`."""
        input_terms = iter(self.input_terms)
        terms = [
            Term(((index, 1),)) if index >= 0 else next(input_terms)
            for index in self.state_indices.tolist()
        ]
        pairs = {pair for term in terms for pair in term.lagged_signals}
        shifted = {(signal, lag): (first_index + signal, lag) for signal, lag in pairs}
        return [term.replace_signals(shifted) for term in terms]

    def evaluate_inputs(self, u: Array, offsets: Array | None = None) -> Array:
        """Return the (input terms, T) values, with NaN where a lag is missing.

        `u` is (T, inputs), and `offsets` holds the first sample of each record, then T.
        """
        if offsets is not None:
            return np.hstack([self.evaluate_inputs(u[a:b]) for a, b in pairwise(offsets)])
        values = np.empty((len(self.input_terms), len(u)))
        if self.input_terms:
            signals = np.hstack((np.zeros((len(u), self.n_states)), u))
            evaluate_terms(signals, self._encoded_terms, values)
        return values

    def build_chain(self, transitions: GuardedTransitions, input_values: Array) -> Chain:
        """Return the chain of `transitions`, for `input_values` from `evaluate_inputs`."""
        if not self.has_states:
            return transitions.build_chain(input_values)
        guards = self.build_state_guards(transitions, input_values)
        return StateGuardedChain.from_guards(transitions.compute_log_initial(), guards)

    def build_state_guards(
        self, transitions: GuardedTransitions, input_values: Array
    ) -> StateGuards:
        """Convert the arguments of `build_chain` for `kernels.state_guards`."""
        if transitions.marginal_transition is None:
            input_values = hold_last_features(input_values)
        arrays, is_state = transitions.arrays, self.state_indices >= 0
        state_coefficients = np.zeros((len(arrays.targets), self.n_states))
        state_coefficients[:, self.state_indices[is_state]] = arrays.coefficients[:, is_state]
        missing_mask = ~np.isfinite(input_values).all(0)
        sums = np.where(missing_mask, 0.0, input_values).T @ arrays.coefficients[:, ~is_state].T
        base = np.stack((transitions.transition, transitions.get_missing_feature_transition()))
        return StateGuards(
            arrays.sources,
            arrays.targets,
            state_coefficients,
            arrays.widths,
            np.ascontiguousarray(sums - arrays.thresholds),
            missing_mask,
            compute_log(base),
        )


class GuardNotation:
    """Parser of the terms that a state-space model's guards may have."""

    def __init__(self, inputs: SignalNames, n_states: int) -> None:
        if reserved := [name for name in inputs.names if _STATE_PATTERN.fullmatch(name)]:
            raise InputError(
                f"The input {reserved[0]!r} has the name of a hidden state in a guard. Rename it."
            )
        states = SignalNames(tuple(f"state{index}" for index in range(n_states)), True)
        self._notation, self._n_states = Notation(states, inputs), n_states
        self._inputs = inputs

    def _parse_term(self, text: object) -> Term:
        states = 'and "states"'
        if self._n_states:
            first, last = format_state_term(0), format_state_term(self._n_states - 1)
            states = f"and the previous states from {first!r} to {last!r}, each alone"
        valid = (
            f"The guards of a state-space model may use terms in the inputs "
            f"{list(self._inputs.names)}, {states}; got {format_value(text)}."
        )
        try:
            term = self._notation.parse_term(text)
        except InputError as error:
            raise InputError(valid) from error
        state_lags = [lag for signal, lag in term.lagged_signals if signal < self._n_states]
        if term == CONSTANT or (state_lags and (term.linear_factor is None or state_lags != [1])):
            raise InputError(valid)
        return term

    def list_input_terms(self, lags: Sequence[int]) -> list[str]:
        """Return the text of each input at each of `lags`."""
        signals = range(self._n_states, len(self._notation.names))
        return [
            self._notation.format_term(Term(((each, lag),))) for lag in lags for each in signals
        ]

    def format_terms(self, texts: Sequence[str]) -> list[str]:
        """Validate `texts`, and return them in canonical form."""
        return [self._notation.format_term(self._parse_term(text)) for text in texts]

    def format_guard(self, guard: Guard) -> Guard:
        """Return `guard` with the canonical text of each term."""
        texts = self.format_terms(list(guard.coefficients))
        if len(set(texts)) < len(texts):
            raise InputError(f"A guard names a term twice: {list(guard.coefficients)}.")
        return replace(guard, coefficients=dict(zip(texts, guard.coefficients.values())))

    def parse_features(self, texts: Sequence[str]) -> GuardFeatures:
        terms = [self._parse_term(text) for text in texts]
        signals = np.array([min(term.lagged_signals)[0] for term in terms], dtype=np.int64)
        is_state = signals < self._n_states
        input_terms = tuple(term for term, skip in zip(terms, is_state) if not skip)
        return GuardFeatures(self._n_states, np.where(is_state, signals, -1), input_terms)


@dataclass(frozen=True)
class GuardSignals:
    """The features that the guards of a fit may use, on its T samples.

    Attributes
    ----------
    state_names : tuple of str
        All previous states, or none.
    input_names : tuple of str
    input_values : (input terms, T)
        In the user's units, with NaN where missing.
    """

    notation: GuardNotation
    state_names: tuple[str, ...]
    input_names: tuple[str, ...]
    input_values: Array

    @property
    def names(self) -> tuple[str, ...]:
        return self.state_names + self.input_names

    def select_features(self, names: Sequence[str]) -> tuple[GuardFeatures, Array]:
        """Return the features `names`, and the values of those that are input terms."""
        indices = [self.input_names.index(name) for name in names if name in self.input_names]
        return self.notation.parse_features(names), self.input_values[indices]

    def build_chain(self, transitions: GuardedTransitions) -> Chain:
        features, values = self.select_features(transitions.feature_names)
        return features.build_chain(transitions, values)

    @cached_property
    def _input_scaling(self) -> dict[str, tuple[float, float]]:
        centers, scales, _ = compute_scaling(self.input_values.T)
        return dict(zip(self.input_names, zip(centers, scales)))

    def get_scaling(self, names: Sequence[str]) -> tuple[Array, Array]:
        """Return the (F,) centers and scales of the features `names`. The states are white."""
        centers, scales = np.array([self._input_scaling.get(name, (0.0, 1.0)) for name in names]).T
        return centers, scales

    def get_weights(self, guard: Guard) -> Array:
        """Return the (F,) coefficients of `names` in `guard`."""
        return np.array([guard.coefficients.get(name, 0.0) for name in self.names])

    def stack_values(self, states: Array) -> Array:
        """Return the (F, T) values of `names`, given the (T, n) `states`."""
        previous = np.roll(states, 1, axis=0).T[: len(self.state_names)]
        return np.vstack((previous, self.input_values))
