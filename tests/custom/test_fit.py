"""`si.fit` against least squares, statsmodels, direct optimization and the built-in fits."""

import warnings
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.api as sm
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy.optimize import minimize
from scipy.signal import lfilter
from torch import nn

import switchid as si
from tests.support.custom_models import (
    ARX,
    FIRST_ORDER,
    arx,
    first_order,
    fit_quietly,
    has_warning,
    make_transition,
    observe_regression,
    simulate_record,
)


def test_one_mode_equals_least_squares():
    y, u, _ = simulate_record(ARX, 200, modes=np.zeros(200))
    fit = si.fit(partial(arx, n_modes=1), y, u=u)
    reference = sm.OLS(y[1:], np.column_stack([y[:-1], u[:-1], np.ones(199)])).fit()
    names = "a", "b", "offset"
    np.testing.assert_allclose(
        [fit.params[name].item() for name in names], reference.params, atol=1e-4
    )
    errors = [fit.standard_errors.uncorrected[name].item() for name in names]
    np.testing.assert_allclose(errors, reference.bse * np.sqrt(196 / 199), rtol=1e-3)
    assert fit.log_likelihood == pytest.approx(reference.llf, abs=1e-3)
    assert (fit.n_scored, fit.n_parameters) == (199, 4)


def test_fed_funds_match_statsmodels_with_standard_errors():
    def rate_model(u, y=None):
        level, pole = pyro.param("level", torch.zeros(2)), pyro.param("pole", torch.zeros(2))
        variance = pyro.param("variance", torch.tensor(1.0), constraint=constraints.positive)
        return observe_regression(
            lambda past_y, _: dist.Normal(level + pole * past_y[..., 0, :], variance.sqrt()), u, y
        )

    with warnings.catch_warnings(action="ignore"):  # pytest does not know that module's marks
        from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

    y = np.array(fedfunds)
    fit, reference = fit_quietly(rate_model, y), sm.tsa.MarkovRegression(y[1:], 2, exog=y[:-1])

    def to_vector(values):
        parts = values["P"][:, 0], values["level"], values["pole"], values["variance"][None]
        return torch.cat(parts).numpy()

    assert fit.log_likelihood == pytest.approx(reference.loglike(to_vector(fit.params)), abs=1e-6)
    assert fit.log_likelihood > reference.fit().llf - 0.01
    expected = reference.smooth(to_vector(fit.params), cov_type="approx").bse
    np.testing.assert_allclose(to_vector(fit.standard_errors.uncorrected), expected, rtol=0.02)


@pytest.mark.slow
def test_intervals_cover_under_autocorrelated_residuals(rng):
    def line_model(u, y=None):
        slope = pyro.param("slope", torch.ones(1))
        noise = pyro.param("noise", torch.ones(1), constraint=constraints.positive)
        return observe_regression(
            lambda _, past_u: dist.Normal(slope * past_u[..., 0, :], noise), u, y, 0, [[1.0]]
        )

    scores = []
    for _ in range(40):
        u, noise = lfilter([1.0], [1.0, -0.8], rng.standard_normal((2, 1000)))
        fit = fit_quietly(line_model, 2 * u + noise, u=u)
        errors = fit.standard_errors, fit.standard_errors.uncorrected
        scores.append([((fit.params["slope"] - 2) / each["slope"]).item() for each in errors])
    corrected, uncorrected = np.sqrt(np.mean(np.square(scores), 0))
    assert abs(corrected - 1) < 3 / np.sqrt(2 * 40) and uncorrected > 1.6
    assert has_warning(fit, "of the residual variance")


def test_prior_counts_once_and_estimate_is_the_posterior_mode():
    def mean(u, y=None):
        with pyro.plate("modes", 1):
            level = pyro.sample("level", dist.Normal(0.0, 0.5))
        pyro.deterministic("double", 2 * level)
        return observe_regression(lambda *_: dist.Normal(level, 1.0), u, y, 0, [[1.0]])

    fit = si.fit(mean, [np.array([1.0, 2.0, 4.0]), np.array([3.0, 0.0])])
    assert fit.params["level"].item() == pytest.approx(10 / 9, abs=1e-3)
    assert fit.standard_errors["level"].item() == pytest.approx(1 / 3, rel=1e-4)
    residuals = np.array([1, 2, 4, 3, 0]) - fit.params["level"].item()
    assert fit.log_likelihood == pytest.approx(-(residuals**2 + np.log(2 * np.pi)).sum() / 2)
    assert fit.history["log_likelihood"].iloc[-1] == pytest.approx(fit.log_likelihood, abs=1e-4)


