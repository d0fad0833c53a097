"""Speed of the NARX family, as ratios to peers that run in the same process.

    OMP_NUM_THREADS=1 python experiments/benchmarks/narx.py

Times are warm, in float64, on one thread unless a row says otherwise. Fits are means of wall time
over ten records, each timed right beside the peer's. Run it on an idle machine.
"""

import argparse
import sys
import time
import warnings
from contextlib import suppress
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from hmmlearn.hmm import GaussianHMM

import switchid as si

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.problems import (
    make_sticky_transition,
    simulate_example_1,
    simulate_example_2,
    simulate_hard_narx,
)
from support.timing import FIRST_SEED, measure_median_seconds

FIXED_FORM = {"noise": "gaussian", "switch_on": []}


def time_statsmodels_em(problem):
    """The time of one start of statsmodels' EM on all the candidates."""
    lags, degree = problem.settings["lags"], problem.settings.get("degree", 1)
    lagged = [x[lags - lag : -lag] for x in (problem.y, problem.u) for lag in range(1, lags + 1)]
    terms = (term for d in range(degree) for term in combinations_with_replacement(lagged, d + 1))
    exog = np.column_stack([np.prod(term, axis=0) for term in terms])
    start = time.perf_counter()
    peer = sm.tsa.MarkovRegression(
        problem.y[lags:], problem.model.n_modes, exog=exog, switching_variance=True
    )
    with suppress(RuntimeError, ValueError):  # it may end in "Could not untransform parameters"
        peer.fit(em_iter=100, maxiter=0, cov_type="none")
    return time.perf_counter() - start


def time_fit(problem, arguments, n_threads):
    """The time of a fit, and the fraction of modes that it gets right."""
    torch.set_num_threads(n_threads)
    start = time.perf_counter()
    fit = si.fit_narx(problem.y, u=problem.u, **problem.settings, **arguments, progress=False)
    elapsed = time.perf_counter() - start
    torch.set_num_threads(1)
    return elapsed, si.metrics.mode_accuracy(problem.modes, fit.modes)


def time_fits(n_records):
    rows = [
        ("default fit, example 1", simulate_example_1, simulate_example_1, {}, 1, 5),
        ("default fit, example 2", simulate_example_2, simulate_example_2, {}, 1, 10),
        ("default fit, Hard NARX", simulate_hard_narx, simulate_example_2, {}, 1, 2),
        ("fixed form, example 1", simulate_example_1, simulate_example_1, FIXED_FORM, 1, 5),
        ("fixed form, example 2", simulate_example_2, simulate_example_2, FIXED_FORM, 1, 10),
        ("fixed form, Hard NARX", simulate_hard_narx, simulate_example_2, FIXED_FORM, 1, 2),
        (
            "published, example 1",
            simulate_example_1,
            simulate_example_1,
            {"search": si.Search.published(0.024, 0.025)},
            2,
            1 / 3,
        ),
        (
            "published, example 2",
            simulate_example_2,
            simulate_example_2,
            {"search": si.Search.published(0.5, 0.01)},
            2,
            1 / 5,
        ),
    ]
    for name, own, other, arguments, n_threads, target in rows:
        runs = [
            (*time_fit(own(seed), arguments, n_threads), time_statsmodels_em(other(seed)))
            for seed in range(FIRST_SEED - 1, FIRST_SEED + n_records)
        ]
        ours, accuracy, peer = np.mean(runs[1:], axis=0)  # the first run warms up
        yield name, "statsmodels EM", ours, peer, target, f"{accuracy:.1%} of modes correct"


def time_switching_means(n_samples):
    means, transition = np.arange(4.0), make_sticky_transition(4, 0.99)
    model = si.NarxModel([{"1": mean} for mean in means], 0.25, transition)
    y = model.simulate(steps=n_samples, seed=FIRST_SEED).y[:, None]
    peer = GaussianHMM(4, implementation="scaling")
    peer.startprob_, peer.transmat_ = np.full(4, 0.25), transition
    peer.means_, peer.covars_ = means[:, None], np.full((4, 1), 0.25)
    for name, ours, theirs in (
        ("smooth", lambda: model.smooth(y).mode_probs, lambda: peer.predict_proba(y)),
        ("decode", lambda: model.decode(y), lambda: peer.predict(y)),
    ):
        np.testing.assert_allclose(ours(), theirs(), atol=1e-9)
        yield (
            f"{name}, four means",
            "hmmlearn",
            *measure_median_seconds(ours, theirs),
            2,
            "same answer",
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=10)
    parser.add_argument("--rows", type=int, default=10**6)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        rows = [*time_switching_means(options.rows), *time_fits(options.records)]
    table = pd.DataFrame(rows, columns=["work", "peer", "ours, s", "peer, s", "target", "check"])
    table.insert(4, "times faster", table["peer, s"] / table["ours, s"])
    print(table.to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
