"""Parameter draws from a Laplace approximation, for any model family.

With the per-sample scores s[t] = grad log p(y[t] | y[0..t-1]), from finite differences of the
filter, the information is H = sum(s[t] s[t]'). The draws are N(0, c V), in antithetic pairs, where
V is the inverse of H, or the sandwich estimate if the innovations are autocorrelated.

The likelihood is far from quadratic along weakly identified directions, such as a change of the
state basis. As in the Levenberg-Marquardt method, these get the least damping with which the
log-likelihood of the draws falls about as H predicts. A principal axis along which it still falls
faster, as at nearly separable transition weights, is shortened.
"""

import math
from itertools import islice

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.random import create_generator
from switchid.core.types import Array
from switchid.fitting.covariance import compute_sandwich_covariance
from switchid.fitting.predictions import predict_samples
from switchid.fitting.uncertainty.settings import ENSEMBLE_SETTINGS as SETTINGS
from switchid.model.base import Model


class _LikelihoodSurface:
    """The log-likelihood near `model`, in coordinates whose information has a unit diagonal.

    Attributes
    ----------
    scales : (d,)
        The length of each unit in the model's coordinates; zero if the data do not depend on it.
    scores : (samples, d)
        Of the first samples, scaled so that their outer products stand for all samples.
    information : (d, d)
    """

    def __init__(self, model: Model, dataset: Dataset, seed: int) -> None:
        self.space, self.dataset, self.seed = model.build_parameter_space(), dataset, seed
        size, total = len(self.space.is_logarithmic), len(dataset.y)
        self.count = min(total, max(SETTINGS.score_budget // size, SETTINGS.min_score_samples))
        self.reference = predict_samples(model, dataset, seed).log_likelihoods
        scales, scores = zip(*map(self._differentiate_coordinate, range(size)))
        self.scales = np.array(scales) * math.sqrt(self.count / total)
        self.scores = np.column_stack(scores)
        self.information = self.scores.T @ self.scores
        # What the scores lack of a unit diagonal is the prior, or curvature that they do not show.
        np.fill_diagonal(self.information, 1.0)

    def _compute_changes(self, coordinates: Array, count: int) -> Array:
        """Return the change of each of the first log-likelihoods; -inf for an invalid model."""
        try:
            with np.errstate(all="ignore"):
                model = self.space.build_model(coordinates)
                changes = predict_samples(model, self.dataset, self.seed, count).log_likelihoods
                changes = changes - self.reference[:count]
        except ValueError:  # includes InputError, and the argument checks of torch.distributions
            return np.full(count, -np.inf)
        return np.where(np.isfinite(changes), changes, -np.inf)

    def _differentiate_coordinate(self, index: int) -> tuple[float, Array]:
        """Return the coordinate's standard error given the others, and the scores per that unit."""
        direction = (np.arange(len(self.space.is_logarithmic)) == index).astype(float)
        is_logarithmic = self.space.is_logarithmic[index]
        prior_information = SETTINGS.logarithmic_prior_std**-2 if is_logarithmic else 0.0
        # The unit of a coordinate is unknown, so adapt the step until its effect is measurable.
        step = target = SETTINGS.difference_step
        for _ in range(SETTINGS.max_halving_count):
            changes = self._compute_changes(step * direction, self.count)
            effect = math.sqrt(changes @ changes + prior_information * step**2)
            if 1e-2 < effect / target < 1e3:
                break
            step *= np.clip(target / effect, target, 1 / target) if effect else 1 / target
        else:
            return 0.0, np.zeros(self.count)
        # Scores of one sign mean that a constraint holds the estimate, such as a variance floor.
        if abs(changes.sum()) > SETTINGS.max_score_imbalance * np.abs(changes).sum():
            return 0.0, np.zeros(self.count)
        # The scores vanish in a mode without noise, where only a full step shows the curvature.
        scale = step / effect
        for _ in range(SETTINGS.max_halving_count):
            decrease = -self._compute_changes(scale * direction, self.count).sum()
            excess = decrease + changes.sum() * scale / step
            if excess <= SETTINGS.max_decrease_ratio / 2 + SETTINGS.decrease_tolerance:
                return scale, changes * scale / step
            scale /= np.clip(math.sqrt(2 * excess), 2, 1e3)
        return 0.0, np.zeros(self.count)

    def is_quadratic(self, point: Array, count: int | None = None) -> bool:
        """Whether the log-likelihood at `point` is about as high as predicted.

        It is evaluated on the first `count` samples, by default on all.
        """
        count = count or len(self.dataset.y)
        # The gradient is not zero at an estimate that has priors, labels or constraints.
        slope = abs(self.scores.sum(0) @ point)
        predicted = slope + point @ self.information @ point / 2
        tolerance = SETTINGS.decrease_tolerance + SETTINGS.particle_noise * math.sqrt(count / 1000)
        decrease = -self._compute_changes(self.scales * point, count).sum()
        return bool(decrease <= SETTINGS.max_decrease_ratio * predicted + tolerance)


def draw_parameters(model: Model, dataset: Dataset, is_correlated: bool, seed: int) -> Array:
    """Draw (members, d) coordinates of `Model.build_parameter_space`.

    Parameters
    ----------
    model : Model
    dataset : Dataset
        The training data.
    is_correlated : bool
        Whether the innovations are autocorrelated.
    seed : int
    """
    generator = create_generator(seed, "parameter_draws")
    surface = _LikelihoodSurface(model, dataset, seed)
    size = len(surface.scales)
    root = _find_covariance_root(surface, generator)
    if is_correlated and (surface.scores @ root).any():
        # In these coordinates the sandwich estimate is a matrix of variance ratios.
        scores = (surface.scores - surface.scores.mean(0)) @ root
        ratios, vectors = np.linalg.eigh(compute_sandwich_covariance(np.eye(size), scores))
        root = _shorten_axes(surface, root @ vectors * np.sqrt(ratios.clip(min=1)))
    root *= math.sqrt(SETTINGS.covariance_inflation)
    member_count = 2 * math.ceil(SETTINGS.members_per_parameter_ratio * size / len(dataset.y) / 2)
    member_count = min(max(member_count, SETTINGS.min_member_count), SETTINGS.max_member_count)
    # Orthogonal blocks cover the directions more evenly than independent draws.
    pair_count = SETTINGS.max_attempts_per_member * member_count // 2
    blocks = generator.standard_normal((math.ceil(pair_count / size), size, size))
    normal = np.linalg.qr(blocks).Q.mT * np.linalg.norm(blocks, axis=1)[..., None]
    points = (sign * root @ z for z in normal.reshape(-1, size)[:pair_count] for sign in (1, -1))
    was_stable = _find_stable_modes(model)
    candidates = (surface.scales * _shorten_step(surface, point) for point in points)
    accepted = (
        draw
        for draw in candidates
        if (_find_stable_modes(surface.space.build_model(draw)) >= was_stable).all()
    )
    return np.array(list(islice(accepted, member_count))).reshape(-1, size)


def _find_covariance_root(surface: _LikelihoodSurface, generator: np.random.Generator) -> Array:
    """Return the (d, d) root of the least damped inverse information whose draws are quadratic."""
    values, vectors = np.linalg.eigh(surface.information)
    values = values.clip(min=0)
    trials = generator.standard_normal((SETTINGS.trial_count, len(values)))
    for damping in SETTINGS.damping_values:
        root = vectors * np.sqrt(values) / (values + damping)
        failures = (z for z in trials if not surface.is_quadratic(root @ z))
        if len(list(islice(failures, 2))) < 2:
            break
    return _shorten_axes(surface, root)


def _shorten_axes(surface: _LikelihoodSurface, root: Array) -> Array:
    """Halve each column until the likelihood is quadratic along it, on both sides."""
    root = root.copy()
    for axis in root.T:
        for _ in range(SETTINGS.max_halving_count):
            ends = (sign * SETTINGS.axis_length * axis for sign in (1, -1))
            if all(surface.is_quadratic(end, surface.count) for end in ends):
                break
            axis /= 2
    return root


def _shorten_step(surface: _LikelihoodSurface, point: Array) -> Array:
    for _ in range(SETTINGS.max_halving_count):
        if surface.is_quadratic(point):
            return point
        point = point / 2
    return np.zeros_like(point)


def _find_stable_modes(model: Model) -> Array:
    """Return (K,) whether each mode is linear and stable. One unstable draw would dominate."""
    try:
        return np.array([bool((poles.abs() < 1).all()) for poles in model.poles()])
    except InputError:
        return np.zeros(model.n_modes, bool)
