"""Exact inference in hidden Markov chains, for a batch of chains in one call.

With the likelihoods b[t, k] = p(y[t] | s[t] = k) and the transition matrix P::

    filtered[t]  ~ b[t] * predicted[t]            predicted[t+1] = filtered[t] P
    smoothed[t]  = filtered[t] * (P (smoothed[t+1] / predicted[t+1]))

For N chains, K chain states and T samples, every function takes:

log_likelihoods : (N, K, T), log b, zero at a sample outside the likelihood. **It is overwritten.**
log_initial : (N, K)
log_transition : (N, 1 or T, K, K); entry t leads from sample t - 1 into sample t
offsets : (records + 1,), the first sample of each record, then T

Constant transition matrices with positive entries use rescaled probabilities, which is exact there
because no predicted probability can underflow. With zero entries, a state that has underflowed
could never be reached again, so those chains and time-varying ones use log probabilities.
"""

import math
from typing import NamedTuple

import numpy as np

from switchid.core.types import MODE_DTYPE, Array
from switchid.kernels.compilation import StaticSize, compile_kernel, inline_kernel, make_static_size
from switchid.kernels.intrinsics import allocate_work_array

# These three bounds keep every product of the rescaled recursion above the subnormal range. The
# probability mass that the second one adds is below 1e-40 of the result.
_MIN_LOG_TRANSITION = math.log(1e-30)
_MIN_LOG_LIKELIHOOD = math.log(1e-100)
_RESCALE_THRESHOLD = 1e-100
# Above this magnitude, a Viterbi score would lose the differences between modes to rounding.
_MAX_SCORE = 1e8
# Samples per pass, so that a pass stays in the processor's cache.
_BLOCK_SIZE = 4096
# Up to this number of modes, unrolling the loops over them doubles their speed.
_MAX_STATIC_MODES = 8


class SmoothingResult(NamedTuple):
    """The posterior statistics of the modes.

    Attributes
    ----------
    probs : (N, K, T), the smoothed probabilities
    counts : (N, 1 or T, K, K), the expected transitions from i to j, summed over time if the
        transition matrix is constant
    log_likelihood : (N,)
    """

    probs: Array
    counts: Array
    log_likelihood: Array


def compute_log_likelihood(
    log_likelihoods: Array, log_initial: Array, log_transition: Array, offsets: Array
) -> Array:
    """Return log p(y) of each chain, (N,)."""
    if _can_rescale(log_transition):
        return _filter_rescaled(log_likelihoods, log_initial, np.exp(log_transition[:, 0]), offsets)
    return filter_forward(log_likelihoods, log_initial, log_transition, offsets)[1].sum(1)


def run_forward_backward(
    log_likelihoods: Array, log_initial: Array, log_transition: Array, offsets: Array
) -> SmoothingResult:
    """Smooth the modes. The probabilities are stored in the memory of `log_likelihoods`."""
    counts = np.zeros(log_transition.shape)
    if _can_rescale(log_transition):
        transition = np.exp(log_transition[:, 0])
        total = _filter_rescaled(log_likelihoods, log_initial, transition, offsets)
        _smooth_rescaled(
            make_static_size(log_likelihoods.shape[1], _MAX_STATIC_MODES),
            log_likelihoods,
            transition,
            offsets,
            counts,
        )
    else:
        log_predicted, sample_log_likelihoods = filter_forward(
            log_likelihoods, log_initial, log_transition, offsets
        )
        total = sample_log_likelihoods.sum(1)
        _smooth_log_domain(log_likelihoods, log_predicted, log_transition, offsets, counts)
    return SmoothingResult(log_likelihoods, counts, total)


def decode_viterbi(
    log_likelihoods: Array, log_initial: Array, log_transition: Array, offsets: Array
) -> tuple[Array, Array]:
    """Find the most probable mode sequence of each chain.

    This is the dynamic program (12) and (13) of Bianchi et al. (2020), run forward on negated
    costs. Unlike their (13d), it includes the loss of the first sample. `log_likelihoods` receives
    the best score of a sequence that ends in each mode, up to a constant per sample.

    Returns
    -------
    paths : (N, T), of `MODE_DTYPE`
    scores : (N,), log p(y, path)
    """
    paths = np.empty((log_likelihoods.shape[0], log_likelihoods.shape[2]), MODE_DTYPE)
    scores = np.zeros(log_likelihoods.shape[0])
    static_modes = make_static_size(log_likelihoods.shape[1], _MAX_STATIC_MODES)
    _run_viterbi(static_modes, log_likelihoods, log_initial, log_transition, offsets, paths, scores)
    return paths, scores


