"""Transitions that depend on features x of the signals, by multinomial logistic regression::

    p(s[t] = j | s[t-1] = i) = softmax_j(log(transition[i]) + weights[i] @ (x[t] - centers))

The M-step takes damped Newton steps for each source mode, under a weak Gaussian prior on the root
mean square of each logit over the samples (Zellner's g-prior). That prior does not penalize the
large weights with which two nearly collinear lags form their difference.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_softmax

from switchid.core.types import Array
from switchid.transitions.base import TransitionModel
from switchid.transitions.chain import compute_log
from switchid.transitions.feature_dependent import FeatureDependentTransitions
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guard import Guard, GuardList
from switchid.transitions.statistics import TransitionStatistics

# A larger logit would underflow in a matrix of probabilities.
_MAX_LOGIT = 300.0


@dataclass(frozen=True)
class LogisticSettings:
    """The M-step of logistic transitions."""

    # Of a logit. Separable data would drive the weights to infinity; this prior stops them at a
    # threshold far narrower than the feature's range.
    prior_deviation: float = 50.0
    # Added to the features' correlation matrix, so that the prior also bounds dependent features.
    correlation_ridge: float = 1e-10
    newton_steps: int = 2
    step_sizes: tuple[float, ...] = (1.0, 0.5, 0.1, 0.01)
    # Samples with less probability of the source mode are left out of its regression.
    min_sample_weight: float = 1e-10


SETTINGS = LogisticSettings()


@dataclass(frozen=True)
class LogisticTransitions(FeatureDependentTransitions):
    """A multinomial logistic regression for each source mode.

    Attributes
    ----------
    weights : (K, K, F)
    centers : (F,)
    prior_mean : (K, K, 1 + F) or None
        The mean of the prior on `compute_logits`. None means zero.
    """

    weights: Array
    centers: Array
    prior_mean: Array | None = None

    @classmethod
    def from_model(
        cls, model: TransitionModel, feature_names: tuple[str, ...], centers: Array
    ) -> Self:
        """Start from `model`, with the weights that it has for these features and zero otherwise.

        A feature of `model` that is not in `feature_names` is held at its center.
        """
        weights = np.zeros((*model.transition.shape, len(feature_names)))
        centers = centers.copy()
        marginal_transition: Array | None = model.transition
        if isinstance(model, LogisticTransitions):
            marginal_transition = model.marginal_transition
            for source, name in enumerate(model.feature_names):
                if name in feature_names:
                    target = feature_names.index(name)
                    weights[..., target] = model.weights[..., source]
                    centers[target] = model.centers[source]
        base = model.transition, model.initial_probs, model.constraints
        return cls(*base, feature_names, weights, centers, marginal_transition=marginal_transition)

    @property
    def parameter_count(self) -> int:
        free_logit_count = int(self.constraints.allowed.sum()) - self.n_modes
        return super().parameter_count + free_logit_count * len(self.feature_names)

    @property
    def guards(self) -> GuardList:
        """The rules for when each transition is more probable than staying in its source mode.

        For a mode that cannot follow itself, its first allowed target takes the place of staying.
        """
        guards = GuardList()
        for source, allowed in enumerate(self.support):
            reference = source if allowed[source] else int(allowed.argmax())
            for target in np.flatnonzero(allowed).tolist():
                weights = self.weights[source, target] - self.weights[source, reference]
                if weights.any():
                    logits = np.log(self.transition[source, [target, reference]])
                    intercept = logits[0] - logits[1] - weights @ self.centers
                    by_term = {name: w for name, w in zip(self.feature_names, weights) if w}
                    guards.append(Guard.from_logit(source, target, by_term, intercept))
        return guards

    def compute_observed_log_transition(self, features: Array) -> Array:
        # Time is the last axis while normalizing, since NumPy is slow along a short last axis.
        centered = features - self.centers[:, None]
        logits = compute_log(self.transition)[..., None] + self.weights @ centered
        return np.ascontiguousarray(log_softmax(logits, axis=1).transpose(2, 0, 1))

    def _get_prior_mean(self, source: int) -> Array | float:
        """Return the prior mean of the allowed logits of `source`, centered over the targets."""
        if self.prior_mean is None:
            return 0.0
        row = self.prior_mean[source, self.constraints.allowed[source]]
        return row - row.mean(0)

    def maximize(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Self:
        assert features is not None
        logits, precision = self.compute_logits(features), _compute_prior_precision(features)
        for source, allowed in enumerate(self.constraints.allowed):
            counts = statistics.counts[:, source].T
            is_used = counts.sum(0) * features.regressors[0] > SETTINGS.min_sample_weight
            counts, regressors = counts[allowed][:, is_used], features.regressors[:, is_used]
            for _ in range(SETTINGS.newton_steps):
                logits[source, allowed] = _take_newton_step(
                    logits[source, allowed],
                    counts,
                    regressors,
                    self._get_prior_mean(source),
                    precision,
                )
        initial_probs = self.constraints.estimate_initial_probs(statistics.initial_counts)
        return replace(self.replace_logits(logits, features), initial_probs=initial_probs)

    def compute_log_prior(self, features: TransitionFeatures | None = None) -> float:
        assert features is not None
        logits, precision = self.compute_logits(features), _compute_prior_precision(features)
        rows = (row[allowed] for row, allowed in zip(logits, self.constraints.allowed))
        return sum(
            _compute_log_prior(row - row.mean(0) - self._get_prior_mean(source), precision)
            for source, row in enumerate(rows)
        )

    def compute_logits(self, features: TransitionFeatures | None = None) -> Array:
        assert features is not None
        intercepts = compute_log(self.transition) + self.weights @ (features.centers - self.centers)
        slopes = self.weights * features.deviations
        return np.concatenate((intercepts[..., None], slopes), axis=-1)

    def replace_logits(self, logits: Array, features: TransitionFeatures | None = None) -> Self:
        """Invert `compute_logits`, with each mode's most probable transition as the reference."""
        assert features is not None
        reference = logits[np.arange(self.n_modes), logits[..., 0].argmax(1), None, 1:]
        weights = (logits[..., 1:] - reference) / features.scales
        return replace(
            self,
            transition=_convert_to_probabilities(logits[..., 0]),
            weights=np.where(np.isfinite(logits[..., :1]), weights, 0.0),
            centers=features.centers,
        )

    def compute_score(
        self, statistics: TransitionStatistics, features: TransitionFeatures | None = None
    ) -> Array:
        assert features is not None
        regressors, logits = features.regressors, self.compute_logits(features)
        residuals = (
            _compute_residuals(counts.T, _compute_log_probs(row, regressors))
            for counts, row in zip(statistics.counts.swapaxes(0, 1), logits)
        )
        return np.stack([each @ regressors.T for each in residuals])

    def permute_modes(self, order: Array) -> Self:
        indices = np.ix_(order, order)
        return replace(
            super().permute_modes(order),
            weights=self.weights[indices],
            prior_mean=None if self.prior_mean is None else self.prior_mean[indices],
        )

    def remove_centers(self) -> Self:
        """Fold the centers into `transition`, unless its probabilities would underflow."""
        logits = compute_log(self.transition) - self.weights @ self.centers
        if log_softmax(logits, axis=1)[self.transition > 0].min() < -_MAX_LOGIT:
            return self
        transition = _convert_to_probabilities(logits)
        return replace(self, transition=transition, centers=np.zeros_like(self.centers))

    def to_fields(self) -> dict[str, Any]:
        fields = super().to_fields()
        fields["switch_weights"] = dict(zip(self.feature_names, np.moveaxis(self.weights, 2, 0)))
        centers = zip(self.feature_names, self.centers.tolist())
        if nonzero_centers := {name: center for name, center in centers if center}:
            fields["switch_centres"] = nonzero_centers
        return fields


