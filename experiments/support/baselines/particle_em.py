"""PSAEM and PS+EM, the baselines of Svensson, Schön and Lindsten (2014).

Both draw the states as well as the modes, from a bootstrap particle filter. PSAEM runs it as a
conditional filter with ancestor sampling, and averages the statistics of its weighted paths over
the iterations. PS+EM simulates paths backwards from a plain filter, and averages nothing.

The timing is that of `si.StateSpaceModel`, with no offsets. The first state is standard normal,
and the first mode uniform.
"""

from itertools import count
from typing import NamedTuple

import numba
import numpy as np

import switchid as si

# These keep a transition or a mode that one iteration's paths lack from vanishing.
_TRANSITION_PSEUDOCOUNT = 0.1
_DAMPING = 1e-3
_DECAY = 0.7
# Backward simulation tries this many cheap draws before it weighs every particle.
_MAX_REJECTIONS = 20


class Equation(NamedTuple):
    """Each mode's ``target = matrix @ [state, input] + root @ noise``."""

    matrix: np.ndarray
    root: np.ndarray
    whitener: np.ndarray
    log_normalizer: np.ndarray  # of the density, up to a constant

    @classmethod
    def from_covariance(cls, matrix, cov):
        root = np.linalg.cholesky(cov)
        log_normalizer = -np.log(root.diagonal(axis1=1, axis2=2)).sum(1)
        return cls(np.ascontiguousarray(matrix), root, np.linalg.inv(root), log_normalizer)


@numba.njit(inline="always")
def _compute_mean(matrix, mode, row, states, t, i, u):
    total, n = 0.0, states.shape[2]
    for j in range(n):
        total += matrix[mode, row, j] * states[t, i, j]
    for j in range(u.shape[1]):
        total += matrix[mode, row, n + j] * u[t, j]
    return total


@numba.njit(_nrt=False)
def _compute_log_density(equation, mode, target, states, t, i, u):
    """Of `target`, given particle i's state and the input at time t."""
    total = equation.log_normalizer[mode]
    for row in range(len(target)):
        white = 0.0
        for j in range(row + 1):
            error = target[j] - _compute_mean(equation.matrix, mode, j, states, t, i, u)
            white += equation.whitener[mode, row, j] * error
        total -= white * white / 2
    return total


@numba.njit(_nrt=False)
def _accumulate_weights(log_weights, sums):
    """Running sums of the weights, which end at 1."""
    top, total = -np.inf, 0.0
    for value in log_weights:
        top = max(top, value)
    for i in range(len(sums)):
        total += np.exp(log_weights[i] - top)
        sums[i] = total
    for i in range(len(sums)):
        sums[i] /= total


@numba.njit(_nrt=False)
def _sample_index(sums, uniform):
    index = 0
    for i in range(len(sums) - 1):
        index += sums[i] <= uniform
    return index


@numba.njit
def _sample_ancestor(dynamics, log_transition, u, particles, t, mode, state, uniform):
    """A particle of time t, by its weight times the density of moving on to `mode` and `state`."""
    modes, states, log_weights = particles
    scores = np.empty(modes.shape[1])
    for i in range(len(scores)):
        scores[i] = log_weights[t, i] + log_transition[modes[t, i], mode]
        scores[i] += _compute_log_density(dynamics, mode, state, states, t, i, u)
    _accumulate_weights(scores, scores)
    return _sample_index(scores, uniform)


