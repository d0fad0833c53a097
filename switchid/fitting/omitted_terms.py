"""Auxiliary regressions of the residuals on terms that the model omits.

The residuals of each mode k are regressed on the mode's own terms and on added ones, with the mode
probabilities as weights. With n_k samples and residual sums of squares RSS_k, the added terms gain

    sum over k of max(n_k / 2 log(RSS_k before / RSS_k after) - log(T) / 2, 0)

nats each, less the logarithm of the number of candidates. The first part is the increase in EM's
lower bound, so it understates the gain of a refit, and uncertain modes cause no false warning.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from switchid.core.errors import FitWarning, WarningCode
from switchid.core.types import Array
from switchid.fitting.residual_data import SETTINGS, Finding, ResidualData
from switchid.model.terms import LaggedSignal

# A column with less than this fraction of its sum of squares left is collinear.
_MIN_PIVOT = 1e-11
_MIN_WEIGHT = 1e-3
_RESIDUAL_LAG_COUNT = 5
# Records that would lose more of their samples to the longest lag keep them all.
_MIN_COMPLETE_FRACTION = 0.75
# A mode needs this many samples per regressor for the gain to have its asymptotic distribution.
_MIN_SAMPLES_PER_COLUMN = 3


class _Selection(NamedTuple):
    """Added columns, their penalized gain, and the fraction of the variance that they explain."""

    columns: list[int]
    gain: float
    effect: float


class _Regression:
    """One weighted regression per mode, held as Gram matrices with the target in the last column.

    Parameters
    ----------
    gram : (K, columns + 1, columns + 1)
    counts : (K,)
        The number of samples.
    base_mask : (K, columns)
        The regressors of the null hypothesis.
    penalty : float
        Of one coefficient, in nats.
    """

    def __init__(self, gram: Array, counts: Array, base_mask: Array, penalty: float) -> None:
        scales = np.sqrt(np.diagonal(gram, 0, 1, 2)) + np.finfo(float).tiny ** 0.25
        gram = gram / (scales[:, :, None] * scales[:, None, :])
        for column in np.flatnonzero(base_mask.any(0)).tolist():
            gram = _eliminate_column(gram, column, base_mask[:, column])
        base_counts = base_mask.sum(1)
        is_testable = counts > _MIN_SAMPLES_PER_COLUMN * (base_counts + SETTINGS.max_added_terms)
        is_testable &= gram[:, -1, -1] > _MIN_PIVOT
        self.gram, self.counts = gram[is_testable], (counts - base_counts)[is_testable]
        self.penalty = penalty
        self._first_gains = self._compute_gains(self.gram)

    def _compute_gains(self, gram: Array) -> Array:
        """Return the (K, columns) unpenalized gain of adding each column."""
        pivots = np.diagonal(gram, 0, 1, 2)[:, :-1]
        squares = np.maximum(gram[:, -1, -1:], _MIN_PIVOT)
        explained = gram[:, -1, :-1] ** 2 / (
            np.where(pivots > _MIN_PIVOT, pivots, np.inf) * squares
        )
        return -self.counts[:, None] / 2 * np.log(np.maximum(1 - explained, _MIN_PIVOT))

    def select_columns(
        self,
        first: Sequence[int],
        others: Sequence[int] = (),
        min_effect: float = SETTINGS.min_effect,
    ) -> _Selection | None:
        """Add one of `first`, then any of `first` and `others`, while each pays its penalty.

        Return None unless the result is both significant and large enough to matter.
        """
        gram, gains, candidates = self.gram, self._first_gains, list(first)
        columns: list[int] = []
        total, unpenalized = 0.0, 0.0
        while candidates and len(columns) < SETTINGS.max_added_terms:
            net_gains = np.maximum(gains[:, candidates] - self.penalty, 0).sum(0)
            gain = net_gains.max() - np.log(len(candidates))
            if gain <= 0:
                break
            column = candidates[net_gains.argmax()]
            is_added = gains[:, column] > self.penalty
            total, unpenalized = total + gain, unpenalized + gains[is_added, column].sum()
            columns.append(column)
            gram = _eliminate_column(gram, column, is_added)
            gains = self._compute_gains(gram)
            candidates = [each for each in (*first, *others) if each not in columns]
        if total < SETTINGS.min_gain:
            return None
        effect = -np.expm1(-2 * unpenalized / self.counts.sum())
        return _Selection(columns, total, effect) if effect >= min_effect else None


def _eliminate_column(gram: Array, column: int, mode_mask: Array) -> Array:
    """Project `column` out of all columns, in the modes of `mode_mask`."""
    row, pivots = gram[:, column], gram[:, column, column]
    factors = row / np.where(mode_mask & (pivots > _MIN_PIVOT), pivots, np.inf)[:, None]
    return gram - factors[:, :, None] * row[:, None, :]


def find_omitted_terms(data: ResidualData, output: int) -> Iterator[Finding]:
    """Yield a finding for each kind of term that explains the residuals of `output`."""
    model_terms = data.list_model_terms(output)
    linear_masks = {
        term.linear_factor: mask for term, mask in model_terms.items() if term.linear_factor
    }
    candidates = _list_candidates(data)
    own_terms = list(linear_masks)[: SETTINGS.input_lag_count + SETTINGS.output_lag_count]
    lagged_signals = list(dict.fromkeys([*candidates, *own_terms]))
    regression = _build_regression(data, output, lagged_signals, linear_masks)

    output_count, residual_start = len(data.model.outputs), len(lagged_signals)
    trend_start = residual_start + _RESIDUAL_LAG_COUNT
    residual_lags = range(residual_start, trend_start)
    output_lags = [index for index, (signal, _) in enumerate(candidates) if signal < output_count]
    input_lags = [
        index for index, (signal, lag) in enumerate(candidates) if signal >= output_count and lag
    ]
    direct = [index for index, (_, lag) in enumerate(candidates) if not lag]

    def build_finding(selection: _Selection, code: WarningCode, cause: str = "") -> Finding:
        terms = [lagged_signals[index] for index in selection.columns if index < residual_start]
        cause = cause or ", ".join(map(data.format_term, terms))
        advice = _format_advice(data, code, terms)
        message = (
            f"{_CAUSES[code]}: {selection.effect:.0%} of the residual variance of "
            f"{data.get_name(output)!r} is explained by {cause}. {advice}"
        )
        return Finding(selection.gain, FitWarning(message.rstrip(), code))

    trends = range(trend_start, trend_start + SETTINGS.trend_degree)
    if selection := regression.select_columns(trends, min_effect=SETTINGS.min_drift_effect):
        yield build_finding(selection, WarningCode.DRIFT, "a slow trend in time")
    if regression.select_columns(direct, input_lags):
        direct = [index for index in direct if not data.is_fed_back(candidates[index][0])]
        if selection := regression.select_columns(direct, input_lags):
            yield build_finding(selection, WarningCode.FEEDTHROUGH)
    unexplained = 1.0
    if selection := regression.select_columns(input_lags):
        unexplained -= selection.effect
        # A state-space model with n states can represent a delay of up to n samples.
        lag = lagged_signals[selection.columns[0]][1]
        states = data.filtered.states
        is_short = states is not None and lag <= states.shape[1] + 1
        code = WarningCode.MISSING_STATES if is_short else WarningCode.MISSING_INPUT_LAG
        yield build_finding(selection, code)
    if data.has_states:
        if selection := regression.select_columns([*residual_lags, *output_lags]):
            cause = "past outputs and residuals"
            yield build_finding(selection, WarningCode.MISSING_STATES, cause)
        return
    # This hypothesis contains that of the input lags, so it must improve on it.
    min_effect = 1 - unexplained * (1 - SETTINGS.min_effect)
    if selection := regression.select_columns(output_lags, input_lags, min_effect):
        yield build_finding(selection, WarningCode.MISSING_OUTPUT_LAG)
    if selection := regression.select_columns(residual_lags):
        cause = f"the previous {_RESIDUAL_LAG_COUNT} residuals"
        yield build_finding(selection, WarningCode.AUTOCORRELATED_RESIDUALS, cause)


def _list_candidates(data: ResidualData) -> list[LaggedSignal]:
    candidates: list[LaggedSignal] = []
    groups = (
        (data.outputs, 1, SETTINGS.output_lag_count),
        (data.inputs, int(data.model.family == "state_space"), SETTINGS.input_lag_count),
    )
    for signals, first_lag, total_count in groups:
        for signal in signals:
            last_lag = max(total_count // len(signals), SETTINGS.min_lag_count)
            candidates += [(signal, lag) for lag in range(first_lag, last_lag + 1)]
    return candidates


def _build_regression(
    data: ResidualData,
    output: int,
    lagged_signals: list[LaggedSignal],
    linear_masks: dict[LaggedSignal, Array],
) -> _Regression:
    """The columns are `lagged_signals`, past residuals, powers of time, 1 and the prediction."""
    residuals, variances = data.residuals[:, output], data.variances[:, output]
    probs = data.weights[:, output]
    # A lag that precedes its record is a guess, whose error other columns would then explain.
    max_lag = max(lag for _, lag in lagged_signals)
    has_lags = np.arange(data.sample_count) - data.record_starts >= max_lag
    if has_lags.mean() >= _MIN_COMPLETE_FRACTION:
        probs = probs * has_lags
    weights = probs / variances
    if not data.has_states:  # The error of a mixture is skewed, so clipping would bias it.
        weights /= np.maximum(residuals**2 / (variances * SETTINGS.clip_level**2), 1)
    pooled = (probs * residuals).sum(0)
    time = np.linspace(-1, 1, data.sample_count)
    columns = np.ones(
        (len(lagged_signals) + _RESIDUAL_LAG_COUNT + SETTINGS.trend_degree + 3, len(time))
    )
    sources = [(data.signals[signal], lag) for signal, lag in lagged_signals]
    sources += [(pooled, lag) for lag in range(1, _RESIDUAL_LAG_COUNT + 1)]
    for column, (values, lag) in zip(columns, sources):
        column[:] = data.delay_values(values, lag)
    for index in range(len(sources), len(sources) + SETTINGS.trend_degree):
        columns[index] = time if index == len(sources) else time * columns[index - 1]
    grams = []
    for mode, mode_probs in enumerate(probs):
        columns[-2:] = data.signals[output] - residuals[mode], residuals[mode]
        samples = np.flatnonzero(mode_probs > _MIN_WEIGHT)
        weighted = columns.take(samples, axis=1)
        weighted *= np.sqrt(weights[mode, samples])
        grams.append(weighted @ weighted.T)
    base_mask = np.zeros((len(probs), len(columns) - 1), bool)
    base_mask[:, -2:] = True
    for index, lagged_signal in enumerate(lagged_signals):
        base_mask[:, index] = linear_masks.get(lagged_signal, False)
    return _Regression(np.array(grams), probs.sum(1), base_mask, data.parameter_penalty)


_CAUSES = {
    WarningCode.DRIFT: "The output drifts",
    WarningCode.FEEDTHROUGH: "The model lacks a direct feedthrough",
    WarningCode.MISSING_INPUT_LAG: "The model lacks an input lag or a dead time",
    WarningCode.MISSING_OUTPUT_LAG: "The model lacks output lags",
    WarningCode.MISSING_STATES: "The model has too few states",
    WarningCode.AUTOCORRELATED_RESIDUALS: "The residuals are autocorrelated",
}


def _format_advice(data: ResidualData, code: WarningCode, terms: list[LaggedSignal]) -> str:
    family = data.model.family
    if code is WarningCode.AUTOCORRELATED_RESIDUALS:
        return ""
    if code is WarningCode.DRIFT:
        return "Detrend the output, or add the time as a column of u."
    if code is WarningCode.MISSING_STATES:
        return "Raise n_states." if family == "state_space" else "Add a state to the model."
    if family == "state_space":
        return f"Delay {data.get_name(terms[0][0])!r} by its dead time, or raise n_states."
    if family != "narx":
        return "Add that dependence to the model."
    lags: dict[str, set[int]] = {}
    for signal, lag in terms:
        argument = "lags" if signal < len(data.model.outputs) else "input_lags"
        lags.setdefault(argument, set()).add(lag)
    parts = [f"{sorted(values)} in {argument}" for argument, values in lags.items()]
    return f"Include {' and '.join(parts)}."
