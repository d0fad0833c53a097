"""A fitted custom model against the built-in model with the same values."""

import json
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, Predictive

import switchid as si
from tests.support.custom_models import (
    ARX,
    FAMILIES,
    arx,
    first_order,
    fit_quietly,
    make_transition,
    simulate_record,
)


def build_reference(model):
    """Return the built-in model with the values of a fitted custom `model`."""
    params = model.params
    if "A" in params:
        matrices = {name: params[name] for name in "ABQR"}
        matrices["initial_cov"] = model.initial_variances.diag()
        return si.StateSpaceModel(**matrices, C=[[1.0]], transition=params["P"])
    coefficients = zip(params["a"], params["b"], params["offset"])
    equations = [{"y[t-1]": a, "u[t-1]": b, "1": offset} for a, b, offset in coefficients]
    return si.NarxModel(equations, params["noise"] ** 2, params["P"])


@pytest.fixture(scope="module", params=FAMILIES)
def fitted(request):
    function, true_model = FAMILIES[request.param]
    y, u, _ = simulate_record(true_model, 200)
    y[50:53] = np.nan
    fit = si.fit(function, y, u=u)
    return fit, build_reference(fit.model), y, u


def assert_fields_close(actual, expected, names):
    for name in names.split():
        if getattr(expected, name) is not None:
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-9)


def test_inference_equals_the_built_in_model(fitted):
    fit, reference, y, u = fitted
    assert fit.log_likelihood == fit.model.log_likelihood(y, u=u)
    assert fit.log_likelihood == pytest.approx(reference.log_likelihood(y, u=u))
    names = "mode_probs predicted_probs prediction residuals log_likelihoods states"
    assert_fields_close(fit.model.filter(y, u=u), reference.filter(y, u=u), names)
    assert_fields_close(
        fit.model.smooth(y, u=u), reference.smooth(y, u=u), "mode_probs states state_covs"
    )
    known = ~np.isnan(reference.filter(y, u=u).prediction)
    covs = (model.filter(y, u=u).prediction_cov[known] for model in (fit.model, reference))
    np.testing.assert_allclose(*covs)
    assert (fit.model.decode(y, u=u) == reference.decode(y, u=u)).all()
    torch.testing.assert_close(fit.model.transition, reference.transition)


def test_stream_equals_the_causal_filter(fitted):
    fit, _, y, u = fitted
    stream, filtered = fit.model.stream(), fit.model.filter(np.append(y[:60], -y[60:]), u=u)
    updates = [stream.update(y_t, u=u_t) for y_t, u_t in zip(y[:60], u)]
    for name in ("mode_probs", "prediction", "prediction_cov", "log_likelihoods"):
        values = [getattr(update, name) for update in updates]
        np.testing.assert_allclose(values, getattr(filtered, name)[:60], atol=1e-12)


