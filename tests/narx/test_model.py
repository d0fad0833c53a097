"""`NarxModel`'s methods, against statsmodels, enumeration and hand calculations."""

import itertools
import pickle

import control
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy import signal, stats
from scipy.special import logsumexp, softmax
from support.problems import make_sticky_transition, simulate_example_1, simulate_example_2

import switchid as si

TRANSITION = np.array([[0.8, 0.2], [0.3, 0.7]])
SWITCH_WEIGHTS = {"switch_weights": {"y0[t-1]": [[0, 1], [2, 0]]}}


def make_two_output_model(**arguments):
    return si.NarxModel(
        [
            {"y0": {"y0[t-1]": 0.5, "u[t]": 1.0}, "y1": {"1": 0.3, "y0[t-2]*y1[t-1]": 0.1}},
            {"y0": {"y1[t-1]": -0.4}, "y1": {"u[t-1]^2": 0.7}},
        ],
        [[[0.2, 0.1], [0.1, 0.3]], [[0.5, -0.2], [-0.2, 0.4]]],
        TRANSITION,
        **arguments,
    )


def test_matches_statsmodels():
    problem = simulate_example_1(0, 300)
    model = si.NarxModel(problem.model.coefficients, [0.012, 0.02], TRANSITION)
    exog = np.column_stack([problem.y[:-1], problem.y[:-1] ** 2, problem.u[:-1]])
    reference_model = sm.tsa.MarkovRegression(
        problem.y[1:], 2, trend="n", exog=exog, switching_variance=True
    )
    reference = reference_model.smooth([0.8, 0.3, -0.905, 0, 0, -0.4, 0.9, 0.5, 0.012, 0.02])
    filtered = model.filter(problem.y, u=problem.u)
    assert model.log_likelihood(problem.y, u=problem.u) == pytest.approx(reference.llf, abs=1e-9)
    np.testing.assert_allclose(filtered.log_likelihoods[1:], reference.llf_obs, atol=1e-10)
    for actual, expected in (
        (filtered.mode_probs, reference.filtered_marginal_probabilities),
        (filtered.predicted_probs, reference.predicted_marginal_probabilities),
        (
            model.smooth(problem.y, u=problem.u).mode_probs,
            reference.smoothed_marginal_probabilities,
        ),
        (filtered.prediction, reference.predict(probabilities="predicted")),
    ):
        np.testing.assert_allclose(actual[1:], expected, atol=1e-10)
    assert np.isnan(filtered.prediction[0]) and filtered.log_likelihoods[0] == 0


def test_student_noise_and_logistic_transitions_match_enumeration(rng):
    weights = np.array([[0.0, 1.5], [-1.0, 0.0]])
    model = make_two_output_model(degrees_of_freedom=[3, 6], switch_weights={"u[t]": weights})
    y, u = rng.standard_normal((7, 2)), rng.standard_normal(7)
    paths, log_joints = list(itertools.product(range(2), repeat=7)), []
    for path in paths:
        log_joint = np.log(0.5)
        for t in range(1, 7):
            log_joint += np.log(
                softmax(np.log(TRANSITION) + weights * u[t], 1)[path[t - 1], path[t]]
            )
        for t in range(2, 7):
            mean = (
                [0.5 * y[t - 1, 0] + u[t], 0.3 + 0.1 * y[t - 2, 0] * y[t - 1, 1]],
                [-0.4 * y[t - 1, 1], 0.7 * u[t - 1] ** 2],
            )[path[t]]
            scale = model.noise_variance[path[t]].numpy()
            log_joint += stats.multivariate_t.logpdf(y[t], mean, scale, df=(3, 6)[path[t]])
        log_joints.append(log_joint)
    assert model.log_likelihood(y, u=u) == pytest.approx(logsumexp(log_joints))
    np.testing.assert_allclose(model.smooth(y, u=u).mode_probs[:, 1], softmax(log_joints) @ paths)
    assert tuple(model.decode(y, u=u)) == paths[np.argmax(log_joints)]


