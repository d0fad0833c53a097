"""A population of P candidate models, stored as batched tensors.

The tensors are on the CPU, where the compiled loops over time read their memory without a copy.
Each is created with an explicit dtype and device, so torch's defaults have no effect. Index
bookkeeping and stopping rules, a few numbers per candidate, use NumPy views of the same memory:
torch's dispatch would cost more than their arithmetic.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.threads import map_parallel, split_range
from switchid.core.types import MODE_DTYPE, Array
from switchid.kernels.counting import count_mode_pairs
from switchid.narx.design_matrix import Equations
from switchid.narx.model import NarxModel
from switchid.narx.search.problem import SearchProblem
from switchid.transitions import statistics
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.relabeling import find_best_order

MODE_TENSOR_DTYPE = torch.from_numpy(np.empty(0, MODE_DTYPE)).dtype
UNASSIGNED = -1

# Candidates are fitted in batches with about this many residuals, which bounds the memory and
# keeps a batch in the CPU cache.
_BATCH_RESIDUAL_COUNT = 2**19
# A larger batch saves no further dispatch overhead, and would leave threads idle.
_MAX_BATCH_SIZE = 64


class PopulationArrays(NamedTuple):
    """Writable NumPy views of the tensors of a `Population`, or of one of its candidates."""

    terms: Array
    modes: Array
    coefficients: Array
    noise_covariance: Array
    transition: Array
    cost: Array


@dataclass(frozen=True)
class Population:
    """P structures (terms and mode sequence), each with its fitted parameters.

    Indexing with a slice gives views, and with an index array gives copies.

    Attributes
    ----------
    terms : (P, K, outputs, terms) bool
    modes : (P, T), of `MODE_TENSOR_DTYPE`
        `UNASSIGNED` marks a sample that is in no mode yet.
    coefficients : (P, K, outputs, terms)
        In the design's coordinates.
    noise_covariance : (P, K, outputs, outputs)
    transition : (P, K, K)
    cost : (P,)
        The objective to minimize. It is infinite for a candidate that is not fitted.
    """

    terms: Tensor
    modes: Tensor
    coefficients: Tensor
    noise_covariance: Tensor
    transition: Tensor
    cost: Tensor

    @classmethod
    def from_structures(
        cls, terms: Tensor, modes: Tensor, transition: Array | None = None
    ) -> Population:
        """Create unfitted candidates that all have the (K, K) `transition`, by default zeros."""
        size, n_modes, n_outputs, _ = terms.shape
        transitions = np.zeros((size, n_modes, n_modes))
        if transition is not None:
            transitions[:] = transition
        noise_covariance = np.zeros((size, n_modes, n_outputs, n_outputs))
        parameters = np.zeros(terms.shape), noise_covariance, transitions, np.full(size, np.inf)
        return cls(terms, modes, *map(torch.from_numpy, parameters))

    def concatenate(self, other: Population) -> Population:
        """Return a copy with the candidates of `other` appended."""
        arrays = map(np.concatenate, zip(self.arrays, other.arrays))
        return Population(*map(torch.from_numpy, arrays))

    @cached_property
    def arrays(self) -> PopulationArrays:
        return PopulationArrays(*(getattr(self, name).numpy() for name in PopulationArrays._fields))

    def __len__(self) -> int:
        return self.cost.shape[0]

    def __getitem__(self, index: slice | Array) -> Population:
        return Population(*(torch.from_numpy(array[index]) for array in self.arrays))

    def __setitem__(self, index: slice | Array, values: Population) -> None:
        for array, value in zip(self.arrays, values.arrays):
            array[index] = value

    def get_view(self, index: int) -> PopulationArrays:
        """Return views of one candidate, without the batch axis."""
        return PopulationArrays(*(array[index, ...] for array in self.arrays))

    def select_best(self) -> Population:
        """Return a copy of the candidate with the lowest cost, as a population of one."""
        return self[self.arrays.cost.argmin(keepdims=True)]

    def build_model(self, problem: SearchProblem) -> NarxModel:
        """Return the first candidate as a model in the user's units."""
        first = PopulationArrays(*(array[0].copy() for array in self.arrays))
        equations = Equations(first.terms, first.coefficients, first.noise_covariance)
        initial_probs = problem.constraints.initial_probs
        transitions = ConstantTransitions.from_matrix(first.transition, initial_probs)
        return problem.design.build_model(equations, transitions)

    def permute_modes(self, orders: Array) -> None:
        """Make mode ``orders[p, k]`` of candidate p its mode k, in place."""
        for index in np.flatnonzero((orders[:, 1:] < orders[:, :-1]).any(1)).tolist():
            view, order = self.get_view(index), orders[index]
            for array in (view.terms, view.coefficients, view.noise_covariance):
                array[:] = array[order]
            view.transition[:] = view.transition[order[:, None], order]
            view.modes[:] = order.argsort().astype(MODE_DTYPE).take(view.modes)

    def align_modes(self, problem: SearchProblem, reference: Tensor) -> None:
        """Relabel each candidate to agree best with the (T,) `reference`, if the order is free."""
        if not problem.fixes_mode_order:
            references = reference.expand_as(self.modes).contiguous()
            overlaps = count_overlap(problem, references, self.modes)
            self.permute_modes(np.array([find_best_order(overlap) for overlap in overlaps]))

    def map_batches(
        self, problem: SearchProblem, function: Callable[[Population, slice], None]
    ) -> None:
        """Call ``function(self[batch], batch)`` on parallel batches, in inference mode."""
        residual_count = problem.n_modes * problem.design.n_outputs * problem.sample_count
        batches_per_candidate = max(residual_count / _BATCH_RESIDUAL_COUNT, 1 / _MAX_BATCH_SIZE)
        batch_count = max(math.ceil(len(self) * batches_per_candidate), 1)
        if batch_count > 1:
            batch_count += batch_count % 2  # an even count balances two threads

        def process_batch(batch: slice) -> None:
            with torch.inference_mode():  # the mode is local to each thread
                function(self if batch_count == 1 else self[batch], batch)

        batch_size = max(math.ceil(len(self) / batch_count), 1)
        map_parallel(process_batch, split_range(len(self), batch_size))


