"""A maneuvering target that flies straight or turns either way, tracked by a noisy radar.

The state is (east, north, east velocity, north velocity). The turn rate and both noise levels are
unknown. White acceleration noise gives a singular Q, and the zeros in P forbid a direct transition
between the two turn_rates. There is no input, so u has no columns.
"""

import pyro
import torch
from pyro import poutine
from pyro.distributions import constraints

import switchid as si

TRUTH = {"turn_rate": 0.15, "gusts": 0.1, "radar_noise": 1.0}
TRANSITION = [[0.96, 0.02, 0.02], [0.08, 0.92, 0.0], [0.08, 0.0, 0.92]]


def target(u, y=None):
    turn_rate = pyro.param("turn_rate", torch.tensor(0.3), constraint=constraints.positive)
    gusts = pyro.param("gusts", torch.tensor(0.5), constraint=constraints.positive)
    noise = pyro.param("radar_noise", torch.tensor(3.0), constraint=constraints.positive)
    P = pyro.param("P", torch.tensor(TRANSITION), constraint=constraints.simplex)

    turn_rates = turn_rate * torch.tensor([0.0, 1.0, -1.0])
    continuous = torch.zeros(3, 4, 4)
    continuous[:, 0, 2] = continuous[:, 1, 3] = 1.0
    continuous[:, 2, 3], continuous[:, 3, 2] = -turn_rates, turn_rates
    noise_gain = gusts * torch.cat([0.5 * torch.eye(2), torch.eye(2)])

    modes = pyro.sample("modes", si.MarkovChain(P, duration=len(u)))
    outputs = si.SwitchingLinear(
        modes,
        A=torch.linalg.matrix_exp(continuous),
        C=torch.eye(2, 4),
        Q=noise_gain @ noise_gain.T,
        R=noise**2 * torch.eye(2),
        initial_mean=torch.tensor([0.0, 0.0, 10.0, 0.0]),
    )
    return pyro.sample("y", outputs, obs=y)


def simulate(sample_count=500):
    u = torch.empty(sample_count, 0)
    truth = {name: torch.tensor(value) for name, value in (TRUTH | {"P": TRANSITION}).items()}
    return u, poutine.substitute(target, truth)(u)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    _, y = simulate()
    fit = si.fit(target, y)
    print(fit.summary(standard_errors=True))
    tracker = fit.model.stream()
    for position in y:
        estimate = tracker.update(position)
    print("Last state:", estimate.states, "Mode probabilities:", estimate.mode_probs)
