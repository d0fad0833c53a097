"""The methods that all model families share, implemented on the `Engine` interface."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypedDict,
    Unpack,
    overload,
)

import numpy as np
from torch import Tensor

from switchid.core.containers import ContainerFormat, SignalNames
from switchid.core.dataset import Dataset, read_dataset, split_argument
from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.results import Filtered, Forecast, Simulation, Smoothed
from switchid.core.serialization import ModelDocument, PathLike, write_model
from switchid.core.threads import split_range
from switchid.core.types import Array, Container, Data, Record
from switchid.core.validation import parse_count, parse_flag, parse_names
from switchid.inference.base import Engine
from switchid.model.components import ModelComponent
from switchid.model.dynamics import Dynamics, RunStart
from switchid.model.export import (
    SystemMatrices,
    build_control_systems,
    build_nonlinear_system,
    compute_poles,
    pack_control_state,
)
from switchid.model.forecast import forecast_record, read_future_inputs, simulate_record
from switchid.model.free_run import History, predict_records, read_history
from switchid.model.outlier_rule import OutlierRule
from switchid.model.parameter_space import ParameterSpace
from switchid.model.pwa import (
    PiecewiseAffineSystem,
    StateEstimate,
    build_pwa,
    compute_hardening_rmse,
)
from switchid.model.site_arguments import convert_site_arguments
from switchid.model.stream import Stream
from switchid.model.uncertainty import ForecastUncertainty
from switchid.transitions.guard import GuardList

if TYPE_CHECKING:
    from control import NonlinearIOSystem, StateSpace

# Bounds the memory of full prediction covariances when only their diagonals are kept.
_BLOCK_VALUE_COUNT = 2**22


class SamplingOptions(NamedTuple):
    """The settings of a particle method. Exact engines ignore them."""

    n_particles: int | None = None  # None selects the engine's default
    seed: int = 0
    record: int = 0

    @classmethod
    def from_arguments(cls, n_particles: int | None, seed: int) -> SamplingOptions:
        count = None if n_particles is None else parse_count(n_particles, "n_particles", 2)
        return cls(count, parse_count(seed, "seed", 0))

    def create_generator(self) -> np.random.Generator:
        """Return the particle filter's stream, on which saved models' likelihoods depend."""
        return np.random.default_rng([self.seed, self.record])


class InferenceKeywords(TypedDict, total=False):
    """The keywords of `filter`, `smooth` and `decode`, for their overloads."""

    u: Data | None
    n_particles: int | None
    seed: int


class ForecastKeywords(InferenceKeywords, total=False):
    """The keywords of `forecast`, for its overloads."""

    steps: int | None
    future_u: Data | None
    n_samples: int


class FreeRunKeywords(TypedDict, total=False):
    """The keywords of `predict_free_run`, for its overloads."""

    history: tuple[Data, Data | None] | None
    steps: int | None
    n_particles: int | None
    seed: int


def parse_signal_names(names: Any, argument: str, stem: str, count: int) -> SignalNames:
    """Parse a model's `outputs` or `inputs` argument, which must have `count` names."""
    if names is None:
        return SignalNames.from_count(stem, count)
    signals = (
        names if isinstance(names, SignalNames) else SignalNames(parse_names(names, argument), True)
    )
    if len(signals) != count:
        raise InputError(f"{argument} has {len(signals)} name(s), but the model has {count}.")
    return signals