def compute_nelder_mead_increase(model, params, records):
    """Return the increase of Pyro's own log density that Nelder-Mead finds from `params`."""

    def compute_loss(vector):
        parts = torch.tensor(vector).split([value.numel() for value in params.values()])
        values = {name: part.view(params[name].shape) for name, part in zip(params, parts)}
        traces = (
            poutine.trace(poutine.substitute(model, values)).get_trace(*record)
            for record in records
        )
        return -sum(trace.log_prob_sum().item() for trace in traces)

    initial = torch.cat([value.flatten() for value in params.values()]).numpy()
    return (
        compute_loss(initial)
        - minimize(compute_loss, initial, method="Nelder-Mead", options={"maxfev": 150}).fun
    )


def test_input_dependent_model_reaches_the_maximum_on_several_records(pyro_sandbox):
    def model(u, y=None):
        input_gain, saturation = (
            pyro.param("input_gain", torch.tensor(0.0)),
            pyro.param("saturation", torch.tensor(1.0)),
        )
        b = pyro.param("b", torch.tensor([1.0, -1.0]))
        logits = torch.eye(2) + input_gain * u[1:, :, None] * torch.tensor([0.0, 1.0])
        chain = si.MarkovChain(logits=logits, duration=len(u))
        outputs = si.SwitchingRegression(
            chain,
            lambda _, past_u: dist.Laplace(b * past_u[..., 1, :], 0.3),
            (saturation * u).tanh(),
            1,
        )
        return pyro.sample("y", outputs, obs=y)

    truth = poutine.substitute(
        model, {"input_gain": torch.tensor(2.0), "saturation": torch.tensor(0.5)}
    )
    us = [2 * torch.randn(length, 1) for length in (200, 90)]
    ys = [truth(u).detach() for u in us]
    fit = si.fit(model, ys, u=us)
    assert compute_nelder_mead_increase(model, fit.params, list(zip(us, ys))) < 0.05
    assert abs(fit.params["input_gain"] - 2) < 1 and [len(modes) for modes in fit.modes] == [
        200,
        90,
    ]


def test_linear_model_with_singular_noise_and_transformed_input_reaches_the_maximum(pyro_sandbox):
    def model(u, y=None):
        a, saturation = (
            pyro.param("a", torch.tensor(0.2)),
            pyro.param("saturation", torch.tensor(1.0)),
        )
        noise_gain = pyro.param("noise_gain", torch.tensor(1.0)) * torch.tensor([[0.5], [1.0]])
        A = torch.tensor([[0.5, 1.0], [0.0, 0.0]]) + a * torch.tensor([[0.0, 0.0], [0.0, 1.0]])
        modes = pyro.sample("modes", si.MarkovChain([[1.0]], duration=len(u)))
        fixed = {"B": [[0.0], [1.0]], "C": torch.eye(2), "R": [[0.1, 0.05], [0.05, 0.1]]}
        fixed["initial_cov"] = torch.eye(2)
        outputs = si.SwitchingLinear(
            modes, (saturation * u).tanh(), A=A, Q=noise_gain @ noise_gain.T, **fixed
        )
        return pyro.sample("y", outputs, obs=y)

    u, truth = torch.randn(300, 1), {"a": 0.6, "saturation": 2.0, "noise_gain": 0.2}
    y = poutine.substitute(model, {name: torch.tensor(value) for name, value in truth.items()})(u)
    y[40:50, 0] = y[45:60, 1] = torch.nan
    fit = si.fit(model, y, u=u)
    assert (
        compute_nelder_mead_increase(model, fit.params, [(u, y)]) < 0.01 and fit.n_iterations < 20
    )
    for name, value in truth.items():
        assert abs(fit.params[name] - value) < 4 * fit.standard_errors[name]


