"""Exact inference for outputs that depend on the mode and on observed past samples.

Given the past samples, the model is a hidden Markov model with the emission densities
p(y[t] | past, s[t]), so the forward-backward and Viterbi algorithms apply.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from switchid.core.errors import InputError
from switchid.core.results import Filtered, Smoothed
from switchid.core.types import Array
from switchid.inference.base import Engine
from switchid.kernels import hmm
from switchid.kernels.densities import compute_mixture_moments
from switchid.transitions.chain import Chain
from switchid.transitions.labels import mask_by_labels


class Window(NamedTuple):
    """T samples to evaluate, preceded by `context_length` samples that serve only as lags.

    Attributes
    ----------
    y : (context_length + T, outputs)
    u : (context_length + T, inputs)
    context_length : int
    start_index : int
        The index of ``y[context_length]`` in its record.
    last_features : (features,) or None
        The last observed transition features before the window.
    """

    y: Array
    u: Array
    context_length: int = 0
    start_index: int = 0
    last_features: Array | None = None


class FilterState(NamedTuple):
    """The sufficient statistics of the filtered samples.

    Attributes
    ----------
    sample_count : int
    log_probs : (K,)
        The filtered mode distribution, or the initial one if `sample_count` is 0.
    y : (at most lags, outputs)
        The most recent outputs.
    u : (at most lags, inputs)
    last_features : (features,) or None
        The last observed transition features.
    """

    sample_count: int
    log_probs: Array
    y: Array
    u: Array
    last_features: Array | None = None


class RegressionEngine(Engine):
    """HMM inference. A subclass supplies the emission densities and the transitions.

    Attributes
    ----------
    lags : int
    log_initial : (K,)
    """

    lags: int
    log_initial: Array

    @abstractmethod
    def compute_mode_log_likelihoods(self, window: Window) -> Array:
        """Return a new (K, T) array of log p(y[t] | past, mode), 0 for incomplete samples."""

    @abstractmethod
    def compute_log_transition(self, window: Window) -> Array:
        """Return the (1 or T, K, K) log probabilities of the transitions into each sample."""

    @abstractmethod
    def compute_moments(self, window: Window) -> tuple[Array, Array]:
        """Return the one-step predictive moments of each mode.

        Returns
        -------
        means : (K, outputs, T)
            NaN where a lag is missing.
        covariances : (1 or T, K, outputs, outputs)
        """

    def find_last_features(self, window: Window) -> Array | None:
        """Return the last observed transition features, if the transitions depend on any."""
        return None

    def initialize_filter(self) -> FilterState:
        return FilterState(0, self.log_initial, np.empty((0, 0)), np.empty((0, 0)))

    def continue_chain(self, state: FilterState, log_transition: Array) -> Chain:
        """Return the distribution of the modes after `state`, given their transitions."""
        if state.sample_count == 0:
            return Chain(state.log_probs, log_transition)
        return Chain(hmm.predict_log_probs(state.log_probs, log_transition[0]), log_transition)

    def filter_samples(
        self, state: FilterState, y: Array, u: Array
    ) -> tuple[FilterState, Filtered]:
        window = Window(y, u, 0, state.sample_count, state.last_features)
        if len(state.y):
            signals = np.concatenate((state.y, y)), np.concatenate((state.u, u))
            window = Window(*signals, len(state.y), state.sample_count, state.last_features)
        log_probs = self.compute_mode_log_likelihoods(window)
        valid_mask = log_probs.any(0)
        chain = self.continue_chain(state, self.compute_log_transition(window))
        # The kernel overwrites the log-likelihoods with the filtered log probabilities.
        log_predicted, log_normalizers = hmm.filter_forward(*chain.get_kernel_arguments(log_probs))
        predicted = np.exp(log_predicted[0])
        mean, covariance = compute_mixture_moments(predicted, *self.compute_moments(window))
        history = slice(max(len(window.y) - self.lags, 0), None)
        next_state = FilterState(
            state.sample_count + len(y),
            log_probs[:, -1].copy(),
            window.y[history].copy(),
            window.u[history].copy(),
            self.find_last_features(window),
        )
        log_likelihoods = log_normalizers[0] * valid_mask
        return next_state, Filtered(
            np.exp(log_probs).T, predicted.T, mean, covariance, y - mean, log_likelihoods
        )

    def _build_hmm(self, y: Array, u: Array, labels: Array | None = None) -> tuple[Chain, Array]:
        """Return the chain and the (K, T) log-likelihoods of a whole record."""
        window = Window(y, u)
        chain = Chain(self.log_initial, self.compute_log_transition(window))
        return chain, mask_by_labels(self.compute_mode_log_likelihoods(window), labels)

    def predict_mode_moments(self, y: Array, u: Array) -> tuple[Array, Array]:
        return self.compute_moments(Window(y, u))

    def compute_log_likelihood(self, y: Array, u: Array) -> float:
        chain, log_likelihoods = self._build_hmm(y, u)
        return chain.compute_log_likelihood(log_likelihoods)

    def smooth_samples(self, y: Array, u: Array, labels: Array | None = None) -> Smoothed:
        chain, log_likelihoods = self._build_hmm(y, u, labels)
        probs = chain.run_forward_backward(log_likelihoods)[0]
        return Smoothed(probs.T, hmm.find_most_probable_modes(probs))

    def decode_modes(self, y: Array, u: Array, labels: Array | None = None) -> Array:
        chain, log_likelihoods = self._build_hmm(y, u, labels)
        return chain.decode_viterbi(log_likelihoods)

    def sample_path(
        self, y: Array, u: Array, reference: Array | None, generator: np.random.Generator
    ) -> Array:
        chain, log_likelihoods = self._build_hmm(y, u)
        return chain.sample_posterior(log_likelihoods, generator)

    def get_history(self, state: FilterState, n_outputs: int, n_inputs: int) -> tuple[Array, Array]:
        """Return the last `lags` outputs and inputs, or zeros at the start of a record."""
        if state.sample_count == 0:
            return np.zeros((self.lags, n_outputs)), np.zeros((self.lags, n_inputs))
        if len(state.y) < self.lags:
            raise InputError(
                f"The history must have at least {self.lags} samples, the largest lag of the "
                f"model; got {state.sample_count}."
            )
        return state.y, state.u
