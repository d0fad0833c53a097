"""Reference results for jump Markov linear models, from dense Gaussians and enumeration."""

from itertools import product
from types import SimpleNamespace

import numpy as np
from scipy.linalg import block_diag
from scipy.special import logsumexp
from scipy.stats import multivariate_normal


def sample_matrices(rng, n_modes=2, n=2, m=1, p=1, rank=None):
    """Draw keywords of `SwitchingLinear`, with enough noise that the modes stay uncertain."""

    def sample_covs(count, size, rank):
        roots = rng.standard_normal((count, size, rank))
        return 0.5 * roots @ roots.swapaxes(1, 2)

    return {
        "A": 0.8 * rng.standard_normal((n_modes, n, n)) / np.sqrt(n),
        "B": 0.5 * rng.standard_normal((n_modes, n, m)),
        "C": rng.standard_normal((n_modes, p, n)),
        "D": 0.5 * rng.standard_normal((n_modes, p, m)),
        "Q": 0.3 * sample_covs(n_modes, n, n if rank is None else rank),
        "R": 0.2 * sample_covs(n_modes, p, p) + 0.2 * np.eye(p),
        "state_offset": 0.3 * rng.standard_normal((n_modes, n)),
        "output_offset": 0.3 * rng.standard_normal((n_modes, p)),
        "initial_mean": rng.standard_normal(n),
        "initial_cov": sample_covs(1, n, n + 1)[0],
    }


def compute_dense_posterior(matrices, path, y, u):
    """Condition the joint Gaussian of all states and outputs on the observed outputs."""
    M, count, n = SimpleNamespace(**matrices), len(path), matrices["A"].shape[-1]
    recursion, forcing = np.eye(count * n), [M.initial_mean]
    for t in range(1, count):
        recursion[t * n : (t + 1) * n, (t - 1) * n : t * n] = -M.A[path[t]]
        forcing.append(M.B[path[t]] @ u[t - 1] + M.state_offset[path[t]])
    response = np.linalg.inv(recursion)
    mean = response @ np.concatenate(forcing)
    cov = response @ block_diag(M.initial_cov, *M.Q[path[1:]]) @ response.T
    C = block_diag(*M.C[path])
    y_mean = C @ mean + (np.einsum("tpm,tm->tp", M.D[path], u) + M.output_offset[path]).ravel()
    y_cov = C @ cov @ C.T + block_diag(*M.R[path])
    observed = ~np.isnan(y.ravel())
    residual, residual_cov = (y.ravel() - y_mean)[observed], y_cov[observed][:, observed]
    gain, y_gain = (np.linalg.solve(residual_cov, cross[observed]).T for cross in (C @ cov, y_cov))
    times, p = np.arange(count), y.shape[1]
    log_likelihood = (
        multivariate_normal(cov=residual_cov).logpdf(residual) if observed.any() else 0.0
    )
    return SimpleNamespace(
        log_likelihood=log_likelihood,
        states=(mean + gain @ residual).reshape(count, n),
        state_covs=(cov - gain @ (C @ cov)[observed]).reshape(count, n, count, n)[times, :, times],
        y=(y_mean + y_gain @ residual).reshape(count, p),
        y_covs=(y_cov - y_gain @ y_cov[observed]).reshape(count, p, count, p)[times, :, times],
    )


def enumerate_paths(matrices, chain, y, u, compute_posterior=compute_dense_posterior):
    """Compute the exact posterior as a mixture over all paths. Missing outputs are predicted."""
    count, n_modes = len(y), len(chain.log_initial)
    paths = np.array(list(product(range(n_modes), repeat=count)))
    log_transition = np.broadcast_to(chain.log_transition, (count, n_modes, n_modes))
    log_prior = log_transition[np.arange(1, count), paths[:, :-1], paths[:, 1:]].sum(1)
    log_prior += chain.log_initial[paths[:, 0]]
    components = [compute_posterior(matrices, path, y, u) for path in paths]
    log_joint = log_prior + [component.log_likelihood for component in components]
    probs = np.exp(log_joint - logsumexp(log_joint))

    def compute_mixture_moments(*names):
        means, covs = (np.array([getattr(part, name) for part in components]) for name in names)
        deviations = means - np.tensordot(probs, means, 1)
        second_moments = covs + deviations[..., :, None] * deviations[..., None, :]
        return np.tensordot(probs, means, 1), np.tensordot(probs, second_moments, 1)

    result = SimpleNamespace(paths=paths, probs=probs, log_likelihood=logsumexp(log_joint))
    result.mode_probs = np.tensordot(probs, np.eye(n_modes)[paths], 1)
    result.states, result.state_covs = compute_mixture_moments("states", "state_covs")
    result.y, result.y_covs = compute_mixture_moments("y", "y_covs")
    return result
