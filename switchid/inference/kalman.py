"""Exact inference in a jump Markov linear model along one mode sequence.

Given the modes s, the model is linear and Gaussian::

    z[t] = A[s[t]] z[t-1] + B[s[t]] u[t-1] + state_offset[s[t]]  + N(0, Q[s[t]])
    y[t] = C[s[t]] z[t]   + D[s[t]] u[t]   + output_offset[s[t]] + N(0, R[s[t]])

One pass of the Kalman smoother gives log p(y | u, s), its gradient by Fisher's identity, and the
sufficient statistics of EM.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from switchid.core.types import Array
from switchid.inference.missing_inputs import backpropagate_prediction
from switchid.inference.observations import LinearSystem, Observations, build_path_block
from switchid.kernels.kalman_smoother import (
    SmootherOutputs,
    SmootherSums,
    filter_backward,
    smooth_forward,
)

# Square-root information beyond this many values is recomputed from checkpoints, not stored.
_MAX_STORED_VALUES = 2**24


@dataclass(frozen=True)
class PathPosterior:
    """The distribution of the states given the outputs and a mode sequence.

    An array that was not requested is empty.

    Attributes
    ----------
    log_likelihood : log p(y | u, path)
    means, covs : (T, n) and (T, n, n)
    scaled_disturbances : (T, n + p), the smoothed noise of both equations times its precision
    state, output : the sums for `dynamics_matrix` and `Q`, and for `output_matrix` and `R`.
        A missing input is a latent entry of the regressor x.
    input_cov_gradients : (G, m, m), of the log-likelihood in `MissingInputs.covs`. They are
        computed with the disturbances.
    """

    log_likelihood: float
    means: Array
    covs: Array
    scaled_disturbances: Array
    state: SmootherSums
    output: SmootherSums
    input_cov_gradients: Array


class BackwardInformationFilter:
    """The likelihood of the later outputs as a function of each state, along `path`, (T,).

    Parameters
    ----------
    include_current : as in `kernels.kalman_smoother.filter_backward`
    filter_count : the number of simultaneous filters for which the blocks of `scan` are sized
    factors : (T, G, n + 1), from `guarded_chain.compute_guard_factors`

    Attributes
    ----------
    log_likelihood : log p(y | u, path), if there are no `factors`
    scan : the blocks that `get_sqrt_information` accepts
    """

    def __init__(
        self,
        system: LinearSystem,
        observations: Observations,
        path: Array,
        *,
        include_current: bool,
        filter_count: int = 1,
        factors: Array | None = None,
    ) -> None:
        self._factors = factors
        self.scan = system.plan_scan(len(path), filter_count)
        self._system, self._observations, self._path = system, observations, path
        self._include_current, n = include_current, system.n_states
        self._no_information = np.zeros((n, n + 1))
        self._stored = np.empty((min(len(path), _MAX_STORED_VALUES // (n * (n + 1))), n, n + 1))
        self._checkpoints: dict[int, Array] = {}
        # The square root [H e] is not unique, so chunks are compared by H'H and H'e.
        _, log_factors = self.scan.reverse_order().scan(
            self._advance_scan, self._no_information, lambda root: [root[:, :n].T @ root]
        )
        self.log_likelihood: float = sum(log_factors)

    def get_sqrt_information(self, block: slice) -> Array:
        """Return [H e] for each sample of one block of `scan`, (samples, n, n + 1)."""
        if block.stop <= len(self._stored):
            return self._stored[block]
        return self._filter_block(block)[1]

    def _advance_scan(self, boundary: Array | None, block: slice) -> tuple[Array, float]:
        after = self._no_information if boundary is None else boundary
        self._checkpoints[block.stop] = after
        before, _, log_factor = self._filter_block(block)
        correction = after[:, -1] @ after[:, -1] - before[:, -1] @ before[:, -1]
        return before, log_factor + 0.5 * float(correction)

    def _filter_block(self, block: slice) -> tuple[Array, Array, float]:
        system, n, out = self._system, self._system.n_states, self._stored[block]
        if block.stop > len(self._stored):
            out = np.empty((block.stop - block.start, n, n + 1))
        layout = build_path_block(system, self._observations, self._path, block)
        boundary = self._checkpoints[block.stop].copy()
        log_factor = filter_backward(
            *system.get_static_sizes(),
            layout.matrices,
            layout.samples,
            system.allocate_observation_cache(),
            np.empty((n + 1, n + system.n_outputs)),
            boundary,
            out,
            self._include_current,
            None if self._factors is None else self._factors[block],
        )
        return boundary, out, log_factor


def smooth_path(
    system: LinearSystem,
    observations: Observations,
    path: Array,
    *,
    covs: bool = False,
    sums: bool = False,
    disturbances: bool = False,
    factors: Array | None = None,
) -> PathPosterior:
    """Smooth the states along one mode sequence.

    Parameters
    ----------
    path : (T,) int64
    covs, sums, disturbances : the optional fields to compute. `disturbances` requires `sums`.
    factors : as in `BackwardInformationFilter`
    """
    n, m, p, sample_count = system.n_states, system.n_inputs, system.n_outputs, len(path)
    backward = BackwardInformationFilter(
        system, observations, path, include_current=True, factors=factors
    )
    missing = observations.missing_inputs
    means, state_covs = np.empty((sample_count, n)), np.empty((sample_count if covs else 0, n, n))
    scaled_disturbances = np.zeros((sample_count if disturbances else 0, n + p))
    gap_count = len(missing.covs) if disturbances and missing is not None else 0
    input_cov_gradients, initial = np.zeros((gap_count, m, m)), np.zeros((n, n + 1))

    def smooth_block(previous: Array | None, block: slice) -> tuple[Array, tuple[Array, ...]]:
        estimate = (initial if previous is None else previous).copy()
        layout = build_path_block(system, observations, path, block)
        state = _allocate_sums(layout.matrices.dynamics_matrix, sums)
        output = _allocate_sums(system.output_matrix, sums)
        smooth_forward(
            *system.get_static_sizes(),
            layout.matrices,
            layout.samples,
            system.allocate_observation_cache(),
            np.empty((3, p, max(n, p))),
            backward.get_sqrt_information(block),
            estimate,
            SmootherOutputs(
                means[block], state_covs[block], scaled_disturbances[block], state, output
            ),
        )
        if sums and missing is not None:
            if disturbances:
                B, W = system.B[layout.gap_modes], state.twice_covariance_gradient
                input_cov_gradients[layout.gap_indices] = B.mT @ W[system.n_modes + 1 :] @ B / 2
            state = _merge_gap_sums(
                system, state, layout.gap_modes, missing.covs[layout.gap_indices]
            )
        return estimate, (*state, *output)

    _, block_sums = backward.scan.scan(smooth_block, initial, lambda estimate: [estimate])
    totals = [reduce(np.add, terms) for terms in zip(*block_sums)]
    return PathPosterior(
        backward.log_likelihood,
        means,
        state_covs,
        scaled_disturbances,
        SmootherSums(*totals[:3]),
        SmootherSums(*totals[3:]),
        input_cov_gradients,
    )


def compute_input_gradient(
    system: LinearSystem, observations: Observations, path: Array, posterior: PathPosterior
) -> Array:
    """Differentiate log p(y | u, path) in the inputs.

    Parameters
    ----------
    posterior : from `smooth_path` with the same arguments, `sums` and `disturbances`

    Returns
    -------
    The gradient, (T, m). It is zero at a missing input, and includes the effect of the observed
    inputs on the distribution of the missing ones.
    """
    n, disturbances = system.n_states, posterior.scaled_disturbances
    B = system.B[observations.compute_dynamics_index(path, system.n_modes)[1:]]
    gradient = np.einsum("tpm,tp->tm", system.D[path], disturbances[:, n:])
    gradient[:-1] += np.einsum("tnm,tn->tm", B, disturbances[1:, :n])
    if observations.missing_inputs is None:
        return gradient
    return backpropagate_prediction(
        observations.recorded_u, observations.start_mask, gradient, posterior.input_cov_gradients
    )


def _allocate_sums(matrices: Array, is_requested: bool) -> SmootherSums:
    count, (size, width) = len(matrices) if is_requested else 0, matrices.shape[1:]
    shapes = (count, width, width), (count, size, width), (count, size, size)
    return SmootherSums(*map(np.zeros, shapes))


def _merge_gap_sums(
    system: LinearSystem, sums: SmootherSums, modes: Array, input_covs: Array
) -> SmootherSums:
    """Add the sums of each step after a missing input to those of its mode.

    The kernel used the input's mean in the regressor x. The deviation w ~ N(0, S) from that mean
    enters the state through B, so with F = B S, and G and W as in `SmootherSums`::

        E[w x'] = F' G        E[w w'] = S + F' W F        d log p / d B gains W F
    """
    entry_count, inputs = system.n_modes + 1, slice(system.n_states, -1)
    moments, G, W = (part[entry_count:] for part in sums)
    F = system.B[modes] @ input_covs
    cross_moments, noise_gradient = F.mT @ G, W @ F
    moments[:, inputs] += cross_moments
    moments[:, :, inputs] += cross_moments.mT
    moments[:, inputs, inputs] += input_covs + F.mT @ noise_gradient
    G[:, :, inputs] += noise_gradient
    membership = np.eye(entry_count)[:, modes]
    return SmootherSums(
        *(part[:entry_count] + np.tensordot(membership, part[entry_count:], 1) for part in sums)
    )
