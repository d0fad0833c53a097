"""What a model family returns to the driver, before it is converted to the user's containers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from switchid.core.dataset import Dataset
from switchid.core.errors import FitWarning
from switchid.core.types import Array
from switchid.fitting.covariance import StandardErrors
from switchid.fitting.em import StopReason
from switchid.fitting.redundancy import ModeEvidence
from switchid.model.base import Model
from switchid.reporting.monitor import Monitor


def compute_bic(log_likelihood: float, parameter_count: int, sample_count: int) -> float:
    """Return the Bayesian information criterion. Lower is better."""
    return parameter_count * math.log(sample_count) - 2 * log_likelihood


@dataclass(frozen=True, kw_only=True)
class Estimate[Family: Model = Any]:
    """The fit of one model size. All records are concatenated along time.

    Attributes
    ----------
    modes : (T,)
    mode_probs : (T, K)
    valid_mask : (T,) bool
        The `n_scored` samples that are in the likelihood.
    likelihood_error : float
        The Monte Carlo standard error of `log_likelihood`, or zero if it is exact.
    selection_penalty : float
        In nats, added to the BIC's penalty when sizes are compared.
    choices : mapping
        The value of each argument that was left unset and was chosen from the data.
    compute_standard_errors : callable, optional
        Computes `Fit.standard_errors` on first use. It must be picklable.
    """

    model: Family
    modes: Array
    mode_probs: Array
    valid_mask: Array
    log_likelihood: float
    n_scored: int
    n_parameters: int
    stop_reason: StopReason
    max_iterations: int
    mode_evidence: ModeEvidence
    warnings: Sequence[FitWarning] = ()
    likelihood_error: float = 0.0
    selection_penalty: float = 0.0
    choices: Mapping[str, Any] = field(default_factory=dict)
    structure: Any = None
    params: Mapping[str, Tensor] | None = None
    compute_standard_errors: Callable[[], StandardErrors | None] | None = None

    @property
    def n_modes(self) -> int:
        return self.mode_probs.shape[1]

    @property
    def is_degenerate(self) -> bool:
        """Whether a mode has too few samples to determine its parameters."""
        return bool(self.mode_evidence.is_underdetermined.any())

    @property
    def converged(self) -> bool:
        return self.stop_reason in (StopReason.LIKELIHOOD_CONVERGED, StopReason.SEARCH_CONVERGED)

    @property
    def stop_message(self) -> str:
        message = self.stop_reason.value.format(max_iterations=self.max_iterations)
        if self.converged and self.likelihood_error:
            message += f" by more than its noise of {self.likelihood_error:.2g} nats"
        return message

    @property
    def bic(self) -> float:
        return compute_bic(self.log_likelihood, self.n_parameters, self.n_scored)


class Selection[Family: Model = Any](NamedTuple):
    """The chosen estimate, the data that it was fitted to, and the monitor with its history."""

    estimate: Estimate[Family]
    dataset: Dataset
    monitor: Monitor
    comparison: pd.DataFrame | None
