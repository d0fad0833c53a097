"""State-space models with guards, and a bootstrap filter that is independent of the package's."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

import switchid as si


def build_friction_model(width=0.0):
    """Coulomb friction on a state that is seen through sensor noise."""
    return si.StateSpaceModel(
        A=[[0.8]],
        B=[[0.4]],
        C=[[1.0]],
        Q=[[0.01]],
        R=[[0.04]],
        state_offset=[[0.2], [-0.2]],
        transition=[[1.0, 0.0], [1.0, 0.0]],
        guards=[si.Guard(None, 1, {"state0[t-1]": 1.0}, 0.0, width)],
    )


def build_mixed_model(width=0.0):
    """Three modes, with guards by edge on two states and two input lags, and a random base."""
    return si.StateSpaceModel(
        A=[[[0.8, -0.3], [0.3, 0.8]], [[0.5, 0.0], [0.3, -0.4]], [[0.9, 0.1], [0.0, 0.6]]],
        B=[[0.5], [0.2]],
        C=[[1.0, 0.5]],
        Q=0.02 * np.eye(2),
        R=[[0.05]],
        transition=[[0.95, 0.05, 0.0], [0.1, 0.9, 0.0], [0.3, 0.0, 0.7]],
        guards=[
            si.Guard(0, 1, {"state0[t-1]": 1.0, "state1[t-1]": -0.5}, 0.4, width),
            si.Guard(None, 2, {"state1[t-1]": -1.0, "u[t-2]": 0.3}, 0.6, width),
        ],
        marginal_transition=np.full((3, 3), 1 / 3) * [[1, 1, 1], [1, 1, 1], [1.5, 0, 1.5]],
    )


class BootstrapResult(NamedTuple):
    log_likelihoods: np.ndarray
    filtered_probs: np.ndarray
    smoothed_probs: np.ndarray
    smoothed_states: np.ndarray


def run_bootstrap_filter(model, y, u, particle_count, smoothing_lag=0):
    """Filter scalar `y` and `u` by sampling states and modes. Smooth with a fixed lag."""
    generator, n_modes = np.random.default_rng(0), model.n_modes
    A, B, C, R = (matrix.numpy() for matrix in (model.A, model.B, model.C, model.R))
    roots, offsets = np.linalg.cholesky(model.Q.numpy()), model.state_offset.numpy()
    z = generator.standard_normal((particle_count, model.n_states))
    modes = generator.integers(n_modes, size=particle_count)
    result = BootstrapResult(
        np.zeros(len(y)), *np.zeros((2, len(y), n_modes)), np.zeros((len(y), model.n_states))
    )
    history = []
    for t in range(len(y)):
        if t:
            modes = _draw_modes(model, modes, z, u[t - 2] if t > 1 else np.nan, generator)
            noise = generator.standard_normal(z.shape)
            z = np.einsum("ijk,ik->ij", A[modes], z) + np.einsum("ijk,ik->ij", roots[modes], noise)
            z += B[modes, :, 0] * u[t - 1] + offsets[modes]
        variance = R[modes, 0, 0]
        weights = np.exp(-((y[t] - (C[modes, 0] * z).sum(1)) ** 2) / (2 * variance))
        weights /= np.sqrt(2 * np.pi * variance)
        result.log_likelihoods[t] = np.log(weights.mean())
        weights /= weights.sum()
        result.filtered_probs[t] = np.bincount(modes, weights, n_modes)
        positions = (generator.random() + np.arange(particle_count)) / particle_count
        parents = np.searchsorted(weights.cumsum(), positions).clip(max=particle_count - 1)
        history = [(s[parents], x[parents]) for s, x in [(modes, z), *history[:smoothing_lag]]]
        modes, z = history[0]
        for lag, (s, x) in enumerate(history):
            result.smoothed_probs[t - lag] = np.bincount(s, minlength=n_modes) / particle_count
            result.smoothed_states[t - lag] = x.mean(0)
    return result


def _draw_modes(model, sources, z, lagged_input, generator):
    features = {f"state{i}[t-1]": column for i, column in enumerate(z.T)} | {"u[t-2]": lagged_input}
    is_missing = np.isnan(lagged_input) and "u[t-2]" in model.transitions.feature_names
    base = model.transitions.marginal_transition if is_missing else model.transition.numpy()
    modes = (generator.random((len(z), 1)) > base.cumsum(1)[sources, :-1]).sum(1)
    for guard in [] if is_missing else reversed(model.guards):
        excess = sum(w * features[term] for term, w in guard.coefficients.items()) - guard.threshold
        prob = expit(excess / guard.width) if guard.width else excess > 0
        applies = True if guard.source is None else sources == guard.source
        modes = np.where(applies & (generator.random(len(z)) < prob), guard.target, modes)
    return modes
