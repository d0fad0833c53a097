"""Damped Fisher scoring: Newton's method with the Fisher information F in place of the Hessian.

With gradient g, the step solves::

    (M + damping * diag(M)) step = g,    M = F + diag(regularization)

Damping each coordinate in proportion to its own curvature (Marquardt, 1963) makes the step
independent of the parameters' units. The damping adapts to the ratio of the actual increase of the
objective to the predicted one, ``step @ g - step @ F @ step / 2``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from torch import Tensor

from switchid.core.types import Array

# Of one batched backward pass, which bounds its memory.
_DIRECTION_BATCH_SIZE = 64


@dataclass(frozen=True)
class FisherScoringSettings:
    """The settings of the M-step. Increases of the objective are in nats."""

    # A long first step may reach the basin of another local maximum.
    initial_damping: float = 1.0
    # Nearly an undamped step, which still ignores unidentified directions.
    low_damping: float = 1e-4
    # Low enough to separate an intercept from a slope at a mean of 1e6 standard deviations.
    min_damping: float = 1e-13
    max_damping: float = 1e16
    # A smaller increase is below the rounding error of a long sum.
    min_increase: float = 1e-8
    # If only the damping keeps the predicted increase below this, it is cut by `damping_reset`.
    small_increase: float = 1e-2
    damping_reset: float = 1e3
    # The quadratic model is accurate if actual over predicted increase is within this of 1.
    ratio_tolerance: float = 0.5
    # A step that is longer than predicted is doubled while its increase grows by this factor.
    min_doubling_ratio: float = 1.1
    max_doublings: int = 30
    # The approximate bound on the step of a logarithm or a logit.
    max_constrained_step: float = 2.0
    # Added to the information of logarithms and logits. It tends to 0 at the boundary of the
    # constraint, where the step would be unbounded and sampling noise would be a random walk.
    regularization: float = 1e-3
    sampled_regularization: float = 5.0
    # The information costs about one gradient per parameter, so it serves this many M-steps.
    information_uses: int = 10
    # It is recomputed after an increase above this plus one per parameter.
    large_increase: float = 5.0
    # Parameters are also updated one by one if damping costs more than this factor of increase.
    blockwise_ratio: float = 10.0


SETTINGS = FisherScoringSettings()


class QuadraticModel(NamedTuple):
    """A local model of the objective.

    Attributes
    ----------
    gradient : (d,)
    information : (d, d)
        Positive semidefinite.
    regularization : (d,)
        Positive for logarithms and logits. It shortens a step, and does not enter the prediction.
    step_size : float
        The fraction of the step to take, below 1 under stochastic approximation.
    """

    gradient: Array
    information: Array
    regularization: Array
    step_size: float = 1.0

    def select_coordinates(self, indices: Array) -> QuadraticModel:
        """Return the model in which only the coordinates `indices` may change."""
        mask = np.isin(np.arange(len(self.gradient)), indices)
        information = self.information * mask * mask[:, None]
        return self._replace(gradient=self.gradient * mask, information=information)

    def compute_step(self, damping: float) -> tuple[Array, float]:
        """Return the (d,) step and its predicted increase, which is NaN if there is no step."""
        bound = (self.regularization > 0) * abs(self.gradient) / SETTINGS.max_constrained_step
        matrix = self.information + np.diag(bound + self.regularization)
        scales = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), np.inf))
        scaled = matrix / scales / scales[:, None]
        np.fill_diagonal(scaled, 1 + damping)
        try:
            factor = cho_factor(scaled, check_finite=False)
        except LinAlgError:
            return self.gradient, np.nan
        solution = cho_solve(factor, self.gradient / scales, check_finite=False)
        step = self.step_size * solution / scales
        return step, float(step @ (self.gradient - self.information @ step / 2))

    def predict_increase(self, damping: float) -> float:
        return self.compute_step(damping)[1]


class StepResult[Point](NamedTuple):
    """The result of `find_step`.

    Attributes
    ----------
    point : Point or None
        None if no step increased the objective.
    increase : float
    damping : float
        For the next step.
    is_model_accurate : bool
        Whether the increase was as predicted, so that the information may be used again.
    """

    point: Point | None
    increase: float
    damping: float
    is_model_accurate: bool


def find_step[Point](
    model: QuadraticModel,
    try_step: Callable[[Array], tuple[Point | None, float]],
    damping: float,
    *,
    retry: bool = True,
) -> StepResult[Point]:
    """Find one step that increases the objective.

    Parameters
    ----------
    try_step : callable
        From a (d,) step to the new point and the increase of the objective, NaN if undefined.
    retry : bool
        Whether to raise `damping` after a failure. Otherwise the caller can update `model` first.
    """
    step, predicted = model.compute_step(damping)
    min_damping = SETTINGS.min_damping
    is_small = damping > min_damping and predicted < SETTINGS.small_increase
    if is_small and model.predict_increase(min_damping) > SETTINGS.small_increase:
        damping = max(damping / SETTINGS.damping_reset, min_damping)
        step, predicted = model.compute_step(damping)
    while damping < SETTINGS.max_damping and not predicted < SETTINGS.min_increase:
        point, increase = try_step(step) if np.isfinite(predicted) else (None, np.nan)
        if increase > 0:
            ratio, tolerance = increase / predicted, SETTINGS.ratio_tolerance
            if ratio > 1 + tolerance and model.step_size == 1:
                point, increase = _extend_step(try_step, point, step, increase)
            damping *= 0.1 if ratio > 0.5 else 1.0 if ratio > 0.25 else 4.0
            return StepResult(
                point, increase, max(damping, min_damping), abs(ratio - 1) < tolerance
            )
        if not retry:
            break
        damping *= 100.0 if damping < SETTINGS.low_damping else 10.0
        step, predicted = model.compute_step(damping)
    return StepResult(None, 0.0, min(damping, SETTINGS.low_damping), False)


def _extend_step[Point](
    try_step: Callable[[Array], tuple[Point | None, float]],
    point: Point | None,
    step: Array,
    increase: float,
) -> tuple[Point | None, float]:
    """Double `step` where the objective is flatter than its model, as in a heavy tail."""
    for _ in range(SETTINGS.max_doublings):
        step = 2 * step
        candidate, candidate_increase = try_step(step)
        if not candidate_increase > SETTINGS.min_doubling_ratio * increase:
            break
        point, increase = candidate, candidate_increase
    return point, increase


def compute_principal_axes(information: Array) -> tuple[Array, Array]:
    """Diagonalize a (d, d) information matrix.

    Returns
    -------
    axes : (d, d)
        Columns of unit curvature, except the null ones.
    is_null : (d,) bool
        The columns whose curvature is zero to rounding.
    """
    scales = np.sqrt(np.where(information.diagonal() > 0, information.diagonal(), 1.0))
    values, vectors = np.linalg.eigh(information / scales / scales[:, None])
    is_null = values < SETTINGS.min_damping * len(values)
    return vectors / scales[:, None] / np.sqrt(np.where(is_null, 1.0, values)), is_null


def differentiate_scalar(value: Tensor, leaf: Tensor) -> Array:
    """Return the gradient of `value` with respect to the (d,) `leaf`, and retain the graph."""
    if not value.requires_grad:
        return np.zeros(len(leaf))
    (gradient,) = torch.autograd.grad(value, leaf, retain_graph=True, materialize_grads=True)
    return gradient.cpu().numpy()


def differentiate_vector(values: Tensor, leaf: Tensor) -> Tensor | None:
    """Return the (d, N) derivatives of the (N,) `values`, in d backward passes and not N.

    A vector-Jacobian product is linear in the vector, so its own backward pass is a
    Jacobian-vector product. The result is None if an operation has no double backward.
    """
    if not values.requires_grad:
        return leaf.new_zeros(len(leaf), len(values))
    vector = torch.linspace(1, 2, len(values)).to(values).requires_grad_()
    try:
        (product,) = torch.autograd.grad(values, leaf, vector, create_graph=True)
        directions = torch.eye(len(leaf)).to(leaf).split(_DIRECTION_BATCH_SIZE)
        jacobian = torch.cat(
            [
                torch.autograd.grad(product, vector, batch, True, is_grads_batched=True)[0]
                for batch in directions
            ]
        )
    except RuntimeError:
        return None
    # A custom function whose backward pass is not differentiable drops terms without an error.
    error, magnitude = (jacobian @ vector - product).abs(), jacobian.abs()
    is_consistent = (error <= 1e-6 * (magnitude @ vector + magnitude.max() * 1e-6)).all()
    return jacobian if is_consistent else None
