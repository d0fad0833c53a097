"""The distribution over structures, and its score-function update (Bianchi et al., 2020).

Terms are independent Bernoulli variables (10b), and the samples' modes are independent Categorical
variables (10c). For structures z[i] with weights w[i], the score-function gradient in the logits is

    sum_i w[i] * d log p(z[i]) / d logits = sum_i w[i] * (z[i] - probs).

If the weights sum to 1, this is the natural gradient in the probabilities. The caller chooses the
weights, and the gradient functions accept any enumerable family.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from pyro.distributions import Bernoulli, Categorical
from torch import Tensor
from torch.distributions import Distribution

from switchid.core.global_state import pyro_lock
from switchid.core.torch_utils import seed_torch
from switchid.core.types import Array
from switchid.narx.search.population import MODE_TENSOR_DTYPE, UNASSIGNED

type Family = Callable[..., Distribution]

# Probabilities keep this distance from 0 and 1, so that a dropped term can be drawn again.
_PROBABILITY_MARGIN = 1e-3
# With many candidate terms the margin shrinks, so that it adds at most this many per equation.
_MAX_MARGIN_TERM_COUNT = 0.2


class Structures(NamedTuple):
    terms: Tensor  # (P, K, outputs, terms) bool
    modes: Tensor  # (P, T)


def sum_weights_by_value(samples: Tensor, weights: Tensor, value_count: int) -> Tensor:
    """Sum the (P,) `weights` of the (P, ...) `samples` that equal each value, (values, ...)."""
    # NumPy vectorizes the comparison of small integers, and is four times faster here.
    values, vector = samples.numpy().reshape(len(samples), -1), weights.numpy()
    totals = np.array([vector @ (values == value).astype(float) for value in range(value_count)])
    return torch.from_numpy(totals).view(value_count, *samples.shape[1:])


def compute_score_gradient(
    family: Family, logits: Tensor, samples: Tensor, weights: Tensor
) -> Tensor:
    """Differentiate ``sum(weights[i] * family(logits=logits).log_prob(samples[i]))``.

    `log_prob` is evaluated once per value of the support, so its cost does not grow with P.

    Parameters
    ----------
    family : Bernoulli or Categorical
    logits : Tensor
    samples : (P, *batch_shape)
    weights : (P,)

    Returns
    -------
    Tensor
        With the shape of `logits`.
    """
    with torch.inference_mode(False), torch.enable_grad():
        logits = logits.clone().requires_grad_()
        distribution = family(logits=logits, validate_args=False)
        log_probs = distribution.log_prob(distribution.enumerate_support())
        value_weights = sum_weights_by_value(samples, weights, len(log_probs))
        return torch.autograd.grad(log_probs, logits, value_weights)[0]


def compute_conditional_gradient(
    family: Family, samples: Tensor, value_count: int, scores: Tensor
) -> Tensor:
    """Return (19): the mean score of the samples with a value, minus that of the others.

    It is the score-function gradient of the centered (P,) `scores` at the samples' empirical
    frequencies p, divided by p (1 - p). It is zero where all samples agree.
    """
    size, epsilon = len(scores), torch.finfo(scores.dtype).eps
    frequencies = sum_weights_by_value(samples, torch.ones_like(scores), value_count) / size
    if family is Bernoulli:
        probs = frequencies[1]
        logits = probs.logit(epsilon)
    else:
        probs = frequencies.T
        logits = probs.clamp(min=epsilon).log()
    gradient = compute_score_gradient(family, logits, samples, (scores - scores.mean()) / size)
    variance = probs * (1 - probs)
    return torch.where(variance > epsilon, gradient / variance, 0.0)


class StructureDistribution:
    """The sampling distribution of the search. It is not a posterior.

    Parameters
    ----------
    term_shape : (K, outputs, terms)
    sample_count : int
    inclusion : float
        Each term's initial probability. The modes start uniform.

    Attributes
    ----------
    term_probs : (K, outputs, terms)
    mode_probs : (T, K)
        Time is the contiguous axis, along which torch vectorizes.
    """

    def __init__(
        self, term_shape: tuple[int, int, int], sample_count: int, inclusion: float
    ) -> None:
        n_modes = term_shape[0]
        self.term_probs = torch.full(term_shape, inclusion, dtype=torch.float64, device="cpu")
        self.mode_probs = self.term_probs.new_full((n_modes, sample_count), 1 / n_modes).T

    @property
    def terms(self) -> Bernoulli:
        return Bernoulli(probs=self.term_probs, validate_args=False)

    @property
    def modes(self) -> Categorical:
        return Categorical(probs=self.mode_probs, validate_args=False)

    def sample_structures(
        self, size: int, generator: np.random.Generator, with_modes: bool = True
    ) -> Structures:
        """Draw `size` structures. Without `with_modes`, every sample is `UNASSIGNED`."""
        shape = size, len(self.mode_probs)
        modes = torch.full(shape, UNASSIGNED, dtype=MODE_TENSOR_DTYPE, device="cpu")
        with pyro_lock, seed_torch(generator):
            terms = self.terms.sample((size,)).bool()
            if with_modes:
                modes.copy_(self.modes.sample((size,)))
        return Structures(terms, modes)

    def apply_natural_gradient(
        self, structures: Structures, weights: Tensor, step_size: float
    ) -> float:
        """Move the probabilities toward the frequencies under (P,) `weights` that sum to 1.

        Returns the largest change of a probability.
        """
        terms, modes = structures
        return self._add_to_probs(
            step_size * compute_score_gradient(Bernoulli, self.term_probs.logit(), terms, weights),
            step_size * compute_score_gradient(Categorical, self.mode_probs.log(), modes, weights),
        )

    def apply_published_gradient(
        self, structures: Structures, scores: Tensor, step_size: float
    ) -> float:
        """Apply (20) with (P,) `scores`. Returns the largest change of a probability."""
        (terms, modes), n_modes = structures, len(self.term_probs)
        return self._add_to_probs(
            step_size * compute_conditional_gradient(Bernoulli, terms, 2, scores),
            step_size * compute_conditional_gradient(Categorical, modes, n_modes, scores),
        )

    def _add_to_probs(self, term_step: Tensor, mode_step: Tensor) -> float:
        old_terms, old_modes = self.term_probs, self.mode_probs
        margin = min(_PROBABILITY_MARGIN, _MAX_MARGIN_TERM_COUNT / old_terms.shape[-1])
        terms = (old_terms + term_step).clamp_(margin, 1 - margin)
        modes = (old_modes + mode_step).clamp_(_PROBABILITY_MARGIN / old_modes.shape[-1], 1)
        modes /= modes.sum(-1, keepdim=True)
        self.term_probs, self.mode_probs = terms, modes
        return float(max((terms - old_terms).abs_().max(), (modes - old_modes).T.abs_().max()))

    def permute_modes(self, order: Array) -> None:
        """Make mode ``order[k]`` mode k."""
        index = torch.from_numpy(order)
        self.term_probs = self.term_probs.index_select(0, index)
        self.mode_probs = self.mode_probs.T.index_select(0, index).T
