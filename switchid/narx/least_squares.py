"""Equality-constrained weighted least squares for NARX equations.

The coefficients b minimize ``b' H b / 2 - g' b`` subject to ``C b = d``, where H and g are the
weighted normal equations. `solve_normal_equations` solves the KKT system

    [H  C'] [b     ]   [g]
    [C  0 ] [lambda] = [d]

for the default search, for the ridge regression of the published search and for the EM M-step.
Regressors are centered, so every equation has a constant column. An equation without an intercept
in the user's units is constrained to pass through their origin (`build_intercept_constraints`).

H and g are accumulated in two ways, because the sums differ. The M-step must include every sample
in every mode, or the likelihood could decrease, so it takes the dense products below. The search
sums over the samples assigned to a mode (`kernels.least_squares`), about T / K of them.
Stepwise selection (`kernels.stepwise`) solves no system: it needs the residual sum of squares of
every neighboring term set, which the sweep operator gives by rank-one updates.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.threads import map_parallel, split_range
from switchid.core.torch_utils import CPU
from switchid.core.types import Array
from switchid.narx.design_matrix import DesignMatrix

# Up to this many coefficients, one joint solve is faster than one per independent block.
_MAX_JOINT_COEFFICIENTS = 100
# Samples per matrix product, so that its factors stay in the CPU cache.
_BLOCK_LENGTH = 8192
# Replaces the zero block of the KKT matrix. It vanishes in rounding, except that it keeps the
# system nonsingular where a constraint is all zeros.
_ZERO_CONSTRAINT_PIVOT = -1e-200


class LinearConstraints(NamedTuple):
    """``matrix @ coefficients == target``. A row of zeros with target 0 constrains nothing."""

    matrix: Tensor  # (..., constraints, n)
    target: Tensor  # (..., constraints)


def build_intercept_constraints(
    design: DesignMatrix, term_indices: Array, output_indices: Array, mask: Array
) -> LinearConstraints:
    """Constrain equations to have a zero intercept in the user's units.

    That intercept is the equation's value at `design.origin`, where every raw term is zero.

    Parameters
    ----------
    design : DesignMatrix
    term_indices : int, broadcastable to `mask`
        The design column of each coefficient.
    output_indices : int, broadcastable to (..., constraints)
        The output of each constrained equation.
    mask : (..., constraints, n) bool
        The coefficients of each constrained equation. An all-False row is no constraint.

    Returns
    -------
    LinearConstraints
    """
    matrix = design.origin[term_indices] * mask
    target = design.origin[design.n_terms + output_indices] * mask.any(-1)
    return LinearConstraints(torch.from_numpy(matrix), torch.from_numpy(target))


def solve_normal_equations(
    matrix: Tensor,
    rhs: Tensor,
    constraints: LinearConstraints | None = None,
    device: torch.device = CPU,
) -> Tensor:
    """Solve a batch of normal equations under optional equality constraints.

    Parameters
    ----------
    matrix : (..., n, n)
    rhs : (..., n), or (..., n, m) if there are no constraints
    constraints : LinearConstraints, optional
    device : torch.device
        Where the factorization runs.

    Returns
    -------
    Tensor
        On the CPU, with the shape of `rhs`. Non-finite entries of a singular system are set to 0.
    """
    size = matrix.shape[-1]
    if constraints is not None:
        rows = constraints.matrix
        corner = torch.full_like(constraints.target, _ZERO_CONSTRAINT_PIVOT).diag_embed()
        matrix = torch.cat((torch.cat((matrix, rows.mT), -1), torch.cat((rows, corner), -1)), -2)
        rhs = torch.cat((rhs, constraints.target), -1)
    if device != CPU:
        matrix, rhs = matrix.to(device), rhs.to(device)
    solution = torch.linalg.solve_ex(matrix, rhs).result.nan_to_num_(0.0, 0.0, 0.0).cpu()
    return solution.narrow(matrix.ndim - 2, 0, size)


class WeightedMoments(NamedTuple):
    """Each mode's weighted sums of products."""

    gram: Array  # (K, terms, terms): regressors by regressors
    cross: Array  # (K, outputs, terms): residuals by regressors
    scatter: Array  # (K, outputs, outputs): residuals by residuals


