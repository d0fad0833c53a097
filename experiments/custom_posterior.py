"""NUTS and CPFAS on models in Pyro syntax, against posteriors computed on a grid.

    python experiments/custom_posterior.py [--samples 2000]

The grids use none of the library: a plain forward pass for the valve, and a plain Kalman filter
along every mode sequence for the damper. `z` is the error of a mean over its Monte Carlo error.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size
from scipy import stats
from scipy.special import softmax

import switchid as si

sys.path.insert(0, str(Path(__file__).parents[1] / "models"))
import damper
from valve import valve

P = np.array([[0.8, 0.2], [0.2, 0.8]])
NOMINAL_DAMPING, PRIOR_MEDIANS, PRIOR_SCALE = 0.5, (3.0, 5.0), 0.5


def damper_with_priors(u, y=None):
    jammed = pyro.sample("jammed", dist.LogNormal(np.log(PRIOR_MEDIANS[0]), PRIOR_SCALE))
    stiffness = pyro.sample("stiffness", dist.LogNormal(np.log(PRIOR_MEDIANS[1]), PRIOR_SCALE))
    A, B = damper.discretize_system(torch.stack([torch.tensor(NOMINAL_DAMPING), jammed]), stiffness)
    modes = pyro.sample("modes", si.MarkovChain(P, duration=len(u)))
    outputs = si.SwitchingLinear(modes, u, A=A, B=B, C=damper.C, Q=10 * damper.Q, R=damper.R)
    return pyro.sample("y", outputs, obs=y)


def build_log_normal_grid(medians, scale, size):
    """(size^2, 2) points, evenly spaced in the logarithms, and their log prior weights."""
    scores = np.array(list(product(np.linspace(-4.5, 4.5, size), repeat=2)))
    return np.array(medians) * np.exp(scale * scores), -0.5 * (scores**2).sum(1)


def compute_valve_posterior(u, y, size):
    gains, log_weights = build_log_normal_grid((1.0, 1.0), 1.0, size)
    probs = np.full(gains.shape, 0.5)
    for t in range(1, len(y)):
        means = np.array([-0.5, 0.5]) * y[t - 1] + np.tanh(gains * u[t - 1])
        probs = probs @ [[0.9, 0.1], [0.1, 0.9]] * stats.t.pdf(y[t], 4, means, 0.1)
        log_weights += np.log(probs.sum(1))
        probs /= probs.sum(1, keepdims=True)
    return gains, softmax(log_weights)


def compute_damper_posterior(u, y, size):
    """The points, their probabilities, and each row's probability of the jammed mode."""
    points, log_prior = build_log_normal_grid(PRIOR_MEDIANS, PRIOR_SCALE, size)
    damping = np.stack([np.full(len(points), NOMINAL_DAMPING), points[:, 0]], 1)
    A, B = map(
        np.asarray, damper.discretize_system(torch.tensor(damping), torch.tensor(points[:, 1:]))
    )
    paths = np.array(list(product((0, 1), repeat=len(y))))
    log_joint = np.empty((len(paths), len(points)))
    for total, path in zip(log_joint, paths):
        total[:] = log_prior + np.log(P[path[:-1], path[1:]]).sum()
        mean, cov = np.zeros((len(points), 2, 1)), np.tile(np.eye(2), (len(points), 1, 1))
        for t, mode in enumerate(path):
            if t:
                mean = A[:, mode] @ mean + B[:, mode] * u[t - 1]
                cov = A[:, mode] @ cov @ A[:, mode].mT + 10 * damper.Q.numpy()
            error, variance = y[t] - mean[:, :1], cov[:, :1, :1] + damper.R.item()
            total -= 0.5 * (error**2 / variance + np.log(variance))[:, 0, 0]
            gain = cov[:, :, :1] / variance
            mean, cov = mean + gain * error, cov - gain * cov[:, :1]
    weights = softmax(log_joint)
    return points, weights.sum(0), weights.sum(1) @ paths


def run_mcmc(kernel, u, y, n_samples):
    mcmc = MCMC(kernel, n_samples, warmup_steps=max(n_samples // 10, 60), disable_progbar=True)
    mcmc.run(u, y)
    return mcmc.get_samples()


def compare_moments(names, draws, means, deviations):
    """One row for each column of `draws`."""
    effective = effective_sample_size(draws[None]).nan_to_num(1.0).clamp(1, len(draws)).numpy()
    table = {"grid mean": means, "mean": draws.mean(0), "grid spread": deviations}
    table = pd.DataFrame(table | {"spread": draws.std(0), "effective": effective}, names)
    return table.assign(z=(table["mean"] - means) / deviations * np.sqrt(effective))


def compute_moments(points, weights):
    means = weights @ points
    return means, np.sqrt(weights @ (points - means) ** 2)


def check_valve(n_samples, length=30, size=300, kernel=NUTS):
    u = torch.randn(length, 1)
    y = poutine.condition(valve, {"gain": torch.tensor([0.6, 2.0])})(u).detach()
    gains, weights = compute_valve_posterior(u.numpy(), y.numpy(), size)
    draws = run_mcmc(kernel(valve), u, y, n_samples)["gain"].detach().log()
    return compare_moments(
        ["log gain[0]", "log gain[1]"], draws, *compute_moments(np.log(gains), weights)
    )


def check_damper(n_samples, length=10, size=60):
    u = 10 * torch.randn(length, 1)
    truth = {"jammed": torch.tensor(4.0), "stiffness": torch.tensor(7.0)}
    modes = (torch.arange(length) >= length // 2).long()
    y = poutine.condition(damper_with_priors, truth | {"modes": modes})(u)
    points, weights, jammed = compute_damper_posterior(u.numpy(), y.numpy(), size)
    draws = run_mcmc(si.CPFAS(damper_with_priors), u, y, n_samples)
    values = torch.stack([draws[name] for name in truth], 1).log()
    uncertain = np.flatnonzero(abs(jammed - 0.5) < 0.48)
    probs, names = jammed[uncertain], [f"modes[{t}]" for t in uncertain]
    return pd.concat(
        [
            compare_moments(
                [f"log {name}" for name in truth], values, *compute_moments(np.log(points), weights)
            ),
            compare_moments(
                names, draws["modes"][:, uncertain], probs, np.sqrt(probs * (1 - probs))
            ),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    n_samples = parser.parse_args().samples
    torch.set_default_dtype(torch.float64)
    for title, check in (("Valve, NUTS", check_valve), ("Damper, CPFAS with NUTS", check_damper)):
        pyro.set_rng_seed(500)
        print(title, check(n_samples).round(3).to_string(), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
