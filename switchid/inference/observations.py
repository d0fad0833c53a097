"""The matrices and the data of a jump Markov linear model, and their layout for the kernels.

A time step that follows a missing input gets its own entry of the dynamics, with the process
noise Q + B S B' (see `missing_inputs`). The kernels need no other knowledge of missing inputs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from switchid.core.limits import MAX_STATES, check_limit
from switchid.core.parallel_scan import ChunkedScan
from switchid.core.types import Array
from switchid.inference.missing_inputs import MissingInputs, predict_missing_inputs
from switchid.kernels.compilation import StaticSize, make_static_size
from switchid.kernels.kalman_filter import ObservationCache, PathSamples, SystemMatrices

# The number of samples in which a Kalman filter with typical poles forgets its initial state.
_WARMUP_LENGTH = 128
ANY_MODE = np.empty((0, 0), dtype=bool)
NO_INDICES = np.empty(0, dtype=np.int64)


class LinearSystem(NamedTuple):
    """The matrices of K modes, with n states, m inputs and p outputs.

    Attributes
    ----------
    dynamics_matrix : (K + 1, n, n + m + 1), [A B state_offset] of each mode, then
        [0 0 initial_mean]
    Q : (K + 1, n, n), that of each mode, then `initial_cov`
    output_matrix : (K, p, n + m + 1), [C D output_offset] of each mode
    R : (K, p, p)
    """

    dynamics_matrix: Array
    Q: Array
    output_matrix: Array
    R: Array

    @property
    def n_modes(self) -> int:
        return len(self.R)

    @property
    def n_states(self) -> int:
        return self.Q.shape[1]

    @property
    def n_inputs(self) -> int:
        return self.dynamics_matrix.shape[2] - self.n_states - 1

    @property
    def n_outputs(self) -> int:
        return self.R.shape[1]

    @property
    def B(self) -> Array:
        """(K + 1, n, m), zero for the initial distribution."""
        return self.dynamics_matrix[:, :, self.n_states : -1]

    @property
    def D(self) -> Array:
        """(K, p, m)"""
        return self.output_matrix[:, :, self.n_states : -1]

    def select_modes(self, order: Array) -> LinearSystem:
        """Return the system with mode ``order[k]`` as mode k, and the same initial distribution."""
        entries = np.append(order, self.n_modes)
        return LinearSystem(
            self.dynamics_matrix[entries], self.Q[entries], self.output_matrix[order], self.R[order]
        )

    def get_static_sizes(self) -> tuple[StaticSize, StaticSize]:
        """Return the numbers of states and of outputs as the kernels' first two arguments."""
        check_limit(self.n_states, MAX_STATES, "states", "Reduce the number of states.")
        states, outputs = make_static_size(self.n_states), make_static_size(self.n_outputs)
        # Each pair of sizes is compiled separately, so only the common pairs are static.
        return (states, outputs) if states and 0 < len(outputs) <= 2 else ((), ())

    def to_kernel_matrices(self) -> SystemMatrices:
        """Return C-contiguous matrices. Another layout would compile the kernels again."""
        return SystemMatrices(*map(np.ascontiguousarray, self))

    def allocate_observation_cache(self) -> ObservationCache:
        n_modes, p, _ = self.R.shape
        return ObservationCache(
            whitening_matrix=np.zeros(self.R.shape),
            precision=np.zeros(self.R.shape),
            sqrt_information=np.zeros((n_modes, p, self.n_states + 1)),
            log_normalizer=np.zeros(n_modes),
        )

    def plan_scan(
        self, sample_count: int, filter_count: int = 1, warmup_length: int = _WARMUP_LENGTH
    ) -> ChunkedScan:
        """Split the samples into chunks and blocks, for `filter_count` simultaneous filters."""
        n, p = self.n_states, self.n_outputs
        operation_count = filter_count * (100 + 4 * n * n * (n + p)) + p * p * (n + p)
        return ChunkedScan.from_workload(sample_count, operation_count, warmup_length)


