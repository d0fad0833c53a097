"""Transition probabilities of an ordered list of guards, as defined in `transitions.guards`."""

import math
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel, inline_kernel

ANY_SOURCE = -1
# Beyond this, exp(-x) is below the float64 resolution of 1.
_SATURATED_LOGIT = 37.0


class GuardArrays(NamedTuple):
    """G guards on F features. `sources` is `ANY_SOURCE` for a guard that applies in every mode."""

    sources: Array  # (G,) int64
    targets: Array  # (G,) int64
    coefficients: Array  # (G, F)
    thresholds: Array  # (G,)
    widths: Array  # (G,)


@inline_kernel
def compute_softplus(x: float) -> float:
    """Return log(1 + exp(x))."""
    if abs(x) > _SATURATED_LOGIT:
        return max(x, 0.0)
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@inline_kernel
def _add_logs(first: float, second: float) -> float:
    if first == -np.inf or second == -np.inf:
        return max(first, second)
    return max(first, second) + compute_softplus(-abs(first - second))


@inline_kernel
def fill_guard_logits(guards: GuardArrays, features: Array, logits: Array) -> None:
    """Write the log odds that each guard fires, (G,), at the (F,) `features` of one sample."""
    for guard in range(len(logits)):
        excess = -guards.thresholds[guard]
        for feature in range(len(features)):
            excess += guards.coefficients[guard, feature] * features[feature]
        if guards.widths[guard] > 0:
            logits[guard] = excess / guards.widths[guard]
        else:
            logits[guard] = np.inf if excess > 0 else -np.inf


@inline_kernel
def apply_guards(guards: GuardArrays, logits: Array, source: int, log_probs: Array) -> None:
    """Convert `log_probs`, (K,), in place from the base matrix's row `source` to the transition.

    `logits`, (G,), come from `fill_guard_logits`. The last guard is applied first, so that each
    guard takes precedence over those after it.
    """
    for guard in range(len(logits) - 1, -1, -1):
        if guards.sources[guard] == source or guards.sources[guard] == ANY_SOURCE:
            logit, target = logits[guard], guards.targets[guard]
            correction = compute_softplus(-abs(logit))
            log_pass = -max(logit, 0.0) - correction
            for mode in range(len(log_probs)):
                log_probs[mode] += log_pass
            log_probs[target] = _add_logs(log_probs[target], min(logit, 0.0) - correction)


@compile_kernel
def compute_log_transitions(guards: GuardArrays, log_base: Array, features: Array) -> Array:
    """Return the (T, K, K) log transitions for the (K, K) `log_base` and (T, F) `features`."""
    mode_count = len(log_base)
    log_transition = np.empty((len(features), mode_count, mode_count))
    logits, row = np.empty(len(guards.targets)), np.empty(mode_count)
    for t in range(len(features)):
        fill_guard_logits(guards, features[t], logits)
        for source in range(mode_count):
            for target in range(mode_count):
                row[target] = log_base[source, target]
            apply_guards(guards, logits, source, row)
            for target in range(mode_count):
                log_transition[t, source, target] = row[target]
    return log_transition


@compile_kernel
def attribute_transitions(
    guards: GuardArrays, log_base: Array, features: Array, counts: Array
) -> tuple[Array, Array, Array]:
    """Divide the (T, K, K) expected transitions among the guards and the base matrix.

    Samples whose (T, F) `features` are not finite are skipped.

    Returns
    -------
    fired, passed : (G, T)
        The probability that a guard was tested and fired, or was tested and did not fire.
    base_counts : (K, K)
        The expected transitions in which no guard fired.
    """
    mode_count, guard_count = len(log_base), len(guards.targets)
    fired, passed = np.zeros((guard_count, len(counts))), np.zeros((guard_count, len(counts)))
    base_counts = np.zeros((mode_count, mode_count))
    logits, row, remaining = np.empty(guard_count), np.empty(mode_count), np.empty(mode_count)
    for t in range(len(counts)):
        is_complete = True
        for feature in range(features.shape[1]):
            is_complete &= math.isfinite(features[t, feature])
        if not is_complete:
            continue
        fill_guard_logits(guards, features[t], logits)
        for source in range(mode_count):
            total = 0.0
            for target in range(mode_count):
                row[target], remaining[target] = log_base[source, target], counts[t, source, target]
                total += remaining[target]
            if total == 0.0:
                continue
            apply_guards(guards, logits, source, row)
            log_reached = 0.0
            for guard in range(guard_count):
                if guards.sources[guard] == source or guards.sources[guard] == ANY_SOURCE:
                    logit, target = logits[guard], guards.targets[guard]
                    correction = compute_softplus(-abs(logit))
                    if remaining[target] > 0.0 and row[target] > -np.inf:
                        log_fraction = log_reached + min(logit, 0.0) - correction - row[target]
                        count = counts[t, source, target] * math.exp(log_fraction)
                        count = min(count, remaining[target])
                        fired[guard, t] += count
                        remaining[target] -= count
                    for mode in range(mode_count):
                        passed[guard, t] += remaining[mode]
                    log_reached -= max(logit, 0.0) + correction
            for target in range(mode_count):
                base_counts[source, target] += remaining[target]
    return fired, passed, base_counts
