"""The score-function update of a distribution over discrete structures.

For draws z[i] with costs L[i], the weights are w[i] proportional to exp(-L[i] / temperature), and

    sum_i w[i] * d log q(z[i]) / d logits = sum_i w[i] * (z[i] - probs)

is the natural gradient of log E[exp(-L / temperature)] in the probabilities. Costs in nats differ
so much that the best draw would get all the weight. As in the cross-entropy method (Rubinstein and
Kroese, 2004), the temperature is therefore raised until the effective sample size 1 / sum_i w[i]^2
reaches a target.
"""

import numpy as np
import torch
from pyro.distributions import Bernoulli, Categorical
from scipy.special import softmax
from torch import Tensor

# The temperatures that are tried, 19% apart.
_TEMPERATURES = 2.0 ** np.arange(0, 40, 0.25)


def compute_tempered_weights(costs: Tensor, effective_size: float) -> Tensor:
    """Weight the draws at the lowest temperature, from 1, that gives them `effective_size`.

    Parameters
    ----------
    costs : (P, ...)
        In nats. Each column is tempered separately, and needs a finite entry. A draw whose cost is
        not finite gets no weight.
    effective_size : float

    Returns
    -------
    (P, ...)
        Each column sums to 1.
    """
    values = np.nan_to_num(costs.numpy(force=True), nan=np.inf, posinf=np.inf)
    weights = softmax(np.multiply.outer(-1 / _TEMPERATURES, values - values.min(0)), axis=1)
    is_sufficient = effective_size * (weights**2).sum(1, keepdims=True) <= 1
    is_sufficient[-1] = True
    return torch.from_numpy(np.take_along_axis(weights, is_sufficient.argmax(0)[None], 0)[0])


def update_logits(
    distribution: Bernoulli | Categorical,
    draws: Tensor,
    costs: Tensor,
    *,
    effective_size: float,
    step_size: float,
    min_probability: float,
) -> Tensor:
    """Take one natural-gradient step toward the draws of low cost.

    Parameters
    ----------
    distribution : Bernoulli or Categorical
    draws : (P, *batch_shape)
    costs : (P,), or (P, *leading axes of batch_shape)
        In nats. If the cost is a sum over the leading axes, pass its summands: each variable then
        learns only from the part that it affects.
    effective_size : float
        As in `compute_tempered_weights`.
    step_size : float
        The fraction of the distance to the weighted frequencies, at most 1.
    min_probability : float
        The probabilities are clipped to this, so that every value can be drawn again.

    Returns
    -------
    Tensor
        The new logits.
    """
    weights = compute_tempered_weights(costs, effective_size)
    with torch.inference_mode(False), torch.enable_grad():
        logits = distribution.logits.detach().clone().requires_grad_()
        family = type(distribution)(logits=logits, validate_args=False)
        log_probs = family.log_prob(draws.to(logits.dtype, copy=True))
        summands = log_probs.reshape(*costs.shape, -1).sum(-1)
        (gradient,) = torch.autograd.grad(summands, logits, weights.to(logits))
    probs = distribution.probs.detach() + step_size * gradient
    if isinstance(distribution, Bernoulli):
        return probs.logit(min_probability)
    return probs.clamp(min=min_probability).log().log_softmax(-1)
