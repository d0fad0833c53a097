"""One small two-mode model of each family, with the output "level" and two named inputs."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import switchid as si
from switchid.core.containers import SignalNames
from switchid.custom.model import CustomModel

OUTPUTS, INPUTS = ("level",), ("pump", "valve")
TRANSITION = [[0.95, 0.05], [0.05, 0.95]]
POLES, GAINS, NOISE_VARIANCE = [0.9, 0.3], [[0.5, -0.2], [1.0, 0.4]], 0.01


def regression(u, y=None):
    poles, gains = (
        pyro.param("poles", torch.tensor(POLES)),
        pyro.param("gains", torch.tensor(GAINS)),
    )

    def emission(past_y, past_u):
        mean = poles * past_y[..., 0, :] + past_u[..., 1, :] @ gains.T
        return dist.Normal(mean, NOISE_VARIANCE**0.5)

    chain = si.MarkovChain(TRANSITION, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


def linear(u, y=None):
    poles, gains = (
        pyro.param("poles", torch.tensor(POLES)),
        pyro.param("gains", torch.tensor(GAINS)),
    )
    modes = pyro.sample("modes", si.MarkovChain(TRANSITION, duration=len(u)))
    matrices = {"C": [[1.0]], "Q": [[NOISE_VARIANCE]], "R": [[1e-4]]}
    outputs = si.SwitchingLinear(modes, u, A=poles[:, None, None], B=gains[:, None], **matrices)
    return pyro.sample("y", outputs, obs=y)


def create_custom_model(function):
    signals = SignalNames(OUTPUTS, True), SignalNames(INPUTS, True)
    return CustomModel(function, {"poles": POLES, "gains": GAINS}, 2, *signals)


MODELS = {
    "narx": si.NarxModel(
        [
            {"level[t-1]": pole, "pump[t-1]": pump, "valve[t-1]": valve}
            for pole, (pump, valve) in zip(POLES, GAINS)
        ],
        NOISE_VARIANCE,
        TRANSITION,
        outputs=OUTPUTS,
        inputs=INPUTS,
    ),
    "state_space": si.StateSpaceModel(
        A=np.reshape(POLES, (2, 1, 1)),
        B=np.reshape(GAINS, (2, 1, 2)),
        C=[[1.0]],
        Q=[[NOISE_VARIANCE]],
        R=[[1e-4]],
        transition=TRANSITION,
        outputs=OUTPUTS,
        inputs=INPUTS,
    ),
    "custom_regression": create_custom_model(regression),
    "custom_linear": create_custom_model(linear),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def simulate_hourly_record(sample_count, seed=0):
    """Return `y` and `u` with an hourly index that has no `freq`."""
    index = pd.DatetimeIndex(pd.date_range("2024", periods=sample_count, freq="h"), freq=None)
    u = pd.DataFrame(np.random.default_rng(seed).standard_normal((sample_count, 2)), index, INPUTS)
    return MODELS["narx"].simulate(u=u, seed=seed).y, u
