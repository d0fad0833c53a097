"""`SwitchingRegression`, and `NarxModel` as a Pyro model, against enumeration in Pyro."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta
from pyro.nn import PyroModule, PyroSample

import switchid as si

pytestmark = pytest.mark.usefixtures("pyro_sandbox")

P = [[0.8, 0.2], [0.3, 0.7]]
INITIAL_PROBS = [0.6, 0.4]


def make_student_emission(a, gain):
    def emission(past_y, past_u):
        return dist.StudentT(
            4.0, a * past_y[..., -1, :] + torch.tanh(gain * past_u[..., 1, :]), 0.5
        )

    return emission


def make_coupled_emission(A):
    def emission(past_y, past_u):
        mean = (A @ past_y[..., :1, :, None])[..., 0] + past_u[..., :1, :]
        return dist.MultivariateNormal(mean, torch.tensor([[1.0, 0.3], [0.3, 0.5]]))

    return emission


def enumerate_log_prob(emission, logits, u, y, lags):
    """Return log p(y | u) by Pyro's enumeration of a model with a loop over time."""

    @config_enumerate
    def model():
        for t in pyro.markov(range(len(y))):
            distribution = (
                dist.Categorical(torch.tensor(INITIAL_PROBS)) if t == 0 else build_transition(t)
            )
            modes.append(pyro.sample(f"s{t}", distribution))
            if t >= lags and not torch.cat([y, u], 1)[t - lags : t + 1].isnan().any():
                per_mode = emission(y[t - lags : t].flip(0), u[t - lags : t + 1].flip(0))
                pyro.factor(f"y{t}", per_mode.log_prob(y[t])[modes[-1]])

    def build_transition(t):
        return dist.Categorical(logits=logits.expand(len(y) - 1, 2, 2)[t - 1][modes[-1]])

    modes = []
    return -TraceEnum_ELBO(max_plate_nesting=0).loss(model, lambda: None)


@pytest.mark.parametrize("is_time_varying", [False, True])
@pytest.mark.parametrize("n_outputs, lags", [(1, 1), (1, 3), (2, 1)])
def test_log_prob_equals_enumeration_with_gaps(n_outputs, lags, is_time_varying):
    u, y = torch.randn(16, 1), torch.randn(16, n_outputs)
    y[5, 0] = u[11, 0] = torch.nan
    emission = (
        make_student_emission(*torch.randn(2, 2))
        if n_outputs == 1
        else make_coupled_emission(torch.randn(2, 2, 2))
    )
    logits = torch.randn(15, 2, 2) if is_time_varying else torch.randn(2, 2)
    chain = si.MarkovChain(logits=logits, duration=16, initial_probs=INITIAL_PROBS)
    outputs = si.SwitchingRegression(chain, emission, u, lags=lags)
    assert outputs.event_shape == (16, n_outputs)
    expected = enumerate_log_prob(emission, logits, u, y, lags)
    assert outputs.log_prob(y).item() == pytest.approx(expected, abs=1e-10)
    assert outputs.build_engine().compute_log_likelihood(y.numpy(), u.numpy()) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("logits_shape", [(2, 2), (8, 2, 2), (3, 1, 2, 2)])
def test_gradients_equal_finite_differences(logits_shape):
    gap = torch.zeros(9, 1).index_fill(0, torch.tensor(4), torch.nan)

    def compute_log_prob(a, gain, logits, u, y):
        chain = si.MarkovChain(logits=logits, duration=9)
        return si.SwitchingRegression(chain, make_student_emission(a, gain), u, lags=1).log_prob(
            y + gap
        )

    shapes = (3, 2), (2,), logits_shape, (9, 1), (9, 1)
    assert torch.autograd.gradcheck(
        compute_log_prob, [torch.randn(s, requires_grad=True) for s in shapes]
    )


@pytest.mark.parametrize("family", [dist.Normal, partial(dist.StudentT, torch.tensor([3.0, 9.0]))])
@pytest.mark.parametrize("shapes", [((2,), ()), ((), (2,)), ((3, 2), (2,))])
@pytest.mark.parametrize("lags", [0, 1])
def test_fused_densities_equal_torch_log_prob(family, shapes, lags):
    leaves = [(torch.rand(shape) + 0.5).requires_grad_() for shape in (*shapes, (9, 1))]

    def compute_value_and_gradients(is_masked):
        loc, scale, y = leaves

        def emission(past_y, past_u):
            past = past_y[..., 0, :] if lags else 1.0
            distribution = family(loc * past, scale * past)
            return distribution.mask(torch.tensor(True)) if is_masked else distribution

        total = si.SwitchingRegression(si.MarkovChain(P, 9), emission, lags=lags).log_prob(y)
        return total, torch.autograd.grad(total.sum(), leaves)

    torch.testing.assert_close(
        compute_value_and_gradients(False), compute_value_and_gradients(True)
    )


