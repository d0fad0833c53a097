"""CUDA gives the results of the CPU. These tests are skipped without a CUDA device."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_median
from support.problems import simulate_example_1, simulate_example_2

import switchid as si
from switchid.cli.main import main
from tests.support.custom_models import (
    ARX,
    FAMILIES,
    arx,
    first_order,
    fit_quietly,
    make_transition,
    simulate_record,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ("cpu", "cuda")


def fit_state_space_on_cpu(y, *, device=None, **options):
    """`fit_state_space` accepts tensors on any device, but computes only on the CPU."""
    return si.fit_state_space(y, n_states=1, **options)


FITS = {
    "narx": partial(si.fit_narx, lags=1),
    "state space": fit_state_space_on_cpu,
    "regression": partial(fit_quietly, arx),
    "linear": partial(fit_quietly, first_order, init={}),
}


def load_gallery_model(name):
    """Return the model of a script in models/, with u and y."""
    names = runpy.run_path(str(Path(__file__).parents[2] / "models" / f"{name}.py"))
    model = names["Neural"]() if name == "neural" else names[name.replace("bayesian", "room")]
    return model, *names["simulate"]()


def assert_fits_equal(expected, actual):
    assert_array_equal(expected.modes, actual.modes)
    assert_allclose(expected.mode_probs, actual.mode_probs, atol=1e-5)
    assert expected.log_likelihood == pytest.approx(actual.log_likelihood, abs=1e-4)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (simulate_example_1, {}),
        (simulate_example_1, {"select": False}),
        (simulate_example_1, {"noise": "student", "switch_on": ["u[t-1]"]}),
        (simulate_example_1, {"search": si.Search.published(0.024, 0.025)}),
        (simulate_example_2, {"shared": ["y[t-2]"], "shared_noise": True}),
        (simulate_example_2, {"degree": 2, "search": si.Search(population=200)}),
    ],
)
def test_narx_fit_matches_the_cpu(problem, options):
    data = problem(0)
    expected, actual = (
        si.fit_narx(data.y, u=data.u, **data.settings | options, device=each) for each in DEVICES
    )
    assert_fits_equal(expected, actual)
    for expected_mode, actual_mode in zip(expected.model.coefficients, actual.model.coefficients):
        assert expected_mode == pytest.approx(actual_mode, abs=1e-8)


@pytest.mark.parametrize("name", ["bayesian", "counts", "damper", "friction", "target", "valve"])
def test_custom_fit_matches_the_cpu(name, pyro_sandbox):
    model, u, y = load_gallery_model(name)
    state = torch.cuda.get_rng_state()
    expected, actual = (fit_quietly(model, y, u=u, device=each) for each in DEVICES)
    assert_fits_equal(expected, actual)
    torch.testing.assert_close(expected.params, actual.params, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(
        expected.standard_errors, actual.standard_errors, rtol=1e-3, atol=1e-7
    )
    assert_allclose(
        *(each.model.filter(y, u=u).prediction for each in (expected, actual)), atol=1e-4
    )
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("module_device", DEVICES)
def test_a_module_is_fitted_from_either_device(module_device, pyro_sandbox):
    model, u, y = load_gallery_model("neural")
    expected = fit_quietly(model, y, u=u, init={}, max_iterations=10)
    actual = fit_quietly(model.to(module_device), y, u=u, init={}, max_iterations=10, device="cuda")
    assert_fits_equal(expected, actual)
    assert {each.device.type for each in model.parameters()} == {module_device}


def test_created_and_captured_tensors_move_to_the_device():
    signs, first = torch.tensor([1, -1]), torch.tensor([True, False])

    def model(u, y=None):
        a, b = pyro.param("a", torch.tensor(0.5)), pyro.param("b", torch.tensor(0.5))
        weights = torch.zeros(2, 2)
        weights[0][:], weights[1][:] = a * signs, b * (1 + first) + torch.arange(2)

        def emission(past_y, past_u):
            return dist.Normal(torch.cat([past_y[..., 0, :], past_u[..., 1, :]], -1) @ weights, 0.3)

        chain = si.MarkovChain(make_transition(), duration=len(u))
        return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)

    y, u, _ = simulate_record(ARX)
    assert_fits_equal(*(fit_quietly(model, y, u=u, device=each) for each in DEVICES))


@pytest.mark.parametrize("family", FAMILIES)
def test_several_records_with_gaps_and_labels(family):
    model, truth = FAMILIES[family]
    y, u, modes = map(list, zip(*(simulate_record(truth, 200 + seed, seed) for seed in range(3))))
    y[0][50:60], labels = np.nan, [np.where(np.arange(len(path)) % 20, -1, path) for path in modes]
    expected, actual = (fit_quietly(model, y, u=u, labels=labels, device=each) for each in DEVICES)
    torch.testing.assert_close(expected.params, actual.params, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("family", FITS)
def test_results_are_on_the_device_of_the_data(family, tmp_path):
    def compute_results(device):
        y, u = (torch.tensor(each, device=device) for each in simulate_record(ARX)[:2])
        fit = FITS[family](y, u=u, device=device)
        fit.report(tmp_path / "report.html")
        model = fit.model
        return [
            fit.modes,
            model.filter(y, u=u).prediction,
            model.smooth(y, u=u).mode_probs,
            model.decode(y, u=u),
            model.simulate(u=u, seed=0).y,
            model.forecast(y, u=u, future_u=u[:5]).mean,
            model.stream().update(y[0], u[0]).mode_probs,
        ]

    for expected, actual in zip(*map(compute_results, DEVICES)):
        assert actual.is_cuda
        torch.testing.assert_close(expected, actual.cpu(), equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FITS)
def test_default_device_does_not_affect_results(family, device):
    y, u, _ = simulate_record(ARX)
    with torch.device("cuda"):
        actual = FITS[family](y, u=u, device=device)
        assert "likelihood" in actual.summary(standard_errors=True).lower()
        poles, forecast_mean = (
            actual.model.poles(),
            actual.model.forecast(y, u=u, future_u=u[:5]).mean,
        )
        FITS[family](y, u=u, init=actual.model, device=device)
    expected = FITS[family](y, u=u)
    assert_fits_equal(expected, actual)
    assert_allclose(forecast_mean, expected.model.forecast(y, u=u, future_u=u[:5]).mean, atol=1e-5)
    assert len(poles) == 2


def create_problem(device, family):
    """Return a Pyro model whose tensors are on `device`, and its data."""
    y, u, _ = simulate_record(FAMILIES[family][1], 100)

    def model(u, y=None):
        a = pyro.sample("a", dist.Normal(u.new_tensor([0.8, -0.5]), 0.1).to_event(1))
        chain = si.MarkovChain(
            u.new_tensor([[0.9, 0.1], [0.1, 0.9]]), len(u), initial_probs=[0.5, 0.5]
        )
        if family == "linear":
            given = {"B": [[1.0]], "C": [[1.0]], "Q": [[0.02]], "R": [[0.02]]}
            outputs = si.SwitchingLinear(
                pyro.sample("modes", chain), u, A=a[:, None, None], **given
            )
        else:
            outputs = si.SwitchingRegression(
                chain, lambda y, u: dist.Normal(a * y[..., 0, :] + u[..., 1, :], 0.3), u, lags=1
            )
        return pyro.sample("y", outputs, obs=y)

    return model, *(torch.tensor(each, device=device).reshape(-1, 1) for each in (u, y))


@pytest.mark.parametrize("family", FAMILIES)
def test_densities_gradients_and_draws(family, pyro_sandbox):
    def compute_results(device):
        model, u, y = create_problem(device, family)
        a = u.new_tensor([0.7, -0.4]).requires_grad_()
        given = {"a": a, "modes": torch.arange(len(u), device=device) // 20 % 2}
        total = poutine.trace(poutine.condition(model, given)).get_trace(u, y).log_prob_sum()
        assert model(u).device == u.device
        return total.cpu(), torch.autograd.grad(total, a)[0].cpu()

    torch.testing.assert_close(*map(compute_results, DEVICES))


@pytest.mark.parametrize(
    ("family", "kernel"), [("regression", NUTS), ("regression", si.CPFAS), ("linear", si.CPFAS)]
)
def test_mcmc_posterior_matches_the_cpu(family, kernel, pyro_sandbox):
    def sample_posterior(device):
        model, u, y = create_problem(device, family)
        sampler = kernel(model, init_strategy=init_to_median)
        mcmc = MCMC(sampler, num_samples=100, warmup_steps=50, disable_progbar=True)
        mcmc.run(u, y)
        return mcmc.get_samples()["a"].cpu()

    expected, actual = map(sample_posterior, DEVICES)
    assert ((expected.mean(0) - actual.mean(0)).abs() < expected.std(0)).all()


@pytest.mark.parametrize("family", FITS)
def test_a_fitted_model_as_a_pyro_model(family, pyro_sandbox):
    data = simulate_record(ARX)[:2]
    model = FITS[family](data[0], u=data[1]).model

    def compute_density(device):
        torch.manual_seed(0)
        y, u = (torch.tensor(each, device=device) for each in data)
        total = poutine.trace(model).get_trace(u, y).log_prob_sum()
        assert model(u).device == u.device
        return total.item()

    assert compute_density("cuda") == pytest.approx(compute_density("cpu"))


def test_command_line_fit_matches_the_cpu(tmp_path):
    y, u, _ = simulate_record(ARX)
    pd.DataFrame({"y": y.ravel(), "u": u}).to_csv(tmp_path / "data.csv", index=False)
    command = ["fit", str(tmp_path / "data.csv"), "--output=y", "--input=u", "--lags=2"]
    for device in DEVICES:
        assert main([*command, f"--device={device}", f"--out={tmp_path / device}"]) == 0
    expected, actual = (si.load(tmp_path / device / "model.json") for device in DEVICES)
    assert expected.log_likelihood(y, u=u) == pytest.approx(actual.log_likelihood(y, u=u), abs=1e-4)
