"""Transitions at samples where a term of `switch_weights` is missing."""

import numpy as np
import pytest

import switchid as si

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")
EQUATIONS = [{"y[t-1]": 0.9, "u[t-1]": 0.5}, {"y[t-1]": 0.3, "u[t-1]": 1.0}]
ABSORBING = {"allowed_transitions": [[1, 1], [0, 1]], "initial_probs": [1, 0]}
GAP = slice(200, 230)


def make_fault_model(**arguments):
    transition = [[0.9995, 0.0005], [0.0, 1.0]]
    return si.NarxModel(EQUATIONS, 0.01, transition, initial_probs=[1, 0], **arguments)


def compute_fault_probability(model):
    """Return the filtered fault probability at the end of a gap in a healthy record."""
    u = np.random.default_rng(1).standard_normal(300)
    y = make_fault_model().simulate(u=u, modes=np.zeros(300, int)).y
    y[GAP] = np.nan
    return model.filter(y, u=u).mode_probs[GAP.stop - 1, 1]


def test_fitted_fault_probability_in_a_gap_is_that_of_constant_transitions(rng):
    u = rng.standard_normal(2500)
    y = make_fault_model().simulate(u=u, modes=np.arange(2500) >= 1900).y
    logistic = si.fit_narx(y, u=u, switch_on=["y[t-1]"], **ABSORBING).model
    constant = si.fit_narx(y, u=u, **ABSORBING).model
    assert compute_fault_probability(constant) == pytest.approx(30 / 1900, rel=0.05)
    # The pseudocount adds 10% to the one observed transition.
    assert compute_fault_probability(logistic) == pytest.approx(30 / 1900, rel=0.2)


def test_model_without_marginal_transition_holds_the_last_observed_term():
    model = make_fault_model(switch_weights={"y[t-1]": [[0.0, 0.1], [0.0, 0.0]]})
    assert compute_fault_probability(model) == pytest.approx(1 - 0.9995**30, rel=0.3)


def test_marginal_transition_applies_in_a_gap():
    model = make_fault_model(
        switch_weights={"y[t-1]": np.zeros((2, 2))}, marginal_transition=[[0.99, 0.01], [0, 1]]
    )
    # The first sample of the gap still has its lag.
    assert compute_fault_probability(model) == pytest.approx(1 - 0.9995 * 0.99**29, abs=1e-3)


def test_marginal_transition_averages_over_the_features_in_the_source_mode(rng):
    model = si.NarxModel(
        [{"1": 1.0}, {"1": -1.0}],
        0.09,
        [[0.99, 0.01], [0.1, 0.9]],
        switch_weights={"y[t-1]": [[0.0, 2.0], [-1.0, 0.0]]},
    )
    record = model.simulate(steps=4000)
    y = np.where(rng.random(4000) < 0.02, np.nan, record.y)
    fit = si.fit_narx(y, init=model)
    counts = np.zeros((2, 2))
    np.add.at(counts, (record.modes[:-1], record.modes[1:]), 1)
    totals = counts.sum(1, keepdims=True)
    standard_errors = np.sqrt(counts.prod(1, keepdims=True) / totals**3)
    assert (np.abs(fit.model.marginal_transition.numpy() - counts / totals) < standard_errors).all()
    assert fit.converged and fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"marginal_transition": np.eye(2), "switch_weights": None}, "requires switch_weights"),
        ({"marginal_transition": np.eye(3)}, "marginal_transition.*shape"),
        ({"marginal_transition": [[0.5, 0.6], [0, 1]]}, "marginal_transition.*sum to 1"),
        ({"marginal_transition": np.full((2, 2), 0.5)}, r"must be 0.*\(1, 0\)"),
    ],
)
def test_invalid_marginal_transition_is_rejected(arguments, message):
    with pytest.raises(si.InputError, match=message):
        make_fault_model(**{"switch_weights": {"y[t-1]": np.zeros((2, 2))}} | arguments)
