"""Similarity transforms that bring separately estimated modes into a common state basis.

A mode's own segments determine its transfer function, but not its basis. The relation between two
bases affects only the samples just after a switch, and no local optimizer changes the sign of its
determinant. The transform M is therefore estimated directly, by robust least squares::

    minimize over M:  sum over switches i of  rho(|H[i] M (z[i], 1) - e[i]|^2)

z[i] is the filtered state before switch i, in the source mode's basis. (H[i], e[i]) is the square
root information about that state in the outputs after the switch, in the target mode's basis. The
Cauchy loss rho limits the influence of wrong switching times.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.inference.kalman import BackwardInformationFilter, smooth_path
from switchid.inference.observations import LinearSystem, Observations
from switchid.state_space.m_step import compute_whitening_matrix
from switchid.transitions.statistics import count_transitions


@dataclass(frozen=True)
class AlignmentSettings:
    """The constants of basis alignment.

    Attributes
    ----------
    horizon : int
        The number of outputs after a switch that are used to estimate the state before it.
    irls_iterations : int
        The number of reweighting steps for the Cauchy loss.
    max_singular_value : float
        Bounds the singular values of a transform and of its inverse. Both bases are whitened, so
        the true values are of order 1.
    max_reference_modes : int
        The number of modes whose basis is tried as the common one.
    moment_ridge, whitening_ridge : float
        Keep the whitening transform finite for a mode without samples and for a constant state.
    """

    horizon: int = 6
    irls_iterations: int = 4
    max_singular_value: float = 5.0
    max_reference_modes: int = 3
    moment_ridge: float = 1e-6
    whitening_ridge: float = 1e-9


ALIGNMENT = AlignmentSettings()


def apply_similarity_transform(system: LinearSystem, transforms: Array) -> LinearSystem:
    """Change the state basis of each mode.

    Parameters
    ----------
    system : LinearSystem
    transforms : (K, n + 1, n + 1) or (K + 1, n + 1, n + 1) array
        Each mode's affine map of (z, 1). A further map transforms the initial state distribution.
    """
    n, modes = system.n_states, slice(len(transforms))
    inverse, linear = np.linalg.inv(transforms), transforms[:, :n, :n]
    columns = np.r_[:n, -1]
    dynamics, Q = system.dynamics_matrix.copy(), system.Q.copy()
    output_matrix = system.output_matrix.copy()
    dynamics[modes] = linear @ dynamics[modes]
    dynamics[modes, :, -1] += transforms[:, :n, n]
    dynamics[modes, :, columns] = dynamics[modes, :, columns] @ inverse
    output_matrix[:, :, columns] = output_matrix[:, :, columns] @ inverse[: system.n_modes]
    Q[modes] = linear @ Q[modes] @ linear.mT
    return LinearSystem(dynamics, (Q + Q.mT) / 2, output_matrix, system.R)


def compute_whitening_transforms(moments: Array, n_states: int, offsets: bool) -> Array:
    """Return the (K, n + 1, n + 1) maps that whiten states with (K, d, d) `moments` of (z, u, 1).

    The states are centered only if the model has `offsets`.
    """
    n = n_states
    moments = moments + ALIGNMENT.moment_ridge * np.eye(moments.shape[1])
    moments = moments / moments[:, -1:, -1:]
    mean = moments[:, :n, -1:] if offsets else np.zeros((len(moments), n, 1))
    transforms = np.tile(np.eye(n + 1), (len(moments), 1, 1))
    cov = moments[:, :n, :n] - mean @ mean.mT
    transforms[:, :n, :n] = compute_whitening_matrix(cov, ALIGNMENT.whitening_ridge)
    transforms[:, :n, n:] = -transforms[:, :n, :n] @ mean
    return transforms


def whiten_states(system: LinearSystem, moments: Array, offsets: bool) -> LinearSystem:
    """Return the equivalent system whose states, with (d, d) `moments`, become white."""
    transform = compute_whitening_transforms(moments[None], system.n_states, offsets)
    return apply_similarity_transform(system, transform.repeat(system.n_modes + 1, axis=0))


def split_at_switches(observations: Observations, path: Array) -> Observations:
    """Make each segment of `path` a separate record, so that the state resets at a switch."""
    return replace(observations, start_mask=observations.start_mask | (path != np.roll(path, 1)))


class SwitchStatistics(NamedTuple):
    """Two estimates of the state just before each of S switches.

    Attributes
    ----------
    source, target : (S,) int arrays
        The modes before and after the switch.
    state : (S, n + 1) array
        The filtered (z, 1), in the source mode's basis.
    cov : (S, n, n) array
        The covariance of z.
    sqrt_information : (S, n, n + 1) array
        [H -e] from the following outputs. It maps (z, 1) in the target's basis to white noise.
    """

    source: Array
    target: Array
    state: Array
    cov: Array
    sqrt_information: Array

    @classmethod
    def from_path(
        cls, system: LinearSystem, observations: Observations, path: Array
    ) -> SwitchStatistics:
        times = np.flatnonzero((path != np.roll(path, 1)) & ~observations.start_mask)
        segments = split_at_switches(observations, path)
        posterior = smooth_path(system, segments, path, covs=True)
        state = np.hstack((posterior.means[times - 1], np.ones((len(times), 1))))
        windows = np.minimum(times[:, None] + np.arange(-1, ALIGNMENT.horizon), len(path) - 1)
        segment_index, length = np.cumsum(segments.start_mask), windows.shape[1]
        observed_mask = segment_index[windows] == segment_index[times, None]
        observed_mask &= np.diff(windows, prepend=-1) > 0
        following = observations.select_samples(windows.ravel(), length * np.arange(len(times) + 1))
        following = replace(
            following, y=np.where(observed_mask.reshape(-1, 1), following.y, np.nan)
        )
        backward = BackwardInformationFilter(
            system, following, np.repeat(path[times], length), include_current=False
        )
        blocks = [backward.get_sqrt_information(block) for block in backward.scan.blocks]
        sqrt_information = np.concatenate(blocks)[::length]
        sqrt_information[:, :, -1] *= -1
        return cls(path[times - 1], path[times], state, posterior.covs[times - 1], sqrt_information)

    def estimate_transform(
        self, transforms: Array, mode: int, is_aligned: Array, outgoing: bool, offsets: bool
    ) -> Array:
        """Estimate the (n + 1, n + 1) transform of `mode` into the common basis.

        Parameters
        ----------
        transforms : (K, n + 1, n + 1) array
            The transforms so far.
        mode : int
        is_aligned : (K,) bool array
            The modes whose transforms are known.
        outgoing : bool
            Use the switches out of `mode`, which are linear in its transform. Otherwise use those
            into it, which are linear in the inverse.
        offsets : bool
            Whether the transform may shift the origin.
        """
        n = self.cov.shape[1]
        own, other = (self.source, self.target) if outgoing else (self.target, self.source)
        selected = (own == mode) & is_aligned[other]
        state, cov = self.state[selected], self.cov[selected]
        sqrt_information = self.sqrt_information[selected]
        if outgoing:
            sqrt_information = sqrt_information @ np.linalg.inv(transforms)[other[selected]]
        else:
            to_common = transforms[other[selected]]
            state = (to_common @ state[..., None])[..., 0]
            cov = to_common[:, :n, :n] @ cov @ to_common[:, :n, :n].mT
        transform, width = np.eye(n + 1), n + 1 if offsets else n
        transform[:n, :width] = _solve_robust_transform(state[:, :width], cov, sqrt_information)
        left, singular_values, right = np.linalg.svd(transform[:n, :n])
        bound = ALIGNMENT.max_singular_value
        transform[:n, :n] = left * np.clip(singular_values, 1 / bound, bound) @ right
        return transform if outgoing else np.linalg.inv(transform)


def _solve_robust_transform(state: Array, cov: Array, sqrt_information: Array) -> Array:
    """Minimize the Cauchy loss of ``H M state - e`` by iteratively reweighted least squares."""
    (count, width), n = state.shape, cov.shape[1]
    H, e = sqrt_information[:, :, :n], -sqrt_information[:, :, n:]
    outer_products = (state[:, :, None] * state[:, None, :]).reshape(count, width * width)
    weights = np.ones((count, 1, 1))
    transformed_cov = cov.trace(axis1=1, axis2=2)[:, None, None] / n * np.eye(n)
    for _ in range(ALIGNMENT.irls_iterations):
        precision = np.linalg.inv(np.eye(n) + H @ transformed_cov @ H.mT)
        gain = weights * H.mT @ precision
        gram = ((gain @ H).reshape(count, n * n).T @ outer_products).reshape(n, n, width, width)
        gram = gram.transpose(0, 2, 1, 3).reshape(n * width, -1)
        gram += np.eye(n * width) * (1 + 1e-12 * gram.trace())  # a standard normal prior on M
        M = np.linalg.solve(gram, ((gain @ e)[..., 0].T @ state).ravel()).reshape(n, width)
        residuals = H @ (state @ M.T)[..., None] - e
        weights = 1 / (1 + residuals.mT @ precision @ residuals / (2 * n))
        transformed_cov = M[:, :n] @ cov @ M[:, :n].T
    return M


def generate_alignments(
    system: LinearSystem,
    observations: Observations,
    path: Array,
    offsets: bool,
    generator: np.random.Generator,
) -> Iterator[LinearSystem]:
    """Yield `system` in a common basis, for several reference modes and both switch directions.

    Modes are aligned one at a time, in the order of their transition counts to the aligned ones.

    Parameters
    ----------
    system : LinearSystem
        With each mode in its own whitened basis.
    observations : Observations
    path : (T,) int64 array
    offsets : bool
    generator : numpy.random.Generator
        Selects the reference modes.
    """
    n_modes = system.n_modes
    counts = count_transitions(path, observations.start_mask, n_modes)
    if counts.sum() == counts.trace():
        yield system
        return
    switches = SwitchStatistics.from_path(system, observations, path)
    for reference in generator.permutation(n_modes)[: ALIGNMENT.max_reference_modes]:
        for outgoing in (True, False):
            transforms = np.tile(np.eye(system.n_states + 1), (n_modes, 1, 1))
            is_aligned = np.arange(n_modes) == reference
            while not is_aligned.all():
                switch_counts = (counts if outgoing else counts.T) @ is_aligned
                mode = int(np.where(is_aligned, -1, switch_counts).argmax())
                transforms[mode] = switches.estimate_transform(
                    transforms, mode, is_aligned, outgoing, offsets
                )
                is_aligned[mode] = True
            yield apply_similarity_transform(system, transforms)
