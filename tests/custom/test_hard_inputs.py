"""`si.fit` on degenerate, badly scaled and incomplete data."""

import random
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

import switchid as si
from switchid.metrics import mode_accuracy
from tests.support.custom_models import (
    ARX,
    FAMILIES,
    arx,
    fit_quietly,
    has_warning,
    make_transition,
    simulate_record,
)

both_families = pytest.mark.parametrize("model, true_model", FAMILIES.values(), ids=FAMILIES)
Y, U, MODES = simulate_record(ARX)


@pytest.fixture(scope="module")
def baseline():
    return si.fit(arx, Y, u=U)


def test_redundant_modes_are_reported():
    y, u, _ = simulate_record(ARX, 200, modes=np.zeros(200))
    fit = fit_quietly(partial(arx, n_modes=4), y, u=u)
    assert np.isfinite(fit.log_likelihood) and has_warning(fit, "is redundant")


def test_stuck_sensor_reaches_the_noise_floor():
    y, modes = Y.copy(), MODES.copy()
    y[200:300], modes[200:300] = y[199], 2
    fit = fit_quietly(partial(arx, n_modes=3), y, u=U)
    assert mode_accuracy(modes, fit.modes) > 0.97 and has_warning(fit, "floor")
    assert 1e-7 < fit.params["noise"].min() < 1e-5


@both_families
def test_noiseless_data_reach_the_noise_floor(model, true_model):
    y, u, modes = simulate_record(true_model, 300, noise=False)
    fit = fit_quietly(model, y, u=u)
    assert mode_accuracy(modes, fit.modes) > 0.99 and has_warning(fit, "floor")
    assert np.isfinite(fit.log_likelihood)


def test_constant_input_reports_the_unidentified_parameters():
    fit = fit_quietly(arx, Y, u=np.ones(500))
    assert has_warning(fit, "do not identify 'b', 'offset'")
    errors = fit.standard_errors
    assert errors["b"].isnan().all() and errors["offset"].isnan().all()
    assert errors["a"].isfinite().all()


def vector_model(u, y=None, n_outputs=3, full=True):
    level = pyro.param("level", torch.zeros(2, n_outputs))
    if full:
        cov = pyro.param("cov", torch.eye(n_outputs), constraint=constraints.positive_definite)
    else:
        noise = pyro.param("noise", torch.ones(n_outputs), constraint=constraints.positive)

    def emission(past_y, past_u):
        return (
            dist.MultivariateNormal(level, cov) if full else dist.Normal(level, noise).to_event(1)
        )

    chain = si.MarkovChain(make_transition(), duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u), obs=y)


def test_linearly_dependent_outputs_keep_a_positive_definite_covariance(rng):
    y = 4 * MODES[:, None] + rng.standard_normal((500, 2))
    fit = fit_quietly(vector_model, np.column_stack([y, y.sum(1)]))
    assert torch.linalg.eigvalsh(fit.params["cov"]).min() > 0 and has_warning(fit, "floor")
    assert mode_accuracy(MODES, fit.modes) > 0.99


def test_likelihood_is_nondecreasing_for_quantized_or_73_outputs(rng):
    wide = MODES[:150, None] + rng.standard_normal((150, 73))
    init = {"level": np.outer([0.4, 0.6], np.ones(73))}
    for fit in (
        fit_quietly(arx, np.round(Y), u=U, init={"a": [0.5, -0.5]}),
        fit_quietly(partial(vector_model, n_outputs=73, full=False), wide, init=init),
    ):
        assert np.diff(fit.history["log_likelihood"]).min() > -1e-9 and fit.converged
        assert mode_accuracy(MODES[: len(fit.modes)], fit.modes) > 0.95


@pytest.mark.parametrize("factor, level", [(1e6, 0.0), (1e-6, 0.0), (1.0, 1e5)])
def test_regression_is_invariant_to_units_and_offset(baseline, factor, level):
    fit = si.fit(arx, factor * Y + level, u=U)
    assert (fit.modes == baseline.modes).all()
    assert fit.log_likelihood + 499 * np.log(factor) == pytest.approx(
        baseline.log_likelihood, abs=0.01
    )
    np.testing.assert_allclose(fit.params["b"] / factor, baseline.params["b"], atol=1e-3)
    np.testing.assert_allclose(fit.standard_errors["a"], baseline.standard_errors["a"], rtol=0.02)


@pytest.mark.parametrize("factor", [1e6, pytest.param(1e-6, marks=pytest.mark.slow)])
def test_linear_model_is_invariant_to_units(factor):
    model, true_model = FAMILIES["linear"]
    y, u, modes = simulate_record(true_model, 300)
    fit = si.fit(model, factor * y, u=u)
    assert np.mean(fit.modes == modes) > 0.92
    assert fit.params["B"].item() / factor == pytest.approx(1.0, abs=0.05)


@both_families
@pytest.mark.parametrize("initial", [None, [[0.9, 0.1], [0.0, 1.0]]])
def test_absorbing_mode_is_recovered(model, true_model, initial):
    y, u, modes = simulate_record(true_model, 200, modes=np.arange(200) >= 120)
    fit = si.fit(partial(model, initial=initial), y, u=u)
    assert np.mean(fit.modes == modes) > 0.98
    assert np.mean(fit.model.filter(y, u=u).mode_probs.argmax(1) == modes) > 0.95
    assert initial is None or fit.params["P"][1].tolist() == [0.0, 1.0]


