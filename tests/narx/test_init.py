"""`fit_narx(init=)` keeps the model's form, and never decreases its likelihood."""

import numpy as np
import pytest
from support.problems import make_sticky_transition, simulate_example_1, simulate_example_2

import switchid as si

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")
EQUATIONS = [{"y[t-1]": 0.9, "u[t-1]": 0.5}, {"y[t-1]": 0.3, "u[t-1]": 1.0}, {"1": 1.0}]
CYCLE = 0.97 * np.eye(3) + 0.03 * np.roll(np.eye(3), 1, axis=1)


def make_restricted_model():
    return si.NarxModel(
        EQUATIONS,
        0.01,
        CYCLE,
        initial_probs=[0.5, 0.5, 0.0],
        degrees_of_freedom=3.0,
        switch_weights={"u[t]": np.roll(np.eye(3), 1, axis=1)},
    )


def sample_model(rng):
    """Draw a stable model with a random combination of the optional features."""
    n_modes = int(rng.integers(1, 4))
    equations = [
        {"1": rng.normal(), "y[t-1]": rng.uniform(-0.8, 0.8), "u[t]": rng.normal(), "u[t-2]": 1e-3}
        for _ in range(n_modes)
    ]
    transition = make_sticky_transition(n_modes, 0.9)
    if n_modes > 1 and rng.random() < 0.4:
        transition[1, 0] = 0.0
    features = {
        "initial_probs": rng.dirichlet(np.ones(n_modes)),
        "degrees_of_freedom": rng.uniform(1.5, 8.0, rng.choice([None, n_modes])),
        "switch_weights": {"y[t-2]": rng.choice([0.5, 30.0]) * rng.normal(size=transition.shape)},
        "lags": {"y": [5]},
    }
    return si.NarxModel(
        equations,
        10.0 ** rng.choice([-10, -2, -1, 0], n_modes),
        transition / transition.sum(1, keepdims=True),
        **{name: value for name, value in features.items() if rng.random() < 0.5},
    )


@pytest.mark.parametrize("seed", range(40))
def test_fit_is_at_least_as_likely_as_init(seed):
    rng = np.random.default_rng(seed)
    model, u = sample_model(rng), rng.standard_normal(300)
    y = model.simulate(u=u, seed=seed).y
    if seed % 2:
        y[100:110] = np.nan
    # The second fit starts at a maximum, where any change of form or objective is a decrease.
    for select in (False, True):
        fit = si.fit_narx(y, u=u, init=model, select=select)
        assert fit.model.log_likelihood(y, u=u) >= model.log_likelihood(y, u=u) - 1e-6
        model = fit.model


def test_collinear_terms_of_init_are_kept(rng):
    model = si.NarxModel([{"u0[t]": 1.0}, {"u1[t]": -1.0}], 0.01, make_sticky_transition(2, 0.95))
    u = np.tile(rng.standard_normal((300, 1)), 2)
    y = model.simulate(u=u).y
    fit = si.fit_narx(y, u=u, init=model, max_iterations=1)
    assert fit.log_likelihood >= model.log_likelihood(y, u=u)


def test_form_of_init_is_kept(rng):
    init, u = make_restricted_model(), rng.standard_normal(1000)
    model = si.fit_narx(init.simulate(u=u).y, u=u, init=init).model
    assert model.degrees_of_freedom is not None
    assert model.initial_probs.tolist() == [0.5, 0.5, 0.0]
    np.testing.assert_array_equal(model.transition == 0, CYCLE == 0)
    assert list(model.switch_weights) == ["u[t]"]


def test_arguments_override_the_form_of_init(rng):
    init, u = make_restricted_model(), rng.standard_normal(1000)
    model = si.fit_narx(
        init.simulate(u=u).y,
        u=u,
        init=init,
        noise="gaussian",
        initial_probs=[0.2, 0.3, 0.5],
        allowed_transitions=np.ones((3, 3)),
        switch_on=[],
    ).model
    assert model.degrees_of_freedom is None and model.switch_weights is None
    assert model.initial_probs.tolist() == [0.2, 0.3, 0.5] and (model.transition > 0).all()


def test_init_fixes_the_mode_order_and_replaces_the_search():
    problem = simulate_example_2(0)
    fit = si.fit_narx(problem.y, u=problem.u, init=problem.model)
    assert np.mean(fit.modes == problem.modes) > 0.98 and fit.structure.n_generations == 0


def test_wrong_terms_of_init_are_replaced():
    problem = simulate_example_1(0)
    equations = [{"y[t-1]": -0.9, "u[t-1]": 0.9, "u[t-2]": 0.1}, {"y[t-1]": -0.1, "u[t-1]": 0.5}]
    init = si.NarxModel(equations, 0.02, problem.model.transition)
    assert all(problem.check_terms(si.fit_narx(problem.y, u=problem.u, init=init, degree=2)))
