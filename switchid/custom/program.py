"""A user's Pyro model as a function: (parameter values, u) -> (chain, outputs, log priors)."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions.constraints import Constraint

from switchid.core.errors import InputError
from switchid.core.global_state import pyro_lock
from switchid.core.torch_utils import CPU, seed_torch, to_array
from switchid.core.types import Array
from switchid.core.validation import format_value
from switchid.custom.handlers import ParameterHandler
from switchid.custom.substitution import TensorSubstitutionMode
from switchid.distributions.emission_checks import disable_validation
from switchid.distributions.lagged_samples import LaggedSamples
from switchid.distributions.markov_chain import MarkovChain
from switchid.distributions.sites import classify_sites
from switchid.distributions.switching_linear import SwitchingLinear
from switchid.distributions.switching_regression import SwitchingRegression

# The shortest record whose chain shows whether the transitions vary in time.
PROBE_LENGTH = 3
# What a user's torch code raises at values or inputs outside its domain.
EVALUATION_ERRORS = (ValueError, RuntimeError, IndexError, ArithmeticError, AssertionError)


class Evaluation(NamedTuple):
    """The distributions of a model for one record. Their tensors carry gradients.

    Attributes
    ----------
    chain : MarkovChain
    outputs : SwitchingLinear or SwitchingRegression
    priors : dict of Tensor
        The log density of each other sample site, by name.
    observed : Tensor
        What the model passed as `obs`.
    """

    chain: MarkovChain
    outputs: Any
    priors: dict[str, Tensor]
    observed: Tensor

    @property
    def has_states(self) -> bool:
        return isinstance(self.outputs, SwitchingLinear)

    @property
    def has_guards(self) -> bool:
        return not self.has_states and self.outputs.guarded is not None

    @torch.no_grad()
    def compute_fingerprint(self, *, include_inputs: bool = False) -> list[Array]:
        """Return arrays that differ between two evaluations if their distributions do."""
        chain, outputs = self.chain, self.outputs
        parts = [chain.log_initial, chain.log_transition, *self.priors.values()]
        if include_inputs:
            parts.append(outputs.u)
        parts += outputs.matrices if self.has_states else self._probe_emission()
        return [to_array(part) for part in parts]

    def _probe_emission(self) -> list[Tensor]:
        emission, inputs = self.outputs.emission, self.outputs.u
        generator = np.random.default_rng(0)
        y, u = (
            torch.tensor(generator.random((emission.lags + PROBE_LENGTH, width))).to(inputs.device)
            for width in (emission.n_outputs, inputs.shape[1])
        )
        samples = LaggedSamples.from_signals(y, u, emission.lags)
        # The support of nearly every distribution contains the interval (0, 1) or the value 1.
        with disable_validation():
            parts = [
                emission.compute_log_densities(samples._replace(y=value))
                for value in (samples.y, samples.y.ceil())
            ]
        if self.has_guards:
            parts.append(
                self.outputs.guarded.compute_log_transition(samples.past_y, samples.past_u)
            )
        return parts


class Discovery(NamedTuple):
    """A model's parameters by name, and its evaluation at their initial values."""

    program: Program
    values: dict[str, Tensor]
    constraints: dict[str, Constraint]
    evaluation: Evaluation