def test_sampled_standard_errors_match_those_of_the_same_model_as_a_regression():
    """With A = 0 the states are white noise, so both forms describe the same outputs."""

    def as_linear(u, y=None):
        D, one = pyro.param("gain", torch.tensor([1.0, 0.0])).reshape(2, 1, 1), torch.ones(1, 1)
        modes = pyro.sample("modes", si.MarkovChain(make_transition(), duration=len(u)))
        noise = {"Q": one / 2, "R": one / 2, "initial_cov": one / 2}
        return pyro.sample("y", si.SwitchingLinear(modes, u, A=0 * one, C=one, D=D, **noise), obs=y)

    def as_regression(u, y=None):
        gain = pyro.param("gain", torch.tensor([1.0, 0.0]))
        return observe_regression(
            lambda _, past_u: dist.Normal(gain * past_u[..., 0, :], 1.0), u, y, 0
        )

    true_model = si.NarxModel([{"u[t]": 1.5}, {"u[t]": -0.5}], 1.0, [[0.92, 0.08], [0.08, 0.92]])
    y, u, _ = simulate_record(true_model, 600)
    sampled, exact = (si.fit(model, y, u=u, init={}) for model in (as_linear, as_regression))
    for name, errors in exact.standard_errors.uncorrected.items():
        assert ((sampled.params[name] - exact.params[name]).abs() < 0.5 * errors).all()
        np.testing.assert_allclose(sampled.standard_errors.uncorrected[name], errors, rtol=0.15)


@pytest.mark.parametrize("initial", [[0.6, 0.5], [0.5, 0.6]])
def test_initial_values_determine_the_mode_order(initial):
    def model(u, y=None):
        a, b = pyro.param("a", torch.tensor(initial)), pyro.param("b", torch.zeros(2))
        return observe_regression(
            lambda y, u: dist.StudentT(4.0, a * y[..., 0, :] + b * u[..., 1, :], 0.3), u, y
        )

    y, u, _ = simulate_record(ARX)
    assert fit_quietly(model, y, u=u).params["a"].argmax() == np.argmax(initial)


@pytest.mark.parametrize("model, true_model", [(arx, ARX), (first_order, FIRST_ORDER)])
def test_labels_determine_the_mode_order_and_init_skips_the_multistart(model, true_model):
    y, u, modes = simulate_record(true_model, 300)
    labels = np.where(np.arange(300) % 10 == 0, 1 - modes, -1)
    fit = si.fit(model, y, u=u, labels=labels)
    assert np.mean(fit.modes == 1 - modes) > 0.9 and (fit.modes[::10] == labels[::10]).all()
    assert fit.log_likelihood == fit.model.log_likelihood(y, u=u)
    for init in (fit.model, fit.params):
        refit = si.fit(model, y, u=u, init=init)
        assert np.mean(refit.modes == fit.modes) > 0.95
        assert set(refit.history.attrs["stages"].values()) == {"em"}
    assert (si.fit(model, y, u=u, labels=modes).modes == modes).all()


class PlainModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.log_noise = nn.Linear(2, 2), nn.Parameter(torch.zeros(2))

    def get_scale(self):
        return self.log_noise.exp()

    def forward(self, u, y=None):
        def emission(past_y, past_u):
            features = torch.cat([past_y[..., 0, :], past_u[..., 1, :]], -1)
            return dist.Normal(self.layer(features), self.get_scale())

        return observe_regression(emission, u, y)


class ConstrainedModule(PyroModule, PlainModule):
    def __init__(self):
        super().__init__()
        del self.log_noise
        self.scale = PyroParam(torch.ones(2), constraints.positive)
        self.layer = PyroModule[nn.Linear](2, 2)
        self.layer.bias = PyroSample(dist.Normal(0.0, 100.0).expand([2]).to_event(1))

    def get_scale(self):
        return self.scale


def register_module(module):
    def model(u, y=None):
        return pyro.module("net", module).forward(u, y)

    return model


