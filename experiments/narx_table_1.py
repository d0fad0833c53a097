"""Table 1 of Bianchi et al. (2020): example 1, on the training data.

python experiments/narx_table_1.py --seeds 100 --out runs/example_1
"""

from support import charts, problems, sweep
from support import narx_trials as trials


def run_trial(method, rows, seed):
    problem = problems.simulate_example_1(seed, rows)
    result, seconds = trials.time_fit(method, problem, trials.EXAMPLE_1, seed)
    scores = trials.score_fit(problem, result, seconds)
    if method == "published":
        scores["sequences"] = result.structure.n_sequences
        for true, fitted in enumerate(trials.match_true_modes(problem, result)):
            scores[f"structures_{true + 1}"] = result.structure.n_structures[fitted]
    return scores


def main(argv=None):
    options = trials.build_parser(__doc__, seeds=100).parse_args(argv)
    results = sweep.run_sweep(run_trial, trials.list_cases(options), options)
    scores = results.drop(columns=["rows", "seed", "curves"]).groupby("method", sort=False)
    sweep.save_table(scores.agg(["mean", "sem"]).stack(0).unstack(0), options.out / "table_1")
    figure, axes = charts.create_panels(1, 2, height=2, sharey=True)
    for each, score in zip(axes, ["accuracy", "seconds"]):
        charts.plot_runs(each, results, score)
    charts.save_figure(figure, options.out / "table_1")


if __name__ == "__main__":
    main()
