"""One small neural network per mode, for dynamics of unknown form.

    y[t] = network[mode](y[t-1], u[t-1]) + noise

A quadratic penalty regularizes the weights. The fit does not modify the module: the estimated
weights are in `fit.params`, and `fit.model` uses them.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam
from torch import nn

import switchid as si

TRUTH = {"noise": 0.1}


class Neural(PyroModule):
    def __init__(self, n_modes=2, width=5):
        super().__init__()
        self.networks = nn.ModuleList(
            nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1))
            for _ in range(n_modes)
        )
        self.noise = PyroParam(torch.tensor(1.0), constraints.positive)
        self.P = PyroParam((3 * torch.eye(n_modes)).softmax(-1), constraints.simplex)

    def forward(self, u, y=None):
        networks, noise = self.networks, self.noise
        pyro.factor("penalty", -sum(weight.square().sum() for weight in networks.parameters()) / 8)

        def emission(past_y, past_u):
            features = torch.cat([past_y[..., 0, :], past_u[..., 1, :]], -1)
            return dist.Normal(torch.cat([network(features) for network in networks], -1), noise)

        chain = si.MarkovChain(self.P, duration=len(u))
        return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


def simulate(sample_count=600):
    def emission(past_y, past_u):
        y, u = past_y[..., 0, :], past_u[..., 1, :]
        means = torch.cat([0.5 * y + torch.sin(2 * u), u**2 - torch.tanh(y) - 0.5], -1)
        return dist.Normal(means, TRUTH["noise"])

    u, chain = (
        3 * torch.rand(sample_count, 1) - 1.5,
        si.MarkovChain([[0.97, 0.03], [0.03, 0.97]], sample_count),
    )
    return u, si.SwitchingRegression(chain, emission, u, lags=1).sample()


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    u, y = simulate()
    fit = si.fit(Neural(), y, u=u)
    u, y = simulate()
    error = fit.model.filter(y, u=u).residuals[1:].abs().median()
    print(f"Noise level {fit.params['noise']:.3f}; median one-step error on new data {error:.3f}")
