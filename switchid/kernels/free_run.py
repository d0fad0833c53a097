"""The deterministic free run of a switched system, and its adjoint.

The run carries B branches. Branch i has the probability w[i] and the state x[i], which is the mean
given that the previous mode is i. With v[i] = (x[i], u[t]), one step is::

    q[i, j] = w[i] p(s[t] = j | s[t-1] = i, v[i])
    e[i, j] = coefficients[j] phi(v[i])                       the equations of mode j
    y[t]    = sum over i and j of q[i, j] e[i, j][:outputs]
    w[j]   <- sum over i of q[i, j]
    x[j]   <- sum over i of q[i, j] concatenate(v[i], e[i, j])[state_sources] / w[j]

B is K, or 1 if the transitions do not depend on the previous mode. All modes then merge into that
branch. This is the generalized pseudo-Bayesian recursion of order 2 or 1, without measurements.
"""

import math
from typing import NamedTuple

import numpy as np

from switchid.core.containers import MAX_MAGNITUDE
from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel, inline_kernel
from switchid.kernels.guards import ANY_SOURCE, GuardArrays, fill_guard_logits
from switchid.kernels.terms import add_term_gradient, evaluate_term

# Below the float64 resolution of the total. Skipping such a transition makes sharp guards cost one
# branch, and keeps an improbable unstable branch from overflowing.
MIN_PROBABILITY = 1e-18


class SystemArrays(NamedTuple):
    """K modes with E equations each. The terms have lag 0, and their signals are entries of v."""

    terms: Array  # J encoded terms
    coefficients: Array  # (K, E, J)
    state_sources: Array  # (states,) int64
    features: Array  # F encoded terms
    transition: Array  # (1 or T, K, K), which applies if no guard fires
    switch_weights: Array  # (K, K, F) for logistic transitions, or else (K, K, 0)
    switch_centers: Array  # (F,) or (0,)


class _Workspace(NamedTuple):
    """The intermediate values of one branch at one step."""

    values: Array  # (1, states + inputs + E): v, then the equations of one mode
    terms: Array  # (J,)
    features: Array  # (F,)
    base_probs: Array  # (K,)
    firing_probs: Array  # (G,), zero for a guard of another source
    probs: Array  # (K,)


@inline_kernel
def _allocate_workspace(system: SystemArrays, guards: GuardArrays, u: Array) -> _Workspace:
    mode_count, equation_count, term_count = system.coefficients.shape
    return _Workspace(
        np.zeros((1, len(system.state_sources) + u.shape[1] + equation_count)),
        np.zeros(term_count),
        np.zeros(len(system.features)),
        np.zeros(mode_count),
        np.zeros(len(guards.targets)),
        np.zeros(mode_count),
    )


@inline_kernel
def _evaluate_branch(
    system: SystemArrays,
    guards: GuardArrays,
    states: Array,
    u: Array,
    t: int,
    source: int,
    work: _Workspace,
) -> None:
    """Fill `work` with the terms and the transition probabilities of branch `source`."""
    values, terms, features, base_probs, firing_probs, probs = work
    state_count, mode_count = states.shape[1], len(probs)
    for index in range(state_count):
        values[0, index] = states[source, index]
    for index in range(u.shape[1]):
        values[0, state_count + index] = u[t, index]
    for term in range(len(terms)):
        terms[term] = evaluate_term(values, system.terms, term, 0, -1)
    for term in range(len(features)):
        features[term] = evaluate_term(values, system.features, term, 0, -1)
    for mode in range(mode_count):
        base_probs[mode] = system.transition[min(t, len(system.transition) - 1), source, mode]
    if len(system.switch_centers):
        maximum, total = -np.inf, 0.0
        for mode in range(mode_count):
            logit = math.log(base_probs[mode])
            for term in range(len(features)):
                centered = features[term] - system.switch_centers[term]
                logit += system.switch_weights[source, mode, term] * centered
            base_probs[mode], maximum = logit, max(maximum, logit)
        for mode in range(mode_count):
            base_probs[mode] = math.exp(base_probs[mode] - maximum)
            total += base_probs[mode]
        for mode in range(mode_count):
            base_probs[mode] /= total
    for mode in range(mode_count):
        probs[mode] = base_probs[mode]
    fill_guard_logits(guards, features, firing_probs)
    for guard in range(len(firing_probs) - 1, -1, -1):
        applies = guards.sources[guard] == source or guards.sources[guard] == ANY_SOURCE
        firing_probs[guard] = 1 / (1 + math.exp(-firing_probs[guard])) if applies else 0.0
        for mode in range(mode_count):
            probs[mode] *= 1 - firing_probs[guard]
        probs[guards.targets[guard]] += firing_probs[guard]


