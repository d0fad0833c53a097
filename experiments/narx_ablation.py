"""Ablations of the default NARX search.

    python experiments/narx_ablation.py --seeds 50 --out runs/narx-ablation
    python experiments/narx_ablation.py --study heuristics --seeds 60 --out runs/narx-heuristics

The update study compares the score-function update, with variants of it, on Hard NARX and on 2,024
correlated candidates. Each variant runs until it has converged, and for at least the default
search's CPU time on the same system.

The heuristics study disables one heuristic at a time, on problems where it could matter, and counts
the systems on which the BIC then differs from the default's by more than `BIC_MARGIN`.
"""

import math
import time
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
from narx_accuracy import score_fit
from support import plants, problems, sweep

import switchid as si
from switchid.narx.search import term_search
from switchid.narx.search.default import DefaultStrategy

UPDATE_PROBLEMS = {
    "hard_narx": (problems.simulate_hard_narx, ["no update", "update alone", "copies of the best"]),
    "correlated": (problems.simulate_correlated_narx, ["copies of the best", "best member only"]),
}
FIRST_UPDATE_SEED = 9000

# Disjoint from the seeds of narx_accuracy.py, so that its results are independent of this study.
FIRST_HEURISTICS_SEED = 20_000
BIC_MARGIN = 10.0


def simulate_random_arx(seed, sample_count, n_modes, stay, deviation):
    """Draw ARX modes whose coefficients lie within `deviation` of common values.

    With `stay` None, each mode occurs once, in a segment of random length.
    """
    rng = np.random.default_rng([5, seed])
    terms, centers = ["y[t-1]", "u[t-1]", "u[t-2]"], np.array([0.4, 1.0, -0.6])
    values = centers + rng.uniform(-deviation, deviation, (n_modes, len(terms)))
    transition = problems.make_sticky_transition(n_modes, stay or 0.99)
    model = si.NarxModel([dict(zip(terms, each)) for each in values], 0.04, transition)
    modes = None
    if stay is None:
        modes = np.repeat(
            range(n_modes), rng.multinomial(sample_count, rng.dirichlet([5] * n_modes))
        )
    u = rng.standard_normal(sample_count)
    sample = model.simulate(u=u, modes=modes, seed=seed)
    return problems.Problem(model, sample.y, u, sample.modes, {"n_modes": n_modes, "lags": 3})


PROBLEMS = {
    "many modes": problems.simulate_hard_narx,
    "short": lambda seed: problems.simulate_hard_narx(seed, 300, 3),
    "fast switching": lambda seed: problems.simulate_hard_narx(seed, 1200, 3, 0.4),
    "intersecting": lambda seed: problems.simulate_example_1(
        seed, 1200, switch_probability=(0.3, 0.5, 0.7, 0.9)[seed % 4]
    ),
    "alternating": partial(problems.simulate_example_1, switch_probability=0.95),
    "short ARX": partial(simulate_random_arx, sample_count=200, n_modes=3, stay=0.9, deviation=0.5),
    "similar modes": partial(
        simulate_random_arx, sample_count=2000, n_modes=4, stay=0.95, deviation=0.3
    ),
    "sequential modes": partial(
        simulate_random_arx, sample_count=1200, n_modes=5, stay=None, deviation=0.2
    ),
    "levels": plants.simulate_levels,
    "setpoints": plants.simulate_setpoints,
    "short plants": partial(plants.simulate_random_plant, family="narx", max_sample_count=300),
}


def omit_tied_start(name):
    starts = DefaultStrategy.settings.tied_starts
    return {"tied_starts": tuple(start for start in starts if start != name)}


# Each heuristic: the settings that disable it, and the problems on which it is tested.
HEURISTICS = {
    "splits": ({"split_fraction": 0.0}, ["similar modes", "fast switching"]),
    "weak splits": ({"redundant_term_count": -math.inf}, ["similar modes"]),
    "crossovers": ({"crossover_fraction": 0.0}, ["intersecting"]),
    "short-record effort": ({"max_effort": 1.0}, ["short", "short ARX"]),
    "segments": (
        {"use_sequential_candidate": False},
        ["many modes", "similar modes", "sequential modes"],
    ),
    "alternation": ({"use_alternating_candidate": False}, ["alternating"]),
    "tied levels": (omit_tied_start("levels"), ["levels", "setpoints"]),
    "tied noise": (omit_tied_start("noise"), ["short plants"]),
}


