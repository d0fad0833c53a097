"""The style that the papers' figures share."""

import numpy as np
from matplotlib.figure import Figure

# Okabe and Ito's colors, which most color-blind readers can tell apart.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_STYLES = {
    "published": {"color": COLORS[0], "marker": "o"},
    "default": {"color": COLORS[1], "marker": "s", "markerfacecolor": "none"},
    "true model": {"color": "black", "linestyle": ":"},
}
LABELS = {
    "accuracy": "modes right (%)",
    "accuracy_ahead": "modes right, one step ahead (%)",
    "accuracy_decoded": "modes right, decoded (%)",
    "fit_ahead": "fit rate, one step ahead",
    "fit_decoded": "fit rate, decoded modes",
    "seconds": "CPU seconds",
}


def create_panels(rows, columns, height=3.0, **options):
    """A figure, and its axes in one flat array."""
    figure = Figure((9, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure, path):
    figure.savefig(path.with_suffix(".png"), dpi=90)


def plot_means(axes, results, setting, score):
    """Each method's mean `score` against `setting`."""
    for method, runs in results.dropna(subset=score).groupby("method", sort=False):
        axes.plot(runs.groupby(setting)[score].mean(), label=method, ms=4, **_STYLES[method])
    axes.set(xlabel=setting.replace("_", " "), ylabel=LABELS[score])


def plot_runs(axes, results, score):
    """Every run's `score` and their median, for each method."""
    groups = results.groupby("method", sort=False)[score]
    for index, (_, values) in enumerate(groups):
        axes.scatter(values, index + np.linspace(-0.15, 0.15, len(values)), 6, alpha=0.5)
        axes.vlines(values.median(), index - 0.35, index + 0.35, "black")
    axes.set_yticks(range(len(groups)), [method for method, _ in groups])
    axes.set(xlabel=LABELS[score], ylim=(len(groups) - 0.5, -0.5))
