"""The distribution of outputs that depend on a hidden mode and on past samples.

    p(y | u) = sum_s p(s) prod_t p(y[t] | y[t-lags:t], u[t-lags:t+1], s[t])

The forward algorithm evaluates the sum, and the forward-backward algorithm its gradient.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.distributions import constraints
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.core.validation import format_value
from switchid.distributions.base import RecordSupport, SequenceDistribution, Shape
from switchid.distributions.emission import Emission
from switchid.distributions.emission_checks import EmissionFunction, is_mixing_check_due
from switchid.distributions.emission_inference import EmissionEngine
from switchid.distributions.guarded_chain import (
    GuardedChain,
    GuardedEmission,
    GuardedEmissionEngine,
)
from switchid.distributions.lagged_samples import LaggedSamples
from switchid.distributions.markov_chain import MarkovChain
from switchid.inference.regression import RegressionEngine
from switchid.kernels import hmm


class MarginalDistribution(SequenceDistribution):
    """The distribution of a (T, outputs) record given the inputs `u`, marginalized over modes."""

    u: Tensor

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> constraints.Constraint:
        return RecordSupport(constraints.real)

    @abstractmethod
    def build_path_kernel(
        self, y: Array, n_particles: int
    ) -> Callable[[Array | None, np.random.Generator], Array]:
        """Return a kernel from a (T,) mode sequence, or None, to the next. It targets p(s | y)."""

    def convert_outputs(self, value: Tensor | ArrayLike) -> Tensor:
        """Convert `value` to a floating-point tensor of shape (..., T, outputs)."""
        y = convert_signals(value)
        if y.shape[-2:] != self.event_shape:
            raise InputError(
                f"y must have shape (T, outputs) = {tuple(self.event_shape)}; got "
                f"{tuple(np.shape(value))}. An emission with several outputs requires .to_event(1)."
            )
        return y


class RegressionDistribution(MarginalDistribution):
    """A `MarginalDistribution` without hidden states, whose modes are drawn exactly."""

    @abstractmethod
    def build_engine(self) -> RegressionEngine:
        """Return the engine for inference on the modes. The batch shape must be empty."""

    def build_path_kernel(
        self, y: Array, n_particles: int
    ) -> Callable[[Array | None, np.random.Generator], Array]:
        return partial(self.build_engine().sample_path, y, to_array(self.u))


def convert_signals(value: Tensor | ArrayLike) -> Tensor:
    """Convert (T,) or (..., T, columns) signals to the latter. Floats keep their dtype."""
    signals = value if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    signals = signals if signals.is_floating_point() else signals.to(torch.get_default_dtype())
    return signals[:, None] if signals.ndim == 1 else signals


class SwitchingRegression(RegressionDistribution):
    """The distribution of the outputs, (T, outputs), with the modes summed out::

        s ~ chain
        y[t] ~ emission(past_y, past_u)[s[t]]
            past_y[..., l, :] is y[t-1-l], for l < lags
            past_u[..., l, :] is u[t-l], for l <= lags

    `log_prob` is exact, has exact first derivatives, and is conditional on the first `lags`
    samples. NaN marks a missing value. A sample enters the likelihood only if it and all its lags
    are observed. `sample` starts from zero initial conditions.

    Parameters
    ----------
    chain : MarkovChain or GuardedChain
        The distribution of the modes, not a draw from it.
    emission : callable
        Maps `past_y`, (..., lags, outputs), and `past_u`, (..., lags + 1, inputs), to a
        distribution with batch shape (..., K) and event shape (outputs,), or () for one output.
        The leading axes index samples and then batch members, which must not interact.
    u : array_like, shape (..., T, inputs) or (T,), optional
    lags : int
    n_outputs : int, optional
        By default the smallest width of `past_y` that `emission` accepts.
    validate_args : bool, optional
        False skips the validation of `emission`, of its parameters and of `y`.

    Attributes
    ----------
    guarded : GuardedEmission or None
        With a `GuardedChain`, it gives the transitions, and `chain` is only its `unit_chain`.
    """

    def __init__(
        self,
        chain: MarkovChain | GuardedChain,
        emission: EmissionFunction,
        u: Tensor | ArrayLike | None = None,
        lags: int = 0,
        *,
        n_outputs: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(chain, MarkovChain | GuardedChain):
            raise InputError(
                f"SwitchingRegression sums the modes out, so it takes the chain itself; got "
                f"{format_value(chain)}.\n\n    chain = si.MarkovChain(P, duration=len(u))\n"
                '    pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)'
            )
        self.u = torch.empty(chain.duration, 0) if u is None else convert_signals(u)
        if self.u.shape[-2:-1] != (chain.duration,):
            raise InputError(
                f"u must have shape (T, inputs), where T is the chain's duration of "
                f"{chain.duration}; got {tuple(self.u.shape)}."
            )
        build_emission = partial(
            Emission,
            emission,
            u=self.u,
            lags=lags,
            n_outputs=n_outputs,
            validate_args=validate_args,
        )
        self.guarded: GuardedEmission | None = None
        if isinstance(chain, GuardedChain):
            self.guarded = GuardedEmission(chain, self.u, lags, n_outputs, build_emission)
            chain = self.guarded.unit_chain
        self.chain = chain
        self.emission = self.guarded.emission if self.guarded else build_emission(chain.n_modes)
        shape = np.broadcast_shapes(chain.batch_shape, self.emission.batch_shape, self.u.shape[:-2])
        event_shape = torch.Size([chain.duration, self.emission.n_outputs])
        super().__init__(torch.Size(shape), event_shape, validate_args)

    @constraints.dependent_property(event_dim=2)
    def support(self) -> constraints.Constraint:
        support = base = self.emission.support
        while isinstance(base, constraints.independent):
            base = base.base_constraint
        has_variable_bounds = any(isinstance(bound, Tensor) for bound in vars(base).values())
        return RecordSupport(support, self._check_support if has_variable_bounds else None)

    def _check_support(self, y: Tensor) -> Tensor:
        samples, _ = self._build_samples(y)
        return (self.emission.check_support(samples) | ~samples.valid_mask).all(0)

    def _build_samples(self, value: Tensor | ArrayLike) -> tuple[LaggedSamples, torch.Size]:
        """Return the lagged samples of the outputs `value`, and the broadcast batch shape."""
        y = self.convert_outputs(value)
        dtype = torch.promote_types(y.dtype, self.u.dtype)
        shape = torch.Size(np.broadcast_shapes(self.batch_shape, y.shape[:-2]))
        # Batch members with the same data share one copy of the lags.
        data_shape = np.broadcast_shapes(y.shape[:-2], self.u.shape[:-2], (1,) * len(shape))
        y, u = (_move_time_first(signal.to(dtype), data_shape) for signal in (y, self.u))
        return LaggedSamples.from_signals(y, u, self.emission.lags), shape

    def _condition_chain(self, value: Tensor | ArrayLike) -> MarkovChain:
        """Return the distribution of the modes given the past of each sample of `value`."""
        if self.guarded is None:
            return self.chain
        y = self.convert_outputs(value)
        dtype, lags = torch.promote_types(y.dtype, self.u.dtype), self.emission.lags
        records = (
            LaggedSamples.from_signals(record, self.u.to(dtype), lags, for_prediction=True)
            for record in y.to(dtype).reshape(-1, *self.event_shape)
        )
        logits = torch.stack([self.guarded.compute_held_transitions(each)[1:] for each in records])
        return MarkovChain(
            logits=logits.reshape(*y.shape[:-2], *logits.shape[1:]),
            duration=self.chain.duration,
            initial_probs=self.chain.log_initial.exp(),
            validate_args=False,
        )

    def build_engine(self) -> EmissionEngine:
        if self.batch_shape:
            raise InputError(f"Expected one model; got batch shape {tuple(self.batch_shape)}.")
        if self.guarded is not None:
            return GuardedEmissionEngine(self.guarded, self.u)
        return EmissionEngine(self.emission, self.chain.to_chain(), self.u)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draw outputs of shape ``sample_shape + batch_shape + (T, outputs)``."""
        shape = torch.Size(sample_shape) + self.batch_shape
        if not shape.numel():
            return self.u.new_empty(shape + self.event_shape)
        draw_count, lags = torch.Size(sample_shape).numel(), self.emission.lags
        if self.guarded is not None:
            past_y = self.u.new_zeros(lags, self.emission.n_outputs)
            u = torch.cat([self.u.new_zeros(lags, self.u.shape[1]), self.u])
            _, y = self.guarded.simulate_records(None, shape.numel(), past_y, u)
            return y.reshape(shape + self.event_shape)
        modes = self.chain.expand(self.batch_shape).sample((draw_count,)).movedim(-1, 0)
        u = _move_time_first(self.u, (1, *self.batch_shape))
        past_y = u.new_zeros(lags, *u.shape[1:-1], self.emission.n_outputs)
        u = torch.cat([u.new_zeros(lags, *u.shape[1:]), u])
        y = self.emission.simulate_outputs(modes.to(u.device), past_y, u)
        return y.movedim(0, -2).reshape(shape + self.event_shape)

    def log_prob(self, value: Tensor | ArrayLike) -> Tensor:
        """Return log p(y | u) for outputs `value` of shape (..., T, outputs) or (T,)."""
        samples, shape = self._build_samples(value)
        if not shape.numel():
            return samples.y.new_empty(shape)
        log_densities = self.emission.compute_log_densities(samples, fused=True)
        if is_mixing_check_due(self.emission.function):
            self.emission.check_no_mixing()
        chain = self._condition_chain(value).expand(shape)
        return _MarginalLogLikelihood.apply(
            log_densities.expand(len(samples.y), *shape, -1),
            samples.valid_mask.expand(-1, *shape),
            chain.log_initial.expand(*shape, -1),
            chain.log_transition.expand(*shape, -1, -1, -1),
            chain,
        )