class ActiveSet:
    """The candidates of a population that are still iterating.

    Update `candidates` in place. Their values reach the population when they are retired.
    """

    def __init__(self, population: Population) -> None:
        self.candidates = self._population = population
        self._indices: Array | None = None

    def retain(self, mask: Array, *arrays: Array) -> tuple[Array, ...]:
        """Retire the candidates outside the (P,) `mask`, and drop their rows from `arrays`."""
        if mask.all():
            return arrays
        self.write_back()
        index = np.flatnonzero(mask)
        self.candidates = self.candidates[index]
        self._indices = index if self._indices is None else self._indices[index]
        return tuple(array[index] for array in arrays)

    def write_back(self) -> None:
        """Copy the active candidates into the population."""
        if self._indices is not None:
            self._population[self._indices] = self.candidates


def constrain_terms(problem: SearchProblem, terms: Tensor) -> Tensor:
    """Return (..., outputs, terms) masks with the required terms and without forbidden ones."""
    return torch.from_numpy(problem.selection.constrain_terms(terms.numpy()))


def count_overlap(problem: SearchProblem, first: Tensor, second: Tensor) -> Array:
    """Count the valid samples with mode i in `first` and j in `second`, (P, K, K)."""
    valid_mask = problem.design.valid_mask
    return count_mode_pairs(first.numpy(), second.numpy(), valid_mask, problem.n_modes, 0)


def count_occupancy(problem: SearchProblem, modes: Tensor) -> Array:
    """Count the valid samples of each mode in (P, T) sequences, (P, K)."""
    return count_overlap(problem, modes, modes).sum(-1)


def count_transitions(problem: SearchProblem, modes: Tensor) -> Array:
    """Count the transitions within the records of (P, T) sequences, (P, K, K)."""
    return statistics.count_transitions(modes.numpy(), problem.start_mask, problem.n_modes)
