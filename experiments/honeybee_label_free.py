"""The honeybee dances with the default search. The labels only score the result.

    python experiments/honeybee_label_free.py --data DIR --seeds 10 --out runs/honeybee_label_free

- "equation 27" is the model of Bianchi et al. (2020).
- A feature set fits switching means to the smoothed turn rate, with or without the waggle's energy.
  `CHOSEN` scored best of the 16 that were tried, which are all here. For a score free of that
  choice, each dance also gets the feature set that is best on the other five.
- "equation 27 from the feature set" starts EM from the modes of the chosen feature set.

dances.py describes DIR.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d as smooth_signal
from support import charts, dances, sweep

# The smoothing's width in frames, whether the energy is an output, and `shared_noise`.
FEATURE_SETS = {
    f"rate{' + energy' * energy} over {width}{' with shared noise' * shared}": (
        width,
        energy,
        shared,
    )
    for width, energy, shared in product([2, 3, 5, 7], [False, True], [False, True])
}
CHOSEN = "rate + energy over 5"
MODELS = ["equation 27", "equation 27 from the feature set"]
# A waggle swings the head within about this many frames.
_WAGGLE_PERIOD = 2


def fit_feature_set(dance, feature_set, seed):
    width, energy, shared = FEATURE_SETS[feature_set]
    angle = np.unwrap(dance.theta)
    outputs = [smooth_signal(np.gradient(angle), width)]
    if energy:
        outputs.append(
            np.log(smooth_signal((angle - smooth_signal(angle, _WAGGLE_PERIOD)) ** 2, width))
        )
    return dances.fit_signals(np.column_stack(outputs), shared_noise=shared, seed=seed)


def run_trial(data, method, dance, seed):
    unlabeled = data[dance].drop(columns="mode")
    if method in FEATURE_SETS:
        result = fit_feature_set(unlabeled, method, seed)
    elif method == "equation 27":
        result = dances.fit_equation_27(unlabeled, seed=seed)
    else:
        guess = fit_feature_set(unlabeled, CHOSEN, seed).modes
        start = dances.fit_equation_27(unlabeled, labels=guess, seed=seed).model
        result = dances.fit_equation_27(unlabeled, init=start, seed=seed)
    return {
        "accuracy": dances.compute_accuracy(data[dance], result.modes),
        "log_likelihood": result.log_likelihood,
    }


def cross_validate_features(feature_sets):
    """Each dance's accuracy under the feature set that is best on the other dances."""
    best = {dance: feature_sets.drop(columns=dance).mean(axis=1).idxmax() for dance in feature_sets}
    return pd.Series(
        {dance: feature_sets.loc[feature_set, dance] for dance, feature_set in best.items()}
    )


def main(argv=None):
    parser = sweep.build_parser(__doc__, seeds=10)
    parser.add_argument(
        "--recipes", nargs="+", choices=FEATURE_SETS, default=FEATURE_SETS, metavar="NAME"
    )
    options, data = dances.parse_options(parser, argv)
    cases = sweep.build_grid(
        method=[*MODELS, *options.recipes], dance=data, seed=range(options.seeds)
    )
    runs = sweep.run_sweep(partial(run_trial, data), cases, options).groupby(
        ["method", "dance"], sort=False
    )
    table = runs.accuracy.mean().unstack()
    table.loc["feature set chosen on the other five"] = cross_validate_features(table.drop(MODELS))
    table = pd.concat([table, dances.PAPER.iloc[:1]])
    dances.save_accuracies(table, options.out / "accuracy")
    sweep.save_table(runs.log_likelihood.mean().unstack().loc[MODELS], options.out / "likelihood")

    figure, (axes,) = charts.create_panels(1, 1)
    plotted = table.filter([*MODELS, CHOSEN, dances.PAPER.index[0]], axis=0)
    plotted.T.plot.bar(ax=axes, color=charts.COLORS, rot=0, legend=False)
    axes.set(xlabel="dance", ylabel=charts.LABELS["accuracy"], ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=4)
    charts.save_figure(figure, options.out / "accuracy")


if __name__ == "__main__":
    main()
