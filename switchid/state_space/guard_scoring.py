"""Direct maximization of the likelihood of a state-space model with guards.

EM cannot move a sharp guard: the sampled modes and states always obey it. Here both are integrated
out by `kernels.moment_filter`. With the per-sample scores g[t], from forward differences, each step
is the damped one of Berndt, Hall, Hall and Hausman (1974)::

    step = (sum of g[t] g[t]' + damping)^-1 sum of g[t]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from switchid.core.linalg import floor_covariance
from switchid.core.types import Array
from switchid.inference.observations import LinearSystem, Observations
from switchid.inference.particles import allocate_candidates, build_sample_block
from switchid.kernels.moment_filter import run_moment_filter
from switchid.kernels.particle_filter import ParticleSet
from switchid.state_space.guard_features import GuardSignals
from switchid.state_space.m_step import M_STEP
from switchid.state_space.quasi_newton import compute_penalty
from switchid.state_space.ties import OUTPUT_NAMES, STATE_NAMES, Ties
from switchid.transitions.chain import Chain, compute_log
from switchid.transitions.guard import Guard
from switchid.transitions.guards import GuardedTransitions


@dataclass(frozen=True)
class ScoringSettings:
    """The constants of the ascent, for signals and states of unit variance.

    Attributes
    ----------
    difference_step : float
    dampings : tuple of float
        Relative to the diagonal of the information. The best is taken, and its step is then doubled
        while the objective increases, because these steps are too short far from the maximum.
    max_doublings : int
    max_horizon : int
        The number of steps over which the last gain is extrapolated toward `Ascent.target`.
    min_information : float
        Added for each coordinate. It bounds the step of a logarithm whose score vanishes.
    min_width : float
        Of a guard, relative to the deviation of its weighted sum. It keeps the likelihood smooth.
    max_output_parameters, max_state_parameters : int
        Each parameter costs one pass of the filter. An equation with more is left to SAEM.
    """

    difference_step: float = 1e-6
    dampings: tuple[float, ...] = (1e-5, 1e-3, 1e-1, 10.0)
    max_doublings: int = 5
    max_horizon: int = 15
    min_information: float = 1.0
    min_width: float = 1e-4
    max_output_parameters: int = 24
    max_state_parameters: int = 120


SCORING = ScoringSettings()


class Scope(Enum):
    """The parameters that an ascent changes, if not those of one guard."""

    ALL = auto()
    TRANSITIONS = auto()


class Ascent(NamedTuple):
    """When an ascent ends.

    Attributes
    ----------
    max_steps : int
    tolerance : float
        It ends after a step that gains fewer nats.
    max_step_size : float
        Below 1, each step is shortened to this fraction.
    target : float
        It ends once this objective is out of reach at the rate of the last step.
    """

    max_steps: int
    tolerance: float
    max_step_size: float = np.inf
    target: float = -np.inf


class GuardedEstimate(NamedTuple):
    """A model of the scaled signals, whose system satisfies `ties`."""

    system: LinearSystem
    transitions: GuardedTransitions
    ties: Ties
    objective: float = -np.inf


class _Point(NamedTuple):
    """The unconstrained parameters. A factor is lower triangular, with the log of its diagonal."""

    dynamics_matrix: Array
    Q_factor: Array
    output_matrix: Array
    R_factor: Array
    coefficients: Array  # (G, F), of the standardized features
    thresholds: Array
    log_widths: Array
    base_logits: Array


def _split_system(system: LinearSystem) -> dict[str, Array]:
    """Return views of each mode's matrices, by name. They also serve arrays of the same shapes."""
    n, dynamics, output = system.n_states, system.dynamics_matrix[:-1], system.output_matrix
    columns = slice(n), slice(n, -1), slice(-1, None)
    views = [matrix[..., each] for matrix in (dynamics, output) for each in columns]
    names = "A", "B", "state_offset", "C", "D", "output_offset"
    return dict(zip(names, views)) | {"Q": system.Q[:-1], "R": system.R}


def _factorize_covariances(covs: Array, floor: float) -> Array:
    factors, diagonal = np.linalg.cholesky(floor_covariance(covs, floor)), np.arange(covs.shape[1])
    factors[:, diagonal, diagonal] = np.log(factors[:, diagonal, diagonal])
    return factors


def _multiply_factors(factors: Array, floor: float) -> Array:
    factors, diagonal = factors.copy(), np.arange(factors.shape[1])
    factors[:, diagonal, diagonal] = np.maximum(np.exp(factors[:, diagonal, diagonal]), floor**0.5)
    return factors @ factors.mT


