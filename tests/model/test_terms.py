"""Functions in terms: their text, their values, and fits that select them."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import switchid as si
from switchid.core.containers import SignalNames
from switchid.model.terms import FunctionCall, Notation, Term

NOTATION = Notation(SignalNames(("y",)), SignalNames(("u",)))
FUNCTIONS = {
    "abs": np.abs,
    "sign": np.sign,
    "sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "exp": np.exp,
}
TOKENS = [*"yu()+-*/`^ .1e", "abs(", "exp(", "y[t-1]", "u[t]", "[t]", "0.5", "1e999", "0"]
token_texts = st.lists(st.sampled_from(TOKENS), max_size=10).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sign( -y[t-2]+y[t-1] )", "sign(y[t-1] - y[t-2])"),
        ("relu(.5 - 2.0*u[t])*y[t-1]", "y[t-1]*relu(-2*u[t] + 0.5)"),
        ("tanh(u[t]/4 + u[t] - 1e-7)*tanh(1.25*u[t]-1e-7)", "tanh(1.25*u[t] - 1e-07)^2"),
    ],
)
def test_text_is_canonical(text, expected):
    assert NOTATION.format_term(NOTATION.parse_term(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "abs(1)",
        "abs(u[t] - u[t])",
        "abs(sin(u[t]))",
        "log(u[t])",
        "abs(u[t]^2)",
        "abs(u[t]/0)",
        "abs(y[t])",
        "abs(u[t]",
        "abs(u[t]*u[t])",
        "abs(1e999*u[t])",
        "abs(u[t]+)",
    ],
)
def test_invalid_call_is_rejected(text):
    with pytest.raises(si.InputError):
        NOTATION.parse_term(text)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(token_texts)
def test_any_argument_round_trips_or_raises_input_error(text):
    term = Term()
    with suppress(si.InputError):
        term = NOTATION.parse_term(f"abs({text}u[t])")
    assert NOTATION.parse_term(NOTATION.format_term(term)) == term


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(token_texts, min_size=2, max_size=2, unique=True))
def test_names_with_syntax_round_trip_in_calls(names):
    notation = Notation(SignalNames((names[0],), True), SignalNames((names[1],), True))
    calls = FunctionCall("abs", ((0, 1), (1, 0)), (1.0, -0.5), 2.0), FunctionCall("exp", ((1, 0),))
    for term in Term(((0, 1), (1, 0))), Term(((0, 1),), calls), Term(((1, 0),), calls[1:]):
        assert notation.parse_term(notation.format_term(term)) == term


@pytest.mark.parametrize("name", ["abs", "abs(x)", "abs(x", "exp(1)*x", "sin(2)"])
def test_name_like_a_call_is_a_signal(name):
    notation = Notation(SignalNames((name,), True), SignalNames(()))
    assert notation.parse_term(f"{name}[t-1]*{name}[t-2]") == Term(((0, 1), (0, 2)))
    assert notation.format_term(Term(((0, 1),))) == f"{name}[t-1]"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_saved_model_evaluates_the_function(name, tmp_path):
    si.NarxModel([{f"u[t]*{name}(2*u[t-1] - u[t] + 1)": 3.0}], 1.0, [[1.0]]).save(tmp_path / "m")
    model, u = (
        si.load(tmp_path / "m"),
        np.append([0.0, 1.0], np.random.default_rng(0).normal(size=20)),
    )
    expected = 3 * u[1:] * FUNCTIONS[name](2 * u[:-1] - u[1:] + 1)
    np.testing.assert_allclose(model.filter(u, u=u).prediction, [np.nan, *expected], atol=1e-12)
    np.testing.assert_allclose(model.simulate(u=u, noise=False).y[1:], expected, atol=1e-12)


def test_fit_selects_coulomb_friction():
    equation = {"y[t-1]": 0.8, "u[t-1]": 0.4, "sign(y[t-1])": -0.2}
    u = np.random.default_rng(0).uniform(-2, 2, 600)
    y = si.NarxModel([equation], 4e-4, [[1.0]]).simulate(u=u).y
    fit = si.fit_narx(y, u=u, n_modes=1, functions=["abs", "sign"])
    estimates, errors = fit.model.coefficients[0], fit.standard_errors.coefficients[0]
    assert estimates.keys() == equation.keys()
    assert all(abs(estimates[term] - equation[term]) < 4 * errors[term] for term in equation)


def test_overflow_in_a_fit_names_the_term():
    y, u = np.random.default_rng(0).normal(1000, size=(2, 100))
    with pytest.raises(si.InputError, match=r"exp\(y\[t-1\]\) overflow"):
        si.fit_narx(y, u=u, lags=1, functions="exp")


@pytest.mark.parametrize("functions", [["log"], [np.abs], 3, "abs,sign"])
def test_unknown_function_is_rejected(functions):
    with pytest.raises(si.InputError, match="functions must be"):
        si.fit_narx(np.sin(np.arange(100.0)), functions=functions)
