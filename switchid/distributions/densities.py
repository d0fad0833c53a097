"""Fused Gaussian and Student log densities with first derivatives.

With the standardized residual r = (y - loc) / scale and the IRLS weight w, which is 1 for a
Gaussian and (df + 1) / (df + r^2) for a Student distribution::

    d log p / d loc = w r / scale        d log p / d scale = (w r^2 - 1) / scale

Torch's `log_prob` needs more passes over memory, and would cost more than the forward algorithm.
"""

import math
from typing import Any

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, StudentT

# Types are matched exactly, because a subclass may override the density.
NORMAL_TYPES = (Normal, pyro.distributions.Normal)
_STUDENT_TYPES = (StudentT, pyro.distributions.StudentT)


def compute_fused_log_prob(distribution: Distribution, y: Tensor) -> Tensor:
    """Return ``distribution.log_prob(y)``, where `y` already has the shape of the result."""
    if isinstance(distribution, Normal) and type(distribution) in NORMAL_TYPES:
        return _LocationScaleLogProb.apply(y, distribution.loc, distribution.scale, None)
    if (
        isinstance(distribution, StudentT)
        and type(distribution) in _STUDENT_TYPES
        and not distribution.df.requires_grad
    ):
        df = _remove_broadcasting(distribution.df)
        return _LocationScaleLogProb.apply(y, distribution.loc, distribution.scale, df)
    return distribution.log_prob(y)


def _remove_broadcasting(values: Tensor) -> Tensor:
    """Reduce each axis of stride 0 to size 1."""
    return values[tuple(slice(None if stride else 1) for stride in values.stride())]


class _LocationScaleLogProb(torch.autograd.Function):
    """The Student log density with `df` degrees of freedom, or the Gaussian one for None."""

    @staticmethod
    def forward(context: Any, y: Tensor, loc: Tensor, scale: Tensor, df: Tensor | None) -> Tensor:
        inverse_scale = 1 / _remove_broadcasting(scale)
        residuals = (y - loc).mul_(inverse_scale)
        context.shapes = loc.shape, scale.shape
        if df is None:
            context.save_for_backward(residuals, inverse_scale, None)
            log_normalizer = (inverse_scale / math.sqrt(2 * math.pi)).log().to(residuals)
            return torch.addcmul(log_normalizer, residuals, residuals, value=-0.5)
        exponent = (df + 1) / 2
        denominators = torch.addcmul(df.to(residuals), residuals, residuals)
        irls_weights = denominators.reciprocal().mul_(2 * exponent)
        context.save_for_backward(residuals, inverse_scale, irls_weights)
        log_normalizer = (
            exponent.lgamma() - (df / 2).lgamma() + (inverse_scale / (df * math.pi).sqrt()).log()
        )
        return denominators.div_(df).log_().mul_(-exponent).add_(log_normalizer)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        residuals, inverse_scale, irls_weights = context.saved_tensors
        loc_shape, scale_shape = context.shapes
        factors = output_gradients[0] * inverse_scale
        loc_gradient = factors * residuals
        if irls_weights is not None:
            loc_gradient.mul_(irls_weights)
        y_gradient = scale_gradient = None
        if context.needs_input_grad[0]:
            y_gradient = -loc_gradient
        if context.needs_input_grad[2]:
            scale_gradient = factors.neg_().addcmul_(loc_gradient, residuals)
            scale_gradient = scale_gradient.sum_to_size(scale_shape)
        return y_gradient, loc_gradient.sum_to_size(loc_shape), scale_gradient, None
