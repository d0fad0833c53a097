"""The exported systems, simulated without the model, against `predict_free_run`."""

import control
import numpy as np
import pytest

import switchid as si
from tests.support import guarded_models
from tests.support.guarded_models import MODELS, simulate_history

SHARP_MODELS = {
    "saturation": guarded_models.build_saturation(),
    "hysteresis": guarded_models.build_hysteresis(),
    "hidden_guard": guarded_models.build_hidden_guard(),
}


def simulate_pwa(system, x, mode, u):
    outputs, modes = [], []
    for inputs in u:
        point = np.concatenate((x, inputs))
        mode = next(
            region.target
            for region in system.regions
            if region.source == mode and (region.H @ point <= region.h).all()
        )
        outputs.append(system.C[mode] @ x + system.D[mode] @ inputs + system.output_offset[mode])
        x = system.A[mode] @ x + system.B[mode] @ inputs + system.state_offset[mode]
        modes.append(mode)
    return np.squeeze(outputs), modes


@pytest.mark.parametrize("name", SHARP_MODELS)
def test_pwa_simulation_equals_the_free_run(name):
    model = SHARP_MODELS[name]
    history, u = simulate_history(model, 200)
    system, start = model.to_pwa(), model.estimate_state(history)
    y, modes = simulate_pwa(system, start.x, start.mode, u[:, None])
    assert system.is_exact
    assert len(set(modes)) == model.n_modes
    np.testing.assert_allclose(y, model.predict_free_run(u, history=history), atol=1e-10)


def test_first_region_resolves_a_tie_as_the_guard_does():
    guard = si.Guard(None, 1, {"u[t]": 1.0}, 0.0)
    model = si.NarxModel([{"1": 5.0}, {"1": 7.0}], 1.0, [[1, 0], [1, 0]], guards=[guard])
    u = np.array([-1.0, 0.0, 1.0, 0.0])
    assert list(model.predict_free_run(u)) == [5, 5, 7, 5]
    assert list(simulate_pwa(model.to_pwa(), np.empty(0), 0, u[:, None])[0]) == [5, 5, 7, 5]
    response = control.input_output_response(model.to_control(nonlinear=True), np.arange(4), u)
    assert list(response.outputs) == [5, 5, 7, 5]


@pytest.mark.parametrize("name", ["logistic", "soft_hysteresis", "soft_hidden_guard"])
def test_hardening_rmse_is_the_error_of_the_pwa_simulation(name):
    model = MODELS[name]
    history, u = simulate_history(model)
    system, start = model.to_pwa(u, history=history), model.estimate_state(history)
    y = simulate_pwa(system, start.x, start.mode, u[:, None])[0]
    errors = y - model.predict_free_run(u, history=history)
    assert not system.is_exact
    np.testing.assert_allclose(system.hardening_rmse, np.sqrt((errors**2).mean(0)), rtol=1e-6)


def test_markov_modes_have_no_regions():
    system = MODELS["markov"].to_pwa()
    assert system.states == ["y[t-1]", "y[t-2]", "u[t-1]", "u[t-2]"]
    assert system.regions == []
    assert not system.is_exact


def test_pwa_rejects_a_nonlinear_term():
    with pytest.raises(si.InputError, match=r"got the term abs\(u\[t\] \+ 0.1\)"):
        MODELS["functions"].to_pwa()


@pytest.mark.parametrize("name", MODELS | SHARP_MODELS)
def test_control_simulation_equals_the_free_run(name):
    model = (MODELS | SHARP_MODELS)[name]
    history, u = simulate_history(model)
    system, start = model.to_control(nonlinear=True), model.estimate_state(history)
    response = control.input_output_response(system, np.arange(len(u)), u, start.control_state)
    expected = model.predict_free_run(u, history=history)
    np.testing.assert_allclose(np.squeeze(response.outputs.T), expected, atol=1e-10)


def test_exports_of_a_model_without_inputs():
    model, history = guarded_models.build_thermostat(), ([20.0, 20.2], None)
    start, expected = (
        model.estimate_state(history),
        model.predict_free_run(steps=50, history=history),
    )
    system = model.to_control(0.5, nonlinear=True)
    response = control.input_output_response(system, np.arange(50) / 2, 0, start.control_state)
    np.testing.assert_allclose(np.squeeze(response.outputs), expected)
    y = simulate_pwa(model.to_pwa(), start.x, start.mode, np.empty((50, 0)))[0]
    np.testing.assert_allclose(y, expected)