def test_simulations_and_forecasts_equal_the_built_in_model(fitted):
    fit, reference, y, u = fitted
    options = {"u": u[:30], "modes": np.arange(30) // 7 % 2, "noise": False, "history": (y, u)}
    assert_fields_close(
        fit.model.simulate(**options), reference.simulate(**options), "y modes states"
    )
    assert (fit.model.simulate(u=u, seed=1).y == fit.model.simulate(u=u, seed=1).y).all()
    actual, exact = (
        model.forecast(y, u=u, future_u=u[:8], n_samples=4000)
        for model in (fit.model.to_point_estimate(), reference)
    )
    np.testing.assert_allclose(actual.mode_probs, exact.mode_probs, atol=1e-9)
    deviation = exact.samples.std(0)
    assert (abs(actual.samples.mean(0) - exact.mean) < 4 * deviation / np.sqrt(4000)).all()
    np.testing.assert_allclose(actual.samples.std(0), deviation, rtol=0.2)
    with pytest.raises(si.InputError, match="future_u"):
        fit.model.forecast(y, u=u, steps=3)


def test_poles_and_transfer_functions_equal_the_built_in_model(fitted):
    fit, reference, _, _ = fitted
    torch.testing.assert_close(fit.model.poles(), reference.poles())
    for actual, expected in zip(fit.model.to_control(), reference.to_control()):
        assert actual(0.3 + 1j) == pytest.approx(expected(0.3 + 1j))


def test_model_is_a_pyro_model_at_its_fitted_values(fitted, pyro_sandbox):
    fit, reference, y, u = fitted
    torch.set_default_dtype(torch.float32)
    u, y = torch.tensor(u)[:, None], torch.tensor(y)[:, None]
    modes = {"modes": torch.tensor(fit.modes)}
    traces = [
        poutine.trace(poutine.condition(m, modes)).get_trace(u, y) for m in (fit.model, reference)
    ]
    assert list(traces[0].nodes) == list(traces[1].nodes)
    torch.testing.assert_close(*(trace.log_prob_sum() for trace in traces))
    assert Predictive(fit.model, num_samples=2)(u[:9].float())["y"].shape == (2, 9, 1)
    mcmc = MCMC(si.CPFAS(fit.model), num_samples=30, disable_progbar=True)
    mcmc.run(u, y)
    assert np.mean(mcmc.get_samples()["modes"].numpy() == fit.modes) > 0.85
    assert not pyro.get_param_store().keys()


def test_save_load_and_pickle_are_exact(fitted, tmp_path):
    fit, _, y, u = fitted
    path, function = tmp_path / "model.json", fit.model.program.function
    fit.model.save(path)
    copied = pickle.loads(pickle.dumps(fit))
    for model in (si.load(path, model=function), copied.model):
        torch.testing.assert_close(model.params, fit.params, rtol=0, atol=0)
        assert model.log_likelihood(y, u=u) == fit.log_likelihood
    assert copied.standard_errors["P"].shape == (2, 2)
    with pytest.raises(si.InputError, match="model="):
        si.load(path)
    with pytest.raises(si.InputError, match="no value for the model's parameter"):
        si.load(path, model=arx if function is first_order else first_order)
    document = json.loads(path.read_text())
    for corruption, message in [
        ({"P": [1.0]}, "shape"),
        ({"more": 1}, "more"),
        ({"P": "1"}, "real"),
    ]:
        fields = document["fields"] | {"params": document["fields"]["params"] | corruption}
        path.write_text(json.dumps(document | {"fields": fields}))
        with pytest.raises(si.InputError, match=message):
            si.load(path, model=function)


def test_stream_can_be_pickled_between_updates(fitted):
    fit, _, y, u = fitted
    stream = fit.model.stream(seed=3)
    for t in range(20):
        stream.update(y[t], u=u[t])
    restored = pickle.loads(pickle.dumps(stream))
    for t in range(20, 40):
        actual, expected = (each.update(y[t], u=u[t]) for each in (restored, stream))
        np.testing.assert_array_equal(actual.mode_probs, expected.mode_probs)


def test_loaded_model_counts_the_parameters_of_its_fit(fitted, tmp_path):
    fit = fitted[0]
    fit.model.save(tmp_path / "model.json")
    model = si.load(tmp_path / "model.json", model=fit.model.program.function)
    assert model.count_parameters() == fit.n_parameters == (7 if "A" in fit.params else 10)


@pytest.mark.parametrize("container", ["array", "tensor", "masked", "reordered", "absent"])
def test_pyro_log_density_equals_log_likelihood_for_every_container(container):
    def model(u, y=None):
        return arx(u[:, :1] + u[:, 1:] / 2, y)

    y, u, _ = simulate_record(ARX, 60)
    y, u = pd.Series(y, name="level"), pd.DataFrame({"pump": u, "valve": u**2})
    model = fit_quietly(model, y, u=u, init={"a": [0.5, -0.5]}, max_iterations=3).model
    is_missing = np.arange(60) % 20 == 9
    y, u = {
        "array": (y.to_numpy(), u.to_numpy()),
        "tensor": (torch.tensor(y.to_numpy()).float(), torch.tensor(u.to_numpy())),
        "masked": (np.ma.array(y.to_numpy(), mask=is_missing), u.to_numpy()),
        "reordered": (y, u[["valve", "pump"]]),
        "absent": (y[~is_missing], u[~is_missing]),
    }[container]
    log_density = poutine.trace(model).get_trace(u, y).log_prob_sum().item()
    assert log_density == pytest.approx(model.log_likelihood(y, u=u), rel=1e-10)


def test_params_returns_copies(fitted):
    fit, _, y, u = fitted
    fit.model.params["P"].zero_()
    assert fit.model.log_likelihood(y, u=u) == fit.log_likelihood


@pytest.mark.parametrize("function, true_model", FAMILIES.values())
def test_model_may_select_or_transform_its_inputs(function, true_model):
    y, u, _ = simulate_record(true_model, 150)
    wide, options = np.column_stack([-u, 3 * u]), {"init": {}, "max_iterations": 3}
    selecting = fit_quietly(lambda u, y=None: function(u[:, 1:], y), y, u=wide, **options).model
    clipping = fit_quietly(lambda u, y=None: function(u.clamp(-1, 1), y), y, u=u, **options).model
    for model, inputs, forwarded in ((selecting, wide, 3 * u), (clipping, u, u.clip(-1, 1))):
        reference = build_reference(model)
        assert_fields_close(
            model.filter(y, u=inputs), reference.filter(y, u=forwarded), "prediction mode_probs"
        )
        actual = model.simulate(
            u=inputs[100:], history=(y[:100], inputs[:100]), noise=False, modes=[1] * 50
        )
        expected = reference.simulate(
            u=forwarded[100:], history=(y[:100], forwarded[:100]), noise=False, modes=[1] * 50
        )
        assert_fields_close(actual, expected, "y")
    assert selecting.stream().update(y[0], u=wide[0]).mode_probs.sum() == pytest.approx(1)
    assert selecting.to_control()[0](1j)[0, 0] == 0
    for method in (clipping.stream, clipping.poles):
        with pytest.raises(si.InputError, match=r"whole of u|constant linear"):
            method()


def fit_mean_model(mean):
    def model(u, y=None):
        a = pyro.param("a", torch.tensor([0.5, -0.5]))
        chain = si.MarkovChain(make_transition(), duration=len(u))
        outputs = si.SwitchingRegression(
            chain, lambda past_y, _: dist.Normal(mean(a, past_y[..., 0, :]), 1.0), u, lags=1
        )
        return pyro.sample("y", outputs, obs=y)

    y = np.random.default_rng(0).standard_normal(50)
    return fit_quietly(model, y, max_iterations=1).model


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, y: a * y.tanh(),
        lambda a, y: a * y.clamp(-1e9, 1e9),
        lambda a, y: a * y * y,
        lambda a, y: a * y + (y > 1e9),
        lambda a, y: a * y + a / (y.detach() + 1e9),
    ],
)
def test_nonlinear_modes_have_no_poles(mean):
    with pytest.raises(si.InputError, match="linear"):
        fit_mean_model(mean).poles()


def test_a_diverging_simulation_is_reported():
    with pytest.raises(si.InputError, match=r"diverged at step \d+"):
        fit_mean_model(lambda a, y: a + 2 + y**2).simulate(steps=100)
