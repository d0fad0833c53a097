"""Categorical sampling and resampling of weighted particles.

A *candidate* is a particle extended by one mode. With N particles, candidate ``mode * N + parent``
extends particle `parent`.
"""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.intrinsics import compile_subroutine, inline_subroutine


@compile_subroutine
def generate_uniform(key: int, index: int) -> float:
    """Return element `index` of the SplitMix64 stream `key`, as a number in [0, 1).

    A counter-based generator makes the draws independent of how a record is split into blocks.
    """
    bits = np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@inline_subroutine
def find_argmax(values: Array, start: int, stop: int) -> int:
    """Return the index in `values` of the first maximum of ``values[start:stop]``."""
    best = start
    for i in range(start + 1, stop):
        if values[i] > values[best]:
            best = i
    return best


@compile_subroutine
def normalize_log_weights(probs: Array, log_weights: Array, start: int, stop: int) -> float:
    """Normalize ``log_weights[start:stop]`` in place, and store their exponentials in `probs`.

    Returns
    -------
    The logarithm of the sum of the weights before normalization.
    """
    maximum, total = log_weights[find_argmax(log_weights, start, stop)], 0.0
    for i in range(start, stop):
        probs[i] = math.exp(log_weights[i] - maximum)
        total += probs[i]
    log_total = math.log(total)
    for i in range(start, stop):
        probs[i] /= total
        log_weights[i] = (log_weights[i] - maximum) - log_total
    return maximum + log_total


@inline_subroutine
def sample_categorical(weights: Array, start: int, stop: int, uniform: float) -> int:
    """Invert the cumulative sum of ``weights[start:stop]`` at `uniform`.

    `uniform` is distributed between 0 and that sum. Rounding never selects a zero weight.
    """
    selected = start
    for i in range(start, stop):
        if weights[i] > 0:
            selected = i
            uniform -= weights[i]
            if uniform < 0:
                break
    return selected


@compile_subroutine
def resample_optimal(
    selected: Array, log_weights: Array, probs: Array, count: int, n_modes: int, uniform: float
) -> int:
    """Select distinct candidates without bias (Fearnhead and Clifford, 2003).

    Candidates above a threshold keep their weights. The others are resampled systematically, and
    get the threshold as their weight. Unlike in the paper, each mode's best candidate is kept too
    if the capacity is at least 2 K, so that no mode's probability becomes zero.

    Parameters
    ----------
    selected : (capacity,), receives the indices of the candidates
    log_weights, probs : (count * n_modes,), normalized. Both are overwritten.

    Returns
    -------
    The number of selected candidates.
    """
    candidate_count, capacity, selected_count = count * n_modes, len(selected), 0
    if candidate_count <= capacity or capacity >= 2 * n_modes:
        group_size = 1 if candidate_count <= capacity else count
        for start in range(0, candidate_count, group_size):
            candidate = find_argmax(log_weights, start, start + group_size)
            if log_weights[candidate] > -np.inf:
                selected[selected_count], probs[candidate] = candidate, 0.0
                selected_count += 1
    threshold, previous_count = 0.0, -1
    while previous_count < selected_count < capacity:
        remaining_mass, previous_count = 0.0, selected_count
        for candidate in range(candidate_count):
            remaining_mass += probs[candidate]
        if remaining_mass < 1e-300:
            return selected_count
        threshold = remaining_mass / (capacity - selected_count)
        for candidate in range(candidate_count):
            if probs[candidate] >= threshold and selected_count < capacity:
                selected[selected_count], probs[candidate] = candidate, 0.0
                selected_count += 1
    position, log_threshold = uniform * threshold, math.log(threshold)
    for candidate in range(candidate_count):
        position -= probs[candidate]
        if position < 0 and selected_count < capacity:
            selected[selected_count], log_weights[candidate] = candidate, log_threshold
            position += threshold
            selected_count += 1
    return selected_count


@inline_subroutine
def add_particle(selected: Array, multiplicity: Array, selected_count: int, candidate: int) -> int:
    """Count one more draw of `candidate`, and return the number of distinct candidates."""
    for i in range(selected_count):
        if selected[i] == candidate:
            multiplicity[candidate] += 1.0
            return selected_count
    selected[selected_count], multiplicity[candidate] = candidate, 1.0
    return selected_count + 1
