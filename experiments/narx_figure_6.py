"""Figure 6 of Bianchi et al. (2020): example 1's time against the length of the record.

    python experiments/narx_figure_6.py --seeds 100 --out runs/example_1

The paper's text gives no lengths. Its cases of 2000 samples are those of narx_table_1.py, so with
that script's directory as --out they are not run again.
"""

from narx_table_1 import run_trial
from support import charts, sweep
from support import narx_trials as trials

SCORES = ["seconds", "generations", "accuracy", "right_terms_1", "right_terms_2"]


def main(argv=None):
    parser = sweep.build_parser(__doc__, seeds=100)
    parser.add_argument("--methods", nargs="+", choices=trials.SEARCHES, default=trials.SEARCHES)
    parser.add_argument(
        "--rows", nargs="+", type=sweep.parse_positive, default=[500, 1000, 2000, 4000, 8000]
    )
    options = parser.parse_args(argv)
    cases = sweep.build_grid(method=options.methods, rows=options.rows, seed=range(options.seeds))
    results = sweep.run_sweep(run_trial, cases, options)
    table = results.groupby(["method", "rows"], sort=False)[SCORES].mean()
    sweep.save_table(table, options.out / "figure_6")
    figure, axes = charts.create_panels(1, 2)
    for each, score in zip(axes, ["seconds", "accuracy"]):
        charts.plot_means(each, results, "rows", score)
        each.set(xscale="log")
        each.set_xticks(options.rows, options.rows)
        each.set_xticks([], minor=True)
    axes[0].set(yscale="log")
    axes[0].legend()
    charts.save_figure(figure, options.out / "figure_6")


if __name__ == "__main__":
    main()
