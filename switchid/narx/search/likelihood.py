"""The default search's objective, and its maximizers over each block of parameters.

A candidate's cost is ``penalty(terms) - log p(y)``, with the mode sequence either maximized over
(`coordinate_descent`) or summed out (`em`). Both algorithms take their updates from here.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.linalg import GRAM_RESOLUTION, floor_covariance
from switchid.core.types import Array
from switchid.narx.design_matrix import compute_resolution_variance
from switchid.narx.noise import INITIAL_DEGREES_OF_FREEDOM, NoiseModel
from switchid.narx.search.dynamic_programming import ChainScores
from switchid.narx.search.least_squares import (
    compute_residuals,
    compute_scatter_matrices,
    estimate_coefficients,
    to_kernel_weights,
)
from switchid.narx.search.population import MODE_TENSOR_DTYPE, Population, constrain_terms
from switchid.narx.search.problem import SearchProblem
from switchid.narx.search.settings import DefaultSettings
from switchid.narx.settings import SETTINGS
from switchid.transitions.chain import compute_log
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.labels import mask_by_labels
from switchid.transitions.statistics import TRANSITION_PSEUDOCOUNT


class SampleLikelihoods(NamedTuple):
    log_likelihoods: Tensor  # (P, K, T)
    irls_weights: Tensor | None  # (P, K, T), under Student noise


class SingleModeFit(NamedTuple):
    terms: Array  # (outputs, terms) bool
    coefficients: Array  # (outputs, terms)
    residuals: Array  # (outputs, valid samples)


class PenalizedLikelihood:
    """The cost of a search problem's candidates, and the updates that lower it."""

    def __init__(self, problem: SearchProblem, settings: DefaultSettings) -> None:
        self.problem, self.settings = problem, settings
        self.unconstrained = TransitionConstraints(np.ones_like(problem.constraints.allowed))
        # The floor is relative to a one-mode fit, whose term selection needs a provisional one.
        self.variance_floor = np.full(problem.design.n_outputs, GRAM_RESOLUTION)
        self.single_mode = self._fit_single_mode()
        # The peaks of an unstable mode make the mean square many orders larger than any noise.
        squares = self.single_mode.residuals**2
        self.variance_floor = np.maximum(
            SETTINGS.relative_variance_floor * np.median(squares, axis=1),
            compute_resolution_variance(problem.design, squares.mean(1)),
        )

    def _fit_single_mode(self) -> SingleModeFit:
        problem = self.problem
        empty = torch.zeros((1, 1, *problem.term_shape[1:]), dtype=torch.bool, device="cpu")
        modes = empty.new_zeros((1, problem.sample_count), dtype=MODE_TENSOR_DTYPE)
        candidate = Population.from_structures(constrain_terms(problem, empty), modes)
        self.select_terms(candidate, np.ones((1, 1), bool))
        coefficients = estimate_coefficients(problem, candidate.terms, modes)
        residuals = compute_residuals(problem, coefficients).numpy()[0, 0][:, problem.valid_indices]
        return SingleModeFit(candidate.arrays.terms[0, 0], coefficients.numpy()[0, 0], residuals)

    def compute_penalty(self, candidates: Population) -> Array:
        """Return the (P,) penalties of the candidates' terms, in nats."""
        return self.problem.selection.compute_penalty(candidates.arrays.terms)

    def select_terms(
        self,
        candidates: Population,
        update_mask: Array,
        sample_weights: Tensor | None = None,
        term_penalty: float | None = None,
    ) -> None:
        """Run stepwise selection, in place, on the modes in the (P, K) `update_mask`."""
        self.problem.selection.select_terms(
            candidates.arrays.terms,
            update_mask,
            candidates.arrays.modes,
            to_kernel_weights(sample_weights),
            self.variance_floor,
            term_penalty,
        )

    def update_equations(
        self, candidates: Population, occupancy: Array, sample_weights: Tensor | None = None
    ) -> Tensor:
        """Estimate the coefficients and the noise covariances, in place.

        Parameters
        ----------
        occupancy : (P, K)
            Each mode's number of valid samples.
        sample_weights : (P, K, T), optional
            Replaces the candidates' mode sequences.

        Returns
        -------
        residuals : (P, K, outputs, T)
        """
        problem, terms, modes = self.problem, candidates.terms, candidates.modes
        coefficients = estimate_coefficients(problem, terms, modes, sample_weights)
        candidates.arrays.coefficients[:] = coefficients.numpy()
        return self.update_noise(candidates, occupancy, sample_weights)

    def update_noise(
        self,
        candidates: Population,
        occupancy: Array,
        sample_weights: Tensor | None,
        shared_mask: Array | None = None,
    ) -> Tensor:
        """Estimate the noise covariances in place, and return the residuals.

        The candidates in the (P,) `shared_mask` get one covariance for all modes. The other
        parameters are those of `update_equations`.
        """
        problem = self.problem
        residuals = compute_residuals(problem, candidates.coefficients)
        scatter = compute_scatter_matrices(residuals, candidates.modes, sample_weights).numpy()
        term_counts = candidates.arrays.terms.sum((2, 3)) / problem.design.n_outputs
        residual_dof = np.maximum(occupancy - term_counts, 0.0)[..., None, None]
        if shared_mask is not None:
            for values in (scatter, residual_dof):
                values[shared_mask] = values[shared_mask].mean(1, keepdims=True)
        covariance = self._estimate_noise_covariance(scatter, residual_dof)
        candidates.arrays.noise_covariance[:] = floor_covariance(covariance, self.variance_floor)
        return residuals

    def _estimate_noise_covariance(self, scatter: Array, residual_dof: Array) -> Array:
        n_modes, n_outputs, _ = self.problem.term_shape
        total_dof = residual_dof.sum(1, keepdims=True)
        covariance = scatter.sum(1, keepdims=True) / np.maximum(total_dof, 1.0)
        if not self.problem.shared_noise:
            prior_count = self.settings.noise_prior_count * n_outputs
            covariance = (scatter + prior_count * covariance) / (residual_dof + prior_count)
        if n_outputs > 1:
            # Correlations are mostly sampling error below 2 samples per mode and output. They are
            # phased in between 2 and 4.
            retained = np.clip(total_dof / (2 * n_outputs * n_modes) - 1, 0.0, 1.0)
            covariance = covariance * (retained + (1 - retained) * np.eye(n_outputs))
        return covariance

    def update_transition(
        self, candidates: Population, counts: Array, constrained: bool = True
    ) -> None:
        """Estimate the transition matrices from (P, K, K) `counts`, in place."""
        constraints = self.problem.constraints if constrained else self.unconstrained
        candidates.arrays.transition[:] = constraints.normalize_counts(
            counts + TRANSITION_PSEUDOCOUNT
        )

    def build_chain(self, candidates: Population, constrained: bool = True) -> ChainScores:
        """Return the candidates' chains. The first mode is uniform unless the user fixed it."""
        n_modes, initial_probs = self.problem.n_modes, self.problem.constraints.initial_probs
        log_initial = np.full((len(candidates), n_modes), -math.log(n_modes))
        if constrained and initial_probs is not None:
            log_initial[:] = compute_log(initial_probs)
        return ChainScores(torch.from_numpy(log_initial), candidates.transition.log())

    def evaluate_samples(self, candidates: Population, residuals: Tensor) -> SampleLikelihoods:
        """Evaluate each sample under each mode, from (P, K, outputs, T) `residuals`."""
        design, (size, n_modes, n_outputs, sample_count) = self.problem.design, residuals.shape
        shape, degrees_of_freedom, irls_weights = (size, n_modes, sample_count), None, None
        if self.problem.is_student:
            degrees_of_freedom = np.full(size * n_modes, INITIAL_DEGREES_OF_FREEDOM)
        scale = candidates.arrays.noise_covariance.reshape(-1, n_outputs, n_outputs)
        noise = NoiseModel(scale, degrees_of_freedom)
        values = noise.compute_squared_distances(
            residuals.numpy().reshape(-1, n_outputs, sample_count)
        )
        if self.problem.is_student:
            irls_weights = torch.from_numpy(noise.compute_irls_weights(values).reshape(shape))
        noise.convert_to_log_densities(values, design.valid_mask)
        log_likelihoods = mask_by_labels(values.reshape(shape), design.dataset.labels)
        return SampleLikelihoods(torch.from_numpy(log_likelihoods), irls_weights)