def test_second_derivative_raises():
    def compute_log_prob(a):
        emission = make_student_emission(a, torch.ones(2))
        outputs = si.SwitchingRegression(si.MarkovChain(P, 5), emission, torch.ones(5, 1), lags=1)
        return outputs.log_prob(torch.ones(5, 1))

    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.functional.hessian(compute_log_prob, torch.ones(2))


def test_zero_transition_has_finite_gradient():
    transition = torch.tensor([[0.9, 0.1], [0.0, 1.0]], requires_grad=True)
    a, chain = torch.tensor([0.5, -0.5], requires_grad=True), si.MarkovChain(transition, 30)
    u, y = torch.randn(2, 30, 1)
    si.SwitchingRegression(chain, make_student_emission(a, a), u, lags=1).log_prob(y).backward()
    assert a.grad.isfinite().all() and transition.grad.isfinite().all()
    assert transition.grad[1, 0] == 0


def test_nan_parameter_gives_nan_log_prob():
    u, y = torch.randn(2, 30, 1)
    with pyro.validation_enabled(False):
        emission = make_student_emission(torch.tensor([0.5, torch.nan]), torch.ones(2))
        assert si.SwitchingRegression(si.MarkovChain(P, 30), emission, u, 1).log_prob(y).isnan()


def test_batch_and_event_shapes():
    a, u = torch.randn(3, 1, 2), torch.randn(4, 6, 1)
    outputs = si.SwitchingRegression(
        si.MarkovChain(P, 6), make_student_emission(a, torch.ones(2)), u, lags=1
    )
    assert (outputs.batch_shape, outputs.event_shape) == ((3, 4), (6, 1))
    y = outputs.sample((5,))
    y[0, 1, 2, 3] = torch.nan
    assert y.shape == (5, 3, 4, 6, 1) and outputs.log_prob(y).shape == (5, 3, 4)
    member = si.SwitchingRegression(
        outputs.chain, make_student_emission(a[1, 0], torch.ones(2)), u[2], lags=1
    )
    torch.testing.assert_close(member.log_prob(y[:, 1, 2]), outputs.log_prob(y)[:, 1, 2])
    expanded = member.expand((2, 7))
    assert expanded.sample().shape == (2, 7, 6, 1) and expanded.log_prob(y[1, 1, 2]).shape == (2, 7)
    assert member.batch_shape == () and outputs.to_event(1).log_prob(y[1]).shape == (3,)


def test_samples_follow_the_density():
    """Three binary samples have eight outcomes. A leading zero is the initial condition."""

    def emission(past_y, past_u):
        return dist.Bernoulli(
            logits=torch.tensor([2.0, -2.0]) * past_y[..., 0, :] + past_u[..., 1, :]
        )

    u = torch.tensor([[0.0], [1.0], [-1.0], [0.5]])
    draws = si.SwitchingRegression(si.MarkovChain(P, 3), emission, u[1:], lags=1).sample((20_000,))
    outcomes, counts = draws.unique(dim=0, return_counts=True)
    padded = si.SwitchingRegression(si.MarkovChain(P, 4), emission, u, lags=1)
    probs = padded.log_prob(torch.cat([torch.zeros(8, 1, 1), outcomes], 1)).exp()
    assert probs.sum().item() == pytest.approx(1.0)
    assert ((counts / 20_000 - probs).abs() < 4 * (probs / 20_000).sqrt()).all()


def valve_model(u, y=None):
    gain = pyro.sample("gain", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
    emission = make_student_emission(torch.tensor([-0.8, 0.8]), gain)
    outputs = si.SwitchingRegression(si.MarkovChain(P, len(u)), emission, u, lags=1)
    return pyro.sample("y", outputs, obs=y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_predictive_and_vectorized_particles(dtype):
    torch.set_default_dtype(dtype)
    u = torch.randn(7, 1)
    for parallel in (False, True):
        draws = Predictive(valve_model, num_samples=3, parallel=parallel)(u)["y"]
        assert (draws.shape, draws.dtype) == ((3, 7, 1), dtype)
    guide = AutoDelta(valve_model)
    sequential = Trace_ELBO().loss(valve_model, guide, u, draws[0])
    vectorized = Trace_ELBO(num_particles=4, vectorize_particles=True).loss(
        valve_model, guide, u, draws[0]
    )
    assert vectorized == pytest.approx(sequential)


def test_svi_matches_grid_map_estimate():
    u = torch.randn(300, 1)
    y = poutine.condition(valve_model, {"gain": torch.tensor([0.4, 1.0])})(u)
    axis = torch.linspace(0.1, 2.0, 39)
    grid = torch.cartesian_prod(axis, axis)
    trace = poutine.trace(poutine.condition(valve_model, {"gain": grid})).get_trace(u, y)
    trace.compute_log_prob()
    expected = grid[(trace.nodes["y"]["log_prob"] + trace.nodes["gain"]["log_prob"]).argmax()]
    guide = AutoDelta(valve_model)
    svi = SVI(valve_model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.98}), Trace_ELBO())
    for _ in range(150):
        svi.step(u, y)
    assert (guide.median()["gain"] - expected).abs().max() < 0.05


