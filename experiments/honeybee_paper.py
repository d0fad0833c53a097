"""Tables 4 and 5 and Figures 8 and 9 of Bianchi et al. (2020): the honeybee dances.

    python experiments/honeybee_paper.py --data DIR --seeds 3 --out runs/honeybee_paper

This is the paper's protocol, which uses the labels twice for each dance: the switch probability
is theirs (28), and tau is the one that agrees with them best, here on average over the seeds.
Coordinate descent gets the same tuning. dances.py describes DIR.
"""

from functools import partial

import numpy as np
import pandas as pd
from support import charts, dances, sweep
from support.baselines import coordinate_descent

import switchid as si

STARTS = {"descent from 1 start": 1, "descent from 100 starts": 100}
# Table 4's values, and more on both sides.
TAUS = [0.005, 0.01, 0.02, 0.027, 0.04, 0.057, 0.075, 0.08, 0.11, 0.16, 0.25]
PAPER_TAUS = pd.Series([0.110, 0.057, 0.075, 0.080, 0.027, 0.020], dances.PAPER.columns)
MODES = {"waggle": "#d55e00", "turn right": "#0072b2", "turn left": "#009e73"}


def run_trial(data, method, dance, tau, seed):
    record = data[dance]
    probability = np.count_nonzero(np.diff(record["mode"])) / len(record)
    if method == "published":
        search = si.Search.published(tau, probability)
        result = dances.fit_equation_27(record, search=search, seed=seed)
        cost, modes = result.history.cost.iloc[-1], result.modes.to_numpy()
    else:
        y, u = (each.to_numpy() for each in dances.build_signals(record))
        x, rng = np.c_[np.ones(len(y)), y, u][:-1], np.random.default_rng(seed)
        cost, path = coordinate_descent.fit_model(
            x, y[1:], dances.N_MODES, tau, probability, rng, STARTS[method]
        )
        modes = np.append(path[0], path)
    named = si.metrics.match_modes(record["mode"].to_numpy(), modes)[modes]
    return {"accuracy": dances.compute_accuracy(record, modes), "cost": cost, "modes": named}


def plot_figure_8(data, found):
    figure, axes = charts.create_panels(2, len(data), height=1.7)
    colors = np.array(list(MODES.values()))
    for (number, dance), upper, lower in zip(data.items(), *axes.reshape(2, -1)):
        for each, modes in ((upper, dance["mode"]), (lower, found[number])):
            each.scatter(dance.x, dance.y, 2, colors[np.asarray(modes)])
            each.set(xticks=[], yticks=[])
        upper.set(title=f"dance {number}")
    axes[0].set(ylabel="labels")
    axes[len(data)].set(ylabel="estimate")
    keys = [axes[0].scatter([], [], color=color) for color in MODES.values()]
    figure.legend(keys, MODES, loc="outside lower center", ncols=3)
    return figure


def plot_figure_9(data, found):
    figure, axes = charts.create_panels(3, 1, height=1.3)
    for each, number in zip(axes, (4, 5, 6)):
        each.plot(data[number]["mode"], "k", drawstyle="steps-post", linewidth=1, label="labels")
        each.plot(found[number], "--", color="#d55e00", drawstyle="steps-post", label="estimate")
        each.set(yticks=range(3), yticklabels=MODES, ylabel=f"dance {number}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    axes[-1].set(xlabel="frame")
    return figure


def main(argv=None):
    parser = sweep.build_parser(__doc__, seeds=3)
    parser.add_argument("--taus", nargs="+", type=float, default=TAUS)
    options, data = dances.parse_options(parser, argv)
    cases = sweep.build_grid(
        method=["published", *STARTS], dance=data, tau=options.taus, seed=range(options.seeds)
    )
    results = sweep.run_sweep(partial(run_trial, data), cases, options)
    by_tau = results.groupby(["method", "dance", "tau"], sort=False).accuracy.mean().unstack()
    taus = by_tau.idxmax(axis=1).unstack()
    taus.loc["paper"] = PAPER_TAUS
    sweep.save_table(taus, options.out / "table_4")
    best_runs = results.groupby(["method", "dance"], sort=False).accuracy.max().unstack()
    rows = [by_tau.max(axis=1).unstack(), best_runs.rename("{}, best run".format), dances.PAPER]
    dances.save_accuracies(pd.concat(rows), options.out / "table_5")
    costs = results.groupby(["method", "dance"], sort=False).cost.mean().unstack()
    sweep.save_table(costs, options.out / "costs")

    runs = results[(results.method == "published") & (results.seed == 0)]
    tuned = runs[runs.tau == runs.dance.map(taus.loc["published"])]
    found = dict(zip(tuned.dance, tuned.modes))
    charts.save_figure(plot_figure_8(data, found), options.out / "figure_8")
    charts.save_figure(plot_figure_9(data, found), options.out / "figure_9")


if __name__ == "__main__":
    main()
