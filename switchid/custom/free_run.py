"""The free run of a custom model.

A `SwitchingLinear` runs in `kernels.free_run`. The emission of a `SwitchingRegression` is the
user's torch function, so the same recursion is a torch loop there.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from switchid.core.containers import MAX_MAGNITUDE
from switchid.core.errors import InputError
from switchid.core.torch_utils import to_array
from switchid.distributions.emission import Emission
from switchid.distributions.emission_checks import disable_validation
from switchid.distributions.emission_inference import EmissionEngine
from switchid.distributions.guarded_chain import GuardedEmissionEngine
from switchid.distributions.lagged_samples import stack_lags
from switchid.inference.base import Engine
from switchid.inference.linear import LinearEngine
from switchid.inference.particles import slice_log_transition
from switchid.inference.regression import FilterState
from switchid.kernels.free_run import MIN_PROBABILITY
from switchid.model.dynamics import (
    Switching,
    build_divergence_error,
    build_linear_dynamics,
    build_linear_start,
)


def run_engine(engine: Engine, state: Any, u: Tensor) -> Tensor:
    """Return the (T, outputs) free run after the filter state `state`.

    `u` holds the inputs of the filtered samples, and then T more.
    """
    start, future_u = state.sample_count, u[state.sample_count :]
    if isinstance(engine, LinearEngine):
        system, chain = engine.system, engine.chain
        switching = Switching.from_matrices(np.exp(slice_log_transition(chain, start, len(u))))
        outputs, inputs = ["y"] * system.n_outputs, ["u"] * system.n_inputs
        dynamics = build_linear_dynamics(system, outputs, inputs, switching)
        run_start = build_linear_start(
            dynamics, system, chain.log_initial, state, to_array(u[:start])
        )
        return dynamics.run_free(run_start, future_u)
    assert isinstance(engine, EmissionEngine)
    past_y, past_inputs = map(engine.to_tensor, engine.get_complete_history(state, u.shape[1]))
    past_u = stack_lags(torch.cat((past_inputs, future_u.to(past_y))), engine.lags)[engine.lags :]
    if engine.lags or isinstance(engine, GuardedEmissionEngine):
        with disable_validation():
            y = _run_emission(engine, state, past_y.flip(0), past_u)
    else:  # the samples are independent given the modes
        probs = engine.build_future_chain(state, len(past_u)).compute_marginals(len(past_u))
        means = _compute_means(engine.emission, past_y.expand(len(past_u), -1, -1), past_u)
        y = torch.einsum("tk,tkp->tp", engine.to_tensor(probs), means)
    return _check_divergence(y.to(u))


def _run_emission(
    engine: EmissionEngine, state: FilterState, past_y: Tensor, past_u: Tensor
) -> Tensor:
    """Return the (T, outputs) free run, which ends early if it diverges.

    `past_y`, (lags, outputs), and `past_u`, (T, lags + 1, inputs), are arguments of the emission.
    """
    modes, outputs = torch.arange(engine.n_modes), []
    states, weights = past_y.expand(len(modes), -1, -1), engine.to_tensor(np.exp(state.log_probs))
    for index, step_inputs in enumerate(past_u, state.sample_count):
        inputs = step_inputs.expand(len(modes), -1, -1)
        transition = torch.eye(len(modes)).to(weights)
        if index:  # before a record's first sample, `weights` is the distribution of its mode
            matrices = engine.compute_step_transitions(index, states, inputs)
            if (matrices == matrices[:, :1]).all():  # the previous mode is irrelevant
                states = torch.tensordot(weights, states, 1).expand_as(states)
                matrices = engine.compute_step_transitions(index, states, inputs)
            transition = matrices[modes, modes]
        joint, means = (
            weights[:, None] * transition,
            _compute_means(engine.emission, states, inputs),
        )
        outputs.append((joint[..., None] * means).sum((0, 1)))
        if not outputs[-1].abs().max() < MAX_MAGNITUDE:
            break
        weights = joint.sum(0) / joint.sum()
        extended = torch.cat((means[:, :, None], states[:, None].expand(-1, len(modes), -1, -1)), 2)
        totals = (joint[..., None, None] * extended[:, :, :-1]).sum(0)
        # A negligible branch takes the overall mean, which is a valid argument of the emission.
        is_possible, divisors = weights > MIN_PROBABILITY, weights.clamp(min=MIN_PROBABILITY)
        states = torch.where(
            is_possible[:, None, None], totals / divisors[:, None, None], totals.sum(0)
        )
    return torch.stack(outputs)


def _compute_means(emission: Emission, past_y: Tensor, past_u: Tensor) -> Tensor:
    try:
        return emission.compute_means(past_y, past_u)
    except NotImplementedError:
        raise InputError("The distribution of emission has no mean, so no free run.") from None


def _check_divergence(y: Tensor) -> Tensor:
    has_diverged = ~(y.abs() < MAX_MAGNITUDE).all(1)
    if has_diverged.any():
        raise build_divergence_error(int(has_diverged.int().argmax()))
    return y
