"""Jump Markov linear models (Svensson, Schön and Lindsten, 2014, equation 2), with offsets::

s[t] ~ Categorical(transition[s[t - 1]])
z[0] ~ N(initial_mean, initial_cov)
z[t] = A[s[t]] z[t-1] + B[s[t]] u[t-1] + state_offset[s[t]]  + N(0, Q[s[t]])
y[t] = C[s[t]] z[t]   + D[s[t]] u[t]   + output_offset[s[t]] + N(0, R[s[t]])

Guards on the inputs and on z[t - 1] take precedence over `transition` (`transitions.guards`).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from switchid.core.containers import SignalNames
from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.torch_utils import to_array
from switchid.core.types import Array, Data, Record
from switchid.core.validation import (
    parse_names,
    parse_probabilities,
    parse_transition_matrix,
)
from switchid.distributions.markov_chain import MarkovChain
from switchid.distributions.switching_linear import SwitchingLinear
from switchid.distributions.system_tensors import MATRIX_NAMES, SystemTensors, parse_system_matrix
from switchid.inference.base import Engine
from switchid.inference.linear import LinearEngine
from switchid.inference.missing_inputs import check_no_missing_inputs
from switchid.inference.observations import LinearSystem
from switchid.model.base import Model, SamplingOptions, parse_signal_names
from switchid.model.dynamics import (
    Dynamics,
    RunStart,
    Switching,
    build_linear_dynamics,
    build_linear_start,
)
from switchid.model.free_run import History
from switchid.model.parameter_space import Domain, ParameterSpace, build_field_space
from switchid.state_space.guard_features import GuardFeatures, GuardNotation
from switchid.state_space.guarded_distribution import (
    StateGuardedLinear,
    build_input_chain,
    check_guard_inputs,
)
from switchid.state_space.guarded_engine import GuardedEngine
from switchid.state_space.ties import Ties
from switchid.transitions.base import TransitionModel
from switchid.transitions.chain import Chain
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.feature_dependent import parse_marginal_transition
from switchid.transitions.guard import Guard, GuardList, parse_guards
from switchid.transitions.guards import GuardedTransitions


class StateSpaceModel(Model):
    """An immutable jump Markov linear model with K modes, n states, m inputs and p outputs.

    Each matrix argument is also an attribute: a float64 tensor with the mode axis first, which is
    zero where the argument was omitted. An argument without the mode axis is shared by all modes.

    Parameters
    ----------
    A, Q : (K, n, n) or (n, n) array_like
        Q may be singular.
    B : (K, n, m) or (n, m) array_like, optional
    C : (K, p, n) or (p, n) array_like
    D : (K, p, m) or (p, m) array_like, optional
    R : (K, p, p) or (p, p) array_like
    transition : (K, K) array_like
        Each row sums to 1. It may be omitted for one mode. With `guards`, it applies where none
        of them fires.
    guards : list of Guard, optional
        Their terms are terms in the inputs, and the previous states ``state0[t-1]``,
        ``state1[t-1]``, and so on.
    marginal_transition : (K, K) array_like, optional
        The transition matrix where an input term of `guards` is missing.
    state_offset : (K, n) or (n,) array_like, optional
    output_offset : (K, p) or (p,) array_like, optional
    initial_mean : (n,) array_like, default zero
    initial_cov : (n, n) array_like, default identity
    initial_probs : (K,) array_like, optional
        By default stationary if the chain is irreducible and has no guards, and otherwise uniform.
    outputs, inputs : sequence of str, optional
        The signal names: by default `y` and `u`, or `y0, y1, ...` and `u0, u1, ...`.
    """

    family = "state_space"

    def __init__(
        self,
        *,
        A: ArrayLike,
        B: ArrayLike | None = None,
        C: ArrayLike,
        D: ArrayLike | None = None,
        Q: ArrayLike,
        R: ArrayLike,
        transition: ArrayLike = ((1.0,),),
        guards: Sequence[Guard] | None = None,
        marginal_transition: ArrayLike | None = None,
        state_offset: ArrayLike | None = None,
        output_offset: ArrayLike | None = None,
        initial_mean: ArrayLike | None = None,
        initial_cov: ArrayLike | None = None,
        initial_probs: ArrayLike | None = None,
        outputs: Sequence[str] | SignalNames | None = None,
        inputs: Sequence[str] | SignalNames | None = None,
    ) -> None:
        matrix = parse_transition_matrix(transition)
        values = A, B, C, D, Q, R, state_offset, output_offset, initial_mean, initial_cov
        arrays = {
            name: parse_system_matrix(value, name)
            for name, value in zip(MATRIX_NAMES, values)
            if value is not None
        }
        n_inputs = None
        if inputs is not None:
            n_inputs = len(
                inputs if isinstance(inputs, SignalNames) else parse_names(inputs, "inputs")
            )
        matrices = SystemTensors.from_keywords(arrays, n_inputs, len(matrix))
        if matrices.R.shape[:-2] != (len(matrix),):
            raise InputError(
                f"transition is for {len(matrix)} mode(s), but the other arguments have the "
                f"leading shape {tuple(matrices.R.shape[:-2])}. initial_mean and initial_cov have "
                "no mode axis; the others have at most one."
            )
        matrices.check_covariances()
        system = matrices.to_system()
        probs = None
        if initial_probs is not None:
            probs = parse_probabilities(initial_probs, "initial_probs", len(matrix))
        output_signals = parse_signal_names(outputs, "outputs", "y", system.n_outputs)
        input_signals = parse_signal_names(inputs, "inputs", "u", system.n_inputs)
        transitions: TransitionModel = ConstantTransitions.from_matrix(matrix, probs)
        if rules := parse_guards(guards, len(matrix)):
            notation = GuardNotation(input_signals, system.n_states)
            guarded = GuardedTransitions.from_guards(
                [notation.format_guard(rule) for rule in rules], matrix, probs
            )
            marginal = parse_marginal_transition(marginal_transition, guarded.support)
            transitions = replace(guarded, marginal_transition=marginal)
        elif marginal_transition is not None:
            raise InputError("marginal_transition requires guards.")
        self._set_parameters(system, transitions, output_signals, input_signals)

    @classmethod
    def from_system(
        cls,
        system: LinearSystem,
        transitions: TransitionModel,
        outputs: SignalNames,
        inputs: SignalNames,
    ) -> StateSpaceModel:
        """Build a model from parameters that are already valid."""
        model = cls.__new__(cls)
        model._set_parameters(system, transitions, outputs, inputs)
        return model

    def _set_parameters(
        self,
        system: LinearSystem,
        transitions: TransitionModel,
        outputs: SignalNames,
        inputs: SignalNames,
    ) -> None:
        self.system, self.transitions = system, transitions
        self.n_modes, self.n_states = system.n_modes, system.n_states
        self.output_signals, self.input_signals = outputs, inputs
        self.guard_features: GuardFeatures | None = None
        if isinstance(transitions, GuardedTransitions):
            notation = GuardNotation(inputs, system.n_states)
            self.guard_features = notation.parse_features(transitions.feature_names)

    @cached_property
    def chain(self) -> Chain:
        """The chain of a model without guards."""
        return self.transitions.build_chain()

    @property
    def guards(self) -> GuardList:
        return self.transitions.guards

    def build_engine(self, u: Array | None, sampling: SamplingOptions) -> Engine:
        options = sampling.n_particles, sampling.create_generator()
        if self.guard_features is None:
            return LinearEngine(self.system, self.chain, *options)
        assert isinstance(self.transitions, GuardedTransitions)
        return GuardedEngine(self.system, self.transitions, self.guard_features, *options)

    def read_data(self, y: Data, u: Data | None = None) -> Dataset:
        dataset = super().read_data(y, u)
        check_no_missing_inputs(dataset.u, dataset.format_location, dataset.y)
        return dataset

    def __call__(self, u: Record | None, y: Record | None = None) -> Tensor:
        """Run the Pyro model, whose sample sites are "modes" and "y".

        With guards on the state, the modes have no distribution of their own. The only site is then
        "y", whose `log_prob` is `log_likelihood`, and `CPFAS` still returns "modes".

        Parameters
        ----------
        u : (T, inputs) or None
            To simulate a model without inputs, pass ``torch.empty(T, 0)``.
        y : (T, outputs), optional
            The observed outputs.

        Returns
        -------
        (T, outputs) tensor
        """
        u, y = self.convert_site_arguments(u, y)
        if self.guard_features is None:
            chain = MarkovChain(self.transition, u.shape[-2], initial_probs=self.initial_probs)
        else:
            check_guard_inputs(u, self.system.n_inputs)
            engine = self.build_engine(None, SamplingOptions())
            assert isinstance(engine, GuardedEngine)
            if self.guard_features.has_states:
                return pyro.sample("y", StateGuardedLinear(engine, u), obs=y)
            chain = build_input_chain(engine, u)
        modes = pyro.sample("modes", chain)
        matrices = {name: getattr(self, name) for name in MATRIX_NAMES}
        return pyro.sample("y", SwitchingLinear(modes, u, **matrices, validate_args=False), obs=y)

    @property
    def A(self) -> Tensor:
        return torch.tensor(self.system.dynamics_matrix[:-1, :, : self.n_states])

    @property
    def B(self) -> Tensor:
        return torch.tensor(self.system.dynamics_matrix[:-1, :, self.n_states : -1])

    @property
    def C(self) -> Tensor:
        return torch.tensor(self.system.output_matrix[:, :, : self.n_states])

    @property
    def D(self) -> Tensor:
        return torch.tensor(self.system.output_matrix[:, :, self.n_states : -1])

    @property
    def Q(self) -> Tensor:
        return torch.tensor(self.system.Q[:-1])

    @property
    def R(self) -> Tensor:
        return torch.tensor(self.system.R)

    @property
    def state_offset(self) -> Tensor:
        return torch.tensor(self.system.dynamics_matrix[:-1, :, -1])

    @property
    def output_offset(self) -> Tensor:
        return torch.tensor(self.system.output_matrix[:, :, -1])

    @property
    def initial_mean(self) -> Tensor:
        return torch.tensor(self.system.dynamics_matrix[-1, :, -1])

    @property
    def initial_cov(self) -> Tensor:
        return torch.tensor(self.system.Q[-1])

    @property
    def transition(self) -> Tensor:
        return torch.tensor(self.transitions.transition)

    @property
    def initial_probs(self) -> Tensor | None:
        probs = self.transitions.initial_probs
        return None if probs is None else torch.tensor(probs)

    def count_parameters(self) -> int:
        """Count the parameters that the outputs can identify, as the BIC does.

        A matrix that is equal in all modes counts once, and a diagonal R by its diagonal. An input
        whose columns of B and D are all zero is not counted, nor are offsets that are all zero,
        zero transitions, the initial state distribution, or the freedom of the state basis.
        """
        count = Ties.from_system(self.system).count_parameters(self.system)
        return count + self.transitions.parameter_count

    def count_mode_parameters(self) -> int:
        """Count the entries of one mode's matrices, offsets and covariances, unless shared."""
        return Ties.from_system(self.system).count_mode_parameters(self.system)

    def build_parameter_space(self) -> ParameterSpace:
        domains = dict.fromkeys(("A", "B", "C", "D", "state_offset", "output_offset"), Domain.REAL)
        domains |= dict.fromkeys(("Q", "R"), Domain.COVARIANCE)
        return build_field_space(self, domains | {"transition": Domain.PROBABILITY})

    def to_fields(self) -> dict[str, Any]:
        values = {
            name: getattr(self, name) for name in (*MATRIX_NAMES, "transition", "initial_probs")
        }
        return self.transitions.to_fields() | {
            name: value for name, value in values.items() if value is not None and value.numel()
        }

    def __repr__(self) -> str:
        return (
            f"<StateSpaceModel with {self.n_modes} mode(s), {self.n_states} state(s), "
            f"outputs {self.outputs} and inputs {self.inputs}>"
        )

    def build_dynamics(self) -> Dynamics:
        features = self.guard_features
        terms = [] if features is None else features.list_terms(len(self.outputs))
        switching = Switching.from_transitions(self.transitions, terms)
        return build_linear_dynamics(self.system, self.outputs, self.inputs, switching)

    def estimate_run_start(
        self, dynamics: Dynamics, history: History, sampling: SamplingOptions
    ) -> RunStart:
        state: Any = history.filter_samples(self.build_engine(None, sampling))
        particles = state if self.guard_features is None else state.particles
        log_initial = self.transitions.compute_log_initial()
        return build_linear_start(dynamics, self.system, log_initial, particles, history.u)

    def get_linear_systems(self) -> list[tuple[Array, Array, Array, Array]]:
        return list(zip(*map(to_array, (self.A, self.B, self.C, self.D))))
