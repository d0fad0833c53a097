"""The Pyro distributions of a `StateSpaceModel` with guards."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.torch_utils import spawn_global_generator, to_array
from switchid.core.types import Array
from switchid.distributions.base import Shape
from switchid.distributions.markov_chain import MarkovChain
from switchid.distributions.mode_sweep import ModeSweep
from switchid.distributions.switching_regression import MarginalDistribution
from switchid.inference.missing_inputs import check_no_missing_inputs
from switchid.inference.observations import Observations
from switchid.state_space.guarded_engine import GuardedEngine


def check_guard_inputs(u: Tensor, input_count: int) -> None:
    """Require one record of inputs without a gradient, which the guards could not pass on."""
    if u.shape[1:] != (input_count,):
        raise InputError(
            f"With guards, u must have shape (T, {input_count}); got {tuple(u.shape)}."
        )
    if torch.is_grad_enabled() and u.requires_grad:
        raise InputError(
            "With guards, model(u, y) has no gradient with respect to u. Pass u.detach(), or use "
            "predict_free_run."
        )


def build_input_chain(engine: GuardedEngine, u: Tensor) -> MarkovChain:
    """Return the distribution of the modes, if the guards depend only on the (T, inputs) `u`."""
    chain = engine.build_chain(to_array(u))
    return MarkovChain(
        logits=torch.from_numpy(chain.log_transition[1:]),
        duration=len(u),
        initial_probs=np.exp(chain.log_initial),
    )


class StateGuardedLinear(MarginalDistribution):
    """The distribution of a (T, outputs) record, with the modes and the states integrated out.

    `sample` is exact. `log_prob` is the particle filter's estimate, and has no gradient.
    """

    def __init__(self, engine: GuardedEngine, u: Tensor) -> None:
        self._engine, self.u = engine, u
        event_shape = torch.Size([len(u), engine.system.n_outputs])
        super().__init__(torch.Size(), event_shape, validate_args=False)

    def build_path_kernel(
        self, y: Array, n_particles: int
    ) -> Callable[[Array | None, np.random.Generator], Array]:
        u, engine = to_array(self.u), self._engine
        observations = Observations.from_arrays(y, u)
        return ModeSweep(
            engine.system, engine.build_chain(u), observations, n_particles
        ).sample_path

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draw float64 outputs of shape ``sample_shape + batch_shape + (T, outputs)``."""
        shape, u = torch.Size(sample_shape) + self.batch_shape, to_array(self.u)
        check_no_missing_inputs(u, "row {}".format)
        state = self._engine.initialize_filter()
        y = self._engine.sample_future(state, u, shape.numel(), spawn_global_generator()).y
        return torch.from_numpy(y).reshape(shape + self.event_shape).to(self.u.device)

    def log_prob(self, value: Tensor | ArrayLike) -> Tensor:
        """Return log p(y | u) for outputs `value` of shape (..., T, outputs) or (T,)."""
        y, u = self.convert_outputs(value), to_array(self.u)
        if torch.is_grad_enabled() and y.requires_grad:
            raise InputError(
                "With guards on the state, model(u, y) has no gradient with respect to y."
            )
        records = to_array(y).reshape(-1, *self.event_shape)
        totals = [self._engine.compute_log_likelihood(record, u) for record in records]
        total = torch.tensor(totals, dtype=torch.float64, device=y.device).reshape(y.shape[:-2])
        return total.expand(np.broadcast_shapes(total.shape, self.batch_shape))
