"""Batched least squares for a population: (11), (5) and (6) of Bianchi et al. (2020).

Each equation uses few of the candidate terms, so the normal equations are packed to the n terms
of the largest mode, and all P * K * outputs systems are solved in one call.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array
from switchid.kernels import least_squares as kernels
from switchid.kernels.residuals import compute_sparse_residuals
from switchid.narx.least_squares import build_intercept_constraints, solve_normal_equations
from switchid.narx.search.problem import SearchProblem

# Below this fraction of nonzero coefficients, the sparse kernel is faster than a dense product.
_MAX_SPARSE_DENSITY = 0.25
_HARD_ASSIGNMENTS = np.empty((0, 0, 0))


class PackedTerms(NamedTuple):
    """The terms of P candidates, restricted to n columns per mode.

    Attributes
    ----------
    indices : (P, K, n) int
        Design columns: the terms that any output of the mode uses, then padding.
    active : (P, K, outputs, n) bool
    """

    indices: Array
    active: Array

    @classmethod
    def from_mask(cls, terms: Array) -> PackedTerms:
        """Pack a (P, K, outputs, terms) mask."""
        used = terms.any(2)
        indices = (~used).argsort(kind="stable")[..., : max(used.sum(-1).max(), 1)].copy()
        return cls(indices, terms.take(_flatten_indices(indices, terms.shape)))

    def unpack_values(self, packed: Tensor, n_terms: int) -> Tensor:
        """Scatter (P, K, outputs, n) values into zeros of shape (P, K, outputs, `n_terms`)."""
        source = packed.numpy()
        values = np.zeros((*source.shape[:-1], n_terms), source.dtype)
        values.put(_flatten_indices(self.indices, values.shape), source)
        return torch.from_numpy(values)


def _flatten_indices(indices: Array, shape: tuple[int, ...]) -> Array:
    """Convert (P, K, n) term indices to flat indices into a (P, K, outputs, terms) array."""
    starts = np.arange(0, math.prod(shape), shape[-1]).reshape(*shape[:-1], 1)
    return starts + indices[:, :, None]


def to_kernel_weights(sample_weights: Tensor | None) -> Array:
    """Return the kernels' form of (P, K, T) weights, or of None for hard assignments."""
    return _HARD_ASSIGNMENTS if sample_weights is None else sample_weights.numpy()


def build_normal_equations(
    problem: SearchProblem,
    terms: PackedTerms,
    modes: Tensor,
    ridge: float,
    sample_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Accumulate the normal equations of every candidate, mode and output.

    Parameters
    ----------
    modes : (P, T)
        The samples of each mode.
    ridge : float
        Added to the diagonal. It is the only entry of an inactive term.
    sample_weights : (P, K, T), optional
        Replaces `modes`.

    Returns
    -------
    matrices : (P, K, outputs, n, n)
    rhs : (P, K, outputs, n)
    """
    matrices, rhs = kernels.build_normal_equations(
        problem.design.columns,
        problem.design.valid_mask,
        modes.numpy(),
        to_kernel_weights(sample_weights),
        terms.indices,
        terms.active,
        ridge,
        GRAM_RESOLUTION,
    )
    return torch.from_numpy(matrices), torch.from_numpy(rhs)


def estimate_coefficients(
    problem: SearchProblem, terms: Tensor, modes: Tensor, sample_weights: Tensor | None = None
) -> Tensor:
    """Return the (P, K, outputs, terms) least-squares coefficients on a centered design.

    The constant column is always estimated. Where `terms` omits it, the intercept in the user's
    units is constrained to zero.
    """
    estimated = terms.numpy().copy()
    omits_intercept = ~estimated[..., :1]
    estimated[..., 0] = True
    packed = PackedTerms.from_mask(estimated)
    matrices, rhs = build_normal_equations(problem, packed, modes, GRAM_RESOLUTION, sample_weights)
    constraints = build_intercept_constraints(
        problem.design,
        packed.indices[:, :, None, None],
        np.arange(problem.design.n_outputs)[:, None],
        (packed.active & omits_intercept)[..., None, :],
    )
    solution = solve_normal_equations(matrices, rhs, constraints, problem.device)
    return packed.unpack_values(solution, problem.design.n_terms)


def estimate_ridge_coefficients(
    problem: SearchProblem, terms: PackedTerms, modes: Tensor, ridge: float
) -> Tensor:
    """Return the packed (P, K, outputs, n) solutions of (11), on an unscaled design."""
    matrices, rhs = build_normal_equations(problem, terms, modes, ridge)
    return solve_normal_equations(matrices, rhs, device=problem.device).contiguous()


def compute_ridge_variances(
    problem: SearchProblem, terms: PackedTerms, modes: Tensor, ridge: float
) -> Tensor:
    """Return the diagonal of (6): the variances of the ridge coefficients under unit noise."""
    matrices, _ = build_normal_equations(problem, terms, modes, ridge)
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    inverses = solve_normal_equations(matrices, identity.expand_as(matrices), device=problem.device)
    return ((inverses @ (matrices - ridge * identity)) * inverses).sum(-1)


def compute_residuals(problem: SearchProblem, coefficients: Tensor) -> Tensor:
    """Return the (P, K, outputs, T) residuals of (P, K, outputs, terms) `coefficients`."""
    design, values = problem.design, coefficients.numpy()
    if np.count_nonzero(values) < _MAX_SPARSE_DENSITY * values.size:
        return torch.from_numpy(compute_sparse_residuals(design.columns, values))
    regressors, outputs = problem.columns.split_with_sizes((design.n_terms, design.n_outputs))
    return (coefficients.neg().to(problem.device) @ regressors).add_(outputs).cpu()


def compute_scatter_matrices(
    residuals: Tensor, modes: Tensor, sample_weights: Tensor | None = None
) -> Tensor:
    """Return each mode's weighted sum of residual outer products, (P, K, outputs, outputs)."""
    weights = to_kernel_weights(sample_weights)
    scatter = kernels.compute_scatter_matrices(residuals.numpy(), modes.numpy(), weights)
    return torch.from_numpy(scatter)
