"""Exact EM for a switched NARX model with fixed terms.

The E-step is the forward-backward algorithm. With the smoothed mode probabilities gamma[k, t], the
M-step maximizes

    sum_k sum_t gamma[k, t] log p(y[t] - coefficients[k] phi(t) | noise of mode k)

conditionally (Meng and Rubin, 1993): over the Student degrees of freedom, over the coefficients by
weighted least squares, and over the noise covariances subject to a floor. The transition model has
its own M-step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from switchid.core.linalg import floor_covariance
from switchid.core.threads import map_blocks
from switchid.core.types import Array
from switchid.fitting.em import EMProblem
from switchid.model.terms import Term
from switchid.narx.design_matrix import DesignMatrix, Equations
from switchid.narx.least_squares import LeastSquares
from switchid.narx.model import NarxModel
from switchid.narx.noise import (
    INITIAL_DEGREES_OF_FREEDOM,
    NoiseModel,
    compute_student_log_normalizer,
)
from switchid.narx.settings import SETTINGS
from switchid.narx.transitions import export_transitions, initialize_transitions
from switchid.transitions.base import TransitionModel
from switchid.transitions.chain import Chain
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.labels import mask_by_labels
from switchid.transitions.relabeling import is_mode_order_fixed
from switchid.transitions.statistics import TransitionStatistics

# A posterior weight that is negligible in any sum over samples.
_NEGLIGIBLE_WEIGHT = 1e-9
# The weight of the previous covariance in the M-step, which defines it for an empty mode.
_EMPTY_MODE_WEIGHT = 1e-12


@dataclass(frozen=True)
class NarxConstraints:
    """The form of the model to fit, apart from its candidate terms."""

    transitions: TransitionConstraints
    shared: frozenset[Term]
    shared_noise: bool
    is_student: bool
    switch_on: Sequence[Term]
    device: torch.device
    shared_degrees_of_freedom: bool = True
    degrees_of_freedom_bounds: tuple[float, float] = SETTINGS.degrees_of_freedom_bounds

    @property
    def degrees_of_freedom_groups(self) -> Array:
        """(groups, K) bool: the modes of each degrees-of-freedom parameter."""
        mode_count = self.transitions.n_modes
        if self.is_student and not self.shared_degrees_of_freedom:
            return np.eye(mode_count, dtype=bool)
        return np.ones((int(self.is_student), mode_count), bool)


class NarxParameters(NamedTuple):
    equations: Equations
    transitions: TransitionModel

    def permute_modes(self, order: Array) -> NarxParameters:
        """Return the same parameters with mode ``order[k]`` as mode k."""
        permuted = {
            name: values[order]
            for name, values in vars(self.equations).items()
            if values is not None
        }
        return NarxParameters(Equations(**permuted), self.transitions.permute_modes(order))


class NarxStatistics(NamedTuple):
    probs: Array  # (K, T), the smoothed mode probabilities
    transitions: TransitionStatistics
    residuals: Array  # (K, outputs, T)
    log_likelihood: float  # without the prior of the transitions


class NarxProblem(EMProblem[NarxParameters, NarxStatistics]):
    """The estimation problem of a fixed structure.

    Parameters
    ----------
    design : DesignMatrix
    active : (K, outputs, terms) bool
    variance_floor : (outputs,)
    constraints : NarxConstraints

    Attributes
    ----------
    term_mask : (terms,) bool
        The constant and the active terms. The attributes `design` and `active` hold only these.
    features : TransitionFeatures or None
    """

    def __init__(
        self,
        design: DesignMatrix,
        active: Array,
        variance_floor: Array,
        constraints: NarxConstraints,
    ) -> None:
        self.term_mask = active.sum((0, 1)) > 0
        self.term_mask[0] = True
        self.design, self.active = design.select_terms(self.term_mask), active[..., self.term_mask]
        self.variance_floor, self.constraints = variance_floor, constraints
        shared_mask = np.array([term in constraints.shared for term in self.design.terms])
        self.least_squares = LeastSquares(self.design, self.active, shared_mask, constraints.device)
        self.features = None
        if constraints.switch_on:
            values = design.evaluate_terms(constraints.switch_on)
            self.features = TransitionFeatures.from_values(values, design.dataset.offsets)
        self._valid_weights = design.valid_mask.astype(float)

    @cached_property
    def has_missing_features(self) -> bool:
        """Whether any transition within a record lacks a switch term."""
        if self.features is None:
            return False
        is_missing = ~np.isfinite(self.features.values).all(0)
        is_missing[self.design.dataset.offsets[:-1]] = False
        return bool(is_missing.any())

    def count_free_parameters(self, model: NarxModel) -> int:
        """Count the parameters of the fitted `model`, with each tied group counted once."""
        mode_count, output_count, _ = self.active.shape
        tied_count = output_count * int(self.least_squares.shared.sum())
        if self.constraints.shared_noise:
            tied_count += output_count * (output_count + 1) // 2
        initial_count = mode_count - 1 if self.constraints.transitions.learn_initial else 0
        return model.count_parameters() - (mode_count - 1) * tied_count + initial_count

    def convert_equations(self, model: NarxModel) -> Equations:
        """Express the equations of `model` in this design, with this problem's noise type."""
        equations = self.design.extract_equations(model)
        freedom = equations.degrees_of_freedom
        if not self.constraints.is_student:
            freedom = None
        elif freedom is None:
            freedom = np.full(len(self.active), INITIAL_DEGREES_OF_FREEDOM)
        noise_covariance = floor_covariance(equations.noise_covariance, self.variance_floor)
        return Equations(self.active, equations.coefficients, noise_covariance, freedom)

    def initialize_transitions(self, model: NarxModel, *, is_prior_mean: bool) -> TransitionModel:
        """Project the transitions of `model` onto this problem's constraints and features."""
        return initialize_transitions(
            model,
            self.design.dataset,
            self.constraints.transitions,
            tuple(map(self.design.notation.format_term, self.constraints.switch_on)),
            self.features,
            is_prior_mean,
        )

    def initialize_parameters(
        self, model: NarxModel, transitions: TransitionModel, probs: Array
    ) -> NarxParameters:
        """Fit the active terms to the (K, T) mode probabilities `probs`, starting from `model`."""
        equations, is_estimated = self.convert_equations(model), self.active.copy()
        is_estimated[..., 0] = True
        equations = replace(equations, coefficients=equations.coefficients * is_estimated)
        residuals = self.compute_residuals(equations)
        return NarxParameters(self._update_equations(equations, probs, residuals), transitions)

    def compute_residuals(self, equations: Equations) -> Array:
        """Compute each mode's residuals, (K, outputs, T)."""
        term_count, columns = self.design.n_terms, self.design.columns
        residuals = np.empty((*self.active.shape[:2], columns.shape[1]))

        def fill_block(block: slice) -> None:
            predictions = equations.coefficients @ columns[:term_count, block]
            np.subtract(columns[term_count:, block], predictions, out=residuals[..., block])

        map_blocks(fill_block, columns.shape[1])
        return residuals

    def compute_mode_log_likelihoods(self, equations: Equations, residuals: Array) -> Array:
        """Compute the (K, T) log densities of `residuals`; -inf for modes that labels exclude."""
        noise = NoiseModel(equations.noise_covariance, equations.degrees_of_freedom)
        log_likelihoods = np.empty((len(residuals), residuals.shape[2]))

        def fill_block(block: slice) -> None:
            values = np.ascontiguousarray(residuals[..., block])
            zeros, valid_mask = np.zeros(values.shape[1:]), self.design.valid_mask[block]
            noise.fill_squared_distances(values, zeros, log_likelihoods, block.start)
            noise.convert_to_log_densities(log_likelihoods, valid_mask, block.start)

        map_blocks(fill_block, log_likelihoods.shape[1])
        return mask_by_labels(log_likelihoods, self.design.dataset.labels)

    def build_chain(self, transitions: TransitionModel) -> Chain:
        return transitions.build_chain(None if self.features is None else self.features.values)

    def compute_occupancy(self, probs: Array) -> Array:
        """Compute the (K,) expected numbers of valid samples from (K, T) `probs`."""
        return probs @ self._valid_weights

    def compute_sample_weights(self, equations: Equations, probs: Array, residuals: Array) -> Array:
        """Compute the (K, T) least-squares weights: `probs`, times any IRLS weights."""
        if equations.degrees_of_freedom is None:
            return probs
        noise = NoiseModel(equations.noise_covariance, equations.degrees_of_freedom)
        return probs * noise.compute_irls_weights(noise.compute_squared_distances(residuals))

    def run_e_step(self, parameters: NarxParameters) -> tuple[NarxStatistics, float]:
        equations, transitions = parameters
        residuals, offsets = self.compute_residuals(equations), self.design.dataset.offsets
        chain = self.build_chain(transitions)
        state_probs, counts, log_likelihood = chain.run_forward_backward(
            self.compute_mode_log_likelihoods(equations, residuals), offsets
        )
        statistics = NarxStatistics(
            chain.sum_by_mode(state_probs),
            TransitionStatistics.from_posterior(state_probs, counts, offsets),
            residuals,
            log_likelihood + self.design.log_jacobian,
        )
        return statistics, statistics.log_likelihood + transitions.compute_log_prior(self.features)

    def run_m_step(self, statistics: NarxStatistics, parameters: NarxParameters) -> NarxParameters:
        return NarxParameters(
            self._update_equations(parameters.equations, statistics.probs, statistics.residuals),
            parameters.transitions.maximize(statistics.transitions, self.features),
        )

    def _update_equations(self, equations: Equations, probs: Array, residuals: Array) -> Equations:
        if equations.degrees_of_freedom is not None:
            freedom = self._update_degrees_of_freedom(equations, probs, residuals)
            equations = replace(equations, degrees_of_freedom=freedom)
        coefficients, scatter = self.least_squares.update_coefficients(
            equations.coefficients,
            equations.noise_covariance,
            residuals,
            self.compute_sample_weights(equations, probs, residuals),
        )
        occupancy = self.compute_occupancy(probs)[:, None, None]
        if self.constraints.shared_noise:
            covariance = np.broadcast_to(scatter.sum(0) / occupancy.sum(), scatter.shape)
        else:
            scatter = scatter + _EMPTY_MODE_WEIGHT * equations.noise_covariance
            covariance = scatter / (occupancy + _EMPTY_MODE_WEIGHT)
        covariance = floor_covariance(covariance, self.variance_floor)
        return replace(equations, coefficients=coefficients, noise_covariance=covariance)

    def _update_degrees_of_freedom(
        self, equations: Equations, probs: Array, residuals: Array
    ) -> Array:
        assert equations.degrees_of_freedom is not None
        distances = NoiseModel(equations.noise_covariance).compute_squared_distances(residuals)
        has_weight = probs * self._valid_weights > _NEGLIGIBLE_WEIGHT
        freedom = equations.degrees_of_freedom.copy()
        for mode_mask in self.constraints.degrees_of_freedom_groups:
            mask = has_weight & mode_mask[:, None]
            freedom[mode_mask] = self._maximize_student_likelihood(
                probs[mask], distances[mask], freedom[mode_mask][0]
            )
        return freedom

    def _maximize_student_likelihood(
        self, weights: Array, squared_distances: Array, previous: float
    ) -> float:
        """Return degrees of freedom whose weighted likelihood is at least that of `previous`."""
        output_count = self.design.n_outputs

        def compute_loss(log_freedom: float) -> float:
            freedom = np.exp(log_freedom)
            loss = (freedom + output_count) / 2 * weights @ np.log1p(squared_distances / freedom)
            log_normalizer = compute_student_log_normalizer(freedom, output_count)
            return float(loss - weights.sum() * log_normalizer)

        optimum = minimize_scalar(
            compute_loss,
            bounds=np.log(self.constraints.degrees_of_freedom_bounds),
            options={"xatol": SETTINGS.log_degrees_of_freedom_tolerance},
        )
        return previous if optimum.fun >= compute_loss(np.log(previous)) else np.exp(optimum.x)

    def get_history_scalars(
        self, statistics: NarxStatistics, parameters: NarxParameters
    ) -> dict[str, float]:
        fractions = statistics.probs.mean(1).tolist()
        labels = self.design.dataset.labels
        if not is_mode_order_fixed(self.constraints.transitions, labels, has_init=False):
            fractions.sort(reverse=True)
        scalars = {f"share/{mode}": fraction for mode, fraction in enumerate(fractions)}
        return scalars | {"log_likelihood": statistics.log_likelihood}

    def build_model(self, parameters: NarxParameters) -> NarxModel:
        transitions = export_transitions(parameters.transitions)
        return self.design.build_model(
            parameters.equations, transitions, self.constraints.switch_on
        )
