"""The data and the constraints of a structure search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from switchid.core.types import Array
from switchid.narx.design_matrix import DesignMatrix
from switchid.narx.term_selection import TermSelection
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.relabeling import is_mode_order_fixed
from switchid.transitions.statistics import build_start_mask


@dataclass(frozen=True)
class SearchProblem:
    """The design matrix, and what the user has fixed about the model.

    Attributes
    ----------
    selection : TermSelection
        The candidate terms and their penalties.
    constraints : TransitionConstraints
    shared_noise, is_student : bool
    device : torch.device
        Where the normal equations are solved and dense residuals are computed.
    has_init : bool
        Whether the user gave an initial model.
    subsampling_factor : float
        The length of the user's dataset over the length of the searched one.
    """

    selection: TermSelection
    constraints: TransitionConstraints
    shared_noise: bool
    is_student: bool
    device: torch.device
    has_init: bool = False
    subsampling_factor: float = 1.0

    @cached_property
    def design(self) -> DesignMatrix:
        return self.selection.design

    @cached_property
    def n_modes(self) -> int:
        return self.constraints.n_modes

    @cached_property
    def sample_count(self) -> int:
        return len(self.design.valid_mask)

    @property
    def term_shape(self) -> tuple[int, int, int]:
        """(K, outputs, terms), the shape of one candidate's term mask."""
        return self.n_modes, self.design.n_outputs, self.design.n_terms

    @cached_property
    def fixes_mode_order(self) -> bool:
        labels = self.design.dataset.labels
        return is_mode_order_fixed(self.constraints, labels, has_init=self.has_init)

    @cached_property
    def columns(self) -> Tensor:
        """(terms + outputs, T), the design's columns on `device`."""
        return torch.from_numpy(self.design.columns).to(self.device)

    @cached_property
    def valid_indices(self) -> Array:
        """The indices of the samples in the likelihood."""
        return np.flatnonzero(self.design.valid_mask)

    @cached_property
    def valid_weights(self) -> Array:
        """(T,), 1 for a sample in the likelihood and otherwise 0."""
        return self.design.valid_mask.astype(float)

    @cached_property
    def start_mask(self) -> Array:
        """(T,) bool, the first sample of each record."""
        return build_start_mask(self.design.dataset.offsets)