def _can_rescale(log_transition: Array) -> bool:
    return log_transition.shape[1] == 1 and bool(log_transition.min() > _MIN_LOG_TRANSITION)


def _filter_rescaled(
    log_likelihoods: Array, log_initial: Array, transition: Array, offsets: Array
) -> Array:
    """Store unnormalized filtered probabilities in `log_likelihoods`, and return log p(y)."""
    log_likelihoods[:, :, offsets[:-1]] += log_initial[:, :, None]
    total = _subtract_sample_maxima(log_likelihoods)
    np.exp(log_likelihoods, out=log_likelihoods)  # NumPy's exp is vectorized and numba's is not
    _run_scaled_forward_pass(
        make_static_size(log_likelihoods.shape[1], _MAX_STATIC_MODES),
        log_likelihoods,
        transition,
        offsets,
        total,
    )
    return total


@compile_kernel
def _subtract_sample_maxima(log_likelihoods: Array) -> Array:
    chain_count, n_modes, sample_count = log_likelihoods.shape
    total = np.zeros(chain_count)
    maximum = np.empty(_BLOCK_SIZE)
    for chain in range(chain_count):
        for start in range(0, sample_count, _BLOCK_SIZE):
            length = min(_BLOCK_SIZE, sample_count - start)
            for t in range(length):
                maximum[t] = -np.inf
            for k in range(n_modes):
                values = log_likelihoods[chain, k, start:]
                for t in range(length):
                    maximum[t] = values[t] if values[t] > maximum[t] else maximum[t]
            for k in range(n_modes):
                values = log_likelihoods[chain, k, start:]
                for t in range(length):
                    shifted = values[t] - maximum[t]
                    values[t] = shifted if shifted > _MIN_LOG_LIKELIHOOD else _MIN_LOG_LIKELIHOOD
            block_total = 0.0
            for t in range(length):
                block_total += maximum[t]
            total[chain] += block_total
    return total


@compile_kernel
def _run_scaled_forward_pass(
    static_modes: StaticSize, probs: Array, transition: Array, offsets: Array, log_likelihood: Array
) -> None:
    n_modes = np.int64(len(static_modes) or probs.shape[1])
    filtered, predicted = (
        allocate_work_array(static_modes, (n_modes,)),
        allocate_work_array(static_modes, (n_modes,)),
    )
    for chain in range(len(probs)):
        values, matrix = probs[chain], transition[chain]
        for record in range(len(offsets) - 1):
            mass = 1.0
            for k in range(n_modes):
                predicted[k] = 1.0
            for t in range(np.uint64(offsets[record]), np.uint64(offsets[record + 1])):
                mass = 0.0
                for k in range(n_modes):
                    filtered[k] = predicted[k] * values[k, t]
                    mass += filtered[k]
                if mass < _RESCALE_THRESHOLD:
                    log_likelihood[chain] += math.log(mass)
                    for k in range(n_modes):
                        filtered[k] /= mass
                    mass = 1.0
                for j in range(n_modes):
                    values[j, t] = filtered[j]
                    predicted[j] = _predict_prob(n_modes, filtered, matrix, j)
            log_likelihood[chain] += math.log(mass)


@inline_kernel
def _predict_prob(n_modes: int, probs: Array, transition: Array, j: int) -> float:
    total = 0.0
    for i in range(n_modes):
        total += probs[i] * transition[i, j]
    return total


