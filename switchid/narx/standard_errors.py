"""Standard errors of a NARX fit, conditional on its terms.

The gradient of the log-likelihood follows from one E-step by Fisher's identity,

    grad log p(y | theta) = E[grad log p(y, modes | theta) | y].

`fitting.covariance` differentiates it to obtain the observed information, and the delta method
maps the covariance to the model's attributes.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import null_space
from scipy.special import digamma, softmax

from switchid.core.limits import MAX_PARAMETERS_WITH_ERRORS
from switchid.core.threads import limit_library_threads
from switchid.core.types import Array
from switchid.fitting import covariance
from switchid.fitting.covariance import LocalLikelihood, ParameterCovariance, StandardErrors
from switchid.fitting.whiteness import compute_innovations, run_whiteness_test
from switchid.narx.em import NarxParameters, NarxProblem, NarxStatistics
from switchid.narx.model import NarxModel
from switchid.narx.noise import NoiseModel
from switchid.narx.settings import SETTINGS
from switchid.transitions.chain import compute_log
from switchid.transitions.logistic import LogisticTransitions


class _ResidualScores(NamedTuple):
    precision: Array  # (K, outputs, outputs)
    unweighted: Array  # (K, outputs, T), the precision times the residuals
    weighted: Array  # (K, outputs, T), times the least-squares weights


class LocalCoordinates:
    """The free parameters as one vector that is zero at `estimate`.

    The blocks are the coefficients (in the null space of their constraints), the noise covariances,
    the degrees of freedom and the transition logits. Each coordinate is scaled to a standard error
    of about 1.
    """

    def __init__(self, problem: NarxProblem, estimate: NarxParameters) -> None:
        self.problem, self.estimate = problem, estimate
        self.model = problem.build_model(estimate)
        self.statistics = problem.run_e_step(estimate)[0]
        self.block = problem.least_squares.build_block(np.ones(problem.active.shape[:2], bool))
        self.coefficient_basis = self._build_coefficient_basis()
        self.noise_basis = self._build_noise_basis()
        self.freedom_basis = problem.constraints.degrees_of_freedom_groups.astype(float)

        counts = estimate.transitions.count_transitions(
            self.statistics.transitions, problem.features
        )
        is_observed = counts >= SETTINGS.min_transition_count
        is_reference = np.arange(len(counts)) == counts.argmax(1)[:, None]
        self.boundary_mask = ~is_observed & (estimate.transitions.transition > 0)
        self.logits = estimate.transitions.compute_logits(problem.features)
        shape = self.logits.shape
        self.logit_mask = np.broadcast_to((is_observed & ~is_reference)[..., None], shape)
        self.logit_scales = np.broadcast_to((1 + counts[..., None]) ** -0.5, shape)[self.logit_mask]

        self.emission_size = self.coefficient_basis.shape[1] + len(self.noise_basis)
        self.block_ends = np.cumsum(
            [self.coefficient_basis.shape[1], len(self.noise_basis), len(self.freedom_basis)]
        )
        self.size = int(self.block_ends[-1]) + len(self.logit_scales)

    def _build_coefficient_basis(self) -> Array:
        """Return (coefficients, free directions), whitened by the complete-data information."""
        block, statistics = self.block, self.statistics
        gram = self.problem.least_squares.compute_moments(
            statistics.residuals, statistics.probs
        ).gram
        basis = np.eye(len(block.term))
        if len(block.constraint_target):
            basis = null_space(block.constraint_matrix)
        precision = np.linalg.inv(self.estimate.equations.noise_covariance)
        values, vectors = np.linalg.eigh(basis.T @ block.assemble_hessian(gram, precision) @ basis)
        return basis @ vectors / np.sqrt(values.clip(1e-16 * values.max(initial=1.0)))

    def _build_noise_basis(self) -> Array:
        """Return (directions, K, outputs, outputs), whitened so that steps stay definite."""
        noise_covariance = self.estimate.equations.noise_covariance
        rows, columns = np.tril_indices(noise_covariance.shape[1])
        symmetric_basis = np.zeros((len(rows), *noise_covariance.shape[1:]))
        indices = np.arange(len(rows))
        symmetric_basis[indices, rows, columns] = symmetric_basis[indices, columns, rows] = 1.0
        factor = np.linalg.cholesky(noise_covariance)
        directions = np.einsum("kab,nbc,kdc->knad", factor, symmetric_basis, factor)
        occupancy = self.problem.compute_occupancy(self.statistics.probs) + 1.0
        if self.problem.constraints.shared_noise:
            return directions.swapaxes(0, 1) / np.sqrt(occupancy.sum())
        by_mode = np.einsum("knab,kl->knlab", directions, np.diag(occupancy**-0.5))
        return by_mode.reshape(-1, *noise_covariance.shape)

    def build_parameters(self, point: Array) -> NarxParameters:
        """Map (size,) coordinates to parameters."""
        equations, transitions = self.estimate
        coefficient_step, noise_step, freedom_step, logit_step = np.split(point, self.block_ends)
        coefficients, logits = equations.coefficients.copy(), self.logits.copy()
        coefficients[self.block.indices] += self.coefficient_basis @ coefficient_step
        logits[self.logit_mask] += self.logit_scales * logit_step
        freedom = equations.degrees_of_freedom
        if freedom is not None:
            freedom = freedom + freedom_step @ self.freedom_basis
        noise_change = np.tensordot(noise_step, self.noise_basis, 1)
        equations = replace(
            equations,
            coefficients=coefficients,
            noise_covariance=equations.noise_covariance + noise_change,
            degrees_of_freedom=freedom,
        )
        return NarxParameters(equations, transitions.replace_logits(logits, self.problem.features))

    def _compute_residual_scores(
        self, parameters: NarxParameters, statistics: NarxStatistics
    ) -> _ResidualScores:
        equations, residuals = parameters.equations, statistics.residuals
        precision = np.linalg.inv(equations.noise_covariance)
        scores = precision @ residuals
        weights = self.problem.compute_sample_weights(equations, statistics.probs, residuals)
        return _ResidualScores(precision, scores, scores * weights[:, None])

    def compute_gradient(self, point: Array) -> Array:
        """Compute the (size,) gradient of the log-likelihood at `point`."""
        problem, design, parameters = (
            self.problem,
            self.problem.design,
            self.build_parameters(point),
        )
        equations, transitions = parameters
        statistics = problem.run_e_step(parameters)[0]
        precision, unweighted, weighted = self._compute_residual_scores(parameters, statistics)
        probs = statistics.probs * design.valid_mask
        coefficient_score = (weighted @ design.columns[: design.n_terms].T)[self.block.indices]
        noise_score = weighted @ unweighted.mT - probs.sum(1)[:, None, None] * precision
        blocks = [
            coefficient_score @ self.coefficient_basis,
            np.tensordot(self.noise_basis, noise_score, 3) / 2,
        ]
        if equations.degrees_of_freedom is not None:
            freedom, output_count = equations.degrees_of_freedom[:, None], design.n_outputs
            noise = NoiseModel(equations.noise_covariance)
            ratio = noise.compute_squared_distances(statistics.residuals) / freedom
            scores = ((freedom + output_count) * ratio / (1 + ratio) - output_count) / freedom
            scores += digamma((freedom + output_count) / 2) - digamma(freedom / 2) - np.log1p(ratio)
            blocks.append(self.freedom_basis @ np.vecdot(probs, scores) / 2)
        logit_score = transitions.compute_score(statistics.transitions, problem.features)
        return np.concatenate([*blocks, logit_score[self.logit_mask] * self.logit_scales])

    def compute_sample_scores(self) -> Array:
        """Compute the (valid samples, emission_size) contributions to the gradient at zero."""
        design, block, statistics = self.problem.design, self.block, self.statistics
        precision, unweighted, weighted = self._compute_residual_scores(self.estimate, statistics)
        coefficient_scores = weighted[block.mode, block.output] * design.columns[block.term]
        scores = list(self.coefficient_basis.T @ coefficient_scores)
        for direction in self.noise_basis:
            traces = np.einsum("kab,kab->k", direction, precision) @ statistics.probs
            scores.append((np.einsum("kat,kat->t", direction @ weighted, unweighted) - traces) / 2)
        return np.array(scores)[:, design.valid_mask].T

    def estimate_covariance(self) -> ParameterCovariance:
        """Estimate the covariance of the coordinates."""
        likelihood = LocalLikelihood(
            self.size, self.emission_size, self.compute_gradient, self.compute_sample_scores
        )
        innovations = compute_innovations(self.model, self.problem.design.dataset, 0)
        return covariance.estimate_covariance(likelihood, run_whiteness_test(innovations))

    def compute_attributes(self, point: Array) -> dict[str, Array]:
        """Compute the model's attributes at `point`, in the parameterization of `model`."""
        design = self.problem.design
        equations, transitions = self.build_parameters(point)
        output_scales = design.scales[design.n_terms :]
        coefficients = design.unscale_coefficients(equations.coefficients)
        attributes = {
            "coefficients": coefficients[..., equations.active.any((0, 1))],
            "noise_variance": equations.noise_covariance * np.outer(output_scales, output_scales),
            "transition": transitions.transition,
        }
        if equations.degrees_of_freedom is not None:
            attributes["degrees_of_freedom"] = equations.degrees_of_freedom
        exported = self.model.polynomial.transitions
        if isinstance(transitions, LogisticTransitions) and isinstance(
            exported, LogisticTransitions
        ):
            weights, transition = transitions.weights, self.estimate.transitions.transition
            shift = weights @ (exported.centers - transitions.centers)
            attributes["transition"] = softmax(compute_log(transitions.transition) + shift, axis=1)
            # A step can change which transition is the most probable, so fix the reference.
            reference = weights[np.arange(len(weights)), transition.argmax(1), None]
            attributes["switch_weights"] = np.where(
                transition[..., None] > 0, weights - reference, 0
            )
        return attributes


