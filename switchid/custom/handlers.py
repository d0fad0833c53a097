"""The effect handler that evaluates a user's Pyro model at given parameter values.

The evaluation has no side effects: it leaves Pyro's parameter store, torch's default dtype and the
user's modules as they were, and hides parameters and priors from outer handlers.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro.distributions import constraints
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.distributions import Distribution, transform_to
from torch.distributions.constraints import Constraint

from switchid.core.errors import InputError
from switchid.core.global_state import pyro_lock
from switchid.core.limits import MAX_PARAMETERS
from switchid.core.torch_utils import CPU
from switchid.custom.substitution import TensorSubstitutionMode
from switchid.distributions.markov_chain import MarkovChain
from switchid.distributions.messenger import ThreadSafeMessenger
from switchid.distributions.sites import MODEL_TEMPLATES, check_not_discrete, is_auxiliary_site
from switchid.distributions.switching_linear import SwitchingLinear
from switchid.distributions.switching_regression import MarginalDistribution, SwitchingRegression

# The median of this many draws from a prior is a stable initial value.
_PRIOR_SAMPLE_COUNT = 201


class ParameterMismatchError(InputError):
    """The model's parameters are not those for which values were given."""


@dataclass(eq=False)
class ParameterHandler(ThreadSafeMessenger):
    """Sets the parameters and the latent continuous sites of a model to `values`.

    Attributes
    ----------
    values : dict of Tensor
        By site name.
    substitution : TensorSubstitutionMode or None
        None if the model uses no module parameter and no float32 tensor.
    isolates_param_store : bool
        Whether to give the model an empty parameter store, which a `PyroParam` writes to.
    initial_cov : (states, states), optional
        For a `SwitchingLinear` that specifies no initial state.
    missing_input_mask : (T,) bool, optional
        The samples whose inputs are imputed. The switching distribution gets NaN there.
    is_discovering : bool
        Whether a site that is not in `values` adds its own initial value.
    fixed_mode : int, optional
        The value of the latent chain at every sample. If given, outer handlers see no site.
    constraints : dict of Constraint
        Filled by the call, with one entry per parameter.
    sites : dict
        Filled by the call, with Pyro's message for each sample site.
    uses_param_store : bool
        Set by the call, if the model reads a `PyroParam`.
    """

    values: dict[str, Tensor]
    substitution: TensorSubstitutionMode | None
    isolates_param_store: bool
    initial_cov: Tensor | None = None
    missing_input_mask: Tensor | None = None
    is_discovering: bool = False
    fixed_mode: int | None = None
    constraints: dict[str, Constraint] = field(default_factory=dict, init=False)
    sites: dict[str, Any] = field(default_factory=dict, init=False)
    uses_param_store: bool = field(default=False, init=False)

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        """Enter the context in which all of the user's code runs, emissions included."""
        with pyro_lock, ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            # A fit seeds and restores only the CPU's generator.
            if torch.get_default_device() != CPU:
                stack.enter_context(CPU)
            if self.isolates_param_store:
                stack.enter_context(pyro.get_param_store().scope())
            if self.substitution is not None:
                stack.enter_context(self.substitution)
            yield

    def call_model(self, function: Callable[..., Any], u: Tensor, y: Tensor | None) -> Any:
        """Return ``function(u, y)``, for `u` of shape (T, inputs) and `y` of (T, outputs)."""
        with self.enter_scope(), self:
            module = getattr(function, "__self__", function)
            if isinstance(module, nn.Module) and not isinstance(module, PyroModule):
                for name, parameter in module.named_parameters():
                    if parameter.requires_grad:
                        pyro.param(name, parameter)
            result = function(u, y)
        if unused := [name for name in self.values if name not in self.constraints]:
            raise ParameterMismatchError(
                f"The model has no parameter {unused[0]!r}. It has {list(self.constraints)}."
            )
        return result

    def _pyro_param(self, msg: Any) -> None:
        name, initial = msg["name"].replace("$$$", "."), (*msg["args"], None)[1]
        if name not in self.constraints:
            self._register_param(name, initial, msg)
        # A module keeps its own parameter, which is substituted where it is used.
        value = initial if isinstance(initial, nn.Parameter) else self.values[name]
        msg.update(value=value, done=True, stop=True)

    def _register_param(self, name: str, initial: Any, msg: Any) -> None:
        constraint = msg["kwargs"].get("constraint", constraints.real)
        leaf: Tensor | None = initial if isinstance(initial, nn.Parameter) else None
        is_pyro_param = initial is None
        if is_pyro_param:
            self.uses_param_store = True
            leaf, constraint = _get_unconstrained_param(msg)
        if leaf is not None and self.substitution is not None and leaf in self.substitution:
            return  # a tied parameter, already registered under another name
        if is_pyro_param:
            initial = transform_to(constraint)(leaf)
        value = self._register_value(name, constraint, initial, getattr(initial, "shape", None))
        if leaf is not None and self.substitution is not None:
            replacement = transform_to(constraint).inv(value) if is_pyro_param else value
            self.substitution.add_replacement(leaf, replacement)

    def _pyro_sample(self, msg: Any) -> None:
        name, distribution = msg["name"], msg["fn"]
        if name in self.sites or len(self.sites) > MAX_PARAMETERS:
            raise InputError(
                f"The site {name!r} is repeated, or the model has more than {MAX_PARAMETERS:,} "
                f"sites. {MODEL_TEMPLATES}"
            )
        self.sites[name] = msg
        is_chain = isinstance(distribution, MarkovChain)
        is_output = isinstance(distribution, SwitchingLinear | MarginalDistribution)
        is_visible = is_chain or is_output or msg["infer"].get("_deterministic")
        msg["stop"] = self.fixed_mode is not None or not is_visible
        if is_output:
            msg["fn"] = self._adapt_outputs(distribution)
        if msg["is_observed"] or is_auxiliary_site(msg):
            return
        if not (is_chain or is_output):
            check_not_discrete(msg)
            msg["value"] = self._register_value(
                name,
                distribution.support,
                lambda: _estimate_median(distribution),
                distribution.shape(),
            )
        elif self.fixed_mode is not None:
            if is_output:
                raise InputError(
                    f"The site {name!r} is an unobserved {type(distribution).__name__}. A model "
                    "has one switching distribution, and must give it obs=y."
                )
            msg["value"] = torch.full(distribution.shape(), self.fixed_mode % distribution.n_modes)

    def _adapt_outputs(
        self, outputs: SwitchingLinear | MarginalDistribution
    ) -> SwitchingLinear | MarginalDistribution:
        if isinstance(outputs, SwitchingRegression):
            outputs.emission.scope = self.enter_scope
        elif (
            isinstance(outputs, SwitchingLinear)
            and self.initial_cov is not None
            and outputs.has_default_initial_state
        ):
            n_states = outputs.matrices.Q.shape[-1]
            if len(self.initial_cov) != n_states:
                raise ParameterMismatchError(
                    f"The model has {n_states} state(s), but initial_variances has "
                    f"{len(self.initial_cov)} entries."
                )
            outputs = outputs.replace_initial_cov(self.initial_cov)
        mask = self.missing_input_mask
        if mask is not None and outputs.u.shape[-2] == len(mask):
            outputs = copy(outputs)
            outputs.u = outputs.u.masked_fill(mask[:, None], torch.nan)
        return outputs

    def _register_value(
        self, name: str, constraint: Constraint, initial: Any, shape: torch.Size | None
    ) -> Tensor:
        """Return the value of `name`. `initial` is a tensor, or a function that returns one."""
        if name in self.constraints:
            raise InputError(f"A parameter and a site are both named {name!r}. Rename one.")
        self.constraints[name] = constraint
        if name not in self.values:
            if not self.is_discovering:
                raise ParameterMismatchError(
                    f"There is no value for the model's parameter {name!r}."
                )
            value = initial() if callable(initial) else initial
            if not isinstance(value, Tensor) or value.is_complex():
                raise InputError(
                    f"The initial value of {name!r} must be a real tensor; got {value!r}."
                )
            self.values[name] = value.detach().to(CPU, torch.float64, copy=True).requires_grad_()
        value = self.values[name]
        if shape is not None and value.shape != shape:
            raise ParameterMismatchError(
                f"The model's {name!r} has shape {tuple(shape)}, not {tuple(value.shape)}. "
                "A parameter is shared by all records, whatever their length."
            )
        return value


def _get_unconstrained_param(msg: Mapping[str, Any]) -> tuple[Tensor, Constraint]:
    """Return the unconstrained parameter behind a `PyroParam`, and its constraint."""
    name, state = msg["name"], pyro.get_param_store().get_state()
    if name in state["params"]:
        return state["params"][name], state["constraints"][name]
    try:  # With module_local_params, the store is bypassed.
        return msg["fn"](*msg["args"], **msg["kwargs"]).unconstrained(), msg["kwargs"]["constraint"]
    except KeyError:
        raise InputError(
            f"Give the parameter its initial value in the model, as pyro.param({name!r}, value). "
            "Pyro's parameter store is neither read nor changed."
        ) from None


def _estimate_median(prior: Distribution) -> Tensor:
    """Return the median of `prior`, or the center of its support if it cannot be sampled."""
    transform = transform_to(prior.support)
    try:
        return transform(transform.inv(prior.sample((_PRIOR_SAMPLE_COUNT,))).median(0).values)
    except NotImplementedError:
        return transform(
            torch.zeros(transform.inverse_shape(prior.batch_shape + prior.event_shape))
        )
