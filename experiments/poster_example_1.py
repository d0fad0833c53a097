"""Example 1 of the poster of Svensson, Schön and Lindsten (2014): one state and two modes.

    python experiments/poster_example_1.py --seeds 7 --out runs/poster_example_1

The H2 error, averaged over the modes, against iterations and against time: its mean over the runs,
and half a standard deviation. poster_trials.py says what is assumed.
"""

import numpy as np
from support import charts, sweep
from support import poster_trials as trials

COLORS = {"RB-PSAEM": "black", "PSAEM": charts.COLORS[0], "PS+EM": charts.COLORS[1]}


def plot_results(results):
    figure, axes = charts.create_panels(1, 2, height=3.6, sharey=True)
    for method, runs in results.groupby("method", sort=False):
        errors = np.stack(runs.errors).mean(2)
        mean, half, times = errors.mean(0), errors.std(0) / 2, np.stack(runs.times).mean(0)
        if method in trials.LIBRARY_CALLS:
            marker = "D" if method == trials.LIBRARY_CALLS[0] else "*"
            axes[1].plot(times, mean, marker, color=charts.COLORS[2], label=method)
            continue
        for each, x in zip(axes, [runs.steps.iloc[0], times]):
            each.plot(x, mean, color=COLORS[method], label=method)
            each.fill_between(x, mean - half, mean + half, color=COLORS[method], alpha=0.2, lw=0)
    axes[0].set(xscale="log", yscale="log", xlabel="iterations", ylabel="H2 error")
    axes[1].set(xscale="log", xlabel=charts.LABELS["seconds"])
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def main(argv=None):
    options = trials.build_parser(
        __doc__, 7, [*trials.ITERATIVE, *trials.LIBRARY_CALLS]
    ).parse_args(argv)
    results = trials.run_trials(options, n_modes=2, n_states=1)
    sweep.save_table(trials.summarize_results(results), options.out / "example_1")
    charts.save_figure(plot_results(results), options.out / "example_1")


if __name__ == "__main__":
    main()
