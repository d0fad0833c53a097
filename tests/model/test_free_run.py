"""`predict_free_run` against hand-written loops, the exact forecast mean and finite differences."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import switchid as si
from tests.support.guarded_models import (
    MODELS,
    build_saturation,
    build_thermostat,
    simulate_history,
)


@pytest.mark.parametrize("name", ["markov", "markov_state_space"])
def test_free_run_of_affine_markov_modes_equals_the_forecast_mean(name):
    model = MODELS[name]
    history, u = simulate_history(model)
    expected = model.forecast(history[0], u=history[1], future_u=u, n_samples=2).mean
    np.testing.assert_allclose(model.predict_free_run(u, history=history), expected, atol=1e-10)


@pytest.mark.parametrize("name", ["markov", "markov_state_space"])
def test_free_run_without_history_averages_the_mode_sequences(name):
    model, u = MODELS[name], np.array([0.3, -1.0, 0.7])
    transition, initial = model.transition.numpy(), model.initial_probs.numpy()
    expected = sum(
        initial[i]
        * transition[i, j]
        * transition[j, k]
        * model.simulate(u=u, modes=[i, j, k], noise=False).y
        for i, j, k in np.ndindex(2, 2, 2)
    )
    np.testing.assert_allclose(model.predict_free_run(u), expected, atol=1e-12)


def test_sharp_guards_reproduce_a_saturation():
    u, expected = np.random.default_rng(0).uniform(-2, 2, 100), [0.0]
    for value in u[:-1]:
        expected.append(0.8 * expected[-1] + 0.4 * np.clip(value, -1, 1))
    np.testing.assert_allclose(build_saturation().predict_free_run(u), expected, atol=1e-12)


def test_soft_partition_blends_the_modes_in_one_state():
    guard = si.Guard(None, 1, {"y[t-1]": 1.0}, 0.2, 0.5)
    equations = [{"y[t-1]": 0.9, "u[t]": 1.0}, {"y[t-1]": -0.3, "1": 0.1}]
    model = si.NarxModel(equations, 0.01, [[1, 0], [1, 0]], guards=[guard])
    u, y = np.random.default_rng(0).normal(size=30), [0.0]
    for value in u:
        firing = expit((y[-1] - 0.2) / 0.5)
        y.append((1 - firing) * (0.9 * y[-1] + value) + firing * (0.1 - 0.3 * y[-1]))
    np.testing.assert_allclose(model.predict_free_run(u), y[1:], atol=1e-12)


def test_narrow_hysteresis_keeps_its_limit_cycle():
    model = build_thermostat(width=1e-3)
    y = model.predict_free_run(steps=600, history=([19.8, 20.0], None))[-100:]
    assert 18.7 < y.min() < 19.2
    assert 20.8 < y.max() < 21.3


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_gradient_equals_finite_differences(name, has_history):
    model = MODELS[name]
    history, u = simulate_history(model, 8)
    assert torch.autograd.gradcheck(
        lambda inputs: model.predict_free_run(inputs, history=history if has_history else None),
        torch.tensor(u, requires_grad=True),
    )


def test_second_derivative_raises():
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.functional.hessian(
            lambda u: MODELS["functions"].predict_free_run(u).sum(), torch.ones(4)
        )


def test_result_has_the_index_of_the_inputs():
    model = MODELS["markov"]
    history, u = simulate_history(model)
    index = pd.date_range("2024", periods=len(history[0]) + len(u), freq="h")
    past = [pd.Series(each, index[: len(each)]) for each in history]
    future = pd.Series(u, index[-len(u) :])[::-1]
    expected = pd.Series(model.predict_free_run(u, history=history)[::-1], future.index, name="y")
    pd.testing.assert_series_equal(model.predict_free_run(future, history=past), expected)


def test_steps_continue_the_index_of_the_history():
    index = pd.date_range("2024", periods=5, freq="D")
    history = pd.DataFrame({"y": [20.0, 20.2]}, index[:2]), None
    result = build_thermostat().predict_free_run(steps=3, history=history)
    assert list(result.index) == list(index[2:])
    assert list(result.columns) == ["y"]


def test_list_of_records_gives_a_list():
    model = MODELS["markov"]
    (y, u), future = simulate_history(model)
    results = model.predict_free_run([future, future[:5]], history=([y, y[:9]], [u, u[:9]]))
    expected = model.predict_free_run(future[:5], history=(y[:9], u[:9]))
    np.testing.assert_array_equal(results[1], expected)
    assert list(map(len, model.predict_free_run([future, future[:5]]))) == [len(future), 5]


def test_divergence_names_the_step():
    model = si.NarxModel([{"y[t-1]^2": 1.0}], 1.0, [[1.0]])
    with pytest.raises(si.InputError, match="diverged at step 7"):  # 10 ** 2 ** 8 > 1e150
        model.predict_free_run(steps=20, history=([10.0], None))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 3}, "has the inputs"),
        ({"u": [1.0, np.nan]}, "missing value at row 1"),
        ({"u": [1.0], "history": ([1.0], [1.0])}, "at least 2 samples"),
        ({"u": [1.0], "history": ([1.0, np.nan], [1.0, 1.0])}, r"needs y\[t-1\]"),
        ({"u": [1.0], "history": [1.0]}, "must be a pair"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(si.InputError, match=message):
        MODELS["markov"].predict_free_run(**arguments)