@dataclass(frozen=True)
class CoefficientBlock:
    """Coefficients that are estimated jointly, and their linear constraints.

    Attributes
    ----------
    mode, output, term : (n,) int
        Indices into the (K, outputs, terms) coefficients.
    constraint_matrix : (constraints, n)
    constraint_target : (constraints,)
    """

    mode: Array
    output: Array
    term: Array
    constraint_matrix: Array
    constraint_target: Array

    @property
    def indices(self) -> tuple[Array, Array, Array]:
        return self.mode, self.output, self.term

    def assemble_hessian(self, gram: Array, precision: Array) -> Array:
        """Return the (n, n) normal matrix of generalized least squares.

        Parameters
        ----------
        gram : (K, terms, terms)
        precision : (K, outputs, outputs)
            Each mode's inverse noise covariance.
        """
        mode = self.mode[:, None]
        return (
            gram[mode, self.term[:, None], self.term]
            * precision[mode, self.output[:, None], self.output]
            * (mode == self.mode)
        )

    def compute_newton_step(self, hessian: Array, gradient: Array, coefficients: Array) -> Array:
        """Return the (n,) step from `coefficients` to the constrained optimum."""
        # Equilibration makes the ridge relative to each coefficient's own information.
        diagonal = hessian.diagonal()
        scale = 1 / np.sqrt(diagonal + 1e-12 * diagonal.max() + 1e-300)
        matrix = hessian * scale * scale[:, None] + GRAM_RESOLUTION * np.eye(len(scale))
        rows = self.constraint_matrix * scale
        norms = np.linalg.norm(rows, axis=1)
        violation = self.constraint_target - self.constraint_matrix @ coefficients
        constraints = LinearConstraints(
            torch.from_numpy(rows / norms[:, None]), torch.from_numpy(violation / norms)
        )
        step = solve_normal_equations(
            torch.from_numpy(matrix), torch.from_numpy(gradient * scale), constraints
        )
        return step.numpy() * scale


