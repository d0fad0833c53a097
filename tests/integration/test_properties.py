"""Seeded properties that hold for both built-in families, and fuzzing of their parsers."""

import json
import subprocess
import sys
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.problems import simulate_example_1, simulate_example_2, simulate_random_state_space

import switchid as si
from switchid.core.containers import SignalNames
from switchid.model.terms import Notation, Term

pytestmark = pytest.mark.filterwarnings("ignore::switchid.FitWarning")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
few_examples = settings(seeded, max_examples=12)


def create_random_narx(rng, n_modes):
    terms = ["1", "y[t-1]", "y[t-2]", "u0[t]", "u1[t-1]", "y[t-1]*u0[t-1]"]
    return si.NarxModel(
        [{term: rng.uniform(-0.3, 0.3) for term in terms} for _ in range(n_modes)],
        rng.uniform(0.01, 0.2, n_modes),
        rng.dirichlet(np.ones(n_modes), n_modes),
    )


def simulate_random_narx(seed, n_modes, sample_count=80):
    rng = np.random.default_rng(seed)
    model, u = create_random_narx(rng, n_modes), rng.uniform(-1, 1, (sample_count, 2))
    return model, model.simulate(u=u, seed=seed).y, u


@few_examples
@given(st.integers(0, 999), st.floats(-8, 8), st.floats(-8, 8))
def test_modes_and_terms_are_scale_invariant(seed, y_power, u_power):
    problem = simulate_example_1(seed, 600)
    baseline = si.fit_narx(problem.y, u=problem.u, **problem.settings)
    scaled = si.fit_narx(problem.y * 10**y_power, u=problem.u * 10**u_power, **problem.settings)
    assert np.mean(baseline.modes == scaled.modes) > 0.995
    assert list(map(set, baseline.model.coefficients)) == list(map(set, scaled.model.coefficients))
    shift = baseline.n_scored * y_power * np.log(10)
    assert scaled.log_likelihood + shift == pytest.approx(baseline.log_likelihood, abs=0.01)


@few_examples
@given(st.integers(0, 999), st.floats(-1e7, 1e7), st.floats(-1e7, 1e7))
def test_modes_are_translation_invariant(seed, y_level, u_level):
    problem = simulate_example_2(seed, 800)
    options = {"n_modes": 4, "lags": 2, "keep": ["1"]}
    baseline = si.fit_narx(problem.y, u=problem.u, **options)
    transformed = si.fit_narx(problem.y + y_level, u=problem.u + u_level, **options)
    assert si.metrics.mode_accuracy(baseline.modes, transformed.modes) > 0.995
    assert transformed.log_likelihood == pytest.approx(baseline.log_likelihood, abs=0.01)


@few_examples
@given(st.integers(0, 999), st.permutations(range(3)))
def test_fit_is_invariant_to_record_and_column_order(seed, order):
    parts = [
        simulate_example_2(seed + i, sample_count) for i, sample_count in enumerate((400, 200, 650))
    ]
    y = [pd.Series(problem.y) for problem in parts]
    u = [
        pd.DataFrame({"drive": problem.u, "idle": np.cos(np.arange(len(problem.u)) ** 2)})
        for problem in parts
    ]
    baseline = si.fit_narx(y, u=u, n_modes=4)
    transformed = si.fit_narx(
        [y[i] for i in order], u=[u[i].iloc[:, ::-1] for i in order], n_modes=4
    )
    assert transformed.log_likelihood == pytest.approx(baseline.log_likelihood, abs=0.01)
    assert transformed.model.log_likelihood(y, u=u) == pytest.approx(transformed.log_likelihood)
    assert si.metrics.mode_accuracy([baseline.modes[i] for i in order], transformed.modes) > 0.995


@few_examples
@given(st.integers(0, 999), st.permutations(range(3)))
def test_results_are_equivariant_under_mode_permutation(seed, order):
    model, y, u = simulate_random_narx(seed, 3)
    other = si.NarxModel(
        [model.coefficients[k] for k in order],
        model.noise_variance[order],
        model.transition[order][:, order],
    )
    assert other.log_likelihood(y, u=u) == pytest.approx(model.log_likelihood(y, u=u))
    probs = model.smooth(y, u=u).mode_probs
    np.testing.assert_allclose(other.smooth(y, u=u).mode_probs, probs[:, order], atol=1e-12)
    assert (np.array(order)[other.decode(y, u=u)] == model.decode(y, u=u))[2:].all()


@few_examples
@given(st.integers(0, 999), st.integers(1, 6), st.floats(0, 0.5))
def test_no_result_is_nan_except_a_prediction_with_no_lags(seed, n_modes, missing):
    model, y, u = simulate_random_narx(seed, n_modes)
    rng = np.random.default_rng(seed)
    y[rng.integers(70)] *= 1e9
    y[:-2][rng.random(78) < missing] = np.nan
    filtered, forecast = model.filter(y, u=u), model.forecast(y, u=u, future_u=u[:5], n_samples=20)
    has_lags = np.isfinite(np.r_[np.nan, y[:-1]] + np.r_[np.nan, np.nan, y[:-2]])
    assert (np.isfinite(filtered.prediction) == has_lags).all()
    assert (np.isfinite(filtered.prediction_cov) == has_lags).all()
    for probs in (filtered.mode_probs, filtered.predicted_probs, model.smooth(y, u=u).mode_probs):
        np.testing.assert_allclose(probs.sum(1), 1)
    assert np.isfinite([*filtered.log_likelihoods, *forecast.mean, *forecast.interval()[1]]).all()


