"""A saturating valve with a pole and a gain per mode, and heavy-tailed noise.

    y[t] = a[mode] * y[t-1] + tanh(gain[mode] * u[t-1]) + Student noise

The gains have a prior, so the fit returns the maximum a posteriori estimate.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions import constraints

import switchid as si

TRUTH = {"a": [-0.3, 0.7], "gain": [0.6, 2.0], "P": [[0.97, 0.03], [0.05, 0.95]]}


def valve(u, y=None):
    a = pyro.param("a", torch.tensor([-0.5, 0.5]))
    gain = pyro.sample("gain", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
    P = pyro.param("P", torch.tensor([[0.9, 0.1], [0.1, 0.9]]), constraint=constraints.simplex)

    def emission(past_y, past_u):
        return dist.StudentT(4.0, a * past_y[..., 0, :] + torch.tanh(gain * past_u[..., 1, :]), 0.1)

    chain = si.MarkovChain(P, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


def simulate(sample_count=2000):
    u = torch.randn(sample_count, 1)
    truth = {name: torch.tensor(value) for name, value in TRUTH.items()}
    gain = truth.pop("gain")
    return u, poutine.condition(poutine.substitute(valve, truth), {"gain": gain})(u)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    u, y = simulate()
    fit = si.fit(valve, y, u=u)
    print(fit.summary(standard_errors=True))
