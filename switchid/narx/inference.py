"""Exact inference, simulation and forecasting for a switched NARX model.

    y[t] = coefficients[s[t]] phi(t) + e[t],    e[t] ~ noise of mode s[t]

The terms phi(t) depend only on observed samples, so the modes form a hidden Markov model.
"""

from collections.abc import Sequence

import numpy as np

from switchid.core.errors import InputError
from switchid.core.results import Simulation
from switchid.core.threads import map_blocks
from switchid.core.types import Array
from switchid.inference.regression import FilterState, RegressionEngine, Window
from switchid.kernels import polynomial
from switchid.model.terms import Term, encode_terms
from switchid.narx.noise import NoiseModel
from switchid.transitions.base import TransitionModel
from switchid.transitions.chain import Chain, compute_log
from switchid.transitions.feature_dependent import hold_last_features
from switchid.transitions.guards import GuardedTransitions, encode_guards
from switchid.transitions.logistic import LogisticTransitions

# Predicted values per block of a long record, so that a block stays in the CPU cache.
_BLOCK_VALUE_COUNT = 2**15
_MIN_BLOCK_LENGTH = 256


def join_signals(y: Array, u: Array) -> Array:
    """Concatenate outputs and inputs to the (T, outputs + inputs) array that the kernels read."""
    return np.concatenate((y, u), axis=1) if u.shape[1] else y


