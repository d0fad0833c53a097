"""The residuals and mode probabilities on which the tests of misspecification run."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from switchid.core.dataset import Dataset
from switchid.core.errors import FitWarning
from switchid.core.results import Filtered
from switchid.core.types import Array
from switchid.fitting import feedback
from switchid.fitting.estimate import Estimate
from switchid.fitting.predictions import predict_samples
from switchid.model.base import Model, SamplingOptions
from switchid.model.terms import LaggedSignal, Notation, Term


@dataclass(frozen=True)
class DiagnosticSettings:
    """The thresholds and the cost limits of the tests of misspecification."""

    # An effect of `min_effect` is far above its penalty on this much data.
    max_samples: int = 10_000
    max_records: int = 50
    max_outputs: int = 3
    max_inputs: int = 8
    # The candidate lags are divided among the signals.
    output_lag_count: int = 8
    input_lag_count: int = 32
    min_lag_count: int = 4
    max_added_terms: int = 4
    trend_degree: int = 3
    # The penalized gain, in nats, that a cause needs: a Bayes factor of 150.
    min_gain: float = 5.0
    # The fraction of the residual variance, or of the modes' log loss, that a cause must explain.
    # Every real plant has smaller effects that are significant on a long record.
    min_effect: float = 0.1
    # Long lags absorb most of a drift into a spurious pole near 1, so less of it is left to see.
    min_drift_effect: float = 0.03
    # In standard deviations. A larger residual counts as one of this size.
    clip_level: float = 3.0
    # Residuals with less variance than this, relative to the predicted one, are rounding errors.
    min_variance: float = 1e-2
    # With more degrees of freedom, a Gaussian fit loses under 15% of its efficiency.
    max_degrees_of_freedom: float = 6.0
    # The fraction of the innovation variance from which sensor noise biases the poles noticeably.
    min_sensor_fraction: float = 0.25
    max_armax_order: int = 4
    max_armax_iterations: int = 12


SETTINGS = DiagnosticSettings()


class Finding(NamedTuple):
    """A cause of misfit, and the increase in log-likelihood less its BIC penalty, in nats."""

    gain: float
    warning: FitWarning


@dataclass(frozen=True)
class ResidualData:
    """The first T samples of a fit.

    Attributes
    ----------
    model : Model
    dataset : Dataset
    signals : (outputs + inputs, T)
        Centered. A missing value is replaced by the previous one, which keeps each lag causal.
    record_starts : (T,)
        The first sample of each sample's record.
    outputs, inputs : list of int
        The indices of the signals that are tested.
    filtered : Filtered
    residuals, variances : (K, outputs, T)
        The one-step errors of each mode and their predicted variances. Where `weights` is zero,
        they are 0 and 1.
    weights : (K, outputs, T)
        The mode probabilities, and zero for a sample that is not in the likelihood.
    has_states : bool
        If so, every mode has the error of the mixture prediction, weighted by the predicted
        probabilities. Otherwise each has its own, weighted by the smoothed probabilities.
    """

    model: Model
    dataset: Dataset
    signals: Array
    record_starts: Array
    outputs: list[int]
    inputs: list[int]
    filtered: Filtered
    residuals: Array
    variances: Array
    weights: Array
    has_states: bool

    @classmethod
    def from_estimate(cls, estimate: Estimate, dataset: Dataset, seed: int) -> ResidualData:
        model, offsets = estimate.model, dataset.offsets
        count = min(SETTINGS.max_samples, offsets[: SETTINGS.max_records + 1][-1])
        filtered = predict_samples(model, dataset, seed, count)
        if has_states := filtered.states is not None:
            residuals, variances = filtered.residuals.T[None], filtered.prediction_cov.T[None]
            probs = filtered.predicted_probs
        else:
            residuals, variances = _compute_mode_residuals(model, dataset, count)
            probs = estimate.mode_probs[:count]
        record_starts = np.repeat(offsets[:-1], np.diff(offsets.clip(max=count)))
        is_valid = estimate.valid_mask[:count] & (np.arange(count) > record_starts)
        is_valid = is_valid & np.isfinite(residuals) & (variances > 0)
        weights = np.where(is_valid, probs.T[:, None], 0.0)
        residuals = np.broadcast_to(np.where(is_valid, residuals, 0.0), weights.shape)
        if np.isinf(variances).any():  # Student noise with at most 2 degrees of freedom
            typical = np.quantile(residuals**2, 0.68, axis=2, keepdims=True) + np.finfo(float).tiny
            variances = np.where(np.isinf(variances), typical, variances)
        variances = np.broadcast_to(np.where(is_valid, variances, 1.0), weights.shape)
        signals = _hold_last_values(np.vstack((dataset.y[:count].T, dataset.u[:count].T)))
        return cls(
            model=model,
            dataset=dataset,
            signals=signals - signals.mean(1, keepdims=True),
            record_starts=record_starts,
            outputs=_select_outputs(residuals / np.sqrt(variances), weights),
            inputs=list(range(len(dataset.outputs), len(signals)))[: SETTINGS.max_inputs],
            filtered=filtered,
            residuals=residuals,
            variances=variances,
            weights=weights,
            has_states=has_states,
        )

    @property
    def sample_count(self) -> int:
        return len(self.record_starts)

    @property
    def parameter_penalty(self) -> float:
        """The BIC penalty of one parameter, in nats."""
        return float(np.log(self.sample_count) / 2)

    @cached_property
    def notation(self) -> Notation:
        return Notation(self.model.output_signals, self.model.input_signals)

    def get_name(self, signal: int) -> str:
        return [*self.model.outputs, *self.model.inputs][signal]

    def format_term(self, lagged_signal: LaggedSignal) -> str:
        signal, lag = lagged_signal
        if self.model.family == "narx":
            return self.notation.format_term(Term((lagged_signal,)))
        return f"{self.get_name(signal)}[t-{lag}]" if lag else f"{self.get_name(signal)}[t]"

    def delay_values(self, values: Array, lag: int) -> Array:
        """Delay (T,) `values` by `lag`. A record's first value stands for the earlier ones."""
        count = self.sample_count
        if self.record_starts[-1] or lag >= count:
            return values[np.maximum(np.arange(count) - lag, self.record_starts)]
        delayed = np.empty(count)
        delayed[:lag], delayed[lag:] = values[0], values[: count - lag]
        return delayed

    def build_lags(self, lagged_signals: list[LaggedSignal]) -> list[Array]:
        """Return the (T,) values of each of the `lagged_signals`."""
        return [self.delay_values(self.signals[signal], lag) for signal, lag in lagged_signals]

    def list_model_terms(self, output: int) -> dict[Term, Array]:
        """Map each term of a NARX model's `output` to the (K,) mask of the modes that have it."""
        engine = getattr(self.model, "polynomial", None)
        if engine is None:
            return {}
        masks = zip(engine.terms, engine.coefficients[:, output].T != 0)
        return {term: mask for term, mask in masks if mask.any()}

    def is_fed_back(self, signal: int) -> bool:
        """Return whether the input `signal` may respond to the current value of an output."""
        lags, lead_count = (
            range(1, SETTINGS.min_lag_count + 1),
            feedback.FEEDBACK_SETTINGS.lead_count,
        )
        lagged_signals = [(each, lag) for each in (*self.outputs, signal) for lag in lags]
        times = np.arange(lags[-1], self.sample_count - lead_count)
        times = times[self.record_starts[times + lead_count] <= times - lags[-1]]
        scales = self.signals.std(1, keepdims=True)
        signals = self.signals / np.where(scales > 0, scales, 1.0)
        past = [np.ones(len(times)), *(signals[each, times - lag] for each, lag in lagged_signals)]
        u = signals[signal, times[:, None] + np.arange(-1, lead_count + 1)]
        is_input_lag = np.array([False, *(each == signal for each, _ in lagged_signals)])
        return any(
            feedback.is_fed_back(signals[output, times], u, np.transpose(past), is_input_lag)
            for output in self.outputs
        )

    def has_gaussian_noise(self) -> bool:
        """Return whether the model states that `residuals` are Gaussian.

        A user's emission can be any distribution, so its density is compared at one sample.
        """
        if self.has_states:
            return self.model.n_modes == 1
        t = int(self.weights.any(0).all(0).argmax())
        record = self.dataset.locate_sample(t).record
        residuals, covariances = _predict_record(self.model, self.dataset, record, t + 1)
        residuals, covariances = residuals[:, :, -1:], covariances[-1]
        if not np.isfinite(covariances).all() or (np.linalg.slogdet(covariances).sign <= 0).any():
            return False
        distances = (residuals * np.linalg.solve(covariances, residuals)).sum((1, 2))
        log_densities = -(np.linalg.slogdet(2 * np.pi * covariances).logabsdet + distances) / 2
        expected = logsumexp(log_densities, b=self.filtered.predicted_probs[t])
        return bool(np.isclose(self.filtered.log_likelihoods[t], expected))