@dataclass(frozen=True)
class LeastSquares:
    """The M-step of the coefficients of a fixed term set.

    Attributes
    ----------
    design : DesignMatrix
    active : (K, outputs, terms) bool
    shared : (terms,) bool
        Terms with one coefficient for all modes.
    device : torch.device
        Where the moments are accumulated.
    """

    design: DesignMatrix
    active: Array
    shared: Array
    device: torch.device

    @cached_property
    def _is_coupled(self) -> bool:
        """Whether generalized least squares differs from one regression per output."""
        return bool(self.shared.any() or (self.active != self.active[:, :1]).any())

    @cached_property
    def _blocks(self) -> list[CoefficientBlock]:
        n_modes, n_outputs, _ = self.active.shape
        block_index = np.arange(n_modes * n_outputs).reshape(n_modes, n_outputs)
        if self.shared.any() or self.active.sum() <= _MAX_JOINT_COEFFICIENTS:
            block_index[:] = 0
        elif self._is_coupled:
            block_index //= n_outputs
        return [self.build_block(block_index == index) for index in range(block_index.max() + 1)]

    @cached_property
    def _columns(self) -> Tensor:
        return torch.from_numpy(self.design.columns).to(self.device)

    @cached_property
    def _term_indices(self) -> list[Array]:
        """Each mode's design columns: the constant, and the terms of any of its outputs."""
        used = self.active.any(1)
        used[:, 0] = True
        return [np.flatnonzero(mask) for mask in used]

    def build_block(self, equation_mask: Array) -> CoefficientBlock:
        """Return the coefficients and constraints of the equations in a (K, outputs) mask."""
        estimated = self.active & equation_mask[..., None]
        estimated[..., 0] = equation_mask
        mode, output, term = np.nonzero(estimated)
        modes, outputs = np.nonzero(equation_mask)
        membership = (mode == modes[:, None]) & (output == outputs[:, None])
        intercepts = build_intercept_constraints(self.design, term, outputs, membership)
        intercept_rows, has_intercept = intercepts.matrix.numpy(), self.active[modes, outputs, 0]
        rows = [intercept_rows[~has_intercept]]
        for shared_term in np.flatnonzero(self.shared):
            values = membership * (term == shared_term) * 1.0 if shared_term else intercept_rows
            # Shared terms imply one block, whose first equations are those of mode 0.
            rows.append((values - values[outputs])[modes > 0])
        matrix = np.concatenate(rows)
        target = np.zeros(len(matrix))
        target[: len(rows[0])] = intercepts.target.numpy()[~has_intercept]
        return CoefficientBlock(mode, output, term, matrix, target)

    def compute_moments(self, residuals: Array, sample_weights: Array) -> WeightedMoments:
        """Accumulate each mode's weighted moments over its active terms.

        Parameters
        ----------
        residuals : (K, outputs, T)
        sample_weights : (K, T)

        Returns
        -------
        WeightedMoments
        """
        n_modes, n_outputs, n_terms = self.active.shape
        gram, cross = np.zeros((n_modes, n_terms, n_terms)), np.zeros(self.active.shape)
        scatter = np.empty((n_modes, n_outputs, n_outputs))
        columns, term_indices = self._columns, self._term_indices

        @torch.inference_mode()
        def accumulate_mode(mode: int) -> None:
            terms, size = term_indices[mode], len(term_indices[mode])
            index, mode_residuals, weights = (
                torch.from_numpy(array).to(self.device)
                for array in (terms, residuals[mode], sample_weights[mode])
            )
            products = columns.new_zeros((size + n_outputs, size + n_outputs))
            for block in split_range(len(weights), _BLOCK_LENGTH):
                stacked = columns.new_empty((size + n_outputs, block.stop - block.start))
                torch.index_select(columns[:, block], 0, index, out=stacked[:size])
                stacked[size:] = mode_residuals[:, block]
                products.addmm_(stacked * weights[block], stacked.T)
            sums = products.cpu().numpy()
            gram[mode, terms[:, None], terms] = sums[:size, :size]
            cross[mode][:, terms], scatter[mode] = sums[size:, :size], sums[size:, size:]

        map_parallel(accumulate_mode, range(n_modes), sample_weights.size)
        return WeightedMoments(gram, cross, scatter)

    def update_coefficients(
        self, coefficients: Array, noise_covariance: Array, residuals: Array, sample_weights: Array
    ) -> tuple[Array, Array]:
        """Maximize the expected log-likelihood over the coefficients.

        The system is solved for the correction to `coefficients`, which stays accurate when the
        noise is many orders of magnitude below the signal.

        Parameters
        ----------
        coefficients : (K, outputs, terms)
        noise_covariance : (K, outputs, outputs)
        residuals : (K, outputs, T)
            The residuals of `coefficients`.
        sample_weights : (K, T)

        Returns
        -------
        coefficients : (K, outputs, terms)
        scatter : (K, outputs, outputs)
            The weighted scatter matrices of the new residuals.
        """
        gram, cross, scatter = self.compute_moments(residuals, sample_weights)
        if not self._is_coupled:
            noise_covariance = noise_covariance * np.eye(noise_covariance.shape[1])
        precision = np.linalg.inv(noise_covariance)
        gradient, step = precision @ cross, np.zeros(coefficients.shape)
        for block in self._blocks:
            step[block.indices] = block.compute_newton_step(
                block.assemble_hessian(gram, precision),
                gradient[block.indices],
                coefficients[block.indices],
            )
        reduction = step @ (cross - step @ gram / 2).swapaxes(1, 2)
        return coefficients + step, scatter - reduction - reduction.swapaxes(1, 2)
