"""The test of which further lags a NARX model needs.

Every lag up to `max_lag` of every signal whose lags the user left unset is offered to a stepwise
regression that already holds the current candidates. The samples are weighted by the mode
probabilities if a fit has provided them, and are pooled otherwise. A lag enters at the penalty of
`narx.term_selection`, with M the number of lags offered.

Requiring all those lags would discard the start of each record and everything near a gap. The first
pass therefore interpolates an unobserved lag. Later passes use only the samples at which the
selected lags are observed.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import count

import numpy as np
from scipy.signal import lfilter

from switchid.core.dataset import interpolate_missing
from switchid.core.limits import MAX_CANDIDATES
from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import MODE_DTYPE, Array
from switchid.fitting.feedback import FEEDBACK_SETTINGS, is_fed_back
from switchid.fitting.subsampling import choose_segments
from switchid.kernels.scaling import compute_scaling
from switchid.kernels.stepwise import select_terms_stepwise
from switchid.model.terms import CONSTANT, LaggedSignal
from switchid.narx.design_matrix import DesignMatrix, compute_valid_mask
from switchid.narx.estimation import Solution
from switchid.narx.form_settings import FORM_SETTINGS
from switchid.narx.inference import join_signals
from switchid.narx.options import NarxOptions
from switchid.narx.settings import SETTINGS

type LagSet = frozenset[LaggedSignal]


class LagScreen:
    """The lagged signals of a dataset, at the samples that the default lags leave.

    Parameters
    ----------
    options : NarxOptions
        With the default lags, and the largest number of modes.
    free_signals : sequence of int
        The signals whose lags are chosen. All outputs have the same lags.
    degree : int

    Attributes
    ----------
    dataset : Dataset
    default_lags : set of (signal index, lag)
        Those of the linear candidates of `options`.
    """

    def __init__(self, options: NarxOptions, free_signals: Sequence[int], degree: int) -> None:
        self._options, self._degree = options, degree
        dataset, max_lag = options.dataset, FORM_SETTINGS.max_lag
        self.dataset, self._output_count = dataset, len(dataset.outputs)
        self.default_lags = frozenset(
            term.linear_factor for term in options.candidates if term.linear_factor
        )
        signals = join_signals(dataset.y, dataset.u)
        self._signal_count = signals.shape[1]
        self._is_observed = ~np.isnan(signals)
        centers, scales, _ = compute_scaling(signals)
        self._signals = interpolate_missing((signals - centers) / scales, dataset.offsets)
        valid_mask = compute_valid_mask(dataset, options.required_lags)
        budget = FORM_SETTINGS.max_value_count // (max_lag * self._signal_count)
        budget = min(budget, FORM_SETTINGS.max_sample_count)
        self._times = np.flatnonzero(valid_mask)
        if len(self._times) > budget:
            segments = choose_segments(
                dataset, valid_mask, budget * len(signals) // valid_mask.sum()
            )
            self._times = np.concatenate(
                [np.flatnonzero(valid_mask[s]) + s.start for s in segments]
            )
        samples_per_mode = FORM_SETTINGS.min_samples_per_mode + len(options.required_terms)
        self._min_sample_count = max(
            FORM_SETTINGS.min_retained_fraction * len(self._times),
            samples_per_mode * options.n_modes,
        )
        # Column ``lag * signals + signal`` holds one lagged signal.
        self._values, self._observed = self._gather_lags(np.arange(max_lag + 1))
        is_offered = np.tile(np.isin(np.arange(self._signal_count), free_signals), max_lag + 1)
        is_offered[: self._output_count] = False
        self._offered = np.flatnonzero(
            is_offered & (self._observed.sum(0) >= self._min_sample_count)
        )
        self._feedback_by_input: dict[int, bool] = {}

    def _gather_lags(self, lags: Array) -> tuple[Array, Array]:
        """Return the (N, lags * signals) values, and whether each is observed in its record."""
        offsets = self.dataset.offsets
        records = np.searchsorted(offsets, self._times, side="right")[:, None]
        times = self._times[:, None] - lags
        clipped = times.clip(offsets[records - 1], offsets[records] - 1)
        observed = self._is_observed.take(clipped, 0) & (clipped == times)[..., None]
        values = self._signals.take(clipped, 0)
        return values.reshape(len(times), -1), observed.reshape(len(times), -1)

    def find_initial_lags(self) -> LagSet:
        """Return the default lags, and those that are evident before the modes are known."""
        min_penalty = FORM_SETTINGS.min_pooled_gain * len(self._times)
        lags = self._select_open_loop_lags(self.default_lags, None, None, min_penalty)
        return self._add_switching_gains(lags)

    def find_further_lags(self, lags: LagSet, solution: Solution) -> LagSet:
        """Return `lags`, and those that improve a mode of their fitted `solution`."""
        problem, result = solution.fitted
        statistics = result.statistics
        weights = problem.compute_sample_weights(
            result.parameters.equations, statistics.probs, statistics.residuals
        )
        weights = (weights * problem.design.valid_mask)[:, self._times]
        return self._select_open_loop_lags(lags, problem.design, weights)

    def _select_open_loop_lags(
        self,
        lags: LagSet,
        design: DesignMatrix | None,
        weights: Array | None,
        min_penalty: float = 0.0,
    ) -> LagSet:
        """Run `_select_lags`, without the current value of any input that is fed back."""
        offered = self._offered
        while True:
            selected = self._select_lags(lags, design, offered, weights, min_penalty)
            current_inputs = [signal for signal, lag in selected - lags if lag == 0]
            if not (fed_back := list(filter(self.is_fed_back, current_inputs))):
                return selected
            offered = np.setdiff1d(offered, fed_back)

    def _select_lags(
        self,
        lags: LagSet,
        design: DesignMatrix | None,
        offered: Array,
        weights: Array | None = None,
        min_penalty: float = 0.0,
    ) -> LagSet:
        """Extend `lags` by the `offered` columns that improve a regression on them and `design`.

        `weights` is (K, N), or None for one mode. While the selected lags leave too few samples or
        make too many candidates, the penalty is doubled.
        """
        if not len(offered):
            return lags
        required = self._evaluate_regressors(lags, design)
        rows = np.hstack((required, self._values.take(offered, 1), self._outputs))
        weights = np.ones((1, len(rows))) if weights is None else weights
        penalty = math.log(len(rows)) + SETTINGS.multiplicity_penalty * math.log(len(offered))
        penalty = max(penalty, min_penalty)
        # A pole and a zero that nearly cancel are significant only together, so the regression
        # starts from a higher order and eliminates.
        known_lags = {lag for _, lag in lags}
        order = next(lag for lag in count(1) if lag not in known_lags) - 1
        offered_lags = offered // self._signal_count
        is_initial = (offered_lags > order) & (offered_lags <= order + FORM_SETTINGS.order_step)
        accepted = lags
        sample_mask = initial_mask = self._find_complete_samples(lags)
        for _ in range(FORM_SETTINGS.max_screening_passes):
            is_selected = _select_columns(
                rows, required.shape[1], is_initial, weights, sample_mask, penalty
            )
            selected = lags | self._convert_columns(offered[is_selected])
            if not self._is_within_limits(selected):
                penalty, sample_mask = 2 * penalty, initial_mask
            elif selected in (accepted, lags):
                return lags if selected == lags else self._add_interpolated_lags(selected)
            else:
                accepted, sample_mask = selected, self._find_complete_samples(selected)
        return accepted

    def _add_interpolated_lags(self, lags: LagSet) -> LagSet:
        """Add each lag of an input with gaps whose two neighbors are in `lags`, and imitate it."""
        extended = lags | {
            (signal, lag + 1)
            for signal, lag in lags
            if (signal, lag + 2) in lags
            and (lag + 1) * self._signal_count + signal in self._offered
            and not self._is_observed[:, signal].all()
            and signal >= self._output_count
        }
        return extended if self._is_within_limits(extended) else lags

    def _add_switching_gains(self, lags: LagSet) -> LagSet:
        """Add each input's lag whose gain changes sign, and so cancels in a pooled regression.

        If the residual is e[t] = b[t] u[t-d] with a persistent b, then e[t] e[t-1] is correlated
        with u[t-d] u[t-d-1], whatever the sign of b.
        """
        signals = self._offered % self._signal_count
        input_signals = np.unique(signals[signals >= self._output_count]).tolist()
        if not input_signals:
            return lags
        regressors = self._evaluate_regressors(lags, None)
        residuals = self._outputs - regressors @ np.linalg.lstsq(regressors, self._outputs)[0]
        # Each switch leaves a few large residuals, which would dominate the products.
        bounds = np.quantile(abs(residuals), FORM_SETTINGS.winsorized_quantile, axis=0)
        residual_products = _multiply_neighbors(residuals.clip(-bounds, bounds))
        for signal in input_signals:
            columns = self._offered[signals == signal]
            values = self._values.take(columns, 1)
            # The output's lags predict a smooth input, and leave only its innovation.
            past = self._values[:, signal :: self._signal_count][:, :3]
            whitening = np.append(1.0, -np.linalg.lstsq(past[:, 1:], past[:, 0])[0])
            input_products = _multiply_neighbors(
                np.hstack((values, lfilter(whitening, 1.0, values, 0)))
            )
            columns = np.tile(columns, 2)
            correlations = input_products.T @ residual_products
            index, output = np.unravel_index(correlations.argmax(), correlations.shape)
            error = np.linalg.norm(input_products[:, index] * residual_products[:, output])
            threshold = max(
                FORM_SETTINGS.min_switching_correlation,
                FORM_SETTINGS.min_switching_significance * float(error),
            )
            extended = lags | self._convert_columns(columns[[index]])
            if (
                correlations[index, output] > threshold
                and self._is_within_limits(extended)
                and not (columns[index] == signal and self.is_fed_back(signal))
            ):
                lags = extended
        return lags

    def is_fed_back(self, signal: int) -> bool:
        """Return whether any output may determine the current value of the input `signal`."""
        if signal not in self._feedback_by_input:
            lags = sorted(self._delayed_lags)
            values, observed = self._gather_lags(
                np.arange(1, -FEEDBACK_SETTINGS.lead_count - 1, -1)
            )
            columns = slice(signal, None, self._signal_count)
            mask = self._find_complete_samples(self._delayed_lags) & observed[:, columns].all(1)
            past = self._evaluate_regressors(self._delayed_lags, None)[mask]
            is_input_lag = np.array([False, *(each == signal for each, _ in lags)])
            self._feedback_by_input[signal] = any(
                is_fed_back(y, values[mask, columns], past, is_input_lag)
                for y in self._outputs[mask].T
            )
        return self._feedback_by_input[signal]

    @cached_property
    def _delayed_lags(self) -> LagSet:
        """The lags of a one-mode model without feedthrough, which feedback does not bias."""
        offered = self._offered[self._offered >= self._signal_count]
        return self._select_lags(self.default_lags, None, offered)

    @property
    def _outputs(self) -> Array:
        return self._values[:, : self._output_count]

    def _evaluate_regressors(self, lags: LagSet, design: DesignMatrix | None) -> Array:
        """Return the (N, regressors) constant, sorted `lags`, and other terms of `design`."""
        regressors = np.ones((len(self._times), 1 + len(lags)))
        for column, (signal, lag) in zip(regressors.T[1:], sorted(lags)):
            column[:] = self._signals[(self._times - lag).clip(0), signal]
        if design is None:
            return regressors
        indices = [
            index
            for index, term in enumerate(design.terms)
            if term != CONSTANT and term.linear_factor not in lags
        ]
        return np.hstack((regressors, design.columns[np.ix_(indices, self._times)].T))

    def _convert_columns(self, columns: Array) -> LagSet:
        """Return the lagged signals of `columns`. A lag of one output is a lag of all."""
        pairs = [divmod(column, self._signal_count) for column in columns.tolist()]
        outputs = range(self._output_count)
        return frozenset(
            (each, lag)
            for lag, signal in pairs
            for each in (outputs if signal in outputs else [signal])
        )

    def _find_complete_samples(self, lags: LagSet) -> Array:
        """Mark the samples, (N,), at which all `lags` are observed."""
        columns = [lag * self._signal_count + signal for signal, lag in lags - self.default_lags]
        return np.asarray(self._observed[:, columns].all(1))

    def _is_within_limits(self, lags: LagSet) -> bool:
        """Return whether `lags` leave enough samples, and make few enough candidates."""
        candidate_count, default_count = (
            math.comb(len(each) + self._degree, self._degree) for each in (lags, self.default_lags)
        )
        limit = max(
            FORM_SETTINGS.max_candidate_count, FORM_SETTINGS.max_candidate_growth * default_count
        )
        return lags == self.default_lags or bool(
            candidate_count <= min(limit, MAX_CANDIDATES - len(self._options.required_terms))
            and self._find_complete_samples(lags).sum() >= self._min_sample_count
        )


def _multiply_neighbors(values: Array) -> Array:
    """Return the products of consecutive rows of `values`, as centered columns of unit norm."""
    products = values[1:] * values[:-1]
    products -= products.mean(0)
    products /= np.sqrt(np.vecdot(products.T, products.T) + GRAM_RESOLUTION**2)
    return products


def _select_columns(
    rows: Array,
    required_count: int,
    is_initial: Array,
    weights: Array,
    sample_mask: Array,
    penalty: float,
) -> Array:
    """Mark the optional regressors that stepwise regression selects for any mode and output.

    Parameters
    ----------
    rows : (N, required + optional + outputs)
        Standardized, with the constant first.
    is_initial : (optional,) bool
        The regressors to start from.
    weights : (K, N)
    sample_mask : (N,) bool
    penalty : float
        Per regressor, on the scale of twice the log-likelihood.
    """
    term_count = required_count + len(is_initial)
    output_count = rows.shape[1] - term_count
    required_mask = np.arange(term_count) < required_count
    active = np.tile(required_mask, (1, len(weights), output_count, 1))
    active[..., required_count:] = is_initial
    select_terms_stepwise(
        rows,
        np.eye(1, rows.shape[1])[0],
        sample_mask,
        np.empty((0, 0), MODE_DTYPE),
        np.ascontiguousarray(weights[None]),
        active,
        np.ones((1, len(weights)), bool),
        required_mask,
        True,
        penalty,
        np.zeros(term_count),
        np.zeros(output_count),
        GRAM_RESOLUTION,
        SETTINGS.lookahead,
    )
    return np.asarray(active.any((0, 1, 2))[required_count:])