def _predict_record(model: Model, dataset: Dataset, record: int, stop: int) -> tuple[Array, Array]:
    """Return each mode's residuals and covariances in `record`, before the dataset index `stop`."""
    start, end = dataset.offsets[record : record + 2]
    engine = model.build_engine(dataset.u[start:end], SamplingOptions(record=record))
    samples = slice(start, min(end, stop))
    means, covariances = engine.predict_mode_moments(dataset.y[samples], dataset.u[samples])
    return dataset.y[samples].T - means, covariances


def _compute_mode_residuals(model: Model, dataset: Dataset, count: int) -> tuple[Array, Array]:
    """Return the (K, outputs, count) residuals and their predicted variances."""
    residuals, variances = [], []
    for record in range(np.searchsorted(dataset.offsets, count)):
        errors, covariances = _predict_record(model, dataset, record, count)
        residuals.append(errors)
        diagonals = np.diagonal(covariances, 0, 2, 3).transpose(1, 2, 0)
        variances.append(np.broadcast_to(diagonals, errors.shape))
    return np.concatenate(residuals, axis=2), np.concatenate(variances, axis=2)


def _hold_last_values(signals: Array) -> Array:
    """Replace NaN in (signals, T) by the previous value, or at the start by the first value."""
    is_present = ~np.isnan(signals)
    if is_present.all():
        return signals
    indices = np.where(is_present, np.arange(signals.shape[1]), is_present.argmax(1)[:, None])
    return np.nan_to_num(np.take_along_axis(signals, np.maximum.accumulate(indices, 1), 1))


def _select_outputs(standardized: Array, weights: Array) -> list[int]:
    """Choose the outputs whose residuals have the largest autocorrelation at lag 1."""
    pooled = (weights * standardized).sum(0)
    squares = (pooled**2).sum(1)
    outputs = np.flatnonzero(squares > SETTINGS.min_variance * weights.sum((0, 2)))
    correlations = (pooled[outputs, 1:] * pooled[outputs, :-1]).sum(1) / squares[outputs]
    return sorted(outputs[np.argsort(-abs(correlations))][: SETTINGS.max_outputs].tolist())
