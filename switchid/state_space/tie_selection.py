"""The choice of `Ties` by the BIC.

A local search adds or releases one tie at a time. It compares the maximized likelihoods given one
mode sequence that was sampled under the current model. By Jensen's inequality, that difference is
on average a lower bound on the difference of the marginal likelihoods, so it favors the current
model. The search therefore also starts from a tied model, and the marginal likelihood decides.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from switchid.core.types import Array
from switchid.inference.observations import LinearSystem
from switchid.state_space.quasi_newton import OptimizationResult
from switchid.state_space.refinement import (
    REFINEMENT,
    Candidate,
    fit_system,
    refine_estimate,
    resample_path,
    suppress_numerical_errors,
)
from switchid.state_space.saem import StateSpaceParameters, StateSpaceProblem
from switchid.state_space.ties import OFFSET_REQUIREMENTS, TieRange, Ties, count_entries


@dataclass(frozen=True)
class TieSelectionSettings:
    """The constants of the local search.

    Attributes
    ----------
    order : tuple of str
        The ties are tried in this order: the sensors, which seldom switch, before the dynamics.
    max_passes : int
        Over all ties. Another follows only a pass that changed one.
    trial_evaluations : int
        Of L-BFGS, for each change.
    retry_factor : float
        A change that misses by less than this many times its penalty is optimized further.
    """

    order: tuple[str, ...] = ("R", "D", "C", "output_offset", "Q", "B", "A", "state_offset")
    max_passes: int = 2
    trial_evaluations: int = 8
    retry_factor: float = 5.0


TIE_SELECTION = TieSelectionSettings()


def compute_bic_penalty(problem: StateSpaceProblem, ties: Ties, system: LinearSystem) -> float:
    """Return the BIC's penalty, in nats, for a model of the size of `system` with `ties`."""
    sample_count = np.count_nonzero(~np.isnan(problem.dataset.y).all(1))
    return ties.count_parameters(system) * float(np.log(max(int(sample_count), 1))) / 2


def compute_bic_score(problem: StateSpaceProblem, candidate: Candidate) -> float:
    """Return the score of `candidate` less the BIC's penalty. Higher is better."""
    system = candidate.parameters.system
    return candidate.score - compute_bic_penalty(problem, candidate.ties, system)


def select_ties(
    problem: StateSpaceProblem, tie_range: TieRange, free: Candidate, tied_fits: Sequence[Candidate]
) -> Candidate:
    """Search from `free`, which has only the required ties, and from the better of `tied_fits`."""
    if tie_range.required == tie_range.permitted:
        return free
    starts = [free] + [
        tied
        for tied in tied_fits
        if tied.ties.shared <= tie_range.permitted.shared
        and compute_bic_score(problem, tied) > compute_bic_score(problem, free)
    ]
    results = []
    for start in starts:
        selected, parameters = _search_ties(
            problem.replace_ties(start.ties), tie_range, start.parameters, adds_ties=True
        )
        is_changed = selected.ties != start.ties
        results.append(Candidate.from_parameters(selected, parameters) if is_changed else start)
    return max(results, key=lambda candidate: compute_bic_score(problem, candidate))


def release_ties(
    problem: StateSpaceProblem, tie_range: TieRange, parameters: StateSpaceParameters
) -> tuple[StateSpaceProblem, StateSpaceParameters]:
    """Release those ties, chosen on a subsample, that all the samples of `problem` reject."""
    if problem.ties == tie_range.required:
        return problem, parameters
    return _search_ties(problem, tie_range, parameters, adds_ties=False)


def refine_init(
    problem: StateSpaceProblem, tie_range: TieRange, parameters: StateSpaceParameters
) -> Iterator[Candidate]:
    """Refine a user's estimate with and without its ties, choose among them, and refine that."""
    for free in refine_estimate(problem, parameters):
        yield free
    if any(_list_changes(problem, tie_range, parameters.system, adds_ties=True)):
        *_, tied = refine_estimate(problem.replace_ties(tie_range.permitted), parameters)
        best = select_ties(problem, tie_range, free, [tied])
        if best is not free:
            yield from refine_estimate(problem.replace_ties(best.ties), best.parameters)


def _list_changes(
    problem: StateSpaceProblem, tie_range: TieRange, system: LinearSystem, adds_ties: bool
) -> list[str]:
    """List the optional ties that have an effect: names to share, and "diagonal"."""
    required, permitted, ties = tie_range.required, tie_range.permitted, problem.ties
    optional = (permitted if adds_ties else ties).shared - required.shared
    sizes = count_entries(system, False)
    names = [name for name in TIE_SELECTION.order if name in optional and sizes[name]]
    names = names if problem.n_modes > 1 else []
    is_optional = (permitted if adds_ties else ties).is_diagonal and not required.is_diagonal
    return ["diagonal", *names] if is_optional and system.n_outputs > 1 else names


def _toggle_tie(ties: Ties, name: str, empty_names: frozenset[str]) -> Ties:
    if name == "diagonal":
        return replace(ties, is_diagonal=not ties.is_diagonal)
    shared = ties.shared ^ {name} | (empty_names & OFFSET_REQUIREMENTS.get(name, set()))
    return replace(ties, shared=shared).release_dependent_offsets()


def _search_ties(
    problem: StateSpaceProblem,
    tie_range: TieRange,
    parameters: StateSpaceParameters,
    adds_ties: bool,
) -> tuple[StateSpaceProblem, StateSpaceParameters]:
    names = _list_changes(problem, tie_range, parameters.system, adds_ties)
    sizes, visited = count_entries(parameters.system, False), {problem.ties}
    empty_names = frozenset(name for name, size in sizes.items() if not size)
    for _ in range(TIE_SELECTION.max_passes if names else 0):
        parameters, initial_ties = resample_path(problem, parameters), problem.ties
        paths = [problem.get_reference_path(parameters)]
        current = fit_system(problem, parameters.system, paths, REFINEMENT.max_evaluations)
        for name in list(names):
            ties = _toggle_tie(problem.ties, name, empty_names)
            if ties in visited or not ties.count_mode_parameters(current.system):
                continue
            visited.add(ties)
            margin, result = _try_ties(problem, ties, current, paths)
            if margin > 0:
                problem, current = problem.replace_ties(ties), result
            elif margin < -TIE_SELECTION.retry_factor:
                names.remove(name)
        parameters = problem.complete_parameters(current.system, current.posterior, paths)
        if problem.ties == initial_ties:
            break
    return problem, parameters


def _try_ties(
    problem: StateSpaceProblem, ties: Ties, current: OptimizationResult, paths: list[Array]
) -> tuple[float, OptimizationResult]:
    """Fit under `ties`, and return the gain in the BIC's score per nat of change in its penalty."""
    settings, trial, margin = TIE_SELECTION, current, -np.inf
    old, new = (compute_bic_penalty(problem, each, current.system) for each in (problem.ties, ties))
    with suppress_numerical_errors():
        for evaluations in (settings.trial_evaluations, REFINEMENT.max_evaluations):
            trial = fit_system(problem.replace_ties(ties), trial.system, paths, evaluations)
            margin = (trial.objective - current.objective + old - new) / max(abs(old - new), 1.0)
            is_hopeless = margin < (-settings.retry_factor if new < old else -0.75)
            if is_hopeless:
                break
    return margin, trial