@pytest.mark.parametrize(
    "arguments", [{}, SWITCH_WEIGHTS, SWITCH_WEIGHTS | {"marginal_transition": TRANSITION}]
)
def test_stream_equals_the_causal_filter(rng, arguments):
    model, u = make_two_output_model(**arguments), rng.standard_normal(60)
    y = model.simulate(u=u).y
    y[20, 1] = y[40:46] = u[30] = np.nan
    batch, stream = model.filter(y, u=u), model.stream()
    pickle_sizes = []
    for t in range(60):
        if t == 10:
            for invalid_value in ([np.inf, 0.0], [1.0], "text"):
                with pytest.raises(si.InputError):
                    stream.update(invalid_value, u=0.0)
        update = stream.update(y[t], u=u[t])
        pickle_sizes.append(len(pickle.dumps(stream)))
        for name, value in vars(update).items():
            if value is not None:
                np.testing.assert_allclose(value, getattr(batch, name)[t], atol=1e-12)
    assert pickle_sizes[-1] == pickle_sizes[5]
    np.testing.assert_array_equal(model.filter(y[:25], u=u[:25]).mode_probs, batch.mode_probs[:25])


def test_prediction_covariance_matches_one_step_forecast_samples(rng):
    model, u = make_two_output_model(degrees_of_freedom=12), rng.standard_normal(21)
    y = model.simulate(u=u).y
    filtered = model.filter(y, u=u)
    samples = model.forecast(y[:-1], u=u[:-1], future_u=u[-1:], n_samples=100_000).samples[:, 0]
    np.testing.assert_allclose(samples.mean(0), filtered.prediction[-1], atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), filtered.prediction_cov[-1], atol=0.03)


def test_forecast_means_match_enumeration():
    problem = simulate_example_2(0, 103)
    model = si.NarxModel(problem.model.coefficients, 0.25, make_sticky_transition(4, 0.6))
    history = {"y": problem.y[:100], "u": problem.u[:100]}
    initial_probs = model.filter(**history).mode_probs[-1] @ make_sticky_transition(4, 0.6)
    mean = np.zeros(3)
    for path in itertools.product(range(4), repeat=3):
        probability = (
            initial_probs[path[0]] * make_sticky_transition(4, 0.6)[path[:-1], path[1:]].prod()
        )
        trajectory = model.simulate(
            u=problem.u[100:], modes=path, noise=False, history=tuple(history.values())
        )
        mean += probability * trajectory.y
    forecast = model.forecast(**history, future_u=problem.u[100:], n_samples=20_000)
    np.testing.assert_allclose(forecast.mean, mean, atol=1e-10)
    errors = forecast.samples.std(0) / np.sqrt(20_000)
    assert (np.abs(forecast.samples.mean(0) - mean) < 4 * errors).all()
    np.testing.assert_allclose(forecast.mode_probs[0], initial_probs)


def test_forecast_rejects_missing_inputs_and_history():
    problem = simulate_example_1(0, 50)
    with pytest.raises(si.InputError, match="future_u"):
        problem.model.forecast(problem.y, u=problem.u, steps=3)
    with pytest.raises(si.InputError, match="missing value"):
        problem.model.forecast(
            np.append(problem.y[:-1], np.nan), u=problem.u, future_u=problem.u[:3]
        )


def test_divergence_is_reported_with_its_step():
    model = si.NarxModel([{"1": 2.0, "y[t-1]^2": 1.0}], 0.01, [[1.0]])
    with pytest.raises(si.InputError, match="step 9"):
        model.simulate(steps=50, noise=False)
    locally_stable = si.NarxModel([{"y[t-1]^2": 0.5}], 0.2, [[1.0]])
    with pytest.warns(si.FitWarning, match="diverged, the first at step"):
        assert np.isfinite(locally_stable.forecast([0.0, 0.0], steps=100).mean).all()


