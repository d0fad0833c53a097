"""Guards: their order semantics, M-step, text and use in a `NarxModel`."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import expit

import switchid as si
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guards import GuardedTransitions
from switchid.transitions.statistics import TransitionStatistics, build_start_mask

GUARDS = [
    si.Guard(None, 2, {"a": 1.0, "b": -0.5}, 0.8, 0.3),
    si.Guard(0, 1, {"b": -1.0}, 0.2, 0.5),
    si.Guard(1, 2, {"a": 1.0, "b": -1.0}, 0.0, 0.4),
]
BASE = np.array([[0.9, 0.1, 0.0], [0.2, 0.7, 0.1], [0.5, 0.0, 0.5]])
MODEL = GuardedTransitions.from_guards(GUARDS, BASE)
THERMOSTAT = si.NarxModel(
    [{"1": 0.1, "y[t-1]": 0.99}, {"1": 0.3, "y[t-1]": 0.99}],
    1e-4,
    np.eye(2),
    guards=[si.Guard(0, 1, {"y[t-1]": -1}, -19), si.Guard(1, 0, {"y[t-1]": 1}, 21)],
)


def test_transitions_equal_enumeration_of_the_guards_that_fire():
    a, b = 0.7, -0.4
    probs = expit([(a - 0.5 * b - 0.8) / 0.3, (-b - 0.2) / 0.5, (a - b) / 0.4])
    expected = np.zeros((3, 3))
    for source, fired in product(range(3), product([False, True], repeat=3)):
        targets = [g.target for g, f in zip(GUARDS, fired) if f and g.source in (None, source)]
        row = np.eye(3)[targets[0]] if targets else BASE[source]
        expected[source] += np.where(fired, probs, 1 - probs).prod() * row
    assert np.exp(MODEL.compute_log_transition(np.array([[a], [b]]))[0]) == pytest.approx(expected)


def test_permuting_modes_permutes_the_transitions():
    features, order = np.random.default_rng(0).normal(size=(2, 5)), np.array([2, 0, 1])
    expected = MODEL.compute_log_transition(features)[:, order][:, :, order]
    assert MODEL.permute_modes(order).compute_log_transition(features) == pytest.approx(expected)


def test_m_step_increases_the_objective_and_recovers_the_guards():
    generator, offsets = np.random.default_rng(0), np.array([0, 20_000])
    features = TransitionFeatures.from_values(generator.normal(size=(2, offsets[1])), offsets)
    path = MODEL.build_chain(features.values).sample_prior(1, offsets[1], generator)[0]
    statistics = TransitionStatistics.from_path(
        path, build_start_mask(offsets), 3, time_varying=True
    )
    model = replace(MODEL, rules=tuple(replace(each, threshold=0.5, width=1.0) for each in GUARDS))
    objectives = []
    for _ in range(25):
        model = model.maximize(statistics, features)
        log_probs = model.compute_log_transition(features.values)[statistics.counts > 0]
        objectives.append(log_probs.sum() + model.compute_log_prior(features))
    assert np.diff(objectives).min() > -1e-8
    for fitted, expected in zip(model.guards, GUARDS):  # standard errors are under 0.025
        assert fitted.coefficients == pytest.approx(expected.coefficients, abs=0.08)
        assert fitted.threshold == pytest.approx(expected.threshold, abs=0.08)
        assert fitted.width == pytest.approx(expected.width, abs=0.08)
    assert model.guards[2].is_difference and model.parameter_count == 4 + 3 + 2 + 2


@pytest.mark.parametrize(
    ("guard", "text"),
    [
        (si.Guard(0, 1, {"room[t-1]": -1}, -19.0213), "0 -> 1 when room[t-1] < 19.02"),
        (si.Guard(None, 0, {"a": -1, "b": 0.25}, 0), "any -> 0 when a - 0.25 b < 0"),
        (si.Guard(1, 0, {"p[t]": 1}, 101325.25), "1 -> 0 when p[t] > 101325.25"),
    ],
)
def test_guard_prints_as_a_rule(guard, text):
    assert str(guard) == text


def test_sharp_guards_keep_a_simulation_between_their_thresholds():
    y = np.asarray(THERMOSTAT.simulate(steps=2000).y)[500:]
    assert 18.8 < y.min() < 19 and 21 < y.max() < 21.2


def test_saved_guards_give_the_same_model(tmp_path):
    THERMOSTAT.save(tmp_path / "model.json")
    loaded, y = si.load(tmp_path / "model.json"), THERMOSTAT.simulate(steps=400).y
    assert loaded.guards == THERMOSTAT.guards
    assert loaded.log_likelihood(y) == THERMOSTAT.log_likelihood(y)


def test_guards_of_two_mode_switch_weights_give_the_same_likelihood():
    equations, weights = [{"y[t-1]": 0.5}, {"u[t]": 1.0}], {"u[t]": [[0.5, 2.0], [-3.0, 0.0]]}
    logistic = si.NarxModel(equations, 0.5, [[0.8, 0.2], [0.3, 0.7]], switch_weights=weights)
    guarded = si.NarxModel(equations, 0.5, np.eye(2), guards=logistic.guards)
    u = np.random.default_rng(0).normal(size=200)
    y = logistic.simulate(u=u).y
    assert guarded.log_likelihood(y, u=u) == pytest.approx(logistic.log_likelihood(y, u=u))


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ({"target": 2}, "names mode 2"),
        ({"width": -1}, "width must be at least 0"),
        ({"threshold": np.nan}, "threshold"),
        ({"coefficients": {}}, "at least one term"),
        ({"coefficients": {"y[t]": 1}}, "Output lags"),
        ({"limit": 1}, "a dict with the keys"),
    ],
)
def test_invalid_guard_is_rejected(guard, message):
    guard = {"source": 0, "target": 1, "coefficients": {"y[t-1]": 1}, "threshold": 0} | guard
    with pytest.raises(si.InputError, match=message):
        si.NarxModel([{"1": 0.0}, {"1": 1.0}], 1.0, np.eye(2), guards=[guard])
