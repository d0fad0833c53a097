"""Speed of models in Pyro syntax, as ratios to peers that run in the same process.

    OMP_NUM_THREADS=1 python experiments/benchmarks/custom.py

Times are processor time, warm, in float64, on one thread. `log_prob` is timed at T = 1e5.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from state_space import build_statsmodels_smoother

import switchid as si

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2] / "models"))
import damper
from support.problems import make_sticky_transition, simulate_random_state_space
from support.timing import FIRST_SEED, measure_median_seconds

EMISSIONS = {
    "Gaussian levels": lambda a, scale, past: dist.Normal(a, scale),
    "Gaussian AR(1)": lambda a, scale, past: dist.Normal(a * past, scale),
    "Student AR(1)": lambda a, scale, past: dist.StudentT(4.0, a * past, scale),
}


def time_log_prob_gradient(name, n_modes, n_samples=100_000):
    """Both build their distribution on each call, as in a Pyro model, from the same emission."""
    y, transition = (
        torch.randn(n_samples + 1, 1),
        torch.tensor(make_sticky_transition(n_modes, 0.95)),
    )
    start = torch.full((n_modes,), 1 / n_modes)
    values = torch.randn(n_modes), torch.rand(n_modes) + 0.5, transition
    a, scale, P = leaves = [value.requires_grad_() for value in values]

    def emission(past_y, past_u):
        return EMISSIONS[name](a, scale, past_y[..., 0, :])

    def run_ours():
        chain = si.MarkovChain(P, n_samples + 1, initial_probs=start)
        return si.SwitchingRegression(chain, emission, lags=1).log_prob(y)

    def run_peer():
        distribution = EMISSIONS[name](a, scale, y[:-1])
        return dist.DiscreteHMM(start.log(), P.log(), distribution, duration=n_samples).log_prob(
            y[1:, 0]
        )

    torch.testing.assert_close(run_ours(), run_peer())
    own, other = measure_median_seconds(
        *(lambda f=f: torch.autograd.grad(f(), leaves) for f in (run_ours, run_peer)), repeats=15
    )
    return f"log_prob and gradient, {name}, K = {n_modes}", "DiscreteHMM", own, other, 10.0


def time_saem_iteration(n_records=10):
    """The mean over whole fits, so with its part of the curvature and of the stopping rule."""
    elapsed, passes, peer = (
        [],
        [],
        build_statsmodels_smoother(simulate_random_state_space(FIRST_SEED)),
    )
    for _ in range(n_records + 1):
        u, y = damper.simulate(2000)
        times = []
        si.fit(
            damper.damper,
            y,
            u=u,
            init={},
            progress=False,
            callback=lambda *_, times=times: times.append(time.process_time()),
        )
        elapsed.append(np.diff(times))
        passes.append(2 * measure_median_seconds(peer, repeats=20))
    own = np.concatenate(elapsed[1:]).mean()
    return (
        "SAEM iteration of the damper, T = 2000",
        "two statsmodels passes",
        own,
        np.mean(passes[1:]),
        1.0,
    )


def main():
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(FIRST_SEED)
    rows = [time_log_prob_gradient(name, n_modes) for name in EMISSIONS for n_modes in (2, 4, 8)]
    rows.append(time_saem_iteration())
    table = pd.DataFrame(rows, columns=["work", "peer", "seconds", "peer's seconds", "target"])
    table.insert(4, "times faster", table["peer's seconds"] / table["seconds"])
    print(table.to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
