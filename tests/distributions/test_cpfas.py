"""`CPFAS` as a Pyro kernel. The tests of `mode_sampling` cover the sweep itself."""

import itertools
import pickle
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from custom_posterior import check_damper, check_valve
from pyro.infer import MCMC, NUTS, Predictive
from pyro.infer.autoguide import init_to_value
from pyro.ops.stats import effective_sample_size

import switchid as si
from tests.support.linear_oracles import enumerate_paths, sample_matrices


@pytest.fixture
def problem(rng):
    matrices = sample_matrices(rng)
    model = si.StateSpaceModel(**matrices, transition=[[0.7, 0.3], [0.4, 0.6]])
    u = torch.tensor(rng.standard_normal((5, 1)))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield matrices, model, u, model.simulate(u=u).y[:, None]


def test_mcmc_matches_enumeration(problem, capsys):
    matrices, model, u, y = problem
    mcmc = MCMC(si.CPFAS(model), num_samples=2000, warmup_steps=50, disable_progbar=True)
    mcmc.run(u, y)
    mcmc.summary()
    assert "modes[4]" in capsys.readouterr().out
    exact = enumerate_paths(matrices, model.chain, y.numpy(), u.numpy()).mode_probs[:, 1]
    effective_size = mcmc.diagnostics()["modes"]["n_eff"].numpy()
    error = np.abs(mcmc.get_samples()["modes"].mean(0).numpy() - exact)
    assert (error < 4 * np.sqrt(exact * (1 - exact) / effective_size)).all()


def test_model_runs_under_predictive(problem):
    _, model, u, _ = problem
    draws = Predictive(model, num_samples=3)(u)
    assert (draws["modes"].shape, draws["y"].shape) == ((3, 5), (3, 5, 1))


def test_unsupported_model_is_rejected(problem):
    matrices, model, u, y = problem

    def relabeled_model(u, y):
        modes = pyro.sample("modes", si.MarkovChain(model.transition, len(u)))
        pyro.sample("y", si.SwitchingLinear(1 - modes, u, **matrices), obs=y)

    with pytest.raises(si.InputError, match="n_particles"):
        si.CPFAS(model, n_particles=1)
    for function, data, message in [(model, None, "observed"), (relabeled_model, y, "unmodified")]:
        with pytest.raises(si.InputError, match=message):
            MCMC(si.CPFAS(function), num_samples=2, disable_progbar=True).run(u, data)


def test_regression_modes_match_the_smoother(pyro_sandbox):
    equations = [{"y[t-1]": 0.5, "u[t]": 1.0}, {"y[t-1]": -0.5}]
    switch_weights = {"y[t-1]": [[0.0, 1.0], [0.0, 0.0]]}
    model = si.NarxModel(equations, 0.5, [[0.7, 0.3], [0.4, 0.6]], switch_weights=switch_weights)
    u, y = torch.randn(2, 8, 1)
    mcmc = MCMC(si.CPFAS(model), num_samples=2000, warmup_steps=0, disable_progbar=True)
    mcmc.run(u, y)
    exact = model.smooth(y, u=u).mode_probs[:, 1]
    error = (mcmc.get_samples()["modes"].mean(0) - exact).abs()
    assert (error < 4 * (exact * (1 - exact) / 2000).sqrt()).all()


@pytest.mark.parametrize("has_states", [False, True])
def test_float32_model_keeps_its_dtype(has_states, pyro_sandbox):
    torch.set_default_dtype(torch.float32)

    def model(u, y=None):
        gains = pyro.sample("gains", dist.Normal(0.0, 0.3).expand([1, 2]).to_event(2))
        chain, one = si.MarkovChain([[0.9, 0.1], [0.1, 0.9]], len(u)), torch.ones(1, 1)
        if has_states:
            A = (one @ gains).reshape(2, 1, 1)
            outputs = si.SwitchingLinear(pyro.sample("modes", chain), A=A, C=one, Q=one, R=one)
        else:
            outputs = si.SwitchingRegression(
                chain, lambda _, u: dist.Normal(u[..., 0, :] @ gains, 1.0), u
            )
        return pyro.sample("y", outputs, obs=y)

    u, y = torch.randn(2, 10, 1)
    initial_params = {"gains": torch.zeros(1, 2, dtype=torch.float64)}
    for kernel in [si.CPFAS(model)] if has_states else [si.CPFAS(model), NUTS(model)]:
        given = initial_params if isinstance(kernel, si.CPFAS) else None
        mcmc = MCMC(kernel, 3, warmup_steps=3, initial_params=given, disable_progbar=True)
        mcmc.run(u, y)
        assert Predictive(model, mcmc.get_samples())(u)["y"].shape == (3, 10, 1)


