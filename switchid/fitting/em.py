"""The EM loop of all model families.

An `EMProblem` supplies the E-step and the M-step. If the E-step samples the modes, the loop is
stochastic approximation EM (Delyon, Lavielle and Moulines, 1999), which averages the statistics::

    S[k] = (1 - step[k]) * S[k-1] + step[k] * S(sampled modes)
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from switchid.core.events import EventHandler, IterationEvent, ignore_event

MAX_ITERATIONS = 1000
# In nats. EM stops when the remaining increase is below this, far less than what separates two
# models statistically.
TOLERANCE = 1e-3
# A smaller relative decrease of the objective is the rounding error of a long sum.
_RELATIVE_ROUNDING = 1e-9


@dataclass(frozen=True)
class SAEMSchedule:
    """The step sizes and the stopping rule of SAEM."""

    # In nats, beyond two standard errors, over two evaluation intervals.
    tolerance: float = 0.1
    # The step sizes k ** -decay must sum to infinity, and their squares must not.
    decay: float = 0.7
    # A run that reaches its iteration limit still averages over its last iterations.
    max_burn_in_fraction: float = 0.75


SCHEDULE = SAEMSchedule()


class StopReason(Enum):
    """Why an estimation ended. Each value is the text of `Fit.stop_reason`."""

    LIKELIHOOD_CONVERGED = "the likelihood stopped increasing"
    SEARCH_CONVERGED = "the search converged"
    ITERATION_LIMIT = "it reached the limit of {max_iterations} iterations"
    LIKELIHOOD_DECREASED = "an iteration decreased the likelihood, so the previous one was kept"
    STALLED = (
        "no step increases the likelihood although its gradient is not zero. Give each parameter "
        "the constraint that the model needs, and keep the model continuous in its parameters"
    )


class EMProblem[Parameters, Statistics](ABC):
    """A model family together with its data."""

    @abstractmethod
    def run_e_step(self, parameters: Parameters) -> tuple[Statistics, float]:
        """Return the expected sufficient statistics, and the objective that EM maximizes.

        The objective is the log-likelihood in the user's units, plus any log prior.
        """

    @abstractmethod
    def run_m_step(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        """Return parameters that are at least as good as `parameters` for `statistics`."""

    @abstractmethod
    def build_model(self, parameters: Parameters) -> Any:
        """Return the model in the user's units."""

    def get_history_scalars(
        self, statistics: Statistics, parameters: Parameters
    ) -> dict[str, float]:
        """Return further columns of the history, such as `share/k`."""
        return {}

    def find_stop_reason(self, objectives: list[float], tolerance: float) -> StopReason | None:
        """Decide, after each exact E-step, whether to stop. None continues.

        EM has converged when its last increase, and the sum of the geometrically decreasing ones
        to come, are both below `tolerance`.
        """
        if len(objectives) < 2:
            return None
        increase = objectives[-1] - objectives[-2]
        if not increase >= -tolerance - _RELATIVE_ROUNDING * abs(objectives[-2]):
            return StopReason.LIKELIHOOD_DECREASED
        if len(objectives) < 3:
            return None
        previous = objectives[-2] - objectives[-3]
        has_converged = increase < 1e-3 * tolerance or (
            increase < min(previous, tolerance) and increase**2 / (previous - increase) < tolerance
        )
        return StopReason.LIKELIHOOD_CONVERGED if has_converged else None


class SAEMProblem[Parameters, Statistics](EMProblem[Parameters, Statistics]):
    """A problem whose E-step is one step of a Markov chain on the modes.

    `run_e_step` returns the statistics of the new sample alone, and its log p(y, modes).

    Attributes
    ----------
    is_exact : bool
        True where nothing needs sampling, as with one mode. The loop is then plain EM.
    evaluation_interval : int
        Iterations between estimates of the likelihood, which cost several iterations each.
    """

    is_exact = False
    evaluation_interval = 10

    @abstractmethod
    def average_statistics(self, old: Statistics, new: Statistics, step: float) -> Statistics:
        """Return ``(1 - step) * old + step * new``."""

    @abstractmethod
    def estimate_log_likelihood(self, parameters: Parameters) -> tuple[float, float]:
        """Return an independent estimate of the log-likelihood, and its variance."""


@dataclass(frozen=True)
class EMResult[Parameters, Statistics]:
    """The last parameters, with their statistics and their objective.

    Attributes
    ----------
    standard_error : float
        Of `log_likelihood` under SAEM, and otherwise zero.
    has_decreased : bool
        Whether the loop ended because an exact iteration decreased the objective.
    """

    parameters: Parameters
    statistics: Statistics
    log_likelihood: float
    converged: bool
    n_iterations: int
    standard_error: float = 0.0
    has_decreased: bool = False

    @property
    def stop_reason(self) -> StopReason:
        if self.has_decreased:
            return StopReason.LIKELIHOOD_DECREASED
        return StopReason.LIKELIHOOD_CONVERGED if self.converged else StopReason.ITERATION_LIMIT


