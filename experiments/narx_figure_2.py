"""Figure 2 of Bianchi et al. (2020): example 1 against tau, on validation data.

    python experiments/narx_figure_2.py --seeds 5 --out runs/narx_figure_2

The paper's text gives no grid. Here tau runs over multiples of twice the noise variance, which is
the optimum in theory, and each seed has one record for all of them. The default search has no tau.
"""

from support import charts, problems, sweep
from support import narx_trials as trials

SCORES = ["fit_ahead", "accuracy_ahead", "accuracy_decoded"]


def run_trial(method, rows, noise_variance, seed, multiple=1.0):
    records = problems.simulate_example_1(seed, 2 * rows, noise_variance).split_samples(rows)
    costs = 2 * noise_variance * multiple, trials.EXAMPLE_1[1]
    return trials.fit_and_evaluate(method, *records, costs, seed)[0]


def plot_results(means):
    figure, axes = charts.create_panels(1, 3, height=3.4)
    for color, (variance, level) in zip(charts.COLORS, means.groupby("noise_variance")):
        published, default = (level[level.method == method] for method in trials.SEARCHES)
        for each, score in zip(axes, SCORES):
            tau = 2 * variance * published.multiple
            each.plot(tau, published[score], ".-", color=color, label=f"noise variance {variance}")
            each.plot([2 * variance] * len(default), default[score], "s", color=color, mfc="none")
            each.axvline(2 * variance, color=color, linestyle="--", linewidth=0.8)
            each.set(xscale="log", xlabel="tau", ylabel=charts.LABELS[score])
    axes[0].plot([], [], "ks", mfc="none", label="default search")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def main(argv=None):
    parser = trials.build_parser(__doc__, seeds=5)
    parser.add_argument("--noise", nargs="+", type=float, default=[0.003, 0.012, 0.024])
    parser.add_argument(
        "--multiples", nargs="+", type=float, default=[0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0]
    )
    options = parser.parse_args(argv)
    cases = [
        case | {"multiple": multiple}
        for case in trials.list_cases(options, noise_variance=options.noise)
        for multiple in (options.multiples if case["method"] == "published" else [1.0])
    ]
    results = sweep.run_sweep(run_trial, cases, options)
    means = results.groupby(["method", "noise_variance", "multiple"])[SCORES].mean()
    sweep.save_table(means, options.out / "figure_2")
    charts.save_figure(plot_results(means.reset_index()), options.out / "figure_2")


if __name__ == "__main__":
    main()
