"""A mass-spring-damper whose damper jams intermittently. Only the position is measured.

    acceleration = force - stiffness * position - damping[mode] * velocity

The damping depends on the mode, the stiffness is shared, and the noise covariances are fixed.
"""

import pyro
import torch
from pyro import poutine
from pyro.distributions import constraints

import switchid as si

DT = 0.1  # seconds between samples
C = torch.tensor([[1.0, 0.0]], dtype=torch.float64)
Q = torch.tensor([[1e-6, 0.0], [0.0, 1e-3]], dtype=torch.float64)
R = torch.tensor([[1e-4]], dtype=torch.float64)
TRUTH = {"damping": [0.5, 3.0], "stiffness": 6.0, "P": [[0.98, 0.02], [0.04, 0.96]]}


def discretize_system(damping, stiffness):
    """Return each mode's A and B, for a zero-order hold on the force."""
    # The continuous-time matrix of the augmented state (position, velocity, force).
    continuous = torch.zeros(*damping.shape, 3, 3, dtype=torch.float64)
    continuous[..., 0, 1] = continuous[..., 1, 2] = 1.0
    continuous[..., 1, 0], continuous[..., 1, 1] = -stiffness, -damping
    discrete = torch.linalg.matrix_exp(DT * continuous)
    return discrete[..., :2, :2], discrete[..., :2, 2:]


def damper(u, y=None):
    damping = pyro.param("damping", torch.tensor([0.3, 4.0]), constraint=constraints.positive)
    stiffness = pyro.param("stiffness", torch.tensor(4.0), constraint=constraints.positive)
    P = pyro.param("P", torch.tensor([[0.9, 0.1], [0.1, 0.9]]), constraint=constraints.simplex)
    A, B = discretize_system(damping, stiffness)
    modes = pyro.sample("modes", si.MarkovChain(P, duration=len(u)))
    return pyro.sample("y", si.SwitchingLinear(modes, u, A=A, B=B, C=C, Q=Q, R=R), obs=y)


def simulate(sample_count=2000):
    u = 5 * torch.randn(sample_count, 1)
    truth = {name: torch.tensor(value) for name, value in TRUTH.items()}
    return u, poutine.substitute(damper, truth)(u)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    u, y = simulate()
    fit = si.fit(damper, y, u=u)
    print(fit.summary(standard_errors=True))
    print("Poles:", *fit.model.poles(), sep="\n")