@limit_library_threads()
def compute_standard_errors(
    problem: NarxProblem, estimate: NarxParameters
) -> StandardErrors | None:
    """Compute the standard errors, or return None above `MAX_PARAMETERS_WITH_ERRORS`."""
    if problem.count_free_parameters(problem.build_model(estimate)) > MAX_PARAMETERS_WITH_ERRORS:
        return None
    coordinates = LocalCoordinates(problem, estimate)
    template = coordinates.compute_attributes(np.zeros(coordinates.size))

    def compute_values(point: Array) -> Array:
        attributes = coordinates.compute_attributes(point)
        return np.concatenate([values.ravel() for values in attributes.values()])

    def format_errors(errors: Array) -> dict[str, Any]:
        parts = np.split(errors, np.cumsum([values.size for values in template.values()]))
        by_name = {name: part.reshape(template[name].shape) for name, part in zip(template, parts)}
        return _format_errors(coordinates.model, by_name, coordinates.boundary_mask)

    step = covariance.SETTINGS.difference_step
    differences = [compute_values(h) - compute_values(-h) for h in step * np.eye(coordinates.size)]
    jacobian = np.stack(differences, axis=1) / (2 * step)
    return coordinates.estimate_covariance().build_standard_errors(jacobian, format_errors)


def _format_errors(
    model: NarxModel, errors: dict[str, Array], boundary_mask: Array
) -> dict[str, Any]:
    """Arrange `errors` like the attributes of `model`, with NaN for transitions on the boundary."""
    errors["transition"][boundary_mask] = np.nan
    formatted: dict[str, Any] = {name: torch.from_numpy(values) for name, values in errors.items()}
    formatted["coefficients"] = model.format_by_term(errors["coefficients"])
    formatted["noise_variance"] = formatted["noise_variance"].reshape(model.noise_variance.shape)
    if model.switch_weights:
        errors["switch_weights"][boundary_mask] = np.nan
        by_term = torch.from_numpy(errors["switch_weights"]).permute(2, 0, 1)
        formatted["switch_weights"] = dict(zip(model.switch_weights, by_term))
    return formatted
