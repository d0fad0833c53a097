"""The sequence distributions against the contract of `torch.distributions.Distribution`."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from torch.distributions import biject_to

import switchid as si

pytestmark = pytest.mark.usefixtures("pyro_sandbox")

P = [[0.8, 0.2], [0.3, 0.7]]
MATRICES = {"A": [[[0.5]], [[0.1]]], "C": [[1.0]], "Q": [[1.0]], "R": [[1.0]]}


def build_regression(emission, **options):
    return si.SwitchingRegression(si.MarkovChain(P, 4), emission, lags=1, **options)


def emit_normal(past_y, past_u):
    return dist.Normal(torch.tensor([0.5, -0.5]) * past_y[..., 0, :], 1.0)


def build_narx():
    model = si.NarxModel([{"y[t-1]": 0.5}, {"y[t-1]": -0.5}], 1.0, P)
    trace = pyro.poutine.trace(model).get_trace(torch.empty(4, 0))
    return trace.nodes["y"]["fn"]


OUTPUT_BUILDERS = {
    "regression": lambda: build_regression(emit_normal),
    "linear": lambda: si.SwitchingLinear([0, 1, 1, 0], **MATRICES),
    "narx": build_narx,
}
BUILDERS = OUTPUT_BUILDERS | {"chain": lambda: si.MarkovChain(P, 4)}


@pytest.mark.parametrize("batch_shape", [(), (3,)])
@pytest.mark.parametrize("family", BUILDERS)
def test_empty_sample_shape(family, batch_shape):
    distribution = BUILDERS[family]().expand(batch_shape)
    draws = distribution.sample((0,))
    assert draws.shape == (0, *batch_shape, *distribution.event_shape)
    assert distribution.log_prob(draws).shape == (0, *batch_shape)


@pytest.mark.parametrize("smaller_shape", [(), (1,), (2,)])
@pytest.mark.parametrize("family", BUILDERS)
def test_expand_to_smaller_shape_raises(family, smaller_shape):
    with pytest.raises(RuntimeError):
        BUILDERS[family]().expand((3,)).expand(smaller_shape)


@pytest.mark.parametrize("family", OUTPUT_BUILDERS)
def test_support_accepts_missing_values(family):
    support = BUILDERS[family]().support
    y = torch.tensor([[0.3], [torch.nan], [1.0], [-2.0]])
    assert support.check(y.expand(2, 4, 1)).tolist() == [True, True]
    assert (support.event_dim, support.is_discrete) == (2, False)
    assert biject_to(support).codomain.event_dim == 2


def test_support_of_counts_is_discrete():
    support = build_regression(lambda *_: dist.Poisson(torch.ones(2))).support
    y = torch.tensor([[0.0], [torch.nan], [3.0], [1.0]])
    assert support.is_discrete
    assert support.check(torch.stack([y, y + 0.5, y - 1])).tolist() == [True, False, False]


def test_support_depends_on_mode_and_past():
    def emission(past_y, past_u):
        return dist.Uniform(past_y[..., 0, :], past_y[..., 0, :] + torch.tensor([1.0, 2.0]))

    y = torch.tensor([[5.0, 5.5, 7.0, 7.1], [5.0, 5.5, 8.0, 8.1]])[..., None]
    assert build_regression(emission).support.check(y).tolist() == [True, False]


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda **options: si.MarkovChain([[0.9, 0.3], [0.1, 0.7]], 4, **options),
        lambda **options: si.MarkovChain(P, 4, initial_probs=[1.0, 1.0], **options),
        lambda **options: si.MarkovChain(logits=torch.full((2, 2), np.nan), duration=4, **options),
        lambda **options: si.SwitchingLinear([0, 1], **MATRICES | {"R": [[-1.0]]}, **options),
        lambda **options: si.SwitchingLinear([0, 2], **MATRICES, **options),
        lambda **options: build_regression(
            lambda *_: dist.Poisson(torch.ones(2)), **options
        ).log_prob(torch.full((4, 1), 0.5)),
    ],
    ids=["probs", "initial_probs", "logits", "R", "modes", "y"],
)
def test_validate_args_false_skips_value_checks(evaluate):
    evaluate(validate_args=False)
    with pytest.raises(si.InputError):
        evaluate()


def test_out_of_range_modes_never_reach_the_kernels():
    outputs = si.SwitchingLinear([0, 2], **MATRICES, validate_args=False)
    with pytest.raises(si.InputError, match="from 0 to 1; got 2"):
        outputs.log_prob(torch.zeros(2, 1))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, list])
def test_modes_with_different_state_counts_are_named(convert):
    matrices = MATRICES | {"A": [convert([[0.5]]), convert([[0.5, 0.0], [0.0, 0.5]])]}
    with pytest.raises(si.InputError, match=r"A .* \(1, 1\) in mode 0, \(2, 2\) in mode 1"):
        si.SwitchingLinear([0, 1], **matrices)


def test_state_space_model_names_modes_with_different_state_counts():
    with pytest.raises(si.InputError, match=r"A .* \(1, 1\) in mode 0, \(2, 2\) in mode 1"):
        si.StateSpaceModel(**MATRICES | {"A": [np.eye(1), np.eye(2)]}, transition=P)


def test_replace_initial_cov_equals_the_keyword():
    y, initial_cov = torch.randn(3, 1), torch.tensor([[7.0]])
    default = si.SwitchingLinear([0, 1, 1], **MATRICES)
    explicit = si.SwitchingLinear([0, 1, 1], **MATRICES, initial_cov=initial_cov)
    assert default.has_default_initial_state and not explicit.has_default_initial_state
    assert default.replace_initial_cov(initial_cov).log_prob(y) == explicit.log_prob(y)
    assert default.log_prob(y) != explicit.log_prob(y)


@pytest.mark.parametrize(
    "mix_samples",
    [
        lambda x: x - x.mean(),
        lambda x: x - x.median(),
        lambda x: x / x.abs().max(),
        lambda x: x.cumsum(0),
        lambda x: x.roll(-1, 0),
        lambda x: x / len(x),
    ],
    ids=["mean", "median", "max", "cumsum", "roll", "length"],
)
@pytest.mark.parametrize(
    "evaluate",
    [lambda d: d.log_prob(torch.randn(4, 1)), lambda d: d.sample(), lambda d: d.build_engine()],
    ids=["log_prob", "sample", "engine"],
)
def test_emission_that_mixes_samples_is_rejected(mix_samples, evaluate):
    with pytest.raises(si.InputError, match="mixes samples"):
        evaluate(build_regression(lambda past_y, past_u: emit_normal(mix_samples(past_y), past_u)))


def test_nuts_rejects_an_emission_that_mixes_samples():
    def model(y):
        gain = pyro.sample("gain", dist.Normal(0.0, 1.0))
        outputs = build_regression(lambda past_y, _: emit_normal(gain * past_y - past_y.mean(), _))
        pyro.sample("y", outputs, obs=y)

    # Pyro wraps an error of log_prob in a plain ValueError.
    with pytest.raises(ValueError, match="mixes samples"):
        MCMC(NUTS(model), 1, warmup_steps=0, disable_progbar=True).run(torch.randn(4, 1))


def test_fit_rejects_an_emission_that_mixes_samples():
    def model(u, y=None):
        gain = pyro.param("gain", torch.tensor([0.0, 0.0]))

        def emission(past_y, past_u):
            return dist.Normal(gain * (past_y[..., 0, :] - past_y.mean()), 1.0)

        outputs = si.SwitchingRegression(si.MarkovChain(P, len(u)), emission, u, lags=1)
        return pyro.sample("y", outputs, obs=y)

    with pytest.raises(si.InputError, match="mixes samples"):
        si.fit(model, torch.randn(60).cumsum(0), progress=False)


def test_emission_may_reduce_over_lags_and_index_a_table():
    table = torch.tensor([[0.2, 0.5], [0.7, 0.9]])

    def emission(past_y, past_u):
        return dist.Bernoulli(table[past_y.mean((-2, -1)).long()])

    assert build_regression(emission).log_prob(torch.ones(4, 1)).isfinite()
