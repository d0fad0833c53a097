"""A user's Pyro model at fixed parameter values, with the methods of every `Model`."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from switchid.core.containers import SignalNames
from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.results import Filtered, Simulation, Smoothed
from switchid.core.torch_utils import CPU, to_array
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_count, parse_float_array
from switchid.custom.dependence import Forwarding, find_forwarding, trace_forwarding
from switchid.custom.free_run import run_engine
from switchid.custom.handlers import ParameterMismatchError
from switchid.custom.linearity import extract_affine_systems
from switchid.custom.parameters import ParameterVector
from switchid.custom.program import Evaluation, Program, wrap_model_errors
from switchid.inference.base import Engine
from switchid.model.base import Model, SamplingOptions
from switchid.model.free_run import History
from switchid.model.parameter_space import ParameterSpace

# Calling the user's function costs more than filtering a record of up to this length.
_MAX_CACHED_LENGTH = 1000
# A stream has no length, so the model must be the same for short records and for this one.
_STREAM_PROBE_LENGTH = 100_000


def parse_parameter_values(values: object, argument: str) -> dict[str, Tensor]:
    """Return float64 copies of a dict of parameter values. Errors name `argument`."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise InputError(
            f"{argument} must be a dict of values by name; got {format_value(values)}."
        )
    return {
        name: torch.from_numpy(parse_float_array(value, f"{argument}[{name!r}]"))
        for name, value in values.items()
    }