def test_linear_mode_converts_to_a_state_space_system(rng):
    model = si.NarxModel([{"y[t-1]": 1.5, "y[t-2]": -0.7, "u[t]": 0.2, "u[t-2]": 1}], 1, [[1]])
    u = rng.standard_normal(30)
    expected = signal.lfilter([0.2, 0, 1], [1, -1.5, 0.7], u)
    np.testing.assert_allclose(model.simulate(u=u, noise=False).y, expected)
    system = model.to_control(dt=0.1)[0]
    np.testing.assert_allclose(control.forced_response(system, None, u).outputs, expected)
    np.testing.assert_allclose(np.poly(model.poles()[0].numpy()), [1, -1.5, 0.7])
    reference_model = si.NarxModel([{"y[t-1]": 0.5, "u[t-1]": 1.0}], 1, [[1]])
    impulse = np.eye(500)[0]
    error = (
        model.simulate(u=impulse, noise=False).y
        - reference_model.simulate(u=impulse, noise=False).y
    )
    assert si.metrics.h2_error(model, reference_model)[0] == pytest.approx(np.linalg.norm(error))
    with pytest.raises(si.InputError, match=r"y\[t-1\]\^2"):
        simulate_example_1(0, 10).model.poles()


def test_results_use_the_container_of_the_data(rng):
    model = si.NarxModel(
        [{"level[t-1]": 0.5, "pump[t]": 1.0}, {"valve[t-1]": -1.0}],
        [0.1, 0.2],
        TRANSITION,
        outputs=["level"],
        inputs=["pump", "valve"],
    )
    u = pd.DataFrame(rng.standard_normal((30, 2)), range(5, 35), ["pump", "valve"])
    y = model.simulate(u=u).y
    assert y.name == "level" and y.index.equals(u.index)
    filtered = model.filter(y, u=u[["valve", "pump"]])
    assert filtered.prediction.name == "level" and filtered.mode_probs.index.equals(u.index)
    tensors = model.filter(torch.tensor(y.to_numpy()), u=u.to_numpy())
    assert isinstance(tensors.prediction, torch.Tensor)
    np.testing.assert_allclose(tensors.prediction, filtered.prediction)
    by_record = model.smooth([y, y.iloc[:9]], u=[u, u.iloc[:9]])
    assert [len(each.modes) for each in by_record] == [30, 9]
    by_name = model.stream().update({"level": y.iloc[0]}, u=u.iloc[0][["valve", "pump"]])
    np.testing.assert_allclose(by_name.mode_probs, filtered.mode_probs.iloc[0])
    with pytest.raises(si.InputError, match="no column 'pump'"):
        model.filter(y, u=u.rename(columns={"pump": "fan"}))


def test_save_and_load_are_exact(tmp_path, rng):
    model = make_two_output_model(
        degrees_of_freedom=np.pi,
        switch_weights={"u[t]": rng.standard_normal((2, 2))},
        switch_centres={"u[t]": 0.1},
        marginal_transition=TRANSITION[::-1],
        initial_probs=[1 / 3, 2 / 3],
        lags={"u": [5]},
    )
    model.save(tmp_path / "one.json")
    loaded = si.load(tmp_path / "one.json")
    loaded.save(tmp_path / "two.json")
    assert (tmp_path / "one.json").read_text() == (tmp_path / "two.json").read_text()
    y, u = rng.standard_normal((20, 2)), rng.standard_normal(20)
    assert loaded.log_likelihood(y, u=u) == model.log_likelihood(y, u=u)


def test_count_parameters():
    assert make_two_output_model().count_parameters() == 6 + 2 * 3 + 2
    model = make_two_output_model(degrees_of_freedom=[3, 4], **SWITCH_WEIGHTS)
    assert model.count_parameters() == 6 + 2 * 3 + 2 + 2 * 2
