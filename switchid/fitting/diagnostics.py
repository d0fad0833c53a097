"""The warnings that apply to every model family."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from switchid.core.dataset import Dataset
from switchid.core.errors import FitWarning, WarningCode
from switchid.core.types import Array
from switchid.core.validation import format_value
from switchid.fitting.em import StopReason
from switchid.fitting.estimate import Estimate, Selection
from switchid.fitting.misspecification import diagnose_misfit

# A mode is distinguishable if its mean probability on its own samples is above this.
_MIN_MEAN_PROBABILITY = 0.5


def collect_warnings(selection: Selection, seed: int) -> Iterator[FitWarning]:
    """Yield the warnings about the chosen estimate."""
    estimate, dataset = selection.estimate, selection.dataset
    if not estimate.converged:
        message = f"The fit has not converged: {estimate.stop_message}."
        if estimate.stop_reason is StopReason.ITERATION_LIMIT:
            message += " Raise max_iterations."
        yield FitWarning(message, WarningCode.NOT_CONVERGED)
    yield from _check_records(estimate, dataset)
    if estimate.n_modes > 1:
        is_redundant = _find_redundant_modes(estimate, dataset)
        yield from _check_mode_evidence(estimate, dataset, is_redundant)
        yield from _check_separation(estimate, is_redundant)
    if selection.comparison is not None:
        yield from _check_size_range(selection.comparison)
    if warning := diagnose_misfit(estimate, dataset, seed):
        yield warning


def _check_records(estimate: Estimate, dataset: Dataset) -> Iterator[FitWarning]:
    is_used = np.logical_or.reduceat(estimate.valid_mask, dataset.offsets[:-1])
    if not is_used.all():
        yield FitWarning(
            f"No sample of record {format_value(np.flatnonzero(~is_used).tolist())[1:-1]} has its "
            "outputs and every lag, so it adds nothing to the fit.",
            WarningCode.UNUSED_RECORD,
        )


def _check_size_range(comparison: pd.DataFrame) -> Iterator[FitWarning]:
    chosen = comparison["chosen"].argmax()
    for name in comparison.columns.intersection(["n_modes", "n_states"]):
        sizes, scores = comparison[name].to_numpy(), comparison["score"].to_numpy()
        if sizes.min() < sizes[chosen] == sizes.max():
            margin = scores[sizes < sizes[chosen]].min() - scores[chosen]
            yield FitWarning(
                f"{name}={sizes[chosen]} is the largest of its range, and scores {margin:.0f} "
                f"better than any smaller size, so a larger one may be better still. Extend the "
                f"range of {name}.",
                WarningCode.LARGEST_SIZE_CHOSEN,
            )


def _is_labeled(dataset: Dataset, mode: int) -> bool:
    return dataset.labels is not None and mode in dataset.labels


def _find_redundant_modes(estimate: Estimate, dataset: Dataset) -> Array:
    is_labeled = np.array([_is_labeled(dataset, mode) for mode in range(estimate.n_modes)])
    return estimate.mode_evidence.find_redundant_modes(estimate.likelihood_error) & ~is_labeled


def _check_mode_evidence(
    estimate: Estimate, dataset: Dataset, is_redundant: Array
) -> Iterator[FitWarning]:
    evidence = estimate.mode_evidence
    for mode in range(estimate.n_modes):
        if is_redundant[mode]:
            yield FitWarning(
                f"Mode {mode} is redundant: removing it lowers the log-likelihood by "
                f"{max(evidence.losses[mode], 0.0):.1f}, less than its BIC penalty of "
                f"{evidence.penalties[mode]:.1f}. Reduce n_modes (currently {estimate.n_modes}).",
                WarningCode.REDUNDANT_MODE,
            )
        elif evidence.is_underdetermined[mode] and not _is_labeled(dataset, mode):
            yield FitWarning(
                f"Mode {mode} is underdetermined: its {evidence.occupancy[mode]:.0f} sample(s) are "
                "too few for its parameters, which may fit their noise. Check whether they are "
                "outliers or a rare regime that needs more data.",
                WarningCode.UNDERDETERMINED_MODE,
            )


def _check_separation(estimate: Estimate, is_redundant: Array) -> Iterator[FitWarning]:
    modes, n_modes = estimate.modes, estimate.n_modes
    own_probs = estimate.mode_probs[np.arange(len(modes)), modes]
    counts = np.bincount(modes, minlength=n_modes)
    is_ambiguous = np.bincount(modes, own_probs, n_modes) < _MIN_MEAN_PROBABILITY * counts
    for mode in np.flatnonzero(is_ambiguous):
        advice = "Use mode_probs rather than modes."
        if is_redundant[mode]:
            advice = f"Reduce n_modes (currently {n_modes})."
        yield FitWarning(
            f"Mode {mode} is indistinguishable from the others: its mean probability on its own "
            f"samples is below {_MIN_MEAN_PROBABILITY}. {advice}",
            WarningCode.INDISTINGUISHABLE_MODE,
        )
