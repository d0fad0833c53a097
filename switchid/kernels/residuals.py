"""Residuals ``y[t] - b' x[t]`` of every sample under every mode, for sparse coefficients b.

`columns` is (terms + outputs, T): the regressors x, then the outputs y. Zero coefficients are
skipped, so the cost is proportional to the number of active terms.
"""

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel, inline_kernel


@inline_kernel
def _subtract_terms(
    residual: Array, output: Array, columns: Array, term_indices: Array, coefficients: Array
) -> None:
    """Write one equation's residual. The loop is store-bound, so each pass applies two terms."""
    source, pending_column, pending_coefficient = output, output, 0.0
    for i in range(len(coefficients)):
        coefficient, column = coefficients[i], columns[term_indices[i]]
        if coefficient != 0 and pending_coefficient == 0:
            pending_column, pending_coefficient = column, coefficient
        elif coefficient != 0:
            for t in range(len(residual)):
                residual[t] = (
                    source[t] - pending_coefficient * pending_column[t] - coefficient * column[t]
                )
            source, pending_coefficient = residual, 0.0
    if pending_coefficient != 0 or source is not residual:
        for t in range(len(residual)):
            residual[t] = source[t] - pending_coefficient * pending_column[t]


@compile_kernel
def compute_sparse_residuals(columns: Array, coefficients: Array) -> Array:
    """Return the (P, K, outputs, T) residuals of (P, K, outputs, terms) `coefficients`."""
    n_candidates, n_modes, n_outputs, n_terms = coefficients.shape
    residuals = np.empty((n_candidates, n_modes, n_outputs, columns.shape[1]))
    term_indices = np.arange(n_terms)
    for candidate in range(n_candidates):
        for mode in range(n_modes):
            for output in range(n_outputs):
                index, target = (candidate, mode, output), columns[n_terms + output]
                _subtract_terms(
                    residuals[index], target, columns, term_indices, coefficients[index]
                )
    return residuals


@compile_kernel
def compute_negative_squared_errors(
    columns: Array, term_indices: Array, coefficients: Array, out: Array
) -> None:
    """Write minus the squared residuals, summed over the outputs.

    Parameters
    ----------
    columns : (terms + outputs, T)
    term_indices : (P, K, n) int
    coefficients : (P, K, outputs, n)
        The coefficients of the columns `term_indices`.
    out : (P, K, T)
    """
    n_candidates, n_modes, n_outputs, _ = coefficients.shape
    residual = np.empty(columns.shape[1])
    for candidate in range(n_candidates):
        for mode in range(n_modes):
            scores, terms = out[candidate, mode], term_indices[candidate, mode]
            for output in range(n_outputs):
                target, equation = (
                    columns[output - n_outputs],
                    coefficients[candidate, mode, output],
                )
                _subtract_terms(residual, target, columns, terms, equation)
                for t in range(len(residual)):
                    scores[t] = (scores[t] if output else 0.0) - residual[t] * residual[t]
