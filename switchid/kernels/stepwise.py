"""Stepwise regression by add, drop and swap steps, with the sweep operator.

An equation with m terms and residual sum of squares S on N weighted samples has the cost

    S * prod_{i < m} exp(term_penalty / (N - i - 2)),

so a term enters if it passes an F-test at the threshold `term_penalty`. Each iteration takes the
step that lowers the cost most.

The tableau holds the Gram rows of the active terms only. A step therefore costs
O(active terms * candidates), and only an added term reads the data. The constant column is always
swept in, which keeps the centered columns well conditioned. Omitting the intercept is the linear
constraint c' b = d that the equation passes through the origin. It adds (c' b - d)^2 / c' H^-1 c to
S, and a bordering row and column of the tableau track both factors.
"""

import math

import numpy as np

from switchid.core.types import Array
from switchid.kernels.compilation import compile_kernel, inline_kernel
from switchid.kernels.least_squares import gather_mode_samples

_TARGET, _ORIGIN, _CONSTANT = 0, 1, 2  # the first rows of the tableau
# Bounds the tableau's size: one call adds at most this many terms.
_MAX_ADDED_TERMS = 256
# A step must lower the cost by more than rounding error, or two steps could cycle.
_MAX_COST_RATIO = 1 - 1e-9


@compile_kernel
def _compute_gram_rows(
    design: Array, indices: Array, weights: Array, column_indices: Array, out: Array
) -> None:
    """Write the weighted Gram rows of `column_indices`, where -1 selects the diagonal.

    The loop is store-bound, so it is unrolled over four samples.
    """
    width = design.shape[1]
    for i in range(len(column_indices)):
        for j in range(width):
            out[i, j] = 0.0
    for t in range(0, len(indices), 4):
        a, b, c, d = indices[t], indices[t + 1], indices[t + 2], indices[t + 3]
        wa, wb, wc, wd = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
        for i in range(len(column_indices)):
            column = column_indices[i]
            if column < 0:
                for j in range(width):
                    out[i, j] += (wa * design[a, j] ** 2 + wb * design[b, j] ** 2) + (
                        wc * design[c, j] ** 2 + wd * design[d, j] ** 2
                    )
            else:
                xa, xb = wa * design[a, column], wb * design[b, column]
                xc, xd = wc * design[c, column], wd * design[d, column]
                for j in range(width):
                    out[i, j] += (xa * design[a, j] + xb * design[b, j]) + (
                        xc * design[c, j] + xd * design[d, j]
                    )


@compile_kernel
def _sweep_pivot(
    tableau: Array, diagonal: Array, size: int, row: int, column: int, pivot: float
) -> None:
    """Sweep a term in if its `pivot` is positive, and out if it is negative."""
    for other in range(size):
        if other != row:
            factor = tableau[other, column] / pivot
            for j in range(tableau.shape[1]):
                tableau[other, j] -= factor * tableau[row, j]
            tableau[other, column] = factor if pivot > 0 else -factor
    for j in range(tableau.shape[1]):
        diagonal[j] -= tableau[row, j] ** 2 / pivot
        tableau[row, j] /= pivot
    tableau[row, column] = diagonal[column] = -1 / pivot


@compile_kernel
def _add_term(tableau: Array, diagonal: Array, ridge: Array, row_columns: Array, row: int) -> None:
    """Sweep in the term `row_columns[row]`, whose unswept Gram row is at `row`."""
    column = row_columns[row]
    gram_row = np.empty(row)
    for i in range(_CONSTANT, row):
        gram_row[i] = tableau[row, row_columns[i]]
    for i in range(_CONSTANT, row):
        for j in range(tableau.shape[1]):
            tableau[row, j] -= gram_row[i] * tableau[i, j]
    for i in range(_CONSTANT, row):
        tableau[row, row_columns[i]] = tableau[i, column]
    _sweep_pivot(
        tableau, diagonal, row + 1, row, column, max(diagonal[column], 0.0) + ridge[column]
    )


@inline_kernel
def _compute_costs(
    rss: float,
    violation: float,
    violation_variance: float,
    rss_floor: float,
    intercept_factor: float,
    no_intercept_factor: float,
) -> tuple[float, float]:
    """Return the penalized residual sum of squares with an intercept, and without one."""
    rss = max(rss, 0.0) + rss_floor
    return rss * intercept_factor, (
        rss + violation * violation / abs(violation_variance)
    ) * no_intercept_factor