@dataclass(frozen=True, eq=False)
class Program:
    """``function(u, y)``, for records with `n_inputs` and `n_outputs` columns.

    The function gets a `y` of NaN, whose shape it may read and which it passes on as `obs`. The
    chain and the matrices thus depend on `u` alone, and a filter cannot see a later output.

    Attributes
    ----------
    initial_variances : (states,), optional
        Of the initial state of a `SwitchingLinear` that specifies none. By default they are 1.
    needs_substitution : bool
        Whether the function uses module parameters, or tensors of another dtype or device.
    uses_param_store, uses_global_rng : bool
        Whether the function modifies that process-wide state. Other threads can observe its
        isolation, so it is isolated only if necessary.
    """

    function: Callable[..., Any]
    n_outputs: int
    n_inputs: int
    device: torch.device = CPU
    initial_variances: Array | None = None
    needs_substitution: bool = True
    uses_param_store: bool = True
    uses_global_rng: bool = True

    def __post_init__(self) -> None:
        check_model_function(self.function)

    def to_device(self, device: torch.device) -> Program:
        needs_substitution = self.needs_substitution or device != self.device
        return replace(self, device=device, needs_substitution=needs_substitution)

    def to_tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, device=self.device)

    def create_probe(self) -> Tensor:
        """Return the inputs of a short record, for a call whose result does not depend on them."""
        return self.to_tensor(np.ones((PROBE_LENGTH, self.n_inputs)))

    def create_handler(self, values: Mapping[str, Tensor]) -> ParameterHandler:
        variances = self.initial_variances
        return ParameterHandler(
            dict(values),
            TensorSubstitutionMode(self.device) if self.needs_substitution else None,
            self.uses_param_store,
            None if variances is None else self.to_tensor(np.diag(variances)),
        )

    def call_model(self, values: Mapping[str, Tensor], u: Tensor, y: Tensor | None) -> Tensor:
        """Run the function as a Pyro model, whose chain and outputs outer handlers see."""
        handler = self.create_handler(values)
        return handler.call_model(self.function, self._impute_inputs(handler, u), y)

    def evaluate_model(
        self, values: Mapping[str, Tensor], u: Array | None, y: Array | None = None, mode: int = 0
    ) -> Evaluation:
        """Return the model's distributions at the parameter `values`.

        Parameters
        ----------
        u : (T, inputs) or None
            None stands for any record, if the function only forwards its inputs.
        y : (T, outputs), optional
            Passed in place of NaN.
        mode : int
            The value of the latent chain at every sample.
        """
        handler = self.create_handler(values)
        inputs = (
            self.create_probe() if u is None else self._impute_inputs(handler, self.to_tensor(u))
        )
        return self.run_handler(handler, inputs, y, mode)

    def run_handler(
        self, handler: ParameterHandler, u: Tensor, y: Array | None = None, mode: int = 0
    ) -> Evaluation:
        """Call the function on `u` itself under `handler`, and classify its sites."""
        shape = len(u), self.n_outputs
        handler.fixed_mode = mode
        observed = u.new_full(shape, torch.nan) if y is None else self.to_tensor(y)
        # The expression of an initial value may draw random numbers in every call.
        with pyro_lock, torch.random.fork_rng(devices=[], enabled=self.uses_global_rng):
            handler.call_model(self.function, u, observed)
        sites = classify_sites(handler.sites)
        outputs = sites.observed["fn"]
        if not isinstance(outputs, SwitchingLinear | SwitchingRegression):
            raise InputError(
                "A NarxModel or StateSpaceModel has no free parameters. Pass it as init= to "
                "fit_narx or fit_state_space."
            )
        if outputs.event_shape != shape:
            raise InputError(
                f"The model describes outputs of shape {tuple(outputs.event_shape)}, and the "
                f"record has {shape}. Give the chain duration=len(u). C has a row for each "
                "output, and an emission of several outputs needs .to_event(1)."
            )
        with handler.enter_scope():
            priors = {name: _compute_log_density(site) for name, site in sites.others.items()}
        chain = sites.chain["fn"] if sites.chain else cast(SwitchingRegression, outputs).chain
        return Evaluation(chain, outputs, priors, sites.observed["value"])

    def _impute_inputs(self, handler: ParameterHandler, u: Tensor) -> Tensor:
        """Fill the skipped samples of `u`, unless the function itself handles NaN.

        Matrices, logits and gradients that are computed from a NaN would be NaN.
        """
        held, mask = hold_missing_inputs(u)
        if mask is None or self._accepts_missing_inputs(handler.values, u):
            return u
        handler.missing_input_mask = mask
        return held

    @torch.no_grad()
    def _accepts_missing_inputs(self, values: Mapping[str, Tensor], u: Tensor) -> bool:
        try:
            evaluation = self.run_handler(self.create_handler(values), u)
            parts = evaluation.compute_fingerprint(include_inputs=True)
        except EVALUATION_ERRORS:
            return False
        return not any(np.isnan(part).any() for part in parts)

    def discover_parameters(
        self, init: Mapping[str, Tensor], u: Array, y: Array, generator: np.random.Generator
    ) -> Discovery:
        """Find the model's parameters by running it on one record.

        Parameters
        ----------
        init : dict of Tensor
            Initial values. The other parameters take those in the function.
        u, y : (T, inputs) and (T, outputs)
        generator
            Seeds random initial values.
        """
        program = replace(self, device=CPU, needs_substitution=True, uses_param_store=True)
        handler = program.create_handler(init)
        handler.is_discovering = True
        inputs = hold_missing_inputs(program.to_tensor(u))[0]
        context = f"on u of shape {u.shape} and y of shape {y.shape}"
        with seed_torch(generator), wrap_model_errors(context):
            evaluation = program.run_handler(handler, inputs, y)
            # An emission may need a substitution that its construction did not.
            evaluation.compute_fingerprint()
        assert handler.substitution is not None
        if unregistered := handler.substitution.find_unregistered_parameters():
            raise InputError(
                f"The model uses an unregistered nn.Parameter of shape "
                f'{tuple(unregistered[0].shape)}. Call pyro.module("net", net) in the model to '
                "fit it, or net.requires_grad_(False) to keep it fixed."
            )
        observed = to_array(torch.as_tensor(evaluation.observed))
        if len(observed) != len(y) or not np.array_equal(observed.ravel(), y.ravel(), True):
            raise InputError(
                "The model must pass y on unchanged, as obs=y. Transform y before the fit."
            )
        values = {name: handler.values[name].detach() for name in handler.constraints}
        with wrap_model_errors(context):
            program = program.detect_side_effects(values, inputs, y)
        program = replace(program, needs_substitution=handler.substitution.has_substituted)
        return Discovery(program.to_device(self.device), values, handler.constraints, evaluation)

    @torch.no_grad()
    def detect_side_effects(
        self, values: Mapping[str, Tensor], u: Tensor, y: Array | None = None
    ) -> Program:
        """Return this program with `uses_param_store` and `uses_global_rng` found by one call."""
        program = replace(self, uses_param_store=True, uses_global_rng=False)
        handler = program.create_handler(values)
        with pyro_lock, torch.random.fork_rng(devices=[]):
            state = torch.get_rng_state()
            program.run_handler(handler, u, y)
            has_drawn = not torch.equal(state, torch.get_rng_state())
        return replace(self, uses_param_store=handler.uses_param_store, uses_global_rng=has_drawn)


def check_model_function(function: object) -> None:
    if not callable(function) or isinstance(function, type):
        raise InputError(
            f"model must be a Pyro function model(u, y=None); got {format_value(function)}."
        )


def hold_missing_inputs(u: Tensor) -> tuple[Tensor, Tensor | None]:
    """Apply a zero-order hold to the samples of one record whose inputs are all NaN.

    Returns
    -------
    inputs : (T, inputs)
        Samples before the first known one take its value.
    mask : (T,) bool or None
        The filled samples, or None if there are none.
    """
    mask = u.isnan().all(-1)
    if u.ndim != 2 or not u.numel() or not mask.any():
        return u, None
    if mask.all():
        return torch.zeros_like(u), mask
    indices = torch.arange(len(u), device=u.device)
    return u[indices.where(~mask, indices[~mask][0]).cummax(0).values], mask


def _compute_log_density(site: Mapping[str, Any]) -> Tensor:
    return scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"]).sum()


@contextmanager
def wrap_model_errors(context: str) -> Iterator[None]:
    """Raise an exception in the user's function as an `InputError` that names `context`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model(u, y) fails {context}: {type(error).__name__}: {error}") from error
