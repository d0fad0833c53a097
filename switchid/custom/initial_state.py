"""The diffuse prior of an initial state that a user's `SwitchingLinear` does not specify.

The prior is ``z[0] ~ N(0, diag(v))``. Each variance v is the mean square of that smoothed state,
over all samples or over the first samples of the records, whichever is larger. It is rounded up to
a power of 10, and is at least 1. The prior thus covers every record that starts within the range of
the fitted data, in any units. A fixed large variance could not: it is too small for some units, and
loses all precision in others.
"""

from dataclasses import replace

import numpy as np

from switchid.core.types import Array
from switchid.custom.problem import CustomProblem, CustomStatistics, ParameterPoint
from switchid.custom.saem import CustomLinearProblem

# In nats. Less than the cost of a variance that is 100 times too large, and more than that of 10.
MIN_INCREASE = 2.0


def rescale_initial_state(
    problem: CustomProblem,
    point: ParameterPoint,
    statistics: CustomStatistics | None = None,
    *,
    min_increase: float = -np.inf,
) -> tuple[CustomProblem, ParameterPoint]:
    """Adapt the prior of the initial state to the states at `point`.

    Parameters
    ----------
    statistics : optional
        Holds the modes along which to smooth. By default an E-step samples them.
    min_increase : float
        The prior is replaced only if log p(y | modes) increases by more than this.

    Returns
    -------
    problem, point
        The arguments themselves if the prior is unchanged, or is specified by the model.
    """
    current = problem.context.program.initial_variances
    if current is None or not isinstance(problem, CustomLinearProblem):
        return problem, point
    if statistics is None:
        statistics = problem.run_e_step(replace(point))[0]
    # A prior that is too narrow would shrink a weakly observed state toward zero.
    output_variance = np.nanmean(problem.dataset.y**2)
    wide, wide_point = _replace_variances(problem, point, np.maximum(current, output_variance))
    squares = wide.smooth_states(statistics, wide_point) ** 2
    moments = np.maximum(squares.mean(0), squares[problem.dataset.offsets[:-1]].mean(0))
    variances = 10.0 ** np.ceil(np.log10(np.fmax(moments, 1.0)))
    if np.array_equal(variances, current) or not np.isfinite(variances).all():
        return problem, point
    rescaled, rescaled_point = _replace_variances(problem, point, variances)
    increase = rescaled.compute_emission_objective(statistics, rescaled_point)
    increase -= problem.compute_emission_objective(statistics, point)
    return (rescaled, rescaled_point) if increase > min_increase else (problem, point)


def _replace_variances(
    problem: CustomLinearProblem, point: ParameterPoint, variances: Array
) -> tuple[CustomLinearProblem, ParameterPoint]:
    problem = problem.replace_program(replace(problem.context.program, initial_variances=variances))
    evaluated = problem.evaluate_point(point.vector)
    return problem, replace(evaluated, reference_paths=point.reference_paths)