class Model(ABC):
    """An immutable switched model in the user's units.

    The inference methods share these parameters, and return results in the container type of `y`.

    Parameters
    ----------
    y : (T,) or (T, outputs), or a list of such records
        A list of records gives a list of results.
    u : (T,) or (T, inputs), or a list of such records, optional
    n_particles : int, optional
    seed : int
        `n_particles` and `seed` affect inference only in state-space models with several modes.
    """

    family: ClassVar[str]
    n_modes: int
    output_signals: SignalNames
    input_signals: SignalNames
    components: tuple[ModelComponent, ...] = ()

    @abstractmethod
    def build_engine(self, u: Array | None, sampling: SamplingOptions) -> Engine:
        """Build the engine for a record with (T, inputs) `u`, or for a stream if `u` is None."""

    @abstractmethod
    def to_fields(self) -> dict[str, Any]:
        """Return the family's saved fields, without `outputs` and `inputs`."""

    @abstractmethod
    def count_parameters(self) -> int:
        """Return the number of free parameters."""

    @abstractmethod
    def build_parameter_space(self) -> ParameterSpace:
        """Return the local coordinates in which forecasts vary the parameters."""

    @property
    def outputs(self) -> list[str]:
        return list(self.output_signals.names)

    @property
    def inputs(self) -> list[str]:
        return list(self.input_signals.names)

    @property
    def guards(self) -> GuardList:
        """The rules by which signals cause transitions, in order. Empty if there are none."""
        return GuardList()

    @property
    def outlier_rule(self) -> OutlierRule:
        """The readings that the fit found invalid. Every method treats them as missing."""
        return self.get_component(OutlierRule) or OutlierRule()

    def attach_component(self, component: ModelComponent) -> Self:
        """Return a copy of the model with `component`, which replaces any of the same name."""
        model = copy.copy(self)
        others = (each for each in self.components if each.name != component.name)
        model.components = (*others, component)
        return model

    def get_component[Component: ModelComponent](
        self, component_type: type[Component]
    ) -> Component | None:
        """Return the attached component of `component_type`, or None."""
        return next((each for each in self.components if isinstance(each, component_type)), None)

    def to_point_estimate(self) -> Self:
        """Return a copy whose forecasts take the parameters as exact and the noise as white."""
        model = copy.copy(self)
        model.components = tuple(
            each for each in self.components if not isinstance(each, ForecastUncertainty)
        )
        return model

    def save(self, path: PathLike) -> None:
        """Write the model as JSON, atomically. `switchid.load` reads it back exactly."""
        signals = {
            key: {"names": group.names, "named": group.named}
            for key, group in (("outputs", self.output_signals), ("inputs", self.input_signals))
        }
        components = {component.name: component.to_fields() for component in self.components}
        write_model(path, ModelDocument(self.family, signals | self.to_fields(), components))

    def read_data(self, y: Data, u: Data | None = None) -> Dataset:
        """Validate data, match its columns to the model's signals, and mask known error codes."""
        dataset = read_dataset(y, u, outputs=self.output_signals, inputs=self.input_signals)
        return self.outlier_rule.mask_dataset(dataset)

    def convert_site_arguments(
        self, u: Record | None, y: Record | None
    ) -> tuple[Tensor, Tensor | None]:
        """Convert the arguments of ``model(u, y)`` as `log_likelihood` does.

        Returns
        -------
        u : (..., T, inputs) float64 tensor
        y : (..., T, outputs) float64 tensor, or None
            Tensor arguments keep their gradients and batch axes.
        """
        return convert_site_arguments(self, u, y)

    def iter_engines(
        self, dataset: Dataset, sampling: SamplingOptions
    ) -> Iterator[tuple[Engine, slice, ContainerFormat]]:
        """Yield the engine, the samples and the container format of each record."""
        self._check_result_memory(len(dataset.y), len(dataset.outputs) ** 2)
        for record, (samples, container) in enumerate(zip(dataset.iter_slices(), dataset.formats)):
            engine = self.build_engine(dataset.u[samples], sampling._replace(record=record))
            yield engine, samples, container

    def _check_result_memory(self, sample_count: int, covariance_size: int) -> None:
        float_count = sample_count * (self.n_modes * (2 + len(self.outputs)) + covariance_size)
        check_memory(float_count, f"Inference on {sample_count:,} samples", "Pass fewer per call.")

    def compute_dataset_log_likelihood(self, dataset: Dataset, sampling: SamplingOptions) -> float:
        """Compute log p(y | u), summed over the records of `dataset`."""
        return sum(
            engine.compute_log_likelihood(dataset.y[samples], dataset.u[samples])
            for engine, samples, _ in self.iter_engines(dataset, sampling)
        )

    def filter_dataset(
        self,
        dataset: Dataset,
        sampling: SamplingOptions,
        *,
        max_samples: int | None = None,
        diagonal: bool = False,
    ) -> Filtered:
        """Filter each record of `dataset`, and concatenate the results.

        Parameters
        ----------
        dataset : Dataset
        sampling : SamplingOptions
        max_samples : int, optional
            Stop after this many samples in total.
        diagonal : bool
            Keep only the variances, so that `prediction_cov` has shape (T, outputs).
        """
        stop = len(dataset.y) if max_samples is None else min(max_samples, len(dataset.y))
        output_count = len(dataset.outputs)
        block_size = max(_BLOCK_VALUE_COUNT // output_count**2, 1) if diagonal else stop
        self._check_result_memory(stop, output_count if diagonal else output_count**2)
        parts = []
        for record, samples in enumerate(dataset.iter_slices()):
            if samples.start >= stop:
                break
            engine = self.build_engine(dataset.u[samples], sampling._replace(record=record))
            state = engine.initialize_filter()
            for block in split_range(min(samples.stop, stop), block_size, samples.start):
                state, part = engine.filter_samples(state, dataset.y[block], dataset.u[block])
                if diagonal:
                    part.prediction_cov = np.diagonal(part.prediction_cov, 0, 1, 2).copy()
                parts.append(part)
        if len(parts) == 1:
            return parts[0]
        return Filtered(
            **{
                name: np.concatenate([getattr(part, name) for part in parts])
                for name, values in vars(parts[0]).items()
                if values is not None
            }
        )

    def log_likelihood(
        self, y: Data, *, u: Data | None = None, n_particles: int | None = None, seed: int = 0
    ) -> float:
        """Compute log p(y | u), with constants and conditional on the initial lags.

        `Model` documents the parameters. Several records give the sum.
        """
        return self.compute_dataset_log_likelihood(
            self.read_data(y, u), SamplingOptions.from_arguments(n_particles, seed)
        )

    @overload
    def filter[Values: (Array, Tensor)](
        self, y: Values, **keywords: Unpack[InferenceKeywords]
    ) -> Filtered[Values]: ...
    @overload
    def filter(self, y: Record, **keywords: Unpack[InferenceKeywords]) -> Filtered[Container]: ...
    @overload
    def filter(
        self, y: Sequence[Container], **keywords: Unpack[InferenceKeywords]
    ) -> list[Filtered[Container]]: ...
    def filter(
        self, y: Data, *, u: Data | None = None, n_particles: int | None = None, seed: int = 0
    ) -> Filtered[Any] | Sequence[Filtered[Any]]:
        """Estimate modes, states and one-step predictions causally.

        `Model` documents the parameters, and `Filtered` the shapes of the result.
        """
        dataset = self.read_data(y, u)
        filtered = self.filter_dataset(dataset, SamplingOptions.from_arguments(n_particles, seed))
        results = []
        for samples, container in zip(dataset.iter_slices(), dataset.formats):
            cov = filtered.prediction_cov[samples]
            result = Filtered(
                container.wrap_samples(filtered.mode_probs[samples]),
                container.wrap_samples(filtered.predicted_probs[samples]),
                container.wrap_outputs(filtered.prediction[samples], dataset.outputs),
                container.wrap_samples(cov[:, 0, 0] if container.is_one_dimensional else cov),
                container.wrap_outputs(filtered.residuals[samples], dataset.outputs),
                container.wrap_samples(filtered.log_likelihoods[samples], "log_likelihood"),
            )
            if filtered.states is not None:
                result.states = container.wrap_samples(filtered.states[samples])
            results.append(result)
        return dataset.collect_results(results)

    @overload
    def smooth[Values: (Array, Tensor)](
        self, y: Values, **keywords: Unpack[InferenceKeywords]
    ) -> Smoothed[Values]: ...
    @overload
    def smooth(self, y: Record, **keywords: Unpack[InferenceKeywords]) -> Smoothed[Container]: ...
    @overload
    def smooth(
        self, y: Sequence[Container], **keywords: Unpack[InferenceKeywords]
    ) -> list[Smoothed[Container]]: ...
    def smooth(
        self, y: Data, *, u: Data | None = None, n_particles: int | None = None, seed: int = 0
    ) -> Smoothed[Any] | Sequence[Smoothed[Any]]:
        """Estimate modes and states from the whole record.

        `Model` documents the parameters, and `Smoothed` the shapes of the result.
        """
        dataset, sampling = self.read_data(y, u), SamplingOptions.from_arguments(n_particles, seed)
        results = []
        for engine, samples, container in self.iter_engines(dataset, sampling):
            smoothed = engine.smooth_samples(dataset.y[samples], dataset.u[samples])
            result = Smoothed(
                container.wrap_samples(smoothed.mode_probs),
                container.wrap_samples(smoothed.modes, "mode"),
            )
            if smoothed.states is not None:
                result.states = container.wrap_samples(smoothed.states)
                result.compute_state_covs = partial(_wrap_state_covs, smoothed, container)
            results.append(result)
        return dataset.collect_results(results)

    @overload
    def decode[Values: (Array, Tensor)](
        self, y: Values, **keywords: Unpack[InferenceKeywords]
    ) -> Values: ...
    @overload
    def decode(self, y: Record, **keywords: Unpack[InferenceKeywords]) -> Container: ...
    @overload
    def decode(
        self, y: Sequence[Container], **keywords: Unpack[InferenceKeywords]
    ) -> list[Container]: ...
    def decode(
        self, y: Data, *, u: Data | None = None, n_particles: int | None = None, seed: int = 0
    ) -> Container | Sequence[Container]:
        """Find the jointly most probable mode sequence, (T,). `Model` documents the parameters."""
        dataset, sampling = self.read_data(y, u), SamplingOptions.from_arguments(n_particles, seed)
        results = []
        for engine, samples, container in self.iter_engines(dataset, sampling):
            modes = engine.decode_modes(dataset.y[samples], dataset.u[samples])
            results.append(container.wrap_samples(modes, "mode"))
        return dataset.collect_results(results)

    def stream(self, *, n_particles: int | None = None, seed: int = 0) -> Stream:
        """Create an online filter, whose `update` takes one sample at a time."""
        engine = self.build_engine(None, SamplingOptions.from_arguments(n_particles, seed))
        return Stream(engine, self.output_signals, self.input_signals, self.outlier_rule)

    def simulate(
        self,
        *,
        u: Record | None = None,
        steps: int | None = None,
        modes: Record | None = None,
        history: tuple[Record, Record | None] | None = None,
        noise: bool = True,
        n_particles: int | None = None,
        seed: int = 0,
    ) -> Simulation[Container]:
        """Draw one record, in the container type of `u`.

        Parameters
        ----------
        u : (T,) or (T, inputs), optional
        steps : int, optional
            The number of samples, by default the length of `u`.
        modes : (T,), optional
            The mode sequence, which is otherwise drawn.
        history : (y_past, u_past), optional
            The preceding samples; zeros by default. They are not part of the result.
        noise : bool
            False omits the process and output noise. The modes are still drawn.
        n_particles : int, optional
        seed : int
        """
        sampling = SamplingOptions.from_arguments(n_particles, seed)
        return simulate_record(self, u, steps, modes, history, bool(noise), sampling)

    @overload
    def forecast[Values: (Array, Tensor)](
        self, y: Values, **keywords: Unpack[ForecastKeywords]
    ) -> Forecast[Values]: ...
    @overload
    def forecast(self, y: Record, **keywords: Unpack[ForecastKeywords]) -> Forecast[Container]: ...
    @overload
    def forecast(
        self, y: Sequence[Container], **keywords: Unpack[ForecastKeywords]
    ) -> list[Forecast[Container]]: ...
    def forecast(
        self,
        y: Data,
        *,
        u: Data | None = None,
        steps: int | None = None,
        future_u: Data | None = None,
        n_samples: int = 1000,
        n_particles: int | None = None,
        seed: int = 0,
    ) -> Forecast[Any] | Sequence[Forecast[Any]]:
        """Compute the distribution of the outputs after the end of `y`.

        That of a fitted model allows for parameter uncertainty and for correlated residuals.

        Parameters
        ----------
        y, u, n_particles, seed
            As documented in `Model`.
        steps : int, optional
            The horizon, by default the length of `future_u`.
        future_u : (steps,) or (steps, inputs), or a list with one per record
            Required if the model has inputs. A time index must continue that of `y`.
        n_samples : int
            The number of sampled trajectories.
        """
        dataset, sampling = self.read_data(y, u), SamplingOptions.from_arguments(n_particles, seed)
        n_samples = parse_count(n_samples, "n_samples")
        futures = split_argument(
            future_u, "future_u", len(dataset.formats), dataset.is_sequence_list
        )
        results = []
        for record, future in enumerate(futures):
            options = sampling._replace(record=record)
            results.append(forecast_record(self, dataset, future, steps, n_samples, options))
        return dataset.collect_results(results)

    @overload
    def predict_free_run[Values: (Array, Tensor)](
        self, u: Values, **keywords: Unpack[FreeRunKeywords]
    ) -> Values: ...
    @overload
    def predict_free_run(
        self, u: Record | None = None, **keywords: Unpack[FreeRunKeywords]
    ) -> Container: ...
    @overload
    def predict_free_run(
        self, u: Sequence[Container], **keywords: Unpack[FreeRunKeywords]
    ) -> list[Container]: ...
    def predict_free_run(
        self,
        u: Data | None = None,
        *,
        history: tuple[Data, Data | None] | None = None,
        steps: int | None = None,
        n_particles: int | None = None,
        seed: int = 0,
    ) -> Container | Sequence[Container]:
        """Compute the outputs from the inputs alone, without noise and without drawing modes.

        Parameters
        ----------
        u : (T,) or (T, inputs), or a list of such records, optional
            The result has its container type. For a tensor, it is differentiable in `u`.
        history : (y_past, u_past), optional
            The preceding samples, from which the state and the mode are estimated. They are
            constants in the gradient. The default is that of `simulate`.
        steps : int, optional
            The number of samples, by default the length of `u`.
        n_particles, seed
            Of the filter that runs on `history`, as documented in `Model`.
        """
        sampling = SamplingOptions.from_arguments(n_particles, seed)
        return predict_records(self, u, history, steps, sampling)

    def build_dynamics(self) -> Dynamics:
        """Return the model's equations without noise."""
        raise InputError("Only NARX and state-space models can be exported as equations.")

    def estimate_run_start(
        self, dynamics: Dynamics, history: History, sampling: SamplingOptions
    ) -> RunStart:
        """Estimate the state of `dynamics`, from `build_dynamics`, and the mode after `history`."""
        raise NotImplementedError("A family with build_dynamics must implement this too.")

    def compute_free_run(self, history: History, u: Tensor, sampling: SamplingOptions) -> Tensor:
        """Return the (T, outputs) free run for the (T, inputs) float64 `u`, on the CPU."""
        dynamics = self.build_dynamics()
        return dynamics.run_free(self.estimate_run_start(dynamics, history, sampling), u)

    def get_linear_systems(self) -> list[SystemMatrices]:
        """Return each mode's (A, B, C, D), with x[t+1] = A x[t] + B u[t] and without offsets."""
        raise InputError(
            "Only a model with constant linear modes has poles and transfer functions."
        )

    def poles(self) -> list[Tensor]:
        """Return each linear mode's complex poles, (states,), by decreasing magnitude."""
        return compute_poles(self.get_linear_systems())

    def estimate_state(
        self,
        history: tuple[Record, Record | None],
        *,
        n_particles: int | None = None,
        seed: int = 0,
    ) -> StateEstimate:
        """Estimate the state from which `to_pwa` and `to_control` continue `history`.

        `predict_free_run` documents the parameters.
        """
        if history is None:
            raise InputError("history must be a pair (y_past, u_past); got None.")
        dynamics, sampling = (
            self.build_dynamics(),
            SamplingOptions.from_arguments(n_particles, seed),
        )
        start = self.estimate_run_start(dynamics, read_history(self, history), sampling)
        mode, control_state = int(start.probs.argmax()), pack_control_state(dynamics, start)
        x = start.states[mode] if dynamics.branch_count > 1 else control_state.copy()
        return StateEstimate(x, mode, start.probs, control_state)

    def to_pwa(
        self,
        u: Record | None = None,
        *,
        history: tuple[Record, Record | None] | None = None,
        steps: int | None = None,
    ) -> PiecewiseAffineSystem:
        """Return the matrices of affine modes, and the regions in which each is most probable.

        The optional parameters are those of `predict_free_run`. They only select the run on which
        `hardening_rmse` is measured.
        """
        dynamics = self.build_dynamics()
        system = build_pwa(dynamics)
        if not system.regions or (u is None and steps is None and history is None):
            return system
        past = read_history(self, history)
        future = read_future_inputs(self, u, "u", steps, past.grid)
        start = self.estimate_run_start(dynamics, past, SamplingOptions())
        return replace(system, hardening_rmse=compute_hardening_rmse(dynamics, start, future.u))

    @overload
    def to_control(
        self, dt: bool | float = True, *, nonlinear: Literal[False] = False
    ) -> list[StateSpace]: ...
    @overload
    def to_control(
        self, dt: bool | float = True, *, nonlinear: Literal[True]
    ) -> NonlinearIOSystem: ...
    def to_control(
        self, dt: bool | float = True, *, nonlinear: bool = False
    ) -> list[StateSpace] | NonlinearIOSystem:
        """Return one python-control system per linear mode, with the sampling time `dt`.

        With `nonlinear`, return one system whose response is `predict_free_run`.
        """
        if parse_flag(nonlinear, "nonlinear"):
            return build_nonlinear_system(self.build_dynamics(), dt)
        if not self.input_signals:
            raise InputError("The model has no inputs, so its modes have no transfer functions.")
        return build_control_systems(self.get_linear_systems(), self.outputs, self.inputs, dt)


def _wrap_state_covs(smoothed: Smoothed, container: ContainerFormat) -> Container:
    assert smoothed.state_covs is not None
    return container.wrap_samples(smoothed.state_covs)
