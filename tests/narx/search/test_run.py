"""A search's result does not depend on torch's global state."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.problems import simulate_example_1, simulate_example_2

import switchid as si
from switchid.narx.search.default import DefaultStrategy

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")

SEARCHES = {
    "default": si.Search(population=70, generations=3),
    "published": si.Search.published(0.5, 0.01, population=70, generations=2, cost_updates=1),
}


@contextmanager
def override_setting(get_value, set_value, value):
    previous = get_value()
    set_value(value)
    try:
        yield
    finally:
        set_value(previous)


set_default_dtype = partial(override_setting, torch.get_default_dtype, torch.set_default_dtype)
CONTEXTS = {
    # Any tensor created on the default device has no data there, and fails the fit.
    "meta device": partial(torch.device, "meta"),
    "float16": partial(set_default_dtype, torch.float16),
    "float64": partial(set_default_dtype, torch.float64),
    "inference mode": torch.inference_mode,
    "no grad": torch.no_grad,
    "two threads": partial(override_setting, torch.get_num_threads, torch.set_num_threads, 2),
}


def fit_example(search):
    problem = simulate_example_2(0, 400)
    return si.fit_narx(problem.y, u=problem.u, n_modes=4, lags=2, search=search, device="cpu")


@pytest.fixture(scope="module", params=SEARCHES)
def reference(request):
    return SEARCHES[request.param], fit_example(SEARCHES[request.param])


@pytest.mark.parametrize("context", CONTEXTS)
def test_result_is_independent_of_torch_state(reference, context):
    search, expected = reference
    with CONTEXTS[context]():
        fit = fit_example(search)
    assert_allclose(fit.history.cost, expected.history.cost, rtol=1e-12)
    assert_allclose(fit.structure.terms.probs, expected.structure.terms.probs, rtol=1e-9)


def test_callback_runs_outside_inference_mode():
    problem, flags = simulate_example_1(0, 300), []

    def record_flag(iteration, model):
        flags.append(torch.is_inference_mode_enabled())

    si.fit_narx(problem.y, u=problem.u, callback=record_flag)
    assert flags and not any(flags)


def test_second_pass_finds_a_mode_between_the_first_segments(monkeypatch, rng):
    settings = replace(DefaultStrategy.settings, max_sample_count=2000)
    monkeypatch.setattr(DefaultStrategy, "settings", settings)
    # The first pass reads 40 samples in every 500 or so, starting at sample 0.
    modes, u = np.arange(20_000) // 130 % 2, rng.normal(size=20_000)
    modes[200:300] = 2
    y = np.array([1.0, -1.0, 3.0])[modes] * u + 0.1 * rng.normal(size=20_000)
    fit = si.fit_narx(y, u=u, n_modes=3, terms=["u[t]"], select=False)
    assert np.mean(fit.modes[200:300] == 2) > 0.95
