"""The recursions over time, for a whole population in one call.

With per-sample scores l[k, t] and transition scores a[i, j], the Viterbi recursion is

    v[j, t] = l[j, t] + max_i (v[i, t - 1] + a[i, j]),

which is (12) and (13) of Bianchi et al. (2020) with negated costs. The forward-backward algorithm
replaces the maximum by a log-sum-exp. Both overwrite the scores l.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.types import MODE_DTYPE, Array
from switchid.kernels import hmm
from switchid.narx.search.problem import SearchProblem


class ChainScores(NamedTuple):
    """The log-probabilities, or negated costs, of P Markov chains."""

    initial: Tensor  # (P, K)
    transition: Tensor  # (P, K, K)


class DecodedModes(NamedTuple):
    modes: Tensor  # (P, T)
    score: Tensor  # (P,)


class ModePosterior(NamedTuple):
    probs: Tensor  # (P, K, T)
    transition_counts: Tensor  # (P, K, K)
    log_likelihood: Tensor  # (P,)


def decode_modes(problem: SearchProblem, scores: Tensor, chain: ChainScores) -> DecodedModes:
    """Return each candidate's highest-scoring mode sequence, from (P, K, T) `scores`."""
    modes, score = hmm.decode_viterbi(scores.numpy(), *_to_kernel_arguments(problem, chain))
    return DecodedModes(torch.from_numpy(np.asarray(modes, MODE_DTYPE)), torch.from_numpy(score))


def smooth_modes(
    problem: SearchProblem, log_likelihoods: Tensor, chain: ChainScores
) -> ModePosterior:
    """Return each candidate's posterior over modes, from (P, K, T) `log_likelihoods`."""
    probs, counts, log_likelihood = hmm.run_forward_backward(
        log_likelihoods.numpy(), *_to_kernel_arguments(problem, chain)
    )
    return ModePosterior(*map(torch.from_numpy, (probs, counts[:, 0], log_likelihood)))


def _to_kernel_arguments(problem: SearchProblem, chain: ChainScores) -> tuple[Array, Array, Array]:
    return chain.initial.numpy(), chain.transition.numpy()[:, None], problem.design.dataset.offsets
