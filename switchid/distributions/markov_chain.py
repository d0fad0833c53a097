"""The distribution of a whole mode sequence.

p(s) = initial_probs[s[0]] * prod_t transition[t - 1, s[t - 1], s[t]]
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.distributions import constraints
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.limits import MAX_MODES, check_limit
from switchid.core.torch_utils import spawn_global_generator, to_array
from switchid.core.types import Array
from switchid.core.validation import parse_count, parse_probabilities, parse_transition_matrix
from switchid.distributions.base import SequenceDistribution, Shape
from switchid.distributions.vectorization import get_draw_plate, pad_draw_axis
from switchid.kernels.path_samplers import sample_prior_paths
from switchid.transitions.chain import Chain
from switchid.transitions.stationary import compute_default_initial_probs


class MarkovChain(SequenceDistribution):
    """The distribution of a sequence of `duration` modes::

        s[0] ~ Categorical(initial_probs)
        s[t] ~ Categorical(probs[s[t - 1]])    # or logits[t - 1, s[t - 1]]

    Parameters
    ----------
    probs : array_like, shape (..., K, K)
        Constant transition probabilities. Each row sums to 1, and zeros remain exactly zero.
    duration : int
        The sequence length, T.
    logits : array_like, shape (K, K) or (..., 1 or T - 1, K, K)
        The alternative to `probs`. As in Pyro's `DiscreteHMM`, time is axis -3.
    initial_probs : array_like, shape (..., K), optional
        By default the stationary distribution if the transitions are constant and irreducible,
        and otherwise uniform.
    validate_args : bool, optional
        False skips the checks of the parameter values and of the argument of `log_prob`.

    Attributes
    ----------
    n_modes : int
    log_initial : Tensor, shape (..., K), float64
    log_transition : Tensor, shape (..., 1 or T - 1, K, K), float64
    """

    def __init__(
        self,
        probs: Tensor | ArrayLike | None = None,
        duration: int | None = None,
        *,
        logits: Tensor | ArrayLike | None = None,
        initial_probs: Tensor | ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.duration = parse_count(duration, "duration")
        # MCMC disables validation globally, which must not admit a transposed matrix.
        check_values = validate_args is not False
        if probs is not None and logits is None:
            self.log_transition = _compute_log_probs(_parse_probs(probs, check_values))
            self.log_transition = self.log_transition.unsqueeze(-3)
        elif probs is None and logits is not None:
            self.log_transition = _parse_logits(logits, self.duration, check_values).log_softmax(-1)
        else:
            raise InputError("MarkovChain requires exactly one of probs and logits.")
        self.n_modes = self.log_transition.shape[-1]
        check_limit(self.n_modes, MAX_MODES, "modes", "Reduce the number of modes.")
        if initial_probs is None:
            self.log_initial = _compute_default_log_initial(self.log_transition)
        else:
            initial = _parse_initial_probs(initial_probs, self.n_modes, check_values)
            self.log_initial = _compute_log_probs(initial).to(self.log_transition)
        if (self.log_initial.ndim > 1 or self.log_transition.ndim > 3) and (
            plate := get_draw_plate()
        ):
            if self.log_initial.ndim > 1:
                self.log_initial = pad_draw_axis(self.log_initial, plate.batch_ndim + 1)
            if self.log_transition.ndim > 3:
                self.log_transition = pad_draw_axis(self.log_transition, plate.batch_ndim + 3)
        batch_shape = np.broadcast_shapes(
            self.log_initial.shape[:-1], self.log_transition.shape[:-3]
        )
        super().__init__(torch.Size(batch_shape), torch.Size([self.duration]), validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, self.n_modes - 1), 1)

    def to_arrays(self, batch_shape: torch.Size) -> tuple[Array, Array]:
        """Return the arguments of the HMM kernels, with `batch_shape` flattened to size P.

        Returns
        -------
        log_initial : (P, K)
        log_transition : (P, 1 or T, K, K)
            Entry t is the transition into sample t, so entry 0 is unused.
        """
        initial = to_array(self.log_initial.expand(*batch_shape, -1))
        transition = to_array(self.log_transition.expand(*batch_shape, -1, -1, -1))
        transition = transition.reshape(-1, *transition.shape[-3:])
        if transition.shape[1] > 1:
            transition = np.concatenate([transition[:, :1], transition], axis=1)
        return initial.reshape(-1, self.n_modes), transition

    def to_chain(self) -> Chain:
        """Return the chain as NumPy arrays. The batch must have one member."""
        initial, transition = self.to_arrays(self.batch_shape)
        if len(initial) != 1:
            raise InputError(f"Expected one chain; got batch shape {tuple(self.batch_shape)}.")
        return Chain(initial[0], transition[0])

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draw int64 mode sequences of shape ``sample_shape + batch_shape + (T,)``."""
        shape = torch.Size(sample_shape) + self.batch_shape
        uniforms = spawn_global_generator().random((shape.numel(), self.duration))
        paths = sample_prior_paths(
            *self.to_arrays(shape if self.batch_shape else torch.Size()), uniforms
        )
        return torch.from_numpy(paths).reshape(*shape, self.duration).to(self.log_initial.device)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return log p(s) for mode sequences `value` of shape (..., T)."""
        if self._validate_args and value.numel():
            self._validate_sample(value)
        shape = np.broadcast_shapes(value.shape[:-1], self.batch_shape)
        modes = value.to(self.log_initial.device, torch.long).expand(*shape, -1)
        log_initial = self.log_initial.expand(*shape, -1).gather(-1, modes[..., :1])
        indices = modes[..., :-1] * self.n_modes + modes[..., 1:]
        if self.log_transition.shape[-3] > 1:
            time_steps = torch.arange(self.duration - 1, device=modes.device)
            indices = indices + self.n_modes**2 * time_steps
        log_transitions = self.log_transition.flatten(-3).expand(*shape, -1).gather(-1, indices)
        return log_initial[..., 0] + log_transitions.sum(-1)


def _parse_probs(probs: Tensor | ArrayLike, check_values: bool) -> Tensor:
    matrices = torch.as_tensor(probs, dtype=torch.float64)
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.shape[-1]:
        raise InputError(f"probs must be a square matrix; got shape {tuple(matrices.shape)}.")
    if check_values:
        for matrix in to_array(matrices).reshape(-1, *matrices.shape[-2:]):
            parse_transition_matrix(matrix, "probs")
    return matrices


def _parse_logits(logits: Tensor | ArrayLike, duration: int, check_values: bool) -> Tensor:
    values = torch.as_tensor(logits, dtype=torch.float64)
    values = values[None] if values.ndim == 2 else values
    if (
        values.ndim < 3
        or values.shape[-1] != values.shape[-2]
        or values.shape[-3] not in (1, duration - 1)
    ):
        raise InputError(
            f"logits must have shape (K, K) or ({duration - 1}, K, K), one matrix per transition "
            f"for duration={duration}; got {tuple(values.shape)}."
        )
    if check_values and not values.amax(-1).isfinite().all():
        raise InputError("logits must not contain NaN, +inf, or a row that is entirely -inf.")
    return values if values.shape[-3] else values.new_zeros(1, *values.shape[-2:])


def _parse_initial_probs(probs: Tensor | ArrayLike, mode_count: int, check_values: bool) -> Tensor:
    values = torch.atleast_1d(torch.as_tensor(probs, dtype=torch.float64))
    if values.shape[-1] != mode_count:
        raise InputError(
            f"initial_probs must have shape (..., {mode_count}); got {tuple(values.shape)}."
        )
    if check_values:
        for vector in to_array(values).reshape(-1, mode_count):
            parse_probabilities(vector, "initial_probs", mode_count)
    return values


def _compute_log_probs(probs: Tensor) -> Tensor:
    """Return normalized log probabilities. A zero gives -inf and a zero gradient."""
    is_zero = probs <= 0
    return probs.masked_fill(is_zero, 1.0).log().masked_fill(is_zero, -torch.inf).log_softmax(-1)


def _compute_default_log_initial(log_transition: Tensor) -> Tensor:
    mode_count = log_transition.shape[-1]
    if log_transition.shape[-3] > 1:
        return log_transition.new_full((mode_count,), 1 / mode_count).log()
    return _compute_log_probs(compute_default_initial_probs(log_transition[..., 0, :, :].exp()))