@dataclass(frozen=True)
class Observations:
    """Concatenated records.

    Attributes
    ----------
    y : (T, p), NaN where missing
    u, past_u : (T, m), u[t] and u[t-1], with the predicted mean in place of a missing value
    start_mask : (T,), whether a sample starts a record
    allowed_modes : (T, K), or `ANY_MODE`
    missing_inputs : None if the inputs are complete
    """

    y: Array
    u: Array
    past_u: Array
    start_mask: Array
    allowed_modes: Array
    missing_inputs: MissingInputs | None = None

    @classmethod
    def from_arrays(cls, y: Array, u: Array, offsets: Array | None = None) -> Observations:
        """Wrap one record, or several.

        Parameters
        ----------
        y : (T, p)
        u : (T, m). A NaN is integrated out of the state equation. The output equation uses its
            predicted mean, which is exact only if that sample's outputs are missing or D = 0.
        offsets : the first sample of each record, then T; None for one record
        """
        start_mask, missing_inputs = _build_start_mask(len(y), offsets), None
        if math.isnan(u.sum().real):
            u, missing_inputs = predict_missing_inputs(u, start_mask)
        return cls(y, u, np.roll(u, 1, axis=0), start_mask, ANY_MODE, missing_inputs)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def recorded_u(self) -> Array:
        """(T, m), the inputs with NaN where missing."""
        missing = self.missing_inputs
        return self.u if missing is None else np.where(missing.mask, np.nan, self.u)

    def select_samples(self, samples: slice | Array, offsets: Array | None = None) -> Observations:
        """Return a subset of the samples, which keep the distributions of their inputs.

        With `offsets`, as in `from_arrays`, the subset is divided into new records.
        """
        y, missing = self.y[samples], self.missing_inputs
        return Observations(
            y,
            self.u[samples],
            self.past_u[samples],
            self.start_mask[samples] if offsets is None else _build_start_mask(len(y), offsets),
            self.allowed_modes[samples] if len(self.allowed_modes) else ANY_MODE,
            None if missing is None else missing.select_samples(samples),
        )

    def compute_dynamics_index(self, path: Array, n_modes: int) -> Array:
        """Return the entry of `LinearSystem.dynamics_matrix` that leads into each sample, (T,)."""
        is_reset, missing = self.start_mask, self.missing_inputs
        if missing is not None:
            # The appended entry is the one that an index of -1 selects.
            is_reset = is_reset | ~np.append(missing.is_estimated, True)[missing.past_gap_index]
        return np.where(is_reset, n_modes, path)


class PathBlock(NamedTuple):
    """A block of samples along one mode sequence, as the Kalman kernels take it.

    Attributes
    ----------
    matrices : with one extra entry of the dynamics for each of G steps after a missing input
    samples : the block
    gap_modes, gap_indices : (G,), each such step's mode, and its entry of `MissingInputs.covs`
    """

    matrices: SystemMatrices
    samples: PathSamples
    gap_modes: Array
    gap_indices: Array


def build_path_block(
    system: LinearSystem, observations: Observations, path: Array, block: slice
) -> PathBlock:
    """Lay out the samples of `block` along `path`, (T,), for the Kalman kernels."""
    part, modes = observations.select_samples(block), path[block]
    matrices, missing = system.to_kernel_matrices(), part.missing_inputs
    dynamics_index = part.compute_dynamics_index(modes, system.n_modes)
    gap_modes = gap_indices = NO_INDICES
    if missing is not None:
        steps = np.flatnonzero((missing.past_gap_index >= 0) & (dynamics_index < system.n_modes))
        gap_modes, gap_indices = modes[steps], missing.past_gap_index[steps]
        dynamics_index[steps] = system.n_modes + 1 + np.arange(len(steps))
        matrices = _append_gap_dynamics(system, gap_modes, missing.covs[gap_indices])
    samples = PathSamples(part.y, part.u, part.past_u, dynamics_index, modes)
    return PathBlock(matrices, samples, gap_modes, gap_indices)


def build_mode_dynamics(
    system: LinearSystem, missing: MissingInputs | None
) -> tuple[SystemMatrices, Array]:
    """Lay out the dynamics for the particle kernels, with K extra entries per missing input.

    Returns
    -------
    matrices : the extended system
    dynamics_offset : (T,), as in `SampleBlock`
    """
    if missing is None:
        return system.to_kernel_matrices(), NO_INDICES
    n_modes, steps = system.n_modes, np.flatnonzero(missing.past_gap_index >= 0)
    gap_indices = missing.past_gap_index[steps]
    entries = np.where(missing.is_estimated[gap_indices, None], np.arange(n_modes), n_modes)
    input_covs = missing.covs[gap_indices.repeat(n_modes)]
    dynamics_offset = np.zeros(len(missing.past_gap_index), dtype=np.int64)
    dynamics_offset[steps] = n_modes + 1 + n_modes * np.arange(len(steps))
    return _append_gap_dynamics(system, entries.ravel(), input_covs), dynamics_offset


def _append_gap_dynamics(system: LinearSystem, entries: Array, input_covs: Array) -> SystemMatrices:
    """Append copies of these `entries` of the dynamics, with B S B' added to their Q."""
    dynamics_matrix, Q, B = system.dynamics_matrix, system.Q, system.B[entries]
    return system._replace(
        dynamics_matrix=np.concatenate((dynamics_matrix, dynamics_matrix[entries])),
        Q=np.concatenate((Q, Q[entries] + B @ input_covs @ B.mT)),
    ).to_kernel_matrices()


def _build_start_mask(sample_count: int, offsets: Array | None) -> Array:
    start_mask = np.zeros(sample_count, dtype=bool)
    start_mask[0 if offsets is None else offsets[:-1]] = True
    return start_mask