@both_families
def test_one_iteration_has_not_converged(model, true_model):
    y, u, _ = simulate_record(true_model, 100)
    with pytest.warns(si.FitWarning) as caught:
        fit = si.fit(model, y, u=u, max_iterations=1)
    assert not fit.converged and fit.n_iterations == 1
    assert [str(each.message) for each in caught] == fit.warnings


def test_switch_index_is_not_shifted_by_lags():
    y, u, modes = simulate_record(ARX, 90, modes=np.arange(90) >= 50)
    assert (si.fit(partial(arx, lags=3), y, u=u).modes == modes).all()


def test_containers_and_types_give_the_result_of_float64():
    y, u = np.round(10 * Y[:200]), U[:200] > 0
    gap, options = np.arange(200) == 9, {"init": {"a": [0.5, -0.5]}, "max_iterations": 3}
    expected = fit_quietly(arx, np.where(gap, np.nan, y), u=u.astype(float), **options)
    index, strided = pd.date_range("2020", periods=200), np.repeat(u, 2)[::2]
    strided.flags.writeable = False
    nullable = pd.Series(y, index, "Int64", "level").mask(gap)
    for outputs, inputs in [
        (np.ma.array(y.astype(int), mask=gap), strided),
        (torch.tensor(np.where(gap, np.nan, y), dtype=torch.float32), torch.tensor(u)),
        (nullable, pd.Series(u, index, name="pump")),
    ]:
        fit = fit_quietly(arx, outputs, u=inputs, **options)
        assert fit.log_likelihood == expected.log_likelihood
    assert fit.modes.index.equals(index) and fit.model.outputs == ["level"]


def test_columns_are_matched_by_name(rng):
    frame = pd.DataFrame(rng.standard_normal((60, 3)) * [1, 2, 3], columns=list("abc"))
    fit = fit_quietly(vector_model, frame, max_iterations=2)
    assert fit.model.log_likelihood(frame[list("cab")]) == fit.log_likelihood


def test_record_shorter_than_its_lags_is_reported():
    ys, us = np.split(Y[:343], [300, 341]), np.split(U[:343], [300, 341])
    fit = fit_quietly(partial(arx, lags=2), ys, u=us)
    assert has_warning(fit, "record 2") and fit.n_scored == 298 + 39
    parts = [fit.model.log_likelihood(y, u=u) for y, u in zip(ys, us)]
    assert fit.log_likelihood == pytest.approx(sum(parts)) and parts[2] == 0
    assert fit.history["log_likelihood"].iloc[-1] == pytest.approx(fit.log_likelihood, abs=0.01)


@both_families
def test_gaps_do_not_shift_time(model, true_model):
    y, u, modes = simulate_record(true_model, 300)
    y[:3] = y[100:110] = np.nan
    if model is arx:
        u[200] = np.nan
    fit = si.fit(model, y, u=u)
    assert fit.n_scored == (283 if model is arx else 287)
    assert len(fit.modes) == 300 and mode_accuracy(modes, fit.modes) > 0.92


@both_families
def test_fit_is_reproducible_and_preserves_global_state(model, true_model, pyro_sandbox):
    y, u, _ = simulate_record(true_model, 150)
    first = si.fit(model, y, u=u)
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(5)
    user_param = pyro.param("P", torch.zeros(3))

    def get_rng_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

    before = get_rng_states()
    with torch.no_grad(), pyro.poutine.trace() as outer:
        second = si.fit(model, y, u=u)
        second.model.forecast(y, u=u, future_u=u[:3])
    torch.testing.assert_close(first.params, second.params, rtol=0, atol=0)
    assert get_rng_states() == before and torch.get_default_dtype() == torch.float32
    assert (
        list(pyro.get_param_store()) == ["P"]
        and pyro.param("P") is user_param
        and not outer.trace.nodes
    )


def test_interrupt_propagates_and_restores_global_state():
    calls = iter(range(40))

    def model(u, y=None):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return arx(u, y)

    with pytest.raises(KeyboardInterrupt):
        si.fit(model, Y, u=U)
    assert torch.get_default_dtype() == torch.float32 and not pyro.poutine.runtime.am_i_wrapped()


@both_families
@pytest.mark.slow
def test_a_thousand_short_records_share_one_evaluation(model, true_model):
    y, u, modes = simulate_record(true_model, 8000)
    calls = []

    def counting_model(u, y=None):
        calls.append(len(u))
        return model(u, y)

    fit = si.fit(counting_model, np.split(y, 1000), u=np.split(u, 1000))
    assert len(calls) < 1000 and mode_accuracy(modes, np.concatenate(fit.modes)) > 0.88


@pytest.mark.slow
def test_a_rare_mode_is_found_in_a_long_record():
    y, u, modes = simulate_record(ARX, 60_000, modes=abs(np.arange(60_000) - 31_240) < 100)
    assert np.sum(si.fit(arx, y, u=u, progress=False).modes != modes) < 5


def test_standard_errors_are_none_above_500_parameters(rng):
    y = rng.standard_normal((170, 167))
    model = partial(vector_model, n_outputs=167, full=False)
    assert fit_quietly(model, y, max_iterations=1).standard_errors is None