def test_site_inside_emission_keeps_its_value():
    layer = PyroModule[torch.nn.Linear](1, 2, bias=False)
    layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([2, 1]).to_event(2))
    u, y = torch.randn(2, 20, 1)

    def build_outputs(mean):
        return si.SwitchingRegression(
            si.MarkovChain(P, 20),
            lambda past_y, past_u: dist.Normal(mean(past_u[..., 0, :]), 1.0),
            u,
        )

    trace = poutine.trace(lambda: pyro.sample("y", build_outputs(layer), obs=y)).get_trace()
    weight = trace.nodes["weight"]["value"]
    assert trace.nodes["y"]["fn"].log_prob(y) == build_outputs(lambda x: x @ weight.T).log_prob(y)
    with pytest.raises(si.InputError, match="random numbers"):
        build_outputs(lambda x: x @ layer.weight.T).log_prob(y)


@pytest.mark.parametrize(
    "emission, message",
    [
        (dist.Normal(0.0, 1.0), "must be a function"),
        (lambda past_y, past_u: past_y, "emission returned"),
        (lambda past_y, past_u: dist.Normal(past_y[..., 0, :], 1.0), "2 mode"),
        (lambda past_y, past_u: dist.Normal(torch.ones(3), 1.0), "2 mode"),
        (lambda past_y, past_u: dist.Normal(past_y[..., 4, :], 1.0), "lags=1"),
        (lambda past_y, past_u: dist.Normal(torch.ones(2) * past_y[..., 0, 0], 1.0), "fails on"),
        (lambda past_y, past_u: dist.Poisson(torch.ones(2)), "outside the support"),
        (make_coupled_emission(torch.ones(2, 2, 2, dtype=torch.float64)), "must have shape"),
    ],
)
def test_invalid_emission_is_rejected(emission, message):
    u, y = torch.randn(2, 6, 1)
    with pytest.raises(si.InputError, match=message):
        si.SwitchingRegression(si.MarkovChain(P, 6), emission, u, lags=1).log_prob(y)


def test_sampled_chain_or_wrong_duration_is_rejected():
    chain, emission = si.MarkovChain(P, 6), make_student_emission(torch.ones(2), torch.ones(2))
    with pytest.raises(si.InputError, match="the chain itself"):
        si.SwitchingRegression(chain.sample(), emission, torch.ones(6, 1), lags=1)
    with pytest.raises(si.InputError, match="duration"):
        si.SwitchingRegression(chain, emission, torch.ones(5, 1), lags=1)


def test_narx_model_is_a_pyro_model():
    model = si.NarxModel(
        [{"y[t-1]": 0.5, "u[t-1]": 1.0}, {"y[t-1]*u[t]": -0.3}],
        [0.1, 0.2],
        P,
        degrees_of_freedom=5,
        switch_weights={"y[t-1]": [[0.0, 2.0], [0.0, 0.0]]},
    )
    u = torch.randn(12, 1)
    y = Predictive(model, num_samples=2000, parallel=True)(u)["y"]
    assert y.shape == (2000, 12, 1)
    simulations = np.array([model.simulate(u=u, seed=seed).y.numpy() for seed in range(500)])
    assert (abs(y.mean(0)[:, 0].numpy() - simulations.mean(0)) < 4 * simulations.std(0) / 20).all()

    def emission(past_y, past_u):
        previous_y, current_u, previous_u = past_y[..., 0, 0], past_u[..., 0, 0], past_u[..., 1, 0]
        means = torch.stack([0.5 * previous_y + previous_u, -0.3 * previous_y * current_u], -1)
        return dist.StudentT(5.0, means, torch.tensor([0.1, 0.2]).sqrt())

    logits = torch.tensor(P).log() + y[0, :-1, None] * model.switch_weights["y[t-1]"]
    equivalent = si.SwitchingRegression(si.MarkovChain(logits=logits, duration=12), emission, u, 1)
    total = poutine.trace(model).get_trace(u, y[0]).log_prob_sum()
    assert total.item() == pytest.approx(equivalent.log_prob(y[0]).item())
    with pytest.raises(si.InputError, match="u must have shape"):
        model(torch.ones(12, 2))
