"""The posterior of a room's thermal parameters and of its window's state, from a short record.

    temperature[t] = exp(-loss[mode]) * temperature[t-1] + heating * u[t-1] + noise

`si.fit` finds the posterior mode. From there, `si.CPFAS` samples the mode sequence and alternates
with NUTS on the parameters.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer.autoguide import init_to_value

import switchid as si

TRUTH = {"loss": [0.05, 0.4], "heating": 0.8}
P = [[0.97, 0.03], [0.06, 0.94]]


def room(u, y=None):
    loss = pyro.sample("loss", dist.LogNormal(torch.tensor([0.1, 0.5]).log(), 0.7).to_event(1))
    heating = pyro.sample("heating", dist.LogNormal(0.0, 1.0))
    A, B = torch.exp(-loss).reshape(2, 1, 1), heating.reshape(1, 1)
    modes = pyro.sample("modes", si.MarkovChain(P, duration=len(u)))
    outputs = si.SwitchingLinear(modes, u, A=A, B=B, C=[[1.0]], Q=[[0.01]], R=[[0.09]])
    return pyro.sample("y", outputs, obs=y)


def simulate(sample_count=200):
    u = (torch.rand(sample_count, 1) < 0.5).float()
    truth = {name: torch.tensor(value) for name, value in TRUTH.items()}
    return u, poutine.condition(room, truth)(u)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    u, y = simulate()
    fit = si.fit(room, y, u=u)
    kernel = si.CPFAS(room, init_strategy=init_to_value(values=fit.params))
    mcmc = MCMC(kernel, num_samples=100, warmup_steps=50)
    mcmc.run(u, y)
    samples = mcmc.get_samples()
    for name in TRUTH:
        print(name, "mean", samples[name].mean(0), "standard deviation", samples[name].std(0))
    print(f"The window was open {samples['modes'].mean():.0%} of the time")
