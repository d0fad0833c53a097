"""Modes that the data do not support.

A mode is redundant if removing it lowers the log-likelihood by less than its BIC penalty. Refitting
the other modes can only reduce that loss, so the loss without a refit is an upper bound.

A mode is underdetermined if it has too few samples for its parameters. It may then fit their noise,
or be a rare regime that the model needs, so this alone does not make it redundant.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.transitions.chain import Chain

# Observed values that a mode needs for each of its parameters.
_MIN_VALUES_PER_PARAMETER = 2
# Refitting lets the other modes adapt. It is tried where the loss without it is below this many
# times the penalty.
_REFIT_THRESHOLD = 4


class ModeEvidence(NamedTuple):
    """The support for each mode. All attributes are (K,).

    Attributes
    ----------
    losses
        The decrease in log-likelihood when the mode is removed.
    penalties
        The BIC penalty of the mode's parameters and of its transitions, in nats.
    occupancy
        The expected number of valid samples in the mode.
    is_underdetermined
    """

    losses: Array
    penalties: Array
    occupancy: Array
    is_underdetermined: Array

    def find_redundant_modes(self, likelihood_error: float) -> Array:
        """Mark the modes whose loss is below their penalty by two Monte Carlo standard errors.

        A loss is the difference of two log-likelihoods, each with the error `likelihood_error`.
        """
        return np.asarray(self.losses + 2 * np.sqrt(2) * likelihood_error < self.penalties)

    def permute_modes(self, order: Array) -> ModeEvidence:
        return ModeEvidence(*(values[order] for values in self))


def find_underdetermined_modes(
    occupancy: Array, parameter_counts: Array | float, output_count: int
) -> Array:
    """Mark the modes whose (K,) `occupancy` is too low for their `parameter_counts`."""
    return occupancy * output_count < _MIN_VALUES_PER_PARAMETER * parameter_counts


def evaluate_modes(
    compute_log_likelihood: Callable[[Callable[[Chain], Chain]], float],
    occupancy: Array,
    parameter_counts: Array | float,
    output_count: int,
    compute_refit_loss: Callable[[int], float] | None = None,
    transition_count: float | None = None,
) -> ModeEvidence:
    """Measure the support for each mode of a fitted model.

    Parameters
    ----------
    compute_log_likelihood : callable
        Takes a function that modifies a `Chain`, and returns the log-likelihood of the data when
        the model's chain is modified by it.
    occupancy : (K,)
        The expected number of valid samples in each mode.
    parameter_counts : float or (K,)
        Of each mode's own equations and noise, without those that other modes share.
    compute_refit_loss : callable, optional
        Takes a mode, and returns the decrease in log-likelihood after refitting without it.
    transition_count : float, optional
        The transition parameters that go with a mode, by default those of a full matrix.
    """
    n_modes = len(occupancy)
    if transition_count is None:
        transition_count = 2 * (n_modes - 1)
    penalty_per_parameter = np.log(max(occupancy.sum(), 1.0)) / 2
    penalties = (np.zeros(n_modes) + parameter_counts + transition_count) * penalty_per_parameter
    losses = np.full(n_modes, np.inf)
    if n_modes > 1:
        log_likelihood = compute_log_likelihood(lambda chain: chain)
        for mode, penalty in enumerate(penalties):
            exclude = partial(Chain.exclude_mode, mode=mode)
            losses[mode] = log_likelihood - compute_log_likelihood(exclude)
            if compute_refit_loss and penalty <= losses[mode] < _REFIT_THRESHOLD * penalty:
                losses[mode] = min(losses[mode], compute_refit_loss(mode))
    is_underdetermined = find_underdetermined_modes(occupancy, parameter_counts, output_count)
    return ModeEvidence(losses, penalties, occupancy, is_underdetermined)
