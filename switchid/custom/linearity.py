"""The linear systems of an emission whose mean is affine in the past samples.

    E[y[t] | mode k] = c[k] + sum_l a[k, l] y[t-1-l] + sum_l b[k, l] u[t-l]

Evaluating the mean at test points could miss a dead zone or a distant saturation. Linearity is
therefore verified on the autograd graph, and the coefficients are its gradients.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.custom.torch_internals import is_affine_graph, iter_tensors, iter_value_operands
from switchid.distributions.emission import Emission
from switchid.distributions.emission_checks import disable_validation
from switchid.model.arx_realization import build_observer_form


class _DetachmentDetector(TorchFunctionMode):
    """Detects values that leave the autograd graph, as in a comparison or a `detach`."""

    has_detached = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if result is not None and all(each.grad_fn is None for each in iter_tensors(result)):
            operands = iter_value_operands(func, args, kwargs or {}, result)
            self.has_detached |= any(each.grad_fn is not None for each in operands)
        return result


@torch.enable_grad()
def extract_affine_systems(
    emission: Emission, n_inputs: int
) -> list[tuple[Array, Array, Array, Array]]:
    """Realize the mean of each mode as a state-space system, without its constant term.

    Returns
    -------
    list of (A, B, C, D)
        One per mode.

    Raises
    ------
    InputError
        If the mean is not affine in `past_y` and `past_u`.
    """
    emission.check_no_mixing()
    n_outputs, lag_count = emission.n_outputs, emission.lags + 1
    signal_count = n_outputs + n_inputs
    past = torch.zeros(1, lag_count, signal_count, dtype=torch.float64, device="cpu")
    past.requires_grad_()
    with disable_validation(), _DetachmentDetector() as detector:
        means = emission.compute_means(past[:, 1:, :n_outputs], past[..., n_outputs:])[0]
    if detector.has_detached or not is_affine_graph(means):
        raise InputError(
            "The emission's mean is not linear in past_y and past_u. Only linear modes have poles "
            "and transfer functions."
        )
    # The zero term connects a mean that does not depend on `past` to the graph.
    gradients = [
        torch.autograd.grad(mean + 0 * past.sum(), past, retain_graph=True)[0]
        for mean in means.flatten()
    ]
    coefficients = torch.cat(gradients).reshape(emission.n_modes, n_outputs, lag_count, -1).numpy()
    return [build_observer_form(each.swapaxes(0, 1)) for each in coefficients]
