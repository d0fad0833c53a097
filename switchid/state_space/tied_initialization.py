"""Initial estimates in which only one parameter switches, in one common state basis.

Where modes differ in one respect and the output noise is large, a switched ARX fit does not
separate them. A linear model of the whole record does, through its score: if a block W of the
state equation switches, then by Fisher's identity the smoothed disturbance r[t] and the regressors
x[t] of that block give::

    E[r[t] x[t]']  is proportional to  W[s[t]] - W

The moving average of r x' is therefore clustered along its most persistent direction, and the
clusters are the initial mode sequence. For the noise, the statistic is the log of the mean of r'r.
The score is local, so modes with very different A are also sought among fits to short windows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from switchid.core.types import Array
from switchid.inference import mode_sampling
from switchid.inference.kalman import smooth_path
from switchid.inference.linear import LinearEngine
from switchid.inference.observations import ANY_MODE, LinearSystem, Observations
from switchid.state_space.basis_alignment import whiten_states
from switchid.state_space.m_step import M_STEP, compute_whitening_matrix
from switchid.state_space.quasi_newton import OptimizationResult
from switchid.state_space.refinement import (
    REFINEMENT,
    Candidate,
    fit_system,
    run_stochastic_em_step,
    suppress_numerical_errors,
)
from switchid.state_space.saem import StateSpaceProblem
from switchid.state_space.tie_selection import compute_bic_score
from switchid.state_space.ties import SHAREABLE_NAMES, count_entries
from switchid.transitions.chain import Chain


@dataclass(frozen=True)
class TiedInitializationSettings:
    """The constants of the tied fits.

    Attributes
    ----------
    switching_names : tuple of str
        The parameter that switches in each tied model.
    window_counts, min_window_length : tuple of int, int
        A moving average of the score spans the samples divided by each count, or the minimum.
    ridge : float
        Added to the local power of the whitened regressors, for windows without excitation.
    local_model_count, min_local_samples : int
        The number of windows that get their own A, unless they would have fewer samples.
    integrator_gain : float
        Per sample, between the states of the integrator chain. It sets the smoother's bandwidth.
    screening_evaluations : int
        Of L-BFGS, in each of the two fits by which a mode sequence is ranked.
    finalist_count, max_rounds : int
        The best screened estimates get at most `max_rounds` pairs of stochastic EM steps.
    min_gain_fraction : float
        They get none unless they reach this fraction of the incumbent's gain over one mode.
    decisive_gain : float
        In nats per sample. With a larger gain, the incumbent has found modes. If no tied model fits
        its mode sequence, they differ in many parameters, and no other sequence is tried.
    """

    switching_names: tuple[str, ...] = ("state_offset", "B", "Q", "A")
    window_counts: tuple[int, ...] = (25, 100)
    min_window_length: int = 5
    ridge: float = 0.1
    local_model_count: int = 32
    min_local_samples: int = 20
    integrator_gain: float = 0.3
    screening_evaluations: int = 8
    finalist_count: int = 3
    max_rounds: int = 4
    min_gain_fraction: float = 0.4
    decisive_gain: float = 0.3


TIED_INITIALIZATION = TiedInitializationSettings()


def fit_tied_models(
    problem: StateSpaceProblem, common: LinearSystem, incumbent: Candidate
) -> list[Candidate]:
    """Return the best tied model, or an empty list if none can compete with `incumbent`.

    Parameters
    ----------
    problem : StateSpaceProblem
        With at least two modes. Its ties hold in every tied model.
    common : LinearSystem
        A linear model of the whole record, repeated for each mode.
    incumbent : Candidate
        The best estimate so far.
    """
    settings = TIED_INITIALIZATION
    integrators = _build_integrator_chain(problem.observations, common)
    single = _fit_single_mode(problem, common, integrators)
    common = single.system.select_modes(np.zeros(problem.n_modes, np.int64))
    sizes, all_names = count_entries(common, False), frozenset(SHAREABLE_NAMES)
    forms = {
        name: problem.replace_ties(replace(problem.ties, shared=all_names - {name}))
        for name in settings.switching_names
        if name not in problem.ties.shared and sizes[name]
    }
    gain = incumbent.score - single.objective - problem.log_jacobian
    min_score = incumbent.score - (1 - settings.min_gain_fraction) * gain

    def screen_all_forms(source: Candidate) -> list[Candidate]:
        path = problem.get_reference_path(source.parameters)
        return _screen_starts(
            [_Start(form, integrators, path) for form in forms.values()], min_score
        )

    screened = screen_all_forms(incumbent)
    if problem.is_exact or (
        not screened and gain > settings.decisive_gain * len(problem.observations)
    ):
        return _refine_best(problem, screened, 1)
    starts = []
    for name, form in forms.items():
        with suppress_numerical_errors():
            starts += [
                _Start(form, common, path) for path in _cluster_scores(form, single.system, name)
            ]
            for system in (common, integrators) if name == "A" else ():
                starts.append(_Start(form, system, _cluster_local_models(form, system)))
    screened += _screen_starts(starts, min_score)
    best = _refine_best(problem, screened, settings.finalist_count)
    if best:  # a model in which the wrong parameter switches may still have found the modes
        best += _refine_best(problem, screen_all_forms(best[0]), 1)
    return _sort_by_bic(problem, best)[:1]


class _Start(NamedTuple):
    problem: StateSpaceProblem
    system: LinearSystem
    path: Array


def _sort_by_bic(problem: StateSpaceProblem, candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -compute_bic_score(problem, candidate))


def _screen_starts(starts: list[_Start], min_score: float) -> list[Candidate]:
    screened = []
    for start in starts:
        with suppress_numerical_errors():
            screened.append(_screen_path(*start))
    return [candidate for candidate in screened if candidate.score > min_score]


def _refine_best(
    problem: StateSpaceProblem, screened: list[Candidate], count: int
) -> list[Candidate]:
    """Iterate the best `count` of `screened`, and return the best result, if there is one."""
    refined = []
    for candidate in _sort_by_bic(problem, screened)[:count]:
        with suppress_numerical_errors():
            refined.append(_iterate_fit(problem.replace_ties(candidate.ties), candidate))
    return _sort_by_bic(problem, refined)[:1]


def _cluster_local_models(problem: StateSpaceProblem, system: LinearSystem) -> Array:
    """Fit one mode to each window, and assign the samples to the K that predict them best.

    Unlike the score, this separates modes that are far from the one-mode `system`.
    """
    settings, observations = TIED_INITIALIZATION, problem.observations
    sample_count = len(observations)
    count = max(
        min(settings.local_model_count, sample_count // settings.min_local_samples), problem.n_modes
    )
    windows = np.arange(sample_count) * count // sample_count
    system = system.select_modes(np.zeros(count, np.int64))
    system = fit_system(problem, system, [windows], REFINEMENT.max_evaluations).system
    unlabeled = replace(observations, allowed_modes=ANY_MODE)
    chain = Chain(np.zeros(1), np.zeros((1, 1, 1)))
    log_likelihoods = np.stack(
        [
            LinearEngine(
                system.select_modes(np.array([index])), chain
            ).compute_sample_log_likelihoods(unlabeled)
            for index in range(count)
        ]
    )
    local = uniform_filter1d(
        np.nan_to_num(log_likelihoods, nan=-1e6), max(sample_count // count // 2, 1)
    )
    selected = [int(local.sum(1).argmax())]
    for _ in range(3 * problem.n_modes):  # add the best model, and then exchange the oldest
        selected = selected[1 - problem.n_modes :]
        selected.append(int(np.maximum(local, local[selected].max(0)).sum(1).argmax()))
    return local[selected].argmax(0)


def _build_integrator_chain(observations: Observations, system: LinearSystem) -> LinearSystem:
    """Return a system of the size of `system`, whose states are the outputs' smoothed derivatives.

    A linear model of a slow switched plant has a large Q and misplaced poles, from which L-BFGS
    converges slowly or not at all. Every slow plant is near this system.
    """
    n, gain = system.n_states, TIED_INITIALIZATION.integrator_gain
    y, count = np.nan_to_num(observations.y), min(n, system.n_outputs)
    values, vectors = np.linalg.eigh(y.T @ y / len(y))
    differences = np.ma.masked_invalid(np.diff(observations.y, axis=0))
    variances = np.maximum((differences**2).mean(0).filled(2.0) / 2, M_STEP.output_noise_floor)
    dynamics, Q, output_matrix, R = (np.zeros_like(part) for part in system)
    dynamics[:-1, :, :n] = np.eye(n) + gain * np.eye(n, k=count)
    output_matrix[..., :count] = (vectors * np.sqrt(np.abs(values)))[:, -count:]
    Q[:-1] = np.diag(gain**2 * variances.mean() * np.where(np.arange(n) < n - count, gain**2, 1.0))
    Q[-1], R[:] = np.eye(n), np.diag(variances)
    return LinearSystem(dynamics, Q, output_matrix, R)


def _fit_single_mode(problem: StateSpaceProblem, *systems: LinearSystem) -> OptimizationResult:
    """Fit one mode from the first mode of each of the `systems`, and return the best, whitened."""
    path, results = np.zeros(len(problem.observations), np.int64), []
    for system in systems:
        with suppress_numerical_errors():
            results.append(
                fit_system(
                    problem, system.select_modes(path[:1]), [path], REFINEMENT.max_evaluations
                )
            )
    best = max(results, key=lambda result: np.nan_to_num(result.objective, nan=-np.inf))
    moments = best.posterior.output.moments[0]
    return best._replace(system=whiten_states(best.system, moments, problem.offsets))


def _screen_path(problem: StateSpaceProblem, system: LinearSystem, path: Array) -> Candidate:
    """Fit and decode twice. The signals are centered, so the offsets can be shared at first."""
    for each in (problem, problem.replace_ties(problem.ties.release_dependent_offsets())):
        result = fit_system(each, system, [path], TIED_INITIALIZATION.screening_evaluations)
        parameters = each.complete_parameters(result.system, result.posterior, [path])
        system = parameters.system
        path = mode_sampling.run_greedy_sweep(system, parameters.chain, problem.observations)
    return Candidate.from_parameters(each, replace(parameters, reference_paths=[path]))


def _iterate_fit(problem: StateSpaceProblem, best: Candidate) -> Candidate:
    """Run stochastic EM until two steps no longer increase the score."""
    parameters = best.parameters
    for _ in range(TIED_INITIALIZATION.max_rounds):
        for greedy in (True, False):
            path = problem.get_reference_path(parameters)
            parameters = run_stochastic_em_step(problem, parameters.system, path, greedy=greedy)
        candidate = Candidate.from_parameters(problem, parameters)
        margin = candidate.compute_margin(best, 1.0)
        if margin > 0:
            best = candidate
        if not margin > 1:
            break
    return best


def _cluster_scores(problem: StateSpaceProblem, system: LinearSystem, name: str) -> list[Array]:
    """Cluster the local score of the parameter `name` under the one-mode `system`."""
    settings, observations, n = TIED_INITIALIZATION, problem.observations, system.n_states
    path = np.zeros(len(observations), np.int64)
    posterior = smooth_path(system, observations, path, sums=True, disturbances=True)
    disturbances = posterior.scaled_disturbances[:, :n] * ~observations.start_mask[:, None]
    disturbances = _whiten_columns(disturbances)
    regressors = np.ones((len(path), 1))
    if name in ("A", "B"):
        signals = posterior.means if name == "A" else np.nan_to_num(observations.u)
        regressors = _whiten_columns(np.roll(signals, 1, axis=0))
    paths = []
    for length in {
        max(len(path) // count, settings.min_window_length) for count in settings.window_counts
    }:
        if name == "Q":
            power = uniform_filter1d((disturbances**2).mean(1), length)
            statistic = np.log(np.maximum(power, 1e-12))
        else:
            scores = (disturbances[:, :, None] * regressors[:, None, :]).reshape(len(path), -1)
            power = uniform_filter1d((regressors**2).mean(1), length) + settings.ridge
            local = uniform_filter1d(scores - scores.mean(0), length, axis=0) / power[:, None]
            # Noise is uncorrelated between adjacent windows, and a mode's score persists.
            local = _whiten_columns(local)
            products = local[length:].T @ local[:-length]
            statistic = local @ np.linalg.eigh(products + products.T)[1][:, -1]
        paths.append(_cluster_values(statistic, problem.n_modes))
    return paths


def _whiten_columns(values: Array) -> Array:
    return values @ compute_whitening_matrix(values.T @ values / len(values), 1e-12).T


def _cluster_values(values: Array, count: int) -> Array:
    """Return the (T,) labels of k-means in one dimension, initialized at the quantiles."""
    edges = np.quantile(values, np.arange(1, count) / count)
    for _ in range(10):
        labels = np.searchsorted(edges, values)
        sizes = np.bincount(labels, minlength=count)
        if not sizes.all():
            break
        centers = np.bincount(labels, values) / sizes
        edges = (centers[1:] + centers[:-1]) / 2
    return labels
