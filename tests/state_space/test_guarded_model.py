"""Inference in state-space models with guards on the inputs and on the hidden state."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC
from scipy.special import expit, logsumexp

import switchid as si
from tests.support.guarded_systems import (
    build_friction_model,
    build_mixed_model,
    run_bootstrap_filter,
)

U = np.random.default_rng(1).uniform(-1, 1, 20).repeat(2)


def build_input_model():
    return si.StateSpaceModel(
        A=[[[0.9]], [[0.3]]],
        B=[[1.0]],
        C=[[1.0]],
        Q=[[0.1]],
        R=[[0.1]],
        transition=[[0.9, 0.1], [0.3, 0.7]],
        guards=[si.Guard(None, 1, {"u[t] ": 1.0}, 0.2, 0.3)],
    )


@pytest.fixture(
    scope="module",
    params=itertools.product([build_friction_model, build_mixed_model], [0.0, 0.2]),
    ids=lambda case: f"{case[0].__name__}-{case[1]}",
)
def case(request):
    build_model, width = request.param
    model = build_model(width)
    y = model.simulate(u=U).y
    return model, y, run_bootstrap_filter(model, y, U, 50_000, smoothing_lag=5)


# The bootstrap filter's standard errors are about 0.06 nats and 0.005 in a probability.
def test_filter_agrees_with_bootstrap_filter(case):
    model, y, expected = case
    filtered = model.filter(y, u=U, n_particles=512)
    assert filtered.log_likelihoods.sum() == pytest.approx(expected.log_likelihoods.sum(), abs=0.2)
    np.testing.assert_allclose(filtered.mode_probs, expected.filtered_probs, atol=0.03)


def test_smoother_agrees_with_bootstrap_smoother(case):
    model, y, expected = case
    smoothed = model.smooth(y, u=U, n_particles=400)
    # 400 correlated paths estimate a probability with a standard error of up to 0.04.
    assert np.abs(smoothed.mode_probs - expected.smoothed_probs).mean() < 0.04
    assert np.abs(smoothed.states - expected.smoothed_states).mean() < 0.02


def test_prediction_is_the_mean_of_one_step_forecasts(case):
    model, y, _ = case
    filtered = model.filter(y, u=U)
    forecast = model.forecast(y[:20], u=U[:20], future_u=U[20:21], n_samples=20_000)
    standard_error = np.sqrt(filtered.prediction_cov[20] / 20_000)
    assert forecast.mean[0] == pytest.approx(filtered.prediction[20], abs=4 * standard_error)
    np.testing.assert_allclose(forecast.mode_probs[0], filtered.predicted_probs[20], atol=0.02)


@pytest.mark.parametrize("build_model", [build_mixed_model, build_input_model])
def test_stream_equals_filter_with_skipped_samples(build_model):
    model, u = build_model(), U.copy()
    y = model.simulate(u=u).y
    y[[7, 20, 21]] = u[[7, 20, 21]] = np.nan
    expected, stream = model.filter(y, u=u), pickle.loads(pickle.dumps(model.stream()))
    updates = [stream.update(output, u=value) for output, value in zip(y, u)]
    for name in ("mode_probs", "prediction", "log_likelihoods", "states"):
        actual = [getattr(update, name) for update in updates]
        np.testing.assert_allclose(actual, getattr(expected, name), atol=1e-10)


def test_input_guard_likelihood_equals_enumeration():
    model, u = build_input_model(), U[::2][:5]
    y = model.simulate(u=u).y
    paths = np.array(list(itertools.product(range(2), repeat=5)))
    fires = expit((u[1:] - 0.2) / 0.3)
    base = model.transition.numpy()[paths[:, :-1], paths[:, 1:]]
    log_prior = np.log(0.5) + np.log(fires * paths[:, 1:] + (1 - fires) * base).sum(1)
    outputs = si.SwitchingLinear(paths, u, A=model.A, B=model.B, C=model.C, Q=model.Q, R=model.R)
    expected = logsumexp(log_prior + outputs.log_prob(y).numpy())
    assert model.log_likelihood(y, u=u) == pytest.approx(expected)
    trace = poutine.trace(model).get_trace(torch.tensor(u), torch.tensor(y))
    actual = trace.nodes["modes"]["fn"].log_prob(torch.tensor(paths))
    np.testing.assert_allclose(actual, log_prior)


def test_simulated_modes_follow_a_sharp_guard():
    record = build_friction_model().simulate(u=np.tile(U, 5))
    np.testing.assert_array_equal(record.modes[1:], record.states[:-1, 0] > 0)


def test_long_record_is_decoded_from_the_sign_of_the_state():
    model, u = build_friction_model(), np.random.default_rng(0).uniform(-2, 2, 600).repeat(5)
    record = model.simulate(u=u)
    assert (model.decode(record.y, u=u) == record.modes).mean() > 0.9


def test_pyro_site_has_the_model_likelihood():
    model = build_mixed_model()
    y = model(torch.tensor(U))
    trace = poutine.trace(model).get_trace(torch.tensor(U), y)
    assert trace.log_prob_sum() == pytest.approx(model.log_likelihood(y, u=torch.tensor(U)))


def test_cpfas_agrees_with_bootstrap_smoother():
    model = build_friction_model()
    y = model.simulate(u=U).y
    torch.manual_seed(0)
    mcmc = MCMC(si.CPFAS(model, 8), num_samples=400, warmup_steps=5, disable_progbar=True)
    mcmc.run(torch.tensor(U), torch.tensor(y))
    expected = run_bootstrap_filter(model, y, U, 20_000, smoothing_lag=5).smoothed_probs[:, 1]
    assert np.abs(mcmc.get_samples()["modes"].mean(0).numpy() - expected).mean() < 0.03


def test_saved_model_has_the_same_guards_and_likelihood(tmp_path):
    model = build_mixed_model(0.1)
    y = model.simulate(u=U).y
    model.save(tmp_path / "model.json")
    loaded = si.load(tmp_path / "model.json")
    assert loaded.guards == model.guards
    assert loaded.log_likelihood(y, u=U) == model.log_likelihood(y, u=U)


@pytest.mark.parametrize("term", ["y[t-1]", "state1[t-1]", "state0[t-2]", "state0[t-1]*u[t]", "1"])
def test_unsupported_guard_term_is_rejected(term):
    with pytest.raises(si.InputError, match="previous states"):
        si.StateSpaceModel(
            A=[[0.5]],
            B=[[1.0]],
            C=[[1.0]],
            Q=[[1.0]],
            R=[[1.0]],
            transition=np.eye(2),
            guards=[si.Guard(0, 1, {term: 1.0}, 0.0)],
        )
