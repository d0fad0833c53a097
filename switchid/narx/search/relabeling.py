"""Relabeling of candidates to fit the user's transition constraints.

Minimizing the number of forbidden transitions over permutations is a quadratic assignment problem,
unlike the linear one of `transitions.relabeling`. It is solved by local search over pairwise swaps.
"""

import itertools

import numpy as np

from switchid.core.types import Array
from switchid.narx.search.population import Population, count_transitions
from switchid.narx.search.problem import SearchProblem
from switchid.transitions.constraints import TransitionConstraints

_MAX_RANDOM_STARTS = 4


def relabel_for_constraints(problem: SearchProblem, candidates: Population) -> None:
    """Permute each candidate's unlabeled modes, in place, to violate the constraints least."""
    dataset, n_modes = problem.design.dataset, problem.n_modes
    labeled_modes = set() if dataset.labels is None else set(np.unique(dataset.labels).tolist())
    free_modes = [mode for mode in range(n_modes) if mode not in labeled_modes]
    transition_counts = count_transitions(problem, candidates.modes)
    first_modes = candidates.arrays.modes[:, dataset.offsets[:-1]]
    orders = [
        _search_order(
            problem.constraints, counts, np.bincount(first, minlength=n_modes), free_modes
        )
        for counts, first in zip(transition_counts, first_modes)
    ]
    candidates.permute_modes(np.array(orders))


def _search_order(
    constraints: TransitionConstraints, counts: Array, initial_counts: Array, free_modes: list[int]
) -> Array:
    """Return the best (K,) order that swaps of `free_modes` reach from a few permutations."""
    n_modes, initial_probs = constraints.n_modes, constraints.initial_probs
    if initial_probs is None:
        initial_probs = np.ones(n_modes)

    def compute_violation(order: Array) -> float:
        forbidden_count = counts[np.ix_(order, order)][~constraints.allowed].sum()
        return float(forbidden_count - initial_counts[order] @ initial_probs)

    def improve_order(order: Array) -> Array:
        violation = compute_violation(order)
        for i, j in itertools.combinations(free_modes, 2):
            swapped = order.copy()
            swapped[[i, j]] = order[[j, i]]
            if compute_violation(swapped) < violation:
                return improve_order(swapped)
        return order

    starts = np.tile(np.arange(n_modes), (min(len(free_modes), _MAX_RANDOM_STARTS) + 1, 1))
    starts[1:, free_modes] = np.random.default_rng(0).permuted(starts[1:, free_modes], axis=1)
    return min(map(improve_order, starts), key=compute_violation)
