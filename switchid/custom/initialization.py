"""Multistart initialization of a custom fit.

The user's values may be far from the optimum, or equal for all modes, and EM finds only a local
maximum. Short EM runs therefore also start from candidate mode sequences, to which the parameters
are fitted first. The best run is then relabeled, among the permutations that fit equally well: to
agree with the user's values, or by decreasing occupancy if those are symmetric in the modes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from switchid.core.dataset import Dataset, interpolate_missing
from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.custom.problem import CustomProblem, CustomStatistics, ParameterPoint
from switchid.fitting.em import run_em
from switchid.fitting.subsampling import choose_segments, compute_mode_priorities
from switchid.narx.segmentation import segment_with_arx
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.labels import is_fully_labeled
from switchid.transitions.relabeling import count_overlap, find_best_order, sort_modes_by_occupancy


@dataclass(frozen=True)
class InitializationSettings:
    """The settings of the multistart. Objectives are in nats."""

    # An upper bound on the number of short runs. Each counts as one iteration of the fit.
    max_run_count: int = 12
    # M-steps on a candidate sequence stop at this count, or below this increase. A step lowers a
    # log variance by about 1, and an initial variance may be 1e16 times too large. A large model
    # converges slowly at any scale, so it gets fewer steps.
    max_candidate_steps: int = 48
    large_candidate_steps: int = 12
    min_candidate_increase: float = 1.0
    # A short run needs only enough iterations and accuracy to rank the local maxima.
    exact_iterations: int = 40
    sampled_iterations: int = 20
    tolerance: float = 0.05
    # Runs that differ by less have the same maximum. SAEM adds three standard errors.
    exact_tie: float = 1.0
    sampled_tie: float = 3.0
    # A model with more parameters gets one candidate sequence, and half of the iterations.
    large_parameter_count: int = 100
    # A used mode with fewer samples can fit them exactly, at an arbitrarily high likelihood.
    min_occupancy: float = 5.0
    # The switched ARX candidate needs only the dominant dynamics.
    max_arx_lags: int = 4
    # With more modes, only one permutation is tried.
    max_permuted_modes: int = 3
    # In samples, both below a typical dwell time: the moving average of the level and roughness
    # candidates, and the segments of the random one.
    window_length: int = 15
    segment_length: int = 40
    # A dataset of more than twice this size is subsampled to it. A model that depends on u is
    # evaluated per record, so its budget is in records.
    sample_budget: int = 15_000
    record_budget: int = 30
    # Of the segments, chosen so that a rare mode is not missed.
    priority_fraction: float = 0.2


SETTINGS = InitializationSettings()


class ShortRun(NamedTuple):
    """The end of a short EM run.

    Attributes
    ----------
    objective : float
        The log-likelihood plus the log prior, with its `standard_error`.
    is_regular : bool
        Whether every used mode has enough samples.
    """

    point: ParameterPoint
    statistics: CustomStatistics
    objective: float
    standard_error: float
    is_regular: bool

    def get_rank(self) -> tuple[bool, float]:
        return self.is_regular, self.objective

    def get_modes(self) -> Array:
        parts = self.statistics.modes
        return np.concatenate([each if each.ndim == 1 else each.argmax(0) for each in parts])


def is_large_model(point: ParameterPoint) -> bool:
    return len(point.unconstrained) > SETTINGS.large_parameter_count


def iter_best_runs(
    problem: CustomProblem, initial: ParameterPoint
) -> Iterator[tuple[CustomProblem, ShortRun]]:
    """Yield the best run so far after each short run, and the problem that it was scored on.

    That problem holds a subsample of a long dataset. Nothing is yielded if the modes are known.
    """
    if problem.n_modes == 1 or is_fully_labeled(problem.dataset.labels):
        return
    candidates = _segment_outputs(problem, initial)
    if segments := _choose_subsample(problem, initial, candidates):
        candidates = [np.concatenate([modes[each] for each in segments]) for modes in candidates]
        problem = problem.replace_dataset(problem.dataset.select_segments(segments))
        initial = problem.evaluate_point(initial.vector)
    candidates += propose_model_free_modes(problem.dataset, problem.n_modes, problem.generator)
    if is_large_model(initial):
        candidates = candidates[:1]
    for run in _run_multistart(problem, initial, candidates):
        yield problem, run


def _segment_outputs(problem: CustomProblem, point: ParameterPoint) -> list[Array]:
    """Return the modes of a switched ARX fit of the model's order, if the data allow one."""
    evaluation, n_states, lags = point.evaluations[0], 0, None
    if evaluation.has_states:
        n_states = evaluation.outputs.matrices.Q.shape[-1]
    else:
        lags = min(evaluation.outputs.emission.lags, SETTINGS.max_arx_lags)
    constraints = TransitionConstraints(
        np.isfinite(evaluation.chain.to_chain().log_transition).any(0)
    )
    try:
        return [
            segment_with_arx(
                problem.dataset, constraints, problem.generator, n_states=n_states, lags=lags
            )
        ]
    except InputError:  # too few complete samples for the ARX coefficients
        return []


def _choose_subsample(
    problem: CustomProblem, point: ParameterPoint, candidates: list[Array]
) -> list[slice]:
    """Return the segments on which to run, or none for the whole dataset."""
    dataset, whole_records = problem.dataset, problem.context.forwarded_columns is None
    budget = SETTINGS.sample_budget
    if whole_records:
        budget = len(dataset.y) * SETTINGS.record_budget // (len(dataset.offsets) - 1)
    if len(dataset.y) <= 2 * budget:
        return []
    return choose_segments(
        dataset,
        problem.get_valid_mask(point),
        budget,
        compute_mode_priorities(candidates[0], problem.n_modes) if candidates else None,
        priority_fraction=SETTINGS.priority_fraction,
        whole_records=whole_records,
    )