def _move_time_first(signals: Tensor, batch_shape: tuple[int, ...]) -> Tensor:
    return signals.expand(*batch_shape, -1, -1).movedim(-2, 0)


class _MarginalLogLikelihood(torch.autograd.Function):
    """log p(y), from the (T, ..., K) log densities of the samples.

    By Fisher's identity, its gradient with respect to a log density or a log transition
    probability is the posterior expected count of that mode or transition.
    """

    @staticmethod
    def forward(
        context: Any,
        log_densities: Tensor,
        valid_mask: Tensor,
        log_initial: Tensor,
        log_transition: Tensor,
        chain: MarkovChain,
    ) -> Tensor:
        shape, sample_count = chain.batch_shape, chain.duration
        log_likelihoods = np.array(
            log_densities.movedim(0, -1).cpu().numpy(), dtype=np.float64, order="C"
        ).reshape(-1, chain.n_modes, sample_count)
        invalid_times, invalid_members = np.divmod(
            np.flatnonzero(~valid_mask.cpu().numpy()), len(log_likelihoods)
        )
        log_likelihoods[invalid_members, :, invalid_times] = 0.0
        is_undefined = np.isnan(log_likelihoods.max((1, 2)))
        arguments = log_likelihoods, *chain.to_arrays(shape), np.array([0, sample_count])
        if any(context.needs_input_grad):
            probs, counts, total = hmm.run_forward_backward(*arguments)
            initial_probs = probs[:, :, 0].copy()
            counts = counts[:, 1:] if counts.shape[1] > 1 else counts
            probs[invalid_members, :, invalid_times] = 0.0
            context.gradients = (
                torch.from_numpy(probs).reshape(*shape, -1, sample_count).to(log_densities),
                torch.from_numpy(initial_probs).reshape(log_initial.shape).to(log_initial),
                torch.from_numpy(counts).reshape(log_transition.shape).to(log_transition),
            )
        else:
            total = hmm.compute_log_likelihood(*arguments)
        total[is_undefined] = np.nan
        return torch.from_numpy(total).reshape(shape).to(log_densities)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "SwitchingRegression has no second derivative. Use finite differences of its "
                "gradient."
            )
        factor = output_gradients[0]
        density_gradient, initial_gradient, transition_gradient = (
            gradient * factor.to(gradient).reshape(*factor.shape, *[1] * axis_count)
            for gradient, axis_count in zip(context.gradients, (2, 1, 3))
        )
        return density_gradient.movedim(-1, 0), None, initial_gradient, transition_gradient, None
