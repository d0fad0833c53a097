"""Evaluation and simulation of linear combinations of regression terms.

    y[t] = sum_j coefficients[s[t], :, j] phi_j(t) + e[t]

`signals` is (T, outputs + inputs), and `encoded_terms` comes from `model.terms.encode_terms`.
`kernels.terms` computes each phi_j.
"""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel
from switchid.kernels.guards import GuardArrays, apply_guards, fill_guard_logits
from switchid.kernels.path_samplers import sample_log_categorical
from switchid.kernels.terms import evaluate_term, evaluate_term_block

# Samples per block, so that a block stays in the L1 cache.
_BLOCK_LENGTH = 512


@compile_kernel
def evaluate_terms(signals: Array, encoded_terms: Array, out: Array) -> None:
    """Write the value of each term at each sample to `out`, (terms, T)."""
    for term in range(len(encoded_terms)):
        evaluate_term_block(signals, encoded_terms, term, 0, len(signals), out[term])


@compile_kernel
def evaluate_equations(
    signals: Array, encoded_terms: Array, coefficients: Array, start: int, stop: int
) -> Array:
    """Multiply `coefficients`, (equations, terms), by the terms at samples `start` to `stop`.

    Returns
    -------
    (equations, stop - start)
        A term with a zero coefficient is skipped, so it may be NaN.
    """
    sums = np.zeros((len(coefficients), stop - start))
    values = np.empty(min(_BLOCK_LENGTH, stop - start))
    for block_start in range(start, stop, _BLOCK_LENGTH):
        count = min(_BLOCK_LENGTH, stop - block_start)
        for term in range(len(encoded_terms)):
            evaluate_term_block(signals, encoded_terms, term, block_start, count, values)
            for equation in range(len(coefficients)):
                coefficient = coefficients[equation, term]
                if coefficient != 0.0:
                    block_sums = sums[equation, block_start - start :]
                    for t in range(count):
                        block_sums[t] += coefficient * values[t]
    return sums


@compile_kernel
def find_complete_samples(signals: Array, required_lags: Array, start: int) -> Array:
    """Mark the samples from `start` at which all (pairs, 2) `required_lags` are observed."""
    complete_mask = np.ones(len(signals) - start, np.bool_)
    for pair in range(len(required_lags)):
        signal, lag = required_lags[pair, 0], required_lags[pair, 1]
        undefined_count = min(max(lag - start, 0), len(complete_mask))
        for t in range(undefined_count):
            complete_mask[t] = False
        remaining_mask = complete_mask[undefined_count:]
        values = signals[start + undefined_count - lag :, signal]
        for t in range(len(remaining_mask)):
            remaining_mask[t] &= values[t] == values[t]
    return complete_mask


@compile_kernel
def simulate_outputs(
    signals: Array,
    encoded_terms: Array,
    coefficients: Array,
    cholesky_factor: Array,
    degrees_of_freedom: Array,
    encoded_switch_terms: Array,
    switch_weights: Array,
    switch_centers: Array,
    guards: GuardArrays,
    log_transition: Array,
    uniforms: Array,
    generator: np.random.Generator,
    modes: Array,
    y: Array,
) -> None:
    """Simulate S trajectories of T samples from a switched NARX model.

    Parameters
    ----------
    signals : (lags + T, outputs + inputs)
        The history, then the future inputs. The future outputs are overwritten.
    coefficients : (K, outputs, terms)
    cholesky_factor : (K, outputs, outputs)
        Lower Cholesky factor of each mode's noise scale matrix.
    degrees_of_freedom : (K,)
        Infinite for Gaussian noise.
    switch_weights : (K, K, switch terms)
        Multiply the switch terms minus `switch_centers`, and add to `log_transition`, (K, K).
    guards : GuardArrays
        On the switch terms. They take precedence over `log_transition`.
    uniforms : (S, T)
        Random numbers for the mode draws.
    modes : (S, 1 + T)
        Starts with the mode before the first sample. Negative entries are drawn in place.
    y : (S, T, outputs)
        Standard normal draws on entry, and the simulated outputs on return.
    """
    trajectory_count, sample_count, output_count = y.shape
    history_length = len(signals) - sample_count
    logits = np.empty(len(coefficients))
    features, guard_logits = np.empty(len(encoded_switch_terms)), np.empty(len(guards.targets))
    for trajectory in range(trajectory_count):
        for t in range(sample_count):
            index = history_length + t
            if modes[trajectory, t + 1] < 0:
                source = modes[trajectory, t]
                for target in range(len(logits)):
                    logits[target] = log_transition[source, target]
                for term in range(len(encoded_switch_terms)):
                    features[term] = evaluate_term(signals, encoded_switch_terms, term, index, -1)
                for term in range(len(switch_centers)):
                    centered = features[term] - switch_centers[term]
                    for target in range(len(logits)):
                        logits[target] += switch_weights[source, target, term] * centered
                fill_guard_logits(guards, features, guard_logits)
                apply_guards(guards, guard_logits, source, logits)
                modes[trajectory, t + 1] = sample_log_categorical(logits, uniforms[trajectory, t])
            mode = modes[trajectory, t + 1]
            noise_scale, freedom = 1.0, degrees_of_freedom[mode]
            if freedom < np.inf:
                noise_scale = math.sqrt(freedom / generator.chisquare(freedom))
            for i in range(output_count):
                value = 0.0
                for j in range(i + 1):
                    value += noise_scale * cholesky_factor[mode, i, j] * y[trajectory, t, j]
                for term in range(len(encoded_terms)):
                    if coefficients[mode, i, term] != 0.0:
                        term_value = evaluate_term(signals, encoded_terms, term, index, -1)
                        value += coefficients[mode, i, term] * term_value
                signals[index, i] = value
            for i in range(output_count):
                y[trajectory, t, i] = signals[index, i]
