"""Which readings a fit treats as missing. Every candidate size is fitted to the same samples."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from switchid.core.dataset import UNKNOWN_MODE, Dataset
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.fitting.estimate import Estimate, Selection
from switchid.fitting.outliers.excursions import find_excursions
from switchid.fitting.outliers.response import find_response
from switchid.fitting.outliers.settings import SETTINGS
from switchid.fitting.outliers.surprise import find_rare_modes, find_surprising_samples
from switchid.model.base import Model, SamplingOptions
from switchid.model.outlier_rule import OutlierRule
from switchid.transitions.statistics import build_start_mask


class Screening(NamedTuple):
    """The result of the search before the fit. Each attribute is (T, outputs + inputs) bool.

    Attributes
    ----------
    certain, ambiguous
        As in `Excursions`.
    protected
        Labeled samples, and responses to an input, which are never masked.
    """

    certain: Array
    ambiguous: Array
    protected: Array


def screen_dataset(dataset: Dataset) -> Screening:
    """Find the isolated excursions of every signal."""
    signals, start_mask = np.hstack((dataset.y, dataset.u)).T, build_start_mask(dataset.offsets)
    found = [find_excursions(np.ascontiguousarray(signal), start_mask) for signal in signals]
    protected = np.zeros(signals.shape, dtype=bool)
    if dataset.labels is not None:
        protected[:] = dataset.labels != UNKNOWN_MODE
    output_count = len(dataset.outputs)
    for source in range(output_count, len(signals)):
        for target in range(output_count if found[source].deviations.any() else 0):
            window = find_response(signals[source], found[source], signals[target], found[target])
            if window is not None:
                protected[source] = True
                protected[:output_count] |= window
    certain, ambiguous, _ = (np.array(each).T for each in zip(*found))
    return Screening(certain, ambiguous, protected.T)


def fit_without_outliers[Family: Model](
    dataset: Dataset, fit_dataset: Callable[[Dataset, str | None], Selection[Family]], seed: int
) -> tuple[Selection[Family], OutlierRule]:
    """Fit `dataset` with its outliers masked.

    Parameters
    ----------
    fit_dataset : callable
        Fits every candidate size. If more outliers are suspected, it is called again, with the
        name under which to log the refit.
    """
    mask, ambiguous, protected = screen_dataset(dataset)
    mask, ambiguous = mask & ~protected, ambiguous & ~protected
    rule = OutlierRule.from_mask(dataset, mask)
    selection = fit_dataset(rule.mask_dataset(dataset), None)

    def refit_dataset(added: Array, name: str) -> tuple[Selection[Family], OutlierRule] | None:
        trial_rule = OutlierRule.from_mask(dataset, mask | added) if added.any() else rule
        if trial_rule != rule:
            with suppress(InputError):  # too few samples remain
                return fit_dataset(trial_rule.mask_dataset(dataset), f"masked={name}"), trial_rule
        return None

    def find_surprising(estimate: Estimate, confirm: bool) -> Array:
        found = find_surprising_samples(estimate, selection.dataset, seed, confirm=confirm)
        return np.asarray(np.pad(found, ((0, 0), (0, len(dataset.inputs)))) & ~protected)

    trial = refit_dataset(ambiguous, "excursions")
    if trial and _is_masking_supported(selection.estimate, trial[0], int(ambiguous.sum())):
        (selection, rule), mask = trial, mask | ambiguous
    if not selection.estimate.converged:
        return selection, rule
    suspected = find_surprising(selection.estimate, confirm=False)
    if trial := refit_dataset(suspected, "suspected"):
        confirmed = find_surprising(trial[0].estimate, confirm=True)
        if (confirmed != suspected).any():
            trial = refit_dataset(confirmed, "confirmed")
        count, estimate = int(confirmed.sum()), selection.estimate
        is_mode = count > SETTINGS.max_sporadic_count and (
            find_rare_modes(estimate)[estimate.modes[confirmed.any(1)]].any()
        )
        if trial and (not is_mode or _is_masking_supported(estimate, trial[0], count)):
            return trial
    return selection, rule


def _is_masking_supported(estimate: Estimate, trial: Selection, masked_count: int) -> bool:
    """Return whether masking improves the fit of the other samples by more than a mode costs.

    Otherwise the excursions have a mode that nothing else needs, or they do no harm.
    """
    masked = trial.estimate
    log_likelihood = estimate.model.compute_dataset_log_likelihood(trial.dataset, SamplingOptions())
    # The first model also loses about a nat for each excursion that it expects and does not see.
    penalty = masked.n_parameters / masked.n_modes * np.log(masked.n_scored) + masked_count
    return bool(masked.log_likelihood - log_likelihood > penalty)
