"""The methods of `StateSpaceModel`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.problems import make_sticky_transition

import switchid as si
from tests.state_space.systems import build_resonators, replace_fields
from tests.support.linear_oracles import sample_matrices

pytestmark = pytest.mark.filterwarnings("error")


def test_stream_equals_filter(model, rng):
    u = rng.standard_normal(200)
    y = model.simulate(u=u).y
    y[50:55] = np.nan
    filtered, stream = model.filter(y, u=u, seed=3), model.stream(seed=3)
    for t in range(200):
        if t == 20:  # a rejected update must leave the stream unchanged
            with pytest.raises(si.InputError, match=r"(row|sample) 20"):
                stream.update(y[t], u=np.nan)
        for name, value in vars(stream.update(y[t], u=u[t])).items():
            assert_allclose(value, getattr(filtered, name)[t], rtol=1e-12, err_msg=name)


def test_filter_is_causal(model, rng):
    u = rng.standard_normal(200)
    y = model.simulate(u=u).y
    assert_array_equal(model.filter(y[:90], u=u[:90]).states, model.filter(y, u=u).states[:90])


def test_log_likelihood_is_the_sum_of_the_filter_terms(model, rng):
    u = rng.standard_normal(200)
    y = model.simulate(u=u).y
    terms = model.filter(y, u=u, seed=3).log_likelihoods
    assert_allclose(model.log_likelihood(y, u=u, seed=3), terms.sum())


def test_save_and_load_round_trip(model, tmp_path):
    minimal = si.StateSpaceModel(A=[[0.5]], C=[[1.0]], Q=[[0.0]], R=[[1.0]], outputs=["a [*]"])
    for original in (model, minimal):
        original.save(tmp_path / "model.json")
        loaded = si.load(tmp_path / "model.json")
        assert (loaded.outputs, loaded.inputs) == (original.outputs, original.inputs)
        for name, value in original.to_fields().items():
            assert torch.equal(getattr(loaded, name), value)


def test_simulation_follows_the_model_equations(model, rng):
    u, modes = rng.standard_normal((6, 1)), [0, 1, 1, 0, 1, 0]
    simulation = model.simulate(u=u, modes=modes, noise=False)
    z, inputs = model.initial_mean, torch.tensor(u)
    for t, k in enumerate(modes):
        if t:
            z = model.A[k] @ z + model.B[k] @ inputs[t - 1] + model.state_offset[k]
        assert_allclose(simulation.states[t], z)
        expected = model.C[k] @ z + model.D[k] @ inputs[t] + model.output_offset[k]
        assert_allclose(simulation.y[t], expected)


def test_control_systems_have_the_same_response_and_poles(model, rng):
    import control

    u = rng.standard_normal(30)
    for k, system in enumerate(model.to_control()):
        single_mode = si.StateSpaceModel(**{name: getattr(model, name)[k] for name in "ABCDQR"})
        expected = control.forced_response(system, None, u).outputs
        assert_allclose(single_mode.simulate(u=u, noise=False).y, expected, atol=1e-12)
        assert_allclose(np.sort_complex(model.poles()[k].numpy()), np.sort_complex(system.poles()))


def test_forecast_intervals_have_nominal_coverage(model, rng):
    is_covered = []
    for seed in range(300):
        u = rng.standard_normal(25)
        y = model.simulate(u=u, seed=seed).y
        forecast = model.forecast(y[:20], u=u[:20], future_u=u[20:], n_samples=99, seed=seed)
        low, high = forecast.interval(0.9)
        is_covered.append((low < y[20:]) & (y[20:] < high))
    assert_allclose(np.mean(is_covered, axis=0), 0.9, atol=3.5 * np.sqrt(0.09 / 300))


def test_parameter_count_excludes_the_state_basis(model):
    # Per mode A, B, C, D, both offsets, Q and R; an affine basis change; two transition parameters.
    assert model.count_parameters() == 2 * (4 + 2 + 2 + 1 + 3 + 3 + 1) - 6 + 2
    assert build_resonators().count_parameters() == 2 * 4 + (2 + 2 + 1 + 3 + 1) - 4 + 2


def test_parameter_count_of_one_mode_is_that_of_armax(rng):
    # ARMAX of order 2: a1, a2, b0, b1, b2, c1, c2, the intercept and the noise variance.
    assert si.StateSpaceModel(**sample_matrices(rng, 1)).count_parameters() == 9


@pytest.mark.parametrize("magnitude", [1e6, 1e149])
def test_inference_recovers_after_an_outlier(problem, magnitude):
    y = problem.y.copy()
    y[5] = magnitude
    for infer in (problem.model.filter, problem.model.smooth):
        result, expected = infer(y, u=problem.u), infer(problem.y, u=problem.u)
        assert np.isfinite(result.states).all()
        assert_allclose(result.mode_probs.sum(1), 1.0)
        assert np.abs(result.mode_probs - expected.mode_probs)[-50:].mean() < 0.05


def test_overflowing_state_gives_a_path_and_zero_likelihood(problem):
    unstable = replace_fields(problem.model, A=1e200 * np.ones((2, 2)))
    assert unstable.decode(problem.y, u=problem.u).shape == (600,)
    assert unstable.log_likelihood(problem.y, u=problem.u) < -1e4
    with pytest.raises(si.InputError, match="diverged at step"):
        unstable.simulate(u=problem.u)


def test_overflowing_mode_does_not_affect_the_others(rng):
    shared = {"C": [[1.0]], "Q": [[1.0]], "R": [[0.1]]}
    transition, y = make_sticky_transition(2, 0.9), rng.standard_normal(50)
    filtered = si.StateSpaceModel(A=[[[0.5]], [[1e200]]], **shared, transition=transition).filter(y)
    expected = si.StateSpaceModel(A=[[0.5]], **shared).filter(y)
    assert not np.isnan(filtered.prediction).any()
    assert_allclose(filtered.states[1:], expected.states[1:], atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transition": [[0.9, 0.3], [0.1, 0.7]]}, "transposed"),
        ({"transition": make_sticky_transition(3, 0.9)}, "mode axis"),
        ({"initial_mean": np.zeros((2, 2))}, "no mode axis"),
        ({"A": [np.eye(2), np.eye(3)]}, r"\(2, 2\) in mode 0, \(3, 3\) in mode 1"),
    ],
)
def test_invalid_matrices_are_rejected(model, changes, message):
    with pytest.raises(si.InputError, match=message):
        replace_fields(model, **changes)


def test_forecast_requires_future_inputs(problem):
    with pytest.raises(si.InputError, match="future_u"):
        problem.model.forecast(problem.y, u=problem.u, steps=3)