class _Objective:
    """The penalized likelihood, as a function of a vector of the free parameters."""

    def __init__(
        self,
        observations: Observations,
        signals: GuardSignals,
        estimate: GuardedEstimate,
        scope: Scope | int,
    ) -> None:
        system, transitions = estimate.system, estimate.transitions
        self._estimate, self._observations = estimate, observations
        features, values = signals.select_features(transitions.feature_names)
        self._guards = features.build_state_guards(transitions, values)
        self._is_state = features.state_indices >= 0
        self._state_indices = features.state_indices[self._is_state]
        self._centers, self._scales = signals.get_scaling(transitions.feature_names)
        centers, scales = (each[~self._is_state] for each in (self._centers, self._scales))
        self._inputs = np.nan_to_num((values.T - centers) / scales)
        arrays = transitions.arrays
        coefficients = arrays.coefficients * self._scales
        norms = np.linalg.norm(coefficients, axis=1)
        norms[norms == 0] = 1.0
        self._origin = _Point(
            system.dynamics_matrix,
            _factorize_covariances(system.Q, M_STEP.state_noise_floor),
            system.output_matrix,
            _factorize_covariances(system.R, M_STEP.output_noise_floor),
            coefficients / norms[:, None],
            (arrays.thresholds - arrays.coefficients @ self._centers) / norms,
            np.log(np.maximum(arrays.widths / norms, SCORING.min_width)),
            compute_log(transitions.transition),
        )
        self._indices, self.size = _Point(*(np.full(each.shape, -1) for each in self._origin)), 0
        if scope is Scope.ALL:
            self._free_system()
        self._free_transitions(scope)
        self._is_system_free = scope is Scope.ALL
        self._chain = Chain(
            transitions.compute_log_initial(), np.zeros((1, *transitions.transition.shape))
        )

    def _add_coordinates(self, indices: Array, is_free: Array) -> None:
        """Number the entries `is_free`. They broadcast over the modes if they lack that axis."""
        count = int(is_free.sum())
        indices[..., is_free] = self.size + np.arange(count)
        self.size += count

    def _free_system(self) -> None:
        """Free the nonzero entries. Zeros are constraints, such as those of ``offsets=False``."""
        values, shared = _split_system(self._estimate.system), self._estimate.ties.shared
        indices = _split_system(LinearSystem(*self._indices[:4]))
        for names, limit in (
            (STATE_NAMES, SCORING.max_state_parameters),
            (OUTPUT_NAMES, SCORING.max_output_parameters),
        ):
            masks = {name: values[name] != 0 for name in names}
            masks[names[-1]] = np.tril(masks[names[-1]])
            if names[-1] == "R" and self._estimate.ties.is_diagonal:
                masks["R"] &= np.eye(masks["R"].shape[1], dtype=bool)
            masks |= {name: masks[name].any(0) for name in shared.intersection(names)}
            if sum(mask.sum() for mask in masks.values()) <= limit:
                for name, mask in masks.items():
                    self._add_coordinates(indices[name], mask)

    def _free_transitions(self, scope: Scope | int) -> None:
        transitions, origin, indices = self._estimate.transitions, self._origin, self._indices
        names, guards = transitions.feature_names, np.arange(len(transitions.rules))
        is_free = np.full(len(guards), True) if isinstance(scope, Scope) else guards == scope
        is_used = np.array(
            [[name in each.coefficients for name in names] for each in transitions.rules]
        )
        is_used[guards, np.abs(origin.coefficients).argmax(1)] = False  # it fixes the scale
        self._add_coordinates(indices.coefficients, is_used & is_free[:, None])
        self._add_coordinates(indices.thresholds, is_free)
        self._add_coordinates(indices.log_widths, is_free)
        if isinstance(scope, Scope):
            is_positive = transitions.transition > 0
            is_positive[np.arange(len(is_positive)), transitions.transition.argmax(1)] = False
            self._add_coordinates(indices.base_logits, is_positive)

    def _build_point(self, vector: Array) -> tuple[_Point, LinearSystem, Array]:
        """Return the parameters at `vector`, their system, and the guards' widths."""
        padded, system = np.append(vector, 0.0), self._estimate.system
        point = _Point(*(each + padded[index] for each, index in zip(self._origin, self._indices)))
        if self._is_system_free:
            system = LinearSystem(
                point.dynamics_matrix,
                _multiply_factors(point.Q_factor, M_STEP.state_noise_floor),
                point.output_matrix,
                _multiply_factors(point.R_factor, M_STEP.output_noise_floor),
            )
        return point, system, np.maximum(np.exp(point.log_widths), SCORING.min_width)

    def compute_terms(self, vector: Array) -> Array:
        """Return each sample's log-likelihood, and then minus the penalty on Q and R."""
        point, system, widths = self._build_point(vector)
        state_coefficients = self._guards.state_coefficients.copy()
        state_coefficients[:, self._state_indices] = point.coefficients[:, self._is_state]
        guards = self._guards._replace(
            state_coefficients=state_coefficients,
            widths=widths,
            offsets=self._inputs @ point.coefficients[:, ~self._is_state].T - point.thresholds,
            log_base=np.stack((log_softmax(point.base_logits, 1), self._guards.log_base[1])),
        )
        n, n_modes, sample_count = system.n_states, system.n_modes, len(self._observations)
        terms = np.empty(sample_count + 1)
        run_moment_filter(
            *system.get_static_sizes(),
            *build_sample_block(
                system, self._chain, self._observations, slice(0, sample_count), False
            ),
            system.allocate_observation_cache(),
            allocate_candidates(system, 1),
            ParticleSet(
                np.zeros((n_modes, n, n + 1)), np.zeros(n_modes), np.zeros(n_modes, np.int64), 1
            ),
            guards,
            terms,
        )
        try:
            terms[-1] = -compute_penalty(system).value
        except np.linalg.LinAlgError:
            terms[-1] = -np.inf
        return terms

    def build_estimate(self, vector: Array, objective: float) -> GuardedEstimate:
        point, system, widths = self._build_point(vector)
        transitions, rules = self._estimate.transitions, []
        for guard, weights, threshold, width in zip(
            transitions.rules, point.coefficients / self._scales, point.thresholds, widths
        ):
            by_term = dict(zip(transitions.feature_names, weights / width))
            intercept = -(threshold + weights @ self._centers) / width
            used = {term: by_term[term] for term in guard.coefficients}
            rules.append(Guard.from_logit(guard.source, guard.target, used, intercept))
        base = np.exp(log_softmax(point.base_logits, 1))
        transitions = replace(transitions, transition=base, rules=tuple(rules))
        system = self._estimate.ties.project_system(system)
        return GuardedEstimate(system, transitions, self._estimate.ties, objective)


