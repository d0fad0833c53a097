"""Checks for models whose fit would be wrong without any exception, before and after the fit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.custom import fisher_scoring
from switchid.custom.problem import CustomProblem, CustomStatistics, ParameterPoint
from switchid.custom.program import EVALUATION_ERRORS
from switchid.distributions.emission_checks import SampleMixingError

_GRADIENT_ADVICE = (
    "Compute with torch operations only: build a matrix with torch.stack, and not with "
    "torch.tensor([...]); avoid .item(), float(), NumPy, rounding and comparisons."
)


@dataclass(frozen=True)
class ValidationSettings:
    """The tolerances of the checks."""

    # Gradients are checked at this relative distance from the initial values, where no weight is
    # zero and no two modes are equal. A zero is perturbed as if it had the size `zero_scale`.
    perturbation: float = 0.05
    zero_scale: float = 1e-3
    # A finite difference changes the objective by this fraction, far above its rounding error.
    relative_change: float = 1e-8
    # A gradient is incomplete if it has this relative error, against finite differences at two
    # step sizes that agree within `difference_tolerance`.
    gradient_tolerance: float = 0.01
    difference_tolerance: float = 0.002
    # A coordinate is unidentified if the null space holds this fraction of it.
    null_space_fraction: float = 1e-4
    # In nats. A fit whose next step predicts a larger increase is not at a maximum.
    max_predicted_increase: float = 2.0


SETTINGS = ValidationSettings()


def check_initial_point(problem: CustomProblem, point: ParameterPoint) -> None:
    """Raise `InputError` if the fit cannot start from `point`."""
    _check_records_agree(point)
    if not problem.get_valid_mask(point).any():
        raise InputError(
            f"No sample of y, of shape {problem.dataset.y.shape}, is observed together with all "
            "of its lags. Time is axis 0."
        )
    if not np.isfinite(problem.run_e_step(problem.evaluate_point(point.vector))[1]):
        raise InputError(
            "At the initial values, the data or the labels have probability zero, or the model "
            "overflows. Use other initial values."
        )
    _check_gradients(problem, _perturb_point(problem, point))


def _check_records_agree(point: ParameterPoint) -> None:
    """Reject a model whose priors or number of modes depend on the record."""
    first, *others = point.evaluations
    for other in others:
        if other.chain.n_modes != first.chain.n_modes or list(other.priors) != list(first.priors):
            raise InputError("The model must have the same modes and sites for every record.")
        for name, log_density in first.priors.items():
            if other.priors[name] != log_density:
                raise InputError(
                    f"The site {name!r} differs between records. A prior counts once for all of "
                    "them, so it must not depend on u."
                )


def _perturb_point(problem: CustomProblem, point: ParameterPoint) -> ParameterPoint:
    vector = point.vector
    scales = np.where(vector == 0, SETTINGS.zero_scale, abs(vector))
    scales[problem.parameter_vector.is_constrained] = 1.0
    shift = SETTINGS.perturbation * scales * problem.generator.uniform(-1, 1, len(vector))
    try:
        perturbed = problem.evaluate_point(vector + shift)
        return perturbed if np.isfinite(problem.run_e_step(perturbed)[1]) else point
    except SampleMixingError:
        raise
    except EVALUATION_ERRORS:
        return point


def _check_gradients(problem: CustomProblem, point: ParameterPoint) -> None:
    """Reject a parameter whose gradient is zero, not finite, or incomplete."""
    modes = problem.generator.integers(problem.n_modes, size=len(problem.dataset.y))
    statistics = problem.compute_path_statistics(modes, point)
    gradient, priors = problem.compute_gradient(statistics, point), point.evaluations[0].priors
    for name, indices in problem.parameter_vector.slices.items():
        partials = gradient[indices]
        if not len(partials):
            continue
        if not np.isfinite(partials).all():
            raise InputError(
                f"The gradient of {name!r} is not finite near its initial value. Look for a root, "
                "a logarithm or a division at zero, also in the unused branch of a torch.where."
            )
        prior_partials = np.zeros(len(partials))
        if name in priors:
            prior_gradient = fisher_scoring.differentiate_scalar(priors[name], point.unconstrained)
            prior_partials = prior_gradient[indices]
        if np.allclose(partials, prior_partials, rtol=1e-13, atol=0.0):
            raise InputError(
                f"The parameter {name!r} gets no gradient from these data, so it cannot be fitted. "
                f"{_GRADIENT_ADVICE} If it is meant to stay fixed, make it a plain tensor."
            )
        # The directional derivative along this direction is 1 if the gradient is right.
        direction = np.zeros(len(gradient))
        direction[indices] = partials / (partials @ partials)
        differences = _iter_central_differences(problem, statistics, point, direction)
        first = next(differences)
        if (
            abs(first - 1) > SETTINGS.gradient_tolerance
            and abs(next(differences) / first - 1) < SETTINGS.difference_tolerance
        ):
            raise InputError(
                f"Part of the effect of {name!r} does not reach its gradient. {_GRADIENT_ADVICE}"
            )


def _iter_central_differences(
    problem: CustomProblem, statistics: CustomStatistics, point: ParameterPoint, direction: Array
) -> Iterator[float]:
    """Yield the derivative of the objective along `direction`, at two step sizes."""
    size = SETTINGS.relative_change * (abs(problem.compute_objective(statistics, point)) + 1)
    for step in (size, 10 * size):
        try:
            upper, lower = (
                problem.compute_objective(statistics, problem.evaluate_point(point.vector + shift))
                for shift in (step * direction, -step * direction)
            )
            yield (upper - lower) / (2 * step) or np.finfo(float).tiny
        except EVALUATION_ERRORS:
            yield np.nan


def is_stalled(problem: CustomProblem, statistics: CustomStatistics, point: ParameterPoint) -> bool:
    """Return whether the gradient at `point` predicts an increase that no step achieved."""
    curvature = problem.get_information_matrix(statistics, point)
    model = problem.build_quadratic_model(statistics, point, curvature)
    predicted = model.predict_increase(fisher_scoring.SETTINGS.low_damping)
    return predicted > SETTINGS.max_predicted_increase


def find_unidentified_parameters(
    problem: CustomProblem, statistics: CustomStatistics, point: ParameterPoint
) -> list[str]:
    """Return the names of the parameters that take part in the null space of the information."""
    information = problem.get_information_matrix(statistics, point).information
    axes, is_null = fisher_scoring.compute_principal_axes(information)
    fractions = (axes[:, is_null] ** 2).sum(1) * information.diagonal()
    slices = problem.parameter_vector.slices
    return [
        name
        for name, indices in slices.items()
        if (fractions[indices] > SETTINGS.null_space_fraction).any()
    ]
