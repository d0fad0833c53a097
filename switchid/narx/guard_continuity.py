"""Guards on which the equations of the two adjacent modes agree, as in saturation or a dead zone.

Near such a boundary, the modes predict almost the same output, so the likelihood locates it poorly.
The intersection of the two equations locates it at the rate of their coefficients (Chan and Tsay,
1998), and leaves the guard without a free parameter.
"""

from dataclasses import replace

import numpy as np

from switchid.core.types import Array
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard_regression import LogOdds
from switchid.transitions.guards import GuardedTransitions

# The fraction of the two modes' samples, those nearest the boundary, on which the difference of
# their equations is linearized.
_BOUNDARY_FRACTION = 0.3


def move_to_intersection(
    transitions: GuardedTransitions,
    index: int,
    features: TransitionFeatures,
    probs: Array,
    residuals: Array,
) -> GuardedTransitions | None:
    """Replace guard `index` by one of width 0 at the intersection of its two modes' equations.

    Parameters
    ----------
    probs : (K, T)
        The smoothed mode probabilities, and zero outside the likelihood.
    residuals : (K, outputs, T)
        With outputs in comparable units.

    Returns
    -------
    The new transitions, or None if the equations do not determine a plane.
    """
    guard, names = transitions.rules[index], transitions.feature_names
    log_odds = LogOdds.from_guard(guard, names, features)
    logits, probs = log_odds.evaluate(features), probs * features.regressors[0]
    is_reached = np.ones(len(logits), bool)
    for earlier in transitions.rules[:index]:
        is_reached &= LogOdds.from_guard(earlier, names, features).evaluate(features) <= 0
    # The neighbor is the mode with the most samples just outside the guard.
    distances = np.abs(logits) / log_odds.compute_norm(features)
    closeness = probs @ (is_reached * np.exp(-distances / _BOUNDARY_FRACTION))
    closeness[guard.target] = -np.inf
    neighbor = closeness.argmax()
    samples = np.flatnonzero(is_reached & (probs[guard.target] + probs[neighbor] > 0.5))
    samples = samples[distances[samples].argsort()[: int(_BOUNDARY_FRACTION * len(samples))]]
    regressors, basis = features.whiten(transitions.list_directions(index))
    differences = (residuals[neighbor] - residuals[guard.target])[:, samples]
    planes, _, rank, _ = np.linalg.lstsq(regressors[:, samples].T, differences.T)
    if rank < len(regressors):
        return None
    plane = np.linalg.svd(planes, full_matrices=False)[0][:, 0]
    alignment = plane[1:] @ basis @ features.covariance @ log_odds.slopes
    if not alignment:
        return None
    plane *= np.sign(alignment)
    log_odds = LogOdds(plane[1:] @ basis, float(plane[0]))
    rules = list(transitions.rules)
    rules[index] = replace(transitions.build_guard(index, log_odds, features), width=0.0)
    return replace(transitions, rules=tuple(rules))
