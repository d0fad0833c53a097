"""The steps that all fitting functions share: outliers, size selection, warnings and the result."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from switchid.core.dataset import Dataset
from switchid.core.validation import parse_flag
from switchid.fitting.diagnostics import collect_warnings
from switchid.fitting.estimate import Estimate, Selection
from switchid.fitting.options import ModelSize, check_signals
from switchid.fitting.order_selection import compare_sizes
from switchid.fitting.outliers.listing import format_outlier_warnings, list_outliers
from switchid.fitting.outliers.masking import fit_without_outliers
from switchid.fitting.result import Fit
from switchid.fitting.uncertainty.estimation import estimate_uncertainty
from switchid.model.base import Model
from switchid.model.outlier_rule import OutlierRule
from switchid.model.uncertainty import ForecastUncertainty
from switchid.reporting.monitor import Monitor

type Estimator[Family: Model] = Callable[[Dataset, ModelSize, Monitor], Estimate[Family]]
# Fits every size again, and logs the runs under the given name.
type SizeFitter[Family: Model] = Callable[[str], Selection[Family]]
type Revision[Family: Model] = Callable[[Selection[Family], SizeFitter[Family]], Selection[Family]]


def run_fit[Family: Model](
    dataset: Dataset,
    sizes: Sequence[ModelSize],
    estimator: Estimator[Family],
    monitor: Monitor,
    *,
    seed: int,
    outliers: bool,
    revise_selection: Revision[Family] | None = None,
) -> Fit[Family]:
    """Fit each of the `sizes` to the same samples, and return the best.

    Parameters
    ----------
    dataset : Dataset
    sizes : sequence of mapping
        The candidate sizes, smallest first.
    estimator : callable
        The family's fit of one size. Its dataset has NaN in place of outliers.
    monitor : Monitor
    seed : int
        Of the diagnostics' particle filter.
    outliers : bool
        Whether to detect outliers.
    revise_selection : callable, optional
        Called once all sizes are fitted to a dataset. It may change the form that `estimator`
        fits, and fit all sizes again.
    """
    check_signals(dataset)
    # The result reads the arrays later, when the user may have changed them.
    dataset = replace(dataset, y=dataset.y.copy(), u=dataset.u.copy())

    def fit_dataset(data: Dataset, refit_name: str | None) -> Selection[Family]:
        fit_sizes = partial(_fit_sizes, sizes, estimator, monitor, data)
        if revise_selection is None:
            return fit_sizes(refit_name)
        prefix = "" if refit_name is None else f"{refit_name},"
        return revise_selection(fit_sizes(refit_name), lambda name: fit_sizes(prefix + name))

    with monitor:
        if parse_flag(outliers, "outliers"):
            selection, rule = fit_without_outliers(dataset, fit_dataset, seed)
        else:
            selection, rule = fit_dataset(dataset, None), OutlierRule()
        estimate, outlier_table = selection.estimate, list_outliers(dataset, rule)
        fit_warnings = [
            *format_outlier_warnings(dataset, outlier_table),
            *estimate.warnings,
            *collect_warnings(selection, seed),
        ]
        monitor.log_final_scores(_collect_scores(estimate, selection.monitor))
    for warning in fit_warnings:
        warnings.warn(warning, stacklevel=3)
    return Fit(
        model=_attach_components(selection, rule, seed),
        modes=dataset.wrap_samples(estimate.modes.copy(), "mode"),
        mode_probs=dataset.wrap_samples(estimate.mode_probs),
        log_likelihood=estimate.log_likelihood,
        bic=estimate.bic,
        n_scored=estimate.n_scored,
        n_parameters=estimate.n_parameters,
        converged=estimate.converged,
        stop_reason=estimate.stop_message,
        n_iterations=selection.monitor.n_iterations,
        warnings=list(map(str, fit_warnings)),
        outliers=outlier_table,
        choices=dict(estimate.choices),
        comparison=selection.comparison,
        structure=estimate.structure,
        params=estimate.params,
        _selection=selection,
    )


def _attach_components[Family: Model](
    selection: Selection[Family], rule: OutlierRule, seed: int
) -> Family:
    estimate = selection.estimate
    counts = estimate.n_scored, estimate.n_parameters
    deferred = partial(estimate_uncertainty, estimate.model, selection.dataset, *counts, seed)
    model = estimate.model.attach_component(ForecastUncertainty(estimate.model, deferred))
    return model.attach_component(rule) if rule.readings else model


def _fit_sizes[Family: Model](
    sizes: Sequence[ModelSize],
    estimator: Estimator[Family],
    monitor: Monitor,
    dataset: Dataset,
    refit_name: str | None,
) -> Selection[Family]:
    """Fit every size. Each size of a range, and each refit, is logged as a run of its own."""
    if len(sizes) == 1 and refit_name is None:
        return Selection(estimator(dataset, sizes[0], monitor), dataset, monitor, None)
    estimates, monitors = [], []
    for size in sizes:
        parts = [f"{key.removeprefix('n_')}={value}" for key, value in size.items()]
        name = ",".join(parts if refit_name is None else [*parts, refit_name])
        with monitor.create_child(name, size) as child:
            estimates.append(estimator(dataset, size, child))
            child.log_final_scores(_collect_scores(estimates[-1], child))
        monitors.append(child)
    comparison = compare_sizes(sizes, estimates) if len(sizes) > 1 else None
    index = 0 if comparison is None else int(comparison["chosen"].argmax())
    return Selection(estimates[index], dataset, monitors[index], comparison)


def _collect_scores(estimate: Estimate, monitor: Monitor) -> dict[str, float]:
    return {
        "log_likelihood": estimate.log_likelihood,
        "bic": estimate.bic,
        "converged": estimate.converged,
        "n_iterations": monitor.n_iterations,
    }