@compile_kernel
def _smooth_rescaled(
    static_modes: StaticSize, probs: Array, transition: Array, offsets: Array, counts: Array
) -> None:
    n_modes = np.int64(len(static_modes) or probs.shape[1])
    filtered, smoothed = (
        allocate_work_array(static_modes, (n_modes,)),
        allocate_work_array(static_modes, (n_modes,)),
    )
    ratio = allocate_work_array(static_modes, (n_modes,))
    pair_sums = allocate_work_array(static_modes, (n_modes, n_modes))
    for chain in range(len(probs)):
        values, matrix = probs[chain], transition[chain]
        for i in range(n_modes):
            for j in range(n_modes):
                pair_sums[i, j] = 0.0
        for record in range(len(offsets) - 1):
            last = offsets[record + 1] - 1
            mass = 0.0
            for k in range(n_modes):
                mass += values[k, last]
            for k in range(n_modes):
                smoothed[k] = values[k, last] = values[k, last] / mass
            for index in range(last - 1, offsets[record] - 1, -1):
                t = np.uint64(index)
                for k in range(n_modes):
                    filtered[k] = values[k, t]
                for j in range(n_modes):
                    ratio[j] = smoothed[j] / _predict_prob(n_modes, filtered, matrix, j)
                for i in range(n_modes):
                    backward_factor = 0.0
                    for j in range(n_modes):
                        backward_factor += matrix[i, j] * ratio[j]
                        pair_sums[i, j] += filtered[i] * ratio[j]
                    smoothed[i] = filtered[i] * backward_factor
                for k in range(n_modes):
                    values[k, t] = min(smoothed[k], 1.0)
        for i in range(n_modes):
            for j in range(n_modes):
                counts[chain, 0, i, j] = pair_sums[i, j] * matrix[i, j]


@inline_kernel
def compute_logsumexp(values: Array) -> float:
    """Return log(sum(exp(values))) of a vector, without overflow."""
    maximum = -np.inf
    for value in values:
        maximum = max(maximum, value)
    if maximum == -np.inf:
        return maximum
    total = 0.0
    for value in values:
        if value - maximum > _MIN_LOG_LIKELIHOOD:
            total += math.exp(value - maximum)
    return maximum + math.log(total)


@compile_kernel
def predict_log_probs(log_probs: Array, log_transition: Array) -> Array:
    """Propagate `log_probs`, (K,), through one step of `log_transition`, (K, K)."""
    n_modes = len(log_probs)
    log_predicted, terms = np.empty(n_modes), np.empty(n_modes)
    for j in range(n_modes):
        log_predicted[j] = _predict_log_prob(log_probs, log_transition, j, terms)
    return log_predicted


@inline_kernel
def _predict_log_prob(log_probs: Array, log_transition: Array, j: int, terms: Array) -> float:
    for i in range(len(terms)):
        terms[i] = log_probs[i] + log_transition[i, j]
    return compute_logsumexp(terms)


@compile_kernel
def filter_forward(
    log_likelihoods: Array, log_initial: Array, log_transition: Array, offsets: Array
) -> tuple[Array, Array]:
    """Filter in the log domain. `log_likelihoods` receives the filtered log probabilities.

    A sample of zero probability has a log-likelihood of minus infinity, and does not update the
    mode probabilities.

    Returns
    -------
    log_predicted : (N, K, T), the predicted log probabilities
    sample_log_likelihoods : (N, T), log p(y[t] | y[:t])
    """
    chain_count, n_modes, sample_count = log_likelihoods.shape
    log_predicted, sample_log_likelihoods = (
        np.empty(log_likelihoods.shape),
        np.empty((chain_count, sample_count)),
    )
    log_probs, terms = np.empty(n_modes), np.empty(n_modes)
    for chain in range(chain_count):
        for record in range(len(offsets) - 1):
            for t in range(offsets[record], offsets[record + 1]):
                log_matrix = log_transition[chain, min(t, log_transition.shape[1] - 1)]
                maximum = -np.inf
                for k in range(n_modes):
                    if t == offsets[record]:
                        log_predicted[chain, k, t] = log_initial[chain, k]
                    else:
                        log_predicted[chain, k, t] = _predict_log_prob(
                            log_probs, log_matrix, k, terms
                        )
                    if log_predicted[chain, k, t] > -np.inf:
                        maximum = max(maximum, log_likelihoods[chain, k, t])
                for k in range(n_modes):
                    # Subtract first, or the prediction would be lost to rounding at an outlier.
                    log_likelihoods[chain, k, t] = (
                        log_likelihoods[chain, k, t] - maximum if maximum > -np.inf else 0.0
                    )
                for k in range(n_modes):
                    log_probs[k] = log_predicted[chain, k, t] + log_likelihoods[chain, k, t]
                log_normalizer = compute_logsumexp(log_probs)
                sample_log_likelihoods[chain, t] = maximum + log_normalizer
                for k in range(n_modes):
                    log_likelihoods[chain, k, t] = log_probs[k] = log_probs[k] - log_normalizer
    return log_predicted, sample_log_likelihoods