arbitrary_names = st.text(" []`*^-t1a\n/=", max_size=8) | st.text(max_size=6)


@seeded
@given(st.lists(arbitrary_names, min_size=2, max_size=2, unique=True))
@example(["mass [t]", "a[t-1]*b"])
@example(["1", "**2"])
def test_arbitrary_names_round_trip_through_terms_and_files(tmp_path_factory, names):
    notation = Notation(SignalNames((names[0],), True), SignalNames((names[1],), True))
    terms = list(map(Term, [(), ((0, 1),), ((0, 1), (0, 1), (1, 0)), ((1, 0), (1, 2))]))
    assert [notation.parse_term(notation.format_term(term)) for term in terms] == terms
    equation = {notation.format_term(term): 0.1 for term in terms}
    model = si.NarxModel([equation], 1.0, [[1.0]], outputs=names[:1], inputs=names[1:])
    path = tmp_path_factory.getbasetemp() / "names.json"
    model.save(path)
    loaded = si.load(path)
    assert loaded.coefficients == [equation] and loaded.outputs + loaded.inputs == names


@settings(seeded, max_examples=2000)
@given(st.lists(st.sampled_from([*"yu[]t-*^`019 +", "[t-1]", "[t]", "9" * 30, "٣"])).map("".join))
def test_term_parser_raises_only_input_error(text):
    notation = Notation(SignalNames(("y",)), SignalNames(("u",)))
    with suppress(si.InputError):
        term = notation.parse_term(text)
        assert notation.parse_term(notation.format_term(term)) == term


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers(-(10**30), 10**30)
    | st.sampled_from([0, 1, 2, -1, 1e308, 1e-320, "y", "u", "y[t-1]", "narx", "custom", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(arbitrary_names, inner, max_size=2),
    max_leaves=5,
)


def list_entries(node):
    """List every (container, key) in a JSON document."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [entry for key in keys for entry in [(node, key), *list_entries(node[key])]]


@pytest.fixture(scope="module", params=["narx", "state-space"])
def saved_model(request, tmp_path_factory):
    model = simulate_random_state_space(0, 5, 2).model
    if request.param == "narx":
        fields = simulate_example_1(0, 5).model.to_fields() | {
            "degrees_of_freedom": 4,
            "initial_probs": [0.5, 0.5],
            "switch_weights": {"u[t]": np.eye(2)},
            "switch_centres": {"u[t]": 1.0},
        }
        model = si.NarxModel(**fields)
    path = tmp_path_factory.mktemp("saved_model") / "model.json"
    model.save(path)
    return path, path.read_text()


@settings(seeded, max_examples=700)
@given(
    st.integers(0, 10**4), json_values, st.sampled_from(["replace", "replace", "delete", "rename"])
)
def test_loading_corrupt_fields_raises_only_input_error(saved_model, position, value, action):
    path, text = saved_model
    document = json.loads(text)
    options = list_entries(document)
    container, key = options[position % len(options)]
    old = container.pop(key) if action != "replace" else None
    if action == "replace":
        container[key] = value
    elif action == "rename" and isinstance(container, dict):
        container[str(value)] = old
    path.write_text(json.dumps(document))
    with suppress(si.InputError), warnings.catch_warnings(action="ignore"):
        model = si.load(path)
        assert not np.isnan(model.log_likelihood(np.ones(6), u=np.ones(6)))


@seeded
@given(st.integers(0, 10**4), st.binary(max_size=4), st.booleans())
def test_loading_corrupt_bytes_raises_only_input_error(
    saved_model, position, replacement, truncate
):
    path, text = saved_model
    content, offset = text.encode(), position % len(text)
    path.write_bytes(content[:offset] + replacement + (b"" if truncate else content[offset + 1 :]))
    with suppress(si.InputError):
        assert si.load(path).n_modes == 2


OVERSIZED_CALLS = """
import resource
import numpy as np, psutil, switchid as si
model = si.NarxModel([{"y[t-1]": 0.5}], 1.0, [[1.0]])
y = np.random.default_rng(0).random((100_000, 1))
wide = np.broadcast_to(y, (100_000, 20))
model.log_likelihood(y), si.fit_narx, si.fit_state_space
address_limit = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (address_limit, address_limit))
for call in (
    lambda: si.fit_narx(y, lags=10**4, degree=20),
    lambda: si.fit_narx(y, lags=range(1, 10**12)),
    lambda: si.fit_narx(y, n_modes=range(1, 10**12)),
    lambda: si.fit_narx(wide, n_modes=32, lags=1),
    lambda: si.fit_narx(y, search=si.Search(population=10**9)),
    lambda: si.fit_narx(y, lags=4000, search=si.Search.published(1, 0.1)),
    lambda: si.fit_narx(y, n_modes=32, switch_on=["y[t-1]"]),
    lambda: si.fit_state_space(y, n_states=51),
    lambda: si.fit_state_space(y, n_particles=10**9),
    lambda: model.simulate(steps=10**12),
    lambda: model.forecast(y, steps=10**4, n_samples=10**6),
):
    try:
        call()
    except si.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_oversized_problems_are_rejected_under_a_memory_limit():
    run = subprocess.run([sys.executable, "-c", OVERSIZED_CALLS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    lines = run.stdout.splitlines()
    assert len(lines) == 11 and all("limit" in line or " GB" in line for line in lines)
