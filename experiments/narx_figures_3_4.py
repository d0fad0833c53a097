"""Figures 3 and 4 of Bianchi et al. (2020): example 1 against the kernel method.

    python experiments/narx_figures_3_4.py --seeds 30 --out runs/narx_figures_3_4

Scores are on validation data. The kernel method is told the true lags. Its rule (25) picks the
mode given y[t], so it belongs with the decoded modes. The true model under that rule shows
what the rule itself costs.
"""

import numpy as np
from support import charts, problems, sweep
from support import narx_trials as trials
from support.baselines import kernel_method

METHODS = [*trials.SEARCHES, "true model", "kernel method", "true model under (25)"]
SCORES = ["accuracy_ahead", "fit_ahead", "accuracy_decoded", "fit_decoded", "switches"]
WIDTH = 0.3
PLOTTED_SAMPLES = 600


def build_regressors(problem):
    return np.c_[problem.y[:-1], problem.u[:-1]]


def classify_by_least_error(method, training, held_out, seed):
    if method == "kernel method":
        kernels, rng = (
            [kernel_method.compute_linear_kernel, kernel_method.make_rbf_kernel(WIDTH)],
            np.random.default_rng(seed),
        )
        model = kernel_method.fit_model(build_regressors(training), training.y[1:], kernels, rng)
        predictions = np.c_[[np.nan, np.nan], model.predict(build_regressors(held_out))]
    else:
        predictions = trials.predict_by_mode(held_out.model, held_out)
    modes = kernel_method.assign_modes(predictions, held_out.y)
    return trials.score_decoded(held_out, modes, predictions), modes


def run_trial(method, rows, seed):
    records = problems.simulate_example_1(seed, 2 * rows).split_samples(rows)
    if method in METHODS[-2:]:
        scores, modes = classify_by_least_error(method, *records, seed)
    else:
        scores, modes = trials.fit_and_evaluate(method, *records, trials.EXAMPLE_1, seed)
    if np.mean(modes == records[1].modes) < 0.5:
        modes = 1 - modes
    return scores | {
        "switches": np.count_nonzero(np.diff(modes)),
        "true_switches": np.count_nonzero(np.diff(records[1].modes)),
        "modes": modes[:PLOTTED_SAMPLES],
        "true_modes": records[1].modes[:PLOTTED_SAMPLES],
    }


def plot_figure_4(runs):
    plotted = runs[runs.method.isin([*trials.SEARCHES, "kernel method"])]
    paths = {"true modes": runs.true_modes.iloc[0], **dict(zip(plotted.method, plotted.modes))}
    figure, axes = charts.create_panels(len(paths), 1, height=0.9, sharex=True)
    for each, (name, path) in zip(axes, paths.items()):
        each.plot(np.add(path, 1), drawstyle="steps-post", linewidth=0.8, color=charts.COLORS[0])
        each.set(yticks=[1, 2])
        each.set_ylabel(name, rotation=0, ha="right", va="center")
    axes[-1].set(xlabel="validation sample")
    return figure


def main(argv=None):
    options = trials.build_parser(__doc__, seeds=30, methods=METHODS).parse_args(argv)
    results = sweep.run_sweep(run_trial, trials.list_cases(options), options)
    table = results.reindex(columns=["method", *SCORES, "true_switches"])
    sweep.save_table(table.groupby("method", sort=False).mean(), options.out / "figure_3")
    figure, axes = charts.create_panels(1, 3, height=2.6, sharey=True)
    for each, score in zip(axes, ["accuracy_decoded", "fit_decoded", "fit_ahead"]):
        charts.plot_runs(each, table, score)
    charts.save_figure(figure, options.out / "figure_3")
    charts.save_figure(plot_figure_4(results[results.seed == 0]), options.out / "figure_4")


if __name__ == "__main__":
    main()
