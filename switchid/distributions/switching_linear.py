"""The distribution of the outputs of a jump Markov linear model, given its mode sequence.

    p(y | u, s) = integral of p(y | z, u, s) p(z | u, s) dz

The Kalman filter evaluates the integral, and the disturbance smoother its gradient.
"""

from copy import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.distributions import constraints
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.torch_utils import spawn_global_generator, to_array
from switchid.core.types import Array
from switchid.distributions.base import RecordSupport, SequenceDistribution, Shape
from switchid.distributions.guarded_chain import GuardedChain
from switchid.distributions.system_tensors import MATRIX_NAMES, Matrix, SystemTensors
from switchid.distributions.vectorization import get_draw_plate
from switchid.inference.kalman import compute_input_gradient, smooth_path
from switchid.inference.linear import LinearEngine
from switchid.inference.missing_inputs import check_no_missing_inputs
from switchid.inference.observations import LinearSystem, Observations
from switchid.inference.simulation import simulate_given_modes
from switchid.transitions.chain import Chain


class SwitchingLinear(SequenceDistribution):
    """The distribution of the outputs, (T, outputs), with the states integrated out::

        z[0] ~ N(initial_mean, initial_cov)
        z[t] = A[s[t]] z[t-1] + B[s[t]] u[t-1] + state_offset[s[t]]  + N(0, Q[s[t]])
        y[t] = C[s[t]] z[t]   + D[s[t]] u[t]   + output_offset[s[t]] + N(0, R[s[t]])

    `log_prob` is the exact Kalman likelihood, with exact first derivatives. NaN marks a missing
    output. A matrix or an offset without the mode axis K is shared by all modes.

    Parameters
    ----------
    modes : array_like, shape (..., T)
        The mode sequence s.
    u : array_like, shape (..., T, inputs) or (T,), optional
    A : array_like, shape (..., K, states, states)
    B : array_like, shape (..., K, states, inputs), default zero
    C : array_like, shape (..., K, outputs, states)
    D : array_like, shape (..., K, outputs, inputs), default zero
    Q : array_like, shape (..., K, states, states)
        Positive semidefinite.
    R : array_like, shape (..., K, outputs, outputs)
        Positive definite.
    state_offset : array_like, shape (..., K, states), default zero
    output_offset : array_like, shape (..., K, outputs), default zero
    initial_mean : array_like, shape (..., states), default zero
    initial_cov : array_like, shape (..., states, states), default identity
    validate_args : bool, optional
        False skips the checks of the covariances, and defers that of `modes` until they are used.

    Attributes
    ----------
    matrices : SystemTensors
    has_default_initial_state : bool
        Whether neither `initial_mean` nor `initial_cov` was given.
    """

    support = RecordSupport(constraints.real)

    def __init__(
        self,
        modes: Tensor | ArrayLike,
        u: Tensor | ArrayLike | None = None,
        *,
        A: Matrix,
        B: Matrix | None = None,
        C: Matrix,
        D: Matrix | None = None,
        Q: Matrix,
        R: Matrix,
        state_offset: Matrix | None = None,
        output_offset: Matrix | None = None,
        initial_mean: Matrix | None = None,
        initial_cov: Matrix | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if isinstance(modes, GuardedChain):
            modes.reject_site()
        modes = modes if isinstance(modes, Tensor) else torch.as_tensor(modes)
        self.modes: Tensor = torch.atleast_1d(modes)
        sample_count = self.modes.shape[-1]
        u = torch.empty(sample_count, 0) if u is None else torch.as_tensor(u, dtype=torch.float64)
        self.u = (u[:, None] if u.ndim == 1 else u).to(torch.float64)
        if self.u.shape[-2:-1] != (sample_count,) or not sample_count:
            raise InputError(
                "modes and u must have shapes (T,) and (T, inputs), with the same T > 0; got "
                f"{tuple(self.modes.shape)} and {tuple(u.shape)}."
            )
        values = A, B, C, D, Q, R, state_offset, output_offset, initial_mean, initial_cov
        self.matrices = SystemTensors.from_keywords(
            dict(zip(MATRIX_NAMES, values)),
            self.u.shape[-1],
            check_symmetry=validate_args is not False,
            draw_plate=get_draw_plate(),
        )
        self.has_default_initial_state = initial_mean is None and initial_cov is None
        *matrix_batch_shape, _, _, output_count = self.matrices.R.shape
        shape = np.broadcast_shapes(matrix_batch_shape, self.modes.shape[:-1], self.u.shape[:-2])
        super().__init__(torch.Size(shape), torch.Size([sample_count, output_count]), validate_args)
        if validate_args is not False:
            self._check_modes()
        if self._validate_args:
            self.matrices.check_covariances()

    def _check_modes(self) -> None:
        modes, mode_count = to_array(self.modes), self.matrices.R.shape[-3]
        is_valid = (modes % 1 == 0) & (modes >= 0) & ((modes < mode_count) | (mode_count == 1))
        if not is_valid.all():
            raise InputError(
                f"modes must be integers from 0 to {mode_count - 1}; got {modes[~is_valid][0]:g}."
            )

    def replace_initial_cov(self, initial_cov: Tensor) -> Self:
        """Return a shallow copy with another (states, states) initial covariance."""
        Q, replaced = self.matrices.Q, copy(self)
        initial_cov = initial_cov.to(Q).expand_as(Q[..., -1:, :, :])
        Q = torch.cat([Q[..., :-1, :, :], initial_cov], -3)
        replaced.matrices = self.matrices._replace(Q=Q)
        return replaced

    def build_engine(
        self,
        chain: Chain,
        n_particles: int | None = None,
        generator: np.random.Generator | None = None,
    ) -> LinearEngine:
        """Return the engine for these matrices, with unknown modes distributed as `chain`."""
        system = self.matrices.to_system(len(chain.log_initial))
        return LinearEngine(system, chain, n_particles, generator)

    def _flatten_parameters(self, shape: Shape) -> list[Tensor]:
        """Return the modes, the inputs and the matrices, with `shape` flattened into axis 0."""
        self._check_modes()  # the kernels do not check bounds
        modes = self.modes.long()
        if self.matrices.R.shape[-3] == 1:
            modes = torch.zeros_like(modes)
        return [
            _flatten_batch(modes, shape, 1),
            _flatten_batch(self.u, shape, 2),
            *(_flatten_batch(matrix, shape, 3) for matrix in self.matrices),
        ]

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draw float64 outputs of shape ``sample_shape + batch_shape + (T, outputs)``."""
        shape, generator = torch.Size(sample_shape) + self.batch_shape, spawn_global_generator()
        y = np.empty((shape.numel(), *self.event_shape))
        for index, (modes, u, *matrices) in enumerate(zip(*self._flatten_parameters(shape))):
            system, paths = LinearSystem(*map(to_array, matrices)), _convert_modes(modes)[None]
            y[index] = simulate_given_modes(system, paths, _convert_inputs(u), generator).y[0]
        return torch.from_numpy(y).reshape(shape + self.event_shape).to(self.u.device)

    def log_prob(self, value: Tensor | ArrayLike) -> Tensor:
        """Return log p(y | u, s) for outputs `value` of shape (..., T, outputs) or (T,)."""
        y = torch.as_tensor(value, dtype=torch.float64)
        y = y[:, None] if y.ndim == 1 else y
        if y.shape[-2:] != self.event_shape:
            raise InputError(
                f"y must have shape (T, outputs) = {tuple(self.event_shape)}; got "
                f"{tuple(np.shape(value))}."
            )
        shape = torch.Size(np.broadcast_shapes(self.batch_shape, y.shape[:-2]))
        if not shape.numel():
            return y.new_empty(shape)
        members = zip(_flatten_batch(y, shape, 2), *self._flatten_parameters(shape))
        totals = [_KalmanLogLikelihood.apply(*member) for member in members]
        return torch.stack(totals).reshape(shape)


def _flatten_batch(tensor: Tensor, batch_shape: Shape, event_ndim: int) -> Tensor:
    event_shape = tensor.shape[-event_ndim:]
    member_count = torch.Size(batch_shape).numel()
    return tensor.expand(*batch_shape, *event_shape).reshape(member_count, *event_shape)


def _convert_modes(modes: Tensor) -> Array:
    return modes.cpu().contiguous().numpy()


def _convert_inputs(u: Tensor, y: Array | None = None) -> Array:
    inputs = to_array(u)
    check_no_missing_inputs(inputs, "row {}".format, y)
    return inputs


class _KalmanLogLikelihood(torch.autograd.Function):
    """log p(y | u, s). By Fisher's identity, the smoother gives its gradient."""

    @staticmethod
    def forward(context: Any, y: Tensor, modes: Tensor, u: Tensor, *matrices: Tensor) -> Tensor:
        system, path = LinearSystem(*map(to_array, matrices)), _convert_modes(modes)
        outputs = to_array(y)
        observations = Observations.from_arrays(outputs, _convert_inputs(u, outputs))
        needs_gradient = any(context.needs_input_grad)
        posterior = smooth_path(
            system, observations, path, sums=needs_gradient, disturbances=needs_gradient
        )
        if needs_gradient:
            u_gradient = None
            if context.needs_input_grad[2]:
                u_gradient = compute_input_gradient(system, observations, path, posterior)
            context.gradients = (
                -posterior.scaled_disturbances[:, system.n_states :],
                None,
                u_gradient,
                posterior.state.matrix_gradient,
                posterior.state.twice_covariance_gradient / 2,
                posterior.output.matrix_gradient,
                posterior.output.twice_covariance_gradient / 2,
            )
        context.devices = [tensor.device for tensor in (y, modes, u, *matrices)]
        return matrices[0].new_tensor(posterior.log_likelihood)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "SwitchingLinear has no second derivative. Use finite differences of its gradient."
            )
        return tuple(
            None
            if gradient is None
            else output_gradients[0].to(device) * torch.from_numpy(gradient).to(device)
            for gradient, device in zip(context.gradients, context.devices)
        )