def _convert_to_probabilities(logits: Array) -> Array:
    """Return the row-wise softmax, in which only a logit of minus infinity gives zero."""
    lower_bound = np.where(np.isfinite(logits), -2 * _MAX_LOGIT, -np.inf)
    return np.exp(np.maximum(log_softmax(logits, axis=1), lower_bound))


def _compute_log_probs(logits: Array, regressors: Array) -> Array:
    return log_softmax(logits[:, :1] + logits[:, 1:] @ regressors[1:], axis=0)


def _compute_residuals(counts: Array, log_probs: Array) -> Array:
    return counts - counts.sum(0) * np.exp(log_probs)


def _compute_prior_precision(features: TransitionFeatures) -> Array:
    """Return the (1 + F, 1 + F) precision of one transition's logits."""
    correlation = features.covariance / np.outer(features.scales, features.scales)
    correlation += SETTINGS.correlation_ridge * np.eye(len(correlation))
    return block_diag(1.0, correlation) / SETTINGS.prior_deviation**2


def _compute_log_prior(logits: Array, precision: Array) -> float:
    return -float(np.vdot(logits @ precision, logits)) / 2


def _take_newton_step(
    logits: Array, counts: Array, regressors: Array, prior_mean: Array | float, precision: Array
) -> Array:
    """Improve one source mode's (targets, 1 + F) logits for its (targets, T) counts."""

    def compute_objective(trial: Array) -> float:
        log_likelihood = np.vdot(counts, _compute_log_probs(trial, regressors))
        return float(log_likelihood) + _compute_log_prior(trial - prior_mean, precision)

    logits = logits - logits.mean(0)
    log_probs = _compute_log_probs(logits, regressors)
    probs, totals = np.exp(log_probs), counts.sum(0)
    gradient = (
        _compute_residuals(counts, log_probs) @ regressors.T - (logits - prior_mean) @ precision
    )
    blocks = [
        [(regressors * (totals * p * ((i == j) - q))) @ regressors.T for j, q in enumerate(probs)]
        for i, p in enumerate(probs)
    ]
    information = np.block(blocks) + np.kron(np.eye(len(logits)), precision)
    step = np.linalg.solve(information, gradient.ravel()).reshape(logits.shape)
    objective = compute_objective(logits)
    trials = (logits + step_size * step for step_size in SETTINGS.step_sizes)
    return next((trial for trial in trials if compute_objective(trial) >= objective), logits)
