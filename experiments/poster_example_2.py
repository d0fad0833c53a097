"""Example 2 of the poster of Svensson, Schön and Lindsten (2014): two states and three modes.

    python experiments/poster_example_2.py --seeds 10 --out runs/poster_example_2

Each mode's H2 error against iterations: its mean over the runs, as on the poster, and its median.
poster_trials.py says what is assumed.
"""

import numpy as np
from support import charts, sweep
from support import poster_trials as trials

LINES = dict(zip([*trials.ITERATIVE, *trials.LIBRARY_CALLS], ["-", "-.", (0, (5, 5)), "--", ":"]))


def plot_results(results):
    figure, axes = charts.create_panels(1, 2, height=3.6, sharey=True)
    for each, average in zip(axes, [np.mean, np.median]):
        for method, runs in results.groupby("method", sort=False):
            for mode, errors in enumerate(average(np.stack(runs.errors), axis=0).T):
                style = {"color": charts.COLORS[mode], "linestyle": LINES[method]}
                label = f"{method}, mode {mode + 1}"
                if method in trials.LIBRARY_CALLS:
                    each.axhline(errors[-1], linewidth=1, label=label, **style)
                else:
                    each.plot(runs.steps.iloc[0], errors, label=label, **style)
        each.set(xscale="log", yscale="log", xlabel="iterations")
        each.set(ylabel=f"{average.__name__} H2 error")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main(argv=None):
    options = trials.build_parser(__doc__, 10, ["RB-PSAEM", *trials.LIBRARY_CALLS]).parse_args(argv)
    results = trials.run_trials(options, n_modes=3, n_states=2)
    table = trials.summarize_results(results)
    for mode in range(3):
        last = results.errors.str[-1].str[mode]
        table["mean by mode", mode + 1] = last.groupby(results.method).mean()
    sweep.save_table(table, options.out / "example_2")
    charts.save_figure(plot_results(results), options.out / "example_2")


if __name__ == "__main__":
    main()
