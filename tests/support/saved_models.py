"""The Pyro models of the custom-model files in `tests/data/model_format_1`.

A custom model's file holds parameter values only, so these definitions must not change.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam

import switchid as si


def regression(u, y=None):
    pole = pyro.param("pole", torch.tensor([0.8, 0.2]))
    gain = pyro.sample("gain", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
    P = pyro.param("P", torch.tensor([[0.9, 0.1], [0.1, 0.9]]), constraint=constraints.simplex)

    def emission(past_y, past_u):
        return dist.StudentT(5.0, pole * past_y[..., 0, :] + gain * past_u[..., 1, :], 0.1)

    chain = si.MarkovChain(P, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


def linear(u, y=None):
    A = pyro.param("A", torch.tensor([[[0.8]], [[0.2]]]))
    B = pyro.param("B", torch.tensor([[[0.5]], [[1.0]]]))
    Q = pyro.param("Q", torch.tensor([[0.02]]), constraint=constraints.positive)
    modes = pyro.sample("modes", si.MarkovChain([[0.95, 0.05], [0.05, 0.95]], duration=len(u)))
    outputs = si.SwitchingLinear(modes, u, A=A, B=B, C=[[1.0]], Q=Q, R=[[0.01]])
    return pyro.sample("y", outputs, obs=y)


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        self.scale = PyroParam(torch.tensor(0.5), constraints.positive)

    def forward(self, u, y=None):
        layer, scale = self.layer, self.scale

        def emission(past_y, past_u):
            return dist.Normal(layer(torch.cat([past_y[..., 0, :], past_u[..., 1, :]], -1)), scale)

        chain = si.MarkovChain([[0.95, 0.05], [0.05, 0.95]], duration=len(u))
        return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


FUNCTIONS = {"custom_regression": regression, "custom_linear": linear, "custom_module": Module()}
