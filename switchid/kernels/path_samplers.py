"""Sampling the mode sequences of hidden Markov chains, from uniform numbers that are supplied.

Prior sequences are drawn forward in time. Posterior sequences are drawn backward, from
``p(s[t] | s[t+1], y) ~ p(s[t] | y[:t+1]) p(s[t+1] | s[t])`` (Chib, 1996).
"""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel, inline_kernel
from switchid.kernels.resampling import find_argmax, sample_categorical


@inline_kernel
def sample_log_categorical(log_weights: Array, uniform: float) -> int:
    """Draw a category from the unnormalized `log_weights`, (K,), **which are overwritten**."""
    start, stop, total = np.int64(0), len(log_weights), 0.0
    maximum = log_weights[find_argmax(log_weights, start, stop)]
    for k in range(stop):
        log_weights[k] = math.exp(log_weights[k] - maximum)
        total += log_weights[k]
    return sample_categorical(log_weights, start, stop, uniform * total)


@compile_kernel
def sample_prior_paths(log_initial: Array, log_transition: Array, uniforms: Array) -> Array:
    """Draw P mode sequences of one record from the prior.

    Parameters
    ----------
    log_initial : (1 or P, K)
    log_transition : (1 or P, 1 or T, K, K)
    uniforms : (P, T)

    Returns
    -------
    paths : (P, T)
    """
    path_count, sample_count = uniforms.shape
    paths = np.empty((path_count, sample_count), np.int64)
    log_weights = np.empty(log_initial.shape[1])
    for index in range(path_count):
        chain = min(index, len(log_initial) - 1)
        for t in range(sample_count):
            step = min(t, log_transition.shape[1] - 1)
            row = log_transition[chain, step, paths[index, t - 1]] if t else log_initial[chain]
            for k in range(len(row)):
                log_weights[k] = row[k]
            paths[index, t] = sample_log_categorical(log_weights, uniforms[index, t])
    return paths


@compile_kernel
def sample_posterior_paths(log_filtered: Array, log_transition: Array, uniforms: Array) -> Array:
    """Draw one mode sequence of one record from the posterior of each of P chains.

    Parameters
    ----------
    log_filtered : (P, K, T), the filtered log probabilities from `hmm.filter_forward`
    log_transition : (P, 1 or T, K, K)
    uniforms : (P, T)

    Returns
    -------
    paths : (P, T)
    """
    chain_count, n_modes, sample_count = log_filtered.shape
    paths = np.empty((chain_count, sample_count), np.int64)
    log_weights = np.empty(n_modes)
    for chain in range(chain_count):
        for t in range(sample_count - 1, -1, -1):
            step = min(t + 1, log_transition.shape[1] - 1)
            for k in range(n_modes):
                log_weights[k] = log_filtered[chain, k, t]
                if t + 1 < sample_count:
                    log_weights[k] += log_transition[chain, step, k, paths[chain, t + 1]]
            paths[chain, t] = sample_log_categorical(log_weights, uniforms[chain, t])
    return paths
