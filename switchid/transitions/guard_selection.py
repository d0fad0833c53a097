"""Selection of guards for given likelihoods of each mode at each sample.

The result maximizes, greedily, the log-likelihood minus::

    log(T) * (coefficients of all guards) + log(T) / 2 * (free entries of the base matrix in use)
        + gamma * log(C K (K - 1)) * (distinct terms and differences in the guards)

for C candidates. A coefficient costs twice its BIC penalty, because a sharp boundary is estimated
at the rate 1 / T (Chan, 1993). The last term accounts for the selection, as in the extended BIC.

Three forms compete: constant transitions, one decision list for all source modes (a partition), and
one list for each source mode (hysteresis). A list is built by separating one mode at a time from
the mixture of the others. Each guard starts at the best threshold on one candidate, and gains and
loses terms stepwise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array
from switchid.kernels import hmm
from switchid.kernels.guard_regression import find_best_threshold
from switchid.transitions.base import TransitionModel
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard import Guard
from switchid.transitions.guard_regression import LogOdds, fit_log_odds
from switchid.transitions.guards import GuardedTransitions
from switchid.transitions.statistics import TransitionStatistics

_TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class GuardSelectionSettings:
    """The penalty, and the greedy search."""

    # gamma. It equals the multiplicity penalty of the NARX terms.
    multiplicity_penalty: float = 1.5
    # A guard needs this many expected transitions. Fewer do not show a repeated cause.
    min_firing_count: float = 2.5
    # A transition with a smaller expected count is not a parameter of the base matrix.
    min_base_count: float = 0.5
    # Bounds the influence of one sample on the threshold scan.
    max_scan_log_ratio: float = 8.0
    # The root mean square of the log odds from which a regression starts. A sharper guard has too
    # few samples near its boundary to rotate it.
    initial_sharpness: float = 20.0
    # In nats, of each regression.
    tolerance: float = 0.05
    # A term is tried if its score statistic is at least this. The statistic is conservative.
    min_score_statistic: float = 4.0
    # Two coefficients are tried as a difference if their sum is below this fraction of either.
    difference_tolerance: float = 0.2
    # No other target mode is tried once a guard explains this fraction of its outcome's entropy.
    sufficient_explained_fraction: float = 0.9
    # The score statistic of a distance has a heavy tail, so it is multiplied by this.
    distance_test_weight: float = 0.4
    mixture_iterations: int = 5
    base_iterations: int = 3


SETTINGS = GuardSelectionSettings()


@dataclass(frozen=True)
class GuardCandidates:
    """The features that guards may use.

    Attributes
    ----------
    names : F strings
    features : TransitionFeatures
    differences : sequence of (int, int)
        The pairs of features whose difference is also a candidate.
    offsets : (records + 1,)
    """

    names: tuple[str, ...]
    features: TransitionFeatures
    differences: Sequence[tuple[int, int]]
    offsets: Array

    @cached_property
    def directions(self) -> Array:
        """(C, F), the weights of the features in each candidate."""
        identity = np.eye(len(self.names))
        return np.vstack([identity, *(identity[i] - identity[j] for i, j in self.differences)])

    @cached_property
    def values(self) -> Array:
        """(C, T), the centered candidates, and zero at a sample without features."""
        return (self.directions * self.features.deviations) @ self.features.regressors[1:]

    @cached_property
    def sorted_samples(self) -> tuple[Array, Array]:
        """The (C, N) increasing `values` at the samples with features, and their indices."""
        indices = np.flatnonzero(self.features.regressors[0])
        orders = indices[self.values[:, indices].argsort(1)]
        return np.take_along_axis(self.values, orders, 1), orders

    @cached_property
    def log_sample_count(self) -> float:
        return math.log(max(self.features.regressors[0].sum(), 2.0))

    def compute_selection_penalty(self, n_modes: int) -> float:
        """Return the penalty on each distinct term or difference, in nats."""
        choice_count = len(self.directions) * n_modes * (n_modes - 1)
        return SETTINGS.multiplicity_penalty * math.log(choice_count)

    def select_features(self, names: Sequence[str]) -> TransitionFeatures:
        indices = [self.names.index(name) for name in names]
        return TransitionFeatures.from_values(self.features.values[indices], self.offsets)

    def compute_penalty(self, transitions: TransitionModel, base_counts: Array) -> float:
        """Return the penalty of `transitions`, whose base matrix has (K, K) expected counts."""
        used_counts = (base_counts >= SETTINGS.min_base_count).sum(1)
        penalty = self.log_sample_count / 2 * np.maximum(used_counts - 1, 0).sum()
        selected: set[frozenset[str]] = set()
        for guard in transitions.guards:
            groups = [guard.coefficients] if guard.is_difference else zip(guard.coefficients)
            terms = set(map(frozenset, groups))
            penalty += self.log_sample_count * len(terms)
            selected |= terms
        return float(penalty + len(selected) * self.compute_selection_penalty(transitions.n_modes))


class ConstantPosterior(NamedTuple):
    """The posterior of a constant chain, factored as ``previous[i] * P[i, j] * evidence[j]``.

    Attributes
    ----------
    transitions : TransitionModel
    previous : (K, T)
        The filtered probabilities of ``s[t-1]``.
    evidence : (K, T)
        Proportional to the likelihood of the samples from t on, given ``s[t]``.
    """

    transitions: TransitionModel
    previous: Array
    evidence: Array

    @classmethod
    def from_smoothed(
        cls, transitions: TransitionModel, log_likelihoods: Array, probs: Array, offsets: Array
    ) -> ConstantPosterior:
        """Factor the (K, T) smoothed `probs`, which `transitions` give for `log_likelihoods`."""
        arguments = transitions.build_chain().get_kernel_arguments(log_likelihoods.copy(), offsets)
        hmm.filter_forward(*arguments)
        previous = np.roll(np.exp(arguments[0][0]), 1, axis=1)
        evidence = probs / np.maximum(transitions.transition.T @ previous, GRAM_RESOLUTION)
        return cls(transitions, previous, evidence)

    def compute_source_probs(self) -> Array:
        """Return the (K, T) smoothed probabilities of ``s[t-1]``."""
        return self.previous * (self.transitions.transition @ self.evidence)


def screen_sources(candidates: GuardCandidates, posterior: ConstantPosterior) -> Array:
    """Mark the modes, (K,), whose transitions may depend on the candidates, by score tests.

    Each transition is tested against each candidate and its distance from the mean, and against all
    features jointly. The level is about half of a guard's penalty, and no model is fitted.
    """
    features, transition = candidates.features, posterior.transitions.transition
    is_valid, is_dependent = features.regressors[0], np.zeros(len(transition), bool)
    regressors, basis = features.whiten(np.eye(len(candidates.names)))
    directions = candidates.directions @ features.covariance @ basis.T
    distances = np.abs(candidates.values)
    level = candidates.log_sample_count + 2 * math.log(len(directions))
    for source, weights in enumerate(posterior.compute_source_probs() * is_valid):
        counts = transition[source, :, None] * posterior.evidence * posterior.previous[source]
        is_tested = counts @ is_valid >= SETTINGS.min_firing_count
        if is_tested.sum() < 2 or not len(basis):
            continue
        residuals = (counts * is_valid - transition[source, :, None] * weights)[is_tested]
        moments = (regressors * weights) @ regressors.T / weights.sum()
        means, scores = moments[0, 1:], residuals @ regressors.T
        covariance = moments[1:, 1:] - np.outer(means, means) + 1e-9 * np.eye(len(means))
        scores = scores[:, 1:] - scores[:, :1] * means
        norms = np.sqrt(np.vecdot(residuals, residuals) + _TINY)[:, None]
        scores /= norms
        centered = distances - (distances @ weights / weights.sum())[:, None]
        even = (residuals @ centered.T / norms) ** 2 / (
            centered**2 @ weights / weights.sum() + _TINY
        )
        single = (scores @ directions.T) ** 2 / (
            np.vecdot(directions @ covariance, directions) + _TINY
        )
        joint = np.vecdot(scores, np.linalg.solve(covariance, scores.T).T)
        is_dependent[source] = (
            max(
                single.max(),
                SETTINGS.distance_test_weight * even.max(),
                joint.max() - 2 * len(means),
            )
            > level
        )
    return is_dependent


class _FittedGuard(NamedTuple):
    directions: Array  # (D, F)
    log_odds: LogOdds
    objective: float  # of `guard_regression`, minus the penalty


class _GuardProblem(NamedTuple):
    """The regression of one guard, with (T,) `weights` and `log_ratios`."""

    candidates: GuardCandidates
    weights: Array
    log_ratios: Array
    term_penalty: float

    def fit_directions(self, directions: Array, initial: LogOdds) -> _FittedGuard:
        features = self.candidates.features
        excess_sharpness = initial.compute_norm(features) / SETTINGS.initial_sharpness
        log_odds, objective = fit_log_odds(
            features,
            directions,
            initial.scale(1 / max(excess_sharpness, 1.0)),
            self.weights[None],
            self.log_ratios[None],
            SETTINGS.tolerance,
        )
        return _FittedGuard(directions, log_odds, objective - len(directions) * self.term_penalty)

    def fit_terms(self, term_mask: Array, initial: LogOdds) -> _FittedGuard:
        return self.fit_directions(np.eye(len(term_mask))[term_mask], initial)

    def scan_thresholds(self) -> tuple[float, Array, LogOdds]:
        """Return the objective, the direction and the log odds of the best sharp guard."""
        candidates, limit = self.candidates, SETTINGS.max_scan_log_ratio
        gains = self.weights * self.log_ratios.clip(-limit, limit)
        gain, index, sign, threshold = find_best_threshold(*candidates.sorted_samples, gains)
        direction = candidates.directions[index]
        log_odds = LogOdds(sign * direction, -sign * threshold)
        sharpness = SETTINGS.initial_sharpness / (log_odds.compute_norm(candidates.features) or 1.0)
        return gain - np.maximum(gains, 0.0).sum(), direction[None], log_odds.scale(sharpness)

    def find_addition(self, guard: _FittedGuard) -> Array | None:
        """Return the (F,) candidate of the largest score statistic, if that is large enough."""
        candidates = self.candidates
        logits = guard.log_odds.evaluate(candidates.features)
        probs = expit(logits)
        residuals = self.weights * (expit(logits + self.log_ratios) - probs)
        curvatures = self.weights * probs * (1 - probs)
        current = candidates.features.whiten(guard.directions)[0]
        weighted = current * curvatures
        projection = np.linalg.lstsq(weighted @ current.T, weighted @ candidates.values.T)[0]
        squares = candidates.values**2 @ curvatures
        remainders = candidates.values - projection.T @ current
        variances = remainders**2 @ curvatures
        statistics = (remainders @ residuals) ** 2 / (variances + _TINY)
        statistics[variances <= GRAM_RESOLUTION * squares] = 0.0
        best = statistics.argmax()
        is_significant = statistics[best] > SETTINGS.min_score_statistic
        return candidates.directions[best] if is_significant else None

    def generate_simplifications(self, guard: _FittedGuard) -> Iterator[_FittedGuard]:
        """Try the difference of two terms, and then the removal of the weakest term."""
        slopes, term_mask = guard.log_odds.slopes, guard.directions.any(0)
        if len(guard.directions) < 2:
            return
        tolerance = SETTINGS.difference_tolerance * np.abs(slopes).max()
        if term_mask.sum() == 2 and abs(slopes.sum()) < tolerance:
            yield self.fit_directions(np.sign(slopes)[None], guard.log_odds)
        features = self.candidates.features
        standardized = guard.directions / features.scales
        precision = np.linalg.pinv(
            standardized @ features.covariance @ standardized.T, hermitian=True
        )
        contributions = (slopes * features.deviations)[term_mask] ** 2 / (
            precision.diagonal() + _TINY
        )
        term_mask[np.flatnonzero(term_mask)[contributions.argmin()]] = False
        yield self.fit_terms(term_mask, guard.log_odds)

    def select_terms(self, guard: _FittedGuard) -> _FittedGuard:
        """Improve `guard` by stepwise selection."""
        # The objective before the penalty is at most 0, which bounds the gain from another term.
        while guard.objective < -(len(guard.directions) + 1) * self.term_penalty:
            if (addition := self.find_addition(guard)) is None:
                break
            if len(guard.directions):
                trial = self.fit_terms(guard.directions.any(0) | (addition != 0), guard.log_odds)
            else:
                trial = self.fit_directions(addition[None], guard.log_odds)
            # Removing the new term again would only refit `guard`.
            while len(trial.directions) > 2 or trial.objective > guard.objective:
                simpler = self.generate_simplifications(trial)
                better = next((each for each in simpler if each.objective > trial.objective), None)
                if better is None:
                    break
                trial = better
            if trial.objective < guard.objective + 1.0:
                break
            guard = trial
        return guard


class _Split(NamedTuple):
    """A guard for `target`, with the (K,) mixture weights where it does not fire."""

    target: int
    problem: _GuardProblem
    mixture: Array
    constant_objective: float


def _fit_mixture(weights: Array, evidence: Array, mixture: Array) -> Array:
    """Update the (K,) `mixture` by EM, and remove the modes that have no samples."""
    for _ in range(SETTINGS.mixture_iterations):
        counts = mixture * (evidence @ (weights / (mixture @ evidence + _TINY)))
        counts[counts < min(SETTINGS.min_base_count, counts.max())] = 0.0
        mixture = counts / counts.sum() if counts.any() else mixture
    return mixture


class _DecisionList:
    """Builds the guards of one source mode, or of all.

    Parameters
    ----------
    weights : (T,)
        The probability that the list applies at each sample.
    evidence : (K, T)
        The relative likelihood of each target mode.
    mixture : (K,)
        Initial probabilities of the targets, which are zero for a forbidden one.
    """

    def __init__(
        self,
        candidates: GuardCandidates,
        source: int | None,
        weights: Array,
        evidence: Array,
        mixture: Array,
    ) -> None:
        self.candidates, self.source, self.evidence = candidates, source, evidence
        self.weights = weights * candidates.features.regressors[0]
        self.mixture = _fit_mixture(self.weights, evidence, mixture)
        self.term_penalty = candidates.log_sample_count
        self.term_penalty += candidates.compute_selection_penalty(len(mixture))
        self.guards: list[Guard] = []
        while len(self.guards) < 2 * len(mixture) and self._append_guard():
            pass

    def _build_split(self, target: int, mixture: Array) -> _Split:
        log_fired = np.log(self.evidence[target] + _TINY)
        log_passed = np.log(mixture @ self.evidence + _TINY)
        log_constant = np.log(self.mixture @ self.evidence + _TINY)
        problem = _GuardProblem(
            self.candidates, self.weights, log_fired - log_passed, self.term_penalty
        )
        objective = float(self.weights @ (log_constant - np.maximum(log_fired, log_passed)))
        if mixture[target] == 0:  # the guard replaces a parameter of the base matrix
            objective -= self.candidates.log_sample_count / 2
        return _Split(target, problem, mixture, objective)

    def _fit_exclusive(self, split: _Split, scan: tuple[float, Array, LogOdds]) -> _FittedGuard:
        """Fit a guard that is the only way into its target."""
        scan_objective, direction, log_odds = scan
        if scan_objective > split.constant_objective:
            return split.problem.select_terms(split.problem.fit_directions(direction, log_odds))
        share = self.mixture[split.target]
        constant = LogOdds(np.zeros(direction.shape[1]), math.log(share / (1 - share)))
        guard = _FittedGuard(direction[:0], constant, split.constant_objective)
        return split.problem.select_terms(guard)

    def _fit_inclusive(self, target: int, min_gain: float) -> tuple[_Split, _FittedGuard] | None:
        """Fit a guard on a region that holds only `target`, which also occurs elsewhere."""
        _, direction, log_odds = self._build_split(target, self.mixture).problem.scan_thresholds()
        is_passed = log_odds.evaluate(self.candidates.features) <= 0
        mixture = _fit_mixture(self.weights * is_passed, self.evidence, self.mixture)
        split = self._build_split(target, mixture)
        scan_objective, direction, log_odds = split.problem.scan_thresholds()
        if scan_objective - split.constant_objective < min_gain + self.term_penalty:
            return None
        return split, split.problem.select_terms(split.problem.fit_directions(direction, log_odds))

    def _list_targets(self) -> list[int]:
        counts = self.mixture * self.weights.sum()
        targets = [k for k in counts.argsort().tolist() if counts[k] >= SETTINGS.min_firing_count]
        if np.count_nonzero(counts) < 2:
            return []
        return [target for target in targets if target != self.source]

    def _find_guard(self) -> tuple[_Split, _FittedGuard] | None:
        """Return the guard that explains the largest fraction of its outcome, if any pays."""
        splits = []
        for target in self._list_targets():
            others = self.mixture * (np.arange(len(self.mixture)) != target)
            splits.append(self._build_split(target, others / others.sum()))
        scans = [(each, each.problem.scan_thresholds()) for each in splits]
        scans.sort(key=lambda pair: round(pair[1][0] / pair[0].constant_objective, 6))
        best, best_fraction, exclusive = None, 0.0, None
        for split, scan in scans:
            # Of two modes, a guard for one is the negation of the guard for the other.
            if exclusive is None or np.count_nonzero(self.mixture) > 2:
                exclusive = split, self._fit_exclusive(split, scan)
            split_target, (split, guard) = split.target, exclusive
            gain = guard.objective - split.constant_objective
            entropy = -split.constant_objective
            fraction = (gain + len(guard.directions) * self.term_penalty) / entropy
            if fraction < SETTINGS.sufficient_explained_fraction and (
                inclusive := self._fit_inclusive(split_target, max(gain, 0.0))
            ):
                inclusive_gain = inclusive[1].objective - inclusive[0].constant_objective
                if inclusive_gain > gain:
                    (split, guard), gain = inclusive, inclusive_gain
                    fraction = (gain + len(guard.directions) * self.term_penalty) / entropy
            if gain > 0 and fraction > best_fraction:
                best, best_fraction = (split, guard), fraction
            if best_fraction >= SETTINGS.sufficient_explained_fraction:
                break
        return best

    def _append_guard(self) -> bool:
        if (best := self._find_guard()) is None:
            return False
        (split, guard), candidates = best, self.candidates
        indices = np.flatnonzero(guard.directions.any(0)).tolist()
        terms = {candidates.names[index]: index for index in indices}
        log_odds = guard.log_odds
        self.guards.append(log_odds.to_guard(self.source, split.target, terms, candidates.features))
        logits = log_odds.evaluate(candidates.features) + split.problem.log_ratios
        self.weights = self.weights * expit(-logits)
        self.mixture = _fit_mixture(self.weights, self.evidence, split.mixture)
        return True


class GuardSelection(NamedTuple):
    """Guarded transitions, with their (K, T) smoothed probabilities and penalized likelihood."""

    transitions: GuardedTransitions
    probs: Array
    log_likelihood: float
    penalty: float

    @property
    def objective(self) -> float:
        return self.log_likelihood - self.penalty


def select_guards(
    candidates: GuardCandidates, log_likelihoods: Array, constant: TransitionModel
) -> GuardSelection | None:
    """Return the best guards, or None if none pays its penalty over constant transitions.

    Parameters
    ----------
    candidates : GuardCandidates
    log_likelihoods : (K, T)
        Of each sample in each mode; minus infinity where a label excludes the mode.
    constant : ConstantTransitions
        An estimate for these data. The result keeps its constraints.
    """
    offsets, allowed = candidates.offsets, constant.constraints.allowed
    probs, counts, log_likelihood = constant.build_chain().run_forward_backward(
        log_likelihoods.copy(), offsets
    )
    best, best_objective = None, log_likelihood - candidates.compute_penalty(constant, counts[0])

    def evaluate_guards(guards: list[Guard], base: Array) -> GuardSelection:
        transitions = GuardedTransitions.from_guards(guards, base, constant.initial_probs)
        transitions = replace(transitions, constraints=constant.constraints)
        transitions = transitions.marginalize_features(counts[0])
        return _fit_base_matrix(candidates, log_likelihoods, transitions)

    def evaluate_form(guards: list[Guard], base: Array) -> None:
        nonlocal best, best_objective
        if not guards:
            return
        trial = evaluate_guards(guards, base)
        # A list is built from approximate evidence, so the likelihood confirms each repeated edge.
        for guard in reversed(guards):
            others = [each for each in trial.transitions.rules if each is not guard]
            if any((each.source, each.target) == (guard.source, guard.target) for each in others):
                trial = max(trial, evaluate_guards(others, base), key=lambda each: each.objective)
        if trial.objective > best_objective:
            best, best_objective = trial, trial.objective

    if allowed.all():
        evidence = np.exp(log_likelihoods - log_likelihoods.max(0))
        partition = _DecisionList(candidates, None, np.ones(offsets[-1]), evidence, probs.mean(1))
        evaluate_form(partition.guards, np.tile(partition.mixture, (len(allowed), 1)))
    posterior = ConstantPosterior.from_smoothed(constant, log_likelihoods, probs, offsets)
    sources = np.flatnonzero(screen_sources(candidates, posterior)).tolist()
    base, guards, source_probs = constant.transition.copy(), [], posterior.compute_source_probs()
    for source in sources:
        edges = _DecisionList(
            candidates, source, source_probs[source], posterior.evidence, base[source]
        )
        if edges.guards:
            guards += edges.guards
            base[source] = edges.mixture
    evaluate_form(guards, base)
    return best


def _fit_base_matrix(
    candidates: GuardCandidates, log_likelihoods: Array, transitions: GuardedTransitions
) -> GuardSelection:
    """Run a few EM iterations on the base matrix, if it has free entries, and evaluate it."""
    features, offsets = candidates.select_features(transitions.feature_names), candidates.offsets
    base = replace(transitions.constraints, allowed=transitions.transition > 0)
    is_free = base.allowed.sum() > base.n_modes
    for remaining in reversed(range(SETTINGS.base_iterations if is_free else 1)):
        chain = transitions.build_chain(features.values)
        probs, counts, log_likelihood = chain.run_forward_backward(log_likelihoods.copy(), offsets)
        base_counts = np.zeros(base.allowed.shape)
        if is_free:
            statistics = TransitionStatistics.from_posterior(probs, counts, offsets)
            base_counts = transitions.count_transitions(statistics, features)
        if remaining:
            transitions = replace(transitions, transition=base.normalize_counts(base_counts))
    penalty = candidates.compute_penalty(transitions, base_counts)
    return GuardSelection(transitions, probs, log_likelihood, penalty)
