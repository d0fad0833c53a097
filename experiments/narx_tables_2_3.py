"""Tables 2 and 3 of Bianchi et al. (2020): example 2, on the training data.

    python experiments/narx_tables_2_3.py --seeds 100 --out runs/example_2

In Table 3, a true term that a fit dropped counts as a coefficient of zero.
"""

import pandas as pd
from support import charts, problems, sweep
from support import narx_trials as trials

TERMS = ["y[t-1]", "y[t-2]", "u[t-1]", "u[t-2]"]


def run_trial(method, rows, seed):
    problem = problems.simulate_example_2(seed, rows)
    result, seconds = trials.time_fit(method, problem, trials.EXAMPLE_2, seed)
    equations = [result.model.coefficients[k] for k in trials.match_true_modes(problem, result)]
    coefficients = [[equation.get(term, 0.0) for term in TERMS] for equation in equations]
    recursion = result.structure.predict if method == "published" else None
    scores = trials.evaluate_model(problem, result.model, recursion)[0]
    return trials.score_fit(problem, result, seconds) | scores | {"coefficients": coefficients}


def build_table_3(results):
    estimates = pd.DataFrame(
        (run.method, mode + 1, *values)
        for run in results.itertuples()
        for mode, values in enumerate(run.coefficients)
    )
    estimates.columns = ["method", "mode", *TERMS]
    return estimates.groupby(["method", "mode"], sort=False).agg(["mean", "std"])


def main(argv=None):
    options = trials.build_parser(__doc__, seeds=100).parse_args(argv)
    results = sweep.run_sweep(run_trial, trials.list_cases(options), options)
    scores = results.drop(columns=["rows", "seed", "curves", "coefficients"])
    table = scores.groupby("method", sort=False).agg(["mean", "sem", "median"])
    sweep.save_table(table.stack(0).unstack(0), options.out / "table_2")
    sweep.save_table(build_table_3(results), options.out / "table_3")
    figure, axes = charts.create_panels(1, 2, height=2, sharey=True)
    for each, score in zip(axes, ["accuracy", "seconds"]):
        charts.plot_runs(each, results, score)
    charts.save_figure(figure, options.out / "table_2")


if __name__ == "__main__":
    main()