class CustomModel(Model):
    """The immutable model that `switchid.fit` returns.

    Calling it runs the user's function at the fitted values. Outer handlers then see the chain,
    the outputs and any deterministic sites, and neither parameters nor priors.

    Parameters
    ----------
    model : callable
        ``model(u, y=None)``.
    params : dict
        The value of each parameter, by name.
    n_modes : int
    outputs, inputs : SignalNames
    initial_variances : (states,), optional
        Of the initial state of a `SwitchingLinear` that specifies none. By default they are 1.

    Attributes
    ----------
    params : dict of Tensor
    initial_variances : (states,) Tensor or None
    transition : (K, K) Tensor or None
        None for a `GuardedChain`, or if the model depends on its inputs, other than by forwarding
        them.
    """

    family = "custom"

    def __init__(
        self,
        model: Callable[..., Any],
        params: Mapping[str, Any],
        n_modes: int,
        outputs: SignalNames,
        inputs: SignalNames,
        initial_variances: Any = None,
    ) -> None:
        variances = None if initial_variances is None else _parse_variances(initial_variances)
        program = Program(model, len(outputs), len(inputs), initial_variances=variances)
        values, n_modes = parse_parameter_values(params, "params"), parse_count(n_modes, "n_modes")
        self._set_attributes(program, values, n_modes, outputs, inputs)
        try:
            with wrap_model_errors("at its fitted values"):
                self.program = program.detect_side_effects(self.params, program.create_probe())
            self._evaluate_record(None)
        except ParameterMismatchError:
            raise
        except InputError:
            pass  # A function that reads u may reject the probe. Real inputs will show any error.

    @classmethod
    def from_program(
        cls, program: Program, values: dict[str, Tensor], n_modes: int, dataset: Dataset
    ) -> CustomModel:
        """Build the model of a fit to `dataset`, without validation."""
        model = cls.__new__(cls)
        model._set_attributes(program, values, n_modes, dataset.outputs, dataset.inputs)
        return model

    def _set_attributes(
        self,
        program: Program,
        values: dict[str, Tensor],
        n_modes: int,
        outputs: SignalNames,
        inputs: SignalNames,
    ) -> None:
        self.program, self._values, self.n_modes = program, values, n_modes
        self.output_signals, self.input_signals = outputs, inputs
        self._forwarding_by_length: dict[int, Forwarding | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A cached evaluation holds the user's local functions, which cannot be pickled.
        state = {name: value for name, value in vars(self).items() if name != "_forwarding"}
        return state | {"_forwarding_by_length": {}}

    @property
    def params(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self._values.items()}

    @property
    def initial_variances(self) -> Tensor | None:
        variances = self.program.initial_variances
        return None if variances is None else torch.tensor(variances)

    def to_fields(self) -> dict[str, Any]:
        return {
            "n_modes": self.n_modes,
            "params": self._values,
            "initial_variances": self.initial_variances,
        }

    def count_parameters(self) -> int:
        """Return the number of free parameters, as in `Fit.n_parameters`."""
        return len(self.build_parameter_space().is_logarithmic)

    def build_parameter_space(self) -> ParameterSpace:
        handler = self.program.create_handler(self.params)
        with wrap_model_errors("at its fitted values"):
            self.program.run_handler(handler, self.program.create_probe())
        vector = ParameterVector(self._values, handler.constraints, CPU)

        def build_model(coordinates: Array) -> CustomModel:
            values = vector.compute_values(torch.from_numpy(vector.initial + coordinates))
            model = CustomModel.__new__(CustomModel)
            model._set_attributes(
                self.program, values, self.n_modes, self.output_signals, self.input_signals
            )
            return model

        return ParameterSpace(vector.is_constrained, build_model)

    def __repr__(self) -> str:
        function = self.program.function
        name = getattr(function, "__name__", type(function).__name__)
        return f"<CustomModel {name} with {self.n_modes} mode(s) and {list(self._values)}>"

    def __call__(self, u: Any, y: Any = None) -> Tensor:
        """Run the Pyro model on `u`, (T, inputs), and observe `y`, (T, outputs), if given."""
        inputs, outputs = self.convert_site_arguments(u, y)
        program = self.program.to_device((inputs if outputs is None else outputs).device)
        return program.call_model(self.params, inputs, outputs)

    @torch.no_grad()
    def _evaluate_record(self, u: Array | None) -> Evaluation:
        with wrap_model_errors("at its fitted values"):
            evaluation = self.program.evaluate_model(self.params, u)
        self._check_mode_count(evaluation)
        return evaluation

    def _check_mode_count(self, evaluation: Evaluation) -> None:
        if evaluation.chain.n_modes != self.n_modes:
            raise ParameterMismatchError(
                f"The model has {evaluation.chain.n_modes} modes, not {self.n_modes}."
            )

    @cached_property
    def _forwarding(self) -> Forwarding | None:
        """The one evaluation of a model that depends on neither the values nor the length of u."""
        return find_forwarding(self.program, self.params, [_STREAM_PROBE_LENGTH])

    def _get_forwarding(self, length: int) -> Forwarding | None:
        """Return the evaluation for all records of this length, if the model does not read u."""
        if length > _MAX_CACHED_LENGTH:
            return None
        if length not in self._forwarding_by_length:
            self._forwarding_by_length[length] = trace_forwarding(self.program, self.params, length)
        return self._forwarding_by_length[length]

    def build_engine(self, u: Array | None, sampling: SamplingOptions) -> Engine:
        forwarding = self._forwarding if u is None else self._get_forwarding(len(u))
        if forwarding is not None:
            columns, evaluation = forwarding
            self._check_mode_count(evaluation)
        elif u is not None:
            columns, evaluation = None, self._evaluate_record(u)
        else:
            raise InputError(
                "This model computes its matrices, its logits or its inputs from the whole of u, "
                "so it cannot take one sample at a time. Use filter in place of stream, or pass u "
                "to the distribution unchanged."
            )
        return _CustomEngine(self, u, sampling, evaluation, columns)

    @property
    def transition(self) -> Tensor | None:
        if self._forwarding is None or self._forwarding.evaluation.has_guards:
            return None
        return self._forwarding.evaluation.chain.log_transition[0].exp()

    def compute_free_run(self, history: History, u: Tensor, sampling: SamplingOptions) -> Tensor:
        inputs = torch.cat((torch.from_numpy(history.u), u))
        engine = self.build_engine(None if self._forwarding else to_array(inputs), sampling)
        assert isinstance(engine, _CustomEngine)
        return engine.compute_free_run(history, inputs)

    def get_linear_systems(self) -> list[tuple[Array, Array, Array, Array]]:
        if self._forwarding is None:
            return super().get_linear_systems()
        columns, evaluation = self._forwarding
        if evaluation.has_states:
            system = evaluation.outputs.matrices.to_system(self.n_modes)
            n = system.n_states
            systems = [
                (dynamics[:, :n], dynamics[:, n:-1], output[:, :n], output[:, n:-1])
                for dynamics, output in zip(system.dynamics_matrix, system.output_matrix)
            ]
        else:
            systems = extract_affine_systems(evaluation.outputs.emission, len(columns))
        selection = np.eye(len(self.input_signals))[columns]
        return [(A, B @ selection, C, D @ selection) for A, B, C, D in systems]


def _parse_variances(value: Any) -> Array:
    variances = parse_float_array(value, "initial_variances")
    if variances.ndim != 1 or not (variances > 0).all():
        raise InputError(
            f"initial_variances must be one positive number per state; got {format_value(value)}."
        )
    return variances


class _CustomEngine(Engine):
    """The engine of an evaluation, which gets the inputs that the user's function passed on.

    These are the `columns` of u, or else those in `evaluation`.
    """

    def __init__(
        self,
        model: CustomModel,
        u: Array | None,
        sampling: SamplingOptions,
        evaluation: Evaluation,
        columns: list[int] | None,
    ) -> None:
        self._constructor_call, self.n_modes = (model.build_engine, (u, sampling)), model.n_modes
        outputs = evaluation.outputs
        if evaluation.has_states:
            chain, generator = evaluation.chain.to_chain(), sampling.create_generator()
            self._engine = outputs.build_engine(chain, sampling.n_particles, generator)
        else:
            self._engine = outputs.build_engine()
        self._columns = columns
        self._is_identity = columns == list(range(len(model.input_signals)))
        self._computed_inputs = to_array(outputs.u) if columns is None else None

    def __reduce__(self) -> tuple[Any, ...]:
        # An emission is a local function, which cannot be pickled, so the engine is rebuilt.
        return self._constructor_call

    def _get_inputs(self, u: Array, start: int = 0) -> Array:
        if self._computed_inputs is not None:
            return self._computed_inputs[start : start + len(u)]
        return u if self._is_identity else np.ascontiguousarray(u[:, self._columns])

    def initialize_filter(self) -> Any:
        return self._engine.initialize_filter()

    def filter_samples(self, state: Any, y: Array, u: Array) -> tuple[Any, Filtered]:
        return self._engine.filter_samples(state, y, self._get_inputs(u, state.sample_count))

    def predict_mode_moments(self, y: Array, u: Array) -> tuple[Array, Array]:
        return self._engine.predict_mode_moments(y, self._get_inputs(u))

    def compute_log_likelihood(self, y: Array, u: Array) -> float:
        return self._engine.compute_log_likelihood(y, self._get_inputs(u))

    def smooth_samples(self, y: Array, u: Array, labels: Array | None = None) -> Smoothed:
        return self._engine.smooth_samples(y, self._get_inputs(u), labels)

    def decode_modes(self, y: Array, u: Array, labels: Array | None = None) -> Array:
        return self._engine.decode_modes(y, self._get_inputs(u), labels)

    def sample_future(
        self,
        state: Any,
        u: Array,
        n_samples: int,
        generator: np.random.Generator,
        modes: Array | None = None,
        noise: bool = True,
    ) -> Simulation:
        inputs = self._get_inputs(u, state.sample_count)
        return self._engine.sample_future(state, inputs, n_samples, generator, modes, noise)

    def compute_free_run(self, history: History, u: Tensor) -> Tensor:
        """Return the free run after `history`. `u` holds the past inputs, then the future ones."""
        if self._computed_inputs is None:
            inputs = u[:, self._columns]
        elif u.requires_grad:
            raise NotImplementedError(
                "This model computes its matrices, its logits or its inputs from the whole of u, "
                "so its free run has no gradient. Pass u to the distribution unchanged."
            )
        else:
            inputs = torch.from_numpy(self._computed_inputs)
        return run_engine(self._engine, history.filter_samples(self), inputs)

    def predict_future_moments(self, state: Any, u: Array) -> tuple[Array | None, Array | None]:
        return self._engine.predict_future_moments(state, self._get_inputs(u, state.sample_count))