class _ExactEStep:
    """Each iteration's statistics replace the previous ones, and the objective is exact."""

    standard_error = 0.0

    def __init__(self, problem: EMProblem[Any, Any], tolerance: float) -> None:
        self.problem, self.tolerance = problem, tolerance
        self.objectives: list[float] = []
        self.stop_reason: StopReason | None = None

    def compute_statistics(self, parameters: Any) -> tuple[Any, dict[str, float]]:
        statistics, objective = self.problem.run_e_step(parameters)
        self.objectives.append(objective)
        self.stop_reason = self.problem.find_stop_reason(self.objectives, self.tolerance)
        return statistics, {"log_likelihood": objective, "step_size": 1.0}


class _StochasticEStep:
    """The step size is 1 until the likelihood plateaus, then decays until it does so again.

    Decaying steps would plateau anywhere, so a run converges only after a plateau at step size 1.
    Between estimates, the `log_likelihood` column repeats the last one.
    """

    def __init__(self, problem: SAEMProblem[Any, Any], max_iterations: int) -> None:
        self.problem, self.max_iterations = problem, max_iterations
        self.iteration, self.averaged_count = -1, 0
        self.statistics: Any = None
        self.estimates: list[tuple[float, float]] = []
        self.is_burned_in = False
        self.standard_error = 0.0
        self.stop_reason: StopReason | None = None

    def compute_statistics(self, parameters: Any) -> tuple[Any, dict[str, float]]:
        problem = self.problem
        self.iteration += 1
        statistics, log_joint = problem.run_e_step(parameters)
        max_burn_in = SCHEDULE.max_burn_in_fraction * self.max_iterations
        if self.is_burned_in or self.iteration > max_burn_in:
            self.averaged_count += 1
        step = (1 + self.averaged_count) ** -SCHEDULE.decay
        if self.averaged_count:
            statistics = problem.average_statistics(self.statistics, statistics, step)
        self.statistics = statistics
        is_last = self.iteration == self.max_iterations
        if is_last or self.iteration % problem.evaluation_interval == 0:
            self._record_estimate(*problem.estimate_log_likelihood(parameters))
        scalars = {"log_likelihood": self.estimates[-1][0], "step_size": step}
        return statistics, scalars | {"log_joint": log_joint}

    def _record_estimate(self, log_likelihood: float, variance: float) -> None:
        """Detect a plateau: the last two estimates exceed the two before by no more than noise."""
        self.estimates.append((log_likelihood, variance))
        values, variances = zip(*self.estimates[-4:])
        self.standard_error = math.sqrt(sum(variances) / len(variances))
        increase = (sum(values[2:]) - sum(values[:2])) / 2
        if len(values) == 4 and increase < 2 * self.standard_error + SCHEDULE.tolerance:
            if self.is_burned_in:
                self.stop_reason = StopReason.LIKELIHOOD_CONVERGED
            self.is_burned_in |= self.averaged_count == 0
            del self.estimates[:-1]


def run_em[Parameters, Statistics](
    problem: EMProblem[Parameters, Statistics],
    parameters: Parameters,
    max_iterations: int = MAX_ITERATIONS,
    report: EventHandler = ignore_event,
    tolerance: float = TOLERANCE,
) -> EMResult[Parameters, Statistics]:
    """Alternate the E-step and the M-step until the objective stops increasing.

    Parameters
    ----------
    parameters
        The initial estimate.
    report : callable
        Receives an `IterationEvent` after each iteration.
    tolerance : float
        In nats, for exact EM. An iteration that loses more is discarded, and ends the loop.
    """
    e_step: _ExactEStep | _StochasticEStep = _ExactEStep(problem, tolerance)
    if isinstance(problem, SAEMProblem) and not problem.is_exact:
        e_step = _StochasticEStep(problem, max_iterations)
    statistics, scalars = e_step.compute_statistics(parameters)
    iteration_count = 0
    while iteration_count < max_iterations and e_step.stop_reason is None:
        updated = problem.run_m_step(statistics, parameters)
        expectation = e_step.compute_statistics(updated)
        if e_step.stop_reason is StopReason.LIKELIHOOD_DECREASED:
            break
        parameters, (statistics, scalars) = updated, expectation
        iteration_count += 1
        if report is not ignore_event:
            columns = scalars | problem.get_history_scalars(statistics, parameters)
            report(IterationEvent("em", columns, partial(problem.build_model, parameters)))
    return EMResult(
        parameters,
        statistics,
        scalars["log_likelihood"],
        converged=e_step.stop_reason is StopReason.LIKELIHOOD_CONVERGED,
        n_iterations=iteration_count,
        standard_error=e_step.standard_error,
        has_decreased=e_step.stop_reason is StopReason.LIKELIHOOD_DECREASED,
    )
