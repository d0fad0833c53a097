"""Standard errors of the parameters of a user's model.

With an exact E-step, the observed information is the derivative of the exact gradient. With
sampled modes s, it follows from the identity of Louis (1982)::

    I = E[-Hessian of log p(y, s)] - Cov[gradient of log p(y, s)]

With priors, the errors describe the posterior near its mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.dataset import Dataset
from switchid.core.limits import MAX_PARAMETERS_WITH_ERRORS
from switchid.core.random import create_generator
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.custom.fisher_scoring import compute_principal_axes, differentiate_scalar
from switchid.custom.problem import CustomProblem, CustomStatistics, ParameterPoint, ProblemContext
from switchid.fitting.covariance import (
    LocalLikelihood,
    ParameterCovariance,
    StandardErrors,
    estimate_covariance,
)
from switchid.fitting.whiteness import compute_innovations, run_whiteness_test


@dataclass(frozen=True)
class InformationSettings:
    """The settings of the observed information."""

    # Paths are sampled in batches until the information has this relative error.
    relative_error: float = 0.08
    batch_size: int = 48
    # Limits on the number of paths, and on their total length.
    max_path_count: int = 3000
    max_sample_count: int = 4_000_000
    # Sweeps of the particle filter that are discarded.
    burn_in: int = 10
    # The Hessian varies little between paths, so it is averaged over a few.
    hessian_path_count: int = 8
    # A logarithm or a logit with less information is at the boundary of its constraint, as for a
    # transition whose expected count is below this.
    min_constrained_information: float = 0.1


SETTINGS = InformationSettings()


class LocalAxes(NamedTuple):
    """Directions in the unconstrained parameters, as columns.

    Attributes
    ----------
    identified : (d, m)
        Each is about one standard error long. Differences along the parameters themselves could
        not separate an intercept from a slope when the signals have a large mean.
    unidentified : (d, d - m)
    emission_size : int
        The first `emission_size` identified directions belong to the emissions.
    """

    identified: Array
    unidentified: Array
    emission_size: int


class _Gradient(NamedTuple):
    """The gradient whose derivative, less `missing_information`, is the observed information."""

    statistics: list[CustomStatistics]
    compute_gradient: Callable[[ParameterPoint], Array]
    missing_information: Array | None = None


@torch.inference_mode(False)
@torch.enable_grad()
def compute_standard_errors(
    problem_type: type[CustomProblem],
    context: ProblemContext,
    dataset: Dataset,
    vector: Array,
    seed: int,
) -> StandardErrors | None:
    """Return the errors of the (d,) unconstrained estimate `vector`, or None if d is too large."""
    if len(vector) > MAX_PARAMETERS_WITH_ERRORS:
        return None
    problem = problem_type(context, dataset, create_generator(seed, "standard_errors"))
    point = problem.evaluate_point(vector)
    covariance, axes = estimate_parameter_covariance(problem, point, seed)
    jacobian = to_array(problem.compute_jacobian(_flatten_values, point)).T
    return covariance.build_standard_errors(
        jacobian @ axes.identified, partial(_unflatten_values, point), jacobian @ axes.unidentified
    )


def estimate_parameter_covariance(
    problem: CustomProblem, point: ParameterPoint, seed: int
) -> tuple[ParameterCovariance, LocalAxes]:
    """Return the covariance of x, where the estimate is ``point.vector + axes.identified @ x``."""
    statistics = _advance_paths(problem, point)
    axes = _find_local_axes(problem, statistics, point)
    basis, emission_basis = axes.identified, axes.identified[:, : axes.emission_size]
    if problem.is_exact:
        gradient = _build_exact_gradient(problem, statistics, point)
    else:
        gradient = _build_sampled_gradient(problem, statistics, point, basis)

    def compute_gradient(coordinates: Array) -> Array:
        shifted = problem.evaluate_point(point.vector + basis @ coordinates)
        return gradient.compute_gradient(shifted) @ basis

    def compute_sample_scores() -> Array:
        scores = (problem.compute_emission_scores(each, point) for each in gradient.statistics)
        return np.mean([each @ emission_basis for each in scores], axis=0)

    likelihood = LocalLikelihood(
        basis.shape[1],
        axes.emission_size,
        compute_gradient,
        compute_sample_scores,
        gradient.missing_information,
        lambda: emission_basis.T @ problem.compute_prior_information(point) @ emission_basis,
    )
    innovations = compute_innovations(problem.build_model(point), problem.dataset, seed)
    return estimate_covariance(likelihood, run_whiteness_test(innovations)), axes


def _advance_paths(
    problem: CustomProblem, point: ParameterPoint, count: int = 1
) -> CustomStatistics:
    """Run `count` E-steps at `point`, each from the modes of the previous one."""
    for _ in range(count):
        statistics = problem.run_e_step(point)[0]
        point.reference_paths = statistics.modes
    return statistics


def _find_local_axes(
    problem: CustomProblem, statistics: CustomStatistics, point: ParameterPoint
) -> LocalAxes:
    curvature = problem.get_information_matrix(statistics, point)
    information, affects_emission = curvature.information, curvature.affects_emission
    identity = np.eye(len(information))
    is_at_boundary = problem.parameter_vector.is_constrained & (
        information.diagonal() < SETTINGS.min_constrained_information
    )
    identified, unidentified = [], [identity[:, is_at_boundary]]
    for group in (affects_emission & ~is_at_boundary, ~affects_emission & ~is_at_boundary):
        directions, is_null = compute_principal_axes(information[np.ix_(group, group)])
        identified.append(identity[:, group] @ directions[:, ~is_null])
        unidentified.append(identity[:, group] @ directions[:, is_null])
    return LocalAxes(np.hstack(identified), np.hstack(unidentified), identified[0].shape[1])


def _build_exact_gradient(
    problem: CustomProblem, statistics: CustomStatistics, point: ParameterPoint
) -> _Gradient:
    def compute_gradient(other: ParameterPoint) -> Array:
        other.reference_paths = point.reference_paths
        return problem.compute_gradient(problem.run_e_step(other)[0], other)

    return _Gradient([statistics], compute_gradient)


def _build_sampled_gradient(
    problem: CustomProblem, statistics: CustomStatistics, point: ParameterPoint, basis: Array
) -> _Gradient:
    batch_size = SETTINGS.batch_size
    affordable_count = SETTINGS.max_sample_count // len(problem.dataset.y)
    max_count = np.clip(affordable_count, batch_size, SETTINGS.max_path_count)
    thinning = batch_size // SETTINGS.hessian_path_count
    hessian_paths: list[CustomStatistics] = []
    gradients: list[Array] = []
    mean, required_count = statistics, batch_size
    _advance_paths(problem, point, SETTINGS.burn_in)
    while len(gradients) < min(required_count, max_count):
        for count in range(len(gradients) + 1, len(gradients) + batch_size + 1):
            statistics = _advance_paths(problem, point)
            counts = mean.average_transition_counts(statistics, 1 / count)
            mean = mean._replace(transition_counts=counts)
            path = problem.compute_path_statistics(np.concatenate(statistics.modes), point)
            gradients.append(problem.compute_gradient(path, point))
            if count <= batch_size and count % thinning == 0:
                hessian_paths.append(path)
        missing = basis.T @ np.atleast_2d(np.cov(gradients, rowvar=False)) @ basis
        # The relative error of the difference grows as the missing fraction approaches 1.
        fraction = np.linalg.eigvalsh(missing).max(initial=0.0).clip(max=0.99)
        required_count = 2 * (fraction / (1 - fraction) / SETTINGS.relative_error) ** 2

    def compute_gradient(other: ParameterPoint) -> Array:
        emission = [problem.compute_emission_gradient(each, other) for each in hessian_paths]
        objective = problem.compute_chain_and_prior_objective(mean, other)
        return np.mean(emission, axis=0) + differentiate_scalar(objective, other.unconstrained)

    return _Gradient(hessian_paths, compute_gradient, missing)


def _flatten_values(point: ParameterPoint) -> Tensor:
    return torch.cat([value.flatten() for value in point.values.values()])


def _unflatten_values(point: ParameterPoint, entries: Array) -> dict[str, Tensor]:
    parts = torch.from_numpy(entries).split([value.numel() for value in point.values.values()])
    pairs = zip(point.values.items(), parts)
    return {name: part.reshape(value.shape) for (name, value), part in pairs}
