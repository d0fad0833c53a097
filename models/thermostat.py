"""A room with a thermostat, whose switching temperatures are parameters.

    y[t] = y[t-1] + loss * (outside - y[t-1]) + heating * [mode is 1] + noise

The heater switches on below `low` and off above `high`. There is no input.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions import constraints

import switchid as si

OUTSIDE = 10.0
# The logistic scale, in degrees, of the temperature at which the thermostat switches.
WIDTH = 0.05
TRUTH = {"low": 19.0, "high": 21.0, "loss": 0.01, "heating": 0.25, "noise": 0.02}


def thermostat(u, y=None):
    low = pyro.param("low", torch.tensor(18.0))
    high = pyro.param("high", torch.tensor(22.0))
    loss = pyro.param("loss", torch.tensor(0.02), constraint=constraints.unit_interval)
    heating = pyro.param("heating", torch.tensor(0.5), constraint=constraints.positive)
    noise = pyro.param("noise", torch.tensor(0.1), constraint=constraints.positive)

    def logits(past_y, past_u):
        temperature = past_y[..., 0, 0]
        switch_logits = torch.stack([low - temperature, temperature - high], -1) / WIDTH
        return switch_logits[..., None] * (1 - torch.eye(2))

    def emission(past_y, past_u):
        temperature = past_y[..., 0, :]
        power = heating * torch.tensor([0.0, 1.0])
        return dist.Normal(temperature + loss * (OUTSIDE - temperature) + power, noise)

    chain = si.GuardedChain(logits, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


def simulate(sample_count=1000):
    u = torch.empty(sample_count, 0)
    truth = {name: torch.tensor(value) for name, value in TRUTH.items()}
    return u, poutine.substitute(thermostat, truth)(u)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    _, y = simulate()
    fit = si.fit(thermostat, y)
    print(fit.summary(standard_errors=True))
    run = fit.model.simulate(steps=500, history=(y, None)).y
    print(f"A simulation stays between {run.min():.1f} and {run.max():.1f} degrees.")
