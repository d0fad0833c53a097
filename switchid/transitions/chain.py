"""A Markov chain as arrays of log probabilities, and exact inference on it.

A chain has S states, each of which belongs to one of K modes. Usually S = K. A chain with more
states than modes can represent dwell times that are not geometric.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from switchid.core.types import Array
from switchid.kernels import hmm, path_samplers
from switchid.transitions.stationary import compute_default_initial_probs


def compute_log(probs: Array) -> Array:
    """Return the logarithm, without a warning for probabilities of zero."""
    with np.errstate(divide="ignore"):
        return np.log(probs)


@dataclass(frozen=True)
class Chain:
    """One Markov chain.

    The methods take `log_likelihoods`, the (K, T) values of log p(y[t] | mode), and may overwrite
    it. `offsets` holds the first sample of each record, then T; None means one record.

    Attributes
    ----------
    log_initial : (S,)
    log_transition : (1 or T, S, S)
        Entry t is the transition from sample t - 1 to sample t.
    state_modes : (S,) or None
        The mode of each state. None means that the states are the modes.
    """

    log_initial: Array
    log_transition: Array
    state_modes: Array | None = None

    @classmethod
    def from_matrix(cls, transition: Array, initial_probs: Array | None = None) -> Chain:
        """Build the chain of a constant (K, K) matrix, by default with the default first mode."""
        if initial_probs is None:
            initial_probs = compute_default_initial_probs(transition)
        return cls(compute_log(initial_probs), compute_log(transition)[None])

    @property
    def n_modes(self) -> int:
        return len(self.log_initial) if self.state_modes is None else self.state_modes.max() + 1

    def get_kernel_arguments(
        self, log_likelihoods: Array, offsets: Array | None = None
    ) -> tuple[Array, Array, Array, Array]:
        """Return the arguments of `kernels.hmm`, for a batch of one chain."""
        if offsets is None:
            offsets = np.array([0, log_likelihoods.shape[1]])
        if self.state_modes is not None:
            log_likelihoods = log_likelihoods[self.state_modes]
        return log_likelihoods[None], self.log_initial[None], self.log_transition[None], offsets

    def sum_by_mode(self, state_probs: Array) -> Array:
        """Convert (S, T) state probabilities to (K, T) mode probabilities."""
        if self.state_modes is None:
            return state_probs
        return np.eye(self.n_modes)[:, self.state_modes] @ state_probs

    def get_modes(self, states: Array) -> Array:
        """Convert state sequences to mode sequences."""
        return states if self.state_modes is None else self.state_modes[states]

    def compute_log_likelihood(self, log_likelihoods: Array, offsets: Array | None = None) -> float:
        """Return log p(y), by the forward algorithm."""
        arguments = self.get_kernel_arguments(log_likelihoods, offsets)
        return float(hmm.compute_log_likelihood(*arguments)[0])

    def run_forward_backward(
        self, log_likelihoods: Array, offsets: Array | None = None
    ) -> tuple[Array, Array, float]:
        """Compute the posterior of the chain.

        Returns
        -------
        state_probs : (S, T)
            `sum_by_mode` converts them to mode probabilities.
        counts : (1 or T, S, S)
            Expected transitions, summed over time if the chain is time-invariant.
        log_likelihood : float
        """
        arguments = self.get_kernel_arguments(log_likelihoods, offsets)
        state_probs, counts, log_likelihood = hmm.run_forward_backward(*arguments)
        return state_probs[0], counts[0], float(log_likelihood[0])

    def decode_viterbi(self, log_likelihoods: Array, offsets: Array | None = None) -> Array:
        """Return the (T,) modes of the most probable state sequence."""
        paths, _ = hmm.decode_viterbi(*self.get_kernel_arguments(log_likelihoods, offsets))
        return self.get_modes(paths[0].astype(np.int64))

    def sample_posterior(self, log_likelihoods: Array, generator: np.random.Generator) -> Array:
        """Draw (T,) modes from p(modes | y) of one record, by backward sampling."""
        log_filtered, log_initial, log_transition, offsets = self.get_kernel_arguments(
            log_likelihoods
        )
        hmm.filter_forward(log_filtered, log_initial, log_transition, offsets)
        uniforms = generator.random((1, log_likelihoods.shape[1]))
        paths = path_samplers.sample_posterior_paths(log_filtered, log_transition, uniforms)
        return self.get_modes(paths[0])

    def sample_prior(self, path_count: int, length: int, generator: np.random.Generator) -> Array:
        """Draw (path_count, length) modes from the chain."""
        uniforms = generator.random((path_count, length))
        batch = self.log_initial[None], self.log_transition[None]
        return self.get_modes(path_samplers.sample_prior_paths(*batch, uniforms))

    def compute_marginals(self, length: int) -> Array:
        """Return the (length, K) prior mode probabilities."""
        arguments = self.get_kernel_arguments(np.zeros((self.n_modes, length)))
        hmm.filter_forward(*arguments)
        return self.sum_by_mode(np.exp(arguments[0][0])).T

    def exclude_mode(self, mode: int) -> Chain:
        """Return the chain that never enters `mode`. Its shapes are unchanged.

        This is the censored chain: a transition into an excluded state goes directly to that
        state's successor. Where that state is absorbing, the transition is dropped.
        """
        initial, transition = np.exp(self.log_initial), np.exp(self.log_transition)
        is_excluded = self.get_modes(np.arange(len(initial))) == mode
        for state in np.flatnonzero(is_excluded):
            successors = transition[:, state].copy()
            successors[:, state] = 0.0
            successors /= np.maximum(successors.sum(1, keepdims=True), np.finfo(float).tiny)
            transition += transition[:, :, state, None] * successors[:, None, :]
            initial += initial[state] * successors.mean(0)
            transition[:, :, state] = initial[state] = 0.0
        # A state whose only successors were excluded may go to any other.
        fallback = ~is_excluded * np.finfo(float).tiny
        transition[transition.sum(2) == 0] = fallback
        return replace(
            self,
            log_initial=log_softmax(compute_log(initial if initial.any() else fallback)),
            log_transition=log_softmax(compute_log(transition), axis=2),
        )