@compile_kernel
def _find_best_step(
    tableau: Array,
    diagonal: Array,
    ridge: Array,
    row_columns: Array,
    size: int,
    active: Array,
    required_mask: Array,
    penalty_factors: Array,
    degree_penalties: Array,
    rss_floor: float,
    must_add: bool,
) -> tuple[int, int]:
    """Return the tableau row to drop and the column to add, each -1 for none.

    `penalty_factors`, (2, rows), multiplies the residual sum of squares: by the number of terms,
    with an intercept and without one. Term j multiplies it by ``1 + degree_penalties[j]`` too.
    """
    target, best_cost, dropped, added = row_columns[_TARGET], np.inf, -1, -1
    for row in range(_CONSTANT, _CONSTANT + 1 if must_add else size):
        column, n_terms = row_columns[row], size - _CONSTANT - 1
        # The constant's row represents the steps that drop no term.
        inverse_pivot = 0.0 if row == _CONSTANT else 1 / tableau[row, column]
        if row > _CONSTANT:
            n_terms -= 1
            if required_mask[column]:
                continue
        target_ratio, origin_ratio = (
            tableau[_TARGET, column] * inverse_pivot,
            tableau[_ORIGIN, column] * inverse_pivot,
        )
        rss = tableau[_TARGET, target] - target_ratio * tableau[_TARGET, column]
        violation = tableau[_TARGET, -1] - target_ratio * tableau[_ORIGIN, column]
        violation_variance = tableau[_ORIGIN, -1] - origin_ratio * tableau[_ORIGIN, column]
        with_intercept, without_intercept = _compute_costs(
            rss,
            violation,
            violation_variance,
            rss_floor,
            penalty_factors[0, n_terms],
            penalty_factors[1, n_terms],
        )
        cost = min(with_intercept, without_intercept) / (1 + degree_penalties[column])
        if not must_add and cost < best_cost * _MAX_COST_RATIO:
            best_cost, dropped, added = cost, row if row > _CONSTANT else -1, -1
        if n_terms + _CONSTANT + 2 >= len(tableau):
            continue
        intercept_factor, no_intercept_factor = (
            penalty_factors[0, n_terms + 1],
            penalty_factors[1, n_terms + 1],
        )
        for j in range(1, len(active)):
            coupling = tableau[row, j]
            scale = 1 / (max(diagonal[j] - coupling * coupling * inverse_pivot, 0.0) + ridge[j])
            target_product, origin_product = (
                tableau[_TARGET, j] - target_ratio * coupling,
                tableau[_ORIGIN, j] - origin_ratio * coupling,
            )
            with_intercept, without_intercept = _compute_costs(
                rss - target_product * target_product * scale,
                violation - target_product * origin_product * scale,
                violation_variance - origin_product * origin_product * scale,
                rss_floor,
                intercept_factor,
                no_intercept_factor,
            )
            cost = (
                min(with_intercept, without_intercept)
                * (1 + degree_penalties[j])
                / (1 + degree_penalties[column])
            )
            if cost < best_cost * _MAX_COST_RATIO and not active[j]:
                best_cost, dropped, added = cost, row if row > _CONSTANT else -1, j
    return dropped, added


