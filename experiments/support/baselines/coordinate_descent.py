"""Plain coordinate descent on the cost (3) of Bianchi et al. (2020), their baseline [4].

Each run is initialized with a random mode sequence, and the run with the lowest cost is kept.
"""

import numba
import numpy as np

_TOLERANCE = 1e-8


@numba.njit
def decode_viterbi(losses, costs):
    """The cheapest path and its cost, for (T, K) `losses` and (K, K) `costs` from i to j."""
    n_samples, n_modes = losses.shape
    totals, origins = losses.copy(), np.zeros((n_samples, n_modes), np.int64)
    for t in range(1, n_samples):
        for j in range(n_modes):
            least = np.inf
            for i in range(n_modes):
                if totals[t - 1, i] + costs[i, j] < least:
                    least, origins[t, j] = totals[t - 1, i] + costs[i, j], i
            totals[t, j] += least
    path = np.empty(n_samples, np.int64)
    path[-1] = totals[-1].argmin()
    for t in range(n_samples - 1, 0, -1):
        path[t - 1] = origins[t, path[t]]
    return path, totals[-1, path[-1]]


def run_descent(x, y, modes, costs, ridge):
    """The cost and the (T,) modes at which descent from `modes` ends."""
    before = np.inf
    while True:
        weighted = x.T * (modes == np.arange(len(costs))[:, None, None])
        normal = weighted @ x + ridge * np.eye(x.shape[1])
        weights = np.linalg.solve(normal, weighted @ y[:, None])[..., 0]
        modes, cost = decode_viterbi((y[:, None] - x @ weights.T) ** 2, costs)
        cost += ridge * (weights**2).sum()
        if before - cost <= _TOLERANCE:
            return cost, modes
        before = cost


def fit_model(x, y, n_modes, tau, switch_probability, rng, n_starts, ridge=1e-2):
    """The cost and the (T,) modes of outputs `y` on the (T, n) regressors `x`."""
    stay = 1 - (n_modes - 1) * switch_probability
    costs = -tau * np.log(np.where(np.eye(n_modes), stay, switch_probability))
    starts = rng.integers(n_modes, size=(n_starts, len(y)))
    return min((run_descent(x, y, modes, costs, ridge) for modes in starts), key=lambda end: end[0])
