"""The result of a fit, as the user sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import Tensor

from switchid.core.serialization import PathLike
from switchid.core.types import Container
from switchid.fitting.covariance import StandardErrors
from switchid.fitting.estimate import Selection
from switchid.model.base import Model
from switchid.reporting.report_data import ReportData

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit[Family: Model = Any]:
    """A fitted model, with the modes of its data. ``print(fit)`` shows the summary.

    Attributes
    ----------
    model : Model
        In the user's units.
    modes : (T,), or a list with one per record
        Each sample's most probable mode, or the decoded path under `allowed_transitions`.
    mode_probs : (T, K), or a list with one per record
    log_likelihood, bic : float
        Of the `n_scored` samples, with `n_parameters` free parameters.
    converged : bool
    stop_reason : str
    n_iterations : int
    warnings : list of str
        The message of each `FitWarning` that the fit raised.
    outliers : DataFrame
        One row per reading treated as missing, with its "record", "row", "signal" and "value".
    choices : dict
        The arguments that were left unset, with the values chosen from the data.
    comparison : DataFrame or None
        One row per candidate size, if a range was given.
    structure : object or None
        For a NARX fit, the tuned Pyro distributions over terms and modes.
    params : mapping or None
        For a custom fit, each parameter by name.
    """

    model: Family
    modes: Container | list[Container]
    mode_probs: Container | list[Container]
    log_likelihood: float
    bic: float
    n_scored: int
    n_parameters: int
    converged: bool
    stop_reason: str
    n_iterations: int
    warnings: list[str]
    outliers: pd.DataFrame
    choices: dict[str, Any]
    comparison: pd.DataFrame | None
    structure: Any
    params: Mapping[str, Tensor] | None
    _selection: Selection[Family]

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row per iteration."""
        return self._selection.monitor.history

    @cached_property
    def standard_errors(self) -> StandardErrors | None:
        """Standard errors in the form of the model's attributes, or of `params`.

        NaN marks a value that the data do not identify. A fit of free state-space matrices has
        None, because their basis is arbitrary.
        """
        compute_errors = self._selection.estimate.compute_standard_errors
        return None if compute_errors is None else compute_errors()

    @property
    def report_data(self) -> ReportData:
        """The results as arrays, with their standard errors."""
        return self._build_report_data(self.standard_errors)

    def _build_report_data(self, standard_errors: StandardErrors | None = None) -> ReportData:
        return ReportData(
            self.model,
            self._selection.dataset,
            self._selection.estimate.modes,
            self._selection.estimate.mode_probs,
            self.log_likelihood,
            self.bic,
            self.n_scored,
            self.converged,
            self.stop_reason,
            self.n_iterations,
            self.history,
            self.warnings,
            self.comparison,
            self.params,
            standard_errors,
            self.choices,
        )

    def summary(self, standard_errors: bool = False) -> str:
        """Format each mode's equation or matrices, occupancy, noise level and mean dwell time."""
        from switchid.reporting.summary import format_summary

        return format_summary(self.report_data if standard_errors else self._build_report_data())

    def plot(
        self,
        start: int | None = None,
        stop: int | None = None,
        signals: str | Sequence[str] | None = None,
    ) -> Figure:
        """Plot the named `signals`, colored by mode, from sample `start` to `stop`."""
        from switchid.reporting.plots import plot_fit

        return plot_fit(self._build_report_data(), start, stop, signals)

    def plot_guards(self) -> Figure:
        """Plot the modes with their guards, and the guards' boundaries among the samples."""
        from switchid.reporting.guard_plots import plot_guards

        return plot_guards(self._build_report_data())

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report to `path`."""
        from switchid.reporting.html import write_report

        write_report(self.report_data, path)

    def __repr__(self) -> str:
        return self.summary()