@pytest.mark.parametrize("kind", ["plain", "registered", "constructed", "pyro", "local"])
def test_module_parameters_are_fitted_without_modifying_the_module(kind, tmp_path):
    y, u, _ = simulate_record(ARX, 300)
    with torch.random.fork_rng(), pyro.settings.context(module_local_params=kind == "local"):
        torch.manual_seed(0)
        module = ConstrainedModule() if kind in ("pyro", "local") else PlainModule()
    model = {
        "registered": register_module(module),
        "constructed": lambda u, y: register_module(PlainModule())(u, y),
    }
    model, before = model.get(kind, module), {k: v.clone() for k, v in module.state_dict().items()}
    with pyro.settings.context(module_local_params=kind == "local"):
        fit = si.fit(model, y, u=u)
        fit.model.save(tmp_path / "model.json")
        loaded = si.load(tmp_path / "model.json", model=model)
        assert loaded.log_likelihood(y, u=u) == fit.log_likelihood
    reference = si.fit_narx(y, u=u, lags=1, select=False)
    assert fit.log_likelihood == pytest.approx(reference.log_likelihood, abs=0.01)
    assert any(name.endswith("layer.weight") for name in fit.params) and fit.n_parameters == 10
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not pyro.get_param_store().keys() and all(p.grad is None for p in module.parameters())


@pytest.mark.parametrize("source", ["created", "converted", "captured"])
def test_write_through_a_view_of_a_float32_tensor_is_preserved(source):
    def compute_log_likelihood(dtype):
        captured = torch.zeros(2, dtype=dtype)

        def model(u, y=None):
            a = pyro.param("a", torch.tensor([0.5, -0.5]))
            b = {
                "created": torch.zeros(2, dtype=dtype),
                "converted": torch.as_tensor([0.0, 0.0], dtype=dtype),
                "captured": captured,
            }[source]
            b[:1][0] = 1.0
            b.unbind()[1].fill_(0.25)

            def emission(past_y, past_u):
                return dist.Normal(a * past_y[..., 0, :] + b * past_u[..., 1, :], 0.3)

            chain = si.MarkovChain([[0.9, 0.1], [0.1, 0.9]], duration=len(u))
            return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)

        return fit_quietly(model, y, u=u, init={}).log_likelihood

    y, u, _ = simulate_record(ARX)
    assert compute_log_likelihood(torch.float32) == pytest.approx(
        compute_log_likelihood(torch.float64)
    )


def test_captured_float32_tensors_are_promoted_and_not_modified():
    mixing, initial = torch.eye(2, dtype=torch.float32), torch.zeros(2, dtype=torch.float32)

    def model(u, y=None):
        level = pyro.param("level", initial)
        distribution = dist.MultivariateNormal((mixing @ level)[None], scale_tril=mixing)
        return observe_regression(lambda *_: distribution, u, y, 0, [[1.0]])

    y = np.random.default_rng(0).standard_normal((50, 2)) + 1e5
    np.testing.assert_allclose(si.fit(model, y).params["level"], y.mean(0), rtol=0, atol=1e-3)
    assert not initial.any() and not initial.requires_grad and mixing.dtype == torch.float32


def test_operation_without_double_backward_is_fitted():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x = x.detach().numpy()
            return torch.from_numpy(np.sin(context.x))

        @staticmethod
        def backward(context, output_gradient):
            return torch.from_numpy(output_gradient.detach().numpy() * np.cos(context.x))

    def model(u, y=None):
        angle = pyro.param("angle", torch.zeros(1))
        return observe_regression(lambda *_: dist.Normal(Sine.apply(angle), 0.1), u, y, 0, [[1.0]])

    y = 0.5 + 0.1 * np.random.default_rng(0).standard_normal(100)
    assert si.fit(model, y).params["angle"].item() == pytest.approx(np.arcsin(y.mean()), abs=1e-4)


def test_history_holds_the_parameters_and_the_callback_scalars():
    y, u, _ = simulate_record(ARX, 300)
    fit = si.fit(arx, y, u=u, callback=lambda _, model: {"callback": model.log_likelihood(y, u=u)})
    np.testing.assert_allclose(fit.history["callback"], fit.history["log_likelihood"], atol=1e-2)
    last = fit.history.iloc[-1]
    assert last["params/P/0/1"] == fit.params["P"][0, 1] and last["share/0"] > last["share/1"]
    assert "offset" in fit.summary() and fit.converged