def propose_model_free_modes(
    dataset: Dataset, n_modes: int, generator: np.random.Generator
) -> list[Array]:
    """Return (T,) mode sequences: quantiles of the level of y and of its roughness, and random."""
    y, sample_count = dataset.y, len(dataset.y)
    observed = np.ma.masked_invalid(y)
    standardized = (observed - observed.mean(0)) / np.maximum(observed.std(0), np.finfo(float).tiny)
    standardized = interpolate_missing(standardized.filled(np.nan), dataset.offsets)
    features = np.empty((2, sample_count))
    for record in dataset.iter_slices():
        signals = standardized[record]
        roughness = abs(np.diff(signals, 2, axis=0, prepend=signals[:1], append=signals[-1:])).sum(
            1
        )
        features[:, record] = uniform_filter1d([signals[:, 0], roughness], SETTINGS.window_length)
    quantiles = features.argsort().argsort() * n_modes // sample_count
    length = max(min(SETTINGS.segment_length, sample_count // (2 * n_modes)), 1)
    segment_modes = generator.permutation(sample_count // length + 1) % n_modes
    return [*quantiles, segment_modes[np.arange(sample_count) // length]]


def _run_multistart(
    problem: CustomProblem, initial: ParameterPoint, candidates: list[Array]
) -> Iterator[ShortRun]:
    best = first = run_short_em(problem, initial, None)
    yield best
    for modes in candidates:
        aligned = _find_relabeling(modes, first.get_modes(), problem.n_modes)[modes]
        best = max(best, run_short_em(problem, initial, aligned), key=ShortRun.get_rank)
        yield best

    modes, runs = best.get_modes(), [first, best]
    if _is_symmetric(problem, initial, modes):
        relabeling = np.argsort(sort_modes_by_occupancy(best.statistics.occupancy))
        run = run_short_em(problem, initial, relabeling[modes])
        yield run if _is_tied(problem, run, best) else best
        return
    # Shared parameters and zero transitions make the modes inequivalent, so each permutation is
    # fitted anew.
    for relabeling in _list_relabelings(problem, initial, modes):
        runs.append(run_short_em(problem, initial, relabeling[modes]))
        best = max(runs, key=ShortRun.get_rank)
        yield best
    tied = [run for run in runs if _is_tied(problem, run, best)]
    yield min(tied, key=lambda run: _compute_distance(problem, initial, run.point))


def run_short_em(problem: CustomProblem, initial: ParameterPoint, modes: Array | None) -> ShortRun:
    """Fit the parameters to the (T,) `modes`, if given, and then run a few iterations of EM."""
    point, is_large = replace(initial), is_large_model(initial)
    if modes is not None:
        step_count = SETTINGS.large_candidate_steps if is_large else SETTINGS.max_candidate_steps
        statistics = problem.compute_path_statistics(modes, point)
        for _ in range(step_count):
            point = problem.run_m_step(statistics, point)
            assert point.curvature is not None
            if point.curvature.increase < SETTINGS.min_candidate_increase:
                break
    max_iterations = SETTINGS.exact_iterations if problem.is_exact else SETTINGS.sampled_iterations
    if is_large:
        max_iterations //= 2
    result = run_em(problem, point, max_iterations, tolerance=SETTINGS.tolerance)
    occupancy = result.statistics.occupancy
    is_used = occupancy > 0.9  # one sample, less rounding; pseudocounts alone stay below it
    return ShortRun(
        result.parameters,
        result.statistics,
        result.log_likelihood if np.isfinite(result.log_likelihood) else -np.inf,
        result.standard_error,
        is_regular=not (is_used & (occupancy < SETTINGS.min_occupancy)).any(),
    )


def _is_tied(problem: CustomProblem, run: ShortRun, best: ShortRun) -> bool:
    margin = SETTINGS.exact_tie
    if not problem.is_exact:
        margin = SETTINGS.sampled_tie + 3 * max(run.standard_error, best.standard_error)
    return run.get_rank() >= (best.is_regular, best.objective - margin)


def _is_symmetric(problem: CustomProblem, point: ParameterPoint, modes: Array) -> bool:
    """Return whether the objective at `point` is invariant under a cyclic shift of `modes`."""
    original, shifted = (
        problem.compute_objective(problem.compute_path_statistics(each, point), point)
        for each in (modes, (modes + 1) % problem.n_modes)
    )
    return bool(np.isclose(original, shifted, rtol=1e-12, atol=0.0))


def _find_relabeling(modes: Array, reference: Array, n_modes: int) -> Array:
    """Return the (K,) new number of each mode, such that `modes` agree best with `reference`."""
    return np.argsort(find_best_order(count_overlap(reference, modes, n_modes)))


def _list_relabelings(problem: CustomProblem, initial: ParameterPoint, modes: Array) -> list[Array]:
    if problem.n_modes <= SETTINGS.max_permuted_modes:
        return [np.array(each) for each in permutations(range(problem.n_modes))][1:]
    reference = problem.compute_mode_probs(initial).argmax(1)
    return [_find_relabeling(modes, reference, problem.n_modes)]


def _compute_distance(
    problem: CustomProblem, initial: ParameterPoint, point: ParameterPoint
) -> float:
    """Return the sum over the parameters of their relative squared distance."""
    first, second, total = initial.vector, point.vector, 0.0
    magnitudes = first**2 + second**2 + problem.parameter_vector.is_constrained
    for indices in problem.parameter_vector.slices.values():
        total += np.sum((second - first)[indices] ** 2) / (magnitudes[indices].sum() or 1.0)
    return total
