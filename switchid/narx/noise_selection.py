"""The choice between Gaussian and Student noise.

With squared Mahalanobis distances d of p outputs, the score for 1 / nu at Gaussian noise is
proportional to Mardia's kurtosis,

    z = sum(d^2 - 2 (p + 2) d + p (p + 2)) / sqrt(8 p (p + 2) N),

which is standard normal if the noise is Gaussian. Only a significant z causes a refit, and Student
noise is kept if it pays the penalty of its one parameter.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc, chdtri

from switchid.core.events import ignore_event
from switchid.core.types import Array
from switchid.narx.estimation import Solution, find_solution, refine_on_all_samples
from switchid.narx.form_settings import FORM_SETTINGS
from switchid.narx.noise import NoiseModel


def choose_noise(solution: Solution) -> Solution:
    """Return `solution`, or a better one with the other noise distribution."""
    options = solution.options
    is_student = options.constraints.is_student
    if is_student and _is_clearly_student(solution):
        return solution
    if not (is_student or _has_heavy_tails(solution)):
        return solution
    options = replace(options, constraints=replace(options.constraints, is_student=not is_student))
    fitted = refine_on_all_samples(
        options, solution.search_run, solution.build_model(), ignore_event
    )
    solutions = [solution, solution._replace(options=options, fitted=fitted)]
    if not is_student and options.n_modes > 1:  # the search may have spent modes on the tails
        has_guards = options.chooses_guards and bool(options.constraints.switch_on)
        solutions.append(choose_noise(find_solution(options, searches_guards=not has_guards)))
    return min(solutions, key=Solution.compute_score)


def _is_clearly_student(solution: Solution) -> bool:
    """Return whether the fitted degrees of freedom are too far from Gaussian to need a refit."""
    problem, result = solution.fitted
    freedom = result.parameters.equations.degrees_of_freedom
    assert freedom is not None
    # The Fisher information of 1 / nu at Gaussian noise is at least 3 / 2 per sample.
    significance = np.sqrt(1.5 * problem.design.n_scored) / freedom.max()
    return bool(significance > FORM_SETTINGS.clear_tail_significance)


def _has_heavy_tails(solution: Solution) -> bool:
    """Test the residuals within the modes, and across them if one is too brief to be a regime."""
    problem, result = solution.fitted
    valid_mask, output_count = problem.design.valid_mask, problem.design.n_outputs
    covariance, residuals = (
        result.parameters.equations.noise_covariance,
        result.statistics.residuals,
    )
    probs = result.statistics.probs[:, valid_mask]
    distances = NoiseModel(covariance).compute_squared_distances(residuals)[:, valid_mask]
    threshold = FORM_SETTINGS.min_kurtosis_significance
    if _compute_kurtosis_score(distances, probs, output_count) > threshold:
        return True
    counts = result.statistics.transitions.counts.reshape(-1, len(probs), len(probs)).sum(0)
    exit_counts = counts.sum(1) - counts.diagonal()
    if not (counts.sum(1) < FORM_SETTINGS.max_mixture_dwell * exit_counts).any():
        return False
    # The mixture is measured on the scale of its largest component.
    occupancy = probs.sum(1)
    pooled = NoiseModel(np.broadcast_to(covariance[occupancy.argmax()], covariance.shape).copy())
    distances = pooled.compute_squared_distances(residuals)[:, valid_mask]
    pooled_distances = (probs * distances).sum(0, keepdims=True)
    weights = np.ones(pooled_distances.shape)
    return _compute_kurtosis_score(pooled_distances, weights, output_count) > threshold


def _compute_kurtosis_score(distances: Array, probs: Array, output_count: int) -> float:
    """Compute z from (K, N) squared `distances` and mode probabilities, without gross outliers."""
    tail_probability = chdtrc(1, FORM_SETTINGS.max_tail_distance**2)
    cutoff_ratio = chdtri(output_count, tail_probability) / chdtri(output_count, 0.5)
    fourth_moment, score, sample_count = output_count * (output_count + 2), 0.0, 0.0
    for mode_distances, weights in zip(distances, probs):
        own_distances = mode_distances[weights > 0.5]
        # At the variance floor, the residuals have fewer than p dimensions.
        if (
            not len(own_distances)
            or weights @ mode_distances < (output_count - 0.5) * weights.sum()
        ):
            continue
        weights = weights * (mode_distances <= cutoff_ratio * np.median(own_distances))
        if (mean := weights @ mode_distances / weights.sum()) > 0:
            rescaled = mode_distances * (output_count / mean)
            score += weights @ rescaled**2 - fourth_moment * weights.sum()
            sample_count += weights.sum()
    return float(score / np.sqrt(8 * fourth_moment * max(sample_count, 1.0)))
