"""Switched polynomial NARX models (Bianchi et al., 2020, equations 1 and 2)::

s[t] ~ Categorical(transition[s[t - 1]])
y[t] = sum(coefficient * term for each term of mode s[t]) + noise of mode s[t]
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from switchid.core.dataset import SignalNames
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import parse_transition_matrix
from switchid.model.arx_realization import build_observer_form
from switchid.model.base import Model, SamplingOptions
from switchid.model.dynamics import Dynamics, RunStart, Switching
from switchid.model.free_run import History
from switchid.model.parameter_space import Domain, ParameterSpace, build_field_space
from switchid.model.terms import CONSTANT, Notation, list_required_lags
from switchid.narx import model_arguments
from switchid.narx.distribution import NarxDistribution
from switchid.narx.inference import PolynomialEngine
from switchid.transitions.guard import Guard, GuardList, parse_guards


class NarxModel(Model):
    """An immutable switched NARX model of K modes. Each argument is also an attribute.

    Parameters
    ----------
    coefficients : list of K dicts
        Each maps the text of a term to its coefficient. With several outputs, a mode's entry maps
        each output's name to such a dict.
    noise_variance : (K,), or (K, outputs, outputs) with several outputs
        Without the mode axis, it applies to all modes. For Student noise it is the squared scale.
    transition : (K, K)
        Entry (i, j) is the probability of mode j after mode i, if no guard fires.
    initial_probs : (K,), optional
        The distribution of a record's first mode. The default is the stationary distribution, or
        uniform for a reducible chain and with `guards` or `switch_weights`.
    degrees_of_freedom : float or (K,), optional
        Selects Student noise.
    guards : list of Guard, optional
        Switching rules on terms. They are tested in order, and the first that fires sets the mode.
    switch_weights : dict of str to (K, K), optional
        Logits by term. Multiplied by the term at t, they are added to ``log(transition)`` for the
        transition into t.
    switch_centres : dict of str to float, optional
        A value to subtract from such a term. A fit sets it only if `transition` would underflow
        without it.
    marginal_transition : (K, K), optional
        The transition matrix where a term of `guards` or `switch_weights` is missing. A fit
        estimates it. Without it, the missing terms are held at their last observed values.
    lags : dict of str to list of int, optional
        Additional lags, by signal, that must be observed for a sample to enter the likelihood. A
        fit stores the lags of its candidates here.
    outputs, inputs : list of str, optional
        The signal names: by default `y` and `u`, or `y0, y1, ...` and `u0, u1, ...`.
    """

    family = "narx"

    def __init__(
        self,
        coefficients: Sequence[model_arguments.ModeEquations],
        noise_variance: ArrayLike,
        transition: ArrayLike,
        *,
        initial_probs: ArrayLike | None = None,
        degrees_of_freedom: ArrayLike | None = None,
        guards: Sequence[Guard | Mapping[str, Any]] | None = None,
        switch_weights: Mapping[str, ArrayLike] | None = None,
        switch_centres: Mapping[str, float] | None = None,
        marginal_transition: ArrayLike | None = None,
        lags: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | SignalNames | None = None,
        inputs: Sequence[str] | SignalNames | None = None,
    ) -> None:
        matrix = parse_transition_matrix(transition)
        equations, outputs = model_arguments.parse_equations(coefficients, len(matrix), outputs)
        switch_weights = model_arguments.parse_mapping(switch_weights, "switch_weights")
        texts = [text for mode in equations for equation in mode for text in equation]
        rules = parse_guards(guards, len(matrix))
        texts += [text for guard in rules for text in guard.coefficients]
        inputs = model_arguments.parse_input_names(inputs, [*texts, *switch_weights], outputs)
        notation = Notation(outputs, inputs)
        terms, coefficient_array = model_arguments.parse_coefficients(equations, notation)
        transitions, switch_terms = model_arguments.parse_transitions(
            matrix,
            initial_probs,
            rules,
            switch_weights,
            switch_centres,
            marginal_transition,
            notation,
        )
        required_lags = list_required_lags(
            [*terms, *switch_terms], len(outputs), model_arguments.parse_lags(lags, notation)
        )
        noise = model_arguments.parse_noise(
            noise_variance, degrees_of_freedom, len(matrix), len(outputs)
        )
        engine = PolynomialEngine(
            terms, coefficient_array, noise, transitions, switch_terms, required_lags
        )
        self._set_engine(engine, notation)

    @classmethod
    def from_engine(cls, engine: PolynomialEngine, notation: Notation) -> NarxModel:
        """Wrap `engine` without validating its parameters."""
        model = cls.__new__(cls)
        model._set_engine(engine, notation)
        return model

    def _set_engine(self, engine: PolynomialEngine, notation: Notation) -> None:
        self.polynomial, self.notation, self.n_modes = engine, notation, engine.n_modes
        self.output_signals, self.input_signals = notation.outputs, notation.inputs

    def build_engine(self, u: Array | None, sampling: SamplingOptions) -> PolynomialEngine:
        return self.polynomial

    def __call__(self, u: Any, y: Any = None) -> Tensor:
        """Run the Pyro model. Its only site is "y", with the modes marginalized out."""
        u, y = self.convert_site_arguments(u, y)
        return pyro.sample("y", NarxDistribution(self.polynomial, len(self.inputs), u, y), obs=y)

    def format_by_term(self, values: Array) -> list[dict[str, Any]]:
        """Arrange (K, outputs, terms) `values` like `coefficients`."""
        texts = [self.notation.format_term(term) for term in self.polynomial.terms]
        modes = [
            [
                {texts[index]: float(output_values[index]) for index in np.flatnonzero(equation)}
                for equation, output_values in zip(equations, mode_values)
            ]
            for equations, mode_values in zip(self.polynomial.coefficients, values)
        ]
        return [mode[0] if len(mode) == 1 else dict(zip(self.outputs, mode)) for mode in modes]

    @property
    def coefficients(self) -> list[dict[str, Any]]:
        return self.format_by_term(self.polynomial.coefficients)

    @property
    def noise_variance(self) -> Tensor:
        scale = torch.tensor(self.polynomial.noise.scale)
        return scale[:, 0, 0] if len(self.output_signals) == 1 else scale

    @property
    def transition(self) -> Tensor:
        return torch.tensor(self.polynomial.transitions.transition)

    @property
    def initial_probs(self) -> Tensor | None:
        return _to_optional_tensor(self.polynomial.transitions.initial_probs)

    @property
    def degrees_of_freedom(self) -> Tensor | None:
        return _to_optional_tensor(self.polynomial.noise.degrees_of_freedom)

    @property
    def guards(self) -> GuardList:
        return self.polynomial.transitions.guards

    @property
    def switch_weights(self) -> dict[str, Tensor] | None:
        weights = self.polynomial.transitions.to_fields().get("switch_weights", {})
        return {text: torch.tensor(values) for text, values in weights.items()} or None

    @property
    def switch_centres(self) -> dict[str, float] | None:
        return self.polynomial.transitions.to_fields().get("switch_centres")

    @property
    def marginal_transition(self) -> Tensor | None:
        fields = self.polynomial.transitions.to_fields()
        return _to_optional_tensor(fields.get("marginal_transition"))

    @property
    def lags(self) -> dict[str, list[int]]:
        lags: dict[str, list[int]] = {}
        for signal, lag in self.polynomial.required_lags.tolist():
            if lag or signal >= len(self.output_signals):
                lags.setdefault(self.notation.names[signal], []).append(lag)
        return lags

    def count_parameters(self) -> int:
        """Count the nonzero coefficients and the noise and transition parameters.

        Equal degrees of freedom count once. `initial_probs`, zero transition probabilities and
        `marginal_transition` are not counted. `Fit.n_parameters` also accounts for the arguments
        `shared`, `shared_noise` and ``initial_probs="learn"``.
        """
        engine, output_count = self.polynomial, len(self.output_signals)
        noise_count = self.n_modes * output_count * (output_count + 1) // 2
        if engine.noise.degrees_of_freedom is not None:
            noise_count += len(np.unique(engine.noise.degrees_of_freedom))
        coefficient_count = int(np.count_nonzero(engine.coefficients))
        return coefficient_count + noise_count + engine.transitions.parameter_count

    def build_parameter_space(self) -> ParameterSpace:
        domains = {
            "coefficients": Domain.REAL,
            "noise_variance": Domain.POSITIVE if len(self.outputs) == 1 else Domain.COVARIANCE,
            "degrees_of_freedom": Domain.POSITIVE,
            "transition": Domain.PROBABILITY,
            "switch_weights": Domain.REAL,
        }
        return build_field_space(self, domains)

    def to_fields(self) -> dict[str, Any]:
        transition_fields = self.polynomial.transitions.to_fields()
        names = ("coefficients", "noise_variance", "degrees_of_freedom", *transition_fields, "lags")
        fields = {name: value for name in names if (value := getattr(self, name)) is not None}
        if "guards" in fields:
            fields["guards"] = transition_fields["guards"]
        return fields

    def __repr__(self) -> str:
        fields = self.to_fields() | {"outputs": self.outputs, "inputs": self.inputs}
        return f"NarxModel({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def build_dynamics(self) -> Dynamics:
        engine = self.polynomial
        is_used = engine.coefficients.any((0, 1))
        return Dynamics(
            self.notation.names,
            engine.n_outputs,
            [engine.terms[index] for index in np.flatnonzero(is_used).tolist()],
            engine.coefficients[..., is_used],
            Switching.from_transitions(engine.transitions, engine.switch_terms),
        )

    def estimate_run_start(
        self, dynamics: Dynamics, history: History, sampling: SamplingOptions
    ) -> RunStart:
        engine, states = self.polynomial, np.zeros((self.n_modes, len(dynamics.state_signals)))
        probs = np.exp(history.filter_samples(engine).log_probs)
        if len(history.y):
            return RunStart(states + dynamics.extract_state(np.hstack(history[:2])), probs)
        # The guards at the zero state say more about the first mode than the uniform default.
        is_guarded = bool(engine.switch_terms) and engine.transitions.initial_probs is None
        return RunStart(states, probs, is_first_mode=not is_guarded)

    def get_linear_systems(self) -> list[tuple[Array, Array, Array, Array]]:
        """Return each mode's (A, B, C, D) in observer form, without the constant term."""
        engine = self.polynomial
        lag_coefficients = np.zeros(
            (self.n_modes, engine.lags + 1, engine.n_outputs, len(self.notation.names))
        )
        for index, term in enumerate(engine.terms):
            coefficients = engine.coefficients[..., index]
            if term.linear_factor is not None:
                signal, lag = term.linear_factor
                lag_coefficients[:, lag, :, signal] = coefficients
            elif term != CONSTANT and coefficients.any():
                raise InputError(
                    f"The term {self.notation.format_term(term)} is nonlinear. Only linear modes "
                    "have poles and transfer functions; fit with degree=1."
                )
        return [build_observer_form(mode_coefficients) for mode_coefficients in lag_coefficients]


def _to_optional_tensor(array: Array | None) -> Tensor | None:
    return None if array is None else torch.tensor(array)