class PolynomialEngine(RegressionEngine):
    """The inference engine of a `NarxModel`.

    Parameters
    ----------
    terms : sequence of Term
    coefficients : (K, outputs, terms)
    noise : NoiseModel
    transitions : TransitionModel
    switch_terms : sequence of Term
        The features of `transitions`.
    required_lags : (pairs, 2)
        The (signal index, lag) pairs without which a sample does not enter the likelihood.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        coefficients: Array,
        noise: NoiseModel,
        transitions: TransitionModel,
        switch_terms: Sequence[Term],
        required_lags: Array,
    ) -> None:
        self.terms, self.coefficients, self.noise = terms, coefficients, noise
        self.transitions, self.switch_terms = transitions, switch_terms
        self.required_lags = required_lags
        self.n_modes, self.n_outputs, _ = coefficients.shape
        self.lags = int(required_lags[:, 1].max())
        self.log_initial = transitions.compute_log_initial()
        self._log_transition = compute_log(transitions.transition)[None]
        self._encoded_terms = encode_terms(terms)
        self._encoded_switch_terms = encode_terms(switch_terms)
        self._equations = coefficients.reshape(self.n_modes * self.n_outputs, len(terms))

    def _compute_means(self, signals: Array, start: int, stop: int) -> Array:
        """Compute the (K, outputs, stop - start) one-step predictions of each mode."""
        means = polynomial.evaluate_equations(
            signals, self._encoded_terms, self._equations, start, stop
        )
        return means.reshape(self.n_modes, self.n_outputs, stop - start)

    def compute_mode_log_likelihoods(self, window: Window) -> Array:
        signals, context_length = join_signals(window.y, window.u), window.context_length
        valid_mask = polynomial.find_complete_samples(signals, self.required_lags, context_length)
        log_likelihoods = np.empty((self.n_modes, len(valid_mask)))

        def fill_block(block: slice) -> None:
            start, stop = context_length + block.start, context_length + block.stop
            means = self._compute_means(signals, start, stop)
            y = np.ascontiguousarray(window.y[start:stop].T)
            self.noise.fill_squared_distances(means, y, log_likelihoods, block.start)
            self.noise.convert_to_log_densities(log_likelihoods, valid_mask[block], block.start)

        block_length = max(_BLOCK_VALUE_COUNT // len(self._equations), _MIN_BLOCK_LENGTH)
        map_blocks(fill_block, len(valid_mask), block_length)
        return log_likelihoods

    def evaluate_switch_terms(self, window: Window) -> Array:
        """Evaluate the (switch terms, T) features after the window's context; NaN if missing."""
        values = np.empty((len(self.switch_terms), len(window.y)))
        signals = join_signals(window.y, window.u)
        polynomial.evaluate_terms(signals, self._encoded_switch_terms, values)
        return values[:, window.context_length :]

    def compute_log_transition(self, window: Window) -> Array:
        if not self.switch_terms:
            return self.transitions.compute_log_transition()
        return self.transitions.compute_log_transition(self._extend_features(window))[1:]

    def find_last_features(self, window: Window) -> Array | None:
        if not self.switch_terms:
            return None
        return hold_last_features(self._extend_features(window))[:, -1].copy()

    def _extend_features(self, window: Window) -> Array:
        """Prepend the last complete features before `window`, or NaN, to its switch terms."""
        previous = window.last_features
        if previous is None:
            previous = np.full(len(self.switch_terms), np.nan)
        return np.column_stack((previous, self.evaluate_switch_terms(window)))

    def compute_moments(self, window: Window) -> tuple[Array, Array]:
        signals = join_signals(window.y, window.u)
        means = self._compute_means(signals, window.context_length, len(window.y))
        return means, self.noise.covariance[None]

    def _build_future_signals(self, state: FilterState, u: Array) -> Array:
        """Return (lags + T, signals): the history, then zero outputs beside the inputs `u`."""
        history = join_signals(*self.get_history(state, self.n_outputs, u.shape[1]))
        terms = (*self.terms, *self.switch_terms)
        for signal, lag in sorted({pair for term in terms for pair in term.lagged_signals}):
            if np.isnan(history[self.lags - lag :, signal][: len(u)]).any():
                raise InputError(
                    f"The last {lag} sample(s) of the history contain a missing value that the "
                    "model needs. End the history at an earlier, complete sample."
                )
        return np.concatenate((history, join_signals(np.zeros((len(u), self.n_outputs)), u)))

    def sample_future(
        self,
        state: FilterState,
        u: Array,
        n_samples: int,
        generator: np.random.Generator,
        modes: Array | None = None,
        noise: bool = True,
    ) -> Simulation:
        signals = self._build_future_signals(state, u)
        # Column 0 is the mode of the last filtered sample. Before any sample, `state` holds the
        # distribution of the first mode instead, which is column 1.
        paths = np.full((n_samples, 1 + len(u)), -1)
        chain = Chain(state.log_probs, self._log_transition)
        paths[:, int(state.sample_count == 0)] = chain.sample_prior(n_samples, 1, generator)[:, 0]
        if modes is not None:
            paths[:, 1:] = modes
        uniforms = generator.random((n_samples, len(u)))
        y = generator.standard_normal((n_samples, len(u), self.n_outputs))
        if not noise:
            y[:] = 0.0
        switch_weights, switch_centers = np.empty((0, 0, 0)), np.empty(0)
        if isinstance(self.transitions, LogisticTransitions):
            switch_weights = np.ascontiguousarray(self.transitions.weights)
            switch_centers = self.transitions.centers
        guards = encode_guards((), ())
        if isinstance(self.transitions, GuardedTransitions):
            guards = self.transitions.arrays
        polynomial.simulate_outputs(
            signals,
            self._encoded_terms,
            self.coefficients,
            self.noise.cholesky_factor,
            self.noise.kernel_degrees_of_freedom,
            self._encoded_switch_terms,
            switch_weights,
            switch_centers,
            guards,
            self._log_transition[0],
            uniforms,
            generator,
            paths,
            y,
        )
        return Simulation(y, paths[:, 1:])

    def predict_future_moments(
        self, state: FilterState, u: Array
    ) -> tuple[Array | None, Array | None]:
        if self.switch_terms:
            return None, None
        probs = self.continue_chain(state, self._log_transition).compute_marginals(len(u))
        output_count, lags = self.n_outputs, self.lags
        if not all(term.is_affine_in_outputs(output_count) for term in self.terms):
            return probs, None
        # For affine equations, E[past outputs | current mode] determines the next mean.
        signals = self._build_future_signals(state, u)
        past_means = np.tile(signals[:lags, :output_count], (self.n_modes, 1, 1))
        mean = np.empty((len(u), output_count))
        for t in range(len(u)):
            if t:
                joint_probs = probs[t - 1, :, None] * self.transitions.transition
                backward_probs = joint_probs / np.maximum(joint_probs.sum(0), np.finfo(float).tiny)
                past_means = np.tensordot(backward_probs.T, past_means, 1)
            windows = np.tile(signals[t : t + lags + 1], (self.n_modes, 1, 1))
            windows[:, :lags, :output_count] = np.nan_to_num(past_means)
            for mode, window in enumerate(windows):
                window[lags, :output_count] = self._compute_means(window, lags, lags + 1)[
                    mode, :, 0
                ]
            mean[t] = probs[t] @ windows[:, lags, :output_count]
            past_means = windows[:, 1:, :output_count]
        return probs, mean