def run_mcmc(kernel, *args, num_samples=3, warmup_steps=0, **options):
    mcmc = MCMC(kernel, num_samples, warmup_steps, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def add_sensor(modes):
    readings = torch.tensor([1.0, 0.9, -0.2, 1.2, 0.4])
    pyro.sample("sensor", dist.Normal(modes.double(), 0.5).to_event(1), obs=readings)


def add_count_factor(modes):
    pyro.factor("count", -2.0 * (modes.sum() - 4.0) ** 2)


def add_hard_constraint(modes):
    pyro.factor("constraint", (modes[[0, 2]].sum() == 2).double().log())


def scale_input(modes):
    return 3.0 * modes.roll(1)[:, None]


@pytest.mark.parametrize(
    ("dependence", "num_samples"),
    [
        (add_sensor, 400),
        (add_count_factor, 200),
        pytest.param(add_hard_constraint, 200, marks=pytest.mark.slow),
        pytest.param(scale_input, 200, marks=pytest.mark.slow),
    ],
)
def test_other_dependence_on_the_modes_matches_enumeration(problem, dependence, num_samples):
    matrices, fitted, u, y = problem

    def model(u, y):
        modes = pyro.sample("modes", si.MarkovChain(fitted.transition, len(u)))
        gain = dependence(modes)
        inputs = u if gain is None else gain * u
        pyro.sample("y", si.SwitchingLinear(modes, inputs, **matrices), obs=y)

    paths = torch.tensor(list(itertools.product(range(2), repeat=len(u))))
    traces = [
        pyro.poutine.trace(pyro.condition(model, {"modes": s})).get_trace(u, y) for s in paths
    ]
    expected = torch.stack([trace.log_prob_sum() for trace in traces]).softmax(0) @ paths.double()
    mcmc = run_mcmc(si.CPFAS(model), u, y, num_samples=num_samples, warmup_steps=10)
    draws = mcmc.get_samples()["modes"]
    effective_size = (
        effective_sample_size(draws[None]).nan_to_num(num_samples).clamp(20, num_samples)
    )
    # One draw is added to the standard error, for probabilities near 0 or 1.
    tolerance = 4 * (expected * (1 - expected) / effective_size).sqrt() + 1 / effective_size
    assert ((draws.mean(0) - expected).abs() < tolerance).all()
    without_dependence = enumerate_paths(matrices, fitted.chain, y.numpy(), u.numpy()).mode_probs
    assert ((torch.tensor(without_dependence[:, 1]) - expected).abs() > tolerance).any()


@pytest.mark.slow
def test_metropolis_updates_respect_zero_transitions(pyro_sandbox):
    cyclic = [[0.6, 0.4, 0.0], [0.0, 0.6, 0.4], [0.4, 0.0, 0.6]]

    def model(y):
        modes = pyro.sample("modes", si.MarkovChain(cyclic, len(y)))
        pyro.factor("switches", 1.5 * (modes.diff() != 0).double().sum())
        offsets = [[0.0], [1.0], [2.0]]
        matrices = {"A": [[0.5]], "C": [[1.0]], "Q": [[0.3]], "R": [[1.0]]}
        pyro.sample("y", si.SwitchingLinear(modes, **matrices, output_offset=offsets), obs=y)

    y, paths = torch.tensor([0.0, 2.0, 0.5]), torch.cartesian_prod(*[torch.arange(3)] * 3)
    traces = [pyro.poutine.trace(pyro.condition(model, {"modes": s})).get_trace(y) for s in paths]
    expected = torch.stack([trace.log_prob_sum() for trace in traces]).softmax(0)
    draws = run_mcmc(si.CPFAS(model), y, num_samples=1000).get_samples()["modes"]
    indicators = (draws[:, None] == paths).all(-1).double()
    assert not indicators[:, expected == 0].any()
    indicators, expected = indicators[:, expected > 0.02], expected[expected > 0.02]
    standard_error = (expected * (1 - expected) / effective_sample_size(indicators[None])).sqrt()
    assert ((indicators.mean(0) - expected).abs() < 4 * standard_error).all()


def test_second_sensor_is_sampled_without_a_trace_per_time_step(pyro_sandbox):
    truth, call_count = (torch.arange(300) // 20 % 2).double(), itertools.count()

    def model(y):
        next(call_count)
        modes = pyro.sample("modes", si.MarkovChain([[0.9, 0.1], [0.1, 0.9]], len(y)))
        with pyro.plate("time", len(y)):
            pyro.sample("sensor", dist.Normal(modes.double(), 0.05), obs=truth)
        outputs = si.SwitchingLinear(modes, A=[[0.5]], C=[[1.0]], Q=[[1.0]], R=[[1.0]])
        pyro.sample("y", outputs, obs=y)

    draws = run_mcmc(si.CPFAS(model), torch.randn(300, 1)).get_samples()["modes"]
    assert (draws == truth).all()
    assert next(call_count) < 20


def noise_model(y):
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    chain = si.MarkovChain([[0.9, 0.1], [0.1, 0.9]], len(y))
    outputs = si.SwitchingRegression(chain, lambda *_: dist.Normal(torch.arange(2.0), noise))
    pyro.sample("y", outputs, obs=y)


# With this step size, NUTS stays at its initial value.
STATIONARY_NUTS = {"step_size": 1e-9, "adapt_step_size": False, "max_tree_depth": 1}


def test_initial_params_are_unconstrained(pyro_sandbox):
    kernel = si.CPFAS(noise_model, **STATIONARY_NUTS)
    mcmc = run_mcmc(kernel, torch.randn(6, 1), initial_params={"noise": torch.tensor(-1.0)})
    np.testing.assert_allclose(mcmc.get_samples()["noise"], np.exp(-1.0), rtol=1e-6)


def test_init_to_value_is_constrained(pyro_sandbox):
    strategy = init_to_value(values={"noise": torch.tensor(0.3)})
    kernel = si.CPFAS(noise_model, init_strategy=strategy, **STATIONARY_NUTS)
    draws = run_mcmc(kernel, torch.randn(6, 1)).get_samples()["noise"]
    np.testing.assert_allclose(draws, 0.3, rtol=1e-6)


def test_kernel_is_picklable_after_a_run(pyro_sandbox):
    kernel, y, draws = si.CPFAS(noise_model, max_tree_depth=1), torch.randn(6, 1), []
    for _ in range(2):
        torch.manual_seed(1)
        draws.append(run_mcmc(kernel, y).get_samples())
        kernel = pickle.loads(pickle.dumps(kernel))
    torch.testing.assert_close(*draws)


def test_unknown_keyword_raises_type_error(problem):
    with pytest.raises(TypeError, match="n_particle"):
        si.CPFAS(problem[1], n_particle=50)


def test_diagnostics_have_divergences_without_nuts(problem):
    _, model, u, y = problem
    diagnostics = run_mcmc(si.CPFAS(model), u, y, num_samples=4).diagnostics()
    assert diagnostics["divergences"] == {"chain 0": []}


@pytest.mark.parametrize(
    "check",
    [
        partial(check_valve, size=100),
        partial(check_valve, size=100, kernel=si.CPFAS),
        partial(check_damper, length=7, size=25),
    ],
    ids=["NUTS", "CPFAS on a regression", "CPFAS with NUTS"],
)
@pytest.mark.slow
def test_posteriors_match_a_grid(check, pyro_sandbox):
    table = check(200)
    assert (table["z"].abs() < 4).all() and table["effective"].min() > 15
    assert ((table["spread"] / table["grid spread"])[:2] - 1).abs().max() < 0.35
