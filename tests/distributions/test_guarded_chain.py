"""`GuardedChain`, against enumeration and against the same guards in a `NarxModel`."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC
from scipy.special import expit, logsumexp
from scipy.stats import norm

import switchid as si

U = torch.tensor(np.random.default_rng(0).standard_normal((400, 1)))
DRIFT, WIDTH, NOISE = (0.3, -0.3), 0.2, 0.2


def relay(u, y=None):
    threshold = pyro.param("threshold", torch.tensor(0.0, dtype=torch.float64))

    def logits(past_y, past_u):
        excess = past_y[..., 0, 0] + 0.5 * past_u[..., 0, 0] - threshold
        return excess[..., None, None] / WIDTH * torch.tensor([[0.0, 1.0], [0.0, 1.0]])

    def emission(past_y, past_u):
        return dist.Normal(0.7 * past_y[..., 0, :] + past_y.new_tensor(DRIFT), NOISE)

    chain = si.GuardedChain(logits, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)


TRUTH = si.NarxModel(
    [{"y[t-1]": 0.7, "1": drift} for drift in DRIFT],
    NOISE**2,
    [[1.0, 0.0], [1.0, 0.0]],
    guards=[si.Guard(None, 1, {"y[t-1]": 1.0, "u[t]": 0.5}, 0.4, WIDTH)],
)


def fix_threshold(threshold):
    return poutine.substitute(relay, {"threshold": torch.as_tensor(threshold, dtype=torch.float64)})


def compute_log_prob(threshold, y):
    with pyro.get_param_store().scope():
        trace = poutine.trace(fix_threshold(threshold)).get_trace(U[: len(y)], y)
    return trace.nodes["y"]["fn"].log_prob(y)


@pytest.fixture(scope="module")
def y():
    return TRUTH.simulate(u=U).y.reshape(-1, 1)


@pytest.fixture(scope="module")
def fit(y):
    return si.fit(relay, [y[:250], y[250:]], u=[U[:250], U[250:]], outliers=False)


def test_log_prob_equals_enumeration(y):
    outputs, inputs = y[:6, 0].numpy(), U[:6, 0].numpy()
    paths = np.array(list(itertools.product(range(2), repeat=5)))
    fires = expit((outputs[:-1] + 0.5 * inputs[1:] - 0.4) / WIDTH)
    terms = np.log(np.where(paths, fires, 1 - fires))
    terms += norm.logpdf(outputs[1:], 0.7 * outputs[:-1] + np.array(DRIFT)[paths], NOISE)
    assert compute_log_prob(0.4, y[:6]).item() == pytest.approx(logsumexp(terms.sum(1)))


def test_gradient_equals_finite_differences(y):
    threshold = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda value: compute_log_prob(value, y[:30]), threshold)


def test_fit_recovers_the_threshold(fit):
    error = fit.params["threshold"] - 0.4
    assert abs(error) < 3 * fit.standard_errors["threshold"] < 0.15


def test_fit_objective_is_the_likelihood_of_each_record(fit, y):
    expected = fit.model.log_likelihood([y[:250], y[250:]], u=[U[:250], U[250:]])
    assert fit.history["log_likelihood"].iloc[-1] == pytest.approx(expected, abs=1e-2)


def test_stream_equals_filter_with_missing_outputs(fit, y):
    gaps = y[:30, 0].numpy().copy()
    gaps[[0, 10, 11]] = np.nan
    expected, stream = fit.model.filter(gaps, u=U[:30].numpy()), fit.model.stream()
    actual = [stream.update(*sample).mode_probs for sample in zip(gaps, U.numpy())]
    np.testing.assert_allclose(actual, expected.mode_probs)


def test_forecast_agrees_with_the_builtin_guards(fit, y):
    arguments = {"u": U[:50], "future_u": U[50:55], "n_samples": 4000}
    actual, expected = (model.forecast(y[:50], **arguments) for model in (fit.model, TRUTH))
    # The standard error of a difference is 0.011, and the threshold is estimated.
    np.testing.assert_allclose(actual.mode_probs, expected.mode_probs, atol=0.08)


def test_cpfas_draws_the_smoothed_modes(fit, y):
    torch.manual_seed(0)
    mcmc = MCMC(si.CPFAS(fit.model), num_samples=400, warmup_steps=0, disable_progbar=True)
    mcmc.run(U[:20], y[:20])
    expected = fit.model.smooth(y[:20], u=U[:20]).mode_probs[:, 1]
    np.testing.assert_allclose(mcmc.get_samples()["modes"].mean(0), expected, atol=4 * 0.025)


def test_chain_as_a_sample_site_is_rejected(y):
    def model(u, y=None):
        modes = pyro.sample("modes", si.GuardedChain(torch.diag_embed, duration=len(u)))
        matrix = pyro.param("matrix", torch.eye(1))
        outputs = si.SwitchingLinear(modes, A=matrix, C=matrix, Q=matrix, R=matrix)
        return pyro.sample("y", outputs, obs=y)

    with pytest.raises(si.InputError, match="first argument of SwitchingRegression"):
        si.fit(model, y)


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (lambda past_y, past_u: past_y[..., 0, :] * torch.ones(2), "returned shape"),
        (lambda past_y, past_u: (past_y - past_y.mean()) * torch.eye(2), "mixes samples"),
        (lambda past_y: past_y, "logits fails"),
    ],
)
def test_invalid_logits_are_rejected(logits, message):
    def emission(past_y, past_u):
        return dist.Normal(past_y[..., 0, :] * torch.ones(2), 1.0)

    with pytest.raises(si.InputError, match=message):
        si.SwitchingRegression(si.GuardedChain(logits, duration=5), emission, lags=1)
