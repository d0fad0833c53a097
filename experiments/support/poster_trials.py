"""Shared code of the scripts for the poster of Svensson, Schön and Lindsten (2014).

The poster gives no matrices, record length, start or step sizes. Each run here draws its own
random system. All methods start from the same model: the truth, with Gaussian noise on each entry
of A, B, C and D, wide noise covariances, and a vague chain.
"""

import time
import warnings
from functools import cache
from itertools import islice

import numpy as np

import switchid as si
from support import problems, sweep
from support.baselines import particle_em, rb_psaem

ITERATIVE = ["RB-PSAEM", "PSAEM", "PS+EM"]
# The whole library call, from the common start and from none.
LIBRARY_CALLS = ["fit_state_space from the start", "fit_state_space"]
_START_NOISE = 0.5
_LARGEST_START_NORM = 0.9
_POINTS = 40


def build_parser(description, seeds, methods):
    options = sweep.build_parser(description, seeds)
    add = options.add_argument
    add("--methods", nargs="+", choices=[*ITERATIVE, *LIBRARY_CALLS], default=methods)
    add("--rows", type=sweep.parse_positive, default=1000, help="samples (default %(default)s)")
    add("--iterations", type=sweep.parse_positive, default=500, help="(default %(default)s)")
    add("--burn-in", type=int, default=200, help="iterations of step 1 (default %(default)s)")
    return options


def run_trials(options, n_modes, n_states):
    cases = sweep.build_grid(
        method=options.methods,
        modes=[n_modes],
        states=[n_states],
        rows=[options.rows],
        iterations=[options.iterations],
        burn_in=[options.burn_in],
        seed=range(options.seeds),
    )
    return sweep.run_sweep(run_trial, cases, options)


def sample_initial_model(true, seed):
    rng = np.random.default_rng([5, seed])
    A, B, C, D = (rng.normal(getattr(true, name).numpy(), _START_NOISE) for name in "ABCD")
    A /= np.maximum(np.linalg.norm(A, 2, axis=(1, 2), keepdims=True) / _LARGEST_START_NORM, 1)
    Q, R, transition = (
        np.eye(true.n_states),
        np.eye(1),
        problems.make_sticky_transition(true.n_modes, 0.8),
    )
    return si.StateSpaceModel(A=A, B=B, C=C, D=D, Q=Q, R=R, transition=transition)


def _iter_models(method, problem, seed, burn_in):
    """The method's models in turn. A whole library call gives just its last."""
    start, rng = sample_initial_model(problem.model, seed), np.random.default_rng([6, seed])
    data = start, problem.y.reshape(-1, 1), problem.u, rng
    if method == "RB-PSAEM":
        yield from rb_psaem.run_rb_psaem(*data, burn_in)
    elif method == "PSAEM":
        yield from particle_em.run_psaem(*data, burn_in)
    elif method == "PS+EM":
        yield from particle_em.run_ps_em(*data)
    else:
        options = {
            "init": start if method == LIBRARY_CALLS[0] else None,
            "seed": seed,
            "progress": False,
        }
        with warnings.catch_warnings(action="ignore", category=si.FitWarning):
            fit = si.fit_state_space(
                problem.y, u=problem.u, **problem.settings, offsets=False, **options
            )
        yield fit.model


@cache
def _load_kernels(method, n_modes, n_states):
    """Compile the kernels before any run is timed."""
    list(
        islice(
            _iter_models(
                method, problems.simulate_random_state_space(0, 100, n_modes, n_states), 0, 0
            ),
            2,
        )
    )


def run_trial(method, modes, states, rows, iterations, burn_in, seed):
    """Each mode's H2 error, and the CPU time so far, at iterations evenly spread in logarithm."""
    _load_kernels(method, modes, states)
    problem = problems.simulate_random_state_space(seed, rows, modes, states)
    pending, kept = np.geomspace(1, iterations, _POINTS).round(), []
    start = time.process_time()
    for step, model in enumerate(
        islice(_iter_models(method, problem, seed, burn_in), iterations), 1
    ):
        if step in pending:
            kept.append((step, time.process_time() - start, model))
    steps, times, models = zip(*kept)
    errors = np.array([si.metrics.h2_error(problem.model, model) for model in models])
    first = si.metrics.h2_error(problem.model, sample_initial_model(problem.model, seed))
    return {
        "h2_error": errors[-1].mean(),
        "start_h2_error": first.mean(),
        "seconds": times[-1],
        "steps": steps,
        "times": times,
        "errors": errors,
        "curves": {"h2_error": np.interp(np.arange(1, steps[-1] + 1), steps, errors.mean(1))},
    }


def summarize_results(results):
    scores = {"h2_error": ["mean", "std", "median"], "start_h2_error": "mean", "seconds": "mean"}
    return results.groupby("method", sort=False).agg(scores)
