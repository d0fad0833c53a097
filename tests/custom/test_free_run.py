"""The free run of custom models, against the mean of affine modes and the compiled recursion."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import switchid as si
from switchid.core.containers import SignalNames
from switchid.custom.model import CustomModel
from tests.support.families import create_custom_model, linear, regression

U = np.random.default_rng(0).normal(size=(16, 2))


@pytest.mark.parametrize("function", [regression, linear])
def test_free_run_equals_the_mean_of_the_draws(function):
    model, draw_count = create_custom_model(function), 20_000
    y = model.simulate(u=U[:10]).y
    draws = model.forecast(y, u=U[:10], future_u=U[10:], n_samples=draw_count).samples
    errors = model.predict_free_run(U[10:], history=(y, U[:10])) - draws.mean(0)
    assert (np.abs(errors) < 4 * draws.std(0) / np.sqrt(draw_count)).all()


@pytest.mark.parametrize("function", [regression, linear])
def test_gradient_equals_finite_differences(function):
    u = torch.tensor(U[:5], requires_grad=True)
    assert torch.autograd.gradcheck(create_custom_model(function).predict_free_run, u)


@pytest.mark.parametrize("slopes", [[[0.0, 2.0], [0.0, -1.0]], [[0.0, 2.0], [0.0, 2.0]]])
def test_guarded_chain_equals_the_same_narx_model(slopes):
    def guarded(u, y=None):
        def compute_logits(past_y, past_u):
            return past_y.new_tensor(slopes) * past_y[..., 0, 0, None, None]

        def emission(past_y, past_u):
            gains = past_y.new_tensor([0.8, -0.5])
            return dist.Normal(gains * past_y[..., 1, :] + past_u[..., 0, :], 0.5)

        chain = si.GuardedChain(compute_logits, duration=len(u))
        return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=2), obs=y)

    custom = CustomModel(guarded, {}, 2, SignalNames(("y",)), SignalNames(("u",)))
    equations = [{"y[t-2]": gain, "u[t]": 1.0} for gain in (0.8, -0.5)]
    narx = si.NarxModel(equations, 0.25, np.full((2, 2), 0.5), switch_weights={"y[t-1]": slopes})
    u, history = torch.tensor(U[:, 0], requires_grad=True), (U[:, 1], U[::-1, 0])
    runs = [model.predict_free_run(u, history=history) for model in (custom, narx)]
    torch.testing.assert_close(*runs)
    torch.testing.assert_close(*(torch.autograd.grad(run.square().sum(), u) for run in runs))


def test_export_is_rejected():
    with pytest.raises(si.InputError, match="Only NARX and state-space"):
        create_custom_model(regression).to_pwa()
