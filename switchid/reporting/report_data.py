"""The input of the summary, the plots and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from switchid.core.dataset import Dataset
from switchid.core.types import Array
from switchid.model.base import Model


@dataclass(frozen=True)
class ReportData:
    """A fitted model with its data and results. All records are concatenated along time.

    Attributes
    ----------
    dataset : Dataset
        In the user's units. Its T samples include one for each absent time stamp.
    modes : (T,)
    mode_probs : (T, K)
    history : DataFrame
        One row per iteration.
    comparison : DataFrame or None
        One row per candidate model size.
    params : mapping or None
        The parameters of a custom model.
    standard_errors : mapping or None
        As in `Fit.standard_errors`. None omits them.
    choices : mapping or None
        As in `Fit.choices`.
    """

    model: Model
    dataset: Dataset
    modes: Array
    mode_probs: Array
    log_likelihood: float
    bic: float
    n_scored: int
    converged: bool
    stop_reason: str
    n_iterations: int
    history: pd.DataFrame
    warnings: Sequence[str] = ()
    comparison: pd.DataFrame | None = None
    params: Mapping[str, Tensor] | None = None
    standard_errors: Mapping[str, Any] | None = None
    choices: Mapping[str, Any] | None = None

    @property
    def n_modes(self) -> int:
        return int(self.mode_probs.shape[1])

    @cached_property
    def present_mask(self) -> Array:
        """(T,), True for the samples that the user passed, and False for absent time stamps."""
        indices, mask = np.arange(len(self.modes)), np.zeros(len(self.modes), dtype=bool)
        for container, samples in zip(self.dataset.formats, self.dataset.iter_slices()):
            mask[container.select_rows(indices[samples])] = True
        return mask

    @cached_property
    def occupancy(self) -> Array:
        """(K,), the fraction of the user's samples in each mode."""
        modes = self.modes[self.present_mask]
        return np.bincount(modes, minlength=self.n_modes) / len(modes)