@compile_kernel
def _smooth_log_domain(
    probs: Array, log_predicted: Array, log_transition: Array, offsets: Array, counts: Array
) -> None:
    chain_count, n_modes, _ = probs.shape
    for chain in range(chain_count):
        values = probs[chain]
        for record in range(len(offsets) - 1):
            last = offsets[record + 1] - 1
            for k in range(n_modes):
                values[k, last] = math.exp(values[k, last])
            for t in range(last, offsets[record], -1):
                step = min(t, log_transition.shape[1] - 1)
                for i in range(n_modes):
                    smoothed = 0.0
                    for j in range(n_modes):
                        log_joint = values[i, t - 1] + log_transition[chain, step, i, j]
                        if log_joint > -np.inf:
                            pair_prob = values[j, t] * math.exp(
                                log_joint - log_predicted[chain, j, t]
                            )
                            counts[chain, step, i, j] += pair_prob
                            smoothed += pair_prob
                    values[i, t - 1] = min(smoothed, 1.0)


@compile_kernel
def _run_viterbi(
    static_modes: StaticSize,
    log_likelihoods: Array,
    log_initial: Array,
    log_transition: Array,
    offsets: Array,
    paths: Array,
    scores: Array,
) -> None:
    n_modes = np.int64(len(static_modes) or log_likelihoods.shape[1])
    current, predicted = (
        allocate_work_array(static_modes, (n_modes,)),
        allocate_work_array(static_modes, (n_modes,)),
    )
    last_step = np.uint64(log_transition.shape[1] - 1)
    for chain in range(len(log_likelihoods)):
        values, log_matrices = log_likelihoods[chain], log_transition[chain]
        for record in range(len(offsets) - 1):
            start, stop = offsets[record], offsets[record + 1]
            for k in range(n_modes):
                predicted[k] = log_initial[chain, k]
            for index in range(start, stop):
                t = np.uint64(index)
                for k in range(n_modes):
                    values[k, t] = current[k] = predicted[k] + values[k, t]
                if abs(current[0]) > _MAX_SCORE:
                    maximum = current[0]
                    for k in range(n_modes):
                        maximum = max(maximum, current[k])
                    scores[chain] += maximum
                    for k in range(n_modes):
                        values[k, t] = current[k] = (
                            current[k] - maximum if maximum > -np.inf else 0.0
                        )
                step = min(t + np.uint64(1), last_step)
                for j in range(n_modes):
                    predicted[j] = current[0] + log_matrices[step, 0, j]
                for i in range(1, n_modes):
                    for j in range(n_modes):
                        score = current[i] + log_matrices[step, i, j]
                        predicted[j] = score if score > predicted[j] else predicted[j]
            mode = 0
            for k in range(n_modes):
                mode = k if current[k] > current[mode] else mode
            scores[chain] += current[mode]
            paths[chain, stop - 1] = mode
            for index in range(stop - 2, start - 1, -1):
                t = np.uint64(index)
                step = min(t + np.uint64(1), last_step)
                # A self-transition is the common case, so this branch is well predicted.
                self_score = values[mode, t] + log_matrices[step, mode, mode]
                max_score = self_score
                for i in range(n_modes):
                    current[i] = values[i, t] + log_matrices[step, i, mode]
                    max_score = current[i] if current[i] > max_score else max_score
                if max_score > self_score:
                    mode = 0
                    while current[mode] < max_score:
                        mode += 1
                paths[chain, t] = mode


@compile_kernel
def find_most_probable_modes(probs: Array) -> Array:
    """Return ``probs.argmax(0)`` for `probs` of shape (K, T). NumPy is slow on a short axis."""
    modes = np.empty(probs.shape[1], np.int64)
    for t in range(probs.shape[1]):
        mode, maximum = 0, probs[0, t]
        for k in range(1, probs.shape[0]):
            if probs[k, t] > maximum:
                mode, maximum = k, probs[k, t]
        modes[t] = mode
    return modes
