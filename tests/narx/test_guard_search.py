"""The guards that `fit_narx` finds by default."""

import numpy as np
import pytest
from support import guarded_plants as plants
from support.plants import simulate_setpoints

import switchid as si
from switchid.metrics import mode_accuracy


def fit_problem(problem, **arguments):
    return si.fit_narx(problem.y, u=problem.u, **problem.settings | arguments)


def list_boundaries(model):
    """The value of the first term at each guard's boundary, where the others are zero."""
    return sorted(g.threshold / next(iter(g.coefficients.values())) for g in model.guards)


@pytest.fixture(scope="module")
def saturation():
    problem = plants.simulate_saturation(0, sample_count=1500)
    return problem, fit_problem(problem)


@pytest.fixture(scope="module")
def thermostat():
    problem = plants.simulate_thermostat(0, sample_count=1000)
    return problem, fit_problem(problem)


def test_saturation_limits_are_at_the_intersections_of_the_equations(saturation):
    problem, fit = saturation
    assert fit.choices["switch_on"] == ["u[t-1]"]
    # The standard error of each intersection is about 0.006.
    assert list_boundaries(fit.model) == pytest.approx([-1, 1], abs=0.02)
    assert [guard.width for guard in fit.model.guards] == [0, 0]
    assert mode_accuracy(problem.modes, fit.modes) > 0.98


def test_thermostat_has_one_guard_per_edge(thermostat):
    model = thermostat[1].model
    assert {guard.source for guard in model.guards} == {0, 1}
    assert list_boundaries(model) == pytest.approx([19, 21], abs=0.03)
    assert np.array_equal(model.transition, np.eye(2))


def test_oblique_boundaries_are_two_planes():
    model = fit_problem(plants.simulate_bemporad(0, sample_count=1500)).model
    slopes = sorted(g.coefficients["u[t-1]"] / g.coefficients["y[t-1]"] for g in model.guards)
    assert slopes == pytest.approx([-0.25, 0.2], abs=0.02)
    assert list_boundaries(model) == pytest.approx([-2.5, 1.2], abs=0.05)


def test_guard_on_a_velocity_is_a_difference_of_positions():
    (guard,) = fit_problem(plants.simulate_position_friction(0, sample_count=3000)).model.guards
    assert set(guard.coefficients) == {"y[t-1]", "y[t-2]"} and guard.is_difference


def test_guard_without_noise_separates_the_samples():
    problem = plants.simulate_coulomb_friction(1, noise=0.0, sample_count=1000)
    model, y = fit_problem(problem).model, problem.y.ravel()[1:-1]
    assert y[y < 0].max() < list_boundaries(model)[0] < y[y > 0].min()
    assert model.guards[0].width == 0


def test_guard_may_use_a_current_input_that_no_equation_uses():
    equations = [{"y[t-1]": 0.8, "u[t-1]": 0.4}, {"y[t-1]": 0.5, "u[t-1]": 1.0}]
    guards = [si.Guard(None, 1, {"u[t]": 1}, 0.5)]
    u = np.random.default_rng(0).uniform(-2, 2, 1000)
    y = si.NarxModel(equations, 4e-4, [[1, 0], [1, 0]], guards=guards).simulate(u=u).y
    assert si.fit_narx(y, u=u).choices["switch_on"] == ["u[t]"]


@pytest.mark.parametrize("seed", range(3))
def test_markov_modes_that_set_the_level_get_no_guard(seed):
    fit = fit_problem(simulate_setpoints(seed))
    assert fit.model.guards == [] and fit.choices["switch_on"] == []


@pytest.mark.filterwarnings("ignore::switchid.FitWarning")
@pytest.mark.parametrize("arguments", [{"switch_on": None}, {"switch_on": []}, {"select": False}])
def test_constant_transitions_can_be_requested(thermostat, arguments):
    assert fit_problem(thermostat[0], lags=1, **arguments).model.guards == []


def test_choices_reproduce_the_guards(saturation):
    problem, fit = saturation
    repeated = fit_problem(problem, **fit.choices).model
    assert list_boundaries(repeated) == pytest.approx(list_boundaries(fit.model), abs=0.005)


def test_listed_terms_seed_the_search_and_give_switch_weights(saturation):
    problem = saturation[0]
    fit = fit_problem(problem, lags=1, switch_on=["u[t-1]"])
    assert list(fit.model.switch_weights) == ["u[t-1]"]
    assert mode_accuracy(problem.modes, fit.modes) > 0.95


def test_init_keeps_its_guards_and_its_likelihood(thermostat):
    problem, fit = thermostat
    refit = fit_problem(problem, init=fit.model)
    assert list_boundaries(refit.model) == pytest.approx(list_boundaries(fit.model), abs=0.01)
    assert refit.log_likelihood >= fit.log_likelihood - 1e-6


def test_guards_respect_labels_and_allowed_transitions():
    equations = [{"y[t-1]": 0.5, "1": offset} for offset in (0.0, 1.0, 2.0)]
    guards = [si.Guard(mode, (mode + 1) % 3, {"u[t-1]": 1}, 1.5) for mode in range(3)]
    u = np.random.default_rng(0).uniform(-2, 2, 1000)
    run = si.NarxModel(equations, 0.01, np.eye(3), guards=guards).simulate(u=u)
    allowed = np.eye(3) + np.roll(np.eye(3), 1, axis=1)
    labels = np.where(np.arange(1000) < 200, run.modes, -1)
    fit = si.fit_narx(run.y, u=u, n_modes=3, labels=labels, allowed_transitions=allowed)
    assert {(g.source, g.target) for g in fit.model.guards} == {(0, 1), (1, 2), (2, 0)}
    assert np.mean(fit.modes == run.modes) > 0.99


def test_standard_errors_equal_those_of_least_squares_in_each_mode(thermostat):
    problem, fit = thermostat
    regressor = problem.y.ravel()[:-1][fit.modes[1:] == 0]
    expected = float(fit.model.noise_variance[0] / regressor.var() / len(regressor)) ** 0.5
    assert fit.standard_errors.coefficients[0]["y[t-1]"] == pytest.approx(expected, rel=0.15)


def test_forecast_stays_within_the_guards(thermostat):
    problem, fit = thermostat
    samples = np.asarray(fit.model.forecast(problem.y, steps=200).samples)
    assert 18.5 < samples.min() < 19 and 21 < samples.max() < 21.5


def test_forecast_without_the_future_input_of_a_guard_is_rejected():
    guards = [si.Guard(None, 1, {"u[t]": 1}, 0)]
    model = si.NarxModel([{"1": 0.0}, {"1": 1.0}], 0.01, [[1, 0], [1, 0]], guards=guards)
    with pytest.raises(si.InputError, match="future_u"):
        model.forecast(np.zeros(5), u=np.zeros(5), steps=3)


def test_logistic_form_needs_a_list_of_terms(thermostat):
    with pytest.raises(si.InputError, match="needs a list of terms"):
        fit_problem(thermostat[0], switch_form="logistic")
