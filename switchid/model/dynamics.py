"""A model without its noise, as difference equations with a state of lagged signals.

Mode k computes E signals at t, of which the first are the outputs and the rest are hidden::

    signals[t] = coefficients[k] phi(x[t], u[t])

The state x[t] holds every past signal that the terms phi or the guards need. NARX and state-space
models both have this form, so `kernels.free_run` and the exports are written once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.containers import SignalNames
from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.types import Array
from switchid.inference.linear import ParticleFilterState
from switchid.inference.observations import LinearSystem
from switchid.inference.particles import get_active_particles
from switchid.kernels import free_run
from switchid.kernels.guards import ANY_SOURCE, GuardArrays
from switchid.model.terms import CONSTANT, LaggedSignal, Notation, Term, encode_terms
from switchid.transitions.base import TransitionModel
from switchid.transitions.guards import GuardedTransitions, encode_guards
from switchid.transitions.logistic import LogisticTransitions


class Switching(NamedTuple):
    """The transitions of a `Dynamics`. `kernels.free_run.SystemArrays` gives the shapes."""

    transition: Array
    terms: Sequence[Term]
    guards: GuardArrays
    weights: Array
    centers: Array

    @classmethod
    def from_matrices(cls, transition: Array) -> Switching:
        """Build transitions without features from (1 or T, K, K) probabilities."""
        weights = np.empty((*transition.shape[1:], 0))
        matrices = transition / transition.sum(2, keepdims=True)
        return cls(np.ascontiguousarray(matrices), (), encode_guards((), ()), weights, np.empty(0))

    @classmethod
    def from_transitions(cls, transitions: TransitionModel, terms: Sequence[Term]) -> Switching:
        """Convert `transitions`, whose features are `terms`."""
        switching = cls.from_matrices(transitions.transition[None])._replace(terms=terms)
        if isinstance(transitions, GuardedTransitions):
            return switching._replace(guards=transitions.arrays)
        if isinstance(transitions, LogisticTransitions):
            weights = np.ascontiguousarray(transitions.weights)
            return switching._replace(weights=weights, centers=transitions.centers)
        return switching

    @property
    def is_memoryless(self) -> bool:
        """Whether the transitions are the same from every mode."""
        return bool(
            (self.transition == self.transition[:, :1]).all()
            and (self.weights == self.weights[:1]).all()
            and (self.guards.sources == ANY_SOURCE).all()
        )


class RunStart(NamedTuple):
    """What precedes a free run.

    Attributes
    ----------
    states : (K, states)
        The mean state given each previous mode.
    probs : (K,)
        The distribution of the previous mode, or of the first mode if `is_first_mode`.
    is_first_mode : bool
    first_coefficients : (K, E, terms) or None
        Replaces the coefficients at the first sample. It requires `is_first_mode`.
    """

    states: Array
    probs: Array
    is_first_mode: bool = False
    first_coefficients: Array | None = None


@dataclass(frozen=True)
class Dynamics:
    """The difference equations of K modes.

    Attributes
    ----------
    names : tuple of str
        The E computed signals, then the inputs. `terms` and `switching` index them.
    output_count : int
    terms : sequence of Term
    coefficients : (K, E, terms)
    switching : Switching
    """

    names: tuple[str, ...]
    output_count: int
    terms: Sequence[Term]
    coefficients: Array = field(repr=False)
    switching: Switching = field(repr=False)

    @cached_property
    def state_signals(self) -> list[LaggedSignal]:
        """The entries of the state: each signal from lag 1 to its largest lag."""
        terms = (*self.terms, *self.switching.terms)
        max_lags = dict(sorted({pair for term in terms for pair in term.lagged_signals}))
        return [(signal, lag + 1) for signal, stop in max_lags.items() for lag in range(stop)]

    @property
    def state_names(self) -> list[str]:
        return [f"{self.names[signal]}[t-{lag}]" for signal, lag in self.state_signals]

    @cached_property
    def branch_count(self) -> int:
        return 1 if self.switching.is_memoryless else len(self.coefficients)

    @cached_property
    def value_indices(self) -> dict[LaggedSignal, int]:
        """The index of each lagged signal in (state, current inputs, computed signals)."""
        equation_count = self.coefficients.shape[1]
        current = (*range(equation_count, len(self.names)), *range(equation_count))
        values = (*self.state_signals, *((signal, 0) for signal in current))
        return {pair: index for index, pair in enumerate(values)}

    @cached_property
    def arrays(self) -> free_run.SystemArrays:
        indices, switching = self.value_indices, self.switching
        replacements = {pair: (index, 0) for pair, index in indices.items()}
        return free_run.SystemArrays(
            encode_terms([term.replace_signals(replacements) for term in self.terms]),
            np.ascontiguousarray(self.coefficients),
            np.array([indices[signal, lag - 1] for signal, lag in self.state_signals], np.int64),
            encode_terms([term.replace_signals(replacements) for term in switching.terms]),
            switching.transition,
            switching.weights,
            switching.centers,
        )

    def format_term(self, term: Term) -> str:
        return Notation(SignalNames(self.names), SignalNames(())).format_term(term)

    def extract_state(self, past: Array) -> Array:
        """Return the (states,) values among the (T, signals) samples `past`."""
        max_lag = max((lag for _, lag in self.state_signals), default=0)
        if len(past) < max_lag:
            raise InputError(
                f"The history must have at least {max_lag} samples, the largest lag of the model; "
                f"got {len(past)}."
            )
        state = np.array([past[-lag, signal] for signal, lag in self.state_signals], float)
        if np.isnan(state).any():
            raise InputError(
                f"The model needs {self.state_names[np.isnan(state).argmax()]}, which is missing "
                "at the end of the history. End the history at an earlier, complete sample."
            )
        return state

    def merge_branches(self, states: Array, probs: Array) -> tuple[Array, Array]:
        """Reduce (K, states) `states` and their (K,) `probs` to `branch_count` branches."""
        if self.branch_count == len(probs):
            return states, probs
        reference = states[probs.argmax()]
        return (reference + probs @ (states - reference))[None], np.ones(1)

    def run_branches(
        self, u: Array, states: Array, weights: Array, keep_all: bool = False, first_step: int = 0
    ) -> tuple[Array, Array, Array]:
        """Run the (B, states) `states`, with (B,) `weights`, on the (T, inputs) `u`.

        Returns
        -------
        y : (T, outputs)
        states : (T + 1, B, states) if `keep_all`, or else only the last, (1, B, states)
        weights : (T + 1, B) or (1, B)
        """
        count = len(u) + 1 if keep_all else 2
        check_memory(count * states.size, f"The gradient of {len(u):,} steps", "Request fewer.")
        all_states, all_weights = np.empty((count, *states.shape)), np.empty((count, len(weights)))
        all_states[0], all_weights[0] = states, weights
        y, guards = np.zeros((len(u), self.output_count)), self.switching.guards
        step = free_run.run_forward(self.arrays, guards, u, all_states, all_weights, y)
        if step < len(u):
            raise build_divergence_error(first_step + step)
        kept = slice(None) if keep_all else slice(len(u) % 2, len(u) % 2 + 1)
        return y, all_states[kept], all_weights[kept]

    def run_free(self, start: RunStart, u: Tensor) -> Tensor:
        """Return the (T, outputs) free run, differentiable in the (T, inputs) float64 `u`."""
        states, weights = self.merge_branches(start.states, start.probs)
        if not start.is_first_mode:
            return _FreeRun.apply(self, u, torch.from_numpy(states), weights, 0)[0]
        switching, coefficients = self.switching, start.first_coefficients
        # The features stay, so that both steps have the same state.
        constant = Switching.from_matrices(np.tile(start.probs, (1, len(start.probs), 1)))
        first = replace(
            self,
            coefficients=self.coefficients if coefficients is None else coefficients,
            switching=constant._replace(terms=switching.terms),
        )
        y, next_states, next_weights = _FreeRun.apply(
            first, u[:1], torch.from_numpy(states), weights, 0
        )
        remaining = self
        if len(switching.transition) > 1:
            remaining = replace(
                self, switching=switching._replace(transition=switching.transition[1:])
            )
        return torch.cat((y, _FreeRun.apply(remaining, u[1:], next_states, next_weights, 1)[0]))


def build_divergence_error(step: int) -> InputError:
    return InputError(
        f"The free run diverged at step {step}: the model is unstable for these inputs. Request "
        "fewer steps, or fit a lower degree."
    )


class _FreeRun(torch.autograd.Function):
    """`Dynamics.run_branches`, differentiable in the inputs and the states."""

    @staticmethod
    def forward(
        context: Any, dynamics: Dynamics, u: Tensor, states: Tensor, weights: Array, first_step: int
    ) -> tuple[Tensor, Tensor, Array]:
        inputs = np.array(u.detach().numpy(), order="C")
        y, all_states, all_weights = dynamics.run_branches(
            inputs, states.detach().numpy(), weights, any(context.needs_input_grad), first_step
        )
        guards = dynamics.switching.guards
        context.arguments = dynamics.arrays, guards, inputs, all_states, all_weights
        context.save_for_backward(u, states)
        return torch.from_numpy(y), torch.tensor(all_states[-1]), all_weights[-1]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, Tensor, Tensor, None, None]:
        u_gradient, state_gradient = _Adjoint.apply(
            context.arguments, *gradients[:2], *context.saved_tensors
        )
        return None, u_gradient, state_gradient, None, None


class _Adjoint(torch.autograd.Function):
    """The gradient of `_FreeRun`. It takes u too, so a second derivative reaches `backward`."""

    @staticmethod
    def forward(context: Any, arguments: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        gradients = (np.array(each.detach().numpy(), order="C") for each in tensors[:2])
        return tuple(map(torch.from_numpy, free_run.run_backward(*arguments, *gradients)))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("predict_free_run has no second derivative.")


def build_linear_dynamics(
    system: LinearSystem, outputs: Sequence[str], inputs: Sequence[str], switching: Switching
) -> Dynamics:
    """Express `system` in the signals (outputs, hidden states, inputs)."""
    p, n, m = system.n_outputs, system.n_states, system.n_inputs
    terms = [Term(((p + index, 1),)) for index in range(n + m)]
    terms += [CONSTANT, *(Term(((p + n + index, 0),)) for index in range(m))]
    names = (*outputs, *(f"state{index}" for index in range(n)), *inputs)
    coefficients = _compose_equations(system.dynamics_matrix[:-1], system.output_matrix)
    return Dynamics(names, p, terms, coefficients, switching)


def _compose_equations(dynamics_matrix: Array, output_matrix: Array) -> Array:
    """Return the coefficients of (y[t], z[t]) in (z[t-1], u[t-1], 1, u[t])."""
    n = dynamics_matrix.shape[1]
    output = output_matrix[:, :, :n] @ dynamics_matrix
    output[..., -1] += output_matrix[..., -1]
    feedthrough = output_matrix[:, :, n:-1]
    padding = np.zeros((len(output), n, feedthrough.shape[2]))
    return np.block([[output, feedthrough], [dynamics_matrix, padding]])


def build_linear_start(
    dynamics: Dynamics,
    system: LinearSystem,
    log_initial: Array,
    state: ParticleFilterState,
    u: Array,
) -> RunStart:
    """Summarize the particle filter's `state` after the (T, inputs) `u` of a history."""
    p, n, mode_count = system.n_outputs, system.n_states, system.n_modes
    if state.sample_count == 0:
        initial = np.repeat(system.dynamics_matrix[-1:], mode_count, axis=0)
        states = np.zeros((mode_count, len(dynamics.state_signals)))
        return RunStart(
            states, np.exp(log_initial), True, _compose_equations(initial, system.output_matrix)
        )
    past = np.hstack((np.zeros((len(u), p + n)), u))
    if not state.is_reset:
        past[-1, p + n :] = state.last_u[0]
    estimates, log_weights, modes, _ = get_active_particles(state.particles)
    joint = np.eye(mode_count)[:, modes] * np.exp(log_weights)
    probs, states = joint.sum(1), np.tile(dynamics.extract_state(past), (mode_count, 1))
    states[:, :n] = joint / np.where(probs > 0, probs, 1.0)[:, None] @ estimates[:, :, n]
    return RunStart(states, probs / probs.sum())
