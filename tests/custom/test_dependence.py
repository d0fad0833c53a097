"""A custom model is evaluated on the real inputs, however it depends on them."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import switchid as si
from tests.support.custom_models import (
    ARX,
    FAMILIES,
    arx,
    fit_quietly,
    observe_regression,
    simulate_record,
)

P = [[0.9, 0.1], [0.1, 0.9]]
GAINS = {
    "mean": lambda u: 2.0 if u.mean() > 5 and u.mean() < 20 else 1.0,
    "element": lambda u: 2.0 if 5 < u[0, 0].item() < 20 else 1.0,
    "numpy": lambda u: 2.0 if 5 < np.median(u.numpy()) < 20 else 1.0,
    "length": lambda u: 2.0 if len(u) > 50 else 1.0,
    "guarded": lambda u: 2.0 if len(u) > 50 and u.min() > 5 else 1.0,
}


def make_gain_model(compute_gain):
    def model(u, y=None):
        gain = compute_gain(u) * pyro.param("b", torch.tensor([0.4, 0.6]))
        return observe_regression(
            lambda _, past_u: dist.Normal(gain * past_u[..., 0, :], 0.1), u, y, 0, P
        )

    return model


@pytest.fixture(scope="module", params=GAINS)
def gain_fit(request):
    generator = np.random.default_rng(0)
    u = 10 + generator.standard_normal(100)
    y = np.where(np.arange(100) < 50, 0.8, 1.2) * u + 0.1 * generator.standard_normal(100)
    function = make_gain_model(GAINS[request.param])
    return function, fit_quietly(function, y, u=u, init={}), y, u


def test_fit_uses_the_branch_of_the_real_inputs(gain_fit):
    _, fit, _, u = gain_fit
    standard_error = 0.1 / np.sqrt(np.sum((2 * u[:50]) ** 2))
    np.testing.assert_allclose(fit.params["b"], [0.4, 0.6], atol=4 * standard_error)


@pytest.mark.parametrize("length", [20, 100])
def test_log_likelihood_equals_that_of_pyro(gain_fit, length, pyro_sandbox):
    function, fit, y, u = gain_fit
    y, u = torch.tensor(y[:length, None]), torch.tensor(u[:length, None])
    expected = poutine.trace(poutine.substitute(function, fit.params)).get_trace(u, y)
    assert fit.model.log_likelihood(y, u=u) == pytest.approx(expected.log_prob_sum().item())


def test_stream_is_rejected_if_the_model_depends_on_the_whole_input(gain_fit):
    with pytest.raises(si.InputError, match="whole of u"):
        gain_fit[1].model.stream()


@pytest.mark.parametrize(
    "forward",
    [
        lambda u: u.to(torch.float64),
        lambda u: u[:, 0].unsqueeze(-1),
        lambda u: u.detach().reshape(len(u), u.shape[1]),
        lambda u: u[:, : torch.ones(3).to(u).numel() + u.new_zeros(1).ndim],
    ],
)
def test_views_and_metadata_of_the_inputs_allow_a_stream(forward):
    y, u, _ = simulate_record(ARX, 30)
    model = fit_quietly(lambda u, y: arx(forward(u), y), y, u=u, max_iterations=1).model
    stream = model.stream()
    actual = [stream.update(y_t, u=u_t).prediction for y_t, u_t in zip(y, u)]
    np.testing.assert_allclose(actual, model.filter(y, u=u).prediction)


def test_in_place_operation_on_the_inputs_is_a_dependence():
    y, u, _ = simulate_record(ARX, 30)
    model = fit_quietly(lambda u, y: arx(u.clamp_(min=0), y), y, u=u, max_iterations=1).model
    assert model.log_likelihood(y, u=u) == model.log_likelihood(y, u=u.clip(0))


def logit_model(u, y=None):
    slope, b = pyro.param("slope", torch.tensor(0.1)), pyro.param("b", torch.tensor([1.0, 0.3]))
    logits = 3 * torch.eye(2) + slope * u[:-1, :, None] * torch.tensor([0.0, 1.0])

    def emission(past_y, past_u):
        return dist.Normal(
            torch.tensor([0.8, -0.5]) * past_y[..., 0, :] + b * past_u[..., 1, :], 0.5
        )

    chain = si.MarkovChain(logits=logits, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


def saturated_model(u, y=None):
    return FAMILIES["linear"][0]((pyro.param("gain", torch.tensor(0.3)) * u).tanh(), y)


@pytest.mark.parametrize(
    "function, true_model",
    [*FAMILIES.values(), (logit_model, ARX), (saturated_model, FAMILIES["linear"][1])],
)
def test_absent_samples_equal_missing_samples(function, true_model):
    y, u, _ = simulate_record(true_model, 120)
    y, u = (pd.Series(each, pd.date_range("2020", periods=120)) for each in (y, u))
    is_absent = np.isin(np.arange(120), [30, 31, 32, 80])
    options = {"init": {}, "max_iterations": 5}
    actual = fit_quietly(function, y[~is_absent], u=u[~is_absent], **options)
    expected = fit_quietly(function, y.mask(is_absent), u=u.mask(is_absent), **options)
    assert actual.log_likelihood == expected.log_likelihood and np.isfinite(actual.log_likelihood)
    assert actual.n_scored == (116 if true_model is not ARX else 113)


def test_model_that_handles_missing_inputs_receives_them():
    y, u, _ = simulate_record(ARX, 40)
    u[7] = np.nan
    model = fit_quietly(lambda u, y: arx(u.nan_to_num(5.0), y), y, u=u, max_iterations=2).model
    assert model.log_likelihood(y, u=u) == model.log_likelihood(y, u=np.nan_to_num(u, nan=5.0))
