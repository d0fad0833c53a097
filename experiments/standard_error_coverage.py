"""How often the intervals of NARX fits hold the truth, on fresh simulations.

    python experiments/standard_error_coverage.py --seeds 500 --out runs/standard_error_coverage

Each run fits one record with the true terms. It checks the 95% interval (1.96 standard errors) of
every parameter, and the 90% forecast intervals for the samples that follow the record. A figure is
the mean over runs, with the standard error of that mean.
"""

import warnings

import numpy as np
from scipy.signal import lfilter
from support import sweep
from support.problems import Problem, make_sticky_transition, simulate_example_1, simulate_example_2

import switchid as si

FIRST_SEED = 10_000
_MODEL_OPTIONS = "noise", "switch_on"
HORIZONS = 1, 5, 20
LINES = [{"1": 1.0, "u[t]": 1.0}, {"1": -1.0, "u[t]": 0.3}]
LAGS = [{"y[t-1]": 0.8, "u[t-1]": 0.5}, {"y[t-1]": -0.3, "u[t-1]": 1.0}]


def _simulate_problem(model, seed, n_samples, **settings):
    rng = np.random.default_rng([5, seed])
    u = rng.standard_normal(n_samples)
    simulation = model.simulate(u=u, seed=int(rng.integers(2**32)))
    return Problem(model, simulation.y, u, simulation.modes, settings)


def simulate_student(seed, n_samples=2000):
    model = si.NarxModel(LAGS, [0.04, 0.09], make_sticky_transition(2, 0.95), degrees_of_freedom=4)
    return _simulate_problem(model, seed, n_samples, noise="student")


def simulate_switch_on(seed, n_samples=2000):
    """A high output ends mode 0 and prolongs mode 1."""
    weights = {"y[t-1]": [[0.0, 1.5], [-1.0, 0.0]]}
    model = si.NarxModel(LAGS, [0.04, 0.09], make_sticky_transition(2, 0.9), switch_weights=weights)
    return _simulate_problem(model, seed, n_samples, switch_on=["y[t-1]"])


def simulate_autocorrelated(seed, n_samples=2000, root=0.7):
    """Two lines in a slow input, with AR(1) residuals that the model does not describe."""
    rng = np.random.default_rng([6, seed])
    white = rng.standard_normal((2, n_samples + 200))
    u, noise = lfilter([np.sqrt(1 - root**2)], [1, -root], white)[:, 200:]
    model = si.NarxModel(LINES, 0.04, make_sticky_transition(2, 0.98))
    simulation = model.simulate(u=u, noise=False, seed=int(rng.integers(2**32)))
    return Problem(model, simulation.y + 0.2 * noise, u, simulation.modes)


def simulate_markov_example_2(seed, n_samples=2000):
    """Example 2 with random dwell times, so that its chain has a true transition matrix."""
    coefficients = simulate_example_2(0, 10).model.coefficients
    return _simulate_problem(
        si.NarxModel(coefficients, 0.25, make_sticky_transition(4, 0.97)), seed, n_samples
    )


CASES = {
    "example-1": simulate_example_1,
    "example-2": simulate_markov_example_2,
    "student": simulate_student,
    "switch-on": simulate_switch_on,
    "ar1-0.7": simulate_autocorrelated,
    "ar1-0.9": lambda seed, n_samples: simulate_autocorrelated(seed, n_samples, 0.9),
}


def fit_true_terms(problem):
    """A default fit that keeps each term of any true mode, and has no other candidate."""
    terms = list(dict.fromkeys(term for mode in problem.model.coefficients for term in mode))
    settings = {"n_modes": problem.model.n_modes, "terms": terms, "select": False}
    settings |= {key: value for key, value in problem.settings.items() if key in _MODEL_OPTIONS}
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        return si.fit_narx(problem.y, u=problem.u, progress=False, **settings)


def _collect_parameters(holder, order, terms):
    """A model's parameters, or their standard errors, as arrays in the given order of modes."""
    pairs = np.ix_(order, order)
    found = {
        "coefficients": [[holder.coefficients[k].get(term, 0.0) for term in terms] for k in order],
        "noise_variance": holder.noise_variance[order],
        "transition": holder.transition[pairs].diagonal(),
    }
    if holder.degrees_of_freedom is not None:
        found["degrees_of_freedom"] = holder.degrees_of_freedom
    if holder.switch_weights:  # of two modes, where only the difference within a row counts
        found["switch_weights"] = [each[pairs].sum(1) for each in holder.switch_weights.values()]
    return {name: np.asarray(value) for name, value in found.items()}


def check_parameter_coverage(problem, fit, errors):
    """For each kind of parameter, the share whose 95% interval holds the truth."""
    order = np.argsort(si.metrics.match_modes(problem.modes, fit.modes))
    terms = list(fit.model.coefficients[0])
    true = _collect_parameters(problem.model, np.arange(len(order)), terms)
    found, scale = (_collect_parameters(each, order, terms) for each in (fit.model, errors))
    return {name: np.mean(abs(found[name] - true[name]) <= 1.96 * scale[name]) for name in true}


def check_forecast_coverage(model, past, future, seed):
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        forecast = model.forecast(past.y, u=past.u, future_u=future.u, seed=seed)
    low, high = forecast.interval(0.9)
    inside = (low <= future.y) & (future.y <= high)
    return {f"forecast {steps} ahead": inside[steps - 1] for steps in HORIZONS}


def run_trial(case, seed, n_samples=2000):
    past, future = CASES[case](seed, n_samples + HORIZONS[-1]).split_samples(n_samples)
    fit = fit_true_terms(past)
    errors = fit.standard_errors
    return {
        **check_parameter_coverage(past, fit, errors),
        "uncorrected": check_parameter_coverage(past, fit, errors.uncorrected)["coefficients"],
        "runs corrected": errors.uncorrected is not errors,
        **check_forecast_coverage(fit.model, past, future, seed),
    }


def main():
    options = sweep.build_parser(__doc__, seeds=500).parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    runs = sweep.run_sweep(run_trial, sweep.build_grid(case=CASES, seed=seeds), options)
    percent = (100 * runs.drop(columns="seed").set_index("case")).groupby("case", sort=False)
    sweep.save_table(percent.mean().T.round(1), options.out / "percent_covered")
    sweep.save_table(percent.sem().T.round(1), options.out / "standard_errors")


if __name__ == "__main__":
    main()