@compile_kernel
def _select_equation_terms(
    design: Array,
    origin: Array,
    indices: Array,
    weights: Array,
    target: int,
    active: Array,
    required_mask: Array,
    has_constant: bool,
    term_penalty: float,
    degree_penalties: Array,
    variance_floor: float,
    relative_ridge: float,
    lookahead: int,
) -> None:
    """Update one equation's `active` terms, in place, until no step lowers the cost."""
    size = _CONSTANT + 1
    for j in range(1, len(active)):
        size += active[j]
    tableau = np.empty((min(len(active), size + _MAX_ADDED_TERMS) + _CONSTANT + 2, len(origin) + 1))
    row_columns = np.empty(len(tableau), np.int64)
    row_columns[_TARGET], row_columns[_ORIGIN], size = target, -1, _CONSTANT
    for j in range(len(active)):
        if j == 0 or active[j]:
            row_columns[size], size = j, size + 1
    _compute_gram_rows(design, indices, weights, row_columns[:size], tableau)
    diagonal, ridge = np.zeros(len(origin) + 1), np.empty(len(origin))
    weight_sum = tableau[_CONSTANT, 0]
    for j in range(len(origin)):
        diagonal[j], tableau[_ORIGIN, j] = tableau[_ORIGIN, j], origin[j]
        ridge[j] = relative_ridge * diagonal[j] + 1e-30
    tableau[_TARGET, -1], tableau[_ORIGIN, -1] = origin[target], 0.0
    for row in range(_CONSTANT, size):
        tableau[row, -1] = origin[row_columns[row]]
        _add_term(tableau, diagonal, ridge, row_columns, row)

    # The intercept's penalty is 0.1% lower than a term's, so that it wins a tie.
    penalty_factors, factor = np.empty((2, len(tableau))), 1.0
    for n_terms in range(len(tableau)):
        log_factor = term_penalty / max(weight_sum - n_terms - 2, 0.5)
        penalty_factors[0, n_terms] = (
            factor * math.exp(0.999 * log_factor) if has_constant else np.inf
        )
        penalty_factors[1, n_terms] = np.inf if required_mask[0] else factor
        factor = min(factor * math.exp(log_factor), 1e200)
    relative_degree_penalties = np.empty(len(active))
    for j in range(len(active)):
        relative_degree_penalties[j] = degree_penalties[j] / max(weight_sum, 1.0)
    rss_floor = weight_sum * max(variance_floor, relative_ridge)
    for step in range(4 * len(tableau)):
        dropped, added = _find_best_step(
            tableau,
            diagonal,
            ridge,
            row_columns,
            size,
            active,
            required_mask,
            penalty_factors,
            relative_degree_penalties,
            rss_floor,
            step < lookahead,
        )
        if dropped >= 0:
            column, size = row_columns[dropped], size - 1
            _sweep_pivot(tableau, diagonal, size + 1, dropped, column, tableau[dropped, column])
            active[column], row_columns[dropped] = False, row_columns[size]
            for j in range(tableau.shape[1]):
                tableau[dropped, j] = tableau[size, j]
        if added >= 0:
            active[added], row_columns[size], tableau[size, -1] = True, added, origin[added]
            _compute_gram_rows(
                design, indices, weights, row_columns[size : size + 1], tableau[size:]
            )
            _add_term(tableau, diagonal, ridge, row_columns, size)
            size += 1
        if dropped < 0 and added < 0 and step >= lookahead:
            break
    n_terms = size - _CONSTANT - 1
    with_intercept, without_intercept = _compute_costs(
        tableau[_TARGET, target],
        tableau[_TARGET, -1],
        tableau[_ORIGIN, -1],
        rss_floor,
        penalty_factors[0, n_terms],
        penalty_factors[1, n_terms],
    )
    active[0] = required_mask[0] or with_intercept < without_intercept


@compile_kernel
def select_terms_stepwise(
    design: Array,
    origin: Array,
    valid_mask: Array,
    modes: Array,
    sample_weights: Array,
    terms: Array,
    update_mask: Array,
    required_mask: Array,
    has_constant: bool,
    term_penalty: float,
    degree_penalties: Array,
    variance_floor: Array,
    relative_ridge: float,
    lookahead: int,
) -> None:
    """Run stepwise selection on the equations of a population, in place.

    Parameters
    ----------
    design : (T, terms + outputs)
    origin : (terms + outputs,)
        The design row at which every raw term but the constant is zero.
    valid_mask : (T,) bool
    modes, sample_weights : (P, T) int, and (P, K, T) or empty
        As in `kernels.least_squares`.
    terms : (P, K, outputs, terms) bool
        The initial terms, overwritten with the result.
    update_mask : (P, K) bool
        The modes to update.
    required_mask : (terms,) bool
        Terms that are never dropped.
    has_constant : bool
        Whether an intercept is allowed.
    term_penalty, degree_penalties : float, and (terms,)
        Their sum is a term's penalty, on the scale of twice the log-likelihood.
    variance_floor : (outputs,)
    relative_ridge : float
        Added to each pivot, relative to its column's sum of squares.
    lookahead : int
        The number of initial steps that add a term unconditionally, to find terms that are only
        jointly significant.
    """
    n_candidates, n_modes, n_outputs, n_terms = terms.shape
    indices, weights = np.empty(len(valid_mask) + 4, np.uint64), np.empty(len(valid_mask) + 4)
    for candidate in range(n_candidates):
        for mode in range(n_modes):
            if not update_mask[candidate, mode]:
                continue
            count = gather_mode_samples(
                modes, sample_weights, valid_mask, candidate, mode, indices, weights
            )
            for output in range(n_outputs if count else 0):
                _select_equation_terms(
                    design,
                    origin,
                    indices[: (count + 3) // 4 * 4],
                    weights,
                    n_terms + output,
                    terms[candidate, mode, output],
                    required_mask,
                    has_constant,
                    term_penalty,
                    degree_penalties,
                    variance_floor[output],
                    relative_ridge,
                    lookahead,
                )