@numba.njit
def run_filter(
    dynamics, output_equation, transition, y, u, size, reference_modes, reference_states, rng
):
    """The particles' (modes, states, log weights), their parents, and their weights' running sums.

    Unless the kept path is empty, the last particle follows it, with ancestor sampling.
    """
    n_samples, n = len(y), dynamics.matrix.shape[1]
    modes, parents = np.zeros((n_samples, size), np.int64), np.zeros((n_samples, size), np.int64)
    states, log_weights = np.zeros((n_samples, size, n)), np.zeros((n_samples, size))
    sums, particles = np.empty((n_samples, size)), (modes, states, log_weights)
    log_transition, cumulative_transition = np.log(transition), np.empty_like(transition)
    for k in range(len(transition)):
        _accumulate_weights(log_transition[k], cumulative_transition[k])
    for t in range(n_samples):
        for i in range(size):
            if len(reference_modes) and i == size - 1:
                mode, state = reference_modes[t], reference_states[t]
                for j in range(n):
                    states[t, i, j] = state[j]
                if t:
                    parents[t, i] = _sample_ancestor(
                        dynamics, log_transition, u, particles, t - 1, mode, state, rng.random()
                    )
            elif t == 0:
                mode = int(rng.random() * len(transition))
                for j in range(n):
                    states[t, i, j] = rng.standard_normal()
            else:
                parents[t, i] = parent = _sample_index(sums[t - 1], rng.random())
                mode = _sample_index(cumulative_transition[modes[t - 1, parent]], rng.random())
                for j in range(n):
                    states[t, i, j] += _compute_mean(
                        dynamics.matrix, mode, j, states, t - 1, parent, u
                    )
                    noise = rng.standard_normal()
                    for row in range(j, n):
                        states[t, i, row] += dynamics.root[mode, row, j] * noise
            modes[t, i] = mode
            log_weights[t, i] = _compute_log_density(output_equation, mode, y[t], states, t, i, u)
        _accumulate_weights(log_weights[t], sums[t])
    return particles, parents, sums


@numba.njit
def trace_ancestry(parents):
    """For each last particle, the index of its ancestor at every time, (T, particles)."""
    lines = np.empty_like(parents)
    for i in range(lines.shape[1]):
        lines[-1, i] = i
        for t in range(len(lines) - 1, 0, -1):
            lines[t - 1, i] = parents[t, lines[t, i]]
    return lines


@numba.njit
def simulate_backwards(dynamics, transition, u, particles, sums, n_paths, rng):
    """The particles' indices along smoothed paths, (T, paths), by rejection sampling."""
    modes, states, _ = particles
    lines, log_transition = np.empty((len(modes), n_paths), np.int64), np.log(transition)
    bounds = np.array(
        [
            log_transition[:, k].max() + dynamics.log_normalizer[k]
            for k in range(len(log_transition))
        ]
    )
    for path in range(n_paths):
        lines[-1, path] = _sample_index(sums[-1], rng.random())
    for t in range(len(modes) - 2, -1, -1):
        for path in range(n_paths):
            mode, state = modes[t + 1, lines[t + 1, path]], states[t + 1, lines[t + 1, path]]
            for _ in range(_MAX_REJECTIONS):
                i = _sample_index(sums[t], rng.random())
                density = _compute_log_density(dynamics, mode, state, states, t, i, u)
                if (
                    rng.standard_exponential()
                    > bounds[mode] - log_transition[modes[t, i], mode] - density
                ):
                    break
            else:
                i = _sample_ancestor(
                    dynamics, log_transition, u, particles, t, mode, state, rng.random()
                )
            lines[t, path] = i
    return lines


@numba.njit
def compute_statistics(particles, lines, weights, y, u, n_modes):
    """Each mode's second moments in both equations, of [state, input, target], and the counts."""
    modes, states, _ = particles
    n, m, p = states.shape[2], u.shape[1], y.shape[1]
    of_states, of_outputs = (
        np.zeros((n_modes, 2 * n + m, 2 * n + m)),
        np.zeros((n_modes, n + m + p, n + m + p)),
    )
    transition_counts, occupancy, row = (
        np.zeros((n_modes, n_modes)),
        np.zeros(n_modes),
        np.empty(2 * n + m + p),
    )
    for t in range(len(y)):
        for path in range(len(weights)):
            i, weight = lines[t, path], weights[path]
            mode = modes[t, i]
            occupancy[mode] += weight
            _add_moments(of_outputs[mode], row, states[t, i], u[t], y[t], weight)
            if t:
                before = lines[t - 1, path]
                transition_counts[modes[t - 1, before], mode] += weight
                _add_moments(
                    of_states[mode], row, states[t - 1, before], u[t - 1], states[t, i], weight
                )
    return of_states, of_outputs, transition_counts, occupancy


