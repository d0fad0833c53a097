"""The penalty on the terms of a NARX model, and stepwise selection under it.

The structure search and the term refinement maximize

    log p(y | u) - (1/2) sum over optional active terms of (lambda + mu max(degree - 1, 0)),
    lambda = log T + gamma log M,

for T valid samples and M candidates. The first part of lambda is the BIC penalty. The second
accounts for selection among M candidates, as in the extended BIC (Chen and Chen, 2008). gamma and
mu are `multiplicity_penalty` and `degree_penalty` of `EstimationSettings`.

Whether a term is zero depends on the origin of the signals: y^2 alone becomes y^2 - 2 c y + c^2
when y is shifted by c. If no candidate depends on an input, selection is therefore restricted to
hierarchical models, in which a term implies all its divisors (Peixoto, 1990). These are closed
under shifts, so the estimated modes do not depend on the origin.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from switchid.core.linalg import GRAM_RESOLUTION, find_dependent_columns
from switchid.core.types import Array
from switchid.kernels.stepwise import select_terms_stepwise
from switchid.model.terms import CONSTANT, Term
from switchid.narx.design_matrix import DesignMatrix
from switchid.narx.settings import SETTINGS

# With more candidates than this, only pairs are tested for collinearity.
_MAX_FACTORIZED_TERMS = 600
_SKETCH_SIZE = 6


@dataclass(frozen=True)
class TermSelection:
    """The constraints and penalties on the terms of a design.

    Attributes
    ----------
    required_mask : (terms,) bool
        The terms that every equation has.
    has_constant : bool
        Whether the constant is a candidate.
    term_penalty : float
        lambda, on the scale of twice the log-likelihood.
    is_hierarchical : bool
        Whether an active term implies its divisors.
    """

    design: DesignMatrix
    required_mask: Array
    has_constant: bool
    term_penalty: float
    is_hierarchical: bool = False

    @classmethod
    def from_candidates(
        cls, design: DesignMatrix, candidates: Sequence[Term], required_terms: set[Term]
    ) -> TermSelection:
        """Compute the penalty for a selection among `candidates` on the samples of `design`."""
        log_candidate_count = math.log(max(len(candidates), 1))
        penalty = math.log(design.n_scored) + SETTINGS.multiplicity_penalty * log_candidate_count
        required_mask = np.array([term in required_terms for term in design.terms])
        is_hierarchical = (
            CONSTANT in required_terms
            and not depends_on_inputs(candidates, design.n_outputs)
            and all(term.is_polynomial for term in candidates)
            and any(term.degree > 1 for term in candidates)
            and set(candidates).issuperset(set().union(*map(Term.list_divisors, candidates)))
        )
        return cls(design, required_mask, CONSTANT in candidates, penalty, is_hierarchical)

    @property
    def required_terms(self) -> set[Term]:
        return {self.design.terms[index] for index in np.flatnonzero(self.required_mask).tolist()}

    @property
    def has_optional_terms(self) -> bool:
        """Whether any candidate is subject to selection."""
        first_candidate = 0 if self.has_constant else 1
        return not self.required_mask[first_candidate:].all()

    def compute_penalty(self, active: Array) -> Array:
        """Compute the (...) penalties, in nats, of the (..., K, outputs, terms) masks `active`."""
        optional_counts = (active & ~self.required_mask).sum((-3, -2))
        return optional_counts @ (self.term_penalty + self._degree_penalties) / 2

    @cached_property
    def _degree_penalties(self) -> Array:
        degrees = np.array([term.degree for term in self.design.terms])
        return SETTINGS.degree_penalty * np.maximum(degrees - 1, 0)

    def constrain_terms(self, active: Array) -> Array:
        """Return a copy of the (..., outputs, terms) masks `active` that meets the constraints."""
        active = active | self.required_mask
        active[..., 0] &= self.has_constant
        self._add_divisors(active)
        self._tie_dependent_outputs(active)
        return active

    @cached_property
    def _divisor_indices(self) -> list[list[int]]:
        indices = {term: index for index, term in enumerate(self.design.terms)}
        return [
            [indices[divisor] for divisor in term.list_divisors() if divisor in indices]
            for term in self.design.terms
        ]

    def _add_divisors(self, active: Array) -> None:
        if self.is_hierarchical:
            for index in np.flatnonzero(active.reshape(-1, active.shape[-1]).any(0)):
                active[..., self._divisor_indices[index]] |= active[..., index, None]

    @cached_property
    def _stepwise_rows(self) -> Array:
        """The (T, terms + outputs) regressors and outputs of stepwise regression.

        For hierarchical models, the terms of the centered outputs span the same spaces, and make
        each step independent of the origin.
        """
        design = self.design
        if self.is_hierarchical:
            centered = replace(
                design.dataset, y=design.dataset.y - design.centers[design.n_terms :]
            )
            design = DesignMatrix.from_dataset(centered, design.terms, design.required_lags)
        return design.rows

    @cached_property
    def _dependent_outputs(self) -> Array:
        """The indices of the outputs that are linear combinations of each other."""
        outputs = self.design.columns[self.design.n_terms :]
        variances, directions = np.linalg.eigh(outputs @ outputs.T / self.design.n_scored)
        threshold = SETTINGS.dependent_output_variance
        is_involved = (directions[:, variances < threshold] ** 2 > threshold).any(1)
        return np.flatnonzero(is_involved & outputs.any(1))

    def _tie_dependent_outputs(self, active: Array) -> None:
        """Give dependent outputs the same terms, so that every mode preserves their relation.

        Otherwise, a mode that preserves it by chance has a singular covariance, and dominates the
        likelihood.
        """
        if len(tied := self._dependent_outputs):
            active[..., tied, :] = active[..., tied, :].any(-2, keepdims=True)

    def select_terms(
        self,
        active: Array,
        update_mask: Array,
        modes: Array,
        sample_weights: Array,
        variance_floor: Array,
        term_penalty: float | None = None,
        lookahead: int = 0,
    ) -> None:
        """Update the terms of P models in place by stepwise regression.

        Parameters
        ----------
        active : (P, K, outputs, terms) bool
        update_mask : (P, K) bool
            The modes whose terms are updated.
        modes : (P, T)
            The mode of each sample; used if `sample_weights` is empty.
        sample_weights : (P, K, T), or empty
        variance_floor : (outputs,)
        term_penalty : float, optional
            Replaces `self.term_penalty`.
        lookahead : int
            The number of initial steps that add a term regardless of its penalty.
        """
        design = self.design
        if self.has_optional_terms and update_mask.any():
            select_terms_stepwise(
                self._stepwise_rows,
                design.origin,
                design.valid_mask,
                modes,
                sample_weights,
                active,
                update_mask,
                self.required_mask,
                self.has_constant,
                term_penalty or self.term_penalty,
                self._degree_penalties,
                variance_floor,
                GRAM_RESOLUTION,
                lookahead,
            )
            self._add_divisors(active)
            self._tie_dependent_outputs(active)


def depends_on_inputs(terms: Sequence[Term], output_count: int) -> bool:
    """Return whether any of `terms` contains an input."""
    return any(signal >= output_count for term in terms for signal, _ in term.lagged_signals)


def find_collinear_terms(
    design: DesignMatrix, has_constant: bool, required_terms: set[Term]
) -> Array:
    """Mark the terms, (terms,), in the span of `required_terms` and of simpler terms."""
    term_count = design.n_terms

    def get_priority(index: int) -> tuple[bool, int, int]:
        term = design.terms[index]
        return term not in required_terms, term.degree, term.max_lag

    order = np.array(sorted(range(1, term_count), key=get_priority), dtype=np.int64)
    columns = torch.from_numpy(design.columns[:term_count])
    # Without the constant, columns that differ by an offset are independent. The offsets are
    # appended as one more sample, which is rescaled because only the rank matters.
    offsets = np.zeros(term_count) if has_constant else design.origin[:term_count].copy()
    offsets /= max(np.abs(offsets).max(), 1.0)
    collinear_mask = np.zeros(term_count, bool)
    if term_count <= min(_MAX_FACTORIZED_TERMS, design.n_scored // 2):
        gram = (columns @ columns.T).numpy() / design.n_scored + np.outer(offsets, offsets)
        collinear_mask[order] = find_dependent_columns(gram[np.ix_(order, order)])
    else:
        projection = np.random.default_rng(0).standard_normal((columns.shape[1] + 1, _SKETCH_SIZE))
        sketches = design.columns[:term_count] @ projection[1:] + np.outer(offsets, projection[0])
        with np.errstate(invalid="ignore"):
            directions = np.round(sketches[order] / sketches[order, :1], 8)
        collinear_mask[order] = True
        collinear_mask[order[np.unique(directions, axis=0, return_index=True)[1]]] = False
        collinear_mask[order] |= np.isnan(directions).any(1)
    return collinear_mask
