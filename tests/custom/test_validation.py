"""Models and arguments that `si.fit` rejects, and the cause that each error names."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints

import switchid as si
from tests.support.custom_models import (
    ARX,
    arx,
    first_order,
    fit_quietly,
    make_transition,
    simulate_record,
)

Y, U, _ = simulate_record(ARX, 40)
NET = torch.nn.Linear(1, 2)


def observe_mean(u, y, mean, length=None):
    chain = si.MarkovChain(make_transition(), duration=length or len(u))
    distribution = si.SwitchingRegression(
        chain, lambda _, past_u: dist.Normal(mean(past_u[..., 0, :]), 1.0), u
    )
    return pyro.sample("y", distribution, obs=y)


def get_slope(**options):
    return pyro.param("slope", torch.tensor([1.0, 0.5]), **options)


def observe_linear(u, y, modes=None, **changes):
    if modes is None:
        modes = pyro.sample("modes", si.MarkovChain(make_transition(), duration=len(u)))
    matrices = {"A": get_slope().reshape(2, 1, 1) / 2, "C": [[1.0]], "Q": [[1.0]], "R": [[1.0]]}
    return pyro.sample("y", si.SwitchingLinear(modes, u, **matrices | changes), obs=y)


def loop_over_modes(u, y):
    for t in range(len(u)):
        mode = pyro.sample(f"s{t}", dist.Categorical(make_transition()[0]))
        pyro.sample(f"y{t}", dist.Normal(get_slope()[mode], 1.0), obs=y[t])


def loop_over_states(u, y):
    for t in range(len(u)):
        pyro.sample(f"y{t}", dist.Normal(pyro.sample(f"z{t}", dist.Normal(0, 1)), 1.0), obs=y[t])


def reads_modes(u, y):
    modes = pyro.sample("modes", si.MarkovChain(make_transition(), duration=len(u)))
    return observe_linear(u * modes[:, None], y, modes, B=[[1.0]])


def observed_modes(u, y):
    known = torch.zeros(len(u))
    return observe_linear(
        u, y, pyro.sample("modes", si.MarkovChain(make_transition(), len(u)), obs=known)
    )


def in_a_plate(u, y):
    with pyro.plate("records", 3):
        return observe_mean(u, y, get_slope().mul)


def dependent_bounds(u, y):
    return observe_mean(u, y, pyro.sample("gain", dist.Uniform(0.0, get_slope()).to_event(1)).mul)


def detached_prior(u, y):
    gain = pyro.sample("gain", dist.Normal(0.0, 1.0))
    return observe_mean(u, y, (get_slope() * gain.item()).mul)


REJECTED_MODELS = [
    (loop_over_modes, "no loop over time"),
    (loop_over_states, "SwitchingRegression.chain, emission"),
    (lambda u, y: observe_linear(u, y, torch.zeros(len(u))), "0 sites with a MarkovChain"),
    (reads_modes, "reads the value of the modes"),
    (observed_modes, "labels="),
    (in_a_plate, "out of any plate"),
    (poutine.scale(arx, scale=0.5), "masked or scaled"),
    (lambda u, y: arx(u, None), "obs=y"),
    (lambda u, y: arx(u, 2 * y), "unchanged"),
    (lambda u, y: arx(u[1:], y[1:]), "duration=len"),
    (lambda u, y: observe_linear(u, y, C=[[1.0], [1.0]], R=torch.eye(2)), "C has a row"),
    (lambda u, y: observe_linear(u, y, B=torch.ones(3, 1, 1)), "mode axis"),
    (lambda u, y: observe_linear(u, y, initial_mean=y[0]), "reads the values of y"),
    (lambda u, y: observe_mean(u, y, lambda _: get_slope() * u), "past_u in place of"),
    (lambda u, y: observe_mean(u, y, (get_slope() + torch.randn(())).mul), "random numbers"),
    (
        lambda u, y: observe_mean(u, y, torch.tensor(get_slope().tolist()).mul),
        "'slope' gets no gradient",
    ),
    (lambda u, y: observe_mean(u, y, get_slope().round().mul), "'slope' gets no gradient"),
    (detached_prior, "'gain' gets no gradient"),
    (
        lambda u, y: observe_mean(u, y, (get_slope() + get_slope().detach()).mul),
        "Part of the effect of 'slope'",
    ),
    (lambda u, y: observe_mean(u, y, lambda x: (get_slope() * 0).sqrt() + x), "not finite"),
    (lambda u, y: observe_mean(u, y, NET), "pyro.module"),
    (lambda u, y: observe_mean(u, y, pyro.param("slope").mul), "initial value"),
    (
        lambda u, y: observe_mean(u, y, get_slope(constraint=constraints.less_than(1.0)).mul),
        "inside",
    ),
    (
        lambda u, y: observe_mean(u, y, get_slope(constraint=constraints.boolean).mul),
        "cannot be fitted",
    ),
    (dependent_bounds, "fixed bounds"),
    (partial(arx, initial=[[0.9, 0.3], [0.1, 0.7]]), "transposed"),
    (partial(arx, n_modes=33), "33 modes"),
    (
        lambda u, y: observe_mean(u, y, pyro.param("w", torch.ones(1001, 2))[0].mul),
        "2,004 parameters",
    ),
    (lambda u, y: observe_linear(u, y, A=torch.eye(51)), "51 states"),
    (partial(arx, lags=40), "No sample of y"),
    (lambda y: None, r"model\(u, y\) fails"),
    (ARX, "fit_narx"),
    (si.StateSpaceModel(A=[[0.5]], B=[[1.0]], C=[[1.0]], Q=[[1.0]], R=[[1.0]]), "nothing to fit"),
    (Y, "must be a Pyro function"),
]


@pytest.mark.parametrize(
    "model, message", REJECTED_MODELS, ids=[message for _, message in REJECTED_MODELS]
)
def test_invalid_model_is_rejected_with_its_cause(model, message):
    with pytest.raises(si.InputError, match=message):
        si.fit(model, Y, u=U)
    assert torch.get_default_dtype() == torch.float32 and not pyro.get_param_store().keys()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"u": U[1:]}, "same number of rows"),
        ({"y": Y[None], "u": None}, "fails|shape"),
        ({"y": np.full(40, np.inf)}, "row 0"),
        ({"y": np.full(40, np.nan)}, "no values"),
        ({"init": {"c": 1.0}}, "no parameter 'c'"),
        ({"init": {"a": [1.0]}}, r"'a' has shape \(2,\)"),
        ({"init": {"a": [1.0, np.nan]}}, "NaN|nan"),
        ({"init": {"noise": [1.0, -1.0]}}, "scale|constraint"),
        ({"init": ARX}, "init must be"),
        ({"labels": np.full(40, 2)}, "modes are 0 to 1"),
        ({"labels": np.arange(40) % 2, "init": {"P": np.eye(2)}}, "probability zero"),
        ({"n_particles": 1}, "n_particles"),
        ({"max_iterations": 0}, "max_iterations"),
        ({"seed": -1}, "seed"),
        ({"device": "nowhere"}, "device"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(si.InputError, match=message):
        si.fit(arx, **{"y": Y, "u": U} | arguments)


def test_unobserved_regression_site_is_named_in_a_short_error():
    def model(u, y):
        chain = si.MarkovChain([[0.9, 0.1], [0.1, 0.9]], duration=len(u))
        hidden = si.SwitchingRegression(chain, lambda *_: dist.Normal(torch.zeros(2), 1.0), u)
        return arx(pyro.sample("disturbance", hidden), y)

    with pytest.raises(si.InputError, match="'disturbance' is an unobserved Switch") as error:
        si.fit(model, Y, u=U)
    assert len(str(error.value)) < 200


def test_missing_input_of_a_linear_model_is_located():
    with pytest.raises(si.InputError, match="7 of record 1"):
        si.fit(first_order, [Y, Y], u=[U, np.where(np.arange(40) == 7, np.nan, U)])


def test_prior_that_differs_between_records_is_rejected():
    def model(u, y):
        return observe_mean(
            u, y, pyro.sample("gain", dist.Normal(u.mean(), torch.ones(2)).to_event(1)).mul
        )

    with pytest.raises(si.InputError, match="counts once"):
        si.fit(model, [Y, Y], u=[U, -U])


def test_initial_values_may_come_from_the_data_or_from_random_numbers():
    def model(u, y):
        level = pyro.param("level", y.mean() + torch.randn(2))
        return observe_mean(u, y[:, 0], lambda x: level + x, length=len(y))

    first, second = (fit_quietly(model, Y, u=U, init={}, device="cpu") for _ in range(2))
    assert first.log_likelihood == second.log_likelihood


def test_missing_constraint_is_not_reported_as_convergence():
    def model(u, y):
        return observe_linear(u, y, R=pyro.param("R", torch.ones(1, 1)), Q=[[100.0]])

    y, u, modes = simulate_record(ARX, 200)
    fit = fit_quietly(model, y, u=u, labels=modes)
    assert not fit.converged and "constraint" in fit.stop_reason