@inline_kernel
def _evaluate_equations(coefficients: Array, mode: int, terms: Array, values: Array) -> None:
    """Write the equations of `mode` to the end of `values`. An unused term may be infinite."""
    start = values.shape[1] - coefficients.shape[1]
    for equation in range(coefficients.shape[1]):
        total = 0.0
        for term in range(len(terms)):
            coefficient = coefficients[mode, equation, term]
            total += coefficient * terms[term] if coefficient != 0.0 else 0.0
        values[0, start + equation] = total


@compile_kernel
def run_forward(
    system: SystemArrays, guards: GuardArrays, u: Array, states: Array, weights: Array, y: Array
) -> int:
    """Run the system on the (T, inputs) `u`, and add its outputs to the (T, outputs) `y`.

    Parameters
    ----------
    states : (N, B, states)
    weights : (N, B)
        Entry ``t % N`` of both holds the branches before step t, and entry 0 is given. N is 2, or
        T + 1 for `run_backward`.

    Returns
    -------
    The step at which the run diverged, or T.
    """
    work = _allocate_workspace(system, guards, u)
    values, sources, branch_count = work.values, system.state_sources, weights.shape[1]
    start, after = values.shape[1] - system.coefficients.shape[1], 0
    for t in range(len(u)):
        before, after = after, (after + 1 if after + 1 < len(weights) else 0)
        for branch in range(branch_count):
            weights[after, branch] = 0.0
            for index in range(len(sources)):
                states[after, branch, index] = 0.0
        total = 0.0
        for source in range(branch_count):
            if weights[before, source] == 0.0:
                continue
            _evaluate_branch(system, guards, states[before], u, t, source, work)
            for mode in range(len(work.probs)):
                joint = weights[before, source] * work.probs[mode]
                if joint < MIN_PROBABILITY:
                    continue
                _evaluate_equations(system.coefficients, mode, work.terms, values)
                for output in range(y.shape[1]):
                    y[t, output] += joint * values[0, start + output]
                branch = min(mode, branch_count - 1)
                weights[after, branch] += joint
                total += joint
                # A running mean is exact for equal values, such as a past input in a guard.
                fraction = joint / weights[after, branch]
                for index in range(len(sources)):
                    mean = states[after, branch, index]
                    states[after, branch, index] += fraction * (values[0, sources[index]] - mean)
        for branch in range(branch_count):
            weights[after, branch] /= total
        for output in range(y.shape[1]):
            if not abs(y[t, output]) < MAX_MAGNITUDE:
                return t
    return len(u)


@inline_kernel
def _backpropagate_transition(
    system: SystemArrays,
    guards: GuardArrays,
    source: int,
    work: _Workspace,
    prob_gradient: Array,
    logit_gradient: Array,
    feature_gradient: Array,
) -> None:
    """Convert the (K,) `prob_gradient` to the (F,) `feature_gradient`."""
    expected = 0.0  # the mean of prob_gradient, given that the earlier guards did not fire
    for mode in range(len(prob_gradient)):
        expected += work.base_probs[mode] * prob_gradient[mode]
    for term in range(len(feature_gradient)):
        feature_gradient[term] = 0.0
    for term in range(len(system.switch_centers)):  # logistic transitions have no guards
        for mode in range(len(prob_gradient)):
            slope = work.base_probs[mode] * system.switch_weights[source, mode, term]
            feature_gradient[term] += slope * (prob_gradient[mode] - expected)
    for guard in range(len(logit_gradient) - 1, -1, -1):
        firing = work.firing_probs[guard]
        difference = prob_gradient[guards.targets[guard]] - expected
        logit_gradient[guard] = firing * (1 - firing) * difference
        expected += firing * difference
    tested = 1.0
    for guard in range(len(logit_gradient)):
        if guards.widths[guard] > 0:
            scale = tested * logit_gradient[guard] / guards.widths[guard]
            for term in range(len(feature_gradient)):
                feature_gradient[term] += scale * guards.coefficients[guard, term]
        tested *= 1 - work.firing_probs[guard]


