"""Parameter recovery by `si.fit`, and its agreement with `fit_state_space`.

    python experiments/custom_recovery.py [--seeds 20]

For the gallery's damper and valve, it compares each parameter's mean estimate with the true value,
and counts the 95% confidence intervals that contain it. It then fits a model with free matrices by
both functions, with the same priors, from the true matrices plus noise.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from pyro.distributions import constraints
from support.problems import make_sticky_transition, simulate_random_state_space

import switchid as si
from switchid.state_space.m_step import M_STEP

sys.path.insert(0, str(Path(__file__).parents[1] / "models"))
import damper
import valve

FIRST_SEED = 500
# `fit_state_space` regularizes the initial state distribution toward that of the smoothed states,
# which no prior on the parameters expresses. With this many leading outputs missing, that
# distribution does not affect the likelihood.
MISSING_PREFIX_LENGTH = 50
SCORING_PARTICLES = 512


def measure_recovery(module, model, seeds):
    """Return a table with one row per parameter entry of the gallery `model`."""
    truth = {
        f"{name}{list(index) or ''}": entry
        for name, value in module.TRUTH.items()
        for index, entry in np.ndenumerate(np.array(value))
    }
    estimates, standard_errors = [], []
    for seed in seeds:
        pyro.set_rng_seed(seed)
        with pyro.get_param_store().scope():
            u, y = module.simulate()
        fit = si.fit(model, y, u=u, progress=False)
        for results, values in ((estimates, fit.params), (standard_errors, fit.standard_errors)):
            results.append(np.concatenate([values[name].flatten() for name in module.TRUTH]))
    table, errors = pd.DataFrame({"truth": truth}), np.array(estimates) - list(truth.values())
    table["mean"] = np.mean(estimates, 0)
    table["bias, %"] = 100 * errors.mean(0) / table["truth"].abs()
    table["standard deviation"] = errors.std(0, ddof=1)
    table["standard error"] = np.mean(standard_errors, 0)
    table["z of mean"] = errors.mean(0) / table["standard deviation"] * np.sqrt(len(seeds))
    table["coverage"] = (abs(errors) < 1.96 * np.array(standard_errors)).mean(0)
    return table


def compute_shrinkage_log_prior(covs):
    """Return the log prior that `fit_state_space` puts on (K, n, n) covariances."""
    harmonic_mean = torch.linalg.inv(torch.linalg.inv(covs).mean(0))
    log_ratio = (torch.logdet(covs) - torch.logdet(harmonic_mean)).sum()
    count, size, _ = covs.shape
    threshold = 1 + (count - 1) * size * (size + 1) / 4
    divergence = M_STEP.shrinkage_weight / 2 * log_ratio
    excess = (divergence / threshold).clamp(min=1.0)
    return -divergence.clamp(max=threshold) - threshold * excess.log()


def build_free_model(init, with_priors=True):
    """Return a Pyro model whose parameters are the matrices of the `StateSpaceModel` `init`."""

    def model(u, y=None):
        matrices = {"initial_mean": init.initial_mean, "initial_cov": init.initial_cov}
        for name in (*"ABCD", "state_offset", "output_offset"):
            matrices[name] = pyro.param(name, getattr(init, name))
        for name in "QR":
            covs = pyro.param(name, getattr(init, name), constraint=constraints.positive_definite)
            matrices[name] = covs
            if with_priors:
                pyro.factor(f"{name}_prior", compute_shrinkage_log_prior(covs))
        P = pyro.param("P", init.transition, constraint=constraints.simplex)
        modes = pyro.sample("modes", si.MarkovChain(P, duration=len(u)))
        return pyro.sample("y", si.SwitchingLinear(modes, u, **matrices), obs=y)

    return model


def simulate_comparison_problem(seed, sample_count=2000, n_modes=3, n_states=2):
    """Return a random problem, and its true model plus noise as the initial estimate."""
    problem = simulate_random_state_space(seed, sample_count, n_modes, n_states)
    problem.y[:MISSING_PREFIX_LENGTH] = np.nan
    rng = np.random.default_rng(seed)
    true = {name: getattr(problem.model, name).numpy() for name in "ABCD"}
    init = si.StateSpaceModel(
        **{name: value + 0.1 * rng.standard_normal(value.shape) for name, value in true.items()},
        Q=0.2 * np.eye(n_states),
        R=[[0.2]],
        transition=make_sticky_transition(n_modes, 0.8),
    )
    return problem, init


def compare_fits(problem, init):
    """Return the log-likelihoods that both functions reach, and that of the true model.

    "standard_error" combines the Monte Carlo errors that the two fits give in `stop_reason`.
    """
    y, u = problem.y, problem.u
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):  # the basis is free
        fits = {
            "fit": si.fit(build_free_model(init), y, u=u, init={}, progress=False),
            "fit_state_space": si.fit_state_space(y, u=u, init=init, shared=[], progress=False),
        }
    models = {name: fit.model for name, fit in fits.items()} | {"truth": problem.model}
    errors = [fit._selection.estimate.likelihood_error for fit in fits.values()]
    return {
        name: model.log_likelihood(y, u=u, n_particles=SCORING_PARTICLES)
        for name, model in models.items()
    } | {"standard_error": np.hypot(*errors)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds)
    torch.set_default_dtype(torch.float64)
    for module, model in ((damper, damper.damper), (valve, valve.valve)):
        table = measure_recovery(module, model, seeds)
        print(model.__name__, table.round(4).to_string(), "", sep="\n")
    table = pd.DataFrame([compare_fits(*simulate_comparison_problem(s)) for s in seeds], seeds)
    table["difference"] = differences = table["fit"] - table["fit_state_space"]
    print(table.round(2).to_string(), differences.describe().round(2).to_string(), sep="\n")
    agreement_count = (differences.abs() < 2 * table["standard_error"]).sum()
    print(f"{agreement_count} of {len(table)} pairs are within two standard errors")
    print(f"mean difference {differences.mean():.2f}, standard error {differences.sem():.2f}")


if __name__ == "__main__":
    main()