@np.errstate(all="ignore")  # A trial step may overflow, and is then rejected.
def maximize_likelihood(
    observations: Observations,
    signals: GuardSignals,
    estimate: GuardedEstimate,
    scope: Scope | int,
    ascent: Ascent,
) -> GuardedEstimate:
    """Increase the penalized likelihood from `estimate`, and return the result with its objective.

    Parameters
    ----------
    observations, signals
        The same T samples.
    scope : Scope or int
        An integer selects that guard alone.
    ascent : Ascent
    """
    objective = _Objective(observations, signals, estimate, scope)
    vector, difference = np.zeros(objective.size), SCORING.difference_step
    terms = objective.compute_terms(vector)
    for remaining_count in reversed(range(ascent.max_steps)):
        shifted = [
            objective.compute_terms(vector + each) for each in difference * np.eye(len(vector))
        ]
        scores = (np.array(shifted) - terms) / difference
        information, gradient = scores[:, :-1] @ scores[:, :-1].T, scores.sum(1)
        if not np.isfinite(information + gradient).all():
            break
        steps = [
            np.linalg.solve(
                information + np.diag(damping * information.diagonal() + SCORING.min_information),
                gradient,
            )
            for damping in SCORING.dampings
        ]
        previous = terms.sum()
        step, terms = _search_steps(objective, vector, terms, steps, ascent.max_step_size)
        vector += step
        gain, horizon = terms.sum() - previous, min(remaining_count, SCORING.max_horizon)
        if gain < ascent.tolerance or terms.sum() + horizon * gain < ascent.target:
            break
    return objective.build_estimate(vector, float(np.nan_to_num(terms.sum(), nan=-np.inf)))


def _search_steps(
    objective: _Objective, vector: Array, terms: Array, steps: Sequence[Array], max_step_size: float
) -> tuple[Array, Array]:
    """Return the best of `steps`, of its multiples and of no step, with the objective's terms."""
    best = np.zeros(len(vector))
    for step in steps:
        trial = objective.compute_terms(vector + (step := min(max_step_size, 1.0) * step))
        if trial.sum() > terms.sum():
            best, terms = step, trial
    for doubling in range(1, 1 + SCORING.max_doublings):
        if 2**doubling > max_step_size or not best.any():
            break
        trial = objective.compute_terms(vector + 2 * best)
        if not trial.sum() > terms.sum():
            break
        best, terms = 2 * best, trial
    return best, terms
