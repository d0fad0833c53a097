"""A drive with Coulomb friction, whose sign is the hidden direction of motion.

    force = mass * acceleration + viscous * velocity + coulomb * sign[mode] + offset + noise

The modes share all parameters. The sign is +1 in mode 0 (forward) and -1 in mode 1 (backward).
The columns of u are the velocity and the acceleration, and y is the force. The chain ignores the
velocity, so the fit warns that the switches depend on it.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import switchid as si

TRUTH = {"mass": 12.0, "viscous": 30.0, "coulomb": 5.0, "offset": -1.0, "noise": 1.5}


def friction(u, y=None):
    mass = pyro.param("mass", torch.tensor(1.0), constraint=constraints.positive)
    viscous = pyro.param("viscous", torch.tensor(1.0), constraint=constraints.positive)
    coulomb = pyro.param("coulomb", torch.tensor(1.0), constraint=constraints.positive)
    offset = pyro.param("offset", torch.tensor(0.0))
    noise = pyro.param("noise", torch.tensor(1.0), constraint=constraints.positive)
    P = pyro.param("P", torch.tensor([[0.99, 0.01], [0.01, 0.99]]), constraint=constraints.simplex)

    def emission(past_y, past_u):
        velocity, acceleration = past_u[..., 0, :].split(1, dim=-1)
        dry_friction = coulomb * torch.tensor([1.0, -1.0])
        return dist.Normal(mass * acceleration + viscous * velocity + dry_friction + offset, noise)

    chain = si.MarkovChain(P, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u), obs=y)


def simulate(sample_count=2000):
    time = 0.01 * torch.arange(sample_count)
    velocity = 0.3 * torch.sin(2 * time) + 0.2 * torch.sin(5 * time)
    acceleration = 0.6 * torch.cos(2 * time) + torch.cos(5 * time)
    mass, viscous, coulomb, offset, noise = TRUTH.values()
    force = mass * acceleration + viscous * velocity + coulomb * velocity.sign() + offset
    return torch.stack([velocity, acceleration], 1), force + noise * torch.randn(sample_count)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    u, y = simulate()
    fit = si.fit(friction, y, u=u)
    print(fit.summary(standard_errors=True))
    print(f"Correct direction: {(fit.modes == (u[:, 0] < 0)).double().mean():.1%} of samples")
