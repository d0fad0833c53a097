"""Figure 5 of Bianchi et al. (2020): example 1 against the switch probability, on training data.

    python experiments/narx_figure_5.py --seeds 10 --out runs/narx_figure_5

The published search is told each record's switch probability. A record in which a mode has under
5% of the samples is drawn again.
"""

from support import charts, problems, sweep
from support import narx_trials as trials

METHODS = [*trials.SEARCHES, "true model"]
SCORES = ["accuracy_decoded", "accuracy_ahead", "fit_decoded", "fit_ahead"]
PROBABILITIES = [0.001, 0.005, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7]


def run_trial(method, rows, switch_probability, seed):
    problem = problems.simulate_example_1(
        seed, rows, switch_probability=switch_probability, min_occupancy=0.05
    )
    costs = trials.EXAMPLE_1[0], switch_probability
    return trials.fit_and_evaluate(method, problem, problem, costs, seed)[0]


def main(argv=None):
    parser = trials.build_parser(__doc__, seeds=10, methods=METHODS)
    parser.add_argument("--probabilities", nargs="+", type=float, default=PROBABILITIES)
    options = parser.parse_args(argv)
    cases = trials.list_cases(options, switch_probability=options.probabilities)
    results = sweep.run_sweep(run_trial, cases, options)
    columns = results.columns.intersection([*SCORES, "right_terms_1", "right_terms_2", "seconds"])
    table = results.groupby(["method", "switch_probability"], sort=False)[columns].mean()
    sweep.save_table(table, options.out / "figure_5")
    figure, axes = charts.create_panels(2, 2, height=2.9, sharex=True, sharey="row")
    for each, score in zip(axes, SCORES):
        charts.plot_means(each, results, "switch_probability", score)
        each.set(xscale="log")
    axes[0].legend()
    charts.save_figure(figure, options.out / "figure_5")


if __name__ == "__main__":
    main()