@contextmanager
def replace_draws_by_copies():
    """Replace every draw after the first generation by the best member. All else is unchanged."""
    run_generation = DefaultStrategy.run_generation

    def run_on_copies(strategy, distribution, best):
        if best is None:
            return run_generation(strategy, distribution, best)

        def copy_best(size, *_):
            copies = best[np.zeros(size, int)]
            return copies.terms, copies.modes

        with patch.object(distribution, "sample_structures", copy_best):
            return run_generation(strategy, distribution, best)

    def copy_terms(distribution, best, size, generator):
        return best[np.zeros(size, int)].terms

    with (
        patch.object(DefaultStrategy, "run_generation", run_on_copies),
        patch.object(term_search, "sample_terms", copy_terms),
    ):
        yield


def change_settings(**changes):
    return patch.object(DefaultStrategy, "settings", replace(DefaultStrategy.settings, **changes))


# Each variant: its search options, and a context manager that modifies the search.
VARIANTS = {
    "no update": ({"update": False}, nullcontext),
    "update alone": ({"restart": False}, nullcontext),
    "copies of the best": ({}, replace_draws_by_copies),
    "best member only": ({}, partial(change_settings, term_effective_size=1.0)),
}


def score_search(problem, min_seconds=0.0, **options):
    """Score a fit whose search continues for at least `min_seconds` of CPU time."""
    start, timestamps, has_converged = time.process_time(), [], DefaultStrategy.has_converged

    def stop_after_time(*arguments):
        timestamps.append(time.process_time() - start)
        return timestamps[-1] >= min_seconds and has_converged(*arguments)

    with patch.object(DefaultStrategy, "has_converged", stop_after_time):
        scores = score_fit(problem, search=si.Search(**options), noise="gaussian", switch_on=[])
    return scores | {"search_seconds": timestamps[-1]}


def run_update_trial(problem, seed):
    simulate, variant_names = UPDATE_PROBLEMS[problem]
    data = simulate(FIRST_UPDATE_SEED + seed)
    results = {"default": score_search(data)}
    for name in variant_names:
        options, modify_search = VARIANTS[name]
        with modify_search():
            results[name] = score_search(data, results["default"]["search_seconds"], **options)
    return {f"{name}: {key}": x for name, scores in results.items() for key, x in scores.items()}


def fit_with_settings(problem, **changes):
    """Return the BIC and the CPU time of a fit under modified `DefaultSettings`."""
    options = {"lags": 2, "noise": "gaussian", "switch_on": []} | problem.settings
    start = time.process_time()
    with (
        change_settings(**changes),
        warnings.catch_warnings(action="ignore", category=si.FitWarning),
    ):
        fit = si.fit_narx(problem.y, u=problem.u, **options, progress=False)
    return fit.bic, time.process_time() - start


def run_heuristics_trial(problem, seed):
    data, results = PROBLEMS[problem](FIRST_HEURISTICS_SEED + seed), {}
    default_bic, default_seconds = fit_with_settings(data)
    for name, (changes, problem_names) in HEURISTICS.items():
        if problem in problem_names:
            bic, seconds = fit_with_settings(data, **changes)
            results[f"{name}: worse_without"] = int(bic > default_bic + BIC_MARGIN)
            results[f"{name}: better_without"] = int(bic < default_bic - BIC_MARGIN)
            results[f"{name}: seconds_with"] = default_seconds
            results[f"{name}: seconds_without"] = seconds
    return results


def main(arguments=None):
    parser = sweep.build_parser(__doc__, seeds=50)
    parser.add_argument("--study", choices=["update", "heuristics"], default="update")
    parser.add_argument("--problems", nargs="+", choices=[*UPDATE_PROBLEMS, *PROBLEMS])
    options = parser.parse_args(arguments)
    score_fit(problems.simulate_hard_narx(0))  # compiles the kernels before anything is timed
    if options.study == "update":
        names = options.problems or UPDATE_PROBLEMS
        cases = sweep.build_grid(problem=names, seed=range(options.seeds))
        results = sweep.run_sweep(run_update_trial, cases, options).drop(columns="seed")
        means = results.groupby("problem").mean()
        means.columns = means.columns.str.split(": ", expand=True)
        sweep.save_table(means.stack(0).dropna(), options.out / "ablation")
    else:
        cases = sweep.build_grid(problem=options.problems or PROBLEMS, seed=range(options.seeds))
        results = sweep.run_sweep(run_heuristics_trial, cases, options).drop(columns="seed")
        totals = results.groupby("problem").sum(min_count=1)
        totals.columns = totals.columns.str.split(": ", expand=True)
        table = totals.stack(0).dropna().swaplevel().sort_index()
        sweep.save_table(table, options.out / "heuristics")


if __name__ == "__main__":
    main()
