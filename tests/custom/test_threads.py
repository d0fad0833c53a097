"""Custom models in several threads give the serial results, and change no global state."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyro
import pytest
import torch
from torch.distributions import Normal

import switchid as si
from tests.support.custom_models import ARX, FAMILIES, arx, simulate_record
from tests.support.saved_models import Module

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def run_workflow(function, true_model, seed):
    y, u, _ = simulate_record(true_model, 60, seed)
    fit = si.fit(function, y, u=u, init={}, max_iterations=4, seed=seed, progress=False)
    forecast = fit.model.forecast(y, u=u, future_u=u[:5], n_samples=10, seed=seed)
    return np.r_[
        fit.log_likelihood, fit.model.filter(y, u=u).mode_probs.ravel(), forecast.samples.ravel()
    ]


def test_threads_give_the_serial_results(frequent_thread_switches, pyro_sandbox):
    models = [*FAMILIES.values(), (Module(), ARX)]
    tasks = [partial(run_workflow, *model, seed) for model in models for seed in range(2)]
    torch.set_default_dtype(torch.float32)
    expected, rng_state = [task() for task in tasks], torch.get_rng_state()
    with ThreadPoolExecutor(len(tasks)) as pool:
        actual = [future.result() for future in [pool.submit(task) for task in tasks]]
    np.testing.assert_array_equal(actual, expected)
    assert torch.get_default_dtype() == torch.float32
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not pyro.poutine.runtime.am_i_wrapped() and not pyro.get_param_store().keys()
    with pytest.raises(ValueError, match="scale"):
        Normal(0.0, -1.0)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_another_thread_keeps_its_parameters_and_random_stream(is_loaded, pyro_sandbox, tmp_path):
    is_armed, observed = False, []

    def use_pyro():
        observed.append((pyro.param("a", torch.tensor(7.0)).tolist(), torch.rand(()).item()))

    def model(u, y=None):
        if is_armed:  # The other thread runs while this model is being evaluated.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(use_pyro).result()
        return arx(u, y)

    y, u, _ = simulate_record(ARX, 40)
    fitted = si.fit(model, y, u=u, max_iterations=2).model
    if is_loaded:
        fitted.save(tmp_path / "model.json")
        fitted = si.load(tmp_path / "model.json", model=model)
    is_armed = True
    for length in (10, 20, 30):
        fitted.log_likelihood(y[:length], u=u[:length])
    values, draws = zip(*observed)
    assert set(values) == {7.0} and pyro.param("a") == 7.0
    assert len(set(draws)) == len(draws) >= 3