@numba.njit(_nrt=False)
def _add_moments(moments, row, state, drive, target, weight):
    size = 0
    for part in (state, drive, target):
        for value in part:
            row[size] = value
            size += 1
    for i in range(size):
        for j in range(size):
            moments[i, j] += weight * row[i] * row[j]


def _solve_regression(moments, counts, width):
    moments = moments + _DAMPING * np.eye(moments.shape[1])
    cross = moments[:, :width, width:]
    matrix = np.linalg.solve(moments[:, :width, :width], cross).mT
    scatter = moments[:, width:, width:] - matrix @ cross
    return matrix, (scatter + scatter.mT) / 2 / (counts[:, None, None] + _DAMPING)


def run_m_step(of_states, of_outputs, transition_counts, occupancy, n_states):
    """The model that best fits these statistics."""
    width, counts = of_states.shape[1] - n_states, transition_counts + _TRANSITION_PSEUDOCOUNT
    dynamics, Q = _solve_regression(of_states, transition_counts.sum(0), width)
    output_equation, R = _solve_regression(of_outputs, occupancy, width)
    (A, B), (C, D) = (np.split(matrix, [n_states], -1) for matrix in (dynamics, output_equation))
    transition = counts / counts.sum(1, keepdims=True)
    return si.StateSpaceModel(A=A, B=B, C=C, D=D, Q=Q, R=R, transition=transition)


def unpack_model(model):
    """The model's two `Equation`s and its transition matrix."""
    A, B, C, D, Q, R = (getattr(model, name).numpy() for name in "ABCDQR")
    dynamics, output_equation = np.concatenate((A, B), -1), np.concatenate((C, D), -1)
    return (
        Equation.from_covariance(dynamics, Q),
        Equation.from_covariance(output_equation, R),
        model.transition.numpy().copy(),
    )


def _make_empty_path(model):
    return np.empty(0, np.int64), np.empty((0, model.n_states))


def run_cpfas_sweep(model, y, u, n_particles, path, rng):
    """The statistics of one sweep of CPF-AS from `path`, and the next path."""
    particles, parents, sums = run_filter(*unpack_model(model), y, u, n_particles, *path, rng)
    lines, weights = trace_ancestry(parents), np.diff(sums[-1], prepend=0.0)
    chosen = np.arange(len(y)), lines[:, _sample_index(sums[-1], rng.random())]
    found = compute_statistics(particles, lines, weights, y, u, model.n_modes)
    return found, (particles[0][chosen], particles[1][chosen])


def run_smoothing_sweep(model, y, u, n_particles, n_paths, rng):
    """The statistics of one forward filter and backward simulation."""
    dynamics, output_equation, transition = unpack_model(model)
    particles, _, sums = run_filter(
        dynamics, output_equation, transition, y, u, n_particles, *_make_empty_path(model), rng
    )
    lines = simulate_backwards(dynamics, transition, u, particles, sums, n_paths, rng)
    return compute_statistics(particles, lines, np.full(n_paths, 1 / n_paths), y, u, model.n_modes)


def average_statistics(average, found, n_averaged):
    """SAEM's running statistics: step size 1 until averaging starts, and then k^-0.7."""
    if average is None or n_averaged <= 0:
        return found
    step = (1 + n_averaged) ** -_DECAY
    return [(1 - step) * old + step * new for old, new in zip(average, found)]


def run_psaem(model, y, u, rng, burn_in, n_particles=20):
    """Each iteration's model, without end. `y` is (T, outputs) and `u` is (T, inputs)."""
    path, average = _make_empty_path(model), None
    for iteration in count():
        found, path = run_cpfas_sweep(model, y, u, n_particles, path, rng)
        average = average_statistics(average, found, iteration - burn_in)
        model = run_m_step(*average, model.n_states)
        yield model


def run_ps_em(model, y, u, rng, n_particles=100, n_paths=20):
    """Each iteration's model, without end."""
    while True:
        model = run_m_step(
            *run_smoothing_sweep(model, y, u, n_particles, n_paths, rng), model.n_states
        )
        yield model
