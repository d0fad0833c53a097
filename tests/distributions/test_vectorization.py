"""Vectorized draws against sequential ones. These also cover the use of Pyro's handler stack."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import switchid as si

pytestmark = pytest.mark.usefixtures("pyro_sandbox")

P = [[0.8, 0.2], [0.3, 0.7]]
SAMPLE_COUNT = 200


def sample_regression(slope, compute_scale, y):
    def emission(past_y, past_u):
        return dist.Normal(slope * past_y[..., 0, :], compute_scale())

    outputs = si.SwitchingRegression(si.MarkovChain(P, SAMPLE_COUNT), emission, lags=1)
    return pyro.sample("y", outputs, obs=y)


def sample_linear(R, y):
    modes = pyro.sample("modes", si.MarkovChain(P, SAMPLE_COUNT))
    A = torch.tensor([[[0.1]], [[-0.1]]])
    outputs = si.SwitchingLinear(modes, A=A, C=[[1e-4]], Q=[[1.0]], R=R)
    return pyro.sample("y", outputs, obs=y)


def sample_noise():
    return pyro.sample("noise", dist.LogNormal(0.0, 1.0))


def scalar_model(y=None):
    noise = sample_noise()
    return sample_regression(torch.tensor([0.1, -0.1]), lambda: noise, y)


def explicit_axis_model(y=None):
    noise = sample_noise()
    return sample_regression(torch.tensor([0.1, -0.1]), lambda: noise[..., None], y)


def derived_model(y=None):
    variance = sample_noise() ** 2
    return sample_regression(torch.tensor([0.1, -0.1]), lambda: variance.sqrt(), y)


def nested_plate_model(y=None):
    noise = sample_noise()
    with pyro.plate("mode", 2):
        slope = pyro.sample("slope", dist.Uniform(-0.1, 0.1))
    return sample_regression(slope, lambda: noise, y)


def linear_derived_model(y=None):
    return sample_linear(sample_noise()[..., None, None] ** 2, y)


def linear_explicit_axis_model(y=None):
    return sample_linear(sample_noise()[..., None, None, None] ** 2, y)


def linear_view_model(y=None):
    return sample_linear(pyro.sample("variance", dist.LogNormal(0.0, 1.0))[..., None, None], y)


REGRESSION_MODELS = [scalar_model, explicit_axis_model, nested_plate_model]
UNAMBIGUOUS_MODELS = [*REGRESSION_MODELS, linear_explicit_axis_model, linear_view_model]
DERIVED_MODELS = [derived_model, linear_derived_model]


@pytest.mark.parametrize(
    ("model", "draw_count"),
    [(model, count) for model in UNAMBIGUOUS_MODELS for count in (1, 2, 3)]
    + [(model, 3) for model in DERIVED_MODELS],
)
def test_parallel_predictive_uses_each_draw(model, draw_count):
    noise = torch.tensor([0.01, 10.0, 1.0][:draw_count])
    draws = {"variance": noise**2} if model is linear_view_model else {"noise": noise}
    y = Predictive(model, draws, parallel=True)()["y"].reshape(draw_count, SAMPLE_COUNT)
    # The relative standard error of a standard deviation is 1 / sqrt(2 T).
    assert (y.std(1) / noise - 1).abs().max() < 4 / (2 * SAMPLE_COUNT) ** 0.5


@pytest.mark.parametrize("model", DERIVED_MODELS)
def test_ambiguous_draw_axis_is_rejected(model):
    with pytest.raises(si.InputError, match="mode axis or the 2 vectorized draws"):
        Predictive(model, {"noise": torch.tensor([0.01, 10.0])}, parallel=True)()


@pytest.mark.parametrize("draw_count", [2, 3])
@pytest.mark.parametrize("model", REGRESSION_MODELS)
def test_vectorized_particles_equal_sequential_evaluations(model, draw_count):
    y, guide = torch.randn(SAMPLE_COUNT, 1), AutoNormal(model, init_scale=1.0)
    guide(y)
    elbo = Trace_ELBO(num_particles=draw_count, vectorize_particles=True)
    trace, _ = next(elbo._get_traces(model, guide, (y,), {}))
    latent = {name: trace.nodes[name]["value"] for name in ("noise", "slope") if name in trace}
    for index in range(draw_count):
        values = {name: value[index].squeeze() for name, value in latent.items()}
        site = poutine.trace(poutine.condition(model, values)).get_trace(y).nodes["y"]
        actual = trace.nodes["y"]["log_prob"].reshape(draw_count)[index]
        torch.testing.assert_close(actual, site["fn"].log_prob(y))