@compile_kernel
def run_backward(
    system: SystemArrays,
    guards: GuardArrays,
    u: Array,
    states: Array,
    weights: Array,
    y_gradient: Array,
    final_gradient: Array,
) -> tuple[Array, Array]:
    """Backpropagate through `run_forward`, which has filled all T + 1 `states` and `weights`.

    Parameters
    ----------
    y_gradient : (T, outputs)
    final_gradient : (B, states)
        The gradient in the last states.

    Returns
    -------
    u_gradient : (T, inputs)
    state_gradient : (B, states)
        The gradient in the first states.
    """
    work = _allocate_workspace(system, guards, u)
    values, sources, coefficients = work.values, system.state_sources, system.coefficients
    branch_count, start = weights.shape[1], values.shape[1] - coefficients.shape[1]
    u_gradient, value_gradient = np.zeros_like(u), np.zeros_like(values)
    term_gradient, feature_gradient = np.zeros_like(work.terms), np.zeros_like(work.features)
    prob_gradient, logit_gradient = np.zeros_like(work.probs), np.zeros_like(work.firing_probs)
    # Entry t % 2 holds the gradient in the states, then the log weight, of each branch.
    adjoints = np.zeros((2, branch_count, len(sources) + 1))
    adjoints[len(u) % 2, :, :-1] = final_gradient
    for t in range(len(u) - 1, -1, -1):
        before, after = t % 2, (t + 1) % 2
        for source in range(branch_count):
            for index in range(len(sources) + 1):
                adjoints[before, source, index] = 0.0
            if weights[t, source] == 0.0:
                continue
            _evaluate_branch(system, guards, states[t], u, t, source, work)
            value_gradient[:] = term_gradient[:] = prob_gradient[:] = 0.0
            for mode in range(len(work.probs)):
                joint = weights[t, source] * work.probs[mode]
                if joint < MIN_PROBABILITY:
                    continue
                _evaluate_equations(coefficients, mode, work.terms, values)
                branch = min(mode, branch_count - 1)
                fraction = joint / weights[t + 1, branch]
                log_joint_gradient = fraction * adjoints[after, branch, -1]
                for index in range(len(sources)):
                    gradient = fraction * adjoints[after, branch, index]
                    value_gradient[0, sources[index]] += gradient
                    deviation = values[0, sources[index]] - states[t + 1, branch, index]
                    log_joint_gradient += gradient * deviation
                for output in range(y_gradient.shape[1]):
                    gradient = joint * y_gradient[t, output]
                    value_gradient[0, start + output] += gradient
                    log_joint_gradient += gradient * values[0, start + output]
                for equation in range(coefficients.shape[1]):
                    gradient = value_gradient[0, start + equation]
                    value_gradient[0, start + equation] = 0.0
                    for term in range(len(term_gradient)):
                        term_gradient[term] += gradient * coefficients[mode, equation, term]
                adjoints[before, source, -1] += log_joint_gradient
                prob_gradient[mode] = log_joint_gradient / work.probs[mode]
            _backpropagate_transition(
                system, guards, source, work, prob_gradient, logit_gradient, feature_gradient
            )
            for terms, scales in (
                (system.terms, term_gradient),
                (system.features, feature_gradient),
            ):
                for term in range(len(scales)):
                    if scales[term] != 0.0:
                        add_term_gradient(values, terms, term, 0, scales[term], value_gradient)
            for index in range(len(sources)):
                adjoints[before, source, index] = value_gradient[0, index]
            for index in range(u.shape[1]):
                u_gradient[t, index] += value_gradient[0, len(sources) + index]
    return u_gradient, adjoints[0, :, :-1].copy()
