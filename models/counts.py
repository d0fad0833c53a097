"""Alarm counts of a machine that is normal or overloaded, with input-dependent transitions.

    y[t] ~ Poisson(base[mode] + echo * y[t-1])
    logit P(mode[t] = 1) = bias[mode[t-1]] + slope * u[t-1]

The input u is the load.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions import constraints

import switchid as si

TRUTH = {"base": [1.0, 6.0], "echo": 0.3, "bias": [-3.0, 2.0], "slope": 1.5}


def counts(u, y=None):
    base = pyro.param("base", torch.tensor([2.0, 4.0]), constraint=constraints.positive)
    echo = pyro.param("echo", torch.tensor(0.5), constraint=constraints.unit_interval)
    bias = pyro.param("bias", torch.tensor([-2.0, 2.0]))
    slope = pyro.param("slope", torch.tensor(0.0))

    def emission(past_y, past_u):
        return dist.Poisson(base + echo * past_y[..., 0, :])

    log_odds = bias + slope * u[:-1]  # (T - 1, 2): of mode 1, from each previous mode
    logits = torch.stack([torch.zeros_like(log_odds), log_odds], -1)
    chain = si.MarkovChain(logits=logits, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


def simulate(sample_count=2000):
    u = torch.randn(sample_count, 1)
    truth = {name: torch.tensor(value) for name, value in TRUTH.items()}
    return u, poutine.substitute(counts, truth)(u)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    u, y = simulate()
    fit = si.fit(counts, y, u=u)
    print(fit.summary(standard_errors=True))
    forecast = fit.model.forecast(y, u=u, future_u=torch.full((5, 1), 2.0))
    print("Alarms expected under a heavy load:", forecast.mean[:, 0])
