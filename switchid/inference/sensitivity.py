"""Derivatives of the Kalman filter's one-step predictions along one mode sequence.

With the standardized innovation e, and the derivatives dm of its mean (in standard deviations) and
dv of its log variance, an output contributes (Harvey, 1989, section 3.4)::

    score = e dm + (e^2 - 1) dv / 2        information = dm dm' + dv dv' / 2
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from switchid.core.threads import split_range
from switchid.core.types import Array
from switchid.inference.missing_inputs import predict_missing_inputs
from switchid.inference.observations import LinearSystem, Observations, build_path_block
from switchid.kernels.kalman_sensitivity import predict_outputs

# Its square is negligible beside any real value, and it is far from underflow.
_COMPLEX_STEP = 1e-40
# The number of derivatives that are held in memory at once.
_BLOCK_VALUE_COUNT = 2**21
# A complex multiplication costs this many real ones.
_COMPLEX_COST = 4


class Sensitivity(NamedTuple):
    """The predictions of a block of samples, in standard deviations; zero at a missing output.

    Attributes
    ----------
    samples : the indices of the block
    innovations : (samples, p)
    mean_derivatives, log_variance_derivatives : (d, samples, p)
    """

    samples: slice
    innovations: Array
    mean_derivatives: Array
    log_variance_derivatives: Array


def iter_sensitivities(
    system: LinearSystem,
    observations: Observations,
    path: Array,
    directions: Array,
    first_index: int = 0,
) -> Iterator[Sensitivity]:
    """Differentiate the filter along each direction, and yield the results block by block.

    Parameters
    ----------
    path : (T,) int64
    directions : (d, values), each a change of the flattened fields of `system`, optionally followed
        by a change of the flattened inputs
    first_index : added to the sample indices of the results
    """
    n, p = system.n_states, system.n_outputs
    ends = np.cumsum([part.size for part in system])
    active = np.flatnonzero(directions.any(1))
    if directions.shape[1] > ends[-1]:
        perturbed = [_perturb_inputs(observations, directions[i, ends[-1] :]) for i in active]
    else:
        unchanged = replace(observations, u=observations.u + 0j, past_u=observations.past_u + 0j)
        perturbed = [unchanged] * len(active)
    joints = np.zeros((len(active), n + p, n + p + 1), complex)
    work = np.empty((n + p, n + 1), complex)
    max_length = system.plan_scan(len(path), _COMPLEX_COST, len(path)).blocks[0].stop
    block_length = min(_BLOCK_VALUE_COUNT // (len(directions) * p) + 1, max_length)
    for block in split_range(len(path), block_length):
        y = observations.y[block]
        moments = np.ones((2, len(directions), *y.shape), complex)
        for i, joint, inputs in zip(active, joints, perturbed):
            steps = np.split(1j * _COMPLEX_STEP * directions[i, : ends[-1]], ends[:-1])
            matrices = (part + step.reshape(part.shape) for part, step in zip(system, steps))
            layout = build_path_block(LinearSystem(*matrices), inputs, path, block)
            predict_outputs(
                *system.get_static_sizes(),
                layout.matrices,
                layout.samples,
                joint,
                work,
                *moments[:, i],
            )
        mean, variance = moments[:, active[0] if len(active) else 0].real
        is_valid = ~np.isnan(y) & (variance > 0)
        precision = np.divide(1.0, variance, out=np.zeros(y.shape), where=is_valid)
        derivatives = np.nan_to_num(moments.imag / _COMPLEX_STEP, posinf=0.0, neginf=0.0)
        yield Sensitivity(
            slice(first_index + block.start, first_index + block.stop),
            np.nan_to_num(y - mean) * np.sqrt(precision),
            derivatives[0] * np.sqrt(precision),
            derivatives[1] * precision,
        )


def _perturb_inputs(observations: Observations, direction: Array) -> Observations:
    """Apply a complex step to the inputs, and so to the distribution of the missing ones."""
    u = observations.recorded_u + 1j * _COMPLEX_STEP * direction.reshape(observations.u.shape)
    missing = observations.missing_inputs
    if missing is not None:
        u, missing = predict_missing_inputs(u, observations.start_mask)
    return replace(observations, u=u, past_u=np.roll(u, 1, axis=0), missing_inputs=missing)
