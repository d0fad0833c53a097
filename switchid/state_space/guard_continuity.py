"""Sharp guards where the state equations of adjacent modes intersect.

In saturation or a dead zone, two modes predict the same state at their boundary. Samples near it
then say little about the threshold, whereas the intersection is estimated from all samples. Placing
a guard there removes its threshold and its width as parameters, so it may cost log(T) nats.
"""

from dataclasses import dataclass, replace

import numpy as np

from switchid.core.types import Array
from switchid.state_space.guard_scoring import Ascent, GuardedEstimate, Scope
from switchid.state_space.guarded_saem import GuardData
from switchid.transitions.guard import Guard


@dataclass(frozen=True)
class ContinuitySettings:
    """`boundary_fraction` of the samples, those nearest to a guard, locate the intersection."""

    boundary_fraction: float = 0.1


CONTINUITY = ContinuitySettings()


def align_guards(data: GuardData, estimate: GuardedEstimate) -> GuardedEstimate:
    """Move each guard of `estimate` to an intersection, where the likelihood allows that."""
    problem, signals, parameters = data.problem, data.signals, data.build_parameters(estimate)
    path, observations = problem.get_reference_path(parameters), problem.observations
    states = data.smooth_states(parameters, path).means
    values = signals.stack_values(states)
    is_valid = np.isfinite(values).all(0) & ~observations.start_mask
    regressors = np.column_stack((np.roll(states, 1, 0), observations.past_u, np.ones(len(path))))
    dynamics = estimate.system.dynamics_matrix

    def compute_objective(trial: GuardedEstimate) -> float:
        return data.maximize_likelihood(trial, Scope.TRANSITIONS, Ascent(0, 0.0)).objective

    objective = compute_objective(estimate)
    for index, guard in enumerate(estimate.transitions.rules):
        excess = signals.get_weights(guard) @ values[:, is_valid] - guard.threshold
        nearest = np.abs(excess).argsort()[: int(CONTINUITY.boundary_fraction * len(excess)) + 2]
        counts = np.bincount(path[is_valid][nearest], minlength=problem.n_modes)
        counts[guard.target] = -1
        neighbor = counts.argmax()
        differences = (
            regressors[is_valid][nearest] @ (dynamics[guard.target] - dynamics[neighbor]).T
        )
        if (moved := _move_to_intersection(guard, excess[nearest], differences)) is None:
            continue
        rules = (
            *estimate.transitions.rules[:index],
            moved,
            *estimate.transitions.rules[index + 1 :],
        )
        trial = estimate._replace(transitions=replace(estimate.transitions, rules=rules))
        if (trial_objective := compute_objective(trial)) > objective - np.log(len(path)):
            estimate, objective = trial, trial_objective
    return estimate


def _move_to_intersection(guard: Guard, excess: Array, differences: Array) -> Guard | None:
    """Regress the (N, n) `differences` on the (N,) `excess`, and find a root within its range."""
    intercept, slope = np.linalg.lstsq(
        np.column_stack((np.ones(len(excess)), excess)), differences
    )[0]
    if not abs(intercept @ slope) < np.abs(excess).max() * (slope @ slope):
        return None
    return replace(
        guard, threshold=guard.threshold - intercept @ slope / (slope @ slope), width=0.0
    )
